// `serrate._native`: what Python sees of the rest. `serrate/_native.pyi` describes it.
#include <optional>

#include "binding.h"
#include "pooling.h"
#include "steps.h"

using namespace serrate;

namespace {

template <class T>
using Array = py::array_t<T, py::array::c_style | py::array::forcecast>;

constexpr int COLUMN_BITS = 24;

void require(bool holds, const char* otherwise) {
    if (!holds) throw py::value_error(otherwise);
}

// The array itself where it is of that type and contiguous, and otherwise a copy.
template <class T>
Array<T> array_of(py::handle given) {
    return Array<T>::check_(given) ? py::reinterpret_borrow<Array<T>>(given)
                                   : Array<T>(py::reinterpret_borrow<py::object>(given));
}

// A large one begins on a cache line, or else each vector that is read from it would straddle two.
Array<float> fresh(std::vector<py::ssize_t> shape) {
    py::ssize_t count = 1;
    for (py::ssize_t size : shape) count *= size;
    if (count < 4096) return Array<float>(std::move(shape));
    const Array<float> memory(count + STRIP);
    const size_t skipped = -reinterpret_cast<uintptr_t>(memory.data()) / sizeof(float) % STRIP;
    return Array<float>(std::move(shape), memory.data() + skipped, memory);
}

template <class Enum, size_t COUNT>
Enum named(std::string_view name, const std::string_view (&names)[COUNT]) {
    const size_t found = std::find(names, names + COUNT, name) - names;
    require(found < COUNT, "there is none of that name");
    return Enum(found);
}

Lookup lookup_of(py::handle spec, size_t first_row, std::vector<float> position_weights) {
    const auto maybe = [](py::handle owner, const char* name) {
        return owner.attr(name).cast<std::optional<size_t>>();
    };
    std::vector<Source> sources;
    for (py::handle source : spec.attr("sources")) {
        sources.push_back({source.attr("feature").cast<size_t>(), maybe(source, "column"),
                           source.attr("offset").cast<int64_t>(), source.attr("modulus").cast<int64_t>()});
    }
    return {first_row, spec.attr("table").attr("rows").cast<size_t>(), std::move(sources),
            named<Mode>(spec.attr("pooling").cast<std::string>(), MODE_NAMES), spec.attr("weighted").cast<bool>(),
            std::move(position_weights), maybe(spec, "skipped_row"), maybe(spec, "pad_to"), maybe(spec, "pad_row")};
}

class PyPooling {
public:
    using Given = std::vector<std::tuple<py::object, size_t, std::vector<float>>>;

    PyPooling(Array<uint8_t> matrix, std::string_view format, size_t width, const Given& given, py::list changed,
              size_t threads)
        : matrix_(matrix),
          changed_(changed),
          threads_(threads),
          pooling_(matrix.data(), matrix.shape(0), matrix.shape(1), named<Format>(format, FORMAT_NAMES), width,
                   lookups_of(given)) {
        for (const Lookup& lookup : pooling_.lookups) (lookup.reads_lists() ? reads_lists_ : reads_columns_) = true;
    }

    py::object pool(py::handle rows, py::object into) const {
        Held held;
        Ids batch;
        const auto index = array_of<int64_t>(rows.attr(index_));
        require(index.ndim() == 2, "an index has rows and columns");
        batch.index = index.data(), batch.rows = index.shape(0), batch.features = index.shape(1);
        if (reads_lists_) read_lists(rows, batch, held);
        if (reads_columns_) read_dense(rows.attr(dense_), batch, held);
        const std::vector<ChangedRows> changed = read_changed(held);
        const auto [height, width] = pooling_.shape(batch);
        if (into.is_none()) into = fresh({py::ssize_t(height), py::ssize_t(width)});
        require(Array<float>::check_(into), "the buffer must be contiguous float32");
        auto result = py::reinterpret_borrow<Array<float>>(into);
        require(size_t(result.size()) == height * width, "the buffer is not of the result's size");
        float* vectors = result.mutable_data();
        {
            py::gil_scoped_release released;
            pooling_.pool(batch, changed, vectors, threads_);
        }
        return into;
    }

private:
    using Held = std::vector<py::array>;  // keeps copies alive

    static std::vector<Lookup> lookups_of(const Given& given) {
        std::vector<Lookup> lookups;
        for (const auto& [spec, first_row, weights] : given) lookups.push_back(lookup_of(spec, first_row, weights));
        return lookups;
    }

    template <class T>
    static const T* hold(py::handle given, Held& held) {
        return static_cast<const T*>(held.emplace_back(array_of<T>(given)).data());
    }

