// A request's body straight into flat arrays. It takes the common spellings, and checks no id's range.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace serrate {

enum class Kind { floats, integers, booleans };

struct Feature {
    std::string name;
    bool weighted;              // of a sparse one
    Kind kind;                  // of a dense one's values
    std::vector<size_t> shape;  // of a dense one's row
};

// A dense feature's values, in whichever of the two vectors suits them. Booleans are integers.
struct Numbers {
    std::vector<int64_t> integers;
    std::vector<double> floats;
    bool is_unsigned = false, is_signed = false;  // some were sent from 2^63 up, or below 0; never both
};

// As in `serrate.rows.Rows`, but dense values are flat, and one row where they are shared.
struct Parsed {
    size_t rows = 0;
    std::vector<int64_t> values, lengths, features, index;
    std::vector<double> weights;
    std::vector<Numbers> dense;
    std::vector<size_t> shared, outputs;  // positions in `Reader::features` and in `Reader::outputs`
    bool packed = false;
    std::vector<uint8_t> unsigned_ids;  // which `values` were sent from 2^63 up; empty if none was
};

// Any number of threads may share one.
class Reader {
public:
    // The first `sparse` features are the sparse ones.
    Reader(std::vector<Feature> features, size_t sparse, std::vector<std::string> outputs, size_t max_rows,
           size_t max_ids);
    Reader(const Reader&) = delete;

    // False where the body is wrong or unusual, and as soon as a count passes its limit.
    bool read(std::string_view body, bool json, Parsed& parsed) const;

    const std::vector<Feature> features;
    const size_t sparse;
    const std::vector<std::string> outputs;
    const size_t max_rows, max_ids;
    bool weighted = false;
    std::unordered_map<std::string_view, size_t> positions;
};

}  // namespace serrate
