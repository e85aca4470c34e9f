//! The files in a folder and below it, in the order of their names.

use std::path::{Path, PathBuf};

use anyhow::anyhow;
use same_file::Handle;
use walkdir::WalkDir;

use super::{Document, Documents, Reader, format, only};
use crate::terminal;

/// Leaves out what is hidden, such as the `._` file that macOS puts beside each one that it copies,
/// and the thumbnails that Synology's servers keep in `@eaDir`.
pub fn files(folder: &Path) -> impl Iterator<Item = Result<PathBuf, walkdir::Error>> + use<> {
    let entries = WalkDir::new(folder)
        .follow_links(true)
        .sort_by_file_name()
        .into_iter();
    entries
        .filter_entry(|entry| {
            let is_hidden = entry.file_name().as_encoded_bytes().starts_with(b".")
                || entry.file_name() == "@eaDir";
            entry.depth() == 0 || !is_hidden
        })
        .filter(|entry| {
            entry
                .as_ref()
                .map_or(true, |entry| entry.file_type().is_file())
        })
        .map(|entry| Ok(entry?.into_path()))
}

impl Reader {
    pub(super) fn folder(self, folder: PathBuf) -> Documents {
        let mut taken = 0;
        let mut others = 0;
        let mut example = None;
        for file in files(&folder)
            .flatten()
            .filter(|file| !self.is_output(file))
        {
            if self.is_of_its_kind(&file) {
                taken += 1;
            } else {
                others += 1;
                example.get_or_insert(file);
            }
        }
        let name = folder.display().to_string();
        if taken == 0 {
            let kind = if self.reads_images {
                "images"
            } else {
                ".txt, .md, .rst, .csv, .tsv or .jsonl files"
            };
            return only(Document::new(
                name,
                None,
                Err(anyhow!(
                    "the folder holds no {kind}, which this model reads"
                )),
            ));
        }
        if let Some(example) = example {
            let more = if others > 1 {
                format!(" and {} more", others - 1)
            } else {
                String::new()
            };
            terminal::note(&format!(
                "note: passing over files of other kinds: `{}`{more}",
                example.display()
            ));
        }
        Box::new(files(&folder).flat_map(move |file| match file {
            Ok(file) if self.wants(&file) => self.file(&file),
            Ok(_) => Box::new(std::iter::empty()),
            Err(error) => {
                let path = error
                    .path()
                    .map_or(name.clone(), |path| path.display().to_string());
                let cause = error.io_error().map_or(
                    "it links to a folder that holds it".into(),
                    ToString::to_string,
                );
                only(Document::new(
                    path,
                    None,
                    Err(anyhow!("cannot open it: {cause}")),
                ))
            }
        }))
    }

    pub(super) fn wants(&self, file: &Path) -> bool {
        let is_selected = self
            .selection
            .as_ref()
            .is_none_or(|selection| selection.contains(file));
        is_selected && self.is_of_its_kind(file) && !self.is_output(file)
    }

    fn is_of_its_kind(&self, file: &Path) -> bool {
        if self.reads_images {
            format::is_image(file)
        } else {
            format::is_text(file)
        }
    }

    /// Reading the file that stdout leads to would never end.
    fn is_output(&self, file: &Path) -> bool {
        let Ok(file) = Handle::from_path(file) else {
            return false;
        };
        let outputs = self
            .outputs
            .iter()
            .filter(|output| output.is_file())
            .map(Handle::from_path);
        outputs
            .chain([Handle::stdout(), Handle::stderr()])
            .flatten()
            .any(|output| output == file)
    }
}
