"""`schwann.torch.Trainer` on modules that keep tensors and settings anywhere in Python, against eager PyTorch."""

import array
import configparser
import ctypes
import dataclasses
import functools
import itertools
import multiprocessing
import os
import random
import subprocess
import sys
import threading
import time
import types
import weakref

import numpy as np
import pytest
import torch
from torch import nn
from torch.optim import SGD, Adam

import schwann
from against_torch import assert_close
from schwann.torch import Trainer

X = torch.linspace(-1, 1, 12).view(4, 3)
SCALE = 1.0

captures_often = pytest.mark.filterwarnings("ignore:the step has been captured")


class Net(nn.Module):
    """`term` gets the module and the layer's result, and gives what the loss is the mean square of."""

    def __init__(self, term, **attributes):
        super().__init__()
        torch.manual_seed(0)
        self.layer, self.term = nn.Linear(3, 3), term
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, x):
        return self.term(self, self.layer(x)).square().mean()


class Pair:
    """Two modules from one recipe, of which a `Trainer` trains the first and PyTorch the second."""

    def __init__(self, build, parameters=nn.Module.parameters, **options):
        self.modules = [build(), build()]
        self.parameters = [list(parameters(module)) for module in self.modules]
        ours, self.optimizer = (SGD(own, 0.01, momentum=0.5) for own in self.parameters)
        self.trainer = Trainer(self.modules[0], X, optimizer=ours, **options)

    def step(self, count=1, x=X):
        for _ in range(count):
            self.optimizer.zero_grad()
            expected = self.modules[1](x)
            expected.backward()
            self.optimizer.step()
            assert_close(self.trainer.step(x), expected.detach())
        self.trainer.sync()
        assert_close(*([own.detach() for own in parameters] for parameters in self.parameters))

    def change(self, change):
        for module in self.modules:
            change(module)
        self.step()


@dataclasses.dataclass(slots=True)
class Slotted:
    value: object


def test_parameters_are_trained_however_they_are_reached():
    def build():
        listed, keyed, closed, wrapped = (nn.Parameter(torch.full((3,), 0.5)) for _ in range(4))
        unregistered, frozen = torch.ones(3, requires_grad=True), nn.Linear(3, 3)

        def term(module, y):
            y = y * module.list[0] + module.dict["a"]["b"] + closed * module.wrapper.value + y @ module.list[1]
            return module.teacher[0](y * unregistered)

        module = Net(term, dict={"a": {"b": keyed}}, wrapper=Slotted(wrapped), teacher=[frozen], extra=[unregistered])
        module.list = [listed, module.layer.weight]
        module.registered = nn.ParameterList([listed, keyed, closed, wrapped])
        nn.init.eye_(frozen.weight), nn.init.zeros_(frozen.bias)
        return module

    pair = Pair(build, lambda module: [*module.parameters(), *module.extra])
    pair.step(3)
    assert pair.trainer._captures == 1
    assert not torch.equal(pair.modules[0].extra[0], torch.ones(3))


def test_a_tensor_that_was_computed_from_a_parameter_is_refused():
    module = Net(lambda module, y: y @ module.transposed)
    module.transposed = module.layer.weight.t()
    with pytest.raises(schwann.Error, match=r"`module.transposed` .* outside the step"):
        Trainer(module, X, optimizer=SGD(module.parameters(), 0.1)).step(X)
    module.transposed = torch.eye(3)
    with pytest.raises(schwann.Error, match=r"an argument .* outside the step"):
        Trainer(module, X, optimizer=SGD(module.parameters(), 0.1)).step(X + module.layer.bias)


def test_a_view_of_a_parameter_that_the_module_keeps_is_refused():
    def term(module, y):
        if module.transposed is None:
            module.transposed = module.layer.weight.t()
        return y @ module.transposed

    module = Net(term, transposed=None)
    trainer = Trainer(module, X, optimizer=SGD(module.parameters(), 0.1))
    trainer.step(X)
    with pytest.raises(schwann.Error, match="outside the step"):
        trainer.step(X)


