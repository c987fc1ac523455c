// The arithmetic, in float32. It is written once, and compiled for vectors of 8 lanes (AVX2) and of 16 (AVX-512).
#pragma once

#include <cstddef>
#include <cstdlib>
#include <memory>
#include <vector>

namespace serrate {

// Zeros that begin on a cache line.
using Floats = std::unique_ptr<float[], decltype(&std::free)>;
Floats zeros(size_t count);

// One vector for each row. With a stride of 0, all rows have the same one.
struct View {
    float* data;
    size_t stride;

    float* operator[](size_t row) const { return data + row * stride; }
    View from(size_t row) const { return {(*this)[row], stride}; }
};

constexpr size_t STRIP = 16;

// The right side of a product, as strips of 16 outputs. Each strip is read whole, the last one too.
struct Matrix {
    const float* data;
    size_t inputs, outputs, input_stride, strip_stride;
    const float* bias = nullptr;
    bool relu = false;
};

// A linear layer, laid out once in the order in which it is read. Its weights must be finite, since zeros are skipped.
class Linear {
public:
    // `weight` is (outputs, inputs).
    Linear(const float* weight, const float* bias, size_t inputs, size_t outputs, bool relu);

    Matrix matrix;

private:
    Floats weight_, bias_;
};

struct Pair {
    size_t left, right;
};

enum class Operation { add, sub, mul, div, relu, sigmoid, tanh };

// One row of a table, and the sum that it goes into.
struct Term {
    const float* row;
    float* sum;
    float weight;
};

struct Kernels {
    void (*multiply)(const Matrix& matrix, View x, View y, size_t rows);
    // The same for a `Linear`, skipping inputs that are zero where that is quicker.
    void (*apply_layer)(const Matrix& matrix, View x, View y, size_t rows);
    // y[i] is the dot product of the two vectors that pair i names. The pairs are filled up to a whole strip.
    void (*dot_products)(const float* const* vectors, size_t length, const Pair* pairs, size_t count, float* y);
    // Operations of one operand ignore `b`.
    void (*elementwise)(Operation operation, View a, View b, size_t width, View y, size_t rows);
    void (*add_up)(const std::vector<Term>& terms, size_t width);
};

// The widest that the processor runs, or null if it runs none.
const Kernels* kernels();

// Switches to those of 8 or 16 lanes, if the processor runs them, so that one machine can test both.
bool use_lanes(size_t lanes);

}  // namespace serrate
