//! The output folder of a run: a Hugging Face checkpoint, and the files that the run resumes from.
//!
//! Every file is replaced atomically. Rank 0's state file identifies all the state that a run
//! resumes from, so no crash can leave two files that disagree.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use schwann_checkpoint::file_names::WEIGHTS;
use schwann_checkpoint::write_tensors;
use schwann_comm::Rank;
use schwann_ir::Variable;
use schwann_os::write_atomically;
use serde_json::Value;

use super::manifest::{self, MANIFEST, Manifest};
use super::state::{self, STATE_FILE, SavedState, ShardToSave, StateHeader};
use crate::Error;
use crate::error::ensure;
use crate::trainer::Progress;

/// The output folder of a run. No other run can open it while rank 0 holds this.
pub struct RunFolder {
    path: PathBuf,
    /// Only rank 0 holds the lock. It writes every file but the other ranks' state files.
    lock: Option<File>,
    /// The generation of the latest saved state.
    generation: u64,
}

/// Whether `file` is what an interrupted atomic write left behind.
fn is_partial(file: &fs::DirEntry) -> bool {
    file.file_name()
        .to_str()
        .is_some_and(|name| name.starts_with(".schwann-") && name.ends_with(".partial"))
}

impl RunFolder {
    /// Opens and locks the folder for rank 0. It must be new or empty, or hold a run if this one
    /// `resumes`.
    pub fn open(path: &Path, resumes: bool) -> Result<Self, Error> {
        let failed = |error| Error::Write {
            path: path.into(),
            error,
        };
        let shown = path.display();
        fs::create_dir_all(path).map_err(failed)?;
        let lock = File::open(path).map_err(failed)?;
        ensure!(
            !matches!(lock.try_lock(), Err(fs::TryLockError::WouldBlock)),
            "another run is writing to `{shown}`"
        );
        let files = fs::read_dir(path)
            .and_then(Iterator::collect::<io::Result<Vec<_>>>)
            .map_err(failed)?;
        if path.join(MANIFEST).exists() {
            // The state is written before the weights, so weights without it mean that the user
            // deleted it.
            let is_over = path.join(WEIGHTS).exists() && !path.join(STATE_FILE).exists();
            ensure!(
                !is_over,
                "the run in `{shown}` is over, since it has no `{STATE_FILE}`; give `-o` another folder"
            );
            ensure!(
                resumes,
                "`{shown}` holds a run already; go on with `--resume`, or give `-o` another folder"
            );
        } else {
            ensure!(
                files.iter().all(is_partial),
                "`{shown}` holds other files; give `-o` a new or empty folder"
            );
        }
        for file in files.iter().filter(|file| is_partial(file)) {
            fs::remove_file(file.path()).map_err(failed)?;
        }
        Ok(Self {
            path: path.into(),
            lock: Some(lock),
            generation: 0,
        })
    }

    /// The folder that rank 0 opens, for any other rank.
    pub fn attach(path: &Path) -> Self {
        Self {
            path: path.into(),
            lock: None,
            generation: 0,
        }
    }

    fn has_state(&self) -> bool {
        self.path.join(STATE_FILE).exists()
    }

    /// Whether the run that is saved here reads its data by version 1 of the rules, which knew no
    /// splits and took `tokenizer.json` as it is. A run must end on the examples that it began
    /// with.
    pub(super) fn has_v1_data_rules(&self) -> bool {
        self.has_state() && manifest::has_v1_data_rules(&self.path)
    }

    /// The class names of the classifier that is saved here, if there is one.
    pub(super) fn classes(&self) -> Option<Vec<String>> {
        if !self.has_state() {
            return None;
        }
        let config: Value =
            serde_json::from_slice(&fs::read(self.path.join("config.json")).ok()?).ok()?;
        let by_id = config["id2label"].as_object()?;
        (0..by_id.len())
            .map(|id| Some(by_id.get(&id.to_string())?.as_str()?.into()))
            .collect()
    }

    /// Checks `manifest` against that of any saved run. Rank 0 then writes it and the
    /// `model_files`.
    pub(super) fn begin(
        &self,
        manifest: &Manifest,
        model_files: &[(&str, Vec<u8>)],
    ) -> Result<(), Error> {
        if self.has_state() {
            manifest.expect_same_as_saved(&self.path)?;
        }
        if self.lock.is_some() {
            self.write(MANIFEST, |out| out.write_all(manifest.text().as_bytes()))?;
            for (name, contents) in model_files {
                self.write(name, |out| out.write_all(contents))?;
            }
        }
        Ok(())
    }

