#include "reader.h"

#include <algorithm>
#include <optional>

#include "cursors.h"

namespace serrate {
namespace {

constexpr int64_t NO_BAG = -1;

// The fields of a packed array.
struct Packed {
    std::optional<std::string_view> dtype, data;
    std::optional<std::vector<size_t>> shape;
};

// `push_back` of a temporary goes through a call that is not inlined.
inline void push(std::vector<int64_t>& into, const int64_t value) { into.push_back(value); }

template <class Sent, class Held>
void append(std::string_view data, std::vector<Held>& into) {
    expect(data.size() % sizeof(Sent) == 0);
    const size_t first = into.size(), count = data.size() / sizeof(Sent);
    into.resize(first + count);
    for (size_t i = 0; i < count; i++) {
        Sent value;
        std::memcpy(&value, data.data() + i * sizeof value, sizeof value);
        into[first + i] = Held(value);
    }
}

// One body's reading. Each method takes one value from the cursor.
template <class Cursor>
class Reading {
public:
    Reading(const Reader& model, std::string_view body, Parsed& parsed)
        : model_(model), in_(body), out_(parsed), width_(model.sparse), places_(model.features.size()) {
        out_.dense.resize(model.features.size() - width_);
        const size_t guess = std::min<size_t>(body.size() / 6, 1 << 16);
        for (auto* array : {&out_.values, &out_.lengths, &out_.features}) array->reserve(guess);
    }

    void envelope() {
        bool by_row = false, by_column = false, shared = false, outputs = false, packed = false;
        std::optional<size_t> stated;
        in_.map([&](std::string_view key) {
            if (key == "instances") once(by_row), in_.list([&] { instance(); });
            else if (key == "inputs") once(by_column), each_feature([&](size_t f) { column(f); });
            else if (key == "shared") once(shared), each_feature([&](size_t f) { shared_cell(f); });
            else if (key == "outputs") once(outputs), in_.list([&] { output(); }), expect(!out_.outputs.empty());
            else if (key == "packed") once(packed), out_.packed = in_.boolean();
            else expect(key == "rows" && !stated), stated = count();
        });
        in_.end();
        expect(by_row != by_column && out_.rows && stated.value_or(out_.rows) == out_.rows);
        expect(!(out_.unsigned_ids && negative_ids_));
        finish(by_column);
    }

private:
    // Where the body has a feature.
    struct Place {
        size_t last_map = 0;  // in which its name stood, counting from 1
        size_t own_rows = 0;
        bool shared = false;
        int64_t bag = NO_BAG;  // its shared one, or its column's first
    };

    static void once(bool& seen) { expect(!seen), seen = true; }

    template <class Value>
    void each_feature(Value value) {
        const size_t map = ++maps_;
        size_t f = 0;
        in_.map([&](std::string_view name) {
            if (f >= places_.size() || model_.features[f].name != name) {  // mostly they come in the model's order
                const auto found = model_.positions.find(name);
                expect(found != model_.positions.end());
                f = found->second;
            }
            expect(places_[f].last_map != map);
            places_[f].last_map = map;
            value(f++);
        });
    }

    void instance() {
        expect(++out_.rows <= model_.most_rows);
        const size_t first = out_.index.size();
        out_.index.resize(first + width_, NO_BAG);
        each_feature([&](size_t f) {
            places_[f].own_rows++;
            if (f < width_) out_.index[first + f] = out_.lengths.size();
            cell(f);
        });
    }

    void shared_cell(size_t f) {
        places_[f].shared = true;
        places_[f].bag = out_.lengths.size();
        out_.shared.push_back(f);
        cell(f);
    }

    void column(size_t f) {
        size_t rows = 0;
        places_[f].bag = out_.lengths.size();
        if (in_.next() == Next::list) in_.list([&] { expect(++rows <= model_.most_rows), cell(f); });
        else rows = f < width_ ? flat_column(f) : packed_dense_column(f);
        expect(rows && rows <= model_.most_rows && (!out_.rows || rows == out_.rows));
        places_[f].own_rows = out_.rows = rows;
    }

    void output() {
        const auto found = std::find(model_.outputs.begin(), model_.outputs.end(), in_.text());
        expect(found != model_.outputs.end() && out_.outputs.size() < model_.outputs.size());
        out_.outputs.push_back(found - model_.outputs.begin());
    }

    // One row's value.
    void cell(size_t f) {
        if (f >= width_) return dense_cell(model_.features[f], 0, out_.dense[f - width_]);
        const size_t first = out_.values.size();
        switch (in_.next()) {
            case Next::list: in_.list([&] { id(); }); break;
            case Next::map: weighted_cell(f); break;
            case Next::null: in_.null(); break;
            case Next::other: id();
        }
        push(out_.lengths, out_.values.size() - first);
        end_bags(f);
    }

    [[gnu::always_inline]] void id() {
        const Integer id = in_.integer();
        if (int64_t(id.bits) < 0) (id.negative ? negative_ids_ : out_.unsigned_ids) = true;
        push(out_.values, id.bits);
    }

    void weighted_cell(size_t f) {
        bool values = false, weights = false;
        in_.map([&](std::string_view key) {
            if (key == "values") once(values), in_.list([&] { id(); });
            else expect(key == "weights"), once(weights), in_.list([&] { out_.weights.push_back(in_.number()); });
        });
        expect(values && weights && model_.features[f].weighted && out_.weights.size() == out_.values.size());
    }

    // The bags that have no feature yet are `f`'s.
    void end_bags(size_t f) {
        while (out_.features.size() < out_.lengths.size()) push(out_.features, f);
        if (model_.weighted) out_.weights.resize(out_.values.size(), 1);
    }

