"""Compiles Keras models, TensorFlow functions and SavedModels, by way of ONNX.

TensorFlow's own way to StableHLO needs every size fixed, the batch's too.

>>> fast = schwann.tensorflow.trace(keras_model)
>>> probabilities = fast(images)
>>> fast.save("model.schwann")
"""

import os
from collections.abc import Mapping
from os import PathLike
from typing import Any

import numpy as np

from schwann._native import Error, Model, compile

try:
    import onnx
    import tensorflow as tf
    import tf2onnx
except ModuleNotFoundError as error:
    advice = "schwann.tensorflow needs TensorFlow and tf2onnx: pip install 'schwann[tensorflow]'"
    raise ModuleNotFoundError(advice, name=error.name) from error

__all__ = ["Traced", "trace"]

_OPSET = 18


class Traced:
    """A compiled model. It takes the structures that the original takes, and gives its structure with NumPy arrays."""

    model: Model
    """The compiled model, whose inputs and outputs are the leaves of those structures."""

    def __init__(self, model: Model, specs: Any, output_names: Any) -> None:
        self.model = model
        self._specs = specs
        self._output_names = output_names
        self._used = {port.name for port in model.inputs}

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        try:
            # Only down to the specs, so that a list of numbers is one tensor.
            leaves = tf.__internal__.nest.flatten_up_to(self._specs, (arguments, keywords), check_types=False)
        except (TypeError, ValueError) as error:
            raise Error(f"the model was traced with arguments and keywords like {self._specs}") from error
        pairs = [pair for pair in zip(tf.nest.flatten(self._specs), leaves, strict=True) if pair[0].name in self._used]
        outputs = self.model.run({spec.name: _array(leaf, spec) for spec, leaf in pairs})
        return tf.nest.map_structure(outputs.__getitem__, self._output_names)

    def save(self, path: str | PathLike[str]) -> None:
        """Writes an artifact, which runs without TensorFlow."""
        self.model.save(path)


def trace(model: Any, *examples: Any, signature: str | None = None, **options: Any) -> Traced:
    """Compiles a Keras model, a function of tensors, or the SavedModel in a folder. Variables become frozen weights.

    An example is a structure of arrays, whose first axes stay free, or of `tf.TensorSpec`, in which `None` is free. A
    Keras model that knows its inputs needs none. A SavedModel is called as its `signature` is, `serving_default` if
    none is named: with keywords, for a dict. The other keywords are those of `schwann.compile`.
    """
    if isinstance(model, str | PathLike):
        if examples:
            raise Error("a SavedModel takes no examples, since its signature has the shapes")
        # The function holds its variables only weakly.
        saved = tf.saved_model.load(os.fspath(model))
        model = _signature(saved.signatures, signature or "serving_default")
        specs = model.structured_input_signature
    elif signature is not None:
        raise Error("only the folder of a SavedModel has signatures")
    else:
        specs = (tf.nest.map_structure(_spec, examples or (_keras_inputs(model),)), {})

    flat = [tf.TensorSpec(spec.shape, spec.dtype, name) for spec, name in _named(tf.nest.flatten(specs))]
    specs = tf.nest.pack_sequence_as(specs, flat)
    output_names = None

    def program(*leaves: Any) -> dict[str, Any]:
        nonlocal output_names
        arguments, keywords = tf.nest.pack_sequence_as(specs, leaves)
        results = model(*arguments, **keywords)
        tensors = tf.nest.flatten(results)
        is_named = isinstance(results, Mapping) and not any(map(tf.nest.is_nested, results.values()))
        names = sorted(results) if is_named else [f"output{index}" for index in range(len(tensors))]
        output_names = tf.nest.pack_sequence_as(results, names)
        return dict(zip(names, tensors, strict=True))

    proto, _ = tf2onnx.convert.from_function(
        tf.function(program), flat, opset=_OPSET, custom_op_handlers={"Erfc": (_erfc, [])}
    )
    return Traced(compile(proto.SerializeToString(), **options), specs, output_names)


def _signature(signatures: Mapping[str, Any], name: str) -> Any:
    if name not in signatures:
        raise Error(f"the SavedModel has no signature {name!r}, only {sorted(signatures)}")
    return signatures[name]


def _keras_inputs(model: Any) -> Any:
    if not getattr(model, "inputs", None):
        raise Error("this model does not know its inputs; pass examples of them")
    return model.inputs[0] if isinstance(model, tf.keras.Sequential) else model.input


def _spec(example: Any) -> Any:
    if isinstance(example, tf.TensorSpec):
        return example
    if tf.keras.backend.is_keras_tensor(example):
        return tf.TensorSpec(example.shape, example.dtype, example.name)
    tensor = tf.convert_to_tensor(example)
    return tf.TensorSpec([None, *tensor.shape[1:]] if tensor.shape.rank else [], tensor.dtype)


def _named(specs: list[Any]) -> list[tuple[Any, str]]:
    """Each with its own name, if TensorFlow would leave those as they are, and else with a number."""
    names = [spec.name for spec in specs]
    if len(set(names)) < len(names) or not all(name and name.isidentifier() and name.islower() for name in names):
        names = [f"input{index}" for index in range(len(specs))]
    return list(zip(specs, names, strict=True))


def _array(leaf: Any, spec: Any) -> Any:
    return np.asarray(leaf).astype(spec.dtype.as_numpy_dtype, casting="same_kind", copy=False)


def _erfc(graph: Any, node: Any, _name: str, _arguments: Any) -> None:
    """tf2onnx lacks `erfc(y)`, which is `1 + erf(-y)`. GELU's `y` is `-x * c`, and the compiler knows it by `x * c`."""
    argument, dtype = node.inputs[0], graph.get_dtype(node.input[0])
    if argument.type == "Mul" and argument.inputs[0].type == "Neg":
        negated = graph.make_node("Mul", [argument.inputs[0].input[0], argument.input[1]])
    else:
        negated = graph.make_node("Neg", node.input)
    one = graph.make_const(tf2onnx.utils.make_name("one"), np.ones((), onnx.helper.tensor_dtype_to_np_dtype(dtype)))
    node.type = "Add"
    graph.replace_inputs(node, [graph.make_node("Erf", negated.output).output[0], one.output[0]])
