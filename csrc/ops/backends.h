// The back end of each kind of device.
#pragma once

#include <c10/core/Device.h>
#include <dlfcn.h>

#include <atomic>

#include "common/backend.h"

namespace fastreg::ops {

inline std::atomic<const Backend*>& backend_for(c10::DeviceType type) {
  static std::atomic<const Backend*> backends[c10::COMPILE_TIME_MAX_DEVICE_TYPES];
  return backends[static_cast<int>(type)];
}

inline const Backend& backend(c10::Device device) {
  const Backend* found = backend_for(device.type());
  TORCH_CHECK(found, "fastreg has no kernels for device ", device);
  return *found;
}

inline void load_backend(const std::string& device, const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  const void* table = library ? dlsym(library, "fastreg_backend") : nullptr;
  TORCH_CHECK(table, "fastreg could not load its kernels: ", dlerror());
  backend_for(c10::Device(device).type()) = static_cast<const Backend*>(table);
}

}  // namespace fastreg::ops
