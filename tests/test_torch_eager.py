"""What eager PyTorch promises beyond values: checks, strides, aliasing, exact results, and branches on small sizes."""

import itertools

import pytest
import torch
import transformers as hf
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

import commands
import schwann
from against_torch import assert_close, compile_whole, trace_whole

BATCH = {0: Dim("batch")}
WAYS = {"compile": lambda function, examples: compile_whole(function), "trace": trace_whole}
both_ways = pytest.mark.parametrize("way", WAYS)


def saved(traced):
    """The artifact, as a function of tensors that gives its first output."""
    traced.save("saved.schwann")
    model = schwann.load("saved.schwann")

    def run(*tensors):
        outputs = model.run({port.name: x.numpy() for port, x in zip(model.inputs, tensors, strict=True)})
        return torch.from_numpy(next(iter(outputs.values())))

    return run


# `x` has 4 rows and 4 columns.
INDEXED = {
    "embedding": lambda x, i: F.embedding(i, x),
    "index_select": lambda x, i: x.index_select(1, i),
    "gather": lambda x, i: x.gather(1, i[:, None]),
    "scatter": lambda x, i: x.scatter(1, i[:, None], 2.0),
    "scatter_add": lambda x, i: x.scatter_add(1, i[:, None], x),
    "scatter_reduce": lambda x, i: x.scatter_reduce(1, i[:, None], x, "amax"),
    "index_add": lambda x, i: x.index_add(0, i, x[:2]),
    "index_copy": lambda x, i: x.index_copy(0, i, x[:2]),
    "index_fill": lambda x, i: x.index_fill(0, i, 2.0),
    "index": lambda x, i: x[i, i],
    "index_put": lambda x, i: x.index_put((i,), x[:2]),
    "take": lambda x, i: x[0].take(i),
    "take_along_dim": lambda x, i: x.take_along_dim(i[:, None][:1], 1),
    "one_hot": lambda x, i: F.one_hot(i, 4) * x[:2],
    "cross_entropy": lambda x, i: F.cross_entropy(x[:2], i),
    "nll_loss": lambda x, i: F.nll_loss(x[:2], i, x[0]),
    "multi_margin_loss": lambda x, i: F.multi_margin_loss(x[:2], i),
    "binary_cross_entropy": lambda x, i: F.binary_cross_entropy(i / 3, x[0, :2]),
}


def outcome(function, *args):
    try:
        return function(*args)
    except (IndexError, RuntimeError, schwann.Error):
        return None


@both_ways
def test_indices_are_refused_where_eager_refuses_them(way):
    x, valid, wrong = torch.rand(4, 4), torch.tensor([2, 1]), []
    for name, function in INDEXED.items():
        fast = WAYS[way](function, (x, valid))
        for first in [3, -1, -4, 4, -5, -100]:
            found, expected = (outcome(own, x, torch.tensor([first, 1])) for own in [fast, function])
            if (found is None) != (expected is None):
                wrong.append((name, first))
            elif expected is not None:
                assert_close(found, expected)
    assert wrong == []


def test_an_artifact_refuses_a_negative_index():
    run = saved(trace_whole(nn.Embedding(50, 8), torch.tensor([1, 2])))
    with pytest.raises(schwann.Error, match="a negative index is out of range for an axis of size 50"):
        run(torch.tensor([1, -1]))


def asserting(x):
    torch._assert_async((x > 0).all(), "x must be positive")
    torch._assert_async(x.sum() - 8)
    return x.log()


def test_assertions_hold_in_every_way():
    x = torch.ones(4)
    traced = trace_whole(asserting, x)
    for fast in [compile_whole(asserting), traced, saved(traced)]:
        assert_close(fast(x * 3), (x * 3).log())
        with pytest.raises(schwann.Error, match="x must be positive"):
            fast(-x)
        with pytest.raises(schwann.Error, match="assertion failed"):
            fast(x * 2)


def test_an_assertion_holds_where_nothing_is_computed():
    def passing(x):
        torch._assert_async((x > 0).all(), "x must be positive")
        return x

    fast, x = compile_whole(passing), torch.ones(2)
    assert fast(x) is x
    with pytest.raises(schwann.Error, match="x must be positive"):
        fast(-x)


def test_an_artifact_checks_the_conditions_on_its_sizes():
    def halves(x):
        return x.view(-1, 2).sum(1) if x.shape[0] % 4 == 0 else -x

    run = saved(trace_whole(halves, torch.rand(8), dynamic_shapes=({0: Dim.AUTO},)))
    assert_close(run(torch.ones(12)), halves(torch.ones(12)))
    with pytest.raises(schwann.Error, match="holds only if"):
        run(torch.ones(10))
    run = saved(trace_whole(lambda x: -x, torch.rand(8), dynamic_shapes=({0: 4 * Dim("quarter", max=3)},)))
    assert_close(run(torch.ones(12)), -torch.ones(12))
    with pytest.raises(schwann.Error, match="holds only if"):
        run(torch.ones(16))


def laid_out(x):
    y, z = x * 2, x + 1
    return [
        *[x.sin(), x.mT.cos(), (x - 1).permute(3, 0, 2, 1), x.contiguous() + 2, x.amax((2, 3), keepdim=True)],
        *[(x * 3)[:, 1], (x * 4)[..., ::2], x.sum(0).expand(x.shape), (x * 5).unfold(3, 2, 1)],
        *[F.conv2d(x, torch.ones(2, 4, 1, 1)), F.max_pool2d(x, 2), torch.cat([x, x])],
        *[y, y[:, 1:], y.mT, z[:, :2], z[:, 1:], x[:, 2], x.mT, x, x.clone()],
    ]


def sharing(tensors):
    return [
        a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr() for a, b in itertools.combinations(tensors, 2)
    ]


