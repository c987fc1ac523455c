// The small steps around a ranking: many keys to their rows and back, and the best of some scores.
#include <algorithm>

#include "binding.h"
#include "model.h"

namespace serrate {
namespace {

using Ints = py::array_t<int64_t, py::array::c_style | py::array::forcecast>;

Vocabulary vocabulary_in(const py::memoryview& table) {
    return {static_cast<const char*>(PyMemoryView_GET_BUFFER(table.ptr())->buf), nullptr};
}

// As `key_of` in `serrate.core.vocabulary`. An integer's bytes lie in `bits`. A string with no UTF-8 has none.
std::optional<std::string_view> key_of(py::handle word, uint64_t& bits) {
    if (PyUnicode_Check(word.ptr())) {
        Py_ssize_t size = 0;
        if (const char* text = PyUnicode_AsUTF8AndSize(word.ptr(), &size)) return std::string_view(text, size);
        return PyErr_Clear(), std::nullopt;
    }
    bits = PyLong_AsUnsignedLongLongMask(word.ptr());
    if (bits == UINT64_MAX && PyErr_Occurred()) throw py::error_already_set();
    return Vocabulary::key_of(bits);
}

Ints find_words(const py::memoryview& table, const py::tuple& words) {
    const Vocabulary vocabulary = vocabulary_in(table);
    const size_t count = words.size();
    uint64_t bits;
    Vocabulary::Prefetcher ahead(vocabulary);
    for (const py::handle word : words) ahead.add(key_of(word, bits).value_or(""));
    ahead.flush();
    Ints ids(count);
    int64_t* id = ids.mutable_data();
    for (const py::handle word : words) {
        const auto key = key_of(word, bits);
        *id++ = key ? vocabulary.exactly(*key) : NOT_FOUND;
    }
    return ids;
}

py::list words_at(const py::memoryview& table, const Ints& given) {
    const Vocabulary vocabulary = vocabulary_in(table);
    const int64_t* const ids = given.data();
    const size_t count = given.size();
    for (size_t at = 0; at < count; at++) {
        if (size_t(ids[at]) >= vocabulary.size()) throw py::index_error("no word has that id");
    }
    vocabulary.prefetch_words(ids, count);
    py::list words(count);
    for (size_t at = 0; at < count; at++) {
        const std::string_view text = vocabulary.word(ids[at]);
        PyObject* word = PyUnicode_DecodeUTF8(text.data(), text.size(), "surrogatepass");
        if (!word) throw py::error_already_set();
        PyList_SET_ITEM(words.ptr(), at, word);
    }
    return words;
}

// It counts up as scores fall, with NaN last and the two zeros alike.
uint32_t rank_of(float score) {
    if (std::isnan(score)) return UINT32_MAX;
    uint32_t bits;
    score += 0.0f, std::memcpy(&bits, &score, sizeof bits);
    return bits >> 31 ? bits : INT32_MAX - bits;
}

Ints best(const py::array_t<float, py::array::c_style>& given, size_t count) {
    const float* const scores = given.data();
    const size_t size = given.size();
    if (size > UINT32_MAX) throw py::value_error("there are too many scores");
    std::vector<uint64_t> ranks(size);
    for (size_t at = 0; at < size; at++) ranks[at] = uint64_t(rank_of(scores[at])) << 32 | at;
    const auto end = ranks.begin() + std::min(count, size);
    if (!std::is_sorted(ranks.begin(), ranks.end()))
        std::nth_element(ranks.begin(), end, ranks.end()), std::sort(ranks.begin(), end);
    Ints places(end - ranks.begin());
    std::transform(ranks.begin(), end, places.mutable_data(), [](uint64_t rank) { return uint32_t(rank); });
    return places;
}

}  // namespace

void bind_ranking(py::module_& module) {
    module.def("find_words", find_words).def("words_at", words_at).def("best", best);
}

}  // namespace serrate
