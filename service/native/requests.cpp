// `serrate._native.Reader`: a parsed request as NumPy arrays, which are ready for a batch if every value is in range.
#include <algorithm>
#include <cmath>
#include <optional>

#include "binding.h"
#include "reader.h"

namespace serrate {
namespace {

// Other threads run during longer work. After shorter work, waiting to get the GIL back could take longer than it did.
constexpr size_t LONG_BODY_BYTES = 128 * 1024;

using Range = std::pair<int64_t, int64_t>;  // both ends are included

bool within(int64_t value, Range range) { return (range.first <= value) & (value <= range.second); }

// As the model's cast reads it. A column of plain numbers has the widest range.
bool within(double value, Range range) {
    return range.first == INT64_MIN || (range.first <= std::trunc(value) && std::trunc(value) <= range.second);
}

// A large vector is handed over, and not copied.
template <class T>
py::array array_of(std::vector<T>& numbers, std::vector<size_t> shape) {
    if (numbers.size() < 1 << 16) {
        py::array_t<T> array(std::move(shape));
        std::copy(numbers.begin(), numbers.end(), array.mutable_data());
        return array;
    }
    auto* owned = new std::vector<T>(std::move(numbers));
    const py::capsule owner(owned, [](void* held) { delete static_cast<std::vector<T>*>(held); });
    return py::array_t<T>(std::move(shape), owned->data(), owner);
}

template <class T>
py::array array_of(std::vector<T>& numbers) { return array_of(numbers, {numbers.size()}); }

bool is_valid(double number, bool takes_nan) { return takes_nan ? !std::isinf(number) : std::isfinite(number); }

// As float32, or nothing where one of them is not valid there.
std::optional<py::array> singles(const std::vector<double>& numbers, bool takes_nan = false) {
    py::array_t<float> array(numbers.size());
    float* next = array.mutable_data();
    bool finite = true;
    for (double number : numbers) finite &= is_valid(*next++ = number, takes_nan);
    return finite ? std::optional<py::array>(array) : std::nullopt;
}

// What a request must keep to, if no rule is to change it and no check to refuse it. `_native.pyi` has the details.
struct Ranges {
    std::vector<Range> ids, lengths;          // by sparse feature
    std::vector<std::vector<Range>> columns;  // by dense feature
    std::vector<std::pair<std::vector<size_t>, bool>> blocks;
    size_t max_cells;
};

class PyReader {
public:
    using Sparse = std::pair<std::string, bool>;
    using Dense = std::tuple<std::string, std::vector<size_t>, std::string>;

    PyReader(const std::vector<Sparse>& sparse, const std::vector<Dense>& dense, std::vector<std::string> outputs,
             size_t max_rows, size_t max_ids)
        : reader_(features_of(sparse, dense), sparse.size(), std::move(outputs), max_rows, max_ids) {
        for (const auto& feature : dense) dtypes_.push_back(std::get<2>(feature));
    }

    void settle_within(decltype(Ranges::ids) ids, decltype(Ranges::ids) lengths, decltype(Ranges::columns) columns,
                       decltype(Ranges::blocks) blocks, size_t max_cells) {
        ranges_ = {ids, lengths, columns, blocks, max_cells};
    }

    using Column = std::tuple<int64_t, int64_t, int64_t, uint64_t, int64_t, bool>;

    void take_words(size_t f, int spelling, int policy, const std::optional<py::buffer>& table,
                    const std::vector<Column>& columns) {
        Words& words = ruled(f).words.emplace(Words{Words::Spelling(spelling), Words::Policy(policy), {}, {}});
        if (table) words.vocabulary.emplace(static_cast<const char*>(tables_.emplace_back(table->request()).ptr));
        for (const auto& [min, max, floor, size, fallback, is_id] : columns) {
            words.columns.push_back({min, max, floor, size, fallback, is_id});
        }
    }

    void fill_gaps(size_t f, const py::sequence& row) {
        Feature& feature = ruled(f);
        Numbers& own = feature.defaults;
        for (const py::handle value : row) {
            if (feature.kind != Kind::floats) own.is_signed |= own.integers.emplace_back(value.cast<int64_t>()) < 0;
            else feature.takes_nan |= std::isnan(own.floats.emplace_back(value.cast<double>()));
        }
    }

