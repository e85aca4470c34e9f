"""Checks the arguments of a call against those that a module was traced with."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch.utils import _pytree as pytree

from schwann._native import Error
from schwann.torch._sizes import as_affine, size_expr

# Sizes that have passed are remembered, since checking them takes far longer than looking them up.
MAX_CACHED_SIGNATURES = 4096


class ValueType(NamedTuple):
    """What is checked of one argument."""

    # The dtype of a tensor, or a description of any other value.
    kind: Any
    sizes: Sequence[Any]

    def __str__(self) -> str:
        return f"{self.kind} {list(self.sizes)}" if self.sizes else str(self.kind)


class Signature:
    """The arguments that a traced module takes: their structure, their types and the sizes that are allowed."""

    def __init__(
        self,
        forward: inspect.Signature,
        structure: pytree.TreeSpec,
        examples: Mapping[str, object],
        ranges: Mapping[sympy.Expr, range],
        conditions: Sequence[sympy.Basic],
    ) -> None:
        """`examples` are the fake tensors for the leaves of `structure`. All `conditions` on their symbols must hold."""
        self.forward = forward
        self.structure = structure
        self.ranges = ranges
        self.conditions = conditions
        self.positional, self.keywords = pytree.tree_unflatten([None] * structure.num_leaves, structure)
        self.is_flat = all(leaf is None for leaf in [*self.positional, *self.keywords.values()])
        self.expected = {name: ValueType(*outline(example, size_expr)) for name, example in examples.items()}
        self.passed: set[tuple[object, ...]] = set()

    def leaves(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
        """The values in the arguments, in the order of the graph's inputs."""
        if len(args) != len(self.positional) or kwargs.keys() != self.keywords.keys():
            args, kwargs = self.rebound(args, kwargs)
        kwargs = {name: kwargs[name] for name in self.keywords}
        if self.is_flat:
            return [*args, *kwargs.values()]
        leaves, structure = pytree.tree_flatten((args, kwargs))
        if structure != self.structure:
            found, expected = map(pytree.treespec_pprint, [structure, self.structure])
            raise Error(f"the arguments are laid out as {found}, but the module was traced with {expected}")
        return list(leaves)

    def rebound(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The same call, with each argument passed as it was in the trace."""
        kinds = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
        names = [name for name, parameter in self.forward.parameters.items() if parameter.kind in kinds]
        names += [f"argument {index}" for index in range(len(names), max(len(args), len(self.positional)))]
        given = [*names[: len(args)], *kwargs]
        traced = [*names[: len(self.positional)], *self.keywords]
        if sorted(given) != sorted(traced):
            raise Error(f"the module was traced with {traced}, and cannot take {given}; trace it with those")
        values = dict(zip(given, [*args, *kwargs.values()], strict=True))
        return tuple(values.pop(name) for name in traced[: len(self.positional)]), values

    def check(self, leaves: Sequence[object]) -> None:
        """Raises an `Error` unless the trace holds for these `leaves`."""
        try:
            found = tuple(map(outline, leaves))
            if found in self.passed:
                return
        except TypeError:
            raise Error("the module was traced with tensors and plain values, and cannot take others") from None
        types = {name: ValueType(*own) for name, own in zip(self.expected, found, strict=True)}
        values = self.solve_symbols(types)
        for name, given in types.items():
            self.check_sizes(name, given, values)
        for condition in self.conditions:
            if condition.xreplace(values) is sympy.false:
                raise Error(f"the trace holds only if {condition}, but here {values}; trace the module at these sizes")
        if len(self.passed) >= MAX_CACHED_SIGNATURES:
            self.passed.clear()
        self.passed.add(found)

    def solve_symbols(self, types: Mapping[str, ValueType]) -> dict[sympy.Symbol, sympy.Integer]:
        """The value of each symbol, from the first axis that has it. Each argument must have its kind and rank."""
        values: dict[sympy.Symbol, sympy.Integer] = {}
        for name, given in types.items():
            expected = self.expected[name]
            if given.kind != expected.kind or len(given.sizes) != len(expected.sizes):
                raise mismatch(name, expected, given)
            for expected_size, size in zip(expected.sizes, given.sizes, strict=True):
                if affine := as_affine(expected_size):
                    values.setdefault(affine.symbol, sympy.Integer(affine.solve(size)))
        return values

    def check_sizes(self, name: str, given: ValueType, values: Mapping[sympy.Symbol, sympy.Integer]) -> None:
        expected = self.expected[name]
        needed = [size.xreplace(values) for size in expected.sizes]
        for axis, size in enumerate(given.sizes):
            if needed[axis] != size:
                raise mismatch(name, ValueType(expected.kind, needed), given)
            allowed = self.ranges.get(expected.sizes[axis])
            if allowed is not None and size not in allowed:
                bounds = f"{allowed.start} to {allowed.stop - 1}"
                raise Error(f"axis {axis} of `{name}` has {size} entries, but was traced for {bounds}")


def outline(value: object, size: Any = None) -> tuple[Any, Sequence[Any]]:
    """The fields of a `ValueType`, as a plain tuple since every call needs them. `size` converts each size.

    An integer may be free, so it counts as a size.
    """
    sizes: Sequence[Any]
    if isinstance(value, torch.Tensor):
        kind = value.dtype if value.is_cpu else f"{value.dtype} on {value.device}"
        sizes = value.shape
    elif type(value) in (int, torch.SymInt):
        kind = "the integer"
        sizes = (value,)
    else:
        kind = repr(value) if value is None or isinstance(value, bool | float | str) else type(value)
        sizes = ()
    return kind, [*map(size, sizes)] if size else sizes


def mismatch(name: str, expected: ValueType, found: ValueType) -> Error:
    remedy = "pass what the examples were like, or trace it again; `dynamic_shapes` frees axes"
    return Error(f"`{name}` is {found}, but the traced module needs {expected}; {remedy}")
