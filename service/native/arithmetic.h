// What is done number by number, and softmax. Only `kernels.cpp` includes it, once for each instruction set.
// NaN and infinity come out as they do in torch.

constexpr float INFINITE = std::numeric_limits<float>::infinity();
constexpr size_t AT_ONCE = 4;  // vectors, whose instructions alternate so that none waits for the one before

INLINE Vector magnitude(Vector x) { return Vector(Integers(x) & INT32_MAX); }
INLINE Vector with_sign(Vector x, Vector of) { return Vector(Integers(x) | (Integers(of) & INT32_MIN)); }

// The coefficients go from the highest power down.
template <class... Floats>
INLINE Vector polynomial(Vector x, float highest, Floats... lower) {
    Vector y = all(highest);
    ((y = y * x + lower), ...);
    return y;
}

// Each x becomes e^x times 2^power, as 2^n e^r with a small r. What would be subnormal is 0, and the last half of the
// largest binade is infinite, so `power` keeps the results that matter away from both ends.
template <size_t COUNT>
INLINE void exponentials(Vector* x, Vector power) {
    constexpr float LN_2 = 0.693147181f, SERIES[] = {8.37415550e-3f, 4.16680016e-2f, 0.166664317f, 0.49999994f, 1, 1};
    const Vector rounder = power + (0x1.8p23f + 127);  // a sum with it has a float's exponent in its last bits
    Vector n[COUNT], y[COUNT];
    UNROLL for (size_t i = 0; i < COUNT; i++) x[i] = smaller((128 - power) * LN_2, larger((-127 - power) * LN_2, x[i]));
    UNROLL for (size_t i = 0; i < COUNT; i++) n[i] = x[i] * 1.44269504f + rounder, y[i] = all(1.38436537e-3f);
    UNROLL for (size_t i = 0; i < COUNT; i++) x[i] -= (n[i] - rounder) * 0.693359375f;
    UNROLL for (size_t i = 0; i < COUNT; i++) x[i] += (n[i] - rounder) * 2.12194440e-4f;
    UNROLL for (float coefficient : SERIES) {
        UNROLL for (size_t i = 0; i < COUNT; i++) y[i] = y[i] * x[i] + coefficient;
    }
    UNROLL for (size_t i = 0; i < COUNT; i++) x[i] = y[i] * Vector(Integers(n[i]) << 23);
}

INLINE Vector exponential(Vector x) {
    const Integers low = x < 0;
    exponentials<1>(&x, low ? all(32) : all(-1));
    return x * (low ? all(0x1p-32f) : all(2));
}

