//! The folder of a run: a Hugging Face checkpoint, and what it takes to go on.
//!
//! Every file is replaced in one step. One of them names all that a run resumes from, so no end can
//! leave two that disagree.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use crate::{Objective, Progress, Trainer};
use schwann_checkpoint::file_names::WEIGHTS;
use schwann_checkpoint::write_tensors;
use schwann_comm::Rank;
use schwann_ir::Variable;
use schwann_os::write_atomically;
use serde_json::Value;

use crate::finetune::state::{FORMAT, Position, SHARD, STATE, State};
use crate::finetune::{Error, ensure};

/// The settings and the data of the run. It also marks the folder as one that may be written to.
const RECIPE: &str = "training.json";
/// Its field for the version of the rules by which data becomes examples. Version 1 did not have
/// it.
pub(crate) const READING: &str = "reading";

/// A folder that no other run can have while this lives.
pub struct Folder {
    path: PathBuf,
    /// Rank 0 has it, and looks after all files but the others' own.
    lock: Option<File>,
    /// That of the latest state.
    generation: u64,
}

impl Folder {
    /// It must be new or empty; or, for a run that `resumes`, hold one.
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
        let is_partial = |file: &fs::DirEntry| {
            file.file_name()
                .to_str()
                .is_some_and(|name| name.starts_with(".schwann-") && name.ends_with(".partial"))
        };
        if path.join(RECIPE).exists() {
            // The state is written first, so it has been deleted.
            let is_over = path.join(WEIGHTS).exists() && !path.join(STATE).exists();
            ensure!(
                !is_over,
                "the run in `{shown}` is over, since it has no `{STATE}`; give `-o` another folder"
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
        files
            .iter()
            .filter(|file| is_partial(file))
            .try_for_each(|file| fs::remove_file(file.path()))
            .map_err(failed)?;
        Ok(Self {
            path: path.into(),
            lock: Some(lock),
            generation: 0,
        })
    }

    /// For another rank, the folder that rank 0 has opened.
    pub fn beside(path: &Path) -> Self {
        Self {
            path: path.into(),
            lock: None,
            generation: 0,
        }
    }

    /// Whether the run that was saved here reads its data by version 1 of the rules, which knew no
    /// splits and took `tokenizer.json` as it is. A run has to end on the examples that it began
    /// with.
    pub fn has_first_reading(&self) -> bool {
        let recipe = fs::read(self.path.join(RECIPE))
            .ok()
            .and_then(|text| serde_json::from_slice::<Value>(&text).ok());
        self.path.join(STATE).exists() && recipe.is_some_and(|recipe| recipe.get(READING).is_none())
    }

    /// The name of each class of the classifier that was saved here, if one was.
    pub fn classes(&self) -> Option<Vec<String>> {
        if !self.path.join(STATE).exists() {
            return None;
        }
        let config: Value =
            serde_json::from_slice(&fs::read(self.path.join("config.json")).ok()?).ok()?;
        let by_id = config["id2label"].as_object()?;
        (0..by_id.len())
            .map(|id| Some(by_id.get(&id.to_string())?.as_str()?.into()))
            .collect()
    }

    /// Records `recipe`, or checks it against that of a run that has been saved; and writes the
    /// other `files`.
    pub(crate) fn begin(&self, recipe: &Value, files: &[(&str, Vec<u8>)]) -> Result<(), Error> {
        if self.path.join(STATE).exists() {
            let text = fs::read(self.path.join(RECIPE)).unwrap_or_default();
            let earlier: BTreeMap<String, Value> =
                serde_json::from_slice(&text).unwrap_or_default();
            ensure!(
                !earlier.is_empty(),
                "`{}` is damaged, so the run cannot be resumed",
                self.path.join(RECIPE).display()
            );
            // The seed splits the data, so that is the last thing to blame.
            let (data, others): (Vec<_>, Vec<_>) =
                earlier.into_iter().partition(|(name, _)| name == "data");
            for (name, value) in others.into_iter().chain(data) {
                let own = &recipe[&name];
                ensure!(
                    *own == value,
                    "the run began with another `{name}` ({value}, not {own}); resume it as it began"
                );
            }
        }
        if self.lock.is_none() {
            return Ok(());
        }
        self.write(RECIPE, |out| writeln!(out, "{recipe:#}"))?;
        files
            .iter()
            .try_for_each(|(name, contents)| self.write(name, |out| out.write_all(contents)))
    }

    /// Fails unless all ranks see what rank 0 has begun.
    pub(crate) fn expect_shared(&self, rank: &Rank, recipe: &Value) -> Result<(), Error> {
        let own = format!("{recipe:#}\n");
        let shown = self.path.display();
        let other = rank.dissenter("recipe", own.as_bytes())?;
        ensure!(
            other.is_none(),
            "rank {} has another model, other data or other settings than rank {}",
            other.unwrap_or(0),
            rank.index()
        );
        let is_shared = fs::read(self.path.join(RECIPE)).is_ok_and(|found| found == own.as_bytes());
        ensure!(
            is_shared,
            "rank {} does not see what rank 0 wrote to `{shown}`; give `-o` a folder that all hosts share",
            rank.index()
        );
        Ok(())
    }

    /// What was saved last, if anything was.
    pub(crate) fn state(&mut self) -> Result<Option<State>, Error> {
        let state = self
            .path
            .join(STATE)
            .exists()
            .then(|| State::read(&self.path))
            .transpose()?;
        Ok(state.inspect(|state| self.generation = state.position.generation))
    }

    /// Saves all that the ranks have after so many `updates`, and the `weights` among that as those
    /// of the checkpoint.
    pub(crate) fn save(
        &mut self,
        (trainer, objective, rank): (&Trainer, &Objective, Option<&Rank>),
        weights: &[Variable],
        updates: usize,
    ) -> Result<(), Error> {
        let own = trainer.variables().filter_map(|(name, memory)| {
            Some((
                &**name,
                objective
                    .holding(name)
                    .filter(|holding| holding.is_first)?
                    .share,
                memory,
            ))
        });
        let own: Vec<_> = own.collect();
        // Without an early exit, so that it is vectorized.
        let is_finite = |bytes: &[u8]| {
            bytes
                .as_chunks()
                .0
                .iter()
                .fold(true, |all, &own| all & f32::from_le_bytes(own).is_finite())
        };
        ensure!(
            own.iter().all(|(.., bytes)| is_finite(bytes)),
            "a weight is not finite; lower the learning rate"
        );
        self.generation += 1;
        let Progress {
            steps,
            loss_scale,
            calm_steps,
            ..
        } = trainer.progress;
        let ranks = rank.map_or(1, Rank::count);
        let position = Position {
            format: FORMAT,
            updates,
            batches: steps,
            loss_scale,
            calm_steps,
            generation: self.generation,
            ranks,
        };
        let write =
            |index: usize| self.write(&position.file_of(index), |out| position.write(out, &own));
        if let Some(rank) = rank {
            (rank.index() > 0)
                .then(|| write(rank.index()))
                .transpose()?;
            rank.exchange("saved", &[])?;
        }
        if self.lock.is_none() {
            return Ok(());
        }
        write(0)?;
        // Another rank may have written its next one already.
        let generation = |name: &str| {
            name.strip_prefix(SHARD)?
                .split_once('-')?
                .0
                .parse::<u64>()
                .ok()
        };
        for file in fs::read_dir(&self.path).into_iter().flatten().flatten() {
            if file
                .file_name()
                .to_str()
                .and_then(generation)
                .is_some_and(|own| own < self.generation)
            {
                // The next save tries again.
                _ = fs::remove_file(file.path());
            }
        }
        self.merge(&State::read(&self.path)?, weights)
    }

    /// Writes the weights as transformers reads them, one at a time.
    fn merge(&self, state: &State, weights: &[Variable]) -> Result<(), Error> {
        // It expects each batch norm to have counted its batches.
        let norms = weights
            .iter()
            .filter_map(|weight| weight.name.strip_suffix("running_mean"));
        let counters: Vec<String> = norms
            .map(|norm| format!("{norm}num_batches_tracked"))
            .collect();
        let shaped = weights
            .iter()
            .filter_map(|weight| Some((&*weight.name, weight.ty.static_shape()?)));
        let tensors: Vec<_> = counters
            .iter()
            .map(|name| (&**name, Vec::new()))
            .chain(shaped)
            .collect();
        let contents = |place: usize, out: &mut dyn Write| {
            if place < counters.len() {
                out.write_all(&state.position.batches.to_le_bytes())
            } else {
                out.write_all(
                    &state
                        .whole(tensors[place].0)
                        .ok_or_else(|| io::Error::other("no rank has saved a weight"))?,
                )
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