@captures_often
def test_a_size_that_is_free_can_be_stored():
    def term(module, y):
        module.rows = y.shape[0]
        return y

    pair = Pair(lambda: Net(term, rows=0))
    for rows in [4, 3, 2]:
        pair.step(x=X[:rows])
        assert pair.modules[0].rows == rows
    assert pair.trainer._core.compilations() == 2


def test_a_detached_alias_moves_with_its_parameter():
    def build():
        module = Net(lambda module, y: y @ module.alias)
        module.alias = module.layer.weight.detach()
        return module

    Pair(build).step(3)


@captures_often
def test_python_values_are_followed(monkeypatch):
    def build():
        closed = 1.0

        def set_closed(value):
            nonlocal closed
            closed = value

        class Base:
            shared = 1.0

            def __call__(self, y, by=1.0):
                return y * by * self.shared

        def term(module, y):
            numbers = [module.list[0], module.dict["a"][0], module.config.inner.value, closed, SCALE, sum(module.set)]
            numbers += [getattr(module, f"optional_{1}", 1.0), float(module.array[0]), module.partial()]
            numbers += [float(os.environ.get("TEST_SCALE", "1")), *module.options.__dict__.values()]
            numbers += [module.tensor.item(), *module.tensor.tolist()]
            return module.helper(y) * (sum(numbers) / 10)

        return Net(
            term,
            list=[1.0],
            dict={"a": (1.0,)},
            config=types.SimpleNamespace(inner=Slotted(1.0)),
            set={1},
            tensor=torch.ones(1),
            array=np.ones(2),
            partial=functools.partial(sum, [1.0]),
            options=types.SimpleNamespace(unnamed=1.0),
            helper=type("Derived", (Base,), {})(),
            set_closed=set_closed,
        )

    pair = Pair(build)
    held = {module: module.list for module in pair.modules}
    for change in [
        lambda module: held[module].__setitem__(0, 2.0),
        lambda module: module.dict.update(a=(3.0,)),
        lambda module: setattr(module.config.inner, "value", 2.0),
        lambda module: module.set_closed(0.0),
        lambda module: monkeypatch.setitem(globals(), "SCALE", 2.0),
        lambda module: module.set.add(2),
        lambda module: setattr(module, "optional_1", 0.0),
        lambda module: module.array.fill(3),
        lambda module: module.tensor.data.zero_(),
        lambda module: module.partial.args[0].append(1.0),
        lambda module: monkeypatch.setenv("TEST_SCALE", "2"),
        lambda module: setattr(module.options, "unnamed", 0.0),
        lambda module: setattr(type(module.helper).__base__, "shared", 0.5),
        lambda module: setattr(type(module.helper), "shared", 0.75),
        lambda module: setattr(type(module.helper).__call__, "__defaults__", (0.5,)),
    ]:
        pair.change(change)


def parsed():
    parser = configparser.ConfigParser()
    parser["loss"] = {"gain": "1"}
    return parser


# How to make each, to read a number from it, and to change that.
STANDARD_OBJECTS = {
    "array": (lambda: array.array("f", [1]), lambda own: own[0], lambda own: own.__setitem__(0, 3)),
    "ctypes": (lambda: ctypes.c_double(1), lambda own: own.value, lambda own: setattr(own, "value", 3)),
    "shared": (lambda: multiprocessing.Value("d", 1), lambda own: own.value, lambda own: setattr(own, "value", 3)),
    "event": (threading.Event, lambda own: 1 + own.is_set(), threading.Event.set),
    "parser": (parsed, lambda own: own.getfloat("loss", "gain"), lambda own: own.set("loss", "gain", "3")),
    "weak": (lambda: weakref.WeakKeyDictionary({Net: 1}), lambda own: own[Net], lambda own: own.update({Net: 3})),
}


@pytest.mark.parametrize(("make", "read", "change"), STANDARD_OBJECTS.values(), ids=STANDARD_OBJECTS)
def test_values_in_objects_of_the_standard_library_are_followed(make, read, change):
    pair = Pair(lambda: Net(lambda module, y: y * read(module.holder), holder=make()))
    pair.step(2)
    assert pair.trainer._captures == 1
    pair.change(lambda module: change(module.holder))


