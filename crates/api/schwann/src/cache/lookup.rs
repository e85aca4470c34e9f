//! Compiling through the cache. Whatever goes wrong with it costs a warning and a compilation,
//! never the model.

use std::collections::BTreeMap;
use std::hash::{Hash, Hasher};
use std::io;
use std::path::{Path, PathBuf};

use schwann_artifact::cache::{Bucket, Cache, Folder, Key, Stamp};
use schwann_compiler::WeightFormat;
use schwann_runtime::{ExecutionContext, Store};

use crate::error::Cause;
use crate::log::Log;
use crate::source::Source;
use crate::{Error, Model, Options};

/// The key in an entry's metadata for the source's inputs that have a default.
const DEFAULTS: &str = "defaults";

/// The most weights that are brought back from a device only to be stored as they are.
const MAX_DOWNLOADED_BYTES: usize = 1 << 30;

/// A model's entry in the compile cache.
#[derive(Clone, Debug, serde::Serialize)]
#[non_exhaustive]
pub struct CacheInfo {
    /// The entry's key: a digest of the source, the options and the machine.
    pub key: String,
    /// Whether the model was found in the cache, and so not compiled.
    pub hit: bool,
}

/// The model of `source`: from the cache, or compiled and put there.
pub(crate) fn compile(
    source: &Source,
    options: &Options,
    context: &ExecutionContext,
) -> Result<Model, Error> {
    // Nothing tells when the code of a custom operator changes, and no rank packs all weights.
    if options.skips_cache || !context.operators.is_empty() || options.degree() != 1 {
        return source.compile(options, context);
    }
    let cache = Cache::from_environment().map_err(Cause::CacheSetting)?;
    let log = Log::from_environment()?;
    // If a file cannot be read, compiling says better what is wrong.
    let files = match stamps(source) {
        Ok(files) if cache.folder.limit > 0 => files,
        _ => return source.compile(options, context),
    };
    let Some(key) = key(source, &files, options, context, &cache)? else {
        return source.compile(options, context);
    };
    let mut entry = Entry {
        folder: cache.folder,
        bucket: cache.bucket,
        key,
        label: label(source, options),
        log,
    };
    let info = |hit| CacheInfo {
        key: key.to_string(),
        hit,
    };

    if let Some(mut model) = entry.find(context) {
        let names = model
            .definition
            .metadata
            .remove(DEFAULTS)
            .unwrap_or_default();
        let names = names
            .as_array()
            .into_iter()
            .flatten()
            .filter_map(|name| Some(name.as_str()?.into()))
            .collect();
        return Model {
            cached: Some(info(true)),
            ..model
        }
        .with_run_options(options)?
        .with_defaults(names, source, options);
    }
    let model = source.compile(options, context)?;
    // An entry takes all weights back to the host. That is worth it only if they had to be
    // quantized, or are few.
    if model.definition.weights == WeightFormat::F32
        && model.store().bytes_on_device() > MAX_DOWNLOADED_BYTES
    {
        return Ok(model);
    }
    let is_unchanged = stamps(source).is_ok_and(|now| now == files);
    Ok(Model {
        cached: (is_unchanged && entry.store(&model)).then(|| info(false)),
        ..model
    })
}

/// The place of one model in the cache, whether or not it is there yet.
struct Entry {
    folder: Folder,
    /// The shared bucket, which is given up after its first failure.
    bucket: Option<Bucket>,
    key: Key,
    label: String,
    log: Log,
}

impl Entry {
    fn find(&mut self, context: &ExecutionContext) -> Option<Model> {
        if let Some(file) = self.folder.find(self.key)
            && let Some(model) = self.open(&file, "the cache", context)
        {
            return Some(model);
        }
        let file = self.with_bucket(|entry, bucket| {
            bucket.download(entry.key, &entry.label, &entry.folder)
        })??;
        self.open(&file, &self.bucket.as_ref()?.url, context)
    }

    fn open(&self, file: &Path, place: &str, context: &ExecutionContext) -> Option<Model> {
        let artifact = schwann_artifact::read(file).map_err(|error| {
            Cause::Artifact {
                path: file.into(),
                error,
            }
            .into()
        });
        let model = artifact.and_then(|artifact| {
            let context = ExecutionContext {
                weights_file: artifact.file,
                ..context.clone()
            };
            Model::assemble(artifact.definition, Store::from(artifact.table), &context)
        });
        match &model {
            Ok(_) => self.log.info(format!("found {} in {place}", self.label)),
            Err(error) => self.log.warn(format!(
                "the cache's copy of {} is of no use: {error}",
                self.label
            )),
        }
        model.ok()
    }

