//! The process that has opened a model, and what Linux tells of it.

use std::{env, fs, process};

use rustix::param::{clock_ticks_per_second, page_size};
use serde::{Deserialize, Serialize};

/// The places of numbers in `/proc/PID/stat`, counting from 1 as its manual does.
const USER_TICKS: usize = 14;
const SYSTEM_TICKS: usize = 15;
const START_TICKS: usize = 22;
const RESIDENT_PAGES: usize = 24;

/// A process, as it was when it opened a model.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub struct Owner {
    /// Its id.
    pub pid: u32,
    /// When it began, in clock ticks since the machine did.
    pub start_ticks: u64,
    /// The name of its program. Arguments may hold secrets.
    pub command: String,
    /// `SCHWANN_PROCESS_TAG`, if it is set.
    pub tag: String,
    /// Its release of schwann.
    pub version: String,
}

/// What a process takes of the machine.
#[derive(Clone, Copy, Debug)]
pub struct ResourceUsage {
    /// Since it began.
    pub cpu_seconds: f64,
    /// All of its memory.
    pub resident_bytes: u64,
}

impl Owner {
    pub(crate) fn this_process() -> Self {
        Self {
            pid: process::id(),
            start_ticks: number(&text("/proc/self/stat"), START_TICKS).unwrap_or(0),
            command: text("/proc/self/comm").trim_end().into(),
            tag: env::var("SCHWANN_PROCESS_TAG").unwrap_or_default(),
            version: env!("CARGO_PKG_VERSION").into(),
        }
    }

    /// What tells it from others. A process can change its name and its tag, and one of another
    /// container can have its id.
    pub fn key(&self) -> (u32, u64) {
        (self.pid, self.start_ticks)
    }

    /// Absent if its id means another process here, or none.
    pub fn usage(&self) -> Option<ResourceUsage> {
        let line = text(&format!("/proc/{}/stat", self.pid));
        let ticks = number(&line, USER_TICKS)? + number(&line, SYSTEM_TICKS)?;
        (number(&line, START_TICKS)? == self.start_ticks).then_some(ResourceUsage {
            cpu_seconds: ticks as f64 / clock_ticks_per_second() as f64,
            resident_bytes: number(&line, RESIDENT_PAGES)? * page_size() as u64,
        })
    }
}

/// Linux cuts a name after 15 bytes, even within a letter.
fn text(path: &str) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into()
}

fn number(line: &str, place: usize) -> Option<u64> {
    // The second is the name, which may hold spaces and brackets.
    line.rsplit_once(") ")?
        .1
        .split_whitespace()
        .nth(place - 3)?
        .parse()
        .ok()
}
