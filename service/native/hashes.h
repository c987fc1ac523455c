// The hashes that a feature's rule can name. `serrate.wire.words` gets the same ones from their usual libraries.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <string_view>

#ifdef __x86_64__
#include <cpuid.h>
#include <immintrin.h>
#endif

namespace serrate {

template <class Word>
Word rotate_left(Word word, int bits) { return word << bits | word >> (8 * sizeof word - bits); }

// Takes a little-endian word off the front.
template <class Word>
Word take_word(std::string_view& data) {
    Word word;
    std::memcpy(&word, data.data(), sizeof word);
    data.remove_prefix(sizeof word);
    return word;
}

// MurmurHash3's x86 32-bit form, with seed 0.
inline uint32_t murmur3(std::string_view data) {
    const auto scrambled = [](uint32_t word) { return rotate_left(word * 0xcc9e2d51u, 15) * 0x1b873593u; };
    const uint32_t size = data.size();
    uint32_t hash = 0, tail = 0;
    while (data.size() >= 4) hash = rotate_left(hash ^ scrambled(take_word<uint32_t>(data)), 13) * 5 + 0xe6546b64;
    for (size_t i = 0; i < data.size(); i++) tail |= uint32_t(uint8_t(data[i])) << 8 * i;
    hash ^= scrambled(tail) ^ size;
    hash = (hash ^ hash >> 16) * 0x85ebca6b;
    hash = (hash ^ hash >> 13) * 0xc2b2ae35;
    return hash ^ hash >> 16;
}

// With seed 0.
inline uint64_t xxh64(std::string_view data) {
    constexpr uint64_t A = 0x9e3779b185ebca87, B = 0xc2b2ae3d27d4eb4f, C = 0x165667b19e3779f9, D = 0x85ebca77c2b2ae63,
                       E = 0x27d4eb2f165667c5;
    const auto mixed = [](uint64_t lane, uint64_t word) { return rotate_left(lane + word * B, 31) * A; };
    const size_t size = data.size();
    uint64_t hash = E;
    if (size >= 32) {
        uint64_t lanes[] = {A + B, B, 0, 0 - A};
        while (data.size() >= 32) {
            for (uint64_t& lane : lanes) lane = mixed(lane, take_word<uint64_t>(data));
        }
        hash = rotate_left(lanes[0], 1) + rotate_left(lanes[1], 7);
        hash += rotate_left(lanes[2], 12) + rotate_left(lanes[3], 18);
        for (const uint64_t lane : lanes) hash = (hash ^ mixed(0, lane)) * A + D;
    }
    hash += size;
    while (data.size() >= 8) hash = rotate_left(hash ^ mixed(0, take_word<uint64_t>(data)), 27) * A + D;
    if (data.size() >= 4) hash = rotate_left(hash ^ take_word<uint32_t>(data) * A, 23) * B + C;
    for (const uint8_t byte : data) hash = rotate_left(hash ^ byte * E, 11) * A;
    hash = (hash ^ hash >> 33) * B;
    hash = (hash ^ hash >> 29) * C;
    return hash ^ hash >> 32;
}

class Sha256 {
public:
    // The digest's first eight bytes, big-endian.
    static uint64_t first_word(std::string_view data) {
        static const Sha256 constants;
        auto state = constants.start_;
        const uint64_t bits = __builtin_bswap64(8 * data.size());
        for (; data.size() >= 64; data.remove_prefix(64)) constants.add(data, state);
        char tail[128] = {};
        const size_t size = data.size() < 56 ? 64 : 128;
        tail[data.copy(tail, 64)] = char(0x80);
        std::memcpy(tail + size - 8, &bits, 8);
        for (size_t at = 0; at < size; at += 64) constants.add({tail + at, 64}, state);
        return uint64_t(state[0]) << 32 | state[1];
    }

private:
    using State = std::array<uint32_t, 8>;

