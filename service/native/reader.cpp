#include "reader.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "cursors.h"

namespace serrate {
namespace {

constexpr int64_t NO_BAG = -1;
constexpr size_t IGNORED_DEPTH = 3;  // of the lists and maps in an unknown feature's value

// The fields of a packed array.
struct Packed {
    bool has_dtype = false, has_data = false, has_shape = false;
    std::string dtype;
    std::string_view data;
    std::optional<std::vector<size_t>> shape;
};

struct Float16 {
    uint16_t bits;

    explicit operator double() const {
        const int exponent = bits >> 10 & 31, fraction = bits & 1023;
        expect(exponent < 31);  // finite
        const double size = double(int64_t(exponent ? fraction + 1024 : fraction * 2) << exponent) * 0x1p-25;
        return bits >> 15 ? -size : size;
    }
};

struct Boolean {
    uint8_t byte;

    explicit operator int64_t() const { return byte != 0; }
};

// `push_back` of a temporary goes through a call that is not inlined.
inline void push(std::vector<int64_t>& into, const int64_t value) { into.push_back(value); }

// Returns how many numbers there were, which is at most `limit`.
template <class Sent, class Held>
size_t append(std::string_view data, std::vector<Held>& into, size_t limit) {
    const size_t first = into.size(), count = data.size() / sizeof(Sent);
    expect(data.size() % sizeof(Sent) == 0 && count <= limit);
    into.resize(first + count);
    for (size_t i = 0; i < count; i++) {
        Sent value;
        std::memcpy(&value, data.data() + i * sizeof value, sizeof value);
        into[first + i] = Held(value);
        if constexpr (std::is_integral_v<Sent> && std::is_floating_point_v<Held>) {
            expect(std::abs(into[first + i]) < 0x1p53);  // or it would be rounded twice on its way to a float32
        }
    }
    return count;
}

// As `append`. Floats are not taken as integers.
template <class Held>
size_t unpack(const Packed& packed, std::vector<Held>& into, size_t limit) {
    expect(packed.has_data);
    const std::string_view dtype = packed.dtype, data = packed.data;
    if constexpr (std::is_floating_point_v<Held>) {
        if (dtype == "float32") return append<float>(data, into, limit);
        if (dtype == "float64") return append<double>(data, into, limit);
        if (dtype == "float16") return append<Float16>(data, into, limit);
    }
    if (dtype == "int64") return append<int64_t>(data, into, limit);
    if (dtype == "int32") return append<int32_t>(data, into, limit);
    if (dtype == "int16") return append<int16_t>(data, into, limit);
    if (dtype == "int8") return append<int8_t>(data, into, limit);
    if (dtype == "uint64") return append<uint64_t>(data, into, limit);
    if (dtype == "uint32") return append<uint32_t>(data, into, limit);
    if (dtype == "uint16") return append<uint16_t>(data, into, limit);
    expect(dtype == "uint8");
    return append<uint8_t>(data, into, limit);
}

// An array of one dimension.
template <class Held>
void unpack_run(const Packed& packed, std::vector<Held>& into, size_t limit) {
    const size_t size = unpack(packed, into, limit);
    expect(!packed.shape || packed.shape == std::vector{size});
}

// One body's reading. Each method takes one value from the cursor.
template <class Cursor>
class Reading {
public:
    Reading(const Reader& model, std::string_view body, Parsed& parsed)
        : model_(model), in_(body), out_(parsed), width_(model.sparse), places_(model.features.size()) {
        out_.dense.resize(model.features.size() - width_);
        if (model.has_rules) out_.uses.resize(model.features.size());
        const size_t guess = std::min<size_t>(body.size() / 6, 1 << 16);
        for (auto* array : {&out_.values, &out_.lengths, &out_.features}) array->reserve(guess);
    }

