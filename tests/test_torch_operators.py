"""ATen's operators against PyTorch itself. Each function makes many calls, since capturing a graph takes a while."""

import math

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

from against_torch import assert_close, compile_whole, trace_whole

UNARY = """abs acos acosh asin asinh atan atanh ceil cos cosh erf exp exp2 expm1 floor isinf isnan isfinite log log10 log1p
    log2 neg reciprocal relu round rsqrt sigmoid sign sin sinh sqrt square tan tanh trunc frac logical_not nan_to_num"""
ACTIVATIONS = (
    "celu elu gelu hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish relu6 selu silu softplus softsign"
)
BINARY = "add sub mul div maximum minimum atan2 fmod remainder floor_divide eq ne lt le gt ge logical_and logical_xor"


def elementwise(x):
    special = torch.tensor([0.0, -0.0, 1.0, -1.0, 0.5, 2.5, math.inf, -math.inf, math.nan])
    edges = special * torch.ones_like(x[0, 0, 0, 0])
    y = x[:, :1].flip(-1) + 0.1
    return {
        **{name: getattr(torch, name)(x) for name in UNARY.split()},
        **{f"{name} at edges": getattr(torch, name)(edges) for name in ["sign", "round", "rsqrt", "relu", "trunc"]},
        **{name: getattr(F, name)(x * 3) for name in ACTIVATIONS.split()},
        **{name: getattr(torch, name)(x, y) for name in BINARY.split()},
        "floored at edges": edges[:, None] // edges,
        "angles": torch.atan2(edges[:, None], edges),
        "powers": [x**2, x**3, x**0.5, x**-0.5, x**-1, 2**x, x.abs() ** y],
        "scaled": [torch.add(x, y, alpha=2), torch.sub(x, 3, alpha=0.5), 1 - x, torch.addcmul(x, x, y, value=2)],
        "clamped": [x.clamp(min=0.1), x.clamp(-0.2, 0.3), x.clamp(y, y + 1), x.clamp_max(0)],
        "chosen": [torch.where(x > 0, x, 2), x.masked_fill(y < 0, -math.inf), F.prelu(x, torch.full([4], 0.25))],
        "others": [F.gelu(x, approximate="tanh"), F.glu(x, 1), torch.lerp(x, y, 0.3), F.dropout(x, training=False)],
    }


