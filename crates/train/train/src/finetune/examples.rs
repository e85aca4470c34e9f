//! From texts and images to batches.

use std::path::{Path, PathBuf};

use schwann_architectures::training::{Subject, TrainableModel};
use schwann_checkpoint::graph_inputs::{ATTENTION_MASK, INPUT_IDS, TOKEN_TYPE_IDS};
use schwann_data::task_config::{Images, Modality};
use schwann_data::{RgbImage, Tokenizer};
use schwann_ir::ops::RandomStream;
use schwann_ir::{Name, Tensor};
use schwann_runtime::{ExecutionContext, for_each};

use crate::finetune::loss::{IGNORED, LABELS};
use crate::finetune::{Classes, Error, ensure};

/// The tokens in an example of a language model, unless it has fewer positions.
const USUAL_BLOCK: usize = 256;

/// A text or an image, as a user has it.
pub struct Item {
    /// Its file, and its line there.
    pub origin: String,
    /// See there.
    pub content: Content,
    /// Its class, unless the subject is language.
    pub label: Option<String>,
}

/// What an [`Item`] holds.
pub enum Content {
    /// A text.
    Text(String),
    /// The file of an image. It is read again for each batch, so no number of images fills the
    /// memory.
    Image(PathBuf),
}

enum Example {
    Image {
        file: PathBuf,
        label: i64,
        digest: blake3::Hash,
    },
    Text {
        ids: Vec<u32>,
        label: i64,
        is_truncated: bool,
    },
    /// Each token but the first is the label of the one before.
    Block(Vec<u32>),
}

/// Examples in the form that a model takes.
pub struct Examples {
    all: Vec<Example>,
    images: Option<Images>,
}

/// What became of some items.
pub struct Reading {
    /// Those that the model can learn from.
    pub examples: Examples,
    /// What is wrong with each item that gives no example.
    pub problems: Vec<String>,
    /// The origin of each text that was cut to the length limit.
    pub truncated: Vec<String>,
}

/// Makes examples for one model.
pub struct Reader {
    images: Option<Images>,
    tokenizer: Option<Tokenizer>,
    classes: Classes,
    truncates: bool,
    /// For a language model, the tokens in an example.
    block: Option<usize>,
    vocabulary: (Option<usize>, Option<i64>),
}

impl Reader {
    /// A text of more than `max_length` tokens is cut if it `truncates`, and else refused. For a
    /// language model, texts are cut into blocks of so many.
    pub fn new(
        trainee: &TrainableModel,
        classes: Classes,
        max_length: Option<usize>,
        truncates: bool,
    ) -> Result<Self, Error> {
        let mut reader = Self {
            images: None,
            tokenizer: None,
            classes,
            truncates,
            block: None,
            vocabulary: trainee.vocabulary()?,
        };
        match trainee.reads()? {
            (Modality::Images(images), _) => {
                ensure!(
                    max_length.is_none(),
                    "this model reads images, which have no `--max-length`"
                );
                reader.images = Some(images);
            }
            (Modality::Text(mut text), tokenizer) => {
                let longest = text.longest.unwrap_or(usize::MAX);
                ensure!(
                    max_length.is_none_or(|length| length <= longest),
                    "the model has {longest} positions; give a `--max-length` within those"
                );
                match trainee.subject {
                    Subject::Language => {
                        reader.block = Some(max_length.unwrap_or(USUAL_BLOCK.min(longest)))
                    }
                    _ => text.max_length = max_length.unwrap_or(text.max_length),
                }
                reader.tokenizer = Some(Tokenizer::parse(&tokenizer.unwrap_or_default(), &text)?);
            }
        }
        Ok(reader)
    }

    /// Tokenizes or checks `items`, on the threads of `host`.
    pub fn read(&self, items: Vec<Item>, host: &ExecutionContext) -> Reading {
        let mut all = Vec::new();
        let mut problems = Vec::new();
        let mut truncated = Vec::new();
        let outcomes = in_parallel(&items, host, |item| self.example(item));
        for (item, outcome) in items.into_iter().zip(outcomes) {
            match outcome {
                Ok(example) => {
                    if matches!(
                        example,
                        Example::Text {
                            is_truncated: true,
                            ..
                        }
                    ) {
                        truncated.push(item.origin);
                    }
                    all.push(example);
                }
                Err(problem) => problems.push(format!("{}: {problem}", item.origin)),
            }
        }
        if let Some(length) = self.block {
            all = blocks(
                all,
                length,
                self.vocabulary.1.and_then(|end| u32::try_from(end).ok()),
            );
        }
        Reading {
            examples: Examples {
                all,
                images: self.images.clone(),
            },
            problems,
            truncated,
        }
    }

