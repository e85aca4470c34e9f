//! Prints graphs.

use std::collections::HashSet;
use std::fmt::{self, Write};

use crate::{Graph, Op, Value};

pub(super) fn is_word_char(c: char) -> bool {
    c.is_ascii_alphanumeric() || matches!(c, '_' | '.')
}

/// Displays a name, in quotes unless it is a plain word.
pub(crate) struct Word<'a>(pub &'a str);

impl fmt::Display for Word<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.starts_with(|c: char| c.is_ascii_alphabetic()) && self.0.chars().all(is_word_char)
        {
            return f.write_str(self.0);
        }
        f.write_char('"')?;
        for c in self.0.chars() {
            match c {
                '"' | '\\' => write!(f, "\\{c}")?,
                '\n' => f.write_str("\\n")?,
                _ => f.write_char(c)?,
            }
        }
        f.write_char('"')
    }
}

impl Op {
    /// The name under which the operator is printed. An elementwise operator goes by its function,
    /// such as `exp`.
    pub fn mnemonic(&self) -> &'static str {
        match self {
            Self::Unary(op) => op.function.name(),
            Self::Binary(op) => op.function.name(),
            Self::Compare(op) => op.comparison.name(),
            _ => self.name(),
        }
    }
}

impl fmt::Display for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut names: Vec<String> = (0..self.value_count())
            .map(|index| format!("%{index}"))
            .collect();
        let mut taken = HashSet::new();
        let mut inputs = Vec::new();
        for port in &self.inputs {
            let name = Word(&port.name).to_string();
            let own = &mut names[port.value.index()];
            // The inputs of a region may share a name; the later ones then go by their numbers.
            let alias = if taken.insert(&port.name) {
                String::new()
            } else {
                format!(" {own}")
            };
            inputs.push(format!("{name}{alias}: {}", self.ty(port.value)));
            if alias.is_empty() {
                *own = name;
            }
        }
        let list = |values: &[Value]| {
            values
                .iter()
                .map(|v| &*names[v.index()])
                .collect::<Vec<_>>()
                .join(", ")
        };

        writeln!(f, "fn({}) {{", inputs.join(", "))?;
        for node in &self.nodes {
            let mut arguments = list(&node.operands);
            if node.op.mnemonic() == node.op.name() {
                node.op.write_attrs(&mut arguments);
            }
            write!(
                f,
                "  {} = {}({})",
                list(&node.results),
                node.op.mnemonic(),
                arguments.trim_start_matches(", ")
            )?;
            if !node.origin.is_empty() {
                write!(f, " @ {}", Word(&node.origin))?;
            }
            if f.alternate() {
                f.write_str("  //")?;
                node.results
                    .iter()
                    .try_for_each(|&result| write!(f, " {}", self.ty(result)))?;
            }
            writeln!(f)?;
        }
        let outputs = self
            .outputs
            .iter()
            .map(|port| format!(" {} = {}", Word(&port.name), list(&[port.value])));
        write!(f, "  return{}\n}}", outputs.collect::<Vec<_>>().join(","))
    }
}
