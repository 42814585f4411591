// The Python module. Eager calls come this way, which is a few microseconds shorter than torch.ops.
#include "ops/eager.h"
#include "ops/optimizer_binding.h"
#include "ops/python_backend.h"

namespace fastreg::ops {

PYBIND11_MODULE(_C, m) {
  define_eager_ops(m);
  define_optimizers(m);
  m.def("use_python_backend", use_python_backend);
  m.def("exclude_gpu", [](uint8_t index) { is_excluded_gpu(index) = true; });
  m.def("load_backend", torch::wrap_pybind_function(load_backend));
}

}  // namespace fastreg::ops
