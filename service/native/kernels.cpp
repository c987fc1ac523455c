#include "kernels.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <new>

#ifdef __x86_64__
#include <immintrin.h>
#define WIDE __attribute__((target("avx2,fma")))
#else
#define WIDE
#endif

namespace serrate {
namespace {

typedef float Vector __attribute__((vector_size(32), aligned(4), may_alias));

constexpr size_t LANES = 8, STRIP = 16, LINE_BYTES = 64;
constexpr int SECOND_LEVEL = 2;  // of the cache, as `__builtin_prefetch` calls it
constexpr size_t BLOCK = 64;  // inputs: a bit for each, and a panel's weights for them fill half the first-level cache

inline Vector& at(const float* place) { return *reinterpret_cast<Vector*>(const_cast<float*>(place)); }

WIDE inline void store(float* place, const Vector& sums, bool relu) {
    at(place) = relu ? (sums < 0 ? Vector{} : sums) : sums;  // NaN stays, as in torch
}

// A bit for each of up to 64 numbers that is not zero.
WIDE inline uint64_t nonzeros(const float* x, size_t count) {
    uint64_t bits = 0;
    size_t i = 0;
#ifdef __x86_64__
    for (; i + LANES <= count; i += LANES) bits |= uint64_t(_mm256_movemask_ps(__m256(at(x + i) != 0))) << i;
#endif
    for (; i < count; i++) bits |= uint64_t(x[i] != 0) << i;
    return bits;
}

// Some rows times one strip, with all the sums in registers.
template <size_t ROWS>
WIDE void multiply_tile(const Linear& layer, size_t first, View x, View y) {
    const float *weights = &layer.weight[first * layer.inputs], *bias = &layer.bias[first];
    Vector low[ROWS], high[ROWS];
#pragma GCC unroll 6
    for (size_t row = 0; row < ROWS; row++) low[row] = at(bias), high[row] = at(bias + LANES);
#pragma GCC unroll 2
    for (size_t i = 0; i < layer.inputs; i++, weights += STRIP) {
#pragma GCC unroll 6
        for (size_t row = 0; row < ROWS; row++) {
            low[row] += x[row][i] * at(weights);
            high[row] += x[row][i] * at(weights + LANES);
        }
    }
    const bool relu = layer.relu;
#pragma GCC unroll 6
    for (size_t row = 0; row < ROWS; row++) {
        store(y[row] + first, low[row], relu);
        store(y[row] + first + LANES, high[row], relu);
    }
}

WIDE void multiply(const Linear& layer, View x, View y, size_t rows) {
    for (size_t first = 0; first < layer.outputs; first += STRIP) {
        size_t row = 0;
        for (; row + 6 <= rows; row += 6) multiply_tile<6>(layer, first, x.from(row), y.from(row));
        for (; row + 4 <= rows; row += 4) multiply_tile<4>(layer, first, x.from(row), y.from(row));
        for (; row + 2 <= rows; row += 2) multiply_tile<2>(layer, first, x.from(row), y.from(row));
        if (row < rows) multiply_tile<1>(layer, first, x.from(row), y.from(row));
    }
}

// A row at a time, and only its inputs that are not zero. `masks` is (blocks, rows).
WIDE void multiply_nonzeros(const Linear& layer, const uint64_t* masks, View x, View y, size_t rows) {
    constexpr size_t SUMS = Linear::PANEL / LANES;
    const size_t inputs = layer.inputs, strip_size = inputs * STRIP;
    for (size_t first = 0; first < layer.outputs; first += Linear::PANEL) {
        const uint64_t* mask = masks;
        for (size_t start = 0; start < inputs; start += BLOCK) {
            const float* block = &layer.weight[first * inputs + start * STRIP];
            const bool relu = layer.relu && start + BLOCK >= inputs;
            for (size_t row = 0; row < rows; row++) {
                const float *own = x[row] + start, *so_far = start ? y[row] + first : &layer.bias[first];
                Vector sums[SUMS];
#pragma GCC unroll 8
                for (size_t j = 0; j < SUMS; j++) sums[j] = at(so_far + j * LANES);
                for (uint64_t left = *mask++; left; left &= left - 1) {
                    const size_t i = __builtin_ctzll(left);
                    const float* weights = block + i * STRIP;
                    asm("" : "+r"(weights));  // or the compiler works out each of the eight addresses from scratch
#pragma GCC unroll 8
                    for (size_t j = 0; j < SUMS; j++) {
                        sums[j] += own[i] * at(weights + j / 2 * strip_size + j % 2 * LANES);
                    }
                }
#pragma GCC unroll 8
                for (size_t j = 0; j < SUMS; j++) store(y[row] + first + j * LANES, sums[j], relu);
            }
        }
    }
}

// After a ReLU about half of the inputs are zero, and so is all of an empty feature.
WIDE void multiply_the_quicker_way(const Linear& layer, View x, View y, size_t rows) {
    thread_local std::vector<uint64_t> room;
    room.resize((layer.inputs + BLOCK - 1) / BLOCK * rows);
    uint64_t* masks = room.data();
    size_t count = 0;
    for (size_t row = 0; row < rows; row++) {
        for (size_t start = 0; start < layer.inputs; start += BLOCK) {
            const uint64_t mask = nonzeros(x[row] + start, std::min(BLOCK, layer.inputs - start));
            masks[start / BLOCK * rows + row] = mask;
            count += __builtin_popcountll(mask);
        }
    }
    const size_t panels = (layer.outputs + Linear::PANEL - 1) / Linear::PANEL;
    const size_t strips = (layer.outputs + STRIP - 1) / STRIP;
    // In cycles, as measured. Fewer than four rows can't keep a tile's multipliers busy.
    const size_t skipping = panels * (4 * count + 40 * room.size());
    const size_t plain = strips * layer.inputs * std::max<size_t>(rows, 4);
    if (skipping < plain) {
        multiply_nonzeros(layer, masks, x, y, rows);
    } else {
        multiply(layer, x, y, rows);
    }
}

// The sum of each of four vectors.
WIDE inline void store_totals(float* y, const Vector* sums) {
#ifdef __x86_64__
    const __m256 halves = _mm256_hadd_ps(_mm256_hadd_ps(sums[0], sums[1]), _mm256_hadd_ps(sums[2], sums[3]));
    _mm_storeu_ps(y, _mm256_castps256_ps128(halves) + _mm256_extractf128_ps(halves, 1));
#else
    for (size_t j = 0; j < 4; j++) {
        y[j] = 0;
        for (size_t lane = 0; lane < LANES; lane++) y[j] += sums[j][lane];
    }
#endif
}

// A `LENGTH` other than 0 is `length`, and lets the compiler unroll the loop.
template <size_t LENGTH>
WIDE void dot_products_of(const float* const* vectors, size_t length, const Pair* pairs, size_t count, float* y) {
    if (LENGTH) length = LENGTH;
    const size_t whole = length - length % LANES;
    for (const Pair* end = pairs + count; pairs < end; pairs += 4, y += 4) {
        const float *left[4], *right[4];
        for (size_t j = 0; j < 4; j++) left[j] = vectors[pairs[j].left], right[j] = vectors[pairs[j].right];
        Vector sums[4] = {};
#pragma GCC unroll 2
        for (size_t i = 0; i < whole; i += LANES) {
#pragma GCC unroll 4
            for (size_t j = 0; j < 4; j++) sums[j] += at(left[j] + i) * at(right[j] + i);
        }
        store_totals(y, sums);
        for (size_t i = whole; i < length; i++) {
            for (size_t j = 0; j < 4; j++) y[j] += left[j][i] * right[j][i];
        }
    }
}

WIDE void combine(Operation operation, const float* a, const float* b, float* __restrict y, size_t width) {
    switch (operation) {
        case Operation::add: for (size_t i = 0; i < width; i++) y[i] = a[i] + b[i]; break;
        case Operation::sub: for (size_t i = 0; i < width; i++) y[i] = a[i] - b[i]; break;
        case Operation::mul: for (size_t i = 0; i < width; i++) y[i] = a[i] * b[i]; break;
        case Operation::div: for (size_t i = 0; i < width; i++) y[i] = a[i] / b[i]; break;
        case Operation::relu: for (size_t i = 0; i < width; i++) y[i] = a[i] < 0 ? 0 : a[i]; break;
        case Operation::sigmoid: for (size_t i = 0; i < width; i++) y[i] = 1 / (1 + std::exp(-a[i])); break;
        case Operation::tanh: for (size_t i = 0; i < width; i++) y[i] = std::tanh(a[i]); break;
    }
}

// Adds `PARTS` vectors of each row, from column `first` on, with a bag's sum in registers.
// A row is likely to be a miss in the cache, so later ones are asked for while this one is added.
template <size_t PARTS>
WIDE void add_up_columns(const Term* terms, size_t count, size_t first) {
    constexpr size_t AHEAD = std::min<size_t>(48, 256 / PARTS);
    for (size_t i = 0; i < std::min(count, AHEAD); i++) __builtin_prefetch(terms[i].row + first, 0, SECOND_LEVEL);
    for (size_t i = 0; i < count;) {
        float* const sum = terms[i].sum;
        Vector sums[PARTS] = {};
        for (; i < count && terms[i].sum == sum; i++) {
            const float *row = terms[i].row + first, *later = terms[std::min(i + AHEAD, count - 1)].row + first;
#pragma GCC unroll 16
            for (size_t j = 0; j < PARTS; j++) {
                if (j % 2 == 0) __builtin_prefetch(later + j * LANES, 0, SECOND_LEVEL);
                sums[j] += terms[i].weight * at(row + j * LANES);
            }
        }
#pragma GCC unroll 16
        for (size_t j = 0; j < PARTS; j++) at(sum + first + j * LANES) += sums[j];
    }
}

}  // namespace

bool kernels_run_here() {
#ifdef __x86_64__
    return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
#else
    return true;
#endif
}

Floats zeros(size_t count) {
    const size_t bytes = (count * sizeof(float) / LINE_BYTES + 1) * LINE_BYTES;
    void* memory = std::aligned_alloc(LINE_BYTES, bytes);
    if (!memory) throw std::bad_alloc();
    return {static_cast<float*>(std::memset(memory, 0, bytes)), std::free};
}

Linear::Linear(const float* given_weight, const float* given_bias, size_t inputs, size_t outputs, bool relu)
    : inputs(inputs),
      outputs(outputs),
      relu(relu),
      weight(zeros((outputs + PANEL - 1) / PANEL * PANEL * inputs)),
      bias(zeros(outputs + PANEL)) {
    for (size_t output = 0; output < outputs; output++) {
        float* column = &weight[output / STRIP * STRIP * inputs + output % STRIP];
        for (size_t i = 0; i < inputs; i++) column[i * STRIP] = given_weight[output * inputs + i];
        bias[output] = given_bias[output];
    }
}

void Linear::apply(View x, View y, size_t rows) const { multiply_the_quicker_way(*this, x, y, rows); }

void dot_products(const float* const* vectors, size_t length, const std::vector<Pair>& pairs, float* y) {
    (length == 16 ? dot_products_of<16> : dot_products_of<0>)(vectors, length, pairs.data(), pairs.size(), y);
}

void elementwise(Operation operation, View a, View b, size_t width, View y, size_t rows) {
    for (size_t row = 0; row < rows; row++) combine(operation, a[row], b[row], y[row], width);
}

void add_up(const std::vector<Term>& terms, size_t width) {
    size_t first = 0;
    for (; first + 16 * LANES <= width; first += 16 * LANES) add_up_columns<16>(terms.data(), terms.size(), first);
    if (width & 8 * LANES) add_up_columns<8>(terms.data(), terms.size(), first), first += 8 * LANES;
    if (width & 4 * LANES) add_up_columns<4>(terms.data(), terms.size(), first), first += 4 * LANES;
    if (width & 2 * LANES) add_up_columns<2>(terms.data(), terms.size(), first), first += 2 * LANES;
    if (width & LANES) add_up_columns<1>(terms.data(), terms.size(), first), first += LANES;
    if (first == width) return;
    for (const Term& term : terms) {
        for (size_t i = first; i < width; i++) term.sum[i] += term.weight * term.row[i];
    }
}

}  // namespace serrate
