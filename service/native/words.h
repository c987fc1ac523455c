// From a string to an id, by a feature's rules. `serrate.wire.convert` is the specification.
#pragma once

#include <array>
#include <optional>
#include <vector>

#include "cursors.h"
#include "hashes.h"

namespace serrate {

constexpr int64_t UNKNOWN_WORD = INT64_MIN;

// The table that `serrate.core.vocabulary` lays out.
class Vocabulary {
public:
    explicit Vocabulary(const char* table) {
        const auto* header = reinterpret_cast<const uint64_t*>(table);
        mask_ = header[1], offsets_ = header + 4;
        slots_ = reinterpret_cast<const uint32_t*>(offsets_ + header[0] + 1);
        text_ = reinterpret_cast<const char*>(slots_ + header[2]);
    }

    int64_t find(std::string_view word) const {
        for (const uint32_t* slot = slots_ + (xxh64(word) & mask_); *slot; slot++) {
            const uint64_t start = offsets_[*slot - 1];
            if (word == std::string_view(text_ + start, offsets_[*slot] - start)) return *slot - 1;
        }
        return UNKNOWN_WORD;
    }

private:
    uint64_t mask_;
    const uint64_t* offsets_;
    const uint32_t* slots_;
    const char* text_;
};

// How often each kind of rule acted on a feature.
struct Uses {
    size_t words = 0, repairs = 0, defaults = 0;
};

struct Words {
    enum class Spelling { text, hexadecimal, integer, sha256, murmur3, murmur3_unsigned, xxh64 };
    enum class Policy { reject, modulo, drop, fallback };

    struct Column {
        int64_t min, max;  // of its ids
        int64_t floor;     // a remainder is one of `size` ids from here on; 0 stands for 2^64
        uint64_t size;
        int64_t fallback;
        bool is_id;

        bool holds(int64_t id) const { return min <= id && id <= max; }

        int64_t wrapped(uint64_t number) const {
            if (!size) return number;
            const uint64_t remainder = (number | size) >> 32 ? number % size : uint32_t(number) % uint32_t(size);
            return floor ? floor + ((__int128(remainder) - floor) % size + size) % size : remainder;
        }
    };

    Spelling spelling;
    Policy policy;
    std::optional<Vocabulary> vocabulary;
    std::vector<Column> columns;  // until they repeat

    // For the value at that position in the feature's flattened rows. One to drop is left to the caller, as unknown.
    int64_t id_of(std::string_view word, size_t position, Uses& uses) const {
        if (spelling == Spelling::hexadecimal) return id_of(hexadecimal(word), position, uses);
        uses.words++;
        if (spelling != Spelling::text) return expect(is_utf8(word)), column(position).wrapped(hash(word));
        const int64_t id = vocabulary->find(word);
        expect(id != UNKNOWN_WORD || is_ascii(word));  // it may have its accents encoded another way
        return checked(id, column(position), uses);
    }

    int64_t id_of(uint64_t bits, size_t position, Uses& uses) const {
        const Column& own = column(position);
        if (vocabulary) return uses.words++, checked(vocabulary->find({reinterpret_cast<char*>(&bits), 8}), own, uses);
        expect(policy == Policy::reject || int64_t(bits) >= 0 || own.min >= 0);  // or it could be taken for an id
        return checked(bits, own, uses);
    }

private:
    const Column& column(size_t position) const { return columns[columns.size() > 1 ? position % columns.size() : 0]; }

    int64_t checked(int64_t id, const Column& own, Uses& uses) const {
        const bool unknown = vocabulary && id == UNKNOWN_WORD;
        if (own.holds(id) && !unknown) return id;
        expect(policy != Policy::reject && (own.is_id || unknown));
        if (policy == Policy::drop) return UNKNOWN_WORD;
        id = policy == Policy::modulo ? own.wrapped(id) : own.fallback;
        expect(own.holds(id)), uses.repairs++;
        return id;
    }

    uint64_t hash(std::string_view word) const {
        if (spelling == Spelling::murmur3) return std::abs(int64_t(int32_t(murmur3(word))));
        if (spelling == Spelling::murmur3_unsigned) return murmur3(word);
        return spelling == Spelling::xxh64 ? xxh64(word) : Sha256::first_word(word);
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
};

}  // namespace serrate
