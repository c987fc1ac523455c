// Only `kernels.cpp` includes it, once for each instruction set.

KERNEL void combine(Operation operation, const float* a, const float* b, float* __restrict y, size_t width) {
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
KERNEL void add_up_columns(const Term* terms, size_t count, size_t first) {
    constexpr size_t AHEAD = std::min<size_t>(48, 2048 / LANES / PARTS);
    for (size_t i = 0; i < std::min(count, AHEAD); i++) __builtin_prefetch(terms[i].row + first, 0, SECOND_LEVEL);
    for (size_t i = 0; i < count;) {
        float* const sum = terms[i].sum;
        Vector sums[PARTS] = {};
        for (; i < count && terms[i].sum == sum; i++) {
            const float *row = terms[i].row + first, *later = terms[std::min(i + AHEAD, count - 1)].row + first;
#pragma GCC unroll 16
            for (size_t j = 0; j < PARTS; j++) {
                if (j * LANES % 16 == 0) __builtin_prefetch(later + j * LANES, 0, SECOND_LEVEL);
                sums[j] += terms[i].weight * at(row + j * LANES);
            }
        }
#pragma GCC unroll 16
        for (size_t j = 0; j < PARTS; j++) at(sum + first + j * LANES) += sums[j];
    }
}

KERNEL void elementwise(Operation operation, View a, View b, size_t width, View y, size_t rows) {
    for (size_t row = 0; row < rows; row++) combine(operation, a[row], b[row], y[row], width);
}

KERNEL void add_up(const std::vector<Term>& terms, size_t width) {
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

constexpr Kernels KERNELS{multiply, apply_layer, dot_products, elementwise, add_up};
