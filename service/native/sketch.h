// A copy of some items' vectors in 8 bits, which gives an upper bound on each one's dot product with a user's vector.
//
// Each column is centred and divided by its spread, so that none drowns the others. What is left of an item is
// `scale * (codes + rest)`, with whole codes and a scale of its own, and a user's vector is `unit * (codes' + rest')`.
// Their product is `scale * unit` times
//
//     codes' . codes  +  codes' . rest  +  rest' . (codes + rest)
//
// The first term is computed exactly. By Cauchy-Schwarz the others are at most `|codes'| * longest rest + |rest'| *
// longest item`, which is one number for each user: the margin.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace serrate {

constexpr size_t TILE = 32;  // items

// Some columns of the items' vectors. The strides count floats.
struct Part {
    const float* data;
    size_t width;
    ptrdiff_t row_stride, column_stride;

    const float* row(size_t place) const { return data + ptrdiff_t(place) * row_stride; }
};

// A tile has its items' scales and then, for each pair of columns, a 16-bit word for each item: its two codes, plus
// 128. The first 16 items have the even words. The pairs of one segment are summed in 16 bits.
struct Tiles {
    const uint8_t* data;
    size_t pairs, segment_pairs;

    size_t bytes() const { return TILE * (sizeof(float) + 2 * pairs); }
};

// One user, as the first pass takes it. An item survives where `(codes' . codes + margin) * scale` reaches `floor`.
struct Probe {
    // For each segment, the word that takes the 128s out of its sum, and then one for each pair. All are there twice.
    const uint32_t* words;
    float margin, floor;  // both times 2^16
};

// The items of one tile that survive for one probe, as a bit for each.
struct Survivors {
    uint32_t tile, probe, items;
};

// A user's vector in the terms of one sketch.
class Query {
public:
    // Lets only those items survive whose product with the vector may be `least` or more.
    Probe probe(double least) const;
    // If not, every item survives: the vector is zero or not finite.
    bool has_bound() const { return unit_ > 0; }

private:
    friend class Sketch;
    std::vector<uint32_t> words_;
    double unit_ = 0, margin_ = 0, at_centre_ = 0;
};

// It owns no memory. Its slots hold the items in a scattered order, so that any first few are a fair sample of all.
class Sketch {
public:
    Sketch(const uint8_t* memory, size_t count, size_t width);

    size_t bytes() const { return header_bytes() + tile_count() * tiles.bytes(); }
    size_t tile_count() const { return (count_ + TILE - 1) / TILE; }
    size_t place_of(size_t slot) const { return slot * stride_ % count_; }

    // Fills `memory`, which is the one that it was made with. The parts lie side by side.
    void write(const std::vector<Part>& parts, uint8_t* memory) const;
    Query query(const double* vector) const;

    Tiles tiles;

private:
    // The longest rest, the longest item, each column's centre, and each column's spread.
    size_t header_bytes() const { return ((2 + 2 * width_) * sizeof(double) + 63) / 64 * 64; }
    void measure_columns(const std::vector<Part>& parts, double* centres, double* spreads) const;
    double step_for(const std::vector<double>& vector, bool by_pairs) const;

    const double* header_;
    size_t count_, width_, stride_;
};

}  // namespace serrate
