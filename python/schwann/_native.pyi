from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any, Literal, TypeAlias, final

import numpy as np
from numpy.typing import NDArray

from schwann import TensorInfo

__all__ = ["Error", "Model", "__version__", "compile", "load", "main"]

__version__: str

_Array: TypeAlias = NDArray[Any] | np.generic

class Error(Exception): ...

@final
class Model:
    @property
    def inputs(self) -> list[TensorInfo]: ...
    @property
    def outputs(self) -> list[TensorInfo]: ...
    @property
    def precision(self) -> dict[str, Any]: ...
    def run(self, inputs: Mapping[str, _Array | Sequence[_Array] | None]) -> dict[str, Any]: ...
    def save(self, path: str | PathLike[str]) -> None: ...

def compile(
    model: str | PathLike[str] | bytes,
    *,
    threads: int | None = None,
    target: str | None = None,
    dim: Mapping[str, int | tuple[int, int]] | None = None,
    auto_cast: Literal["none", "matmult", "all"] | None = None,
    auto_cast_type: Literal["auto", "bf16", "fp16", "int16", "int8"] | None = None,
    weights: Literal["f32", "bf16", "int8", "int4"] | None = None,
    samples: str | PathLike[str] | Sequence[Mapping[str, _Array]] | None = None,
    max_error: float | None = None,
) -> Model: ...
def load(path: str | PathLike[str], *, threads: int | None = None) -> Model: ...
def main(arguments: Sequence[str]) -> int: ...
