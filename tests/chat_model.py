"""The miniature chat model that `generation/make.py` saves."""

import json
import shutil
from pathlib import Path

TESTS = Path(__file__).parent
FOLDER = TESTS / "generation/chat"
BOS = 0
CONTEXT = 512


def copy(**files):
    """A copy in which each JSON file that is named has these fields changed, or is gone if they are `None`."""
    folder = Path(shutil.copytree(FOLDER, "chat-1.5"))
    for name, fields in files.items():
        path = folder / f"{name}.json"
        if fields is None:
            path.unlink()
        else:
            path.write_text(json.dumps({**json.loads(path.read_text()), **fields}))
    return folder


def tokens(count):
    return [3 + place * 7 % 280 for place in range(count)]
