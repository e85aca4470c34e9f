"""All cases by name, and names for groups of them."""

from gpu_races import encoders
from gpu_races.bandwidth import Copy
from gpu_races.case import Case
from gpu_races.language import LONGEST_PROMPT, Generation
from gpu_races.shapes import LLAMA3, SMOLLM2

COPY, INT4_SUFFIX = "copy", "-int4"

DECODE = {
    "decode-1.7b": Generation(SMOLLM2, 4.5),
    "decode-1.7b-int4": Generation(SMOLLM2, 2, weights="int4"),
    "decode-8b": Generation(LLAMA3, 18),
    "decode-8b-int4": Generation(LLAMA3, 6, weights="int4"),
}
THROUGHPUT = {
    "prefill-1.7b": Generation(SMOLLM2, 6, prompt_tokens=LONGEST_PROMPT, steps=0),
    "decode64-1.7b": Generation(SMOLLM2, 10, batch=64, first_tokens=32),
}
THROUGHPUT_8B = {
    "prefill-8b": Generation(LLAMA3, 19, prompt_tokens=LONGEST_PROMPT, steps=0),
    "decode64-8b": Generation(LLAMA3, 23, batch=64, first_tokens=32),
}
CASES: dict[str, Case] = {
    **{case.name: case for case in encoders.SUITE + encoders.LARGE_BATCHES},
    "train-vit": encoders.Training(encoders.vit, batch=64, gigabytes=13),
    **DECODE,
    **THROUGHPUT,
    **THROUGHPUT_8B,
    COPY: Copy(),
}
GROUPS = {
    "suite": [case.name for case in encoders.SUITE],
    "batch128": [case.name for case in encoders.LARGE_BATCHES],
    "decode": list(DECODE),
    "throughput": list(THROUGHPUT),
}
DEFAULT = [*GROUPS, "train-vit"]


def chosen(names: list[str]) -> list[str]:
    """Expands the groups. The copy comes first if a case needs the bandwidth."""
    wanted = {case for name in names for case in GROUPS.get(name, [name])}
    copy = [COPY] if wanted & {COPY, *DECODE} else []
    return copy + [name for name in CASES if name in wanted - {COPY}]
