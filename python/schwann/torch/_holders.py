"""The kinds of place in which Python keeps a value that can change, behind one way to read and write them."""

import array
import ctypes
import itertools
import operator
import pickle
import random
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np
import torch

from schwann._native import Error

# The value of an attribute that an object does not have.
MISSING: Any = object()
SCALARS = (bool, int, float, complex, str, bytes, type(None), np.number, np.bool_, torch.dtype, torch.device, range)
CONTAINERS = (list, dict, set, deque)


def is_a(value: object, kinds: Any) -> bool:
    """Unlike `isinstance`, it runs no code of `value`, which may be a lazy proxy."""
    return issubclass(type(value), kinds)


def is_same(old: object, new: object) -> bool:
    """Whether `old` and `new` are one object or equal scalars. NaN equals itself, and 0.0 does not equal -0.0."""
    return old is new or (type(old) is type(new) and is_a(old, SCALARS) and repr(old) == repr(new))


def attributes_of(target: Any) -> Mapping[str, Any]:
    return target if type(target) is dict else target.__dict__


def has_attributes(value: object) -> bool:
    """Whether `value` has a `__dict__` of its own."""
    return is_a(value, threading.local) or (type(value).__dictoffset__ != 0 and not is_a(value, type))


def views_of(container: Any) -> list[Any]:
    """Live views of the contents of `container`. A dict has its keys and its values."""
    if not is_a(container, dict):
        return [container]
    base: Any = OrderedDict if is_a(container, OrderedDict) else dict
    return [base.keys(container), base.values(container)]


def items_of(container: Any) -> list[Any]:
    return [*itertools.chain.from_iterable(views_of(container))]


def parts_of(value: Any) -> list[Any] | None:
    """All that a container or a plain object consists of, or `None` if it may have more than can be seen."""
    kind: Any = type(value)
    if kind in (*CONTAINERS, OrderedDict) or is_a(value, tuple):
        return items_of(value)
    has_slots = any(vars(base).get("__slots__") for base in kind.__mro__)
    if has_slots or not has_attributes(value) or is_a(value, torch.nn.Module):
        return None
    if is_a(value, CONTAINERS):
        return [*items_of(value), vars(value)]
    return [vars(value)] if kind.__new__ is object.__new__ or kind is SimpleNamespace else None


class Holder:
    """Something that can change. `path` tells the user how the module reaches it."""

    def __init__(self, target: Any, path: str) -> None:
        self.target = target
        self.path = path


class Namespace(Holder):
    """The attributes of an object, a class or a Python module, or the globals of a function."""

    def __init__(self, target: Any, path: str) -> None:
        super().__init__(target, path)
        self.before = dict(attributes_of(target))
        # The attributes that the code names. Other attributes may change freely.
        self.names: dict[str, None] = {}

    def path_of(self, name: str) -> str:
        return f"{self.path}.{name}" if self.path else name

    def read(self, name: str) -> Any:
        return attributes_of(self.target).get(name, MISSING)

    def write(self, name: str, value: Any) -> None:
        if is_a(self.target, type):
            set_attribute(self.target, name, value)
            return
        attributes: Any = attributes_of(self.target)
        if value is MISSING:
            attributes.pop(name, None)
        else:
            attributes[name] = value


class Field(Holder):
    """An attribute that is in no `__dict__`: a slot, a closure's cell, or the defaults of a function."""

    def __init__(self, target: Any, name: str, path: str) -> None:
        super().__init__(target, path)
        self.name = name
        self.before = self.read()

    def read(self) -> Any:
        try:
            return object.__getattribute__(self.target, self.name)
        except (AttributeError, ValueError):
            return MISSING

    def write(self, value: Any) -> None:
        if value is MISSING:
            object.__delattr__(self.target, self.name)
        else:
            object.__setattr__(self.target, self.name, value)


class Container(Holder):
    """A list, dict, set or deque, with all its items."""

    def __init__(self, target: Any, path: str) -> None:
        super().__init__(target, path)
        self.before = self.read()

    def read(self) -> list[Any]:
        return items_of(self.target)

    def write(self, items: list[Any]) -> None:
        # The methods of a subclass did their own work when the module called them.
        base: Any = next(kind for kind in (OrderedDict, *CONTAINERS) if is_a(self.target, kind))
        base.clear(self.target)
        if is_a(self.target, dict):
            for key, value in pairs_in(items):
                base.__setitem__(self.target, key, value)
        elif base is set:
            set.update(self.target, items)
        else:
            base.extend(self.target, items)


def pairs_in(items: list[Any]) -> Iterable[tuple[Any, Any]]:
    """The keys and values among the items of a dict."""
    return zip(items[: len(items) // 2], items[len(items) // 2 :], strict=True)


def set_attribute(target: type, name: str, value: Any) -> None:
    if value is not MISSING:
        type.__setattr__(target, name, value)
    elif name in vars(target):
        type.__delattr__(target, name)


class Accessor(NamedTuple):
    """How to read and write what an object keeps outside Python's sight."""

    kind: type | tuple[type, ...]
    read: Callable[[Any], Any]
    write: Callable[[Any, Any], object]
    # A generator's state matters only if the module has drawn from it.
    is_generator: bool


def fill_array(array: Any, state: Any) -> None:
    shape, dtype, elements = state
    array[...] = np.frombuffer(elements, dtype).reshape(shape)


def fill_bytes(target: Any, state: bytes) -> None:
    memoryview(target).cast("B")[:] = state


def refuse_iterator(iterator: object, state: object = None) -> None:
    raise Error(
        f"the module takes a value from a `{type(iterator).__name__}`, which a compiled step cannot repeat; "
        "take the value between steps, and pass it as an argument"
    )


ACCESSORS = [
    Accessor(random.SystemRandom, lambda _: None, lambda _, state: None, True),
    Accessor(random.Random, random.Random.getstate, random.Random.setstate, True),
    Accessor(
        np.random.RandomState,
        lambda generator: pickle.dumps(generator.get_state(legacy=False)),
        lambda generator, state: generator.set_state(pickle.loads(state)),
        True,
    ),
    Accessor(
        np.random.Generator,
        lambda generator: pickle.dumps(generator.bit_generator.state),
        lambda generator, state: setattr(generator.bit_generator, "state", pickle.loads(state)),
        True,
    ),
    Accessor(np.ndarray, lambda array: (array.shape, array.dtype, array.tobytes()), fill_array, False),
    Accessor(bytearray, bytes, lambda array, state: array.__setitem__(slice(None), state), False),
    Accessor((array.array, ctypes._SimpleCData, ctypes.Array, ctypes.Structure), bytes, fill_bytes, False),
    Accessor(
        ContextVar, lambda variable: Identity(variable.get(MISSING)), lambda own, state: own.set(state.value), False
    ),
    Accessor(Iterator, lambda iterator: (operator.length_hint(iterator), repr(iterator)), refuse_iterator, True),
]

# The elements of a tensor that Python has read. A forward pass cannot change them.
ELEMENTS = Accessor(torch.Tensor, torch.Tensor.tolist, lambda _, state: None, False)


class Identity:
    """Compares a value as `is_same` does."""

    def __init__(self, value: object) -> None:
        self.value = value

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Identity) and is_same(self.value, other.value)


class OpaqueState(Holder):
    """The elements of an array, or the state of a generator of random numbers."""

    def __init__(self, target: Any, accessor: Accessor, path: str) -> None:
        super().__init__(target, path)
        self.accessor = accessor
        self.before = self.read()

    def read(self) -> Any:
        return self.accessor.read(self.target)

    def write(self, state: Any) -> None:
        self.accessor.write(self.target, state)
