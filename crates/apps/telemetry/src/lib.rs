//! What the machine and this user's models are doing: a [`Snapshot`] of all counters, a [`Report`]
//! of what happened between two snapshots, and the [`metrics`] that Prometheus scrapes.
#![forbid(unsafe_code)]

mod metrics;
mod report;
mod snapshot;

pub use metrics::metrics;
pub use report::{CoreReport, ModelReport, ModelState, ProcessReport, Report};
pub use snapshot::Snapshot;
