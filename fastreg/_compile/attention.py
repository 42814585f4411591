"""Calls of attention that torch would run without its tiled kernel, and what takes their place."""

import inspect
import operator
from collections.abc import Callable, Iterator
from functools import cache
from types import FunctionType
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node, map_arg
from torch.nn import functional

from fastreg._compile.calls import bind, example, full_name
from fastreg._compile.effects import Effects, is_plain, untrusted_call
from fastreg._ops.attention import ATTENTION

_MULTI_HEAD = functional.multi_head_attention_forward


class Attention(NamedTuple):
    node: Node
    arguments: dict[str, Any]
    reason: str | None  # why it is left as it was

    @property
    def draws(self) -> bool:
        return bool(self.arguments.get("training", True) and self.arguments["dropout_p"] > 0)

    def replace(self, traceable: bool) -> None:
        node = self.node
        if node.target is not _MULTI_HEAD:
            node.target = ATTENTION.registered if traceable else ATTENTION.run
            node.args = ATTENTION.in_order(**self.arguments)
            node.kwargs = {}
            return
        # A call that wants the weights goes by the mask, and ignores the hint that it is causal.
        is_causal = self.arguments["is_causal"] and not self.arguments["need_weights"]
        node.target = _multi_head_attention(traceable)
        node.args = ()
        node.kwargs = self.arguments | {"need_weights": False, "is_causal": is_causal}


def attention_calls(graph: Graph) -> Iterator[Attention]:
    """Every call of attention, each with a reason unless the fused op is to run it."""
    effects = cache(lambda: Effects(graph))  # most graphs have no attention
    for node in graph.nodes:
        if node.target is _MULTI_HEAD:
            parameters = inspect.signature(_MULTI_HEAD).parameters
            defaults = {name: p.default for name, p in parameters.items()}
        elif node.target is functional.scaled_dot_product_attention:
            defaults = ATTENTION.defaults()
        else:
            continue
        arguments = bind(node, " ".join(defaults), **defaults)
        if arguments is None or isinstance(arguments["dropout_p"], Node):
            yield Attention(node, {}, "no fused op takes this form")
        else:
            call = Attention(node, arguments, None)
            yield call._replace(reason=_doubt(call) or _overwritten(call, effects()))


def _doubt(call: Attention) -> str | None:
    node = call.node
    if untrusted := untrusted_call(node.graph):
        return f"the graph calls {full_name(untrusted)}"
    tensors = [one for one in call.arguments.values() if isinstance(one, Node)]
    if not all(is_plain(example(one)) for one in tensors):
        return "a tensor is not a plain dense one"
    query = example(call.arguments["query"])
    if not query.is_cpu:
        return "fastreg's attention is for CPUs only"
    if not ATTENTION.serves(query):
        return f"there are no kernels for {query.dtype} on cpu"
    return _multi_head_doubt(call) if node.target is _MULTI_HEAD else _function_doubt(call)


def _multi_head_doubt(call: Attention) -> str | None:
    if not call.draws:
        return "it drops nothing"
    for user in call.node.users:
        index = user.args[1] if user.target is operator.getitem else None
        if index != 0 and (index != 1 or (user.users and call.arguments["need_weights"])):
            return "its weights are used"
    return None


def _function_doubt(call: Attention) -> str | None:
    values = map_arg(call.arguments, example)
    query, mask = values["query"], values["attn_mask"]
    learns_mask = mask is not None and mask.requires_grad and example(call.node).requires_grad
    odd_shape = query.dim() != 4 or query.size(-1) != values["value"].size(-1)
    if not (call.draws or learns_mask or odd_shape):
        return "torch's own tiled kernel takes it"
    try:
        with query.fake_mode, torch.no_grad():
            ATTENTION.registered(**values)
    except (RuntimeError, TypeError, ValueError) as error:
        return str(error).splitlines()[0]
    return None


def _overwritten(call: Attention, effects: Effects) -> str | None:
    """The fused op saves its inputs themselves, where torch saves what it has made of them."""
    saved = ["query", "key", "value", "attn_mask"]
    if call.node.target is _MULTI_HEAD:
        saved = ["static_k", "static_v", "key_padding_mask", "attn_mask"]
    if any(effects.is_written_after(call.arguments[name], call.node) for name in saved):
        return "an input that the backward pass would need is overwritten"
    return None


def _multi_head_attention(traceable: bool) -> Callable[..., Any]:
    """torch's own function, which finds the fused op under the name of torch's attention."""
    scope = vars(functional) | {
        "__name__": __name__,
        "scaled_dot_product_attention": ATTENTION.registered if traceable else ATTENTION.run,
    }
    function = FunctionType(_MULTI_HEAD.__code__, scope, argdefs=_MULTI_HEAD.__defaults__)
    scope[_MULTI_HEAD.__name__] = function  # which it hands to a torch function mode
    return function
