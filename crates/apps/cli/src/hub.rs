//! Tells the hub's client what the readers of checkpoints need.

use std::path::Path;

use schwann_checkpoint::hub::{Cancelled, Error, Kind, Reader, Resolved, Wanted};

const READER: Reader = Reader {
    files: &schwann_architectures::SETTINGS,
    check,
};

/// The file or folder of `model`, downloaded if it is a hub id.
pub fn resolve_model(
    model: &Path,
    wanted: Wanted,
    cancelled: Cancelled,
) -> Result<Resolved, Error> {
    schwann_checkpoint::hub::resolve(model, wanted, &READER, cancelled)
}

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
