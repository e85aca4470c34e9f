from collections.abc import Mapping, Sequence
from os import PathLike
from typing import Any, final

import numpy as np
from numpy.typing import NDArray

from schwann import TensorInfo

__all__ = ["Error", "Model", "__version__", "compile", "load", "main"]

__version__: str

class Error(Exception): ...

@final
class Model:
    @property
    def inputs(self) -> list[TensorInfo]: ...
    @property
    def outputs(self) -> list[TensorInfo]: ...
    def run(self, inputs: Mapping[str, NDArray[Any] | np.generic]) -> dict[str, NDArray[Any]]: ...
    def save(self, path: str | PathLike[str]) -> None: ...

def compile(
    model: str | PathLike[str],
    *,
    threads: int | None = None,
    target: str | None = None,
    dim: Mapping[str, int | tuple[int, int]] | None = None,
) -> Model: ...
def load(path: str | PathLike[str], *, threads: int | None = None) -> Model: ...
def main(arguments: Sequence[str]) -> int: ...
