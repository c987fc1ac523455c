// A request in serrate's own spelling as `Columns`, from any cursor. `serrate.wire.document` is the specification.
#pragma once

#include <type_traits>
#include <utility>

#include "columns.h"

namespace serrate {

// Each method takes one value from the cursor.
template <class Cursor>
class DocumentReader : Collector {
public:
    DocumentReader(const Model& model, Cursor in, Columns& out) : Collector(model, out), in_(std::move(in)) {}

    void read() {
        enum Field { INSTANCES, INPUTS, SHARED, ROWS, ITEMS };
        static constexpr std::string_view FIELDS[] = {"instances", "inputs", "shared", "rows", "items"};
        unsigned seen = 0, given = 0;
        map(in_, [&](std::string_view key) {
            const auto option = std::find(model_.options.begin(), model_.options.end(), key);
            const size_t field =
                option == model_.options.end() ? one_of(key, FIELDS) : 5 + (option - model_.options.begin());
            if (!takes(field, seen)) return;
            given |= 1 << field;
            if (field == INSTANCES) instances();
            else if (field == INPUTS) each_name([&](std::string_view name) { return input(name); });
            else if (field == SHARED) each_name([&](std::string_view name) { return shared(name); });
            else if (field == ROWS) count_rows(size());
            else if (field == ITEMS) expect(in_.text() == "all");
            else if constexpr (IS_BYTES) pass_on(in_, *option);
        });
        in_.end();
        const unsigned form = given & (1 << INSTANCES | 1 << INPUTS | 1 << ITEMS);
        if ((out_.retrieves = form == 1 << ITEMS)) expect(model_.may_retrieve && !has_rows_), count_rows(1);
        expect(has_rows_ && __builtin_popcount(form) == 1);
    }

private:
    static constexpr bool IS_BYTES = std::is_base_of_v<Bytes, Cursor>;

    // The fields of any map that stands for a cell or a column, as bits.
    enum : unsigned {
        VALUES = 1,
        WEIGHTS = 2,
        LENGTHS = 4,
        OFFSETS = 8,
        DTYPE = 16,
        DATA = 32,
        SHAPE = 64,
        KEYS = 128
    };
    static constexpr std::string_view FORM_FIELDS[] = {
        "values",         "weights", "lengths", "offsets", "dtype", "data", "shape", "keys", "stride_per_key_per_rank",
        "inverse_indices"};

    struct Form {
        unsigned seen = 0;
        Flat flat;
        std::optional<Array> array;
        Kjt kjt;

        bool has_only(unsigned fields) const { return !(seen & ~fields); }
    };

    // A field may not repeat, and one that is null is as if it were left out.
    bool takes(size_t field, unsigned& seen) {
        expect(!(seen >> field & 1)), seen |= 1 << field;
        return in_.next() != Next::null || (in_.null(), false);
    }

    size_t size() {
        const Scalar sent = scalar(in_);
        return expect(sent.kind != Scalar::Kind::text), count_in(sent, INT64_MAX);
    }

    // `value` takes the value of a name that it knows, and says whether it did.
    template <class Value>
    void each_name(Value value) {
        next_ = 0;
        map(in_, [&](std::string_view name) { value(name) || (ignore(name), true); });
    }

    [[gnu::noinline]] void ignore(std::string_view name) {
        expect(model_.ignores(name));
        out_.had_unknown = true;
        note_key(name);
        if constexpr (IS_BYTES) skip(in_);
    }

    // Mostly they come in the model's order.
    [[gnu::always_inline]] int64_t feature_named(std::string_view name) {
        if (next_ < model_.features.size() && model_.features[next_].name == name) return next_++;
        const auto found = model_.places.find(name);
        return found == model_.places.end() ? NOT_FOUND : (next_ = found->second + 1) - 1;
    }

