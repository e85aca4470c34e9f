"""All that users can name or store, against `surface.txt`. A change there is a change for users.

python tests/test_surface.py > tests/surface.txt
"""

import ast
import functools
import re
from pathlib import Path

import commands

ROOT = Path(__file__).parent.parent
CRATES = ROOT / "crates"
# The facade, and where the types are that it takes from the crates below it.
RUST = [
    *(CRATES / "api/schwann/src").rglob("*.rs"),
    *(CRATES / f"models/llm/src/{name}.rs" for name in ["completion", "prompt"]),
    CRATES / "core/ir/src/dtype.rs",
]


def command_line(words=()):
    text = commands.succeeds(*words, "--help")
    for usage in re.findall(r"^ +((?:-\w, )?--[\w-]+)", text, re.MULTILINE):
        if not usage.endswith("--help"):
            yield " ".join(["schwann", *words, usage])
    listed = re.search(r"^Commands:\n((?:  .*\n)+)", text, re.MULTILINE)
    for name in re.findall(r"^  ([\w-]+)", listed[1], re.MULTILINE) if listed else []:
        if name != "help":
            yield " ".join(["schwann", *words, name])
            yield from command_line([*words, name])


def python():
    package = ROOT / "python/schwann"
    for module in ["__init__", "jax", "tensorflow", "onnx_backend", "torch/__init__"]:
        prefix = ".".join(["schwann", *module.removesuffix("__init__").split("/")]).strip(".")
        body = ast.parse((package / f"{module}.py").read_text()).body
        [names] = (ast.literal_eval(own.value) for own in body if ast.unparse(own).startswith("__all__ ="))
        for own in [own for own in body if isinstance(own, ast.ImportFrom) and own.module.startswith("schwann.")]:
            [source] = package.glob(f"{own.module.removeprefix('schwann.').replace('.', '/')}.py*")
            body = (
                [*body, *ast.parse(source.read_text()).body] if {name.name for name in own.names} & set(names) else body
            )
        yield from (f"{prefix}.{name}" for name in names)
        yield from definitions(prefix, [own for own in body if getattr(own, "name", None) in names])


def definitions(prefix, nodes):
    for node in nodes:
        name = ast.unparse(node.target) if isinstance(node, ast.AnnAssign) else getattr(node, "name", "_")
        is_made_by_us = name == "__init__" and prefix.endswith((".Traced", ".PreparedModel"))
        if is_made_by_us or name.startswith("_") and not name.endswith("__"):
            continue
        yield f"{prefix}.{name}"
        if isinstance(node, ast.ClassDef):
            yield from definitions(f"{prefix}.{name}", node.body)
        elif isinstance(node, ast.FunctionDef):
            positional = [own.arg for own in node.args.posonlyargs + node.args.args if own.arg not in ("self", "cls")]
            yield from (f"{prefix}.{name}({place}: {own})" for place, own in enumerate(positional))
            yield from (f"{prefix}.{name}({own.arg}=)" for own in node.args.kwonlyargs)


def rust():
    for path in RUST:
        source = re.sub(r"#\[doc\(hidden\)\]\s*pub ", "", path.read_text())
        # A table of options reads as the methods that it defines.
        source = re.sub(r"option_table! \{\s*impl (\w+);", r"impl \1 {", source)
        source = re.sub(r"(?s)#\[option\(.*?\)\]\n", "#[option]\n", source)
        for attributes, name in re.findall(r"((?:^#\[.*\n)+)pub (?:struct|enum) (\w+)", source, re.MULTILINE):
            derived = re.findall(r"\w+", "".join(re.findall(r"derive\((.*)\)", attributes)))
            yield from (f"{name}: {own}" for own in derived + re.findall("non_exhaustive", attributes))
        for trait, name in re.findall(r"^impl(?:<.*?>)? (\S+) for ([A-Z]\w*)", source, re.MULTILINE):
            if re.search(rf"^pub (struct|enum) {name}\b", source, re.MULTILINE):
                yield f"{name}: {trait}"
        source = re.sub(r"^( *(//|#\[).*|(pub\S* )?use [^;]*;)\n", "", source, flags=re.MULTILINE)
        for head, body in re.findall(r"^(\w[^{;]*)(?:;|\{(\}|.*?^\}))", source, re.MULTILINE | re.DOTALL):
            head = one_line(head)
            if head.startswith("pub ") and not head.startswith(("pub use", "pub mod")):
                yield re.sub(r"(?<=^struct )(\w+)\(.*|(?<!<T) =.*|: sealed.*", r"\1", head.removeprefix("pub "))
            members = {"impl": "pub ", "pub struct": "pub ", "pub trait": "(?=fn)", "pub enum": r"(?=\w)"}
            for start, mark in members.items():
                pattern = rf"^    {mark}(fn .*?(?= *[{{;]$)|[^\n=]*?(?=,$| =))"
                for member in re.findall(pattern, body, re.MULTILINE | re.DOTALL) if head.startswith(start) else []:
                    yield f"{head.split(':')[0].split()[-1]}::{one_line(member).replace('(mut self', '(self')}"


