"""Makes attention on CUDA tensors come out of AOTAutograd as the operators that it gives on the CPU.

PyTorch picks one of several kernels while it traces. Here it may pick only one besides its plain formula, and that one is
decomposed. With dropout it stays in PyTorch, whose backward pass needs its own random numbers.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

aten = torch.ops.aten


def one_attention_kernel(examples: Sequence[object]) -> AbstractContextManager[Any]:
    """A context in which to trace a graph that has these inputs."""
    if any(isinstance(example, torch.Tensor) and example.is_cuda for example in examples):
        kernels: AbstractContextManager[Any] = sdpa_kernel([SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
        return kernels
    return nullcontext()


def is_decomposed(query: torch.Tensor, value: torch.Tensor, dropout_p: float) -> bool:
    """The CPU's operator has one width for all heads, and the importer needs that to be fixed."""
    widths = [query.shape[-1], value.shape[-1]]
    return not dropout_p and all(isinstance(width, int) for width in widths) and widths[0] == widths[1]


def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_bias: torch.Tensor | None,
    compute_log_sumexp: bool,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> Any:
    if not is_decomposed(query, value, dropout_p):
        return NotImplemented
    output, logsumexp = aten._scaled_dot_product_flash_attention_for_cpu(
        query, key, value, 0.0, is_causal, attn_mask=attn_bias, scale=scale
    )
    # Later views rely on the layout of the CUDA kernel's result.
    output = output.transpose(1, 2).contiguous().transpose(1, 2)
    seed, offset = (torch.zeros((), dtype=torch.int64, device="cpu") for _ in range(2))
    return output, logsumexp, seed, offset


def attention_backward(
    grad_out: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_bias: torch.Tensor | None,
    out: torch.Tensor,
    logsumexp: torch.Tensor,
    philox_seed: torch.Tensor,
    philox_offset: torch.Tensor,
    dropout_p: float,
    grad_input_mask: Sequence[bool],
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> Any:
    if not is_decomposed(query, value, dropout_p):
        return NotImplemented
    gradients = aten._scaled_dot_product_flash_attention_for_cpu_backward(
        grad_out, query, key, value, out, logsumexp, 0.0, is_causal, attn_mask=attn_bias, scale=scale
    )
    if attn_bias is None or not grad_input_mask[3]:
        return *gradients, None
    scores = query @ key.mT * (query.shape[-1] ** -0.5 if scale is None else scale) + attn_bias
    weights = (scores - logsumexp.unsqueeze(-1)).exp()
    if is_causal:
        weights = torch.where(torch.ones_like(weights, dtype=torch.bool).tril(), weights, 0)
    grad_scores = weights * (grad_out @ value.mT - (grad_out * out).sum(-1, keepdim=True))
    return *gradients, grad_scores.to(attn_bias.dtype)


ATTENTION_DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten._scaled_dot_product_efficient_attention.default: attention,
    aten._scaled_dot_product_efficient_attention_backward.default: attention_backward,
}
