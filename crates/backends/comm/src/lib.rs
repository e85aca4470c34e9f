//! Messages between the ranks of a job: threads of one process, or processes that MPI connects.
//!
//! Sending never blocks, so no order of sends and receives can deadlock a job. Each receive waits
//! for one rank, so a failure can name it. Collectives are not here: they are built from these
//! messages and from a back end's kernels.

mod inbox;
mod message;
mod mpi;
mod rank;

use std::hash::{Hash, Hasher};
use std::time::Duration;

pub use message::Message;
pub use mpi::launched;
pub use rank::Rank;

/// The variable that says for how many seconds a rank waits for another.
const TIMEOUT: &str = "SCHWANN_RANK_TIMEOUT";

/// Messages from one rank to another on one channel keep their order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Channel(u64);

impl Channel {
    /// The channel for a purpose.
    pub fn of(purpose: impl Hash) -> Self {
        // The hasher's keys are fixed, and all ranks of a job run one release.
        let mut hasher = std::hash::DefaultHasher::new();
        purpose.hash(&mut hasher);
        Self(hasher.finish())
    }
}

/// Why ranks cannot work together.
#[derive(Clone, Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum Error {
    #[error("{TIMEOUT} cannot be `{0}`; give a positive number of seconds")]
    Setting(String),
    #[error(
        "cannot use MPI: {0}; it takes a library with the standard ABI, which MPICH 5 has and Open MPI 4 and 5 lack; \
         `pip install mpich` and start the job with its `mpiexec`, or set {variable} to your libmpi_abi.so.1",
        variable = mpi::LIBRARY
    )]
    Library(String),
    #[error(
        "rank {own} waited {waited:?} for the other ranks to join; a rank that does not say so too has not started"
    )]
    Alone { own: String, waited: Duration },
    #[error(
        "rank {peer} sent nothing to rank {own} for {waited:?}; if it is only slow, raise {TIMEOUT}"
    )]
    Silent {
        own: usize,
        peer: usize,
        waited: Duration,
    },
    #[error("rank {peer} ended while rank {own} was waiting for it")]
    Left { own: usize, peer: usize },
    #[error(
        "rank {peer} sent {found} bytes where rank {own} expected {expected}; all ranks need the same model and options"
    )]
    Size {
        own: usize,
        peer: usize,
        found: usize,
        expected: usize,
    },
    #[error("rank {peer} failed: {problem}")]
    Failed { peer: usize, problem: String },
    #[error("MPI failed: {0}")]
    Transport(String),
}

fn timeout() -> Result<Duration, Error> {
    let Some(text) = std::env::var(TIMEOUT).ok().filter(|text| !text.is_empty()) else {
        return Ok(Duration::from_secs(600));
    };
    let seconds = text
        .parse()
        .ok()
        .filter(|&seconds| seconds > 0.0 && seconds <= 1e9);
    seconds
        .map(Duration::from_secs_f64)
        .ok_or(Error::Setting(text))
}
