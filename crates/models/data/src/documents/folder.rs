//! The files in a folder and below it, in the order of their names.

use std::path::{Path, PathBuf};

use same_file::Handle;
use walkdir::WalkDir;

use super::reader::{Documents, failed};
use super::{DocumentError, DocumentReader, format};

/// The files below `folder`, sorted by name. Leaves out what is hidden, such as the `._` file that
/// macOS puts beside each one that it copies, and the thumbnails that Synology's servers keep in
/// `@eaDir`.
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

impl DocumentReader {
    pub(super) fn read_folder(self, folder: PathBuf) -> Documents {
        let mut wanted = 0;
        let mut others = 0;
        let mut example = None;
        for file in files(&folder)
            .flatten()
            .filter(|file| !self.is_output(file))
        {
            if self.has_wanted_extension(&file) {
                wanted += 1;
            } else {
                others += 1;
                example.get_or_insert(file);
            }
        }
        let name = folder.display().to_string();
        if wanted == 0 {
            let kind = if self.reads_images {
                "images"
            } else {
                ".txt, .md, .rst, .csv, .tsv or .jsonl files"
            };
            return failed(&name, DocumentError::NoMatchingFiles(kind));
        }
        if let Some(example) = example {
            let more = if others > 1 {
                format!(" and {} more", others - 1)
            } else {
                String::new()
            };
            self.note(&format!(
                "passing over files of other kinds: `{}`{more}",
                example.display()
            ));
        }
        Box::new(files(&folder).flat_map(move |file| match file {
            Ok(file) if self.wants(&file) => self.read_file(&file),
            Ok(_) => Box::new(std::iter::empty()),
            Err(error) => {
                let path = error
                    .path()
                    .map_or(name.clone(), |path| path.display().to_string());
                let cause = error.io_error().map_or(
                    "it links to a folder that holds it".into(),
                    ToString::to_string,
                );
                failed(&path, DocumentError::Open(cause))
            }
        }))
    }

    pub(super) fn wants(&self, file: &Path) -> bool {
        let is_selected = self
            .selection
            .as_ref()
            .is_none_or(|selection| selection.contains(file));
        is_selected && self.has_wanted_extension(file) && !self.is_output(file)
    }

    fn has_wanted_extension(&self, file: &Path) -> bool {
        if self.reads_images {
            format::is_image(file)
        } else {
            format::is_text(file)
        }
    }

    /// Whether this process writes to `file`. Reading the file that stdout is redirected to would
    /// never end.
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
