"""The recipe of docs/mxnet.md, in an environment that is made here and kept."""

import platform
import sys
from pathlib import Path

import numpy as np
import pytest

import commands
import models
import schwann

ROOT = Path(__file__).parents[1]
RECIPE = ROOT / "examples/mxnet"
ENVIRONMENT = ROOT / "target/mxnet"
TRAPS = """
import mxnet as mx, numpy as np
mx.random.seed(0)
y = mx.sym.mean(mx.sym.BatchNorm(mx.sym.var("data"), name="norm"), axis=(2, 3))
run = y.simple_bind(mx.cpu(), data=(3, 4, 5, 5))
for array in run.arg_arrays + run.aux_arrays:
    mx.nd.random.uniform(0.5, 1.5, out=array)
np.savez("inputs.npz", data=run.arg_dict["data"].asnumpy())
mx.model.save_checkpoint("traps", 0, y, {name: run.arg_dict[name] for name in y.list_arguments()[1:]}, run.aux_dict)
np.save("expected.npy", run.forward()[0].asnumpy())
"""


def succeeds(*command):
    result = commands.capture(command)
    assert result.returncode == 0, result.stderr


@pytest.fixture(scope="module")
def python():
    """One that has MXNet. It is made again when the requirements or the tests' own Python change."""
    if sys.version_info >= (3, 12) or (sys.platform, platform.machine()) != ("linux", "x86_64"):
        here = f"Python {platform.python_version()} on {sys.platform} {platform.machine()}"
        pytest.skip(f"MXNet needs Python 3.11 or older on linux x86_64, and this is {here}")
    python, stamp, requirements = ENVIRONMENT / "bin/python", ENVIRONMENT / "made-from", RECIPE / "requirements.txt"
    wanted = f"{sys.version}\n{requirements.read_text()}"
    if not (python.exists() and stamp.exists() and stamp.read_text() == wanted):
        succeeds(sys.executable, "-m", "venv", "--clear", ENVIRONMENT)
        succeeds(python, "-m", "pip", "install", "--only-binary=:all:", "-r", requirements)
        stamp.write_text(wanted)
    loaded = commands.capture([python, "-c", "import mxnet"])
    if loaded.returncode != 0 and "cannot open shared object file" in loaded.stderr:
        pytest.skip(f"MXNet lacks a library of the system: {loaded.stderr.splitlines()[-1]}")
    return python


def assert_export_matches(python, name, shape):
    succeeds(python, RECIPE / "export.py", f"{name}-symbol.json", f"{name}-0000.params", "--shape", shape)
    model, images, expected = (
        schwann.compile("model.onnx", cache=False),
        np.load("inputs.npz")["data"],
        np.load("expected.npy"),
    )
    for batch in [1, 3]:
        [output] = model.run({"data": images[:batch]}).values()
        models.assert_close({"output": output}, {"output": expected[:batch]})


def test_resnet50_matches_mxnet_at_any_batch_size(python):
    succeeds(python, RECIPE / "resnet50.py")
    assert_export_matches(python, "resnet50", "1,3,224,224")


def test_a_fixed_gamma_and_an_operator_that_changed_after_opset_13(python):
    succeeds(python, "-c", TRAPS)
    assert_export_matches(python, "traps", "1,4,5,5")
