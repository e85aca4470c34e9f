//! NumPy's `.npz` format: a zip archive with one `NAME.npy` for each array.

use std::collections::HashSet;
use std::io::{self, BufWriter, Read, Seek, Write};
use std::path::Path;

use anyhow::{Context, Result};
use schwann::{Outputs, Tensor};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use crate::npy;

pub fn read(source: impl Read + Seek) -> Result<Vec<(String, Tensor)>> {
    let mut archive = ZipArchive::new(source).context("it is not a whole .npz file")?;
    let count = archive.len();
    let read_entry = |index| {
        let entry = archive.by_index(index)?;
        let file = String::from_utf8_lossy(entry.name_raw()).into_owned();
        let name = file.strip_suffix(".npy").unwrap_or(&file);
        Ok((
            name.into(),
            npy::read(entry).with_context(|| format!("array `{name}`"))?,
        ))
    };
    (0..count).map(read_entry).collect()
}

/// An existing file is replaced in one step, or not at all.
pub fn write(path: &Path, outputs: &Outputs) -> Result<()> {
    schwann_os::write_atomically(path, |file| write_archive(BufWriter::new(file), outputs))
        .with_context(|| format!("cannot write `{}`", path.display()))
}

fn write_archive(sink: impl Write + Seek, outputs: &Outputs) -> io::Result<()> {
    let options = SimpleFileOptions::default()
        .compression_method(CompressionMethod::Stored)
        .large_file(true);
    let mut archive = ZipWriter::new(sink);
    let mut written = HashSet::new();
    // A model may list one output twice.
    for (name, tensor) in outputs.tensors().filter(|&(name, _)| written.insert(name)) {
        archive.start_file(format!("{name}.npy"), options)?;
        npy::write(&mut archive, tensor)?;
    }
    archive.finish()?.flush()
}
