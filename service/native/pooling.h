// A group of lookups, in one pass from a batch's ids to its vectors. `serrate/graph/lookup.py` says what they mean.
#pragma once

#include <optional>

#include "kernels.h"

namespace serrate {

// A dense feature's numbers.
struct Column {
    enum Type { int64, int32, float32, float64 } type = int64;
    const char* data = nullptr;
    size_t row_bytes = 0, width = 0;
};

// `serrate.core.rows.Rows`, or as much of it as the lookups read.
struct Ids {
    const int64_t* values = nullptr;   // (ids,)
    const float* weights = nullptr;    // (ids,), or null
    const int64_t* lengths = nullptr;  // (bags,)
    const int64_t* index = nullptr;    // (rows, features)
    size_t ids = 0, bags = 0, rows = 0, features = 0;
    std::vector<Column> dense;  // by feature
};

// `serrate.graph.tables.overlay.ChangedRows`: rows that are read in place of the matrix's own.
struct ChangedRows {
    const int64_t* places;  // (count,)
    const uint8_t* rows;    // (count, row_bytes)
    const int64_t* starts;  // (buckets + 1,)
    size_t count, row_bytes, buckets, shift;
};

struct Source {
    size_t feature;
    std::optional<size_t> column;  // of a dense feature
    int64_t offset, modulus;
};

enum class Mode { sum, mean, max, none };
constexpr std::string_view MODE_NAMES[] = {"sum", "mean", "max", "none"};

struct Lookup {
    size_t first_row, rows;  // of its table, in the matrix
    std::vector<Source> sources;
    Mode mode;
    bool weighted;
    std::vector<float> position_weights;
    std::optional<size_t> skipped_row, pad_to, pad_row;

    bool reads_lists() const { return !sources[0].column; }
    bool jagged() const { return reads_lists() && mode == Mode::none && !pad_to; }
    size_t slots() const { return pad_to ? *pad_to : mode == Mode::none ? sources.size() : 1; }
};

// Its methods throw `std::out_of_range` rather than read outside an array.
class Pooling {
public:
    // The matrix is (height, row_bytes), and is not copied.
    Pooling(const uint8_t* matrix, size_t height, size_t row_bytes, Format format, size_t width,
            std::vector<Lookup> lookups);

    // Of the result: a row for each of the batch's or, if the lookup is jagged, for each id.
    std::pair<size_t, size_t> shape(const Ids& batch) const;
    // Where several of `changed` have a row, the last one wins. A large batch is shared by up to `threads` threads.
    void pool(const Ids& batch, const std::vector<ChangedRows>& changed, float* result, size_t threads) const;

    const std::vector<Lookup> lookups;

private:
    class Pass;

    size_t height(const Ids& batch, size_t first, size_t end) const;  // of the result for those rows

    const uint8_t* matrix_;
    size_t row_bytes_, width_, slots_ = 0;
    Format format_;
};

}  // namespace serrate
