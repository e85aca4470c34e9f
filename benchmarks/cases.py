"""Finds built cases. A case is a folder that holds model.onnx and inputs.npz."""

import argparse
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Inputs = dict[str, Array]

MODEL_FILE = "model.onnx"
INPUTS_FILE = "inputs.npz"


@dataclass(frozen=True)
class Case:
    folder: Path

    @property
    def name(self) -> str:
        return self.folder.name

    @property
    def model(self) -> Path:
        return self.folder / MODEL_FILE

    def inputs(self) -> Inputs:
        with np.load(self.folder / INPUTS_FILE) as arrays:
            return dict(arrays)

    def is_built(self) -> bool:
        return self.model.is_file() and (self.folder / INPUTS_FILE).is_file()


def find(suite: Path, name: str) -> Case:
    case = Case(suite / name)
    if not case.is_built():
        sys.exit(f"{case.folder} lacks {MODEL_FILE} or {INPUTS_FILE}; suite.py builds the cases")
    return case


def find_all(suite: Path) -> list[Case]:
    built = [case for case in map(Case, sorted(suite.glob("*"))) if case.is_built()]
    if not built:
        sys.exit(f"{suite} holds no cases; suite.py builds them")
    return built


def add_suite_option(parser: argparse.ArgumentParser) -> None:
    default = Path(__file__).parent / "suite"
    parser.add_argument("--suite", type=Path, default=default, metavar="DIR", help="the folder of cases")
