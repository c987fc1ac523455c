// The arithmetic of the scan's two passes. Only `kernels.cpp` includes it, once for each instruction set.

typedef uint16_t Words __attribute__((vector_size(LANES * 4), aligned(4), may_alias));
typedef uint32_t WordPairs __attribute__((vector_size(LANES * 4), aligned(4), may_alias));

constexpr size_t FETCH_AHEAD = 4096;  // bytes

// In each word, the dot product of an item's two unsigned bytes with a user's two signed ones.
INLINE Words pair_products(Words items, Words user) {
#if LANES == 16
    return Words(_mm512_maddubs_epi16(__m512i(items), __m512i(user)));
#elif defined(__x86_64__)
    return Words(_mm256_maddubs_epi16(__m256i(items), __m256i(user)));
#else
    return (items & 255) * (((user & 255) ^ 128) - 128) + (items >> 8) * (((user >> 8) ^ 128) - 128);
#endif
}

// A bit for each lane that is `floor` or more.
INLINE uint32_t reaching(Vector x, float floor) {
#if LANES == 16
    return _mm512_cmp_ps_mask(x, all(floor), _CMP_GE_OQ);
#elif defined(__x86_64__)
    return _mm256_movemask_ps(__m256(x >= floor));
#else
    return nonzeros(x >= floor ? all(1) : all(0));
#endif
}

// One tile for a few users, whose sums all stay in registers.
template <size_t USERS, bool ONE_SEGMENT>
INLINE Survivors* sift_tile(const Tiles& tiles, uint32_t tile, const Probe* probes, uint32_t first, Survivors* found) {
    constexpr size_t VECTORS = TILE / 2 / LANES;
    const float* scales = reinterpret_cast<const float*>(tiles.data + tile * tiles.bytes());
    const Words* items = reinterpret_cast<const Words*>(scales + TILE);
    probes += first;
    Vector bounds[USERS][2 * VECTORS];
    UNROLL for (size_t u = 0; u < USERS; u++) {
        UNROLL for (Vector& bound : bounds[u]) bound = all(probes[u].margin);
    }
    size_t word = 0, left = tiles.pairs;
    do {
        const size_t pairs = std::min(left, tiles.segment_pairs);
        Words sums[USERS][VECTORS];
        UNROLL for (size_t u = 0; u < USERS; u++) {
            UNROLL for (size_t v = 0; v < VECTORS; v++) sums[u][v] = Words(probes[u].words[word] + WordPairs{});
        }
        const size_t end = ++word + pairs;
        _Pragma("GCC unroll 2") for (; word < end; word++, items += VECTORS) {
            __builtin_prefetch(reinterpret_cast<const char*>(items) + FETCH_AHEAD);
            UNROLL for (size_t u = 0; u < USERS; u++) {
                const Words user = Words(probes[u].words[word] + WordPairs{});
                UNROLL for (size_t v = 0; v < VECTORS; v++) sums[u][v] += pair_products(items[v], user);
            }
        }
        // Each sum times 2^16. An odd word keeps the even one below it, which can only raise the bound.
        UNROLL for (size_t u = 0; u < USERS; u++) {
            UNROLL for (size_t v = 0; v < 2 * VECTORS; v++) {
                const WordPairs both = WordPairs(sums[u][v % VECTORS]);
                bounds[u][v] += __builtin_convertvector(Integers(v < VECTORS ? both << 16 : both), Vector);
            }
        }
        left -= pairs;
    } while (!ONE_SEGMENT && left);
    UNROLL for (size_t u = 0; u < USERS; u++) {
        Vector largest = bounds[u][0] *= at(scales);
        UNROLL for (size_t v = 1; v < 2 * VECTORS; v++) {
            bounds[u][v] *= at(scales + v * LANES);
            largest = largest > bounds[u][v] ? largest : bounds[u][v];
        }
        if (__builtin_expect(!reaching(largest, probes[u].floor), 1)) continue;
        *found = {tile, uint32_t(first + u), 0};
        UNROLL for (size_t v = 0; v < 2 * VECTORS; v++) found->items |= reaching(bounds[u][v], probes[u].floor) << v * LANES;
        found++;
    }
    return found;
}

template <bool ONE_SEGMENT>
KERNEL Survivors* sift_tiles(Tiles tiles, size_t first, size_t end, const Probe* probes, size_t count, Survivors* found) {
    for (size_t tile = first; tile < end; tile++) {
        size_t user = 0;
        for (; user + 4 <= count; user += 4) found = sift_tile<4, ONE_SEGMENT>(tiles, tile, probes, user, found);
        if (count & 2) found = sift_tile<2, ONE_SEGMENT>(tiles, tile, probes, user, found);
        if (count & 1) found = sift_tile<1, ONE_SEGMENT>(tiles, tile, probes, count - 1, found);
    }
    return found;
}

KERNEL Survivors* sift(const Tiles& tiles, size_t first, size_t end, const Probe* probes, size_t count, Survivors* found) {
    const auto run = tiles.pairs == tiles.segment_pairs ? sift_tiles<true> : sift_tiles<false>;
    return run(tiles, first, end, probes, count, found);
}

KERNEL double precise_dot(const double* user, const float* item, size_t length) {
    typedef double Doubles __attribute__((vector_size(32), aligned(8), may_alias));
    Doubles sums[4] = {};
    size_t done = 0;
    for (; done + 16 <= length; done += 16) {
        UNROLL for (size_t v = 0; v < 4; v++) {
            const float* four = item + done + 4 * v;
            sums[v] += *reinterpret_cast<const Doubles*>(user + done + 4 * v) * Doubles{four[0], four[1], four[2], four[3]};
        }
    }
    const Doubles total = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    double sum = (total[0] + total[1]) + (total[2] + total[3]);
    for (; done < length; done++) sum += user[done] * item[done];
    return sum;
}
