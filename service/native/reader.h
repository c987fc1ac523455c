// A request's body straight into flat arrays. It takes the common spellings, and checks no plain id's range.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "words.h"

namespace serrate {

enum class Kind { floats, integers, booleans };

// A dense feature's values, in whichever of the two vectors suits them. Booleans are integers.
struct Numbers {
    std::vector<int64_t> integers;
    std::vector<double> floats;
    bool is_unsigned = false, is_signed = false;  // some were sent from 2^63 up, or below 0; never both
};

struct Feature {
    std::string name;
    bool weighted;              // of a sparse one
    Kind kind;                  // of a dense one's values
    std::vector<size_t> shape;  // of a dense one's row
    std::optional<Words> words;
    Numbers defaults;        // a dense one's row, if it has a default
    bool takes_nan = false;  // some default is NaN, and a NaN that is sent in its column is a gap

    size_t default_size() const { return defaults.integers.size() + defaults.floats.size(); }
};

// As in `serrate.core.rows.Rows`, but dense values are flat, and one row where they are shared.
struct Parsed {
    size_t rows = 0;
    std::vector<int64_t> values, lengths, features, index;
    std::vector<double> weights;
    std::vector<Numbers> dense;
    std::vector<size_t> shared, outputs;  // positions in `Reader::features` and in `Reader::outputs`
    bool packed = false, had_unknown = false;
    size_t top_k = 0;
    std::optional<size_t> rank_by;
    std::vector<Uses> uses;  // by feature, if any has words or a default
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

    std::vector<Feature> features;
    const size_t sparse;
    const std::vector<std::string> outputs;
    const size_t max_rows, max_ids;
    bool weighted = false, has_rules = false;
    std::optional<std::unordered_set<std::string>> never_ignored;  // if set, other unknown features are ignored
    std::unordered_map<std::string_view, size_t> positions;
};

}  // namespace serrate
