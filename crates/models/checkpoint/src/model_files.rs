//! Finds the files that come with a model, such as its tokenizer.

use std::path::{Path, PathBuf};

use crate::file_names::{COMPANIONS, PREPROCESSOR_CONFIG, TOKENIZER, WORD_PIECES};
use crate::{Config, Result};

/// The files in a checkpoint folder, or those beside a model file and one folder above it.
pub struct ModelFiles<'a> {
    /// The checkpoint folder or the model file.
    pub model: &'a Path,
    /// Where to search, the nearest first.
    folders: Vec<PathBuf>,
}

impl<'a> ModelFiles<'a> {
    /// The files of `model`, which is a checkpoint folder or a model file.
    pub fn around(model: &'a Path) -> Self {
        let folders = if model.is_dir() {
            vec![model.into()]
        } else {
            // Links are not followed: in the hub's cache they lead away from the other files.
            let file = std::path::absolute(model).unwrap_or_else(|_| model.into());
            file.ancestors()
                .skip(1)
                .take(2)
                .map(Path::to_path_buf)
                .collect()
        };
        Self { model, folders }
    }

    /// Whether there is a `tokenizer.json` or a `vocab.txt`.
    pub fn has_tokenizer(&self) -> bool {
        self.find(TOKENIZER).is_some() || self.find(WORD_PIECES).is_some()
    }

    /// Whether there is a `preprocessor_config.json`.
    pub fn has_image_processor(&self) -> bool {
        self.find(PREPROCESSOR_CONFIG).is_some()
    }

    /// Whether there is a tokenizer or an image processor. Without either, no other file beside an
    /// ONNX model is read.
    pub fn has_preprocessing(&self) -> bool {
        self.has_tokenizer() || self.has_image_processor()
    }

    /// The path of the nearest file called `name`, which is one of the
    /// [`file_names`](crate::file_names).
    pub fn find(&self, name: &str) -> Option<PathBuf> {
        debug_assert!(
            COMPANIONS.contains(&name),
            "the compile cache would not notice {name} change"
        );
        self.folders
            .iter()
            .map(|folder| folder.join(name))
            .find(|path| path.exists())
    }

    /// The fields of the JSON file called `name`. A file that does not exist has no fields.
    pub fn config(&self, name: &str) -> Result<Config> {
        match self.find(name) {
            Some(path) => Config::read(&path),
            None => Ok(Config::new(name.as_ref(), Default::default())),
        }
    }
}