    void envelope() {
        bool by_row = false, by_column = false;
        struct { bool instances, inputs, shared, outputs, packed, rows, top_k, rank_by; } seen{};
        std::optional<size_t> stated;
        in_.map([&](std::string_view key) {
            if (key == "instances") field(seen.instances, [&] { by_row = true, in_.list([&] { instance(); }); });
            else if (key == "inputs") field(seen.inputs, [&] { by_column = true, columns(); });
            else if (key == "shared") field(seen.shared, [&] { each_feature([&](size_t f) { shared_cell(f); }); });
            else if (key == "outputs") field(seen.outputs, [&] { outputs(); });
            else if (key == "packed") field(seen.packed, [&] { out_.packed = in_.boolean(); });
            else if (key == "top_k") field(seen.top_k, [&] { out_.top_k = count(), expect(out_.top_k); });
            else if (key == "rank_by") field(seen.rank_by, [&] { out_.rank_by = output(); });
            else if (key == "items" || key == "exclude") in_.null();
            else expect(key == "rows"), field(seen.rows, [&] { stated = count(); });
        });
        in_.end();
        expect(by_row != by_column && out_.rows && stated.value_or(out_.rows) == out_.rows);
        finish(by_column);
    }

private:
    // Where the body has a feature.
    struct Place {
        size_t last_map = 0;  // in which its name stood, counting from 1
        size_t own_rows = 0;
        bool shared = false, has_column = false;
        int64_t bag = NO_BAG;  // its shared one, or its column's first
    };

    static void once(bool& seen) { expect(!seen), seen = true; }

    // A field that may be null, which is as if it were left out.
    template <class Value>
    void field(bool& seen, Value value) {
        once(seen);
        in_.next() == Next::null ? in_.null() : value();
    }

    template <class Value>
    void each_feature(Value value) {
        const size_t map = ++maps_;
        size_t f = 0;
        in_.map([&](std::string_view name) {
            if (f >= places_.size() || model_.features[f].name != name) {  // mostly they come in the model's order
                const auto found = model_.positions.find(name);
                if (found == model_.positions.end()) return ignore(name);
                f = found->second;
            }
            expect(places_[f].last_map != map);
            places_[f].last_map = map;
            value(f++);
        });
    }

    [[gnu::noinline]] void ignore(std::string_view name) {
        expect(model_.never_ignored && !model_.never_ignored->count(std::string(name)) && is_utf8(name));
        out_.had_unknown = true;
        skip(IGNORED_DEPTH);
    }

    void skip(size_t depth) {
        switch (in_.next()) {
            case Next::list: expect(depth), in_.list([&] { skip(depth - 1); }); break;
            case Next::map: expect(depth), in_.map([&](auto key) { expect(is_utf8(key)), skip(depth - 1); }); break;
            case Next::null: in_.null(); break;
            case Next::other: in_.skip_scalar();
        }
    }

    void instance() {
        expect(++out_.rows <= model_.max_rows);
        const size_t first = out_.index.size();
        out_.index.resize(first + width_, NO_BAG);
        each_feature([&](size_t f) {
            if (f < width_) out_.index[first + f] = out_.lengths.size();
            else fill_rows(f, out_.rows - 1);
            places_[f].own_rows++;
            cell(f);
        });
    }

    void shared_cell(size_t f) {
        places_[f].shared = true;
        places_[f].bag = out_.lengths.size();
        out_.shared.push_back(f);
        cell(f);
    }

    void columns() {
        each_feature([&](size_t f) { field(places_[f].has_column, [&] { column(f); }); });
    }

    void column(size_t f) {
        size_t rows = 0;
        places_[f].bag = out_.lengths.size();
        if (in_.next() == Next::list) in_.list([&] { expect(++rows <= model_.max_rows), cell(f); });
        else rows = f < width_ ? flat_column(f) : packed_dense_column(f);
        expect(rows && rows <= model_.max_rows && (!out_.rows || rows == out_.rows));
        places_[f].own_rows = out_.rows = rows;
    }

    void outputs() {
        in_.list([&] { expect(out_.outputs.size() < model_.outputs.size()), out_.outputs.push_back(output()); });
        expect(!out_.outputs.empty());
    }

    size_t output() {
        const auto found = std::find(model_.outputs.begin(), model_.outputs.end(), in_.text());
        expect(found != model_.outputs.end());
        return found - model_.outputs.begin();
    }

