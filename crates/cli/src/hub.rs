//! Tells the hub's client what the readers of checkpoints need.

use std::path::Path;

use schwann_hub::{Cancelled, Error, Kind, Reader, Resolved, Wanted};

const READER: Reader = Reader { files: &schwann_models::SETTINGS, check };

/// The file or folder of `model`, downloaded if it is a hub id.
pub fn resolve_model(model: &Path, wanted: Wanted, cancelled: Cancelled) -> Result<Resolved, Error> {
    schwann_hub::resolve(model, wanted, &READER, cancelled)
}

fn check(folder: &Path, wanted: Wanted) -> Result<Kind, String> {
    let is_encoder = wanted != Wanted::Language && schwann_models::is_encoder(folder);
    let outcome = match wanted {
        Wanted::Preprocessor | Wanted::Config => Ok(()),
        _ if is_encoder => schwann_models::check_encoder(folder, wanted != Wanted::Trainable),
        _ => schwann_models::check_language_model(folder),
    };
    outcome.map_err(|error| error.to_string())?;
    Ok(if is_encoder { Kind::Encoder } else { Kind::Language })
}