def one_line(code):
    return re.sub(r"\( |,? \)", lambda found: found[0].strip(", "), " ".join(code.split()))


def c():
    header = re.sub(r"//.*", "", (ROOT / "include/schwann.h").read_text())
    yield from (
        " ".join(own.split()) for own in re.findall(r"^\w[^;{}#]*\bschwann_\w+\([^;{]*\)", header, re.MULTILINE)
    )
    yield from map(" = ".join, re.findall(r"\b(SCHWANN_\w+) (?:= )?(\d+)", header))
    for name, fields in re.findall(r"typedef struct (\w+) \{(.*?)\}", header, re.DOTALL):
        yield f"{name} {{ {' '.join(fields.split())} }}"


def graph_words():
    """Artifacts hold graphs as text."""
    for name, fields in in_sources(r'attrs!\(\w+ "(\w+)" \{ ?(.*?) ?\}', "ir"):
        yield f"{name}({fields})"
    for kind, body in in_sources(r"(?s)keywords! \{.*?pub enum (\w+)(.*?)\n\}", "ir"):
        yield from (f"{kind} {word}" for word in re.findall(r'= "(\w+)"', body))
    yield from re.findall(r'=> "(\w+)"', (CRATES / "core/ir/src/dtype.rs").read_text())


def in_sources(pattern, crates="*"):
    return [own for path in CRATES.glob(f"*/{crates}/src/**/*.rs") for own in re.findall(pattern, path.read_text())]


@functools.cache
def surface():
    kinds = {
        "cli": command_line(),
        "python": python(),
        "rust": rust(),
        "c": c(),
        "route": in_sources(r'(?:route\(|&str = )"(/[^"]+)"', "serve"),
        "graph": graph_words(),
        "env": in_sources(r'"(SCHWANN_[A-Z_]+)"'),
    }
    return [f"{kind} {line}" for kind, lines in kinds.items() for line in sorted(set(lines))]


def test_the_public_surface_is_the_recorded_one():
    found, recorded = set(surface()), set(Path(__file__).with_name("surface.txt").read_text().splitlines())
    assert sorted(recorded - found) == [], "programs that use these would break; see CONTRIBUTING.md"
    assert sorted(found - recorded) == [], "these would be public for ever; if they should be, record them"


def test_the_manual_names_every_command_and_variable():
    manual = "".join(path.read_text() for path in (ROOT / "docs").glob("*.md"))
    names = [line.split()[-1] for line in surface() if line.startswith(("cli", "env"))]
    assert [name for name in names if name not in manual] == []


def test_every_shell_gets_completions():
    for shell in ["bash", "zsh", "fish"]:
        assert "auto-cast-type" in commands.succeeds("completions", shell)
    asked = "COMP_WORDS=(schwann run --dev); COMP_CWORD=2; _schwann schwann --dev run; echo ${COMPREPLY[*]}"
    assert commands.capture(["bash", "-c", commands.succeeds("completions", "bash") + asked]).stdout == "--device\n"


if __name__ == "__main__":
    print("\n".join(surface()))
