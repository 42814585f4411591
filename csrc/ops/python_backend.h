#pragma once

#include <pybind11/pybind11.h>

namespace fastreg::ops {

// Makes the functions of the module `launchers` the latest back end of a kind of device.
void use_python_backend(const std::string& device, pybind11::object launchers);

}  // namespace fastreg::ops
