#include "cpu/kernels.h"

using namespace fastreg::cpu;

const fastreg::Backend fastreg_backend{
    .dropout_forward = dropout_forward,
    .dropout_backward = dropout_backward,
    .batch_norm_forward = batch_norm_forward,
    .batch_norm_backward = batch_norm_backward,
    .sgd_step = sgd_step,
    .adamw_step = adamw_step,
    .grad_norm = grad_norm,
    .augment = augment,
    .attention_forward = attention_forward,
    .attention_backward = attention_backward,
    .reads_gaps = true,
};
