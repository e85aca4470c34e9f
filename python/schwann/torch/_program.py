"""Writes nodes of an FX graph as the JSON that the importer reads (`crates/import/torch/src/program.rs`)."""

import json
import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.fx import Node

from schwann import _native
from schwann.torch._cuda import DEVICE_TYPES
from schwann.torch._sizes import Inexpressible, Json, Sizes, readable_sizes, size_expr

OPERATORS = frozenset(_native.aten_operators())
DTYPES = {
    getattr(torch, name): name
    for name in ["float64", "float32", "float16", "bfloat16", "int64", "int32", "int16", "int8", "uint8", "bool"]
}
# Stands for a gradient that was not asked for.
ABSENT: Json = {"dtype": "float32", "shape": []}
# Stands for the result of an assertion, which has none in PyTorch.
PASSED: Json = {"dtype": "bool", "shape": []}
# Arguments that say how a result is stored, or whose effect shows in its type.
UNWRITTEN = {"device", "layout", "pin_memory", "memory_format", "non_blocking", "dtype"}


def value_of(node: Node) -> Any:
    """The example value of `node`: a fake tensor, a symbolic number, or a list of those."""
    return node.meta.get("val")


def is_item(node: Node) -> bool:
    """Whether `node` only picks one of another node's results."""
    return node.target is operator.getitem


def operator_of(node: Node) -> str:
    is_named = isinstance(node.target, torch._ops.OpOverload)
    return str(node.target if is_named else getattr(node.target, "__name__", node.target))


def is_assertion(node: Node) -> bool:
    """Whether `node` checks the element of a tensor."""
    return operator_of(node).startswith("aten._assert_async")


def is_random(node: Node) -> bool:
    """Whether `node` draws random numbers. PyTorch tags attention as random even without dropout."""
    declared = [argument.name for argument in node.target._schema.arguments] if hasattr(node.target, "_schema") else []
    if "dropout_p" in declared:
        return bool((dict(zip(declared, node.args, strict=False)) | node.kwargs).get("dropout_p"))
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def origin(node: Node) -> str:
    """A name for profiles and errors: the path of the node's module, and the node's own name."""
    innermost = next(reversed(node.meta.get("nn_module_stack", {}).values()), [""])
    path = innermost[0].removeprefix("L['self']").lstrip(".")
    return f"{path}/{node.name}" if path else str(node.name)


