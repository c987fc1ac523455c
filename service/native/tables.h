// Reads and pools the rows of a table in any format. Only `kernels.cpp` includes it, once for each instruction set.

constexpr size_t bits_of(Format format) {
    return format == Format::float32 ? 32 : format == Format::int8 ? 8 : format == Format::int4 ? 4 : 16;
}

// The numbers of one vector, before any scale.
template <Format FORMAT>
INLINE Vector decoded(const uint8_t* held) {
    if constexpr (FORMAT == Format::float32) return at(reinterpret_cast<const float*>(held));
    if constexpr (FORMAT == Format::float16) return from_halves(held);
    if constexpr (FORMAT == Format::bfloat16) return Vector(from_words(held) << 16);
    if constexpr (FORMAT == Format::int8) return __builtin_convertvector(from_bytes(held), Vector);
    if constexpr (FORMAT == Format::int4) {
        alignas(16) uint8_t bytes[LANES] = {};
        std::memcpy(bytes, held, LANES / 2);
        const Integers pairs = Integers(shuffled(Vector(from_bytes(bytes)), Vector{}, lane_numbers() >> 1));
        return __builtin_convertvector(pairs >> (lane_numbers() & 1) * 4 & 15, Vector);
    }
}

// `count` numbers of a row, from `column` on.
template <Format FORMAT>
INLINE Vector read(const uint8_t* row, size_t width, size_t column, size_t count) {
    constexpr size_t BITS = bits_of(FORMAT);
    const uint8_t *held = row + column * BITS / 8, *tail = row + width * BITS / 8;
    if constexpr (FORMAT == Format::float32) return load(reinterpret_cast<const float*>(held), count);
    uint8_t part[2 * LANES] = {};
    const Vector numbers = decoded<FORMAT>(count < LANES ? (std::memcpy(part, held, count * BITS / 8), part) : held);
    if constexpr (FORMAT == Format::int8) {
        float scale_and_zero[2];
        std::memcpy(scale_and_zero, tail, 8);
        return numbers * scale_and_zero[0] + scale_and_zero[1];
    }
    if constexpr (FORMAT == Format::int4) return numbers * from_half(tail) + from_half(tail + 2);
    return numbers;
}

// Pools `PARTS` vectors of each row, from column `first` on, with a bag's result in registers.
// A row is likely to be a miss in the cache, so later ones are asked for while this one is added.
template <Format FORMAT, size_t PARTS, bool WHOLE = true>
KERNEL void pool_columns(const Term* terms, size_t count, size_t width, size_t first, bool max) {
    constexpr size_t BYTES = PARTS * LANES * bits_of(FORMAT) / 8, AHEAD = std::min<size_t>(48, 8192 / BYTES);
    const size_t start = first * bits_of(FORMAT) / 8, lanes = WHOLE ? LANES : width - first;
    for (size_t i = 0; i < std::min(count, AHEAD); i++) __builtin_prefetch(terms[i].row + start, 0, SECOND_LEVEL);
    for (size_t i = 0; i < count;) {
        float* const result = terms[i].result;
        Vector so_far[PARTS];
        UNROLL for (size_t j = 0; j < PARTS; j++) so_far[j] = all(-0.0f);
        for (const size_t head = i; i < count && terms[i].result == result; i++) {
            const uint8_t* later = terms[std::min(i + AHEAD, count - 1)].row + start;
            UNROLL for (size_t byte = 0; byte < BYTES; byte += LINE_BYTES)
                __builtin_prefetch(later + byte, 0, SECOND_LEVEL);
            if (bits_of(FORMAT) <= 8) __builtin_prefetch(later + BYTES, 0, SECOND_LEVEL);  // such rows straddle lines
            const bool compares = max && i != head;
            UNROLL for (size_t j = 0; j < PARTS; j++) {
                const Vector x = read<FORMAT>(terms[i].row, width, first + j * LANES, lanes);
                so_far[j] = compares ? (x > so_far[j] ? x : so_far[j]) : so_far[j] + terms[i].weight * x;
            }
        }
        UNROLL for (size_t j = 0; j < PARTS; j++) store(result + first + j * LANES, so_far[j], lanes);
    }
}

template <Format FORMAT, size_t PARTS = 8>
KERNEL void pool_from(const Term* terms, size_t count, size_t width, size_t first, bool max) {
    for (; first + PARTS * LANES <= width; first += PARTS * LANES)
        pool_columns<FORMAT, PARTS>(terms, count, width, first, max);
    if constexpr (PARTS > 1) {
        pool_from<FORMAT, PARTS / 2>(terms, count, width, first, max);
    } else if (first < width) {
        pool_columns<FORMAT, 1, false>(terms, count, width, first, max);
    }
}

KERNEL void pool(Format format, const Term* terms, size_t count, size_t width, bool max) {
    switch (format) {
        case Format::float32: return pool_from<Format::float32>(terms, count, width, 0, max);
        case Format::float16: return pool_from<Format::float16>(terms, count, width, 0, max);
        case Format::bfloat16: return pool_from<Format::bfloat16>(terms, count, width, 0, max);
        case Format::int8: return pool_from<Format::int8>(terms, count, width, 0, max);
        case Format::int4: return pool_from<Format::int4>(terms, count, width, 0, max);
    }
}
