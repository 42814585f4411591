// A step's tensors and their settings as a table, for fastreg/_kernels/triton/tensor_table.py.
#pragma once

#include <torch/csrc/utils/pybind.h>

#include <bit>

#include "common/adamw.h"
#include "common/backend.h"
#include "common/sgd.h"

namespace fastreg::ops {

// One row of 64-bit words for each tensor. Python finds the columns by their names.
class WordTable {
 public:
  void start_row() { ++rows_; }

  // An address, an integer, a flag, or a double's bits.
  template <class T>
  void add(const char* column, T value) {
    if (rows_ == 1) columns_.push_back(column);
    if constexpr (std::is_pointer_v<T>) {
      words_.push_back(reinterpret_cast<intptr_t>(value));
    } else if constexpr (std::is_same_v<T, double>) {
      words_.push_back(std::bit_cast<int64_t>(value));
    } else {
      words_.push_back(static_cast<int64_t>(value));
    }
  }

  // The names, and the words as bytes. The GIL must be held.
  pybind11::tuple to_python() const {
    const auto* const bytes = reinterpret_cast<const char*>(words_.data());
    return pybind11::make_tuple(columns_, pybind11::bytes(bytes, words_.size() * sizeof(int64_t)));
  }

 private:
  int64_t rows_ = 0;
  std::vector<const char*> columns_;
  std::vector<int64_t> words_;
};

inline void add_rule_columns(WordTable& table, const StepTensor& t, const Sgd::Options& o) {
  table.add("first_moment", t.moments[0]);
  table.add("first_step", t.first);
  table.add("momentum", o.momentum);
  table.add("dampening", o.dampening);
  table.add("nesterov", o.nesterov);
}

inline void add_rule_columns(WordTable& table, const StepTensor& t, const AdamW::Options& o) {
  table.add("first_moment", t.moments[0]);
  table.add("second_moment", t.moments[1]);
  table.add("largest_moment", t.moments[2]);
  table.add("step_count", t.step_count);
  table.add("beta1", o.beta1.value);
  table.add("stored_beta1", o.beta1.stored);
  table.add("beta2", o.beta2.value);
  table.add("stored_beta2", o.beta2.stored);
  table.add("eps", o.eps);
}

template <class Rule>
WordTable step_table(const OptimizerStep& a) {
  WordTable table;
  for (const StepTensor& t : a.tensors) {
    const typename Rule::Options& o = t.options_of<Rule>();
    table.start_row();
    table.add("numel", t.numel);
    table.add("row", t.row);
    table.add("dtype", t.param.dtype);
    table.add("param", t.param.data);
    table.add("grad", t.grad);
    table.add("compensation", t.compensation);
    table.add("lr", o.lr.value);
    table.add("stored_lr", o.lr.stored);
    table.add("weight_decay", o.weight_decay);
    table.add("l1", o.l1);
    table.add("max_norm", o.max_norm);
    table.add("maximize", o.maximize);
    table.add("decoupled", o.decoupled);
    table.add("proximal", o.proximal);
    add_rule_columns(table, t, o);
  }
  return table;
}

inline WordTable gradient_table(const GradNorm& a) {
  WordTable table;
  for (const Gradient& t : a.tensors) {
    table.start_row();
    table.add("numel", t.numel);
    table.add("dtype", t.array.dtype);
    table.add("grad", t.array.data);
  }
  return table;
}

}  // namespace fastreg::ops
