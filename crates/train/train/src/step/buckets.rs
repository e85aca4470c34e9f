//! Gradient bucketing: sums the gradients over the data-parallel ranks, many in one collective.
//!
//! A bucket is reduced as soon as it is full, which overlaps with the backward pass of earlier
//! layers.

use std::ops::Range;

use schwann_decompose::axes::merge;
use schwann_decompose::slice::part;
use schwann_ir::ops::{AllGather, Group, ReduceScatter};
use schwann_ir::{Dim, Expr};

use super::ParamTensor;
use crate::shard::{element_count, zero1_range};

/// The elements at which a bucket is full. A larger one would only start later, and fall out of the
/// last-level cache between being sent and being read.
const BUCKET_ELEMENTS: usize = 1 << 20;

fn flatten(x: Expr<'_>) -> Expr<'_> {
    merge(x, 0..x.rank())
}

fn flat_slice(x: Expr<'_>, range: Range<usize>) -> Expr<'_> {
    part(flatten(x), 0, &range.start.into(), &range.len().into())
}

/// The elements of `x` that replica `index` of `count` updates under ZeRO-1, as a vector.
pub(super) fn zero1_shard(x: Expr<'_>, index: usize, count: usize) -> Expr<'_> {
    flat_slice(x, zero1_range(element_count(&x.ty()), index, count))
}

/// Takes consecutive slices of a vector.
struct Cursor<'g> {
    vector: Expr<'g>,
    offset: usize,
}

impl<'g> Cursor<'g> {
    fn new(vector: Expr<'g>) -> Self {
        Self { vector, offset: 0 }
    }

    fn take(&mut self, len: usize) -> Expr<'g> {
        let start = self.offset;
        self.offset += len;
        flat_slice(self.vector, start..self.offset)
    }
}

/// Gradients whose reduction has been built.
struct Bucket<'g> {
    gradients: Vec<ParamTensor<'g>>,
    /// The flat sums: all of them, or under ZeRO-1 this rank's shards.
    reduced: Expr<'g>,
}

/// The buckets of one step.
pub(super) struct Buckets<'g> {
    replicas: Group,
    /// Whether buckets are reduce-scattered rather than all-reduced.
    zero1: bool,
    filling: Vec<ParamTensor<'g>>,
    full: Vec<Bucket<'g>>,
}

impl<'g> Buckets<'g> {
    pub fn new(replicas: Group, zero1: bool) -> Self {
        Self {
            replicas,
            zero1,
            filling: Vec::new(),
            full: Vec::new(),
        }
    }

    pub fn add(&mut self, gradient: ParamTensor<'g>) {
        self.filling.push(gradient);
        let counts = self
            .filling
            .iter()
            .map(|gradient| element_count(&gradient.value.ty()));
        if counts.sum::<usize>() >= BUCKET_ELEMENTS {
            self.flush();
        }
    }

    /// Reduces the last, partly filled bucket, and returns the number of buckets.
    pub fn close(&mut self) -> usize {
        self.flush();
        self.full.len()
    }

    fn flush(&mut self) {
        let gradients = std::mem::take(&mut self.filling);
        let Some(first) = gradients.first() else {
            return;
        };
        let reduced = if self.zero1 {
            self.reduce_scatter(&gradients)
        } else {
            let flat: Vec<Expr> = gradients
                .iter()
                .map(|gradient| flatten(gradient.value))
                .collect();
            first
                .value
                .builder()
                .concat(&flat, 0)
                .all_reduce(&self.replicas)
        };
        self.full.push(Bucket { gradients, reduced });
    }

    fn reduce_scatter(&self, gradients: &[ParamTensor<'g>]) -> Expr<'g> {
        let builder = gradients[0].value.builder();
        // The message is ordered by replica first, so that each replica's shards are contiguous.
        let mut shards = Vec::new();
        let message = if let [only] = gradients {
            flatten(only.value)
        } else {
            for replica in 0..self.replicas.size() {
                for gradient in gradients {
                    shards.push(zero1_shard(gradient.value, replica, self.replicas.size()));
                }
            }
            builder.concat(&shards, 0)
        };
        let op = ReduceScatter {
            group: self.replicas.clone(),
            axis: 0,
            parts: self.lengths_by_replica(gradients),
        };
        builder.apply(op, &[message])
    }

    /// For each replica, the total length of its shards of `gradients`.
    fn lengths_by_replica(&self, gradients: &[ParamTensor]) -> Vec<Dim> {
        let mut lengths = Vec::new();
        for replica in 0..self.replicas.size() {
            let shards = gradients
                .iter()
                .map(|gradient| self.shard_len(gradient.value, replica));
            lengths.push(shards.sum::<usize>().into());
        }
        lengths
    }

    fn shard_len(&self, whole: Expr, replica: usize) -> usize {
        zero1_range(element_count(&whole.ty()), replica, self.replicas.size()).len()
    }

    /// The summed gradients of one bucket, or under ZeRO-1 this rank's shards of them.
    pub fn reduced(&self, bucket: usize) -> Vec<ParamTensor<'g>> {
        let bucket = &self.full[bucket];
        let mut cursor = Cursor::new(bucket.reduced);
        let mut sums = Vec::new();
        for &ParamTensor { parameter, value } in &bucket.gradients {
            let value = if self.zero1 {
                cursor.take(self.shard_len(value, self.replicas.place))
            } else {
                cursor
                    .take(element_count(&value.ty()))
                    .reshape(&value.shape())
            };
            sums.push(ParamTensor { parameter, value });
        }
        sums
    }

    /// Under ZeRO-1, all-gathers the updated `shards` of the parameters in one bucket.
    pub fn all_gather(&self, bucket: usize, shards: &[Expr<'g>]) -> Expr<'g> {
        let builder = shards[0].builder();
        let op = AllGather {
            group: self.replicas.clone(),
            axis: 0,
            parts: self.lengths_by_replica(&self.full[bucket].gradients),
        };
        builder.apply(op, &[builder.concat(shards, 0)])
    }

    /// The whole parameters of one bucket, from the result of [`Self::all_gather`].
    pub fn reassemble(&self, bucket: usize, gathered: Expr<'g>) -> Vec<ParamTensor<'g>> {
        let gradients = &self.full[bucket].gradients;
        if let [ParamTensor { parameter, value }] = gradients[..] {
            let value = gathered.reshape(&value.shape());
            return vec![ParamTensor { parameter, value }];
        }
        let mut cursor = Cursor::new(gathered);
        let mut shards = vec![Vec::new(); gradients.len()];
        for replica in 0..self.replicas.size() {
            for (shards, gradient) in shards.iter_mut().zip(gradients) {
                shards.push(cursor.take(self.shard_len(gradient.value, replica)));
            }
        }
        let mut parameters = Vec::new();
        for (&ParamTensor { parameter, value }, shards) in gradients.iter().zip(shards) {
            let value = gathered
                .builder()
                .concat(&shards, 0)
                .reshape(&value.shape());
            parameters.push(ParamTensor { parameter, value });
        }
        parameters
    }
}
