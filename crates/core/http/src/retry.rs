//! When to try a request again.

use std::time::Duration;

use crate::{Response, header};

const FIRST_DELAY: Duration = Duration::from_millis(250);

/// Exponential backoff, bounded by a number of retries and by a total delay.
#[derive(Clone, Copy)]
pub struct Backoff {
    retries_left: u32,
    time_left: Duration,
    delay: Duration,
}

impl Backoff {
    /// Allows `retries` further attempts, with delays that add up to at most `total`.
    pub const fn new(retries: u32, total: Duration) -> Self {
        Self {
            retries_left: retries,
            time_left: total,
            delay: FIRST_DELAY,
        }
    }

    /// How long to wait before the next attempt, if there is to be one. `asked` is the delay
    /// that the server asked for, which takes precedence.
    pub fn next_delay(&mut self, asked: Option<Duration>) -> Option<Duration> {
        let delay = asked.unwrap_or(self.delay);
        self.retries_left = self.retries_left.checked_sub(1)?;
        self.time_left = self.time_left.checked_sub(delay)?;
        self.delay *= 2;
        Some(delay)
    }
}

/// Whether the server says that it is busy or broken for now.
pub fn is_transient_status(response: &Response) -> bool {
    matches!(response.status().as_u16(), 408 | 429 | 500 | 502..=504 | 520..=524)
}

/// The delay that the server asks for: by `Retry-After` in seconds, or on a 429 by
/// `RateLimit: "name";r=0;t=SECONDS`.
pub fn retry_after(response: &Response) -> Option<Duration> {
    let rate_limit = header(response, "ratelimit").filter(|_| response.status() == 429);
    let reset = rate_limit.and_then(|value| {
        value
            .split([';', ','])
            .find_map(|part| part.trim().strip_prefix("t="))
    });
    let seconds: u64 = header(response, "retry-after")
        .into_iter()
        .chain(reset)
        .find_map(|text| text.parse().ok())?;
    Some(Duration::from_secs(seconds))
}
