"""Chooses the operators that a graph is captured in: those that schwann has stay whole, and others are decomposed."""

from collections.abc import Callable, MutableMapping, Sequence
from typing import Any, TypeVar

import torch
from torch.overrides import TorchFunctionMode

from schwann.torch._program import OPERATORS

Table = TypeVar("Table", bound=MutableMapping[Any, Callable[..., Any]])
aten = torch.ops.aten

# PyTorch would drop an assertion without a message as dead code.
torch.fx.has_side_effect(aten._assert_async.default)

# Operators of Core ATen that schwann lacks, and that PyTorch can decompose into ones it has.
EXTRA_DECOMPOSITIONS = [aten.grid_sampler_2d, aten.col2im, aten.adaptive_max_pool2d, aten.floor_divide]
CELLS = {torch.lstm: "lstm", torch.gru: "gru", torch.rnn_tanh: "rnn_tanh", torch.rnn_relu: "rnn_relu"}


def log_sigmoid(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    power = torch.where(x < 0, x, -x).exp()
    return torch.where(x < 0, x, 0) - power.log1p(), power


def xlogy(x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return x * torch.where((x == 0) & ((y <= 0) | y.isinf()), 1, y).log()


# PyTorch's own decompositions of these have the right value at 0, but not the right gradient.
EXACT_GRADIENTS: dict[Any, Callable[..., Any]] = {
    aten.log_sigmoid_forward.default: log_sigmoid,
    aten.xlogy.Tensor: xlogy,
}


def refusing_negative_indices(decomposition: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    def decompose(x: torch.Tensor, dim: int, index: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        # The lowest integer is out of the range of every axis.
        return decomposition(x, dim, torch.where(index < 0, -(2**63), index.long()), *args, **kwargs)

    return decompose


def index_fill(x: torch.Tensor, dim: int, index: torch.Tensor, value: Any) -> torch.Tensor:
    from_front = torch.where(index < 0, index + (x.shape[dim] if x.ndim else 1), index)
    filled: torch.Tensor = torch._refs.index_fill(x, dim, from_front, value)
    return filled


# PyTorch's own decompositions count a negative index from the end. Of these operators only `index_fill` does, and that is
# decomposed into `index_copy`.
INDEX_CHECKS = {
    aten.index_add.default: refusing_negative_indices(torch._decomp.decompositions.index_add),
    aten.index_copy.default: refusing_negative_indices(torch._decomp.decompositions.index_copy),
    aten.index_fill.int_Scalar: index_fill,
    aten.index_fill.int_Tensor: index_fill,
}


def linspace(start: Any, end: Any, steps: int, *, dtype: torch.dtype | None = None, **placement: Any) -> torch.Tensor:
    """For integers the operator truncates the ends first, which PyTorch's decomposition does not."""
    spaced: Callable[..., torch.Tensor] = torch._refs.linspace
    if dtype is None or dtype.is_floating_point or dtype.is_complex:
        return spaced(start, end, steps, dtype=dtype, **placement)
    start, end = (side.long() if isinstance(side, torch.Tensor) else torch.sym_int(side) for side in [start, end])
    return spaced(start, end, steps, dtype=torch.float64, **placement).to(dtype)


LINSPACES = {
    getattr(aten.linspace, overload): linspace
    for overload in ["default", "Tensor_Tensor", "Tensor_Scalar", "Scalar_Tensor"]
}


def adapted(table: Table) -> Table:
    """One of PyTorch's tables of decompositions, changed to suit the importer."""
    overrides = torch._decomp.get_decompositions(EXTRA_DECOMPOSITIONS) | EXACT_GRADIENTS | INDEX_CHECKS | LINSPACES
    for overload, decomposition in overrides.items():
        table[overload] = decomposition
    for overload in [overload for overload in table.keys() if str(overload) in OPERATORS]:  # noqa: SIM118
        del table[overload]
    return table


def run_recurrent(
    cell: str,
    input: torch.Tensor,
    states: Sequence[torch.Tensor],
    weights: Sequence[torch.Tensor],
    has_biases: bool,
    bidirectional: bool,
) -> list[torch.Tensor]:
    """All layers of an `nn.RNN`, `nn.GRU` or `nn.LSTM`. PyTorch would unroll them, and so fix the sequence length."""
    layers = len(states[0]) // (1 + bidirectional)
    initial = states if cell == "lstm" else states[0]
    results = getattr(torch, cell)(input, initial, weights, has_biases, layers, 0.0, False, bidirectional, False)
    return [result.contiguous() for result in results]


def fake_recurrent(
    cell: str,
    input: torch.Tensor,
    states: Sequence[torch.Tensor],
    weights: Sequence[torch.Tensor],
    has_biases: bool,
    bidirectional: bool,
) -> list[torch.Tensor]:
    output = input.new_empty(*input.shape[:2], states[0].shape[2] * (1 + bidirectional))
    return [output, *(state.new_empty(state.shape) for state in states)]


torch.library.custom_op("schwann::recurrent", run_recurrent, mutates_args=()).register_fake(fake_recurrent)


def is_recurrent(function: object, arguments: Sequence[Any]) -> bool:
    """Whether this is a call of a recurrent layer on an unpacked batch, without dropout."""
    if function not in CELLS or len(arguments) != 9 or not isinstance(arguments[3], bool):
        return False
    dropout, is_training = arguments[5:7]
    return not (is_training and dropout)


def whole_recurrent(cell: str, input: torch.Tensor, initial: Any, weights: Any, has_biases: bool, *rest: Any) -> Any:
    """Computes a call that `is_recurrent` accepts, as the one operator `schwann::recurrent`."""
    bidirectional, is_batch_first = rest[-2:]
    steps = input.transpose(0, 1) if is_batch_first else input
    states = initial if cell == "lstm" else [initial]
    output, *last = torch.ops.schwann.recurrent(cell, steps, list(states), list(weights), has_biases, bidirectional)
    return output.transpose(0, 1) if is_batch_first else output, *last


class WholeRecurrent(TorchFunctionMode):
    """While it is active, recurrent layers are one operator each."""

    def __torch_function__(self, function: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if is_recurrent(function, args):
            return whole_recurrent(CELLS[function], *args)
        return function(*args, **(kwargs or {}))
