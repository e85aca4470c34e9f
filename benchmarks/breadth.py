"""Recipes for cases beyond the core suite: speech, detection, small CNNs and a recurrent network."""

import shutil
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
import torch
import torchvision
import transformers as hf
from huggingface_hub import hf_hub_download
from torch import nn

import engines
from cases import MODEL_FILE, Inputs

WHISPER = "openai/whisper-tiny"
Forward = Callable[..., torch.Tensor | tuple[torch.Tensor, ...]]


class Wrapped(nn.Module):
    def __init__(self, model: nn.Module, call: Forward) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *args: torch.Tensor) -> torch.Tensor | tuple[torch.Tensor, ...]:
        return self.call(self.model, *args)


def noise(*shape: int) -> torch.Tensor:
    return torch.from_numpy(np.random.default_rng(0).standard_normal(shape, np.float32))


def export(folder: Path, model: nn.Module, call: Forward, dynamo: bool = False, **inputs: torch.Tensor) -> Inputs:
    """Most published models come from the tracing exporter, so that is the default."""
    module, examples = Wrapped(model, call).eval(), tuple(inputs.values())
    torch.onnx.export(
        module,
        examples,
        folder / MODEL_FILE,
        input_names=list(inputs),
        dynamo=dynamo,
        external_data=False,
        verbose=False,
    )
    return {name: tensor.numpy() for name, tensor in inputs.items()}


def seeded(make: Callable[[], nn.Module], image: torch.Tensor) -> nn.Module:
    """A model with random weights, whose batch norms have seen one batch so that its activations keep their scale."""
    torch.manual_seed(0)
    model = make().eval()
    for norm in (module for module in model.modules() if isinstance(module, nn.BatchNorm2d)):
        norm.train().momentum = 1.0
    with torch.no_grad():
        model(torch.cat([image, -image]))
    return model


