// The parts of the reader that face Python.
#pragma once

#include "binding.h"
#include "columns.h"

namespace serrate {

// It points into `described`, which must outlive it.
Model model_of(const py::dict& described);

void read_objects(const Model& model, py::handle document, Columns& out);

}  // namespace serrate