def test_what_does_not_change_the_graph_is_not_captured_again():
    pair = Pair(lambda: Net(lambda module, y: y * module.gains[0] * module.mask, gains=[1.0], mask=torch.ones(3)))
    for change in [
        lambda module: setattr(module, "unread", [time.time()]),
        lambda module: module.unread.append(0),
        lambda module: setattr(module, "gains", [float("1")]),
        lambda module: module.mask.mul_(2),
        lambda module: module.mask.data.mul_(2),
        lambda module: setattr(module, "mask", torch.arange(3.0)),
        lambda module: module.mask.numpy().fill(0.5),
    ]:
        pair.change(change)
    assert pair.trainer._captures == 1
    for gain in [2.0, 1.0, 2.0, 1.0]:
        pair.change(lambda module, gain=gain: module.gains.__setitem__(0, gain))
    assert pair.trainer._captures == 2


def test_places_that_held_one_tensor_may_part():
    pair = Pair(lambda: Net(lambda module, y: y * module.a + module.b, a=(one := torch.ones(3)), b=one))
    pair.change(lambda module: setattr(module, "a", torch.full((3,), 2.0)))


def test_a_counter_advances_once_in_each_step_and_is_named():
    def term(module, y):
        module.calls += 1
        module.log.append(module.calls)
        return y * min(module.calls, 2)

    pair = Pair(lambda: Net(term, calls=0, log=[]))
    assert (pair.modules[0].calls, pair.modules[0].log) == (0, [])
    with pytest.warns(UserWarning, match="`module.(calls|log)` has changed"):
        pair.step(4)
    assert (pair.modules[0].calls, pair.modules[0].log) == (4, [1, 2, 3, 4])
    assert pair.trainer._core.compilations() == 2


@captures_often
@pytest.mark.parametrize("draw", [random.random, np.random.rand])
def test_random_numbers_of_python_follow_their_seed(draw):
    def losses(step):
        random.seed(0), np.random.seed(0)
        return [step(X).detach() for _ in range(3)]

    module = Net(lambda module, y: y * draw())
    assert_close(losses(Trainer(module, X, optimizer=SGD(module.parameters(), 0)).step), losses(module))


@captures_often
def test_a_clock_is_read_in_each_step():
    module = Net(lambda module, y: y * (time.perf_counter_ns() % 99991))
    trainer = Trainer(module, X, optimizer=SGD(module.parameters(), 0))
    assert len({float(trainer.step(X)) for _ in range(3)}) > 1


def test_an_iterator_is_refused():
    module = Net(lambda module, y: y * next(module.numbers), numbers=itertools.count(1))
    with pytest.raises(schwann.Error, match="takes a value from a `count`"):
        Trainer(module, X, optimizer=SGD(module.parameters(), 0.1))


def remembering(module, y):
    y = y if module.state is None else y + module.state
    module.state = y.detach().mean(0)
    module.report = {"mean": y.mean().item(), "rows": len(y.shape), "parts": [types.SimpleNamespace(sum=y.sum())]}
    module.total += y.detach().sum()
    module.average = 0.5 * module.average + y.detach().mean()
    return y + module.total + module.average


@captures_often
def test_tensors_that_the_module_stores_are_real():
    def build():
        module = Net(remembering, state=None, total=torch.zeros(()))
        module.register_buffer("average", torch.zeros(()))
        return module

    pair = Pair(build)
    pair.step(3)
    ours, theirs = pair.modules
    assert_close([ours.state, ours.total, ours.average], [theirs.state, theirs.total, theirs.average])
    assert ours.report["mean"] == pytest.approx(theirs.report["mean"], rel=1e-4)
    assert_close(ours.report["parts"][0].sum, theirs.report["parts"][0].sum.detach())


