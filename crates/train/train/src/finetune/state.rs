//! The files that a run resumes from.
//!
//! Each rank writes the shares that it is the first to have, and says which elements those are. So
//! ranks of any other number and arrangement can put their own together. Rank 0's file comes last,
//! and names the others.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::Path;

use bytes::Bytes;
use schwann_checkpoint::{read_tensors, write_tensors};
use schwann_compiler::Share;
use serde::{Deserialize, Serialize};

use crate::finetune::Error;

/// That of rank 0.
pub(crate) const STATE: &str = "training-state.safetensors";
/// How those of the others begin.
pub(crate) const SHARD: &str = "training-state-";
/// The note that holds a [`Position`].
const POSITION: &str = "schwann";
/// The note that holds the [`Share`] of each tensor that is not whole.
const SHARES: &str = "shares";
pub(crate) const FORMAT: u32 = 1;

/// How far a run has come.
#[derive(Serialize, Deserialize)]
pub(crate) struct Position {
    pub format: u32,
    pub updates: usize,
    pub batches: u64,
    pub loss_scale: f64,
    pub calm_steps: u64,
    /// Counts the times that it was saved, so that no file is replaced while it is needed.
    pub generation: u64,
    pub ranks: usize,
}

impl Position {
    pub fn file_of(&self, rank: usize) -> String {
        if rank == 0 {
            STATE.into()
        } else {
            format!("{SHARD}{}-{rank}.safetensors", self.generation)
        }
    }

    /// Writes one rank's file.
    pub fn write(&self, out: &mut dyn Write, own: &[(&str, Share, &[u8])]) -> io::Result<()> {
        let shares: BTreeMap<_, _> = own
            .iter()
            .filter(|(_, share, _)| !share.is_whole())
            .map(|(name, share, _)| (name, share))
            .collect();
        let position = serde_json::to_string(self)?;
        let shares = serde_json::to_string(&shares)?;
        let tensors: Vec<_> = own
            .iter()
            .map(|(name, share, _)| (*name, vec![share.len()]))
            .collect();
        write_tensors(
            out,
            &[(POSITION, &position), (SHARES, &shares)],
            &tensors,
            |place, out| out.write_all(own[place].2),
        )
    }
}

/// What all ranks saved. The files stay mapped.
pub(crate) struct State {
    pub position: Position,
    parts: BTreeMap<String, Vec<(Share, Bytes)>>,
}

impl State {
    pub fn read(folder: &Path) -> Result<Self, Error> {
        let damaged = |file: &str| {
            Error::Unsuitable(format!(
                "`{}` is damaged, or from a later release of schwann",
                folder.join(file).display()
            ))
        };
        let position = read_tensors(&folder.join(STATE))?
            .0
            .remove(POSITION)
            .and_then(|note| serde_json::from_str::<Position>(&note).ok());
        let position = position
            .filter(|own| own.format <= FORMAT)
            .ok_or_else(|| damaged(STATE))?;
        let mut parts = BTreeMap::<_, Vec<_>>::new();
        for file in (0..position.ranks).map(|rank| position.file_of(rank)) {
            let (notes, tensors) = read_tensors(&folder.join(&file))?;
            let shares = notes
                .get(SHARES)
                .and_then(|note| serde_json::from_str::<BTreeMap<String, Share>>(note).ok());
            let mut shares = shares.ok_or_else(|| damaged(&file))?;
            for (name, bytes) in tensors {
                let count = bytes.len() / size_of::<f32>();
                let share = Some(shares.remove(&name).unwrap_or(Share::whole(count)))
                    .filter(|own| own.is_sound() && own.len() == count);
                parts
                    .entry(name)
                    .or_default()
                    .push((share.ok_or_else(|| damaged(&file))?, bytes));
            }
        }
        let is_whole = |own: &Vec<(Share, Bytes)>| {
            let total: usize = own.iter().map(|(share, _)| share.len()).sum();
            own.iter().all(|(share, _)| share.count == total)
        };
        if parts.values().all(is_whole) {
            Ok(Self { position, parts })
        } else {
            Err(damaged(STATE))
        }
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.parts.keys().map(String::as_str)
    }

    /// All elements of a variable.
    pub fn whole(&self, name: &str) -> Option<Bytes> {
        Some(match &self.parts.get(name)?[..] {
            [(_, only)] => only.clone(),
            parts => {
                let mut whole = vec![0; parts.iter().map(|(_, bytes)| bytes.len()).sum()];
                for (share, bytes) in parts.iter() {
                    share.put(bytes, &mut whole);
                }
                whole.into()
            }
        })
    }
}
