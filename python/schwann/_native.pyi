from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future
from os import PathLike
from typing import Any, Literal, Protocol, Self, TypeAlias, Unpack, final

import numpy as np
from numpy.typing import NDArray

from schwann import Chunk, Completion, Decoding, DraftStats, TensorInfo

__all__ = [
    "HEADER",
    "LLM",
    "Error",
    "Model",
    "Pending",
    "Profiler",
    "ReadyQueue",
    "Stream",
    "Timeout",
    "Trainer",
    "TruncationWarning",
    "__version__",
    "add_library_folder",
    "aten_obstacles",
    "aten_operators",
    "compile",
    "compile_program",
    "job",
    "load",
    "main",
    "reopen",
    "run_on_cuda",
    "run_on_openmp",
    "split_rows",
]

__version__: str
HEADER: str

_Array: TypeAlias = NDArray[Any] | np.generic
_Tokens: TypeAlias = Sequence[int] | NDArray[np.integer[Any]]
_Messages: TypeAlias = Sequence[Mapping[str, str]]
_Prompt: TypeAlias = str | _Tokens | _Messages

class _CudaTensor(Protocol):
    @property
    def is_cuda(self) -> bool: ...

class _PillowImage(Protocol):
    def getexif(self) -> Any: ...

_Image: TypeAlias = str | PathLike[str] | bytes | bytearray | NDArray[np.uint8] | _PillowImage
_Input: TypeAlias = str | tuple[str, str] | _Image

class Error(Exception): ...
class Timeout(Error): ...

class TruncationWarning(UserWarning):
    indices: list[int]

@final
class Pending:
    def poll(self, queue: ReadyQueue, number: int) -> dict[str, Any] | None: ...

@final
class ReadyQueue:
    def __new__(cls) -> Self: ...
    def push(self, number: int) -> None: ...
    def wait(self) -> int: ...

@final
class Model:
    @property
    def inputs(self) -> list[TensorInfo]: ...
    @property
    def outputs(self) -> list[TensorInfo]: ...
    @property
    def precision(self) -> dict[str, Any]: ...
    def run(self, inputs: Mapping[str, _Array | _CudaTensor | Sequence[_Array] | None]) -> dict[str, Any]: ...
    def submit(self, inputs: Mapping[str, _Array | Sequence[_Array] | None]) -> Future[dict[str, Any]]: ...
    def embed(self, inputs: Iterable[_Input], *, truncate: bool = True) -> NDArray[np.float32]: ...
    def classify(
        self, inputs: Iterable[_Input], top_k: int = 5, *, truncate: bool = True
    ) -> list[list[tuple[str, float]]]: ...
    def rerank(self, query: str, documents: Iterable[str], *, truncate: bool = True) -> NDArray[np.float32]: ...
    def is_truncated(self, inputs: Iterable[_Input]) -> list[bool]: ...
    def save(self, path: str | PathLike[str]) -> None: ...

@final
class LLM:
    def __new__(
        cls,
        model: str | PathLike[str],
        *,
        device: str | None = None,
        threads: int | None = None,
        cores: Iterable[int] | None = None,
        tp_degree: int | None = None,
        check_nan: bool | None = None,
        cache: bool | None = None,
        target: str | None = None,
        auto_cast: Literal["none", "matmult", "all"] | None = None,
        auto_cast_type: Literal["auto", "bf16", "fp16", "tf32", "fp8_e4m3", "int16", "int8"] | None = None,
        weights: Literal["f32", "bf16", "int8", "int4"] | None = None,
        kv_cache: Literal["f32", "bf16", "int8"] | None = None,
        cache_tokens: int | None = None,
        prefix_cache: bool | None = None,
        draft: str | PathLike[str] | None = None,
    ) -> Self: ...
    def generate(self, prompt: _Prompt, **settings: Unpack[Decoding]) -> Completion: ...
    def chat(self, messages: _Messages, **settings: Unpack[Decoding]) -> Completion: ...
    def generate_batch(self, prompts: Iterable[_Prompt], **settings: Unpack[Decoding]) -> list[Completion]: ...
    def stream(self, prompt: _Prompt, **settings: Unpack[Decoding]) -> Stream: ...
    def logits(self, token_ids: _Tokens, *, source: _Tokens | None = None) -> NDArray[np.float32]: ...
    def draft_stats(self) -> DraftStats: ...
    def tokenize(self, prompt: _Prompt) -> list[int]: ...
    def detokenize(self, token_ids: _Tokens) -> str: ...
    def save(self, path: str | PathLike[str]) -> None: ...

