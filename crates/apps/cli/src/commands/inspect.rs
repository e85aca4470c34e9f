//! `schwann inspect`.

use std::cmp::Reverse;

use anyhow::Result;
use clap::Args;
use schwann::{Description, Task};
use serde::Serialize;

use crate::arguments::ModelArguments;
use crate::{precision, running, table};

const EXAMPLES: &str = "\
Examples:
  schwann inspect model.schwann
  schwann inspect model.onnx --dim batch=1 --graph";

/// By the name of their commands.
const TASKS: [(Task, &str); 4] = [
    (Task::Generate, "generate"),
    (Task::Embed, "embed"),
    (Task::Classify, "classify"),
    (Task::Rerank, "rerank"),
];

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Inspect {
    #[command(flatten)]
    model: ModelArguments,
    /// Also show the graph after optimization
    #[arg(long)]
    graph: bool,
    /// Report as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    tasks: Vec<&'static str>,
    /// What those tasks take.
    reads: Option<&'static str>,
    #[serde(flatten)]
    description: Description,
    #[serde(skip_serializing_if = "Option::is_none")]
    graph: Option<String>,
}

impl Inspect {
    pub fn execute(&self) -> Result<Vec<String>> {
        let model = self.model.open()?;
        let tasks: Vec<_> = TASKS
            .into_iter()
            .filter(|&(task, _)| model.can(task))
            .map(|(_, name)| name)
            .collect();
        let reads = (!tasks.is_empty()).then(|| {
            if model.reads_images() {
                "images"
            } else {
                "text"
            }
        });
        let report = Report {
            tasks,
            reads,
            description: model.describe(),
            graph: self.graph.then(|| model.graph_text()),
        };
        if self.json {
            return table::json(&report);
        }
        let mut lines = summary(&report);
        if let Some(graph) = report.graph {
            lines.push(String::new());
            lines.extend(graph.lines().map(String::from));
        }
        Ok(lines)
    }
}

fn summary(report: &Report) -> Vec<String> {
    let model = &report.description;
    let mut kernels: Vec<_> = model.kernels.iter().collect();
    kernels.sort_by_key(|&(_, steps)| Reverse(steps));

    let mut fields = Vec::from_iter(
        report
            .reads
            .map(|reads| ("tasks", format!("{} ({reads})", report.tasks.join(", ")))),
    );
    fields.extend(
        model
            .inputs
            .iter()
            .map(|input| ("inputs", input.to_string())),
    );
    fields.extend(
        model
            .outputs
            .iter()
            .map(|output| ("outputs", output.to_string())),
    );
    fields.extend(
        model
            .dims
            .iter()
            .map(|(name, [lowest, highest])| ("dims", format!("{name}={lowest}..{highest}"))),
    );
    fields.push((
        "weights",
        format!(
            "{} parameters, {}",
            model.parameters,
            table::bytes(model.weight_bytes as u64)
        ),
    ));
    fields.extend(precision::fields(&model.precision));
    fields.extend(model.artifact.iter().map(|file| {
        (
            "artifact",
            format!(
                "format {}, written by schwann {} for {}",
                file.format, file.release, file.target
            ),
        )
    }));
    fields.extend([
        ("device", model.device.clone()),
        ("isa", model.isa.clone()),
        ("threads", model.threads.to_string()),
    ]);
    fields.extend(running::fields(model));
    fields.extend(
        kernels
            .iter()
            .map(|(kernel, steps)| ("kernels", format!("{steps} x {kernel}"))),
    );
    table::fields(fields)
}
