//! Writes answers as a `.npy` array with one row for each input, and beside it the source of each
//! row.
//!
//! An input that failed keeps its row, as NaN, so that the rows after it stay in their places.

use std::io::{Seek, Write};
use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use schwann::DType;
use schwann::data::{Origin, write_npy_header};
use serde::Serialize;

use super::output::replace;
use super::{Answer, Groups};
use crate::{table, terminal};

/// A line of the file that lies beside the array.
#[derive(Serialize)]
struct SourceLine<'a> {
    row: usize,
    #[serde(flatten)]
    origin: &'a Origin,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    truncated: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

struct Summary {
    shape: Vec<usize>,
    failed: usize,
    blanks: u64,
}

pub fn sources_beside(array: &Path) -> PathBuf {
    array.with_extension("sources.jsonl")
}

pub fn write(path: &Path, groups: Groups) -> Result<()> {
    let beside = sources_beside(path);
    // Both are complete before either is replaced.
    let written = replace(&beside, |sources| {
        replace(path, |array| fill(array, sources, groups))
    })?;
    let Some(Summary {
        shape,
        failed,
        blanks,
    }) = written
    else {
        return Ok(());
    };
    let holes = if failed > 0 {
        format!(", with NaN in {}", table::count(failed, "row"))
    } else {
        String::new()
    };
    let path = path.display();
    let shape = table::shape(&shape);
    let beside = beside.display();
    terminal::note(&format!(
        "Wrote {path} (float32{shape}{holes}), and the source of each row to {beside}"
    ));
    if blanks > 0 {
        terminal::note(&format!(
            "note: the array has no row for {}",
            table::count(blanks as usize, "blank line")
        ));
    }
    Ok(())
}

fn fill(
    array: &mut (impl Write + Seek),
    sources: &mut impl Write,
    groups: Groups,
) -> Result<Option<Summary>> {
    let mut rows = 0;
    let mut failed = 0;
    // Rows of NaN cannot be written until an answer shows how wide they are.
    let mut unwritten_failures = 0;
    let mut blanks = 0;
    let mut row_shape: Option<Vec<usize>> = None;
    // The header is as long for any shape of one or two axes.
    write_npy_header(array, DType::F32, &[0])?;
    for group in groups {
        for entry in group? {
            let error = entry.outcome.as_ref().err().map(ToString::to_string);
            let source = serde_json::to_string(&SourceLine {
                row: rows,
                origin: &entry.origin,
                truncated: entry.is_truncated,
                error,
            })?;
            writeln!(sources, "{}", schwann::text::printable(&source))?;
            rows += 1;
            blanks += entry.blanks_before;
            let values = match &entry.outcome {
                Ok(Answer::Embedding(values)) => {
                    row_shape.get_or_insert_with(|| vec![values.len()]);
                    values.as_slice()
                }
                Ok(Answer::Score(score)) => {
                    row_shape.get_or_insert_default();
                    std::slice::from_ref(score)
                }
                Ok(Answer::Labels(_)) => bail!("an array cannot hold labels"),
                Err(_) => {
                    failed += 1;
                    unwritten_failures += 1;
                    &[]
                }
            };
            let Some(shape) = &row_shape else { continue };
            let holes = std::iter::repeat_n(
                &f32::NAN,
                std::mem::take(&mut unwritten_failures) * shape.iter().product::<usize>(),
            );
            for value in holes.chain(values) {
                array.write_all(&value.to_le_bytes())?;
            }
        }
    }
    let Some(row_shape) = row_shape else {
        return Ok(None);
    };
    let shape = [vec![rows], row_shape].concat();
    array.rewind()?;
    write_npy_header(array, DType::F32, &shape)?;
    sources.flush()?;
    Ok(Some(Summary {
        shape,
        failed,
        blanks,
    }))
}
