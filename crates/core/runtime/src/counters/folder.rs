//! The folder of one user's counters: adding a model, and finding them all.

use std::fs::{self, DirBuilder, File};
use std::io::{self, BufReader, Seek, SeekFrom, Write};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::counters::cells::{Cells, Mapped};
use crate::counters::{Identity, Owner, Reading, Totals};

const MODEL: &str = ".model";
const PARTIAL: &str = ".partial";
const LEDGER: &str = "totals.json";

/// All models of this user.
#[derive(Debug)]
pub struct Census {
    /// Those that are open, by their process.
    pub live: Vec<Live>,
    /// Of those and of all that have gone.
    pub totals: Totals,
}

impl Census {
    /// The open models of each process.
    pub fn processes(&self) -> impl Iterator<Item = &[Live]> {
        self.live.chunk_by(|a, b| a.owner.key() == b.owner.key())
    }
}

/// A model that is open.
#[derive(Debug)]
pub struct Live {
    /// No other has it.
    pub id: String,
    /// Its process.
    pub owner: Owner,
    /// What it is.
    pub identity: Identity,
    /// What it has done.
    pub reading: Reading,
}

#[derive(Default, Serialize, Deserialize)]
struct Ledger {
    totals: Totals,
    /// The files that were added last. They still exist if the one who did that was killed.
    added: Vec<String>,
}

/// Reads all counters. An error names the folder.
pub fn census() -> io::Result<Census> {
    const ATTEMPTS: usize = 2000;
    let path = path();
    let take = || {
        let folder = open(&path)?;
        let is_mine = (0..ATTEMPTS).any(|_| {
            folder
                .try_lock()
                .inspect_err(|_| thread::sleep(Duration::from_millis(1)))
                .is_ok()
        });
        if is_mine {
            sweep(&path, folder)
        } else {
            Err(io::Error::other("a stopped process holds it"))
        }
    };
    take().map_err(|error| {
        io::Error::other(format!(
            "cannot read the counters in `{}`: {error}",
            path.display()
        ))
    })
}

pub(crate) fn add(identity: &Identity) -> io::Result<(Mapped, File)> {
    let path = path();
    let folder = open(&path)?;
    // Without this the files would pile up where nobody ever looks at them.
    if folder.try_lock().is_ok() {
        _ = sweep(&path, folder);
    }
    let owner = Owner::this_process();
    let mut file = tempfile::Builder::new()
        .prefix("")
        .rand_bytes(10)
        .suffix(PARTIAL)
        .tempfile_in(&path)?;
    file.as_file().try_lock()?;
    // Written, not just sized: a store to a page that a full disk cannot give would end the
    // process.
    file.write_all(
        &[
            vec![0; size_of::<Cells>()],
            serde_json::to_vec(&(owner, identity))?,
        ]
        .concat(),
    )?;
    let name = file.path().with_extension(&MODEL[1..]);
    let file = file.persist(name)?;
    Ok((Mapped::new(&file)?, file))
}

fn path() -> PathBuf {
    crate::topology::runtime_folder()
        .join(format!("schwann-{}", rustix::process::geteuid().as_raw()))
}

/// Anyone may have made it first.
fn open(path: &Path) -> io::Result<File> {
    let mut builder = DirBuilder::new();
    builder.recursive(true).mode(0o700);
    path.parent()
        .map(|parent| builder.create(parent))
        .transpose()?;
    _ = builder.create(path);
    let facts = path.symlink_metadata()?;
    let is_private = facts.is_dir()
        && facts.uid() == rustix::process::geteuid().as_raw()
        && facts.mode() & 0o077 == 0;
    let remedy = "it is not a folder of this user's alone; remove it, or set SCHWANN_RUNTIME_DIR";
    if is_private {
        File::open(path)
    } else {
        Err(io::Error::other(remedy))
    }
}

/// `folder` is locked.
fn sweep(path: &Path, folder: File) -> io::Result<Census> {
    let census = read_all(path);
    // A child that was forked meanwhile would keep the lock.
    folder.unlock().and(census)
}

fn read_all(path: &Path) -> io::Result<Census> {
    let stored = fs::read(path.join(LEDGER))
        .ok()
        .and_then(|json| serde_json::from_slice(&json).ok());
    let Ledger { mut totals, added } = stored.unwrap_or_default();
    let mut live = Vec::new();
    let mut gone = Vec::new();
    for entry in fs::read_dir(path)?.flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        let is_old = || {
            entry
                .metadata()
                .and_then(|facts| facts.modified())
                .is_ok_and(|time| time.elapsed().is_ok_and(|age| age.as_secs() > 60))
        };
        match name.strip_suffix(MODEL).map(|id| read(&entry.path(), id)) {
            Some(Ok((model, true))) => live.push(model),
            Some(Ok((model, false))) => {
                if !added.contains(&name) {
                    totals.add(&model.reading);
                }
                gone.push(name);
            }
            None if name.ends_with(PARTIAL) && is_old() => _ = fs::remove_file(entry.path()),
            _ => {}
        }
    }
    if !gone.is_empty() {
        let mut ledger = tempfile::Builder::new().suffix(PARTIAL).tempfile_in(path)?;
        ledger.write_all(&serde_json::to_vec(&Ledger {
            totals: totals.clone(),
            added: gone.clone(),
        })?)?;
        ledger.persist(path.join(LEDGER))?;
        gone.iter()
            .try_for_each(|name| fs::remove_file(path.join(name)))?;
    }
    for model in live.iter() {
        totals.add(&model.reading);
    }
    live.sort_by(|a, b| {
        (&a.owner, &a.identity.name, &a.id).cmp(&(&b.owner, &b.identity.name, &b.id))
    });
    Ok(Census { live, totals })
}

/// Also whether it is still open.
fn read(path: &Path, id: &str) -> io::Result<(Live, bool)> {
    let mut file = File::options().read(true).write(true).open(path)?;
    // First, so that the counters of one that has gone are its last.
    let is_open = file.try_lock_shared().is_err();
    let reading = Mapped::new(&file)?.read();
    file.seek(SeekFrom::Start(size_of::<Cells>() as u64))?;
    let (owner, identity) = serde_json::from_reader(BufReader::new(file))?;
    Ok((
        Live {
            id: id.into(),
            owner,
            identity,
            reading,
        },
        is_open,
    ))
}