    // One row's value.
    void cell(size_t f) {
        if (f >= width_) return dense_cell(f, 0);
        const size_t first = out_.values.size();
        switch (in_.next()) {
            case Next::list: listed_ids(f); break;
            case Next::map: weighted_cell(f); break;
            case Next::null: in_.null(); break;
            case Next::other: model_.features[f].words ? word(f) : id();
        }
        push(out_.lengths, out_.values.size() - first);
        end_bags(f);
    }

    [[gnu::always_inline]] void id() {
        const Integer id = in_.integer();
        expect(out_.values.size() < model_.max_ids);
        if (int64_t(id.bits) < 0 && !id.negative) mark_unsigned(out_.values.size());
        push(out_.values, id.bits);
    }

    void listed_ids(size_t f) { model_.features[f].words ? in_.list([&] { word(f); }) : in_.list([&] { id(); }); }

    void word(size_t f) { expect(out_.values.size() < model_.max_ids), push(out_.values, word_id(f, 0)); }

    int64_t word_id(size_t f, size_t position) {
        const Words& words = *model_.features[f].words;
        if (words.spelling == Words::Spelling::integer) return words.id_of(in_.integer().bits, position, out_.uses[f]);
        return words.id_of(in_.text(), position, out_.uses[f]);
    }

    // Those from `first` on came packed, and the feature has a vocabulary.
    void look_up(size_t f, std::vector<int64_t>& numbers, size_t first) {
        const Words& words = *model_.features[f].words;
        expect(words.spelling == Words::Spelling::integer);
        for (size_t i = first; i < numbers.size(); i++) numbers[i] = words.id_of(numbers[i], i, out_.uses[f]);
    }

    void mark_unsigned(size_t position) {
        auto& marks = out_.unsigned_ids;
        if (position >= marks.size()) marks.resize(2 * position + 64);  // `finish` cuts it to size
        marks[position] = true;
    }

    void weighted_cell(size_t f) {
        bool values = false, weights = false;
        in_.map([&](std::string_view key) {
            if (key == "values") once(values), ids(f);
            else expect(key == "weights"), field(weights, [&] { weight_run(f); });
        });
        expect(values);
        check_weights();
    }

    // The bags that have no feature yet are `f`'s.
    void end_bags(size_t f) {
        while (out_.features.size() < out_.lengths.size()) push(out_.features, f);
        if (model_.weighted) out_.weights.resize(out_.values.size(), 1);
    }

    void dense_cell(size_t f, size_t depth) {
        const Feature& feature = model_.features[f];
        const auto& shape = feature.shape;
        Numbers& into = out_.dense[f - width_];
        if (model_.has_rules && in_.next() == Next::null) {
            expect(!depth || depth == shape.size());
            in_.null(), fill(f, depth ? 1 : feature.default_size());
        } else if (depth < shape.size() && (in_.next() == Next::list || depth + 1 < shape.size() || shape[depth] != 1)) {
            size_t items = 0;
            in_.list([&] { expect(++items <= shape[depth]), dense_cell(f, depth + 1); });
            expect(items == shape[depth]);
        } else if (feature.kind == Kind::floats) {
            into.floats.push_back(in_.number());
            if (feature.takes_nan) count_nans(f, into.floats.size() - 1);
        } else if (feature.words) {
            push(into.integers, word_id(f, into.integers.size()));
        } else if (feature.kind == Kind::booleans && in_.at_boolean()) {
            push(into.integers, in_.boolean());
        } else {
            const Integer value = in_.integer();
            if (int64_t(value.bits) < 0) (value.negative ? into.is_signed : into.is_unsigned) = true;
            expect(!(into.is_signed && into.is_unsigned));
            push(into.integers, value.bits);
        }
    }

