"""The operators that ONNX Runtime's quantizer writes, against ONNX Runtime."""

import numpy as np
import pytest

import models
import schwann

both_signs = pytest.mark.parametrize("dtype", [np.uint8, np.int8])
per_tensor_or_column = pytest.mark.parametrize("per_column", [False, True])


def codes(dtype, *shape, seed=0):
    limits = np.iinfo(dtype)
    return np.random.default_rng(seed).integers(limits.min, limits.max + 1, shape, dtype)


def steps(name, dtype, scale, zero=120):
    """A scale and a zero point, which is counted from the lowest code."""
    return {f"{name}_scale": np.array(scale, np.float32), f"{name}_zero": np.array(np.iinfo(dtype).min + zero, dtype)}


def quantized(name, dtype, *shape, scale=0.031, zero=120):
    return {name: codes(dtype, *shape, seed=zero)} | steps(name, dtype, scale, zero)


def weights(per_column, *shape, axis=-1):
    """Codes, scales and zero points. The codes have 7 bits, since without VNNI ONNX Runtime's sums saturate."""
    columns = (shape[axis],) if per_column else ()
    scales = np.array(np.random.default_rng(2).uniform(0.002, 0.004, columns), np.float32)
    return codes(np.int8, *shape, seed=1) // 2, scales, np.array(codes(np.int8, *columns) // 16)


def both(op_type, inputs, fed=("a", "b"), **attributes):
    stored = [name for name in inputs if name not in fed]
    path, fed = models.single(op_type, inputs, stored, domain="com.microsoft", **attributes)
    return schwann.compile(path).run(fed), models.reference(path, fed)


def check_codes(*arguments, **attributes):
    """A value that is almost halfway between two codes may become either."""
    found, expected = (outputs["y"] for outputs in both(*arguments, **attributes))
    assert (found.dtype, found.shape) == (expected.dtype, expected.shape) and len(np.unique(expected)) > 5
    distance = np.abs(found.astype(int) - expected)
    assert distance.max() <= 1 and distance.mean() < 0.02


@both_signs
@pytest.mark.parametrize("op_type", ["QLinearAdd", "QLinearMul"])
def test_arithmetic_broadcasts_and_saturates(op_type, dtype):
    operands = quantized("a", dtype, 3, 8, 20) | quantized("b", dtype, 8, 1, scale=0.0173, zero=90)
    check_codes(op_type, operands | steps("y", dtype, 0.0291))


@both_signs
def test_activations(dtype):
    x = quantized("a", dtype, 4, 100)
    check_codes("QLinearSigmoid", x | steps("y", dtype, 1 / 256, 0))
    check_codes("QLinearLeakyRelu", x | steps("y", dtype, 0.0173, 40), alpha=0.2)


@both_signs
def test_absent_zero_points_are_zero(dtype):
    inputs = quantized("a", dtype, 400) | {"a_zero": None, "y_scale": np.array(0.0473, np.float32), "y_zero": None}
    check_codes("QLinearLeakyRelu", inputs)


@both_signs
@pytest.mark.parametrize("opset", [11, 13])
def test_softmax_follows_the_opset_that_it_came_from(opset, dtype):
    inputs = quantized("a", dtype, 30, 5, 3) | steps("y", dtype, 1 / 256, 0)
    check_codes("QLinearSoftmax", inputs, axis=1, opset=opset)


@both_signs
def test_joined_and_selected_operands_are_rescaled(dtype):
    operands = quantized("a", dtype, 9, 20) | quantized("b", dtype, 9, 20, scale=0.0173, zero=90)
    output = steps("y", dtype, 0.0291)
    check_codes("QLinearConcat", output | operands, axis=-1)
    check_codes("QLinearWhere", {"condition": models.random(9, 20) > 0} | operands | output)


