// Finds each user's best items, where a score follows from a dot product. No score is stored but the best so far.
//
// A first pass bounds every item's score by its `Sketch`, a tile at a time for all the users. A second computes, from
// the items' own numbers, the few scores whose bounds reach a user's floor. So the result is that of a plain sort.
#pragma once

#include <optional>
#include <string_view>

#include "sketch.h"

namespace serrate {

// From a dot product, which is summed in 64 bits, to a score. The last two give 32 bits.
enum class Link { none, rounding, sigmoid };
constexpr std::string_view LINK_NAMES[] = {"none", "rounding", "sigmoid"};

// The vectors of some items, as `engine/retrieval/values.py` has them. An item's place is its row here.
struct ItemBlock {
    std::vector<Part> parts;
    size_t count;
    std::optional<Sketch> sketch;
    const bool* current;   // by place
    size_t start;          // an item's position is this plus its row in its table
    const int64_t* rows;   // by place, or null where that is the row
    const int64_t* order;  // by place, or null where that is the position; the lowest wins a tie

    size_t position_of(size_t place) const { return start + (rows ? rows[place] : place); }
};

struct User {
    const double* vector;  // as wide as all the parts
    double offset;         // is added to each product
    size_t top_k;
    const bool* passing;            // by position, or null for all
    std::vector<int64_t> excluded;  // positions, ascending
    bool sifts;                     // if not, every item that passes is scored
};

struct Found {
    double score;
    uint32_t order, position;
};

struct ScanResult {
    std::vector<std::vector<Found>> best;  // for each user, best first and NaN last
    size_t scored = 0;                     // pairs, in the second pass
};

// Only the parts that are `used` count, and the users' vectors must be zero in the others.
ScanResult scan(const std::vector<ItemBlock>& blocks, const std::vector<bool>& used, Link link,
                const std::vector<User>& users);

}  // namespace serrate
