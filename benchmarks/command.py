"""What the scripts share on the command line: argument parsing and Markdown tables."""

import argparse
from collections.abc import Iterable, Sequence


def new_parser(usage: str | None) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(description=usage, formatter_class=argparse.RawDescriptionHelpFormatter)


def positive(text: str) -> int:
    number = int(text)
    if number < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {number}")
    return number


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Pads the cells so that the table also reads well in a terminal. Labels go in the first column."""
    body = list(rows)
    label_width, *widths = (max(map(len, column)) for column in zip(header, *body, strict=True))
    rule = ["-" * label_width, *(":".rjust(width, "-") for width in widths)]
    lines = ([label.ljust(label_width), *map(str.rjust, cells, widths)] for label, *cells in (header, rule, *body))
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)