    void instances() {
        size_t rows = 0, gaps = 0;
        list(in_, [&] {
            admit_rows(++rows);
            each_name([&](std::string_view name) {
                const int64_t f = feature_named(name);
                if (f == NOT_FOUND) return false;
                RawColumn& column = out_.by_feature[f];
                if (column.place != RawColumn::Place::rows) claim(f, RawColumn::Place::rows);
                expect(std::exchange(column.last_row, rows) != rows);
                if (column.cells.size() < rows - 1) {
                    expect((gaps += rows - 1 - column.cells.size()) <= model_.most_cells);
                    column.cells.resize(rows - 1);
                }
                return add_cell(model_.features[f], column), true;
            });
        });
        count_rows(rows);
    }

    bool shared(std::string_view name) {
        const int64_t f = feature_named(name);
        return f != NOT_FOUND && (add_cell(model_.features[f], claim(f, RawColumn::Place::shared)), true);
    }

    bool input(std::string_view name) {
        const int64_t f = feature_named(name);
        if constexpr (!IS_BYTES) in_.at_column();
        const Next next = in_.next();
        if (f != NOT_FOUND && (next == Next::null || next == Next::list)) {
            RawColumn& column = claim(f, RawColumn::Place::column);
            if (next == Next::null) return in_.null(), column.is_given = false, true;
            const Feature& feature = model_.features[f];
            list(in_, [&] { admit_rows(column.cells.size() + 1), add_cell(feature, column); });
            return count_rows(column.cells.size()), true;
        }
        const auto kjt = model_.kjts.find(name);
        const ByName<size_t>* keys = kjt == model_.kjts.end() ? nullptr : &kjt->second;
        if (f == NOT_FOUND && !keys) return false;
        if (keys) note_key(name);
        const Form sent = form(f == NOT_FOUND || model_.features[f].is_sparse, keys);
        if (sent.seen & KEYS) return add_kjt(sent.flat, sent.kjt, keys->size()), true;
        expect(f != NOT_FOUND);
        if (sent.array) return add_array(f, *sent.array), true;
        expect(sent.has_only(VALUES | LENGTHS | OFFSETS | (model_.features[f].is_sparse ? WEIGHTS : 0u)));
        return add_flat(f, sent.flat), true;
    }

    [[gnu::always_inline]] void add_cell(const Feature& feature, RawColumn& column) {
        Cell cell{end(), 1};
        const Next next = in_.next();
        if (next == Next::other && feature.shape.size() < 2) {
            push(in_.scalar(out_.texts));
            count_ids(1, feature.row_size);
        } else {
            cell = longer_cell(feature, next);
            column.has_weights |= cell.weights != Cell::NONE;
        }
        column.cells.push_back(cell);
    }

    Cell longer_cell(const Feature& feature, Next next) {
        if (next == Next::null) return in_.null(), Cell{};
        Cell cell{end(), 0};
        if (next == Next::list && feature.shape.size() < 2) {
            expect(feature.is_sparse || !feature.shape.empty());
            cell.items = run(feature.is_sparse).size;
        } else if (next == Next::list) {
            list(in_, [&] { cell.items++, item(feature.shape, 1); });
        } else if (next == Next::other) {
            cell.items++, item(feature.shape, 1);
        } else {
            cell = cell_of(feature, form(feature.is_sparse));
        }
        count_ids(cell.items * feature.item_size, feature.row_size);
        return cell;
    }

    // Nested lists of the sizes from `dim` on. A bare value may stand for a list of one.
    void item(const std::vector<size_t>& shape, size_t dim) {
        if (dim == shape.size()) return push(scalar(in_));
        size_t count = 0;
        if (in_.next() == Next::list) list(in_, [&] { expect(++count <= shape[dim]), item(shape, dim + 1); });
        else count++, item(shape, dim + 1);
        expect(count == shape[dim]);
    }

    Cell cell_of(const Feature& feature, const Form& sent) {
        if (sent.array) {
            const auto& [values, shape] = *sent.array;
            const bool is_nested = feature.shape.size() > 1 && shape.ends_as(1, feature.shape, 1);
            expect(shape.rank == 1 || (!feature.is_sparse && (!shape.rank || is_nested)));
            expect(feature.item_size && values.size % feature.item_size == 0);
            return {values.start, uint32_t(values.size / feature.item_size)};
        }
        const Flat& flat = sent.flat;
        expect(feature.is_sparse && flat.values && sent.has_only(VALUES | WEIGHTS));
        if (!flat.weights) return {flat.values->start, flat.values->size};
        expect(feature.weighted && flat.weights->size == flat.values->size);
        check_weights(flat.weights->start, flat.weights->size);
        return {flat.values->start, flat.values->size, flat.weights->start};
    }

