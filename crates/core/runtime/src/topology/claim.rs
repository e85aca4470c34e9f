//! Claims on cores, as one lock file for each core.
//!
//! The system releases such a lock however its process ends, tells who holds it, and does not hand
//! it to a forked child, which might outlive its parent.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::PathBuf;
use std::time::Duration;
use std::{io, thread};

use schwann_os::lock::ProcessLock;
use schwann_os::process::Process;

use super::{Cores, Error, runtime_folder};

/// For each claimed core, the id of its process; `None` if that is in another container.
pub type Holders = BTreeMap<usize, Option<u32>>;

/// Cores that no other process can claim until this is dropped.
pub(super) struct Claim {
    pub cores: Cores,
    _locks: Vec<ProcessLock>,
}

/// The folder of lock files that the processes of all users share.
pub(super) struct Registry {
    folder: PathBuf,
}

impl Registry {
    pub fn from_environment() -> Self {
        Self {
            folder: runtime_folder(),
        }
    }

    /// The other processes that have claimed any of `cores`.
    pub fn holders(&self, cores: &Cores) -> Holders {
        let mut holders = Holders::new();
        for &core in cores.iter() {
            if let Some(holder) = ProcessLock::holder(&self.file(core)) {
                holders.insert(core, holder.pid);
            }
        }
        holders
    }

    /// Takes the lock that makes processes which start together choose their cores one after
    /// another. It gives up after two seconds, since the holder may hang.
    pub fn lock_for_choosing(&self) -> Option<ProcessLock> {
        const ATTEMPTS: usize = 1000;
        for _ in 0..ATTEMPTS {
            match self.try_lock("turn").ok()? {
                Some(lock) => return Some(lock),
                None => thread::sleep(Duration::from_millis(2)),
            }
        }
        None
    }

    /// Claims all of `cores`, or none.
    pub fn claim(&self, cores: Cores) -> Result<Claim, Error> {
        let locks: io::Result<Option<Vec<ProcessLock>>> =
            cores.iter().map(|core| self.try_lock(core)).collect();
        match locks {
            Ok(Some(locks)) => Ok(Claim {
                cores,
                _locks: locks,
            }),
            Ok(None) => Err(Error::Taken {
                wanted: labelled(&cores),
                holders: describe(&self.holders(&cores)),
            }),
            Err(error) => Err(Error::Registry {
                folder: self.folder.clone(),
                error,
            }),
        }
    }

    /// Returns `None` if another process holds the lock.
    fn try_lock(&self, name: impl Display) -> io::Result<Option<ProcessLock>> {
        schwann_os::fs::create_private_dir(&self.folder)?;
        ProcessLock::try_acquire(&self.file(name))
    }

    fn file(&self, name: impl Display) -> PathBuf {
        self.folder.join(format!("schwann-core-{name}"))
    }
}

/// Names the holders for an error, such as `process 12 (python) holds cores 0-3`.
pub(super) fn describe(holders: &Holders) -> String {
    if holders.is_empty() {
        return "another process held some just now".into();
    }
    let mut by_process: BTreeMap<Option<u32>, Vec<usize>> = BTreeMap::new();
    for (&core, &pid) in holders {
        by_process.entry(pid).or_default().push(core);
    }
    let mut parts = Vec::new();
    for (pid, cores) in by_process {
        let cores = labelled(&Cores::from_iter(cores));
        parts.push(format!("{} holds {cores}", describe_process(pid)));
    }
    parts.join(", ")
}

fn describe_process(pid: Option<u32>) -> String {
    let Some(pid) = pid else {
        return "a process of another container".into();
    };
    match Process::Id(pid).name() {
        Some(name) => format!("process {pid} ({})", name.escape_debug()),
        None => format!("process {pid}"),
    }
}

/// `core 3` or `cores 0-3`.
fn labelled(cores: &Cores) -> String {
    let noun = if cores.len() == 1 { "core" } else { "cores" };
    format!("{noun} {cores}")
}
