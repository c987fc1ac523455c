// The arithmetic, in float32. On x86 it needs AVX2 and FMA: ask `kernels_run_here` first.
#pragma once

#include <cstddef>
#include <cstdlib>
#include <memory>
#include <vector>

namespace serrate {

bool kernels_run_here();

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

// A linear layer, laid out once in the order in which it is read. Its weights must be finite, since zeros are skipped.
class Linear {
public:
    static constexpr size_t PANEL = 64;  // outputs that are worked on together

    // `weight` is (outputs, inputs).
    Linear(const float* weight, const float* bias, size_t inputs, size_t outputs, bool relu);

    // Each row of `y` needs room for whole panels.
    void apply(View x, View y, size_t rows) const;

    size_t inputs, outputs;
    bool relu;
    Floats weight, bias;  // (strips of 16 outputs, inputs, 16) and (outputs,), filled up to whole panels
};

struct Pair {
    size_t left, right;
};

// y[i] is the dot product of the two vectors that pair i names. The pairs come in fours.
void dot_products(const float* const* vectors, size_t length, const std::vector<Pair>& pairs, float* y);

enum class Operation { add, sub, mul, div, relu, sigmoid, tanh };

// Those of one operand ignore `b`.
void elementwise(Operation operation, View a, View b, size_t width, View y, size_t rows);

// One row of a table, and the sum that it goes into.
struct Term {
    const float* row;
    float* sum;
    float weight;
};

void add_up(const std::vector<Term>& terms, size_t width);

}  // namespace serrate
