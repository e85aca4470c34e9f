//! The part of a tensor that one rank holds.

use std::ops::Range;

use schwann_ir::{Tensor, Type};
use serde::{Deserialize, Serialize};

use super::split::Split;

/// Some elements of a tensor, by their row-major positions. Checkpoints store it, so its fields
/// keep their names.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TensorShard {
    /// The number of elements of the whole tensor.
    pub count: usize,
    /// The pattern of `runs` repeats after this many elements.
    period: usize,
    runs: Vec<Range<usize>>,
    /// Which of the elements in all the runs the shard has, counted in order.
    window: Range<usize>,
}

impl TensorShard {
    /// All of `count` elements.
    pub fn whole(count: usize) -> Self {
        Self {
            count,
            period: count,
            runs: std::iter::once(0..count).collect(),
            window: 0..count,
        }
    }

    pub(super) fn of(ty: &Type, split: &Split, place: usize) -> Self {
        let shape = ty.static_shape().expect("a weight has a fixed shape");
        let count = shape.iter().product();
        let inner = shape[split.axis + 1..].iter().product::<usize>();
        let period = inner
            * split
                .owners()
                .expect("a weight is not split by tokens")
                .len();
        let runs: Vec<_> = split
            .runs(place)
            .into_iter()
            .map(|run| run.start * inner..run.end * inner)
            .collect();
        let len = runs.iter().map(Range::len).sum::<usize>() * (count / period.max(1));
        Self {
            count,
            period,
            runs,
            window: 0..len,
        }
    }

    /// The shard that has only `part` of this one's elements.
    #[must_use]
    pub fn narrowed(&self, part: Range<usize>) -> Self {
        Self {
            window: self.window.start + part.start..self.window.start + part.end,
            ..self.clone()
        }
    }

    /// The number of elements in the shard.
    pub fn len(&self) -> usize {
        self.window.len()
    }

    /// Whether the shard has no elements.
    pub fn is_empty(&self) -> bool {
        self.window.is_empty()
    }

    /// Whether the shard is the whole tensor.
    pub fn is_whole(&self) -> bool {
        self.len() == self.count
    }

    /// Whether the fields are consistent, which those from a file may not be.
    pub fn is_sound(&self) -> bool {
        let bounds = self
            .runs
            .iter()
            .flat_map(|run| [run.start, run.end])
            .chain([self.period]);
        bounds.is_sorted()
            && self.count.is_multiple_of(self.period)
            && self.window.start <= self.window.end
            && self.window.end
                <= self.runs.iter().map(Range::len).sum::<usize>()
                    * (self.count / self.period.max(1))
    }

    /// The shard's byte ranges in the whole tensor, in order, for elements of `size` bytes.
    fn spans(&self, size: usize) -> impl Iterator<Item = Range<usize>> {
        let periods = (0..self.count).step_by(self.period.max(1));
        let runs = periods.flat_map(|start| {
            self.runs
                .iter()
                .map(move |run| start + run.start..start + run.end)
        });
        let clipped = runs.scan(0, move |before, run| {
            let [from, to] = [self.window.start, self.window.end]
                .map(|bound| run.start + bound.saturating_sub(*before).min(run.len()));
            *before += run.len();
            Some(from * size..to * size)
        });
        clipped.filter(|span| !span.is_empty())
    }

    /// Copies the shard's elements from `whole` to `own`.
    pub fn take(&self, whole: &[u8], mut own: &mut [u8]) {
        for span in self.spans(whole.len() / self.count.max(1)) {
            own.split_off_mut(..span.len())
                .expect("it has the size of the shard")
                .copy_from_slice(&whole[span]);
        }
    }

    /// Copies the shard's elements from `own` to their places in `whole`.
    pub fn put(&self, mut own: &[u8], whole: &mut [u8]) {
        for span in self.spans(whole.len() / self.count.max(1)) {
            whole[span.clone()].copy_from_slice(
                own.split_off(..span.len())
                    .expect("it has the size of the shard"),
            );
        }
    }

    /// The shard's elements of `whole`, in `shape`. They are not copied if they are contiguous.
    pub fn taken_from(&self, whole: &Tensor, shape: &[usize]) -> Tensor {
        let size = whole.dtype().size();
        let bytes = match &self.spans(size).take(2).collect::<Vec<_>>()[..] {
            [span] => whole.bytes().slice(span.clone()),
            _ => {
                let mut own = vec![0; self.len() * size];
                self.take(whole.bytes(), &mut own);
                own.into()
            }
        };
        Tensor::from_bytes(whole.dtype(), shape, bytes).expect("the shape is that of the shard")
    }
}
