//! Sets of cores, written as Linux writes them.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Deref;

/// More than any machine has. It bounds the memory for a mistyped range.
const MAX_CORES: usize = 1 << 16;

/// Distinct cores in ascending order.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Cores(Vec<usize>);

impl Cores {
    /// Reads numbers and ranges, such as `0-3,6`.
    pub fn parse(text: &str) -> Option<Self> {
        let range = |part: &str| {
            let (first, last) = part.split_once('-').unwrap_or((part, part));
            Some(first.trim().parse().ok()?..=last.trim().parse().ok()?)
                .filter(|range| !range.is_empty() && *range.end() < MAX_CORES)
        };
        Some(
            text.split(',')
                .map(range)
                .collect::<Option<Vec<_>>>()?
                .into_iter()
                .flatten()
                .collect(),
        )
    }

    pub(crate) fn without<T>(&self, others: &BTreeMap<usize, T>) -> Self {
        self.iter()
            .copied()
            .filter(|core| !others.contains_key(core))
            .collect()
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
