// A graph as a list of steps, each of which makes one vector for every row. The native back end writes them.
#pragma once

#include <functional>
#include <vector>

#include "kernels.h"

namespace serrate {

// Neighbouring columns of one buffer. Each input, constant and step has a buffer, numbered in the order of adding.
struct Span {
    size_t buffer, start, length;
};

struct Batch {
    std::vector<const float*> inputs;  // (rows, width) each
    std::vector<float*> outputs;       // likewise
    size_t rows;
};

// Once it is written, any number of threads may run it. Whatever does not fit throws `std::invalid_argument`.
class Steps {
public:
    Steps() = default;
    Steps(const Steps&) = delete;

    void input(size_t width);
    void constant(const float* values, size_t width);
    void gather(std::vector<Span> spans);
    void linear(Span x, Linear layer);
    void dots(std::vector<Span> vectors, std::vector<Pair> pairs);
    void apply(Operation operation, Span a, Span b);
    void output(Span result);

    void run(const Batch& batch) const;

    std::vector<size_t> input_widths;
    std::vector<Span> results;

private:
    using Views = std::vector<View>;  // by buffer
    using Work = std::function<void(const Views& views, View y, size_t rows)>;

    struct Buffer {
        size_t width;
        Floats constant{nullptr, std::free};
        Work work{};                 // of a step
        size_t start = 0, room = 0;  // within a row's share of the scratch memory
    };

    void add_step(size_t width, Work work);
    void check(Span span) const;

    std::vector<Buffer> buffers_;
    size_t scratch_width_ = 0;
};

}  // namespace serrate
