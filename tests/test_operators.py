"""Single operators, with values that the specification or ONNX Runtime gives."""

import numpy as np
import pytest
from onnx import ValueInfoProto, helper
from onnx.reference import ReferenceEvaluator

import models
import schwann


def result(*arguments, **attributes):
    path, fed = models.single(*arguments, **attributes)
    return schwann.compile(path).run(fed)["y"]


def test_quantizing_rounds_to_even_and_saturates():
    y = result("QuantizeLinear", {"x": np.float32([0.5, 1.5, 2.5, 300]), "scale": np.float32(1)})
    assert (y.dtype, list(y)) == (np.uint8, [0, 2, 2, 255])


@pytest.mark.parametrize(("direction", "expected"), [("LEFT", 48), ("RIGHT", 3)])
def test_a_shift_takes_its_shape_from_a_repeated_amount_too(direction, expected):
    nodes = [
        helper.make_node("Expand", ["two", "shape"], ["amounts"]),
        helper.make_node("BitShift", ["x", "amounts"], ["y"], direction=direction),
    ]
    ports = [models.tensor("x", [1], np.dtype(np.uint8))], [ValueInfoProto(name="y")]
    path = models.save("model.onnx", nodes, *ports, {"two": np.uint8([2]), "shape": np.int64([400])})
    assert schwann.compile(path).run({"x": np.uint8([12])})["y"].tolist() == [expected] * 400


@pytest.mark.parametrize("depth", [64, 257, 5000])
def test_integer_products_are_exact(depth):
    a, b = np.full((1, depth), 255, np.uint8), np.full((depth, 1), 127, np.int8)
    assert result("MatMulInteger", {"a": a, "b": b}, ["b"]).item() == depth * 255 * 127


