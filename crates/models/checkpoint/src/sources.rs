//! Lists the files that a model is made from, so that the compile cache notices when one changes.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::file_names::{COMPANIONS, CONFIG, MODULES};
use crate::folder::{module_folder, weight_files};
use crate::{Config, ModelFiles};

/// The files that come with the checkpoint, GGUF file or ONNX file at `path`, by names that do not
/// depend on where it is. If an index or a list of modules cannot be parsed, the files that it
/// names are left out; importing fails on it too.
pub fn sources(path: &Path) -> BTreeMap<String, PathBuf> {
    let files = ModelFiles::around(path);
    let mut found = BTreeMap::new();
    if path.is_file() && crate::is_checkpoint(path) {
        return later_parts(path).unwrap_or_default();
    }
    if path.is_dir() || files.has_preprocessing() {
        for name in COMPANIONS {
            if let Some(file) = files.find(name) {
                found.insert(name.into(), file);
            }
        }
    }
    let mut folders = vec![path.to_path_buf()];
    if let Some(list) = found.get(MODULES) {
        for module in Config::read_list(list).unwrap_or_default() {
            folders.extend(module_folder(&module, list));
        }
    }
    for (index, folder) in folders.iter().enumerate() {
        let weights = weight_files(folder).unwrap_or_default();
        for file in weights.into_iter().chain([folder.join(CONFIG)]) {
            if file.exists() {
                let name = file.file_name().unwrap_or_default().display();
                found.insert(format!("{index}/{name}"), file);
            }
        }
    }
    found
}

/// The other parts of a split GGUF file, whose `first` part has a name like
/// `model-00001-of-00003.gguf`.
fn later_parts(first: &Path) -> Option<BTreeMap<String, PathBuf>> {
    let (stem, count) = first.file_name()?.to_str()?.rsplit_once("-00001-of-")?;
    let mut parts = BTreeMap::new();
    for part in 2_usize.. {
        let suffix = format!("-{part:05}-of-{count}");
        let file = first.with_file_name(format!("{stem}{suffix}"));
        if !file.exists() {
            break;
        }
        parts.insert(suffix, file);
    }
    Some(parts)
}
