#include "sketch.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>

namespace serrate {
namespace {

// A segment of codes is at most 176 long before rounding, and 176 + sqrt(96) / 2 < 181 after it. The product of two is
// then under 2^15, so a sum in 16 bits ends up right however often it wraps on the way.
constexpr size_t MOST_SEGMENT_PAIRS = 48;
constexpr double SEGMENT_LENGTH = 176, LARGEST_CODE = 127;
// Within these, the first pass neither overflows nor underflows.
constexpr double LEAST_SCALE = 0x1p-40, MOST_SCALE = 0x1p40;
constexpr double LEAST_UNIT = 0x1p-400, MOST_UNIT = 0x1p400;
constexpr size_t SAMPLE = 2048;

double rounded(double number) { return number + 0x1.8p52 - 0x1.8p52; }

}  // namespace

Probe Query::probe(double least) const {
    const double floor = (least - at_centre_ - std::abs(least) * 0x1p-30) / unit_ * 0x1p16;
    return {words_.data(), float(margin_ * 0x1p16),
            floor > -0x1p120 ? std::nextafter(float(std::min(floor, 0x1p120)), -INFINITY) : -INFINITY};
}

Sketch::Sketch(const uint8_t* memory, size_t count, size_t width)
    : header_(reinterpret_cast<const double*>(memory)), count_(count), width_(width), stride_(count * 0.6180339887) {
    while (std::gcd(stride_, count) != 1) stride_++;
    const size_t pairs = (width + 1) / 2, segments = (pairs + MOST_SEGMENT_PAIRS - 1) / MOST_SEGMENT_PAIRS;
    tiles = {memory ? memory + header_bytes() : nullptr, pairs, (pairs + segments - 1) / segments};
}

// By the quantiles of a sample, which a few wild items do not move. Any centre and any spread keep the bound true.
void Sketch::measure_columns(const std::vector<Part>& parts, double* centres, double* spreads) const {
    std::vector<double> sample;
    const auto quantile = [&](double share) {
        if (sample.empty()) return 0.0;
        const auto at = sample.begin() + size_t(share * (sample.size() - 1));
        std::nth_element(sample.begin(), at, sample.end());
        return *at;
    };
    for (const Part& part : parts) {
        for (ptrdiff_t column = 0; column < ptrdiff_t(part.width); column++) {
            sample.clear();
            for (size_t slot = 0; slot < std::min(count_, SAMPLE); slot++) {
                const float number = part.row(place_of(slot))[column * part.column_stride];
                if (std::isfinite(number)) sample.push_back(number);
            }
            const double centre = *centres++ = quantile(0.5);
            for (double& number : sample) number = std::abs(number - centre);
            const double middle = quantile(0.5), usual = std::min(quantile(0.97), middle > 0 ? 16 * middle : INFINITY);
            *spreads++ = std::max(usual > 0 ? usual : quantile(1), 0x1p-150);
        }
    }
}

// The least that one code may stand for. It is not finite where the vector isn't.
double Sketch::step_for(const std::vector<double>& vector, bool by_pairs) const {
    double largest = 0, longest = 0;
    for (size_t first = 0; first < tiles.pairs; first += tiles.segment_pairs) {
        double squares = 0;
        for (size_t pair = first; pair < std::min(first + tiles.segment_pairs, tiles.pairs); pair++) {
            const double a = std::abs(vector[2 * pair]), b = std::abs(vector[2 * pair + 1]);
            squares += a * a + b * b;
            largest = std::max(largest, by_pairs ? a + b : std::max(a, b));
        }
        if (!std::isfinite(squares)) return INFINITY;
        longest = std::max(longest, squares);
    }
    return std::max(largest / LARGEST_CODE, std::sqrt(longest) / SEGMENT_LENGTH);
}

void Sketch::write(const std::vector<Part>& parts, uint8_t* memory) const {
    std::memset(memory, 0, bytes());
    double *header = reinterpret_cast<double*>(memory), *centres = header + 2, *spreads = centres + width_;
    measure_columns(parts, centres, spreads);
    std::vector<double> item(2 * tiles.pairs);
    for (size_t slot = 0; slot < count_; slot++) {
        const size_t place = place_of(slot), lane = slot % TILE;
        size_t at = 0;
        for (const Part& part : parts) {
            for (ptrdiff_t column = 0; column < ptrdiff_t(part.width); column++, at++)
                item[at] = (part.row(place)[column * part.column_stride] - centres[at]) / spreads[at];
        }
        const double step = std::max(step_for(item, false), LEAST_SCALE);
        // With no codes and an infinite scale, an item survives for every user.
        const float scale = step <= MOST_SCALE ? std::nextafter(float(step), INFINITY) : INFINITY;
        uint8_t* tile = memory + header_bytes() + slot / TILE * tiles.bytes();
        std::memcpy(tile + lane * sizeof scale, &scale, sizeof scale);
        uint8_t* word = tile + TILE * sizeof scale + lane % 16 * 4 + lane / 16 * 2;
        double rests = 0, squares = 0;
        for (at = 0; at < item.size(); at++) {
            const double exact = step <= MOST_SCALE ? item[at] / scale : 0, code = rounded(exact);
            word[at / 2 * 2 * TILE + at % 2] = uint8_t(code + 128);
            rests += (exact - code) * (exact - code), squares += exact * exact;
        }
        header[0] = std::max(header[0], std::sqrt(rests)), header[1] = std::max(header[1], std::sqrt(squares));
    }
}

Query Sketch::query(const double* vector) const {
    const double *centres = header_ + 2, *spreads = centres + width_;
    std::vector<double> user(2 * tiles.pairs);
    Query query;
    for (size_t at = 0; at < width_; at++) {
        user[at] = vector[at] * spreads[at];
        // The second term is far more than all the rounding of such sums in 64 bits, here and in the second pass.
        query.at_centre_ += vector[at] * centres[at] + std::abs(vector[at] * centres[at]) * 0x1p-30;
    }
    // A pair's two codes come to at most 128, so that its product with two bytes is under 2^15, where AVX2 saturates.
    const double unit = step_for(user, true);
    if (!(LEAST_UNIT <= unit && unit <= MOST_UNIT)) return query;
    double rests = 0, squares = 0, segments = 0;
    for (size_t first = 0; first < tiles.pairs; first += tiles.segment_pairs, segments++) {
        const size_t start = query.words_.size();
        query.words_.push_back(0);
        int sum = 0;
        for (size_t pair = first; pair < std::min(first + tiles.segment_pairs, tiles.pairs); pair++) {
            uint32_t word = 0;
            for (size_t half = 0; half < 2; half++) {
                const double exact = user[2 * pair + half] / unit, code = rounded(exact);
                word |= uint32_t(uint8_t(int(code))) << 8 * half;
                sum += int(code), rests += (exact - code) * (exact - code), squares += code * code;
            }
            query.words_.push_back(word * 0x10001);
        }
        query.words_[start] = uint16_t(-128 * sum) * 0x10001u;
    }
    const double margin = std::sqrt(squares) * header_[0] + std::sqrt(rests) * header_[1];
    // The first pass rounds twice for each segment and twice more, each time by at most 2^-24 of this.
    const double largest_sum = segments * 0x1p15 + margin;
    query.unit_ = unit, query.margin_ = margin + (segments + 1) * largest_sum * 0x1p-20;
    return query;
}

}  // namespace serrate
