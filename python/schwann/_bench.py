"""`schwann bench`, in a process of its own, so that nothing of this one disturbs it and Ctrl-C stops it."""

import json
import subprocess
import sys
from collections.abc import Iterable, Mapping
from os import PathLike, fspath
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from zipfile import ZipFile

import numpy as np
from numpy.typing import NDArray

from schwann._native import Error

Arrays = Mapping[str, NDArray[Any]] | str | PathLike[str]


def bench(
    model: str | PathLike[str] | None,
    inputs: Arrays | None = None,
    *,
    sweep: Mapping[str, Iterable[int | str]] | None = None,
    data: Arrays | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Measures a model under each combination of `sweep`, and gives what `schwann bench --json` does.

    `inputs` and `data` are mappings from names to arrays, or `.npz` files. The other keywords are the command's options.

    >>> report = schwann.bench("model.onnx", sweep={"batch": [1, 8], "threads": [1, 2]}, max_latency=0.05)
    >>> report["results"][report["best"]]
    """
    if model is not None:
        _expect("model", model, (str, PathLike), "a path or a hub id, since it is loaded in another process")
    words = [f"--sweep={name}={_listed(f'sweep[{name!r}]', values)}" for name, values in _items("sweep", sweep or {})]
    words += [word for name, value in options.items() for word in _option(name, value)]
    with TemporaryDirectory() as folder:
        for name, arrays in {"input": inputs, "data": data}.items():
            if arrays is not None:
                _expect("inputs" if name == "input" else name, arrays, (Mapping, str, PathLike), "a dict or a path")
                words.append(f"--{name}={_file(arrays, Path(folder, f'{name}.npz'))}")
        if model is not None:
            words += ["--", model if isinstance(model, str) else fspath(Path(model).absolute())]
        command = [sys.executable, "-m", "schwann", "bench", "--json", *words]
        result = subprocess.run(command, capture_output=True, encoding="utf-8", check=False)
    if result.returncode != 0:
        raise Error(result.stderr.rpartition("error: ")[2].partition("\n")[0] or "the benchmark was killed")
    report: dict[str, Any] = json.loads(result.stdout)
    return report


def _expect(name: str, value: object, types: type | tuple[type, ...], expected: str) -> None:
    if not isinstance(value, types):
        raise Error(f"`{name}` must be {expected}, but is of type {type(value).__name__}")


def _items(name: str, mapping: Mapping[str, Any]) -> Iterable[tuple[str, Any]]:
    _expect(name, mapping, Mapping, "a dict")
    return mapping.items()


def _listed(name: str, values: Iterable[object]) -> str:
    _expect(name, values, Iterable, "a list")
    return values if isinstance(values, str) else ",".join(map(str, values))


def _option(name: str, value: Any) -> list[str]:
    flag = "--" + name.replace("_", "-")
    if value is None or isinstance(value, bool):
        return [flag] if value else []
    if name == "dim":
        return [f"{flag}={axis}={'..'.join(map(str, np.atleast_1d(sizes)))}" for axis, sizes in _items(name, value)]
    if name == "cores":
        return [f"{flag}={_listed(name, value)}"]
    return [f"{flag}={item}" for item in (value if isinstance(value, list | tuple) else [value])]


def _file(arrays: Arrays, path: Path) -> str:
    if not isinstance(arrays, Mapping):
        return fspath(arrays)
    # `savez` would take some names for its own arguments.
    with ZipFile(path, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.save(file, array)
    return fspath(path)
