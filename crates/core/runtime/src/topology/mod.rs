//! The cores of this process: which it may use, which are close to each other, and which other
//! processes have claimed.
//!
//! A core is a logical CPU, and goes by the system's number. `SCHWANN_VISIBLE_CORES` and
//! `SCHWANN_NUM_CORES` make a process claim cores until it ends; other processes of schwann then
//! keep off them.
#![forbid(unsafe_code)]

mod claim;
mod l2;
mod tree;

use std::path::PathBuf;
use std::sync::{Mutex, OnceLock, PoisonError};
use std::{env, io};

pub use claim::Holders;
use claim::{Claim, Registry};
pub use l2::l2_cache_bytes;
pub use schwann_os::Cores;
pub use schwann_os::affinity::allowed;
pub use tree::Topology;

const VISIBLE_CORES: &str = "SCHWANN_VISIBLE_CORES";
const NUM_CORES: &str = "SCHWANN_NUM_CORES";

/// Why this process cannot have the cores that its environment asks for.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum Error {
    #[error("{variable} cannot be `{value}`; give {expected}")]
    Malformed {
        variable: &'static str,
        value: String,
        expected: &'static str,
    },
    #[error("{VISIBLE_CORES} names core {core}, but this process may use only {allowed}")]
    NotAllowed { core: usize, allowed: Cores },
    #[error("{NUM_CORES} asks for {wanted} cores, but this process may use only {}", allowed.len())]
    TooMany { wanted: usize, allowed: Cores },
    #[error("cannot claim {wanted}: {holders}; stop that, or ask for other cores")]
    Taken { wanted: String, holders: String },
    #[error("cannot claim cores in `{}`: {error}; set SCHWANN_RUNTIME_DIR to a folder that can be written", folder.display())]
    Registry { folder: PathBuf, error: io::Error },
}

/// The cores that this process should use.
#[derive(Clone, Debug)]
pub struct ProcessCores {
    /// The cores that the process has claimed, or else those of its affinity mask. Never empty.
    pub own: Cores,
    /// The subset of `own` to pin a model to, unless its options name cores. `None` if it needs no
    /// pinning.
    pub preferred: Option<Cores>,
}

/// This process's claim, which lasts until it ends.
static CLAIM: OnceLock<Claim> = OnceLock::new();
/// Closing any handle of a lock file releases the process's lock on it. So no thread may probe the
/// registry while another one claims, and none may probe the files of [`CLAIM`].
static REGISTRY_ACCESS: Mutex<()> = Mutex::new(());

/// The folder for claims and counters, which matter only until the machine restarts.
pub(crate) fn runtime_folder() -> PathBuf {
    match env::var_os("SCHWANN_RUNTIME_DIR") {
        Some(folder) if !folder.is_empty() => folder.into(),
        _ => schwann_os::fs::shared_memory_dir(),
    }
}

/// Which process has claimed which of the cores that this process may use.
pub fn holders() -> Holders {
    let _access = REGISTRY_ACCESS
        .lock()
        .unwrap_or_else(PoisonError::into_inner);
    let mut holders = Holders::new();
    if let Some(claim) = CLAIM.get() {
        for &core in claim.cores.iter() {
            holders.insert(core, Some(std::process::id()));
        }
    }
    let others = Registry::from_environment().holders(&unclaimed(&allowed(), &holders));
    holders.extend(others);
    holders
}

/// The cores that the environment asks for, which the first call claims until the process ends. If
/// the environment asks for none, the cores that no other process has claimed are preferred.
pub fn process_cores() -> Result<ProcessCores, Error> {
    if CLAIM.get().is_none() {
        let request = CoreRequest::from_environment()?;
        let allowed = allowed();
        let registry = Registry::from_environment();
        let _access = REGISTRY_ACCESS
            .lock()
            .unwrap_or_else(PoisonError::into_inner);
        match request {
            // Another thread has claimed meanwhile.
            _ if CLAIM.get().is_some() => {}
            Some(request) => _ = CLAIM.set(request.claim(&allowed, &registry)?),
            None => {
                let free = unclaimed(&allowed, &registry.holders(&allowed));
                let is_narrowed = !free.is_empty() && free != allowed;
                return Ok(ProcessCores {
                    own: allowed,
                    preferred: is_narrowed.then_some(free),
                });
            }
        }
    }
    let claimed = &CLAIM.wait().cores;
    Ok(ProcessCores {
        own: claimed.clone(),
        preferred: Some(claimed.clone()),
    })
}

fn unclaimed(cores: &Cores, holders: &Holders) -> Cores {
    let cores = cores.iter().copied();
    cores.filter(|core| !holders.contains_key(core)).collect()
}

/// The cores that the environment asks for.
enum CoreRequest {
    Exactly(Cores),
    Count(usize),
}

impl CoreRequest {
    fn from_environment() -> Result<Option<Self>, Error> {
        let read = |variable| {
            env::var_os(variable)
                .map(|value| value.to_string_lossy().into_owned())
                .filter(|value| !value.is_empty())
        };
        if let Some(value) = read(VISIBLE_CORES) {
            let cores = Cores::parse(&value).ok_or(Error::Malformed {
                variable: VISIBLE_CORES,
                value,
                expected: "numbers and ranges, such as 0-3,6",
            })?;
            return Ok(Some(Self::Exactly(cores)));
        }
        let Some(value) = read(NUM_CORES) else {
            return Ok(None);
        };
        match value.trim().parse() {
            Ok(0) => Ok(None),
            Ok(count) => Ok(Some(Self::Count(count))),
            Err(_) => Err(Error::Malformed {
                variable: NUM_CORES,
                value,
                expected: "a number of cores",
            }),
        }
    }

    fn claim(self, allowed: &Cores, registry: &Registry) -> Result<Claim, Error> {
        let _choosing = registry.lock_for_choosing();
        match self {
            Self::Exactly(cores) => match cores.iter().find(|core| !allowed.contains(core)) {
                Some(&core) => Err(Error::NotAllowed {
                    core,
                    allowed: allowed.clone(),
                }),
                None => registry.claim(cores),
            },
            Self::Count(wanted) if wanted > allowed.len() => Err(Error::TooMany {
                wanted,
                allowed: allowed.clone(),
            }),
            Self::Count(wanted) => {
                let holders = registry.holders(allowed);
                let free = unclaimed(allowed, &holders);
                match Topology::of_this_machine(allowed).pick(&free, wanted) {
                    Some(picked) => registry.claim(picked),
                    None => Err(Error::Taken {
                        wanted: format!("{wanted} of cores {allowed}"),
                        holders: claim::describe(&holders),
                    }),
                }
            }
        }
    }
}
