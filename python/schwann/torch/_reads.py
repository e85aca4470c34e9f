"""Finds the Python values that a forward pass can have read or written.

Python reaches a value only by a name in the code that runs, or by `getattr` and `vars`. So while the forward pass runs, each
function that is called adds its names, and every object that the module and the globals lead to by those names is copied,
shallowly, before that function can change it. A list or a dict counts whole.
"""

import builtins
import dis
import functools
import gc
import logging
import operator
import os
import random
import sys
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import (
    BuiltinMethodType,
    CodeType,
    FrameType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

import numpy as np
import torch

from schwann.torch._holders import (
    ACCESSORS,
    CONTAINERS,
    MISSING,
    SCALARS,
    Container,
    Field,
    Holder,
    Identity,
    Namespace,
    OpaqueState,
    has_attributes,
    is_a,
    items_of,
    pairs_in,
    refuse_iterator,
)

# These packages run the capture itself, or have no state that a model sets; but for the parts that follow.
INFRASTRUCTURE = {*sys.stdlib_module_names, "torch", "numpy", "sympy", "mpmath", "optree", "schwann"}
MODEL_CODE = ("torch.nn.", "torch.distributions.", "torch.ao.", "os.", "collections.")
# Objects that only hold others, and always the same ones.
WRAPPERS = (
    *(tuple, frozenset, slice, MappingProxyType, MethodType, BuiltinMethodType),
    *(functools.partial, property, staticmethod, classmethod),
    *(type(view) for view in [{}.keys(), {}.values(), {}.items()]),
)
# Functions whose results come from outside Python.
CLOCKS = {"time", "perf_counter", "monotonic", "process_time", "time_ns", "perf_counter_ns", "monotonic_ns"}
EXTERNAL = {*CLOCKS, "datetime.now", "datetime.utcnow", "datetime.today", "date.today", "open"}
BUILTINS = {name: getattr(builtins, name) for name in ["getattr", "hasattr", "setattr", "delattr", "vars", "next"]}


@functools.cache
def is_model_code(module_name: object) -> bool:
    name = str(module_name)
    return name.partition(".")[0] not in INFRASTRUCTURE or f"{name}.".startswith(MODEL_CODE)


class CodeNames(NamedTuple):
    """The names in the bytecode of one function."""

    attributes: set[str]
    globals: set[str]
    imports: set[str]
    # The variables and attributes whose `__dict__` it takes.
    opened: set[str]


@functools.lru_cache(maxsize=4096)
def names_in(code: CodeType) -> CodeNames:
    names = CodeNames(set(), set(), set(), set())
    previous: Any = None
    for instruction in dis.get_instructions(code):
        name, operation = instruction.argval, instruction.opname
        if instruction.opcode in dis.hasname:
            if operation == "IMPORT_NAME":
                names.imports.add(name)
            elif "GLOBAL" in operation or "NAME" in operation:
                names.globals.add(name)
            elif name == "__dict__":
                # One instruction may load two variables.
                names.opened.add(previous[-1] if isinstance(previous, tuple) and previous else str(previous))
            else:
                names.attributes.add(name)
        if operation != "EXTENDED_ARG":
            previous = name
    return names


class Reads:
    """What the code that runs within `recording` can reach."""

    def __init__(self) -> None:
        self.holders: list[Holder] = []
        # Every object that has been reached, by its `id`, and its path for messages.
        self.objects: dict[int, Any] = {}
        self.paths: dict[int, str] = {}
        # The names of attributes that the code has used.
        self.names = {"forward", "_modules", "_parameters", "_buffers", "__wrapped__"}
        self.external: str | None = None
        """Something that the code has called, and that gives another result each time."""
        self._namespaces: dict[int, Namespace] = {}
        self._opened: set[str] = set()
        self._called: set[CodeType] = set()
        self._scopes: set[tuple[CodeType, int]] = set()
        # What is to be followed once a name has been used, or the code of a function has run.
        self._waiting: dict[str | CodeType, list[Callable[[], None]]] = defaultdict(list)
        self._pending: list[tuple[Any, str]] = []
        self._importing: FrameType | None = None
        by_name = {name: self._by_name(BUILTINS[name]) for name in ["getattr", "hasattr", "setattr", "delattr"]}
        self._replacements = by_name | {"vars": self._vars, "next": self._next}

    @contextmanager
    def recording(self, module: torch.nn.Module) -> Iterator[None]:
        self._reach(module, "module")
        self._reach(random.random.__self__, "random")  # type: ignore[attr-defined]
        self._reach(np.random.mtrand._rand, "numpy.random")
        self._walk()
        profiler: Any = sys.getprofile()
        try:
            with self._hooked(self._on_event, self._replacements):
                yield
        finally:
            # `cProfile` shows itself as an object that cannot be called.
            sys.setprofile(profiler if callable(profiler) else None)
            if hasattr(profiler, "enable"):
                profiler.enable()

    def paused(self) -> Any:
        """Suspends recording, as for PyTorch's operators, which make thousands of calls while they are traced."""
        return self._hooked(None, BUILTINS)

    @contextmanager
    def _hooked(self, hook: Any, functions: dict[str, Any]) -> Iterator[None]:
        scope = builtins.__dict__
        earlier_hook = self._on_event if sys.getprofile() == self._on_event else None
        earlier = {name: scope[name] for name in functions}
        scope.update(functions)
        sys.setprofile(hook)
        try:
            yield
        finally:
            sys.setprofile(earlier_hook)
            scope.update(earlier)

    def _is_called_by_model(self) -> bool:
        """Whether the model called a replaced builtin. Other threads and this class call those too."""
        if self._importing or sys.getprofile() != self._on_event:
            return False
        caller = sys._getframe(2).f_globals.get("__name__")
        return caller == "dataclasses" or is_model_code(caller)

    def _by_name(self, builtin: Callable[..., Any]) -> Callable[..., Any]:
        def replacement(target: object, name: str, /, *rest: Any) -> Any:
            if type(name) is str and name not in self.names and self._is_called_by_model():
                with self.paused():
                    self._use(name)
                    self._walk()
            return builtin(target, name, *rest)

        return replacement

    def _vars(self, *target: object) -> Any:
        if not target:
            return sys._getframe(1).f_locals
        if self._is_called_by_model():
            with self.paused():
                self._open(target[0])
                self._walk()
        return BUILTINS["vars"](*target)

    def _next(self, iterator: Any, /, *default: Any) -> Any:
        # An iterator that is written in Python keeps its place in attributes.
        is_opaque = id(iterator) in self.objects and not is_model_code(type(iterator).__module__)
        if is_opaque and self._is_called_by_model():
            refuse_iterator(iterator)
        return BUILTINS["next"](iterator, *default)

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        if self._importing:
            if event == "return" and frame is self._importing:
                self._importing = None
                builtins.__dict__.update(self._replacements)
        elif event == "call":
            self._on_call(frame)
        elif event == "return":
            if self._opened and is_model_code(frame.f_globals.get("__name__")):
                self._open_variables(frame)
        elif event == "c_call":
            name = argument.__qualname__
            if argument is os.urandom or (name in EXTERNAL and is_model_code(frame.f_globals.get("__name__"))):
                self.external = f"{name}()"

    def _on_call(self, frame: FrameType) -> None:
        code = frame.f_code
        if code.co_name == "_find_and_load":
            # An import is no part of the step, and must not keep the replacements of builtins.
            self._importing = frame
            builtins.__dict__.update(BUILTINS)
            return
        if code is random.Random.seed.__code__ and frame.f_locals["a"] is None:
            self.external = "random.Random()"
        if code not in self._called:
            self._called.add(code)
            self._release(code)
        if is_model_code(frame.f_globals.get("__name__")):
            if (code, id(frame.f_globals)) not in self._scopes:
                self._scopes.add((code, id(frame.f_globals)))
                self._use_names_of(frame)
            self._open_variables(frame)
        elif self._is_method_of_reached_object(frame):
            for name in names_in(code).attributes:
                self._use(name)
        self._walk()

    def _is_method_of_reached_object(self, frame: FrameType) -> bool:
        """A model may keep its values in objects of the standard library, such as a `ConfigParser` or an `Event`."""
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        is_method = package in sys.stdlib_module_names and frame.f_code.co_varnames[:1] == ("self",)
        return is_method and id(frame.f_locals.get("self")) in self.objects

    def _use_names_of(self, frame: FrameType) -> None:
        names = names_in(frame.f_code)
        scope = frame.f_globals
        self._opened |= names.opened
        for name in names.attributes:
            self._use(name)
        if id(scope) not in self._namespaces:
            self._add_namespace(scope, "")
        namespace = self._namespaces[id(scope)]
        for name in [*names.globals, *(namespace.before if "globals" in names.globals else ())]:
            self._follow(namespace, name)
        for name in names.imports:
            for imported in [name, name.partition(".")[0], f"{scope.get('__package__')}.{name}".rstrip(".")]:
                self._reach(sys.modules.get(imported), imported)

    def _open_variables(self, frame: FrameType) -> None:
        """A function that takes an object's `__dict__` can read any attribute of it."""
        names = names_in(frame.f_code).opened
        # `nn.Module` only looks for its parameters there.
        if not names or frame.f_globals.get("__name__") == torch.nn.Module.__module__:
            return
        for name in names:
            self._open(frame.f_locals.get(name, frame.f_globals.get(name)))
            if name in names_in(frame.f_code).attributes:
                for namespace in list(self._namespaces.values()):
                    self._open(namespace.before.get(name))
        self._walk()

    def _open(self, target: object) -> None:
        namespace = self._namespaces.get(id(target))
        if namespace:
            self._reach(BUILTINS["vars"](target), f"{namespace.path}.__dict__")

    def _use(self, name: str) -> None:
        if name not in self.names:
            self.names.add(name)
            self._release(name)

    def _release(self, key: str | CodeType) -> None:
        for follow in self._waiting.pop(key, []):
            follow()

    def _once_used(self, name: str, follow: Callable[..., None], *arguments: Any) -> None:
        if name in self.names:
            follow(*arguments)
        else:
            self._waiting[name].append(functools.partial(follow, *arguments))

    def _follow(self, namespace: Namespace, name: str) -> None:
        if name not in namespace.names:
            namespace.names[name] = None
            self._reach(namespace.before.get(name), namespace.path_of(name))

    def _follow_field(self, target: object, name: str, path: str) -> None:
        field = Field(target, name, path)
        self.holders.append(field)
        self._reach(field.before, path)

    def _add_namespace(self, target: Any, path: str) -> Namespace:
        namespace = self._namespaces[id(target)] = Namespace(target, path)
        self.holders.append(namespace)
        return namespace

    def _reach(self, value: object, path: str) -> None:
        if id(value) not in self.objects and value is not MISSING and not is_a(value, SCALARS):
            self.objects[id(value)] = value
            self.paths[id(value)] = path
            self._pending.append((value, path))

    def _walk(self) -> None:
        while self._pending:
            self._visit(*self._pending.pop())

    def _visit(self, value: Any, path: str) -> None:
        if is_a(value, (torch.Tensor, logging.Logger)):
            return
        if is_a(value, ModuleType):
            if is_model_code(value.__name__):
                self._visit_attributes(value, path)
            return
        if is_a(value, type):
            if is_model_code(value.__module__):
                self._visit_attributes(value, value.__name__)
                for base in value.__bases__:
                    self._reach(base, path)
            return
        if is_a(value, CONTAINERS):
            self._visit_container(value, path)
        elif is_a(value, FunctionType):
            self._visit_function(value)
        elif is_a(value, WRAPPERS):
            for index, part in enumerate(items_of(value) if is_a(value, tuple) else gc.get_referents(value)):
                self._reach(part, f"{path}[{index}]" if is_a(value, tuple) else path)
        elif is_a(value, weakref.ref):
            self._reach(value(), path)
        elif is_a(value, (operator.attrgetter, operator.methodcaller)):
            for name in ".".join(map(str, value.__reduce__()[1])).split("."):
                self._use(name)
        else:
            self._visit_state(value, path)
        self._reach(type(value), path)
        # Of the many functions that classes have, few have attributes.
        if has_attributes(value) and not (is_a(value, FunctionType) and not value.__dict__):
            self._visit_attributes(value, path)
        for base in type(value).__mro__:
            if "__slots__" in base.__dict__:
                for name, slot in base.__dict__.items():
                    if is_a(slot, MemberDescriptorType):
                        self._once_used(name, self._follow_field, value, name, f"{path}.{name}")

    def _visit_attributes(self, value: object, path: str) -> None:
        namespace = self._add_namespace(value, path)
        for name, attribute in namespace.before.items():
            # Python calls special methods without naming them.
            if is_a(value, type) and name.startswith("__") and is_a(attribute, FunctionType):
                self._follow(namespace, name)
            else:
                self._once_used(name, self._follow, namespace, name)

    def _visit_container(self, value: object, path: str) -> None:
        container = Container(value, path)
        self.holders.append(container)
        if not is_a(value, dict):
            for index, item in enumerate(container.before):
                self._reach(item, f"{path}[{index}]")
            return
        owner, _, last = path.rpartition(".")
        for key, item in pairs_in(container.before):
            self._reach(key, path)
            if last in ("_modules", "_parameters", "_buffers"):
                self._reach(item, f"{owner}.{key}")
            else:
                self._reach(item, f"{path}[{key!r}]" if is_a(key, SCALARS) else f"{path}[...]")

    def _visit_function(self, function: FunctionType) -> None:
        code = function.__code__
        if code not in self._called:
            self._waiting[code].append(functools.partial(self._visit_function, function))
            return
        for name in ["__code__", "__defaults__", "__kwdefaults__"]:
            self._follow_field(function, name, f"{function.__name__}.{name}")
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._follow_field(cell, "cell_contents", name)

    def _visit_state(self, value: object, path: str) -> None:
        for accessor in ACCESSORS:
            if is_a(value, accessor.kind):
                if accessor.write is refuse_iterator and is_model_code(type(value).__module__):
                    return
                state = OpaqueState(value, accessor, path)
                self.holders.append(state)
                if isinstance(state.before, Identity):
                    self._reach(state.before.value, path)
                return