@both_signs
@pytest.mark.parametrize("channels_last", [0, 1])
def test_pools(channels_last, dtype):
    inputs = quantized("a", dtype, 8, 9, 7, 11) | steps("y", dtype, 0.0173)
    check_codes("QLinearGlobalAveragePool", inputs, channels_last=channels_last)
    window = {"kernel_shape": [3, 3], "strides": [2, 1], "pads": [1, 1, 1, 1]}
    check_codes("QLinearAveragePool", inputs, channels_last=channels_last, **window)


@per_tensor_or_column
@pytest.mark.parametrize("transposed", [0, 1])
def test_gemm_gives_floats_or_codes(transposed, per_column):
    left = quantized("a", np.uint8, *([40, 9] if transposed else [9, 40]))
    right = weights(per_column, 24, 40, axis=0) if transposed else weights(per_column, 40, 24)
    inputs = left | dict(zip(["w", "w_scale", "w_zero"], right, strict=True))
    inputs["bias"] = codes(np.int16, 24).astype(np.int32)
    attributes = {"transA": transposed, "transB": transposed, "alpha": 0.5}
    models.assert_close(*both("QGemm", inputs, **attributes))
    check_codes("QGemm", inputs | steps("y", np.uint8, 0.0291), **attributes)


@per_tensor_or_column
def test_products_that_give_floats(per_column):
    (w, scale, zero), bias = weights(per_column, 40, 24), models.random(24)
    inputs = {"a": models.random(2, 9, 40), "w": w, "w_scale": scale, "w_zero": zero, "bias": bias}
    models.assert_close(*both("DynamicQuantizeMatMul", inputs))
    inputs |= quantized("a", np.uint8, 2, 9, 40)
    order = ["a", "w", "a_scale", "w_scale", "a_zero", "w_zero", "bias"]
    models.assert_close(*both("MatMulIntegerToFloat", {name: inputs[name] for name in order}))


@per_tensor_or_column
@pytest.mark.parametrize("has_past", [False, True])
def test_attention(has_past, per_column):
    (w, scale, zero), x = weights(per_column, 16, 48), quantized("a", np.uint8, 2, 5, 16)
    inputs = {"a": x["a"], "w": w, "bias": models.random(48), "a_scale": x["a_scale"], "w_scale": scale}
    inputs |= {"b": np.int32([5, 4]), "a_zero": x["a_zero"], "w_zero": zero}
    cached = {"unidirectional": 1, "outputs": ["y", "present"]} if has_past else {}
    inputs["past"] = models.random(2, 2, 4, 3, 4) if has_past else None
    models.assert_close(*both("QAttention", inputs, num_heads=4, **cached))


@per_tensor_or_column
def test_an_lstm_differs_only_by_the_rounding_of_activations(per_column):
    inputs = {"a": models.random(7, 3, 12), "w": codes(np.int8, 2, 12, 32) // 2, "r": codes(np.int8, 2, 8, 32) // 2}
    inputs |= {"bias": models.random(2, 64)} | dict.fromkeys(["lengths", "h", "c", "peepholes"])
    shape = (2, 32) if per_column else (2,)
    for seed, name in enumerate("wr"):
        inputs[f"{name}_scale"] = np.random.default_rng(seed).uniform(0.002, 0.008, shape).astype(np.float32)
        inputs[f"{name}_zero"] = np.zeros(shape, np.int8)
    found, expected = both("DynamicQuantizeLSTM", inputs, hidden_size=8, direction="bidirectional")
    np.testing.assert_allclose(found["y"], expected["y"], atol=0.01, strict=True)


@pytest.mark.parametrize("dtype", [np.uint8, np.int16])
def test_conversions(dtype):
    check_codes("QuantizeLinear", {"a": models.random(9, 20)} | steps("y", dtype, 0.0173))
    per_row = {"scales": np.float32([0.5, 0.1, 3]), "zeros": codes(dtype, 3)}
    models.assert_close(*both("DequantizeLinear", {"a": codes(dtype, 3, 20)} | per_row, axis=0))