    // The next `count` values of a dense feature are its defaults.
    void fill(size_t f, size_t count) {
        const Feature& feature = model_.features[f];
        Numbers& into = out_.dense[f - width_];
        expect(feature.default_size() && (defaults_ += count) <= model_.max_ids);
        out_.uses[f].defaults += count;
        const auto extend = [count](auto& values, const auto& row) {
            for (size_t i = 0; i < count; i++) values.push_back(row[row.size() > 1 ? values.size() % row.size() : 0]);
        };
        if (feature.kind == Kind::floats) return extend(into.floats, feature.defaults.floats);
        extend(into.integers, feature.defaults.integers);
        expect(!((into.is_signed |= feature.defaults.is_signed) && into.is_unsigned));
    }

    // Until a dense feature has that many rows.
    void fill_rows(size_t f, size_t rows) {
        const size_t lacking = rows - std::exchange(places_[f].own_rows, rows);
        if (lacking) expect(lacking <= rows), fill(f, lacking * model_.features[f].default_size());
    }

    // Those from `first` on are gaps, and stay as they are.
    void count_nans(size_t f, size_t first) {
        const auto &sent = out_.dense[f - width_].floats, &row = model_.features[f].defaults.floats;
        for (size_t i = first; i < sent.size(); i++) {
            if (std::isnan(sent[i])) expect(std::isnan(row[i % row.size()])), out_.uses[f].defaults++;
        }
    }

    // A flat form, or a packed array with an id for each row. Returns its rows.
    size_t flat_column(size_t f) {
        const size_t first_id = out_.values.size(), first_bag = out_.lengths.size();
        struct { bool values, lengths, offsets, weights; } seen{};
        bool counted = false, by_offsets = false;
        Packed packed;
        in_.map([&](std::string_view key) {
            if (key == "values") once(seen.values), ids(f);
            else if (key == "lengths") field(seen.lengths, [&] { once(counted), counts(); });
            else if (key == "offsets") field(seen.offsets, [&] { once(counted), counts(), by_offsets = true; });
            else if (key == "weights") field(seen.weights, [&] { weight_run(f); });
            else packed_field(key, packed);
        });
        if (seen.values || seen.lengths || seen.offsets || seen.weights) {
            expect(seen.values && counted && !packed.has_dtype && !packed.has_data && !packed.has_shape);
            check_weights();
            check_lengths(first_bag, out_.values.size() - first_id, by_offsets);
        } else {
            packed_ids(f, packed, model_.max_rows);
            out_.lengths.resize(first_bag + out_.values.size() - first_id, 1);
        }
        end_bags(f);
        return out_.lengths.size() - first_bag;
    }

    void ids(size_t f) { in_.next() == Next::list ? listed_ids(f) : packed_ids(f, packed_array(), model_.max_ids); }

    // A column's lengths or offsets.
    void counts() {
        size_t room = model_.max_rows + 1;
        if (in_.next() == Next::list) in_.list([&] { expect(room--), push(out_.lengths, count()); });
        else unpack_run(packed_array(), out_.lengths, room);
    }

    void weight_run(size_t f) {
        expect(model_.features[f].weighted);
        size_t room = model_.max_ids - out_.weights.size();
        if (in_.next() == Next::list) in_.list([&] { expect(room--), out_.weights.push_back(in_.number()); });
        else unpack_run(packed_array(), out_.weights, room);
        unchecked_weights_ = true;
    }

    // If the form that just ended had weights, it had one for each id.
    void check_weights() {
        expect(!std::exchange(unchecked_weights_, false) || out_.weights.size() == out_.values.size());
    }

    // The counts from `first` on must share out exactly `ids`. Offsets become lengths.
    void check_lengths(size_t first, size_t ids, bool offsets) {
        auto& counts = out_.lengths;
        if (offsets) {
            expect(counts.size() > first && counts[first] == 0);
            for (size_t i = first; i + 1 < counts.size(); i++) counts[i] = uint64_t(counts[i + 1]) - counts[i];
            counts.pop_back();
        }
        for (size_t i = first; i < counts.size(); i++) expect(size_t(counts[i]) <= ids), ids -= counts[i];
        expect(ids == 0);
    }

    size_t count() {
        const Integer value = in_.integer();
        expect(int64_t(value.bits) >= 0);
        return value.bits;
    }

    Packed packed_array() {
        Packed packed;
        in_.map([&](std::string_view key) { packed_field(key, packed); });
        return packed;
    }

