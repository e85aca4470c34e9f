"""Writes PyTorch's symbolic sizes for the importer, and finds the values from which they can be read."""

from collections.abc import Iterable, Mapping
from fractions import Fraction
from functools import reduce
from typing import Any, NamedTuple, TypeAlias

import sympy
import torch
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

Json: TypeAlias = Any
# Beyond this, a float is no longer meant as a fraction.
LARGEST_DENOMINATOR = 1 << 16


class Inexpressible(Exception):
    """Says why something cannot be written for the importer."""


def size_expr(size: int | torch.SymInt) -> sympy.Expr:
    return size.node.expr if isinstance(size, torch.SymInt) else sympy.Integer(size)


def symbols_in(value: object) -> set[sympy.Symbol]:
    if isinstance(value, torch.SymInt):
        return set(size_expr(value).free_symbols)
    parts = value.shape if isinstance(value, torch.Tensor) else value if isinstance(value, list | tuple) else ()
    return {symbol for part in parts for symbol in symbols_in(part)}


def readable_sizes(value: object) -> list[sympy.Expr]:
    """The sizes that can be read from `value` at run time.

    An integer is passed as the length of an empty tensor, so it counts only if it cannot be negative.
    """
    if isinstance(value, torch.SymInt):
        is_size = value.node.shape_env.bound_sympy(size_expr(value)).lower >= 0
        return [size_expr(value)] if is_size else []
    return [size_expr(size) for size in value.shape] if isinstance(value, torch.Tensor) else []


class Affine(NamedTuple):
    """The size `slope * symbol + offset`, where the slope is positive."""

    symbol: sympy.Symbol
    slope: int
    offset: int

    def solve(self, size: Any) -> Any:
        """The value of the symbol, given that of the `size`."""
        return size if (self.slope, self.offset) == (1, 0) else (size - self.offset) // self.slope


def as_affine(size: sympy.Expr) -> Affine | None:
    offset, term = size.as_coeff_Add()
    slope, symbol = term.as_coeff_Mul()
    is_affine = symbol.is_Symbol and slope.is_Integer and slope > 0 and offset.is_Integer
    return Affine(symbol, int(slope), int(offset)) if is_affine else None


def readable_symbols(value: object) -> list[sympy.Symbol]:
    return [affine.symbol for affine in map(as_affine, readable_sizes(value)) if affine]


def is_implied(condition: sympy.Basic, ranges: Mapping[sympy.Expr, range]) -> bool:
    """Whether `condition` is sure to hold within `ranges`, wherever all sizes are at least 2."""
    condition = condition.func(*condition.args) if condition.args else condition
    bounds = {symbol: ValueRanges(max(own.start, 2), max(own[-1], 2)) for symbol, own in ranges.items()}
    return bool(bound_sympy(condition, bounds).lower)


def combined(kind: str, parts: Iterable[Json]) -> Json:
    return {kind: list(parts)}


def difference(a: Json, b: Json) -> Json:
    return combined("sum", [a, combined("product", [{"int": -1}, b])])


class Sizes:
    """What each of PyTorch's symbols is in terms of the axes of a program's inputs."""

    def __init__(self, names: Mapping[sympy.Symbol, str] | None) -> None:
        """`names` has the user's names for sizes. If it is None, symbols stand for themselves."""
        self.names = names
        self.known: dict[sympy.Symbol, Json] = {}

    def axis(self, size: sympy.Expr, name: str) -> Json:
        """Declares the axis of an input that has `size`. If it is free, and has no name yet, it gets `name`."""
        if size.is_Integer:
            return self.write(size)
        affine = as_affine(size)
        if affine is None:
            return {"symbol": name}
        symbol, slope, offset = affine
        if symbol not in self.known:
            own = {"symbol": (self.names or {}).get(size, name)}
            self.known[symbol] = own
            if size != symbol:
                self.known[symbol] = combined("quotient", [difference(own, {"int": offset}), {"int": slope}])
            return own
        return self.known[symbol] if size == symbol and "symbol" in self.known[symbol] else {"symbol": name}

    def write(self, size: sympy.Expr) -> Json:
        kind = type(size).__name__
        parts = map(self.write, size.args)
        if size.is_Integer:
            return {"int": int(size)}
        if size.is_Symbol:
            return {"symbol": size.name} if self.names is None else self.known[size]
        if size.is_Add or size.is_Mul:
            return combined("sum" if size.is_Add else "product", parts)
        if kind in ("Pow", "PowByNatural") and size.args[1].is_Integer and size.args[1] > 0:
            return combined("product", [next(parts)] * int(size.args[1]))
        if kind in ("FloorDiv", "CleanDiv"):
            return combined("quotient", parts)
        if kind in ("Min", "Max"):
            return reduce(lambda a, b: combined(kind.lower(), [a, b]), parts)
        if kind in ("Mod", "PythonMod"):
            dividend, divisor = parts
            return difference(dividend, combined("product", [divisor, combined("quotient", [dividend, divisor])]))
        # Sizes are not negative, so truncating rounds down.
        if kind in ("FloorToInt", "TruncToInt", "CeilToInt"):
            numerator, denominator = as_ratio(size.args[0])
            if kind == "CeilToInt":
                numerator += denominator - 1
            return combined("quotient", map(self.write, [numerator, denominator]))
        raise Inexpressible(f"the size {size} is not supported")

    def margin(self, condition: sympy.Basic) -> Json:
        """A size that is positive exactly where `condition` holds."""
        kind = type(condition)
        if kind in (sympy.And, sympy.Or):
            combination = "min" if kind is sympy.And else "max"
            return reduce(lambda a, b: combined(combination, [a, b]), map(self.margin, condition.args))
        if not condition.is_Relational:
            raise Inexpressible(f"the condition {condition} is not supported")
        left, right = map(self.write, condition.args)
        above = difference(left, right)
        below = difference(right, left)
        if kind in (sympy.Eq, sympy.Ne):
            distance = combined("max", [above, below])
            return distance if kind is sympy.Ne else difference({"int": 1}, distance)
        gap = above if kind in (sympy.Gt, sympy.Ge) else below
        return gap if kind in (sympy.Gt, sympy.Lt) else combined("sum", [gap, {"int": 1}])


def as_ratio(real: sympy.Expr) -> tuple[sympy.Expr, sympy.Expr]:
    """The integer numerator and denominator of a float that was computed from sizes, if that is exact."""
    kind = type(real).__name__
    if real.is_integer:
        return real, sympy.Integer(1)
    if real.is_Number and (exact := Fraction(float(real))).denominator <= LARGEST_DENOMINATOR:
        return sympy.Integer(exact.numerator), sympy.Integer(exact.denominator)
    parts = [as_ratio(part) for part in real.args]
    if kind == "ToFloat":
        return parts[0]
    if kind in ("IntTrueDiv", "FloatTrueDiv"):
        return parts[0][0] * parts[1][1], parts[0][1] * parts[1][0]
    if real.is_Mul:
        return reduce(lambda a, b: (a[0] * b[0], a[1] * b[1]), parts)
    if real.is_Add:
        return reduce(lambda a, b: (a[0] * b[1] + b[0] * a[1], a[1] * b[1]), parts)
    raise Inexpressible(f"the size {real} is not supported")