    fn example(&self, item: &Item) -> Result<Example, Error> {
        let label = match &item.label {
            Some(label) => self.classes.index(label)? as i64,
            None => IGNORED,
        };
        match (&item.content, &self.tokenizer) {
            (Content::Image(file), None) => Ok(Example::Image {
                file: file.clone(),
                label,
                digest: blake3::hash(picture(file)?.bytes()),
            }),
            (Content::Text(text), Some(tokenizer)) => {
                let tokens = tokenizer.encode(text, None)?;
                if !self.truncates {
                    tokenizer.expect_whole(&tokens)?;
                }
                let size = self.vocabulary.0.unwrap_or(usize::MAX);
                ensure!(
                    tokens.ids.iter().all(|&id| (id as usize) < size),
                    "it has a token beyond the model's `vocab_size` of {size}"
                );
                Ok(Example::Text {
                    ids: tokens.ids,
                    label,
                    is_truncated: tokens.is_truncated,
                })
            }
            _ => Err(Error::Unsuitable(
                "the model reads another kind of input".into(),
            )),
        }
    }
}

/// Joins `documents`, each followed by the token `end`, and cuts them into blocks that have
/// `length` labels.
fn blocks(documents: Vec<Example>, length: usize, end: Option<u32>) -> Vec<Example> {
    let mut blocks = Vec::new();
    let mut block = Vec::new();
    for document in documents {
        for id in document.ids().iter().copied().chain(end) {
            block.push(id);
            if block.len() > length {
                blocks.push(Example::Block(block.clone()));
                block.drain(..length);
            }
        }
    }
    if block.len() > 1 {
        blocks.push(Example::Block(block));
    }
    blocks
}

fn picture(file: &Path) -> Result<RgbImage, Error> {
    Ok(RgbImage::decode(&std::fs::read(file).map_err(
        |error| Error::Unsuitable(format!("cannot open it: {error}")),
    )?)?)
}

fn in_parallel<T: Sync, R: Send>(
    items: &[T],
    host: &ExecutionContext,
    work: impl Fn(&T) -> R + Sync,
) -> Vec<R> {
    let _on_its_cores = host.placement.join();
    let mut results = Vec::from_iter(items.iter().map(|_| None));
    for_each(
        host.threads(),
        results.iter_mut().zip(items),
        |(slot, item)| *slot = Some(work(item)),
    );
    results.into_iter().flatten().collect()
}

impl Example {
    /// All its tokens.
    fn ids(&self) -> &[u32] {
        match self {
            Self::Text { ids, .. } | Self::Block(ids) => ids,
            Self::Image { .. } => &[],
        }
    }

    /// Those that the model reads.
    fn read_ids(&self) -> &[u32] {
        &self.ids()[..self.ids().len() - usize::from(matches!(self, Self::Block(_)))]
    }

    fn labels(&self) -> Vec<i64> {
        match self {
            Self::Image { label, .. } | Self::Text { label, .. } => vec![*label],
            Self::Block(ids) => ids[1..].iter().map(|&id| id.into()).collect(),
        }
    }
}

impl Examples {
    /// Their number.
    pub fn count(&self) -> usize {
        self.all.len()
    }

    /// Their number in each of so many `classes`.
    pub fn count_by_class(&self, classes: usize) -> Vec<usize> {
        let mut counts = vec![0; classes];
        for example in &self.all {
            if let Example::Image { label, .. } | Example::Text { label, .. } = example {
                counts[*label as usize] += 1;
            }
        }
        counts
    }

