// The Open Inference Protocol's tensors as `Columns`, from HTTP and from gRPC. `serrate.wire.oip` is the specification.
#include <utility>

#include "columns.h"

namespace serrate {
namespace {

// In the order of `Dtype`, and then strings.
constexpr std::string_view DATATYPES[] = {"INT64",  "FP32",   "INT32",  "FP64", "INT8", "INT16", "UINT8",
                                          "UINT16", "UINT32", "UINT64", "BOOL", "FP16", "BF16",  "BYTES"};
constexpr Dtype BYTES = Dtype(std::size(DATATYPES) - 1);

struct Tensor {
    const Slot* slot = nullptr;  // none if it is ignored
    std::optional<Dtype> dtype;
    Shape shape;

    bool holds_ids(const Model& model) const {
        const bool has_values = slot && (slot->part == Slot::Part::whole || slot->part == Slot::Part::values);
        return has_values && model.features[slot->feature].is_sparse;
    }
};

class TensorReader : protected Collector {
protected:
    using Collector::Collector;

    const Slot* slot_named(std::string_view name) {
        const auto found = model_.tensors.find(name);
        if (found != model_.tensors.end()) return &found->second;
        expect(model_.ignores_unknown && is_utf8(name));
        return out_.had_unknown = true, nullptr;
    }

    Span from_binary(const Tensor& tensor, std::string_view data) {
        return collect(tensor.holds_ids(model_), [&] {
            if (tensor.dtype != BYTES) return void(append(*tensor.dtype, data));
            while (!data.empty()) {  // each string is a length of four bytes, and then that many bytes
                uint32_t size;
                expect(data.size() >= 4), std::memcpy(&size, data.data(), 4), expect(size <= data.size() - 4);
                push(Scalar::of(data.substr(4, size), out_.texts));
                data.remove_prefix(4 + size_t(size));
            }
        });
    }

    static void require_fit(Scalar integer, Dtype dtype) {
        const bool is_signed = dtype < Dtype::uint8;
        const size_t unused = 64 - 8 * bytes_of(dtype);
        if (is_signed)
            expect(integer.kind == Scalar::Kind::integer &&
                   int64_t(integer.bits << unused) >> unused == int64_t(integer.bits));
        else
            expect((integer.kind != Scalar::Kind::integer || int64_t(integer.bits) >= 0) &&
                   integer.bits << unused >> unused == integer.bits);
    }

    void add(const Tensor& tensor, Span elements) {
        expect(tensor.shape.product() == elements.size);
        if (!tensor.slot) return;
        const auto [f, part] = *tensor.slot;
        const Shape shape = column_shape(tensor.shape, model_.features[f], part == Slot::Part::whole);
        if (part == Slot::Part::whole) return add_array(f, {elements, shape});
        flats_.resize(model_.features.size());
        Flat& flat = flats_[f];
        std::optional<Span>* const parts[] = {&flat.values, &flat.lengths, &flat.offsets, &flat.weights};
        expect(!std::exchange(*parts[size_t(part)], elements));
    }

    void finish() {
        for (size_t f = 0; f < flats_.size(); f++) {
            const Flat& flat = flats_[f];
            if (flat.values || flat.lengths || flat.offsets || flat.weights) add_flat(f, flat);
        }
        expect(has_rows_);
    }

private:
    // Clients differ on last dimensions of 1, which say nothing.
    static Shape column_shape(const Shape& sent, const Feature& feature, bool is_whole) {
        expect(sent.rank);
        if (is_whole && feature.is_sparse && sent.rank == 2 && sent.sizes[1]) return sent;
        Shape shape;
        shape.add(sent.sizes[0]);
        for (size_t dim = 0; is_whole && dim < feature.shape.size(); dim++) {
            shape.add(dim || !feature.takes_lists() ? feature.shape[dim] : sent.rank > 1 ? sent.sizes[1] : 1);
        }
        for (size_t dim = 1; dim < std::max(sent.rank, shape.rank); dim++) {
            expect((dim < sent.rank ? sent.sizes[dim] : 1) == (dim < shape.rank ? shape.sizes[dim] : 1));
        }
        return shape;
    }

