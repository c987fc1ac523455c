// JSON and msgpack behind one interface: ask what comes next, and take it. Nothing is built on the way.
#pragma once

#include <charconv>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <string>
#include <string_view>

namespace serrate {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "words and packed arrays are copied as they are");

// The body is wrong, or spelled in a way that is left to the general reader.
struct Unusual {};

inline void expect(bool holds) {
    if (__builtin_expect(!holds, 0)) throw Unusual{};
}

enum class Next { list, map, null, other };

struct Integer {
    uint64_t bits;
    bool negative;

    double as_double() const { return negative ? double(int64_t(bits)) : double(bits); }
};

inline bool is_ascii(std::string_view text) {
    uint8_t seen = 0;
    for (const uint8_t byte : text) seen |= byte;
    return seen < 0x80;
}

inline bool is_utf8(std::string_view text) {
    if (is_ascii(text)) return true;
    static constexpr uint32_t LEAST[] = {0, 0x80, 0x800, 0x10000};
    for (size_t at = 0; at < text.size();) {
        const uint8_t lead = text[at++];
        if (lead < 0x80) continue;
        const size_t following = (lead >= 0xc0) + (lead >= 0xe0) + (lead >= 0xf0);
        if (!following || lead >= 0xf8 || following > text.size() - at) return false;
        uint32_t point = lead & 0x3f >> following;
        for (const size_t end = at + following; at < end; at++) {
            if (uint8_t(text[at]) >> 6 != 2) return false;
            point = point << 6 | (text[at] & 0x3f);
        }
        if (point < LEAST[following] || point > 0x10ffff || point >> 11 == 0x1b) return false;
    }
    return true;
}

class Bytes {
public:
    explicit Bytes(std::string_view body) : at_(body.data()), end_(at_ + body.size()) {}

protected:
    uint8_t peek() const { return at_ < end_ ? *at_ : 0xc1; }  // which is neither JSON nor msgpack

    std::string_view take(size_t count) {
        expect(count <= size_t(end_ - at_));
        at_ += count;
        return {at_ - count, count};
    }

    const char *at_, *end_;
};

class Json : Bytes {
public:
    explicit Json(std::string_view body) : Bytes(body.substr(body.substr(0, 3) == "\xef\xbb\xbf" ? 3 : 0)) {}

    Next next() {
        const uint8_t byte = token();
        return byte == '[' ? Next::list : byte == '{' ? Next::map : byte == 'n' ? Next::null : Next::other;
    }

    template <class Item>
    void list(Item item) { items('[', ']', item); }

    // `entry` gets each key, and takes its value. The key lasts only until it does.
    template <class Entry>
    void map(Entry entry) {
        items('{', '}', [&] {
            const std::string_view key = text();
            expect(skip(':'));
            entry(key);
        });
    }

    void null() { token(), expect(take(4) == "null"); }

    bool at_boolean() { return token() == 't' || token() == 'f'; }

    bool boolean() {
        const bool truth = token() == 't';
        expect(truth ? take(4) == "true" : take(5) == "false");
        return truth;
    }

    // Whoever takes the next token refuses a fraction or an exponent that follows.
    [[gnu::always_inline]] Integer integer() {
        const bool minus = skip('-');
        const char* first = at_;
        const uint64_t size = digits();
        expect((*first != '0' || at_ == first + 1) && (!minus || size <= uint64_t{1} << 63));
        return {minus ? 0 - size : size, minus && size};
    }

    double number() {
        static constexpr double SCALES[] = {1, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7};
        const bool minus = token() == '-';
        const char* first = at_;
        const Integer whole = integer();
        if (peek() != '.' && !at_exponent()) return whole.as_double();
        if (peek() == '.') {
            const char* point = at_++;
            const Short fraction = short_digits();
            if (fraction.count && point - first < 8 && !at_exponent()) {  // all is exact but the one division
                const double scale = SCALES[fraction.count];
                const double size = std::abs(whole.as_double()) * scale + fraction.value;
                return (minus ? -size : size) / scale;
            }
            at_ = point + 1;
            skip_digits();
        }
        if (at_exponent()) {
            at_++;
            at_ += peek() == '+' || peek() == '-';
            skip_digits();
        }
        double value = 0;
        expect(std::from_chars(first, at_, value).ec == std::errc());
        return value;
    }

