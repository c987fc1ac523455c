// What the reader knows of a model. `serrate.wire.native` describes it, from the `InputSpec`.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "cursors.h"
#include "hashes.h"

namespace serrate {

constexpr int64_t NOT_FOUND = -1;

// The position of `name` among `names`.
template <size_t COUNT>
size_t one_of(std::string_view name, const std::string_view (&names)[COUNT]) {
    for (size_t at = 0; at < COUNT; at++) {
        if (names[at] == name) return at;
    }
    throw Unusual{};
}

enum class Dtype {
    int64,
    float32,
    int32,
    float64,
    int8,
    int16,
    uint8,
    uint16,
    uint32,
    uint64,
    boolean,
    float16,
    bfloat16
};
constexpr std::string_view DTYPE_NAMES[] = {"int64",  "float32", "int32",  "float64", "int8",    "int16",   "uint8",
                                            "uint16", "uint32",  "uint64", "bool",    "float16", "bfloat16"};

inline bool is_float(Dtype dtype) {
    return dtype == Dtype::float32 || dtype == Dtype::float64 || dtype >= Dtype::float16;
}

// As it is sent. In `Rows`, a bfloat16 is a float32.
inline size_t bytes_of(Dtype dtype) {
    static constexpr size_t BYTES[] = {8, 4, 4, 8, 1, 2, 1, 2, 4, 8, 1, 2, 2};
    return BYTES[size_t(dtype)];
}

// The cache lines in which a short array begins and ends.
template <class T>
void prefetch_ends(const T* first, size_t count) {
    __builtin_prefetch(first), __builtin_prefetch(first + count - (count > 0));
    asm volatile("");  // or GCC drops the calls of a function that only prefetches
}

// The table that `serrate.core.vocabulary` lays out.
class Vocabulary {
public:
    // `normalised` finds a word whose accents are encoded another way.
    Vocabulary(const char* table, std::function<int64_t(std::string_view)> normalised) : normalised_(normalised) {
        const auto* header = reinterpret_cast<const uint64_t*>(table);
        size_ = header[0], mask_ = header[1], offsets_ = header + 4;
        slots_ = reinterpret_cast<const uint32_t*>(offsets_ + size_ + 1);
        text_ = reinterpret_cast<const char*>(slots_ + header[2]);
    }

    size_t size() const { return size_; }

    static std::string_view key_of(const uint64_t& bits) { return {reinterpret_cast<const char*>(&bits), 8}; }

    std::string_view word(size_t id) const { return {text_ + offsets_[id], offsets_[id + 1] - offsets_[id]}; }

    int64_t find(uint64_t bits) const { return exactly(key_of(bits)); }

    int64_t find(std::string_view word) const {
        const int64_t id = exactly(word);
        return id != NOT_FOUND || is_ascii(word) ? id : normalised_(word);
    }

    int64_t exactly(std::string_view key) const {
        for (const uint32_t* slot = home_of(key); *slot; slot++) {
            if (key == word(*slot - 1)) return *slot - 1;
        }
        return NOT_FOUND;
    }

    void prefetch_words(const int64_t* ids, size_t count) const {
        for (size_t at = 0; at < count; at++) prefetch_ends(offsets_ + ids[at], 2);
        for (size_t at = 0; at < count; at++) prefetch_ends(word(ids[at]).data(), word(ids[at]).size());
    }

    // Brings into the cache what finding some words will read. One word is three misses, each of which waits for the
    // one before: a slot, an offset and the text. Here each of those steps is taken for many words, so they overlap.
    class Prefetcher {
    public:
        explicit Prefetcher(const Vocabulary& words) : words_(words) {}

        void add(std::string_view key) {
            prefetch_ends(homes_[count_++] = words_.home_of(key), 2);
            if (count_ == AT_ONCE) flush();
        }

        void flush() {
            int64_t ids[AT_ONCE * LONGEST_RUN];
            size_t found = 0;
            for (size_t at = 0; at < count_; at++) {
                for (size_t i = 0; i < LONGEST_RUN && homes_[at][i]; i++) ids[found++] = homes_[at][i] - 1;
            }
            words_.prefetch_words(ids, found), count_ = 0;
        }

    private:
        static constexpr size_t AT_ONCE = 256, LONGEST_RUN = 3;

        const Vocabulary& words_;
        const uint32_t* homes_[AT_ONCE];
        size_t count_ = 0;
    };

private:
    const uint32_t* home_of(std::string_view key) const { return slots_ + (xxh64(key) & mask_); }

