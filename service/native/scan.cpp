#include "scan.h"

#include <algorithm>
#include <cmath>
#include <cstring>

#include "kernels.h"

namespace serrate {
namespace {

constexpr size_t MOST_TILES = 256;     // between two rises of the floors
constexpr size_t PLAIN_ITEMS = 1024;   // at a time for all the users, where there is no first pass
constexpr size_t PLAIN_PAIRS = 512;    // that wait to be scored there
constexpr size_t PREFETCH_AHEAD = 12;  // pairs

struct Better {
    bool operator()(const Found& a, const Found& b) const {
        if (a.score > b.score) return true;
        if (a.score < b.score) return false;
        return std::isnan(a.score) == std::isnan(b.score) ? a.order < b.order : std::isnan(b.score);
    }
};

double score_of(double sum, Link link) {
    if (link == Link::sigmoid) return 1 / (1 + float(std::exp(-sum)));
    return link == Link::rounding ? float(sum) : sum;
}

// Any sum below the result has a lower score than that. It is NaN or minus infinity where there is no such sum.
double least_sum_for(double score, Link link) {
    if (link == Link::none) return score;
    if (link == Link::rounding) return std::nextafter(float(score), -INFINITY);
    const double below = score * (1 - 0x1p-21) - 0x1p-148;
    return std::log(below / (1 - below));
}

// Every item so far that is no worse than the floor.
struct Best {
    std::vector<Found> found;
    std::optional<Found> floor;

    bool admits(const Found& item) const { return !floor || Better()(item, *floor); }

    // Raises the floor to the last of the best `count`.
    void keep(size_t count) {
        if (found.size() < count) return;
        std::nth_element(found.begin(), found.begin() + count - 1, found.end(), Better());
        found.resize(count);
        floor = found.back();
    }
};

// A fair sample of that share of the items nearly always has fewer than this many of the best `top_k` of all.
size_t most_in_sample(size_t top_k, double share) {
    const double mean = top_k * share;
    return std::min<size_t>(top_k, mean + 4 * std::sqrt(mean) + 5);
}

class Scan {
public:
    Scan(const std::vector<bool>& used, Link link, const std::vector<User>& users)
        : used_(used), link_(link), users_(users), best_(users.size()) {}

    void add(const ItemBlock& block, bool is_first) {
        block_ = &block;
        std::vector<Sifter> sifters;
        std::vector<uint32_t> others;
        for (uint32_t user = 0; user < users_.size(); user++) {
            Query query = block.sketch && users_[user].sifts ? block.sketch->query(users_[user].vector) : Query();
            query.has_bound() ? sifters.push_back({user, std::move(query)}) : others.push_back(user);
        }
        score_all(others);
        if (is_first) {
            // Floors that are guessed from the items so far spare most of the second pass. A guess was too high only
            // if it leaves too few items, and that user then starts again without guessing.
            sift(sifters, true);
            const auto is_done = [&](const Sifter& sifter) {
                const Best& best = best_[sifter.user];
                return !best.floor || best.found.size() >= users_[sifter.user].top_k;
            };
            sifters.erase(std::remove_if(sifters.begin(), sifters.end(), is_done), sifters.end());
            for (const Sifter& sifter : sifters) best_[sifter.user] = {};
        }
        sift(sifters, false);
    }

    ScanResult finish() {
        ScanResult result{{}, scored_};
        for (size_t user = 0; user < users_.size(); user++) {
            best_[user].keep(users_[user].top_k);
            std::sort(best_[user].found.begin(), best_[user].found.end(), Better());
            result.best.push_back(std::move(best_[user].found));
        }
        return result;
    }

private:
    struct Sifter {
        uint32_t user;
        Query query;
    };
    struct Pair {
        uint32_t user, place;
    };

    void sift(const std::vector<Sifter>& sifters, bool guesses) {
        if (sifters.empty()) return;
        const Sketch& sketch = *block_->sketch;
        std::vector<Probe> probes(sifters.size());
        const std::unique_ptr<Survivors[]> survivors(new Survivors[MOST_TILES * sifters.size()]);
        for (size_t first = 0, end; first < sketch.tile_count(); first = end) {
            end = std::min(first + std::clamp<size_t>(first / 2, 1, MOST_TILES), sketch.tile_count());
            for (size_t at = 0; at < sifters.size(); at++) {
                const size_t top_k = users_[sifters[at].user].top_k;
                const size_t count = guesses ? most_in_sample(top_k, double(first) / sketch.tile_count()) : top_k;
                Best& best = best_[sifters[at].user];
                if (best.found.size() > count + count / 4) best.keep(count);
                probes[at] = probe_for(sifters[at]);
            }
            const auto last = kernels_.sift(sketch.tiles, first, end, probes.data(), probes.size(), &survivors[0]);
            for (const Survivors* some = &survivors[0]; some < last; some++) {
                const uint32_t user = sifters[some->probe].user;
                for (uint32_t items = some->items; items; items &= items - 1) {
                    const size_t slot = some->tile * TILE + __builtin_ctz(items);
                    if (slot < block_->count) pairs_.push_back({user, uint32_t(sketch.place_of(slot))});
                }
            }
            score_pairs();
        }
    }

