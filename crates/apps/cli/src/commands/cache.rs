//! `schwann cache`.

use std::time::SystemTime;

use anyhow::{Context, Result, anyhow};
use clap::{Args, Subcommand};
use schwann_artifact::cache::{Bucket, Entry, Folder, lru_evictions, parse_size};
use serde::Serialize;

use crate::table::{self, Align};
use crate::{UsageError, terminal};

const EXAMPLES: &str = "\
Examples:
  schwann cache ls
  schwann cache clean --keep 5GB
  SCHWANN_CACHE_URL=s3://models/cache schwann cache clean --bucket";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct Cache {
    #[command(subcommand)]
    action: Action,
}

#[derive(Subcommand)]
enum Action {
    /// List the compiled models, the latest first
    Ls {
        /// Report as JSON
        #[arg(long)]
        json: bool,
    },
    /// Remove compiled models from this machine. Processes that use them are unharmed
    Clean {
        /// Keep the latest, up to this size
        #[arg(long, value_name = "SIZE", default_value = "0", value_parser = size)]
        keep: u64,
        /// Remove them from the S3 bucket instead
        #[arg(long)]
        bucket: bool,
    },
}

#[derive(Serialize)]
struct Report {
    folder: Place,
    bucket: Option<Place>,
}

#[derive(Serialize)]
struct Place {
    url: String,
    bytes: u64,
    limit: Option<u64>,
    entries: Vec<Listed>,
}

#[derive(Serialize)]
struct Listed {
    key: String,
    bytes: u64,
    /// Since it was last used; in a bucket, since it was written.
    age_seconds: u64,
    /// As far as this machine knows.
    model: Option<String>,
}

impl Cache {
    pub fn execute(&self) -> Result<Vec<String>> {
        let schwann_artifact::cache::Cache { folder, bucket } =
            schwann_artifact::cache::Cache::from_environment()
                .map_err(|error| anyhow!(UsageError(error.to_string())))?;
        let about_folder = || format!("cannot use the cache at `{}`", folder.path.display());
        let removed = match self.action {
            Action::Ls { json } => {
                let entries = folder.entries().with_context(about_folder)?;
                let shared = |bucket: &Bucket| {
                    anyhow::Ok(Place::new(
                        bucket.url.clone(),
                        None,
                        entries_of(bucket)?,
                        &folder,
                    ))
                };
                let report = Report {
                    folder: Place::new(
                        folder.path.display().to_string(),
                        Some(folder.limit),
                        entries,
                        &folder,
                    ),
                    bucket: bucket.as_ref().map(shared).transpose()?,
                };
                let places = [Some(&report.folder), report.bucket.as_ref()]
                    .into_iter()
                    .flatten();
                let lines = places
                    .map(Place::lines)
                    .collect::<Vec<_>>()
                    .join(&String::new());
                return if json {
                    table::json(&report)
                } else {
                    Ok(lines)
                };
            }
            Action::Clean {
                keep,
                bucket: false,
            } => folder.trim(keep).with_context(about_folder)?,
            Action::Clean { keep, bucket: true } => {
                let bucket = bucket.context(UsageError(
                    "there is no bucket; set SCHWANN_CACHE_URL to s3://...".into(),
                ))?;
                let removed = lru_evictions(keep, entries_of(&bucket)?);
                removed
                    .iter()
                    .try_for_each(|entry| bucket.remove(entry.key))
                    .with_context(|| about(&bucket))?;
                removed
            }
        };
        let bytes = table::bytes(removed.iter().map(|entry| entry.bytes).sum());
        terminal::note(&format!(
            "Removed {} ({bytes})",
            table::count(removed.len(), "model")
        ));
        Ok(Vec::new())
    }
}

fn about(bucket: &Bucket) -> String {
    format!("cannot use the cache at {}", bucket.url)
}

fn entries_of(bucket: &Bucket) -> Result<Vec<Entry>> {
    bucket.entries().with_context(|| about(bucket))
}

impl Place {
    fn new(url: String, limit: Option<u64>, mut entries: Vec<Entry>, labels: &Folder) -> Self {
        entries.sort_by_key(|entry| std::cmp::Reverse(entry.used));
        let listed = |entry: &Entry| Listed {
            key: entry.key.to_string(),
            bytes: entry.bytes,
            age_seconds: SystemTime::now()
                .duration_since(entry.used)
                .unwrap_or_default()
                .as_secs(),
            model: labels.label(entry.key),
        };
        Self {
            url,
            bytes: entries.iter().map(|entry| entry.bytes).sum(),
            limit,
            entries: entries.iter().map(listed).collect(),
        }
    }

    fn lines(&self) -> Vec<String> {
        use Align::{Left, Right};
        let limit = self
            .limit
            .map(|limit| format!(" of {}", table::bytes(limit)))
            .unwrap_or_default();
        let count = table::count(self.entries.len(), "model");
        let bytes = table::bytes(self.bytes);
        let heading =
            (!self.entries.is_empty()).then(|| ["key", "size", "age", "model"].map(String::from));
        let rows = self.entries.iter().map(|entry| {
            [
                entry.key[..12].into(),
                table::bytes(entry.bytes),
                age(entry.age_seconds),
                entry.model.clone().unwrap_or_default(),
            ]
        });
        let table = table::columns([Left, Right, Right, Left], heading.into_iter().chain(rows));
        [
            vec![format!("{}: {count}, {bytes}{limit}", self.url)],
            table,
        ]
        .concat()
    }
}

fn age(seconds: u64) -> String {
    match seconds {
        86_400.. => format!("{} d", seconds / 86_400),
        3600.. => format!("{} h", seconds / 3600),
        60.. => format!("{} min", seconds / 60),
        _ => format!("{seconds} s"),
    }
}

pub fn size(text: &str) -> Result<u64, &'static str> {
    // A bare number may be meant as models or as gigabytes.
    parse_size(text)
        .filter(|&size| size == 0 || text.contains(char::is_alphabetic))
        .ok_or("give a size, such as 500MB or 20GB")
}
