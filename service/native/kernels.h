// The arithmetic, in float32. It is written once, and compiled for vectors of 8 lanes (AVX2) and of 16 (AVX-512).
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <string_view>
#include <vector>

#include "sketch.h"

namespace serrate {

// Zeros that begin on a cache line, with a strip to spare at the end.
using Floats = std::unique_ptr<float[], decltype(&std::free)>;
Floats zeros(size_t count);

// Where each of some lines of numbers begins. A kernel puts its results for them end to end.
using Lines = const float* const*;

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

// Those of one operand, of two, and of three. True is 1 and false is 0.
enum class Operation {
    abs, sqrt, exp, log, log1p, erf, whole, sigmoid, silu, tanh,
    add, sub, mul, div, max, min, eq, ne, lt, le, leaky,
    muladd, where,
};
constexpr std::string_view OPERATION_NAMES[] = {
    "abs", "sqrt", "exp", "log", "log1p", "erf", "whole", "sigmoid", "silu", "tanh",
    "add", "sub", "mul", "div", "max", "min", "eq", "ne", "lt", "le", "leaky",
    "muladd", "where",
};
constexpr size_t operands_of(Operation operation) {
    return 1 + (operation >= Operation::add) + (operation >= Operation::muladd);
}

struct Run {
    uint32_t source, target, length;
};

// How a table's rows are held. `serrate/graph/tables/formats.py` describes the last two.
enum class Format { float32, float16, bfloat16, int8, int4 };
constexpr std::string_view FORMAT_NAMES[] = {"float32", "float16", "bfloat16", "int8", "int4"};

// One row of a table, and the result that it goes into. The terms of one result are neighbours.
struct Term {
    const uint8_t* row;
    float* result;
    float weight;
};

struct Kernels {
    void (*multiply)(const Matrix& matrix, Lines x, float* y, size_t lines);
    // The same for a `Linear`, skipping inputs that are zero where that is quicker.
    void (*apply_layer)(const Matrix& matrix, Lines x, float* y, size_t lines);
    void (*dot_products)(Lines a, Lines b, size_t lines, size_t length, float* y);
    // `singles` has a bit for each operand whose lines are one number, which stands for `length` of them.
    void (*elementwise)(Operation operation, const Lines* operands, unsigned singles, size_t lines, size_t length,
                        float* y);
    // A line that is all minus infinity gives NaN or, if `safe`, zeros.
    void (*softmax)(Lines x, size_t lines, size_t length, bool safe, float* y);
    void (*copy_runs)(const Run* runs, size_t count, const float* from, float* to);
    // By sum or by maximum.
    void (*pool)(Format format, const Term* terms, size_t count, size_t width, bool max);
    // The scan's first pass, over the tiles from `first` up to `end`. It returns the end of what it wrote at `found`.
    Survivors* (*sift)(const Tiles& tiles, size_t first, size_t end, const Probe* probes, size_t count, Survivors* found);
    double (*precise_dot)(const double* user, const float* item, size_t length);
};

// The widest that the processor runs, or null if it runs none.
const Kernels* kernels();

// Switches to those of 8 or 16 lanes, if the processor runs them, so that one machine can test both.
bool use_lanes(size_t lanes);

}  // namespace serrate
