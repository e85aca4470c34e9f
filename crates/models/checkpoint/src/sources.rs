//! The files that a model is made from, for whoever must know when it has changed.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use crate::file_names::{COMPANIONS, CONFIG, MODULES};
use crate::folder::{module_folder, weight_files};
use crate::{Config, ModelFiles};

/// The files that come with the checkpoint, GGUF file or ONNX file at `path`, by names that do not
/// depend on where it is. A file that cannot be understood hides the ones that it would name;
/// importing fails on it too.
pub fn sources(path: &Path) -> BTreeMap<String, PathBuf> {
    let files = ModelFiles::around(path);
    let mut found = BTreeMap::new();
    if path.is_file() && crate::is_checkpoint(path) {
        return later_parts(path).unwrap_or_default();
    }
    if path.is_dir() || files.has_preprocessing() {
        found.extend(
            COMPANIONS
                .iter()
                .filter_map(|name| Some((name.to_string(), files.find(name)?))),
        );
    }
    let list = found.get(MODULES).cloned().unwrap_or_default();
    let modules = Config::read_list(&list).unwrap_or_default();
    let modules = modules
        .iter()
        .filter_map(|module| module_folder(module, &list).ok());
    for (place, folder) in [path.into()].into_iter().chain(modules).enumerate() {
        let own = weight_files(&folder)
            .unwrap_or_default()
            .into_iter()
            .chain([folder.join(CONFIG)]);
        for file in own.filter(|file| file.exists()) {
            found.insert(
                format!("{place}/{}", file.file_name().unwrap_or_default().display()),
                file,
            );
        }
    }
    found
}

/// Of a GGUF file with a name like `model-00001-of-00003.gguf`.
fn later_parts(first: &Path) -> Option<BTreeMap<String, PathBuf>> {
    let (stem, count) = first.file_name()?.to_str()?.rsplit_once("-00001-of-")?;
    let ending = |part: usize| format!("-{part:05}-of-{count}");
    let parts = (2..).map(|part| {
        (
            ending(part),
            first.with_file_name(format!("{stem}{}", ending(part))),
        )
    });
    Some(
        parts
            .take_while(|(_, file)| fs::exists(file).unwrap_or(false))
            .collect(),
    )
}
