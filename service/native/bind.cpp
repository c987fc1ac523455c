#include "bind.h"

#include <utility>

namespace serrate {
namespace {

constexpr size_t CACHED_WORDS = 4096;        // a smaller vocabulary stays in the cache
constexpr size_t MOST_PREFETCHED = 1 << 17;  // with more values, the first would have left it again

uint16_t half_of(double number) {
    const double size = std::abs(number);
    const int exponent = size < 0x1p-14 || std::isnan(size) ? -14 : std::ilogb(size);
    const int bits = std::isnan(size) ? 0x7e00 : ((exponent + 14) << 10) + int(std::ldexp(size, 10 - exponent));
    return std::signbit(number) << 15 | bits;
}

// With no call for the sizes of one number.
void copy_bytes(uint8_t* to, const uint8_t* from, size_t count) {
    count == 8 ? std::memcpy(to, from, 8) : count == 4 ? std::memcpy(to, from, 4) : std::memcpy(to, from, count);
}

// Writes what `ValueRules` gives into an array of any dtype.
struct Writer {
    uint8_t* at;
    Dtype dtype;

    [[gnu::always_inline]] void operator()(const Scalar value) {
        if (dtype == Dtype::float32) return write(float(value.number()));
        if (dtype == Dtype::int64 || dtype == Dtype::float64 || dtype == Dtype::uint64)
            return write(uint64_t{value.bits});
        if (dtype == Dtype::float16) return write(half_of(value.number()));
        const uint64_t bits = value.bits;
        std::memcpy(at, &bits, bytes_of(dtype)), at += bytes_of(dtype);
    }

    template <class T>
    void write(const T value) {
        std::memcpy(at, &value, sizeof value), at += sizeof value;
    }
};

// A dense feature's lists on their way to the model.
struct Lists {
    std::vector<Cell> kept;  // the items of each cell that stay; once it is written, an absent one has its length
    std::vector<uint8_t> undropped;  // for each item that was sent, where the policy drops
    bool has_dropped = false;
    size_t width = 0;
};

class Binding {
public:
    Binding(const Model& model, Columns& columns, Bound& out, std::vector<uint8_t>* suspects)
        : model_(model), in_(columns), out_(out), rows_(columns.rows), suspects_(suspects) {
        for (auto* array : {&out.values, &out.lengths, &out.features, &out.positions, &out.named}) array->clear();
        out.unknown.clear(), out.weights.clear(), out.shared.clear(), out.whole_items = true;
        out.index.resize(rows_ * model.sparse), out.blocks.resize(model.blocks.size());
        out.uses.assign(model.features.size(), {});
        if (suspects) suspects->assign(rows_, false);
    }

    void bind() {
        const size_t count = model_.features.size();
        if (model_.items) find_items(*model_.items);
        for (size_t f = 0; f < count; f++) {
            const auto& words = model_.features[f].vocabulary;
            if (words && !(has_keys_ && f == model_.items->key)) prefetch_words(f, *words);
        }
        for (size_t f = 0; f < model_.sparse; f++) bags(f);
        for (const bool followers : {false, true}) {
            for (size_t f = model_.sparse; f < count; f++) {
                if (model_.features[f].takes_lists() && model_.features[f].aligned_with.has_value() == followers)
                    shorten(f);
            }
        }
        for (size_t f = model_.sparse; f < count; f++) measure(f);
        expect(made_up_ <= model_.most_cells && rows_ * (model_.sparse + repeated_) <= model_.most_cells);
        for (size_t b = 0; b < model_.blocks.size(); b++) allocate(model_.blocks[b], out_.blocks[b]);
        for (const bool lengths : {false, true}) {
            for (size_t f = model_.sparse; f < count; f++) {
                if (model_.features[f].length_of.has_value() == lengths) dense(f);
            }
        }
        for (size_t f = 0; f < count; f++) {
            if (is_shared(f)) out_.shared.push_back(f);
            for (size_t row = 0; model_.features[f].stored_at && row < rows_; row++) out_.whole_items &= is_gap(f, row);
        }
    }

private:
    // Runs `step` on each of `count` cells. Where suspects are wanted, a cell that fails marks its row.
    template <class Step>
    [[gnu::always_inline]] void each(size_t f, size_t count, Step step) {
        for (size_t at = 0; at < count; at++) {
            try {
                step(at);
            } catch (const Unusual&) {
                const RawColumn& column = in_.by_feature[f];
                if (!suspects_ || column.is_shared() || column.is_indexed || count != rows_) throw;
                (*suspects_)[at] = true;
                made_up_ += model_.features[f].row_size;
            }
        }
    }

