//! Chooses the column of a table, or the field of JSON objects, that holds the text.

use super::{DocumentError, Result, excerpt};

/// The column that is read if none is named.
pub const DEFAULT: &str = "text";
/// How many lines are looked at for a header, or for what the columns hold.
pub const SNIFFED_LINES: usize = 20;

/// The index of `wanted` among `names`. Case, spaces and underscores matter only to tell two apart.
pub fn find(names: &[impl AsRef<str>], wanted: &str) -> Result<Option<usize>> {
    let mut indices: Vec<_> = (0..names.len())
        .filter(|&index| normalize(names[index].as_ref()) == normalize(wanted))
        .collect();
    let count = indices.len();
    if count > 1 {
        indices.retain(|&index| names[index].as_ref().trim() == wanted);
        if indices.len() != 1 {
            return Err(DocumentError::DuplicateColumn {
                name: wanted.into(),
                count,
            });
        }
    }
    Ok(indices.pop())
}

pub fn normalize(name: &str) -> String {
    name.to_lowercase()
        .replace(|c: char| c.is_whitespace() || c == '_', "")
}

/// The only column with phrases in `cells`, or failing that the only one with letters. Each cell
/// comes with its column.
pub fn infer(
    names: &[String],
    cells: &[(usize, String)],
    label_column: Option<&str>,
) -> Result<usize> {
    let labels = match label_column {
        Some(name) => find(names, name)?,
        None => None,
    };
    let cells_of = |column| {
        cells
            .iter()
            .filter(move |(own, _)| *own == column && labels != Some(column))
            .map(|(_, cell)| cell.trim())
    };
    let with_phrases: Vec<_> = (0..names.len())
        .filter(|&column| cells_of(column).any(is_phrase))
        .collect();
    // A column that is empty so far may be the one that was meant.
    let is_unfilled =
        |column: usize| !names[column].is_empty() && cells_of(column).max() == Some("");
    let with_words: Vec<_> = (0..names.len())
        .filter(|&column| cells_of(column).any(has_letters) || is_unfilled(column))
        .collect();
    match (&with_phrases[..], &with_words[..]) {
        (&[column], _) | (_, &[column]) => Ok(column),
        _ => Err(DocumentError::AmbiguousColumn {
            columns: list(names),
        }),
    }
}

fn has_letters(cell: &str) -> bool {
    cell.contains(char::is_alphabetic)
}

/// Whether `cell` has several words. Chinese, Japanese and Thai have no spaces between their words.
fn is_phrase(cell: &str) -> bool {
    let wide_letters = cell
        .chars()
        .filter(|c| c.is_alphabetic() && c.len_utf8() > 2)
        .count();
    has_letters(cell) && cell.contains(char::is_whitespace) || wide_letters > 3
}

pub fn missing(wanted: &str, names: &[String]) -> DocumentError {
    DocumentError::NoTextColumn {
        name: wanted.into(),
        columns: list(names),
    }
}

pub fn missing_labels(wanted: &str, names: &[String]) -> DocumentError {
    DocumentError::NoLabelColumn {
        name: wanted.into(),
        columns: list(names),
    }
}

fn list(names: &[String]) -> String {
    const MAX_SHOWN: usize = 40;
    let named = names.iter().filter(|name| !name.is_empty());
    let mut shown: Vec<_> = named
        .map(|name| format!("`{}`", excerpt(name)))
        .take(MAX_SHOWN + 1)
        .collect();
    if let Some(excess) = shown.get_mut(MAX_SHOWN) {
        *excess = "...".into();
    }
    shown.join(", ")
}