    void packed_field(std::string_view key, Packed& packed) {
        if (key == "dtype") once(packed.has_dtype), packed.dtype = in_.text();
        else if (key == "data") once(packed.has_data), packed.data = in_.binary();
        else expect(key == "shape"), field(packed.has_shape, [&] { packed.shape = shape(); });
    }

    std::vector<size_t> shape() {
        std::vector<size_t> sizes;
        in_.list([&] { expect(sizes.size() < 32), sizes.push_back(count()); });
        return sizes;
    }

    void packed_ids(size_t f, const Packed& packed, size_t limit) {
        const size_t first = out_.values.size();
        unpack_run(packed, out_.values, std::min(limit, model_.max_ids - first));
        if (model_.features[f].words) return look_up(f, out_.values, first);
        if (packed.dtype != "uint64") return;
        for (size_t i = first; i < out_.values.size(); i++) {
            if (out_.values[i] < 0) mark_unsigned(i);
        }
    }

    size_t packed_dense_column(size_t f) {
        const Feature& feature = model_.features[f];
        const Packed packed = packed_array();
        Numbers& into = out_.dense[f - width_];
        size_t each = 1, size;
        for (size_t length : feature.shape) each *= length;
        const size_t limit = each * model_.max_rows;
        if (feature.kind == Kind::floats) {
            size = unpack(packed, into.floats, limit);
            if (feature.takes_nan) count_nans(f, 0);
        } else if (feature.kind == Kind::booleans && packed.dtype == "bool") {
            size = append<Boolean>(packed.data, into.integers, limit);
        } else {
            size = unpack(packed, into.integers, limit);
            if (feature.words) look_up(f, into.integers, 0);
            else into.is_unsigned = packed.dtype == "uint64";
        }
        expect(each && size % each == 0);
        std::vector<size_t> shape = feature.shape;
        shape.insert(shape.begin(), size / each);
        expect(!packed.shape || packed.shape == shape || packed.shape == std::vector{size});
        return size / each;
    }

    // Gives every row a bag for every feature: its own, the shared one, or an empty one.
    void finish(bool by_column) {
        const size_t rows = out_.rows;
        for (size_t f = 0; f < places_.size(); f++) {
            Place& place = places_[f];
            if (place.shared) expect(!place.own_rows && !place.has_column);
            else if (f >= width_) fill_rows(f, rows);
            if (place.shared || place.own_rows == rows) continue;
            place.bag = out_.lengths.size();
            out_.lengths.push_back(0);
            end_bags(f);
        }
        if (!out_.unsigned_ids.empty()) out_.unsigned_ids.resize(out_.values.size());
        out_.index.resize(rows * width_, NO_BAG);
        for (size_t row = 0; row < rows; row++) {
            for (size_t f = 0; f < width_; f++) {
                int64_t& bag = out_.index[row * width_ + f];
                bag = bag != NO_BAG ? bag : places_[f].bag + (by_column && places_[f].own_rows ? row : 0);
            }
        }
    }

    const Reader& model_;
    Cursor in_;
    Parsed& out_;
    const size_t width_;
    std::vector<Place> places_;
    size_t maps_ = 0, defaults_ = 0;
    bool unchecked_weights_ = false;
};

}  // namespace

Reader::Reader(std::vector<Feature> given, size_t sparse, std::vector<std::string> outputs, size_t max_rows,
               size_t max_ids)
    : features(std::move(given)),
      sparse(std::min(sparse, features.size())),
      outputs(std::move(outputs)),
      max_rows(max_rows),
      max_ids(max_ids) {
    for (size_t f = 0; f < features.size(); f++) {
        positions[features[f].name] = f;
        weighted |= features[f].weighted;
    }
}

bool Reader::read(std::string_view body, bool json, Parsed& parsed) const {
    try {
        json ? Reading<Json>(*this, body, parsed).envelope() : Reading<Msgpack>(*this, body, parsed).envelope();
        return true;
    } catch (const Unusual&) {
        return false;
    }
}

}  // namespace serrate
