"""Sharding for a `Trainer` that is one of several ranks, or is on a GPU, and so works on copies of tensors."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from schwann import _native
from schwann._native import Error
from schwann.torch._export import Arguments
from schwann.torch._segment import to_array
from schwann.torch._shared import Fingerprint, changed_too_early


class Job(NamedTuple):
    rank: int
    size: int


def job() -> Job:
    """This process's rank among those that `mpiexec` or `srun` has started, and their number; or 0 of 1."""
    return Job(*_native.job())


@dataclass(frozen=True)
class ParallelConfig:
    """How the ranks divide a step, as `crates/api/python/src/training.rs` reads it."""

    tp_degree: int
    tp_plan: dict[str, str] | None
    sequence_parallel: bool
    pp_degree: int
    zero1: bool


def styles_of(module: torch.nn.Module, plan: Mapping[str, str] | None) -> dict[str, str] | None:
    """The style of each parameter that a pattern of `plan` names. A tied parameter has its first name."""
    if plan is None:
        return None
    first = {parameter: name for name, parameter in module.named_parameters()}
    styles: dict[str, str] = {}
    names = dict(module.named_parameters(remove_duplicate=False))
    for pattern, style in plan.items():
        if not (found := [first[own] for name, own in names.items() if fnmatchcase(name, pattern)]):
            raise Error(f"no parameter is called `{pattern}`; their names are like `{[*names][len(names) // 2]}`")
        styles |= dict.fromkeys(found, style)
    return styles


def split(arguments: Arguments, count: int) -> list[Arguments]:
    """Splits each tensor of `arguments` along its first axis into `count` equal micro-batches."""
    if count == 1:
        return [arguments]
    leaves, structure = pytree.tree_flatten(arguments)
    rows = {len(leaf) for leaf in leaves if has_rows(leaf)}
    if len(rows) != 1 or any(own % count or not own for own in rows):
        raise Error(f"{count} micro-batches need one multiple of {count} rows in all inputs, not {sorted(rows)}")
    parts = [leaf.chunk(count) if has_rows(leaf) else [leaf] * count for leaf in leaves]
    return [pytree.tree_unflatten(own, structure) for own in zip(*parts, strict=True)]


def has_rows(leaf: Any) -> bool:
    return isinstance(leaf, torch.Tensor) and leaf.ndim > 0


class Loaded(NamedTuple):
    """A whole tensor as it was when the trainer took its shard, and the type that the shard is kept in."""

    fingerprint: Fingerprint
    dtype: torch.dtype


class Shards:
    """Copies this rank's shards out of PyTorch's whole tensors, and gathers them back. All ranks make the same calls."""

    def __init__(self, core: _native.Trainer, tensors: Sequence[tuple[str, torch.Tensor]]) -> None:
        """Overwrites the `tensors` with the values that they have on rank 0."""
        self._core = core
        # Keyed by the variable and the moment.
        self._loaded: dict[tuple[str, str | None], Loaded] = {}
        self.ahead: set[str] = set()
        """The variables whose shards steps have updated since they were gathered."""
        self._checked: set[tuple[int, str]] = set()
        for name, tensor in tensors:
            memory = tensor.detach().contiguous()
            core.broadcast(name, to_array(memory))
            tensor.detach().copy_(memory)

    def agree(self, intention: object) -> None:
        """Fails unless all ranks give an equal `intention`, which describes what they are about to do."""
        other = self._core.first_differing_rank(hashlib.sha256(repr(intention).encode()).digest())
        if other is not None:
            raise Error(
                f"rank {other} is not in step with rank {job().rank}; all must make the same calls, with the same optimizer "
                "state and settings, on batches that reach the same parameters"
            )

    def _is_loaded(self, name: str, moment: str | None, tensor: torch.Tensor) -> bool:
        last = self._loaded.get((name, moment))
        return last is not None and last.fingerprint.tensor is tensor and not last.fingerprint.is_edited()

    def load(self, objective: int, name: str, moment: str | None, tensor: torch.Tensor, dtype: torch.dtype) -> None:
        """Loads this rank's shard of `tensor`, unless that has been loaded and `tensor` has not changed since."""
        if self._is_loaded(name, moment, tensor):
            # A new objective may read a variable that earlier ones did not. No step has changed that one.
            if not moment and (objective, name) not in self._checked and not self._core.has(name):
                self._core.load(objective, name, None, to_array(tensor.detach().to(dtype).contiguous()))
            self._checked.add((objective, name))
        else:
            if moment and is_placeholder(tensor):
                raise Error(
                    "this optimizer's state was left with the trainer; call `sync()` before saving or reusing it"
                )
            if name in self.ahead and (name, moment) in self._loaded:
                raise changed_too_early(name, moment)
            self._core.load(objective, name, moment, to_array(tensor.detach().to(dtype).contiguous()))
            self._loaded[name, moment] = Loaded(Fingerprint(tensor), dtype)

    def placeholder(self, name: str, moment: str, parameter: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """A tensor without memory, which stands for a moment in the optimizer while only the ranks hold it."""
        last = self._loaded.get((name, moment))
        if last is not None and is_placeholder(last.fingerprint.tensor):
            return last.fingerprint.tensor
        placeholder = torch.full((), torch.nan, dtype=parameter.dtype).expand(parameter.shape)
        self._loaded[name, moment] = Loaded(Fingerprint(placeholder), dtype)
        return placeholder

    def gather(self, optimizer: torch.optim.Optimizer) -> None:
        """Writes the variables and moments that steps have updated back to the module and the `optimizer`."""
        self.agree("sync")
        ahead, self.ahead = self.ahead, set()
        changed = []
        for name in sorted(name for name, moment in self._loaded if not moment):
            tensor = self._loaded[name, None].fingerprint.tensor
            state = optimizer.state.get(tensor, {})
            for moment in [None, *sorted(state)]:
                own = state[moment] if moment else tensor
                last = self._loaded.get((name, moment))
                if last is None or last.fingerprint.tensor is not own:
                    continue
                if last.fingerprint.is_edited(reads_all=True):
                    if name in ahead:
                        changed.append((name, moment))
                elif name in ahead:
                    whole = own.detach().to(last.dtype, memory_format=torch.contiguous_format, copy=True)
                    self._core.gather(name, moment, to_array(whole))
                    if moment:
                        own = state[moment] = whole.to(own.dtype)
                    else:
                        own.detach().copy_(whole)
                    self._loaded[name, moment] = Loaded(Fingerprint(own), last.dtype)
        # Raised last, so that the training of all other tensors is kept.
        if changed:
            raise changed_too_early(*changed[0])

    def clear(self) -> None:
        self._loaded.clear()
        self._checked.clear()


def is_placeholder(tensor: torch.Tensor) -> bool:
    return not any(tensor.stride()) and tensor.numel() > 0 and bool(tensor[(0,) * tensor.ndim].isnan())
