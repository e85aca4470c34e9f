//! `--samples`: the files that a model's error is measured on.

use std::fs::{self, File};
use std::io::{self, BufReader};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use schwann::Samples;

use crate::npz;

/// The samples at `path`: one `.npz` file of inputs, or a folder of them.
pub fn open_samples(path: &Path) -> Result<Samples> {
    let files = list(path).with_context(|| format!("cannot read the samples in `{}`", path.display()))?;
    ensure!(
        !files.is_empty(),
        "`{}` holds no samples; give a .npz file of inputs, or a folder of them",
        path.display()
    );
    Ok(Samples::new(files.len(), move |index| {
        let read = || npz::read(BufReader::new(File::open(&files[index])?));
        read().with_context(|| format!("cannot read `{}`", files[index].display()))
    }))
}

fn list(path: &Path) -> io::Result<Vec<PathBuf>> {
    if !path.metadata()?.is_dir() {
        return Ok(vec![path.into()]);
    }
    let mut files = fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?;
    // macOS leaves a hidden file of the same kind beside each one that it copies.
    let is_hidden = |file: &Path| file.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"."));
    files.retain(|file| {
        file.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("npz")) && !is_hidden(file)
    });
    files.sort();
    Ok(files)
}
