// A request's body straight into flat arrays. It takes the common spellings, and checks no id's range.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace serrate {

struct Feature {
    std::string name;
    bool weighted;              // of a sparse one
    bool integral;              // of a dense one
    std::vector<size_t> shape;  // of a dense one's row
};

// A run of numbers, in whichever of the two vectors suits them.
struct Numbers {
    std::vector<int64_t> integers;
    std::vector<double> floats;

    size_t size() const { return integers.size() + floats.size(); }
};

// As in `serrate.rows.Rows`, but dense values are flat, and one row where they are shared.
struct Parsed {
    size_t rows = 0;
    std::vector<int64_t> values, lengths, features, index;
    std::vector<double> weights;
    std::vector<Numbers> dense;
    std::vector<size_t> shared, outputs;  // positions in `Reader::features` and in `Reader::outputs`
    bool packed = false;
    bool unsigned_ids = false;  // some are from 2^63 up, and then none was sent as a negative number
};

// Any number of threads may share one.
class Reader {
public:
    // The first `sparse` features are the sparse ones.
    Reader(std::vector<Feature> features, size_t sparse, std::vector<std::string> outputs, size_t most_rows);
    Reader(const Reader&) = delete;

    // False where the body is wrong, too large or unusual.
    bool read(std::string_view body, bool json, Parsed& parsed) const;

    const std::vector<Feature> features;
    const size_t sparse;
    const std::vector<std::string> outputs;
    const size_t most_rows;
    bool weighted = false;
    std::unordered_map<std::string_view, size_t> positions;
};

}  // namespace serrate
