"""`schwann.torch.DataParallel`."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from schwann._native import Error, reopen, split_rows
from schwann.torch._segment import Segment
from schwann.torch._trace import LARGEST_SIZE, Traced


class DataParallel(torch.nn.Module):
    """Splits each batch along `dim` among replicas of a traced module, which share one copy of its weights.

    There is a replica on each of the cores `device_ids`, which count from 0; by default, one for each of PyTorch's threads.
    With `set_dynamic_batching`, a module that was traced for a fixed batch takes any number of rows. Rows must not affect
    each other.
    """

    def __init__(
        self,
        module: Traced,
        device_ids: Iterable[int] | None = None,
        dim: int = 0,
        set_dynamic_batching: bool = True,
    ) -> None:
        super().__init__()
        if not isinstance(module, Traced):
            raise Error(f"expected what `schwann.torch.trace` returns, not a {type(module).__name__}")
        if module._updated:
            raise Error("the module changes its buffers or inputs, so it cannot have replicas; trace it after `eval()`")
        cores = list(range(torch.get_num_threads()) if device_ids is None else device_ids)
        self.dim = dim
        self._replicas = len(cores)
        self._pads = set_dynamic_batching
        self._module = replicated(module, cores)
        self._segments = segments_of(self._module)
        sizes = [sizes[dim] for kind, sizes in module._signature.expected.values() if self._is_split(kind, len(sizes))]
        if not sizes:
            raise Error(f"no input of the module has an axis {dim}")
        self._fixed = int(sizes[0]) if sizes[0].is_Integer else None
        if self._fixed:
            self._allowed = range(self._fixed, self._fixed + 1)
        else:
            self._allowed = module._signature.ranges.get(sizes[0]) or range(LARGEST_SIZE + 1)

    def _is_split(self, kind: object, rank: int) -> bool:
        return isinstance(kind, torch.dtype) and -rank <= self.dim < rank

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        leaves = self._module._signature.leaves(args, kwargs)
        is_split = [isinstance(leaf, torch.Tensor) and self._is_split(leaf.dtype, leaf.ndim) for leaf in leaves]
        counts = {leaf.shape[self.dim] for leaf, splits in zip(leaves, is_split, strict=True) if splits}
        if len(counts) != 1 or 0 in counts:
            raise Error(f"the inputs must have one number of rows along axis {self.dim}, above 0, not {sorted(counts)}")
        [count] = counts
        if self._fixed and not self._pads and count != self._fixed * self._replicas:
            raise Error(f"without dynamic batching, it takes {self._fixed} rows for each of {self._replicas} replicas")

        def run(start: int, rows: int) -> list[Any]:
            own = [
                self._slice(leaf, start, rows) if splits else leaf
                for leaf, splits in zip(leaves, is_split, strict=True)
            ]
            return [self._cropped(result, rows) for result in self._module._run(own)]

        least, most = self._allowed[0], self._allowed[-1]
        if self._segments:
            results = split_rows(self._segments[0].model, count, least, most, run)
        else:
            # All of the module stays in PyTorch, so it has no replicas.
            results = [run(start, min(most, count - start)) for start in range(0, count, most)]
        return pytree.tree_unflatten(
            [self._concatenated(parts) for parts in zip(*results, strict=True)], self._module._structure
        )

    def _slice(self, tensor: torch.Tensor, start: int, rows: int) -> torch.Tensor:
        """A short last part is padded with its last row, which is sure to be a valid input."""
        if self._fixed in (None, rows):
            return tensor.narrow(self.dim, start, rows)
        return tensor.index_select(self.dim, start + torch.arange(self._fixed).clamp(max=rows - 1))

    def _cropped(self, result: Any, rows: int) -> Any:
        if self._fixed in (None, rows) or not isinstance(result, torch.Tensor):
            return result
        if not self._is_split(result.dtype, result.ndim) or result.shape[self.dim] != self._fixed:
            raise Error(f"a result has no row for each input; pass a multiple of {self._fixed} rows")
        return result.narrow(self.dim, 0, rows)

    def _concatenated(self, parts: Sequence[Any]) -> Any:
        if not isinstance(parts[0], torch.Tensor):
            return parts[0]
        return torch.cat(list(parts), self.dim) if parts[0].ndim else torch.stack(list(parts))


def segments_of(module: Traced) -> list[Segment]:
    return [segment for segment in module.modules() if isinstance(segment, Segment)]


def replicated(module: Traced, cores: list[int]) -> Traced:
    """A copy of the module whose compiled parts have a replica on each of the `cores`, and share its weights."""
    copies = {id(module._signature): module._signature, id(module._structure): module._structure}
    for segment in segments_of(module):
        model = reopen(segment.model, cores=cores, replicas=len(cores), **segment.options)
        copies[id(segment)] = Segment(model, segment.ports, segment.options)
    return copy.deepcopy(module, copies)