    ValueRules rules_of(size_t f) const { return {model_.features[f], in_, out_.uses[f]}; }

    // For those that feature `f` will look for among `words`. A word that is misspelled is refused later.
    void prefetch_words(size_t f, const Vocabulary& words) const {
        const Feature& feature = model_.features[f];
        if (words.size() < CACHED_WORDS || in_.values.size() > MOST_PREFETCHED) return;
        const ValueRules rules = rules_of(f);
        Vocabulary::Prefetcher ahead(words);
        try {
            for (const Cell cell : in_.by_feature[f].cells) {
                for (size_t at = 0; !cell.is_absent() && at < cell.items * feature.item_size; at++) {
                    const Scalar sent = in_.values[cell.start + at];
                    if (sent.kind == Scalar::Kind::null) continue;
                    if (rules.is_integer_word()) ahead.add(Vocabulary::key_of(uint64_t{rules.integer_word(sent).bits}));
                    else if (sent.kind == Scalar::Kind::text) ahead.add(sent.text(in_.texts));
                }
            }
        } catch (const Unusual&) {
        }
        ahead.flush();
    }

    // Stored items.

    void find_items(const Items& items) {
        expect(rows_ * (model_.sparse + items.row_values) <= model_.most_cells);
        out_.positions.assign(rows_, NOT_FOUND), out_.named.assign(rows_, NOT_FOUND), replaced_.assign(rows_, false);
        const RawColumn& key = in_.by_feature[items.key];
        std::vector<uint8_t> wanting(rows_, in_.retrieves);
        for (size_t f = 0; f < model_.features.size(); f++) {
            const RawColumn& column = in_.by_feature[f];
            if (!model_.features[f].stored_at) continue;
            expect(!in_.retrieves || column.place == RawColumn::Place::nowhere);
            if (f == items.key || model_.features[f].length_of) continue;
            for (size_t row = 0; row < rows_; row++) wanting[row] |= column[column.cell_of(row)].is_absent();
        }
        has_keys_ = rows_ && !key.has_weights && std::count(wanting.begin(), wanting.end(), true) == ptrdiff_t(rows_);
        if (in_.retrieves) return expect(rows_ == 1), void(out_.positions[0] = 0);  // the first item stands in for all
        for (const ItemTable& table : items.tables) {
            if (!table.by_id) prefetch_words(items.key, table.rows);
        }
        std::vector<uint8_t> counted(key.count(rows_));
        each(items.key, rows_, [&](size_t row) {
            const Cell cell = key[key.cell_of(row)];
            const bool has_key = !cell.is_absent() && cell.items == 1 && in_.values[cell.start].kind != Scalar::Kind::null;
            int64_t position = out_.named[row] = has_key ? position_of(in_.values[cell.start], items) : NOT_FOUND;
            if (position == NOT_FOUND) out_.unknown.emplace_back(row, has_key ? as_word(in_.values[cell.start], items) : NULL_SCALAR);
            if (!wanting[row]) return;
            expect(has_key);
            if ((replaced_[row] = position == NOT_FOUND)) {
                position = stand_in_for(in_.values[cell.start], items);
                out_.uses[items.key][REPAIRS] += has_keys_ && !counted[key.cell_of(row)];
                counted[key.cell_of(row)] = true;
            }
            out_.positions[row] = position;
        });
        prefetch_items(items);
    }