    // It lasts until the next call. Its bytes are not checked, since most count only if they equal a name.
    std::string_view text() {
        expect(skip('"'));
        std::string_view found = plain_text();
        if (peek() == '\\') found = unescape(found);
        expect(take(1) == "\"");
        return found;
    }

    std::string_view binary() { throw Unusual{}; }

    void skip_scalar() {
        if (token() == '"') expect(is_utf8(text()));
        else at_boolean() ? boolean() : number();
    }

    void end() { token(), expect(at_ == end_); }

private:
    static bool is_digit(uint8_t byte) { return uint8_t(byte - '0') < 10; }

    uint8_t token() {
        uint8_t byte;
        while ((byte = peek()) <= ' ' && (byte == ' ' || byte == '\n' || byte == '\r' || byte == '\t')) at_++;
        return byte;
    }

    bool skip(char wanted) { return token() == wanted && ++at_; }

    std::string_view plain_text() {
        const char* at = at_;
        while (at < end_ && *at != '"' && *at != '\\' && uint8_t(*at) >= ' ') at++;
        return take(at - at_);
    }

    [[gnu::noinline]] std::string_view unescape(std::string_view start) {
        static constexpr std::string_view LETTERS = "\"\\/bfnrt", MEANINGS = "\"\\/\b\f\n\r\t";
        unescaped_ = start;
        while (peek() == '\\') {
            const char letter = take(2)[1];
            if (letter == 'u') add_utf8(code_point());
            else expect(LETTERS.find(letter) != LETTERS.npos), unescaped_ += MEANINGS[LETTERS.find(letter)];
            unescaped_ += plain_text();
        }
        return unescaped_;
    }

    // What follows `\u`: one UTF-16 unit, or a surrogate pair.
    uint32_t code_point() {
        const uint32_t high = four_hex_digits();
        if (high < 0xd800 || high > 0xdfff) return high;
        expect(high < 0xdc00 && take(2) == "\\u");
        const uint32_t low = four_hex_digits();
        expect(low >= 0xdc00 && low <= 0xdfff);
        return 0x10000 + ((high - 0xd800) << 10) + (low - 0xdc00);
    }

    uint32_t four_hex_digits() {
        const char* first = take(4).data();
        uint32_t value = 0;
        expect(std::from_chars(first, at_, value, 16).ptr == at_);
        return value;
    }

    void add_utf8(uint32_t point) {
        static constexpr uint8_t LEADS[] = {0, 0xc0, 0xe0, 0xf0};
        int following = (point >= 0x80) + (point >= 0x800) + (point >= 0x10000);
        unescaped_ += char(LEADS[following] | point >> 6 * following);
        while (following--) unescaped_ += char(0x80 | (point >> 6 * following & 0x3f));
    }

    bool at_exponent() const { return peek() == 'e' || peek() == 'E'; }

    struct Short {
        uint64_t value;
        size_t count;
    };

    // Takes one to seven digits, or else nothing. They are read as one word, since a loop's end would be mispredicted.
    [[gnu::always_inline]] Short short_digits() {
        if (end_ - at_ < 8) return {0, 0};
        uint64_t word;
        std::memcpy(&word, at_, 8);
        word ^= 0x3030303030303030;
        const uint64_t others = (word | (word + 0x0606060606060606)) & 0xf0f0f0f0f0f0f0f0;  // the bytes above 9
        const size_t count = others ? __builtin_ctzll(others) / 8 : 0;
        if (!count) return {0, 0};
        at_ += count;
        word <<= 64 - 8 * count;
        word = (word * 10 + (word >> 8)) & 0x00ff00ff00ff00ff;  // pairs of digits, then fours, then all
        word = (word * 100 + (word >> 16)) & 0x0000ffff0000ffff;
        return {(word * 10000 + (word >> 32)) & 0xffffffff, count};
    }

