"""What `LLM` takes and gives."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypedDict


class Decoding(TypedDict, total=False):
    """The keywords of `LLM.generate` and its kin. `None` leaves the default."""

    max_tokens: int | None
    """By default, until the model ends its answer or the context is full."""
    ignore_eos: bool | None
    stop: str | Sequence[str] | None
    temperature: float | None
    """By default 0, which takes the likeliest token; but 1 with a filter, a seed or several outputs without beams."""
    top_k: int | None
    top_p: float | None
    min_p: float | None
    seed: int | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logprobs: int | None
    """Reports each token's log-probability, and those of this many of the likeliest in its place."""
    outputs: int | None
    beams: int | None
    length_penalty: float | None
    json_schema: Mapping[str, Any] | str | None


@dataclass(frozen=True)
class Logprob:
    """How likely a token was to the model itself, before any penalty, temperature or filter."""

    logprob: float
    top: list[tuple[int, float]]
    """The likeliest token ids in its place with their log-probabilities, the likeliest first."""


@dataclass(frozen=True)
class Completion:
    """The answer to a prompt."""

    text: str
    """Without special tokens or the stop string. Empty if the model has no tokenizer."""
    token_ids: list[int]
    """All that were generated, the one that ended the output included."""
    logprobs: list[Logprob]
    """One for each token, if they were asked for."""
    finish: Literal["stop", "length"]
    prompt_tokens: int
    alternatives: list["Completion"]
    """The other outputs, if several were asked for."""


@dataclass(frozen=True)
class Chunk:
    """The next piece of an output."""

    text: str
    """It may lag behind the tokens, while they could be part of a character or of a stop string."""
    token_ids: list[int]
    logprobs: list[Logprob]
    finish: Literal["stop", "length"] | None
    """Set in an output's last chunk."""
    output: int
    """Which of the prompt's outputs it belongs to."""


@dataclass(frozen=True)
class DraftStats:
    """What speculative decoding has achieved. A beam search is not counted."""

    steps: int
    """The engine steps that gave an output any tokens, summed over the outputs."""
    drafted_tokens: int
    """The draft tokens that the model has verified."""
    accepted_tokens: int
    """Those of them that were right, each of which saved a step."""
    acceptance_rate: float | None
    """`None` if nothing was drafted."""
    tokens_per_step: float
    """It is 1 without speculation."""
