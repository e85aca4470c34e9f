//! `schwann analyze`.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, bail};
use clap::Args;
use schwann::hub::Purpose;
use schwann::{Options, Piece};
use schwann_architectures::training::TrainableModel;
use schwann_ir::ops::Operators;
use schwann_onnx::Analysis;
use serde::Serialize;

use crate::table::{self, Align};
use crate::{arguments, terminal};

const EXAMPLES: &str = "\
Examples:
  schwann analyze model.onnx
  schwann analyze model.onnx --train
  schwann analyze model.onnx --device gpu
  schwann analyze Xenova/all-MiniLM-L6-v2 --json

The exit code is 1 if anything blocks the model.";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Analyze {
    #[arg(help = arguments::MODEL_HELP)]
    model: PathBuf,
    /// Run the code of this library for its custom operators
    #[arg(long, value_name = "LIBRARY")]
    operators: Vec<PathBuf>,
    /// Also list the operators that have no gradient
    #[arg(long)]
    train: bool,
    /// Also compile it for this device, and show what runs where: gpu, or gpu:N as `schwann ls`
    /// numbers them
    #[arg(long)]
    device: Option<String>,
    /// Report as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report<'a> {
    operators: Vec<Operator<'a>>,
    nodes: usize,
    supported_nodes: usize,
    supported_percent: f64,
    blockers: &'a [String],
    #[serde(skip_serializing_if = "Option::is_none")]
    pieces: Option<Vec<Piece>>,
}

#[derive(Serialize)]
struct Operator<'a> {
    name: &'a str,
    domain: &'a str,
    opset: i64,
    count: usize,
    supported: bool,
}

