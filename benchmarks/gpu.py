"""Races schwann on a GPU against PyTorch on the same one: through CUDA, ROCm, MPS or XPU.

    python gpu.py [CASE...] [--device gpu] [--torch-device cuda] [--compile] [--rounds 7]

Each case runs in float32, and with the operands of products in float16. Inputs start on the host and outputs end there.
The case `decode` writes 32 tokens with a language model.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

import cases
import turns
from command import new_parser, positive, table
from pytorch import SOURCES

DECODE, LANGUAGE_MODEL = "decode", "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, TOKENS = list(range(1000, 1016)), 32
PRECISIONS = ["f32", "fp16"]


def ours(name: str, precision: str, options: argparse.Namespace) -> turns.Work:
    import schwann

    chosen: dict[str, Any] = {"device": options.device, "auto_cast_type": None if precision == "f32" else precision}
    if name == DECODE:
        llm = schwann.LLM(LANGUAGE_MODEL, prefix_cache=False, **chosen)
        return lambda: [np.array(llm.generate(PROMPT, max_tokens=TOKENS, temperature=0, ignore_eos=True).token_ids)]
    case = cases.find(options.suite, name)
    model, inputs = schwann.compile(case.model, **chosen), case.inputs()
    return lambda: list(model.run(inputs).values())


def theirs(name: str, precision: str, options: argparse.Namespace) -> turns.Work:
    import torch
    import transformers as hf

    from suite import OneOutput

    device, dtype = options.torch_device, torch.float32 if precision == "f32" else torch.float16
    torch.set_grad_enabled(False)
    # cuDNN would round to tf32 unasked.
    torch.backends.cudnn.allow_tf32 = False
    if name == DECODE:
        llm: Any = hf.AutoModelForCausalLM.from_pretrained(LANGUAGE_MODEL, dtype=dtype)
        settings = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS, "do_sample": False}
        write = partial(llm.to(device).generate, cache_implementation="static" if options.compile else None, **settings)
        return lambda: [write(torch.tensor([PROMPT], device=device))[0, len(PROMPT) :].cpu().numpy()]
    (kind, repository, output), arrays = SOURCES[name], cases.find(options.suite, name).inputs()
    module = OneOutput(getattr(hf, kind).from_pretrained(repository), list(arrays), output).eval().to(device, dtype)
    run: Callable[..., torch.Tensor] = torch.compile(module) if options.compile else module
    inputs = [torch.from_numpy(array) for array in arrays.values()]
    return lambda: [
        run(*(x.to(device, dtype if x.is_floating_point() else None) for x in inputs)).float().cpu().numpy()
    ]


def rows(name: str, options: argparse.Namespace) -> list[list[str]]:
    found, truth = [], None
    for precision in PRECISIONS:
        print(f"Racing {name} in {precision}", file=sys.stderr)
        entrants = {"schwann": ours, "pytorch": theirs}
        own, other = turns.race(
            {engine: partial(prepare, name, precision, options) for engine, prepare in entrants.items()}, options.rounds
        ).values()
        truth = other.outputs[0] if truth is None else truth
        if name == DECODE:
            errors = [f"{np.sum(result.outputs[0] != truth)} tokens" for result in [own, other]]
        else:
            errors = [
                f"{np.linalg.norm(result.outputs[0] - truth) / np.linalg.norm(truth):.0e}" for result in [own, other]
            ]
        times = [f"{median(result.seconds) * 1e3:.2f}" for result in [own, other]]
        found.append([name, precision, f"{turns.median_ratio(other.seconds, own.seconds):.2f}x", *times, *errors])
    return found


def adapter_name(device: str) -> str:
    import schwann

    model = schwann.compile(Path(__file__).parents[1] / "examples/digits/model.onnx", device=device)
    with schwann.Profiler() as profiler:
        model.run({"image": np.zeros((1, 1, 8, 8), np.float32)})
    return str(profiler.report["sections"][0]["device"])


def accelerator() -> str | None:
    import torch

    found = torch.accelerator.current_accelerator(check_available=True)
    return None if found is None else str(found.type)


def main() -> None:
    import schwann

    parser, names = new_parser(__doc__), [*SOURCES, DECODE]
    parser.add_argument("cases", nargs="*", metavar="CASE", default=names, help=f"any of {', '.join(names)}")
    cases.add_suite_option(parser)
    parser.add_argument("--device", default="gpu", help="schwann's")
    parser.add_argument("--torch-device", help="by default its accelerator")
    parser.add_argument("--compile", action="store_true", help="give PyTorch `torch.compile`")
    parser.add_argument("--rounds", type=positive, default=7, metavar="N")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(names):
        parser.error(f"no case is named {min(unknown)}; choose from {', '.join(names)}")
    try:
        adapter = adapter_name(options.device)
    except schwann.Error as error:
        sys.exit(f"error: {error}")
    options.torch_device = options.torch_device or accelerator()
    if not options.torch_device:
        sys.exit("error: PyTorch sees no GPU; install a build of it that does, or give `--torch-device cpu`")
    body = [row for name in options.cases for row in rows(name, options)]
    print(f"schwann on {adapter}, PyTorch on {options.torch_device}\n")
    print(table(["case", "precision", "speedup", "schwann ms", "PyTorch ms", "schwann error", "PyTorch error"], body))


if __name__ == "__main__":
    main()
