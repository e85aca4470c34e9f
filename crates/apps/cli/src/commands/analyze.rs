//! `schwann analyze`.

use std::path::PathBuf;

use anyhow::{Result, bail};
use clap::Args;
use schwann::analyze::{Analysis, ModelFormat, OperatorUse, training_blockers};
use schwann::hub::Purpose;
use schwann::{OptionGroup, OptionSpec, Options, Piece};
use serde::Serialize;

use crate::flags::{Flags, Selection};
use crate::table::Align::{Left, Right};
use crate::table::{self, Table};
use crate::{arguments, terminal};

const EXAMPLES: &str = "\
Examples:
  schwann analyze model.onnx
  schwann analyze model.onnx --train
  schwann analyze model.onnx --device gpu
  schwann analyze Xenova/all-MiniLM-L6-v2 --json

The exit code is 1 if anything blocks the model.";

struct Operators;

impl Selection for Operators {
    fn includes(spec: &OptionSpec) -> bool {
        spec.group == OptionGroup::Operators
    }
}

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Analyze {
    #[arg(help = arguments::MODEL_HELP)]
    model: PathBuf,
    #[command(flatten)]
    operators: Flags<Operators>,
    /// Also list the operators that have no gradient
    #[arg(long)]
    train: bool,
    /// Also compile it for this device, and show what runs where: gpu, cuda, or gpu:N or cuda:N as
    /// `schwann ls` numbers them
    #[arg(long)]
    device: Option<String>,
    /// Report as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct SupportReport {
    operators: Vec<OperatorUse>,
    nodes: usize,
    supported_nodes: usize,
    supported_percent: f64,
    blockers: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pieces: Option<Vec<Piece>>,
}

impl Analyze {
    pub fn execute(&self) -> Result<Vec<String>> {
        let path = schwann::hub::resolve(&self.model, Purpose::Inference)?.path;
        let options = self.operators.add_to(Options::new())?;
        let analysis = Analysis::of(&path, &options)?;
        if let Some(note) = why_no_operators(analysis.format) {
            terminal::note(note);
        }
        let mut report = SupportReport::new(analysis);
        let can_run = report.blockers.is_empty();
        if can_run && self.train {
            report.blockers = training_blockers(&path, &options)?;
        }
        if can_run && let Some(device) = &self.device {
            let model = schwann::compile(&path, &options.device(device))?;
            report.pieces = Some(model.describe().pieces);
        }
        let lines = if self.json {
            table::json(&report)?
        } else {
            report.lines()
        };
        if report.blockers.is_empty() {
            return Ok(lines);
        }
        terminal::print(&lines)?;
        bail!(
            "the model cannot be {}; the report lists what blocks it",
            if can_run { "trained" } else { "compiled" }
        )
    }
}

fn why_no_operators(format: ModelFormat) -> Option<&'static str> {
    match format {
        ModelFormat::Artifact => {
            Some("This is an artifact: it loads, and no longer holds its source's operators")
        }
        ModelFormat::Checkpoint => {
            Some("This is a checkpoint: it names an architecture, and holds no operators")
        }
        ModelFormat::StableHlo => Some(
            "This is StableHLO: its operations are not counted, and the first obstacle is named",
        ),
        _ => None,
    }
}

impl SupportReport {
    fn new(analysis: Analysis) -> Self {
        let mut nodes = 0;
        let mut supported_nodes = 0;
        for operator in &analysis.operators {
            nodes += operator.count;
            if operator.supported {
                supported_nodes += operator.count;
            }
        }
        // Rounded down, so that only a wholly supported model shows 100.
        let permille = usize::checked_div(1000 * supported_nodes, nodes).unwrap_or(1000);
        Self {
            operators: analysis.operators,
            nodes,
            supported_nodes,
            supported_percent: permille as f64 / 10.0,
            blockers: analysis.blockers,
            pieces: None,
        }
    }

    fn lines(&self) -> Vec<String> {
        let mut parts = vec![self.operator_table(), self.summary()];
        if let Some(pieces) = &self.pieces {
            parts.push(piece_table(pieces));
        }
        table::paragraphs(parts)
    }

    fn operator_table(&self) -> Vec<String> {
        let mut table = Table::new([
            ("operator", Left),
            ("domain", Left),
            ("opset", Right),
            ("count", Right),
            ("supported", Left),
        ]);
        for operator in &self.operators {
            table.push([
                operator.name.clone(),
                operator.domain.clone(),
                operator.opset.to_string(),
                operator.count.to_string(),
                table::yes_or_no(operator.supported),
            ]);
        }
        table.lines()
    }

    fn summary(&self) -> Vec<String> {
        let share = format!(
            "{:.1}% ({} of {} nodes)",
            self.supported_percent, self.supported_nodes, self.nodes
        );
        let mut fields = vec![("supported", share)];
        for blocker in &self.blockers {
            fields.push(("blockers", blocker.clone()));
        }
        if self.blockers.is_empty() {
            fields.push(("blockers", "none".into()));
        }
        table::fields(fields)
    }
}

/// Only the CPU's pieces name their kernels, since those are what the GPU could not take.
fn piece_table(pieces: &[Piece]) -> Vec<String> {
    let mut table = Table::new([
        ("piece", Right),
        ("device", Left),
        ("steps", Right),
        ("first node", Left),
        ("kernels", Left),
    ]);
    for (index, piece) in pieces.iter().enumerate() {
        let mut kernels = Vec::new();
        if piece.device == "cpu" {
            let names = piece.kernels.keys();
            kernels.extend(names.map(|name| name.trim_start_matches("reference ")));
        }
        table.push([
            (index + 1).to_string(),
            piece.device.into(),
            piece.kernels.values().sum::<usize>().to_string(),
            piece.first_node.clone(),
            kernels.join(", "),
        ]);
    }
    table.lines()
}
