//! Decision trees as tables. All samples go down all trees together, one level at a time.
//!
//! A feature is below a threshold, equal to it, above it, or missing. A split names a successor for
//! each of the four, so every kind of test is the same lookup. A leaf is its own successor.

use schwann_ir::ops::{Comparison, Reduction};
use schwann_ir::{DType, Expr, Tensor};

use super::real_type;
use crate::error::{Outcome, ensure};
use crate::node::Node;
use crate::ops::{axes, index};

/// The most entries in the table of votes, which has one for every leaf and target.
const MAX_VOTES: usize = 1 << 26;

/// Whether a test holds below its threshold, at it and above it.
pub type Test = [bool; 3];

#[derive(Clone, Copy)]
pub struct Split {
    pub feature: i64,
    pub threshold: f64,
    /// The position to go to if the feature is below the threshold, at it, above it, and NaN.
    pub successors: [usize; 4],
}

/// How the votes of the trees are combined.
#[derive(Clone, Copy, PartialEq)]
pub enum Aggregate {
    Mean,
    By(Reduction),
}

impl Aggregate {
    fn reduction(self) -> Reduction {
        if let Self::By(reduction) = self {
            reduction
        } else {
            Reduction::Sum
        }
    }
}

/// Trees whose positions are numbered: first the leaves, then the splits.
pub struct Forest {
    leaves: usize,
    targets: usize,
    aggregate: Aggregate,
    /// `[leaves, targets]`; the identity of the aggregate where a leaf has no vote.
    votes: Vec<f64>,
    pub splits: Vec<Split>,
    pub roots: Vec<usize>,
}

impl Forest {
    pub fn new(leaves: usize, targets: i64, aggregate: Aggregate) -> Outcome<Self> {
        let targets = usize::try_from(targets)
            .ok()
            .filter(|&targets| targets > 0)
            .ok_or("it has no targets")?;
        let count = leaves
            .checked_mul(targets)
            .filter(|&count| count <= MAX_VOTES);
        let count = count.ok_or_else(|| {
            format!("{leaves} leaves times {targets} targets is more than {MAX_VOTES}")
        })?;
        let votes = vec![aggregate.reduction().identity(); count];
        Ok(Self {
            leaves,
            targets,
            aggregate,
            votes,
            splits: Vec::new(),
            roots: Vec::new(),
        })
    }

    pub fn add_vote(&mut self, leaf: usize, target: i64, weight: f64) -> Outcome<()> {
        ensure!(leaf < self.leaves, "a node that is not a leaf has a weight");
        ensure!(
            (0..self.targets as i64).contains(&target),
            "target {target} is not among its {}",
            self.targets
        );
        let vote = &mut self.votes[leaf * self.targets + target as usize];
        *vote = self
            .aggregate
            .reduction()
            .combiner()
            .of_floats(*vote, weight);
        Ok(())
    }

    /// Adds splits that search the ascending `members` by bisection, and gives the position of the
    /// first.
    pub fn add_search(
        &mut self,
        feature: i64,
        members: &[f64],
        found: usize,
        absent: usize,
        missing: usize,
    ) -> usize {
        let (lower, rest) = members.split_at(members.len() / 2);
        let Some((&threshold, higher)) = rest.split_first() else {
            return absent;
        };
        let [below, above] =
            [lower, higher].map(|half| self.add_search(feature, half, found, absent, missing));
        self.splits.push(Split {
            feature,
            threshold,
            successors: [below, found, above, missing],
        });
        self.leaves + self.splits.len() - 1
    }

    /// The combined votes for each row of `x`, as `[samples, targets]`; 0 for a target that gets
    /// none.
    pub fn scores<'g>(&self, node: &Node<'_, 'g>, x: Expr<'g>) -> Outcome<Expr<'g>> {
        ensure!(!self.roots.is_empty(), "it has no trees");
        let x = x.cast(real_type(x));
        let votes = Tensor::from_floats(
            x.dtype(),
            &[self.leaves, self.targets],
            self.votes.iter().copied(),
        );
        let votes = node
            .table("votes", votes)
            .gather(0, self.leaves_reached(node, x)?);
        let reduction = self.aggregate.reduction();
        let combined = axes::merge(votes.reduce(reduction, &[1]), 1..3);
        Ok(match self.aggregate {
            Aggregate::Mean => combined / self.roots.len() as f64,
            Aggregate::By(Reduction::Sum) => combined,
            Aggregate::By(_) => combined
                .compare(Comparison::Equal, x.scalar(reduction.identity()))
                .select(x.scalar(0.0), combined),
        })
    }

    /// `[samples, trees]`.
    fn leaves_reached<'g>(&self, node: &Node<'_, 'g>, x: Expr<'g>) -> Outcome<Expr<'g>> {
        let stay = |leaf| Split {
            feature: 0,
            threshold: 0.0,
            successors: [leaf; 4],
        };
        let all = || {
            (0..self.leaves)
                .map(stay)
                .chain(self.splits.iter().copied())
        };
        let count = self.leaves + self.splits.len();
        let table = |name, count, values: &mut dyn Iterator<Item = i128>| {
            node.table(name, Tensor::from_ints(DType::I64, &[count], values))
        };
        let features = index::checked(
            table(
                "features",
                count,
                &mut all().map(|split| split.feature.into()),
            ),
            &x.dim(1),
        );
        let successors = table(
            "successors",
            4 * count,
            &mut all()
                .flat_map(|split| split.successors)
                .map(|position| position as i128),
        );
        let thresholds = node.table(
            "thresholds",
            Tensor::from_floats(x.dtype(), &[count], all().map(|split| split.threshold)),
        );
        let roots = table(
            "roots",
            self.roots.len(),
            &mut self.roots.iter().map(|&position| position as i128),
        );

        let rows = node.builder.iota(&x.dim(0)).unsqueeze(1);
        let descend = |positions: Expr<'g>, _| {
            let value = index::gather_at(x, &[rows, features.gather(0, positions)]);
            let threshold = thresholds.gather(0, positions);
            let passed = |comparison| threshold.compare(comparison, value).cast(DType::I64);
            let outcome = value.is_nan().select(
                positions.scalar(3.0),
                passed(Comparison::AtMost) + passed(Comparison::Less),
            );
            successors.gather(0, positions * 4.0 + outcome)
        };
        Ok((0..self.depth()?).fold(roots.broadcast(&[x.dim(0), roots.dim(0)]), descend))
    }

    /// The most splits on any path. Splits are peeled off once nothing leads to them, which never
    /// happens in a cycle.
    fn depth(&self) -> Outcome<usize> {
        let next_splits = |split: usize| {
            self.splits[split]
                .successors
                .into_iter()
                .filter_map(|position| position.checked_sub(self.leaves))
        };
        let mut entries = vec![0_usize; self.splits.len()];
        for split in (0..self.splits.len()).flat_map(next_splits) {
            entries[split] += 1;
        }
        let mut level: Vec<usize> = (0..self.splits.len())
            .filter(|&split| entries[split] == 0)
            .collect();
        let mut depth = 0;
        while !level.is_empty() {
            let is_freed = |&split: &usize| {
                entries[split] -= 1;
                entries[split] == 0
            };
            level = level
                .into_iter()
                .flat_map(next_splits)
                .filter(is_freed)
                .collect();
            depth += 1;
        }
        ensure!(
            entries.iter().all(|&count| count == 0),
            "its trees have a cycle"
        );
        Ok(depth)
    }
}
