// What is done number by number, and softmax. Only `kernels.cpp` includes it, once for each instruction set.
// NaN and infinity come out as they do in torch.

constexpr float INFINITE = std::numeric_limits<float>::infinity();

INLINE Vector magnitude(Vector x) { return Vector(Integers(x) & INT32_MAX); }
INLINE Vector with_sign(Vector x, Vector of) { return Vector(Integers(x) | (Integers(of) & INT32_MIN)); }

// The coefficients go from the highest power down.
template <class... Floats>
INLINE Vector polynomial(Vector x, float highest, Floats... lower) {
    Vector y = all(highest);
    ((y = y * x + lower), ...);
    return y;
}

// As 2^n e^r with a small r.
INLINE Vector exponential(Vector given) {
    constexpr float ROUNDER = 0x1.8p23f;  // in a sum with it, a number loses its fraction
    const Vector x = given < -104 ? Vector{} : given > 89 ? all(89) : given;
    const Vector n = (x * 1.44269504f + ROUNDER) - ROUNDER;
    const Vector r = x - n * 0.693359375f + n * 2.12194440e-4f;
    const Vector series =
        polynomial(r, 1.38436537e-3f, 8.37415550e-3f, 4.16680016e-2f, 0.166664317f, 0.49999994f, 1.f, 1.f);
    return given < -104 ? Vector{} : times_two_to_the(series, n);
}

// Near zero the usual formula would lose its digits, so a series takes over.
INLINE Vector hyperbolic_tangent(Vector x) {
    const Vector size = magnitude(x), square = x * x;
    const Vector series =
        polynomial(square, -5.70498873e-3f, 2.06390888e-2f, -5.37397156e-2f, 0.133314422f, -0.333332819f);
    return size < 0.625f ? x + x * square * series : with_sign(1 - 2 / (exponential(2 * size) + 1), x);
}

// Abramowitz and Stegun's 7.1.26, which is right to about 2e-7: enough for GELU.
INLINE Vector error_function(Vector x) {
    const Vector t = 1 / (1 + 0.3275911f * magnitude(x));
    const Vector series = polynomial(t, 1.061405429f, -1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f);
    return with_sign(magnitude(1 - series * t * exponential(-x * x)), x);
}

// As a cast to int64 and back.
float whole(float x) { return std::fabs(x) < 0x1p63f ? std::trunc(x) : -0x1p63f; }

INLINE Vector by_lane(float (*function)(float), Vector x) {
    for (size_t lane = 0; lane < LANES; lane++) x[lane] = function(x[lane]);
    return x;
}

template <Operation OPERATION>
INLINE Vector result_of(Vector a, Vector b, Vector c) {
    const Vector yes = all(1), no{};
    switch (OPERATION) {
        case Operation::abs: return magnitude(a);
        case Operation::sqrt: return root(a);
        case Operation::exp: return exponential(a);
        case Operation::log: return by_lane(logf, a);
        case Operation::log1p: return by_lane(log1pf, a);
        case Operation::sigmoid: return 1 / (1 + exponential(-a));
        case Operation::tanh: return hyperbolic_tangent(a);
        case Operation::erf: return error_function(a);
        case Operation::whole: return by_lane(whole, a);
        case Operation::add: return a + b;
        case Operation::sub: return a - b;
        case Operation::mul: return a * b;
        case Operation::div: return a / b;
        case Operation::max: return a != a ? a : a > b ? a : b;
        case Operation::min: return a != a ? a : a < b ? a : b;
        case Operation::eq: return a == b ? yes : no;
        case Operation::ne: return a != b ? yes : no;
        case Operation::lt: return a < b ? yes : no;
        case Operation::le: return a <= b ? yes : no;
        case Operation::leaky: return a > 0 ? a : a * b;
        case Operation::muladd: return a * b + c;
        case Operation::where: return a != 0 ? b : c;
    }
    __builtin_unreachable();
}

