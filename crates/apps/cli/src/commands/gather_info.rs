//! `schwann gather-info`. All that goes in is named here, so that nothing secret gets in by being
//! nearby.

use std::env;
use std::io::Write;
use std::panic::{self, UnwindSafe};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use clap::Args;
use schwann::Options;
use schwann::hub::Purpose;
use schwann_os::write_atomically;
use zip::ZipWriter;
use zip::write::SimpleFileOptions;

use super::ls;
use crate::{UsageError, table, terminal};

/// Of the variables with these beginnings, only the names are told.
const RELATED: [&str; 4] = ["AWS_", "HF_", "SCHWANN_", "SSL_CERT_"];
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
        let mut files = vec![
            (
                "version.txt".to_string(),
                format!(
                    "schwann {} on {} {}\n",
                    schwann::VERSION,
                    env::consts::OS,
                    env::consts::ARCH
                ),
            ),
            ("environment.txt".into(), environment()),
            (
                "ls.json".into(),
                or_why(|| table::json(&ls::Inventory::take()?)),
            ),
        ];
        for (path, text) in schwann::system::diagnostic_files() {
            files.push((path.trim_start_matches('/').into(), text));
        }
        for (model, number) in self.models.iter().zip(1..) {
            let describe = || {
                table::json(
                    &schwann::compile(
                        schwann::hub::resolve(model, Purpose::Inference)?.path,
                        &Options::new().cache(false),
                    )?
                    .describe(),
                )
            };
            let name = without_credentials(&model.to_string_lossy());
            files.push((
                format!("model-{number}.txt"),
                format!("{name}\n{}", or_why(describe)),
            ));
        }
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
}

/// The lines, or why there are none. A report is wanted most where schwann has a bug, so a panic
/// does not end it.
fn or_why(lines: impl FnOnce() -> Result<Vec<String>> + UnwindSafe) -> String {
    let why = match panic::catch_unwind(lines) {
        Ok(Ok(lines)) => return lines.join("\n") + "\n",
        Ok(Err(error)) => format!("{error:#}"),
        Err(panic) => schwann::Error::from_panic(&*panic).to_string(),
    };
    format!(
        "error: {}\n",
        why.split(' ')
            .map(without_credentials)
            .collect::<Vec<_>>()
            .join(" ")
    )
}

/// The URL of a hub or a proxy may begin with a password, and that of a download may end with a
/// signature.
fn without_credentials(word: &str) -> String {
    let Some((scheme, rest)) = word.split_once("://") else {
        return word.into();
    };
    let rest = rest.rsplit_once('@').map_or(rest, |(_, place)| place);
    format!(
        "{scheme}://{}",
        rest.split_once('?').map_or(rest, |(place, _)| place)
    )
}

fn environment() -> String {
    let line = |(name, value): (std::ffi::OsString, std::ffi::OsString)| {
        let name = name
            .into_string()
            .ok()
            .filter(|name| RELATED.iter().any(|start| name.starts_with(start)))?;
        Some(if HARMLESS.contains(&&*name) {
            format!("{name}={}\n", value.display())
        } else {
            format!("{name} is set\n")
        })
    };
    let mut lines: Vec<String> = env::vars_os().filter_map(line).collect();
    lines.sort();
    lines.concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failure_is_told_without_credentials() {
        let fail = || {
            anyhow::bail!(
                "cannot reach https://me:p@ss@hub/file?signature=1 through http://proxy:80"
            )
        };
        assert_eq!(
            or_why(fail),
            "error: cannot reach https://hub/file through http://proxy:80\n"
        );
        assert_eq!(
            or_why(|| panic!("no layout")),
            "error: schwann has a bug; please report this: no layout\n"
        );
    }
}
