//! `schwann operators`.

use anyhow::Result;
use clap::Args;
use schwann::analyze::{SupportedOperator, onnx_operators};
use serde::Serialize;

use crate::table::{self, Align, Table};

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
struct OperatorList {
    operators: Vec<SupportedOperator>,
}

impl Operators {
    pub fn execute(&self) -> Result<Vec<String>> {
        let operators = onnx_operators();
        if self.json {
            return table::json(&OperatorList { operators });
        }
        let mut table = Table::new([("operator", Align::Left), ("domain", Align::Left)]);
        for operator in operators {
            table.push([operator.name.into(), operator.domain.into()]);
        }
        Ok(table.lines())
    }
}
