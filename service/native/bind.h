// `Columns` into checked rows. `serrate.wire.bind` is the specification.
#pragma once

#include "values.h"

namespace serrate {

// As `serrate.core.rows.Rows`, with what a `serrate.wire.bind.Bound` adds.
struct Bound {
    struct Tensor {
        std::vector<uint8_t> bytes;
        size_t width = 0;      // the first dimension of a row, unless the block is of scalars
        bool repeats = false;  // it has one row, which stands for all
    };

    std::vector<int64_t> values, lengths, features, index, positions, named;
    std::vector<std::pair<size_t, Scalar>> unknown;  // the rows whose key is no item's, with that key as a word
    std::vector<float> weights;
    std::vector<Tensor> blocks;
    std::vector<size_t> shared;
    std::vector<Uses> uses;  // by feature
    bool whole_items = true;  // every row takes all the stored features from its item
};

// As an array holds it.
inline Dtype held_as(Dtype dtype) { return dtype == Dtype::bfloat16 ? Dtype::float32 : dtype; }

// Throws `Unusual`. With `suspects`, it marks the rows that have a fault and goes on, and `out` holds anything.
void bind_columns(const Model& model, Columns& columns, Bound& out, std::vector<uint8_t>* suspects = nullptr);

}  // namespace serrate
