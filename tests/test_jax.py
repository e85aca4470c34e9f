"""`schwann.jax` and StableHLO files, against JAX itself."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import schwann
import schwann.jax


def random(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(np.float32)


def assert_same(actual, expected, rtol=1e-4, atol=1e-5):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for index, (a, e) in enumerate(zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True)):
        assert (a.dtype, a.shape) == (e.dtype, e.shape), f"output {index}"
        if jnp.issubdtype(e.dtype, jnp.floating):
            np.testing.assert_allclose(np.float64(a), np.float64(e), rtol, atol, err_msg=f"output {index}")
        else:
            np.testing.assert_array_equal(a, e, err_msg=f"output {index}")


def each(*functions):
    return lambda *arguments: [function(*arguments) for function in functions]


def lowered(fn, *arguments):
    return jax.jit(fn).lower(*arguments)


def run_text(text, *arguments):
    Path("program.mlir").write_text(text)
    model = schwann.compile("program.mlir")
    return list(model.run({port.name: x for port, x in zip(model.inputs, arguments, strict=True)}).values())


X, IMAGES, FILTERS = random(4, 6), random(2, 7, 6, 4), random(3, 2, 4, 6)
ODD = np.float32([[0, -0.0, 0.5, -0.5, 1.5, 2.5], [np.inf, -np.inf, np.nan, 1e-9, -30, 30], [1, 1, -1, 3, 3, -1]])
INTS = np.int32([[-7, 7, 0, 2**31 - 1], [-(2**31), 1, 33, -1], [5, 31, 32, 2]])
# Some are out of range on either side.
PLACES = np.int32([[1, -9, 3], [7, 0, -1], [2, 2, 5], [0, 4, 1]])
NHWC = ("NHWC", "HWIO", "NHWC")


def conv(filters=FILTERS, strides=(1, 1), padding="SAME", **settings):
    return lambda x: lax.conv_general_dilated(x, filters, strides, padding, dimension_numbers=NHWC, **settings)


def pool(initial, reducer, padding="SAME", **settings):
    return lambda x: lax.reduce_window(x, initial, reducer, (1, 3, 2, 1), (1, 2, 1, 1), padding, **settings)


def scan(length, **settings):
    def run(x):
        steps = jnp.sin(jnp.arange(length * 6.0)).reshape(length, 6)
        return lax.scan(lambda h, step: (jnp.tanh(h + step), (h * step, h.sum())), x, steps, **settings)

    return run


# Each function with its arguments. All also run with a free first axis.
FUNCTIONS = {
    "unary": (each(jnp.abs, jnp.negative, jnp.exp, jnp.tanh, jnp.sin, jnp.cos, jnp.tan, jnp.arctan, jnp.square), X),
    "roots": (each(jnp.sqrt, lax.rsqrt, jnp.log, jnp.cbrt, lambda x: x**1.7, lambda x: x**-2), np.abs(X)),
    "rounding": (each(jnp.floor, jnp.ceil, jnp.round, lax.round, jnp.sign, jnp.isfinite, jnp.isnan, jnp.signbit), ODD),
    "near zero": (each(lambda x: jnp.log1p(x) / x, lambda x: jnp.expm1(x) / x), ODD),
    "special": (each(lax.erf, lax.erfc, lax.erf_inv, lax.lgamma, jnp.sinh, jnp.arcsinh, jnp.arcsin, jnp.arccos), X / 4),
    "angles": (lambda x: jnp.arctan2(x[:, :, None], x[:, None, :]), ODD),
    "activations": (
        each(jax.nn.relu, jax.nn.gelu, partial(jax.nn.gelu, approximate=False), jax.nn.silu, jax.nn.softplus),
        X * 3,
    ),
    "softmax": (each(jax.nn.softmax, partial(jax.nn.softmax, axis=0), jax.nn.log_softmax, jax.nn.standardize), X),
    "division": (lambda x: [f(x[:, :, None], x[:, None, :]) for f in (lax.div, lax.rem, jnp.floor_divide)], INTS),
    "shifts": (
        lambda x: [
            shift(x[:, :, None], x[:, None, :])
            for shift in (lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic)
        ],
        INTS,
    ),
    "bits": (each(jnp.invert, lambda x: x & 5 | x ^ 9, lax.population_count, lax.clz, jnp.sign), INTS),
    "bitcast": (
        each(
            lambda x: lax.bitcast_convert_type(x, jnp.int32),
            lambda x: lax.bitcast_convert_type(x, jnp.int8),
            lambda x: lax.bitcast_convert_type(lax.bitcast_convert_type(x, jnp.uint16), jnp.float32),
        ),
        X,
    ),
    "casts": (lambda x: [x.astype(to) for to in (jnp.int32, jnp.bool_, jnp.float16, jnp.bfloat16)], ODD),
    "random": (lambda x: x + jax.random.normal(jax.random.key(1), x.shape), X),
    "layout": (each(jnp.transpose, jnp.ravel, jnp.flip, lambda x: jnp.tile(x, (2, 2)), lambda x: jnp.roll(x, 2, 1)), X),
    "slices": (each(lambda x: x[1:, 4:0:-2], lambda x: x[:, 2], lambda x: x[::2], lambda x: x[-1], jnp.tril), X),
    "pad": (
        each(
            lambda x: lax.pad(x, 1.5, [(1, 2, 1), (-1, -2, 2)]),
            lambda x: lax.pad(x, x[0, 0], [(x.shape[0], 0, 0), (1, -1, 1)]),
            lambda x: jnp.pad(x, ((0, 0), (2, 1)), "reflect"),
        ),
        X,
    ),
    "reductions": (each(jnp.sum, jnp.prod, partial(jnp.max, axis=1), partial(jnp.mean, axis=0), jnp.var), X),
    "any and all": (lambda x: [(x > 0).any(1), (x > -1).all(0), jnp.min(x, 1, initial=-0.5)], X),
    "extremes": (lambda x: [f(y, axis) for f in (jnp.argmax, jnp.argmin) for y in (x, x > 0) for axis in (0, 1)], ODD),
    "own reducers": (
        lambda x: [lax.reduce(x, 5, lax.bitwise_xor, [1]), lax.reduce(x, 0, lambda a, b: a | b, [1])],
        INTS,
    ),
    "running": (lambda x: [jnp.cumsum(x, 0), lax.cumprod(x, 1, True), lax.cummax(x, 1), lax.cumlogsumexp(x, 1)], X),
    "sort": (each(jnp.sort, jnp.argsort, partial(jnp.argsort, axis=0, descending=True)), ODD),
    "sort by two keys": (lambda x: lax.sort((x % 2, -x, x * 3), num_keys=2), PLACES),
    "top k": (lambda x: [lax.top_k(x, 2), lax.top_k(x.T, x.shape[0])], X),
    "products": (
        each(
            lambda x: x @ random(4, 5),
            lambda x: jnp.einsum("bhwc,bkwc->bwhk", x, x),
            lambda x: jnp.einsum("hd,bhwc->cdbw", random(7, 3), x),
            lambda x: jnp.vdot(x, x),
            lambda x: jnp.outer(x[:, 0, 0, 0], x[0, 0, 0]),
        ),
        IMAGES,
    ),
    "narrow products": (
        lambda x: [
            jnp.matmul(x.astype(jnp.int8), x.T.astype(jnp.int8), preferred_element_type=jnp.int32),
            jnp.matmul(x.astype(jnp.bfloat16), x.T.astype(jnp.bfloat16), preferred_element_type=jnp.float32),
        ],
        PLACES,
    ),
    "convolutions": (
        each(
            conv(),
            conv(strides=(2, 3), padding=[(2, -1), (0, 3)], rhs_dilation=(2, 1)),
            conv(FILTERS[:, :, :2], feature_group_count=2),
            conv(random(3, 3, 1, 4), feature_group_count=4),
            lambda x: lax.conv(x, random(5, 7, 2, 2), (1, 1), "VALID"),
            lambda x: lax.conv(x[..., 0], random(5, 7, 3), (2,), "SAME"),
            lambda x: conv(batch_group_count=2)(jnp.concatenate([x, -x])),
        ),
        IMAGES,
    ),
    "transposed convolutions": (
        each(
            lambda x: lax.conv_transpose(x, FILTERS, (2, 2), "SAME"),
            lambda x: lax.conv_transpose(x, FILTERS, (3, 1), "VALID", rhs_dilation=(1, 2)),
            conv(FILTERS[:, :, :2], (1, 1), [(4, -1), (0, 3)], lhs_dilation=(2, 3), feature_group_count=2),
            conv(FILTERS, (2, 1), [(1, 1), (0, 0)], lhs_dilation=(3, 2), rhs_dilation=(2, 2)),
            jax.grad(lambda x: (conv(strides=(2, 2))(x) ** 2).sum() / 64),
        ),
        IMAGES,
    ),
    "pools": (
        each(
            pool(-np.inf, lax.max),
            pool(0.0, lax.add, "VALID"),
            pool(np.inf, lax.min, [(0, 0), (1, 2), (0, 1), (0, 0)], base_dilation=(1, 2, 1, 1)),
            pool(0.0, lax.add, window_dilation=(1, 1, 2, 1)),
        ),
        IMAGES,
    ),
    "resize": (lambda x: [jax.image.resize(x, (x.shape[0], 9, 4, 4), how) for how in ("nearest", "linear")], IMAGES),
    "gather": (
        each(
            lambda x, at: x[at],
            lambda x, at: x[:, at],
            lambda x, at: x[at, at[:, ::-1]],
            lambda x, at: jnp.take(x, at, 1),
            lambda x, at: jnp.take_along_axis(x, at, 1),
            lambda x, at: x.reshape(-1, 3, 2)[at[:, 0], :, at[:, 1]],
            jax.vmap(lambda row, at: lax.dynamic_slice(row, at[:1], [3])),
        ),
        X,
        PLACES,
    ),
    "scatter": (
        each(
            lambda x, at: x.at[at].add(1.0),
            lambda x, at: x.at[:, at[0]].set(-x[:, :3]),
            lambda x, at: x.at[at, at[:, ::-1]].max(x[:, 3:]),
            lambda x, at: x.at[at[:, 0], 1:3].multiply(2.0),
            lambda x, at: x.at[at[:, 2]].subtract(x),
            lambda x, at: x.at[0, 1].set(9.0),
            jax.vmap(lambda row, at: row.at[at].min(row[:3])),
            jax.grad(lambda x, at: (x[at] ** 2).sum()),
        ),
        X,
        PLACES,
    ),
    "windows at data": (
        lambda x, at: [
            [lax.dynamic_slice(x, (i, j), (1, 3)), lax.dynamic_update_slice(x, x[:1, :2] * 2, (i, j))]
            for i, j in [at[0, :2], at[1, :2], at[2, 1:]]
        ],
        X,
        PLACES,
    ),
    "short scan": (each(scan(5), scan(5, reverse=True), scan(1)), X),
    "long scan": (each(scan(70), scan(70, reverse=True)), X),
    "scan of rows": (lambda x: lax.scan(lambda total, row: (total + row, total * row), x[0], x), X),
    "loops": (
        each(
            lambda x: lax.while_loop(lambda s: s[0].max() < 40, lambda s: (s[0] * 2, s[1] + 1), (x, 0)),
            lambda x: lax.while_loop(lambda y: y.max() > 40, jnp.sin, x),
            lambda x: lax.fori_loop(0, 6, lambda i, y: y.at[:, i].add(y[:, i - 1]), x),
            lambda x: lax.fori_loop(2, 5, lambda i, y: lax.fori_loop(0, i, lambda j, z: z + j * x, y), x),
        ),
        X,
    ),
    "branches": (
        lambda x, at: [
            [lax.cond(i > 1, jnp.sin, lambda y: y @ random(6, 6), x), lax.switch(i, [jnp.abs, jnp.exp, jnp.cos], x)]
            for i in at[0]
        ],
        X,
        PLACES,
    ),
    "sizes": (
        lambda x: [jnp.arange(x.shape[0] // 2), x * x.shape[0], x[: (x.shape[0] + 1) // 2], jnp.ones(-x.shape[0] % 3)],
        X,
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function(name):
    fn, *arguments = FUNCTIONS[name]
    expected = jax.jit(fn)(*arguments)
    assert_same(schwann.jax.trace(fn, *arguments)(*arguments), expected)
    assert_same(schwann.jax.trace(fn, *arguments, shapes="batch, ...")(*arguments), expected)


@pytest.mark.parametrize("name", ["convolutions", "extremes", "gather", "pad", "short scan", "top k"])
def test_generic_form(name):
    fn, *arguments = FUNCTIONS[name]
    text = lowered(fn, *arguments).compiler_ir().operation.get_asm(print_generic_op_form=True, enable_debug_info=True)
    assert_same(run_text(text, *arguments), jax.tree.leaves(jax.jit(fn)(*arguments)))


def test_chlo_operations():
    fn = each(lax.erf, lax.erfc, jnp.sinh, jnp.cosh, jnp.arctan, jnp.arcsinh, jnp.arccosh, jnp.arctanh, jnp.square)
    x = np.linspace(-9, 9, 99, dtype=np.float32)
    assert_same(run_text(lowered(fn, x).as_text(), x), fn(x), atol=0)


def layer_norm(x, gain):
    """As Flax spells it."""
    mean = x.mean(-1)
    variance = jnp.maximum(0, (x * x).mean(-1) - mean * mean)
    return (x - mean[..., None]) * (lax.rsqrt(variance[..., None] + 1e-6) * gain) + 0.1 * gain


def transformer():
    table, positions, gain = random(50, 32), random(16, 32), random(32)
    layers = {"qkv": random(3, 3, 32, 4, 8) / 6, "out": random(3, 4, 8, 32) / 6, "up": random(3, 32, 64) / 6}

    def layer(mask, x, weights):
        q, k, v = (jnp.einsum("bte,ehd->bthd", layer_norm(x, gain), weights["qkv"][part]) for part in range(3))
        scores = jnp.where(mask, jnp.einsum("bqhd,bkhd->bhqk", q, k) / 8**0.5, jnp.finfo(x.dtype).min)
        x += jnp.einsum("bqhd,hde->bqe", jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores), v), weights["out"])
        return x + jax.nn.gelu(x @ weights["up"], approximate=False) @ weights["up"].T, x[:, 0]

    def model(tokens, mask):
        x = jnp.asarray(table)[tokens] + lax.dynamic_slice_in_dim(positions, 0, tokens.shape[1])
        x, firsts = lax.scan(partial(layer, mask[:, None, None, :]), x, layers)
        return {"logits": x @ table.T, "firsts": firsts}

    return model


def tokens(batch, length):
    ids = np.random.default_rng(0).integers(50, size=(batch, length), dtype=np.int32)
    return ids, np.arange(length) < length - np.arange(batch)[:, None]


def test_transformer():
    model, shape = transformer(), jax.export.symbolic_shape("batch, length", constraints=["length <= 16"])
    fast = schwann.jax.trace(model, *(jax.ShapeDtypeStruct(shape, x.dtype) for x in tokens(1, 1)))
    for size in [(1, 16), (3, 7)]:
        assert_same(fast(*tokens(*size)), jax.jit(model)(*tokens(*size)), atol=1e-3)
    with pytest.raises(schwann.Error, match="the sizes do not fit"):
        fast(*tokens(1, 17))
    with pytest.raises(schwann.Error, match=r"mask\.1 = 7 must equal"):
        fast(tokens(2, 7)[0], tokens(1, 7)[1])


def test_transformer_keeps_its_composites():
    schwann.jax.trace(transformer(), *tokens(2, 16), shapes="batch, _").save("model.schwann")
    with schwann.Profiler() as profiler:
        schwann.load("model.schwann").run(dict(zip(["tokens", "mask"], tokens(2, 16), strict=True)))
    print(profiler.report)


def cnn(images):
    x = jax.nn.relu(conv(random(3, 3, 3, 16) / 5, (2, 2))(images) * random(16) + random(16, seed=1))
    x = pool(-np.inf, lax.max)(x + jax.nn.silu(conv(random(3, 3, 16, 16) / 12)(x)))
    return jax.nn.softmax(x.mean((1, 2)) @ random(16, 10))


@pytest.mark.parametrize(("shapes", "size"), [("batch, ...", (5, 16, 16, 3)), ("batch, h, w, _", (1, 21, 10, 3))])
def test_cnn(shapes, size):
    fast = schwann.jax.trace(cnn, random(2, 16, 16, 3), shapes=shapes, threads=1)
    assert_same(fast(random(*size)), jax.jit(cnn)(random(*size)))


def test_pytrees_and_names():
    def fn(batch, unused, scale):
        return {"sum": batch["a"] + batch["b"][0], "rest": (batch["a"] * scale, None, batch["a"])}

    arguments = ({"a": jnp.asarray(X), "b": [np.float64(X)]}, INTS, 2.0)
    fast = schwann.jax.trace(fn, *arguments)
    assert_same(fast(*arguments), jax.jit(fn)(*arguments))
    assert [port.name for port in fast.model.inputs] == ["batch['a']", "batch['b'][0]", "unused", "scale"]
    with pytest.raises(schwann.Error, match="traced with arguments like"):
        fast(X, INTS, 2.0)


def test_random_keys_are_arguments():
    def fn(key):
        return jax.random.uniform(key, (5,))

    assert_same(schwann.jax.trace(fn, jax.random.key(0))(jax.random.key(7)), fn(jax.random.key(7)))


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit])
def test_weights_are_not_in_the_text(monkeypatch, wrap):
    def compile_program(dialect, text, weights):
        assert len(text) < 10_000 and [weight.shape for weight in weights.values()] == [(6, 4096)]
        return schwann._native.compile_program(dialect, text, weights)

    monkeypatch.setattr(schwann.jax, "compile_program", compile_program)
    matrix = jnp.asarray(random(6, 4096))
    assert_same(schwann.jax.trace(wrap(lambda x: x @ matrix), X)(X), X @ matrix)


def test_artifact_runs_without_jax():
    schwann.jax.trace(cnn, random(2, 8, 8, 3), shapes="batch, ...").save("model.schwann")
    np.savez("data.npz", images=random(3, 8, 8, 3), result=cnn(random(3, 8, 8, 3)))
    script = """
import sys, numpy, schwann
data = numpy.load("data.npz")
result = schwann.load("model.schwann").run({"images": data["images"]})["result"]
assert numpy.allclose(result, data["result"], atol=1e-5) and "jax" not in sys.modules
sys.modules["jax"] = None
schwann.jax
"""
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert finished.stderr.strip().endswith("pip install 'schwann[jax]'")


def test_unsupported_operation_has_its_line():
    with pytest.raises(schwann.Error, match=r"`stablehlo.select_and_scatter` in line \d+"):
        schwann.jax.trace(jax.grad(lambda x: pool(-np.inf, lax.max)(x).sum()), IMAGES)


def test_bytecode_is_refused_with_advice():
    Path("program.bin").write_bytes(jax.export.export(jax.jit(jnp.sin))(X).mlir_module_serialized)
    with pytest.raises(schwann.Error, match=r"mlir_module\(\)"):
        schwann.compile("program.bin")
