//! The header that ships is the one that the sources and the tables of options give.

use std::fs;

use schwann::{Decoding, OptionSpec, OptionType, Options};

const WIDTH: usize = 120;

/// A comment that lists `specs` under `title`.
fn list<'a>(title: &str, specs: impl Iterator<Item = &'a OptionSpec>) -> String {
    let mut comment = format!("\n\n// {title}\n//");
    for spec in specs {
        let value = match &spec.value_type {
            OptionType::Bool(_) => "true|false".into(),
            OptionType::Choice(names) => names.join("|"),
            _ => spec.value_name.to_string(),
        };
        let mut help = spec.help.clone();
        if spec.is_repeatable {
            help += " It may be repeated.";
        }
        if let OptionType::Bool(Some(default)) = spec.value_type {
            help += &format!(" Default: {default}.");
        } else if let Some(default) = spec.default {
            help += &format!(" Default: {default}.");
        }
        comment += &format!("\n//   {} = {value}", spec.name);
        let mut column = WIDTH;
        for word in help.split(' ') {
            if column + 1 + word.len() > WIDTH {
                comment += "\n//      ";
                column = "//      ".len();
            }
            comment += &format!(" {word}");
            column += 1 + word.len();
        }
    }
    comment
}

#[test]
fn the_header_is_current() {
    let mut config = cbindgen::Config::from_file("cbindgen.toml").unwrap();
    let is_for_llm = |spec: &&OptionSpec| spec.group.is_for_llm();
    let opening = config.header.as_mut().unwrap();
    *opening += &list(
        "The options of `schwann_load`, `schwann_load_bytes` and `schwann_llm_load`:",
        Options::specs().filter(|spec| !is_for_llm(spec)),
    );
    *opening += &list(
        "The options of `schwann_llm_load` alone:",
        Options::specs().filter(is_for_llm),
    );
    *opening += &list(
        "The sampling options of `schwann_generate` and `schwann_chat`:",
        Decoding::specs(),
    );
    let bindings = cbindgen::Builder::new()
        .with_config(config)
        .with_src("../schwann/src/plugin/abi.rs")
        .with_src("src/lib.rs")
        .generate()
        .unwrap();
    let mut generated = Vec::new();
    bindings.write(&mut generated);
    let path = "../../../include/schwann.h";
    if fs::read(path).unwrap_or_default() != generated {
        fs::write(path, generated).unwrap();
        panic!("include/schwann.h was out of date and has been rewritten; review and commit it");
    }
}
