"""The seeded encoders in `encoders`, what the real libraries make of them, and changed copies of them."""

import json
import shutil
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).with_name("encoders")
NAMES = sorted(path.parent.name for path in FOLDER.glob("*/expected.npz"))
INPUTS = json.loads((FOLDER / "inputs.json").read_text())
TEXTS, QUERY = INPUTS["texts"], INPUTS["query"]
PHOTOS = [FOLDER / "wide.png", FOLDER / "tall.png"]


def expected(name):
    return np.load(FOLDER / name / "expected.npz")


def arrays(name):
    return {key.removeprefix("input."): value for key, value in expected(name).items() if key.startswith("input.")}


def copy(name, files=None):
    """`files` gives a JSON file the fields to change, and any file its new text, or `None` to be removed."""
    folder = Path(shutil.copytree(FOLDER / name, name))
    for file, change in (files or {}).items():
        path = folder / file
        if change is None:
            path.unlink()
        elif isinstance(change, str):
            path.write_text(change)
        else:
            path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | change))
    return folder


def assert_close(actual, wanted, tolerance=1e-5):
    actual, wanted = np.asarray(actual), np.asarray(wanted)
    assert actual.shape == wanted.shape
    assert np.linalg.norm(actual - wanted) <= tolerance * np.linalg.norm(wanted)


def scores(classified):
    return [[score for _, score in labels] for labels in classified]
