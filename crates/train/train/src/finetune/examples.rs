//! Encoded examples: their order, their digest, and their collation into batches.

use std::fs;
use std::path::{Path, PathBuf};

use schwann_checkpoint::graph_inputs::{ATTENTION_MASK, INPUT_IDS, TOKEN_TYPE_IDS};
use schwann_data::RgbImage;
use schwann_data::task_config::Images;
use schwann_ir::ops::RandomStream;
use schwann_ir::{Name, Tensor};
use schwann_runtime::{ExecutionContext, for_each};

use super::objective::{IGNORED, LABELS};
use crate::Error;

/// One row of a batch.
pub(super) enum Example {
    Image {
        file: PathBuf,
        label: i64,
        /// The hash of the decoded pixels.
        digest: blake3::Hash,
    },
    Text {
        ids: Vec<u32>,
        label: i64,
        is_truncated: bool,
    },
    /// Tokens for a language model. Each token but the first is the label of the one before.
    Block(Vec<u32>),
}

impl Example {
    /// All tokens of the example.
    pub fn ids(&self) -> &[u32] {
        match self {
            Self::Text { ids, .. } | Self::Block(ids) => ids,
            Self::Image { .. } => &[],
        }
    }

    /// The tokens that the model reads. The last token of a block is only a label.
    fn input_ids(&self) -> &[u32] {
        match self {
            Self::Block(ids) => &ids[..ids.len() - 1],
            _ => self.ids(),
        }
    }

    fn labels(&self) -> Vec<i64> {
        match self {
            Self::Image { label, .. } | Self::Text { label, .. } => vec![*label],
            Self::Block(ids) => ids[1..].iter().map(|&id| id.into()).collect(),
        }
    }
}

/// Examples in the form that a model takes.
pub struct Examples {
    all: Vec<Example>,
    /// How images are resized and normalized, if the examples are images.
    images: Option<Images>,
}

impl Examples {
    pub(super) fn new(all: Vec<Example>, images: Option<Images>) -> Self {
        Self { all, images }
    }

    /// The number of examples.
    pub fn count(&self) -> usize {
        self.all.len()
    }

    /// The number of examples in each of so many `classes`.
    pub(super) fn count_by_class(&self, classes: usize) -> Vec<usize> {
        let mut counts = vec![0; classes];
        for example in &self.all {
            if let Example::Image { label, .. } | Example::Text { label, .. } = example {
                counts[*label as usize] += 1;
            }
        }
        counts
    }

    /// Removes a random `fraction` of the examples, rounded up, and returns them. At least one
    /// example stays.
    pub(super) fn split_off(&mut self, fraction: f64, seed: u64) -> Self {
        let wanted = (self.count() as f64 * fraction).ceil() as usize;
        let taken = wanted.min(self.count().saturating_sub(1));
        let order = self.shuffled(seed, -1);
        let mut slots: Vec<Option<Example>> = self.all.drain(..).map(Some).collect();
        let mut shuffled: Vec<Example> = order
            .into_iter()
            .filter_map(|index| slots[index].take())
            .collect();
        self.all = shuffled.split_off(taken);
        Self::new(shuffled, self.images.clone())
    }

    /// The indices of the examples, in the order of `epoch`.
    pub(super) fn shuffled(&self, seed: u64, epoch: i64) -> Vec<usize> {
        let mut indices: Vec<usize> = (0..self.count()).collect();
        let key = RandomStream::new([!seed as i64, epoch]).key();
        indices.sort_by_cached_key(|&index| RandomStream::new([key, index as i64]).key());
        indices
    }

    /// A hash of the examples and their order. Saved runs hold it, so it must not change.
    pub(super) fn digest(&self) -> String {
        const SEPARATOR: i64 = i64::MIN;
        let mut hasher = blake3::Hasher::new();
        for example in &self.all {
            if let Example::Image { digest, .. } = example {
                hasher.update(digest.as_bytes());
            }
            let ids = example.ids().iter().map(|&id| i64::from(id));
            for number in ids.chain(example.labels()).chain([SEPARATOR]) {
                hasher.update(&number.to_le_bytes());
            }
        }
        hasher.finalize().to_hex()[..32].into()
    }

