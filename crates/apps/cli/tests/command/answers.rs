//! Miniature models that take texts and images, and what a command made of them.

use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use serde_json::Value;

use crate::shell::Shell;

pub const EMBEDDER: &str = "encoders/bert";

pub fn encoders() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../../tests/encoders")
}

/// Has the miniatures in `encoders`.
pub fn shell() -> Shell {
    let shell = Shell::new();
    shell.link("encoders", encoders());
    shell
}

pub fn json_lines(text: &[u8]) -> Vec<Value> {
    str::from_utf8(text)
        .unwrap()
        .lines()
        .map(|line| serde_json::from_str(line).unwrap())
        .collect()
}

pub struct Run {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Run {
    pub fn of(command: &mut Command) -> Self {
        let Output {
            status,
            stdout,
            stderr,
        } = command.output().unwrap();
        let [stdout, stderr] = [stdout, stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Self {
            code: status.code().unwrap(),
            stdout,
            stderr,
        }
    }

    #[track_caller]
    pub fn succeeded(self) -> Self {
        assert_eq!(self.code, 0, "{}", self.stderr);
        self
    }

    /// Expects one line of stderr for each of `causes`.
    #[track_caller]
    pub fn failed_with(&self, causes: &[&str]) {
        assert_eq!(
            (self.code, self.stderr.lines().count()),
            (1, causes.len()),
            "{}",
            self.stderr
        );
        for (line, cause) in self.stderr.lines().zip(causes) {
            assert!(line.contains(cause), "{line}");
        }
    }

    /// That of each line of JSON.
    pub fn field(&self, name: &str) -> Vec<Value> {
        json_lines(self.stdout.as_bytes())
            .iter()
            .map(|line| line[name].clone())
            .collect()
    }

    /// Such as `a.csv:2`.
    pub fn origins(&self) -> Vec<String> {
        let origin = |(source, line): (Value, Value)| {
            source.as_str().unwrap().to_owned()
                + &line
                    .as_u64()
                    .map_or(String::new(), |line| format!(":{line}"))
        };
        self.field("source")
            .into_iter()
            .zip(self.field("line"))
            .map(origin)
            .collect()
    }
}