    Probe probe_for(const Sifter& sifter) const {
        const std::optional<Found>& floor = best_[sifter.user].floor;
        const double least = floor ? least_sum_for(floor->score, link_) : -INFINITY;
        const double offset = users_[sifter.user].offset;
        return sifter.query.probe(least - offset - (std::abs(least) + std::abs(offset)) * 0x1p-30);
    }

    void score_all(const std::vector<uint32_t>& users) {
        for (size_t first = 0; first < block_->count && !users.empty(); first += PLAIN_ITEMS) {
            const size_t end = std::min(first + PLAIN_ITEMS, block_->count);
            for (uint32_t user : users) {
                const bool* passing = block_->rows ? nullptr : users_[user].passing;
                if (passing) passing += block_->start;
                for (size_t place = first; place < end; place++) {
                    if (passing) {  // few do, so leap to the next
                        const void* next = std::memchr(passing + place, true, end - place);
                        if (!next) break;
                        place = static_cast<const bool*>(next) - passing;
                    }
                    pairs_.push_back({user, uint32_t(place)});
                }
                if (pairs_.size() >= PLAIN_PAIRS) score_pairs();
            }
        }
        score_pairs();
    }

    void score_pairs() {
        size_t kept = 0;
        for (const Pair pair : pairs_) {  // with no branch on a mask, the reads from memory overlap
            const bool* passing = users_[pair.user].passing;
            pairs_[kept] = pair;
            kept += block_->current[pair.place] & (!passing || passing[block_->position_of(pair.place)]);
        }
        pairs_.resize(kept);
        for (size_t at = 0; at < pairs_.size() + PREFETCH_AHEAD; at++) {
            if (at < pairs_.size()) prefetch(pairs_[at].place);
            if (at >= PREFETCH_AHEAD) score(pairs_[at - PREFETCH_AHEAD]);
        }
        scored_ += pairs_.size();
        pairs_.clear();
    }

    __attribute__((always_inline)) void prefetch(size_t place) const {
        for (size_t at = 0; at < used_.size(); at++) {
            const Part& part = block_->parts[at];
            if (!used_[at]) continue;
            const ptrdiff_t last = part.width - 1;
            for (ptrdiff_t column = 0; column < last + 16; column += 16)
                __builtin_prefetch(part.row(place) + std::min(column, last) * part.column_stride);
        }
    }

    void score(Pair pair) {
        const User& user = users_[pair.user];
        const double* vector = user.vector;
        double sum = 0;
        for (size_t at = 0; at < used_.size(); vector += block_->parts[at++].width) {
            const Part& part = block_->parts[at];
            if (used_[at]) sum += kernels_.precise_dot(vector, contiguous(part, pair.place), part.width);
        }
        const size_t position = block_->position_of(pair.place);
        const size_t order = block_->order ? block_->order[pair.place] : position;
        const Found item{score_of(sum + user.offset, link_), uint32_t(order), uint32_t(position)};
        Best& best = best_[pair.user];
        if (!best.admits(item)) return;
        if (std::binary_search(user.excluded.begin(), user.excluded.end(), int64_t(position))) return;
        best.found.push_back(item);
        if (best.found.size() >= 2 * user.top_k) best.keep(user.top_k);
    }

    const float* contiguous(const Part& part, size_t place) {
        if (part.column_stride == 1) return part.row(place);
        row_.resize(part.width);
        for (size_t column = 0; column < part.width; column++)
            row_[column] = part.row(place)[ptrdiff_t(column) * part.column_stride];
        return row_.data();
    }

    const Kernels& kernels_ = *kernels();
    const std::vector<bool>& used_;
    const Link link_;
    const std::vector<User>& users_;
    const ItemBlock* block_ = nullptr;
    std::vector<Best> best_;
    std::vector<Pair> pairs_;  // that wait for the second pass
    std::vector<float> row_;
    size_t scored_ = 0;
};

}  // namespace

ScanResult scan(const std::vector<ItemBlock>& blocks, const std::vector<bool>& used, Link link,
                const std::vector<User>& users) {
    Scan pass(used, link, users);
    for (const ItemBlock& block : blocks) pass.add(block, &block == &blocks[0]);
    return pass.finish();
}

}  // namespace serrate