    std::vector<Flat> flats_;  // by feature
};

class HttpReader : TensorReader {
public:
    HttpReader(const Model& model, std::string_view head, std::string_view binary, Columns& out)
        : TensorReader(model, out), in_(head), binary_(binary) {}

    // The protocol lets a request carry fields and parameters that the server does not know.
    void read() {
        static constexpr std::string_view ASKED[] = {"outputs", "id", "parameters"};
        fields([&](std::string_view key) {
            const auto* asked = std::find(std::begin(ASKED), std::end(ASKED), key);
            if (key == "inputs") list(in_, [&] { tensor(); });
            else asked == std::end(ASKED) ? skip(in_) : pass_on(in_, *asked);
        });
        in_.end(), expect(binary_.empty()), finish();
    }

private:
    template <class Entry>
    void fields(Entry entry) {
        map(in_, [&](std::string_view key) { note_key(key), entry(key); });
    }

    size_t size() {
        const Scalar sent = scalar(in_);
        return expect(sent.kind != Scalar::Kind::text), count_in(sent, INT32_MAX);
    }

    void tensor() {
        Tensor tensor;
        bool is_named = false, is_shaped = false;
        std::optional<Span> data;
        std::optional<size_t> bytes;
        Shape nesting;
        fields([&](std::string_view key) {
            if (key == "name") is_named = true, tensor.slot = slot_named(in_.text());
            else if (key == "datatype") tensor.dtype = Dtype(one_of(in_.text(), DATATYPES));
            else if (key == "shape") is_shaped = true, list(in_, [&] { tensor.shape.add(size()); });
            else if (key == "data" && in_.next() != Next::null)
                data = collect(tensor.holds_ids(model_), [&] { nested(nesting, 0); });
            else if (key == "parameters" && in_.next() != Next::null) bytes = binary_size();
            else skip(in_);
        });
        expect(is_named && is_shaped && tensor.dtype);
        if (bytes) {
            expect((!data || !nesting.sizes[0]) && *bytes <= binary_.size());
            add(tensor, from_binary(tensor, binary_.substr(0, *bytes)));
            return binary_.remove_prefix(*bytes);
        }
        expect(data && (nesting.rank == 1 || nesting.rank == tensor.shape.rank));
        expect(nesting.rank == 1 ||
               std::equal(&nesting.sizes[0], &nesting.sizes[0] + nesting.rank, &tensor.shape.sizes[0]));
        for (size_t at = data->start; at < data->start + data->size; at++)
            out_.values[at] = as(*tensor.dtype, out_.values[at]);
        add(tensor, *data);
    }

    // The first list at each depth sets the size of all the others.
    void nested(Shape& nesting, size_t dim) {
        const bool is_first = dim == nesting.rank;
        if (is_first) nesting.add(0);
        size_t count = 0;
        list(in_, [&] {
            const bool is_list = in_.next() == Next::list;
            if (!is_first || count) expect(is_list == (dim + 1 < nesting.rank));
            count++, is_list ? nested(nesting, dim + 1) : push(scalar(in_));
        });
        expect(is_first || count == nesting.sizes[dim]), nesting.sizes[dim] = count;
    }

    Scalar as(Dtype dtype, Scalar sent) const {
        if (dtype == BYTES || dtype == Dtype::boolean) {
            return expect(sent.kind == (dtype == BYTES ? Scalar::Kind::text : Scalar::Kind::boolean)), sent;
        }
        if (is_float(dtype)) return Scalar::of(sent.number());
        expect(sent.kind != Scalar::Kind::text);
        return require_fit(sent = out_.integer_of(sent), dtype), sent;
    }

    std::optional<size_t> binary_size() {
        static constexpr std::string_view CHECKED[] = {"binary_data_output", "binary_data", "shared_memory_region",
                                                       "classification"};
        std::optional<size_t> bytes;
        fields([&](std::string_view key) {
            expect(std::find(std::begin(CHECKED), std::end(CHECKED), key) == std::end(CHECKED));
            if (key == "binary_data_size" && in_.next() != Next::null) bytes = size();
            else skip(in_);
        });
        return bytes;
    }

    Json in_;
    std::string_view binary_;
};

// Protobuf's encoding.
class Message : public Bytes {
public:
    using Bytes::Bytes;

    bool more() const { return at_ < end_; }

