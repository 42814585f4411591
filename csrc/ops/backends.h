// The back ends of each kind of device. A kernel comes from the latest one that has it.
#pragma once

#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <dlfcn.h>

#include <atomic>

#include "common/backend.h"

namespace fastreg::ops {

template <class Arguments>
using Entry = void (*Backend::*)(const Arguments&, Context&);

// The latest first, and then nulls. Users have two at most, and the tests a few more.
inline std::array<std::atomic<const Backend*>, 8>& backends_of(c10::DeviceType type) {
  static std::array<std::atomic<const Backend*>, 8> backends[c10::COMPILE_TIME_MAX_DEVICE_TYPES];
  return backends[static_cast<int>(type)];
}

// Whether a GPU is too old for the back ends that the others use.
inline std::atomic<bool>& is_excluded_gpu(c10::DeviceIndex index) {
  static std::atomic<bool> excluded[std::numeric_limits<c10::DeviceIndex>::max() + 1];
  return excluded[std::max<int>(index, 0)];
}

// Null if no back end has this kernel for the device.
template <class Arguments>
const Backend* find_backend(c10::Device device, Entry<Arguments> kernel) {
  if (device.is_cuda() && is_excluded_gpu(device.index())) return nullptr;
  for (const Backend* backend : backends_of(device.type())) {
    if (!backend || backend->*kernel) return backend;
  }
  return nullptr;
}

inline void use_backend(const std::string& device, const Backend* backend) {
  const Backend* displaced = backend;
  for (auto& slot : backends_of(c10::Device(device).type())) {
    displaced = slot.exchange(displaced);
    if (displaced == backend) return;
  }
}

inline void load_backend(const std::string& device, const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  const void* table = library ? dlsym(library, "fastreg_backend") : nullptr;
  TORCH_CHECK(table, "fastreg could not load its kernels: ", dlerror());
  use_backend(device, static_cast<const Backend*>(table));
}

// Calls a device's kernels, on that device and its current stream.
class Launcher final : Context {
 public:
  explicit Launcher(c10::Device device) : device_(device) {
    if (device.is_cpu()) return;
    guard_.reset_device(device);
    stream = c10::impl::VirtualGuardImpl(device.type()).getStream(device).native_handle();
  }

  template <class Arguments>
  const Backend& backend_of(Entry<Arguments> kernel) const {
    const Backend* const backend = find_backend(device_, kernel);
    TORCH_CHECK(backend, "fastreg has loaded no such kernel for device ", device_);
    return *backend;
  }

  template <class Arguments>
  void run(Entry<Arguments> kernel, const std::type_identity_t<Arguments>& arguments) {
    (backend_of(kernel).*kernel)(arguments, *this);
  }

 private:
  // torch's allocator reuses memory in stream order, so this may be freed once the work is queued.
  void* allocate(int64_t bytes) override {
    const auto options = at::TensorOptions(device_).dtype(at::kByte);
    return workspace_.emplace_back(at::empty({bytes}, options)).mutable_data_ptr();
  }

  c10::Device device_;
  c10::OptionalDeviceGuard guard_;
  std::vector<at::Tensor> workspace_;
};

}  // namespace fastreg::ops
