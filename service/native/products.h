// Matrix products. Only `kernels.cpp` includes it, once for each instruction set.

constexpr size_t TILE_ROWS = 6, TILE_VECTORS = LANES == 16 ? 4 : 2;  // their sums fill three quarters of the registers
constexpr size_t PANEL_VECTORS = 8;  // of one row: enough sums to keep the multipliers busy
constexpr size_t BLOCK = 64;         // inputs: a bit for each, and a panel's weights for them fit the first-level cache

// Where vector `j` lies, counting from the start of a strip.
INLINE size_t offset(size_t j, size_t strip_stride) { return j * LANES / STRIP * strip_stride + j * LANES % STRIP; }

INLINE Vector rectified(Vector sums, bool relu) { return relu ? (sums < 0 ? Vector{} : sums) : sums; }  // NaN stays

// Some rows times the columns from `first` on, with all the sums in registers.
template <size_t ROWS, size_t VECTORS>
KERNEL void multiply_tile(const Matrix& matrix, size_t first, Lines x, float* y) {
    const size_t strip_stride = matrix.strip_stride, input_stride = matrix.input_stride;
    const size_t outputs = matrix.outputs, left = outputs - first;
    const float* weights = matrix.data + first / STRIP * strip_stride;
    Vector sums[ROWS][VECTORS];
    UNROLL for (size_t j = 0; j < VECTORS; j++) {
        const Vector bias = matrix.bias ? at(matrix.bias + first + j * LANES) : Vector{};
        UNROLL for (size_t row = 0; row < ROWS; row++) sums[row][j] = bias;
    }
    for (size_t i = 0; i < matrix.inputs; i++, weights += input_stride) {
        Vector own[VECTORS];
        UNROLL for (size_t j = 0; j < VECTORS; j++) own[j] = at(weights + offset(j, strip_stride));
        UNROLL for (size_t row = 0; row < ROWS; row++) {
            UNROLL for (size_t j = 0; j < VECTORS; j++) sums[row][j] += x[row][i] * own[j];
        }
    }
    const bool relu = matrix.relu;
    UNROLL for (size_t row = 0; row < ROWS; row++) {
        UNROLL for (size_t j = 0; j < VECTORS; j++) {
            store(y + row * outputs + first + j * LANES, rectified(sums[row][j], relu),
                  j + 1 < VECTORS ? LANES : left - j * LANES);
        }
    }
}

// In the fewest tiles, all of about one height, since a short one can't keep the multipliers busy.
template <size_t ROWS, size_t VECTORS>
KERNEL void multiply_rows(const Matrix& matrix, size_t first, Lines x, float* y, size_t rows) {
    for (; rows > (rows + ROWS - 1) / ROWS * (ROWS - 1); rows -= ROWS, x += ROWS, y += ROWS * matrix.outputs)
        multiply_tile<ROWS, VECTORS>(matrix, first, x, y);
    if constexpr (ROWS > 1) {
        if (rows) multiply_rows<ROWS - 1, VECTORS>(matrix, first, x, y, rows);
    }
}

// The columns from `first` on, in tiles of `VECTORS` while they last, and then in narrower ones.
template <size_t VECTORS = TILE_VECTORS>
KERNEL void multiply_from(const Matrix& matrix, size_t first, Lines x, float* y, size_t rows) {
    constexpr size_t ROWS = 2 * VECTORS <= TILE_VECTORS ? 8 : TILE_ROWS;
    for (; first + (VECTORS - 1) * LANES < matrix.outputs; first += VECTORS * LANES)
        multiply_rows<ROWS, VECTORS>(matrix, first, x, y, rows);
    if constexpr (VECTORS > 1) multiply_from<VECTORS - 1>(matrix, first, x, y, rows);
}

KERNEL void multiply(const Matrix& matrix, Lines x, float* y, size_t rows) { multiply_from(matrix, 0, x, y, rows); }