    uint64_t varint() {
        uint64_t value = 0;
        for (int shift = 0; shift < 64; shift += 7) {
            const uint8_t byte = take(1)[0];
            value |= uint64_t(byte & 127) << shift;
            if (byte < 128) return value;
        }
        throw Unusual{};
    }

    // Every field of these messages is a size and that many bytes, since lists of numbers are packed.
    std::pair<size_t, std::string_view> field() {
        const uint8_t tag = take(1)[0];
        expect(tag < 128 && tag % 8 == 2);
        const uint64_t size = varint();
        return {tag / 8, take(size)};
    }
};

class GrpcReader : TensorReader {
public:
    GrpcReader(const Model& model, Columns& out) : TensorReader(model, out) {}

    void read(Message request) {
        enum { INPUTS = 5, RAW_INPUT_CONTENTS = 7 };
        std::vector<std::string_view> inputs, raw;
        inputs.reserve(model_.features.size()), raw.reserve(model_.features.size());
        std::string& rest = out_.rest.emplace_back().second;
        for (size_t fields = 0; request.more(); expect(++fields < 1 << 14)) {
            std::pair<size_t, std::string_view> field;
            const std::string_view bytes = request.span([&] { field = request.field(); });
            if (field.first == INPUTS || field.first == RAW_INPUT_CONTENTS)
                (field.first == INPUTS ? inputs : raw).push_back(field.second);
            else rest += bytes;
        }
        expect(raw.empty() || raw.size() == inputs.size());
        for (size_t at = 0; at < inputs.size(); at++) tensor(Message(inputs[at]), raw.empty() ? nullptr : &raw[at]);
        finish();
    }

private:
    void tensor(Message in, const std::string_view* raw) {
        enum { NAME = 1, DATATYPE = 2, SHAPE = 3, CONTENTS = 5 };
        Tensor tensor;
        std::string_view name, contents;
        for (unsigned seen = 0; in.more();) {
            const auto [number, bytes] = in.field();
            expect(!(seen >> number & 1)), seen |= 1 << number;
            if (number == NAME) name = bytes;
            else if (number == DATATYPE) tensor.dtype = Dtype(one_of(bytes, DATATYPES));
            else if (number == CONTENTS) contents = bytes;
            else expect(number == SHAPE);
            for (Message sizes(bytes); number == SHAPE && sizes.more();) tensor.shape.add(sizes.varint());
        }
        tensor.slot = slot_named(name);
        expect(tensor.dtype && (!raw || contents.empty()));
        if (raw) return add(tensor, from_binary(tensor, *raw));
        add(tensor, collect(tensor.holds_ids(model_), [&] { typed(Message(contents), *tensor.dtype); }));
    }

    void typed(Message contents, Dtype dtype) {
        enum { NONE, BOOLS, INTS, LONGS, UINTS, ULONGS, FLOATS, DOUBLES, STRINGS };
        static constexpr size_t FIELDS[] = {LONGS, FLOATS, INTS,   DOUBLES, INTS, INTS, UINTS,
                                            UINTS, UINTS,  ULONGS, BOOLS,   NONE, NONE, STRINGS};
        const size_t wanted = FIELDS[size_t(dtype)];
        expect(wanted != NONE);
        while (contents.more()) {
            const auto [number, bytes] = contents.field();
            expect(number == wanted);
            if (wanted == STRINGS) push(Scalar::of(bytes, out_.texts));
            else if (wanted >= FLOATS) append(dtype, bytes);
            for (Message numbers(bytes); wanted < FLOATS && numbers.more();) {
                const uint64_t bits = numbers.varint();
                const Scalar value = wanted == BOOLS   ? Scalar::of(bits != 0)
                                     : wanted <= LONGS ? Scalar::of(int64_t(bits))
                                                       : Scalar::of(bits);
                if (wanted != BOOLS) require_fit(value, dtype);
                push(value);
            }
        }
    }
};

}  // namespace

void read_tensors(const Model& model, std::string_view head, std::string_view binary, Columns& out) {
    HttpReader(model, head, binary, out).read();
}

void read_message(const Model& model, std::string_view message, Columns& out) {
    GrpcReader(model, out).read(Message(message));
}

}  // namespace serrate
