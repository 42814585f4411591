"""One table of bad inputs. The kernels' ops and the reference raise the same error for each."""

import math
import re
from unittest import mock

import pytest
import torch
from torch import ones

import fastreg
from fastreg._kernels import load
from tests.support import generator, unchanged

NOT_FLOATING = "must be float32, float64, bfloat16 or float16, got torch"


def dropout(_, **arguments):
    return fastreg.dropout(**{"x": ones(2, 3)} | arguments)


def drop_path(_, **arguments):
    return fastreg.drop_path(**{"x": ones(2, 3), "p": 0.5} | arguments)


def dropout_with_mask(_, **arguments):
    return fastreg.dropout_with_mask(**{"x": ones(2, 3)} | arguments)


def apply_mask(_, **arguments):
    mask = fastreg.Mask.from_bool(ones(2, 3).bool(), (0, 1), 0.5)
    return fastreg.apply_mask(**{"x": ones(2, 3), "mask": mask} | arguments)


def batch_norm(norm, **arguments):
    state = {"running_mean": norm.running_mean, "running_var": norm.running_var}
    valid = {"x": ones(2, 3).cumsum(0), "training": True, "dropout": 0.5}
    return fastreg.batch_norm(**valid | state | arguments)


def attention(_, **arguments):
    valid = {"query": ones(2, 4, 3, 8), "key": ones(2, 4, 5, 8), "value": ones(2, 4, 5, 6)}
    options = {"dropout_p": 0.5, "generator": generator(1)}  # which keeps a GPU's call from torch
    return fastreg.scaled_dot_product_attention(**valid | options | arguments)


def module(norm, **buffers):
    return torch.func.functional_call(norm, buffers, ones(2, 3).cumsum(0))