def image_model(make: Callable[[], nn.Module], side: int, folder: Path) -> Inputs:
    image = noise(1, 3, side, side)
    return export(folder, seeded(make, image), lambda model, x: model(x), image=image)


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (16, 32, 64, 128)) -> None:
        super().__init__()
        steps = list(pairwise(widths))
        self.first, self.last = self.block(3, widths[0]), nn.Conv2d(widths[0], 2, 1)
        self.down = nn.ModuleList(nn.Sequential(nn.MaxPool2d(2), self.block(a, b)) for a, b in steps)
        self.up = nn.ModuleList(nn.ConvTranspose2d(b, a, 2, 2) for a, b in reversed(steps))
        self.merge = nn.ModuleList(self.block(2 * a, a) for a, _ in reversed(steps))

    @staticmethod
    def block(inputs: int, outputs: int) -> nn.Module:
        halves = ([nn.Conv2d(n, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU()] for n in (inputs, outputs))
        return nn.Sequential(*(layer for half in halves for layer in half))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        levels = [self.first(x)]
        for down in self.down:
            levels.append(down(levels[-1]))
        x = levels.pop()
        for up, merge in zip(self.up, self.merge, strict=True):
            x = merge(torch.cat([levels.pop(), up(x)], 1))
        return self.last(x)


class Detector(nn.Module):
    """One box for each cell of a feature map, a threshold on the scores, and non-maximum suppression."""

    def __init__(self) -> None:
        super().__init__()
        self.backbone, self.head = torchvision.models.mobilenet_v2().features[:14], nn.Conv2d(96, 5, 3, padding=1)

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        cells = self.head(self.backbone(x))[0].flatten(1).T
        centers, sizes, scores = cells[:, :2] * 50, cells[:, 2:4].exp() * 10, cells[:, 4].sigmoid()
        likely = scores > 0.5
        boxes, scores = torch.cat([centers - sizes, centers + sizes], 1)[likely], scores[likely]
        kept = torchvision.ops.nms(boxes, scores, 0.5)
        return boxes[kept], scores[kept]


def lstm(folder: Path) -> Inputs:
    torch.manual_seed(0)
    return export(folder, nn.LSTM(128, 256, 2, batch_first=True), lambda model, x: model(x)[0], x=noise(1, 100, 128))


def whisper_encoder(folder: Path) -> Inputs:
    encoder = hf.WhisperModel.from_pretrained(WHISPER).encoder
    return export(folder, encoder, lambda model, x: model(x)[0], dynamo=True, features=noise(1, 80, 3000))


def whisper_decoder(folder: Path) -> Inputs:
    def logits(model: nn.Module, tokens: torch.Tensor, states: torch.Tensor) -> torch.Tensor:
        return model(decoder_input_ids=tokens, encoder_outputs=(states,), use_cache=False).logits

    whisper, tokens = hf.WhisperForConditionalGeneration.from_pretrained(WHISPER), torch.arange(1000, 1016)[None]
    return export(folder, whisper, logits, dynamo=True, tokens=tokens, states=noise(1, 1500, 384))


def wav2vec2(folder: Path) -> Inputs:
    speech = hf.Wav2Vec2ForCTC.from_pretrained("facebook/wav2vec2-base-960h")
    return export(folder, speech, lambda model, x: model(x).logits, audio=noise(1, 32000))


def detr(folder: Path) -> Inputs:
    detector = hf.DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    return export(folder, detector, lambda model, x: model(x)[:2], dynamo=True, image=noise(1, 3, 480, 640))


def cut(model: Path, inputs: Inputs, tensors: dict[str, str]) -> Inputs:
    """Cuts a model's file at `tensors`, which maps a label to a name in the graph, and returns the added inputs.

    Each tensor becomes an output. Its readers get ONNX Runtime's value of it instead, as the input of that label.
    """
    whole = onnx.load(model)
    graph = whole.graph
    graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, tensors.values()))
    onnx.save(whole, model)
    values = dict(zip(tensors, engines.load("onnxruntime", model, 1)(inputs)[-len(tensors) :], strict=True))
    labels = {name: label for label, name in tensors.items()}
    for node in graph.node:
        node.input[:] = [labels.get(name, name) for name in node.input]
    for label, value in values.items():
        dtype = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
        graph.input.append(onnx.helper.make_tensor_value_info(label, dtype, value.shape))
    onnx.save(whole, model)
    return values


def kokoro(folder: Path) -> Inputs:
    """Speech from seeded phonemes and a seeded style, cut at the two places where rounding errors explode.

    The vocoder takes the sine of a phase that runs up to 9,000 radians, where floats are 0.001 apart, and then the
    angle of each bin of that signal's spectrum, even of nearly empty ones. Uncut, ONNX Runtime's own waveform moves by
    35% when the style moves by one ulp, and by 38% when its optimizations are off. With the cuts every node still
    runs, and the phase, the spectrum and the waveform are each compared.
    """
    shutil.copyfile(hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"), folder / MODEL_FILE)
    phonemes = np.pad(np.random.default_rng(0).integers(43, 69, (1, 30)), [(0, 0), (1, 1)])
    inputs: Inputs = {"input_ids": phonemes, "style": 0.1 * noise(1, 256).numpy(), "speed": np.ones(1, np.float32)}
    fragile = {
        "phase": "/decoder/decoder/generator/m_source/l_sin_gen/Transpose_3_output_0",
        "spectrum": "/decoder/decoder/generator/STFT_output_0",
    }
    return inputs | cut(folder / MODEL_FILE, inputs, fragile)


RECIPES: dict[str, Callable[[Path], Inputs]] = {
    "whisper-encoder": whisper_encoder,
    "whisper-decoder": whisper_decoder,
    "wav2vec2": wav2vec2,
    "detr": detr,
    "kokoro": kokoro,
    "mobilenet-v3": lambda folder: image_model(torchvision.models.mobilenet_v3_large, 224, folder),
    "efficientnet-b0": lambda folder: image_model(torchvision.models.efficientnet_b0, 224, folder),
    "detector": lambda folder: image_model(Detector, 320, folder),
    "unet": lambda folder: image_model(UNet, 256, folder),
    "lstm": lstm,
}
