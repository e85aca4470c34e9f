//! The folder of one user's counters: adding a model's file, and scanning all of them.

use std::fs::{self, DirEntry, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::shared::{MappedCounters, SharedCounters};
use super::{CounterValues, ModelInfo, ProcessInfo, Totals};

const MODEL_SUFFIX: &str = ".model";
const PARTIAL_SUFFIX: &str = ".partial";
const TOTALS_FILE: &str = "totals.json";

/// The counters of all of this user's models at one moment.
#[derive(Debug)]
pub struct Counters {
    /// The models that are open, sorted by process.
    pub live: Vec<ModelCounters>,
    /// The sums over the open models and all closed ones.
    pub totals: Totals,
}

impl Counters {
    /// The open models of each process.
    pub fn processes(&self) -> impl Iterator<Item = &[ModelCounters]> {
        self.live
            .chunk_by(|a, b| a.process.key() == b.process.key())
    }
}

/// A model that is open.
#[derive(Debug)]
pub struct ModelCounters {
    /// An id that no other open model has.
    pub id: String,
    /// The process that has it open.
    pub process: ProcessInfo,
    /// The description that it has published.
    pub info: ModelInfo,
    /// Its counters.
    pub values: CounterValues,
}

/// The contents of [`TOTALS_FILE`].
#[derive(Default, Serialize, Deserialize)]
struct ClosedModels {
    totals: Totals,
    /// The files that were added to `totals` last. They still exist if the process that added them
    /// was killed before it removed them, and must not count twice.
    added: Vec<String>,
}

/// Reads the counters of all of this user's models. An error names the folder.
pub fn read_counters() -> io::Result<Counters> {
    let folder = folder_path();
    lock_and_scan(&folder).map_err(|error| {
        let folder = folder.display();
        io::Error::other(format!("cannot read the counters in `{folder}`: {error}"))
    })
}

fn lock_and_scan(folder: &Path) -> io::Result<Counters> {
    const ATTEMPTS: usize = 2000;
    let lock = open_folder(folder)?;
    for _ in 0..ATTEMPTS {
        if lock.try_lock().is_ok() {
            return scan_and_unlock(folder, lock);
        }
        thread::sleep(Duration::from_millis(1));
    }
    Err(io::Error::other("a stopped process holds it"))
}

/// The file of a model that is open in this process.
pub(super) struct ModelFile {
    pub mapping: MappedCounters,
    /// Its lock tells other processes that the model is open.
    _locked: File,
}

impl ModelFile {
    /// Adds a file whose counters are zero.
    pub fn create(info: &ModelInfo) -> io::Result<Self> {
        let folder = folder_path();
        let lock = open_folder(&folder)?;
        // Without this scan, the files of closed models would pile up on a machine that nobody
        // monitors.
        if lock.try_lock().is_ok() {
            _ = scan_and_unlock(&folder, lock);
        }
        let mut partial = tempfile::Builder::new()
            .prefix("")
            .rand_bytes(10)
            .suffix(PARTIAL_SUFFIX)
            .tempfile_in(&folder)?;
        partial.as_file().try_lock()?;
        // The zeros are written, not just sized: a store to a page that a full disk cannot back
        // would end the process.
        let mut contents = vec![0; size_of::<SharedCounters>()];
        serde_json::to_writer(&mut contents, &(ProcessInfo::current(), info))?;
        partial.write_all(&contents)?;
        let path = partial.path().with_extension(&MODEL_SUFFIX[1..]);
        let file = partial.persist(path)?;
        Ok(Self {
            mapping: MappedCounters::new(&file)?,
            _locked: file,
        })
    }
}

fn folder_path() -> PathBuf {
    let name = format!("schwann-{}", schwann_os::process::user());
    crate::topology::runtime_folder().join(name)
}

/// Creates the folder if it is missing, and opens the handle that locks it. Its parent is shared,
/// so another user may have created it first.
fn open_folder(folder: &Path) -> io::Result<File> {
    if let Some(parent) = folder.parent() {
        schwann_os::fs::create_private_dir(parent)?;
    }
    _ = schwann_os::fs::create_private_dir(folder);
    if !schwann_os::fs::is_private_dir(folder)? {
        return Err(io::Error::other(
            "it is not a folder of this user's alone; remove it, or set SCHWANN_RUNTIME_DIR",
        ));
    }
    schwann_os::lock::open_folder(folder)
}

fn scan_and_unlock(folder: &Path, lock: File) -> io::Result<Counters> {
    let counters = scan(folder);
    // Closing is not enough: a child that was forked meanwhile would keep the lock.
    lock.unlock().and(counters)
}

/// Reads the open models, and folds the files of closed ones into the stored totals.
fn scan(folder: &Path) -> io::Result<Counters> {
    let stored = fs::read(folder.join(TOTALS_FILE))
        .ok()
        .and_then(|json| serde_json::from_slice(&json).ok());
    let ClosedModels { mut totals, added } = stored.unwrap_or_default();
    let mut live = Vec::new();
    let mut closed = Vec::new();
    for entry in fs::read_dir(folder)?.flatten() {
        let name = entry.file_name().to_string_lossy().into_owned();
        if let Some(id) = name.strip_suffix(MODEL_SUFFIX) {
            match read_model(&entry.path(), id) {
                Ok(Found::Open(model)) => live.push(*model),
                Ok(Found::Closed(values)) => {
                    if !added.contains(&name) {
                        totals.add(&values);
                    }
                    closed.push(name);
                }
                Err(_) => {}
            }
        } else if name.ends_with(PARTIAL_SUFFIX) && is_abandoned(&entry) {
            _ = fs::remove_file(entry.path());
        }
    }
    if !closed.is_empty() {
        let stored = ClosedModels {
            totals: totals.clone(),
            added: closed,
        };
        store_and_remove(folder, &stored)?;
    }
    for model in &live {
        totals.add(&model.values);
    }
    live.sort_by(|a, b| (&a.process, &a.info.name, &a.id).cmp(&(&b.process, &b.info.name, &b.id)));
    Ok(Counters { live, totals })
}

/// Replaces the stored totals, and only then removes the files that were added to them.
fn store_and_remove(folder: &Path, closed: &ClosedModels) -> io::Result<()> {
    let mut partial = tempfile::Builder::new()
        .suffix(PARTIAL_SUFFIX)
        .tempfile_in(folder)?;
    partial.write_all(&serde_json::to_vec(closed)?)?;
    partial.persist(folder.join(TOTALS_FILE))?;
    for name in &closed.added {
        fs::remove_file(folder.join(name))?;
    }
    Ok(())
}

fn is_abandoned(partial: &DirEntry) -> bool {
    let modified = partial.metadata().and_then(|metadata| metadata.modified());
    modified.is_ok_and(|time| time.elapsed().is_ok_and(|age| age.as_secs() > 60))
}

enum Found {
    Open(Box<ModelCounters>),
    Closed(CounterValues),
}

fn read_model(path: &Path, id: &str) -> io::Result<Found> {
    let file = File::options().read(true).write(true).open(path)?;
    // The lock is probed before the counters are read, so that those of a closed model are final.
    let is_open = file.try_lock_shared().is_err();
    let mapping = MappedCounters::new(&file)?;
    let values = mapping.counters().read();
    let (process, info) = serde_json::from_slice(mapping.json())?;
    if !is_open {
        return Ok(Found::Closed(values));
    }
    Ok(Found::Open(Box::new(ModelCounters {
        id: id.into(),
        process,
        info,
        values,
    })))
}
