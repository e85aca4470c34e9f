"""`schwann.torch.Trainer`."""

import itertools
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.export import ShapesCollection
from torch.utils import _pytree as pytree

from schwann import _native
from schwann._native import Error
from schwann.torch._aliases import expect_no_gradient
from schwann.torch._cuda import cuda_ordinal, device_for
from schwann.torch._export import Arguments, as_arguments
from schwann.torch._objective import CapturedStep, freed_axes, storage_type
from schwann.torch._optimizer import GroupSettings, count_step, kind_of, place_step_counts, steps_taken
from schwann.torch._ranks import ParallelConfig, Shards, job, split, styles_of
from schwann.torch._segment import as_input, new_key, to_array, to_tensor
from schwann.torch._shared import LentTensor, MirroredTensor, changed_too_early
from schwann.torch._signature import outline

# After so many captures in all, or in steps that follow one another, something is likely to change with every step.
MANY_CAPTURES = 12
MANY_CAPTURES_IN_A_ROW = 3
# The most captures and compiled graphs that are kept while Python values change.
MAX_VARIANTS = 32
MAX_OBJECTIVES = 8


@dataclass(frozen=True)
class Objective:
    """The index of a graph in the native trainer, and the parameters that the graph trains."""

    number: int
    trained: frozenset[str]


@dataclass(eq=False)
class Variant:
    """The step as it was captured for certain Python values and input shapes."""

    captured: CapturedStep
    objective: Objective


