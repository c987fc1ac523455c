// A graph as a list of steps, each of which makes one vector for every row. The native back end writes them.
#pragma once

#include <functional>
#include <set>
#include <vector>

#include "kernels.h"

namespace serrate {

// Each input, constant and step has a buffer, numbered in the order of adding. A place is one of a row's numbers there.
struct Place {
    uint32_t buffer, column;
};
using Places = std::vector<Place>;

// A vector for each row. With a stride of 0 all rows have the same one, and with `owners` each has that of its request.
struct View {
    float* data = nullptr;
    size_t stride = 0;
    const int64_t* owners = nullptr;

    float* operator[](size_t row) const { return data + (owners ? owners[row] : row) * stride; }
    View from(size_t row) const { return owners ? View{data, stride, owners + row} : View{(*this)[row], stride}; }
};

// Once it is finished, any number of threads may run it. Whatever does not fit throws `std::invalid_argument`.
// An operand is given as the first place of each of its lines, and a step's results for the lines lie end to end.
class Steps {
public:
    Steps() = default;
    Steps(const Steps&) = delete;

    void input(size_t width);
    void constant(const float* values, size_t width);
    void gather(const Places& places);
    void linear(const Places& x, std::shared_ptr<const Linear> layer);
    // The lines of `a`, `counts[i]` at a time, each times matrix i: (inputs, outputs) with its rows `stride` apart.
    void product(const Places& a, const Places& matrices, std::vector<size_t> counts, size_t inputs, size_t outputs,
                 size_t stride);
    void dots(const Places& a, const Places& b, size_t length);
    // `product`, for matrices that neighbouring rows have in common, as those of a request do. Each of their numbers
    // has its place given, all in one buffer.
    void shared_product(const Places& a, const Places& matrices, std::vector<size_t> counts, size_t inputs,
                        size_t outputs);
    void apply(Operation operation, const std::vector<Places>& operands, unsigned singles, size_t length);
    void softmax(const Places& x, size_t length, bool safe);
    void finish(const std::vector<Places>& results);

    void run(const std::vector<View>& inputs, const std::vector<float*>& outputs, size_t rows) const;

    std::vector<size_t> input_widths, output_widths;

private:
    using Views = std::vector<View>;  // by buffer
    using Work = std::function<void(const Views& views, float* y, size_t rows)>;
    class Operand;

    struct Buffer {
        size_t width;
        Floats constant{nullptr, std::free};
        Work work{};                  // of a step
        std::vector<size_t> reads{};  // the buffers that the step reads
        bool needs_rows = false;      // a product that is quick only for many rows at once
        size_t last_reader = 0;
        size_t start = 0;  // within a row's share of its scratch memory
    };

    // Neighbouring steps, which take a tile a few rows at a time. What only they read stays in the first-level cache.
    struct Segment {
        std::vector<size_t> steps, inner, outer;  // the last two are the buffers that only they use, and their others
        size_t rows = 0, width = 0;
    };

    Operand read(const Places& starts, size_t length);
    Work copier(const Places& places);
    void add_step(size_t width, Work work);
    size_t lay_out(const std::vector<size_t>& buffers, const std::function<size_t(size_t)>& time_of);
    size_t tile_rows(size_t rows) const;

    std::vector<Buffer> buffers_;
    std::vector<size_t> reads_;  // of the step that is about to be added
    std::vector<Segment> segments_;
    std::set<const Linear*> layers_;
    size_t scratch_width_ = 0, inner_floats_ = 0, weights_ = 0;
};

}  // namespace serrate