    [[gnu::always_inline]] uint64_t digits() {
        const Short found = short_digits();
        if (found.count) return found.value;
        uint64_t value = 0;
        const auto [after, error] = std::from_chars(at_, end_, value);
        expect(error == std::errc());
        at_ = after;
        return value;
    }

    void skip_digits() {
        expect(is_digit(peek()));
        while (is_digit(peek())) at_++;
    }

    template <class Item>
    void items(char open, char close, Item item) {
        expect(skip(open));
        if (skip(close)) return;
        do item();
        while (skip(','));
        expect(skip(close));
    }

    std::string unescaped_;
};

class Msgpack : Bytes {
public:
    using Bytes::Bytes;

    Next next() const {
        const uint8_t tag = peek();
        if (tag >> 4 == 0x9 || tag == 0xdc || tag == 0xdd) return Next::list;
        if (tag >> 4 == 0x8 || tag == 0xde || tag == 0xdf) return Next::map;
        return tag == 0xc0 ? Next::null : Next::other;
    }

    template <class Item>
    void list(Item item) {
        for (size_t left = count(Next::list); left; left--) item();
    }

    template <class Entry>
    void map(Entry entry) {
        for (size_t left = count(Next::map); left; left--) entry(text());
    }

    void null() { expect(big_endian(1) == 0xc0); }

    bool at_boolean() const { return peek() == 0xc2 || peek() == 0xc3; }

    bool boolean() { return expect(at_boolean()), big_endian(1) == 0xc3; }

    Integer integer() {
        const uint8_t tag = big_endian(1);
        if (tag < 0x80 || tag >= 0xe0) return {uint64_t(int8_t(tag)), tag >= 0xe0};
        expect(tag >= 0xcc && tag <= 0xd3);
        const size_t bytes = 1 << tag % 4, unused = 64 - 8 * bytes;
        const uint64_t bits = big_endian(bytes);
        if (tag < 0xd0) return {bits, false};
        const int64_t value = int64_t(bits << unused) >> unused;
        return {uint64_t(value), value < 0};
    }

    double number() {
        if (peek() == 0xca) return floating<float, uint32_t>();
        return peek() == 0xcb ? floating<double, uint64_t>() : integer().as_double();
    }

    std::string_view text() { return peek() >> 5 == 0x5 ? take(big_endian(1) % 32) : sized(0xd9); }

    std::string_view binary() { return sized(0xc4); }

    void skip_scalar() {
        const uint8_t tag = peek();
        if (tag >> 5 == 0x5 || (tag >= 0xd9 && tag <= 0xdb)) expect(is_utf8(text()));
        else if (tag >= 0xc4 && tag <= 0xc6) binary();
        else at_boolean() ? boolean() : number();
    }

    void end() const { expect(at_ == end_); }

private:
    uint64_t big_endian(size_t bytes) {
        uint64_t value = 0;
        for (const uint8_t byte : take(bytes)) value = value << 8 | byte;
        return value;
    }

    size_t count(Next kind) {
        expect(next() == kind);
        const uint8_t tag = big_endian(1);
        return tag < 0xa0 ? tag % 16 : big_endian(tag % 2 ? 4 : 2);
    }

    // Three tags in a row stand for a length of 1, 2 and 4 bytes.
    std::string_view sized(uint8_t first_tag) {
        const uint64_t which = big_endian(1) - first_tag;
        expect(which < 3);
        return take(big_endian(1 << which));
    }

    template <class Float, class Bits>
    double floating() {
        take(1);
        const Bits bits = big_endian(sizeof(Bits));
        Float value;
        std::memcpy(&value, &bits, sizeof value);
        return value;
    }
};

}  // namespace serrate
