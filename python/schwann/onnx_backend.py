"""The standard `onnx.backend` interface. Unlike the rest of the package, it needs `onnx`.

>>> outputs = schwann.onnx_backend.prepare(onnx.load("model.onnx")).run([image])
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from schwann._native import Error, Model, compile

__all__ = ["Backend", "PreparedModel", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]

# ONNX's test runner hands its own settings to the backend too.
_RUNNER_SETTINGS = ("rtol", "atol")


class PreparedModel(base.BackendRep):
    """A compiled model that takes and gives its values by position."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._input_names = [info.name for info in model.inputs]
        self._output_names = [info.name for info in model.outputs]
        self._outputs = base.namedtupledict("Outputs", self._output_names)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Takes one array, a list in the graph's order, or a mapping. The outputs can also be indexed by name."""
        if kwargs:
            raise Error(f"a run takes no options; give {', '.join(kwargs)} to `prepare`")
        outputs = self._model.run(_by_name(self._input_names, inputs))
        return self._outputs(*(outputs[name] for name in self._output_names))


class Backend(base.Backend):
    """Runs models on the CPU. Keyword arguments are those of `schwann.compile`."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device in ("CPU", "CPU:0")

    @classmethod
    def is_compatible(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            cls.prepare(model, device, **kwargs)
        except Error:
            return False
        return True

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        if not cls.supports_device(device):
            raise Error(f"cannot run on the device `{device}`; choose `CPU`")
        if not isinstance(model, onnx.ModelProto):
            raise Error(f"`model` must be an onnx.ModelProto, not a {type(model).__name__}")
        options = {name: value for name, value in kwargs.items() if name not in _RUNNER_SETTINGS}
        return PreparedModel(compile(model.SerializeToString(), **{"cache": False, **options}))

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype[Any], tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """Runs one node on arrays, in `opset_version` or else the newest. `outputs_info` is checked if it is given."""
        newest = onnx.defs.onnx_opset_version() if node.domain in ("", "ai.onnx") else 1
        opset = helper.make_opsetid(node.domain, kwargs.pop("opset_version", newest))
        arrays = _by_name([name for name in node.input if name], inputs)
        declared = [_declare(name, array) for name, array in arrays.items()]
        results = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
        model = helper.make_model(helper.make_graph([node], node.op_type, declared, results), opset_imports=[opset])
        outputs = cls.run_model(model, arrays, device, **kwargs)
        for info, output, (dtype, shape) in zip(results, outputs, outputs_info or [], strict=False):
            if (output.dtype, output.shape) != (dtype, tuple(shape)):
                raise Error(f"output `{info.name}` is {output.dtype}{list(output.shape)}, unlike its `outputs_info`")
        return outputs


def _by_name(names: list[str], inputs: Any) -> Mapping[str, Any]:
    if isinstance(inputs, Mapping):
        return inputs
    values = inputs if isinstance(inputs, list | tuple) else [inputs]
    if len(values) > len(names):
        raise Error(f"{len(values)} inputs are given, but the model takes {len(names)}")
    return dict(zip(names, values, strict=False))


def _declare(name: str, array: Any) -> onnx.ValueInfoProto:
    if not isinstance(array, np.ndarray | np.generic):
        raise Error(f"input `{name}` of a single node must be a NumPy array, not a {type(array).__name__}")
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
