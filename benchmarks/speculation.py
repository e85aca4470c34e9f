"""Measures speculative decoding against none: where drafts succeed, and where they fail.

    python speculation.py [--model ID] [--draft-model ID] [--weights int8] [--threads 2] [--rounds 3] [CASE ...]

The two take turns in one process, and must give the same tokens. Speeds leave out the first token, and so the model's
prefill, but include the draft model's. Acceptance and tokens a step do not depend on the machine.
"""

import argparse
import sys
import time
from dataclasses import dataclass, field
from statistics import median
from typing import Any

import schwann

import host
import turns
from command import new_parser, positive, table

CODE = '''\
def summarize(orders, tax_rate):
    """Totals the orders of each customer."""
    totals = {}
    for order in orders:
        if order.status == "cancelled":
            continue
        price = order.quantity * order.unit_price
        if order.quantity >= 100:
            price *= 0.95
        totals[order.customer] = totals.get(order.customer, 0) + price * (1 + tax_rate)
    ranking = sorted(totals.items(), key=lambda item: item[1], reverse=True)
    for customer, total in ranking:
        print(f"{customer:<20} {total:>10.2f}")
    return totals
'''
LETTER = """\
Thank you for you're letter of last week. We has looked into the delay of your order, and found that the parcel was sent \
to our old warehouse by mistake. It has now been recieved at the right address, and it will leave us on Monday morning. \
You should have it within three working days. Because the fault was ours, we will not charge you for the delivery, and \
we have added a voucher for ten percent of your next order. If anything is missing or damaged when the parcel arives, \
please call our service desk, which is open from nine to five on every weekday."""
POLICY = """\
1. Members may borrow up to eight books at a time, for three weeks each, and may renew a loan twice unless another \
member has reserved the book.
2. A book that is returned late costs twenty cents for each day, up to the price of the book, and a member who owes \
more than ten euros may not borrow until the debt has been paid.
3. The reading room on the second floor is for silent study, so calls, food and group work belong in the hall."""


@dataclass(frozen=True)
class Case:
    prompts: list[str]
    uses_draft_model: bool = False
    settings: dict[str, Any] = field(default_factory=lambda: {"temperature": 0})


QUESTIONS = [
    "Why is the sky blue?",
    "Give me five tips for a job interview.",
    "Write a Python function that checks whether a number is prime, and explain it.",
]
STORIES = ["Write a surprising short story.", "Write a poem about the sea, with no line like another."]
CASES = {
    "editing": Case(
        [
            f"Rename the variable `totals` to `sums` in this code, and print the whole function:\n\n{CODE}",
            f"Correct the spelling and grammar of this text, and change nothing else:\n\n{LETTER}",
        ]
    ),
    "quoting": Case([f"Here are the rules of a library:\n\n{POLICY}\n\nQuote rules 1 and 2 word for word."]),
    "chat": Case(QUESTIONS, uses_draft_model=True),
    "sampled-chat": Case(QUESTIONS, uses_draft_model=True, settings={"temperature": 0.7, "top_p": 0.9, "seed": 1}),
    "failing": Case(STORIES, settings={"temperature": 1, "seed": 1}),
}


def decode(llm: schwann.LLM, case: Case, max_tokens: int) -> tuple[list[int], float]:
    """The tokens of all answers after their first, and the seconds that those took."""
    tokens, seconds = [], 0.0
    for prompt in case.prompts:
        stream = llm.stream([{"role": "user", "content": prompt}], max_tokens=max_tokens, **case.settings)
        next(stream)
        start = time.perf_counter()
        tokens += [token for chunk in stream for token in chunk.token_ids]
        seconds += time.perf_counter() - start
    return tokens, seconds


def open_model(options: argparse.Namespace, draft: str) -> schwann.LLM:
    return schwann.LLM(options.model, weights=options.weights, threads=options.threads, draft=draft, prefix_cache=False)


def measure(name: str, plain: schwann.LLM, options: argparse.Namespace) -> list[str]:
    case = CASES[name]
    drafting = open_model(options, options.draft_model if case.uses_draft_model else "auto")
    drafting.generate("Hello", max_tokens=4)
    before = drafting.draft_stats()
    plain_seconds, drafting_seconds = [], []
    for _ in range(options.rounds):
        expected, seconds = decode(plain, case, options.max_tokens)
        plain_seconds.append(seconds)
        tokens, seconds = decode(drafting, case, options.max_tokens)
        drafting_seconds.append(seconds)
        if tokens != expected:
            sys.exit(f"speculation changed the tokens of `{name}`")

    after = drafting.draft_stats()
    steps = after.steps - before.steps
    drafted = after.drafted_tokens - before.drafted_tokens
    accepted = after.accepted_tokens - before.accepted_tokens
    return [
        name,
        "model" if case.uses_draft_model else "auto",
        f"{accepted / drafted:.0%}" if drafted else "-",
        f"{1 + drafted / steps:.2f}",
        f"{1 + accepted / steps:.2f}",
        f"{len(tokens) / median(plain_seconds):.1f}",
        f"{len(tokens) / median(drafting_seconds):.1f}",
        f"{turns.median_ratio(plain_seconds, drafting_seconds):.2f}x",
    ]


def parse_options() -> argparse.Namespace:
    parser = new_parser(__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"any of {', '.join(CASES)}; by default all")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct", metavar="ID")
    parser.add_argument("--draft-model", default="HuggingFaceTB/SmolLM2-135M-Instruct", metavar="ID")
    parser.add_argument("--weights", default="int8", choices=["f32", "bf16", "int8", "int4"])
    parser.add_argument("--threads", type=positive, default=2, metavar="N")
    parser.add_argument("--max-tokens", type=positive, default=160, metavar="N")
    parser.add_argument("--rounds", type=positive, default=3, metavar="N")
    options = parser.parse_args()
    for name in options.cases:
        if name not in CASES:
            parser.error(f"there is no case `{name}`; choose among {', '.join(CASES)}")
    return options


def main() -> None:
    options = parse_options()
    plain = open_model(options, "none")
    plain.generate("Hello", max_tokens=4)
    rows = [measure(name, plain, options) for name in options.cases or CASES]
    print(f"{host.cpu_name()}, {options.threads} threads, {options.model} in {options.weights}\n")
    header = ["case", "draft", "accepted", "rows/step", "tokens/step", "tokens/s without", "with", "speed-up"]
    print(table(header, rows))


if __name__ == "__main__":
    main()
