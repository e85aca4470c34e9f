//! NumPy's `.npz` format: a zip archive with one `NAME.npy` for each array.

use std::collections::HashSet;
use std::io::{self, Read, Seek, Write};

use schwann_ir::Tensor;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use crate::{NumpyError, npy};

/// Reads the arrays in `source`, with their names.
pub fn read(source: impl Read + Seek) -> Result<Vec<(String, Tensor)>, NumpyError> {
    let mut archive = ZipArchive::new(source).map_err(NumpyError::NotNpz)?;
    let mut arrays = Vec::new();
    for index in 0..archive.len() {
        let entry = archive.by_index(index)?;
        let file = String::from_utf8_lossy(entry.name_raw());
        let name = file.strip_suffix(".npy").unwrap_or(&file).to_owned();
        match npy::read(entry) {
            Ok(array) => arrays.push((name, array)),
            Err(error) => {
                return Err(NumpyError::InArray {
                    name,
                    error: error.into(),
                });
            }
        }
    }
    Ok(arrays)
}

/// Writes `arrays`. A model may list one output twice, so a repeated name is skipped.
pub fn write<'a>(
    sink: impl Write + Seek,
    arrays: impl IntoIterator<Item = (&'a str, &'a Tensor)>,
) -> io::Result<()> {
    let options = SimpleFileOptions::default()
        .compression_method(CompressionMethod::Stored)
        .large_file(true);
    let mut archive = ZipWriter::new(sink);
    let mut written = HashSet::new();
    for (name, array) in arrays {
        if written.insert(name) {
            archive.start_file(format!("{name}.npy"), options)?;
            npy::write(&mut archive, array)?;
        }
    }
    archive.finish()?.flush()
}
