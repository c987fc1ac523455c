#include "kernels.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <new>

#define INLINE KERNEL __attribute__((always_inline)) inline
#define UNROLL _Pragma("GCC unroll 16")

#ifdef __x86_64__
#include <immintrin.h>
#define KERNEL __attribute__((target("avx2,fma,f16c,bmi,bmi2")))
#else
#define KERNEL
#endif

namespace serrate {
namespace {

constexpr size_t LINE_BYTES = 64;
constexpr int SECOND_LEVEL = 2;  // of the cache, as `__builtin_prefetch` calls it

namespace narrow {
#define LANES 8
#include "vectors.h"
#include "products.h"
#include "arithmetic.h"
#include "tables.h"
#include "sifting.h"
constexpr Kernels KERNELS{multiply, apply_layer, dot_products, elementwise, softmax, copy_runs, pool, sift, precise_dot};
}  // namespace narrow

#ifdef __x86_64__
namespace wide {
#undef KERNEL
#undef LANES
#define KERNEL __attribute__((target("avx2,fma,f16c,bmi,bmi2,avx512f,avx512dq,avx512bw,avx512vl")))
#define LANES 16
#include "vectors.h"
#include "products.h"
#include "arithmetic.h"
#include "tables.h"
#include "sifting.h"
constexpr Kernels KERNELS{multiply, apply_layer, dot_products, elementwise, softmax, copy_runs, pool, sift, precise_dot};
}  // namespace wide
#endif

// Those of that many lanes, or null where the processor can't run them.
const Kernels* kernels_of(size_t lanes) {
#ifdef __x86_64__
#define HAS __builtin_cpu_supports
    __builtin_cpu_init();
    if (!(HAS("avx2") && HAS("fma") && HAS("f16c") && HAS("bmi") && HAS("bmi2"))) return nullptr;
    if (lanes == 16 && HAS("avx512f") && HAS("avx512dq") && HAS("avx512bw") && HAS("avx512vl")) return &wide::KERNELS;
#endif
    return lanes == 8 ? &narrow::KERNELS : nullptr;
}

std::atomic<const Kernels*> chosen{kernels_of(16) ? kernels_of(16) : kernels_of(8)};

}  // namespace

const Kernels* kernels() { return chosen.load(std::memory_order_relaxed); }

bool use_lanes(size_t lanes) {
    const Kernels* wanted = kernels_of(lanes);
    if (wanted) chosen = wanted;
    return wanted;
}

Floats zeros(size_t count) {
    const size_t bytes = (count * sizeof(float) / LINE_BYTES + 2) * LINE_BYTES;
    void* memory = std::aligned_alloc(LINE_BYTES, bytes);
    if (!memory) throw std::bad_alloc();
    return {static_cast<float*>(std::memset(memory, 0, bytes)), std::free};
}

Linear::Linear(const float* weight, const float* bias, size_t inputs, size_t outputs, bool relu)
    : weight_(zeros((outputs + STRIP - 1) / STRIP * STRIP * inputs)), bias_(zeros(outputs + STRIP)) {
    for (size_t output = 0; output < outputs; output++) {
        float* column = &weight_[output / STRIP * STRIP * inputs + output % STRIP];
        for (size_t i = 0; i < inputs; i++) column[i * STRIP] = weight[output * inputs + i];
        bias_[output] = bias[output];
    }
    matrix = {weight_.get(), inputs, outputs, STRIP, inputs * STRIP, bias_.get(), relu};
}

}  // namespace serrate