    std::vector<ChangedRows> read_changed(Held& held) const {
        std::vector<ChangedRows> all;
        for (py::handle given : changed_) {
            const auto fields = given.cast<py::tuple>();
            ChangedRows& each = all.emplace_back();
            each.places = hold<int64_t>(fields[0], held), each.count = held.back().size();
            each.rows = hold<uint8_t>(fields[1], held);
            require(held.back().ndim() == 2 && size_t(held.back().shape(0)) == each.count, "a place has no row");
            each.row_bytes = held.back().shape(1);
            each.starts = hold<int64_t>(fields[2], held), each.buckets = held.back().size() - 1;
            each.shift = fields[3].cast<size_t>();
            require(held.back().size() && each.shift < 64, "changed rows have no buckets");
        }
        return all;
    }

    void read_lists(py::handle rows, Ids& batch, Held& held) const {
        batch.values = hold<int64_t>(rows.attr(values_), held), batch.ids = held.back().size();
        batch.lengths = hold<int64_t>(rows.attr(lengths_), held), batch.bags = held.back().size();
        const py::object weights = rows.attr(weights_);
        if (weights.is_none()) return;
        batch.weights = hold<float>(weights, held);
        require(size_t(held.back().size()) == batch.ids, "the ids and their weights differ in number");
    }

    // A block is looked at only if a lookup reads it.
    void read_dense(py::handle dense, Ids& batch, Held& held) const {
        const py::list blocks = py::object(dense.attr(blocks_)), places = py::object(dense.attr(layout_).attr(places_));
        std::vector<Column> seen(blocks.size());
        batch.dense.resize(places.size());
        for (const Lookup& lookup : pooling_.lookups) {
            for (const Source& source : lookup.sources) {
                if (!source.column || batch.dense.at(source.feature).data) continue;
                const py::tuple place = places[source.feature];
                const size_t number = place[0].cast<size_t>();
                if (!seen.at(number).data) seen[number] = block_of(blocks[number], batch.rows, held);
                Column& own = batch.dense[source.feature] = seen[number];
                if (place[1].is_none() || !batch.rows) continue;
                const size_t column = place[1].cast<size_t>();
                require(column < own.width, "a feature is outside its block");
                own.data += column * (own.row_bytes / own.width), own.width = 1;
            }
        }
    }

    static Column block_of(py::array given, size_t rows, Held& held) {
        const bool narrow = given.itemsize() <= 4, floats = given.dtype().kind() == 'f';
        const Column::Type type = floats   ? (narrow ? Column::float32 : Column::float64)
                                  : narrow ? Column::int32
                                           : Column::int64;
        if (floats) narrow ? void(hold<float>(given, held)) : void(hold<double>(given, held));
        else narrow ? void(hold<int32_t>(given, held)) : void(hold<int64_t>(given, held));
        const py::array& block = held.back();
        require(block.ndim() && size_t(block.shape(0)) == rows, "a block has the wrong number of rows");
        const size_t width = rows ? block.size() / rows : 0;
        return {type, static_cast<const char*>(block.data()), width * block.itemsize(), width};
    }

    static py::object name(const char* text) {
        return py::reinterpret_steal<py::object>(PyUnicode_InternFromString(text));
    }

    Array<uint8_t> matrix_;  // keeps its memory alive
    py::list changed_;       // its owner replaces the contents between batches
    size_t threads_;
    Pooling pooling_;
    bool reads_lists_ = false, reads_columns_ = false;
    const py::object index_ = name("index"), values_ = name("values"), lengths_ = name("lengths"),
                     weights_ = name("weights"), dense_ = name("dense"), blocks_ = name("blocks"),
                     layout_ = name("layout"), places_ = name("places");
};

Places places_of(const Array<int64_t>& given) {
    Places places;
    for (const int64_t *code = given.data(), *end = code + given.size(); code < end; code++) {
        places.push_back({uint32_t(*code >> COLUMN_BITS), uint32_t(*code & ((1 << COLUMN_BITS) - 1))});
    }
    return places;
}

std::vector<Places> places_of(const std::vector<Array<int64_t>>& given) {
    std::vector<Places> all;
    for (const auto& each : given) all.push_back(places_of(each));
    return all;
}

// Steps that know which of a call's arguments they read, and the shapes of their results.
struct PySteps : Steps {
    void add_input(size_t width, size_t argument, std::optional<size_t> owners) {
        input(width);
        sources.push_back({argument, owners});
    }

