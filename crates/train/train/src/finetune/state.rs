//! The files of training state that a run resumes from.
//!
//! Each rank writes the shards for which it is the primary, and records which elements those are.
//! So a job with any other number or arrangement of ranks can load its own shards. Rank 0's file is
//! written last, and identifies the others.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::Path;

use bytes::Bytes;
use schwann_checkpoint::{read_tensors, write_tensors};
use schwann_compiler::TensorShard;
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::trainer::Progress;

/// The file of rank 0.
pub(super) const STATE_FILE: &str = "training-state.safetensors";
/// How the names of the other ranks' files begin.
const RANK_FILE_PREFIX: &str = "training-state-";
/// The metadata key of the [`StateHeader`].
const HEADER_KEY: &str = "schwann";
/// The metadata key of the [`TensorShard`] of each tensor that a file has only a shard of.
const SHARES_KEY: &str = "shares";
const FORMAT: u32 = 1;

/// How far a saved run had come, and which files hold its state.
#[derive(Serialize, Deserialize)]
pub(super) struct StateHeader {
    format: u32,
    pub updates: usize,
    pub batches: u64,
    loss_scale: f64,
    #[serde(rename = "calm_steps")]
    stable_steps: u64,
    /// Counts the saves. It is part of the names of the other ranks' files, so that none is
    /// replaced while rank 0's file refers to it.
    pub generation: u64,
    ranks: usize,
}

/// One rank's shard of a variable, to be saved.
pub(super) struct ShardToSave<'a> {
    pub name: &'a str,
    pub share: TensorShard,
    pub bytes: &'a [u8],
}

impl StateHeader {
    pub fn new(updates: usize, progress: Progress, generation: u64, ranks: usize) -> Self {
        let Progress {
            batches,
            loss_scale,
            stable_steps,
        } = progress;
        Self {
            format: FORMAT,
            updates,
            batches,
            loss_scale,
            stable_steps,
            generation,
            ranks,
        }
    }

    pub fn progress(&self) -> Progress {
        Progress {
            batches: self.batches,
            loss_scale: self.loss_scale,
            stable_steps: self.stable_steps,
        }
    }

    /// The name of the file of `rank`.
    pub fn file_of(&self, rank: usize) -> String {
        if rank == 0 {
            STATE_FILE.into()
        } else {
            format!("{RANK_FILE_PREFIX}{}-{rank}.safetensors", self.generation)
        }
    }

    /// Writes the file of one rank, with this header and that rank's `shards`.
    pub fn write(&self, out: &mut dyn Write, shards: &[ShardToSave]) -> io::Result<()> {
        let mut shares = BTreeMap::new();
        let mut shapes = Vec::new();
        for shard in shards {
            if !shard.share.is_whole() {
                shares.insert(shard.name, &shard.share);
            }
            shapes.push((shard.name, vec![shard.share.len()]));
        }
        let header = serde_json::to_string(self)?;
        let shares = serde_json::to_string(&shares)?;
        let metadata = [(HEADER_KEY, &*header), (SHARES_KEY, &*shares)];
        write_tensors(out, &metadata, &shapes, |index, out| {
            out.write_all(shards[index].bytes)
        })
    }
}

/// The generation in the name of a state file of a rank other than 0.
pub(super) fn generation_of(file_name: &str) -> Option<u64> {
    let (generation, _) = file_name.strip_prefix(RANK_FILE_PREFIX)?.split_once('-')?;
    generation.parse().ok()
}

/// The state that all ranks saved. The files stay mapped.
pub(super) struct SavedState {
    pub header: StateHeader,
    /// The shards of each variable, which together are all of it.
    shards: BTreeMap<String, Vec<(TensorShard, Bytes)>>,
}

impl SavedState {
    pub fn read(folder: &Path) -> Result<Self, Error> {
        let damaged = |file: &str| {
            Error::Unsuitable(format!(
                "`{}` is damaged, or from a later release of schwann",
                folder.join(file).display()
            ))
        };
        let (metadata, _) = read_tensors(&folder.join(STATE_FILE))?;
        let header = metadata
            .get(HEADER_KEY)
            .and_then(|json| serde_json::from_str::<StateHeader>(json).ok())
            .filter(|header| header.format <= FORMAT)
            .ok_or_else(|| damaged(STATE_FILE))?;
        let mut shards = BTreeMap::<_, Vec<_>>::new();
        for rank in 0..header.ranks {
            let file = header.file_of(rank);
            let (metadata, tensors) = read_tensors(&folder.join(&file))?;
            let mut shares: BTreeMap<String, TensorShard> = metadata
                .get(SHARES_KEY)
                .and_then(|json| serde_json::from_str(json).ok())
                .ok_or_else(|| damaged(&file))?;
            for (name, bytes) in tensors {
                let count = bytes.len() / size_of::<f32>();
                let share = shares.remove(&name).unwrap_or(TensorShard::whole(count));
                if !share.is_sound() || share.len() != count {
                    return Err(damaged(&file));
                }
                shards.entry(name).or_default().push((share, bytes));
            }
        }
        for shards in shards.values() {
            let total: usize = shards.iter().map(|(share, _)| share.len()).sum();
            if shards.iter().any(|(share, _)| share.count != total) {
                return Err(damaged(STATE_FILE));
            }
        }
        Ok(Self { header, shards })
    }

    /// The names of the saved variables.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.shards.keys().map(String::as_str)
    }

    /// The bytes of a whole variable.
    pub fn whole(&self, name: &str) -> Option<Bytes> {
        let shards = self.shards.get(name)?;
        if let [(_, only)] = &shards[..] {
            return Some(only.clone());
        }
        let mut whole = vec![0; shards.iter().map(|(_, bytes)| bytes.len()).sum()];
        for (share, bytes) in shards {
            share.put(bytes, &mut whole);
        }
        Some(whole.into())
    }
}
