// Makes a `Model` of what `serrate.wire.native` says about it.
#include "reading.h"

namespace serrate {
namespace {

template <class Choice, size_t COUNT>
Choice choice(py::handle name, const std::string_view (&names)[COUNT]) {
    return Choice(one_of(name.cast<std::string_view>(), names));
}

template <class T>
const T* data_of(py::handle array) {
    return array.is_none() ? nullptr : static_cast<const T*>(py::reinterpret_borrow<py::array>(array).data());
}

Vocabulary vocabulary_of(const py::dict& given) {
    const py::handle look_up = given["look_up"].ptr();
    const auto normalised = [look_up](std::string_view word) {
        const py::gil_scoped_acquire held;
        return look_up(py::str(word)).cast<std::optional<int64_t>>().value_or(NOT_FOUND);
    };
    return {static_cast<const char*>(PyMemoryView_GET_BUFFER(given["vocabulary"].ptr())->buf), normalised};
}

void describe_dense(Feature& feature, const py::dict& given) {
    const bool of_floats = is_float(feature.dtype);
    const auto number = [&](py::handle value) {
        if (of_floats) return Scalar::of(value.cast<double>());
        const auto bits = value.cast<uint64_t>();
        return feature.dtype == Dtype::uint64 ? Scalar::of(bits) : Scalar::of(int64_t(bits));
    };
    feature.shape = given["shape"].cast<std::vector<size_t>>();
    for (size_t dim = 1; dim < feature.shape.size(); dim++) feature.item_size *= feature.shape[dim];
    feature.row_size = feature.item_size * (feature.shape.empty() ? 1 : feature.shape[0]);
    if (const auto width = given["width"].cast<std::optional<std::tuple<std::string, size_t, size_t>>>()) {
        feature.width = {std::get<0>(*width), std::get<1>(*width), std::get<2>(*width)};
    }
    feature.pad = choice<Feature::Side>(given["pad"], {"", "left", "right"});
    feature.pad_id = number(given["pad_id"]);
    for (const py::handle value : given["default"]) feature.defaults.push_back(number(value));
    const py::list limits = given["limits"];
    feature.least = number(limits[0]), feature.most = number(limits[1]);
    feature.length_of = given["length_of"].cast<std::optional<size_t>>();
    feature.aligned_with = given["aligned_with"].cast<std::optional<size_t>>();
}

Feature feature_of(const py::dict& given) {
    using Column = std::tuple<bool, int64_t, int64_t, int64_t, uint64_t, int64_t, uint64_t, int64_t>;
    Feature feature;
    feature.name = given["name"].cast<std::string>();
    feature.dtype = choice<Dtype>(given["dtype"], DTYPE_NAMES);
    bool has_ids = false;
    for (const auto& [is_id, min, max, first, size, first_hash, hashes, fallback] :
         given["columns"].cast<std::vector<Column>>()) {
        feature.columns.push_back({is_id, min, max, {first, size}, {first_hash, hashes}, fallback});
        has_ids |= is_id;
    }
    feature.spelling = choice<Feature::Spelling>(
        given["spelling"], {"integer", "text", "hexadecimal", "sha256", "murmur3", "murmur3_unsigned", "xxh64"});
    feature.policy = choice<Feature::Policy>(given["policy"], {"reject", "modulo", "drop", "fallback"});
    feature.keeps_last = given["keep"].cast<std::string>() == "last";
    std::tie(feature.min_length, feature.max_length, feature.cut_to) =
        given["lengths"].cast<std::tuple<size_t, size_t, size_t>>();
    if (given.contains("vocabulary")) feature.vocabulary = vocabulary_of(given);
    if ((feature.is_sparse = given.contains("weighted"))) feature.weighted = given["weighted"].cast<bool>();
    else describe_dense(feature, given);
    const bool is_plain =
        feature.spelling == Feature::Spelling::integer && !feature.vocabulary && !given["has_limits"].cast<bool>();
    feature.keeps_ids = is_plain && !is_float(feature.dtype);
    feature.keeps_floats = is_plain && !has_ids && (feature.dtype == Dtype::float32 || feature.dtype == Dtype::float64);
    return feature;
}

ItemTable table_of(const py::dict& given) {
    const py::object by_id = given["by id"];
    const py::array records = given["records"];
    return {given["start"].cast<int64_t>(),
            vocabulary_of(given),
            data_of<int32_t>(by_id),
            by_id.is_none() ? 0 : py::len(by_id),
            size_t(records.shape(1)),
            data_of<int64_t>(given["offsets"]),
            data_of<int64_t>(given["values"]),
            data_of<float>(given["weights"]),
            data_of<uint8_t>(records)};
}

Items items_of(const py::dict& given, std::vector<Feature>& features) {
    const auto sparse = given["sparse"].cast<std::vector<size_t>>();
    for (size_t at = 0; at < sparse.size(); at++) features.at(sparse[at]).stored_at = at;
    size_t row_values = 0;
    for (const auto& [f, offset] : given["dense"].cast<std::vector<std::pair<size_t, size_t>>>()) {
        features.at(f).stored_at = offset, row_values += features[f].row_size;
    }
    Items items{given["key"].cast<size_t>(),
                given["stand_in"].cast<std::optional<int64_t>>().value_or(NOT_FOUND),
                sparse.size(),
                row_values,
                data_of<bool>(given["alive"]),
                {}};
    for (const py::handle table : given["tables"]) items.tables.push_back(table_of(table.cast<py::dict>()));
    return items;
}

}  // namespace

Model model_of(const py::dict& given) {
    const auto text = [](py::handle name) {  // it lies in the string itself
        Py_ssize_t size;
        const char* data = PyUnicode_AsUTF8AndSize(name.ptr(), &size);
        if (!data) throw py::error_already_set();
        return std::string_view(data, size);
    };
    Model model;
    for (const py::handle described : given["features"]) {
        model.places[text(described["name"])] = model.features.size();
        const Feature& feature = model.features.emplace_back(feature_of(described.cast<py::dict>()));
        model.sparse += feature.is_sparse, model.weighted |= feature.weighted;
    }
    for (auto [members, of_scalars] : given["blocks"].cast<std::vector<std::pair<std::vector<size_t>, bool>>>()) {
        for (size_t at = 0; at < members.size(); at++) {
            Feature& feature = model.features.at(members[at] += model.sparse);
            feature.block = model.blocks.size(), feature.column = at;
        }
        model.blocks.push_back({members, of_scalars});
    }
    for (const auto [argument, keys] : given["kjts"].cast<py::dict>()) {
        for (const auto [key, f] : keys.cast<py::dict>()) model.kjts[text(argument)][text(key)] = f.cast<size_t>();
    }
    for (const auto [name, slot] : given["tensors"].cast<py::dict>()) {
        const auto part = choice<Slot::Part>(slot[py::int_(1)], {"values", "lengths", "offsets", "weights", ""});
        model.tensors[text(name)] = {slot[py::int_(0)].cast<size_t>(), part};
    }
    for (const py::handle name : given["options"]) model.options.push_back(text(name));
    if (!given["items"].is_none()) model.items = items_of(given["items"], model.features);
    model.may_retrieve = given["may_retrieve"].cast<bool>();
    model.ignores_unknown = given["ignores_unknown"].cast<bool>();
    model.max_depth = given["max_depth"].cast<size_t>(), model.max_ids = given["max_ids"].cast<size_t>();
    model.most_rows = given["most_rows"].cast<size_t>(), model.most_cells = given["most_cells"].cast<size_t>();
    model.most_values = given["most_values"].cast<size_t>();
    return model;
}

}  // namespace serrate
