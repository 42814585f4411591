#pragma once

#include <pybind11/pybind11.h>

namespace fastreg::ops {

// Adds the functions that fastreg/optim calls.
void define_optimizers(pybind11::module_& module);

}  // namespace fastreg::ops
