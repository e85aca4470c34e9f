//! Chrome's trace format, which Perfetto opens. Each model is a process, and each thread of its
//! runs a thread.

use std::collections::BTreeSet;

use crate::RunProfile;
use serde_json::json;

/// Runs that overlap in time get lanes of threads of their own.
const LANE: usize = 10_000;

pub(super) fn of(runs: &[RunProfile]) -> String {
    let mut runs: Vec<_> = runs.iter().filter(|run| !run.steps.is_empty()).collect();
    runs.sort_by(|a, b| a.steps[0].start.total_cmp(&b.steps[0].start));
    let mut events = Vec::new();
    let mut tracks = BTreeSet::new();
    // For each model, when each of its lanes is free again.
    let mut models: Vec<(&str, Vec<f64>)> = Vec::new();
    for run in runs {
        let model = models
            .iter()
            .position(|(name, _)| *name == run.model)
            .unwrap_or_else(|| {
                models.push((&run.model, Vec::new()));
                models.len() - 1
            });
        let lanes = &mut models[model].1;
        let pid = model + 1;
        let start = run.steps[0].start;
        let lane = lanes
            .iter()
            .position(|&free| free <= start)
            .unwrap_or_else(|| {
                lanes.push(0.0);
                lanes.len() - 1
            });
        lanes[lane] = run
            .steps
            .iter()
            .map(|step| step.start + step.seconds)
            .fold(start, f64::max);
        let mut slice = |track: usize, name: &str, [from, to]: [f64; 2], arguments| {
            let tid = lane * LANE + track + 1;
            let [from, to] = [from, to].map(|seconds| (seconds * 1e9).round() / 1e3);
            tracks.insert((pid, tid, lane, track));
            events.push(json!({"ph": "X", "pid": pid, "tid": tid, "name": name, "ts": from, "dur": to - from, "args": arguments}));
        };
        slice(
            0,
            run.phase,
            [start, lanes[lane]],
            json!({"precision": run.precision, "isa": run.isa}),
        );
        for step in &run.steps {
            let arguments = json!({"nodes": step.nodes, "shape": step.shape, "flops": step.flops, "bytes": step.bytes, "stage": step.stage});
            for &(thread, span) in step.spans.iter() {
                slice(thread + 1, &step.kernel, span, arguments.clone());
            }
        }
    }
    let named = |kind: &str, pid: usize, tid: usize, name: &str| json!({"ph": "M", "name": kind, "pid": pid, "tid": tid, "args": {"name": name}});
    events.extend(
        models
            .iter()
            .zip(1..)
            .map(|((name, _), pid)| named("process_name", pid, 0, name)),
    );
    events.extend(tracks.into_iter().map(|(pid, tid, lane, track)| {
        let name = track
            .checked_sub(1)
            .map_or("runs".into(), |thread| format!("thread {thread}"));
        named(
            "thread_name",
            pid,
            tid,
            &if lane == 0 {
                name
            } else {
                format!("{name}, lane {lane}")
            },
        )
    }));
    json!({"traceEvents": events, "displayTimeUnit": "ns"}).to_string()
}
