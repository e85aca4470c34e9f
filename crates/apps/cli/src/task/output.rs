//! Writes answers as they come: as a table, as JSON Lines or as an array.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::mem;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use schwann::data::{Origin, write_atomically};
use serde::Serialize;

use super::{Answer, Entry, Groups, array};
use crate::table::{self, Align, Columns};
use crate::{UsageError, terminal};

pub enum Output<'a> {
    Table,
    Json,
    JsonFile(&'a Path),
    Array(&'a Path),
}

impl<'a> Output<'a> {
    pub fn new(path: Option<&'a Path>, json: bool) -> Result<Self> {
        let Some(path) = path else {
            return Ok(if json { Self::Json } else { Self::Table });
        };
        match path
            .extension()
            .unwrap_or_default()
            .to_ascii_lowercase()
            .to_str()
        {
            Some("jsonl" | "ndjson") => Ok(Self::JsonFile(path)),
            Some("npy") => Ok(Self::Array(path)),
            _ => bail!(UsageError(format!(
                "cannot tell what to write to `{}`; name it .jsonl or .npy",
                path.display()
            ))),
        }
    }

    pub fn files(&self) -> Vec<PathBuf> {
        match *self {
            Self::Table | Self::Json => Vec::new(),
            Self::JsonFile(path) => vec![path.into()],
            Self::Array(path) => vec![path.into(), array::sources_beside(path)],
        }
    }

    /// Writes the answers. A file is left as it was unless there is at least one answer.
    pub fn write(&self, groups: Groups) -> Result<()> {
        match *self {
            Self::Table => {
                let mut columns = Columns::new([Align::Left; 3]);
                let mut has_heading = false;
                print(groups, |group| {
                    let mut lines = Vec::new();
                    for (entry, answer) in answered(group) {
                        if !has_heading {
                            lines.push(heading(entry, answer));
                            has_heading = true;
                        }
                        lines.extend(rows(entry, answer));
                    }
                    Ok(columns.lay_out(lines))
                })
            }
            Self::Json => print(groups, json_lines),
            Self::JsonFile(path) => write_json(path, groups),
            Self::Array(path) => array::write(path, groups),
        }
    }
}

fn answered(group: &[Entry]) -> impl Iterator<Item = (&Entry, &Answer)> {
    group
        .iter()
        .filter_map(|entry| Some((entry, entry.outcome.as_ref().ok()?)))
}

fn print(groups: Groups, mut lines: impl FnMut(&[Entry]) -> Result<Vec<String>>) -> Result<()> {
    for group in groups {
        if !terminal::print(&lines(&group?)?)? {
            break;
        }
    }
    Ok(())
}

fn heading(entry: &Entry, answer: &Answer) -> [String; 3] {
    let name = match answer {
        Answer::Embedding(values) => format!("embedding ({})", table::count(values.len(), "value")),
        Answer::Labels(_) => "score   label".into(),
        Answer::Score(_) => "   score".into(),
    };
    [
        "source".into(),
        name,
        entry.text.as_ref().map_or("", |_| "text").into(),
    ]
}

fn rows(entry: &Entry, answer: &Answer) -> Vec<[String; 3]> {
    const VALUES_SHOWN: usize = 4;
    let cells = match answer {
        Answer::Embedding(values) => {
            let shown: Vec<_> = values
                .iter()
                .take(VALUES_SHOWN)
                .map(|value| format!("{value:7.4}"))
                .collect();
            let more = if values.len() > VALUES_SHOWN {
                " ..."
            } else {
                ""
            };
            vec![shown.join(" ") + more]
        }
        Answer::Labels(labels) => labels
            .iter()
            .map(|one| format!("{:.4}  {}", one.score, one.label))
            .collect(),
        Answer::Score(score) => vec![format!("{score:8.4}")],
    };
    let mark = if entry.is_truncated {
        " (truncated)"
    } else {
        ""
    };
    // Only the first row of an entry names it.
    let mut source = format!("{}{mark}", entry.origin);
    let mut text = entry.text.clone().unwrap_or_default();
    let row = |cell| [mem::take(&mut source), cell, mem::take(&mut text)];
    cells.into_iter().map(row).collect()
}

fn json_lines(group: &[Entry]) -> Result<Vec<String>> {
    #[derive(Serialize)]
    struct Line<'a> {
        #[serde(flatten)]
        origin: &'a Origin,
        #[serde(skip_serializing_if = "Option::is_none")]
        text: Option<&'a str>,
        #[serde(skip_serializing_if = "std::ops::Not::not")]
        truncated: bool,
        #[serde(flatten)]
        answer: &'a Answer,
    }
    let lines = answered(group).map(|(entry, answer)| Line {
        origin: &entry.origin,
        text: entry.text.as_deref(),
        truncated: entry.is_truncated,
        answer,
    });
    Ok(lines
        .map(|line| serde_json::to_string(&line))
        .collect::<Result<_, _>>()?)
}

fn write_json(path: &Path, groups: Groups) -> Result<()> {
    let written = replace(path, |file| {
        let mut count = 0;
        for group in groups {
            for line in json_lines(&group?)? {
                writeln!(file, "{}", schwann::text::printable(&line))?;
                count += 1;
            }
        }
        Ok((count > 0).then_some(count))
    })?;
    if let Some(count) = written {
        terminal::note(&format!(
            "Wrote {} ({})",
            path.display(),
            table::count(count, "line")
        ));
    }
    Ok(())
}

/// Replaces `path` in one step with what `fill` writes, unless that fails or gives none.
pub fn replace<T>(
    path: &Path,
    fill: impl FnOnce(&mut BufWriter<&mut File>) -> Result<Option<T>>,
) -> Result<Option<T>> {
    let mut filled = None;
    let replaced = write_atomically(path, |file| {
        let mut file = BufWriter::new(file);
        match filled.insert(fill(&mut file)) {
            Ok(Some(_)) => file.flush(),
            _ => Err(io::ErrorKind::Interrupted.into()),
        }
    });
    let outcome = match filled {
        Some(Ok(Some(value))) => replaced.map(|()| Some(value)).map_err(Into::into),
        Some(given_up) => given_up,
        None => replaced.map(|()| None).map_err(Into::into),
    };
    outcome.with_context(|| format!("cannot write `{}`", path.display()))
}
