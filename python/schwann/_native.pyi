from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any, TypeAlias, final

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
    def run(self, inputs: Mapping[str, _Array | Sequence[_Array] | None]) -> dict[str, Any]: ...
    def save(self, path: str | PathLike[str]) -> None: ...

def compile(
    model: str | PathLike[str] | bytes,
    *,
    threads: int | None = None,
    target: str | None = None,
    dim: Mapping[str, int | tuple[int, int]] | None = None,
) -> Model: ...
def load(path: str | PathLike[str], *, threads: int | None = None) -> Model: ...
def main(arguments: Sequence[str]) -> int: ...