    /// Fails unless all ranks have the same `manifest`, and this one sees the copy that rank 0
    /// wrote.
    pub(super) fn expect_shared(&self, rank: &Rank, manifest: &Manifest) -> Result<(), Error> {
        let text = manifest.text();
        if let Some(other) = rank.first_differing_rank("manifest", text.as_bytes())? {
            return Err(Error::Unsuitable(format!(
                "rank {other} has another model, other data or other settings than rank {}",
                rank.index()
            )));
        }
        ensure!(
            fs::read(self.path.join(MANIFEST)).is_ok_and(|found| found == text.as_bytes()),
            "rank {} does not see what rank 0 wrote to `{}`; give `-o` a folder that all hosts share",
            rank.index(),
            self.path.display()
        );
        Ok(())
    }

    /// The state that was saved last, if any was.
    pub(super) fn read_state(&mut self) -> Result<Option<SavedState>, Error> {
        if !self.has_state() {
            return Ok(None);
        }
        let state = SavedState::read(&self.path)?;
        self.generation = state.header.generation;
        Ok(Some(state))
    }

    /// Saves this rank's `shards` of the state after so many `updates`. All ranks must call it.
    /// Rank 0 then also writes the model's `weights`.
    pub(super) fn save(
        &mut self,
        shards: &[ShardToSave],
        updates: usize,
        progress: Progress,
        rank: Option<&Rank>,
        weights: &[Variable],
    ) -> Result<(), Error> {
        self.generation += 1;
        let ranks = rank.map_or(1, Rank::count);
        let header = StateHeader::new(updates, progress, self.generation, ranks);
        if let Some(rank) = rank {
            if rank.index() > 0 {
                self.write(&header.file_of(rank.index()), |out| {
                    header.write(out, shards)
                })?;
            }
            rank.exchange("saved", &[])?;
        }
        if self.lock.is_none() {
            return Ok(());
        }
        self.write(STATE_FILE, |out| header.write(out, shards))?;
        self.remove_old_generations();
        self.write_weights(&SavedState::read(&self.path)?, weights)
    }

    /// Later generations stay, since another rank may have written its next file already.
    fn remove_old_generations(&self) {
        for file in fs::read_dir(&self.path).into_iter().flatten().flatten() {
            let generation = file.file_name().to_str().and_then(state::generation_of);
            if generation.is_some_and(|generation| generation < self.generation) {
                // If this fails, the next save tries again.
                _ = fs::remove_file(file.path());
            }
        }
    }

    /// Writes the `weights` in `state` as transformers reads them. Only one is in memory at a time.
    fn write_weights(&self, state: &SavedState, weights: &[Variable]) -> Result<(), Error> {
        // transformers expects each batch norm to have counted its batches.
        let mut counters = Vec::new();
        for weight in weights {
            if let Some(norm) = weight.name.strip_suffix("running_mean") {
                counters.push(format!("{norm}num_batches_tracked"));
            }
        }
        let mut tensors: Vec<_> = counters.iter().map(|name| (&**name, Vec::new())).collect();
        for weight in weights {
            if let Some(shape) = weight.ty.static_shape() {
                tensors.push((&*weight.name, shape));
            }
        }
        let contents = |index: usize, out: &mut dyn Write| {
            if index < counters.len() {
                return out.write_all(&state.header.batches.to_le_bytes());
            }
            match state.whole(tensors[index].0) {
                Some(bytes) => out.write_all(&bytes),
                None => Err(io::Error::other("no rank has saved a weight")),
            }
        };
        self.write(WEIGHTS, |out| {
            write_tensors(out, &[("format", "pt")], &tensors, contents)
        })
    }

    fn write(
        &self,
        name: &str,
        write: impl FnOnce(&mut dyn Write) -> io::Result<()>,
    ) -> Result<(), Error> {
        let path = self.path.join(name);
        let written = path
            .parent()
            .map_or(Ok(()), fs::create_dir_all)
            .and_then(|()| write_atomically(&path, |file| write(file)));
        written.map_err(|error| Error::Write { path, error })
    }
}