@final
class Profiler:
    def __new__(cls) -> Self: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *_exception: object) -> None: ...
    @property
    def report(self) -> dict[str, Any]: ...
    def save(self, path: str | PathLike[str]) -> None: ...

@final
class Stream:
    def __iter__(self) -> Self: ...
    def __next__(self) -> Chunk: ...
    def close(self) -> None: ...

def compile(
    model: str | PathLike[str] | bytes,
    *,
    device: str | None = None,
    threads: int | None = None,
    cores: Iterable[int] | None = None,
    replicas: int | None = None,
    stages: int | None = None,
    tp_degree: int | None = None,
    dynamic_batch: bool | None = None,
    timeout: float | None = None,
    check_nan: bool | None = None,
    operators: str | PathLike[str] | Sequence[str | PathLike[str]] | None = None,
    cache: bool | None = None,
    target: str | None = None,
    dim: Mapping[str, int | tuple[int, int]] | None = None,
    auto_cast: Literal["none", "matmult", "all"] | None = None,
    auto_cast_type: Literal["auto", "bf16", "fp16", "tf32", "fp8_e4m3", "int16", "int8"] | None = None,
    weights: Literal["f32", "bf16", "int8", "int4"] | None = None,
    kv_cache: Literal["f32", "bf16", "int8"] | None = None,
    samples: str | PathLike[str] | Sequence[Mapping[str, _Array]] | Sequence[_Input] | None = None,
    max_error: float | None = None,
    pooling: Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"] | None = None,
    normalize: bool | None = None,
    max_length: int | None = None,
    prefix: str | None = None,
) -> Model: ...
def load(
    path: str | PathLike[str],
    *,
    device: str | None = None,
    threads: int | None = None,
    cores: Iterable[int] | None = None,
    replicas: int | None = None,
    stages: int | None = None,
    tp_degree: int | None = None,
    dynamic_batch: bool | None = None,
    timeout: float | None = None,
    check_nan: bool | None = None,
    operators: str | PathLike[str] | Sequence[str | PathLike[str]] | None = None,
) -> Model: ...

@final
class Trainer:
    def __new__(cls, seed: int, parallel: object, **options: Any) -> Self: ...
    def data_parallel(self) -> tuple[int, int]: ...
    def keeps_copies(self) -> bool: ...
    def broadcast(self, name: str, array: NDArray[Any]) -> None: ...
    def load(self, objective: int, name: str, moment: str | None, array: NDArray[Any]) -> None: ...
    def has(self, name: str) -> bool: ...
    def first_differing_rank(self, digest: bytes) -> int | None: ...
    def reset_moment(self, name: str, moment: str) -> None: ...
    def gather(self, name: str, moment: str | None, array: NDArray[Any]) -> None: ...
    def memory(self) -> dict[str, int]: ...
    def lend(self, name: str, moment: str | None, array: NDArray[Any]) -> None: ...
    def lend_cuda(self, name: str, moment: str | None, tensor: _CudaTensor) -> None: ...
    def add_objective(
        self,
        text: str,
        groups: dict[str, int],
        callbacks: dict[str, tuple[Callable[..., Any], Callable[..., Any]]],
        max_grad_norm: float | None,
        checkpointing: bool,
    ) -> tuple[int, list[str]]: ...
    def clear(self) -> None: ...
    def step(
        self, objective: int, batches: list[tuple[list[NDArray[Any]], float]], groups: Sequence[object] | None
    ) -> tuple[list[list[NDArray[Any]]], float | None]: ...
    def step_on_cuda(
        self, objective: int, batches: list[tuple[list[Any], float]], groups: Sequence[object] | None, ordinal: int
    ) -> tuple[list[list[NDArray[Any]]], float | None]: ...
    def compilations(self) -> int: ...

def compile_program(
    dialect: Literal["aten", "stablehlo"],
    text: str,
    weights: dict[str, NDArray[Any]],
    siblings: Sequence[Model] = ...,
    /,
    **options: Any,
) -> Model: ...
def add_library_folder(folder: str) -> None: ...
def job() -> tuple[int, int]: ...
def aten_operators() -> list[str]: ...
def aten_obstacles(text: str) -> list[str | None]: ...
def run_on_openmp(model: Model, names: tuple[str, ...], tensors: Sequence[object]) -> list[NDArray[Any]]: ...
def run_on_cuda(
    model: Model, names: tuple[str, ...], tensors: Sequence[object], ordinal: int, stay: Sequence[bool]
) -> list[Any]: ...
def reopen(model: Model, /, **options: Any) -> Model: ...
def split_rows(model: Model, rows: int, least: int, most: int, run: Callable[[int, int], Any]) -> list[Any]: ...
def main(arguments: Sequence[str]) -> int: ...
