"""Exports two-layer, seeded miniatures of the benchmark suite's architectures, in the way that the suite does.

pip install torch transformers onnx onnxscript
python make.py
"""

from pathlib import Path

import onnx
import torch
import transformers as hf

ENCODER = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "intermediate_size": 32}
TEXT = {"vocab_size": 50, "max_position_embeddings": 80}


class FirstOutput(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *args):
        return self.model(**dict(zip(self.names, args)))[0]


def export(name, model, inputs):
    for parameter in model.parameters():
        # Fresh gains and biases are all 1 or 0, which the exporter would drop.
        torch.nn.init.normal_(parameter, std=0.3)
    shapes = (tuple({0: "batch", 1: "sequence"} for _ in inputs),) if "input_ids" in inputs else None
    module = FirstOutput(model, list(inputs)).eval()
    program = torch.onnx.export(
        module, tuple(inputs.values()), input_names=list(inputs), output_names=["y"], dynamic_shapes=shapes
    )
    proto = program.model_proto
    graph = proto.graph
    del graph.value_info[:]
    for part in [graph, *graph.node, *graph.input, *graph.output, *graph.initializer]:
        del part.metadata_props[:]
    onnx.save(proto, Path(__file__).with_name(f"{name}.onnx"))


def tokens(*names):
    return {name: torch.ones(2, 9, dtype=torch.int64) for name in names}


if __name__ == "__main__":
    torch.manual_seed(0)
    image = {"pixel_values": torch.zeros(1, 3, 32, 32)}
    bert = hf.BertModel(hf.BertConfig(**ENCODER, **TEXT))
    export("bert", bert, tokens("input_ids", "token_type_ids", "attention_mask"))
    distilbert = hf.DistilBertConfig(dim=16, n_layers=2, n_heads=2, hidden_dim=32, **TEXT)
    export("distilbert", hf.DistilBertForSequenceClassification(distilbert), tokens("input_ids", "attention_mask"))
    export("vit", hf.ViTForImageClassification(hf.ViTConfig(**ENCODER, image_size=32, patch_size=8)), image)
    resnet = hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[2, 1])
    export("resnet", hf.ResNetForImageClassification(resnet), image)
