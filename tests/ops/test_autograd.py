"""Gradient checks in float64, and the transforms that need more than a first backward pass."""

import os

import pytest
import torch
from torch.autograd import forward_ad, gradcheck, gradgradcheck
from torch.nn import functional

import fastreg
from tests.support import all_activations, generator, in_form, leaf

pytestmark = pytest.mark.usefixtures("backend")


def doubles(*shapes):
    return [leaf(torch.randn(shape, dtype=torch.float64) * 2) for shape in shapes]


def check_twice(function, inputs):
    # Triton's interpreter takes a tenth of a second for each call: it checks a random direction.
    interpreted = os.environ.get("TRITON_INTERPRET") == "1"
    assert gradcheck(function, inputs, check_batched_grad=True, fast_mode=interpreted)
    assert gradgradcheck(function, inputs, fast_mode=True)
    # gradgradcheck only shows that the differentiable backward agrees with itself.
    y = function(*inputs)
    grad = torch.randn_like(y)
    torch.testing.assert_close(
        torch.autograd.grad(y, inputs, grad, create_graph=True),
        torch.autograd.grad(y, inputs, grad),
    )


@all_activations
@pytest.mark.parametrize("p", [0, 0.4])
def test_dropout(activation, p):
    def function(x, bias, residual):
        return fastreg.dropout(
            x, p, bias=bias, activation=activation, residual=residual, generator=generator(1)
        )

    check_twice(function, doubles((3, 5), 5, (3, 5)))


def test_drop_path_and_apply_mask():
    x, residual = doubles((6, 3), (6, 3))
    mask = fastreg.dropout_with_mask(x.T.contiguous().T)[1]
    check_twice(lambda x: fastreg.apply_mask(x, mask), [x])
    check_twice(lambda x: fastreg.dropout_with_mask(x, generator=generator(1))[0], [x])
    check_twice(lambda x: fastreg.dropout(x * 1, inplace=True, generator=generator(1)), [x])
    check_twice(
        lambda x, r: fastreg.drop_path(x, 0.5, residual=r, generator=generator(1)), [x, residual]
    )


@all_activations
@pytest.mark.parametrize("mode", ["train", "eval", "residual", "everything"])
def test_batch_norm(activation, mode):
    mean, variance = torch.randn(2).double(), torch.rand(2).double() + 0.5
    drops = {"dropout": 0.3, "drop_path": 0.3} if mode == "everything" else {}

    def function(x, weight, bias, residual=None):
        return fastreg.batch_norm(
            in_form(x, "channels_last" if drops else "contiguous"),
            mean.clone(), variance.clone(), weight, bias, mode != "eval",
            residual=residual, activation=activation, generator=generator(1), **drops,
        )  # fmt: skip

    check_twice(function, doubles((4, 2, 2), 2, 2, (4, 2, 2))[: 3 if mode == "train" else 4])


@pytest.mark.parametrize("activation", ["relu", "silu"])
def test_inputs_computed_from_each_other(activation):
    def function(r, weight):
        x = r.sin() * weight
        return fastreg.batch_norm(
            x, None, None, weight, weight, True, residual=r, activation=activation
        )

    check_twice(function, doubles((5, 3), 3))


@pytest.mark.parametrize("training", [True, False])
def test_torch_func_and_forward_mode(training):
    xs, weight = torch.randn(3, 6, 4).double(), torch.randn(4).double()
    results = []
    for op in fastreg.batch_norm, functional.batch_norm:
        running = torch.zeros(4).double(), torch.ones(4).double()

        def loss(x, running=running, op=op):
            return op(x, *running, weight, None, training).pow(3).sum()

        found = [torch.func.grad(loss)(xs[0]), *running]
        stateless = (None, None) if training else running
        found.append(torch.vmap(torch.func.grad(loss), (0, None))(xs, stateless))
        with forward_ad.dual_level():
            found.append(forward_ad.unpack_dual(loss(forward_ad.make_dual(xs[0], xs[1]))).tangent)
        results.append(found)
    torch.testing.assert_close(*results)


def test_vmap_of_dropout():
    x = torch.ones(4, 200)
    assert len(torch.vmap(fastreg.dropout, randomness="different")(x).unique(dim=0)) == 4
    assert len(torch.vmap(fastreg.dropout, randomness="same")(x).unique(dim=0)) == 1


def test_vmap_over_an_eager_backward():
    (x,) = doubles((4, 3))
    y = fastreg.dropout(fastreg.batch_norm(x, None, None, training=True, activation="gelu"), 0.2)
    grads = torch.randn(5, 4, 3).double()

    def pull(grad):
        return torch.autograd.grad(y, x, grad, retain_graph=True)[0]

    torch.testing.assert_close(torch.vmap(pull)(grads), torch.stack([pull(g) for g in grads]))