def integers(x):
    n, flags = (x * 9).long(), x > 0
    small, odd = n.to(torch.int8), n[:, :1] * 2 + 1
    return {
        "floored": [n // 2, n // odd, n % 3, n % odd, n.fmod(odd), n.div(odd, rounding_mode="trunc"), n / odd],
        "bits": [n & odd, n | 3, n ^ odd, ~n, ~flags, flags & (n < 3), flags + flags, flags * flags],
        "promoted": [
            n * 0.5,
            small + n,
            small * 30,
            n + x.double(),
            flags + 1,
            n.sqrt(),
            n**2,
            n.floor(),
            -n,
            n.sign(),
        ],
        "compared": [n > 0.5, small < 100, n == x, flags == 1, x < torch.tensor(0.1, dtype=torch.float64), small != n],
        "converted": [x.int(), x.bool(), x.half(), x.bfloat16() * 2, n.float(), flags.to(torch.uint8), x.half() > 0.1],
        "wrapped": [(x * 200).to(torch.uint8), (x * 200).to(torch.int8), small < 200, small.byte() == -1],
        "scattered": flags.scatter_reduce(1, n.abs() % 2, flags, "amax", include_self=False),
        "reduced": [
            n.sum(1),
            flags.sum(),
            small.sum(),
            flags.any(2),
            flags.all(),
            flags.cumsum(3),
            n.amax(),
            flags.amax(1),
        ],
    }


def movement(x):
    batch, _, height, width = x.shape
    return {
        "views": [x.flatten(1), x.view(batch, -1, width), x.unflatten(1, (2, 2)), x[:, None], x[:, :1].squeeze(1)],
        "turned": [x.transpose(1, 3), x.movedim(0, -1), x.mT.reshape(batch, -1), x.flip(1, 3), x[:, :1].expand_as(x)],
        "sliced": [x[:, 1:], x[..., ::2], x[..., -3:-1], x[:, 9:], x[:, -1], x[0], x[:, -9:9], x.narrow(2, 1, 2)],
        "cut": [*x.split([1, 3], 1), *x.chunk(3, 1), *x.unbind(1), *x.split(3, 1), x.unfold(3, 3, 2)],
        "joined": [torch.cat([x, x.long(), torch.empty(0)], -1), torch.stack([x, -x], 2), x.repeat(2, 1, 2, 1, 3)],
        "rolled": [x.roll((-3, 1), (2, 3)), x.roll(5), x.roll(4, 1), x.repeat_interleave(2, 1)],
        "padded": [F.pad(x, (1, 2, 2, 0), mode) for mode in ["reflect", "replicate", "circular"]],
        "filled": [F.pad(x, (1, -2, -1, 3), value=2.0), torch.full_like(x, 3), x.new_zeros(batch, 2), torch.eye(3)],
        "counted": [
            torch.arange(width),
            torch.arange(1, height * 2, 3),
            torch.arange(0, 1, 0.1),
            torch.linspace(0, 1, 5),
            torch.linspace(4.3, 1, 50, dtype=torch.int64),
        ],
        "sizes": [x * width, x / (height * width), torch.ones(height, width).tril(), x.triu(1), x.diagonal(1, 1, 3)],
        "shuffled": [F.pixel_shuffle(x, 2), F.channel_shuffle(x, 2), F.unfold(x, 2)],
    }


def indexing(x):
    rows, columns, order = torch.tensor([[0], [-1], [2]]), torch.tensor([3, 1]), x.argsort(1)
    written = [x.clone() for _ in range(7)]
    written[0][:, 1] = 2
    written[1][:, :, 1:3] += x[:, :, :2]
    written[2][..., ::2] = 0
    written[3][x > 0] = 5
    written[4][:, rows, columns] = x[:, :3, :2]
    written[5][:, columns, :, columns] = 7
    written[6].index_put_((torch.tensor([0, 0]),), x[:1], accumulate=True)
    few = order[:, :2, :3]
    return {
        "picked": [x[:, rows], x[:, rows, columns], x[:, rows, :, columns], x[:, :, rows, columns], x[columns % 2, 1]],
        "gathered": [x.gather(1, few), x.index_select(2, columns), F.embedding(order, x[0, :, 0]), F.one_hot(order, 4)],
        "written": written,
        "scattered": [x.scatter(1, order, x), x.scatter(1, few, 3.0), x.scatter_add(1, few // 2, x)],
        "combined": [x.scatter_reduce(1, order // 2, x, way, include_self=way == "prod") for way in ["amax", "prod"]],
        "strided": (x[0, :, :3, :3] + 1).contiguous().as_strided((2, 3), (4, 2), 1),
    }


def reductions(x):
    return {
        "sums": [x.sum(), x.sum((1, -1), keepdim=True), x.mean(2), x.mean(), x.prod(1), x.sum(0, dtype=torch.float64)],
        "extremes": [x.amax((0, 2)), x.amin(1), x.max(), x.min(), *x.max(1), *x.min(-1, keepdim=True)],
        "places": [x.argmax(), x.argmin(2), x.argmax(1, keepdim=True), *x.topk(2, 1), *x.sort(2, descending=True)],
        "spread": [x.var(1), x.std((2, 3), correction=0), *torch.var_mean(x, 3, keepdim=True), x.logsumexp(1)],
        "norms": [x.norm(order, 1) for order in [0, 1, 2, 3, math.inf]]
        + [F.normalize(x), F.cosine_similarity(x, x + 1)],
        "running": [x.cumsum(2), x.cumprod(1), x.softmax(1), x.softmax(-1), x.log_softmax(2), x.sum().softmax(0)],
    }


def normalization(x):
    gain, bias = x[0, :, 0, 0] + 2, x[0, :, 1, 1]
    last = x.permute(0, 2, 3, 1)
    return [
        F.layer_norm(last, [4], gain, bias),
        F.layer_norm(x, x.shape[2:]),
        F.rms_norm(last, [4], gain),
        F.group_norm(x, 2, gain, bias),
        F.instance_norm(x, weight=gain, bias=bias),
        F.batch_norm(x, bias, gain.abs(), gain, bias),
        F.batch_norm(x, None, None, training=True),
        F.local_response_norm(x, 2),
    ]


def products(x):
    matrix, vector, rows = x[0, :, :3, 0], x[0, :, 0, 0], x.permute(0, 2, 3, 1)
    return [
        *[rows @ matrix, rows @ vector, vector @ matrix, vector @ vector, x @ x.mT, torch.outer(vector, vector)],
        *[F.linear(rows, matrix.T, vector[:3]), F.linear(rows, vector), torch.einsum("bchw,cd->bdwh", x, matrix)],
        torch.addmm(vector[:3], matrix.T, matrix, beta=0.5, alpha=2),
        torch.addmm(vector[:3] * math.nan, matrix.T, matrix, beta=0),
        torch.baddbmm(x[:, 0, :, :1], x[:, 0], x[:, 1].mT, alpha=0.5),
    ]


def attention(x):
    q, attend = x[..., :4], F.scaled_dot_product_attention
    k, v, allowed = q.flip(2), x[..., 1:4], x[:, :1, :, :1] > -0.5
    return [
        attend(q, k, v),
        attend(q, k, k, is_causal=True, scale=0.3),
        attend(q[:, :, :2], k, k, is_causal=True),
        attend(q, k, k, allowed.mT),
        attend(q, k, k, allowed & allowed.mT),
        attend(q, k, k, x[0, 0, :, :1].T),
        attend(q, k[:, :2], k[:, 2:], allowed.mT, enable_gqa=True),
        attend(q[0], k[0, :1], v[0, :1]),
    ]


FILTERS = torch.randn(4, 4, 3, 3, generator=torch.Generator().manual_seed(1))


def windows(x):
    bias = FILTERS[0, :, 0, 0]
    return {
        "convolved": [
            F.conv2d(x, FILTERS, bias, (2, 1), 1),
            F.conv2d(x, FILTERS[:, :1], None, padding="same", dilation=2, groups=4),
            F.conv1d(x[:, :, 0], FILTERS[:, :2, 0], bias, groups=2),
            F.conv3d(x[:, None], FILTERS[:, None]),
            F.conv2d(x[0], FILTERS),
            F.conv_transpose2d(x, FILTERS[:, :2], bias, 2, 1, 1, groups=2),
            F.conv_transpose1d(x[:, :, 0], FILTERS[:, :, 0], stride=3, dilation=2),
        ],
        "largest": [
            *F.max_pool2d(x, 3, 2, 1, return_indices=True),
            F.max_pool2d(x[0], 2, dilation=2),
            F.max_pool1d(x[0], 2),
            F.max_pool3d(x, 2),
        ],
        "means": [F.avg_pool2d(x, 3, 2, 1, count_include_pad=counts) for counts in [False, True]],
        "adaptive": [F.adaptive_avg_pool2d(x, 1), F.avg_pool2d(x, 2, divisor_override=3), F.avg_pool1d(x[0], 2)],
    }


def uneven_windows(x):
    return [
        F.max_pool2d(x, 2, 2, 1, ceil_mode=True),
        F.avg_pool2d(x, 3, 2, 1, ceil_mode=True),
        *[F.adaptive_avg_pool2d(x, size) for size in [(3, 7), (4, 3), (6, 7), (13, 2)]],
        F.adaptive_avg_pool3d(x, 2),
        F.adaptive_avg_pool1d(x[0], 3),
        F.adaptive_max_pool2d(x, 1),
        F.grid_sample(x, x[:, :2].permute(0, 2, 3, 1), align_corners=False),
    ]


def resizes(x):
    targets = [{"scale_factor": 2}, {"scale_factor": 1.5}, {"size": (4, 23)}]
    return {
        **{
            f"{mode} {target}": F.interpolate(x, mode=mode, **target)
            for mode in ["nearest", "nearest-exact", "bilinear", "bicubic"]
            for target in targets
        },
        "aligned": [F.interpolate(x, (9, 3), mode=mode, align_corners=True) for mode in ["bilinear", "bicubic"]],
        "smoothed": [F.interpolate(x, (2, 3), mode=mode, antialias=True) for mode in ["bilinear", "bicubic"]],
        "other ranks": [F.interpolate(x[0], 11, mode="linear"), F.interpolate(x[:, None], (3, 4, 9), mode="trilinear")],
    }


FREE = [elementwise, integers, movement, indexing, reductions, normalization, products, attention, windows, resizes]


def image(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("function", FREE)
def test_a_trace_with_free_sizes_gives_what_pytorch_gives(function):
    traced = trace_whole(function, image(2, 4, 6, 7), dynamic_shapes=({0: Dim.DYNAMIC, 2: Dim.AUTO, 3: Dim.AUTO},))
    free = [not size.is_Integer for size in traced._signature.expected["x"][1]]
    for x in [image(2, 4, 6, 7), image(3, 4, 9 if free[2] else 6, 11 if free[3] else 7)]:
        assert_close(traced(x), function(x), 2e-5)


@pytest.mark.parametrize("function", [uneven_windows, movement, resizes])
def test_a_trace_with_fixed_sizes_gives_what_pytorch_gives(function):
    x = image(2, 4, 6, 7)
    assert_close(trace_whole(function, x)(x), function(x), 2e-5)


@pytest.mark.parametrize("function", [normalization, products, attention, uneven_windows, resizes])
def test_torch_compile_decomposes_otherwise_and_gives_the_same(function):
    x = image(2, 4, 6, 7)
    assert_close(compile_whole(function)(x), function(x), 2e-5)


@pytest.mark.parametrize("rounding", [math.trunc, math.floor, math.ceil])
@pytest.mark.filterwarnings("error::schwann.torch.FallbackWarning")
def test_strides_follow_a_rounded_size(rounding):
    def function(x):
        return (x[:, : rounding(x.shape[1] * 0.75)] + 1).t()

    compiled = torch.compile(function, backend="schwann", dynamic=True)
    for x in [image(3, 8), image(4, 13)]:
        torch.testing.assert_close(compiled(x), function(x), check_stride=True)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_recurrent_layers_take_any_number_of_steps():
    class Layers(nn.ModuleList):
        def forward(self, x):
            return [layer(x) for layer in self]

    torch.manual_seed(0)
    both = {"num_layers": 2, "bidirectional": True}
    lstms = [nn.LSTM(5, 6, batch_first=True, **both), nn.LSTM(5, 6, proj_size=3, bias=False)]
    layers = Layers([*lstms, nn.GRU(5, 4, **both), nn.RNN(5, 3), nn.RNN(5, 3, nonlinearity="relu")]).eval()
    traced = trace_whole(layers, image(3, 4, 5), dynamic_shapes=({0: Dim("a"), 1: Dim("b")},))
    for x in [image(1, 1, 5), image(7, 9, 5), image(16, 27, 5)]:
        assert_close(traced(x), layers(x))
