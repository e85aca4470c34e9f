"""The rules of `docs/architecture.md` on which crate may depend on which."""

import re
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
CRATES = {path.parent.name: path for path in ROOT.glob("crates/*/*/Cargo.toml")}


def dependencies(crate):
    names = tomllib.loads(CRATES[crate].read_text())["dependencies"]
    return {name.removeprefix("schwann-") for name in names if name.startswith("schwann")}


def closure(crate):
    return {found for direct in dependencies(crate) for found in {direct, *closure(direct)}}


@pytest.mark.parametrize(
    ("crate", "allowed"),
    [
        ("capi", set()),
        ("serve", set()),
        ("telemetry", set()),
        ("cli", {"serve", "telemetry"}),
        ("python", {"cli"}),
    ],
)
def test_front_ends_use_the_library_only_through_its_facade(crate, allowed):
    assert dependencies(crate) == {"schwann", *allowed}


@pytest.mark.parametrize("crate", ["plan", "compiler", "runtime", "artifact", "llm", "train"])
def test_a_change_to_a_back_end_rebuilds_none_of_the_core(crate):
    assert closure(crate) & {"cpu", "gpu", "wgpu", "cuda"} == set()


@pytest.mark.parametrize(
    ("crate", "forbidden"),
    [
        ("artifact", "runtime"),
        ("checkpoint", "onnx"),
        ("llm", "architectures"),
        ("data", "architectures"),
        ("wgpu", "cpu"),
        ("cuda", "cpu"),
        ("cuda", "wgpu"),
        ("compiler", "comm"),
    ],
)
def test_crates_keep_to_their_own_jobs(crate, forbidden):
    assert forbidden not in closure(crate)


def test_the_paths_in_the_architecture_page_exist():
    paths = re.findall(
        r"`((?:core|backends|import|models|train|api|apps)/\w[\w/.]*)`", (ROOT / "docs/architecture.md").read_text()
    )
    missing = []
    for path in paths:
        group, crate, *rest = path.split("/")
        if not Path(ROOT, "crates", group, crate, "src", *rest).exists():
            missing.append(path)
    assert len(paths) > 30 and missing == []
