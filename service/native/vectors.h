// A vector of `LANES` floats, and all that differs between instruction sets. Only `kernels.cpp` includes it, once for
// each.

typedef float Vector __attribute__((vector_size(LANES * 4), aligned(4), may_alias));
typedef int32_t Integers __attribute__((vector_size(LANES * 4), aligned(4), may_alias));

INLINE Vector& at(const float* place) { return *reinterpret_cast<Vector*>(const_cast<float*>(place)); }
INLINE Vector all(float number) { return number - Vector{}; }

template <class T>
INLINE T unaligned(const void* place) {
    T found;
    std::memcpy(&found, place, sizeof found);
    return found;
}

INLINE Integers lane_numbers() {
    static constexpr int32_t NUMBERS[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return unaligned<Integers>(NUMBERS);
}

// `load` and `store` touch only the first `count` numbers, and `nonzeros` has a bit for each lane.
#if LANES == 16
INLINE __mmask16 first_lanes(size_t count) { return _bzhi_u32(0xffff, std::min<size_t>(count, LANES)); }
INLINE Vector load(const float* place, size_t count) { return _mm512_maskz_loadu_ps(first_lanes(count), place); }
INLINE void store(float* place, Vector x, size_t count) { _mm512_mask_storeu_ps(place, first_lanes(count), x); }
INLINE uint64_t nonzeros(Vector x) { return _mm512_cmp_ps_mask(x, Vector{}, _CMP_NEQ_UQ); }
INLINE Vector root(Vector x) { return _mm512_maskz_sqrt_ps(0xffff, x); }
INLINE Integers from_bytes(const void* held) {
    return Integers(_mm512_maskz_cvtepu8_epi32(0xffff, unaligned<__m128i>(held)));
}
INLINE Integers from_words(const void* held) {
    return Integers(_mm512_maskz_cvtepu16_epi32(0xffff, unaligned<__m256i>(held)));
}
INLINE Vector from_halves(const void* held) { return _mm512_maskz_cvtph_ps(0xffff, unaligned<__m256i>(held)); }
INLINE float from_half(const void* held) { return _cvtsh_ss(unaligned<uint16_t>(held)); }
#elif defined(__x86_64__)
INLINE __m256i first_lanes(size_t count) { return __m256i(lane_numbers() < int32_t(count)); }
INLINE Vector load(const float* place, size_t count) {
    return count >= LANES ? at(place) : Vector(_mm256_maskload_ps(place, first_lanes(count)));
}
INLINE void store(float* place, Vector x, size_t count) {  // in pieces, since a masked store is slow on AMD's cores
    if (count >= LANES) return void(at(place) = x);
    __m128 part = _mm256_castps256_ps128(x);
    if (count & 4) _mm_storeu_ps(place, part), place += 4, part = _mm256_extractf128_ps(x, 1);
    if (count & 2) _mm_storel_pi(reinterpret_cast<__m64*>(place), part), place += 2, part = _mm_movehl_ps(part, part);
    if (count & 1) _mm_store_ss(place, part);
}
INLINE uint64_t nonzeros(Vector x) { return _mm256_movemask_ps(__m256(x != 0)); }
INLINE Vector root(Vector x) { return _mm256_sqrt_ps(x); }
INLINE Integers from_bytes(const void* held) {
    return Integers(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(unaligned<int64_t>(held))));
}
INLINE Integers from_words(const void* held) { return Integers(_mm256_cvtepu16_epi32(unaligned<__m128i>(held))); }
INLINE Vector from_halves(const void* held) { return _mm256_cvtph_ps(unaligned<__m128i>(held)); }
INLINE float from_half(const void* held) { return _cvtsh_ss(unaligned<uint16_t>(held)); }
#else
template <class Held, class Wide>
INLINE Wide widened(const void* held, size_t count = LANES) {
    Wide x{};
    for (size_t lane = 0; lane < count; lane++)
        x[lane] = unaligned<Held>(static_cast<const char*>(held) + lane * sizeof(Held));
    return x;
}
INLINE Vector load(const float* place, size_t count) {
    return widened<float, Vector>(place, std::min<size_t>(count, LANES));
}
INLINE void store(float* place, Vector x, size_t count) { std::memcpy(place, &x, std::min<size_t>(count, LANES) * 4); }
INLINE uint64_t nonzeros(Vector x) {
    uint64_t bits = 0;
    for (size_t lane = 0; lane < LANES; lane++) bits |= uint64_t(x[lane] != 0) << lane;
    return bits;
}
INLINE Vector root(Vector x) {
    for (size_t lane = 0; lane < LANES; lane++) x[lane] = std::sqrt(x[lane]);
    return x;
}
INLINE Integers from_bytes(const void* held) { return widened<uint8_t, Integers>(held); }
INLINE Integers from_words(const void* held) { return widened<uint16_t, Integers>(held); }
INLINE Vector from_halves(const void* held) { return widened<__fp16, Vector>(held); }
INLINE float from_half(const void* held) { return unaligned<__fp16>(held); }
#endif

// Each gives `b` where either is NaN.
#if LANES == 8 && defined(__x86_64__)
INLINE Vector larger(Vector a, Vector b) { return _mm256_max_ps(a, b); }
INLINE Vector smaller(Vector a, Vector b) { return _mm256_min_ps(a, b); }
#else
INLINE Vector larger(Vector a, Vector b) { return a > b ? a : b; }
INLINE Vector smaller(Vector a, Vector b) { return a < b ? a : b; }
#endif

// Lane i of the result is number `places[i]` of `a` and `b` end to end.
INLINE Vector shuffled(Vector a, Vector b, Integers places) {
#ifdef __clang__
    Vector x;
    UNROLL for (int lane = 0; lane < LANES; lane++) x[lane] =
        places[lane] < LANES ? a[places[lane]] : b[places[lane] - LANES];
    return x;
#else
    return __builtin_shuffle(a, b, places);
#endif
}

// Lane i of the result is the sum or the largest of `x[i]`, which it overwrites. Each round halves the vectors: the
// first two within each four lanes, where a shuffle is cheap, and the others among whole fours.
template <bool MAX = false>
INLINE Vector totals(Vector* x) {
    const Integers lane = lane_numbers();
    UNROLL for (size_t left = LANES / 2; left; left /= 2) {
        const bool within = left >= LANES / 4;
        const Integers evens = within ? (lane & ~3) + (lane & 1) * 2 + (lane & 2) * (LANES / 2) : lane + (lane & ~3);
        UNROLL for (size_t i = 0; i < left; i++) {
            const Vector a = shuffled(x[2 * i], x[2 * i + 1], evens);
            const Vector b = shuffled(x[2 * i], x[2 * i + 1], evens + (within ? 1 : 4));
            x[i] = MAX ? larger(a, b) : a + b;
        }
    }
    return x[0];
}
