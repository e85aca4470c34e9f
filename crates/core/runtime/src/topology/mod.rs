//! The cores of this process: which they are, which are close to each other, and who else has
//! claimed some.
//!
//! A core is what the system calls a CPU, and goes by the system's number.
#![forbid(unsafe_code)]

mod affinity;
mod claim;
mod list;
mod topology;

use std::path::PathBuf;
use std::sync::{Mutex, OnceLock, PoisonError};
use std::{env, io};

pub use affinity::{Confinement, allowed, confine};
use claim::{Claim, Registry};
pub use claim::{Holders, runtime_folder};
pub use list::Cores;
pub use topology::Topology;

const VISIBLE: &str = "SCHWANN_VISIBLE_CORES";
const COUNT: &str = "SCHWANN_NUM_CORES";

/// Why the cores that the environment asks for cannot be had.
#[derive(Debug, thiserror::Error)]
#[expect(missing_docs, reason = "the messages say it")]
pub enum Error {
    #[error("{variable} cannot be `{value}`; give {expected}")]
    Malformed {
        variable: &'static str,
        value: String,
        expected: &'static str,
    },
    #[error("{VISIBLE} names core {core}, but this process may use only {allowed}")]
    NotAllowed { core: usize, allowed: Cores },
    #[error("{COUNT} asks for {wanted} cores, but this process may use only {}", allowed.len())]
    TooMany { wanted: usize, allowed: Cores },
    #[error("cannot claim {wanted}: {holders}; stop that, or ask for other cores")]
    Taken { wanted: String, holders: String },
    #[error("cannot claim cores in `{}`: {error}; set SCHWANN_RUNTIME_DIR to a folder that can be written", folder.display())]
    Registry { folder: PathBuf, error: io::Error },
}

/// The cores that this process should use.
#[derive(Clone, Debug)]
pub struct Grant {
    /// Those that it has claimed, or else those of its affinity mask. Never empty.
    pub own: Cores,
    /// Some of those that a model must be kept to, unless it names its cores.
    pub preferred: Option<Cores>,
}

static CLAIM: OnceLock<Claim> = OnceLock::new();
/// Closing any handle of a file drops the process's lock on it, so nobody may look while another
/// thread claims, or at the files of the claim.
static LOOKING: Mutex<()> = Mutex::new(());

/// Tells this machine from the others of a job.
pub fn machine_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into()
}

/// Who has claimed which of the cores that this process may use.
pub fn holders() -> Holders {
    let _looking = LOOKING.lock().unwrap_or_else(PoisonError::into_inner);
    let own: Holders = CLAIM
        .get()
        .iter()
        .flat_map(|claim| claim.cores.iter())
        .map(|&core| (core, Some(std::process::id() as i32)))
        .collect();
    Registry::from_environment()
        .holders(&allowed().without(&own))
        .into_iter()
        .chain(own)
        .collect()
}

/// The cores that the environment asks for, which the first call claims until the process ends. If
/// it asks for none, it prefers those that no other process has claimed.
pub fn grant() -> Result<Grant, Error> {
    if CLAIM.get().is_none() {
        let wish = Wish::from_environment()?;
        let allowed = affinity::allowed();
        let registry = Registry::from_environment();
        let _looking = LOOKING.lock().unwrap_or_else(PoisonError::into_inner);
        match wish {
            _ if CLAIM.get().is_some() => {}
            Some(wish) => _ = CLAIM.set(wish.claim(&allowed, &registry)?),
            None => {
                let free = allowed.without(&registry.holders(&allowed));
                let is_narrowed = !free.is_empty() && free != allowed;
                return Ok(Grant {
                    own: allowed,
                    preferred: is_narrowed.then_some(free),
                });
            }
        }
    }
    let claimed = &CLAIM.wait().cores;
    Ok(Grant {
        own: claimed.clone(),
        preferred: Some(claimed.clone()),
    })
}

enum Wish {
    These(Cores),
    Count(usize),
}

impl Wish {
    fn from_environment() -> Result<Option<Self>, Error> {
        let read = |variable| {
            env::var_os(variable)
                .map(|value| value.to_string_lossy().into_owned())
                .filter(|value| !value.is_empty())
        };
        if let Some(value) = read(VISIBLE) {
            let expected = "numbers and ranges, such as 0-3,6";
            let cores = Cores::parse(&value).ok_or(Error::Malformed {
                variable: VISIBLE,
                value,
                expected,
            })?;
            return Ok(Some(Self::These(cores)));
        }
        let Some(value) = read(COUNT) else {
            return Ok(None);
        };
        match value.trim().parse() {
            Ok(0) => Ok(None),
            Ok(count) => Ok(Some(Self::Count(count))),
            Err(_) => Err(Error::Malformed {
                variable: COUNT,
                value,
                expected: "a number of cores",
            }),
        }
    }

    fn claim(self, allowed: &Cores, registry: &Registry) -> Result<Claim, Error> {
        let _turn = registry.turn();
        match self {
            Self::These(cores) => match cores.iter().find(|core| !allowed.contains(core)) {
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
                let picked =
                    Topology::of_this_machine(allowed).pick(&allowed.without(&holders), wanted);
                let wanted = format!("{wanted} of cores {allowed}");
                registry.claim(picked.ok_or_else(|| Error::Taken {
                    wanted,
                    holders: claim::describe(&holders),
                })?)
            }
        }
    }
}
