//! Resolves the name of a model in a build without the feature `hub`.

use std::path::Path;

use schwann_checkpoint::model_name::{HubId, stem};

use super::{Purpose, Resolved};
use crate::Error;
use crate::error::Cause;
use crate::features::lacking;

pub(super) fn resolve(
    model: &Path,
    _purpose: Purpose,
    _is_cancelled: impl Fn() -> bool,
) -> Result<Resolved, Error> {
    let name = model.to_string_lossy();
    // The error for a missing file would quote a URL, with any password.
    if name.contains("://") && !model.exists() {
        return Err(
            Cause::model("the model's name is a URL; download it and give its path").into(),
        );
    }
    if HubId::recognize(model).is_some() {
        let request = format!("`{name}` is not a local file, and fetching it from the hub");
        return Err(Cause::model(lacking("hub", &request)).into());
    }
    Ok(Resolved {
        path: model.into(),
        stem: stem(model),
    })
}