    void count_as(std::vector<std::array<py::object, 3>> keys) { use_keys_ = std::move(keys); }

    void ignore_all_but(std::unordered_set<std::string> names) { reader_.never_ignored = std::move(names); }

    py::object read(const py::bytes& sent, bool json) const {
        const std::string_view body = sent;
        Parsed parsed;
        {
            std::optional<py::gil_scoped_release> released;
            if (body.size() > LONG_BODY_BYTES) released.emplace();
            if (!reader_.read(body, json, parsed)) return released.reset(), py::none();
        }
        const auto weights = reader_.weighted ? singles(parsed.weights) : std::nullopt;
        if (reader_.weighted && !weights) return py::none();
        auto dense = ranges_ && lists_are_in_range(parsed) ? blocks(parsed) : std::nullopt;
        const bool settled = dense.has_value();
        if (!settled && !(dense = flat(parsed))) return py::none();
        py::object unsigned_ids = py::none();
        if (!parsed.unsigned_ids.empty()) unsigned_ids = array_of(parsed.unsigned_ids).attr("view")("bool");
        return py::make_tuple(array_of(parsed.values), weights, array_of(parsed.lengths), array_of(parsed.features),
                              array_of(parsed.index, {parsed.rows, reader_.sparse}), dense, parsed.shared,
                              parsed.outputs, parsed.packed, unsigned_ids, settled, uses(parsed), parsed.had_unknown,
                              parsed.top_k, parsed.rank_by);
    }

private:
    Feature& ruled(size_t f) { return reader_.has_rules = true, reader_.features.at(f); }

    py::dict uses(const Parsed& parsed) const {
        py::dict found;
        for (size_t f = 0; f < parsed.uses.size(); f++) {
            const size_t counts[] = {parsed.uses[f].words, parsed.uses[f].repairs, parsed.uses[f].defaults};
            for (size_t kind = 0; kind < 3; kind++) {
                if (counts[kind]) found[use_keys_.at(f)[kind]] = counts[kind];
            }
        }
        return found;
    }

    static std::vector<Feature> features_of(const std::vector<Sparse>& sparse, const std::vector<Dense>& dense) {
        std::vector<Feature> features;
        for (const auto& [name, weighted] : sparse) features.push_back({name, weighted, Kind::integers, {}});
        for (const auto& [name, shape, dtype] : dense) {
            const Kind number = dtype.find("int") != dtype.npos ? Kind::integers : Kind::floats;
            features.push_back({name, false, dtype == "bool" ? Kind::booleans : number, shape});
        }
        return features;
    }

    std::optional<py::tuple> flat(Parsed& parsed) const {
        py::tuple dense(parsed.dense.size());
        for (size_t d = 0; d < parsed.dense.size(); d++) {
            Numbers& numbers = parsed.dense[d];
            const Feature& feature = reader_.features[reader_.sparse + d];
            const bool integral = feature.kind != Kind::floats;
            const auto array = dtypes_[d] == "float32" ? singles(numbers.floats, feature.takes_nan)
                               : integral              ? array_of(numbers.integers)
                                                       : array_of(numbers.floats);
            if (!array) return std::nullopt;
            dense[d] = numbers.is_unsigned ? array->attr("view")("uint64") : py::object(*array);
        }
        return dense;
    }

    bool lists_are_in_range(const Parsed& parsed) const {
        bool fine = parsed.unsigned_ids.empty();
        const int64_t* id = parsed.values.data();
        for (size_t bag = 0; bag < parsed.lengths.size(); bag++) {
            const Range ids = ranges_->ids.at(parsed.features[bag]);
            fine &= within(parsed.lengths[bag], ranges_->lengths.at(parsed.features[bag]));
            for (const int64_t* end = id + parsed.lengths[bag]; id < end; id++) fine &= within(*id, ids);
        }
        return fine;
    }

