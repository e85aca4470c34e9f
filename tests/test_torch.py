"""`schwann.torch`: structures, artifacts, fallback, `torch.compile` and replicas."""

import os
import subprocess
import sys
from collections import namedtuple
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim

import commands
import schwann
from against_torch import assert_close, compile_whole, trace_whole
from schwann.torch import DataParallel, FallbackWarning, analyze, trace

Pair = namedtuple("Pair", ["first", "second"])
BATCH = {0: Dim("batch", max=64)}


@torch.library.custom_op("tests::wave", mutates_args=())
def wave(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(np.sin(x.detach().numpy()))


wave.register_fake(torch.empty_like)


class Wavy(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        hidden = self.first(x)
        return self.second(wave(hidden)) + wave(wave(self.first.bias)) + hidden


@pytest.fixture
def layers():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 4)).eval()


def test_importing_schwann_imports_no_framework():
    script = "import sys, schwann; print(sorted({'torch', 'jax', 'tensorflow', 'onnx'} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "[]\n"


def test_structures_go_in_and_come_out():
    def function(x, more, *, scale, mask=None):
        return {"pair": Pair(x + more["a"][1], x), "again": [x, None, 3], "rows": x.shape[0], "scaled": x * scale}

    more = {"a": (torch.ones(1), torch.rand(3))}
    shapes = {"x": BATCH, "more": {"a": (None, None)}, "scale": None}
    traced = trace_whole(function, (torch.rand(2, 3), more), example_kwarg_inputs={"scale": 0.5}, dynamic_shapes=shapes)
    x = torch.rand(5, 3)
    assert isinstance(traced, nn.Module)
    assert_close(traced(scale=0.5, more=more, x=x), function(x, more, scale=0.5))
    assert [port.name for port in traced.model.outputs] == ["pair.first", "pair.second", "again.0", "scaled"]
    for wrong, message in [
        (lambda: traced(x, more, scale=0.6), "`scale` is 0.6, but the traced module needs 0.5"),
        (lambda: traced(x, more, scale=0.5, mask=x), "cannot take .*mask"),
        (lambda: traced(x, {"b": x}, scale=0.5), "laid out as"),
        (lambda: traced(x.double(), more, scale=0.5), "`x` is torch.float64"),
        (lambda: traced(x.T, more, scale=0.5), r"is torch.float32 \[3, 5\], but .* \[3, 3\]"),
        (lambda: traced(x.numpy(), more, scale=0.5), "ndarray"),
        (lambda: traced(torch.rand(65, 3), more, scale=0.5), "65 entries, but was traced for 0 to 64"),
    ]:
        with pytest.raises(schwann.Error, match=message):
            wrong()


def test_one_example_may_stand_for_two_inputs():
    example, free = torch.ones(3), torch.export.ShapesCollection()
    free[example] = {0: Dim("length")}
    traced = trace(lambda x, y: 10 * x + y, (example, example), dynamic_shapes=free)
    assert traced(torch.ones(4), torch.zeros(4)).tolist() == [10] * 4


def test_a_module_that_still_trains_gets_a_warning():
    with pytest.warns(UserWarning, match="eval"):
        trace(nn.BatchNorm1d(3), torch.randn(4, 3))


def test_sizes_that_the_trace_does_not_hold_for_are_refused():
    def halves(x):
        return x.view(-1, 2).sum(1) if x.shape[0] % 4 == 0 else -x

    traced = trace_whole(halves, torch.rand(8), dynamic_shapes=({0: Dim.AUTO},))
    assert_close(traced(torch.ones(12)), halves(torch.ones(12)))
    with pytest.raises(schwann.Error, match="holds only if"):
        traced(torch.rand(10))


def test_an_axis_may_be_a_multiple_of_a_free_size():
    def folded(x):
        return x.view(4, -1).sum(0)

    traced = trace_whole(folded, torch.rand(8), dynamic_shapes=({0: 4 * Dim("quarter")},))
    assert_close(traced(torch.arange(20.0)), folded(torch.arange(20.0)))
    with pytest.raises(schwann.Error, match=r"\[21\]"):
        traced(torch.rand(21))


