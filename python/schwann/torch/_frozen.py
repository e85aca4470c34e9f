"""Packs the weights of `torch.compile`'s graphs ahead of time, and again when they change."""

import itertools
import threading
import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from schwann._native import Error
from schwann.torch._partition import Partition
from schwann.torch._segment import Program, Segment, UserNames, live_names

# A weight that has been packed again more often than this is read live from then on.
MAX_CHANGES = 2
# The most instances of a class that one graph packs weights for.
MAX_INSTANCES = 256

# A weight has one name in all graphs, so that they can share its packed copy. By storage, then by layout.
NAMES: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[object, str]] = weakref.WeakKeyDictionary()
NUMBERS = itertools.count()
PACKINGS: "weakref.WeakSet[PackedWeights]" = weakref.WeakSet()
# Held while compiling, so that two graphs do not pack the same weights at once.
LOCK = threading.Lock()


def name_of(weight: torch.Tensor) -> str:
    names = NAMES.setdefault(weight.untyped_storage(), {})
    layout = (weight.dtype, weight.shape, weight.stride(), weight.storage_offset())
    if layout not in names:
        names[layout] = f"%frozen.{next(NUMBERS)}"
    return names[layout]


class PackedWeights:
    """A partition that was compiled with one version of some weights. It does not keep those tensors alive."""

    def __init__(self, weights: Mapping[int, torch.Tensor]) -> None:
        """`weights` maps indices among the partition's weights to their tensors."""
        self.names = {index: name_of(weight) for index, weight in weights.items()}
        self.versions = [weight._version for weight in weights.values()]
        self.segment: Segment | None = None
        this = weakref.ref(self)

        # Another tensor may get the address of one that is gone.
        def when_gone(_: object) -> None:
            if packing := this():
                packing.release()

        self.storages = {index: weakref.ref(weight.untyped_storage(), when_gone) for index, weight in weights.items()}

    def release(self) -> None:
        self.segment = None

    def versions_by_name(self) -> dict[str, int]:
        return dict(zip(self.names.values(), self.versions, strict=True))

    def changed_indices(self, later: "PackedWeights") -> set[int]:
        """The indices of the weights that have been freed, or that `later` has seen in another version."""
        now = later.versions_by_name()
        return {
            index
            for (index, name), version in zip(self.names.items(), self.versions, strict=True)
            if self.storages[index]() is None or now.get(name, version) != version
        }


class FreezeState(NamedTuple):
    """Which of a partition's weights are packed and which are read live, by their indices."""

    packed: list[int]
    live: list[int]
    # One for each instance of the module, by the addresses of its packed weights.
    packings: dict[tuple[int, ...], PackedWeights]


class FrozenPartition(torch.nn.Module):
    """A partition with prepacked weights. Each call passes the inputs and then the weights, which are repacked if changed."""

    def __init__(
        self, partition: Partition, constants: Mapping[Node, torch.Tensor], options: Mapping[str, Any]
    ) -> None:
        """The `constants` are among the partition's weights, and are not passed."""
        super().__init__()
        self.partition = partition
        self.constants = constants
        self.options = options
        self.weights = [weight for weight in partition.weights if weight not in constants]
        self.changes: Counter[int] = Counter()
        # Replaced as a whole, since calls take no lock.
        self.state = FreezeState([], [], {})

    def forward(self, *values: Any) -> list[torch.Tensor]:
        inputs = values[: len(self.partition.inputs)]
        weights = values[len(self.partition.inputs) :]
        segment, live = self.find(weights)
        if segment is None:
            with LOCK:
                segment, live = self.find(weights)
                if segment is None:
                    segment, live = self.pack(weights)
        return segment.forward(*inputs, *[weights[index] for index in live])

    __call__ = forward

    def find(self, weights: Sequence[torch.Tensor]) -> tuple[Segment | None, list[int]]:
        """The segment that has these `weights` packed, if any, and the indices of the weights that it reads live."""
        packed, live, packings = self.state
        frozen = [weights[index] for index in packed]
        packing = packings.get(tuple(map(torch.Tensor.data_ptr, frozen)))
        is_current = packing is not None and packing.versions == [weight._version for weight in frozen]
        return packing.segment if packing and is_current else None, live

    def pack(self, weights: Sequence[torch.Tensor]) -> tuple[Segment, list[int]]:
        """Compiles a segment for these `weights`, and gives it with the indices of those that it reads live."""
        # PyTorch does not count the changes to a tensor that was made in inference mode.
        versioned = {index: weight for index, weight in enumerate(weights) if not weight.is_inference()}
        if not narrows_weights(self.options):
            self.count_changes(PackedWeights(versioned))
        elif len(versioned) < len(weights):
            raise Error("`weights` cannot follow parameters from inference mode; load the module outside of that")
        frozen = {index: weight for index, weight in versioned.items() if self.changes[index] <= MAX_CHANGES}
        live = [index for index in range(len(weights)) if index not in frozen]
        packing = PackedWeights(frozen)
        # Stale copies are released before the new copy is made.
        for other in list(PACKINGS):
            if other.changed_indices(packing):
                other.release()
        packings: dict[tuple[int, ...], PackedWeights] = {}
        if self.state.packed == list(frozen):
            packings = {key: other for key, other in self.state.packings.items() if other.segment}
        self.state = FreezeState(list(frozen), live, packings)

        tensors = {**self.constants, **{self.weights[index]: weight for index, weight in frozen.items()}}
        segment = packing.segment = self.compile(tensors, [self.weights[index] for index in live])
        packings[tuple(weight.data_ptr() for weight in frozen.values())] = packing
        PACKINGS.add(packing)
        return segment, live

    def count_changes(self, now: PackedWeights) -> None:
        packings = list(self.state.packings.values())
        self.changes.update({index for packing in packings for index in packing.changed_indices(now)})
        if len(packings) >= MAX_INSTANCES:
            self.changes.update(index for index, name in packings[-1].names.items() if name != now.names.get(index))

    def compile(self, frozen: Mapping[Node, torch.Tensor], live: Sequence[Node]) -> Segment:
        names = {node: name_of(weight) for node, weight in frozen.items()}
        wanted = set(names.values())
        segments = [other.segment for other in list(PACKINGS) if not wanted.isdisjoint(other.names.values())]
        program = Program.of(
            self.partition, UserNames(names | live_names(live), {}, {}), live_weights=live, keeps_layouts=True
        )
        weights = [frozen[node] for node in self.partition.weights if node in frozen]
        return program.compile(weights, self.options, [segment.model for segment in segments if segment])


def narrows_weights(options: Mapping[str, Any]) -> bool:
    """Whether the `options` ask for weights in a narrower type, which only a packed copy can have."""
    return options.get("weights") not in (None, "f32")
