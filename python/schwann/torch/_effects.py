"""Undoes the side effects of a captured forward pass on Python objects, and replays them after each step."""

import copy
import functools
import gc
import operator
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch.fx.experimental.symbolic_shapes import free_symbols

from schwann.torch._holders import (
    MISSING,
    Container,
    Field,
    Holder,
    Namespace,
    OpaqueState,
    attributes_of,
    is_a,
    is_same,
    parts_of,
)
from schwann.torch._reads import Reads

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
# Recurrent layers list their parameters again when they meet the stand-ins for those.
CAUSED_BY_CAPTURE = {"_flat_weights", "_flat_weight_refs"}


@dataclass
class Write:
    path: str
    value: Any
    store: Callable[[Any], None]
    before: Any


class Effects:
    """The writes of one forward pass to Python objects. The constructor undoes them, and `apply` replays them."""

    def __init__(self, reads: Reads, originals: Mapping[int, torch.Tensor]) -> None:
        """`originals` has the real tensor for the `id` of each stand-in."""
        self._known = reads.objects
        self._originals = dict(originals)
        self.writes: list[Write] = []
        self.results: dict[int, tuple[str, Any]] = {}
        """By their `id`, the tensors and numbers that were stored and that only a step can compute, with their paths."""
        # Views of parameters and buffers, which move with those: the `id` of the base's stand-in, and the layout.
        self._views: dict[int, tuple[int, tuple[Any, ...]]] = {}
        # What cannot be copied, and so is stored as it is.
        self._opaque: dict[int, Any] = {}

        writes = {holder: writes_to(holder, reads.names) for holder in reads.holders}
        for holder, own in writes.items():
            for write in own:
                write.store(write.before)
                if self._is_lasting(holder, write):
                    self.writes.append(write)
        reads.holders = [holder for holder, own in writes.items() if own or not is_generator(holder)]
        searched: dict[int, tuple[object, bool]] = {}
        for write in self.writes:
            self._search(write.value, write.path, searched)

    def _is_lasting(self, holder: Holder, write: Write) -> bool:
        """Whether `write` must be replayed. `tensor += 1` only replaces a tensor by its own stand-in."""
        if write.path.rpartition(".")[2] in CAUSED_BY_CAPTURE:
            return False
        before, now = (write.before, write.value) if isinstance(holder, Container) else ([write.before], [write.value])
        return not are_same(before, [self._originals.get(id(value), value) for value in now])

    def _search(self, value: Any, path: str, searched: dict[int, tuple[object, bool]]) -> bool:
        """Finds the results in an object that the forward pass has made. Tells whether it holds any stand-in."""
        if id(value) in searched:
            return searched[id(value)][1]
        if id(value) in self._originals or id(value) in self._known:
            return id(value) in self._originals
        searched[id(value)] = value, False
        found = is_a(value, (torch._subclasses.FakeTensor, *SYMBOLIC))
        if is_a(value, torch.Tensor) and id(value._base) in self._originals and not free_symbols(value):
            self._views[id(value)] = id(value._base), (value.shape, value.stride(), value.storage_offset())
        elif found:
            self.results[id(value)] = path, value
        else:
            parts = parts_of(value)
            is_leaf = is_a(value, (type, ModuleType, FunctionType, torch.Tensor))
            for part in parts or ([] if is_leaf else gc.get_referents(value)):
                found |= self._search(part, path, searched)
            if parts is None and not found:
                self._opaque[id(value)] = value
        searched[id(value)] = value, found
        return found

    def apply(self, results: Sequence[torch.Tensor], current: Mapping[int, Any]) -> None:
        """Replays the writes with a step's `results`. `current` maps the `id` of each captured object to its successor."""
        if not self.writes:
            return
        # With these in its memo, `deepcopy` makes only the objects that the forward pass made.
        memo = {**current, **self._opaque}
        for key, original in self._originals.items():
            memo[key] = current.get(id(original), original)
        for key, (base, layout) in self._views.items():
            memo[key] = memo[base].as_strided(*layout)
        for (key, (_, stand_in)), result in zip(self.results.items(), results, strict=True):
            memo[key] = result.item() if is_a(stand_in, SYMBOLIC) else result.to(stand_in.device)
        for write in self.writes:
            write.store(copy.deepcopy(write.value, memo))


def is_generator(holder: Holder) -> bool:
    return isinstance(holder, OpaqueState) and holder.accessor.is_generator


def are_same(before: Sequence[object], now: Sequence[object]) -> bool:
    return len(before) == len(now) and all(map(is_same, before, now))


def writes_to(holder: Any, names: Collection[str]) -> list[Write]:
    """The changes to `holder` since it was recorded. Only attributes among `names` can have been added."""
    if isinstance(holder, Namespace):
        attributes = attributes_of(holder.target)
        added = [] if attributes is holder.target else [name for name in attributes if name in names]
        writes = []
        for name in dict.fromkeys([*holder.names, *added]):
            before, now = holder.before.get(name, MISSING), holder.read(name)
            # While it traces, PyTorch replaces the functions of `math` among a module's globals.
            is_patch = is_a(now, FunctionType) and "__fx_already_patched" in vars(now)
            if not is_patch and not is_same(before, now):
                writes.append(Write(holder.path_of(name), now, functools.partial(holder.write, name), before))
        return writes
    now = holder.read()
    is_unchanged = are_same if isinstance(holder, Container) else is_same if isinstance(holder, Field) else operator.eq
    return [] if is_unchanged(holder.before, now) else [Write(holder.path, now, holder.write, holder.before)]