    void dense_cell(const Feature& feature, size_t depth, Numbers& into) {
        const auto& shape = feature.shape;
        if (depth < shape.size() && (in_.next() == Next::list || depth + 1 < shape.size() || shape[depth] != 1)) {
            size_t items = 0;
            in_.list([&] { expect(++items <= shape[depth]), dense_cell(feature, depth + 1, into); });
            expect(items == shape[depth]);
        } else if (feature.integral) {
            const Integer value = in_.integer();
            expect(value.negative == (int64_t(value.bits) < 0));
            into.integers.push_back(value.bits);
        } else {
            into.floats.push_back(in_.number());
        }
    }

    // A flat form, or a packed array with an id for each row. Returns its rows.
    size_t flat_column(size_t f) {
        const size_t first_id = out_.values.size(), first_bag = out_.lengths.size();
        bool values = false, counts = false, offsets = false, weights = false;
        Packed packed;
        in_.map([&](std::string_view key) {
            if (key == "values") once(values), ids();
            else if (key == "lengths" || key == "offsets") once(counts), offsets = key == "offsets", lengths();
            else if (key == "weights") once(weights), weight_run();
            else packed_field(key, packed);
        });
        if (values || counts || weights) {
            expect(out_.lengths.size() - first_bag <= model_.most_rows + 1);
            expect(values && counts && !packed.dtype && !packed.data && !packed.shape);
            expect(!weights || (model_.features[f].weighted && out_.weights.size() == out_.values.size()));
            check_lengths(first_bag, out_.values.size() - first_id, offsets);
        } else {
            packed_ids(packed);
            expect(out_.values.size() - first_id <= model_.most_rows);
            out_.lengths.resize(first_bag + out_.values.size() - first_id, 1);
        }
        end_bags(f);
        return out_.lengths.size() - first_bag;
    }

    void ids() { in_.next() == Next::list ? in_.list([&] { id(); }) : packed_ids(packed_array()); }

    void lengths() {
        if (in_.next() == Next::list) in_.list([&] { out_.lengths.push_back(count()); });
        else unpack_run(packed_array(), out_.lengths);
    }

    void weight_run() {
        if (in_.next() == Next::list) in_.list([&] { out_.weights.push_back(in_.number()); });
        else unpack_run(packed_array(), out_.weights);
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
        if (key == "dtype" && !packed.dtype) packed.dtype = in_.text();
        else if (key == "data" && !packed.data) packed.data = in_.binary();
        else {
            expect(key == "shape" && !packed.shape);
            auto& shape = packed.shape.emplace();
            in_.list([&] { expect(shape.size() < 32), shape.push_back(count()); });
        }
    }

    void packed_ids(const Packed& packed) {
        const size_t first = out_.values.size();
        unpack_run(packed, out_.values);
        if (std::any_of(out_.values.begin() + first, out_.values.end(), [](int64_t id) { return id < 0; })) {
            (packed.dtype == "uint64" ? out_.unsigned_ids : negative_ids_) = true;
        }
    }

    size_t packed_dense_column(size_t f) {
        const Feature& feature = model_.features[f];
        const Packed packed = packed_array();
        Numbers& into = out_.dense[f - width_];
        expect(packed.dtype != "uint64");
        const size_t size = feature.integral ? unpack(packed, into.integers) : unpack(packed, into.floats);
        size_t each = 1;
        for (size_t length : feature.shape) each *= length;
        expect(each && size % each == 0);
        std::vector<size_t> shape = feature.shape;
        shape.insert(shape.begin(), size / each);
        expect(!packed.shape || packed.shape == shape || packed.shape == std::vector{size});
        return size / each;
    }

    template <class Held>
    static void unpack_run(const Packed& packed, std::vector<Held>& into) {
        const size_t size = unpack(packed, into);
        expect(!packed.shape || packed.shape == std::vector{size});
    }

    // Returns how many numbers there were. Floats are only taken as floats, and integers as integers.
    template <class Held>
    static size_t unpack(const Packed& packed, std::vector<Held>& into) {
        expect(packed.dtype && packed.data);
        const std::string_view dtype = *packed.dtype, data = *packed.data;
        const size_t before = into.size();
        if constexpr (std::is_floating_point_v<Held>) {
            if (dtype == "float32") append<float>(data, into);
            else expect(dtype == "float64"), append<double>(data, into);
        } else {
            if (dtype == "int64" || dtype == "uint64") append<int64_t>(data, into);
            else if (dtype == "int32") append<int32_t>(data, into);
            else if (dtype == "uint32") append<uint32_t>(data, into);
            else if (dtype == "int16") append<int16_t>(data, into);
            else if (dtype == "uint16") append<uint16_t>(data, into);
            else if (dtype == "int8") append<int8_t>(data, into);
            else expect(dtype == "uint8"), append<uint8_t>(data, into);
        }
        return into.size() - before;
    }

    // Gives every row a bag for every feature: its own, the shared one, or an empty one.
    void finish(bool by_column) {
        const size_t rows = out_.rows;
        for (size_t f = 0; f < places_.size(); f++) {
            Place& place = places_[f];
            expect(place.shared ? !place.own_rows : f < width_ || place.own_rows == rows);
            if (place.shared || place.own_rows == rows) continue;
            place.bag = out_.lengths.size();
            out_.lengths.push_back(0);
            end_bags(f);
        }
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
    size_t maps_ = 0;
    bool negative_ids_ = false;
};

}  // namespace

Reader::Reader(std::vector<Feature> given, size_t sparse, std::vector<std::string> outputs, size_t most_rows)
    : features(std::move(given)), sparse(std::min(sparse, features.size())), outputs(outputs), most_rows(most_rows) {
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
