// What Python sees of the scan. `serrate/_native.pyi` describes it.
#include "binding.h"
#include "scan.h"

namespace serrate {
namespace {

template <class T>
using Flat = py::array_t<T, py::array::c_style>;
using Matrices = std::vector<py::array_t<float, 0>>;

void require(bool holds, const char* otherwise) {
    if (!holds) throw py::value_error(otherwise);
}

// A block with only its parts and its count.
ItemBlock block_of(const Matrices& matrices) {
    ItemBlock block{};
    require(!matrices.empty(), "items need a vector");
    for (const auto& matrix : matrices) {
        require(matrix.ndim() == 2 && matrix.shape(0) == matrices[0].shape(0) && matrix.shape(1) > 0,
                "the parts of the items' vectors do not fit together");
        constexpr ptrdiff_t BYTES = sizeof(float);
        block.parts.push_back({matrix.data(), size_t(matrix.shape(1)), matrix.strides(0) / BYTES,
                               matrix.strides(1) / BYTES});
    }
    block.count = matrices[0].shape(0);
    return block;
}

size_t width_of(const ItemBlock& block) {
    size_t width = 0;
    for (const Part& part : block.parts) width += part.width;
    return width;
}

Flat<uint8_t> sketch_of(const Matrices& matrices) {
    const ItemBlock block = block_of(matrices);
    const Sketch sketch(nullptr, block.count, width_of(block));
    Flat<uint8_t> memory(sketch.bytes());
    uint8_t* bytes = memory.mutable_data();
    {
        py::gil_scoped_release released;
        sketch.write(block.parts, bytes);
    }
    return memory;
}

class ItemScan {
public:
    explicit ItemScan(size_t positions) : positions_(positions) {
        require(positions <= UINT32_MAX, "there are too many items");
    }

    void add(const Matrices& matrices, std::optional<Flat<uint8_t>> sketch, Flat<bool> current, size_t start,
             std::optional<Flat<int64_t>> rows, std::optional<Flat<int64_t>> order) {
        ItemBlock block = block_of(matrices);
        const py::ssize_t count = block.count;
        require(current.size() == count && (!rows || rows->size() == count) && (!order || order->size() == count),
                "a block's arrays differ in their number of items");
        block.current = current.data(), block.start = start;
        block.rows = rows ? rows->data() : nullptr, block.order = order ? order->data() : nullptr;
        for (size_t place = rows || !count ? 0 : count - 1; place < block.count; place++)
            require(block.position_of(place) < positions_, "an item lies beyond the catalogue");
        const auto alike = [](const Part& a, const Part& b) { return a.width == b.width; };
        const std::vector<Part>& first = (blocks_.empty() ? block : blocks_[0]).parts;
        require(std::equal(first.begin(), first.end(), block.parts.begin(), block.parts.end(), alike),
                "the blocks differ in their widths");
        if (sketch) {
            block.sketch.emplace(sketch->data(), block.count, width_of(block));
            require(block.sketch->bytes() == size_t(sketch->size()), "the sketch is of other items");
        }
        held_.append(py::make_tuple(matrices, sketch, current, rows, order));
        blocks_.push_back(std::move(block));
    }

    using Wanted = std::tuple<size_t, std::optional<Flat<bool>>, Flat<int64_t>>;

    py::tuple best(Flat<double> vectors, Flat<double> offsets, const std::vector<bool>& used, std::string_view link,
                   const std::vector<Wanted>& wanted, const std::vector<bool>& sifts) const {
        const size_t count = wanted.size(), kind = std::find(LINK_NAMES, std::end(LINK_NAMES), link) - LINK_NAMES;
        require(kind < std::size(LINK_NAMES), "there is no link of that name");
        require(!blocks_.empty() && used.size() == blocks_[0].parts.size() && sifts.size() == count &&
                    size_t(vectors.size()) == count * width_of(blocks_[0]) && size_t(offsets.size()) == count,
                "the users do not fit the items");
        std::vector<User> users;
        for (const auto& [top_k, passing, excluded] : wanted) {
            require(top_k > 0 && (!passing || size_t(passing->size()) == positions_), "a user's wishes do not fit");
            const size_t at = users.size();
            users.push_back({vectors.data() + at * width_of(blocks_[0]), offsets.data()[at],
                             std::min(top_k, positions_ + 1), passing ? passing->data() : nullptr,
                             {excluded.data(), excluded.data() + excluded.size()}, sifts[at]});
            std::sort(users[at].excluded.begin(), users[at].excluded.end());
        }
        ScanResult result;
        {
            py::gil_scoped_release released;
            result = scan(blocks_, used, Link(kind), users);
        }
        std::vector<size_t> counts;
        size_t total = 0;
        for (const auto& best : result.best) counts.push_back(best.size()), total += best.size();
        Flat<int64_t> positions(total);
        Flat<double> scores(total);
        int64_t* position = positions.mutable_data();
        double* score = scores.mutable_data();
        for (const auto& best : result.best) {
            for (const Found& item : best) *position++ = item.position, *score++ = item.score;
        }
        return py::make_tuple(positions, scores, counts, result.scored);
    }

private:
    size_t positions_;
    std::vector<ItemBlock> blocks_;
    py::list held_;
};

}  // namespace

void bind_scan(py::module_& module) {
    module.def("sketch", sketch_of);
    py::class_<ItemScan>(module, "ItemScan")
        .def(py::init<size_t>())
        .def("add", &ItemScan::add)
        .def("best", &ItemScan::best);
}

}  // namespace serrate
