//! The folder of a run: a Hugging Face checkpoint, and what it takes to go on.
//!
//! Every file is replaced in one step. All that a run resumes from is in one of them, so no end can leave two that disagree.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use schwann_artifact::write_atomically;
use schwann_ir::Variable;
use schwann_models::training::{WEIGHTS, read_tensors, write_tensors};
use schwann_runtime::lend_zeros;
use schwann_train::{Progress, Trainer};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{Error, ensure};

/// The settings and the data of the run. It also marks the folder as one that may be written to.
const RECIPE: &str = "training.json";
/// The variables, the optimizer's among them.
const STATE: &str = "training-state.safetensors";
/// The note in that which holds a [`Position`].
const POSITION: &str = "schwann";
const FORMAT: u32 = 1;

/// How far a run has come.
#[derive(Serialize, Deserialize)]
struct Position {
    format: u32,
    updates: usize,
    batches: u64,
    loss_scale: f64,
    calm_steps: u64,
}

/// A folder that no other run can have while this lives.
pub struct Folder {
    path: PathBuf,
    _lock: File,
}

impl Folder {
    /// It must be new or empty; or, for a run that `resumes`, hold one.
    pub fn open(path: &Path, resumes: bool) -> Result<Self, Error> {
        let (failed, shown) = (|error| Error::Write { path: path.into(), error }, path.display());
        fs::create_dir_all(path).map_err(failed)?;
        let lock = File::open(path).map_err(failed)?;
        ensure!(!matches!(lock.try_lock(), Err(fs::TryLockError::WouldBlock)), "another run is writing to `{shown}`");
        let files = fs::read_dir(path).and_then(Iterator::collect::<io::Result<Vec<_>>>).map_err(failed)?;
        let is_partial = |file: &fs::DirEntry| {
            file.file_name().to_str().is_some_and(|name| name.starts_with(".schwann-") && name.ends_with(".partial"))
        };
        if path.join(RECIPE).exists() {
            // The state is written first, so it has been deleted.
            let is_over = path.join(WEIGHTS).exists() && !path.join(STATE).exists();
            ensure!(!is_over, "the run in `{shown}` is over, since it has no `{STATE}`; give `-o` another folder");
            ensure!(resumes, "`{shown}` holds a run already; go on with `--resume`, or give `-o` another folder");
        } else {
            ensure!(files.iter().all(is_partial), "`{shown}` holds other files; give `-o` a new or empty folder");
        }
        files
            .iter()
            .filter(|file| is_partial(file))
            .try_for_each(|file| fs::remove_file(file.path()))
            .map_err(failed)?;
        Ok(Self { path: path.into(), _lock: lock })
    }

    /// Records `recipe`, or checks it against that of a run that has been saved; and writes the other `files`.
    pub(crate) fn begin(&self, recipe: &Value, files: &[(&str, Vec<u8>)]) -> Result<(), Error> {
        if self.path.join(STATE).exists() {
            let text = fs::read(self.path.join(RECIPE)).unwrap_or_default();
            let earlier: BTreeMap<String, Value> = serde_json::from_slice(&text).unwrap_or_default();
            ensure!(
                !earlier.is_empty(),
                "`{}` is damaged, so the run cannot be resumed",
                self.path.join(RECIPE).display()
            );
            // The seed splits the data, so that is the last thing to blame.
            let (data, others): (Vec<_>, Vec<_>) = earlier.into_iter().partition(|(name, _)| name == "data");
            for (name, value) in others.into_iter().chain(data) {
                let own = &recipe[&name];
                ensure!(
                    *own == value,
                    "the run began with another `{name}` ({value}, not {own}); resume it as it began"
                );
            }
        }
        self.write(RECIPE, |out| writeln!(out, "{recipe:#}"))?;
        files.iter().try_for_each(|(name, contents)| self.write(name, |out| out.write_all(contents)))
    }

    /// Gives `trainer` what was saved last, and tells the number of its updates; `None` if nothing was.
    pub(crate) fn restore(&self, trainer: &mut Trainer) -> Result<Option<usize>, Error> {
        let path = self.path.join(STATE);
        if !path.exists() {
            return Ok(None);
        }
        let (notes, tensors) = read_tensors(&path)?;
        let position = notes.get(POSITION).and_then(|note| serde_json::from_str::<Position>(note).ok());
        let Some(Position { format: ..=FORMAT, updates, batches, loss_scale, calm_steps }) = position else {
            return Err(Error::Unsuitable(format!(
                "`{}` is damaged, or from a later release of schwann",
                path.display()
            )));
        };
        for (name, bytes) in tensors {
            let mut memory = lend_zeros(bytes.len()).map_err(schwann_train::Error::Run)?;
            (*memory).as_mut().copy_from_slice(&bytes);
            trainer.variables.insert(name.into(), memory);
        }
        trainer.progress = Progress { steps: batches, loss_scale, calm_steps, ..trainer.progress };
        Ok(Some(updates))
    }

    /// Saves all that `trainer` has after so many `updates`, and its `weights` as those of the checkpoint.
    pub(crate) fn save(&self, trainer: &Trainer, weights: &[Variable], updates: usize) -> Result<(), Error> {
        let memories = || trainer.variables.iter().map(|(name, memory)| (&**name, (**memory).as_ref()));
        // Without an early exit, so that it is vectorized.
        let is_finite =
            |bytes: &[u8]| bytes.as_chunks().0.iter().fold(true, |all, &own| all & f32::from_le_bytes(own).is_finite());
        if !memories().all(|(_, bytes)| is_finite(bytes)) {
            return Err(Error::Unsuitable("a weight is not finite; lower the learning rate".into()));
        }
        let Progress { steps, loss_scale, calm_steps, .. } = trainer.progress;
        let position = Position { format: FORMAT, updates, batches: steps, loss_scale, calm_steps };
        let position = serde_json::to_string(&position).expect("it is plain data");
        let counts: Vec<[usize; 1]> = memories().map(|(_, bytes)| [bytes.len() / size_of::<f32>()]).collect();
        let state: Vec<_> = memories().zip(&counts).map(|((name, bytes), count)| (name, &count[..], bytes)).collect();
        self.write(STATE, |out| write_tensors(out, &[(POSITION, &position)], &state))?;

        let shapes: Vec<Vec<usize>> = weights.iter().filter_map(|weight| weight.ty.static_shape()).collect();
        let tensors = weights
            .iter()
            .zip(&shapes)
            .map(|(weight, shape)| (&*weight.name, &shape[..], (*trainer.variables[&weight.name]).as_ref()));
        // transformers expects each batch norm to have counted its batches.
        let norms = weights.iter().filter_map(|weight| weight.name.strip_suffix("running_mean"));
        let (counters, count): (Vec<String>, _) =
            (norms.map(|norm| format!("{norm}num_batches_tracked")).collect(), steps.to_le_bytes());
        let tensors: Vec<_> = counters.iter().map(|name| (&**name, &[][..], &count[..])).chain(tensors).collect();
        self.write(WEIGHTS, |out| write_tensors(out, &[("format", "pt")], &tensors))
    }

    fn write(&self, name: &str, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<(), Error> {
        let path = self.path.join(name);
        write_atomically(&path, |file| write(file)).map_err(|error| Error::Write { path, error })
    }
}
