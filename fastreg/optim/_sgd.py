"""The optimizer."""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor
from torch.optim import optimizer as _optimizer
from torch.optim.optimizer import ParamsT

from fastreg._kernels import load
from fastreg.optim._options import check_options, read_options
from fastreg.optim._regrouping import MOVES, Moves, regroup
from fastreg.optim._shards import step_shards
from fastreg.reference._sgd import SgdOptions, check_state, sgd_step


def _saved_state(
    checkpoint: dict[str, Any], groups: list[dict[str, Any]]
) -> Iterator[tuple[Tensor, dict[str, Any]]]:
    """Each parameter, with its state in the checkpoint. torch refuses groups of other sizes."""
    saved = checkpoint["param_groups"]
    if [len(group["params"]) for group in saved] == [len(group["params"]) for group in groups]:
        keys = chain.from_iterable(group["params"] for group in saved)
        params = chain.from_iterable(group["params"] for group in groups)
        for key, param in zip(keys, params, strict=True):
            yield param, checkpoint["state"].get(key, {})


def _load_gpu_kernels(groups: list[dict[str, Any]]) -> None:
    if any(param.is_cuda for group in groups for param in group["params"]):
        load.has_gpu_kernels()


class SGD(torch.optim.SGD):
    """`torch.optim.SGD` with more regularizers, as one pass over all parameters.

    Args:
        foreach: Ignored.
        fused: Unscale and skip for `GradScaler` inside the step, which then waits for no GPU.
            The step is one pass either way.
        decoupled_weight_decay: Shrink weights by `lr * weight_decay`, outside the momentum.
        l1: The strength of an L1 penalty: as if `l1 * w.abs().sum()` were added to the loss.
        l1_mode: "penalty", or "proximal" to soft-threshold by `lr * l1` after the step instead,
            which gives exact zeros.
        max_norm: After the step, `p.renorm_(2, 0, max_norm)` if p has two or more dimensions.
        kahan: Keep what rounding takes from a 16-bit parameter, and add it to the next step.
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float | Tensor = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
        differentiable: bool = False,
        decoupled_weight_decay: bool = False,
        l1: float = 0.0,
        l1_mode: str = "penalty",
        max_norm: float | None = None,
        kahan: bool = True,
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "maximize": maximize,
            "foreach": None,
            "fused": fused,
            "differentiable": differentiable,
            "decoupled_weight_decay": decoupled_weight_decay,
            "l1": l1,
            "l1_mode": l1_mode,
            "max_norm": max_norm,
            "kahan": kahan,
        }
        check_options(defaults)
        if nesterov and (momentum <= 0 or dampening != 0):
            raise ValueError("Nesterov momentum requires a momentum and zero dampening")
        self._moves: dict[int, Moves] = {}
        torch.optim.Optimizer.__init__(self, params, defaults)
        self._offer_to_unscale()

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_moves": self._moves}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        vars(self).setdefault("_moves", {})
        self._offer_to_unscale()

    def _offer_to_unscale(self) -> None:
        """Only on request: hooks and trainers that clip would then see scaled gradients."""
        if self.defaults["fused"]:
            self._step_supports_amp_scaling = True

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if isinstance(param_group, dict):
            check_options(self.defaults | param_group)
        super().add_param_group(param_group)
        if MOVES in param_group:
            self._moves[len(self.param_groups) - 1] = param_group.pop(MOVES)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As torch's. Options that the checkpoint lacks keep their values."""
        loaded: dict[str, Any] = {}

        def complete(_: torch.optim.Optimizer, checkpoint: dict[str, Any]) -> dict[str, Any]:
            groups = list(regroup(checkpoint["param_groups"], self.param_groups, self._moves))
            for k, (ours, saved) in enumerate(zip(self.param_groups, groups, strict=False)):
                if missing := [name for name in ("momentum", "dampening") if name not in saved]:
                    raise ValueError(
                        "fastreg.optim.SGD: the checkpoint is not from an SGD optimizer: "
                        f"its group {k} has no {' and no '.join(missing)}"
                    )
                groups[k] = {name: ours[name] for name in self.defaults if name in ours} | saved
                check_options(self.defaults | groups[k])
            loaded.update(checkpoint, param_groups=groups)
            for param, state in _saved_state(loaded, self.param_groups):
                if not torch.nn.parameter.is_lazy(param):
                    check_state(param, state, error=ValueError)
            return loaded

        def restore_compensation(_: torch.optim.Optimizer) -> None:
            # torch has cast it to the parameter's dtype, in which it would stall.
            for param, state in _saved_state(loaded, self.param_groups):
                if (saved := state.get("compensation")) is not None:
                    self.state[param]["compensation"] = saved.to(
                        param.device, torch.float32, copy=True
                    )

        # As hooks, these see what the user's own pre-hooks made of the checkpoint.
        with (
            self.register_load_state_dict_pre_hook(complete),
            self.register_load_state_dict_post_hook(restore_compensation, prepend=True),
        ):
            super().load_state_dict(state_dict)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """As torch's, without the cost of a profiler range when no profiler runs."""
        if not set_to_none or torch.compiler.is_compiling() or torch.autograd._profiler_enabled():
            return super().zero_grad(set_to_none)
        for group in self.param_groups:
            for param in group["params"]:
                param.grad = None
        return None

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update every parameter that has a gradient, and return what `closure` returns."""
        if torch.compiler.is_dynamo_compiling():  # is_compiling() is true in all threads at once
            return self._step_outside_graph(closure)
        # torch's wrapper, which runs hooks inside a profiler range, costs more than a small step.
        # A subclass's own step() has been wrapped already.
        if (
            self._optimizer_step_pre_hooks
            or self._optimizer_step_post_hooks
            or _optimizer._global_optimizer_pre_hooks
            or _optimizer._global_optimizer_post_hooks
            or torch.autograd._profiler_enabled()
        ) and type(self).step is SGD.step:
            return self._observed_step() if closure is None else self._observed_step(closure)
        return self._step(closure)

    step.hooked = True  # type: ignore[attr-defined]  # so that torch does not wrap it

    def _step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        groups = [(group["params"], read_options(group)) for group in self.param_groups]
        grad_scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        if not isinstance(found_inf, Tensor):  # GradScaler passes 0 if there are no gradients
            found_inf = None

        differentiable = self.defaults["differentiable"]
        if load.extension is None or differentiable:
            rest = [(p, o) for params, o in groups for p in params if p.grad is not None]
        else:
            if load.gpu_choice is None and torch.cuda.is_initialized():
                _load_gpu_kernels(self.param_groups)
            rest = load.extension.sgd_step(groups, self.state, grad_scale, found_inf)
            if rest:
                rest = step_shards(rest, self.state, grad_scale, found_inf)
        if rest and not found_inf:
            with torch.set_grad_enabled(differentiable):
                self._step_in_pytorch(rest, grad_scale)
        return loss

    def _step_in_pytorch(
        self, params: list[tuple[Tensor, SgdOptions]], grad_scale: Tensor | None
    ) -> None:
        # All state is read first, as torch does: a parameter listed twice has two first steps.
        states = [dict(self.state.get(param, {})) for param, _ in params]
        for (param, _), state in zip(params, states, strict=True):
            check_state(param, state)
        for (param, options), state in zip(params, states, strict=True):
            assert param.grad is not None
            if grad_scale is not None:
                param.grad.mul_(grad_scale.double().reciprocal().float().squeeze())
            entry = self.state[param]  # beforehand, since Ctrl-C can raise in a tensor's hash
            try:
                sgd_step(param, param.grad, state, options)
            finally:  # after Ctrl-C too, a weight that has moved has its momentum
                entry.update(state)
            if not entry:
                del self.state[param]

    _observed_step = torch.optim.Optimizer.profile_hook_step(_step)

    @torch._disable_dynamo
    def _step_outside_graph(self, closure: Callable[[], Any] | None) -> Any:
        return SGD.step(self, closure)
