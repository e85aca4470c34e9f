"""Measures how the CPU time to the first answer, and the memory, grow with the number of nodes.

    python scaling.py [FORM...] [--nodes 10000 100000] [--engine schwann]

The graphs are made up, with tensors so small that compiling is nearly all of the work. Each is started once, on one
thread, in a fresh process. "Growth" is that process's peak less what was resident just after the imports. If all is
linear, the figures for each node stay the same.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import numpy as np

import engines
import host
from cases import INPUTS_FILE, Array, Case
from command import new_parser, positive, table
from startup import Start, measure_start
from turns import in_fresh_process

# Every measured process imports this file again, and must not pay for onnx.
if TYPE_CHECKING:
    import onnx

WIDTH = 16


class Draft:
    """A graph of `x` [batch, WIDTH] in the making. Its weights all differ, so that no two nodes can be merged."""

    def __init__(self) -> None:
        self.nodes: dict[str, tuple[str, tuple[str, ...], dict[str, Any]]] = {}
        self.nested: set[str] = set()
        self.weights: dict[str, Array] = {}
        self.rng = np.random.default_rng(0)

    def node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        output = f"value{len(self.nodes)}"
        self.nodes[output] = (operator, inputs, attributes)
        return output

    def constant(self, values: Array) -> str:
        name = f"weight{len(self.weights)}"
        self.weights[name] = values
        return name

    def weight(self, *shape: int) -> str:
        return self.constant(np.asarray(self.rng.standard_normal(shape) / WIDTH**0.5, np.float32))

    def subgraph(self, output: str) -> "onnx.GraphProto":
        """Moves the node of `output` into a graph of its own."""
        self.nested.add(output)
        return self.graph([output], output)

    def graph(self, values: list[str], output: str) -> "onnx.GraphProto":
        from onnx import TensorProto, helper

        definitions = zip(values, map(self.nodes.__getitem__, values), strict=True)
        nodes = [helper.make_node(op, inputs, [value], **attributes) for value, (op, inputs, attributes) in definitions]
        return helper.make_graph(nodes, output, [], [helper.make_tensor_value_info(output, TensorProto.FLOAT, None)])

    def save(self, output: str, case: Case) -> None:
        from onnx import TensorProto, helper, numpy_helper, save

        graph = self.graph([value for value in self.nodes if value not in self.nested], output)
        graph.input.append(helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", WIDTH]))
        graph.initializer.extend(numpy_helper.from_array(values, name) for name, values in self.weights.items())
        save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), case.model)
        np.savez(case.folder / INPUTS_FILE, x=self.rng.standard_normal((2, WIDTH), np.float32))


def chain(draft: Draft, nodes: int) -> str:
    """Elementwise operators, one after the other."""
    x = "x"
    while len(draft.nodes) < nodes:
        x = draft.node("Tanh", draft.node("Add", x, draft.weight()))
    return x


def layers(draft: Draft, nodes: int) -> str:
    """Small residual layers, each with its own weights."""
    x = "x"
    while len(draft.nodes) < nodes:
        linear = draft.node("Add", draft.node("MatMul", x, draft.weight(WIDTH, WIDTH)), draft.weight(WIDTH))
        x = draft.node("LayerNormalization", draft.node("Add", x, draft.node("Relu", linear)), draft.weight(WIDTH))
    return x


def fan(draft: Draft, nodes: int) -> str:
    """Branches that all read the input, and all end in one concatenation."""
    parts = [draft.node("Tanh", draft.node("Mul", "x", draft.weight(WIDTH))) for _ in range(nodes // 2)]
    return draft.node("Concat", "x", *parts, axis=1)


def skips(draft: Draft, nodes: int) -> str:
    """Values that all stay alive, and are then read in a random order."""
    kept = ["x"]
    while 3 * len(kept) < nodes:
        kept.append(draft.node("Softmax", kept[-1]))
    x = kept.pop()
    for index in draft.rng.permutation(len(kept)):
        x = draft.node("Softmax", draft.node("Add", x, kept[index]))
    return x


def reshapes(draft: Draft, nodes: int) -> str:
    """Reshapes whose sizes are worked out in the graph, as tracing exporters write them."""
    x, halves = "x", draft.constant(np.array([2, -1]))
    while len(draft.nodes) < nodes:
        split = draft.node("Reshape", x, draft.node("Concat", draft.node("Shape", x, end=1), halves, axis=0))
        x = draft.node("Reshape", draft.node("Softmax", split), draft.node("Shape", x))
    return x


def branches(draft: Draft, nodes: int) -> str:
    """A row of `If` nodes whose conditions depend on data."""
    x = "x"
    while len(draft.nodes) < nodes:
        condition = draft.node("Less", draft.node("ReduceMax", x, keepdims=0), draft.weight())
        yes, no = (draft.subgraph(draft.node(operator, x)) for operator in ("Tanh", "Neg"))
        x = draft.node("If", condition, then_branch=yes, else_branch=no)
    return x


def filters(draft: Draft, nodes: int) -> str:
    """A row of selections, each with a size that depends on data."""
    x, axes = "x", draft.constant(np.array([1]))
    while len(draft.nodes) < nodes:
        totals = draft.node("ReduceSum", draft.node("Mul", x, draft.weight(WIDTH)), axes, keepdims=0)
        x = draft.node("Compress", x, draft.node("Equal", totals, totals), axis=0)
    return x


# A form adds about the given number of nodes and returns its output.
FORMS: dict[str, Callable[[Draft, int], str]] = {
    form.__name__: form for form in (chain, layers, fan, skips, reshapes, branches, filters)
}


def measure(form: str, nodes: int, engine: str) -> Start:
    with TemporaryDirectory() as folder:
        case, draft = Case(Path(folder)), Draft()
        draft.save(FORMS[form](draft, nodes), case)
        return in_fresh_process(partial(measure_start, engine, case.model, case, 1, time.process_time))


def row(form: str, nodes: int, start: Start) -> list[str]:
    cpu = [f"{start.seconds:.2f}", f"{1e6 * start.seconds / nodes:.0f}"]
    memory = [f"{start.peak_mb:.0f}", f"{start.growth_mb:.0f}", f"{1e3 * start.growth_mb / nodes:.1f}"]
    return [form, f"{nodes:,}", *cpu, *memory]


def parse_options() -> argparse.Namespace:
    parser = new_parser(__doc__)
    parser.add_argument("forms", nargs="*", metavar="FORM", help=f"any of {', '.join(FORMS)}; all by default")
    parser.add_argument("--nodes", nargs="+", type=positive, default=[10_000, 100_000], metavar="N")
    parser.add_argument("--engine", choices=engines.ENGINES, default="schwann")
    options = parser.parse_args()
    if unknown := [name for name in options.forms if name not in FORMS]:
        parser.error(f"no form is named {unknown[0]}; choose from {', '.join(FORMS)}")
    return options


def main() -> None:
    options = parse_options()
    [version] = engines.versions([options.engine])
    graphs = [(form, nodes) for form in options.forms or FORMS for nodes in options.nodes]
    rows = [row(form, nodes, measure(form, nodes, options.engine)) for form, nodes in graphs]
    print(f"{host.cpu_name()}; {version}\n")
    print(table(["form", "nodes", "CPU s", "µs / node", "peak MB", "growth MB", "kB / node"], rows))


if __name__ == "__main__":
    main()
