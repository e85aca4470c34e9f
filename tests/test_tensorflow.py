"""`schwann.tensorflow`, against TensorFlow itself."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import schwann
import schwann.tensorflow

keras, layers = tf.keras, tf.keras.layers


def random(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def assert_same(actual, expected):
    tf.nest.assert_same_structure(actual, expected)
    for a, e in zip(tf.nest.flatten(actual), map(np.asarray, tf.nest.flatten(expected)), strict=True):
        assert (a.dtype, a.shape) == (e.dtype, e.shape)
        assert np.linalg.norm(a - e) <= 1e-4 * np.linalg.norm(e)


def seeded(model):
    """Keras starts biases and statistics at 0 or 1, which would hide mistakes."""
    rng = np.random.default_rng(0)
    for weight in model.weights:
        if len(weight.shape) == 1:
            weight.assign(weight.numpy() + rng.uniform(-0.2, 0.2, weight.shape))
    return model


@pytest.fixture(autouse=True)
def seed():
    keras.utils.set_random_seed(0)


class Positions(layers.Layer):
    def build(self, shape):
        self.token = self.add_weight(shape=(1, 1, shape[2]))
        self.positions = self.add_weight(shape=(shape[1] + 1, shape[2]))

    def call(self, x):
        return tf.concat([tf.tile(self.token, [tf.shape(x)[0], 1, 1]), x], 1) + self.positions


def vit():
    images = keras.Input((32, 32, 3), name="images")
    x = Positions()(layers.Reshape((16, 48))(layers.Conv2D(48, 8, 8)(images)))
    for _ in range(2):
        normal = layers.LayerNormalization()(x)
        x += layers.MultiHeadAttention(4, 12, dropout=0.1)(normal, normal)
        x += layers.Dense(48)(layers.Dropout(0.5)(layers.Dense(96, "gelu")(layers.LayerNormalization()(x))))
    return seeded(keras.Model(images, layers.Dense(10)(layers.LayerNormalization()(x)[:, 0])))


def resnet():
    return seeded(keras.applications.ResNet50(weights=None, input_shape=(32, 32, 3), classifier_activation=None))


@pytest.mark.parametrize("make", [resnet, vit])
def test_keras_model(make):
    model = make()
    fast = schwann.tensorflow.trace(model, threads=1)
    for batch in (1, 3):
        assert_same(fast(random(batch, 32, 32, 3)), model(random(batch, 32, 32, 3)))


def test_recurrent_model():
    stack = [keras.Input((None,), dtype="int32"), layers.Embedding(10, 8), layers.LSTM(4)]
    model, tokens = seeded(keras.Sequential(stack)), [[1, 2, 9], [4, 0, 0]]
    assert_same(schwann.tensorflow.trace(model)(tokens), model(np.int32(tokens)))


def test_saved_model():
    inputs = {"left": keras.Input((6,), name="left"), "right": keras.Input((4,), name="right")}
    hidden = layers.Dense(5, "relu")(layers.Concatenate()(list(inputs.values())))
    model = seeded(keras.Model(inputs, {"scores": layers.Softmax()(hidden), "hidden": hidden}))
    model.export("saved", verbose=False)
    data = {"left": random(3, 6), "right": random(3, 4)}
    assert_same(schwann.tensorflow.trace(model)(data), model(data))

    fast = schwann.tensorflow.trace(Path("saved"))
    assert_same(fast(**data), model(data))
    fast.save("model.schwann")
    assert_same(schwann.load("model.schwann").run(data), model(data))
    with pytest.raises(schwann.Error, match="traced with arguments"):
        fast(left=data["left"])
    with pytest.raises(schwann.Error, match="only .*serving_default"):
        schwann.tensorflow.trace("saved", signature="absent")


def test_function_with_examples():
    matrix = tf.Variable(random(6, 2))

    def fn(pair, unused, scale):
        return tf.math.erfc(pair[0] @ matrix), [pair[1] * scale]

    fast = schwann.tensorflow.trace(fn, [random(2, 6), tf.TensorSpec([3, None])], random(1), 2.0)
    arguments = ([tf.constant(random(5, 6)), random(3, 7)], random(1), 0.5)
    assert_same(fast(*arguments), fn(*arguments))
    with pytest.raises(schwann.Error, match="pass examples"):
        schwann.tensorflow.trace(fn)


def test_stablehlo_from_xla():
    model, images = vit(), random(2, 32, 32, 3)
    compiled = tf.function(lambda x: model(x), jit_compile=True)
    Path("vit.mlir").write_text(compiled.experimental_get_compiler_ir(images)(stage="stablehlo"))
    fast = schwann.compile("vit.mlir")
    # The variables follow the inputs, in the order in which the function captured them.
    concrete = compiled.get_concrete_function(images)
    variables = {id(variable.handle): variable.numpy() for variable in concrete.variables}
    values = [images, *(variables[id(handle)] for handle in concrete.captured_inputs)]
    outputs = fast.run({port.name: value for port, value in zip(fast.inputs, values, strict=True)})
    assert_same(list(outputs.values()), [model(images)])


def test_missing_framework_names_the_extra():
    script = "import sys, schwann; assert 'tensorflow' not in sys.modules; sys.modules['tensorflow'] = None; schwann.tensorflow"
    finished = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=False)
    assert finished.stderr.strip().endswith("pip install 'schwann[tensorflow]'")
