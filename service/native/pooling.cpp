#include "pooling.h"

#include <algorithm>
#include <stdexcept>

#include "kernels.h"

namespace serrate {
namespace {

constexpr size_t TERMS_AT_ONCE = 2048;

// Where a bag is pooled: in the place of the first row that uses it.
struct Home {
    float* sum = nullptr;
    size_t first_row = 0;
};

void require(bool holds, const char* otherwise) {
    if (!holds) throw std::out_of_range(otherwise);
}

}  // namespace

void Pooling::pool(const Bags& bags, float* pooled) const {
    for (Slot slot : slots) require(slot.feature < bags.features && slot.first_row <= height, "a slot is out of range");
    std::fill_n(pooled, bags.rows * slots.size() * width, 0.0f);

    std::vector<Home> homes(bags.bags);
    std::vector<std::pair<const float*, float*>> repeats;  // from where, and to where
    for (size_t row = 0; row < bags.rows; row++) {
        for (Slot slot : slots) {
            const size_t bag = bags.index[row * bags.features + slot.feature];
            require(bag < bags.bags, "a row names a bag that is not there");
            if (!homes[bag].sum) {
                homes[bag] = {pooled, slot.first_row};
            } else if (bags.lengths[bag]) {
                repeats.emplace_back(homes[bag].sum, pooled);
            }
            pooled += width;
        }
    }

    std::vector<Term> terms;
    terms.reserve(std::min(bags.ids, TERMS_AT_ONCE));
    for (size_t bag = 0, start = 0; bag < bags.bags; start += bags.lengths[bag++]) {
        const size_t length = bags.lengths[bag];
        require(length <= bags.ids - start, "a bag is longer than the ids");
        const Home home = homes[bag];
        for (size_t i = start; home.sum && i < start + length; i++) {
            const size_t id = bags.values[i];
            require(id < height - home.first_row, "an id is outside the tables");
            terms.push_back({matrix + (home.first_row + id) * width, home.sum, bags.weights ? bags.weights[i] : 1});
            if (terms.size() == TERMS_AT_ONCE) kernels()->add_up(terms, width), terms.clear();
        }
    }
    kernels()->add_up(terms, width);

    for (size_t bag = 0; mean && bag < bags.bags; bag++) {
        if (!homes[bag].sum || bags.lengths[bag] < 2) continue;
        const float share = 1.0f / bags.lengths[bag];
        for (size_t i = 0; i < width; i++) homes[bag].sum[i] *= share;
    }
    for (auto [from, to] : repeats) std::copy_n(from, width, to);
}

}  // namespace serrate
