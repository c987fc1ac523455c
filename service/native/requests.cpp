// `serrate._native.Reader`: a request in any format as NumPy arrays that are ready for a batch.
#include <memory>

#include "joining.h"
#include "reading.h"

namespace serrate {
namespace {

// Other threads run during longer work. After shorter work, waiting to get the GIL back could take longer than it did.
constexpr size_t LONG_BODY_BYTES = 128 * 1024;
constexpr size_t FEW_VALUES = 1 << 16;

// Each thread keeps its last, so that a small request allocates little but its arrays.
struct Scratch {
    Columns columns;
    Bound bound;

    bool is_small() const {
        size_t bytes = 0;
        for (const Bound::Tensor& tensor : bound.blocks) bytes += tensor.bytes.capacity();
        const size_t cells = columns.rows * columns.by_feature.size();
        return columns.values.capacity() + columns.texts.capacity() / 8 + bound.values.capacity() + bytes / 8 + cells <
               4 * FEW_VALUES;
    }
};

// A large vector is handed over, and not copied.
template <class T>
py::array array_of(std::vector<T>& numbers, const py::dtype& dtype, std::vector<py::ssize_t> shape) {
    if (numbers.size() * sizeof(T) < 8 * FEW_VALUES) {
        py::array array(dtype, std::move(shape));
        if (array.nbytes()) std::memcpy(array.mutable_data(), numbers.data(), array.nbytes());
        return array;
    }
    auto* owned = new std::vector<T>(std::move(numbers));
    const py::capsule owner(owned, [](void* held) { delete static_cast<std::vector<T>*>(held); });
    return py::array(dtype, std::move(shape), owned->data(), owner);
}

class PyReader {
public:
    explicit PyReader(py::dict described) : described_(described), model_(model_of(described)) {
        for (const py::handle feature : described["features"]) {
            names_.push_back(feature["name"]),
                use_keys_.push_back(feature["uses"].cast<std::array<py::object, KINDS_OF_USE>>());
        }
        for (const Block& block : model_.blocks) {
            dtypes_.emplace_back(std::string(DTYPE_NAMES[size_t(held_as(model_.features[block.features[0]].dtype))]));
        }
    }

    py::object read(const py::bytes& sent, bool json) const {
        const std::string_view body = sent;
        return decode(body.size(), [&](Columns& columns) { read_body(model_, body, json, columns); });
    }

    // `NativeReader.read_group` says which are joined. The others are read as `read` does.
    py::tuple group(const std::vector<std::string_view>& bodies, bool json, const std::vector<std::string_view>& options,
                    size_t own_rows, size_t batch_rows, size_t batch_ids) const {
        std::vector<Joined> parts;
        py::list joined, alone;
        std::unique_ptr<Scratch> scratch = take_scratch();
        Columns& columns = scratch->columns;
        Bound& bound = scratch->bound;
        const auto may_join = [&](const auto& sent) { return std::count(options.begin(), options.end(), sent.first); };
        const auto has_room = [&](const Joined& part) {
            return part.columns.rows + columns.rows <= batch_rows &&
                   part.bound.values.size() + bound.values.size() <= batch_ids && part.suits(columns, bound);
        };
        for (size_t at = 0; at < bodies.size(); at++) {
            if (!is_valid(bodies[at], json, *scratch)) {
                alone.append(py::make_tuple(at, py::none()));
            } else if (!columns.rows || columns.rows > own_rows || columns.retrieves || !bound.unknown.empty() ||
                       !std::all_of(columns.rest.begin(), columns.rest.end(), may_join)) {
                alone.append(py::make_tuple(at, result(columns, bound)));
            } else {
                const auto part = std::find_if(parts.begin(), parts.end(), has_room);
                (part == parts.end() ? parts.emplace_back() : *part).add(at, columns, bound);
            }
        }
        if (scratch->is_small()) kept_ = std::move(scratch);
        for (Joined& part : parts)
            joined.append(py::make_tuple(part.members, part.counts, result(part.columns, part.bound, part.members.size())));
        return py::make_tuple(joined, alone);
    }

    py::object objects(py::handle document) const {
        return decode(0, [&](Columns& columns) { read_objects(model_, document, columns); });
    }

    py::object tensors(const py::bytes& sent, size_t json_size, bool retrieves) const {
        const std::string_view body = sent, head = body.substr(0, json_size);
        return decode(body.size(),
                      [&](Columns& columns) { read_tensors(model_, head, body.substr(head.size()), columns), columns.retrieves = retrieves; });
    }

    py::object message(const py::bytes& sent, bool retrieves) const {
        const std::string_view body = sent;
        return decode(body.size(), [&](Columns& columns) { read_message(model_, body, columns), columns.retrieves = retrieves; });
    }

    py::object suspects(py::handle document) const {
        Scratch scratch;
        std::vector<uint8_t> marks;
        try {
            scratch.columns.reset(model_, 0);
            read_objects(model_, document, scratch.columns);
            const py::gil_scoped_release released;
            bind_columns(model_, scratch.columns, scratch.bound, &marks);
        } catch (const Unusual&) {
            return py::none();
        } catch (const TooMany&) {
            return py::none();
        }
        std::vector<int64_t> rows;
        for (size_t row = 0; row < marks.size(); row++) {
            if (marks[row]) rows.push_back(row);
        }
        return ints(rows);
    }

private:
    static inline thread_local std::unique_ptr<Scratch> kept_;

