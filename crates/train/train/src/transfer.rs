//! Moves variables between whole tensors and the shards that the ranks hold.

use schwann_comm::{Channel, Rank};
use schwann_compiler::TensorShard;
use schwann_runtime::zeroed_buffer;

use crate::{Error, Objective, Trainer};

impl Trainer {
    /// Copies this rank's shard of the variable `name` out of `whole`, whose elements take
    /// `element_size` bytes each. Does nothing if `objective` gives this rank no shard of the
    /// variable.
    pub fn load_shard(
        &mut self,
        objective: &Objective,
        name: &str,
        element_size: usize,
        whole: &[u8],
    ) -> Result<(), Error> {
        let Some(shard) = objective.shard_of(name) else {
            return Ok(());
        };
        if whole.len() != shard.share.count * element_size {
            return Err(Error::VariableSize(name.into()));
        }
        let mut memory = zeroed_buffer(shard.share.len() * element_size)?;
        shard.share.take(whole, (*memory).as_mut());
        self.insert(name.into(), memory);
        Ok(())
    }

    /// Copies every rank's shard of the variable `name` into `whole`, whose elements take
    /// `element_size` bytes each. All ranks must call it.
    pub fn gather(
        &mut self,
        objectives: &[Objective],
        rank: Option<&Rank>,
        name: &str,
        element_size: usize,
        whole: &mut [u8],
    ) -> Result<(), Error> {
        self.fetch()?;
        let shard = objectives
            .iter()
            .find_map(|objective| objective.shard_of(name));
        let (share, bytes) = match (shard, self.variable(name)) {
            (Some(shard), Some(bytes)) if shard.is_primary => (Some(shard.share), bytes),
            _ => (None, &[][..]),
        };
        let mut put = |share: Option<TensorShard>, bytes: &[u8]| {
            let Some(share) = share else {
                return Ok(());
            };
            if whole.len() != share.count * element_size
                || bytes.len() != share.len() * element_size
            {
                return Err(Error::VariableSize(name.into()));
            }
            share.put(bytes, whole);
            Ok(())
        };
        let Some(rank) = rank.filter(|rank| rank.count() > 1) else {
            return put(share, bytes);
        };
        let description = serde_json::to_vec(&share).expect("a share is plain data");
        let descriptions = rank.exchange(name, &description)?;
        let contents = rank.exchange(name, bytes)?;
        for (description, bytes) in descriptions.iter().zip(contents) {
            let share = serde_json::from_slice(description)
                .map_err(|_| Error::VariableSize(name.into()))?;
            put(share, &bytes)?;
        }
        Ok(())
    }
}

/// Overwrites `bytes` with the contents that they have on rank 0. All ranks must call it.
pub fn broadcast(rank: &Rank, bytes: &mut [u8]) -> Result<(), Error> {
    let channel = Channel::of("broadcast");
    if rank.index() == 0 {
        // Rank 0 waits for each peer's acknowledgement, so that it never holds a copy of the model
        // for every peer.
        for peer in rank.others() {
            rank.send(peer, channel, (&*bytes).into());
            rank.receive(peer, channel)?;
        }
    } else {
        let message = rank.receive_exactly(0, channel, bytes.len())?;
        bytes.copy_from_slice(&message);
        rank.send(0, channel, [][..].into());
    }
    Ok(())
}
