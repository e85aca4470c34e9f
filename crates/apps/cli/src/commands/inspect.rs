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

/// Each task with the name of its command.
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
struct ModelSummary {
    tasks: Vec<&'static str>,
    /// What the tasks take: `text` or `images`.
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
        let report = ModelSummary {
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

fn summary(report: &ModelSummary) -> Vec<String> {
    let model = &report.description;
    let mut fields = Vec::new();
    if let Some(reads) = report.reads {
        fields.push(("tasks", format!("{} ({reads})", report.tasks.join(", "))));
    }
    for input in &model.inputs {
        fields.push(("inputs", input.to_string()));
    }
    for output in &model.outputs {
        fields.push(("outputs", output.to_string()));
    }
    for (name, [lowest, highest]) in &model.dims {
        fields.push(("dims", format!("{name}={lowest}..{highest}")));
    }
    let size = table::bytes(model.weight_bytes as u64);
    let weights = format!("{} parameters, {size}", model.parameters);
    fields.push(("weights", weights));
    fields.extend(precision::fields(&model.precision));
    if let Some(file) = &model.artifact {
        let origin = format!(
            "format {}, written by schwann {} for {}",
            file.format, file.release, file.target
        );
        fields.push(("artifact", origin));
    }
    fields.push(("device", model.device.clone()));
    fields.push(("isa", model.isa.clone()));
    fields.push(("threads", model.threads.to_string()));
    fields.extend(running::fields(model));
    let mut kernels: Vec<_> = model.kernels.iter().collect();
    kernels.sort_by_key(|&(_, steps)| Reverse(steps));
    for (kernel, steps) in kernels {
        fields.push(("kernels", format!("{steps} x {kernel}")));
    }
    table::fields(fields)
}
