//! The tables of options: setting by name, and the hand-written lists that must agree with them.

use std::fs;

use schwann::{Decoding, ErrorKind, OptionGroup, OptionSpec, OptionType, OptionValue, Options};

const ROOT: &str = "../../..";

fn read(path: &str) -> String {
    fs::read_to_string(format!("{ROOT}/{path}")).unwrap()
}

/// The part of `text` after `start`, up to the next `end`.
fn between<'t>(text: &'t str, start: &str, end: &str) -> &'t str {
    let (_, rest) = text.split_once(start).unwrap();
    rest.split_once(end).unwrap().0
}

fn example(spec: &OptionSpec) -> String {
    match &spec.value_type {
        OptionType::Bool(_) => "true".into(),
        OptionType::Dim => "batch=1..4".into(),
        OptionType::Samples => format!("{ROOT}/examples/digits/inputs.npz"),
        _ => "1".into(),
    }
}

#[test]
fn every_option_is_set_by_its_name() {
    for spec in Options::specs() {
        let options = Options::new().set(spec.name, example(spec)).unwrap();
        assert!(!spec.help.is_empty());
        if spec.value_type != OptionType::Bool(Some(true)) {
            assert_ne!(format!("{options:?}"), format!("{:?}", Options::new()));
        }
    }
    for spec in Decoding::specs() {
        let decoding = Decoding::new().set(spec.name, example(spec)).unwrap();
        assert_ne!(format!("{decoding:?}"), format!("{:?}", Decoding::new()));
        assert!(Options::specs().all(|other| other.name != spec.name));
    }
}

#[test]
fn a_name_means_what_the_method_does() {
    let named = Options::new().set("dim", "batch=1..4").unwrap();
    let named = named.set("threads", OptionValue::Integer(3)).unwrap();
    let built = Options::new().dim("batch", 1..=4).threads(3);
    assert_eq!(format!("{named:?}"), format!("{built:?}"));
}

#[test]
fn wrong_names_and_types_are_refused() {
    let cases = [
        ("treads", OptionValue::Integer(1), "`threads`"),
        ("threads", "many".into(), "`many`; give a whole number"),
        ("threads", OptionValue::Bool(true), "give a whole number"),
    ];
    for (name, value, words) in cases {
        let error = Options::new().set(name, value).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Option);
        assert!(error.to_string().contains(words), "{error}");
    }
}

#[test]
fn an_unknown_choice_fails_on_use_unless_it_was_replaced() {
    let model = format!("{ROOT}/examples/digits/model.onnx");
    let options = Options::new().cache(false).weights("int2");
    let error = schwann::compile(&model, &options).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Option);
    schwann::compile(&model, &options.weights("f32")).unwrap();
}

/// The line that declares `spec` in Python, where every option may be `None`.
fn annotation(spec: &OptionSpec) -> String {
    let path = "str | PathLike[str]";
    let ty = match &spec.value_type {
        OptionType::Bool(_) => "bool".into(),
        OptionType::Integer => "int".into(),
        OptionType::Number | OptionType::Seconds => "float".into(),
        // The targets are too many to spell out.
        OptionType::Choice(_) if spec.name == "target" => "str".into(),
        OptionType::Choice(names) => format!("Literal{names:?}"),
        OptionType::Json => "Mapping[str, Any] | str".into(),
        OptionType::Path => path.into(),
        OptionType::Cores => "Iterable[int]".into(),
        OptionType::Dim => return "dim: Mapping[str, int | tuple[int, int]] | None".into(),
        OptionType::Samples => {
            format!("{path} | Sequence[Mapping[str, _Array]] | Sequence[_Input]")
        }
        _ => "str".to_string(),
    };
    if spec.is_repeatable {
        format!("{}: {ty} | Sequence[{ty}] | None", spec.name)
    } else {
        format!("{}: {ty} | None", spec.name)
    }
}

/// The lines of `block` that declare an optional name, without any default.
fn declarations(block: &str) -> Vec<&str> {
    let lines = block.lines().map(str::trim);
    lines
        .map(|line| line.trim_end_matches(" = None,"))
        .filter(|line| line.ends_with("| None"))
        .collect()
}

fn annotations(includes: impl Fn(&OptionSpec) -> bool) -> Vec<String> {
    let specs = Options::specs().filter(|spec| includes(spec));
    specs.map(annotation).collect()
}

#[test]
fn the_python_stubs_follow_the_tables() {
    use OptionGroup::{Operators, Placement, Run};
    let stubs = read("python/schwann/_native.pyi");
    assert_eq!(
        declarations(between(&stubs, "def compile(", ") ->")),
        annotations(|spec| !spec.group.is_for_llm())
    );
    assert_eq!(
        declarations(between(&stubs, "def load(\n", ") ->")),
        annotations(|spec| matches!(spec.group, Placement | Run | Operators))
    );

    // `LLM` lists only the options that a language model has a use for.
    let llm = declarations(between(&stubs, "class LLM:", ") ->"));
    let all = annotations(|_| true);
    for line in &llm {
        assert!(all.iter().any(|own| own == line), "{line}");
    }
    for line in annotations(|spec| spec.group.is_for_llm()) {
        assert!(llm.contains(&&*line), "{line}");
    }

    let generation = read("python/schwann/_generation.py");
    assert_eq!(
        declarations(between(&generation, "class Decoding(", "@dataclass")),
        Decoding::specs().map(annotation).collect::<Vec<_>>()
    );
}

#[test]
fn the_manual_names_every_option() {
    let python = read("docs/python.md");
    for spec in Options::specs() {
        assert!(
            python.contains(&format!("`{}`", spec.name)),
            "{}",
            spec.name
        );
    }
    let generation = read("docs/generation.md");
    let table = between(&generation, "| Setting | Meaning |", "\n\n");
    for spec in Decoding::specs() {
        assert!(table.contains(&format!("`{}`", spec.name)), "{}", spec.name);
    }
}
