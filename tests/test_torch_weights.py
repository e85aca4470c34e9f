"""`torch.compile` with live and with frozen weights."""

import copy
import gc
import weakref

import pytest
import torch
import torch._inductor.config
from torch import nn

import commands
import schwann
from against_torch import assert_close, compile_whole

FREEZE = {"freeze": True}


@pytest.fixture(autouse=True)
def without_gradients():
    with torch.no_grad():
        yield


def make_layers():
    return nn.Sequential(nn.Linear(64, 128), nn.LayerNorm(128), nn.GELU(), nn.Linear(128, 32)).eval()


@pytest.fixture
def layers():
    torch.manual_seed(0)
    return make_layers()


@pytest.fixture
def compilations(monkeypatch):
    """The number of frozen weights in each program that is compiled."""
    counts, original = [], schwann._native.compile_program
    monkeypatch.setattr(
        schwann._native,
        "compile_program",
        lambda *given, **options: counts.append(len(given[2])) or original(*given, **options),
    )
    return counts


def counted_changes(layers):
    return [
        lambda: layers[0].weight[3, 5].add_(1),
        lambda: setattr(layers[1], "weight", nn.Parameter(torch.rand(128))),
        lambda: setattr(layers[3].bias, "data", torch.rand(32)),
        lambda: layers.load_state_dict(make_layers().state_dict()),
        lambda: layers.load_state_dict(make_layers().state_dict(), assign=True),
    ]


def test_every_change_is_followed_without_compiling_again(layers, compilations):
    compiled, x = compile_whole(layers), torch.rand(3, 64)
    hidden = [lambda: layers[3].weight.data[7, 9].add_(5), lambda: layers[0].weight.detach().numpy()[9:11].fill(3)]
    for change in [lambda: None, *hidden, *counted_changes(layers)]:
        change()
        assert_close(compiled(x), layers(x))
    assert compilations == [0]


def test_live_weights_are_read_in_any_layout_and_not_kept():
    module = nn.Conv2d(8, 16, 3).to(memory_format=torch.channels_last)
    compiled, x = compile_whole(module), torch.rand(2, 8, 6, 6)
    assert_close(compiled(x), module(x))
    storage = weakref.ref(module.weight.untyped_storage())
    assert storage().resizable()
    module.weight.data = torch.rand_like(module.weight)
    assert storage() is None
    assert_close(compiled(x), module(x))


@pytest.mark.parametrize("is_inductors", [False, True])
def test_frozen_weights_are_packed_again_when_pytorch_counts_a_change(layers, compilations, is_inductors):
    with torch._inductor.config.patch(freezing=is_inductors):
        compiled, x = compile_whole(layers, options=None if is_inductors else FREEZE), torch.rand(3, 64)
        for _ in range(2):
            assert_close(compiled(x), layers(x))
        assert compilations == [6]
        for change in counted_changes(layers):
            change()
            assert_close(compiled(x), layers(x))


def test_a_frozen_weight_that_keeps_changing_becomes_live(layers, compilations):
    compiled, x = compile_whole(layers, options=FREEZE), torch.rand(3, 64)
    for _ in range(7):
        layers[0].weight.mul_(-1)
        assert_close(compiled(x), layers(x))
    assert compilations == [6, 6, 6, 5]


def test_each_instance_is_packed_once(compilations):
    modules, x = [make_layers() for _ in range(5)], torch.rand(3, 64)
    compiled = compile_whole(lambda module, x: module(x), options=FREEZE)
    for module in modules * 2:
        assert_close(compiled(module, x), module(x))
    assert compilations == [6] * 5
    # These may well get the addresses of the ones before.
    for _ in range(5):
        del module
        modules.clear()
        gc.collect()
        module = make_layers()
        assert_close(compiled(module, x), module(x))


def test_weights_from_inference_mode_are_never_stale():
    with torch.inference_mode():
        layers, x = make_layers(), torch.rand(3, 64)
        compiled = compile_whole(layers, options=FREEZE)
        for _ in range(2):
            layers.load_state_dict(make_layers().state_dict())
            assert_close(compiled(x), layers(x))


def test_a_later_graph_does_not_share_a_stale_copy(layers):
    compiled, x = compile_whole(layers, options=FREEZE, dynamic=False), torch.rand(3, 64)
    compiled(x)
    layers[0].weight.data += 1
    assert_close(compiled(x[:2]), layers(x[:2]))


def test_all_graphs_share_one_copy_of_the_weights():
    commands.script("""
import resource, torch
torch.set_grad_enabled(False)
torch._dynamo.config.recompile_limit = 20
MB = 1 << 20
def resident():
    return int(open("/proc/self/statm").read().split()[1]) * resource.getpagesize()
def growth(module, options, counts):
    compiled, before = torch.compile(module, backend="schwann", options=options, dynamic=False), resident()
    for count in counts:
        compiled(torch.arange(count))
    return resident() - before
def make(rows):
    return torch.nn.Sequential(torch.nn.Embedding(rows, 1024), torch.nn.Linear(1024, rows))
growth(make(8), {"freeze": True}, [2])
# Each of its weights has 64 MB.
module = make(16384)
assert growth(module, {"freeze": True}, [2, 3, 4, 5]) < 190 * MB
assert growth(module, {}, [2]) < 110 * MB
""")


def test_auto_cast_applies_to_products_with_live_weights_and_to_no_others():
    module, x = nn.Linear(64, 64, bias=False), torch.randn(64, 64)
    options = {"auto_cast": "matmult", "auto_cast_type": "bf16"}
    weighted, computed = compile_whole(lambda x: (module(x), x @ x), options=options)(x)
    assert_close(weighted, x.bfloat16().float() @ module.weight.bfloat16().float().T, 1e-5)
    assert_close(computed, x @ x, 1e-5)


def test_narrow_weights_need_freezing(layers):
    x = torch.rand(3, 64)
    with pytest.raises(RuntimeError, match=r"`weights` needs frozen weights.*'freeze': True"):
        compile_whole(layers, options={"weights": "int8"})(x)
    with torch.enable_grad(), pytest.raises(RuntimeError, match=r"`weights` needs frozen weights.*no_grad"):
        compile_whole(layers, options={"weights": "int8", **FREEZE})(x)
    compiled, rounded = compile_whole(layers, options={"weights": "bf16", **FREEZE}), copy.deepcopy(layers)
    for layer in [rounded[0], rounded[3]]:
        layer.weight.copy_(layer.weight.bfloat16())
    for rows in [3, 2]:
        assert_close(compiled(x[:rows]), rounded(x[:rows]), 1e-5)


def test_any_size_takes_one_compilation(layers, compilations):
    compiled = compile_whole(layers, dynamic=True, options={"threads": 1})
    for x in [torch.rand(3, 5, 64), torch.rand(7, 2, 64), torch.rand(4, 9, 64)]:
        assert_close(compiled(x), layers(x))
    assert len(compilations) == 1


def test_the_modes_of_pytorch_are_taken_and_no_others():
    for mode in ["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]:
        assert compile_whole(lambda x: x + 1, mode=mode)(torch.ones(1)).item() == 2
    with pytest.raises(RuntimeError, match=r"no mode `fastest`.*max-autotune"):
        compile_whole(lambda x: x + 1, mode="fastest")(torch.ones(1))
