"""What the optimizers share: checks, state, scaling, hooks and loading."""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.optim import optimizer as _optimizer
from torch.optim.optimizer import ParamsT

from fastreg._kernels import load
from fastreg.optim._options import Group, check_flags
from fastreg.optim._regrouping import MOVES, Moves, regroup
from fastreg.optim._scaling import Scaling
from fastreg.optim._shards import Pending, step_shards


class Rule(NamedTuple):
    """What sets one optimizer apart."""

    name: str
    read_options: Callable[[Group], Any]  # checks them too, since schedulers and users change them
    own_options: tuple[str, ...]  # a checkpoint without these is another kind of optimizer's
    moments: tuple[str, ...]  # the state that has the parameter's shape
    kernel: str  # a function of the extension
    reference: Callable[[Tensor, Tensor, dict[str, Any], Any], None]

    @property
    def op(self) -> str:
        return f"fastreg.optim.{self.name}"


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

    def __init__(self, params: ParamsT, defaults: dict[str, Any]) -> None:
        self._check_options(defaults)
        self._moves: dict[int, Moves] = {}
        torch.optim.Optimizer.__init__(self, params, defaults)
        self._offer_to_unscale()

    def _check_options(self, group: Group) -> None:
        """For a new group: also the flags, which no schedule changes."""
        self._rule.read_options(group)
        check_flags(self._rule.op, group)

    def _check_state(self, param: Tensor, state: dict[str, Any], error: type[Exception]) -> None:
        for name in (*self._rule.moments, "compensation"):
            value = state.get(name)
            if value is None:
                continue
            if not isinstance(value, Tensor):
                kind = type(value).__name__
                raise TypeError(f"{self._rule.op}: {name} must be a tensor, got {kind}")
            if value.shape != param.shape:
                raise error(
                    f"{self._rule.op}: {name} must have shape {list(param.shape)}, "
                    f"got {list(value.shape)}"
                )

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
        super().add_param_group(param_group)
        if MOVES in param_group:
            self._moves[len(self.param_groups) - 1] = param_group.pop(MOVES)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As torch's. Options that the checkpoint lacks keep their values."""
        rule = self._rule
        loaded: dict[str, Any] = {}

        def complete(_: torch.optim.Optimizer, checkpoint: dict[str, Any]) -> dict[str, Any]:
            groups = list(regroup(checkpoint["param_groups"], self.param_groups, self._moves))
            for k, (ours, saved) in enumerate(zip(self.param_groups, groups, strict=False)):
                if missing := [name for name in rule.own_options if name not in saved]:
                    raise ValueError(
                        f"{rule.op}: the checkpoint is not from an {rule.name} optimizer: "
                        f"its group {k} has no {' and no '.join(missing)}"
                    )
                groups[k] = {name: ours[name] for name in self.defaults if name in ours} | saved
                self._check_options(self.defaults | groups[k])
            loaded.update(checkpoint, param_groups=groups)
            for param, state in _saved_state(loaded, self.param_groups):
                if not torch.nn.parameter.is_lazy(param):
                    self._check_state(param, state, ValueError)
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
        if grad_scale is None and found_inf is None:
            return None
        if not isinstance(found_inf, Tensor):  # GradScaler passes 0 if there are no gradients
            found_inf = None
        return Scaling(grad_scale=grad_scale, found_inf=found_inf)

    def _check_pending(self, pending: Pending) -> None:
        """For the parameters that the kernels leave, before they step the others."""
        for param, _ in pending:
            self._check_state(param, self.state.get(param, {}), RuntimeError)

    def _step_in_pytorch(self, pending: Pending, scaling: Scaling | None) -> None:
        # All state is read first, as torch does: a parameter listed twice has two first steps.
        states = [dict(self.state.get(param, {})) for param, _ in pending]
        for (param, options), state in zip(pending, states, strict=True):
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
