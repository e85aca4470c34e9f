"""What a `Trainer` needs when it is one of several ranks, or is on a GPU."""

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
    """As `crates/api/python/src/training.rs` reads it."""

    tp_degree: int
    tp_plan: dict[str, str] | None
    sequence_parallel: bool
    pp_degree: int
    zero1: bool


def styles_of(module: torch.nn.Module, plan: Mapping[str, str] | None) -> dict[str, str] | None:
    """The style of each parameter that a pattern of `plan` names. A tied one goes by its first name."""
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
    """Equal parts along the first axis of each tensor."""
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
    """A whole tensor as it was when the trainer took its share, and the type that the share is kept in."""

    fingerprint: Fingerprint
    dtype: torch.dtype


class Shards:
    """Copies this rank's shares out of PyTorch's whole tensors, and gathers them back. All ranks make the same calls."""

    def __init__(self, core: _native.Trainer, tensors: Sequence[tuple[str, torch.Tensor]]) -> None:
        """The `tensors` get the elements that they have on rank 0."""
        self._core = core
        # For each variable and moment.
        self._loaded: dict[tuple[str, str | None], Loaded] = {}
        self.ahead: set[str] = set()
        """The variables whose shares steps have updated since they were gathered."""
        self._met: set[tuple[int, str]] = set()
        for name, tensor in tensors:
            memory = tensor.detach().contiguous()
            core.broadcast(name, to_array(memory))
            tensor.detach().copy_(memory)

    def agree(self, intention: object) -> None:
        """Fails unless all ranks are about to do the same."""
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
        """Unless it has been, and has not changed since."""
        if self._is_loaded(name, moment, tensor):
            # An objective may read what the earlier ones did not, which no step has then changed.
            if not moment and (objective, name) not in self._met and not self._core.has(name):
                self._core.load(objective, name, None, to_array(tensor.detach().to(dtype).contiguous()))
            self._met.add((objective, name))
        else:
            if moment and is_placeholder(tensor):
                raise Error(
                    "this optimizer's state was left with the trainer; call `sync()` before saving or reusing it"
                )
            if name in self.ahead and (name, moment) in self._loaded:
                raise changed_too_early(name, moment)
            self._core.load(objective, name, moment, to_array(tensor.detach().to(dtype).contiguous()))
            self._loaded[name, moment] = Loaded(Fingerprint(tensor), dtype)

    def leave(self, name: str, moment: str, parameter: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """What stands for a moment in the optimizer while only the ranks have it. It takes no memory."""
        last = self._loaded.get((name, moment))
        if last is not None and is_placeholder(last.fingerprint.tensor):
            return last.fingerprint.tensor
        placeholder = torch.full((), torch.nan, dtype=parameter.dtype).expand(parameter.shape)
        self._loaded[name, moment] = Loaded(Fingerprint(placeholder), dtype)
        return placeholder

    def gather(self, optimizer: torch.optim.Optimizer) -> None:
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
        # Only now, so that the training of all others is kept.
        if changed:
            raise changed_too_early(*changed[0])

    def clear(self) -> None:
        self._loaded.clear()
        self._met.clear()


def is_placeholder(tensor: torch.Tensor) -> bool:
    return not any(tensor.stride()) and tensor.numel() > 0 and bool(tensor[(0,) * tensor.ndim].isnan())
