"""Checks the arguments of a call against those that a module was traced with."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.utils import _pytree as pytree

from schwann._native import Error
from schwann.torch._sizes import as_line, formula

# Sizes that have passed are remembered, since checking them takes far longer than looking them up.
MOST_REMEMBERED = 4096


class Signature:
    def __init__(
        self,
        forward: inspect.Signature,
        structure: pytree.TreeSpec,
        examples: Mapping[str, object],
        ranges: Mapping[sympy.Expr, range],
        conditions: Sequence[sympy.Basic],
    ) -> None:
        """`examples` are the stand-ins for the leaves of `structure`. All `conditions` on their symbols must hold."""
        self.forward, self.structure, self.ranges, self.conditions = forward, structure, ranges, conditions
        self.positional, self.keywords = pytree.tree_unflatten([None] * structure.num_leaves, structure)
        self.is_flat = all(leaf is None for leaf in [*self.positional, *self.keywords.values()])
        self.expected = {name: outline(example, formula) for name, example in examples.items()}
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
        names += [f"argument {place}" for place in range(len(names), max(len(args), len(self.positional)))]
        given, traced = [*names[: len(args)], *kwargs], [*names[: len(self.positional)], *self.keywords]
        if sorted(given) != sorted(traced):
            raise Error(f"the module was traced with {traced}, and cannot take {given}; trace it with those")
        values = dict(zip(given, [*args, *kwargs.values()], strict=True))
        return tuple(values.pop(name) for name in traced[: len(self.positional)]), values

    def check(self, leaves: Sequence[object]) -> None:
        try:
            found = tuple(map(outline, leaves))
            if found in self.passed:
                return
        except TypeError:
            raise Error("the module was traced with tensors and plain values, and cannot take others") from None
        values: dict[sympy.Symbol, int] = {}
        pairs = [(name, expected, own) for (name, expected), own in zip(self.expected.items(), found, strict=True)]
        for name, (kind, sizes), (own_kind, own_sizes) in pairs:
            if kind != own_kind or len(sizes) != len(own_sizes):
                raise mismatch(name, (kind, sizes), (own_kind, own_sizes))
            for line, size in zip(map(as_line, sizes), own_sizes, strict=True):
                if line:
                    values.setdefault(line[0], sympy.Integer((size - line[2]) // line[1]))
        for name, expected, own in pairs:
            for axis, (size, own_size) in enumerate(zip(expected[1], own[1], strict=True)):
                if size.xreplace(values) != own_size:
                    raise mismatch(name, (expected[0], [size.xreplace(values) for size in expected[1]]), own)
                if (allowed := self.ranges.get(size)) is not None and own_size not in allowed:
                    bounds = f"{allowed.start} to {allowed.stop - 1}"
                    raise Error(f"axis {axis} of `{name}` has {own_size} entries, but was traced for {bounds}")
        for condition in self.conditions:
            if condition.xreplace(values) is sympy.false:
                raise Error(f"the trace holds only if {condition}, but here {values}; trace the module at these sizes")
        if len(self.passed) >= MOST_REMEMBERED:
            self.passed.clear()
        self.passed.add(found)


def outline(value: object, size: Any = None) -> tuple[Any, Sequence[Any]]:
    """What a value is, and its sizes, through `size` if given. An integer may be free, so it counts as a size."""
    sizes: Sequence[Any]
    if isinstance(value, torch.Tensor):
        kind, sizes = (value.dtype if value.is_cpu else f"{value.dtype} on {value.device}"), value.shape
    elif type(value) in (int, torch.SymInt):
        kind, sizes = "the integer", (value,)
    else:
        kind, sizes = repr(value) if value is None or isinstance(value, bool | float | str) else type(value), ()
    return kind, [*map(size, sizes)] if size else sizes


def mismatch(name: str, *outlines: tuple[Any, Sequence[Any]]) -> Error:
    expected, found = (f"{kind} {list(sizes)}" if sizes else kind for kind, sizes in outlines)
    remedy = "pass what the examples were like, or trace it again; `dynamic_shapes` frees axes"
    return Error(f"`{name}` is {found}, but the traced module needs {expected}; {remedy}")
