"""`schwann operators`, and the table of docs/operators.md. As a script, it writes that table again:

python tests/test_operator_list.py
"""

from itertools import groupby
from pathlib import Path

import onnx.defs

import commands

PAGE = Path(__file__).parent.parent / "docs/operators.md"
MARK = "<!-- The rest is generated: .venv/bin/maturin develop && .venv/bin/python tests/test_operator_list.py -->\n"


def supported():
    return [(operator["domain"], operator["name"]) for operator in commands.report("operators")["operators"]]


def table(operators):
    rows = groupby(sorted(operators), key=lambda pair: (pair[0], pair[1][0] if pair[0] == "ai.onnx" else ""))
    lines = [f"| `{domain}` | {', '.join(name for _, name in row)} |" for (domain, _), row in rows]
    return "\n".join(["| Domain | Operators |", "|---|---|", *lines])


def current_page():
    operators = set(supported())
    missing = {(schema.domain or "ai.onnx", schema.name) for schema in onnx.defs.get_all_schemas()} - operators
    introduction, _ = PAGE.read_text().split(MARK)
    return f"""{introduction}{MARK}
## Supported

{len(operators)} operators:

{table(operators)}

## Not supported

The other {len(missing)} that ONNX defines up to opset {onnx.defs.onnx_opset_version()}:

{table(missing)}
"""


def test_each_operator_is_listed_once():
    operators = supported()
    assert ("ai.onnx", "Conv") in operators and operators == sorted(set(operators))
    _, *lines = commands.succeeds("operators").splitlines()
    assert [line.split() for line in lines] == [[name, domain] for domain, name in operators]


def test_the_page_is_current():
    assert PAGE.read_text() == current_page(), "run `python tests/test_operator_list.py`"


if __name__ == "__main__":
    PAGE.write_text(current_page())