class Trainer:
    """Trains a module that returns its loss. A step is one compiled graph: the forward pass, the gradients and the update.

    The `optimizer` gives the parameters and the settings, which are read in every step, so a scheduler works as usual. The
    module may also return a tuple that begins with the loss, or a mapping that has it as `loss`.

    `max_grad_norm` clips all gradients together. With `accumulation`, only every so many steps update, by the mean of their
    gradients. `checkpointing` computes most activations again rather than keep them. `seed` determines dropout and
    stochastic rounding; by default it comes from PyTorch's generator. The rest is as for `schwann.compile`. A module on
    a CUDA device is trained there, in its own memory and on PyTorch's current stream.

    In a job that `mpiexec` or `srun` has started, each process is a rank, and all make the same calls. `tp_degree` ranks share each
    layer: those that `tp_plan` names, or by default all that gain from it. `pp_degree` is the number of stages, through which
    the `micro_batches` of a step follow one another. The ranks that are left each take their own batch, as `data_rank` says,
    and with `zero1` they divide the optimizer's state.
    """

    grad_norm: float | None
    """The global gradient norm of the last step before clipping, if it was computed."""
    data_rank: int
    """The index of this rank's data-parallel replica. Ranks with the same index must be given the same batches."""
    data_size: int
    """The number of data-parallel replicas, each of which takes its own batch in a step."""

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
        self._max_grad_norm = min((limit for limit in limits if limit is not None), default=None)
        self._module = module
        self._optimizer = optimizer
        self._checkpointing = checkpointing
        self._accumulation = accumulation
        # The steps whose gradients have accumulated since the last update.
        self._accumulated = 0
        self.grad_norm = None
        self._names = VariableNames(module, optimizer)
        # The GPU that the module is on, if it is. Steps then work in its memory there.
        self._ordinal = cuda_ordinal(self._names.tensors())
        options = {
            "auto_cast": auto_cast,
            "auto_cast_type": auto_cast_type,
            "device": device_for(self._ordinal, device),
            "threads": threads or (torch.get_num_threads() if ranks == 1 else None),
        }
        parallel = ParallelConfig(tp_degree, styles_of(module, tp_plan), sequence_parallel, pp_degree, zero1)
        self._core = _native.Trainer(int(new_key()) if seed is None else seed % 2**64, parallel, **options)
        self.data_rank, self.data_size = self._core.data_parallel()
        self._micro_batches = micro_batches
        self._is_alone = ranks == 1
        self._splits_batches = micro_batches > 1 or pp_degree > 1
        keeps_copies = self._core.keeps_copies() and self._ordinal is None
        self._shards = Shards(self._core, self._names.tensors()) if keeps_copies else None
        self._shared: dict[tuple[str, str | None], LentTensor] = {}
        # The most recently used variant comes first.
        self._variants: list[Variant] = []
        # Keyed by the text of the graph. Captures under other Python values often give the same graph.
        self._objectives: dict[str, Objective] = {}
        self._examples: list[Arguments] = []
        # A cohort is the index of a parameter group, and its named parameters that have taken equally many steps.
        self._cohorts: list[tuple[int, dict[str, torch.Tensor]]] = []
        self._arrangement: object = None
        self._accumulating: frozenset[str] = frozenset()
        self._captures = 0
        self._captures_in_a_row = 0
        self._has_warned = False
        self._variant_for(split(as_arguments(example_inputs, None), micro_batches)[0])

    def step(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Trains on one batch, which the module is called with, and returns the loss: the mean over all ranks and micro-batches.

        If the loss is not finite, it raises `schwann.Error` and changes no parameter. Other threads must leave the module alone
        meanwhile.
        """
        parts = split((args, kwargs), self._micro_batches)
        variant, leaves = self._variant_for(parts[0])
        if self._accumulated and variant.objective.trained != self._accumulating:
            raise Error("the batches of one update reach different parameters; accumulate only those that are alike")
        if not self._cohorts_agree(variant):
            self._arrangement = None
            variant, leaves = self._variant_for(parts[0])
        captured = variant.captured
        weight = 1 / (self._accumulation * len(parts) * self.data_size)
        given = self._given_tensors(variant, leaves)
        for name, tensor in captured.variables.items():
            self._provide(variant, name, None, tensor, storage_type(tensor))
        settings = self._prepare_update(variant) if self._accumulated + 1 == self._accumulation else None
        convert: Callable[[Any], Any] = to_array if self._ordinal is None else as_input
        batches = []
        for batch in [leaves, *(captured.signature.leaves(*part) for part in parts[1:])]:
            inputs = [*itertools.compress(batch, captured.is_passed), *given]
            batches.append(([convert(tensor) for tensor in inputs], weight))
        if self._shards:
            self._shards.agree((sorted(variant.objective.trained), settings, len(batches)))
        if captured.reads.external:
            self._variants.remove(variant)
        number = variant.objective.number
        if self._ordinal is None:
            outputs, self.grad_norm = self._core.step(number, batches, settings)
        else:
            outputs, self.grad_norm = self._core.step_on_cuda(number, batches, settings, self._ordinal)
        self._accumulated = (self._accumulated + 1) % self._accumulation
        self._accumulating = variant.objective.trained
        if self._shards:
            self._shards.ahead |= captured.updated
        else:
            for name in captured.variables:
                self._shared[name, None].write_back()
        torch.autograd.graph.increment_version([shared.memory for shared in self._shared.values()])
        if settings is not None:
            self._count_update(variant, settings)
        captured.effects.apply([to_tensor(stored) for stored in outputs[-1][1:]], captured.guards.current)
        return torch.stack([to_tensor(loss) for loss, *_ in outputs]).mean(0).to(captured.loss_device)

    def sync(self) -> None:
        """Writes the results of all steps back to the module and the optimizer. Call it before using or saving them.

        All ranks must call it, and each then has the whole of both.
        """
        if self._shards:
            self._shards.gather(self._optimizer)
        place_step_counts(self._optimizer)
        edited = [key for key, shared in self._shared.items() if shared.is_edited_too_early()]
        for shared in self._shared.values():
            if shared.is_current(shared.tensor):
                shared.write_back()
        for key in edited:
            del self._shared[key]
        if edited:
            raise changed_too_early(*edited[0])

    def _given_tensors(self, variant: Variant, leaves: list[Any]) -> list[torch.Tensor]:
        """The inputs of the graph that are not arguments. Fails if any input depends on a trained parameter."""
        given = variant.captured.given()
        arguments = [("an argument", leaf) for leaf in leaves if isinstance(leaf, torch.Tensor)]
        for description, tensor in [*arguments, *((f"`{path}`", tensor) for path, tensor in given)]:
            if tensor.requires_grad:
                expect_no_gradient(tensor, description, set(self._trained()))
        if not given:
            return []
        variables = variant.captured.variables
        changing = {address_of(variables[name]): name for name in variant.objective.trained | variant.captured.updated}
        tensors = []
        for path, tensor in given:
            name = changing.get(address_of(tensor)) if tensor.numel() else None
            if name and self._shards:
                raise Error(
                    f"`{path}` shares memory with `{name}`, which this trainer updates elsewhere; "
                    f"take it from `{name}` in `forward`"
                )
            # The step updates that memory while it still reads its inputs.
            tensors.append(tensor.clone() if name else tensor)
        return tensors

    def _trained(self) -> list[torch.Tensor]:
        return [parameter for _, cohort in self._cohorts for parameter in cohort.values()]

    def _provide(
        self, variant: Variant, name: str, moment: str | None, tensor: torch.Tensor, dtype: torch.dtype
    ) -> None:
        """Gives the native trainer the current `tensor` of a variable, or of one `moment` of it."""
        shared = self._shared.get((name, moment))
        if tensor.is_cuda == (self._ordinal is None):
            device = "the CPU" if self._ordinal is None else f"cuda:{self._ordinal}"
            raise Error(
                f"`{name}` or its optimizer's state is on {tensor.device}, but the trainer was made for a module on "
                f"{device}; move the whole module before making the optimizer and the trainer"
            )
        if self._shards:
            self._shards.load(variant.objective.number, name, moment, tensor, dtype)
        elif shared is None or not shared.is_current(tensor):
            if shared is not None and shared.tensor is tensor and shared.is_edited_too_early():
                del self._shared[name, moment]
                raise changed_too_early(name, moment)
            shared = (LentTensor if moment else MirroredTensor)(tensor, dtype)
            if tensor.is_cuda:
                self._core.lend_cuda(name, moment, shared.memory)
            else:
                self._core.lend(name, moment, to_array(shared.memory))
            self._shared[name, moment] = shared

    def _cohorts_agree(self, variant: Variant) -> bool:
        """Whether, in each cohort, the parameters that `variant` trains have taken equally many steps.

        Other variants may have trained only some of them."""
        for index, cohort in self._cohorts:
            group = self._optimizer.param_groups[index]
            trained = [parameter for name, parameter in cohort.items() if name in variant.objective.trained]
            if len({steps_taken(self._optimizer, group, parameter) for parameter in trained}) > 1:
                return False
        return True

    def _prepare_update(self, variant: Variant) -> list[GroupSettings]:
        """Gives the native trainer the optimizer's moments, and returns the settings of each cohort."""
        optimizer = self._optimizer
        found = []
        for index, parameters in self._cohorts:
            group = optimizer.param_groups[index]
            trained = {name: parameter for name, parameter in parameters.items() if name in variant.objective.trained}
            taken = max((steps_taken(optimizer, group, parameter) for parameter in trained.values()), default=0)
            settings = GroupSettings.of(optimizer, group, taken + 1)
            found.append(settings)
            for (name, parameter), moment in itertools.product(trained.items(), settings.moments):
                own = optimizer.state.get(parameter, {}).get(moment)
                # A new moment is put into the optimizer's state only once the step has succeeded.
                if own is None and self._shards:
                    self._core.reset_moment(name, moment)
                else:
                    self._provide(
                        variant,
                        name,
                        moment,
                        torch.zeros_like(parameter) if own is None else own,
                        moment_type(parameter),
                    )
        return found

    def _count_update(self, variant: Variant, settings: list[GroupSettings]) -> None:
        """Records a successful update in the optimizer's state."""
        optimizer = self._optimizer
        for (index, parameters), own in zip(self._cohorts, settings, strict=True):
            trained = {name: parameter for name, parameter in parameters.items() if name in variant.objective.trained}
            for (name, parameter), moment in itertools.product(trained.items(), own.moments):
                if self._shards:
                    state = self._shards.placeholder(name, moment, parameter, moment_type(parameter))
                else:
                    state = self._shared[name, moment].tensor
                    self._shared[name, moment].is_ahead = True
                optimizer.state[parameter][moment] = state
            count_step(optimizer, optimizer.param_groups[index], list(trained.values()), own.step)
        if self._shards:
            self._shards.ahead |= variant.objective.trained
        # A scheduler warns unless it has seen the optimizer step.
        vars(optimizer)["_opt_called"] = True

    def _variant_for(self, arguments: Arguments) -> tuple[Variant, list[Any]]:
        """The variant for `arguments`, which is captured if there is none yet, and the leaves of the arguments."""
        if arrangement_of(self._optimizer) != self._arrangement:
            self._arrange()
        cause = None
        for variant in self._variants:
            found = match_variant(variant, arguments)
            if found is None:
                continue
            change = variant.captured.guards.change()
            if change is None:
                self._variants.remove(variant)
                self._variants.insert(0, variant)
                self._captures_in_a_row = 0
                return found
            cause = cause or change
        if self._names.are_outdated():
            self._arrange()
        example: Arguments = pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), arguments)
        alike = [other for other in self._examples if kinds(other) == kinds(example)]
        others = [other for other in alike if shapes(other) != shapes(example)]
        if len(others) == len(alike):
            self._examples = [*self._examples[-MAX_VARIANTS:], example]
        found = match_variant(self._add(example, freed_axes(example, others), cause), arguments) if others else None
        if not found:
            variant = self._add(example, None, cause)
            found = variant, variant.captured.signature.leaves(*arguments)
        self._count_capture(cause or found[0].captured.reads.external)
        return found

    def _add(self, example: Arguments, free: ShapesCollection | None, cause: str | None) -> Variant:
        """Captures a variant for `example`. `cause` is the Python value that has changed, if one has."""
        if any(any(layer._get_backward_hooks()) or layer._get_backward_pre_hooks() for layer in self._module.modules()):
            raise backward_hooks_refused()
        captured = CapturedStep(self._module, self._trained(), self._names.for_capture(), example, free)
        # Later on, a module may well stop using a parameter.
        if not self._captures and not all(map(captured.reaches, self._trained())):
            raise Error("the optimizer has a parameter that is not the module's; make it from `module.parameters()`")
        if self._splits_batches and captured.effects.results:
            [path, _], *_ = captured.effects.results.values()
            raise Error(
                f"the module stores a tensor in `{path}`, of which each micro-batch would have its own; "
                "keep it in a local variable, or copy it into a buffer"
            )
        if captured.text not in self._objectives:
            # Ranks may divide another graph in another way.
            is_crowded = len(self._objectives) >= MAX_OBJECTIVES or (cause is not None and not self._is_alone)
            if is_crowded and not self._accumulated and (cause or len(self._objectives) >= MAX_VARIANTS):
                self._clear()
            groups = {name: index for index, (_, parameters) in enumerate(self._cohorts) for name in parameters}
            number, trained = self._core.add_objective(
                captured.text, groups, captured.callbacks, self._max_grad_norm, self._checkpointing
            )
            self._objectives[captured.text] = Objective(number, frozenset(trained))
        variant = Variant(captured, self._objectives[captured.text])
        self._variants = [variant, *self._variants[: MAX_VARIANTS - 1]]
        return variant

    def _count_capture(self, cause: str | None) -> None:
        self._captures += 1
        self._captures_in_a_row = self._captures_in_a_row + 1 if cause else 0
        if self._has_warned or (self._captures < MANY_CAPTURES and self._captures_in_a_row < MANY_CAPTURES_IN_A_ROW):
            return
        self._has_warned = True
        reason = f"`{cause}` has changed" if cause else "the arguments or the optimizer have changed"
        warnings.warn(
            f"the step has been captured or compiled {self._captures} times, which is slow, last because {reason}; "
            "keep a number that changes in a tensor or a buffer, and draw random numbers with PyTorch",
            stacklevel=4,
        )

    def _arrange(self) -> None:
        """Drops all captures, and forms the cohorts from the parameters that the module and the optimizer have now."""
        if self._accumulated:
            raise Error(
                "the module or its optimizer changed while gradients were accumulating; change them after an update"
            )
        groups = self._optimizer.param_groups
        if any(has_backward_hooks(parameter) for group in groups for parameter in group["params"]):
            raise backward_hooks_refused()
        if self._optimizer._optimizer_step_pre_hooks or self._optimizer._optimizer_step_post_hooks:
            raise Error("a compiled step cannot call the optimizer's hooks; do their work between steps")
        names = VariableNames(self._module, self._optimizer)
        # Cohorts that have split stay split. Otherwise heads that alternate would be recompiled for ever.
        earlier = {name: number for number, (_, parameters) in enumerate(self._cohorts) for name in parameters}
        cohorts: dict[tuple[int, int, int | None], dict[str, torch.Tensor]] = {}
        for index, group in enumerate(groups):
            GroupSettings.of(self._optimizer, group, 1)
            for parameter in [own for own in group["params"] if own.requires_grad]:
                name = names.of(parameter)
                cohort = index, steps_taken(self._optimizer, group, parameter), earlier.get(name)
                cohorts.setdefault(cohort, {})[name] = parameter
        if not cohorts:
            raise Error("all parameters of the optimizer are frozen")
        self._clear()
        self._names = names
        self._cohorts = [(index, parameters) for (index, *_), parameters in cohorts.items()]
        self._arrangement = arrangement_of(self._optimizer)

    def _clear(self) -> None:
        self.sync()
        self._core.clear()
        if self._shards:
            self._shards.clear()
        self._variants = []
        self._objectives = {}


