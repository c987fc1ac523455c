#include "steps.h"

#include <algorithm>
#include <map>
#include <stdexcept>
#include <utility>

namespace serrate {
namespace {

// Rows go through all the steps a tile at a time, so that their vectors stay in the cache however large the batch.
constexpr size_t MOST_TILE_ROWS = 120, TILE_FLOATS = 1 << 16, LINES_AT_ONCE = 512;
constexpr size_t SEGMENT_FLOATS = 1 << 13;
constexpr size_t LINES_FOR_A_LAYER = 32;  // so many share each read of its weights
constexpr size_t SHORTEST_RUN = 4;  // fewer neighbours are copied one by one

void require(bool holds, const char* otherwise) {
    if (!holds) throw std::invalid_argument(otherwise);
}

float* scratch(size_t count) {
    thread_local Floats memory = zeros(0);
    thread_local size_t held = 0;
    if (count > held) memory = zeros(count), held = count;
    return memory.get();
}

// A few rows at a time, so that the lists of their lines stay in the first-level cache.
template <class Work>
void in_chunks(size_t rows, size_t lines, Work work) {
    const size_t chunk = std::max<size_t>(LINES_AT_ONCE / lines, 1);
    for (size_t first = 0; first < rows; first += chunk) work(first, std::min(chunk, rows - first));
}

// What a gather takes from one buffer.
struct Copies {
    std::vector<Run> runs;
    std::vector<std::pair<uint32_t, uint32_t>> singles;  // a source and a target
};

}  // namespace

class Steps::Operand {
public:
    explicit Operand(const Places& starts) {
        for (Place place : starts) {
            if (runs_.empty() || runs_.back().first != place.buffer) runs_.emplace_back(place.buffer, 0);
            offsets_.push_back(place.column * sizeof(float)), runs_.back().second = offsets_.size();
        }
    }

    size_t size() const { return offsets_.size(); }

