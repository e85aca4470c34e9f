"""Exports a Hugging Face model as a case's ONNX file."""

from pathlib import Path

import torch

from cases import MODEL_FILE, Inputs


class OneOutput(torch.nn.Module):
    """Gives a Hugging Face model positional inputs and a single output."""

    def __init__(self, model: torch.nn.Module, inputs: list[str], output: str) -> None:
        super().__init__()
        self.model, self.inputs, self.output = model, inputs, output

    def forward(self, *args: torch.Tensor) -> torch.Tensor:
        output: torch.Tensor = self.model(**dict(zip(self.inputs, args, strict=True)))[self.output]
        return output


def export(model: torch.nn.Module, inputs: Inputs, output: str, folder: Path) -> Inputs:
    """Exports as users do: batch and sequence length stay dynamic for text, images are fixed."""
    module = OneOutput(model, list(inputs), output).eval()
    examples, shapes = tuple(map(torch.from_numpy, inputs.values())), None
    if "input_ids" in inputs:
        examples = tuple(torch.cat([x, x]) for x in examples)  # a size of 1 would be baked in
        shapes = (tuple({0: "batch", 1: "sequence"} for _ in inputs),)
    torch.onnx.export(
        module,
        examples,
        folder / MODEL_FILE,
        input_names=list(inputs),
        output_names=[output],
        dynamic_shapes=shapes,
        external_data=False,
        verbose=False,
    )
    return inputs