// A row at a time, and only its inputs that are not zero. `masks` is (blocks, rows).
template <size_t VECTORS = PANEL_VECTORS>
KERNEL void multiply_nonzeros(const Matrix& matrix, size_t first, const uint64_t* masks, Lines x, float* y,
                              size_t rows) {
    const size_t inputs = matrix.inputs, outputs = matrix.outputs, strip_stride = matrix.strip_stride;
    for (; first + (VECTORS - 1) * LANES < matrix.outputs; first += VECTORS * LANES) {
        const uint64_t* mask = masks;
        const size_t last = matrix.outputs - first - (VECTORS - 1) * LANES;
        for (size_t start = 0; start < inputs; start += BLOCK) {
            const float* block = matrix.data + first * inputs + start * STRIP;
            const bool relu = matrix.relu && start + BLOCK >= inputs;
            for (size_t row = 0; row < rows; row++) {
                const float *own = x[row] + start, *so_far = (start ? y + row * outputs : matrix.bias) + first;
                Vector sums[VECTORS];
                UNROLL for (size_t j = 0; j < VECTORS; j++) {
                    sums[j] = load(so_far + j * LANES, j + 1 < VECTORS ? LANES : last);
                }
                for (uint64_t left = *mask++; left; left &= left - 1) {
                    const size_t i = __builtin_ctzll(left);
                    const float* weights = block + i * STRIP;
                    asm("" : "+r"(weights));  // or the compiler works out each of the eight addresses from scratch
                    UNROLL for (size_t j = 0; j < VECTORS; j++) {
                        sums[j] += own[i] * at(weights + offset(j, strip_stride));
                    }
                }
                UNROLL for (size_t j = 0; j < VECTORS; j++) {
                    store(y + row * outputs + first + j * LANES, rectified(sums[j], relu),
                          j + 1 < VECTORS ? LANES : last);
                }
            }
        }
    }
    if constexpr (VECTORS > 1) multiply_nonzeros<VECTORS / 2>(matrix, first, masks, x, y, rows);
}

// After a ReLU about half of the inputs are zero, and so is all of an empty feature.
KERNEL void apply_layer(const Matrix& matrix, Lines x, float* y, size_t rows) {
    const size_t inputs = matrix.inputs, blocks = (inputs + BLOCK - 1) / BLOCK;
    if (inputs < BLOCK / 2 || matrix.outputs < 4 * LANES) return multiply(matrix, x, y, rows);
    thread_local std::vector<uint64_t> room;
    if (room.size() < blocks * rows) room.resize(blocks * rows);
    uint64_t* masks = room.data();
    const size_t vectors = (matrix.outputs + LANES - 1) / LANES;
    const size_t panels = vectors / PANEL_VECTORS + __builtin_popcount(vectors % PANEL_VECTORS);
    size_t count = 0;
    for (size_t row = 0; row < rows; row++) {
        for (size_t block = 0; block < blocks; block++) {
            uint64_t mask = 0;
            for (size_t i = block * BLOCK; i < std::min(inputs, (block + 1) * BLOCK); i += LANES) {
                mask |= nonzeros(load(x[row] + i, inputs - i)) << i % BLOCK;
            }
            masks[block * rows + row] = mask;
            count += __builtin_popcountll(mask);
        }
        if (row + 1 != std::min<size_t>(rows, 8)) continue;  // the first few rows decide
        // In cycles, as measured. Fewer than four rows can't keep a tile's multipliers busy.
        const size_t skipping = panels * ((LANES == 16 ? 5 : 4) * count + 40 * blocks * (row + 1));
        if (skipping > vectors * inputs * std::max<size_t>(row + 1, 4) / 2) return multiply(matrix, x, y, rows);
    }
    multiply_nonzeros(matrix, 0, masks, x, y, rows);
}

// As many lines at a time as there are lanes. The last line stands in for those that are missing.
KERNEL void dot_products(Lines a, Lines b, size_t lines, size_t length, float* y) {
    const size_t last = (length - 1) / LANES * LANES, rest = length - last;
    for (size_t first = 0; first < lines; first += LANES) {
        Vector sums[LANES];
        UNROLL for (size_t half = 0; half < LANES; half += 4) {  // four pairs of addresses fit the registers
            const float *left[4], *right[4];
            UNROLL for (size_t n = 0; n < 4; n++) {
                const size_t line = std::min(first + half + n, lines - 1);
                left[n] = a[line], right[n] = b[line];
                sums[half + n] = load(left[n] + last, rest) * load(right[n] + last, rest);
            }
            for (size_t i = 0; i < last; i += LANES) {
                UNROLL for (size_t n = 0; n < 4; n++) sums[half + n] += at(left[n] + i) * at(right[n] + i);
            }
        }
        store(y + first, totals(sums), lines - first);
    }
}
