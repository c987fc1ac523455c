// Requests of Python's objects and NumPy's arrays, read where they lie. The GIL is held throughout.
#include "document.h"
#include "reading.h"

namespace serrate {
namespace {

// A cursor, as in `cursors.h`. A value need not be taken, since the next is found without it.
class Objects {
public:
    explicit Objects(py::handle document) : at_(document.ptr()) {}

    Next next() const {
        if (PyList_CheckExact(at_) || PyTuple_CheckExact(at_)) return Next::list;
        if (PyDict_CheckExact(at_)) return Next::map;
        return at_ == Py_None ? Next::null : Py_TYPE(at_) == array_type() ? Next::array : Next::other;
    }

    template <class Item>
    void list(Item item) {
        expect(next() == Next::list);
        const auto items = py::reinterpret_borrow<py::object>(at_);
        for (Py_ssize_t at = 0; at < PySequence_Fast_GET_SIZE(items.ptr()); at++) {
            const auto held = py::reinterpret_borrow<py::object>(at_ = PySequence_Fast_GET_ITEM(items.ptr(), at));
            item();
        }
    }

    template <class Entry>
    void map(Entry entry) {
        expect(next() == Next::map);
        const auto entries = py::reinterpret_borrow<py::object>(at_);
        PyObject *key, *value;
        for (Py_ssize_t at = 0; PyDict_Next(entries.ptr(), &at, &key, &value);) {
            const py::object held[] = {py::reinterpret_borrow<py::object>(key),
                                       py::reinterpret_borrow<py::object>(value)};
            const std::string_view name = (at_ = key, text());
            at_ = value, entry(name);
        }
    }

    // Before a column. One of objects, as a DataFrame has them, is a list of cells.
    void at_column() {
        if (next() != Next::array) return;
        const auto array = py::reinterpret_borrow<py::array>(at_);
        if (array.ndim() == 1 && holds_objects(array.dtype())) at_ = (held_list_ = array.attr("tolist")()).ptr();
    }

    void null() const {}

    void end() const {}

    bool at_python_integer() const { return PyLong_CheckExact(at_); }

    Scalar scalar(std::string& texts) {
        if (PyLong_CheckExact(at_)) return integer();
        if (PyFloat_Check(at_)) return Scalar::of(PyFloat_AS_DOUBLE(at_));
        if (PyUnicode_Check(at_)) return Scalar::of(text(), texts);
        if (PyBool_Check(at_)) return Scalar::of(at_ == Py_True);
        // One of NumPy's numbers. Anything else, such as a subclass of list, may mean what only Python knows.
        expect(py::isinstance(at_, numpy("generic")));
        const auto number = py::reinterpret_borrow<py::object>(at_);
        const auto kind = number.attr("dtype").attr("kind").cast<char>();
        expect(kind == 'i' || kind == 'u' || kind == 'f' || kind == 'b');
        const py::object plain = number.attr("item")();
        return expect(!py::isinstance(plain, numpy("generic"))), Objects(plain).scalar(texts);
    }

    std::string_view text() const {
        Py_ssize_t size = 0;
        const char* data = PyUnicode_Check(at_) ? PyUnicode_AsUTF8AndSize(at_, &size) : nullptr;
        if (!data) PyErr_Clear(), throw Unusual{};
        return {data, size_t(size)};
    }

    std::string_view binary() {
        expect(PyBytes_CheckExact(at_));
        return held_.emplace_back(py::reinterpret_borrow<py::bytes>(at_));
    }

    void array(Collector& into, Shape& shape, std::string& texts) {
        auto array = py::reinterpret_borrow<py::array>(at_);
        for (py::ssize_t dim = 0; dim < array.ndim(); dim++) shape.add(array.shape(dim));
        const py::dtype dtype = array.dtype();
        if (holds_objects(dtype)) {
            Objects items(held_list_ = array.attr("ravel")().attr("tolist")());
            return items.list([&] { into.push(items.next() == Next::null ? NULL_SCALAR : items.scalar(texts)); });
        }
        const Dtype own = dtype_of(dtype);
        if (dtype.byteorder() == '>' || !(array.flags() & py::array::c_style)) {
            array = array.attr("astype")(DTYPE_NAMES[size_t(own)], "C");
        }
        into.append(own, {static_cast<const char*>(array.data()), size_t(array.nbytes())});
    }

private:
    static py::object numpy(const char* name) { return py::module_::import("numpy").attr(name); }

    // A subclass, such as a masked array, may mean something else by its data.
    static PyTypeObject* array_type() {
        static PyTypeObject* type = nullptr;  // not by an initialiser, whose lock and the GIL could wait for each other
        return type ? type : type = Py_TYPE(py::array_t<float>(0).ptr());
    }

    static bool holds_objects(const py::dtype& dtype) { return std::string_view("OUT").find(dtype.kind()) < 3; }

    static Dtype dtype_of(const py::dtype& dtype) {
        static constexpr Dtype DTYPES[3][4] = {{Dtype::int8, Dtype::int16, Dtype::int32, Dtype::int64},
                                               {Dtype::uint8, Dtype::uint16, Dtype::uint32, Dtype::uint64},
                                               {Dtype::float16, Dtype::float16, Dtype::float32, Dtype::float64}};
        if (dtype.kind() == 'b') return Dtype::boolean;
        const size_t kind = std::string_view("iuf").find(dtype.kind());
        expect(kind <= 2 && dtype.itemsize() <= 8);
        return DTYPES[kind][__builtin_ctz(dtype.itemsize())];
    }

    Scalar integer() const {
        int overflow;
        const int64_t value = PyLong_AsLongLongAndOverflow(at_, &overflow);
        if (!overflow) return Scalar::of(value);
        const uint64_t size = PyLong_AsUnsignedLongLong(at_);
        if (PyErr_Occurred()) PyErr_Clear(), throw Unusual{};
        return Scalar::of(size);
    }

    PyObject* at_;
    std::vector<py::bytes> held_;
    py::object held_list_;
};

}  // namespace

void read_objects(const Model& model, py::handle document, Columns& out) {
    DocumentReader(model, Objects(document), out).read();
}

}  // namespace serrate