    // A list, or an array of one dimension.
    Span run(bool of_ids) {
        if (in_.next() == Next::list) return collect(of_ids, [&] { list(in_, [&] { push(scalar(in_)); }); });
        const std::optional<Array> array = form(of_ids).array;
        return expect(array && array->shape.rank == 1), array->run;
    }

    [[gnu::noinline]] Form form(bool of_ids, const ByName<size_t>* keys = nullptr) {
        Form sent;
        if constexpr (!IS_BYTES) {
            if (in_.next() == Next::array) {
                Array& array = sent.array.emplace();
                array.run = collect(of_ids, [&] { in_.array(*this, array.shape, out_.texts); });
                return sent;
            }
        }
        std::optional<Dtype> dtype;
        std::optional<std::string_view> data;
        std::optional<Shape> shape;
        bool has_keys = false;
        map(in_, [&](std::string_view key) {
            const size_t field = one_of(key, FORM_FIELDS);
            if (!takes(field, sent.seen)) return;
            switch (1u << field) {
                case VALUES: sent.flat.values = run(of_ids); break;
                case WEIGHTS: sent.flat.weights = run(false); break;
                case LENGTHS: sent.flat.lengths = run(false); break;
                case OFFSETS: sent.flat.offsets = run(false); break;
                case DTYPE: dtype = Dtype(one_of(in_.text(), DTYPE_NAMES)); break;
                case DATA: data = in_.binary(); break;
                case SHAPE: shape.emplace(), list(in_, [&] { shape->add(exact_size()); }); break;
                case KEYS: expect(has_keys = keys), read_keys(*keys, sent.kjt.keys); break;
                case KEYS << 1: sent.kjt.strides = runs(); break;
                default: sent.kjt.inverse_indices = runs();
            }
        });
        expect(has_keys == bool(sent.seen & KEYS));
        if (!(sent.seen & (DTYPE | DATA | SHAPE))) return sent;
        expect(dtype && dtype != Dtype::bfloat16 && data && sent.has_only(DTYPE | DATA | SHAPE));
        const Span values = collect(of_ids, [&] { append(*dtype, *data); });
        if (!shape) shape.emplace().add(values.size);
        expect(shape->product() == values.size);
        sent.array = {values, *shape};
        return sent;
    }

    size_t exact_size() {
        if constexpr (!IS_BYTES) expect(in_.at_python_integer());
        const Scalar sent = scalar(in_);
        return expect(sent.kind == Scalar::Kind::integer), sent.bits;
    }

    void read_keys(const ByName<size_t>& known, std::vector<int64_t>& keys) {
        const size_t first = keys_.size();
        list(in_, [&] {
            const std::string_view key = in_.text();
            const auto found = known.find(key);
            if (found == known.end()) expect(model_.ignores(key)), note_key(key), out_.had_unknown = true;
            expect(keys.size() < model_.most_cells);
            keys.push_back(found == known.end() ? NOT_FOUND : found->second);
        });
        require_distinct(first);
    }

    // One for each of a KJT's keys.
    std::vector<Span> runs() {
        std::vector<Span> found;
        if (in_.next() == Next::list) {
            list(in_, [&] { expect(found.size() < 1 << 20), found.push_back(run(false)); });
            return found;
        }
        const std::optional<Array> array = form(false).array;
        expect(array && array->shape.rank == 2 && array->shape.sizes[0] < 1 << 20);
        const uint32_t width = array->shape.sizes[1];
        for (uint32_t k = 0; k < array->shape.sizes[0]; k++) found.push_back({array->run.start + k * width, width});
        return found;
    }

    Cursor in_;
    size_t next_ = 0;  // the feature that is likely to be named next
};

}  // namespace serrate