    /// The number of labels in the examples at `indices`.
    pub(super) fn label_count(&self, indices: &[usize]) -> usize {
        indices
            .iter()
            .map(|&index| self.all[index].labels().len())
            .sum()
    }

    /// Collates the examples at `indices` into a tensor for each of the model's `inputs` that comes
    /// from the data. Texts are padded to the longest.
    pub(super) fn batch(
        &self,
        indices: &[usize],
        inputs: &[Name],
        context: &ExecutionContext,
    ) -> Result<Vec<Tensor>, Error> {
        let rows: Vec<&Example> = indices.iter().map(|&index| &self.all[index]).collect();
        let length = rows
            .iter()
            .map(|row| row.input_ids().len())
            .max()
            .unwrap_or(0);
        let per_token = |value: fn(u32) -> i64| {
            let rows_of_values = rows
                .iter()
                .map(|row| row.input_ids().iter().copied().map(value));
            Tensor::new(&[rows.len(), length], padded(rows_of_values, length, 0))
        };
        let mut batch = Vec::new();
        for name in inputs {
            let tensor = match (&**name, &self.images) {
                (INPUT_IDS, _) => per_token(i64::from),
                (ATTENTION_MASK, _) => per_token(|_| 1),
                (TOKEN_TYPE_IDS, _) => per_token(|_| 0),
                (LABELS, _) => {
                    let width = if let Example::Block(_) = rows[0] {
                        length
                    } else {
                        1
                    };
                    let labels = padded(rows.iter().map(|row| row.labels()), width, IGNORED);
                    Tensor::new(&[labels.len()], labels)
                }
                ("pixel_values", Some(images)) => {
                    let shape = [rows.len(), 3, images.size[0], images.size[1]];
                    Tensor::new(&shape, pixels(&rows, images, context)?)
                }
                _ => continue,
            };
            batch.push(tensor.expect("the rows fill the shape"));
        }
        Ok(batch)
    }
}

/// Concatenates `rows`, each padded with `fill` to `width` values.
fn padded(
    rows: impl Iterator<Item = impl IntoIterator<Item = i64>>,
    width: usize,
    fill: i64,
) -> Vec<i64> {
    let mut values = Vec::new();
    for row in rows {
        let end = values.len() + width;
        values.extend(row);
        values.resize(end, fill);
    }
    values
}

/// Reads, resizes and normalizes the images of `rows`.
fn pixels(
    rows: &[&Example],
    images: &Images,
    context: &ExecutionContext,
) -> Result<Vec<f32>, Error> {
    let mut files = Vec::new();
    for row in rows {
        if let Example::Image { file, .. } = row {
            files.push(file);
        }
    }
    let resized = parallel_map(&files, context, |file| {
        read_image(file).map(|image| image.resize_and_crop(images))
    });
    let mut values = Vec::new();
    for (file, image) in files.iter().zip(resized) {
        let image =
            image.map_err(|problem| Error::Unsuitable(format!("{}: {problem}", file.display())))?;
        image.write_channels(images, &mut values);
    }
    Ok(values)
}

pub(super) fn read_image(file: &Path) -> Result<RgbImage, Error> {
    let bytes =
        fs::read(file).map_err(|error| Error::Unsuitable(format!("cannot open it: {error}")))?;
    Ok(RgbImage::decode(&bytes)?)
}

/// Maps `items` on the threads and the cores of `context`, and keeps their order.
pub(super) fn parallel_map<T: Sync, R: Send>(
    items: &[T],
    context: &ExecutionContext,
    work: impl Fn(&T) -> R + Sync,
) -> Vec<R> {
    let _on_its_cores = context.placement.enter();
    let mut results = Vec::from_iter(items.iter().map(|_| None));
    for_each(
        context.threads(),
        results.iter_mut().zip(items),
        |(slot, item)| *slot = Some(work(item)),
    );
    results.into_iter().flatten().collect()
}
