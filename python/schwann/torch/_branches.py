"""Finds the sizes for which a module takes another branch than it did when it was exported.

PyTorch takes every free size to be at least 2. It decides `if x.shape[0] == 1` from that, and leaves no guard.
"""

import itertools
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import sympy
import torch
from torch.export import ExportedProgram
from torch.fx import GraphModule

from schwann._native import Error
from schwann.torch._program import operator_of, value_of
from schwann.torch._sizes import is_implied, size_expr

RELATIONS = {
    "__eq__": sympy.Eq,
    "__ne__": sympy.Ne,
    "__lt__": sympy.Lt,
    "__le__": sympy.Le,
    "__gt__": sympy.Gt,
    "__ge__": sympy.Ge,
}
OPPOSITES = {sympy.Eq: sympy.Ne, sympy.Lt: sympy.Ge, sympy.Le: sympy.Gt}
OPPOSITES |= {opposite: relation for relation, opposite in OPPOSITES.items()}
PYTORCH = Path(torch.__file__).parent
# Each combination of the comparisons that are found to make no difference costs one more export.
MAX_HARMLESS = 3


class Comparisons:
    """Records the comparisons of free sizes that the module's own code makes while it is exported."""

    def __init__(self, flipped: Collection[sympy.Basic] = ()) -> None:
        """The comparisons in `flipped` give the module the opposite answer."""
        self.flipped = flipped
        # Each comparison as it held for the examples. They are not simplified, which would assume that sizes are not 0.
        self.held: dict[sympy.Basic, None] = {}

    @contextmanager
    def watch(self) -> Iterator[None]:
        with ExitStack() as patches:
            for kind in [torch.SymInt, torch.SymFloat]:
                for name, relation in [*RELATIONS.items(), ("__bool__", sympy.Ne)]:
                    patches.enter_context(mock.patch.object(kind, name, self.watched(getattr(kind, name), relation)))
            yield

    def watched(self, compare: Callable[..., Any], relation: Any) -> Callable[..., Any]:
        def method(size: Any, *others: Any) -> Any:
            result = compare(size, *others)
            if not is_in_module(sys._getframe(1).f_code.co_filename):
                return result
            holds = result.node.hint if isinstance(result, torch.SymBool) else result
            other = others[0] if others else 0
            if not isinstance(holds, bool) or not isinstance(other, int | float | torch.SymInt | torch.SymFloat):
                return result
            sides = [side.node.expr if hasattr(side, "node") else sympy.sympify(+side) for side in [size, other]]
            condition = (relation if holds else OPPOSITES[relation])(*sides, evaluate=False)
            self.held[condition] = None
            return not holds if condition in self.flipped else result

        return method


def is_in_module(file: str) -> bool:
    """Whether `file` has a model's code. Outside `torch.nn`, PyTorch compares sizes only to choose between equivalents."""
    folder = f"{PYTORCH}/"
    return not file.startswith(folder) or file.startswith(f"{folder}nn/")


def squeezed_sizes(exported: ExportedProgram) -> Iterator[sympy.Expr]:
    """The free sizes of the axes that `squeeze` would take away if they were 1. Its decomposition no longer names them."""
    for module in exported.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, GraphModule) else ():
            if operator_of(node).startswith("aten.squeeze"):
                shape = value_of(node.args[0]).shape
                axes = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim", range(len(shape)))
                sizes = [shape[axis] for axis in ([axes] if isinstance(axes, int) else axes) if shape]
                yield from (size_expr(size) for size in sizes if isinstance(size, torch.SymInt))


class BranchGuards:
    """The guards that a trace needs on its sizes, beyond PyTorch's own."""

    def __init__(self, exported: ExportedProgram, comparisons: Comparisons, ranges: Mapping[sympy.Expr, range]) -> None:
        """`exported` has not been decomposed yet. `ranges` has the range of each of its free sizes."""
        self.exported = exported
        self.comparisons = comparisons
        self.ranges = dict(ranges)
        self.conditions: list[sympy.Basic] = []
        self.harmless: list[sympy.Basic] = []

    def guard(self, export_again: Callable[[Comparisons], ExportedProgram], simplify: Callable[[Any], Any]) -> None:
        """Narrows the `ranges`, and adds `conditions`. `simplify` applies PyTorch's replacements of symbols to a size."""
        squeezes = [sympy.Ne(size, 1, evaluate=False) for size in squeezed_sizes(self.exported)]
        for given in [*squeezes, *self.comparisons.held]:
            condition = type(given)(*map(simplify, given.args), evaluate=False)
            if not condition.free_symbols or not condition.free_symbols <= self.ranges.keys():
                continue
            if not is_implied(condition, self.ranges):
                self.conditions.append(condition)
            elif self.can_fail(condition) and (given in squeezes or not self.is_harmless(given, export_again)):
                self.exclude_failures(condition)

    def can_fail(self, condition: sympy.Basic) -> bool:
        """Whether a `condition` that holds wherever all sizes are at least 2 can fail at a size of 0 or 1."""
        symbols = list(condition.free_symbols)
        smallest = [self.ranges[symbol][:3] for symbol in symbols]
        for sizes in itertools.product(*smallest):
            try:
                if not condition.xreplace(dict(zip(symbols, map(sympy.Integer, sizes), strict=True))):
                    return True
            except ZeroDivisionError:
                return True
        return False

    def exclude_failures(self, condition: sympy.Basic) -> None:
        """Narrows the ranges until `condition` holds. It gives up 0 before 1, and later axes before the batch."""
        symbols = [symbol for symbol in reversed(self.ranges) if symbol in condition.free_symbols]
        for lowest, symbol in itertools.product([1, 2], symbols):
            if self.can_fail(condition):
                self.ranges[symbol] = range(max(lowest, self.ranges[symbol].start), self.ranges[symbol].stop)

    def is_harmless(self, condition: sympy.Basic, export_again: Callable[[Comparisons], ExportedProgram]) -> bool:
        """Whether the graph is the same if `condition` fails, as with `length > 1 and mask is None` where there is a mask."""
        if len(self.harmless) == MAX_HARMLESS:
            return False
        for count in range(len(self.harmless) + 1):
            for others in itertools.combinations(self.harmless, count):
                comparisons = Comparisons({condition, *others})
                try:
                    other = export_again(comparisons)
                except Error:
                    # The module refuses such sizes, or does what cannot be exported.
                    return False
                if not (comparisons.held.keys() <= self.comparisons.held.keys() and is_same(self.exported, other)):
                    return False
        self.harmless.append(condition)
        return True


def is_same(first: ExportedProgram, second: ExportedProgram) -> bool:
    def structure(exported: ExportedProgram) -> object:
        code = [module.code for module in exported.graph_module.modules() if isinstance(module, GraphModule)]
        return code, exported.graph_signature, exported.call_spec.out_spec, list(exported.constants)

    def is_equal(a: torch.Tensor, b: torch.Tensor) -> bool:
        return a is b or (a.dtype == b.dtype and torch.equal(a, b))

    constants = zip(first.constants.values(), second.constants.values(), strict=False)
    return structure(first) == structure(second) and all(is_equal(a, b) for a, b in constants)
