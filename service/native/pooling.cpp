#include "pooling.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <stdexcept>

#include "crew.h"

namespace serrate {
namespace {

constexpr size_t TERMS_AT_ONCE = 2048, REMEMBERED_BAGS = 4096;
constexpr size_t NUMBERS_FOR_A_THREAD = 1 << 17;  // read or written; fewer take about as long as waking it does
constexpr size_t PARTS_FOR_A_THREAD = 8;          // so that one which is held up leaves its share to the others

inline void require(bool holds, const char* otherwise) {
    if (!holds) throw std::out_of_range(otherwise);
}

size_t bytes_of_row(Format format, size_t width) {
    if (format == Format::int8) return width + 8;
    if (format == Format::int4) return width % 2 ? 0 : width / 2 + 4;
    return width * (format == Format::float32 ? 4 : 2);
}

template <class T>
T number_at(const char* row, size_t column) {
    T number;
    std::memcpy(&number, row + column * sizeof number, sizeof number);
    return number;
}

// A float loses its fraction.
inline int64_t id_at(const Column& feature, size_t row, size_t column) {
    const char* own = feature.data + row * feature.row_bytes;
    if (feature.type == Column::int64) return number_at<int64_t>(own, column);
    if (feature.type == Column::int32) return number_at<int32_t>(own, column);
    const double number =
        feature.type == Column::float32 ? number_at<float>(own, column) : number_at<double>(own, column);
    return std::fabs(number) < 0x1p63 ? int64_t(number) : INT64_MIN;
}

inline size_t row_for(const Source& source, int64_t id) {
    if (source.modulus && (id %= source.modulus) < 0) id += source.modulus;
    return size_t(id) + size_t(source.offset);
}

size_t bag_of(const Ids& batch, size_t row, const Source& source) {
    require(source.feature < batch.features, "a lookup reads a feature that is not there");
    const size_t bag = batch.index[row * batch.features + source.feature];
    require(bag < batch.bags, "a row names a bag that is not there");
    require(size_t(batch.lengths[bag]) <= batch.ids, "a bag is longer than the ids");
    return bag;
}

// Null where that row is unchanged.
inline const uint8_t* row_in(const ChangedRows& changed, size_t place) {
    const size_t bucket = place >> changed.shift;
    if (bucket >= changed.buckets) return nullptr;
    const size_t start = changed.starts[bucket], end = changed.starts[bucket + 1];
    require(start <= end && end <= changed.count, "a bucket is outside the changed rows");
    const int64_t* found = std::lower_bound(changed.places + start, changed.places + end, int64_t(place));
    if (found == changed.places + end || size_t(*found) != place) return nullptr;
    return changed.rows + (found - changed.places) * changed.row_bytes;
}

}  // namespace

// Some rows of a batch. It lists the tables' rows a few thousand at a time, so that the kernel can ask for them well ahead.
class Pooling::Pass {
public:
    Pass(const Pooling& pooling, const Ids& batch, const size_t* starts, const std::vector<ChangedRows>& changed,
         float* result)
        : pooling_(pooling), batch_(batch), starts_(starts), changed_(changed), width_(pooling.width_), next_(result),
          bags_(std::min(batch.bags, REMEMBERED_BAGS)) {
        make_room(TERMS_AT_ONCE);
    }

    void run(size_t first, size_t end) {
        for (size_t row = first; row < end; row++) {
            for (const Lookup& lookup : pooling_.lookups)
                lookup.reads_lists() ? read_list(lookup, row) : read_columns(lookup, row);
        }
        flush();
        for (auto [from, to, count] : repeats_) std::copy_n(from, count, to);
    }

private:
    // A bag that was read lately, by which lookup, and where that put its vectors. Rows often share their bags.
    struct Bag {
        size_t number;
        const Lookup* reader;
        const float* result;
    };
    struct Repeat {
        const float* from;
        float* to;
        size_t count;
    };

    void read_columns(const Lookup& lookup, size_t row) {
        make_room(lookup.sources.size());
        Term* const first = end_;
        for (const Source& source : lookup.sources) {
            add(lookup, row_for(source, id_at(batch_.dense[source.feature], row, *source.column)), 1);
            if (lookup.mode == Mode::none) next_ += width_;
        }
        if (lookup.mode != Mode::none) close_bag(lookup, first);
    }

    void read_list(const Lookup& lookup, size_t row) {
        const Source& source = lookup.sources[0];
        const size_t number = bag_of(batch_, row, source);
        const size_t length = std::min<size_t>(batch_.lengths[number], lookup.pad_to.value_or(SIZE_MAX));
        if (!length && lookup.mode != Mode::none) return close_bag(lookup, end_);
        Bag& bag = bags_[number % REMEMBERED_BAGS];
        if (bag.reader == &lookup && bag.number == number) {
            const size_t count = (lookup.jagged() ? length : lookup.slots()) * width_;
            repeats_.push_back({bag.result, next_, count});
            next_ += count;
            return;
        }
        bag = {number, &lookup, next_};
        make_room(lookup.pad_to.value_or(length));
        const int64_t* ids = batch_.values + starts_[number];
        if (lookup.mode == Mode::none) {
            for (size_t i = 0; i < length; i++, next_ += width_) add(lookup, row_for(source, ids[i]), 1);
            for (size_t i = length; i < lookup.pad_to.value_or(0); i++, next_ += width_) {
                lookup.pad_row ? add(lookup, *lookup.pad_row, 1) : void(std::fill_n(next_, width_, 0.0f));
            }
            return;
        }
        const float* weights = lookup.weighted && batch_.weights ? batch_.weights + starts_[number] : nullptr;
        if (!lookup.position_weights.empty()) {
            require(length <= lookup.position_weights.size(), "a bag is longer than its position weights");
            weights = lookup.position_weights.data();
        }
        Term* const first = end_;
        for (size_t i = 0; i < length; i++) add(lookup, row_for(source, ids[i]), weights ? weights[i] : 1);
        close_bag(lookup, first);
    }

