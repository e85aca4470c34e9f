"""Prefill and greedy decode of language models.

Two figures say whether an engine is right. The `error` is that of the logits over a prompt. The `regret` checks the
tokens that the timed calls return: it is the most by which the logit of one falls short of the best, when the engine
reads the whole sequence again. Logits have a deviation of about 1, so rounding gives hundredths, and a wrong token 2 or more.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from cases import Array
from gpu_races.case import CAST, COMPILED, EAGER, OURS, THEIRS, TRUTH_FILE, Setup, Way, Ways, relative_error, warmed_up
from gpu_races.shapes import Shape

LONGEST_PROMPT = 2048
# The positions whose logits are compared.
COMPARED = slice(15, None, 16)
# An int4 weight has its share of its group's scale.
WEIGHT_BYTES = {"bf16": 2, "int4": 4.5 / 8}


def scaled(tokens: int, setup: Setup) -> int:
    return min(tokens, 32) if setup.is_miniature else tokens


def prompts_of(shape: Shape, batch: int, length: int) -> Array:
    """A shorter prompt is a prefix of a longer one, so that one set of true logits serves all cases."""
    return np.random.default_rng(0).integers(shape.vocabulary, size=(batch, LONGEST_PROMPT))[:, :length].copy()


def seeded_with_truth(shape: Shape, length: int, setup: Setup) -> tuple[Any, Array]:
    from gpu_races.llama import Llama

    torch = setup.torch()
    torch.set_grad_enabled(False)
    llama = Llama(shape, setup.torch_device)
    truth = llama.logits(prompts_of(shape, 1, length)[0], COMPARED, torch.float32)
    setup.release_memory()
    return llama, truth


def write_checkpoint(shape: Shape, setup: Setup, folder: Path) -> None:
    llama, truth = seeded_with_truth(shape, scaled(LONGEST_PROMPT, setup), setup)
    np.save(folder / TRUTH_FILE, truth)
    llama.save(folder)


@dataclass(frozen=True)
class Generation:
    """With `steps`, the time is that of a decode step: the difference that so many more tokens make, for each.

    Without, it is the time to the first token.
    """

    shape: Shape
    gigabytes: float
    batch: int = 1
    prompt_tokens: int = 128
    # The tokens of each sequence that are not timed. In a batch, they last until all prompts have been read.
    first_tokens: int = 1
    steps: int = 32
    weights: Literal["bf16", "int4"] = "bf16"

    @property
    def sides(self) -> tuple[str, ...]:
        return (OURS, THEIRS) if self.weights == "bf16" else (OURS,)

    def bytes_moved(self, setup: Setup) -> float:
        return self.shape.sized(setup).weights_per_step * WEIGHT_BYTES[self.weights]

    def prompts(self, setup: Setup) -> Array:
        batch = min(self.batch, 3) if setup.is_miniature else self.batch
        return prompts_of(self.shape.sized(setup), batch, scaled(self.prompt_tokens, setup))

    def token_counts(self, setup: Setup) -> tuple[int, int]:
        """Returns the tokens that are not timed, and all tokens."""
        first, steps = (1, min(self.steps, 4)) if setup.is_miniature else (self.first_tokens, self.steps)
        return first, first + steps

    def ways(self, side: str, setup: Setup) -> Ways:
        return {CAST: partial(self.ours, setup)} if side == OURS else self.theirs(setup)

    def way(
        self, setup: Setup, generate: Callable[[int], Array], logits: Callable[[Array, slice], Array], truth: Array
    ) -> Way:
        prompts, (first, total) = self.prompts(setup), self.token_counts(setup)
        work = partial(generate, total)
        answer = warmed_up(work)[-1]
        found = logits(prompts[0], COMPARED)
        scores = logits(np.concatenate([prompts[-1], answer[:-1]]), slice(-total, None))
        errors = {
            "error": relative_error(found, truth[: len(found)]),
            "regret": float(np.max(scores.max(1) - scores[np.arange(total), answer])),
        }
        if total == first:
            return Way(work, errors)
        generate(first)
        return Way(work, errors, baseline=partial(generate, first), steps=total - first)

    def ours(self, setup: Setup) -> Way:
        import schwann

        shape, prompts = self.shape.sized(setup), self.prompts(setup).tolist()
        folder = setup.model_folder(shape.name, partial(write_checkpoint, shape, setup))
        # Each sequence may leave a page of 16 tokens partly empty.
        cache_tokens = len(prompts) * (len(prompts[0]) + self.token_counts(setup)[1] + 16)
        llm = schwann.LLM(
            folder,
            device=setup.device,
            weights=self.weights,
            auto_cast="matmult",
            cache=False,
            prefix_cache=False,
            cache_tokens=cache_tokens,
        )

        def generate(count: int) -> Array:
            answers = llm.generate_batch(prompts, max_tokens=count, temperature=0, ignore_eos=True)
            return np.array([answer.token_ids for answer in answers])

        return self.way(setup, generate, lambda tokens, rows: llm.logits(tokens)[rows], np.load(folder / TRUTH_FILE))

    def theirs(self, setup: Setup) -> Ways:
        from gpu_races.llama import greedy

        prompts = self.prompts(setup)
        llama, truth = seeded_with_truth(self.shape.sized(setup), prompts.shape[1], setup)

        def way(is_compiled: bool) -> Way:
            generate = greedy(llama, prompts, self.token_counts(setup)[1], is_compiled)
            return self.way(setup, generate, partial(llama.logits, dtype=llama.embedding.dtype), truth)

        return {EAGER: partial(way, False), COMPILED: partial(way, True)}