    void prefetch_items(const Items& items) const {
        for (const bool bags : {false, true}) {  // where an item's bags lie is known only from its offsets
            for (const int64_t position : out_.positions) {
                if (position == NOT_FOUND || (bags && !items.bags)) continue;
                const ItemTable& table = items.table_at(position);
                const size_t row = position - table.start;
                const int64_t* span = table.offsets + row * items.bags;
                if (bags) prefetch_ends(table.values + span[0], span[items.bags] - span[0]);
                else if (items.bags) prefetch_ends(span, items.bags + 1);
                if (!bags) prefetch_ends(table.records + row * table.record_bytes, table.record_bytes);
            }
        }
    }

    int64_t position_of(const Scalar key, const Items& items) const {
        return items.position([&](const ItemTable& table) -> int64_t {
            if (!table.by_id) return rules_of(items.key).find(key, table.rows);
            const uint64_t id = rules_of(items.key).integer_word(key).bits;
            return id < table.ids ? table.by_id[id] : NOT_FOUND;
        });
    }

    // As an answer spells it.
    Scalar as_word(const Scalar key, const Items& items) const {
        const bool is_integer = model_.features[items.key].spelling == Feature::Spelling::integer;
        return is_integer ? rules_of(items.key).integer_word(key) : key;
    }

    int64_t stand_in_for(const Scalar key, const Items& items) const {
        const Feature& feature = model_.features[items.key];
        Uses uncounted{};
        int64_t position = items.stand_in;
        if (feature.policy == Feature::Policy::modulo) {
            const uint64_t remainder = ValueRules(feature, in_, uncounted).convert(key, 0).bits;
            position = items.position([&](const ItemTable& table) { return table.rows.find(remainder); });
        }
        return expect(position != NOT_FOUND), position;
    }

    // Whether a stored item fills the cell, so that no rule reads it.
    bool is_skipped(size_t f, const Cell cell) const {
        return model_.features[f].stored_at && (f == model_.items->key ? has_keys_ : cell.is_absent());
    }

    // The cells that are worth a look: none, where stored items fill them all.
    size_t unskipped_cells(size_t f) const {
        const RawColumn& column = in_.by_feature[f];
        const bool all = model_.features[f].stored_at && (f == model_.items->key ? has_keys_ : column.cells.empty());
        return all ? 0 : column.count(rows_);
    }

    // Whether the row takes that stored feature from its item.
    bool is_gap(size_t f, size_t row) const {
        if (out_.positions[row] == NOT_FOUND) return false;
        if (f == model_.items->key) return !in_.by_feature[f].has_weights || replaced_[row];
        const RawColumn& column = in_.by_feature[model_.features[f].length_of.value_or(f)];
        return column[column.cell_of(row)].is_absent();
    }

    // Whether it was sent once for all rows. A length is if its lists are.
    bool is_sent_once(size_t f) const {
        const RawColumn& column = in_.by_feature[f];
        const auto source = model_.features[f].length_of;
        return source ? in_.by_feature[*source].is_shared() && (column.is_shared() || !column.is_given)
                      : column.is_shared();
    }

    bool is_shared(size_t f) const {
        if (!is_sent_once(f)) return false;
        for (size_t row = 0; model_.features[f].stored_at && row < rows_; row++) {
            if (is_gap(f, row)) return false;
        }
        return true;
    }

    // Sparse features.