def test_the_artifact_runs_without_pytorch_and_keeps_the_names(layers):
    x = torch.rand(5, 8)
    trace_whole(layers, torch.rand(2, 8), dynamic_shapes=(BATCH,)).save("layers.schwann")
    np.save("x.npy", x.numpy())
    commands.succeeds("run", "layers.schwann", "--input", "input=x.npy", "-o", "y.npz")
    assert_close(torch.from_numpy(np.load("y.npz")["output"]), layers(x))
    model = schwann.load("layers.schwann")
    assert model.inputs == [schwann.TensorInfo("input", "float32", ("batch", 8))]
    with pytest.raises(schwann.Error, match="batch = 65"):
        model.run({"input": np.zeros((65, 8), np.float32)})
    assert "3.weight" in commands.succeeds("inspect", "layers.schwann", "--graph")


def test_a_trace_has_its_own_weights_and_the_cache_tells_them_apart():
    table, indices = nn.Embedding(50, 8), torch.tensor([1, 49])
    traced, before = trace_whole(table, indices), table(indices)
    table.weight.data += 1
    assert_close([traced(indices), trace_whole(table, indices)(indices)], [before, before + 1])
    with pytest.raises(schwann.Error, match="50"):
        traced(torch.tensor([1, 50]))


def test_options_reach_the_compiler(layers):
    x = torch.rand(40, 8)
    traced = trace_whole(layers, x, auto_cast="matmult", threads=1)
    assert traced.model.precision["auto_cast"] == "matmult"
    assert_close(traced(x), layers(x), 2e-2)
    with pytest.raises(TypeError, match="thraeds"):
        trace(layers, x, thraeds=1)


def test_any_layout_or_type_will_do(layers):
    x = torch.rand(4000, 8)
    traced, strided = trace_whole(layers, x), torch.rand(8, 4000, requires_grad=True).T
    assert_close(traced(strided), layers(strided))
    assert_close(traced(torch._neg_view(x)), layers(-x))
    narrow = layers.bfloat16()
    assert_close(trace_whole(narrow, x.bfloat16())(x.bfloat16()), narrow(x.bfloat16()), 2e-2)


@pytest.mark.filterwarnings("ignore:the module is traced as it trains")
def test_buffers_and_inputs_are_updated():
    class Counting(nn.BatchNorm1d):
        def forward(self, x):
            x.mul_(2)
            return super().forward(x) + self.running_var + self.num_batches_tracked

    module = Counting(4)
    traced = trace_whole(module, torch.rand(6, 4))
    for x in torch.rand(3, 6, 4):
        ours, theirs = x.clone(), x.clone()
        assert_close([traced(ours), ours], [module(theirs), theirs])
    assert {"running_mean.updated", "x.updated"} < {port.name for port in traced.model.outputs}


def test_a_custom_operator_stays_in_pytorch_with_one_warning():
    module, x = Wavy(), torch.rand(3, 8)
    with pytest.warns(FallbackWarning, match=r"tests.wave.default \(3x\)") as caught:
        traced = trace(module, torch.rand(2, 8), dynamic_shapes=(BATCH,))
    assert [warning.filename for warning in caught if warning.category is FallbackWarning] == [__file__]
    assert_close(traced(x), module(x))
    with pytest.raises(schwann.Error, match=r"cannot do without PyTorch: it needs tests\.wave"):
        traced.save("wavy.schwann")
    with torch.no_grad(), pytest.warns(FallbackWarning, match="tests.wave"):
        assert_close(torch.compile(module, backend="schwann")(x), module(x))


