//! Resolves the name of a model with the hub's client.

use std::cell::Cell;
use std::path::Path;

use schwann_checkpoint::hub::{self, Importer, Kind, Wanted};

use super::{Purpose, Resolved};
use crate::error::Cause;
use crate::{Error, ErrorKind};

pub(super) fn resolve(
    model: &Path,
    purpose: Purpose,
    is_cancelled: impl Fn() -> bool,
) -> Result<Resolved, Error> {
    let wanted = match purpose {
        Purpose::Inference => Wanted::Any,
        Purpose::Generation => Wanted::Language,
        Purpose::Training => Wanted::Trainable,
        Purpose::Preprocessor => Wanted::Preprocessor,
        Purpose::Config => Wanted::Config,
    };
    let was_cancelled = Cell::new(false);
    let poll = || {
        was_cancelled.set(was_cancelled.get() || is_cancelled());
        was_cancelled.get()
    };
    match hub::resolve(model, wanted, &IMPORTER, &poll) {
        Ok(hub::Resolved { path, stem }) => Ok(Resolved { path, stem }),
        Err(error) if was_cancelled.get() => {
            Err(Cause::of_kind(ErrorKind::Cancelled, error).into())
        }
        Err(error) => Err(Cause::model(error).into()),
    }
}

/// Tells the hub's client what the importers of checkpoints need.
const IMPORTER: Importer = Importer {
    check,
    external_files: |model| Vec::from_iter(schwann_onnx::external_files(model).unwrap_or_default()),
};

/// Refuses an unsupported checkpoint by its `config.json`, before any weights are downloaded.
fn check(folder: &Path, wanted: Wanted) -> Result<Kind, String> {
    let is_encoder = wanted != Wanted::Language && schwann_architectures::is_encoder(folder);
    let outcome = match wanted {
        Wanted::Preprocessor | Wanted::Config => Ok(()),
        _ if is_encoder => {
            schwann_architectures::check_encoder(folder, wanted != Wanted::Trainable)
        }
        _ => schwann_architectures::check_language_model(folder),
    };
    outcome.map_err(|error| error.to_string())?;
    Ok(if is_encoder {
        Kind::Encoder
    } else {
        Kind::Language
    })
}
