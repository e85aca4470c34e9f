"""`schwann.torch.analyze`."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from schwann.torch._export import as_arguments, as_module, export
from schwann.torch._partition import operations, source_line, unsupported
from schwann.torch._program import operator_of


@dataclass(frozen=True)
class Unsupported:
    """One call that would stay in PyTorch."""

    operator: str
    reason: str
    source: str
    """The file, the line number and the code that made the call."""


@dataclass(frozen=True)
class Analysis:
    """How much of a module schwann can run. It prints as a report."""

    supported_operators: dict[str, int]
    """The number of calls of each operator that schwann runs."""
    unsupported_operators: list[Unsupported]

    @property
    def support_percentage(self) -> float:
        """The share of all calls that schwann runs, in percent."""
        supported = sum(self.supported_operators.values())
        return 100 * supported / (supported + len(self.unsupported_operators)) if self.unsupported_operators else 100.0

    def __str__(self) -> str:
        lines = [f"{self.support_percentage:.1f}% of the calls are supported", ""]
        lines += [f"{count:6}  {name}" for name, count in self.supported_operators.items()]
        for call, count in Counter(self.unsupported_operators).items():
            lines += ["", f"{count:6}  {call.operator} stays in PyTorch: {call.reason}", f"        {call.source}"]
        return "\n".join(lines)


def analyze(
    module: object,
    example_inputs: object,
    *,
    example_kwarg_inputs: Mapping[str, Any] | None = None,
    dynamic_shapes: object = None,
) -> Analysis:
    """Tells which operators `trace` would compile, and where the others come from. Nothing is compiled."""
    graph = export(as_module(module), as_arguments(example_inputs, example_kwarg_inputs), dynamic_shapes).graph
    fallbacks = unsupported(graph)
    return Analysis(
        dict(Counter(operator_of(node) for node in operations(graph) if node not in fallbacks).most_common()),
        [Unsupported(operator_of(node), reason, source_line(node)) for node, reason in fallbacks.items()],
    )
