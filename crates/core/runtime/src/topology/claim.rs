//! Claims on cores, as locks on an empty file for each.
//!
//! They are POSIX record locks: the system drops them however the process ends, tells who holds
//! one, and does not hand them to a forked child, which might outlive its parent.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File, Permissions};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, io, thread};

use rustix::fs::{FlockOperation, OFlags, fcntl_lock};
use rustix::io::Errno;
use rustix::process::{Flock, FlockType, fcntl_getlk};

use crate::topology::{Cores, Error};

/// For each claimed core, the id of its process, unless that is in another container.
pub type Holders = BTreeMap<usize, Option<i32>>;

pub struct Claim {
    pub cores: Cores,
    _locks: Vec<File>,
}

/// The folder that the processes of all users share.
pub struct Registry(PathBuf);

/// Where processes leave what is of use only while the machine runs.
pub fn runtime_folder() -> PathBuf {
    let named = env::var_os("SCHWANN_RUNTIME_DIR")
        .filter(|folder| !folder.is_empty())
        .map(PathBuf::from);
    let shared = || {
        Some(Path::new("/dev/shm"))
            .filter(|folder| folder.is_dir())
            .map(PathBuf::from)
    };
    named.or_else(shared).unwrap_or_else(env::temp_dir)
}

impl Registry {
    pub fn from_environment() -> Self {
        Self(runtime_folder())
    }

    pub fn holders(&self, cores: &Cores) -> Holders {
        let holder = |&core: &usize| {
            let lock = fcntl_getlk(
                open(&self.file(core), false).ok()?,
                &Flock::from(FlockType::WriteLock),
            )
            .ok()??;
            Some((core, lock.pid.map(|pid| pid.as_raw_nonzero().get())))
        };
        cores.iter().filter_map(holder).collect()
    }

    /// Lets processes that start together choose one after another. One that hangs meanwhile is not
    /// waited for.
    pub fn turn(&self) -> Option<File> {
        (0..1000).find_map(|_| match self.lock("turn") {
            Ok(None) => {
                thread::sleep(Duration::from_millis(2));
                None
            }
            outcome => Some(outcome.ok().flatten()),
        })?
    }

    /// Takes all of `cores`, or none.
    pub fn claim(&self, cores: Cores) -> Result<Claim, Error> {
        let locks: io::Result<Option<Vec<File>>> =
            cores.iter().map(|core| self.lock(core)).collect();
        match locks.map_err(|error| Error::Registry {
            folder: self.0.clone(),
            error,
        })? {
            Some(locks) => Ok(Claim {
                cores,
                _locks: locks,
            }),
            None => Err(Error::Taken {
                wanted: counted(&cores),
                holders: describe(&self.holders(&cores)),
            }),
        }
    }

    /// Absent if another process has it.
    fn lock(&self, name: impl std::fmt::Display) -> io::Result<Option<File>> {
        let path = self.file(name);
        DirBuilder::new()
            .recursive(true)
            .mode(0o700)
            .create(&self.0)?;
        // Apart from opening, which the system refuses with `O_CREAT` on another user's file in a
        // shared folder.
        match File::create_new(&path) {
            Ok(file) => file.set_permissions(Permissions::from_mode(0o666))?,
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            Err(error) => return Err(error),
        }
        let file = open(&path, true)?;
        match fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive) {
            Ok(()) => Ok(Some(file)),
            Err(Errno::AGAIN | Errno::ACCESS) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }

    fn file(&self, name: impl std::fmt::Display) -> PathBuf {
        self.0.join(format!("schwann-core-{name}"))
    }
}

/// Anyone may have put a link or a pipe there.
fn open(path: &Path, writes: bool) -> io::Result<File> {
    File::options()
        .read(true)
        .write(writes)
        .custom_flags((OFlags::NOFOLLOW | OFlags::NONBLOCK).bits() as i32)
        .open(path)
}

/// Such as `process 12 (python) holds cores 0-3`.
pub fn describe(holders: &Holders) -> String {
    let mut by_process: BTreeMap<Option<i32>, Vec<usize>> = BTreeMap::new();
    for (&core, &process) in holders.iter() {
        by_process.entry(process).or_default().push(core);
    }
    let parts = by_process.into_iter().map(|(process, cores)| {
        let named = |id| match fs::read_to_string(format!("/proc/{id}/comm")) {
            Ok(name) => format!("process {id} ({})", name.trim_end().escape_debug()),
            Err(_) => format!("process {id}"),
        };
        format!(
            "{} holds {}",
            process.map_or("a process of another container".into(), named),
            counted(&cores.into_iter().collect())
        )
    });
    parts
        .reduce(|all, next| format!("{all}, {next}"))
        .unwrap_or_else(|| "another process held some just now".into())
}

fn counted(cores: &Cores) -> String {
    format!("core{} {cores}", if cores.len() == 1 { "" } else { "s" })
}
