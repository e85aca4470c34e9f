"""Exports a module that returns a loss, and records what its Python reads and writes meanwhile."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch.export import ExportedProgram, ShapesCollection
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from schwann._native import Error
from schwann.torch._aliases import StandIns
from schwann.torch._autograd import keeping_gradients
from schwann.torch._effects import Effects
from schwann.torch._export import Arguments, export
from schwann.torch._reads import Reads


class UnregisteredTensors(Error):
    """The module has used tensors that it does not register."""

    tensors: list[torch.Tensor]


class Repeat(NamedTuple):
    """A second entry for the same tensor or layer in the tables of a module."""

    table: dict[str, Any]
    name: str
    value: object


@contextmanager
def repeats_hidden(module: torch.nn.Module) -> Iterator[list[Repeat]]:
    """Hides the repeats in `module`, since `torch.export` cannot update a tensor with two names, as Keras's have."""
    seen: set[int] = set()
    repeats = []
    for layer in module.modules():
        for table in [layer._parameters, layer._buffers, layer._modules]:
            for name, value in table.items():
                if value is not None and id(value) in seen:
                    repeats.append(Repeat(table, name, value))
                seen.add(id(value))
    for repeat in repeats:
        repeat.table[repeat.name] = None
    try:
        yield repeats
    finally:
        for repeat in repeats:
            repeat.table[repeat.name] = repeat.value


class LossModule(torch.nn.Module):
    """A module whose results are its loss, and then the tensors that it stores in Python's objects."""

    def __init__(
        self, module: torch.nn.Module, repeats: Sequence[Repeat], others: Sequence[torch.Tensor], is_complete: bool
    ) -> None:
        """The module may use the `others` without registering them. If those are not all, this raises `UnregisteredTensors`."""
        super().__init__()
        self.module = module
        tensors = tensors_of(self)
        for index, tensor in enumerate(others):
            name = f"unregistered_{index}"
            if tensor.requires_grad and tensor.is_leaf:
                self.register_parameter(name, torch.nn.Parameter(tensor.detach()))
            else:
                self.register_buffer(name, tensor.detach())
            tensors[name] = tensor
        # `torch.export` puts all attributes back as they were, but leaves the insides of other objects alone.
        self.recording = Recording(tensors, repeats, is_complete)

    def forward(self, *args: Any, **kwargs: Any) -> tuple[torch.Tensor, ...]:
        return self.recording.record(self.module, tensors_of(self), (args, kwargs))


class Recording:
    """One forward pass on stand-ins, with what it has read and written."""

    effects: Effects

    def __init__(self, tensors: dict[str, torch.Tensor], repeats: Sequence[Repeat], is_complete: bool) -> None:
        self.tensors = tensors
        self._repeats = repeats
        self._is_complete = is_complete
        self.reads = Reads()
        self.inspected: list[torch.Tensor] = []
        """The tensors whose elements Python has read."""

    def record(
        self, module: torch.nn.Module, stand_ins: Mapping[str, torch.Tensor], arguments: Arguments
    ) -> tuple[torch.Tensor, ...]:
        by_identity = {id(tensor): stand_ins[name] for name, tensor in self.tensors.items()}
        registered = {id(tensor) for name, tensor in self.tensors.items() if name.startswith("module.")}
        mode = StandIns(by_identity, registered, self.reads, self._is_complete)
        for repeat in self._repeats:
            repeat.table[repeat.name] = by_identity.get(id(repeat.value), repeat.value)
        buffers = [(layer._buffers, dict(layer._buffers)) for layer in module.modules()]
        try:
            with mode, self.reads.recording(module):
                result = module(*arguments[0], **arguments[1])
            for table, before in buffers:
                update_in_place(table, before)
        finally:
            originals = {id(stand_ins[name]): tensor for name, tensor in self.tensors.items()}
            self.effects = Effects(self.reads, originals)
            for repeat in self._repeats:
                repeat.table[repeat.name] = None
        self.inspected = mode.inspected
        if mode.unknown:
            incomplete = UnregisteredTensors()
            incomplete.tensors = mode.unknown
            raise incomplete
        loss = result.get("loss") if isinstance(result, Mapping) else result[0] if isinstance(result, tuple) else result
        if not isinstance(loss, torch.Tensor):
            raise Error("the module must return its loss: by itself, first in a tuple, or as `loss` in a mapping")
        stored = [
            as_result(path, mode.items[key][1] if key in mode.items else value)
            for key, (path, value) in self.effects.results.items()
        ]
        return by_identity.get(id(loss), loss), *stored


def tensors_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    return dict(module.named_parameters()) | dict(module.named_buffers())


def update_in_place(buffers: dict[str, Any], before: Mapping[str, Any]) -> None:
    """Turns each assignment to a buffer into a copy, which is part of the graph."""
    assigned = {}
    for name, old in before.items():
        new = buffers.get(name)
        if old is not None and new is not None and new is not old and (new.shape, new.dtype) == (old.shape, old.dtype):
            # One buffer may get the old value of another.
            assigned[name] = new.detach().clone()
    for name, new in assigned.items():
        buffers[name] = before[name].copy_(new)


def as_result(path: str, value: Any) -> torch.Tensor:
    if isinstance(value, torch.Tensor):
        return value.clone()
    if not isinstance(value, torch.SymInt) or free_unbacked_symbols(value):
        raise Error(
            f"`{path}` is computed in Python from the elements of a tensor; keep it as a tensor, without `item()`"
        )
    return torch.full((), value, dtype=torch.int64)


def export_with_aliases(
    module: torch.nn.Module, trained: Sequence[torch.Tensor], arguments: Arguments, free: ShapesCollection | None
) -> tuple[LossModule, ExportedProgram]:
    """Exports `module`. If it uses tensors that it does not register, a first pass finds them."""
    registered = set(tensors_of(module).values())
    others = [tensor for tensor in trained if tensor not in registered]
    attributes = [(vars(layer), dict(vars(layer))) for layer in module.modules()]

    def attempt(wrapped: LossModule) -> tuple[LossModule, ExportedProgram]:
        try:
            return wrapped, export(wrapped, arguments, free, keeping_gradients)
        finally:
            # `torch.export` has replaced their lists and dicts by copies, which the user does not hold.
            for own, before in attributes:
                own.update(before)

    with repeats_hidden(module) as repeats:
        try:
            return attempt(LossModule(module, repeats, others, is_complete=False))
        except UnregisteredTensors as incomplete:
            others += incomplete.tensors
        return attempt(LossModule(module, repeats, others, is_complete=True))
