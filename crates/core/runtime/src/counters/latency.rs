//! A histogram of times, from a microsecond to an hour.

use std::time::Duration;

/// So a time is known to within 5%.
const PER_OCTAVE: usize = 8;
pub(crate) const BUCKETS: usize = 32 * PER_OCTAVE;
const LEAST: f64 = 1e-6;

/// The times of some runs.
#[derive(Clone, Debug)]
pub struct Latencies {
    pub(crate) counts: Vec<u64>,
    /// Their sum.
    pub seconds: f64,
}

pub(crate) fn bucket_of(time: Duration) -> usize {
    (((time.as_secs_f64() / LEAST).log2() * PER_OCTAVE as f64) as usize).min(BUCKETS - 1)
}

fn start_of(bucket: f64) -> f64 {
    LEAST * (bucket / PER_OCTAVE as f64).exp2()
}

impl Latencies {
    /// Those that have been added since `earlier`.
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

    /// Their number.
    pub fn count(&self) -> u64 {
        self.counts.iter().sum()
    }

    /// In seconds, by nearest rank, if there are any.
    pub fn percentile(&self, percent: u64) -> Option<f64> {
        let rank = (self.count() * percent).div_ceil(100).max(1);
        let mut seen = 0;
        let bucket = self.counts.iter().position(|count| {
            seen += count;
            seen >= rank
        });
        Some(start_of(bucket? as f64 + 0.5))
    }

    /// The end of each octave in seconds, and the number in it.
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
