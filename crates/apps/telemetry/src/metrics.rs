//! A snapshot for Prometheus, which works out rates itself.

use std::fmt;

use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, NoLabelSet, text};
use prometheus_client::metrics::MetricType;
use prometheus_client::registry::Registry;
use schwann_runtime::counters::{Category, Live, Owner, Status};

use crate::Snapshot;

type Labels = Vec<(&'static str, String)>;

/// In the text form of OpenMetrics.
pub fn metrics(snapshot: Snapshot) -> String {
    let mut registry = Registry::with_prefix("schwann");
    let mut text = String::new();
    registry.register_collector(Box::new(Scrape(snapshot)));
    text::encode(&mut text, &registry).expect("a string takes any text");
    text
}

struct Scrape(Snapshot);

impl Collector for Scrape {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        use MetricType::{Counter, Gauge, Histogram};
        let Snapshot {
            census,
            usage,
            cores,
            memory,
            ..
        } = &self.0;
        let mut family = |name: &str, help: &str, kind: MetricType, values: Vec<(Labels, f64)>| {
            let mut family = encoder.encode_descriptor(name, help, None, kind)?;
            values.iter().try_for_each(|(labels, value)| match kind {
                Counter => family
                    .encode_family(labels)?
                    .encode_counter::<NoLabelSet, _, u64>(value, None),
                _ => family.encode_family(labels)?.encode_gauge(value),
            })
        };
        let with =
            |labels: Labels, name, value: &str| [labels, vec![(name, value.into())]].concat();
        let models = || census.live.iter();
        let totals = &census.totals;
        let processes = || {
            let owners = census.processes().map(|models| &models[0].owner);
            owners.filter_map(|owner| Some((of_process(owner), usage.get(&owner.key())?)))
        };

        let runs = models().flat_map(|model| {
            Status::NAMES.map(|(status, name)| {
                (
                    with(of_model(model), "status", name),
                    model.reading.runs[&status] as f64,
                )
            })
        });
        family(
            "model_runs",
            "Runs by how they ended",
            Counter,
            runs.collect(),
        )?;
        let flops = models().map(|model| (of_model(model), model.reading.flops as f64));
        family(
            "model_flops",
            "Arithmetic in matrix products",
            Counter,
            flops.collect(),
        )?;
        let bytes = models().flat_map(|model| {
            Category::NAMES.map(|(category, name)| {
                (
                    with(of_model(model), "category", name),
                    model.reading.memory[&category] as f64,
                )
            })
        });
        family(
            "model_memory_bytes",
            "Memory by category",
            Gauge,
            bytes.collect(),
        )?;
        let seconds = processes().map(|(labels, usage)| (labels, usage.cpu_seconds));
        family(
            "process_cpu_seconds",
            "CPU time of a process",
            Counter,
            seconds.collect(),
        )?;
        let resident = processes().map(|(labels, usage)| (labels, usage.resident_bytes as f64));
        family(
            "process_resident_bytes",
            "All memory of a process",
            Gauge,
            resident.collect(),
        )?;
        let busy = cores
            .iter()
            .map(|(core, time)| (vec![("core", core.to_string())], time.busy_seconds));
        family(
            "core_busy_seconds",
            "Time that any process used",
            Counter,
            busy.collect(),
        )?;
        let machine = [("total", memory.total_bytes), ("used", memory.used_bytes)];
        family(
            "machine_memory_bytes",
            "Memory of the machine",
            Gauge,
            machine
                .map(|(kind, bytes)| (vec![("kind", kind.into())], bytes as f64))
                .into(),
        )?;
        let all = Status::NAMES.map(|(status, name)| {
            (
                vec![("status", name.into())],
                totals.runs.get(&status).map_or(0.0, |&count| count as f64),
            )
        });
        family(
            "all_runs",
            "Runs of all models, also those that have gone",
            Counter,
            all.into(),
        )?;
        family(
            "all_flops",
            "Their arithmetic in matrix products",
            Counter,
            vec![(Vec::new(), totals.flops)],
        )?;
        family(
            "all_models",
            "Models that have been opened",
            Counter,
            vec![(Vec::new(), totals.models as f64)],
        )?;

        let mut family = encoder.encode_descriptor(
            "model_latency_seconds",
            "The time of a completed run",
            None,
            Histogram,
        )?;
        models().try_for_each(|model| {
            let labels = of_model(model);
            let latencies = &model.reading.latencies;
            let buckets: Vec<_> = latencies.octaves().chain([(f64::INFINITY, 0)]).collect();
            family
                .encode_family(&labels)?
                .encode_histogram::<NoLabelSet>(
                    latencies.seconds,
                    latencies.count(),
                    &buckets,
                    None,
                )
        })
    }
}

impl fmt::Debug for Scrape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.census.fmt(f)
    }
}

fn of_process(owner: &Owner) -> Labels {
    vec![("pid", owner.pid.to_string()), ("tag", owner.tag.clone())]
}

fn of_model(model: &Live) -> Labels {
    [
        of_process(&model.owner),
        vec![
            ("model", model.identity.name.clone()),
            ("id", model.id.clone()),
        ],
    ]
    .concat()
}