class VariableNames:
    """The names of a trainer's variables. A tied tensor has the first of its names."""

    def __init__(self, module: torch.nn.Module, optimizer: torch.optim.Optimizer) -> None:
        self._module = module
        self._parameters = dict(module.named_parameters())
        self._names = {tensor: name for name, tensor in self._parameters.items()}
        for index, group in enumerate(optimizer.param_groups):
            for index, parameter in enumerate(group["params"]):
                self._names.setdefault(parameter, f"param_groups[{index}][{index}]")

    def are_outdated(self) -> bool:
        now = dict(self._module.named_parameters())
        return now.keys() != self._parameters.keys() or any(now[name] is not self._parameters[name] for name in now)

    def tensors(self) -> list[tuple[str, torch.Tensor]]:
        """The parameters of the module and the optimizer, and the buffers."""
        return [*((name, tensor) for tensor, name in self._names.items()), *self._module.named_buffers()]

    def of(self, parameter: torch.Tensor) -> str:
        return self._names[parameter]

    def for_capture(self) -> Callable[[torch.Tensor], str]:
        """A function that names any tensor. Buffers may have been replaced since the last capture."""
        buffers = {tensor: name for name, tensor in self._module.named_buffers()}

        def name_of(tensor: torch.Tensor) -> str:
            if tensor not in self._names and tensor in buffers:
                return buffers[tensor]
            return self._names.setdefault(tensor, f"unregistered[{len(self._names)}]")

        return name_of


