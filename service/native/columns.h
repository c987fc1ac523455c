// What a request sent, with no rule applied, and the steps that every format takes to fill it in.
// `serrate.wire.columns` and `serrate.wire.forms` are the specification.
#pragma once

#include <algorithm>
#include <array>
#include <utility>

#include "model.h"

namespace serrate {

// A count has passed its limit: `InputSpec` has a method that admits each kind.
struct TooMany {
    const char* what;
    size_t count;
};

// Some of `Columns::values`.
struct Span {
    uint32_t start = 0, size = 0;
};

// One row's value, as a list of items that lie together in `Columns::values`.
struct Cell {
    static constexpr uint32_t NONE = UINT32_MAX;

    uint32_t start = 0, items = NONE, weights = NONE;

    bool is_absent() const { return items == NONE; }
};

struct RawColumn {
    enum class Place { nowhere, shared, rows, column };

    std::vector<Cell> cells;      // those past its end are absent
    std::vector<uint32_t> index;  // each row's cell, if `is_indexed`
    Place place = Place::nowhere;
    bool is_given = false, is_indexed = false, has_weights = false;
    size_t last_row = 0;  // that named it, counting from 1

    bool is_shared() const { return place == Place::shared; }

    size_t count(size_t rows) const { return is_shared() || is_indexed ? cells.size() : rows; }

    size_t cell_of(size_t row) const { return is_shared() ? 0 : is_indexed ? index[row] : row; }

    Cell operator[](size_t at) const { return at < cells.size() ? cells[at] : Cell{}; }
};

struct Columns {
    std::vector<Scalar> values;
    std::string texts;
    std::vector<RawColumn> by_feature;
    size_t rows = 0;
    bool had_unknown = false, retrieves = false;
    std::vector<std::pair<std::string_view, std::string>> rest;  // the fields that are Python's to read, as sent

    // Keeps its memory.
    void reset(const Model& model, size_t body_bytes);

    // An id in any spelling.
    Scalar integer_of(Scalar sent) const { return sent.is_integer() ? sent : spelled_integer(sent); }

private:
    Scalar spelled_integer(Scalar sent) const;
};

struct Shape {
    size_t rank = 0;
    std::array<size_t, 16> sizes;

    void add(size_t size) { expect(rank < sizes.size() && size <= INT32_MAX), sizes[rank++] = size; }

    size_t product() const;

    // Whether its sizes from `from` on are those of `other` from `other_from` on.
    bool ends_as(size_t from, const std::vector<size_t>& other, size_t other_from) const;
};

struct Array {
    Span run;
    Shape shape;
};

struct Flat {
    std::optional<Span> values, lengths, offsets, weights;
};

struct Kjt {
    std::vector<int64_t> keys;  // each a feature, or `NOT_FOUND` if it is ignored
    std::optional<std::vector<Span>> strides, inverse_indices;
};

// Each format's reader is one. Its methods throw `Unusual` or `TooMany`.
class Collector {
public:
    Collector(const Model& model, Columns& out) : model_(model), out_(out) {}

    uint32_t end() const { return out_.values.size(); }

    [[gnu::always_inline]] void push(const Scalar value) {
        if (__builtin_expect(out_.values.size() >= stop_, 0)) overflow();
        out_.values.push_back(value);
    }

    Span append(Dtype dtype, std::string_view data);

protected:
    static constexpr size_t KJT_PADDING = 2, HARMLESS_COUNT = 1 << 20;

    // What `read` pushes. If those are ids, it is stopped at their limit.
    template <class Read>
    Span collect(bool are_ids, Read read) {
        const size_t start = end(), before = stop_;
        if (are_ids) stop_ = std::min(stop_, start + model_.max_ids - ids_ + KJT_PADDING);
        read();
        stop_ = before;
        return {uint32_t(start), uint32_t(end() - start)};
    }

    void count_ids(size_t values, size_t free = 0) {
        if (values > free && (ids_ += values - free) > model_.max_ids) throw TooMany{"ids", ids_};
    }

    void admit_rows(size_t rows) const {
        if (rows > model_.most_rows) throw TooMany{"rows", rows};
    }

    size_t count_in(Scalar sent, size_t most) const {
        const uint64_t count = out_.integer_of(sent).bits;
        return expect(count <= most), count;
    }

    void count_rows(size_t rows);
    RawColumn& claim(size_t f, RawColumn::Place place);
    void check_weights(uint32_t start, size_t count) const;
    void add_array(size_t f, Array array);
    void add_flat(size_t f, const Flat& flat);
    void add_kjt(const Flat& flat, const Kjt& kjt, size_t keys);

    // These two hold a cursor to the limit on depth. `entry` takes the value of each key, and no key may repeat.
    template <class Cursor, class Item>
    [[gnu::always_inline]] void list(Cursor& in, Item item) {
        expect(++depth_ <= model_.max_depth), in.list(item), depth_--;
    }

    template <class Cursor, class Entry>
    void map(Cursor& in, Entry entry) {
        const size_t first = keys_.size();
        expect(++depth_ <= model_.max_depth), in.map(entry), depth_--;
        if (keys_.size() > first) require_distinct(first);
    }

    // For a key whose repeats nothing else would show. Two with one hash are left to Python.
    void note_key(std::string_view key) { expect(is_utf8(key)), keys_.push_back(xxh64(key)); }

    void require_distinct(size_t first);

    template <class Cursor>
    void skip(Cursor& in) {
        const size_t texts = out_.texts.size();
        if (++skipped_ > most_skipped_) throw TooMany{"misplaced", HARMLESS_COUNT + 1};
        switch (in.next()) {
            case Next::list: list(in, [&] { skip(in); }); break;
            case Next::map: map(in, [&](std::string_view key) { note_key(key), skip(in); }); break;
            case Next::null: in.null(); break;
            default: in.scalar(out_.texts), out_.texts.resize(texts);
        }
    }

    // A list or a map here is no value of any feature, but it may lie where nothing is read.
    template <class Cursor>
    [[gnu::always_inline]] Scalar scalar(Cursor& in) {
        const Next next = in.next();
        if (next == Next::other) return in.scalar(out_.texts);
        if (next == Next::null) return in.null(), NULL_SCALAR;
        const size_t before = std::exchange(most_skipped_, skipped_ + HARMLESS_COUNT - misplaced_), first = skipped_;
        skip(in), misplaced_ += skipped_ - first, most_skipped_ = before;
        return OTHER_SCALAR;
    }

    // Hands the next value to Python, unless it is so large that it needs counting first.
    template <class Cursor>
    void pass_on(Cursor& in, std::string_view name) {
        const size_t before = skipped_;
        out_.rest.emplace_back(name, in.span([&] { skip(in); }));
        expect(skipped_ - before <= model_.most_rows + (1 << 16));
    }

    const Model& model_;
    Columns& out_;
    std::vector<uint64_t> keys_;
    bool has_rows_ = false;

private:
    [[noreturn]] void overflow() const;
    void count_repeats(Span values, const std::vector<Cell>& cells);
    bool read_spans(const Flat& flat, size_t own_size, std::vector<Cell>& cells);

    size_t stop_ = model_.most_values, ids_ = 0, depth_ = 0, repeated_ = 0;
    size_t skipped_ = 0, most_skipped_ = SIZE_MAX, misplaced_ = 0;  // values; the last in lists where a value belongs
};

// The formats.
void read_body(const Model& model, std::string_view body, bool json, Columns& out);
void read_tensors(const Model& model, std::string_view head, std::string_view binary, Columns& out);
void read_message(const Model& model, std::string_view message, Columns& out);

}  // namespace serrate
