"""The autograd node behaves as torch's own do."""

import weakref

import pytest
import torch
from torch.autograd import forward_ad

import fastreg
from tests.support import Forgets, generator, leaf

pytestmark = pytest.mark.usefixtures("one_backend")


def dropout(x, p=0.5):
    return fastreg.dropout(x, p, activation="silu", generator=generator(1))


def batch_norm(x, p=0.5):
    return fastreg.batch_norm(x, None, None, training=True, dropout=p, generator=generator(1))


ops = pytest.mark.parametrize("op", [dropout, batch_norm])


@ops
def test_a_backward_pass_frees_what_was_saved(op):
    x = leaf(torch.randn(4, 3)) * 2
    y, saved = op(x), weakref.ref(x)
    del x
    y.sum().backward(retain_graph=True)
    assert saved() is not None
    y.sum().backward()
    assert saved() is None
    with pytest.raises(RuntimeError, match="second time"):
        y.sum().backward()


@ops
def test_an_input_changed_since_is_noticed(op):
    x = leaf(torch.randn(4, 3)) * 2
    y = op(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.sum().backward()


@ops
def test_no_gradient_in_gives_none_out(op):
    x = leaf(torch.randn(4, 3))
    Forgets.apply(op(x)).sum().backward()
    assert x.grad is None


@ops
@pytest.mark.skipif(
    not hasattr(torch.autograd.graph, "node_creation_hook"), reason="from torch 2.14 on"
)
def test_creation_hooks_see_it(op):
    x, seen = leaf(torch.randn(4, 3)), []
    with torch.autograd.graph.node_creation_hook(seen.append):
        y = op(x)
    assert seen.count(y.grad_fn) == 1


@ops
def test_compiled_autograd_tells_options_apart(op):
    torch.compiler.reset()
    x, grad = leaf(torch.randn(40, 3)), torch.randn(40, 3)
    for p in 0.5, 0.25, 0.0, 0.5:
        y, x.grad = op(x, p), None
        (expected,) = torch.autograd.grad(y, x, grad, retain_graph=True)
        with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
            y.backward(grad)
        assert torch.equal(x.grad, expected)


def test_a_tangent_is_not_lost_silently():
    x = leaf(torch.randn(4))
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
        torch.ops.fastreg.dropout_with_mask(forward_ad.make_dual(x, x), [0], 0.5, None)


@pytest.mark.parametrize("create_graph", [False, True])
@pytest.mark.parametrize("which", range(3))
def test_one_gradient_of_several_that_could_be_asked_for(which, create_graph):
    inputs = x, bias, residual = [leaf(torch.randn(shape)) for shape in ((4, 3), 3, (4, 3))]
    options = {"bias": bias, "residual": residual, "activation": "silu"}
    grad = torch.randn(4, 3)
    for y in (
        fastreg.dropout(x, **options),
        fastreg.batch_norm(x, None, None, training=True, **options),
    ):
        expected = torch.autograd.grad(y, inputs, grad, retain_graph=True)[which]
        (found,) = torch.autograd.grad(y, inputs[which], grad, create_graph=create_graph)
        torch.testing.assert_close(found, expected)
