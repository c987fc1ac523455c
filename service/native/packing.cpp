// `serrate._native.pack`: a request of Python objects and NumPy arrays as msgpack, which the reader takes.
#include <algorithm>
#include <cstring>
#include <optional>

#include "binding.h"

namespace serrate {
namespace {

// Beyond it the general reader is quicker, since it copies less.
constexpr size_t MOST_BYTES = 1 << 20;
constexpr int MOST_DEPTH = 16;

// An array stays packed as a column, stands for a list as one row's value, and is unusual within that.
enum class Place { column, cell, item };

// Every size and number has its longest spelling, which takes no branch.
class Packer {
public:
    Packer() { bytes.reserve(4096); }

    bool value(py::handle given, int depth, Place place) {
        PyObject* object = given.ptr();
        if (depth > MOST_DEPTH || bytes.size() > MOST_BYTES) return false;
        if (PyLong_CheckExact(object)) return integer(object);
        if (PyFloat_CheckExact(object)) return number(0xcb, PyFloat_AS_DOUBLE(object));
        if (PyUnicode_CheckExact(object)) return string(object).has_value();
        if (PyDict_CheckExact(object)) return map(py::reinterpret_borrow<py::dict>(given), depth, place);
        if (PyList_CheckExact(object)) {
            number(0xdd, uint32_t(PyList_GET_SIZE(object)));
            for (py::handle item : py::reinterpret_borrow<py::list>(given)) {
                if (!value(item, depth + 1, place == Place::column ? Place::cell : Place::item)) return false;
            }
            return true;
        }
        if (given.is_none()) return bytes += '\xc0', true;
        if (PyBool_Check(object)) return bytes += object == Py_True ? '\xc3' : '\xc2', true;
        if (Py_TYPE(object) != array_type() || place == Place::item) return false;
        const auto array = py::reinterpret_borrow<py::array>(given);
        if (!array.ndim() || !array.size() || size_t(array.nbytes()) > MOST_BYTES) return false;
        if (!name_of(array.dtype())) return false;
        return place == Place::column ? packed(array) : value(array.attr("tolist")(), depth, place);
    }

    std::string bytes;

private:
    // A subclass, such as a masked array, may mean something else by its data.
    static PyTypeObject* array_type() {
        static PyTypeObject* type = nullptr;  // not by an initialiser, whose lock and the GIL could wait for each other
        return type ? type : type = Py_TYPE(py::array_t<float>(0).ptr());
    }

    static const char* name_of(const py::dtype& dtype) {
        static constexpr const char* NAMES[3][4] = {{"int8", "int16", "int32", "int64"},
                                                    {"uint8", "uint16", "uint32", "uint64"},
                                                    {nullptr, "float16", "float32", "float64"}};
        const size_t kind = std::string_view("iuf").find(dtype.kind());
        if (dtype.kind() == 'b') return "bool";
        if (kind > 2 || dtype.byteorder() == '>' || dtype.itemsize() > 8) return nullptr;
        return NAMES[kind][__builtin_ctz(dtype.itemsize())];
    }

    template <class T>
    bool number(uint8_t tag, T given) {
        char spelled[1 + sizeof(T)] = {char(tag)};
        std::memcpy(spelled + 1, &given, sizeof(T));
        std::reverse(spelled + 1, std::end(spelled));
        return bytes.append(spelled, sizeof(spelled)), true;
    }

    bool integer(PyObject* object) {
        int overflow;
        const int64_t given = PyLong_AsLongLongAndOverflow(object, &overflow);
        return !overflow && number(given < 0 ? 0xd3 : 0xcf, given);
    }

    void text(std::string_view given, uint8_t tag = 0xdb) { number(tag, uint32_t(given.size())), bytes += given; }

    std::optional<std::string_view> string(PyObject* object) {
        Py_ssize_t size;
        const char* data = PyUnicode_AsUTF8AndSize(object, &size);
        if (!data) return PyErr_Clear(), std::nullopt;
        const std::string_view given(data, size);
        return text(given), given;
    }

    bool map(const py::dict& given, int depth, Place place) {
        number(0xdf, uint32_t(given.size()));
        for (auto [key, item] : given) {
            const auto field = string(key.ptr());
            if (!field) return false;
            const bool is_column = depth ? place == Place::column : field == "inputs";
            if (!value(item, depth + 1, is_column ? Place::column : Place::cell)) return false;
        }
        return true;
    }

    bool packed(py::array array) {
        if (!(array.flags() & py::array::c_style)) array = array.attr("copy")();
        number(0xdf, uint32_t(3));
        text("dtype"), text(name_of(array.dtype()));
        text("data"), text({static_cast<const char*>(array.data()), size_t(array.nbytes())}, 0xc6);
        text("shape"), number(0xdd, uint32_t(array.ndim()));
        for (py::ssize_t dim = 0; dim < array.ndim(); dim++) number(0xcf, int64_t(array.shape(dim)));
        return true;
    }
};

}  // namespace

py::object pack(py::handle document) {
    Packer packer;
    return packer.value(document, 0, Place::cell) ? py::object(py::bytes(packer.bytes)) : py::none();
}

}  // namespace serrate
