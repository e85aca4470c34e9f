//! Processes, as `/proc` describes them.

use std::fs;
use std::path::PathBuf;

use rustix::param::{clock_ticks_per_second, page_size};

use super::{Process, ProcessStats};

// The fields of `/proc/PID/stat`, numbered from 1 as in proc(5).
const USER_TICKS: usize = 14;
const SYSTEM_TICKS: usize = 15;
const START_TICKS: usize = 22;
const RESIDENT_PAGES: usize = 24;

pub fn name(process: Process) -> Option<String> {
    Some(read(process, "comm")?.trim_end().into())
}

pub fn stats(process: Process) -> Option<ProcessStats> {
    let line = read(process, "stat")?;
    // Field 2 is the name in parentheses, and may itself hold spaces and parentheses.
    let (_, from_third) = line.rsplit_once(") ")?;
    let fields: Vec<&str> = from_third.split_whitespace().collect();
    let field = |number: usize| fields.get(number - 3)?.parse::<u64>().ok();
    let cpu_ticks = field(USER_TICKS)? + field(SYSTEM_TICKS)?;
    Some(ProcessStats {
        start_time: field(START_TICKS)?,
        cpu_seconds: cpu_ticks as f64 / clock_ticks_per_second() as f64,
        resident_bytes: field(RESIDENT_PAGES)? * page_size() as u64,
    })
}

pub fn parent_executable() -> Option<PathBuf> {
    let parent = std::os::unix::process::parent_id();
    fs::read_link(format!("/proc/{parent}/exe")).ok()
}

fn read(process: Process, file: &str) -> Option<String> {
    let path = match process {
        Process::Current => format!("/proc/self/{file}"),
        Process::Id(pid) => format!("/proc/{pid}/{file}"),
    };
    // Linux cuts a name after 15 bytes, even within a UTF-8 character.
    Some(String::from_utf8_lossy(&fs::read(path).ok()?).into())
}
