// What the files that face Python have in common.
#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

namespace py = pybind11;

namespace serrate {

void bind_reader(py::module_& module);
void bind_ranking(py::module_& module);
void bind_splitter(py::module_& module);
void bind_scan(py::module_& module);

}  // namespace serrate
