// The back end of each kind of device.
#pragma once

#include <ATen/ops/empty.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <dlfcn.h>

#include <atomic>

#include "common/backend.h"

namespace fastreg::ops {

// CUDA C++ has no augmentation, so a device can have another back end for that.
enum class Job { Training, Augmentation };

inline std::atomic<const Backend*>& backend_for(c10::DeviceType type, Job job = Job::Training) {
  static std::atomic<const Backend*> backends[2][c10::COMPILE_TIME_MAX_DEVICE_TYPES];
  return backends[static_cast<int>(job)][static_cast<int>(type)];
}

// Whether a GPU is too old for the back end that the others use.
inline std::atomic<bool>& is_excluded_gpu(c10::DeviceIndex index) {
  static std::atomic<bool> excluded[std::numeric_limits<c10::DeviceIndex>::max() + 1];
  return excluded[index];
}

inline bool has_kernels(c10::Device device) {
  return backend_for(device.type()) && !(device.is_cuda() && is_excluded_gpu(device.index()));
}

inline void use_backend(const std::string& device, const Backend* backend, bool for_training) {
  const c10::DeviceType type = c10::Device(device).type();
  if (for_training) backend_for(type) = backend;
  if (backend->augment) backend_for(type, Job::Augmentation) = backend;
}

// Calls into a device's back end, on that device and its current stream.
class Launcher final : Context {
 public:
  explicit Launcher(c10::Device device, Job job = Job::Training)
      : device_(device), backend_(backend_for(device.type(), job)) {
    TORCH_CHECK(backend_, "fastreg has loaded no kernels for device ", device);
    if (device.is_cpu()) return;
    guard_.reset_device(device);
    stream = c10::impl::VirtualGuardImpl(device.type()).getStream(device).native_handle();
  }

  template <class Arguments>
  void run(void (*Backend::*kernel)(const Arguments&, Context&),
           const std::type_identity_t<Arguments>& arguments) {
    (backend_->*kernel)(arguments, *this);
  }

  bool reads_gaps() const { return backend_->reads_gaps; }

 private:
  // torch's allocator reuses memory in stream order, so this may be freed once the work is queued.
  void* allocate(int64_t bytes) override {
    const auto options = at::TensorOptions(device_).dtype(at::kByte);
    return workspace_.emplace_back(at::empty({bytes}, options)).mutable_data_ptr();
  }

  c10::Device device_;
  const Backend* backend_;
  c10::OptionalDeviceGuard guard_;
  std::vector<at::Tensor> workspace_;
};

inline void load_backend(const std::string& device, const std::string& path) {
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  const void* table = library ? dlsym(library, "fastreg_backend") : nullptr;
  TORCH_CHECK(table, "fastreg could not load its kernels: ", dlerror());
  use_backend(device, static_cast<const Backend*>(table), true);
}

}  // namespace fastreg::ops
