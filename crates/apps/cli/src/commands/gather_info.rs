//! `schwann gather-info`. All that goes in is named here, so that nothing secret gets in by being
//! nearby.

use std::env;
use std::io::Write;
use std::panic::{self, UnwindSafe};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::Args;
use schwann::Options;
use schwann::data::write_atomically;
use zip::ZipWriter;
use zip::write::SimpleFileOptions;

use super::ls;
use crate::{UsageError, table, terminal};

/// Of the environment variables with these prefixes, only the names are reported.
const RELATED_PREFIXES: [&str; 4] = ["AWS_", "HF_", "SCHWANN_", "SSL_CERT_"];
/// The variables whose values are reported too.
const HARMLESS: [&str; 8] = [
    "AWS_REGION",
    "HF_HUB_OFFLINE",
    "SCHWANN_CACHE_SIZE",
    "SCHWANN_COUNTERS",
    "SCHWANN_ISA",
    "SCHWANN_LOG",
    "SCHWANN_NUM_CORES",
    "SCHWANN_VISIBLE_CORES",
];

const EXAMPLES: &str = "\
It holds no weights, inputs, command lines, tokens or keys. It does hold the names of open models and their tags.

Examples:
  schwann gather-info
  schwann gather-info model.onnx -o report.zip";

#[derive(Args)]
#[command(after_help = EXAMPLES)]
pub struct GatherInfo {
    /// Also tell the inputs, outputs and kernels of these models, or why they fail
    #[arg(value_name = "MODEL")]
    models: Vec<PathBuf>,
    /// The archive to write
    #[arg(
        short,
        long,
        value_name = "OUT.zip",
        default_value = "schwann-info.zip"
    )]
    output: PathBuf,
}

impl GatherInfo {
    pub fn execute(&self) -> Result<Vec<String>> {
        let is_zip = self
            .output
            .extension()
            .is_some_and(|extension| extension == "zip");
        ensure!(
            is_zip,
            UsageError("the report is an archive; give `-o` a .zip file".into())
        );
        let files = self.files();
        let written = write_atomically(&self.output, |file| {
            let mut archive = ZipWriter::new(file);
            for (name, contents) in &files {
                archive.start_file(name, SimpleFileOptions::default())?;
                archive.write_all(contents.as_bytes())?;
            }
            Ok(archive.finish().map(drop)?)
        });
        written.with_context(|| format!("cannot write `{}`", self.output.display()))?;
        terminal::note(&format!(
            "Wrote {} ({})",
            self.output.display(),
            table::count(files.len(), "file")
        ));
        Ok(Vec::new())
    }

    /// The name and the contents of each file of the archive.
    fn files(&self) -> Vec<(String, String)> {
        let version = format!(
            "schwann {} on {} {}\n",
            schwann::VERSION,
            env::consts::OS,
            env::consts::ARCH
        );
        let inventory = text_or_error(|| table::json(&ls::Inventory::take()?));
        let mut files = vec![
            ("version.txt".into(), version),
            ("environment.txt".into(), environment()),
            ("ls.json".into(), inventory),
        ];
        for (path, text) in schwann::system::diagnostic_files() {
            files.push((path.trim_start_matches('/').into(), text));
        }
        for (model, number) in self.models.iter().zip(1..) {
            let name = without_credentials(&model.to_string_lossy());
            let text = format!("{name}\n{}", text_or_error(|| describe(model)));
            files.push((format!("model-{number}.txt"), text));
        }
        files
    }
}

fn describe(model: &Path) -> Result<Vec<String>> {
    let model = schwann::compile(model, &Options::new().cache(false))?;
    table::json(&model.describe())
}

/// The text of `lines`, or of its error. A report is wanted most where schwann has a bug, so a
/// panic does not end it.
fn text_or_error(lines: impl FnOnce() -> Result<Vec<String>> + UnwindSafe) -> String {
    let why = match panic::catch_unwind(lines) {
        Ok(Ok(lines)) => return lines.join("\n") + "\n",
        Ok(Err(error)) => format!("{error:#}"),
        Err(panic) => schwann::Error::from_panic(&*panic).to_string(),
    };
    let words: Vec<_> = why.split(' ').map(without_credentials).collect();
    format!("error: {}\n", words.join(" "))
}

/// The URL of a hub or a proxy may begin with a password, and that of a download may end with a
/// signature.
fn without_credentials(word: &str) -> String {
    let Some((scheme, rest)) = word.split_once("://") else {
        return word.into();
    };
    let rest = rest.rsplit_once('@').map_or(rest, |(_, location)| location);
    format!(
        "{scheme}://{}",
        rest.split_once('?').map_or(rest, |(location, _)| location)
    )
}

fn environment() -> String {
    let mut lines = Vec::new();
    for (name, value) in env::vars_os() {
        let Some(name) = name.to_str() else { continue };
        if HARMLESS.contains(&name) {
            lines.push(format!("{name}={}\n", value.display()));
        } else if RELATED_PREFIXES.iter().any(|start| name.starts_with(start)) {
            lines.push(format!("{name} is set\n"));
        }
    }
    lines.sort();
    lines.concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_is_reported_without_credentials() {
        let fail = || {
            anyhow::bail!(
                "cannot reach https://me:p@ss@hub/file?signature=1 through http://proxy:80"
            )
        };
        assert_eq!(
            text_or_error(fail),
            "error: cannot reach https://hub/file through http://proxy:80\n"
        );
        assert_eq!(
            text_or_error(|| panic!("no layout")),
            "error: schwann has a bug; please report this: no layout\n"
        );
    }
}