    void bags(size_t f) {
        const Feature& feature = model_.features[f];
        const RawColumn& column = in_.by_feature[f];
        const ValueRules rules = rules_of(f);
        const size_t count = column.count(rows_);
        if (plain_bags(f)) return;
        int64_t empty = NOT_FOUND;  // the bag of all the cells that have no ids to read
        bag_of_.resize(count);
        size_t room = 0;
        for (const Cell cell : column.cells) room += cell.is_absent() ? 0 : cell.items;
        size_t end = out_.values.size(), bag = out_.lengths.size();
        out_.values.resize(end + room), out_.lengths.resize(bag + count);
        if (model_.weighted) out_.weights.resize(end + room);
        int64_t *const values = out_.values.data(), *const lengths = out_.lengths.data();
        each(f, count, [&](size_t at) {
            const Cell cell = column[at];
            const bool skipped = is_skipped(f, cell);
            if (skipped || cell.is_absent()) {
                expect(skipped || !feature.min_length);
                if (empty == NOT_FOUND) lengths[empty = bag++] = 0;
                return void(bag_of_[at] = empty);
            }
            size_t length = 0;
            for (size_t item = 0; item < cell.items; item++) {
                const Scalar id = rules.convert(in_.values[cell.start + item], 0);
                if (id.kind == Scalar::Kind::null) continue;
                if (model_.weighted)
                    out_.weights[end + length] =
                        column.has_weights && cell.weights != Cell::NONE ? in_.values[cell.weights + item].number() : 1;
                values[end + length++] = id.bits;
            }
            if (length > feature.cut_to) length = cut(f, end, length);
            expect(feature.min_length <= length && length <= feature.max_length);
            end += length, lengths[bag] = length, bag_of_[at] = bag++;
        });
        out_.values.resize(end), out_.lengths.resize(bag);
        if (model_.weighted) out_.weights.resize(end);
        for (size_t row = 0; row < rows_; row++) out_.index[row * model_.sparse + f] = bag_of_[column.cell_of(row)];
        if (feature.stored_at) stored_bags(f, *model_.items);
        out_.features.resize(out_.lengths.size(), f);
    }

    // A shortcut for what most columns are: a cell for each row, all with ids that no rule changes. Says whether it is.
    bool plain_bags(size_t f) {
        const Feature& feature = model_.features[f];
        const RawColumn& column = in_.by_feature[f];
        if (!feature.keeps_ids || feature.stored_at || model_.weighted || column.is_indexed || column.is_shared())
            return false;
        if (column.cells.size() != rows_) return false;
        const size_t least = feature.min_length, most = std::min(feature.max_length, feature.cut_to), rows = rows_;
        size_t room = 0;
        bool fine = true;
        for (const Cell cell : column.cells) room += cell.items, fine &= (least <= cell.items) & (cell.items <= most);
        if (!fine) return false;
        const size_t end = out_.values.size(), bag = out_.lengths.size(), stride = model_.sparse;
        out_.values.resize(end + room), out_.lengths.resize(bag + rows);
        int64_t *id = out_.values.data() + end, *const lengths = out_.lengths.data() + bag,
                *const index = out_.index.data() + f;
        const IdColumn range = feature.columns[0];
        const Scalar* const values = in_.values.data();
        const Cell* const cells = column.cells.data();
        for (size_t row = 0; row < rows; row++) {
            const Cell cell = cells[row];
            for (const Scalar *sent = values + cell.start, *last = sent + cell.items; sent < last; sent++) {
                fine &= (sent->kind == Scalar::Kind::integer) & range.holds(*id++ = sent->bits);
            }
            lengths[row] = cell.items, index[row * stride] = bag + row;
        }
        if (fine) out_.features.resize(bag + rows, f);
        else out_.values.resize(end), out_.lengths.resize(bag);
        return fine;
    }

    size_t cut(size_t f, size_t start, size_t length) {
        const Feature& feature = model_.features[f];
        const size_t excess = length - feature.cut_to;
        out_.uses[f][CUTS] += excess;
        const auto move_up = [&](auto* array) {
            std::copy(array + start + excess, array + start + length, array + start);
        };
        if (feature.keeps_last) move_up(out_.values.data());
        if (feature.keeps_last && model_.weighted) move_up(out_.weights.data());
        return feature.cut_to;
    }

