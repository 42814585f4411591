#include <algorithm>
#include <stdexcept>
#include <string>
#include <vector>

#include "cuda/kernels.h"
#include "cuda/launch.cuh"

namespace fastreg::cuda {

void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  throw std::runtime_error(std::string("fastreg: CUDA error in ") + what + ": " +
                           cudaGetErrorString(status));
}

const Device& current_device() {
  static const std::vector<Device> devices = [] {
    int count;
    check(cudaGetDeviceCount(&count), "counting devices");
    std::vector<Device> found;
    for (int index = 0; index < count; ++index) {
      const auto ask = [index](cudaDeviceAttr attribute) {
        int value;
        check(cudaDeviceGetAttribute(&value, attribute, index), "reading a device attribute");
        return value;
      };
      const int half = ask(cudaDevAttrMaxSharedMemoryPerMultiprocessor) / 2 -
                       ask(cudaDevAttrReservedSharedMemoryPerBlock);
      found.push_back(
          {ask(cudaDevAttrMultiProcessorCount), half, ask(cudaDevAttrCooperativeLaunch) != 0});
    }
    return found;
  }();
  int index;
  check(cudaGetDevice(&index), "finding the current device");
  return devices[index];
}

}  // namespace fastreg::cuda

using namespace fastreg::cuda;

const fastreg::Backend fastreg_backend{
    .dropout_forward = dropout_forward,
    .dropout_backward = dropout_backward,
    .batch_norm_forward = batch_norm_forward,
    .batch_norm_backward = batch_norm_backward,
    .sgd_step = sgd_step,
    .adamw_step = adamw_step,
    .grad_norm = grad_norm,
};