    /// Puts `model` in the folder and in any bucket, and tells whether the folder has it now.
    fn store(&mut self, model: &Model) -> bool {
        let mut definition = model.definition.clone();
        let defaults = model
            .defaults
            .iter()
            .flat_map(|defaults| &defaults.names)
            .map(|name| &**name);
        definition
            .metadata
            .insert(DEFAULTS.into(), defaults.collect());
        let artifact = model.encode_as_it_runs(&definition);
        let stored = artifact.map_err(io::Error::other).and_then(|artifact| {
            let write = |file: &mut _| artifact.write_to(file);
            self.folder
                .insert(self.key, &self.label, artifact.bytes(), write)
        });
        match &stored {
            Ok(file) => {
                self.log.info(format!("stored {} in the cache", self.label));
                self.with_bucket(|entry, bucket| bucket.upload(entry.key, file));
            }
            Err(error) => {
                let place = self.folder.path.display();
                self.log.warn(format!(
                    "cannot keep {} in the cache at `{place}`: {error}",
                    self.label
                ));
            }
        }
        stored.is_ok()
    }

    fn with_bucket<T>(&mut self, work: impl FnOnce(&Self, &Bucket) -> io::Result<T>) -> Option<T> {
        let bucket = self.bucket.take()?;
        match work(self, &bucket) {
            Ok(result) => {
                self.bucket = Some(bucket);
                Some(result)
            }
            Err(error) => {
                let warning = format!("cannot use the cache at {}: {error}", bucket.url);
                self.log.warn(warning);
                None
            }
        }
    }
}

/// The path and the stamp of each file of `source`, by a name that does not depend on where it is.
fn stamps(source: &Source) -> io::Result<BTreeMap<String, (PathBuf, Stamp)>> {
    source
        .files()
        .into_iter()
        .map(|(name, file)| Ok((name, (file.clone(), Stamp::of(&file)?))))
        .collect()
}

/// A digest of all that the compiled model depends on. There is none if a file cannot be read.
fn key(
    source: &Source,
    files: &BTreeMap<String, (PathBuf, Stamp)>,
    options: &Options,
    context: &ExecutionContext,
    cache: &Cache,
) -> Result<Option<Key>, Error> {
    let mut digest = Digest(blake3::Hasher::new());
    (
        schwann_artifact::BUILD,
        context.machine.isa_name(),
        options.compiling(),
        context.backends().primary().name(),
    )
        .hash(&mut digest);
    for (name, (file, stamp)) in files {
        let Ok(contents) = cache.folder.digest(file, *stamp) else {
            return Ok(None);
        };
        (name, contents.as_bytes()).hash(&mut digest);
    }
    match source {
        Source::File(_) => {}
        Source::Bytes(bytes) => bytes.hash(&mut digest),
        #[cfg(feature = "frameworks")]
        Source::Captured(program) => program.hash(&mut digest),
    }
    if let Some(samples) = &options.precision.samples {
        samples.hash(&mut digest)?;
    }
    Ok(Some(digest.0.finalize()))
}

struct Digest(blake3::Hasher);

impl Hasher for Digest {
    fn write(&mut self, bytes: &[u8]) {
        self.0.update(bytes);
    }

    fn finish(&self) -> u64 {
        u64::from_le_bytes(
            *self
                .0
                .finalize()
                .as_bytes()
                .first_chunk()
                .expect("a digest is longer"),
        )
    }
}

/// What `schwann cache ls` and the log call the entry.
fn label(source: &Source, options: &Options) -> String {
    let mut label = match source {
        Source::File(path) => std::path::absolute(path)
            .unwrap_or_else(|_| path.clone())
            .display()
            .to_string(),
        Source::Bytes(_) => "a model from memory".into(),
        #[cfg(feature = "frameworks")]
        Source::Captured(_) => "a traced model".into(),
    };
    for (option, value) in options.compiling() {
        label += &format!(" {option}={value}");
    }
    label
}
