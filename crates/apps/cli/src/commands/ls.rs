//! `schwann ls`.

use anyhow::Result;
use clap::Args;
use schwann_cpu::Isa;
use schwann_runtime::counters::{Owner, Status, Totals};
use schwann_runtime::topology::Cores;
use schwann_telemetry::{ModelState, Node, ProcessReport, Snapshot, cpu_name, nodes};
use schwann_wgpu::Adapter;
use serde::Serialize;

use crate::table::{self, Align};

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

#[derive(Serialize)]
pub struct Report {
    cpu: String,
    /// The best last.
    instruction_sets: Vec<&'static str>,
    nodes: Vec<Node>,
    gpus: Vec<Adapter>,
    claims: Vec<Claim>,
    processes: Vec<Process>,
    totals: Totals,
}

#[derive(Serialize)]
struct Claim {
    /// 0 for a process of another container.
    pid: u32,
    cores: String,
}

/// Without rates, which one look cannot give.
#[derive(Serialize)]
struct Process {
    #[serde(flatten)]
    owner: Owner,
    resident_bytes: Option<u64>,
    models: Vec<ModelState>,
}

impl Ls {
    pub fn execute(&self) -> Result<Vec<String>> {
        let report = Report::take()?;
        if self.json {
            table::json(&report)
        } else {
            Ok(report.lines())
        }
    }
}

impl Report {
    pub fn take() -> Result<Self> {
        let now = Snapshot::take()?;
        let schwann_telemetry::Report {
            mut cores,
            processes,
            totals,
            ..
        } = schwann_telemetry::Report::new(&now, &now);
        cores.sort_by_key(|core| core.claimed_by);
        let claims = cores
            .chunk_by(|a, b| a.claimed_by == b.claimed_by)
            .filter_map(|held| {
                Some(Claim {
                    pid: held[0].claimed_by?,
                    cores: Cores::from_iter(held.iter().map(|core| core.core)).to_string(),
                })
            });
        let instruction_sets = Isa::available()
            .into_iter()
            .map(|isa| isa.target().name())
            .collect();
        let process = |ProcessReport {
                           owner,
                           resident_bytes,
                           models,
                           ..
                       }| Process {
            owner,
            resident_bytes,
            models: models.into_iter().map(|model| model.state).collect(),
        };
        let processes = processes.into_iter().map(process).collect();
        Ok(Self {
            cpu: cpu_name(),
            instruction_sets,
            nodes: nodes(),
            gpus: schwann_wgpu::adapters(),
            claims: claims.collect(),
            processes,
            totals,
        })
    }

    fn lines(&self) -> Vec<String> {
        use Align::{Left, Right};
        let runs = self.totals.runs.values().sum::<u64>();
        let completed = self.totals.runs.get(&Status::Completed).unwrap_or(&0);
        let claims = self.claims.iter().map(|claim| {
            (
                "claims",
                format!("process {} holds {}", claim.pid, claim.cores),
            )
        });
        let totals = format!(
            "{}, {}, {} failed",
            table::count(self.totals.models as usize, "model"),
            table::count(runs as usize, "run"),
            runs - completed
        );
        let facts = [
            ("cpu", self.cpu.clone()),
            ("isa", self.instruction_sets.join(", ")),
        ];
        let facts = table::fields(facts.into_iter().chain(claims).chain([("so far", totals)]));

        let nodes = self.nodes.iter().map(
            |Node {
                 node,
                 cores,
                 physical_cores,
                 memory,
             }| {
                [
                    node.to_string(),
                    cores.clone(),
                    physical_cores.to_string(),
                    table::bytes(memory.total_bytes),
                    table::bytes(memory.used_bytes),
                ]
            },
        );
        let heading = ["NUMA node", "cores", "physical", "memory", "used"].map(String::from);
        let nodes = table::columns(
            [Left, Left, Right, Right, Right],
            [heading].into_iter().chain(nodes),
        );

        let gpus = self.gpus.iter().map(
            |Adapter {
                 index,
                 name,
                 kind,
                 api,
                 driver,
                 tensor_cores,
             }| {
                [
                    &*format!("gpu:{index}"),
                    kind,
                    api,
                    if *tensor_cores { "yes" } else { "no" },
                    name,
                    driver,
                ]
                .map(String::from)
            },
        );
        let heading = ["device", "kind", "api", "tensor cores", "name", "driver"].map(String::from);
        let gpus = if self.gpus.is_empty() {
            vec!["No GPU has a Vulkan, Metal or DirectX 12 driver.".into()]
        } else {
            table::columns([Left; 6], [heading].into_iter().chain(gpus))
        };

        let models = self.processes.iter().flat_map(|process| {
            process
                .models
                .iter()
                .map(move |model| (&process.owner, model))
        });
        let models = models.map(|(owner, model)| {
            let [completed, failed] = model.outcomes();
            let identity = &model.identity;
            [
                owner.pid.to_string(),
                if owner.tag.is_empty() {
                    &owner.command
                } else {
                    &owner.tag
                }
                .clone(),
                if identity.cores.is_empty() {
                    "any"
                } else {
                    &identity.cores
                }
                .into(),
                identity.threads.to_string(),
                table::bytes(model.memory_bytes.values().sum()),
                completed.to_string(),
                failed.to_string(),
                identity.precision.clone(),
                identity.name.clone(),
            ]
        });
        let heading = [
            "pid",
            "process",
            "cores",
            "threads",
            "memory",
            "runs",
            "failed",
            "precision",
            "model",
        ]
        .map(String::from);
        let models = if self.processes.is_empty() {
            vec!["No process of this user has a model open.".into()]
        } else {
            table::columns(
                [Right, Left, Left, Right, Right, Right, Right, Left, Left],
                [heading].into_iter().chain(models),
            )
        };
        [facts, nodes, gpus, models].join(&String::new())
    }
}
