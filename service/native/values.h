// One feature's rules for single values. `serrate.wire.values` is the specification.
#pragma once

#include "columns.h"

namespace serrate {

// How often each kind of rule acted on a feature.
enum Use { WORDS, REPAIRS, DEFAULTS, PADDING, CUTS, KINDS_OF_USE };
using Uses = std::array<size_t, KINDS_OF_USE>;

// To the nearest value of a float dtype, or to infinity.
inline double rounded(double number, Dtype dtype) {
    if (dtype == Dtype::float64 || dtype == Dtype::float32) return dtype == Dtype::float64 ? number : float(number);
    const bool is_half = dtype == Dtype::float16;
    number = is_half ? number : float(number);
    if (!std::isfinite(number) || !number) return number;
    const int last_bit = is_half ? std::max(std::ilogb(number) - 10, -24) : std::max(std::ilogb(number) - 7, -133);
    number = std::ldexp(std::nearbyint(std::ldexp(number, -last_bit)), last_bit);
    return std::abs(number) < (is_half ? 0x1p16 : 0x1p128) ? number : number * INFINITY;
}

class ValueRules {
public:
    ValueRules(const Feature& feature, const Columns& columns, Uses& uses)
        : feature_(feature), columns_(columns), uses_(uses) {}

    // What the model gets for the value at that place in a flattened row: an integer or a float. A null is dropped.
    [[gnu::always_inline]] Scalar convert(const Scalar sent, size_t place) const {
        if (sent.kind == Scalar::Kind::integer && feature_.keeps_ids && feature_.column_at(place).holds(sent.bits))
            return sent;
        if (feature_.keeps_floats && is_finite_single(sent)) return sent;
        return by_rules(sent, place);
    }

    static bool is_finite_single(const Scalar sent) {
        return sent.kind == Scalar::Kind::floating && std::abs(sent.number()) < 0x1p127;
    }

    // In a vocabulary of the feature's own kind of word.
    int64_t find(const Scalar sent, const Vocabulary& words) const {
        return is_integer_word() ? words.find(integer_word(sent).bits) : words.find(text(sent));
    }

    bool is_integer_word() const {
        return feature_.spelling == Feature::Spelling::integer || feature_.spelling == Feature::Spelling::hexadecimal;
    }

    Scalar integer_word(const Scalar sent) const {
        if (feature_.spelling == Feature::Spelling::hexadecimal) return Scalar::of(hexadecimal(text(sent)));
        const bool is_boolean = sent.kind == Scalar::Kind::boolean && feature_.dtype == Dtype::boolean;
        return is_boolean ? Scalar::of(int64_t(sent.bits)) : columns_.integer_of(sent);
    }

private:
    using Policy = Feature::Policy;

    Scalar by_rules(const Scalar sent, size_t place) const {
        const IdColumn& column = feature_.column_at(place);
        if (!feature_.defaults.empty()) {
            const Scalar fill = feature_.defaults[place % feature_.defaults.size()];
            if (sent.kind == Scalar::Kind::null || (is_nan(sent) && is_nan(fill)))
                return uses_[DEFAULTS]++, in_range(fill, column);
        }
        if (is_float(feature_.dtype)) {
            const double number = rounded(sent.number(), feature_.dtype);
            expect(std::isfinite(number) && feature_.least.number() <= number && number <= feature_.most.number());
            return in_range(Scalar::of(number), column);
        }
        if (feature_.spelling >= Feature::Spelling::sha256)
            return uses_[WORDS]++, Scalar::of(column.hashes.wrap(hash(text(sent))));
        if (!feature_.vocabulary) return in_range(within_limits(integer_word(sent)), column);
        uses_[WORDS]++;
        if (const int64_t id = find(sent, *feature_.vocabulary); id != NOT_FOUND)
            return in_range(Scalar::of(id), column);
        expect(feature_.policy == Policy::drop || (feature_.policy != Policy::reject && column.holds(column.fallback)));
        uses_[REPAIRS]++;
        return feature_.policy == Policy::drop ? NULL_SCALAR : Scalar::of(column.fallback);
    }

    Scalar within_limits(const Scalar integer) const {
        const uint64_t shift = feature_.dtype == Dtype::uint64 ? 0 : uint64_t{1} << 63;  // which orders signed bits
        const uint64_t value = integer.bits + shift;
        return expect(feature_.is_sparse ||
                      (feature_.least.bits + shift <= value && value <= feature_.most.bits + shift)),
               integer;
    }

    Scalar in_range(const Scalar number, const IdColumn& column) const {
        const Policy policy = column.is_id ? feature_.policy : Policy::reject;
        const bool is_unsigned = number.kind == Scalar::Kind::unsigned_integer;
        if (holds(column, number) && !(is_unsigned && policy == Policy::modulo)) {
            return is_unsigned ? Scalar::of(int64_t(number.bits)) : number;
        }
        expect(policy != Policy::reject), uses_[REPAIRS]++;
        if (policy == Policy::drop) return NULL_SCALAR;
        const int64_t id =
            policy == Policy::modulo ? column.cycle.wrap(whole(number, column.cycle.size)) : column.fallback;
        const Scalar repaired = number.is_integer() ? Scalar::of(id) : Scalar::of(rounded(id, feature_.dtype));
        return expect(holds(column, repaired) && (policy == Policy::modulo || column.holds(id))), repaired;
    }

    // A float counts with its fraction cut off, as in the model's cast.
    static bool holds(const IdColumn& column, const Scalar number) {
        if (number.is_integer()) return column.holds(number.bits);
        return !column.is_id ||
               (column.min <= std::trunc(number.number()) && std::trunc(number.number()) <= column.max);
    }

    // An integer with the same remainder by `size`.
    static __int128 whole(const Scalar number, uint64_t size) {
        if (number.is_integer())
            return number.kind == Scalar::Kind::integer ? __int128(int64_t(number.bits)) : __int128(number.bits);
        return expect(size < uint64_t{1} << 53), int64_t(std::fmod(std::trunc(number.number()), size));
    }

    static bool is_nan(const Scalar value) {
        return value.kind == Scalar::Kind::floating && std::isnan(value.number());
    }

    std::string_view text(const Scalar sent) const {
        return expect(sent.kind == Scalar::Kind::text), sent.text(columns_.texts);
    }

    uint64_t hash(std::string_view word) const {
        if (feature_.spelling == Feature::Spelling::murmur3) return std::abs(int64_t(int32_t(murmur3(word))));
        if (feature_.spelling == Feature::Spelling::murmur3_unsigned) return murmur3(word);
        return feature_.spelling == Feature::Spelling::xxh64 ? xxh64(word) : Sha256::first_word(word);
    }

    // By a table, since a branch between digits and letters would be mispredicted.
    static uint64_t hexadecimal(std::string_view word) {
        static constexpr auto DIGITS = [] {
            std::array<uint8_t, 256> digits{};
            for (int byte = 0; byte < 256; byte++) {
                const unsigned digit = byte - '0', letter = (byte | 32) - 'a';
                digits[byte] = digit < 10 ? digit : letter < 6 ? letter + 10 : 16;
            }
            return digits;
        }();
        if (word.size() > 2 && word[0] == '0' && (word[1] | 32) == 'x') word.remove_prefix(2);
        uint64_t number = 0, seen = 0;
        for (const uint8_t byte : word) number = number << 4 | DIGITS[byte], seen |= DIGITS[byte];
        expect(seen < 16 && word.size() - 1 < 16);
        return number;
    }

    const Feature& feature_;
    const Columns& columns_;
    Uses& uses_;
};

}  // namespace serrate
