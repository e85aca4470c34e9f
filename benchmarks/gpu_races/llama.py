"""A seeded Llama in plain PyTorch, written for speed: fused projections, a static KV cache and a greedy loop on the GPU.

All layers share one compiled function, and a CUDA graph holds a whole step. That replays what `reduce-overhead` would,
without its guards in each step, and compiles in the time of one layer.
"""

import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu

from cases import Array
from gpu_races.shapes import NORM_EPSILON, Shape


class Layer(NamedTuple):
    attention_norm: Tensor
    qkv: Tensor
    output: Tensor
    mlp_norm: Tensor
    gate_up: Tensor
    down: Tensor


class Context(NamedTuple):
    """What all layers share in one step. Prefill has no mask, since it is causal."""

    positions: Tensor
    cos: Tensor
    sin: Tensor
    mask: Tensor | None


def project(x: Tensor, weight: Tensor) -> Tensor:
    return linear(x, weight.to(x.dtype))


def norm(x: Tensor, gain: Tensor) -> Tensor:
    return rms_norm(x, gain.shape, gain.to(x.dtype), NORM_EPSILON)


def rotate(x: Tensor, context: Context) -> Tensor:
    first, second = x.chunk(2, -1)
    return torch.cat([first * context.cos - second * context.sin, second * context.cos + first * context.sin], -1)


def block(
    shape: Shape, layer: Layer, x: Tensor, update: Tensor, cache: tuple[Tensor, Tensor], context: Context
) -> tuple[Tensor, Tensor]:
    """Returns the residual stream and an update that is still to be added, so that the sum fuses with the next norm."""
    x = x + update
    (batch, length, _), (keys, values) = x.shape, cache
    heads = project(norm(x, layer.attention_norm), layer.qkv).view(batch, length, -1, shape.head_size).transpose(1, 2)
    query, key, value = heads.split([shape.heads, shape.kv_heads, shape.kv_heads], 1)
    query, key = rotate(query, context), rotate(key, context)
    keys[:, :, context.positions] = key
    values[:, :, context.positions] = value
    if context.mask is None:
        is_grouped = shape.heads != shape.kv_heads
        mixed = scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=is_grouped).transpose(1, 2)
    else:
        # The heads of a group go in as rows of one query, which every fused kernel takes together with a mask.
        query = query.reshape(batch, shape.kv_heads, -1, shape.head_size)
        mixed = scaled_dot_product_attention(query, keys, values, context.mask)
    x = x + project(mixed.reshape(x.shape), layer.output)
    gate, up = project(norm(x, layer.mlp_norm), layer.gate_up).chunk(2, -1)
    return x, project(silu(gate) * up, layer.down)


def head(x: Tensor, update: Tensor, gain: Tensor, table: Tensor) -> Tensor:
    return project(norm(x + update, gain), table)


class Llama:
    """The weights, in bfloat16. Every process draws the same ones."""

    def __init__(self, shape: Shape, device: str) -> None:
        self.shape, self.device = shape, device
        generator = torch.Generator(device).manual_seed(0)

        def matrix(rows: int, columns: int, gain: float = 1) -> Tensor:
            empty = torch.empty(rows, columns, dtype=torch.bfloat16, device=device)
            return empty.normal_(0, gain / columns**0.5, generator=generator)

        def gains() -> Tensor:
            return torch.empty(shape.width, dtype=torch.bfloat16, device=device).uniform_(0.7, 1.3, generator=generator)

        self.embedding = matrix(shape.vocabulary, shape.width)
        self.layers = [
            Layer(
                attention_norm=gains(),
                qkv=matrix(shape.width + 2 * shape.kv_width, shape.width),
                output=matrix(shape.width, shape.width, gain=0.5),
                mlp_norm=gains(),
                gate_up=matrix(2 * shape.mlp_width, shape.width),
                down=matrix(shape.width, shape.mlp_width, gain=0.5),
            )
            for _ in range(shape.layers)
        ]
        self.norm = gains()
        self.table = self.embedding if shape.is_tied else matrix(shape.vocabulary, shape.width)

    def logits(self, tokens: Array, rows: slice, dtype: torch.dtype) -> Array:
        """Computes the logits after the given `rows` of one sequence, with arithmetic in `dtype`."""
        session = Session(self, 1, len(tokens), dtype)
        x, update = session.forward(torch.from_numpy(tokens)[None].to(self.device), session.positions, None)
        return np.asarray(head(x[0, rows], update[0, rows], self.norm, self.table).float().cpu())

    def shards(self) -> list[dict[str, Tensor]]:
        """Names the weights as transformers does."""
        shape = self.shape
        shards = [{"model.embed_tokens.weight": self.embedding, "model.norm.weight": self.norm}]
        if not shape.is_tied:
            shards.append({"lm_head.weight": self.table})
        for index, layer in enumerate(self.layers):
            query, key, value = layer.qkv.split([shape.width, shape.kv_width, shape.kv_width])
            gate, up = layer.gate_up.chunk(2)
            weights = {
                "input_layernorm": layer.attention_norm,
                "self_attn.q_proj": query,
                "self_attn.k_proj": key,
                "self_attn.v_proj": value,
                "self_attn.o_proj": layer.output,
                "post_attention_layernorm": layer.mlp_norm,
                "mlp.gate_proj": gate,
                "mlp.up_proj": up,
                "mlp.down_proj": layer.down,
            }
            shards.append({f"model.layers.{index}.{name}.weight": weight for name, weight in weights.items()})
        return shards

    def save(self, folder: Path) -> None:
        """Writes a Hugging Face checkpoint, several shards at a time."""
        shards = {f"model-{index:05}.safetensors": shard for index, shard in enumerate(self.shards())}

        def write(file: str) -> None:
            save_file({name: weight.to("cpu", copy=True) for name, weight in shards[file].items()}, folder / file)

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(write, shards))
        files = {name: file for file, shard in shards.items() for name in shard}
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
        (folder / "config.json").write_text(json.dumps(self.shape.config()))