    /// Takes away a `share` of them at random, and at least one unless that is all.
    pub fn split_off(&mut self, share: f64, seed: u64) -> Self {
        let taken =
            ((self.count() as f64 * share).ceil() as usize).min(self.count().saturating_sub(1));
        let order = self.shuffled(seed, -1);
        let mut unmoved: Vec<Option<Example>> = self.all.drain(..).map(Some).collect();
        let mut all: Vec<Example> = order
            .into_iter()
            .filter_map(|place| unmoved[place].take())
            .collect();
        self.all = all.split_off(taken);
        Self {
            all,
            images: self.images.clone(),
        }
    }

    /// Their places, in the order of one epoch.
    pub(crate) fn shuffled(&self, seed: u64, epoch: i64) -> Vec<usize> {
        let mut places: Vec<usize> = (0..self.count()).collect();
        let key = RandomStream::new([!seed as i64, epoch]).key();
        places.sort_by_cached_key(|&place| RandomStream::new([key, place as i64]).key());
        places
    }

    /// Tells them from any others.
    pub(crate) fn digest(&self) -> String {
        let mut hasher = blake3::Hasher::new();
        for example in &self.all {
            if let Example::Image { digest, .. } = example {
                hasher.update(digest.as_bytes());
            }
            let numbers = example
                .ids()
                .iter()
                .map(|&id| id.into())
                .chain(example.labels())
                .chain([i64::MIN]);
            numbers.for_each(|number: i64| _ = hasher.update(&number.to_le_bytes()));
        }
        hasher.finalize().to_hex()[..32].into()
    }

    /// The number of labels of those at `places`.
    pub(crate) fn targets(&self, places: &[usize]) -> usize {
        places
            .iter()
            .map(|&place| self.all[place].labels().len())
            .sum()
    }

    /// The `inputs` of a model, as far as they come from the examples at `places`.
    pub(crate) fn batch(
        &self,
        places: &[usize],
        inputs: &[Name],
        host: &ExecutionContext,
    ) -> Result<Vec<Tensor>, Error> {
        let rows: Vec<&Example> = places.iter().map(|&place| &self.all[place]).collect();
        let length = rows
            .iter()
            .map(|row| row.read_ids().len())
            .max()
            .unwrap_or(0);
        let padded = |width: usize, fill: i64, own: &dyn Fn(&Example) -> Vec<i64>| -> Vec<i64> {
            rows.iter()
                .flat_map(|row| {
                    own(row)
                        .into_iter()
                        .chain(std::iter::repeat(fill))
                        .take(width)
                })
                .collect()
        };
        let by_token = |own: fn(u32) -> i64| {
            Tensor::new(
                &[rows.len(), length],
                padded(length, 0, &|row| {
                    row.read_ids().iter().copied().map(own).collect()
                }),
            )
        };
        let mut batch = Vec::new();
        for name in inputs {
            let tensor = match (&**name, &self.images) {
                (INPUT_IDS, _) => by_token(i64::from),
                (ATTENTION_MASK, _) => by_token(|_| 1),
                (TOKEN_TYPE_IDS, _) => by_token(|_| 0),
                (LABELS, _) => {
                    let labels = padded(
                        if matches!(rows[0], Example::Block(_)) {
                            length
                        } else {
                            1
                        },
                        IGNORED,
                        &Example::labels,
                    );
                    Tensor::new(&[labels.len()], labels)
                }
                ("pixel_values", Some(images)) => Tensor::new(
                    &[rows.len(), 3, images.size[0], images.size[1]],
                    pixels(&rows, images, host)?,
                ),
                _ => continue,
            };
            batch.push(tensor.expect("the rows fill the shape"));
        }
        Ok(batch)
    }
}

fn pixels(rows: &[&Example], images: &Images, host: &ExecutionContext) -> Result<Vec<f32>, Error> {
    let files: Vec<&PathBuf> = rows
        .iter()
        .filter_map(|row| {
            if let Example::Image { file, .. } = row {
                Some(file)
            } else {
                None
            }
        })
        .collect();
    let mut numbers = Vec::new();
    for (file, resize_and_crop) in files.iter().zip(in_parallel(&files, host, |file| {
        picture(file).map(|own| own.resize_and_crop(images))
    })) {
        resize_and_crop
            .map_err(|problem| Error::Unsuitable(format!("{}: {problem}", file.display())))?
            .write_channels(images, &mut numbers);
    }
    Ok(numbers)
}