// `half` is half of e^(2|x|). Near zero the usual formula would lose its digits, so a series takes over.
INLINE Vector hyperbolic_tangent(Vector x, Vector half) {
    const Vector square = x * x;
    const Vector series =
        polynomial(square, -5.70498873e-3f, 2.06390888e-2f, -5.37397156e-2f, 0.133314422f, -0.333332819f);
    return magnitude(x) < 0.625f ? x + x * square * series : with_sign(1 - 1 / (half + 0.5f), x);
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

// For the sigmoid, SiLU and tanh, `b` is half of the power of e that they need.
template <Operation OPERATION>
INLINE Vector result_of(Vector a, Vector b, Vector c) {
    const Vector yes = all(1), no{};
    switch (OPERATION) {
        case Operation::abs: return magnitude(a);
        case Operation::sqrt: return root(a);
        case Operation::exp: return exponential(a);
        case Operation::log: return by_lane(logf, a);
        case Operation::log1p: return by_lane(log1pf, a);
        case Operation::sigmoid: return 1 / (1 + 2 * b);
        case Operation::silu: return a / (1 + 2 * b);
        case Operation::tanh: return hyperbolic_tangent(a, b);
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
template <Operation OPERATION, unsigned SINGLES, size_t VECTORS = 1>
INLINE void apply_to_vectors(const float* const* line, size_t i, size_t count, float* y) {
    Vector x[3][VECTORS] = {};
    constexpr size_t OPERANDS = operands_of(OPERATION);
    UNROLL for (size_t j = 0; j < OPERANDS; j++) {
        UNROLL for (size_t n = 0; n < VECTORS; n++)
            x[j][n] = SINGLES >> j & 1 ? all(*line[j]) : load(line[j] + i + n * LANES, count);
    }
    if constexpr (OPERATION >= Operation::sigmoid && OPERATION <= Operation::tanh) {
        UNROLL for (size_t n = 0; n < VECTORS; n++)
            x[1][n] = OPERATION == Operation::tanh ? 2 * magnitude(x[0][n]) : -x[0][n];
        exponentials<VECTORS>(x[1], all(-1));
    }
    UNROLL for (size_t n = 0; n < VECTORS; n++)
        store(y + i + n * LANES, result_of<OPERATION>(x[0][n], x[1][n], x[2][n]), count);
}

// A line's last vector overlaps the one before it, so that it is whole.
template <Operation OPERATION, unsigned SINGLES = 0>
KERNEL void apply_operation(const Lines* operands, unsigned singles, size_t lines, size_t length, float* y) {
    if constexpr (SINGLES + 1 < 1 << operands_of(OPERATION)) {
        if (singles != SINGLES) return apply_operation<OPERATION, SINGLES + 1>(operands, singles, lines, length, y);
    }
    for (size_t n = 0; n < lines; n++, y += length) {
        const float* line[3];
        for (size_t j = 0; j < operands_of(OPERATION); j++) line[j] = operands[j][n];
        if (length < LANES) {
            apply_to_vectors<OPERATION, SINGLES>(line, 0, length, y);
            continue;
        }
        size_t i = 0;
        if constexpr (OPERATION >= Operation::sigmoid && SINGLES + 1 < 1 << operands_of(OPERATION)) {
            for (; i + AT_ONCE * LANES <= length; i += AT_ONCE * LANES)
                apply_to_vectors<OPERATION, SINGLES, AT_ONCE>(line, i, LANES, y);
        }
        for (const size_t last = length - LANES; i < length; i += LANES)
            apply_to_vectors<OPERATION, SINGLES>(line, std::min(i, last), LANES, y);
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
// A line's last vector overlaps the one before it, and is stored only once it has been scaled.
KERNEL void softmax(Lines x, size_t lines, size_t length, bool safe, float* y) {
    const size_t body = (length - 1) / LANES * LANES, rest = std::min<size_t>(length, LANES), last = length - rest;
    const Vector beyond = lane_numbers() < int32_t(rest) ? Vector{} : all(-INFINITE);
    const Vector unseen = lane_numbers() < int32_t(body - last) ? Vector{} : all(1);
    for (size_t first = 0; first < lines; first += LANES, x += LANES, y += LANES * length) {
        const size_t count = std::min<size_t>(LANES, lines - first);
        const auto line = [count](size_t n) { return std::min(n, count - 1); };
        Vector each[LANES], ends[LANES];
        UNROLL for (size_t n = 0; n < LANES; n++) each[n] = ends[n] = load(x[line(n)] + last, rest) + beyond;
        for (size_t i = 0; i < body; i += LANES) {
            UNROLL for (size_t n = 0; n < LANES; n++) each[n] = larger(at(x[line(n)] + i), each[n]);
        }
        Vector largest = totals<true>(each);
        largest = largest == -INFINITE ? Vector{} : largest;
        for (size_t n = 0; n < count; n += AT_ONCE) {
            Vector powers[AT_ONCE];
            UNROLL for (size_t j = 0; j < AT_ONCE; j++) powers[j] = ends[n + j] - largest[n + j];
            exponentials<AT_ONCE>(powers, all(32));
            UNROLL for (size_t j = 0; j < AT_ONCE; j++) each[n + j] = (ends[n + j] = powers[j]) * unseen;
            for (size_t i = 0; i < body; i += LANES) {
                UNROLL for (size_t j = 0; j < AT_ONCE; j++) powers[j] = at(x[line(n + j)] + i) - largest[n + j];
                exponentials<AT_ONCE>(powers, all(32));
                UNROLL for (size_t j = 0; j < AT_ONCE; j++) each[n + j] += at(y + line(n + j) * length + i) = powers[j];
            }
        }
        const Vector sums = totals(each), shares = safe ? (sums == 0 ? Vector{} : 1 / sums) : 1 / sums;
        for (size_t n = 0; n < count; n++) {
            for (size_t i = 0; i < body; i += LANES) at(y + n * length + i) *= shares[n];
            store(y + n * length + last, ends[n] * shares[n], rest);
        }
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