    void add(const Lookup& lookup, size_t row, float weight) {
        require(row < lookup.rows, "an id is outside its table");
        if (row == lookup.skipped_row && lookup.mode != Mode::none) return;
        *end_++ = {row_at(lookup.first_row + row), next_, weight};
    }

    const uint8_t* row_at(size_t place) const {
        for (auto changed = changed_.rbegin(); changed != changed_.rend(); ++changed) {
            if (const uint8_t* row = row_in(*changed, place)) return row;
        }
        return pooling_.matrix_ + place * pooling_.row_bytes_;
    }

    void close_bag(const Lookup& lookup, Term* first) {
        if (first == end_) {
            std::fill_n(next_, width_, 0.0f);
        } else if (lookup.mode == Mode::mean) {
            const float share = 1.0f / (end_ - first);
            for (; first < end_; first++) first->weight *= share;
        }
        next_ += width_;
    }

    void make_room(size_t count) {
        if (size_t(limit_ - end_) >= count) return;
        flush();
        thread_local std::vector<Term> room;
        if (room.size() < count) room.resize(count);
        begin_ = end_ = room.data(), limit_ = begin_ + std::max(count, TERMS_AT_ONCE);
    }

    void flush() {
        if (begin_ != end_)
            kernels()->pool(pooling_.format_, begin_, end_ - begin_, width_, pooling_.lookups[0].mode == Mode::max);
    }

    const Pooling& pooling_;
    const Ids& batch_;
    const size_t* starts_;  // of each bag, among the ids
    const std::vector<ChangedRows>& changed_;
    const size_t width_;
    float* next_;  // where the next vector goes
    std::vector<Bag> bags_;
    std::vector<Repeat> repeats_;
    Term *begin_ = nullptr, *end_ = nullptr, *limit_ = nullptr;
};

Pooling::Pooling(const uint8_t* matrix, size_t height, size_t row_bytes, Format format, size_t width,
                 std::vector<Lookup> given)
    : lookups(std::move(given)), matrix_(matrix), row_bytes_(row_bytes), width_(width), format_(format) {
    require(width && row_bytes && row_bytes == bytes_of_row(format, width),
            "the matrix does not have rows of that width");
    require(!lookups.empty(), "there are no lookups");
    for (const Lookup& lookup : lookups) {
        require(lookup.first_row <= height && lookup.rows <= height - lookup.first_row,
                "a table is outside the matrix");
        require(!lookup.sources.empty() && lookup.mode == lookups[0].mode, "a lookup does not fit its group");
        for (const Source& source : lookup.sources) {
            require(source.modulus >= 0 && (source.column || lookup.sources.size() == 1),
                    "a source does not fit its lookup");
        }
        require(!lookup.pad_to || (lookup.reads_lists() && lookup.mode == Mode::none),
                "only an unpooled list is padded");
        require(!lookup.jagged() || lookups.size() == 1, "a jagged lookup is a group by itself");
        slots_ += lookup.slots();
    }
}

std::pair<size_t, size_t> Pooling::shape(const Ids& batch) const {
    return {height(batch, 0, batch.rows), slots_ * width_};
}

size_t Pooling::height(const Ids& batch, size_t first, size_t end) const {
    if (!lookups[0].jagged()) return end - first;
    size_t ids = 0;
    for (size_t row = first; row < end; row++) ids += batch.lengths[bag_of(batch, row, lookups[0].sources[0])];
    return ids;
}

void Pooling::pool(const Ids& batch, const std::vector<ChangedRows>& changed, float* result, size_t threads) const {
    for (const ChangedRows& each : changed) require(each.row_bytes == row_bytes_, "changed rows have another width");
    for (const Lookup& lookup : lookups) {
        for (const Source& source : lookup.sources) {
            if (!source.column) continue;
            const bool there =
                source.feature < batch.dense.size() && *source.column < batch.dense[source.feature].width;
            require(there || !batch.rows, "a lookup reads a column that is not there");
        }
    }
    thread_local std::vector<size_t> room;  // fresh memory would have to be paged in for every large batch
    if (room.size() < batch.bags) room.resize(batch.bags);
    size_t* const starts = room.data();
    for (size_t bag = 0, start = 0; bag < batch.bags; start += batch.lengths[bag++]) {
        require(size_t(batch.lengths[bag]) <= batch.ids - start, "a bag is longer than the ids");
        starts[bag] = start;
    }
    size_t vectors = batch.rows * slots_;  // that are written, and then about as many as are read
    const size_t ids_in_a_feature = batch.ids / std::max<size_t>(1, batch.features);
    for (const Lookup& lookup : lookups)
        vectors += lookup.reads_lists() ? ids_in_a_feature : batch.rows * lookup.sources.size();
    threads = std::min({threads, vectors * width_ / NUMBERS_FOR_A_THREAD, batch.rows});
    if (threads < 2) return Pass(*this, batch, starts, changed, result).run(0, batch.rows);

    const size_t parts = std::min(threads * PARTS_FOR_A_THREAD, batch.rows);
    const auto first_row = [&](size_t part) { return batch.rows * part / parts; };
    std::vector<float*> results{result};
    for (size_t part = 0; part < parts; part++)
        results.push_back(results.back() + height(batch, first_row(part), first_row(part + 1)) * slots_ * width_);
    share_out(parts, threads, [&](size_t part) {
        Pass(*this, batch, starts, changed, results[part]).run(first_row(part), first_row(part + 1));
    });
}

}  // namespace serrate
