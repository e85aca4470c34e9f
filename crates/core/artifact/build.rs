//! Fingerprints the sources that a compiled model depends on, so that two builds of one version do
//! not take each other's prepared buffers or cached models.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::{fs, io};

const SOURCES: [&str; 14] = [
    "api/schwann",
    "backends/cpu",
    "core/artifact",
    "core/compiler",
    "core/ir",
    "core/runtime",
    "import/decompose",
    "import/onnx",
    "import/stablehlo",
    "import/torch",
    "models/architectures",
    "models/checkpoint",
    "models/data",
    "train/autodiff",
];

fn main() -> io::Result<()> {
    let mut hasher = DefaultHasher::new();
    // A published crate has no siblings, and its version says it all.
    let folders = SOURCES.map(|name| Path::new("../..").join(name).join("src"));
    for folder in folders.into_iter().filter(|folder| folder.is_dir()) {
        println!("cargo::rerun-if-changed={}", folder.display());
        add(&folder, &mut hasher)?;
    }
    println!(
        "cargo::rustc-env=SOURCES_FINGERPRINT={:016x}",
        hasher.finish()
    );
    Ok(())
}

fn add(path: &Path, hasher: &mut DefaultHasher) -> io::Result<()> {
    if !path.is_dir() {
        return fs::read(path).map(|contents| contents.hash(hasher));
    }
    let mut entries = fs::read_dir(path)?
        .map(|entry| Ok(entry?.path()))
        .collect::<io::Result<Vec<_>>>()?;
    entries.retain(|entry| {
        entry.is_dir() || entry.extension().is_some_and(|extension| extension == "rs")
    });
    entries.sort();
    entries.iter().try_for_each(|entry| add(entry, hasher))
}
