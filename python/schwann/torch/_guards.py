"""Checks before each step that the Python values which its graph was captured with are still there."""

import itertools
import operator
from collections.abc import Collection, Iterable
from typing import Any

import torch

from schwann.torch._cuda import DEVICE_TYPES
from schwann.torch._holders import (
    ELEMENTS,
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
    views_of,
)
from schwann.torch._reads import Reads


def settings_of_pytorch() -> object:
    autocast = [(torch.is_autocast_enabled(device), torch.get_autocast_dtype(device)) for device in DEVICE_TYPES]
    return torch.get_default_dtype(), autocast


def description_of(tensor: torch.Tensor) -> object:
    return tensor.shape, tensor.dtype, tensor.device, tensor.requires_grad


class Guards:
    """The values that a forward pass has read, as they were before it.

    An object may be replaced by an equal one. The elements of tensors do not count, since a step reads them anew, so a tensor
    may be replaced by another of its shape and type, unless it is `pinned`.
    """

    def __init__(
        self,
        reads: Reads,
        pinned: Collection[torch.Tensor],
        used: Collection[torch.Tensor],
        inspected: Collection[torch.Tensor],
    ) -> None:
        """`used` are the other tensors of the forward pass. Python has read the elements of the `inspected` ones."""
        pinned = [*pinned, *inspected]
        self.current: dict[int, Any] = reads.objects | {id(tensor): tensor for tensor in used}
        """Maps the `id` of each object that was read to the object that has replaced it, or to itself."""
        # This keeps the objects alive, so that no others get their `id`.
        self._originals = list(self.current.values())
        self._names = reads.names
        self._pinned = {id(tensor): tensor for tensor in pinned}
        self._used = [*pinned, *used]
        self._descriptions = [*map(description_of, self._used)]
        self._paths = [reads.paths.get(id(tensor), "a tensor's shape or type") for tensor in self._used]
        self._settings = settings_of_pytorch()
        self._namespaces = [holder for holder in reads.holders if isinstance(holder, Namespace)]
        self._containers = [holder for holder in reads.holders if isinstance(holder, Container)]
        self._fields = [holder for holder in reads.holders if isinstance(holder, Field)]
        self._states = [(holder, holder.before) for holder in reads.holders if isinstance(holder, OpaqueState)]
        for tensor in inspected:
            state = OpaqueState(tensor, ELEMENTS, reads.paths.get(id(tensor), "a tensor"))
            self._states.append((state, state.before))
        self._remember()

    def _remember(self) -> None:
        """Lays all values out in flat lists, which Python compares without a loop in bytecode."""
        self._owners = [namespace.target for namespace in self._namespaces]
        self._types = [*map(type, self._owners)]
        self._scopes = [*map(attributes_of, self._owners)]
        self._keys = [self._named_keys(namespace) for namespace in self._namespaces]
        self._slots = [
            (namespace, scope, name)
            for namespace, scope, keys in zip(self._namespaces, self._scopes, self._keys, strict=True)
            for name in keys
        ]
        self._slot_scopes = [scope for _, scope, _ in self._slots]
        self._slot_names = [name for _, _, name in self._slots]
        self._viewed = [(holder, view) for holder in self._containers for view in views_of(holder.target)]
        self._views = [view for _, view in self._viewed]
        self._field_owners = [field.target for field in self._fields]
        self._field_names = [field.name for field in self._fields]
        self._lengths = [*map(len, self._views)]
        self._layout = self._layout_now()
        self._values = self._values_now()

    def _named_keys(self, namespace: Namespace) -> list[str]:
        attributes = attributes_of(namespace.target)
        # Globals are named by the functions of their own file, and attributes by any.
        is_global = attributes is namespace.target
        return [name for name in attributes if name in namespace.names or (not is_global and name in self._names)]

    def _layout_now(self) -> list[Any]:
        """The size and the last key of each namespace. One of them changes when an attribute is added or removed."""
        backwards: Any = reversed
        last: Iterable[object] = map(next, map(backwards, self._scopes), itertools.repeat(None))
        return [*map(len, self._scopes), *last]

    def _values_now(self) -> list[Any]:
        try:
            fields = [*map(getattr, self._field_owners, self._field_names, itertools.repeat(MISSING))]
        except ValueError:
            # A closure's cell is empty.
            fields = [field.read() for field in self._fields]
        return [
            *map(operator.getitem, self._slot_scopes, self._slot_names),
            *itertools.chain.from_iterable(self._views),
            *fields,
        ]

    def change(self) -> str | None:
        """Names something that has changed so that the graph may no longer hold."""
        if settings_of_pytorch() != self._settings:
            return "PyTorch's default type or autocast"
        for holder, state in self._states:
            if holder.read() != state:
                return holder.path
        for index in differences(map(description_of, self._used), self._descriptions, operator.ne):
            return self._paths[index]
        for index in differences(map(type, self._owners), self._types):
            return f"{self._namespaces[index].path}.__class__"
        for index in differences(map(len, self._views), self._lengths, operator.ne):
            return self._viewed[index][0].path
        return self._change_of_names() or self._change_of_values()

    def _change_of_names(self) -> str | None:
        layout = self._layout_now()
        for index in differences(layout, self._layout, operator.ne):
            index %= len(self._namespaces)
            namespace = self._namespaces[index]
            for name in set(self._named_keys(namespace)) ^ set(self._keys[index]):
                return namespace.path_of(name)
        self._layout = layout
        return None

    def _change_of_values(self) -> str | None:
        try:
            values = self._values_now()
        except KeyError as missing:
            return str(missing.args[0])
        replaced: dict[int, Any] = {}
        for index in differences(values, self._values):
            if not self._is_equivalent(self._values[index], values[index], replaced):
                return self._path_at(index)
        if replaced:
            # Two places that held one object must still do so.
            stayed = itertools.compress(itertools.count(), map(replaced.__contains__, map(id, values)))
            kept = {id(new) for new in replaced.values()}
            inside = self._holder_is_replaced(replaced)
            for index in stayed:
                if values[index] is self._values[index] and id(values[index]) not in kept and not inside[index]:
                    return self._path_at(index)
            self._replace(replaced)
        else:
            self._values = values
        return None

    def _is_equivalent(self, old: Any, new: Any, replaced: dict[int, Any]) -> bool:
        """Whether `new` can stand for `old` without a new capture. Records each such object in `replaced`."""
        if is_same(old, new):
            return True
        if id(old) in replaced:
            return replaced[id(old)] is new
        if type(old) is not type(new) or id(old) in self._pinned or id(new) in self._pinned:
            return False
        replaced[id(old)] = new
        if is_a(old, torch.Tensor):
            return bool(description_of(old) == description_of(new))
        old_parts, new_parts = parts_of(old), parts_of(new)
        if old_parts is None or new_parts is None or len(old_parts) != len(new_parts):
            return False
        return all(self._is_equivalent(*pair, replaced) for pair in zip(old_parts, new_parts, strict=True))

    def _replace(self, replaced: dict[int, Any]) -> None:
        holders: list[Holder] = [*self._namespaces, *self._containers, *self._fields]
        for holder in holders:
            holder.target = replaced.get(id(holder.target), holder.target)
        self.current = {key: replaced.get(id(value), value) for key, value in self.current.items()}
        self._used = [replaced.get(id(tensor), tensor) for tensor in self._used]
        self._remember()

    def _holders_of_values(self) -> list[Holder]:
        viewed = (
            itertools.repeat(holder, length) for (holder, _), length in zip(self._viewed, self._lengths, strict=True)
        )
        return [*(namespace for namespace, _, _ in self._slots), *itertools.chain.from_iterable(viewed), *self._fields]

    def _holder_is_replaced(self, replaced: dict[int, Any]) -> list[bool]:
        """For each value, whether the object that holds it has been replaced too."""
        return [id(holder.target) in replaced for holder in self._holders_of_values()]

    def _path_at(self, index: int) -> str:
        if index < len(self._slots):
            namespace, _, name = self._slots[index]
            return namespace.path_of(name)
        return self._holders_of_values()[index].path


def differences(found: Iterable[Any], expected: Iterable[Any], differs: Any = operator.is_not) -> Iterable[int]:
    return itertools.compress(itertools.count(), map(differs, found, expected))
