"""Packs the weights of `torch.compile`'s graphs ahead of time, and again when they change."""

import itertools
import threading
import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import Node

from schwann._native import Error
from schwann.torch._partition import Part
from schwann.torch._segment import Naming, Program, Segment, live_names

# A weight that has been packed again more often than this is read live from then on.
MOST_CHANGES = 2
# The most instances of a class that one graph packs weights for.
MOST_INSTANCES = 256

# A weight has one name in all graphs, so that they can share its packed copy. By storage, then by layout.
NAMES: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[object, str]] = weakref.WeakKeyDictionary()
NUMBERS = itertools.count()
PACKINGS: "weakref.WeakSet[Packing]" = weakref.WeakSet()
# Held while compiling, so that two graphs do not pack the same weights at once.
LOCK = threading.Lock()


def name_of(weight: torch.Tensor) -> str:
    names = NAMES.setdefault(weight.untyped_storage(), {})
    layout = (weight.dtype, weight.shape, weight.stride(), weight.storage_offset())
    if layout not in names:
        names[layout] = f"%frozen.{next(NUMBERS)}"
    return names[layout]


class Packing:
    """A part that was compiled with some weights as they were. It does not keep those alive."""

    def __init__(self, weights: Mapping[int, torch.Tensor]) -> None:
        """The `weights` are given by their places among those of the part."""
        self.names = {place: name_of(weight) for place, weight in weights.items()}
        self.versions = [weight._version for weight in weights.values()]
        self.segment: Segment | None = None
        this = weakref.ref(self)

        # Another tensor may get the address of one that is gone.
        def when_gone(_: object) -> None:
            if packing := this():
                packing.release()

        self.storages = {place: weakref.ref(weight.untyped_storage(), when_gone) for place, weight in weights.items()}

    def release(self) -> None:
        self.segment = None

    def versions_by_name(self) -> dict[str, int]:
        return dict(zip(self.names.values(), self.versions, strict=True))

    def changed_places(self, later: "Packing") -> set[int]:
        """Those whose weights are gone, or that `later` has seen in another version."""
        now = later.versions_by_name()
        return {
            place
            for (place, name), version in zip(self.names.items(), self.versions, strict=True)
            if self.storages[place]() is None or now.get(name, version) != version
        }


class Frozen(torch.nn.Module):
    """A part that is given its inputs and then its weights in every call, and looks only whether the latter have changed."""

    def __init__(self, part: Part, constants: Mapping[Node, torch.Tensor], options: Mapping[str, Any]) -> None:
        """The `constants` are among the part's weights, and are not passed."""
        super().__init__()
        self.part, self.constants, self.options = part, constants, options
        self.weights = [weight for weight in part.weights if weight not in constants]
        self.changes: Counter[int] = Counter()
        # The places of the weights that are packed and of those that are read live, and the packings by the addresses of
        # the former. They are replaced together, since calls take no lock.
        self.state: tuple[list[int], list[int], dict[tuple[int, ...], Packing]] = ([], [], {})

    def forward(self, *values: Any) -> list[torch.Tensor]:
        inputs, weights = values[: len(self.part.inputs)], values[len(self.part.inputs) :]
        segment, live = self.find(weights)
        if segment is None:
            with LOCK:
                segment, live = self.find(weights)
                if segment is None:
                    segment, live = self.pack(weights)
        return segment.forward(*inputs, *[weights[place] for place in live])

    __call__ = forward

    def find(self, weights: Sequence[torch.Tensor]) -> tuple[Segment | None, list[int]]:
        places, live, packings = self.state
        frozen = [weights[place] for place in places]
        packing = packings.get(tuple(map(torch.Tensor.data_ptr, frozen)))
        is_current = packing is not None and packing.versions == [weight._version for weight in frozen]
        return packing.segment if packing and is_current else None, live

    def pack(self, weights: Sequence[torch.Tensor]) -> tuple[Segment, list[int]]:
        # PyTorch does not count the changes to a tensor that was made in inference mode.
        countable = {place: weight for place, weight in enumerate(weights) if not weight.is_inference()}
        if not compresses(self.options):
            self.count_changes(Packing(countable))
        elif len(countable) < len(weights):
            raise Error("`weights` cannot follow parameters from inference mode; load the module outside of that")
        frozen = {place: weight for place, weight in countable.items() if self.changes[place] <= MOST_CHANGES}
        live = [place for place in range(len(weights)) if place not in frozen]
        packing = Packing(frozen)
        # What is stale goes before the new copy is made.
        for other in list(PACKINGS):
            if other.changed_places(packing):
                other.release()
        places, _, packings = self.state
        packings = {key: other for key, other in packings.items() if other.segment and places == list(frozen)}
        self.state = (list(frozen), live, packings)

        tensors = {**self.constants, **{self.weights[place]: weight for place, weight in frozen.items()}}
        segment = packing.segment = self.compile(tensors, [self.weights[place] for place in live])
        packings[tuple(weight.data_ptr() for weight in frozen.values())] = packing
        PACKINGS.add(packing)
        return segment, live

    def count_changes(self, now: Packing) -> None:
        packings = list(self.state[2].values())
        self.changes.update({place for packing in packings for place in packing.changed_places(now)})
        if len(packings) >= MOST_INSTANCES:
            self.changes.update(place for place, name in packings[-1].names.items() if name != now.names.get(place))

    def compile(self, frozen: Mapping[Node, torch.Tensor], live: Sequence[Node]) -> Segment:
        names = {node: name_of(weight) for node, weight in frozen.items()}
        wanted = set(names.values())
        segments = [other.segment for other in list(PACKINGS) if not wanted.isdisjoint(other.names.values())]
        program = Program.of(self.part, Naming(names | live_names(live), {}, {}), thawed=live, keeps_layouts=True)
        weights = [frozen[node] for node in self.part.weights if node in frozen]
        return program.compile(weights, self.options, [segment.model for segment in segments if segment])


def compresses(options: Mapping[str, Any]) -> bool:
    """Whether they ask for weights in a narrower type, which only a packed copy can have."""
    return options.get("weights") not in (None, "f32")