// `SINGLES` has a bit for each operand whose lines are one number, repeated.
template <Operation OPERATION, unsigned SINGLES>
INLINE void apply_to_vector(const float* const* line, size_t i, size_t count, float* y) {
    Vector x[3] = {};
    for (size_t j = 0; j < operands_of(OPERATION); j++)
        x[j] = SINGLES >> j & 1 ? all(*line[j]) : load(line[j] + i, count);
    store(y + i, result_of<OPERATION>(x[0], x[1], x[2]), count);
}

template <Operation OPERATION, unsigned SINGLES = 0>
KERNEL void apply_operation(const Lines* operands, unsigned singles, size_t lines, size_t length, float* y) {
    if constexpr (SINGLES + 1 < 1 << operands_of(OPERATION)) {
        if (singles != SINGLES) return apply_operation<OPERATION, SINGLES + 1>(operands, singles, lines, length, y);
    }
    for (size_t n = 0; n < lines; n++, y += length) {
        const float* line[3];
        for (size_t j = 0; j < operands_of(OPERATION); j++) line[j] = operands[j][n];
        size_t i = 0;
        for (; i + LANES <= length; i += LANES) apply_to_vector<OPERATION, SINGLES>(line, i, LANES, y);
        if (i < length) apply_to_vector<OPERATION, SINGLES>(line, i, length - i, y);
    }
}

template <size_t NUMBER = 0>
KERNEL void elementwise(Operation operation, const Lines* operands, unsigned singles, size_t lines, size_t length,
                        float* y) {
    if constexpr (NUMBER + 1 < std::size(OPERATION_NAMES)) {
        if (operation != Operation(NUMBER))
            return elementwise<NUMBER + 1>(operation, operands, singles, lines, length, y);
    }
    apply_operation<Operation(NUMBER)>(operands, singles, lines, length, y);
}

// As many lines at a time as there are lanes, so that their largest numbers and their sums each make one vector.
KERNEL void softmax(Lines x, size_t lines, size_t length, bool safe, float* y) {
    const size_t last = (length - 1) / LANES * LANES, rest = length - last;
    const Vector beyond = lane_numbers() < int32_t(rest) ? Vector{} : all(-INFINITE);
    for (size_t first = 0; first < lines; first += LANES, x += LANES, y += LANES * length) {
        const size_t count = std::min<size_t>(LANES, lines - first);
        Vector each[LANES];
        for (size_t n = count; n < LANES; n++) each[n] = all(1);
        for (size_t n = 0; n < count; n++) {
            Vector largest = load(x[n] + last, rest) + beyond;
            for (size_t i = 0; i < last; i += LANES) largest = at(x[n] + i) > largest ? at(x[n] + i) : largest;
            each[n] = largest;
        }
        Vector largest = totals<true>(each);
        largest = largest == -INFINITE ? Vector{} : largest;
        for (size_t n = 0; n < count; n++) {
            Vector sum = exponential(load(x[n] + last, rest) + beyond - largest[n]);
            store(y + n * length + last, sum, rest);
            for (size_t i = 0; i < last; i += LANES)
                sum += at(y + n * length + i) = exponential(at(x[n] + i) - largest[n]);
            each[n] = sum;
        }
        const Vector sums = totals(each), shares = safe ? (sums == 0 ? Vector{} : 1 / sums) : 1 / sums;
        Vector ends[LANES];  // read before any is written: a load that overlaps a partial store would wait for it
        for (size_t n = 0; n < count; n++) ends[n] = load(y + n * length + last, rest);
        for (size_t n = 0; n < count; n++) {
            for (size_t i = 0; i < last; i += LANES) at(y + n * length + i) *= shares[n];
        }
        for (size_t n = 0; n < count; n++) store(y + n * length + last, ends[n] * shares[n], rest);
    }
}

KERNEL void copy_runs(const Run* runs, size_t count, const float* from, float* to) {
    for (const Run* end = runs + count; runs < end; runs++) {
        const auto [source, target, length] = *runs;
        size_t i = 0;
        for (; i + LANES <= length; i += LANES) at(to + target + i) = at(from + source + i);
        if (i < length) store(to + target + i, load(from + source + i, length - i), length - i);
    }
}