class Session:
    """The tokens and the KV cache of a batch of equally long sequences."""

    def __init__(self, llama: Llama, batch: int, capacity: int, dtype: torch.dtype) -> None:
        self.llama, shape = llama, llama.shape
        self.block: Callable[..., Any] = block
        self.head: Callable[..., Any] = head
        with torch.device(llama.device):
            self.tokens = torch.zeros(batch, capacity, dtype=torch.int64)
            # That of the last token, which the next step reads.
            self.position = torch.zeros(1, dtype=torch.int64)
            self.positions = torch.arange(capacity)
            frequencies = shape.rope_theta ** -(torch.arange(0, shape.head_size, 2) / shape.head_size)
            angles = torch.outer(self.positions, frequencies)
            self.cos, self.sin = angles.cos().to(dtype), angles.sin().to(dtype)
            self.masks = torch.full((capacity, capacity), -torch.inf, dtype=dtype).triu(1)
            size = (batch, shape.kv_heads, capacity, shape.head_size)
            self.caches = [(torch.zeros(size, dtype=dtype), torch.zeros(size, dtype=dtype)) for _ in llama.layers]

    def compile(self) -> None:
        self.block = torch.compile(block, fullgraph=True, dynamic=False)
        self.head = torch.compile(head, fullgraph=True, dynamic=False)

    def forward(self, tokens: Tensor, positions: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        context = Context(positions, self.cos[positions], self.sin[positions], mask)
        x = self.llama.embedding[tokens].to(self.cos.dtype)
        update = torch.zeros_like(x)
        for layer, cache in zip(self.llama.layers, self.caches, strict=True):
            x, update = self.block(self.llama.shape, layer, x, update, cache, context)
        return x, update

    def append(self, x: Tensor, update: Tensor) -> None:
        logits = self.head(x[:, -1].contiguous(), update[:, -1].contiguous(), self.llama.norm, self.llama.table)
        self.position += 1
        self.tokens.index_copy_(1, self.position, logits.argmax(-1, keepdim=True))

    def prefill(self, length: int) -> None:
        self.position.fill_(length - 1)
        self.append(*self.forward(self.tokens[:, :length], self.positions[:length], None))

    def decode(self) -> None:
        mask = self.masks[self.position][None, None]
        self.append(*self.forward(self.tokens[:, self.position], self.position, mask))


def captured(step: Callable[[], None]) -> Callable[[], None]:
    """Runs a step once, which compiles and tunes it, and returns the replay of its CUDA graph."""
    step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return graph.replay


def greedy(llama: Llama, prompts: Array, max_tokens: int, is_compiled: bool) -> Callable[[int], Array]:
    """Returns a function that continues the prompts by a number of tokens. It waits for the GPU only at the end."""
    batch, length = prompts.shape
    # Fused attention wants the rows of a mask aligned.
    session = Session(llama, batch, -(-(length + max_tokens) // 16) * 16, torch.bfloat16)
    if is_compiled:
        session.compile()

    def prepared(step: Callable[[], None]) -> Callable[[], None]:
        return captured(step) if is_compiled and llama.device == "cuda" else step

    prefill = prepared(lambda: session.prefill(length))
    decode = prepared(session.decode) if max_tokens > 1 else session.decode

    def generate(count: int) -> Array:
        session.tokens[:, :length] = torch.from_numpy(prompts).to(llama.device)
        prefill()
        for _ in range(count - 1):
            decode()
        return np.array(session.tokens[:, length : length + count].cpu().numpy())

    return generate
