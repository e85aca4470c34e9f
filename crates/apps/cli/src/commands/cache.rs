//! `schwann cache`.

use anyhow::Result;
use clap::{Args, Subcommand};
use schwann::cache::{self, Entry, Tier};
use serde::Serialize;

use crate::table::Align::{Left, Right};
use crate::table::{self, Table};
use crate::terminal;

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
struct CacheListing {
    folder: TierListing,
    bucket: Option<TierListing>,
}

#[derive(Serialize)]
struct TierListing {
    url: String,
    bytes: u64,
    limit: Option<u64>,
    entries: Vec<ListedEntry>,
}

#[derive(Serialize)]
struct ListedEntry {
    key: String,
    bytes: u64,
    /// The time since it was last used; in a bucket, since it was written.
    age_seconds: u64,
    /// Its source and options, if this machine knows them.
    model: Option<String>,
}

impl Cache {
    pub fn execute(&self) -> Result<Vec<String>> {
        let cache = cache::Cache::from_environment()?;
        match self.action {
            Action::Ls { json } => list(&cache, json),
            Action::Clean { keep, bucket } => {
                let tier = if bucket { Tier::Bucket } else { Tier::Folder };
                let removed = cache.trim(tier, keep)?;
                terminal::note(&format!(
                    "Removed {} ({})",
                    table::count(removed.entries, "model"),
                    table::bytes(removed.bytes)
                ));
                Ok(Vec::new())
            }
        }
    }
}

fn list(cache: &cache::Cache, json: bool) -> Result<Vec<String>> {
    let folder = TierListing::new(
        cache.folder().display().to_string(),
        Some(cache.limit()),
        cache.entries(Tier::Folder)?,
    );
    let mut bucket = None;
    if let Some(url) = cache.bucket_url() {
        let entries = cache.entries(Tier::Bucket)?;
        bucket = Some(TierListing::new(url.into(), None, entries));
    }
    if json {
        return table::json(&CacheListing { folder, bucket });
    }
    let mut parts = vec![folder.lines()];
    if let Some(bucket) = bucket {
        parts.push(bucket.lines());
    }
    Ok(table::paragraphs(parts))
}

impl TierListing {
    fn new(url: String, limit: Option<u64>, entries: Vec<Entry>) -> Self {
        let bytes = entries.iter().map(|entry| entry.bytes).sum();
        let entries = entries.into_iter().map(|entry| ListedEntry {
            key: entry.key,
            bytes: entry.bytes,
            age_seconds: entry.used.elapsed().unwrap_or_default().as_secs(),
            model: entry.label,
        });
        Self {
            url,
            bytes,
            limit,
            entries: entries.collect(),
        }
    }

    fn lines(&self) -> Vec<String> {
        let count = table::count(self.entries.len(), "model");
        let mut title = format!("{}: {count}, {}", self.url, table::bytes(self.bytes));
        if let Some(limit) = self.limit {
            title += &format!(" of {}", table::bytes(limit));
        }
        if self.entries.is_empty() {
            return vec![title];
        }
        let mut table = Table::new([
            ("key", Left),
            ("size", Right),
            ("age", Right),
            ("model", Left),
        ]);
        for entry in &self.entries {
            table.push([
                entry.key[..12].into(),
                table::bytes(entry.bytes),
                age(entry.age_seconds),
                entry.model.clone().unwrap_or_default(),
            ]);
        }
        [vec![title], table.lines()].concat()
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

/// Parses the value of an option that is a size in bytes.
pub fn size(text: &str) -> Result<u64, &'static str> {
    // A bare number may be meant as models or as gigabytes.
    schwann::text::parse_bytes(text)
        .filter(|&size| size == 0 || text.contains(char::is_alphabetic))
        .ok_or("give a size, such as 500MB or 20GB")
}
