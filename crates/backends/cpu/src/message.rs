//! Copies operands into messages to other ranks, and out of theirs.

use std::sync::Arc;

use schwann_comm::{Channel, Message, Rank};
use schwann_ir::{DType, EvalError};

use crate::{Axes, Context, Job, Kernel, Layout, Map, Pointers, Work};

/// A message holds the elements in row-major order.
#[derive(Clone, Copy, Debug)]
pub enum Transfer {
    /// Sends operand 1 to a rank without waiting, and sets the output, a `bool[]`.
    Send(usize, Channel),
    /// Waits for the output to come from a rank.
    Receive(usize, Channel),
    /// Likewise, and adds operand 1 to what comes.
    Accumulate(usize, Channel),
}

impl Kernel for Transfer {
    fn name(&self) -> String {
        let name = match self {
            Self::Send(..) => "send",
            Self::Receive(..) => "receive",
            Self::Accumulate(..) => "receive+add",
        };
        name.into()
    }

    fn communicates(&self) -> bool {
        true
    }

    fn bind(&self, operands: &[Layout], context: Context) -> Box<dyn Job> {
        let own = match (self, operands) {
            (Self::Send(..), [flag, own]) if flag.dtype == DType::Bool => own,
            (Self::Receive(..), [own]) | (Self::Accumulate(..), [own, _]) => own,
            _ => panic!("unexpected operands for {self:?}"),
        };
        let mut strides = Axes::from_elem(0, own.rank());
        let mut len = own.dtype.size();
        for (stride, size) in strides.iter_mut().zip(&own.shape).rev() {
            *stride = len as isize;
            len = len * size;
        }
        let dense = Layout {
            strides,
            ..own.clone()
        };
        let (map, sides) = match self {
            Self::Send(..) => (Map::Copy, vec![dense, own.clone()]),
            Self::Receive(..) => (Map::Copy, vec![own.clone(), dense]),
            Self::Accumulate(..) => (Map::sum(own.dtype), [operands, &[dense]].concat()),
        };
        let copy = (len > 0).then(|| {
            map.bind(
                &sides,
                Context {
                    threads: 1,
                    ..context
                },
            )
        });
        Box::new(TransferJob {
            transfer: *self,
            rank: context.rank.cloned(),
            copy,
            len,
        })
    }
}

struct TransferJob {
    transfer: Transfer,
    rank: Option<Arc<Rank>>,
    /// An empty message is not sent, since no step would receive it.
    copy: Option<Box<dyn Job>>,
    len: usize,
}

impl Job for TransferJob {
    fn work(&self) -> Work {
        Work {
            chunks: 1,
            scratch: self.copy.as_ref().map_or(0, |copy| copy.work().scratch),
            flops: 0,
        }
    }

    fn sent(&self) -> usize {
        if let Transfer::Send(..) = self.transfer {
            self.len
        } else {
            0
        }
    }

    unsafe fn run(&self, _: usize, operands: &Pointers, scratch: *mut u8) -> Result<(), EvalError> {
        let (place, peer, channel) = match self.transfer {
            Transfer::Send(peer, channel) => (0, peer, channel),
            Transfer::Receive(peer, channel) => (1, peer, channel),
            Transfer::Accumulate(peer, channel) => (2, peer, channel),
        };
        let rank = self.rank.as_ref().filter(|rank| peer < rank.count());
        let rank = rank.ok_or_else(|| EvalError::Ranks(format!("there is no rank {peer}")))?;
        let sends = matches!(self.transfer, Transfer::Send(..));
        if sends {
            // SAFETY: the output is one byte.
            unsafe { operands.0[0].write(1) };
        }
        let Some(copy) = &self.copy else {
            return Ok(());
        };
        let mut message = if sends {
            Message::new(self.len)
        } else {
            rank.receive_exactly(peer, channel, self.len)
                .map_err(|error| EvalError::Ranks(error.to_string()))?
        };
        let mut sides = *operands;
        sides.0[place] = message.as_mut_ptr();
        // SAFETY: the message has the layout that the copy was bound for, and the scratch is the
        // copy's.
        (0..copy.work().chunks)
            .try_for_each(|chunk| unsafe { copy.run(chunk, &sides, scratch) })?;
        if sends {
            rank.send(peer, channel, message);
        }
        Ok(())
    }
}
