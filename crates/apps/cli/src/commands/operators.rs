//! `schwann operators`.

use anyhow::Result;
use clap::Args;
use serde::Serialize;

use crate::table::{self, Align};

const EXAMPLES: &str = "\
Examples:
  schwann operators
  schwann operators --json";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Operators {
    /// Report as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    operators: Vec<Operator>,
}

#[derive(Serialize)]
struct Operator {
    name: &'static str,
    domain: &'static str,
}

impl Operators {
    pub fn execute(&self) -> Result<Vec<String>> {
        let operators = schwann_onnx::supported_operators().into_iter();
        if self.json {
            return table::json(&Report {
                operators: operators
                    .map(|(domain, name)| Operator { name, domain })
                    .collect(),
            });
        }
        let rows = [("domain", "operator")].into_iter().chain(operators);
        Ok(table::columns(
            [Align::Left; 2],
            rows.map(|(domain, name)| [name.into(), domain.into()]),
        ))
    }
}