impl Analyze {
    pub fn execute(&self) -> Result<Vec<String>> {
        let path = schwann::hub::resolve(&self.model, Purpose::Inference)?.path;
        let mut operators = Operators::default();
        for library in &self.operators {
            let failed = |problem| {
                anyhow!(
                    "cannot load operators from `{}`: {problem}",
                    library.display()
                )
            };
            schwann::plugin::load(library, &mut operators).map_err(failed)?;
        }
        let mut analysis = if schwann_artifact::is_artifact(&path) {
            schwann::load(
                &path,
                &self
                    .operators
                    .iter()
                    .fold(Options::new(), Options::operator_library),
            )?;
            terminal::note(
                "This is an artifact: it loads, and no longer holds its source's operators",
            );
            Analysis::default()
        } else if schwann_checkpoint::is_checkpoint(&path) {
            let failure = if schwann_architectures::is_encoder(&path) {
                schwann_architectures::import_encoder(&path).err()
            } else {
                schwann_architectures::import(&path, None).err()
            };
            let blockers = failure.iter().map(ToString::to_string).collect();
            terminal::note(
                "This is a checkpoint: it names an architecture, and holds no operators",
            );
            Analysis {
                blockers,
                ..Analysis::default()
            }
        } else if schwann_stablehlo::is_stablehlo(&path) {
            let blockers = schwann_stablehlo::import_file(&path)
                .err()
                .iter()
                .map(ToString::to_string)
                .collect();
            terminal::note(
                "This is StableHLO: its operations are not counted, and the first obstacle is named",
            );
            Analysis {
                blockers,
                ..Analysis::default()
            }
        } else {
            schwann_onnx::analyze(&path, &operators)?
        };
        let can_run = analysis.blockers.is_empty();
        if self.train && can_run {
            analysis.blockers = without_gradient(&path, &operators)?;
        }
        let pieces = |device: &String| {
            let options = self
                .operators
                .iter()
                .fold(Options::new().device(device), Options::operator_library);
            schwann::compile(&path, &options).map(|model| model.describe().pieces)
        };
        let pieces = self
            .device
            .as_ref()
            .filter(|_| can_run)
            .map(pieces)
            .transpose()?;
        let report = Report {
            pieces,
            ..Report::new(&analysis)
        };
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

/// What stops the training of a model that can run.
fn without_gradient(path: &Path, operators: &Operators) -> Result<Vec<String>> {
    let graph = if schwann_artifact::is_artifact(path) {
        schwann_artifact::read(path)?.definition.graph
    } else if schwann_checkpoint::is_checkpoint(path) {
        let built = TrainableModel::open(path, None).and_then(|trainee| trainee.graph(true));
        return Ok(built.err().iter().map(ToString::to_string).collect());
    } else if schwann_stablehlo::is_stablehlo(path) {
        schwann_stablehlo::import_file(path)?.graph
    } else {
        schwann_onnx::import(path, operators)?.graph
    };
    let obstacles = schwann_autodiff::obstacles(&graph, operators);
    Ok(obstacles
        .iter()
        .map(|own| format!("`{}` at `{}` has no gradient", own.operator, own.origin))
        .collect())
}

impl<'a> Report<'a> {
    fn new(analysis: &'a Analysis) -> Self {
        let operators = analysis.operators.iter().map(|operator| Operator {
            name: &operator.name,
            domain: &operator.domain,
            opset: operator.opset,
            count: operator.count,
            supported: operator.is_supported,
        });
        let operators: Vec<_> = operators.collect();
        let nodes = operators.iter().map(|operator| operator.count).sum();
        let supported_nodes = operators
            .iter()
            .filter(|op| op.supported)
            .map(|operator| operator.count)
            .sum();
        // Rounded down, so that only a wholly supported model shows 100.
        let permille = usize::checked_div(1000 * supported_nodes, nodes).unwrap_or(1000);
        let supported_percent = permille as f64 / 10.0;
        Self {
            operators,
            nodes,
            supported_nodes,
            supported_percent,
            blockers: &analysis.blockers,
            pieces: None,
        }
    }

    fn lines(&self) -> Vec<String> {
        use Align::{Left, Right};
        let heading = ["operator", "domain", "opset", "count", "supported"].map(String::from);
        let rows = self.operators.iter().map(
            |&Operator {
                 name,
                 domain,
                 opset,
                 count,
                 supported,
             }| {
                let verdict = if supported { "yes" } else { "no" };
                [
                    name.into(),
                    domain.into(),
                    opset.to_string(),
                    count.to_string(),
                    verdict.into(),
                ]
            },
        );
        let mut lines = table::columns(
            [Left, Left, Right, Right, Left],
            [heading].into_iter().chain(rows),
        );
        let share = format!(
            "{:.1}% ({} of {} nodes)",
            self.supported_percent, self.supported_nodes, self.nodes
        );
        let blockers = self
            .blockers
            .iter()
            .cloned()
            .chain(self.blockers.is_empty().then(|| "none".into()));
        lines.push(String::new());
        lines.extend(table::fields(
            [("supported", share)]
                .into_iter()
                .chain(blockers.map(|line| ("blockers", line))),
        ));
        lines.extend(
            self.pieces
                .iter()
                .flat_map(|pieces| [vec![String::new()], split(pieces)].concat()),
        );
        lines
    }
}

/// Only those of the CPU name their kernels, since those are what a GPU could not take.
fn split(pieces: &[Piece]) -> Vec<String> {
    use Align::{Left, Right};
    let rows = pieces.iter().zip(1..).map(|(piece, number): (_, usize)| {
        let kernels = piece
            .kernels
            .keys()
            .filter(|_| piece.device == "cpu")
            .map(|kernel| kernel.trim_start_matches("reference "));
        let steps = piece.kernels.values().sum::<usize>();
        let kernels = kernels.collect::<Vec<_>>().join(", ");
        [
            number.to_string(),
            piece.device.into(),
            steps.to_string(),
            piece.first_node.clone(),
            kernels,
        ]
    });
    let heading = ["piece", "device", "steps", "first node", "kernels"].map(String::from);
    table::columns(
        [Right, Left, Right, Left, Left],
        [heading].into_iter().chain(rows),
    )
}
