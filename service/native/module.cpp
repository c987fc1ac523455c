// `serrate._native`: what Python sees of the rest. `serrate/_native.pyi` describes it.
#include <optional>

#include "binding.h"
#include "pooling.h"
#include "steps.h"

using namespace serrate;

namespace {

template <class T>
using Array = py::array_t<T, py::array::c_style | py::array::forcecast>;
using Triple = std::tuple<size_t, size_t, size_t>;

void require(bool holds, const char* otherwise) {
    if (!holds) throw py::value_error(otherwise);
}

struct PyPooling {
    PyPooling(Array<float> matrix, const std::vector<std::pair<size_t, size_t>>& slots, bool mean) : matrix(matrix) {
        require(matrix.ndim() == 2 && matrix.shape(1), "a matrix has rows and columns");
        pooling = {matrix.data(), size_t(matrix.shape(0)), size_t(matrix.shape(1)), {}, mean};
        for (auto [feature, first_row] : slots) pooling.slots.push_back({feature, first_row});
    }

    py::array pool(Array<int64_t> values, std::optional<Array<float>> weights, Array<int64_t> lengths,
                   Array<int64_t> index) const {
        require(index.ndim() == 2 && (!weights || weights->size() == values.size()), "the arrays do not fit together");
        const Bags bags{values.data(),         weights ? weights->data() : nullptr,
                        lengths.data(),        index.data(),
                        size_t(values.size()), size_t(lengths.size()),
                        size_t(index.shape(0)), size_t(index.shape(1))};
        py::array_t<float> pooled({bags.rows, pooling.slots.size() * pooling.width});
        float* into = pooled.mutable_data();
        {
            py::gil_scoped_release released;
            pooling.pool(bags, into);
        }
        return pooled;
    }

    Array<float> matrix;  // keeps its memory alive
    Pooling pooling;
};

Span span_of(Triple span) { return {std::get<0>(span), std::get<1>(span), std::get<2>(span)}; }

std::vector<Span> spans_of(const std::vector<Triple>& given) {
    std::vector<Span> spans;
    for (Triple span : given) spans.push_back(span_of(span));
    return spans;
}

py::list run(const Steps& steps, const std::vector<Array<float>>& inputs) {
    require(!inputs.empty() && inputs.size() == steps.input_widths.size(), "the number of inputs is wrong");
    const size_t rows = inputs[0].ndim() ? inputs[0].shape(0) : 0;
    Batch batch{{}, {}, rows};
    for (size_t i = 0; i < inputs.size(); i++) {
        require(size_t(inputs[i].size()) == rows * steps.input_widths[i], "an input has the wrong size");
        batch.inputs.push_back(inputs[i].data());
    }
    py::list results;
    for (Span span : steps.results) {
        py::array_t<float> result({rows, span.length});
        batch.outputs.push_back(result.mutable_data());
        results.append(result);
    }
    {
        py::gil_scoped_release released;
        steps.run(batch);
    }
    return results;
}

void add_linear(Steps& steps, Triple x, Array<float> weight, Array<float> bias, bool relu) {
    require(weight.ndim() == 2 && bias.size() == weight.shape(0), "a layer's weight and bias do not fit together");
    steps.linear(span_of(x), Linear(weight.data(), bias.data(), weight.shape(1), weight.shape(0), relu));
}

void add_dots(Steps& steps, const std::vector<Triple>& vectors, const std::vector<std::pair<size_t, size_t>>& given) {
    std::vector<Pair> pairs;
    for (auto [left, right] : given) pairs.push_back({left, right});
    steps.dots(spans_of(vectors), std::move(pairs));
}

void add_operation(Steps& steps, std::string_view name, Triple a, Triple b) {
    const std::string_view names[] = {"add", "sub", "mul", "div", "relu", "sigmoid", "tanh"};  // as in `Operation`
    const auto found = std::find(std::begin(names), std::end(names), name);
    require(found != std::end(names), "there is no such operation");
    steps.apply(Operation(found - names), span_of(a), span_of(b));
}

}  // namespace

PYBIND11_MODULE(_native, module) {
    bind_reader(module);
    module.attr("HAS_KERNELS") = kernels() != nullptr;
    if (!kernels()) return;  // all the above is compiled for any processor

    module.def("use_lanes", use_lanes);

    py::class_<PyPooling>(module, "Pooling")
        .def(py::init<Array<float>, std::vector<std::pair<size_t, size_t>>, bool>())
        .def("pool", &PyPooling::pool);

    py::class_<Steps>(module, "Steps")
        .def(py::init())
        .def("input", &Steps::input)
        .def("constant", [](Steps& steps, Array<float> values) { steps.constant(values.data(), values.size()); })
        .def("gather", [](Steps& steps, const std::vector<Triple>& spans) { steps.gather(spans_of(spans)); })
        .def("linear", add_linear)
        .def("dots", add_dots)
        .def("apply", add_operation)
        .def("output", [](Steps& steps, Triple result) { steps.output(span_of(result)); })
        .def("run", run);
}
