"""Checks error budgets on inputs that were not among the samples.

    python budget.py [CASE...] [--budgets 0.003 0.01 0.03] [--samples 16] [--unseen 200]

The inputs are batches of four English sentences. Needs the text cases of the suite.
"""

import argparse
import time

import schwann

import cases
import host
import suite
from accuracy import worst_error
from cases import Case, Inputs
from command import new_parser, positive, table

TOKENIZERS = {"minilm-batch32": suite.MINILM, "bert-128": suite.BERT, "distilbert-batch16": suite.SST2}
BATCH = 4


def batches(case: Case, count: int) -> list[Inputs]:
    sentences, names = list(dict.fromkeys(suite.sentences())), list(case.inputs())
    stride = len(sentences) // BATCH
    if count > stride:
        raise SystemExit(f"there are sentences for only {stride} batches")
    encoded = suite.tokens(TOKENIZERS[case.name], sentences)
    chosen = ({name: encoded[name][first::stride][:BATCH] for name in names} for first in range(count))
    return [{name: x[:, : batch["attention_mask"].sum(1).max()] for name, x in batch.items()} for batch in chosen]


def check(case: Case, budget: float, samples: list[Inputs], unseen: list[Inputs]) -> list[str]:
    start = time.perf_counter()
    model, exact = schwann.compile(case.model, samples=samples, max_error=budget), schwann.compile(case.model)
    seconds, precision = time.perf_counter() - start, model.precision
    errors = [worst_error(list(model.run(x).values()), list(exact.run(x).values())) for x in unseen]
    return [
        case.name,
        f"{budget:g}",
        str(len(precision["wider_layers"])),
        f"{precision['accuracy']['speedup']:.2f}x",
        f"{sum(error <= budget for error in errors) / len(errors):.1%}",
        f"{max(errors) / budget:.2f}",
        f"{seconds:.0f}",
    ]


def parse_options() -> argparse.Namespace:
    parser = new_parser(__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", default=list(TOKENIZERS))
    cases.add_suite_option(parser)
    parser.add_argument("--budgets", nargs="+", type=float, default=[0.003, 0.01, 0.03], metavar="E")
    parser.add_argument("--samples", type=positive, default=16, metavar="N")
    parser.add_argument("--unseen", type=positive, default=200, metavar="N")
    return parser.parse_args()


def main() -> None:
    options, rows = parse_options(), []
    for name in options.cases:
        case = cases.find(options.suite, name)
        inputs = batches(case, options.samples + options.unseen)
        rows += [
            check(case, budget, inputs[: options.samples], inputs[options.samples :]) for budget in options.budgets
        ]
    header = ["case", "budget", "wider layers", "speedup", "unseen within", "worst / budget", "compile s"]
    print(f"{host.cpu_name()}\n\n{table(header, rows)}")


if __name__ == "__main__":
    main()