@pytest.mark.parametrize("way", ["compile", "dynamic", "training", "trace"])
def test_results_have_the_strides_and_the_aliasing_of_eager(way):
    def image(batch, side):
        x = torch.rand(batch, 4, side, side + 1).contiguous(memory_format=torch.channels_last)
        return x.requires_grad_(way == "training")

    if way == "trace":
        fast = trace_whole(laid_out, image(2, 6), dynamic_shapes=(BATCH,))
    else:
        fast = compile_whole(laid_out, dynamic=way == "dynamic")
    for x in [image(2, 6), image(3, 8 if way == "dynamic" else 6)][: 1 + (way in ["dynamic", "trace"])]:
        found, expected = fast(x), laid_out(x)
        assert_close(found, expected)
        assert [y.stride() for y in found] == [y.stride() for y in expected]
        assert sharing([x, *found]) == sharing([x, *expected])
        found[1].add_(1)


def exact(x):
    powers = torch.arange(-120, 128).to(x.dtype)
    tens, whole = torch.tensor([10.0**n for n in range(-20, 21)], dtype=x.dtype), torch.arange(1, 300).to(x.dtype)
    zero, one = x * 0, x
    return {
        "log2": (one * 2).pow(powers).log2(),
        "log2 near powers": ((one * 2).pow(whole[:20]) + torch.tensor([[-1], [1]])).log2().floor(),
        "log10": (one * tens).log10(),
        "exp2": (one * powers).exp2(),
        "pow": [(one * 10) ** whole[:10], (one * whole) ** 2, (one * whole) ** 3, (one * whole * whole) ** 0.5],
        "quotients": [one * whole * n / n for n in [3, 7, 10, 49]],
        "at 0": [zero.exp(), zero.expm1(), zero.log1p(), zero.sin(), zero.cos(), zero.tan(), zero.sigmoid()],
        "hyperbolic": [zero.sinh(), zero.cosh(), zero.tanh(), zero.asinh(), zero.atanh()],
        "at 1": [one.log(), one.log2(), one.log10(), one.acos(), one.acosh(), one.sqrt(), one.rsqrt()],
        "at the ends": [(one * torch.tensor([0, torch.inf])).log2(), (one * torch.tensor([0, torch.inf])).log10()],
    }


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_what_is_exact_in_eager_is_exact(dtype):
    x = torch.ones(1, dtype=dtype)
    assert_close(compile_whole(exact)(x), exact(x), 0)


def test_logarithms_are_accurate_and_have_gradients_at_powers():
    x = torch.cat([torch.logspace(-37, 38.5, 500), torch.tensor([1.0, 8.0, 100.0, 1.0001])]).requires_grad_()
    for function in [torch.log2, torch.log10]:
        found, expected = compile_whole(lambda x, function=function: function(x))(x), function(x)
        torch.testing.assert_close(found, expected, rtol=4e-7, atol=0)
        slopes = [torch.autograd.grad(y.sum(), x)[0][-4:] for y in [found, expected]]
        torch.testing.assert_close(*slopes)


BRANCHING = {
    "equal": (lambda x: x * 2 if x.shape[0] == 1 else x + 1, [(1, 3)], [(2, 1)]),
    "greater": (lambda x: x - x.mean(1, True) if x.size(1) > 1 else x, [(2, 1)], [(1, 3)]),
    "empty": (lambda x: x.sum() if x.numel() else x.sum() - 1, [(0, 3), (2, 0)], [(1, 1)]),
    "both": (lambda x: x * 2 if x.shape[0] == 1 and x.shape[1] == 1 else x, [(1, 1)], []),
    "product": (lambda x: x * 2 if x.numel() == 1 else x + 1, [(1, 1)], [(1, 3)]),
    "half": (lambda x: x * 2 if x.shape[0] // 2 == 1 else x + 1, [(2, 3), (3, 3)], [(1, 3)]),
    "constant": (lambda x: x * torch.tensor(2.0 if x.shape[0] == 1 else 3.0), [(1, 3)], [(2, 1)]),
    "squeeze": (lambda x: x.squeeze().sum(0), [(1, 3), (2, 1)], [(2, 2)]),
    "no difference": (lambda x: x * (2 if x.shape[0] > 1 and x.ndim == 3 else 3), [], [(1, 1), (0, 3)]),
}


@pytest.mark.parametrize("name", BRANCHING)
def test_a_trace_never_takes_the_wrong_branch_for_a_small_size(name):
    function, refused, taken = BRANCHING[name]
    traced = trace_whole(function, torch.rand(5, 7), dynamic_shapes=({0: Dim.AUTO, 1: Dim.AUTO},))
    for fast in [traced, saved(traced)]:
        for shape in [*taken, (6, 4)]:
            x = torch.rand(shape)
            assert_close(fast(x), function(x))
        for shape in refused:
            with pytest.raises(schwann.Error):
                fast(torch.rand(shape))


@torch.no_grad()
def test_bert_takes_one_row_and_one_token():
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "num_attention_heads": 2}
    bert, free = hf.BertModel(hf.BertConfig(**sizes, vocab_size=100)).eval(), BATCH | {1: Dim("length", max=512)}
    example = {"input_ids": torch.ones(2, 7).long(), "attention_mask": torch.ones(2, 7).long()}
    run = saved(trace_whole(bert, example, dynamic_shapes=dict.fromkeys(example, free)))
    for shape in [(1, 5), (3, 1), (1, 1)]:
        ids, mask = torch.randint(100, shape), torch.ones(shape).long()
        assert_close(run(ids, mask), bert(ids, mask).last_hidden_state)
    assert "assert" not in commands.succeeds("inspect", "saved.schwann", "--graph")