    static std::unique_ptr<Scratch> take_scratch() { return kept_ ? std::move(kept_) : std::make_unique<Scratch>(); }

    bool is_valid(std::string_view body, bool json, Scratch& scratch) const {
        try {
            scratch.columns.reset(model_, body.size());
            read_body(model_, body, json, scratch.columns);
            bind_columns(model_, scratch.columns, scratch.bound);
            return true;
        } catch (const Unusual&) {
        } catch (const TooMany&) {
        }
        return false;
    }

    template <class Read>
    py::object decode(size_t bytes, Read read) const {
        std::unique_ptr<Scratch> scratch = take_scratch();
        try {
            std::optional<py::gil_scoped_release> released;
            if (bytes > LONG_BODY_BYTES) released.emplace();
            scratch->columns.reset(model_, bytes);
            read(scratch->columns);
            if (!released && scratch->columns.values.size() > FEW_VALUES) released.emplace();
            bind_columns(model_, scratch->columns, scratch->bound);
        } catch (const Unusual&) {
            return py::none();
        } catch (const TooMany& count) {
            return py::make_tuple(count.what, count.count);
        }
        const bool is_small = scratch->is_small();
        const py::object found = result(scratch->columns, scratch->bound);
        if (is_small) kept_ = std::move(scratch);
        return found;
    }

    py::object result(const Columns& columns, Bound& bound, size_t requests = 1) const {
        const py::ssize_t rows = columns.rows, ids = bound.values.size();
        py::tuple blocks(bound.blocks.size());
        for (size_t b = 0; b < blocks.size(); b++) blocks[b] = block(b, bound.blocks[b], rows, requests);
        py::tuple shared(bound.shared.size());
        for (size_t at = 0; at < shared.size(); at++) shared[at] = names_[bound.shared[at]];
        py::dict uses, rest;
        for (size_t f = 0; f < bound.uses.size(); f++) {
            for (size_t kind = 0; kind < KINDS_OF_USE; kind++) {
                if (bound.uses[f][kind]) uses[use_keys_[f][kind]] = bound.uses[f][kind];
            }
        }
        for (const auto& [name, bytes] : columns.rest) rest[py::str(name)] = py::bytes(bytes);
        return py::make_tuple(ints(bound.values),
                              model_.weighted ? array_of(bound.weights, float32_, {ids}) : py::object(py::none()),
                              ints(bound.lengths), ints(bound.features),
                              array_of(bound.index, int64_, {rows, py::ssize_t(model_.sparse)}), blocks,
                              py::frozenset(shared), uses, columns.had_unknown, columns.retrieves,
                              model_.items ? found_items(columns, bound) : py::object(py::none()), rest);
    }

    // The fields of a `serrate.wire.items.RowItems`.
    py::object found_items(const Columns& columns, Bound& bound) const {
        py::dict unknown;
        for (const auto& [row, key] : bound.unknown) {
            py::object word = py::none();
            if (key.kind == Scalar::Kind::text) word = py::str(key.text(columns.texts));
            if (key.kind == Scalar::Kind::integer) word = py::int_(int64_t(key.bits));
            if (key.kind == Scalar::Kind::unsigned_integer) word = py::int_(uint64_t{key.bits});
            unknown[py::int_(row)] = word;
        }
        return py::make_tuple(ints(bound.positions), ints(bound.named), unknown, bound.whole_items);
    }

    py::array ints(std::vector<int64_t>& numbers) const {
        return array_of(numbers, int64_, {py::ssize_t(numbers.size())});
    }

    // A shared feature with a block of its own is one row, which all the rows of the array show.
    // Of several requests it is a row for each, which Python repeats.
    py::array block(size_t b, Bound::Tensor& tensor, py::ssize_t rows, py::ssize_t requests) const {
        const std::vector<size_t>& row = model_.features[model_.blocks[b].features[0]].shape;
        std::vector<py::ssize_t> shape{tensor.repeats ? requests : rows};
        if (model_.blocks[b].of_scalars || !row.empty()) shape.push_back(tensor.width);
        if (row.size() > 1) shape.insert(shape.end(), row.begin() + 1, row.end());
        const py::array array = array_of(tensor.bytes, dtypes_[b], shape);
        if (!tensor.repeats || requests > 1) return array;
        std::vector<py::ssize_t> strides(array.strides(), array.strides() + array.ndim());
        shape[0] = rows, strides[0] = 0;
        return py::array(dtypes_[b], shape, strides, array.data(), array);
    }

    const py::dict described_;  // which holds the strings, tables and arrays that the model points into
    const Model model_;
    const py::dtype int64_ = py::dtype::of<int64_t>(), float32_ = py::dtype::of<float>();
    std::vector<py::dtype> dtypes_;  // by block
    std::vector<py::object> names_;
    std::vector<std::array<py::object, KINDS_OF_USE>> use_keys_;
};

}  // namespace

void bind_reader(py::module_& module) {
    bind_splitter(module);
    py::class_<PyReader>(module, "Reader")
        .def(py::init<py::dict>())
        .def("read", &PyReader::read)
        .def("read_group", &PyReader::group)
        .def("read_objects", &PyReader::objects)
        .def("read_tensors", &PyReader::tensors)
        .def("read_message", &PyReader::message)
        .def("suspects", &PyReader::suspects);
}

}  // namespace serrate