def moment_type(parameter: torch.Tensor) -> torch.dtype:
    return torch.promote_types(parameter.dtype, torch.float32)


def address_of(tensor: torch.Tensor) -> int:
    """Identifies the storage of `tensor` without touching its memory, which would end copy-on-write."""
    return int(tensor.untyped_storage()._cdata)


def has_backward_hooks(parameter: torch.Tensor) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


def backward_hooks_refused() -> Error:
    return Error("a compiled step cannot call backward hooks; use `torch.compile`, or an `autograd.Function`")


def arrangement_of(optimizer: torch.optim.Optimizer) -> object:
    """What is trained, and the hooks that a step would have to call."""
    trained = [
        [(id(own), own.requires_grad, own.dtype, has_backward_hooks(own)) for own in group["params"]]
        for group in optimizer.param_groups
    ]
    return trained, [*optimizer._optimizer_step_pre_hooks, *optimizer._optimizer_step_post_hooks]


def shapes(arguments: Arguments) -> list[torch.Size]:
    return [leaf.shape for leaf in pytree.tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]


def match_variant(variant: Variant, arguments: Arguments) -> tuple[Variant, list[Any]] | None:
    try:
        leaves = variant.captured.signature.leaves(*arguments)
        variant.captured.signature.check(leaves)
    except Error:
        return None
    return variant, leaves


def kinds(arguments: Arguments) -> object:
    """Describes `arguments`, but for the sizes that PyTorch can leave dynamic, which are those of 2 or more."""
    leaves, structure = pytree.tree_flatten(arguments)
    return structure, [
        outline(leaf, lambda size: min(size, 2)) if isinstance(leaf, torch.Tensor) else outline(leaf) for leaf in leaves
    ]
