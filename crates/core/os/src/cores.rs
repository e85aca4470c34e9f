//! Sets of cores, and their text in Linux's `cpulist` format.

use std::fmt;
use std::ops::Deref;

/// More cores than any machine has. It bounds the memory that a mistyped range takes.
const MAX_CORES: usize = 1 << 16;

/// Distinct cores in ascending order. A core is a logical CPU, and goes by the system's number.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Cores(Vec<usize>);

impl Cores {
    /// Parses numbers and ranges, such as `0-3,6`. The result is never empty.
    pub fn parse(text: &str) -> Option<Self> {
        let mut ranges = Vec::new();
        for part in text.split(',') {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            let first: usize = first.trim().parse().ok()?;
            let last: usize = last.trim().parse().ok()?;
            if first > last || last >= MAX_CORES {
                return None;
            }
            ranges.push(first..=last);
        }
        Some(ranges.into_iter().flatten().collect())
    }
}

impl Deref for Cores {
    type Target = [usize];

    fn deref(&self) -> &[usize] {
        &self.0
    }
}

impl FromIterator<usize> for Cores {
    fn from_iter<I: IntoIterator<Item = usize>>(cores: I) -> Self {
        let mut cores = Vec::from_iter(cores);
        cores.sort_unstable();
        cores.dedup();
        Self(cores)
    }
}

impl fmt::Display for Cores {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ranges = self
            .chunk_by(|core, next| core + 1 == *next)
            .map(|range| match range {
                [first, .., last] => format!("{first}-{last}"),
                _ => range[0].to_string(),
            });
        f.write_str(&ranges.collect::<Vec<_>>().join(","))
    }
}
