"""`schwann.torch.Trainer`."""

import itertools
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from types import BuiltinFunctionType, FunctionType, NoneType
from typing import Any

import torch
from torch.utils import _pytree as pytree

from schwann import _native
from schwann._native import Error
from schwann.torch._export import Arguments, as_arguments
from schwann.torch._objective import Captured, freed_axes, storage_type
from schwann.torch._optimizer import Settings, count_step, kind_of, steps_taken
from schwann.torch._ranks import Division, Shares, job, split, styles_of
from schwann.torch._segment import new_key, to_array, to_tensor
from schwann.torch._shared import Mirrored, Shared
from schwann.torch._signature import outline

# After so many compilations, something that changes with every step is likely to be the cause.
MANY_COMPILATIONS = 12
# The attributes of a layer that are watched for changes.
SETTINGS = (int, float, str, NoneType, FunctionType, BuiltinFunctionType)


@dataclass
class Variant:
    """The step for inputs of some shapes."""

    captured: Captured
    number: int
    trained: set[str]


class Trainer:
    """Trains a module that returns its loss. A step is one compiled graph: the forward pass, the gradients and the update.

    The `optimizer` gives the parameters and the settings, which are read in every step, so a scheduler works as usual. The
    module may also return a tuple that begins with the loss, or a mapping that has it as `loss`.

    `max_grad_norm` clips all gradients together. With `accumulation`, only every so many steps update, by the mean of their
    gradients. `checkpointing` computes most activations again rather than keep them. `seed` is that of dropout and of
    rounding; by default it comes from PyTorch's generator. The rest is as for `schwann.compile`.

    In a job that `mpiexec` or `srun` has started, each process is a rank, and all make the same calls. `tp_degree` ranks share each
    layer: those that `tp_plan` names, or by default all that gain from it. `pp_degree` is the number of stages, through which
    the `micro_batches` of a step follow one another. The ranks that are left each take their own batch, as `data_rank` says,
    and with `zero1` they divide the optimizer's state.
    """

    grad_norm: float | None
    """The length of the last step's gradients before they were clipped, if they were."""
    data_rank: int
    """Ranks that have the same must be given the same batches."""
    data_size: int
    """The number of different batches in each step."""

    def __init__(
        self,
        module: torch.nn.Module,
        example_inputs: object,
        *,
        optimizer: torch.optim.Optimizer,
        max_grad_norm: float | None = None,
        accumulation: int = 1,
        checkpointing: bool = False,
        seed: int | None = None,
        auto_cast: str | None = None,
        auto_cast_type: str | None = None,
        device: str | None = None,
        threads: int | None = None,
        tp_degree: int = 1,
        tp_plan: Mapping[str, str] | None = None,
        sequence_parallel: bool = False,
        pp_degree: int = 1,
        micro_batches: int = 1,
        zero1: bool = False,
    ) -> None:
        if not isinstance(module, torch.nn.Module):
            raise Error(f"expected an `nn.Module`, not a {type(module).__name__}")
        counts = {"accumulation": accumulation, "micro_batches": micro_batches}
        for name, count in (counts | {"tp_degree": tp_degree, "pp_degree": pp_degree}).items():
            if not isinstance(count, int) or count < 1:
                raise Error(f"`{name}` must be a positive int, not {count!r}")
        if accumulation > 1 and (micro_batches > 1 or pp_degree > 1):
            raise Error(
                "a pipeline and `micro_batches` take no `accumulation`; give larger batches and more `micro_batches`"
            )
        if (ranks := job().size) == 1 and tp_degree * pp_degree > 1:
            raise Error(
                f"each rank of a `Trainer` is a process; start this script with `mpiexec -n {tp_degree * pp_degree}`"
            )
        if max_grad_norm is not None and not max_grad_norm > 0:
            raise Error(f"`max_grad_norm` must be above 0, not {max_grad_norm!r}")
        # timm's LAMB clips by itself.
        limits = [max_grad_norm, optimizer.defaults["max_grad_norm"] if kind_of(optimizer) == "lamb" else None]
        self._clip = min((limit for limit in limits if limit is not None), default=None)
        self._module, self._optimizer, self._recomputes = module, optimizer, checkpointing
        self._accumulation, self._waiting, self.grad_norm = accumulation, 0, None
        options = {
            "auto_cast": auto_cast,
            "auto_cast_type": auto_cast_type,
            "device": device,
            "threads": threads or (torch.get_num_threads() if ranks == 1 else None),
        }
        division = Division(tp_degree, styles_of(module, tp_plan), sequence_parallel, pp_degree, zero1)
        self._core = _native.Trainer(int(new_key()) if seed is None else seed % 2**64, division, **options)
        (self.data_rank, self.data_size), self._micro_batches = self._core.data_place(), micro_batches
        self._shares = Shares(self._core, module) if self._core.keeps_copies() else None
        self._shared: dict[tuple[str, str | None], Shared] = {}
        self._variants: list[Variant] = []
        self._examples: list[Arguments] = []
        # Parameters that have the same group and have taken as many steps, with their names.
        self._cohorts: list[tuple[int, dict[str, torch.Tensor]]] = []
        self._arrangement: object = None
        self._accumulating: set[str] = set()
        self._compilations = 0
        self._variant_for(split(as_arguments(example_inputs, None), micro_batches)[0])

    def step(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Trains on one batch, which the module is called with, and returns the loss: the mean over all ranks and micro-batches.

        If that is not finite, it raises `schwann.Error` and changes no parameter. Other threads must leave the module alone
        meanwhile.
        """
        parts = split((args, kwargs), self._micro_batches)
        variant, leaves = self._variant_for(parts[0])
        if self._waiting and variant.trained != self._accumulating:
            raise Error("the batches of one update reach different parameters; accumulate only those that are alike")
        if not self._is_in_step(variant):
            self._arrangement = None
            variant, leaves = self._variant_for(parts[0])
        captured, weight = variant.captured, 1 / (self._accumulation * len(parts) * self.data_size)
        for name, tensor in captured.variables.items():
            self._share(variant, name, None, tensor, storage_type(tensor))
        settings = self._prepare_update(variant) if self._waiting + 1 == self._accumulation else None
        batches = [
            ([to_array(leaf) for leaf in itertools.compress(own, captured.is_passed)], weight)
            for own in [leaves, *(captured.signature.leaves(*part) for part in parts[1:])]
        ]
        if self._shares:
            self._shares.agree((sorted(variant.trained), settings, len(batches)))
        losses, self.grad_norm = self._core.step(variant.number, batches, settings)
        self._waiting, self._accumulating = (self._waiting + 1) % self._accumulation, variant.trained
        for name in [] if self._shares else captured.variables:
            self._shared[name, None].write_back()
        torch.autograd.graph.increment_version([shared.memory for shared in self._shared.values()])
        if settings is not None:
            self._count_update(variant, settings)
        return torch.stack([to_tensor(loss) for loss in losses]).mean(0)

    def sync(self) -> None:
        """Makes the module and the optimizer hold all that the steps have done. Call it before using or saving them.

        All ranks must call it, and each then has the whole of both.
        """
        if self._shares:
            self._shares.gather(self._optimizer)
        for shared in self._shared.values():
            if shared.is_current(shared.tensor):
                shared.write_back()

    def _share(self, variant: Variant, name: str, moment: str | None, tensor: torch.Tensor, dtype: torch.dtype) -> None:
        shared = self._shared.get((name, moment))
        if self._shares:
            self._shares.load(variant.number, name, moment, tensor, dtype)
        elif shared is None or not shared.is_current(tensor):
            shared = (Shared if moment else Mirrored)(tensor, dtype)
            self._core.share(name, moment, to_array(shared.memory))
            self._shared[name, moment] = shared

    def _is_in_step(self, variant: Variant) -> bool:
        """Whether those of each cohort that `variant` trains have taken as many steps. Other variants may train others."""
        groups = self._optimizer.param_groups
        counts = (
            {
                steps_taken(self._optimizer, groups[place], own)
                for name, own in cohort.items()
                if name in variant.trained
            }
            for place, cohort in self._cohorts
        )
        return all(len(own) < 2 for own in counts)

    def _prepare_update(self, variant: Variant) -> list[Settings]:
        optimizer, found = self._optimizer, []
        for place, parameters in self._cohorts:
            group = optimizer.param_groups[place]
            trained = {name: parameter for name, parameter in parameters.items() if name in variant.trained}
            taken = max((steps_taken(optimizer, group, parameter) for parameter in trained.values()), default=0)
            found.append(settings := Settings.of(optimizer, group, taken + 1))
            for (name, parameter), moment in itertools.product(trained.items(), settings.moments):
                own = optimizer.state.get(parameter, {}).get(moment)
                # The optimizer gets a new one only when the step has been taken.
                if own is None and self._shares:
                    self._core.forget(name, moment)
                else:
                    self._share(
                        variant,
                        name,
                        moment,
                        torch.zeros_like(parameter) if own is None else own,
                        moment_type(parameter),
                    )
        return found

    def _count_update(self, variant: Variant, settings: list[Settings]) -> None:
        optimizer = self._optimizer
        for (place, parameters), own in zip(self._cohorts, settings, strict=True):
            trained = {name: parameter for name, parameter in parameters.items() if name in variant.trained}
            for (name, parameter), moment in itertools.product(trained.items(), own.moments):
                left = self._shares and self._shares.leave(name, moment, parameter, moment_type(parameter))
                optimizer.state[parameter][moment] = self._shared[name, moment].tensor if left is None else left
            count_step(optimizer, optimizer.param_groups[place], list(trained.values()), own.step)
        if self._shares:
            self._shares.ahead |= variant.trained
        # A scheduler warns unless it has seen the optimizer step.
        vars(optimizer)["_opt_called"] = True

    def _variant_for(self, arguments: Arguments) -> tuple[Variant, list[Any]]:
        """Also the leaves of the arguments."""
        self._follow_changes()
        found = next(filter(None, (fitted(variant, arguments) for variant in self._variants)), None)
        if found:
            return found
        example: Arguments = pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), arguments)
        alike = [other for other in self._examples if kinds(other) == kinds(example)]
        self._examples.append(example)
        if alike:
            found = fitted(self._add(Captured(self._module, example, freed_axes(example, alike))), arguments)
        if not found:
            variant = self._add(Captured(self._module, example, None))
            found = variant, variant.captured.signature.leaves(*arguments)
        return found

    def _add(self, captured: Captured) -> Variant:
        groups = {name: place for place, (_, parameters) in enumerate(self._cohorts) for name in parameters}
        number, trained = self._core.add(captured.text, groups, captured.callbacks, self._clip, self._recomputes)
        self._variants.append(Variant(captured, number, set(trained)))
        # Capturing runs the module, which may set attributes.
        self._arrangement = arrangement_of(self._module, self._optimizer)
        self._compilations += 1
        if self._compilations == MANY_COMPILATIONS:
            remedy = "keep a number that changes in a buffer, or pass it as a tensor"
            warnings.warn(f"the step has been compiled {MANY_COMPILATIONS} times; {remedy}", stacklevel=4)
        return self._variants[-1]

    def _follow_changes(self) -> None:
        """Starts anew if anything has changed that a captured graph depends on."""
        modules, groups = list(self._module.modules()), self._optimizer.param_groups
        if arrangement_of(self._module, self._optimizer) == self._arrangement:
            return
        if self._waiting:
            raise Error(
                "the module or its optimizer changed while gradients were accumulating; change them after an update"
            )
        names = {parameter: name for name, parameter in self._module.named_parameters()}
        if any(module._backward_hooks or module._backward_pre_hooks for module in modules) or any(
            own._backward_hooks for own in names
        ):
            raise Error("a compiled step cannot call backward hooks; use `torch.compile`, or an `autograd.Function`")
        if self._optimizer._optimizer_step_pre_hooks or self._optimizer._optimizer_step_post_hooks:
            raise Error("a compiled step cannot call the optimizer's hooks; do their work between steps")
        # Cohorts that have parted stay apart, or heads that take turns would be compiled again and again.
        earlier = {name: number for number, (_, parameters) in enumerate(self._cohorts) for name in parameters}
        cohorts: dict[tuple[int, int, int | None], dict[str, torch.Tensor]] = {}
        for place, group in enumerate(groups):
            Settings.of(self._optimizer, group, 1)
            for parameter in [own for own in group["params"] if own.requires_grad]:
                if parameter not in names:
                    raise Error(
                        "the optimizer has a parameter that is not the module's; make it from `module.parameters()`"
                    )
                cohort = place, steps_taken(self._optimizer, group, parameter), earlier.get(names[parameter])
                cohorts.setdefault(cohort, {})[names[parameter]] = parameter
        if not cohorts:
            raise Error("all parameters of the optimizer are frozen")
        self.sync()
        self._core.clear()
        if self._shares:
            self._shares.clear()
        self._cohorts = [(place, parameters) for (place, *_), parameters in cohorts.items()]
        self._variants = []


def moment_type(parameter: torch.Tensor) -> torch.dtype:
    return torch.promote_types(parameter.dtype, torch.float32)


def arrangement_of(module: torch.nn.Module, optimizer: torch.optim.Optimizer) -> object:
    """The layers with their settings and hooks, and what is trained. Elements of parameters and buffers are left out."""
    layers = [
        (
            own,
            [*map(id, own._parameters.values()), *map(id, own._buffers.values())],
            [*own._forward_pre_hooks, *own._forward_hooks, *own._backward_pre_hooks, *own._backward_hooks],
            [value for value in vars(own).values() if isinstance(value, SETTINGS)],
            # Tensors that differ do so in their `id`, and are never compared.
            [(id(value), value._version, value) for value in vars(own).values() if isinstance(value, torch.Tensor)],
        )
        for own in module.modules()
    ]
    trained = [[(id(own), own.requires_grad, own.dtype) for own in group["params"]] for group in optimizer.param_groups]
    return layers, trained, [*optimizer._optimizer_step_pre_hooks, *optimizer._optimizer_step_post_hooks]


def fitted(variant: Variant, arguments: Arguments) -> tuple[Variant, list[Any]] | None:
    try:
        leaves = variant.captured.signature.leaves(*arguments)
        variant.captured.signature.check(leaves)
    except Error:
        return None
    return variant, leaves


def kinds(arguments: Arguments) -> object:
    """All about them but the sizes that PyTorch can leave free, which are those from 2."""
    leaves, structure = pytree.tree_flatten(arguments)
    return structure, [
        outline(leaf, lambda size: min(size, 2)) if isinstance(leaf, torch.Tensor) else outline(leaf) for leaf in leaves
    ]
