//! The start of a model's file, as numbers that processes share. JSON follows it.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::Deref;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use memmap2::{MmapOptions, MmapRaw};

use crate::counters::latency::BUCKETS;
use crate::counters::{Category, Latencies, Reading, Status};

/// There is room for more statuses and categories. Any other change needs another extension for the
/// files.
#[repr(C)]
pub struct Cells {
    pub runs: [AtomicU64; 16],
    pub memory: [AtomicU64; 16],
    pub flops: AtomicU64,
    pub nanoseconds: AtomicU64,
    pub latencies: [AtomicU64; BUCKETS],
}

pub struct Mapped(MmapRaw);

impl Mapped {
    pub fn new(file: &File) -> io::Result<Self> {
        if file.metadata()?.len() < size_of::<Cells>() as u64 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        MmapOptions::new()
            .len(size_of::<Cells>())
            .map_raw(file)
            .map(Self)
    }
}

impl Deref for Mapped {
    type Target = Cells;

    fn deref(&self) -> &Cells {
        // SAFETY: the mapping is that long and starts on a page, any bytes are valid atomics, and
        // no file is ever shortened.
        unsafe { &*self.0.as_ptr().cast() }
    }
}

impl Cells {
    pub fn read(&self) -> Reading {
        let counts = self
            .latencies
            .iter()
            .map(|count| count.load(Relaxed))
            .collect();
        Reading {
            runs: Status::NAMES
                .map(|(status, _)| (status, self.runs[status as usize].load(Relaxed)))
                .into(),
            flops: self.flops.load(Relaxed),
            latencies: Latencies {
                counts,
                seconds: self.nanoseconds.load(Relaxed) as f64 / 1e9,
            },
            memory: Category::NAMES
                .map(|(category, _)| (category, self.memory[category as usize].load(Relaxed)))
                .into(),
        }
    }
}
