"""Builds libraries of custom operators."""

import os
import shlex
import subprocess
from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory

from schwann._native import HEADER, Error


def build_operators(
    *sources: str | PathLike[str], output: str | PathLike[str] | None = None, flags: Sequence[str] = ()
) -> Path:
    """Compiles C or C++ files that include `schwann.h` into a library, whose path `operators=` takes.

    By default it is named like the first source, with `.so`. The compiler is `$CC`, or `$CXX` if any source is not a `.c`
    file. `flags` follow the sources, so they may name other libraries.

    >>> model = schwann.compile("model.onnx", operators=schwann.build_operators("activation.cpp"))
    """
    files = [Path(source).absolute() for source in sources]
    if not files or isinstance(flags, str):
        raise Error("give at least one source file, and `flags` as a list")
    library = Path(output or files[0].with_suffix(".so")).absolute()
    if any(library.resolve() == file.resolve() for file in files):
        raise Error(f"`{library}` is a source; give `output` another file")
    is_c = all(file.suffix == ".c" for file in files)
    variable, usual = ("CC", "cc") if is_c else ("CXX", "c++")
    compiler = shlex.split(os.environ.get(variable) or usual)
    try:
        # Beside the library, so that it is replaced in one step and a process that has the old one is unharmed.
        with TemporaryDirectory(prefix=".schwann-", dir=library.parent) as folder:
            Path(folder, "schwann.h").write_text(HEADER)
            built = Path(folder, library.name)
            inputs = [word for file in files for word in ["-x", "c" if file.suffix == ".c" else "none", str(file)]]
            command = [*compiler, "-O3", "-shared", "-fPIC", f"-I{folder}", *inputs, "-x", "none", *flags, "-lm"]
            result = subprocess.run(
                [*command, "-o", built], capture_output=True, text=True, errors="replace", check=False
            )
            if result.returncode != 0:
                raise Error(f"cannot build `{library.name}`:\n{result.stderr.rstrip()}")
            built.replace(library)
    except OSError as error:
        raise Error(
            f"cannot build `{library}`: {error}; check the folder, and that ${variable} is a compiler"
        ) from error
    return library
