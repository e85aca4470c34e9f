//! `--input`: the files that hold a model's inputs, and the samples that stand in for them when
//! timing.

use std::fs::File;
use std::io::BufReader;
use std::ops::Range;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use schwann::data::{read_npy, read_npz};
use schwann::{Model, Tensor, TensorInfo};
use serde::Serialize;

use crate::{UsageError, table};

#[derive(Args)]
pub struct InputArguments {
    /// A .npz file of inputs by name, or one input as NAME=FILE.npy; may be repeated
    #[arg(long = "input", value_name = "FILE.npz|NAME=FILE.npy")]
    pub files: Vec<PathBuf>,
}

impl InputArguments {
    pub fn is_empty(&self) -> bool {
        self.files.is_empty()
    }

    pub fn read(&self) -> Result<Inputs> {
        let mut tensors = Vec::new();
        for argument in &self.files {
            // A path may hold a `=` too.
            let named = argument
                .to_str()
                .and_then(|text| text.split_once('='))
                .filter(|_| !argument.exists());
            let path = named.map_or(argument.as_path(), |(_, path)| Path::new(path));
            let lacks_name =
                named.is_none() && path.extension().is_some_and(|extension| extension == "npy");
            ensure!(
                !lacks_name,
                UsageError(format!(
                    "say which input it is: `--input NAME={}`",
                    path.display()
                ))
            );
            let read = || {
                let file = BufReader::new(File::open(path)?);
                match named {
                    Some((name, _)) => Ok(vec![(name.into(), read_npy(file)?)]),
                    None => anyhow::Ok(read_npz(file)?),
                }
            };
            tensors.extend(read().with_context(|| format!("cannot read `{}`", path.display()))?);
        }
        Ok(Inputs::new(tensors))
    }

    pub fn read_or_sample(&self, model: &Model) -> Result<Inputs> {
        expect_tensors(&model.describe().inputs)?;
        if self.files.is_empty() {
            Ok(Inputs {
                tensors: model.sample_inputs()?,
                are_samples: true,
            })
        } else {
            self.read()
        }
    }
}

/// Fails on a sequence or an optional.
pub fn expect_tensors<'a>(ports: impl IntoIterator<Item = &'a TensorInfo>) -> Result<()> {
    match ports.into_iter().find(|port| port.container.is_some()) {
        Some(port) => {
            bail!("NumPy's files cannot hold `{port}`; run this model from Python or Rust")
        }
        None => Ok(()),
    }
}

pub struct Inputs {
    tensors: Vec<(String, Tensor)>,
    are_samples: bool,
}

impl Inputs {
    pub fn new(tensors: Vec<(String, Tensor)>) -> Self {
        Self {
            tensors,
            are_samples: false,
        }
    }

    /// The batch size: the size of the first axis of the first input that has one.
    pub fn batch(&self) -> usize {
        self.named()
            .find_map(|(_, tensor)| tensor.shape().first().copied())
            .unwrap_or(1)
            .max(1)
    }

    /// The inputs with only these `rows` of the batch. Row numbers wrap around after the last.
    pub fn rows(&self, rows: Range<usize>) -> Result<Self> {
        let batch = self.batch();
        let mut tensors = self.tensors.clone();
        ensure!(
            self.named()
                .any(|(_, tensor)| tensor.shape().first() == Some(&batch)),
            "the inputs have no rows"
        );
        for (_, tensor) in tensors
            .iter_mut()
            .filter(|(_, tensor)| tensor.shape().first() == Some(&batch))
        {
            let row_bytes = tensor.as_bytes().len() / batch;
            let mut bytes = Vec::new();
            bytes
                .try_reserve_exact(row_bytes.saturating_mul(rows.len()))
                .context("the batch is too large")?;
            for row in rows.clone() {
                bytes.extend_from_slice(&tensor.as_bytes()[row % batch * row_bytes..][..row_bytes]);
            }
            *tensor = Tensor::from_bytes(
                tensor.dtype(),
                &[&[rows.len()], &tensor.shape()[1..]].concat(),
                bytes,
            )?;
        }
        Ok(Self { tensors, ..*self })
    }

    pub fn named(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        self.tensors
            .iter()
            .map(|(name, tensor)| (name.as_str(), tensor))
    }

    pub fn report(&self) -> InputReport<'_> {
        let inputs = self.named().map(|(name, tensor)| InputSummary {
            name,
            dtype: tensor.dtype().name(),
            shape: tensor.shape(),
        });
        InputReport {
            inputs: inputs.collect(),
            sample_inputs: self.are_samples,
        }
    }
}

/// What a measurement ran on.
#[derive(Serialize)]
pub struct InputReport<'a> {
    inputs: Vec<InputSummary<'a>>,
    sample_inputs: bool,
}

#[derive(Serialize)]
struct InputSummary<'a> {
    name: &'a str,
    dtype: &'a str,
    shape: &'a [usize],
}

impl InputReport<'_> {
    pub fn fields(&self) -> impl Iterator<Item = (&'static str, String)> {
        let inputs = self
            .inputs
            .iter()
            .map(|input| table::signature(input.name, input.dtype, input.shape));
        let remark = self
            .sample_inputs
            .then(|| "(random samples; give real ones with --input)".into());
        inputs.chain(remark).map(|line| ("inputs", line))
    }
}
