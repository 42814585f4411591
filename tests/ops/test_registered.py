"""torch.ops.fastreg, called directly."""

import inspect
import time

import pytest
import torch

import fastreg
from fastreg._kernels import load
from fastreg._ops.batch_norm import BATCH_NORM
from fastreg._ops.dropout import DROPOUT
from fastreg.reference._epilogue import Epilogue
from tests.support import in_form, leaf


def samples(dtype=torch.float32):
    """Valid arguments for every op, by name, with every optional input present."""
    x, other, grad = (in_form(torch.randn(4, 5, 5).to(dtype), "channels_last") for _ in range(3))
    order, generator = {"dim_order": [0, 2, 1]}, {"generator": None}
    drops = {"activation": "silu", "slope": 0.0, "p": 0.3, "path_p": 0.2, "scale_by_keep": True}
    mask, path = torch.randint(16, (13,), dtype=torch.uint8), torch.rand(4)
    draws = {"key": torch.tensor([1, 2]), "path": path}
    inputs = {"x": x, "weight": torch.randn(5), "bias": torch.randn(5), "residual": other}
    running = {
        "running_mean": torch.zeros(5),
        "running_var": torch.ones(5),
        "batches": torch.tensor(0),
    }
    rates = {"momentum": 0.1, "eps": 1e-5}
    dropout = {"x": x, "bias": inputs["bias"], "dim_order": [0, 1, 2], **drops}
    norm = inputs | order | drops
    backward = {"grad": grad, "mask": mask, "path": path}
    rows = torch.rand(6, 5, dtype=torch.float64) + 2
    saved = {"statistics": torch.rand(3, 5), "training": True, "eps": 1e-5, "wanted": [True] * 4}
    norm_backward = norm | backward | saved | {"group": "", "pooled": None, "bias_type": None}
    with_affine = {"statistics": torch.rand(5, 5), "bias": None, "bias_type": torch.float32}
    attention = {
        "query": torch.randn(2, 4, 3, 5).to(dtype).transpose(1, 2),
        "key": torch.randn(2, 1, 6, 5).to(dtype),
        "value": torch.randn(2, 1, 6, 5).to(dtype),
        "scale": 0.5,
    }
    scores = attention | {
        "mask": torch.randn(4, 6),
        "p": 0.3,
        "causal": False,
    }
    return {
        "scaled_dot_product_attention": attention
        | {"attn_mask": scores["mask"], "dropout_p": 0.3, "is_causal": False, "enable_gqa": True}
        | generator,
        "_scaled_dot_product_attention_forward": scores
        | {"dropout_key": draws["key"], "like_query": True, "for_backward": True},
        "_scaled_dot_product_attention_backward": scores
        | {"bits": torch.randint(64, (2, 3, 4, 1), dtype=torch.uint8)}
        | {"grad": torch.randn(2, 3, 4, 5).to(dtype), "wanted": [True] * 4},
        "dropout": dropout | {"residual": other} | generator,
        "dropout_with_mask": {"x": x, "p": 0.3} | order | generator,
        "apply_mask": {"x": x, "mask": mask, "shape": [4, 5, 5], "p": 0.3} | order,
        "batch_norm": norm
        | running
        | rates
        | {"training": True, "group": "", "ranks": 1}
        | generator,
        "_augment": {
            "images": torch.rand(4, 3, 5, 5),
            "table": torch.randn(4, 25) * 2,
            "noise_key": draws["key"],
            "normal": torch.ones(2, 3),
            "size": [4, 6],
            "dtype": dtype,
        },
        "_dropout_forward": dropout | {"residual": other, "for_backward": True} | draws,
        "_dropout_backward": dropout | backward | {"x_type": dtype, "bias_type": torch.float32},
        "_batch_norm_forward": norm
        | running
        | rates
        | draws
        | {"fixed_mean": None, "fixed_var": None, "pooled": rows, "for_backward": True}
        | {"with_affine": True},
        "_batch_norm_moments": {"x": x, "batches": running["batches"]} | order,
        "_batch_norm_backward": norm_backward | {"pooled": rows[:3]} | with_affine,
        "_batch_norm_sums": norm_backward,
    }


NAMES = list(samples())


def find(name):
    if "attention" in name and torch.get_default_device().type != "cpu":
        pytest.skip("only a CPU has kernels for attention")
    return getattr(torch.ops.fastreg, name).default


def test_every_op_has_a_sample():
    registered = {n[9:] for n in torch._C._dispatch_get_all_op_names() if n.startswith("fastreg::")}
    assert {name.removesuffix("_reference") for name in registered} == set(NAMES)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", NAMES)
def test_opcheck(name, dtype, one_backend):
    arguments = samples(dtype)[name]
    if not name.startswith("_"):
        for key in arguments.keys() & {
            "x",
            "weight",
            "bias",
            "residual",
            "query",
            "value",
            "attn_mask",
        }:
            arguments[key] = leaf(arguments[key])
    ordered = [arguments[argument.name] for argument in find(name)._schema.arguments]
    results = torch.library.opcheck(find(name), ordered)
    assert set(results.values()) == {"SUCCESS"}


