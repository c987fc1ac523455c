// Small requests as one `Bound`. `serrate.core.rows.join` is the specification.
#pragma once

#include "bind.h"

namespace serrate {

struct Joined {
    Bound bound;
    std::vector<size_t> members, counts;  // each request's place among the bodies, and its rows
    size_t rows = 0;
    bool had_unknown = false;

    // Whether the request has the same widths and shared features, and is counted alike.
    bool suits(const Columns& columns, const Bound& own) const {
        const auto same_width = [](const Bound::Tensor& a, const Bound::Tensor& b) { return a.width == b.width; };
        return had_unknown == columns.had_unknown && bound.shared == own.shared &&
               std::equal(own.blocks.begin(), own.blocks.end(), bound.blocks.begin(), same_width);
    }

    void add(size_t member, const Columns& columns, const Bound& own) {
        if (members.empty()) {
            had_unknown = columns.had_unknown, bound.shared = own.shared;
            bound.blocks.resize(own.blocks.size()), bound.uses.resize(own.uses.size());
        }
        members.push_back(member), counts.push_back(columns.rows), rows += columns.rows;
        const size_t first_cell = bound.index.size(), first_bag = bound.lengths.size();
        for (auto array : {&Bound::values, &Bound::lengths, &Bound::features, &Bound::index, &Bound::positions, &Bound::named})
            append(bound.*array, own.*array);
        append(bound.weights, own.weights), bound.whole_items &= own.whole_items;
        for (size_t cell = first_cell; cell < bound.index.size(); cell++) bound.index[cell] += first_bag;
        for (size_t b = 0; b < own.blocks.size(); b++) {
            const Bound::Tensor& block = own.blocks[b];
            bound.blocks[b].width = block.width;
            for (size_t copy = 0; copy < (block.repeats ? columns.rows : 1); copy++) append(bound.blocks[b].bytes, block.bytes);
        }
        for (size_t f = 0; f < own.uses.size(); f++) {
            for (size_t kind = 0; kind < KINDS_OF_USE; kind++) bound.uses[f][kind] += own.uses[f][kind];
        }
    }

private:
    template <class T>
    static void append(std::vector<T>& to, const std::vector<T>& more) {
        to.insert(to.end(), more.begin(), more.end());
    }
};

}  // namespace serrate
