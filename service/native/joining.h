// Several requests as one `Bound`. `serrate.core.rows.join` is the specification.
#pragma once

#include "bind.h"

namespace serrate {

// A block that `repeats` has one row for each request.
struct Joined {
    Columns columns;  // only what is said of all the rows: their number, the options, and whether any was ignored
    Bound bound;
    std::vector<size_t> members, counts;  // each request's place among the bodies, and its rows

    // Whether the request has the same options, widths and shared features, and is counted alike.
    bool suits(const Columns& sent, const Bound& own) const {
        const auto same_width = [](const Bound::Tensor& a, const Bound::Tensor& b) { return a.width == b.width; };
        return columns.had_unknown == sent.had_unknown && columns.rest == sent.rest && bound.shared == own.shared &&
               std::equal(own.blocks.begin(), own.blocks.end(), bound.blocks.begin(), same_width);
    }

    void add(size_t member, const Columns& sent, const Bound& own) {
        members.push_back(member), counts.push_back(sent.rows), columns.rows += sent.rows;
        if (members.size() == 1) {
            columns.had_unknown = sent.had_unknown, columns.rest = sent.rest, bound = own;
            return;
        }
        const size_t first_cell = bound.index.size(), first_bag = bound.lengths.size();
        for (auto ints : {&Bound::values, &Bound::lengths, &Bound::features, &Bound::index, &Bound::positions,
                          &Bound::named})
            append(bound.*ints, own.*ints);
        append(bound.weights, own.weights), bound.whole_items &= own.whole_items;
        for (size_t cell = first_cell; cell < bound.index.size(); cell++) bound.index[cell] += first_bag;
        for (size_t b = 0; b < own.blocks.size(); b++) append(bound.blocks[b].bytes, own.blocks[b].bytes);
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