    void stored_bags(size_t f, const Items& items) {
        for (size_t row = 0; row < rows_; row++) {
            if (!is_gap(f, row)) continue;
            const ItemTable& table = items.table_at(out_.positions[row]);
            const int64_t* span = table.offsets + (out_.positions[row] - table.start) * items.bags + *model_.features[f].stored_at;
            expect((stored_ids_ += span[1] - span[0]) <= model_.max_ids);
            out_.index[row * model_.sparse + f] = out_.lengths.size();
            out_.lengths.push_back(span[1] - span[0]);
            out_.values.insert(out_.values.end(), table.values + span[0], table.values + span[1]);
            if (table.weights)
                out_.weights.insert(out_.weights.end(), table.weights + span[0], table.weights + span[1]);
            else if (model_.weighted) out_.weights.resize(out_.values.size(), 1);
        }
    }

    // Dense features.

    // Drops and cuts. Items that lose a neighbour are copied to the end of the values, and converted if they may drop.
    void shorten(size_t f) {
        const Feature& feature = model_.features[f];
        const RawColumn& column = in_.by_feature[f];
        lists_.resize(model_.features.size());
        Lists& lists = lists_[f];
        lists.kept.resize(column.count(rows_));
        const RawColumn* leader = feature.aligned_with ? &in_.by_feature[*feature.aligned_with] : nullptr;
        if (leader && leader->is_shared() != column.is_shared()) {
            return expect(!has_lists(column) && !(feature.stored_at && has_lists(*leader)));
        }
        size_t led = 0;
        each(f, lists.kept.size(), [&](size_t at) {
            Cell cell = column[at];
            if (leader) {
                const Cell theirs = (*leader)[at];
                const size_t count = theirs.is_absent() ? 0 : theirs.items, first = std::exchange(led, led + count);
                expect(cell.is_absent() ? !feature.stored_at || theirs.is_absent()
                                        : cell.items == count && !(feature.stored_at && theirs.is_absent()));
                const Lists& shortened = lists_[*feature.aligned_with];
                if (shortened.has_dropped && !cell.is_absent()) {
                    cell = following(feature, cell, shortened.undropped.data() + first);
                }
            }
            if (cell.is_absent()) return;
            if (feature.policy == Feature::Policy::drop) cell = without_drops(f, cell);
            if (const size_t excess = cell.items - std::min<size_t>(cell.items, feature.cut_to)) {
                out_.uses[f][CUTS] += excess;
                cell = {uint32_t(cell.start + feature.keeps_last * excess * feature.item_size),
                        uint32_t(feature.cut_to)};
            }
            expect(cell.items <= feature.max_length);
            lists.kept[at] = cell;
        });
    }

    static bool has_lists(const RawColumn& column) {
        return std::any_of(column.cells.begin(), column.cells.end(), [](const Cell cell) { return !cell.is_absent(); });
    }

    Cell without_drops(size_t f, const Cell sent) {
        const size_t size = model_.features[f].item_size, first = lists_[f].undropped.size();
        Cell kept = room_for(sent.items * size);
        lists_[f].undropped.resize(first + sent.items, true);
        for (size_t item = 0; item < sent.items; item++) {
            bool stays = true;
            for (size_t at = 0; at < size; at++) {
                const Scalar value = rules_of(f).convert(in_.values[sent.start + item * size + at], at);
                in_.values[kept.start + kept.items * size + at] = value, stays &= value.kind != Scalar::Kind::null;
            }
            kept.items += stays, lists_[f].undropped[first + item] = stays, lists_[f].has_dropped |= !stays;
        }
        return kept;
    }

    Cell following(const Feature& feature, const Cell sent, const uint8_t* stays) {
        const size_t size = feature.item_size, count = sent.items;
        Cell kept = room_for(count * size);
        for (size_t item = 0; item < count; item++) {
            if (stays[item])
                std::copy_n(&in_.values[sent.start + item * size], size, &in_.values[kept.start + kept.items++ * size]);
        }
        return kept;
    }

    Cell room_for(size_t values) {
        const size_t start = in_.values.size();
        expect(start + values < Cell::NONE), in_.values.resize(start + values);
        return {uint32_t(start), 0};
    }

