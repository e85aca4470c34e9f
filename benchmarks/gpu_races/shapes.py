"""The shapes of published language models."""

from dataclasses import dataclass, replace
from typing import Any

from gpu_races.case import Setup

NORM_EPSILON = 1e-5


@dataclass(frozen=True)
class Shape:
    name: str
    vocabulary: int
    width: int
    mlp_width: int
    layers: int
    heads: int
    kv_heads: int
    rope_theta: float
    is_tied: bool

    @property
    def head_size(self) -> int:
        return self.width // self.heads

    @property
    def kv_width(self) -> int:
        return self.kv_heads * self.head_size

    @property
    def weights_per_step(self) -> int:
        """The number of weights that a decode step multiplies by."""
        layer = self.width * (2 * self.width + 2 * self.kv_width + 3 * self.mlp_width)
        return self.layers * layer + self.vocabulary * self.width

    def sized(self, setup: Setup) -> "Shape":
        shape = replace(self, layers=setup.layers(self.layers))
        if not setup.is_miniature:
            return shape
        return replace(
            shape, vocabulary=256, width=128, mlp_width=256, heads=4, kv_heads=4 * self.kv_heads // self.heads
        )

    def config(self) -> dict[str, Any]:
        return {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "vocab_size": self.vocabulary,
            "hidden_size": self.width,
            "intermediate_size": self.mlp_width,
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "max_position_embeddings": 8192,
            "rms_norm_eps": NORM_EPSILON,
            "rope_theta": self.rope_theta,
            "tie_word_embeddings": self.is_tied,
        }


SMOLLM2 = Shape(
    "smollm2-1.7b", 49152, width=2048, mlp_width=8192, layers=24, heads=32, kv_heads=32, rope_theta=130e3, is_tied=True
)
LLAMA3 = Shape(
    "llama3-8b", 128256, width=4096, mlp_width=14336, layers=32, heads=32, kv_heads=8, rope_theta=500e3, is_tied=False
)
