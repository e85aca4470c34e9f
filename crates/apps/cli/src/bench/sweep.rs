//! The settings to try.

use anyhow::{Result, ensure};
use schwann::Options;

use crate::UsageError;

const COUNTS: [&str; 5] = ["threads", "replicas", "stages", "workers", "batch"];
const PRECISIONS: [&str; 6] = ["f32", "auto", "bf16", "fp16", "int16", "int8"];

/// One `--sweep`.
#[derive(Clone)]
pub enum Axis {
    Precision(Vec<String>),
    /// Its place in [`COUNTS`], and its values.
    Count(usize, Vec<usize>),
}

/// One combination. What is absent stays as the other options have it.
#[derive(Clone, Copy, Default)]
pub struct Setting([Option<usize>; COUNTS.len()]);

pub fn parse_axis(text: &str) -> Result<Axis, String> {
    let (name, values) = text.split_once('=').unwrap_or((text, ""));
    let values = values.split(',').map(str::trim);
    if name == "precision" {
        let known = values
            .map(|value| PRECISIONS.contains(&value).then(|| value.into()))
            .collect::<Option<_>>();
        return known
            .map(Axis::Precision)
            .ok_or(format!("choose among {}", PRECISIONS.join(", ")));
    }
    let usage = || {
        format!(
            "write NAME=1,2,4 for one of {}; or precision=f32,int8",
            COUNTS.join(", ")
        )
    };
    let counts = values
        .map(|value| value.parse().ok().filter(|&count| count > 0))
        .collect::<Option<_>>();
    COUNTS
        .iter()
        .position(|known| *known == name)
        .zip(counts)
        .map(|(place, counts)| Axis::Count(place, counts))
        .ok_or_else(usage)
}

/// `options` for each precision, and the settings to try with each of those.
pub fn expand(axes: &[Axis], options: Options) -> Result<(Vec<Options>, Vec<Setting>)> {
    let mut compilations = vec![options.clone()];
    let mut settings = vec![Setting::default()];
    let mut seen = Vec::new();
    for axis in axes {
        let name = match axis {
            Axis::Precision(names) => {
                let with = |name: &String| match &**name {
                    "f32" => options.clone().auto_cast("none"),
                    name => options.clone().auto_cast_type(name),
                };
                compilations = names.iter().map(with).collect();
                "precision"
            }
            Axis::Count(place, counts) => {
                let with = |mut setting: Setting, count: usize| {
                    setting.0[*place] = Some(count);
                    setting
                };
                settings = settings
                    .iter()
                    .flat_map(|&setting| counts.iter().map(move |&count| with(setting, count)))
                    .collect();
                COUNTS[*place]
            }
        };
        ensure!(
            !seen.contains(&name),
            UsageError(format!("`--sweep` has `{name}` twice"))
        );
        seen.push(name);
    }
    Ok((compilations, settings))
}

impl Setting {
    pub fn add_to(self, mut options: Options) -> Options {
        let [threads, replicas, stages, ..] = self.0;
        options = threads.into_iter().fold(options, Options::threads);
        options = replicas.into_iter().fold(options, Options::replicas);
        stages.into_iter().fold(options, Options::stages)
    }

    pub fn workers(self) -> Option<usize> {
        self.0[3]
    }

    pub fn batch(self) -> Option<usize> {
        self.0[4]
    }

    /// Such as `threads=2 batch=8`.
    pub fn label(self) -> String {
        let given = COUNTS
            .iter()
            .zip(self.0)
            .filter_map(|(name, count)| Some(format!("{name}={}", count?)));
        given.collect::<Vec<_>>().join(" ")
    }
}
