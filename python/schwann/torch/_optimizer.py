"""Reads the settings of a PyTorch optimizer, and keeps its state where PyTorch does."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from schwann._native import Error

# The only value that schwann has for each of these settings.
FIXED = {
    "amsgrad": False,
    "maximize": False,
    "bias_correction": True,
    "grad_averaging": True,
    "caution": False,
    "decoupled_decay": False,
    "corrected_weight_decay": False,
}
FLAGS = ["nesterov", "decoupled_weight_decay", "always_adapt", "trust_clip"]


@dataclass(frozen=True)
class GroupSettings:
    """The settings of one parameter group in one update, as `crates/api/python/src/training.rs` reads them."""

    kind: str
    learning_rate: float
    weight_decay: float
    step: int
    betas: tuple[float, float]
    """For SGD, the momentum and the dampening."""
    eps: float
    flags: list[str]

    @classmethod
    def of(cls, optimizer: torch.optim.Optimizer, group: Mapping[str, Any], step: int) -> "GroupSettings":
        for name, value in FIXED.items():
            if group.get(name, value) != value:
                raise Error(
                    f"schwann's optimizers have no `{name}={group[name]}`; do without it, or use `torch.compile`"
                )
        kind = kind_of(optimizer)
        first, second = (group["momentum"], group["dampening"]) if kind == "sgd" else group["betas"]
        flags = [flag for flag in FLAGS if group.get(flag)]
        if isinstance(optimizer, torch.optim.AdamW):
            flags.append("decoupled_weight_decay")
        learning_rate, weight_decay, eps = (float(group.get(name, 0)) for name in ["lr", "weight_decay", "eps"])
        return cls(kind, learning_rate, weight_decay, step, (float(first), float(second)), eps, flags)

    @property
    def moments(self) -> list[str]:
        """The names of the state that the optimizer keeps for each element of a parameter."""
        if self.kind != "sgd":
            return ["exp_avg", "exp_avg_sq"]
        return ["momentum_buffer"] if self.betas[0] != 0 else []


def kind_of(optimizer: object) -> str:
    """`sgd`, `adam` or `lamb`. A subclass may step in its own way, so only the exact classes are accepted."""
    cls = type(optimizer)
    if (cls.__module__, cls.__name__) == ("timm.optim.lamb", "Lamb"):
        return "lamb"
    if cls not in (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW):
        raise Error(f"the optimizer must be PyTorch's SGD, Adam or AdamW, or timm's Lamb, not a {cls.__name__}")
    return "sgd" if cls is torch.optim.SGD else "adam"


def steps_taken(optimizer: torch.optim.Optimizer, group: Mapping[str, Any], parameter: torch.Tensor) -> int:
    """The updates that `parameter` has had. SGD does not count them, so for SGD it is 0 or 1."""
    state = optimizer.state.get(parameter, {})
    if kind_of(optimizer) == "sgd":
        return int(state.get("momentum_buffer") is not None)
    return int((group if kind_of(optimizer) == "lamb" else state).get("step", 0))


def count_step(
    optimizer: torch.optim.Optimizer, group: dict[str, Any], parameters: list[torch.Tensor], step: int
) -> None:
    if kind_of(optimizer) == "lamb":
        group["step"] = torch.tensor(float(step))
    elif kind_of(optimizer) == "adam":
        for parameter in parameters:
            optimizer.state[parameter]["step"] = torch.tensor(float(step))


def place_step_counts(optimizer: torch.optim.Optimizer) -> None:
    """Moves the step counts to their parameters' GPU, for the optimizers of PyTorch that need them there.

    Between the steps of a `Trainer` they are on the CPU, where reading them does not wait for the GPU.
    """
    for group in optimizer.param_groups:
        if group.get("fused") or group.get("capturable"):
            for parameter in group["params"]:
                state = optimizer.state.get(parameter, {})
                if "step" in state:
                    state["step"] = state["step"].to(parameter.device)