# Each function's rows are the arguments that differ from a good call's, the error, and a part of
# its message. The arguments are made in the test, on its device.
TABLE = {
    dropout: [
        (lambda: {"p": -0.1}, ValueError, "p must be in [0, 1], got -0.1"),
        (lambda: {"p": math.nan}, ValueError, "p must be in [0, 1], got nan"),
        (lambda: {"x": ones(3).long()}, TypeError, "floating-point dtype, got torch.int64"),
        (lambda: {"x": [1.0]}, TypeError, "input must be a tensor, got list"),
        (lambda: {"bias": [1.0]}, TypeError, "bias must be a tensor, got list"),
        (lambda: {"bias": ones(2)}, RuntimeError, "bias must have shape [3], got [2]"),
        (lambda: {"bias": ones(3).long()}, TypeError, f"bias {NOT_FLOATING}.int64"),
        (lambda: {"bias": ones(3, device="meta")}, RuntimeError, "bias must be on"),
        (lambda: {"x": ones(()), "bias": ones(1)}, RuntimeError, "at least one dimension"),
        (lambda: {"residual": ones(4, 3)}, RuntimeError, "broadcast to the input's shape [2, 3]"),
        (lambda: {"residual": ones(3).cfloat()}, TypeError, f"residual {NOT_FLOATING}.complex64"),
        (lambda: {"residual": ones(2, 3).to_sparse()}, RuntimeError, "must be a strided tensor"),
        (lambda: {"activation": "tanh"}, ValueError, "matching torch.nn module, got 'tanh'"),
        (lambda: {"activation": "relu", "inplace": True}, ValueError, "cannot be combined"),
        (lambda: {"x": ones(3).expand(2, 3), "inplace": True}, RuntimeError, "expanded"),
    ],
    drop_path: [
        (lambda: {"p": 1.5}, ValueError, "p must be in [0, 1], got 1.5"),
        (lambda: {"x": ones(())}, ValueError, "needs an input with a batch dimension"),
        (lambda: {"residual": ones(2)}, RuntimeError, "drop_path: residual must broadcast"),
    ],
    dropout_with_mask: [
        (lambda: {"p": math.nan}, ValueError, "p must be in [0, 1], got nan"),
        (lambda: {"x": ones(3).bool()}, TypeError, "floating-point dtype, got torch.bool"),
    ],
    apply_mask: [
        (lambda: {"x": ones(3, 2)}, RuntimeError, "the mask's shape (2, 3), got (3, 2)"),
        (lambda: {"mask": ones(2, 3).bool()}, TypeError, "mask must be a fastreg.Mask"),
    ],
    batch_norm: [
        (lambda: {"x": ones(3)}, RuntimeError, "must have shape (N, C, ...), got [3]"),
        (lambda: {"x": ones(2, 3).long()}, TypeError, "got torch.int64"),
        (lambda: {"x": ones(1, 3)}, ValueError, "more than 1 value per channel"),
        (lambda: {"eps": 0.0}, ValueError, "eps must be positive in training, got 0"),
        (lambda: {"eps": -0.5, "training": False}, ValueError, "non-negative, got -0.5"),
        (lambda: {"weight": ones(4)}, RuntimeError, "weight must have shape [3], got [4]"),
        (lambda: {"weight": ones(3).int()}, TypeError, f"weight {NOT_FLOATING}.int32"),
        (lambda: {"bias": ones(3, device="meta")}, RuntimeError, "bias must be on"),
        (lambda: {"running_var": None}, ValueError, "must be given together"),
        (lambda: {"running_var": None, "training": False}, RuntimeError, "in evaluation mode"),
        (lambda: {"running_var": ones(2)}, RuntimeError, "running_var must have shape [3]"),
        (lambda: {"running_var": ones(3).requires_grad_()}, RuntimeError, "not differentiable"),
        (lambda: {"residual": ones(3, 3)}, RuntimeError, "residual must broadcast"),
        (lambda: {"dropout": 2}, ValueError, "dropout must be in [0, 1], got 2"),
        (lambda: {"drop_path": -1}, ValueError, "drop_path must be in [0, 1], got -1"),
        (lambda: {"activation": torch.nn.Tanh()}, ValueError, "activation must be"),
    ],
    attention: [
        (lambda: {"dropout_p": -0.5}, ValueError, "dropout_p must be in [0, 1], got -0.5"),
        (lambda: {"dropout_p": 1.5}, ValueError, "dropout_p must be in [0, 1], got 1.5"),
        (lambda: {"dropout_p": math.nan}, ValueError, "dropout_p must be in [0, 1], got nan"),
        (lambda: {"query": ones(3, 8).long()}, TypeError, "query must have a floating-point dtype"),
        (lambda: {"query": ones(8)}, RuntimeError, "query must have shape (..., length, size)"),
        (lambda: {"key": [1.0]}, TypeError, "key must be a tensor, got list"),
        (lambda: {"key": ones(5, 8).half()}, TypeError, "key must have dtype torch.float32"),
        (lambda: {"key": ones(5, 7)}, RuntimeError, "key must have the query's last size 8"),
        (lambda: {"key": ones(2, 5, 8)}, RuntimeError, "key must broadcast with [2, 4]"),
        (lambda: {"key": ones(3, 5, 8), "enable_gqa": True}, RuntimeError, "3 heads of key must"),
        (lambda: {"value": ones(6, 6)}, RuntimeError, "value must have one row for each of 5"),
        (lambda: {"value": ones(3, 1, 5, 6)}, RuntimeError, "value must broadcast with [2, 4]"),
        (lambda: {"value": ones(5, 6, device="meta")}, RuntimeError, "value must be on"),
        (lambda: {"attn_mask": ones(5, 3)}, RuntimeError, "the scores' shape [2, 4, 3, 5]"),
        (lambda: {"attn_mask": ones(3, 5).long()}, TypeError, "attn_mask must be bool, float32"),
        (lambda: {"attn_mask": ones(3, 5).double()}, TypeError, "got torch.float64"),
        (lambda: {"attn_mask": ones(3, 5), "is_causal": True}, RuntimeError, "cannot be combined"),
    ],
    module: [
        (lambda: {"num_batches_tracked": ones(()).int()}, TypeError, "got torch.int32"),
        (lambda: {"num_batches_tracked": ones(2).long()}, RuntimeError, "shape [], got [2]"),
    ],
}


@pytest.mark.parametrize(
    ("function", "arguments", "error", "message"),
    [
        pytest.param(function, *row, id=f"{function.__name__}-{number}")
        for function, rows in TABLE.items()
        for number, row in enumerate(rows)
    ],
)
def test_both_raise_the_same_and_change_nothing(function, arguments, error, message, one_backend):
    norm, raised = fastreg.nn.BatchNorm1d(3), []
    for extension in load.extension, None:
        with (
            mock.patch.object(load, "extension", extension),
            unchanged(*norm.buffers()),
            pytest.raises(error, match=re.escape(message)) as caught,
        ):
            function(norm, **arguments())
        raised.append((caught.type, str(caught.value)))
    assert raised[0] == raised[1]
