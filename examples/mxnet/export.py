"""Converts MXNet's symbol and params files to an ONNX file that takes any batch size.

It runs in an environment made from requirements.txt, and does not need schwann.
"""

import argparse
import json

import mxnet as mx
import onnx

# The exporter writes the operators of this opset, but declares and checks the newest that onnx knows.
OPSET = 13


def shape(text: str) -> tuple[int, ...]:
    return tuple(int(size) for size in text.split(","))


def ignored_scales(symbol_json: str) -> list[str]:
    """A batch norm with `fix_gamma`, which is the default, takes its scale to be 1. The exporter does not know that."""
    nodes = json.loads(symbol_json)["nodes"]
    norms = [node for node in nodes if node["op"] == "BatchNorm"]
    fixed = [node for node in norms if node.get("attrs", {}).get("fix_gamma", "1").lower() in ("1", "true")]
    return [nodes[node["inputs"][1][0]]["name"] for node in fixed]


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("symbol", help="such as resnet50-symbol.json")
parser.add_argument("params", help="such as resnet50-0000.params")
parser.add_argument(
    "--shape", type=shape, action="append", required=True, help="such as 1,3,224,224; once for each float32 input"
)
parser.add_argument("-o", "--output", default="model.onnx")
arguments = parser.parse_args()

symbol = mx.sym.load(arguments.symbol)
# Each name follows `arg:` or `aux:`.
weights = {name.split(":", 1)[-1]: array for name, array in mx.nd.load(arguments.params).items()}
for name in ignored_scales(symbol.tojson()):
    weights[name] = mx.nd.ones_like(weights[name])

onnx.defs.onnx_opset_version = lambda: OPSET
onnx.checker.DEFAULT_CONTEXT.opset_imports = {"": OPSET}
mx.onnx.export_model(
    symbol,
    weights,
    in_shapes=arguments.shape,
    onnx_file_path=arguments.output,
    dynamic=True,
    dynamic_input_shapes=[("batch", *sizes[1:]) for sizes in arguments.shape],
)
