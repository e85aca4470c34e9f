"""The C library, installed and used as its manual says."""

import os
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from onnx import helper

import chat_model
import commands
import mock_hub
import models
import schwann
from programs import needs

ROOT = Path(__file__).parent.parent
DIGITS = ROOT / "examples/digits/model.onnx"
WARNINGS = ["-Wall", "-Wextra", "-Wpedantic", "-Werror"]


def succeeds(*command, **settings):
    result = commands.capture(list(map(str, command)), **settings)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    """Compiles a program against the installed library."""
    library = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target"), "debug/libschwann_capi.so")
    assert library.exists(), "scripts/test builds it"
    prefix = tmp_path_factory.mktemp("installed here")
    succeeds(ROOT / "scripts/install-c", prefix, library)
    search = os.environ | {"PKG_CONFIG_PATH": f"{prefix}/lib/pkgconfig"}
    assert succeeds("pkg-config", "--modversion", "schwann", env=search).strip() == schwann.__version__
    flags = shlex.split(succeeds("pkg-config", "--cflags", "--libs", "schwann", env=search))

    def build(source, compiler="gcc", standard="c99"):
        program, linking = prefix / source.stem, ["-pthread", f"-Wl,-rpath,{prefix}/lib"]
        succeeds(compiler, f"-std={standard}", *WARNINGS, source, *flags, *linking, "-o", program)
        return program

    return build


@pytest.fixture(scope="module")
def example(build):
    return build(ROOT / "examples/c/digits.c")


def test_the_example_reads_its_digits_as_onnx_runtime_does(example):
    marks = re.findall(r'"([.+#]{8})"', (ROOT / "examples/c/digits.c").read_text())
    images = np.array([".+#".index(mark) / 2 for mark in "".join(marks)], np.float32).reshape(2, 1, 8, 8)
    expected = models.reference(DIGITS, {"image": images})["probabilities"]
    lines = succeeds(example, DIGITS).splitlines()
    assert lines[:4] == [
        f"schwann {schwann.__version__}",
        "input image: -1 1 8 8",
        "output digit: -1",
        "output probabilities: -1 10",
    ]
    found = np.array([re.fullmatch(r"drawing . is a (.) \((.*)\)", line).groups() for line in lines[4:]], float)
    assert list(found[:, 0]) == list(expected.argmax(1)) == [0, 7]
    np.testing.assert_allclose(found[:, 1], expected.max(1), atol=1e-4)


@needs("valgrind")
@pytest.mark.parametrize("start", ["cold", "warm"])
def test_the_example_is_clean_under_valgrind(example, own_cache, start):
    checker = ["valgrind", "--error-exitcode=9", "--leak-check=full", "--quiet"]
    for _ in range(1 + (start == "warm")):
        assert "is a 7" in succeeds(*checker, example, DIGITS)


def test_the_interface_keeps_to_its_header(build):
    nodes = [helper.make_node("Sqrt", ["x"], ["y"], "root"), helper.make_node("Identity", ["x"], ["same"])]
    x, y, same = (models.tensor(name, ["batch", 3]) for name in ["x", "y", "same"])
    assert succeeds(build(ROOT / "tests/native/interface.c"), models.save("root.onnx", nodes, [x], [y, same])) == ""


def test_generation_keeps_to_its_header_and_gives_the_tokens_of_python(build, llm):
    lines = succeeds(build(ROOT / "tests/native/generation.c"), chat_model.FOLDER, DIGITS).splitlines()
    expected = llm.generate("the cat", ignore_eos=True, max_tokens=8, logprobs=2)
    assert [int(line.split()[0]) for line in lines] == expected.token_ids
    assert [np.float32(line.split()[1]) for line in lines] == [token.logprob for token in expected.logprobs]


def test_the_examples_take_hub_ids(build, example, llm, monkeypatch, tmp_path):
    checkpoint = {path.name: path.read_bytes() for path in chat_model.FOLDER.iterdir() if path.is_file()}
    expected = llm.chat([{"role": "user", "content": "the cat"}], max_tokens=64, temperature=0.7, seed=1)
    with mock_hub.as_endpoint(monkeypatch, tmp_path / "home") as hub:
        hub.publish({"model.onnx": DIGITS.read_bytes()})
        assert "is a 7" in succeeds(example, "org/net")
        hub.publish(checkpoint, "chat")
        assert succeeds(build(ROOT / "examples/c/chat.c"), "org/net@chat", "the cat") == expected.text + "\n"


def test_cpp_links_too(build):
    Path("version.cpp").write_text("#include <schwann.h>\n#include <cstdio>\nint main() { puts(schwann_version()); }\n")
    assert succeeds(build(Path("version.cpp"), "g++", "c++11")).strip() == schwann.__version__