    // The standard defines its constants by the roots of the first primes.
    Sha256() {
        const auto fraction = [](double root) { return uint32_t((root - std::floor(root)) * 0x1p32); };
        for (size_t found = 0, number = 2; found < 64; number++) {
            size_t divisor = 2;
            while (number % divisor) divisor++;
            if (divisor < number) continue;
            if (found < 8) start_[found] = fraction(std::sqrt(number));
            rounds_[found++] = fraction(std::cbrt(number));
        }
    }

    static uint32_t right(uint32_t word, int bits) { return rotate_left(word, 32 - bits); }

#ifdef __x86_64__
    static bool has_instructions() {
        unsigned a, b, c, d;
        return __get_cpuid_count(7, 0, &a, &b, &c, &d) && b & bit_SHA;
    }

    [[gnu::target("sha,sse4.1")]] void add_by_instructions(std::string_view block, State& s) const {
        const auto load = [](const void* from) { return _mm_loadu_si128(static_cast<const __m128i*>(from)); };
        const __m128i big_endian = _mm_set_epi64x(0x0c0d0e0f08090a0b, 0x0405060700010203);
        __m128i abef = _mm_set_epi32(s[0], s[1], s[4], s[5]), cdgh = _mm_set_epi32(s[2], s[3], s[6], s[7]), words[16];
#pragma GCC unroll 16
        for (size_t i = 0; i < 16; i++) {
            if (i < 4) {
                words[i] = _mm_shuffle_epi8(load(block.data() + 16 * i), big_endian);
            } else {
                const __m128i early = _mm_sha256msg1_epu32(words[i - 4], words[i - 3]);
                const __m128i middle = _mm_alignr_epi8(words[i - 1], words[i - 2], 4);
                words[i] = _mm_sha256msg2_epu32(_mm_add_epi32(early, middle), words[i - 1]);
            }
            const __m128i keyed = _mm_add_epi32(words[i], load(rounds_ + 4 * i));
            cdgh = _mm_sha256rnds2_epu32(cdgh, abef, keyed);
            abef = _mm_sha256rnds2_epu32(abef, cdgh, _mm_shuffle_epi32(keyed, 0x0e));
        }
        const __m128i both[] = {abef, cdgh};
        uint32_t added[8];
        std::memcpy(added, both, sizeof added);
        static constexpr size_t PLACES[] = {3, 2, 7, 6, 1, 0, 5, 4};
        for (size_t i = 0; i < 8; i++) s[i] += added[PLACES[i]];
    }

    const bool by_instructions_ = has_instructions();
#endif

    void add(std::string_view block, State& state) const {
#ifdef __x86_64__
        if (by_instructions_) return add_by_instructions(block, state);
#endif
        uint32_t words[64];
        for (size_t i = 0; i < 16; i++) words[i] = __builtin_bswap32(take_word<uint32_t>(block));
        for (size_t i = 16; i < 64; i++) {
            const uint32_t x = words[i - 15], y = words[i - 2];
            words[i] = words[i - 16] + words[i - 7] + (right(x, 7) ^ right(x, 18) ^ x >> 3) +
                       (right(y, 17) ^ right(y, 19) ^ y >> 10);
        }
        auto [a, b, c, d, e, f, g, h] = state;
#pragma GCC unroll 8
        for (size_t i = 0; i < 64; i++) {
            const uint32_t chosen = g ^ (e & (f ^ g));
            const uint32_t t = h + (right(e, 6) ^ right(e, 11) ^ right(e, 25)) + chosen + rounds_[i] + words[i];
            const uint32_t u = (right(a, 2) ^ right(a, 13) ^ right(a, 22)) + ((a & b) | (c & (a | b)));
            h = g, g = f, f = e, e = d + t, d = c, c = b, b = a, a = t + u;
        }
        const State added = {a, b, c, d, e, f, g, h};
        for (size_t i = 0; i < 8; i++) state[i] += added[i];
    }

    State start_;
    uint32_t rounds_[64];
};

}  // namespace serrate
