#pragma once

#include <pybind11/pybind11.h>

namespace fastreg::ops {

// Makes the functions of the module `launchers` the back end of a kind of device, for
// augmentation and, if `for_training`, for everything else.
void use_python_backend(const std::string& device, pybind11::object launchers, bool for_training);

}  // namespace fastreg::ops
