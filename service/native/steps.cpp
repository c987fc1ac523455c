#include "steps.h"

#include <algorithm>
#include <stdexcept>

namespace serrate {
namespace {

// Rows go through all the steps a tile at a time, so that their vectors stay in the cache however large the batch.
constexpr size_t MOST_TILE_ROWS = 120, MOST_TILE_FLOATS = 1 << 20;

void require(bool holds, const char* otherwise) {
    if (!holds) throw std::invalid_argument(otherwise);
}

View view_of(const std::vector<View>& views, Span span) {
    return {views[span.buffer][0] + span.start, views[span.buffer].stride};
}

// Tiles of about one size: each reads all the weights, so a small last one would cost nearly as much as the others.
size_t tile_rows(size_t rows, size_t width) {
    const size_t most = std::clamp<size_t>(MOST_TILE_FLOATS / (width + 1), 6, MOST_TILE_ROWS);
    const size_t tiles = (rows + most - 1) / most;
    return tiles <= 1 ? rows : ((rows + tiles - 1) / tiles + 5) / 6 * 6;
}

float* scratch(size_t count) {
    thread_local Floats memory = zeros(0);
    thread_local size_t held = 0;
    if (count > held) memory = zeros(count), held = count;
    return memory.get();
}

}  // namespace

void Steps::input(size_t width) {
    require(buffers_.size() == input_widths.size(), "the inputs come first");
    input_widths.push_back(width);
    buffers_.push_back({width});
}

void Steps::constant(const float* values, size_t width) {
    buffers_.push_back({width, zeros(width)});
    std::copy_n(values, width, buffers_.back().constant.get());
}

void Steps::gather(std::vector<Span> spans) {
    size_t width = 0;
    for (Span span : spans) check(span), width += span.length;
    add_step(width, [spans](const Views& views, View y, size_t rows) {
        for (size_t row = 0; row < rows; row++) {
            float* next = y[row];
            for (Span span : spans) next = std::copy_n(view_of(views, span)[row], span.length, next);
        }
    });
}

void Steps::linear(Span x, Linear layer) {
    check(x);
    require(x.length == layer.matrix.inputs, "a layer's weights do not fit its input");
    auto held = std::make_shared<const Linear>(std::move(layer));
    add_step(held->matrix.outputs, [x, held](const Views& views, View y, size_t rows) {
        kernels()->apply_layer(held->matrix, view_of(views, x), y, rows);
    });
}

void Steps::dots(std::vector<Span> vectors, std::vector<Pair> pairs) {
    require(!pairs.empty(), "there are no pairs");
    for (Pair pair : pairs) require(std::max(pair.left, pair.right) < vectors.size(), "a pair is out of range");
    for (Span span : vectors) check(span), require(span.length == vectors[0].length, "two vectors differ in length");
    const size_t width = pairs.size();
    pairs.resize((width + STRIP - 1) / STRIP * STRIP);
    add_step(width, [vectors, pairs, width](const Views& views, View y, size_t rows) {
        std::vector<const float*> own(vectors.size());
        for (size_t row = 0; row < rows; row++) {
            for (size_t i = 0; i < own.size(); i++) own[i] = view_of(views, vectors[i])[row];
            kernels()->dot_products(own.data(), vectors[0].length, pairs.data(), width, y[row]);
        }
    });
}

void Steps::apply(Operation operation, Span a, Span b) {
    check(a), check(b);
    require(a.length == b.length, "two operands differ in length");
    add_step(a.length, [operation, a, b](const Views& views, View y, size_t rows) {
        kernels()->elementwise(operation, view_of(views, a), view_of(views, b), a.length, y, rows);
    });
}

void Steps::output(Span result) {
    check(result);
    results.push_back(result);
}

void Steps::add_step(size_t width, Work work) {
    // Whole strips, and a cache line more: rows a power of two apart would all want the same few places in the cache.
    const size_t room = (width + STRIP - 1) / STRIP * STRIP + 16;
    buffers_.push_back({width, {nullptr, std::free}, std::move(work), scratch_width_, room});
    scratch_width_ += room;
}

void Steps::check(Span span) const {
    require(span.buffer < buffers_.size() && span.length, "a span is empty, or of no buffer");
    const size_t width = buffers_[span.buffer].width;
    require(span.length <= width && span.start <= width - span.length, "a span is out of range");
}

void Steps::run(const Batch& batch) const {
    const size_t rows = batch.rows, tile = tile_rows(rows, scratch_width_);

    float* memory = scratch(tile * scratch_width_);
    Views views;
    views.reserve(buffers_.size());
    for (const Buffer& buffer : buffers_) {
        views.push_back(buffer.work ? View{memory + tile * buffer.start, buffer.room} : View{buffer.constant.get(), 0});
    }

    for (size_t first = 0; first < rows; first += tile) {
        const size_t count = std::min(tile, rows - first);
        for (size_t i = 0; i < input_widths.size(); i++) {
            views[i] = View{const_cast<float*>(batch.inputs[i]), input_widths[i]}.from(first);
        }
        for (size_t i = 0; i < buffers_.size(); i++) {
            if (buffers_[i].work) buffers_[i].work(views, views[i], count);
        }
        for (size_t i = 0; i < results.size(); i++) {
            const size_t width = results[i].length;
            for (size_t row = 0; row < count; row++) {
                std::copy_n(view_of(views, results[i])[row], width, batch.outputs[i] + (first + row) * width);
            }
        }
    }
}

}  // namespace serrate