    uint64_t size_, mask_;
    const uint64_t* offsets_;
    const uint32_t* slots_;
    const char* text_;
    std::function<int64_t(std::string_view)> normalised_;
};

// `size` ids from `first` on, where 0 stands for 2^64.
struct Cycle {
    int64_t first;
    uint64_t size;

    // The one with the same remainder.
    int64_t wrap(__int128 number) const {
        if (!size) return number;
        if (!first && number >= 0)
            return (number | size) >> 32 ? uint64_t(number) % size : uint32_t(number) % uint32_t(size);
        return first + ((number - first) % size + size) % size;
    }
};

// As `serrate.core.bounds.IdColumn`.
struct IdColumn {
    bool is_id;
    int64_t min, max;
    Cycle cycle, hashes;
    int64_t fallback;

    bool holds(int64_t id) const { return (min <= id) & (id <= max); }
};

// The sizes that an export allows for a row's first dimension.
struct Width {
    std::string symbol;
    size_t min, step;
};

struct Feature {
    enum class Spelling { integer, text, hexadecimal, sha256, murmur3, murmur3_unsigned, xxh64 };
    enum class Policy { reject, modulo, drop, fallback };
    enum class Side { none, left, right };

    std::string name;
    Dtype dtype;
    bool is_sparse = false, weighted = false;
    std::vector<size_t> shape;              // of a dense one's row
    size_t row_size = 0, item_size = 1;     // in values; a sparse one's row has no size
    size_t min_length, max_length, cut_to;  // of a list
    std::vector<IdColumn> columns;          // until they repeat
    Spelling spelling;
    Policy policy;
    std::optional<Vocabulary> vocabulary;
    std::optional<Width> width;
    Side pad = Side::none;
    bool keeps_last = false;
    Scalar pad_id = NULL_SCALAR, least = NULL_SCALAR, most = NULL_SCALAR;  // a dense one's padding and limits
    std::vector<Scalar> defaults;                                          // a row
    std::optional<size_t> length_of, aligned_with;
    bool keeps_ids = false, keeps_floats = false;  // no rule changes or refuses one that is in range, or finite
    std::optional<size_t> stored_at;               // its bag among an item's, or its offset in an item's record
    size_t block = 0, column = 0;                  // where a dense one lies in `Rows`

    bool takes_lists() const { return width || pad != Side::none; }

    bool takes_flat_form() const { return is_sparse || (takes_lists() && shape.size() == 1); }

    const IdColumn& column_at(size_t place) const {
        return columns[columns.size() == 1 ? 0 : place < columns.size() ? place : place % columns.size()];
    }
};

// The arrays of a `serrate.core.items.table.ItemTable`.
struct ItemTable {
    int64_t start;  // its first position
    Vocabulary rows;
    const int32_t* by_id;  // if the keys are small integers
    size_t ids, record_bytes;
    const int64_t *offsets, *values;
    const float* weights;
    const uint8_t* records;
};

// As `serrate.core.items.stored.Items`.
struct Items {
    size_t key;
    int64_t stand_in;
    size_t bags, row_values;
    const bool* alive;
    std::vector<ItemTable> tables;  // the newest first

    const ItemTable& table_at(int64_t position) const {
        const ItemTable* table = tables.data();
        while (position < table->start) table++;
        return *table;
    }

    // `row_in` looks for a key in one table.
    template <class Find>
    int64_t position(Find row_in) const {
        for (const ItemTable& table : tables) {
            const int64_t row = row_in(table);
            if (row != NOT_FOUND) return tables.size() == 1 || alive[table.start + row] ? table.start + row : NOT_FOUND;
        }
        return NOT_FOUND;
    }
};

// Those features that are one number share a block for each dtype.
struct Block {
    std::vector<size_t> features;
    bool of_scalars;
};

template <class Value>
using ByName = std::unordered_map<std::string_view, Value>;

// What an Open Inference tensor holds.
struct Slot {
    enum class Part { values, lengths, offsets, weights, whole };

    size_t feature;
    Part part;
};

// Any number of threads may share one.
struct Model {
    std::vector<Feature> features;  // sparse ones first
    size_t sparse = 0;
    bool weighted = false, ignores_unknown;
    std::vector<Block> blocks;
    ByName<size_t> places;
    ByName<ByName<size_t>> kjts;  // by argument, then by key
    ByName<Slot> tensors;
    std::vector<std::string_view> options;
    std::optional<Items> items;  // where they hold features
    bool may_retrieve;
    size_t max_depth, max_ids, most_rows, most_cells, most_values;

    bool ignores(std::string_view name) const { return ignores_unknown && !places.count(name) && !kjts.count(name); }
};

}  // namespace serrate
