//! Options as the command line and the C library write them. An error says what to give instead.

use std::ops::RangeInclusive;
use std::time::Duration;

use schwann_runtime::topology::Cores;

/// The name of an axis, and its sizes.
pub fn parse_dim(text: &str) -> Result<(String, RangeInclusive<usize>), &'static str> {
    let parse = || {
        let (name, sizes) = text.rsplit_once('=')?;
        let (lowest, highest) = sizes.split_once("..").unwrap_or((sizes, sizes));
        Some((name.into(), lowest.parse().ok()?..=highest.parse().ok()?))
    };
    parse().ok_or("give NAME=SIZE or NAME=LOWEST..HIGHEST, such as batch=1..64")
}

/// A time.
pub fn parse_seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text
        .parse()
        .ok()
        .filter(|&seconds| seconds > 0.0 && seconds <= 1e6);
    seconds
        .map(Duration::from_secs_f64)
        .ok_or("give a positive number of seconds, up to 1000000")
}

/// A list of cores.
pub fn parse_cores(text: &str) -> Result<Cores, &'static str> {
    Cores::parse(text).ok_or("give numbers and ranges, such as 0-3,6")
}
