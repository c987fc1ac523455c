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

// The request is wrong, and Python will say why.
struct Unusual {};

inline void expect(bool holds) {
    if (__builtin_expect(!holds, 0)) throw Unusual{};
}

enum class Next { list, map, array, null, other };  // only Python's objects have arrays

// One value as it was sent. A large request has many millions, so it is not padded.
struct [[gnu::packed]] Scalar {
    // An `unsigned_integer` is from 2^63 up. `text` is an offset and a size, in a string that holds all of them.
    enum class Kind : uint8_t { integer, unsigned_integer, floating, boolean, text, null, other };

    uint64_t bits;
    Kind kind;

    Scalar() {}  // so that room for many is not cleared first
    constexpr Scalar(uint64_t bits, Kind kind) : bits(bits), kind(kind) {}

    static Scalar of(int64_t value) { return {uint64_t(value), Kind::integer}; }

    static Scalar of(uint64_t value) { return {value, int64_t(value) < 0 ? Kind::unsigned_integer : Kind::integer}; }

    static Scalar of(bool value) { return {value, Kind::boolean}; }

    static Scalar of(double value) {
        uint64_t bits;
        std::memcpy(&bits, &value, sizeof bits);
        return {bits, Kind::floating};
    }

    static Scalar of(std::string_view text, std::string& texts);

    std::string_view text(const std::string& texts) const { return {texts.data() + (bits >> 32), uint32_t(bits)}; }

    bool is_integer() const { return kind <= Kind::unsigned_integer; }

    double number() const {
        if (is_integer()) return kind == Kind::integer ? double(int64_t(bits)) : double(bits);
        expect(kind == Kind::floating);
        double value;
        const uint64_t aligned = bits;
        std::memcpy(&value, &aligned, sizeof value);
        return value;
    }
};

constexpr Scalar NULL_SCALAR{0, Scalar::Kind::null}, OTHER_SCALAR{0, Scalar::Kind::other};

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

inline Scalar Scalar::of(std::string_view text, std::string& texts) {
    const uint64_t start = texts.size();
    expect(is_utf8(text) && start + text.size() <= UINT32_MAX);
    texts += text;
    return {start << 32 | text.size(), Kind::text};
}

class Bytes {
public:
    explicit Bytes(std::string_view body) : at_(body.data()), end_(at_ + body.size()) {}

    // The bytes that `read` takes.
    template <class Read>
    std::string_view span(Read read) {
        const char* first = at_;
        read();
        return {first, size_t(at_ - first)};
    }

protected:
    uint8_t peek() const { return at_ < end_ ? *at_ : 0xc1; }  // which is neither JSON nor msgpack

    std::string_view take(size_t count) {
        expect(count <= size_t(end_ - at_));
        at_ += count;
        return {at_ - count, count};
    }

    const char *at_, *end_;
};

class Json : public Bytes {
public:
    explicit Json(std::string_view body) : Bytes(body.substr(body.substr(0, 3) == "\xef\xbb\xbf" ? 3 : 0)) {}

    Next next() {
        const uint8_t byte = token();
        return byte == '[' ? Next::list : byte == '{' ? Next::map : byte == 'n' ? Next::null : Next::other;
    }

    template <class Item>
    void list(Item item) {
        items('[', ']', item);
    }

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

    // Whatever is no list, map or null.
    [[gnu::always_inline]] Scalar scalar(std::string& texts) {
        const uint8_t byte = token();
        if (byte == '"') return Scalar::of(text(), texts);
        if (byte != 't' && byte != 'f') return number();
        expect(byte == 't' ? take(4) == "true" : take(5) == "false");
        return Scalar::of(byte == 't');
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

    [[gnu::always_inline]] Scalar number() {
        static constexpr double SCALES[] = {1, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7};
        const char* first = at_;
        const bool minus = peek() == '-';
        at_ += minus;
        const Short whole = short_digits();
        if (whole.count == 1 || (whole.count && first[minus] != '0')) {
            if (peek() != '.' && !at_exponent()) return Scalar::of(int64_t(minus ? 0 - whole.value : whole.value));
            const Short fraction = *at_++ == '.' ? short_digits() : Short{0, 0};
            if (fraction.count && !at_exponent()) {  // all is exact but the one division
                const double scale = SCALES[fraction.count], size = whole.value * scale + fraction.value;
                return Scalar::of((minus ? -size : size) / scale);
            }
        }
        at_ = first;
        return any_number();
    }

    [[gnu::noinline]] Scalar any_number() {
        const char *first = at_, *digits = at_ += peek() == '-';
        skip_digits();
        expect(*digits != '0' || at_ == digits + 1);
        if (uint64_t size; peek() != '.' && !at_exponent() && std::from_chars(digits, at_, size).ec == std::errc()) {
            if (digits == first) return Scalar::of(size);
            if (size <= uint64_t{1} << 63) return Scalar::of(int64_t(0 - size));
        }
        if (peek() == '.') at_++, skip_digits();
        if (at_exponent()) {
            at_++;
            at_ += peek() == '+' || peek() == '-';
            skip_digits();
        }
        double value = 0;
        expect(std::from_chars(first, at_, value).ec == std::errc());
        return Scalar::of(value);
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

class Msgpack : public Bytes {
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

    [[gnu::always_inline]] Scalar scalar(std::string& texts) {
        const uint8_t tag = peek();
        if (tag < 0x80 || tag >= 0xe0) return Scalar::of(int64_t(int8_t(big_endian(1))));
        if (tag >= 0xcc && tag <= 0xd3) return integer();
        if (tag == 0xca || tag == 0xcb) return tag == 0xca ? floating<float, uint32_t>() : floating<double, uint64_t>();
        if (tag == 0xc2 || tag == 0xc3) return Scalar::of(big_endian(1) == 0xc3);
        if (tag >= 0xc4 && tag <= 0xc6) return binary(), OTHER_SCALAR;
        return Scalar::of(text(), texts);
    }

    std::string_view text() { return peek() >> 5 == 0x5 ? take(big_endian(1) % 32) : sized(0xd9); }

    std::string_view binary() { return sized(0xc4); }

    void end() const { expect(at_ == end_); }

private:
    uint64_t big_endian(size_t bytes) {
        uint64_t value = 0;
        for (const uint8_t byte : take(bytes)) value = value << 8 | byte;
        return value;
    }

    Scalar integer() {
        const uint8_t tag = big_endian(1);
        const size_t bytes = 1 << tag % 4, unused = 64 - 8 * bytes;
        const uint64_t bits = big_endian(bytes);
        return tag < 0xd0 ? Scalar::of(bits) : Scalar::of(int64_t(bits << unused) >> unused);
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
    Scalar floating() {
        take(1);
        const Bits bits = big_endian(sizeof(Bits));
        Float value;
        std::memcpy(&value, &bits, sizeof value);
        return Scalar::of(double(value));
    }
};

}  // namespace serrate
