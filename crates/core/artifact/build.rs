//! Fingerprints the sources that a compiled model depends on, so that two builds of one version do
//! not take each other's prepared buffers or cached models.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;
use std::{fs, io};

/// The groups of crates whose code decides what a model compiles to.
const GROUPS: [&str; 6] = ["api", "backends", "core", "import", "models", "train"];

fn main() -> io::Result<()> {
    let mut sources = Vec::new();
    for group in GROUPS {
        // A published crate has no siblings, and its version says it all.
        let Ok(crates) = fs::read_dir(Path::new("../..").join(group)) else {
            continue;
        };
        for entry in crates {
            sources.push(entry?.path().join("src"));
        }
    }
    sources.retain(|folder| folder.is_dir());
    sources.sort();
    let mut hasher = DefaultHasher::new();
    for folder in sources {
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
