//! Finds the texts or images of a data set on disk, with their labels.

use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};

use schwann_architectures::training::TrainingTask;
use schwann_data::documents::{self, Content, DocumentReader, Format, Source};

use super::load::{Notice, Notify};
use super::splits::{self, DataFile, Split};
use crate::Error;
use crate::error::ensure;
use crate::finetune::{RawExample, RawInput};

const IMAGE_LAYOUT: &str =
    "this model learns from a folder that has a folder of images for each label";

/// A file or a folder of data, which has been listed but not read.
pub(super) struct DataFiles<'a> {
    path: &'a Path,
    task: TrainingTask,
    reader: &'a DocumentReader,
    /// If `path` is a folder, the files in it that the model can read.
    files: Vec<DataFile>,
}

/// Examples that have been read but not encoded.
#[derive(Default)]
pub(super) struct RawData {
    pub examples: Vec<RawExample>,
    /// The origin and the fault of each file or row that gives no example.
    pub problems: Vec<String>,
}

impl<'a> DataFiles<'a> {
    /// Lists the data at `path`. Unless it `finds_splits`, all files are for training.
    pub fn open(
        path: &'a Path,
        task: TrainingTask,
        reader: &'a DocumentReader,
        finds_splits: bool,
    ) -> Result<Self, Error> {
        let shown = path.display();
        ensure!(path.exists(), "there is no file or folder `{shown}`");
        let mut paths = Vec::new();
        if task == TrainingTask::ImageClassification {
            ensure!(path.is_dir(), "`{shown}` is a file; {IMAGE_LAYOUT}");
            for file in documents::files(path) {
                let file = file.map_err(|error| Error::Unsuitable(error.to_string()))?;
                if documents::is_image(&file) {
                    paths.push(file);
                }
            }
            ensure!(
                !paths.is_empty(),
                "`{shown}` holds no images; {IMAGE_LAYOUT}"
            );
        } else if path.is_dir() {
            // What cannot be listed is reported when the folder is read.
            paths.extend(
                documents::files(path)
                    .flatten()
                    .filter(|file| documents::is_text(file)),
            );
        }
        let files = if finds_splits {
            splits::assign(path, paths, task == TrainingTask::ImageClassification)?
        } else {
            splits::unsplit(path, paths)
        };
        Ok(Self {
            path,
            task,
            reader,
            files,
        })
    }

    /// Whether any file is in `split`.
    pub fn has(&self, split: Split) -> bool {
        self.files.iter().any(|file| file.split == Some(split))
    }

    /// Reads the training split, or else the files that are in no split.
    pub fn read_training(&self, notify: Notify) -> Result<RawData, Error> {
        let is_wanted = |split| matches!(split, None | Some(Split::Train));
        ensure!(
            self.files.is_empty() || self.files.iter().any(|file| is_wanted(file.split)),
            "`{}` has only splits for validation or testing, and no `train`",
            self.path.display()
        );
        Ok(self.read(is_wanted, notify))
    }

    /// Reads the validation split, or all files if there is no training split either.
    pub fn read_validation(&self, notify: Notify) -> Result<RawData, Error> {
        if self.has(Split::Validation) {
            return Ok(self.read(|split| split == Some(Split::Validation), notify));
        }
        ensure!(
            !self.has(Split::Train),
            "`{}` has splits, but none for validation; give `--validation` the one to measure on",
            self.path.display()
        );
        Ok(self.read(|_| true, notify))
    }

    /// Tells the user the `treatment` of the files in `split`, if there are any.
    pub fn note(&self, split: Split, treatment: &str, notify: Notify) {
        let mut files = self.files.iter().filter(|file| file.split == Some(split));
        if let Some(first) = files.next() {
            let more = match files.count() {
                0 => String::new(),
                count => format!(" and {count} more"),
            };
            notify(Notice::Note(&format!(
                "{treatment}: `{}`{more}",
                first.path.display()
            )));
        }
    }

    fn read(&self, is_wanted: impl Fn(Option<Split>) -> bool, notify: Notify) -> RawData {
        let files = self.files.iter().filter(|file| is_wanted(file.split));
        if self.task == TrainingTask::ImageClassification {
            label_images(files)
        } else {
            self.read_texts(files.map(|file| file.path.clone()), notify)
        }
    }

    fn read_texts(&self, files: impl Iterator<Item = PathBuf>, notify: Notify) -> RawData {
        // A language model also learns where lines end, so a plain file is one document.
        let is_whole = self.task == TrainingTask::CausalLm && self.reader.options.column.is_none();
        let (sender, notes) = mpsc::channel::<String>();
        let reader = DocumentReader {
            fallback_format: is_whole.then_some(Format::Document),
            selection: Some(Arc::new(files.collect())),
            on_note: Arc::new(move |note| _ = sender.send(note.into())),
            ..self.reader.clone()
        };
        let needs_label = self.task == TrainingTask::TextClassification;
        let mut data = RawData::default();
        for document in reader.read(vec![Source::Path(self.path.into())]) {
            let origin = document.origin.to_string();
            match document.content {
                Ok(Content::Text(text)) if document.label.is_some() == needs_label => {
                    data.examples.push(RawExample {
                        origin,
                        input: RawInput::Text(text),
                        label: document.label,
                    });
                }
                Ok(_) => data.problems.push(format!(
                    "{origin}: it has no label; give a CSV or JSON Lines file"
                )),
                Err(error) => data.problems.push(format!("{origin}: {error}")),
            }
        }
        for note in notes.try_iter() {
            notify(Notice::Note(&note));
        }
        data
    }
}

/// Labels each image with the name of its class's folder.
fn label_images<'a>(files: impl Iterator<Item = &'a DataFile>) -> RawData {
    let mut data = RawData::default();
    for DataFile { path, class, .. } in files {
        let origin = path.display().to_string();
        if class.is_some() {
            data.examples.push(RawExample {
                origin,
                input: RawInput::Image(path.clone()),
                label: class.clone(),
            });
        } else {
            data.problems
                .push(format!("{origin}: it has no label; {IMAGE_LAYOUT}"));
        }
    }
    data
}