def spoiled(value):
    """Wrong values of an argument, and unusual ones."""
    if isinstance(value, torch.Tensor):
        freed = value.clone()
        freed.untyped_storage().resize_(0)
        flat = value.flatten()
        yield from (
            None,
            flat[:1],
            flat[:0],
            flat[0],
            flat[:1].expand(value.shape or 2),
            value[None],
        )
        yield from (value.to(t) for t in (torch.int8, torch.half, torch.double, torch.complex64))
        yield from (value.to("meta"), value.to_sparse(), in_form(value, "gapped"), freed)
    elif isinstance(value, list):
        yield from ([], value[:1], value * 2, value[::-1])
        if not isinstance(value[0], bool):
            yield from ([0, 0, 1], [0, 1, 3], [-1, 0, 1], [0, 1, 2**40], [2**40, 2], [0, 3])
    elif isinstance(value, bool):
        yield not value
    elif isinstance(value, float):
        yield from (0.0, 1.0, -1.0, 1e300, float("nan"))
    elif isinstance(value, torch.dtype):
        yield from (None, torch.int8, torch.half, torch.double, torch.complex64)
    elif isinstance(value, str):
        yield from ("", "none", "relu")
    else:
        yield from (torch.ones(2), torch.ones(5))


@pytest.mark.parametrize("name", NAMES)
def test_no_argument_crashes(name, kernels):
    """Under AddressSanitizer this also shows that none leads out of bounds."""
    outcomes = set()
    for key, value in samples()[name].items():
        for bad in spoiled(value):
            try:
                find(name)(**samples()[name] | {key: bad})
                outcomes.add("ran")
            except (RuntimeError, TypeError, ValueError):
                outcomes.add("refused")
    assert outcomes == {"ran", "refused"}


@pytest.mark.parametrize(
    ("name", "key"),
    [
        (name, key)
        for name, arguments in samples().items()
        for key, value in arguments.items()
        if isinstance(value, torch.Tensor) and key not in ("x", "grad", "images", "query")
    ],
)
def test_a_wrong_shape_dtype_or_device_is_refused(name, key, one_backend):
    arguments = samples()[name]
    value = arguments[key]
    for bad in value.flatten()[:1].repeat(3), value.to(torch.int16), value.to("meta"):
        with pytest.raises((RuntimeError, TypeError), match="must"):
            find(name)(**arguments | {key: bad})


@pytest.mark.parametrize("op", [DROPOUT, BATCH_NORM], ids=lambda op: op.name)
def test_a_reference_has_its_ops_arguments(op):
    parameters = inspect.signature(op.reference).parameters.values()
    own = {p.name: p.default for p in parameters if p.default is not p.empty}
    found = {"x": None} | own | Epilogue._field_defaults | {"dim_order": []}
    assert list(found.items()) == list(op.defaults().items())


def test_an_eager_call_binds_as_a_python_function_does(one_backend):
    x, call = torch.randn(2, 3), load.extension.dropout
    backwards = {"p": 0.0, "".join(["dim_", "order"]): [0, 1], "residual": x, "x": x}
    assert torch.equal(call(**backwards), 2 * x)
    assert torch.equal(call(x, None, x, None, [0, 1]), 2 * x)
    for arguments, keywords, message in (
        ((), {}, "needs the argument x"),
        ((x,), {"x": x}, "unexpected argument x"),
        ((x,), {"rate": 1}, "unexpected argument rate"),
        ((x,) * 11, {}, "takes 10 arguments, got 11"),
    ):
        with pytest.raises(TypeError, match=message):
            call(*arguments, **keywords)


def test_two_threads_take_part(threads, cpu_kernels):
    """Counts CPU time, not speed: a build without threads spends all of it in this one."""
    threads(2)
    x = torch.ones(64, 16, 32, 32)
    weight = torch.nn.Parameter(x.clone())
    weight.grad, optimizer = x, fastreg.optim.SGD([weight])
    calls = [lambda: fastreg.dropout(x), lambda: fastreg.batch_norm(x, None, None, training=True)]
    for call in *calls, optimizer.step:
        time.sleep(0.3)  # until idle workers stop spinning
        process, thread = time.process_time(), time.thread_time()
        while time.thread_time() < thread + 0.1:
            call()
        own = time.thread_time() - thread
        assert time.process_time() - process - own > 0.1 * own


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"eps": "small"}, "eps must be of type float, got str"),
        ({"momentum": [0.1]}, "momentum must be of type float, got list"),
        ({"generator": 3}, "generator must be of type Generator, got int"),
    ],
)
def test_an_eager_call_names_an_argument_of_the_wrong_type(options, message, one_backend):
    with pytest.raises(TypeError, match=f"fastreg.batch_norm: {message}"):
        fastreg.batch_norm(torch.ones(2, 3), None, None, training=True, **options)