    std::optional<py::tuple> blocks(const Parsed& parsed) const {
        std::vector<char> shared(parsed.dense.size());
        size_t cells = reader_.sparse;
        for (size_t f : parsed.shared) {
            if (f < reader_.sparse) continue;
            const Numbers& numbers = parsed.dense[f - reader_.sparse];
            shared[f - reader_.sparse] = true, cells += numbers.integers.size() + numbers.floats.size();
        }
        if (cells * parsed.rows > ranges_->max_cells) return std::nullopt;
        py::tuple blocks(ranges_->blocks.size());
        for (size_t b = 0; b < blocks.size(); b++) {
            const std::string& dtype = dtypes_.at(ranges_->blocks[b].first.at(0));
            const auto made = dtype == "float32"   ? block<float>(parsed, b, shared, &Numbers::floats)
                              : dtype == "int64"   ? block<int64_t>(parsed, b, shared, &Numbers::integers)
                              : dtype == "int32"   ? block<int32_t>(parsed, b, shared, &Numbers::integers)
                              : dtype == "float64" ? block<double>(parsed, b, shared, &Numbers::floats)
                              : dtype == "bool"    ? block<bool>(parsed, b, shared, &Numbers::integers)
                                                   : std::nullopt;
            if (!made) return std::nullopt;
            blocks[b] = *made;
        }
        return blocks;
    }

    // A shared feature with a block of its own is one row, which all the rows of the array show.
    template <class T, class Read>
    std::optional<py::array> block(const Parsed& parsed, size_t b, const std::vector<char>& shared,
                                   std::vector<Read> Numbers::* held) const {
        const auto& [members, of_scalars] = ranges_->blocks[b];
        const bool repeats = !of_scalars && shared[members[0]];
        const size_t rows = repeats ? 1 : parsed.rows;
        auto shape = of_scalars ? std::vector{members.size()} : reader_.features[reader_.sparse + members[0]].shape;
        shape.insert(shape.begin(), rows);
        py::array_t<T> array(shape);
        const size_t stride = array.size() / rows, width = stride / members.size();
        T* into = array.mutable_data();
        bool fine = true;
        for (size_t d : members) {
            const std::vector<Range>& ranges = ranges_->columns.at(d);
            const std::vector<Read>& numbers = parsed.dense[d].*held;
            [[maybe_unused]] const bool takes_nan = reader_.features[reader_.sparse + d].takes_nan;
            if (parsed.dense[d].is_unsigned || ranges.size() != width) return std::nullopt;
            if (numbers.size() != (shared[d] ? 1 : rows) * width) return std::nullopt;
            for (size_t row = 0; row < rows; row++) {
                const Read* from = numbers.data() + (shared[d] ? 0 : row * width);
                for (size_t column = 0; column < width; column++) {
                    const T value = into[row * stride + column] = T(from[column]);
                    if constexpr (std::is_integral_v<T>) fine &= within(from[column], ranges[column]);
                    else fine &= is_valid(value, takes_nan) && within(double(value), ranges[column]);
                }
            }
            into += width;
        }
        if (!fine) return std::nullopt;
        if (!repeats) return array;
        std::vector<py::ssize_t> strides(array.strides(), array.strides() + array.ndim());
        shape[0] = parsed.rows, strides[0] = 0;
        return py::array_t<T>(shape, strides, array.data(), array);
    }

    Reader reader_;
    std::vector<std::string> dtypes_;  // by dense feature
    std::optional<Ranges> ranges_;
    std::vector<py::buffer_info> tables_;  // which keep the vocabularies mapped
    std::vector<std::array<py::object, 3>> use_keys_;
};

}  // namespace

void bind_reader(py::module_& module) {
    py::class_<PyReader>(module, "Reader")
        .def(py::init<std::vector<PyReader::Sparse>, std::vector<PyReader::Dense>, std::vector<std::string>, size_t,
                      size_t>())
        .def("settle_within", &PyReader::settle_within)
        .def("take_words", &PyReader::take_words)
        .def("fill_gaps", &PyReader::fill_gaps)
        .def("count_as", &PyReader::count_as)
        .def("ignore_all_but", &PyReader::ignore_all_but)
        .def("read", &PyReader::read);
    module.def("pack", pack);
}

}  // namespace serrate
