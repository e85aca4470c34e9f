//! The layout of a model's file: atomic counters that processes share, followed by JSON that never
//! changes.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use memmap2::MmapRaw;

use super::latency::BUCKETS;
use super::{CounterValues, Latencies, MemoryCategory, RunStatus};

/// The start of the file. It has room for more statuses and categories. Other releases read it too,
/// so any other change to the layout needs a new file extension.
#[repr(C)]
pub struct SharedCounters {
    pub runs: [AtomicU64; 16],
    pub memory: [AtomicU64; 16],
    pub flops: AtomicU64,
    pub nanoseconds: AtomicU64,
    pub latencies: [AtomicU64; BUCKETS],
}

/// A model's file, mapped for reading and writing.
pub struct MappedCounters(MmapRaw);

impl MappedCounters {
    pub fn new(file: &File) -> io::Result<Self> {
        let mapping = MmapRaw::map_raw(file)?;
        if mapping.len() < size_of::<SharedCounters>() {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok(Self(mapping))
    }

    pub fn counters(&self) -> &SharedCounters {
        // SAFETY: the mapping is long enough and starts on a page, any bytes are valid atomics, and
        // no file is ever truncated.
        unsafe { &*self.0.as_ptr().cast() }
    }

    /// The JSON after the counters. It is read through the mapping because on Windows the model's
    /// lock makes `read` fail.
    pub fn json(&self) -> &[u8] {
        let start = size_of::<SharedCounters>();
        // SAFETY: the range lies within the mapping, and is written only before the file gets its
        // name.
        unsafe { std::slice::from_raw_parts(self.0.as_ptr().add(start), self.0.len() - start) }
    }
}

impl SharedCounters {
    pub fn read(&self) -> CounterValues {
        let counts = self.latencies.iter().map(|count| count.load(Relaxed));
        CounterValues {
            runs: RunStatus::NAMES
                .map(|(status, _)| (status, self.runs[status as usize].load(Relaxed)))
                .into(),
            flops: self.flops.load(Relaxed),
            latencies: Latencies {
                counts: counts.collect(),
                seconds: self.nanoseconds.load(Relaxed) as f64 / 1e9,
            },
            memory: MemoryCategory::NAMES
                .map(|(category, _)| (category, self.memory[category as usize].load(Relaxed)))
                .into(),
        }
    }
}