    // The least that holds its lists, and those of all that the export ties to it.
    size_t free_width(const Feature& feature) const {
        std::optional<size_t> steps;
        for (size_t f = model_.sparse; f < model_.features.size(); f++) {
            const std::optional<Width>& width = model_.features[f].width;
            if (!width || width->symbol != feature.width->symbol) continue;
            for (const Cell cell : lists_[f].kept) {
                const size_t above = cell.items - std::min<size_t>(cell.items, width->min);
                if (!cell.is_absent()) steps = std::max(steps.value_or(0), (above + width->step - 1) / width->step);
            }
        }
        return steps ? feature.width->min + *steps * feature.width->step : feature.shape[0];
    }

    size_t width_of(size_t f) const {
        const Feature& feature = model_.features[f];
        return feature.takes_lists() ? lists_[f].width : feature.shape.empty() ? 1 : feature.shape[0];
    }

    Cell kept(size_t f, size_t at) const {
        return model_.features[f].takes_lists() ? lists_[f].kept[at] : in_.by_feature[f][at];
    }

    // Counts the values that it needs and that were not sent, before there is room for any.
    void measure(size_t f) {
        const Feature& feature = model_.features[f];
        if (feature.takes_lists()) lists_[f].width = feature.width ? free_width(feature) : feature.shape[0];
        const size_t width = width_of(f), size = width * feature.item_size;
        repeated_ += is_sent_once(f) ? size : 0;
        each(f, unskipped_cells(f), [&](size_t at) {
            const Cell cell = kept(f, at);
            if (cell.items == width || is_skipped(f, cell) || (feature.length_of && cell.is_absent())) return;
            expect(cell.is_absent() ? !feature.defaults.empty()
                                    : feature.pad != Feature::Side::none && cell.items < width);
            const size_t lacking = cell.is_absent() ? size : size - cell.items * feature.item_size;
            made_up_ += lacking, out_.uses[f][PADDING] += cell.is_absent() ? 0 : lacking;
        });
    }

    void allocate(const Block& block, Bound::Tensor& tensor) {
        const size_t f = block.features[0];
        const Feature& feature = model_.features[f];
        tensor.width = block.of_scalars ? block.features.size() : width_of(f);
        tensor.repeats = !block.of_scalars && is_shared(f);
        const size_t rows =
            tensor.repeats ? 1 : std::max<size_t>(rows_, 1);  // a shared cell is checked even for no row
        expect(!suspects_ || tensor.width * feature.item_size * rows <= model_.most_values);
        tensor.bytes.resize(rows * tensor.width * feature.item_size * bytes_of(held_as(feature.dtype)));
    }

    void dense(size_t f) {
        const Feature& feature = model_.features[f];
        Bound::Tensor& tensor = out_.blocks[feature.block];
        const Dtype dtype = held_as(feature.dtype);
        const size_t stride = tensor.width * feature.item_size * bytes_of(dtype),
                     bytes = width_of(f) * feature.item_size * bytes_of(dtype);
        if (!bytes) return;
        uint8_t* const first = tensor.bytes.data() + feature.column * bytes_of(dtype);
        const bool once = is_sent_once(f);
        if (feature.length_of)
            each(f, once ? 1 : rows_, [&](size_t at) { write_length(f, at, {first + at * stride, dtype}); });
        else write_cells(f, first, stride);
        if (feature.length_of && in_.by_feature[f].is_shared()) claimed_length(f, 0);
        for (size_t row = 1; once && !tensor.repeats && row < rows_; row++)
            std::memcpy(first + row * stride, first, bytes);
        for (size_t row = 0; feature.stored_at && row < rows_; row++) {
            if (!is_gap(f, row)) continue;
            const ItemTable& table = model_.items->table_at(out_.positions[row]);
            const uint8_t* record = table.records + (out_.positions[row] - table.start) * table.record_bytes;
            copy_bytes(first + row * stride, record + *feature.stored_at, bytes);
        }
    }