def test_a_parameter_that_the_forward_pass_changes_is_refused():
    def term(module, y):
        with torch.no_grad():
            module.listed[0].clamp_(-0.2, 0.2)
        return y * module.gain

    module = Net(term, gain=nn.Parameter(torch.tensor([-1, 0.1, 1])))
    module.listed = [module.gain]
    with pytest.raises(schwann.Error, match="changes `gain`, which is also trained"):
        Trainer(module, X, optimizer=SGD(module.parameters(), 0.1))


def test_a_stored_tensor_costs_one_more_capture():
    def term(module, y):
        module.before, module.last = module.last, [y.detach() + module.last[0]]
        return y + module.before[0]

    pair = Pair(lambda: Net(term, last=[torch.zeros(4, 3)]))
    pair.step(5)
    assert pair.trainer._captures == 2
    with pytest.raises(schwann.Error, match="each micro-batch"):
        module = Net(term, last=[torch.zeros(3)])
        Trainer(module, X, optimizer=SGD(module.parameters(), 0.1), micro_batches=2)


def test_a_value_may_change_while_gradients_accumulate():
    ours, theirs = (Net(lambda module, y: y * module.gain) for _ in range(2))
    ours.gain = 1.0
    trainer = Trainer(ours, X, optimizer=SGD(ours.parameters(), 0.1), accumulation=2)
    for ours.gain in [1.0, 2.0]:
        theirs.gain = ours.gain
        trainer.step(X)
        (theirs(X) / 2).backward()
    SGD(theirs.parameters(), 0.1).step()
    assert_close(ours.state_dict(), theirs.state_dict())


def test_a_hook_that_comes_later_is_refused():
    module = Net(lambda module, y: y)
    trainer = Trainer(module, X, optimizer=SGD(module.parameters(), 0.1))
    for register in [module.layer.bias.register_hook, module.layer.register_full_backward_hook]:
        with register(print), pytest.raises(schwann.Error, match="backward hooks"):
            trainer.step(X)


@pytest.mark.parametrize("edit", [lambda moment: moment.mul_(2), lambda moment: moment.data.add_(1)])
def test_a_moment_of_bfloat16_is_edited_only_after_a_sync(edit):
    module, x = Net(lambda module, y: y).bfloat16(), X.bfloat16()
    trainer = Trainer(module, x, optimizer=(optimizer := Adam(module.parameters())))
    trainer.step(x)
    trainer.sync()
    edit(optimizer.state[module.layer.bias]["exp_avg"])
    trainer.step(x)
    edit(optimizer.state[module.layer.bias]["exp_avg"])
    with pytest.raises(schwann.Error, match=r"`exp_avg` of `layer.bias` was changed"):
        trainer.step(x)


KERAS = """
import keras, torch
from schwann.torch import Trainer

class Loss(torch.nn.Module):
    def __init__(self):
        super().__init__()
        keras.utils.set_random_seed(0)
        layers = keras.layers
        self.model = keras.Sequential(
            [keras.Input((6,)), layers.Dense(8, "tanh"), layers.BatchNormalization(), layers.Dense(3)]
        )

    def forward(self, x, y):
        return keras.losses.mean_squared_error(y, self.model(x, training=True)).mean()

ours, theirs, x, y = Loss(), Loss(), torch.randn(16, 6), torch.randn(16, 3)
trainer = Trainer(ours, (x, y), optimizer=torch.optim.SGD(ours.parameters(), 0.1))
optimizer = torch.optim.SGD(theirs.parameters(), 0.1)
for _ in range(5):
    optimizer.zero_grad()
    (loss := theirs(x, y)).backward()
    optimizer.step()
    torch.testing.assert_close(trainer.step(x, y), loss.detach())
trainer.sync()
torch.testing.assert_close(ours.model.get_weights(), theirs.model.get_weights(), rtol=1e-4, atol=1e-5)
assert trainer._captures <= 2, trainer._captures
"""


def test_keras_trains_as_under_pytorch():
    environment = os.environ | {"KERAS_BACKEND": "torch"}
    result = subprocess.run([sys.executable, "-c", KERAS], env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
