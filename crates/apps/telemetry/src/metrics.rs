//! A snapshot for Prometheus, which works out rates itself.

use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet, text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;
use schwann::system::{MemoryCategory, ModelCounters, ProcessInfo, RunStatus};

use crate::Snapshot;

type Labels = Vec<(&'static str, String)>;

/// The counters of `snapshot`, in the text format of OpenMetrics.
pub fn metrics(snapshot: Snapshot) -> String {
    let mut registry = Registry::with_prefix("schwann");
    registry.register_collector(Box::new(Scrape(snapshot)));
    let mut text = String::new();
    text::encode(&mut text, &registry).expect("a string takes any text");
    text
}

#[derive(Debug)]
struct Scrape(Snapshot);

impl Collector for Scrape {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let snapshot = &self.0;
        let families = model_families(snapshot)
            .into_iter()
            .chain(process_families(snapshot))
            .chain(machine_families(snapshot))
            .chain(card_families(snapshot))
            .chain(total_families(snapshot));
        for family in families {
            family.encode(&mut encoder)?;
        }
        encode_latencies(snapshot, &mut encoder)
    }
}

/// A counter or a gauge, with a value for each set of labels.
struct Family {
    name: &'static str,
    help: &'static str,
    kind: MetricType,
    samples: Vec<(Labels, f64)>,
}

impl Family {
    fn counter(name: &'static str, help: &'static str) -> Self {
        Self {
            name,
            help,
            kind: MetricType::Counter,
            samples: Vec::new(),
        }
    }

    fn gauge(name: &'static str, help: &'static str) -> Self {
        Self {
            kind: MetricType::Gauge,
            ..Self::counter(name, help)
        }
    }

    fn add(&mut self, labels: Labels, value: f64) {
        self.samples.push((labels, value));
    }

    fn encode(&self, encoder: &mut DescriptorEncoder) -> fmt::Result {
        let mut family = encoder.encode_descriptor(self.name, self.help, None, self.kind)?;
        for (labels, value) in &self.samples {
            let mut sample = family.encode_family(labels)?;
            match self.kind {
                MetricType::Counter => sample.encode_counter::<NoLabelSet, _, u64>(value, None)?,
                _ => sample.encode_gauge(value)?,
            }
        }
        Ok(())
    }
}

fn model_families(snapshot: &Snapshot) -> [Family; 3] {
    let mut runs = Family::counter("model_runs", "Runs by how they ended");
    let mut flops = Family::counter("model_flops", "Arithmetic in matmuls");
    let mut memory = Family::gauge("model_memory_bytes", "Memory by category");
    for model in &snapshot.counters.live {
        let values = &model.values;
        for (status, name) in RunStatus::NAMES {
            let labels = with_label(model_labels(model), "status", name);
            runs.add(labels, values.runs[&status] as f64);
        }
        flops.add(model_labels(model), values.flops as f64);
        for (category, name) in MemoryCategory::NAMES {
            let labels = with_label(model_labels(model), "category", name);
            memory.add(labels, values.memory[&category] as f64);
        }
    }
    [runs, flops, memory]
}

fn process_families(snapshot: &Snapshot) -> [Family; 2] {
    let mut cpu = Family::counter("process_cpu_seconds", "CPU time of a process");
    let mut resident = Family::gauge("process_resident_bytes", "Resident memory of a process");
    for (process, usage) in &snapshot.processes {
        cpu.add(process_labels(process), usage.cpu_seconds);
        resident.add(process_labels(process), usage.resident_bytes as f64);
    }
    [cpu, resident]
}

fn machine_families(snapshot: &Snapshot) -> [Family; 2] {
    let mut busy = Family::counter("core_busy_seconds", "Time that any process used a core");
    for (core, time) in &snapshot.cores {
        busy.add(vec![("core", core.to_string())], time.busy_seconds);
    }
    let mut memory = Family::gauge("machine_memory_bytes", "Memory of the machine");
    for (kind, bytes) in [
        ("total", snapshot.memory.total_bytes),
        ("used", snapshot.memory.used_bytes),
    ] {
        memory.add(vec![("kind", kind.into())], bytes as f64);
    }
    [busy, memory]
}

fn card_families(snapshot: &Snapshot) -> [Family; 2] {
    let mut busy = Family::gauge(
        "gpu_utilization",
        "Share of the time that a card ran kernels",
    );
    let mut memory = Family::gauge("gpu_memory_bytes", "Memory of a card");
    for card in &snapshot.cuda_cards {
        let labels = vec![("device", format!("cuda:{}", card.index))];
        for (kind, bytes) in [("total", Some(card.total_bytes)), ("used", card.used_bytes)] {
            if let Some(bytes) = bytes {
                memory.add(with_label(labels.clone(), "kind", kind), bytes as f64);
            }
        }
        if let Some(utilization) = card.utilization {
            busy.add(labels, utilization);
        }
    }
    [busy, memory]
}

fn total_families(snapshot: &Snapshot) -> [Family; 3] {
    let totals = &snapshot.counters.totals;
    let mut runs = Family::counter("all_runs", "Runs of all models, including closed ones");
    for (status, name) in RunStatus::NAMES {
        let count = totals.runs.get(&status).copied().unwrap_or(0);
        runs.add(vec![("status", name.into())], count as f64);
    }
    let mut flops = Family::counter("all_flops", "Arithmetic in matmuls of all models");
    flops.add(Labels::new(), totals.flops);
    let mut models = Family::counter("all_models", "Models that have been opened");
    models.add(Labels::new(), totals.models as f64);
    [runs, flops, models]
}

fn encode_latencies(snapshot: &Snapshot, encoder: &mut DescriptorEncoder) -> fmt::Result {
    let mut family = encoder.encode_descriptor(
        "model_latency_seconds",
        "The time of a completed run",
        None,
        MetricType::Histogram,
    )?;
    for model in &snapshot.counters.live {
        let latencies = &model.values.latencies;
        let buckets: Vec<_> = latencies.octaves().chain([(f64::INFINITY, 0)]).collect();
        let labels = model_labels(model);
        let mut sample = family.encode_family(&labels)?;
        let count = latencies.count();
        sample.encode_histogram::<NoLabelSet>(latencies.seconds, count, &buckets, None)?;
    }
    Ok(())
}

fn process_labels(process: &ProcessInfo) -> Labels {
    vec![
        ("pid", process.pid.to_string()),
        ("tag", process.tag.clone()),
    ]
}

fn model_labels(model: &ModelCounters) -> Labels {
    let mut labels = process_labels(&model.process);
    labels.push(("model", model.info.name.clone()));
    labels.push(("id", model.id.clone()));
    labels
}

fn with_label(mut labels: Labels, name: &'static str, value: &str) -> Labels {
    labels.push((name, value.into()));
    labels
}