class Writer:
    """Writes one program. Values have the names of their nodes, unless `names` has others."""

    def __init__(self, sizes: Sizes, names: Mapping[Node, str], draws: bool = False) -> None:
        """A program that `draws` random numbers itself takes an RNG key as one more input."""
        self.draws = draws
        self.variables: list[tuple[str, Json]] = []
        self.sizes = sizes
        self.names = names
        self.types: dict[str, Json] = {}
        self.inputs: list[Json] = []
        self.nodes: list[Json] = []
        self.assertions: list[str] = []
        self.conditions: list[Json] = []
        # For inputs and outputs that are passed with their axes in another order than their own.
        self.orders: dict[Node, Sequence[int]] = {}

    def name(self, node: Node) -> str:
        # No name that a user can give to a parameter or an input begins like this.
        return self.names.get(node, f"%{node.name}")

    def add_inputs(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            name = self.name(node)
            sizes = readable_sizes(value_of(node))
            shape = [self.sizes.axis(size, f"{name}.{axis}") for axis, size in enumerate(sizes)]
            if isinstance(value_of(node), torch.SymInt):
                shape.append({"int": 0})
            self.inputs.append({"name": name, "shape": shape, "order": self.orders.get(node)})
        # Only now are all symbols known.
        for node, declared in zip(nodes, self.inputs, strict=True):
            is_number = isinstance(value_of(node), torch.SymInt)
            empty = {"dtype": "float32", "shape": declared["shape"]}
            self.types[self.name(node)] = empty if is_number else self.type_of(value_of(node))

    def add(self, node: Node) -> None:
        if operator_of(node) not in OPERATORS:
            raise Inexpressible("schwann lacks this operator")
        if node.meta.get("unbacked_bindings"):
            raise Inexpressible("the size of its result depends on data")
        has_several = isinstance(value_of(node), list | tuple)
        results = value_of(node) if has_several else [value_of(node)]
        named = [(item.args[1], item) for item in node.users if is_item(item)] if has_several else [(0, node)]
        if is_assertion(node):
            types = [PASSED]
            self.assertions.append(self.name(node))
        else:
            types = [ABSENT if result is None and has_several else self.type_of(result) for result in results]
        written = {
            "operator": operator_of(node),
            "origin": origin(node),
            "arguments": list(self.arguments(node)),
            "results": types,
            "names": [(index, self.name(item)) for index, item in named],
        }
        self.nodes.append(written)

    def add_condition(self, condition: sympy.Basic) -> None:
        """Adds a condition on the sizes of the inputs, which every run checks."""
        names = {symbol: sympy.Symbol(size["symbol"]) for symbol, size in self.sizes.known.items() if "symbol" in size}
        message = f"the trace holds only if {condition.xreplace(names)}; trace the module at these sizes"
        self.conditions.append({"margin": self.sizes.margin(condition), "message": message})

    def text(self, outputs: Iterable[tuple[str, Node]] = ()) -> str:
        named = [{"name": name, "value": self.name(node), "order": self.orders.get(node)} for name, node in outputs]
        program = {
            "types": self.types,
            "inputs": self.inputs,
            "variables": self.variables,
            "draws": self.draws,
            "assertions": self.assertions,
            "conditions": self.conditions,
            "nodes": self.nodes,
            "outputs": named,
        }
        return json.dumps(program)

    def type_of(self, tensor: object) -> Json:
        if not isinstance(tensor, torch.Tensor) or tensor.layout != torch.strided or tensor.is_nested:
            raise Inexpressible("only dense tensors are supported")
        if tensor.device.type not in DEVICE_TYPES or tensor.dtype not in DTYPES:
            raise Inexpressible(f"{tensor.dtype} on {tensor.device} is not supported")
        return {"dtype": DTYPES[tensor.dtype], "shape": [self.sizes.write(size_expr(size)) for size in tensor.shape]}

    def arguments(self, node: Node) -> Iterable[Json]:
        for index, declared in enumerate(node.target._schema.arguments):
            default = declared.default_value
            given = node.args[index] if index < len(node.args) else node.kwargs.get(declared.name, default)
            if declared.name not in UNWRITTEN:
                is_default = given is None or (declared.has_default_value() and given == default)
                yield {"name": declared.name, "value": self.value(given), "is_default": is_default}

    def value(self, given: object) -> Json:
        if isinstance(given, Node) and isinstance(value_of(given), torch.Tensor):
            self.types[self.name(given)] = self.type_of(value_of(given))
            return {"tensor": self.name(given)}
        match value_of(given) if isinstance(given, Node) else given:
            case None if given is None:
                return "none"
            case bool(flag):
                return {"bool": flag}
            case int() | torch.SymInt() as size:
                return {"size": self.sizes.write(size_expr(size))}
            case float(number):
                return {"float": repr(number)}
            case str(word):
                return {"text": word}
            case list() | tuple() as items:
                return {"list": [self.value(item) for item in items]}
            case other:
                raise Inexpressible(f"an argument of type {type(other).__name__} is not supported")


def obstacles(nodes: Iterable[Node], draws: bool) -> dict[Node, str]:
    """The `nodes` that cannot be imported, each with the reason."""
    writer = Writer(Sizes(None), {}, draws)
    written = []
    found = {}
    for node in nodes:
        try:
            writer.add(node)
            written.append(node)
        except Inexpressible as reason:
            found[node] = str(reason)
    verdicts = zip(written, _native.aten_obstacles(writer.text()), strict=True)
    return found | {node: reason for node, reason in verdicts if reason}
