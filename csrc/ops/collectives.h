// torch's functional collectives, which tracers see. On a GPU, waiting for one holds up the stream
// and not the host.
#pragma once

#include "ops/dispatch.h"

namespace fastreg::ops {

// Boxed, since torch releases differ in the arguments' types, and newer ones add optional ones.
inline Tensor collect(const char* name, torch::jit::Stack stack) {
  for (const char* op : {name, "_c10d_functional::wait_tensor"}) {
    const c10::OperatorHandle handle = c10::Dispatcher::singleton().findSchemaOrThrow(op, "");
    handle.schema().checkAndNormalizeInputs(stack);  // appends the defaults
    handle.callBoxed(stack);
  }
  return stack[0].toTensor();
}

// Every rank's tensor, joined along the first dimension.
inline Tensor all_gather(const Tensor& own, std::string_view group, int64_t ranks) {
  return collect("_c10d_functional::all_gather_into_tensor", {own, ranks, group});
}

inline Tensor all_reduce(const Tensor& own, std::string_view group) {
  return collect("_c10d_functional::all_reduce", {own, "sum", group});
}

}  // namespace fastreg::ops