    void add_results(const std::vector<Array<int64_t>>& results) {
        for (const auto& result : results) require(result.ndim(), "a result has no dimension for the rows");
        finish(places_of(results));
        for (const auto& result : results) shapes.emplace_back(result.shape(), result.shape() + result.ndim());
    }

    py::list call(py::args arguments) const {
        require(!sources.empty() && !shapes.empty(), "the steps have no input, or are not finished");
        std::vector<py::array> held;
        std::vector<View> inputs;
        held.reserve(2 * sources.size()), inputs.reserve(sources.size());
        size_t rows = 0;
        for (const auto& [argument, owners] : sources) {
            const auto numbers = array_of<float>(arguments[argument]);
            View view{const_cast<float*>(numbers.data()), input_widths[inputs.size()]};
            size_t count = numbers.size() / view.stride;
            require(count * view.stride == size_t(numbers.size()), "an input has the wrong size");
            if (owners) {
                const auto own = array_of<int64_t>(arguments[*owners]);
                view.owners = own.data();
                require(std::all_of(own.data(), own.data() + own.size(), [&](size_t owner) { return owner < count; }),
                        "a row names a request that is not there");
                count = own.size(), held.push_back(own);
            }
            require(inputs.empty() || count == rows, "the inputs differ in their number of rows");
            rows = count, held.push_back(numbers), inputs.push_back(view);
        }
        py::list results;
        std::vector<float*> outputs;
        for (std::vector<py::ssize_t> shape : shapes) {
            shape[0] *= rows;
            Array<float> result = fresh(std::move(shape));
            outputs.push_back(result.mutable_data());
            results.append(result);
        }
        {
            py::gil_scoped_release released;
            run(inputs, outputs, rows);
        }
        return results;
    }

    std::vector<std::pair<size_t, std::optional<size_t>>> sources;
    std::vector<std::vector<py::ssize_t>> shapes;  // for one row
};

}  // namespace

PYBIND11_MODULE(_native, module) {
    bind_reader(module);
    bind_ranking(module);
    module.attr("HAS_KERNELS") = kernels() != nullptr;
    if (!kernels()) return;  // all the above is compiled for any processor

    module.def("use_lanes", use_lanes);
    bind_scan(module);

    py::class_<PyPooling>(module, "Pooling")
        .def(py::init<Array<uint8_t>, std::string_view, size_t, const PyPooling::Given&, py::list, size_t>())
        .def("pool", &PyPooling::pool, py::arg("rows"), py::arg("into") = py::none());

    py::class_<Linear, std::shared_ptr<Linear>>(module, "Linear")
        .def(py::init([](Array<float> weight, Array<float> bias, bool relu) {
            require(weight.ndim() == 2 && bias.size() == weight.shape(0),
                    "a layer's weight and bias do not fit together");
            return std::make_shared<Linear>(weight.data(), bias.data(), weight.shape(1), weight.shape(0), relu);
        }));

    using Codes = const Array<int64_t>&;
    py::class_<PySteps>(module, "Steps")
        .def(py::init())
        .def("input", &PySteps::add_input)
        .def("constant", [](PySteps& steps, Array<float> values) { steps.constant(values.data(), values.size()); })
        .def("gather", [](PySteps& steps, Codes places) { steps.gather(places_of(places)); })
        .def(
            "linear", [](PySteps& steps, Codes x, std::shared_ptr<Linear> layer) { steps.linear(places_of(x), layer); },
            py::arg("x"), py::arg("layer").none(false))
        .def("product",
             [](PySteps& steps, Codes a, Codes matrices, std::vector<size_t> counts, size_t inputs, size_t outputs,
                size_t stride) {
                 steps.product(places_of(a), places_of(matrices), std::move(counts), inputs, outputs, stride);
             })
        .def("shared_product",
             [](PySteps& steps, Codes a, Codes matrices, std::vector<size_t> counts, size_t inputs, size_t outputs) {
                 steps.shared_product(places_of(a), places_of(matrices), std::move(counts), inputs, outputs);
             })
        .def("dots",
             [](PySteps& steps, Codes a, Codes b, size_t length) { steps.dots(places_of(a), places_of(b), length); })
        .def("apply",
             [](PySteps& steps, std::string_view name, const std::vector<Array<int64_t>>& operands, unsigned singles,
                size_t length) {
                 steps.apply(named<Operation>(name, OPERATION_NAMES), places_of(operands), singles, length);
             })
        .def("softmax",
             [](PySteps& steps, Codes x, size_t length, bool safe) { steps.softmax(places_of(x), length, safe); })
        .def("finish", &PySteps::add_results)
        .def("run", &PySteps::call);
}
