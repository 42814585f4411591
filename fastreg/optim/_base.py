"""What the optimizers share: the step, scaling, clipping, hooks and loading."""

import math
import weakref
from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import optimizer as _optimizer
from torch.optim.optimizer import ParamsT

from fastreg._kernels import load
from fastreg.optim._clipping import LIMIT, find_zero_optimizer, gradients, read_limit, total_norm
from fastreg.optim._options import Group, check_flags
from fastreg.optim._regrouping import MOVES, Moves, regroup
from fastreg.optim._rule import Rule
from fastreg.optim._scaling import Scaling
from fastreg.optim._shards import Pending, step_shards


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
    if load.extension and any(param.is_cuda for group in groups for param in group["params"]):
        load.has_gpu_kernels()


class MultiTensorOptimizer(torch.optim.Optimizer):
    """Steps all parameters in one pass. A subclass gives the rule, and derives from torch's too."""

    _rule: ClassVar[Rule]
    # What holds all parameters, if this optimizer has only one rank's share of them.
    _whole: "weakref.ref[torch.optim.Optimizer] | None" = None
    grad_norm: Tensor | None = None
    """Under `max_grad_norm`, the last step's norm before clipping, as a 0-d float64 tensor."""

    def __init__(
        self, params: ParamsT, defaults: dict[str, Any], max_grad_norm: float | None
    ) -> None:
        if max_grad_norm is not None:
            defaults[LIMIT] = max_grad_norm
        if whole := find_zero_optimizer():
            self._whole = weakref.ref(whole)
        self._check_options(defaults)
        self._moves: dict[int, Moves] = {}
        torch.optim.Optimizer.__init__(self, params, defaults)
        self._offer_to_unscale()

    def _check_options(self, group: Group) -> None:
        """For a new group: also the flags, which no schedule changes."""
        self._rule.read_options(group)
        check_flags(self._rule.op, group)
        read_limit(self._rule.op, [group])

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
            self._check_options(self.defaults | param_group)
            read_limit(self._rule.op, [*self.param_groups[:1], self.defaults | param_group])
        super().add_param_group(param_group)
        if MOVES in param_group:
            self._moves[len(self.param_groups) - 1] = param_group.pop(MOVES)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As torch's. Options that the checkpoint lacks keep their values."""
        rule = self._rule
        kind = rule.op.rpartition(".")[2]
        loaded: dict[str, Any] = {}

        def complete(_: torch.optim.Optimizer, checkpoint: dict[str, Any]) -> dict[str, Any]:
            groups = list(regroup(checkpoint["param_groups"], self.param_groups, self._moves))
            for k, (ours, saved) in enumerate(zip(self.param_groups, groups, strict=False)):
                if missing := [name for name in rule.own_options if name not in saved]:
                    raise ValueError(
                        f"{rule.op}: the checkpoint is not from an {kind} optimizer: "
                        f"its group {k} has no {' and no '.join(missing)}"
                    )
                groups[k] = {
                    name: ours[name] for name in (*self.defaults, LIMIT) if name in ours
                } | saved
                self._check_options(self.defaults | groups[k])
            read_limit(rule.op, groups)
            loaded.update(checkpoint, param_groups=groups)
            for param, state in _saved_state(loaded, self.param_groups):
                if not torch.nn.parameter.is_lazy(param):
                    rule.check_saved_state(param, state)
            return loaded

        def finish(_: torch.optim.Optimizer) -> None:
            groups = (group for group in self.param_groups for _ in group["params"])
            for group, (param, saved) in zip(
                groups, _saved_state(loaded, self.param_groups), strict=True
            ):
                # torch has cast these to the parameter's dtype, in which they would stall.
                for name in rule.float32_state(param, group):
                    if isinstance(saved.get(name), Tensor):
                        self.state[param][name] = saved[name].to(
                            param.device, torch.float32, copy=True
                        )
            if LIMIT in self.param_groups[0]:  # for groups that are added later
                self.defaults[LIMIT] = self.param_groups[0][LIMIT]

        # As hooks, these see what the user's own pre-hooks made of the checkpoint.
        with (
            self.register_load_state_dict_pre_hook(complete),
            self.register_load_state_dict_post_hook(finish, prepend=True),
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
        ) and type(self).step is MultiTensorOptimizer.step:
            return self._observed_step() if closure is None else self._observed_step(closure)
        return self._step(closure)

    step.hooked = True  # type: ignore[attr-defined]  # so that torch does not wrap it

    def _step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        rule = self._rule
        groups = [(group["params"], rule.read_options(group)) for group in self.param_groups]
        differentiable = self.defaults["differentiable"]
        if load.gpu_choice is None and torch.cuda.is_initialized():
            _load_gpu_kernels(self.param_groups)
        scaling = self._scaling()

        if load.extension is None or differentiable:
            rest = [(p, o) for params, o in groups for p in params if p.grad is not None]
            self._check_pending(rest)
        else:
            kernel = getattr(load.extension, rule.kernel)
            rest = kernel(groups, self.state, scaling, self._check_pending)
            if rest:
                rest = step_shards(kernel, rest, self.state, scaling)
        if rest and not (scaling and scaling.skips()):
            with torch.set_grad_enabled(differentiable):
                self._step_in_pytorch(rest, scaling)
        return loss

    def _scaling(self) -> Scaling | None:
        grad_scale = getattr(self, "grad_scale", None)
        found_inf = getattr(self, "found_inf", None)
        limit = read_limit(self._rule.op, self.param_groups)
        self.grad_norm = None if limit is None else self._unscaled_norm(grad_scale)
        if grad_scale is None and found_inf is None and limit is None:
            return None
        return Scaling(
            grad_scale=grad_scale,
            # GradScaler passes 0 if there are no gradients.
            found_inf=found_inf if isinstance(found_inf, Tensor) else None,
            grad_norm=self.grad_norm,
            max_grad_norm=limit or math.inf,
        )

    def _unscaled_norm(self, grad_scale: Tensor | None) -> Tensor:
        whole = self._whole() if self._whole else None
        grads = gradients(self._rule.op, (whole or self).param_groups)
        with torch.set_grad_enabled(self.defaults["differentiable"]):
            norm = total_norm(grads)
            return norm if grad_scale is None else norm / grad_scale.to(norm.device).squeeze()

    def _check_pending(self, pending: Pending) -> None:
        """For the parameters that the kernels leave, before they step the others."""
        for param, _ in pending:
            if param.grad.layout != torch.strided and not self._rule.takes_sparse:
                raise RuntimeError(
                    f"{self._rule.op} does not support sparse gradients: consider SparseAdam"
                )
            self._rule.check_state(param, self.state.get(param, {}))

    def _step_in_pytorch(self, pending: Pending, scaling: Scaling | None) -> None:
        # All state is read first, as torch does: a parameter listed twice has two first steps.
        states = [dict(self.state.get(param, {})) for param, _ in pending]
        for (param, options), state in zip(pending, states, strict=True):
            if self._rule.required_state:  # but it counts both
                state.update(self.state.get(param, {}))
            grad = scaling.apply(param.grad) if scaling else param.grad
            entry = self.state[param]  # beforehand, since Ctrl-C can raise in a tensor's hash
            try:
                self._rule.reference(param, grad, state, options)
            finally:  # after Ctrl-C too, a weight that has moved has its momentum
                entry.update(state)
            if not entry:
                del self.state[param]

    _observed_step = torch.optim.Optimizer.profile_hook_step(_step)

    @torch._disable_dynamo
    def _step_outside_graph(self, closure: Callable[[], Any] | None) -> Any:
        return MultiTensorOptimizer.step(self, closure)