    // Its lines in some of a tile's rows. They last until the thread's next call for the same one of three slots.
    Lines lines(const Views& views, size_t first, size_t rows, size_t slot = 0) const {
        thread_local std::vector<const float*> rooms[3];
        std::vector<const float*>& room = rooms[slot];
        const size_t count = size(), *offsets = offsets_.data();
        if (room.size() < rows * count) room.resize(rows * count);
        size_t begin = 0;
        for (auto [buffer, end] : runs_) {
            const View view = views[buffer].from(first);
            for (size_t row = 0; row < rows; row++) {
                const char* own = reinterpret_cast<const char*>(view[row]);
                const float** next = room.data() + row * count;
                for (size_t i = begin; i < end; i++) next[i] = reinterpret_cast<const float*>(own + offsets[i]);
            }
            begin = end;
        }
        return room.data();
    }

private:
    std::vector<std::pair<size_t, size_t>> runs_;  // a buffer, and where the lines that lie in it end
    std::vector<size_t> offsets_;                  // of each line in its row, in bytes
};

void Steps::input(size_t width) {
    require(width && buffers_.size() == input_widths.size(), "the inputs come first, and none is empty");
    input_widths.push_back(width);
    buffers_.push_back({width});
}

void Steps::constant(const float* values, size_t width) {
    require(output_widths.empty(), "the steps are finished");
    buffers_.push_back({width, zeros(width)});
    std::copy_n(values, width, buffers_.back().constant.get());
}

void Steps::gather(const Places& places) {
    Work work = copier(places);
    std::vector<float> values;
    for (Place place : places) {
        if (!buffers_[place.buffer].constant) return add_step(places.size(), std::move(work));
        values.push_back(buffers_[place.buffer].constant[place.column]);
    }
    constant(values.data(), values.size());
}

void Steps::linear(const Places& starts, std::shared_ptr<const Linear> layer) {
    const Operand x = read(starts, layer->matrix.inputs);
    if (layers_.insert(layer.get()).second) weights_ += layer->matrix.inputs * layer->matrix.outputs;
    add_step(x.size() * layer->matrix.outputs, [x, layer](const Views& views, float* y, size_t rows) {
        kernels()->apply_layer(layer->matrix, x.lines(views, 0, rows), y, rows * x.size());
    });
    buffers_.back().needs_rows = x.size() < LINES_FOR_A_LAYER;
}

void Steps::product(const Places& starts, const Places& matrices, std::vector<size_t> counts, size_t inputs,
                    size_t outputs, size_t stride) {
    const Operand a = read(starts, inputs), b = read(matrices, (inputs - 1) * stride + outputs);
    size_t total = 0;
    for (size_t count : counts) total += count;
    require(counts.size() == b.size() && total == a.size(), "the lines and the matrices do not fit together");
    for (Place place : matrices)
        require(place.buffer >= input_widths.size(), "an input has no strip to spare at its end");
    add_step(a.size() * outputs, [=](const Views& views, float* y, size_t rows) {
        Lines x = a.lines(views, 0, rows), next = b.lines(views, 0, rows, 1);
        for (size_t row = 0; row < rows; row++) {
            for (size_t count : counts) {
                kernels()->multiply({*next++, inputs, outputs, stride, STRIP}, x, y, count);
                x += count, y += count * outputs;
            }
        }
    });
}

// The matrices are laid out once for each run of rows that has the same ones, and multiply all its lines at once.
void Steps::shared_product(const Places& starts, const Places& matrices, std::vector<size_t> counts, size_t inputs,
                           size_t outputs) {
    const Operand a = read(starts, inputs);
    read(matrices, 1);
    size_t total = 0;
    for (size_t count : counts) total += count;
    require(counts.size() * inputs * outputs == matrices.size() && total == a.size(),
            "the lines and the matrices do not fit together");
    const size_t buffer = matrices[0].buffer;
    std::vector<uint32_t> columns;
    for (Place place : matrices) {
        require(place.buffer == buffer, "the matrices are in more than one buffer");
        columns.push_back(place.column);
    }
    add_step(total * outputs, [=](const Views& views, float* y, size_t rows) {
        thread_local std::vector<float> laid_out, results;
        thread_local std::vector<const float*> lines;
        if (laid_out.size() < inputs * outputs + STRIP) laid_out.resize(inputs * outputs + STRIP);
        float* const numbers = laid_out.data();
        const Matrix matrix{numbers, inputs, outputs, outputs, STRIP};
        const Lines x = a.lines(views, 0, rows);
        for (size_t first = 0, end = 0; first < rows; first = end) {
            const float* const source = views[buffer][first];
            while (end < rows && views[buffer][end] == source) end++;
            const uint32_t* column = columns.data();
            for (size_t line = 0, at = 0; at < counts.size(); line += counts[at++]) {
                for (size_t i = 0; i < inputs * outputs; i++) numbers[i] = source[*column++];
                if (counts.size() == 1) {
                    kernels()->multiply(matrix, x + first * total, y + first * total * outputs, (end - first) * total);
                    continue;
                }
                lines.clear();
                for (size_t row = first; row < end; row++)
                    lines.insert(lines.end(), x + row * total + line, x + row * total + line + counts[at]);
                if (results.size() < lines.size() * outputs) results.resize(lines.size() * outputs);
                kernels()->multiply(matrix, lines.data(), results.data(), lines.size());
                for (size_t row = first, width = counts[at] * outputs; row < end; row++)
                    std::copy_n(&results[(row - first) * width], width, y + (row * total + line) * outputs);
            }
        }
    });
    buffers_.back().needs_rows = total < LINES_FOR_A_LAYER * counts.size();
}

void Steps::dots(const Places& left, const Places& right, size_t length) {
    const Operand a = read(left, length), b = read(right, length);
    require(a.size() == b.size(), "two operands differ in their lines");
    add_step(a.size(), [=](const Views& views, float* y, size_t rows) {
        in_chunks(rows, a.size(), [&](size_t first, size_t count) {
            const Lines x = a.lines(views, first, count), other = b.lines(views, first, count, 1);
            kernels()->dot_products(x, other, count * a.size(), length, y + first * a.size());
        });
    });
}

void Steps::apply(Operation operation, const std::vector<Places>& given, unsigned singles, size_t length) {
    require(given.size() == operands_of(operation) && singles < 1u << given.size(), "the number of operands is wrong");
    std::vector<Operand> operands;
    for (const Places& starts : given) {
        require(starts.size() == given[0].size(), "two operands differ in their lines");
        operands.push_back(read(starts, singles >> operands.size() & 1 ? 1 : length));
    }
    add_step(given[0].size() * length, [=](const Views& views, float* y, size_t rows) {
        const size_t each = operands[0].size();
        in_chunks(rows, each, [&](size_t first, size_t count) {
            Lines lines[3] = {};
            for (size_t i = 0; i < operands.size(); i++) lines[i] = operands[i].lines(views, first, count, i);
            kernels()->elementwise(operation, lines, singles, count * each, length, y + first * each * length);
        });
    });
}

void Steps::softmax(const Places& starts, size_t length, bool safe) {
    const Operand x = read(starts, length);
    add_step(x.size() * length, [=](const Views& views, float* y, size_t rows) {
        kernels()->softmax(x.lines(views, 0, rows), rows * x.size(), length, safe, y);
    });
}

void Steps::finish(const std::vector<Places>& results) {
    require(!results.empty(), "there are no results");
    const size_t first_output = buffers_.size();
    for (const Places& places : results) add_step(places.size(), copier(places));
    for (const Places& places : results) output_widths.push_back(places.size());
    std::vector<size_t> segment_of(buffers_.size()), lasting;
    for (size_t i = 0; i < buffers_.size(); i++) {
        if (!buffers_[i].work) continue;
        if (segments_.empty() || buffers_[i].needs_rows || buffers_[segments_.back().steps[0]].needs_rows)
            segments_.emplace_back();
        segments_.back().steps.push_back(i), segment_of[i] = segments_.size() - 1;
    }
    for (Segment& segment : segments_) {
        std::set<size_t> outer;
        for (size_t i : segment.steps) {
            const bool inner = i < first_output && buffers_[i].last_reader <= segment.steps.back();
            if (i < first_output) (inner ? segment.inner : lasting).push_back(i);
            outer.insert(i), outer.insert(buffers_[i].reads.begin(), buffers_[i].reads.end());
        }
        for (size_t i : segment.inner) outer.erase(i);
        segment.outer.assign(outer.begin(), outer.end());
        segment.width = lay_out(segment.inner, [](size_t step) { return step; });
        segment.rows = std::clamp<size_t>(SEGMENT_FLOATS / (segment.width + 1), 1, MOST_TILE_ROWS);
        inner_floats_ = std::max(inner_floats_, segment.rows * segment.width);
    }
    scratch_width_ = lay_out(lasting, [&](size_t step) { return segment_of[step]; });
}

// Each buffer gets the first gap that fits, among those of the buffers that are still to be read. Gives a row's share.
size_t Steps::lay_out(const std::vector<size_t>& buffers, const std::function<size_t(size_t)>& time_of) {
    std::map<size_t, size_t> held;  // from where it starts, to the buffer
    const auto room = [&](size_t buffer) { return (buffers_[buffer].width + STRIP - 1) / STRIP * STRIP; };
    size_t width = 0;
    for (size_t i : buffers) {
        for (auto it = held.begin(); it != held.end();)
            it = time_of(buffers_[it->second].last_reader) < time_of(i) ? held.erase(it) : std::next(it);
        size_t start = 0;
        for (auto [taken, buffer] : held) {
            if (start + room(i) <= taken) break;
            start = taken + room(buffer);
        }
        held[buffers_[i].start = start] = i;
        width = std::max(width, start + room(i));
    }
    return width;
}

void Steps::run(const std::vector<View>& inputs, const std::vector<float*>& outputs, size_t rows) const {
    const size_t tile = tile_rows(rows), first_output = buffers_.size() - outputs.size();
    float *inner = scratch(inner_floats_ + tile * scratch_width_), *lasting = inner + inner_floats_;
    Views views(buffers_.size());
    for (size_t first = 0; first < rows; first += tile) {
        const auto outer = [&](size_t i, size_t row) {
            const Buffer& buffer = buffers_[i];
            if (i < inputs.size()) return inputs[i].from(first + row);
            if (i >= first_output) return View{outputs[i - first_output], buffer.width}.from(first + row);
            if (buffer.constant) return View{buffer.constant.get(), 0};
            return View{lasting + tile * buffer.start, buffer.width}.from(row);
        };
        for (const Segment& segment : segments_) {
            for (size_t i : segment.inner) views[i] = {inner + segment.rows * buffers_[i].start, buffers_[i].width};
            for (size_t row = 0, end = std::min(tile, rows - first); row < end; row += segment.rows) {
                for (size_t i : segment.outer) views[i] = outer(i, row);
                const size_t count = std::min(segment.rows, end - row);
                for (size_t i : segment.steps) buffers_[i].work(views, views[i].data, count);
            }
        }
    }
}

// Each tile reads all the weights. So tiles are larger where those are many, and of about one size.
size_t Steps::tile_rows(size_t rows) const {
    const size_t fit = std::clamp<size_t>(std::max(TILE_FLOATS, weights_) / (scratch_width_ + 1), 1, MOST_TILE_ROWS);
    const size_t unit = fit < 6 ? 1 : 6, most = fit / unit * unit, tiles = (rows + most - 1) / most;
    return tiles <= 1 ? rows : ((rows + tiles - 1) / tiles + unit - 1) / unit * unit;
}

// For the step that is about to be added.
Steps::Operand Steps::read(const Places& starts, size_t length) {
    require(!starts.empty() && length, "an operand is empty");
    for (Place place : starts) {
        require(place.buffer < buffers_.size(), "a place is in no buffer");
        Buffer& buffer = buffers_[place.buffer];
        require(length <= buffer.width && place.column <= buffer.width - length, "a line is outside its buffer");
        if (std::exchange(buffer.last_reader, buffers_.size()) != buffers_.size()) reads_.push_back(place.buffer);
    }
    return Operand(starts);
}

Steps::Work Steps::copier(const Places& places) {
    read(places, 1);
    std::map<uint32_t, Copies> by_buffer;
    for (uint32_t start = 0, end = 0; start < places.size(); start = end) {
        const auto [buffer, column] = places[start];
        while (end < places.size() && places[end].buffer == buffer && places[end].column == column + end - start) end++;
        if (end - start >= SHORTEST_RUN) {
            by_buffer[buffer].runs.push_back({column, start, end - start});
        } else {
            for (uint32_t i = start; i < end; i++) by_buffer[buffer].singles.push_back({places[i].column, i});
        }
    }
    return [by_buffer, width = places.size()](const Views& views, float* y, size_t rows) {
        for (const auto& [buffer, copies] : by_buffer) {
            for (size_t row = 0; row < rows; row++) {
                const float* from = views[buffer][row];
                float* to = y + row * width;
                if (!copies.runs.empty()) kernels()->copy_runs(copies.runs.data(), copies.runs.size(), from, to);
                for (auto [source, target] : copies.singles) to[target] = from[source];
            }
        }
    };
}

void Steps::add_step(size_t width, Work work) {
    require(width && output_widths.empty(), "a step is empty, or comes after the results");
    buffers_.push_back({width, {nullptr, std::free}, std::move(work), std::exchange(reads_, {})});
}

}  // namespace serrate
