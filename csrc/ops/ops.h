// The public ops, as both torch.ops.fastreg and the Python module call them.
#pragma once

#include "ops/epilogue.h"

namespace fastreg::ops {

Tensor dropout(const Tensor& x, const MaybeTensor& bias, const MaybeTensor& residual,
               FASTREG_EPILOGUE_PARAMETERS, MaybeGenerator generator);

// Eager mode only: a schema that returns its mutated input does not compile.
Tensor dropout_(const Tensor& x, const MaybeTensor& bias, const MaybeTensor& residual,
                FASTREG_EPILOGUE_PARAMETERS, MaybeGenerator generator);

std::tuple<Tensor, Tensor> dropout_with_mask(const Tensor& x, at::IntArrayRef dim_order, double p,
                                             MaybeGenerator generator);

Tensor apply_mask(const Tensor& x, const MaybeTensor& mask, c10::SymIntArrayRef shape,
                  at::IntArrayRef dim_order, double p);

// In training, statistics are pooled over the `ranks` of the process group named `group`, if any.
Tensor batch_norm(const Tensor& x, const MaybeTensor& running_mean, const MaybeTensor& running_var,
                  const MaybeTensor& batches, const MaybeTensor& weight, const MaybeTensor& bias,
                  const MaybeTensor& residual, bool training, std::optional<double> momentum,
                  double eps, FASTREG_EPILOGUE_PARAMETERS, MaybeGenerator generator,
                  std::string_view group, int64_t ranks);

Tensor augment(const Tensor& images, const Tensor& table, const Tensor& noise_key,
               const Tensor& normal, at::IntArrayRef size, at::ScalarType dtype);

}  // namespace fastreg::ops
