//! Chooses the column of a table, or the field of JSON objects, that holds the text.

use anyhow::{Result, bail};

use super::Hints;

/// The one that needs no `--column`.
pub const USUAL: &str = "text";
/// How many lines are looked at for a header, or for what the columns hold.
pub const HEAD: usize = 20;

/// The place of `wanted` among `names`. Case, spaces and underscores matter only to tell two apart.
pub fn find(names: &[impl AsRef<str>], wanted: &str) -> Result<Option<usize>> {
    let mut places: Vec<_> = (0..names.len())
        .filter(|&place| plain(names[place].as_ref()) == plain(wanted))
        .collect();
    let count = places.len();
    if count > 1 {
        places.retain(|&place| names[place].as_ref().trim() == wanted);
        if places.len() != 1 {
            bail!("{count} columns are named `{wanted}`; rename all but one");
        }
    }
    Ok(places.pop())
}

pub fn plain(name: &str) -> String {
    name.to_lowercase()
        .replace(|c: char| c.is_whitespace() || c == '_', "")
}

/// The only column with phrases in `cells`, or failing that the only one with letters. Each cell
/// comes with its column.
pub fn infer(names: &[String], cells: &[(usize, String)], hints: &Hints) -> Result<usize> {
    let labels = hints
        .label_column
        .as_ref()
        .map(|name| find(names, name))
        .transpose()?
        .flatten();
    let cells_of = |column| {
        cells
            .iter()
            .filter(move |(own, _)| *own == column && labels != Some(column))
            .map(|(_, cell)| cell.trim())
    };
    let with_phrases: Vec<_> = (0..names.len())
        .filter(|&column| cells_of(column).any(is_phrase))
        .collect();
    // One that is empty so far may be the one that was meant.
    let is_unfilled =
        |column: usize| !names[column].is_empty() && cells_of(column).max() == Some("");
    let with_words: Vec<_> = (0..names.len())
        .filter(|&column| cells_of(column).any(has_letters) || is_unfilled(column))
        .collect();
    match (&with_phrases[..], &with_words[..]) {
        (&[column], _) | (_, &[column]) => Ok(column),
        _ => bail!(
            "it is not clear which column holds the text; give `--column` one of {}",
            list(names)
        ),
    }
}

fn has_letters(cell: &str) -> bool {
    cell.contains(char::is_alphabetic)
}

/// Chinese, Japanese and Thai have no spaces between their words.
fn is_phrase(cell: &str) -> bool {
    let wide_letters = cell
        .chars()
        .filter(|c| c.is_alphabetic() && c.len_utf8() > 2)
        .count();
    has_letters(cell) && cell.contains(char::is_whitespace) || wide_letters > 3
}

pub fn missing(wanted: &str, names: &[String]) -> anyhow::Error {
    anyhow::anyhow!(
        "there is no column `{wanted}`; give `--column` one of {}",
        list(names)
    )
}

pub fn missing_labels(wanted: &str, names: &[String]) -> anyhow::Error {
    anyhow::anyhow!(
        "there is no column `{wanted}` beside the text; give `--label-column` one of {}",
        list(names)
    )
}

fn list(names: &[String]) -> String {
    const MAX_SHOWN: usize = 40;
    let named = names.iter().filter(|name| !name.is_empty());
    let mut shown: Vec<_> = named
        .map(|name| format!("`{}`", crate::table::excerpt(name)))
        .take(MAX_SHOWN + 1)
        .collect();
    if let Some(excess) = shown.get_mut(MAX_SHOWN) {
        *excess = "...".into();
    }
    shown.join(", ")
}
