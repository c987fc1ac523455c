#include "columns.h"

namespace serrate {
namespace {

// Room for as many values as such a body can hold is reserved at once, since growing would hold them twice.
constexpr size_t LARGE_BODY_BYTES = 1 << 20;

Scalar from_half(uint16_t bits) {
    const int exponent = bits >> 10 & 31, fraction = bits & 1023;
    double size = double(int64_t(exponent ? fraction + 1024 : fraction * 2) << exponent) * 0x1p-25;
    if (exponent == 31) size = fraction ? NAN : INFINITY;
    return Scalar::of(bits >> 15 ? -size : size);
}

Scalar from_bfloat(uint16_t bits) {
    const uint32_t wide = uint32_t(bits) << 16;
    float value;
    std::memcpy(&value, &wide, sizeof value);
    return Scalar::of(double(value));
}

template <class Sent, class Convert>
void widen(std::string_view data, Scalar* into, Convert convert) {
    for (size_t at = 0; at < data.size(); at += sizeof(Sent)) {
        Sent value;
        std::memcpy(&value, data.data() + at, sizeof value);
        *into++ = convert(value);
    }
}

template <class Sent, class Held>
void widen(std::string_view data, Scalar* into) {
    widen<Sent>(data, into, [](Sent value) { return Scalar::of(Held(value)); });
}

}  // namespace

void Columns::reset(const Model& model, size_t body_bytes) {
    values.clear(), texts.clear(), rest.clear();
    if (body_bytes > LARGE_BODY_BYTES) values.reserve(std::min(body_bytes, model.most_values));
    by_feature.resize(model.features.size());
    for (RawColumn& column : by_feature) {
        column = {std::move(column.cells), std::move(column.index)};
        column.cells.clear(), column.index.clear();
    }
    rows = 0, had_unknown = retrieves = false;
}

Scalar Columns::spelled_integer(Scalar sent) const {
    if (sent.kind != Scalar::Kind::text) {
        const double number = sent.number();
        expect(std::abs(number) < 0x1p53 && number == std::trunc(number));
        return Scalar::of(int64_t(number));
    }
    std::string_view digits = sent.text(texts);
    const bool minus = !digits.empty() && digits[0] == '-';
    digits.remove_prefix(minus);
    uint64_t size = 0;
    const auto [after, error] = std::from_chars(digits.data(), digits.data() + digits.size(), size);
    expect(error == std::errc() && after == digits.data() + digits.size() && digits.size() <= 20);
    expect(!minus || size <= uint64_t{1} << 63);
    return minus ? Scalar::of(int64_t(0 - size)) : Scalar::of(size);
}

size_t Shape::product() const {
    size_t count = 1;
    for (size_t dim = 0; dim < rank; dim++) expect(!__builtin_mul_overflow(count, sizes[dim], &count));
    return count;
}

bool Shape::ends_as(size_t from, const std::vector<size_t>& other, size_t other_from) const {
    if (from > rank || other_from > other.size()) return false;
    return std::equal(sizes.begin() + from, sizes.begin() + rank, other.begin() + other_from, other.end());
}

void Collector::overflow() const {
    throw stop_ < model_.most_values ? TooMany{"ids", model_.max_ids + 1} : TooMany{"values", model_.most_values + 1};
}

Span Collector::append(Dtype dtype, std::string_view data) {
    const size_t start = end(), count = data.size() / bytes_of(dtype);
    expect(count * bytes_of(dtype) == data.size());
    if (start + count > stop_) overflow();
    out_.values.resize(start + count);
    Scalar* into = out_.values.data() + start;
    switch (dtype) {
        case Dtype::int8: widen<int8_t, int64_t>(data, into); break;
        case Dtype::int16: widen<int16_t, int64_t>(data, into); break;
        case Dtype::int32: widen<int32_t, int64_t>(data, into); break;
        case Dtype::int64: widen<int64_t, int64_t>(data, into); break;
        case Dtype::uint8: widen<uint8_t, int64_t>(data, into); break;
        case Dtype::uint16: widen<uint16_t, int64_t>(data, into); break;
        case Dtype::uint32: widen<uint32_t, int64_t>(data, into); break;
        case Dtype::uint64: widen<uint64_t, uint64_t>(data, into); break;
        case Dtype::boolean: widen<uint8_t, bool>(data, into); break;
        case Dtype::float16: widen<uint16_t>(data, into, from_half); break;
        case Dtype::bfloat16: widen<uint16_t>(data, into, from_bfloat); break;
        case Dtype::float32: widen<float, double>(data, into); break;
        case Dtype::float64: widen<double, double>(data, into);
    }
    return {uint32_t(start), uint32_t(count)};
}

void Collector::count_rows(size_t rows) {
    admit_rows(rows);
    expect(!has_rows_ || rows == out_.rows);
    out_.rows = rows, has_rows_ = true;
}

RawColumn& Collector::claim(size_t f, RawColumn::Place place) {
    RawColumn& column = out_.by_feature[f];
    expect(column.place == RawColumn::Place::nowhere);
    column.place = place, column.is_given = true;
    return column;
}

void Collector::check_weights(uint32_t start, size_t count) const {
    for (size_t at = start; at < start + count; at++) expect(std::isfinite(float(out_.values[at].number())));
}

void Collector::require_distinct(size_t first) {
    std::sort(keys_.begin() + first, keys_.end());
    expect(std::adjacent_find(keys_.begin() + first, keys_.end()) == keys_.end());
    keys_.resize(first);
}

void Collector::add_array(size_t f, Array array) {
    const Feature& feature = model_.features[f];
    const Shape& shape = array.shape;
    expect(shape.rank);
    size_t rows = shape.sizes[0], width = shape.rank > 1 ? shape.sizes[1] : 1;
    if (feature.is_sparse) {
        expect(shape.rank <= 2 && width);
    } else if (shape.rank == 1) {
        expect(feature.row_size && rows % feature.row_size == 0);
        rows /= feature.row_size, width = feature.row_size / feature.item_size;
    } else {
        expect(shape.ends_as(1 + feature.takes_lists(), feature.shape, feature.takes_lists()));
    }
    count_rows(rows), count_ids(array.run.size, rows * feature.row_size);
    std::vector<Cell>& cells = claim(f, RawColumn::Place::column).cells;
    cells.resize(rows);
    for (size_t row = 0; row < rows; row++) {
        cells[row] = {uint32_t(array.run.start + row * width * feature.item_size), uint32_t(width)};
    }
}

// Cells may overlap, and a word costs its length each time that it is read.
void Collector::count_repeats(Span values, const std::vector<Cell>& cells) {
    if (out_.texts.empty()) return;
    std::vector<size_t> before(values.size + 1);
    for (size_t at = 0; at < values.size; at++) {
        const Scalar value = out_.values[values.start + at];
        before[at + 1] = before[at] + (value.kind == Scalar::Kind::text ? 1 + value.text(out_.texts).size() : 0);
    }
    size_t read = 0;
    for (const Cell cell : cells)
        read += before[cell.start - values.start + cell.items] - before[cell.start - values.start];
    expect((repeated_ += read - std::min(read, before.back())) <= HARMLESS_COUNT);
}

// Returns whether the cells have weights.
bool Collector::read_spans(const Flat& flat, size_t own_size, std::vector<Cell>& cells) {
    expect(flat.values && (flat.lengths || flat.offsets));
    const size_t size = flat.values->size;
    const auto count = [&](const std::optional<Span>& run, size_t at) {
        return count_in(out_.values[run->start + at], size);
    };
    if (!flat.lengths) expect(flat.offsets->size && !count(flat.offsets, 0));
    cells.resize(flat.lengths ? flat.lengths->size : flat.offsets->size - 1);
    if (flat.offsets) expect(flat.offsets->size - cells.size() <= 1);
    if (flat.offsets && flat.offsets->size) count(flat.offsets, flat.offsets->size - 1);
    size_t total = 0;
    for (size_t at = 0; at < cells.size(); at++) {
        const size_t start = flat.lengths && flat.offsets ? count(flat.offsets, at) : total;
        const size_t length = flat.lengths ? count(flat.lengths, at) : count(flat.offsets, at + 1) - start;
        expect(length <= size && start + length <= size);
        cells[at] = {uint32_t(flat.values->start + start), uint32_t(length)};
        total += length;
    }
    if (!total && size && size <= KJT_PADDING) return false;
    count_ids(std::max(total, size), cells.size() * own_size);
    expect(total == size || (flat.lengths && flat.offsets));
    if (flat.lengths && flat.offsets) count_repeats(*flat.values, cells);
    if (!flat.weights) return false;
    expect(flat.weights->size == size);
    for (Cell& cell : cells) {
        cell.weights = flat.weights->start + (cell.start - flat.values->start);
        check_weights(cell.weights, cell.items);
    }
    return true;
}

void Collector::add_flat(size_t f, const Flat& flat) {
    const Feature& feature = model_.features[f];
    RawColumn& column = claim(f, RawColumn::Place::column);
    expect(feature.takes_flat_form());
    admit_rows(flat.lengths ? flat.lengths->size : flat.offsets && flat.offsets->size ? flat.offsets->size - 1 : 0);
    column.has_weights = read_spans(flat, feature.row_size, column.cells);
    expect(feature.weighted || !column.has_weights);
    count_rows(column.cells.size());
}

// The argument has that many `keys`, of which the request may give only some.
void Collector::add_kjt(const Flat& flat, const Kjt& kjt, size_t keys) {
    admit_rows(flat.lengths                         ? flat.lengths->size / keys
               : flat.offsets && flat.offsets->size ? (flat.offsets->size - 1) / keys
                                                    : 0);
    std::vector<Cell> cells;
    const bool has_weights = read_spans(flat, 0, cells);
    const auto takes_weights = [&](int64_t f) { return f == NOT_FOUND || model_.features[f].weighted; };
    expect(!has_weights || kjt.keys.empty() || std::any_of(kjt.keys.begin(), kjt.keys.end(), takes_weights));
    if (flat.lengths && flat.offsets) {  // a KJT has no holes
        size_t total = 0;
        for (const Cell& cell : cells) expect(cell.start == flat.values->start + total), total += cell.items;
        expect(flat.offsets->size == cells.size() + 1 && flat.values->size <= (total ? total : KJT_PADDING));
        expect(count_in(out_.values[flat.offsets->start + cells.size()], total) == total);
    }
    for (const auto* runs : {&kjt.strides, &kjt.inverse_indices}) expect(!*runs || (*runs)->size() == kjt.keys.size());
    size_t first = 0;
    for (size_t k = 0; k < kjt.keys.size(); k++) {
        size_t stride = cells.size() / kjt.keys.size();
        if (kjt.strides) {
            const Span ranks = (*kjt.strides)[k];
            expect(ranks.size <= 1 << 16), stride = 0;
            for (size_t at = 0; at < ranks.size; at++) stride += count_in(out_.values[ranks.start + at], cells.size());
        }
        expect(first + stride <= cells.size() && (kjt.inverse_indices || stride * kjt.keys.size() == cells.size()));
        if (kjt.inverse_indices) admit_rows((*kjt.inverse_indices)[k].size);
        first += stride;
        if (kjt.keys[k] == NOT_FOUND) continue;
        RawColumn& column = claim(kjt.keys[k], RawColumn::Place::column);
        column.cells.assign(cells.begin() + (first - stride), cells.begin() + first);
        column.has_weights = has_weights && takes_weights(kjt.keys[k]);
        if ((column.is_indexed = kjt.inverse_indices.has_value())) {
            const Span rows = (*kjt.inverse_indices)[k];
            expect(stride || !rows.size);
            for (size_t at = 0; at < rows.size; at++)
                column.index.push_back(count_in(out_.values[rows.start + at], stride - 1));
        }
        count_rows(column.is_indexed ? column.index.size() : stride);
    }
    expect(first == cells.size());
}

}  // namespace serrate