@pytest.mark.parametrize(("bits", "has_zeros"), [(4, False), (4, True), (8, True)])
def test_weights_of_a_few_bits(bits, has_zeros):
    depth, columns, blocks, rng = 80, 6, 3, np.random.default_rng(0)
    inputs = {
        "a": models.random(2, 5, depth),
        "b": rng.integers(0, 256, (columns, blocks, 32 * bits // 8), np.uint8),
        "scales": models.random(columns * blocks),
    }
    if has_zeros:
        inputs["zeros"] = rng.integers(0, 256, columns * -(-blocks * bits // 8), np.uint8)
    attributes = {"K": depth, "N": columns, "bits": bits, "block_size": 32}
    path, fed = models.single("MatMulNBits", inputs, list(inputs)[1:], domain="com.microsoft", **attributes)
    models.assert_close(schwann.compile(path).run(fed), models.reference(path, fed))


@pytest.mark.parametrize("steps", [1, 8, 21])
@pytest.mark.parametrize(("op_type", "gates"), [("RNN", 1), ("GRU", 3), ("LSTM", 4)])
def test_recurrent_layers_over_sequences_of_unequal_length(op_type, gates, steps):
    weights = {
        "w": models.random(2, gates * 6, 5, seed=1) / 3,
        "r": models.random(2, gates * 6, 6, seed=2) / 3,
        "b": models.random(2, gates * 12, seed=3),
    }
    inputs = {"x": models.random(steps, 3, 5)} | weights | {"lengths": np.int32([steps, 1, steps // 2])}
    attributes = {"hidden_size": 6, "direction": "bidirectional"}
    path, fed = models.single(op_type, inputs, list(weights), outputs=("y", "last"), **attributes)
    models.assert_close(schwann.compile(path).run(fed), models.reference(path, fed))


@pytest.mark.parametrize("lowest_score", [0.0, 99.0])
def test_suppression_of_many_boxes_or_of_none(lowest_score):
    settings = {"limit": np.int64([20]), "overlap": np.float32([0.3]), "lowest": np.float32([lowest_score])}
    inputs = {"boxes": models.random(2, 200, 4), "scores": models.random(2, 3, 200)} | settings
    path, fed = models.single("NonMaxSuppression", inputs, list(settings))
    assert np.array_equal(schwann.compile(path).run(fed)["y"], models.reference(path, fed)["y"])


@pytest.mark.parametrize(
    ("op_type", "attributes", "mean", "deviation"),
    [("RandomNormal", {"mean": 2.0, "scale": 3.0}, 2, 3), ("RandomUniform", {"low": -1.0, "high": 5.0}, 2, 3**0.5)],
)
def test_random_numbers_have_their_distribution_and_differ_between_runs(op_type, attributes, mean, deviation):
    model = schwann.compile(models.single(op_type, {}, shape=[100_000], **attributes)[0])
    first, second = model.run({})["y"], model.run({})["y"]
    assert abs(first.mean() - mean) < 0.06 and abs(first.std() - deviation) < 0.06
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.02


def test_classes_are_drawn_by_their_probabilities():
    draws = result("Multinomial", {"x": np.log(np.float32([[0.1, 0.7, 0.2]]))}, sample_size=20_000)
    assert np.abs(np.bincount(draws[0]) / 20_000 - [0.1, 0.7, 0.2]).max() < 0.02


BLOCK_BYTES = {
    32: {"q4_0": 18, "q4_1": 20, "q5_0": 22, "q5_1": 24, "q8_0": 34, "q8_1": 36, "iq4_nl": 18, "mxfp4": 17},
    256: {"q2_k": 84, "q3_k": 110, "q4_k": 144, "q5_k": 176, "q6_k": 210, "q8_k": 292, "iq4_xs": 136},
}


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("elements", "name"), [(size, name) for size in BLOCK_BYTES for name in BLOCK_BYTES[size]])
def test_blocks_of_gguf_files(elements, name):
    payload = np.random.default_rng(0).integers(0, 256, 12 * BLOCK_BYTES[elements][name], np.uint8)
    attributes = {"format": f"gguf:{name}", "shape": [4, 3 * elements]}
    path, fed = models.single("DequantizePacked", {"x": payload}, version=29, **attributes)
    (expected,) = ReferenceEvaluator(str(path)).run(None, fed)
    np.testing.assert_allclose(schwann.compile(path).run(fed)["y"], expected, rtol=1e-6)


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
def test_ngrams_are_counted_and_weighted(mode):
    pool = {"pool_int64s": [0, 2, 0, 0, 1, 2, 2, 0, 1], "ngram_counts": [0, 2, 6], "ngram_indexes": [4, 2, 0, 1, 3]}
    limits = {"min_gram_length": 1, "max_gram_length": 3, "max_skip_count": 2, "weights": [0.5, 2.0, 3.0, 4.0, 5.0]}
    tokens = np.random.default_rng(0).integers(0, 3, (4, 12))
    path, fed = models.single("TfIdfVectorizer", {"x": tokens}, mode=mode, **pool, **limits)
    models.assert_close(schwann.compile(path).run(fed), models.reference(path, fed))


def test_simplified_layer_normalization():
    inputs = {"x": models.random(2, 5, 40), "gain": models.random(40, seed=1)}
    path, fed = models.single("SimplifiedLayerNormalization", inputs, ["gain"], epsilon=1e-6)
    models.assert_close(schwann.compile(path).run(fed), models.reference(path, fed))


@pytest.mark.parametrize(("past", "tokens"), [(0, 6), (6, 1)])
def test_grouped_queries_read_a_prompt_and_then_a_token(past, tokens):
    widths = {"queries": 64, "keys": 32, "values": 32}
    inputs = {name: models.random(2, tokens, width, seed=seed) for seed, (name, width) in enumerate(widths.items())}
    inputs |= {"past_keys": models.random(2, 2, past, 16, seed=3), "past_values": models.random(2, 2, past, 16, seed=4)}
    inputs |= {"last": np.int32([past + tokens - 1] * 2), "total": np.array(past + tokens, np.int32)}
    inputs |= {"cos": np.cos(models.random(16, 8)), "sin": np.sin(models.random(16, 8))}
    attributes = {"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "outputs": ["y", "all_keys", "all_values"]}
    path, fed = models.single("GroupQueryAttention", inputs, ["cos", "sin"], domain="com.microsoft", **attributes)
    models.assert_close(schwann.compile(path).run(fed), models.reference(path, fed))


@pytest.mark.parametrize(
    ("activation", "parameters"),
    [
        ("Relu", []),
        ("Sigmoid", []),
        ("Tanh", []),
        ("LeakyRelu", [0.3]),
        ("HardSigmoid", [0.1, 0.4]),
        ("Clip", [-1.0, 6.0]),
    ],
)
def test_a_convolution_fused_with_a_shortcut_and_an_activation(activation, parameters):
    shapes = {"x": (2, 3, 6, 6), "filters": (5, 3, 3, 3), "bias": (5,), "shortcut": (2, 5, 4, 4)}
    inputs = {name: models.random(*shape, seed=seed) for seed, (name, shape) in enumerate(shapes.items())}
    attributes = {"activation": activation, "activation_params": parameters or None}
    path, fed = models.single("FusedConv", inputs, ["filters", "bias"], domain="com.microsoft", **attributes)
    models.assert_close(schwann.compile(path).run(fed), models.reference(path, fed))


@pytest.mark.parametrize(("activation", "alpha"), [("Relu", None), ("Softplus", None), ("Elu", 0.7)])
def test_a_product_fused_with_an_activation(activation, alpha):
    inputs = {"x": models.random(4, 9), "w": models.random(7, 9, seed=1), "bias": models.random(7, seed=2)}
    attributes = {"transB": 1, "activation": activation, "activation_alpha": alpha}
    path, fed = models.single("FusedGemm", inputs, ["w", "bias"], domain="com.microsoft", **attributes)
    models.assert_close(schwann.compile(path).run(fed), models.reference(path, fed))
