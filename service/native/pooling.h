// A group of pooled lookups in a float32 matrix, in one pass, with no arrays in between.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

namespace serrate {

// The sparse part of `serrate.rows.Rows`.
struct Bags {
    const int64_t* values;    // (ids,)
    const float* weights;     // (ids,), or null
    const int64_t* lengths;   // (bags,)
    const int64_t* index;     // (rows, features)
    size_t ids, bags, rows, features;
};

struct Slot {
    size_t feature, first_row;
};

struct Pooling {
    const float* matrix;  // (height, width)
    size_t height, width;
    std::vector<Slot> slots;
    bool mean;

    // `pooled` is (rows, slots, width). Throws `std::out_of_range` rather than read outside an array.
    void pool(const Bags& bags, float* pooled) const;
};

}  // namespace serrate
