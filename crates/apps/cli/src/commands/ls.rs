//! `schwann ls`.

use anyhow::Result;
use clap::Args;
use schwann::system::{self, CoreClaim, Gpu, NumaNode, ProcessInfo, RunStatus, Totals};
use schwann_telemetry::{ModelState, Snapshot};
use serde::Serialize;

use crate::table::Align::{Left, Right};
use crate::table::{self, Table};
use crate::top::{NO_MODELS, cores_of, process_name};

const EXAMPLES: &str = "\
Examples:
  schwann ls
  schwann ls --json";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Ls {
    /// Report as JSON
    #[arg(long)]
    json: bool,
}

/// The machine's hardware, and the models that are open on it.
#[derive(Serialize)]
pub struct Inventory {
    cpu: String,
    /// The best last.
    instruction_sets: Vec<&'static str>,
    nodes: Vec<NumaNode>,
    gpus: Vec<Gpu>,
    claims: Vec<CoreClaim>,
    processes: Vec<Process>,
    totals: Totals,
}

/// A process without its rates, which one snapshot cannot give.
#[derive(Serialize)]
struct Process {
    #[serde(flatten)]
    info: ProcessInfo,
    resident_bytes: Option<u64>,
    models: Vec<ModelState>,
}

impl Ls {
    pub fn execute(&self) -> Result<Vec<String>> {
        let inventory = Inventory::take()?;
        if self.json {
            return table::json(&inventory);
        }
        Ok(table::paragraphs([
            inventory.summary(),
            inventory.node_table(),
            inventory.gpu_table(),
            inventory.model_table(),
        ]))
    }
}

impl Inventory {
    pub fn take() -> Result<Self> {
        let now = Snapshot::take()?;
        let report = schwann_telemetry::Report::new(&now, &now);
        let processes = report.processes.into_iter().map(|process| Process {
            info: process.info,
            resident_bytes: process.resident_bytes,
            models: process
                .models
                .into_iter()
                .map(|model| model.state)
                .collect(),
        });
        Ok(Self {
            cpu: system::cpu_name(),
            instruction_sets: system::instruction_sets(),
            nodes: system::numa_nodes(),
            gpus: system::gpus(),
            claims: system::core_claims(),
            processes: processes.collect(),
            totals: report.totals,
        })
    }

    fn summary(&self) -> Vec<String> {
        let mut fields = vec![
            ("cpu", self.cpu.clone()),
            ("isa", self.instruction_sets.join(", ")),
        ];
        for claim in &self.claims {
            let cores = system::core_list(&claim.cores);
            fields.push(("claims", format!("process {} holds {cores}", claim.pid)));
        }
        let runs = self.totals.runs.values().sum::<u64>();
        let completed = self.totals.runs.get(&RunStatus::Completed).unwrap_or(&0);
        let totals = format!(
            "{}, {}, {} failed",
            table::count(self.totals.models as usize, "model"),
            table::count(runs as usize, "run"),
            runs - completed
        );
        fields.push(("so far", totals));
        table::fields(fields)
    }

    fn node_table(&self) -> Vec<String> {
        let mut table = Table::new([
            ("NUMA node", Left),
            ("cores", Left),
            ("physical", Right),
            ("memory", Right),
            ("used", Right),
        ]);
        for node in &self.nodes {
            table.push([
                node.node.to_string(),
                node.cores.clone(),
                node.physical_cores.to_string(),
                table::bytes(node.memory.total_bytes),
                table::bytes(node.memory.used_bytes),
            ]);
        }
        table.lines()
    }

    fn gpu_table(&self) -> Vec<String> {
        if self.gpus.is_empty() {
            return vec!["No GPU has a Vulkan, Metal or DirectX 12 driver.".into()];
        }
        let headings = ["device", "kind", "api", "tensor cores", "name", "driver"];
        let mut table = Table::new(headings.map(|heading| (heading, Left)));
        for gpu in &self.gpus {
            table.push([
                format!("gpu:{}", gpu.index),
                gpu.kind.into(),
                gpu.api.into(),
                table::yes_or_no(gpu.tensor_cores),
                gpu.name.clone(),
                gpu.driver.clone(),
            ]);
        }
        table.lines()
    }

    fn model_table(&self) -> Vec<String> {
        if self.processes.is_empty() {
            return vec![NO_MODELS.into()];
        }
        let mut table = Table::new([
            ("pid", Right),
            ("process", Left),
            ("cores", Left),
            ("threads", Right),
            ("memory", Right),
            ("runs", Right),
            ("failed", Right),
            ("precision", Left),
            ("model", Left),
        ]);
        for process in &self.processes {
            for model in &process.models {
                table.push([
                    process.info.pid.to_string(),
                    process_name(&process.info).into(),
                    cores_of(model).into(),
                    model.info.threads.to_string(),
                    table::bytes(model.total_bytes()),
                    model.completed_runs().to_string(),
                    model.failed_runs().to_string(),
                    model.info.precision.clone(),
                    model.info.name.clone(),
                ]);
            }
        }
        table.lines()
    }
}
