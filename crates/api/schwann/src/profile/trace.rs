//! Chrome's trace format, which Perfetto opens. Each model is a process, with a track for its runs
//! and one for each thread. Runs that overlap in time get *lanes*, which are sets of such tracks.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::RunProfile;

/// The distance between the thread ids of two lanes.
const TRACKS_PER_LANE: usize = 10_000;

pub(super) fn render(runs: &[RunProfile]) -> String {
    let mut runs: Vec<_> = runs.iter().filter(|run| !run.steps.is_empty()).collect();
    runs.sort_by(|a, b| a.steps[0].start.total_cmp(&b.steps[0].start));
    let mut trace = Trace::default();
    for run in runs {
        trace.add_run(run);
    }
    trace.finish()
}

#[derive(Default)]
struct Trace<'a> {
    processes: Vec<Process<'a>>,
    tracks: BTreeSet<Track>,
    events: Vec<Value>,
}

struct Process<'a> {
    model: &'a str,
    /// When the latest run of each lane ends.
    lane_ends: Vec<f64>,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Track {
    pid: usize,
    lane: usize,
    /// `None` for the track that shows whole runs.
    thread: Option<usize>,
}

impl<'a> Trace<'a> {
    /// Runs must be added in the order in which they began.
    fn add_run(&mut self, run: &'a RunProfile) {
        let start = run.steps[0].start;
        let step_ends = run.steps.iter().map(|step| step.start + step.seconds);
        let end = step_ends.fold(start, f64::max);
        let process = self.process_of(&run.model);
        let track = Track {
            pid: process + 1,
            lane: self.processes[process].occupy_lane(start, end),
            thread: None,
        };
        let arguments = json!({"precision": run.precision, "isa": run.isa});
        self.add_slice(track, run.phase, start, end, &arguments);
        for step in &run.steps {
            let mut arguments = json!({
                "nodes": step.nodes,
                "shape": step.shape,
                "flops": step.flops,
                "bytes": step.bytes,
                "stage": step.stage,
                "overlaps": step.overlaps,
                "chunks": step.chunks,
            });
            for &(thread, [start, end]) in &step.spans {
                let thread = Some(thread);
                let track = Track { thread, ..track };
                self.add_slice(track, &step.kernel, start, end, &arguments);
                // Once is enough, and with many threads they would fill the file.
                arguments["chunks"] = Value::Null;
            }
        }
    }

    fn process_of(&mut self, model: &'a str) -> usize {
        if let Some(index) = self.processes.iter().position(|own| own.model == model) {
            return index;
        }
        let lane_ends = Vec::new();
        self.processes.push(Process { model, lane_ends });
        self.processes.len() - 1
    }

    fn add_slice(&mut self, track: Track, name: &str, start: f64, end: f64, arguments: &Value) {
        let microseconds = |seconds: f64| (seconds * 1e9).round() / 1e3;
        self.tracks.insert(track);
        self.events.push(json!({
            "ph": "X",
            "pid": track.pid,
            "tid": track.tid(),
            "name": name,
            "ts": microseconds(start),
            "dur": microseconds(end) - microseconds(start),
            "args": arguments,
        }));
    }

    fn finish(self) -> String {
        let mut events = self.events;
        for (process, pid) in self.processes.iter().zip(1..) {
            events.push(metadata("process_name", pid, 0, process.model));
        }
        for track in self.tracks {
            events.push(metadata(
                "thread_name",
                track.pid,
                track.tid(),
                &track.name(),
            ));
        }
        json!({"traceEvents": events, "displayTimeUnit": "ns"}).to_string()
    }
}

fn metadata(kind: &str, pid: usize, tid: usize, name: &str) -> Value {
    json!({"ph": "M", "name": kind, "pid": pid, "tid": tid, "args": {"name": name}})
}

impl Process<'_> {
    /// Takes the first lane that is free at `start`, until `end`.
    fn occupy_lane(&mut self, start: f64, end: f64) -> usize {
        if let Some(lane) = self.lane_ends.iter().position(|&free| free <= start) {
            self.lane_ends[lane] = end;
            return lane;
        }
        self.lane_ends.push(end);
        self.lane_ends.len() - 1
    }
}

impl Track {
    fn tid(self) -> usize {
        self.lane * TRACKS_PER_LANE + self.thread.map_or(1, |thread| thread + 2)
    }

    fn name(self) -> String {
        let mut name = match self.thread {
            Some(thread) => format!("thread {thread}"),
            None => "runs".into(),
        };
        if self.lane > 0 {
            name += &format!(", lane {}", self.lane);
        }
        name
    }
}
