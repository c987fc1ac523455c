// A vector of `LANES` floats, and all that differs between instruction sets. Only `kernels.cpp` includes it, once for each.

typedef float Vector __attribute__((vector_size(LANES * 4), aligned(4), may_alias));
typedef int32_t Integers __attribute__((vector_size(LANES * 4), aligned(4), may_alias));

INLINE Vector& at(const float* place) { return *reinterpret_cast<Vector*>(const_cast<float*>(place)); }
INLINE Vector all(float number) { return number - Vector{}; }

// `load` and `store` touch only the first `count` numbers, and `nonzeros` has a bit for each lane.
#if LANES == 16
INLINE __mmask16 first_lanes(size_t count) { return _bzhi_u32(0xffff, std::min<size_t>(count, LANES)); }
INLINE Vector load(const float* place, size_t count) { return _mm512_maskz_loadu_ps(first_lanes(count), place); }
INLINE void store(float* place, Vector x, size_t count) { _mm512_mask_storeu_ps(place, first_lanes(count), x); }
INLINE uint64_t nonzeros(Vector x) { return _mm512_cmp_ps_mask(x, Vector{}, _CMP_NEQ_UQ); }
#elif defined(__x86_64__)
INLINE __m256i first_lanes(size_t count) { return __m256i(Integers{0, 1, 2, 3, 4, 5, 6, 7} < int32_t(count)); }
INLINE Vector load(const float* place, size_t count) {
    return count >= LANES ? at(place) : Vector(_mm256_maskload_ps(place, first_lanes(count)));
}
INLINE void store(float* place, Vector x, size_t count) {
    count >= LANES ? void(at(place) = x) : _mm256_maskstore_ps(place, first_lanes(count), x);
}
INLINE uint64_t nonzeros(Vector x) { return _mm256_movemask_ps(__m256(x != 0)); }
#else
INLINE Vector load(const float* place, size_t count) {
    Vector x{};
    std::memcpy(&x, place, std::min<size_t>(count, LANES) * sizeof(float));
    return x;
}
INLINE void store(float* place, Vector x, size_t count) {
    std::memcpy(place, &x, std::min<size_t>(count, LANES) * sizeof(float));
}
INLINE uint64_t nonzeros(Vector x) {
    uint64_t bits = 0;
    for (size_t lane = 0; lane < LANES; lane++) bits |= uint64_t(x[lane] != 0) << lane;
    return bits;
}
#endif

// Lane i of the result is the sum of `x[i]`, which it overwrites. Each round adds neighbours, and halves the vectors.
INLINE Vector totals(Vector* x) {
    Integers evens;
    for (int lane = 0; lane < LANES; lane++) evens[lane] = 2 * lane;
    UNROLL for (size_t left = LANES / 2; left; left /= 2) {
        UNROLL for (size_t i = 0; i < left; i++) {
            x[i] = __builtin_shuffle(x[2 * i], x[2 * i + 1], evens) + __builtin_shuffle(x[2 * i], x[2 * i + 1], evens + 1);
        }
    }
    return x[0];
}
