"""Miniatures of well-known architectures, traced and compiled."""

import pytest
import timm
import torch
import torchvision
import transformers as hf
from torch import nn
from torch.export import Dim

from against_torch import assert_close, compile_whole, trace_whole

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}


def text(batch, length):
    mask = torch.arange(length) < torch.randint(1, length + 1, (batch, 1))
    return {"input_ids": torch.randint(100, (batch, length)), "attention_mask": mask.long()}


def images(name, side, channels=3):
    return lambda batch, _: {name: torch.randn(batch, channels, side, side)}


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList(self.block(*sizes) for sizes in [(3, 8), (8, 16), (16, 32)])
        self.up, self.merge = nn.ConvTranspose2d(32, 16, 2, 2), nn.ModuleList([self.block(32, 8), self.block(16, 2)])

    def block(self, inputs, outputs):
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, padding=1), nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))

    def forward(self, x):
        fine = self.down[0](x)
        middle = self.down[1](torch.max_pool2d(fine, 2))
        middle = self.merge[0](torch.cat([middle, self.up(self.down[2](torch.max_pool2d(middle, 2)))], 1))
        return self.merge[1](torch.cat([fine, nn.functional.interpolate(middle, scale_factor=2, mode="bilinear")], 1))


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.lstm = nn.Embedding(100, 8), nn.LSTM(8, 16, 2, batch_first=True, bidirectional=True)

    def forward(self, input_ids, attention_mask):
        return self.lstm(self.words(input_ids))[0] * attention_mask[..., None]


def whisper():
    sizes = {"d_model": 32, "encoder_layers": 1, "encoder_attention_heads": 2, "encoder_ffn_dim": 48}
    return hf.models.whisper.modeling_whisper.WhisperEncoder(hf.WhisperConfig(**sizes, max_source_positions=10))


def mobilenet():
    row = torchvision.models.mobilenetv3.InvertedResidualConfig
    rows = [row(16, 3, 16, 16, False, "RE", 1, 1, 1), row(16, 5, 48, 24, True, "HS", 2, 1, 1)]
    return torchvision.models.MobileNetV3(rows, 32, 10)


MODELS = {
    "bert": (lambda: hf.BertModel(hf.BertConfig(**SIZES, vocab_size=100)), text),
    "distilbert": (
        lambda: hf.DistilBertForSequenceClassification(
            hf.DistilBertConfig(vocab_size=100, dim=32, n_layers=2, n_heads=2)
        ),
        text,
    ),
    "gpt2": (lambda: hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=100, n_embd=32, n_layer=2, n_head=2)), text),
    "t5": (lambda: hf.T5EncoderModel(hf.T5Config(vocab_size=100, d_model=32, d_ff=48, num_layers=2)), text),
    "whisper": (whisper, lambda batch, _: {"input_features": torch.randn(batch, 80, 20)}),
    "vit": (lambda: hf.ViTForImageClassification(hf.ViTConfig(**SIZES, image_size=32)), images("pixel_values", 32)),
    "resnet": (lambda: timm.create_model("resnet50", layers=(1, 1, 1, 1), zero_init_last=False), images("x", 64)),
    "mobilenet": (mobilenet, images("x", 32)),
    "convnext": (lambda: timm.create_model("convnext_atto", depths=(1, 1, 1, 1), ls_init_value=1), images("x", 32)),
    "swin": (
        lambda: torchvision.models.SwinTransformer([4, 4], 16, [2, 1], [2, 2], [4, 4], num_classes=10),
        images("x", 40),
    ),
    "unet": (UNet, images("x", 16)),
    "lstm": (Tagger, text),
}


def seeded(name):
    torch.manual_seed(0)
    make, inputs = MODELS[name]
    return make().eval(), inputs


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_a_trace_is_whole_and_right_at_other_sizes(name):
    module, inputs = seeded(name)
    free = {0: Dim.DYNAMIC} | ({1: Dim.DYNAMIC} if inputs is text else {})
    examples = inputs(2, 7)
    traced = trace_whole(module, examples, dynamic_shapes=dict.fromkeys(examples, free))
    for given in [examples, inputs(1, 20), inputs(5, 3)]:
        assert_close(traced(**given), module(**given))


@pytest.mark.parametrize(("name", "freeze"), [*((name, False) for name in MODELS), ("gpt2", True), ("resnet", True)])
@torch.no_grad()
def test_torch_compile_is_whole_and_right(name, freeze):
    module, inputs = seeded(name)
    given = inputs(2, 7)
    assert_close(compile_whole(module, options={"freeze": freeze})(**given), module(**given))