    void write_cells(size_t f, uint8_t* first, size_t stride) {
        const Feature& feature = model_.features[f];
        const ValueRules rules = rules_of(f);
        const size_t size = width_of(f) * feature.item_size;
        const bool is_converted = feature.policy == Feature::Policy::drop;
        const bool is_plain = feature.keeps_floats && feature.dtype == Dtype::float32;
        each(f, unskipped_cells(f), [&](size_t at) {
            const Cell cell = kept(f, at);
            Writer write{first + at * stride, held_as(feature.dtype)};
            if (is_skipped(f, cell)) return;
            if (cell.is_absent()) return write_default(f, at, write);
            const size_t count = cell.items * feature.item_size;
            expect(count <= size);
            const size_t before = feature.pad == Feature::Side::left ? size - count : 0;
            const Scalar* values = in_.values.data() + cell.start;
            for (size_t place = 0; place < before; place++) write(feature.pad_id);
            size_t i = 0;
            for (; is_plain && i < count && ValueRules::is_finite_single(values[i]); i++)
                write.write(float(values[i].number()));
            for (; i < count; i++) write(is_converted ? values[i] : rules.convert(values[i], before + i));
            for (size_t place = before + count; place < size; place++) write(feature.pad_id);
        });
    }

    // Its length is that of its items that are no padding.
    void write_default(size_t f, size_t at, Writer write) {
        const Feature& feature = model_.features[f];
        uint32_t length = 0;
        for (size_t item = 0; item < width_of(f); item++) {
            bool is_padding = true;
            for (size_t i = 0; i < feature.item_size; i++) {
                const Scalar value = rules_of(f).convert(NULL_SCALAR, item * feature.item_size + i);
                expect(value.kind != Scalar::Kind::null), write(value);
                is_padding &=
                    value.is_integer() ? value.bits == feature.pad_id.bits : value.number() == feature.pad_id.number();
            }
            length += !is_padding;
        }
        if (feature.takes_lists()) lists_[f].kept[at].items = length;
    }

    std::optional<int64_t> claimed_length(size_t f, size_t row) const {
        const RawColumn& column = in_.by_feature[f];
        const Cell cell = column[column.cell_of(row)];
        if (cell.is_absent()) return std::nullopt;
        return expect(cell.items == 1), in_.integer_of(in_.values[cell.start]).bits;
    }

    // The length after the cut. But a caller that fills the whole width may have padded, so its own stands.
    void write_length(size_t f, size_t row, Writer write) {
        const size_t source = *model_.features[f].length_of, at = in_.by_feature[source].cell_of(row);
        const Cell cell = in_.by_feature[source][at];
        const std::optional<int64_t> claimed = claimed_length(f, row);
        if (is_skipped(source, cell)) return;
        const int64_t width = lists_[source].width, sent = cell.is_absent() ? 0 : cell.items;
        int64_t length = lists_[source].kept[at].items;
        const bool has_lost_items = length < std::min<int64_t>(sent, model_.features[source].max_length);
        if (claimed && sent == width && length == width && 0 <= *claimed && *claimed <= width) length = *claimed;
        expect(!claimed || claimed == sent || (claimed == length && !has_lost_items));
        const Scalar value = rules_of(f).convert(Scalar::of(length), 0);
        expect(value.kind != Scalar::Kind::null), write(value);
    }

    const Model& model_;
    Columns& in_;
    Bound& out_;
    const size_t rows_;
    std::vector<uint8_t>* const suspects_;
    std::vector<int64_t> bag_of_;    // by cell of the feature in hand
    std::vector<uint8_t> replaced_;  // by row: its item is another than its key names
    std::vector<Lists> lists_;       // by feature
    bool has_keys_ = false;          // every row takes its key from its item too
    size_t made_up_ = 0, repeated_ = 0, stored_ids_ = 0;
};

}  // namespace

void bind_columns(const Model& model, Columns& columns, Bound& out, std::vector<uint8_t>* suspects) {
    Binding(model, columns, out, suspects).bind();
}

}  // namespace serrate
