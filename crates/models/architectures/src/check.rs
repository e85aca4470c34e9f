//! Checks a checkpoint folder by its `config.json` alone, so that no weights are downloaded only to
//! be refused.

use std::path::Path;

use schwann_checkpoint::file_names::CONFIG;
use schwann_checkpoint::{Config, Result};

use crate::{decoders, encoders};

/// Fails unless `folder` has the architecture of a supported language model.
pub fn check_language_model(folder: &Path) -> Result<()> {
    decoders::find(&Config::read(&folder.join(CONFIG))?).map(drop)
}

/// Fails unless `folder` has the architecture of a supported encoder. Its head is checked only if
/// `keeps_head` is set; training may replace it.
pub fn check_encoder(folder: &Path, keeps_head: bool) -> Result<()> {
    let config = Config::read(&folder.join(CONFIG))?;
    encoders::find(&config)?;
    if keeps_head {
        encoders::label_count(&config)?;
    }
    Ok(())
}
