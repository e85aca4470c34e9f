//! A histogram of latencies with logarithmic buckets, from a microsecond to an hour.

use std::time::Duration;

/// The number of buckets for each doubling, with which a latency is known to within 5%.
const PER_OCTAVE: usize = 8;
pub(super) const BUCKETS: usize = 32 * PER_OCTAVE;
const MIN_SECONDS: f64 = 1e-6;

/// A histogram of the latencies of runs.
#[derive(Clone, Debug)]
pub struct Latencies {
    pub(super) counts: Vec<u64>,
    /// The sum of all latencies.
    pub seconds: f64,
}

pub(super) fn bucket_of(time: Duration) -> usize {
    (((time.as_secs_f64() / MIN_SECONDS).log2() * PER_OCTAVE as f64) as usize).min(BUCKETS - 1)
}

fn start_of(bucket: f64) -> f64 {
    MIN_SECONDS * (bucket / PER_OCTAVE as f64).exp2()
}

impl Latencies {
    /// The histogram of the runs that have been added since `earlier`.
    #[must_use]
    pub fn since(&self, earlier: &Self) -> Self {
        let counts = self
            .counts
            .iter()
            .zip(&earlier.counts)
            .map(|(now, then)| now.saturating_sub(*then))
            .collect();
        Self {
            counts,
            seconds: self.seconds - earlier.seconds,
        }
    }

    /// The number of runs.
    pub fn count(&self) -> u64 {
        self.counts.iter().sum()
    }

    /// A percentile in seconds, by nearest rank. `None` if there are no runs.
    pub fn percentile(&self, percent: u64) -> Option<f64> {
        let rank = (self.count() * percent).div_ceil(100).max(1);
        let mut seen = 0;
        for (bucket, count) in self.counts.iter().enumerate() {
            seen += count;
            if seen >= rank {
                return Some(start_of(bucket as f64 + 0.5));
            }
        }
        None
    }

    /// A coarser histogram whose buckets double: the upper bound of each in seconds, and the number
    /// of runs in it.
    pub fn octaves(&self) -> impl Iterator<Item = (f64, u64)> {
        let ends = (1..).map(|octave| start_of((octave * PER_OCTAVE) as f64));
        ends.zip(
            self.counts
                .chunks(PER_OCTAVE)
                .map(|counts| counts.iter().sum()),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn percentiles_are_within_five_percent() {
        let mut latencies = Latencies {
            counts: vec![0; BUCKETS],
            seconds: 0.0,
        };
        assert_eq!(latencies.percentile(50), None);
        for milliseconds in 1..=1000 {
            latencies.counts[bucket_of(Duration::from_millis(milliseconds))] += 1;
        }
        for (percent, seconds) in [(0, 0.001), (50, 0.5), (99, 0.99), (100, 1.0)] {
            assert!(
                (latencies.percentile(percent).unwrap() / seconds - 1.0).abs() < 0.05,
                "p{percent}"
            );
        }
        assert_eq!(
            [Duration::ZERO, Duration::MAX].map(bucket_of),
            [0, BUCKETS - 1]
        );
    }
}