@pytest.mark.filterwarnings("ignore::schwann.torch.FallbackWarning")
def test_what_pytorch_must_decide_stays_right():
    def function(x):
        noise, chosen = torch.rand_like(x + 1) - torch.rand(8), (x * 2)[x > 0.5]
        count = (x > 0.5).sum().item()
        torch._check(count >= 0)
        return [
            noise,
            chosen.exp().sum() + chosen,
            torch.arange(count) * 2,
            (x.T + 1).as_strided((2, 2), (1, 3), 1) * 2,
            torch.fft.rfft(x + 1).abs() + 1,
            torch.cond(x.sum() > 0, torch.sin, torch.cos, (x * 3,)) + 1,
            torch.max_pool1d((x + 1)[None], 2).cummax(1)[1] + 1,
        ]

    traced, x = trace(function, torch.rand(3, 8), dynamic_shapes=({0: Dim.DYNAMIC},)), torch.rand(5, 8)
    results = []
    for own in [traced, function]:
        torch.manual_seed(0)
        results.append(own(x))
    assert_close(*results)


def test_analyze_names_operators_and_lines():
    analysis = analyze(Wavy(), torch.rand(2, 8))
    assert analysis.supported_operators == {"aten.linear.default": 2, "aten.add.Tensor": 2}
    assert analysis.support_percentage == pytest.approx(400 / 7)
    for call in analysis.unsupported_operators:
        file, line, code = call.source.split(":", 2)
        assert call.operator == "tests.wave.default" and "wave(hidden)" in code
        assert Path(file).read_text().splitlines()[int(line) - 1].strip() == code.strip()
    assert "57.1%" in str(analysis) and "wave(hidden)" in str(analysis)


def test_a_module_that_is_no_graph_gets_advice():
    with pytest.raises(schwann.Error, match=r"torch\.compile"):
        trace(lambda x: x if x.sum() > 0 else -x, torch.rand(2))


def test_torch_compile_leaves_gradients_right():
    torch.manual_seed(0)
    front = [nn.Conv1d(5, 5, 3, padding=1), nn.BatchNorm1d(5), nn.GroupNorm(1, 5), nn.MaxPool1d(2)]
    module = nn.Sequential(*front, nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True))
    x, target, results = torch.rand(3, 5, 16), torch.rand(3, 5, 8), []
    for own in [compile_whole(module), module]:
        loss = (own(x) * target).sum()
        results.append([loss, torch.cat([part.flatten() for part in torch.autograd.grad(loss, module.parameters())])])
    assert_close(*results)
    assert module[1].num_batches_tracked == 2


def test_runs_borrow_the_threads_of_pytorch():
    module, x = nn.Linear(512, 512), torch.rand(256, 512)
    traced, expected = trace_whole(module, x), module(x)
    threads = len(os.listdir("/proc/self/task"))
    for _ in range(3):
        assert_close(traced(x), expected)
    assert len(os.listdir("/proc/self/task")) <= threads
    assert_close(torch.from_numpy(traced.model.run({"input": x.numpy()})["output"]), expected)


@pytest.mark.skipif(len(commands.CORES) < 2, reason="two replicas need two cores")
def test_data_parallel_splits_any_batch(layers):
    fixed, free = (trace_whole(layers, torch.rand(4, 3, 8), dynamic_shapes=shapes) for shapes in [None, (BATCH,)])
    for parallel in [DataParallel(fixed, [0, 1]), DataParallel(free, [0, 1])]:
        for x in [torch.rand(rows, 3, 8) for rows in [1, 8, 9, 200]]:
            assert_close(parallel(x), layers(x))
    assert_close(DataParallel(fixed, [0, 1], dim=1)(x := torch.rand(4, 7, 8)), layers(x))
    with pytest.raises(schwann.Error, match="4 rows for each of 2"):
        DataParallel(fixed, [0, 1], set_dynamic_batching=False)(torch.rand(9, 3, 8))
    checked = DataParallel(trace(layers, torch.rand(4, 3, 8), check_nan=True), [0, 1])
    with pytest.raises(schwann.Error, match="NaN"):
        checked(torch.full((8, 3, 8), torch.nan))
