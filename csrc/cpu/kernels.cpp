#include "cpu/kernels.h"

using namespace fastreg::cpu;

const fastreg::Backend fastreg_backend{dropout_forward,     dropout_backward, batch_norm_forward,
                                       batch_norm_backward, sgd_step,         augment,
                                       /*reads_gaps=*/true};
