//! `schwann ls`.

use anyhow::Result;
use clap::Args;
use schwann::system::{self, CoreClaim, CudaCard, Gpu, NumaNode, ProcessInfo, RunStatus, Totals};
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
    cuda_cards: Vec<CudaCard>,
    cuda_obstacle: Option<String>,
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
        let parts = [
            inventory.summary(),
            inventory.node_table(),
            inventory.cuda_table(),
            inventory.gpu_table(),
            inventory.model_table(),
        ];
        let parts = parts.into_iter().filter(|part| !part.is_empty());
        Ok(table::paragraphs(parts))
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
            cuda_cards: report.cuda_cards,
            cuda_obstacle: system::cuda_obstacle(),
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

    /// It is empty on a machine without NVIDIA's driver.
    fn cuda_table(&self) -> Vec<String> {
        let mut table = Table::new([
            ("device", Left),
            ("capability", Left),
            ("memory", Right),
            ("used", Right),
            ("busy", Right),
            ("name", Left),
        ]);
        for card in &self.cuda_cards {
            let (major, minor) = card.capability;
            let busy = card.utilization.map(|share| share * 100.0);
            table.push([
                format!("cuda:{}", card.index),
                format!("{major}.{minor}"),
                table::bytes(card.total_bytes),
                card.used_bytes.map_or("-".into(), table::bytes),
                busy.map_or("-".into(), |percent| format!("{percent:.0}%")),
                card.name.clone(),
            ]);
        }
        let mut lines = Vec::new();
        if !self.cuda_cards.is_empty() {
            lines = table.lines();
        }
        if let Some(obstacle) = &self.cuda_obstacle {
            lines.push(format!("CUDA cannot be used: {obstacle}."));
        }
        lines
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
            ("device", Left),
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
                    model.device().into(),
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
