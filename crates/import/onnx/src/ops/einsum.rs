//! Einsum, as a matmul for each pair of operands, from left to right.

use schwann_ir::{Dim, Expr};

use super::{axes, reduce};
use crate::error::{Outcome, ensure};
use crate::node::{Node, missing};
use crate::proto::AttributeType;

const ELLIPSIS: &str = "...";

/// The name of an axis. The order is that of an implicit result.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Label {
    /// An axis of the ellipsis, counted from its end as a negative number.
    Elided(isize),
    Letter(char),
}

/// A tensor with a distinct label for each axis.
struct Term<'g> {
    value: Expr<'g>,
    labels: Vec<Label>,
}

pub fn einsum<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let equation = node
        .attribute("equation", AttributeType::String)?
        .ok_or_else(|| missing("equation"))?;
    let equation = String::from_utf8_lossy(&equation.s).replace(' ', "");
    let (left, right) = equation
        .split_once("->")
        .map_or((&equation[..], None), |(left, right)| (left, Some(right)));
    let inputs = node.all_inputs()?;
    ensure!(
        left.split(',').count() == inputs.len(),
        "`{equation}` does not have {} operands",
        inputs.len()
    );

    let mut written = Vec::new();
    let mut terms = Vec::new();
    for (text, &input) in left.split(',').zip(&inputs) {
        let labels = parse(
            text,
            input
                .rank()
                .saturating_sub(text.replace(ELLIPSIS, "").len()),
        )?;
        ensure!(
            labels.len() == input.rank(),
            "`{text}` does not name the axes of {}",
            input.ty()
        );
        written.extend_from_slice(&labels);
        terms.push(Term::diagonal(input, labels));
    }
    let result = result_labels(right, &written)?;

    // A label is summed over as soon as no later operand has it.
    let mut needed = result.clone();
    let mut contractions = Vec::new();
    for term in terms.into_iter().rev() {
        let fresh = lacking(&term.labels, &needed);
        contractions.push((term, needed.clone()));
        needed.extend(fresh);
    }
    let (mut product, _) = contractions.pop().ok_or("it has no operands")?;
    while let Some((next, needed)) = contractions.pop() {
        product = product.contract(next, &needed);
    }
    Ok(product.keep(&result).arranged(&result))
}

/// The labels of a term whose ellipsis, if it has one, stands for `elided` axes.
fn parse(text: &str, elided: usize) -> Outcome<Vec<Label>> {
    let (front, back, elided) = text
        .split_once(ELLIPSIS)
        .map_or((text, "", 0), |(front, back)| (front, back, elided));
    let is_valid = front
        .chars()
        .chain(back.chars())
        .all(|letter| letter.is_ascii_alphabetic());
    ensure!(
        is_valid,
        "`{text}` must be letters and at most one ellipsis"
    );
    let ellipsis = (-(elided as isize)..0).map(Label::Elided);
    Ok(front
        .chars()
        .map(Label::Letter)
        .chain(ellipsis)
        .chain(back.chars().map(Label::Letter))
        .collect())
}

/// Without `text`, the result has the ellipsis and the letters that are written once.
fn result_labels(text: Option<&str>, written: &[Label]) -> Outcome<Vec<Label>> {
    let mut distinct = written.to_vec();
    distinct.sort_unstable();
    distinct.dedup();
    let is_elided = |label: &Label| matches!(label, Label::Elided(_));
    let is_once =
        |label: &Label, among: &[Label]| among.iter().filter(|&other| other == label).count() == 1;
    let Some(text) = text else {
        return Ok(distinct
            .into_iter()
            .filter(|label| is_elided(label) || is_once(label, written))
            .collect());
    };
    let labels = parse(
        text,
        distinct.iter().filter(|label| is_elided(label)).count(),
    )?;
    let is_valid = labels
        .iter()
        .all(|label| distinct.contains(label) && is_once(label, &labels));
    ensure!(
        is_valid,
        "the result `{text}` must have distinct letters, which the operands have too"
    );
    Ok(labels)
}

fn shared(labels: &[Label], others: &[Label]) -> Vec<Label> {
    labels
        .iter()
        .copied()
        .filter(|label| others.contains(label))
        .collect()
}

fn lacking(labels: &[Label], others: &[Label]) -> Vec<Label> {
    labels
        .iter()
        .copied()
        .filter(|label| !others.contains(label))
        .collect()
}

impl<'g> Term<'g> {
    /// Takes the diagonal of axes that have the same label.
    fn diagonal(mut value: Expr<'g>, mut labels: Vec<Label>) -> Self {
        for later in (0..labels.len()).rev() {
            let Some(first) = labels[..later]
                .iter()
                .position(|&label| label == labels[later])
            else {
                continue;
            };
            let builder = value.builder();
            let size = value.dim(first);
            // The reshape requires the two sizes to be equal.
            let square = axes::regroup(
                value.move_axis(later, first + 1),
                first..first + 2,
                &[&size * &size],
            );
            value = square.gather(
                first,
                builder.iota(&size) * builder.size(&(&size + &Dim::ONE)),
            );
            labels.remove(later);
        }
        Self { value, labels }
    }

    fn axes_of(&self, labels: &[Label]) -> Vec<usize> {
        labels
            .iter()
            .filter_map(|label| self.labels.iter().position(|own| own == label))
            .collect()
    }

    fn sizes_of(&self, labels: &[Label]) -> Vec<Dim> {
        self.axes_of(labels)
            .into_iter()
            .map(|axis| self.value.dim(axis))
            .collect()
    }

    /// The value with its axes in the order of `labels`.
    fn arranged(&self, labels: &[Label]) -> Expr<'g> {
        self.value.transpose(&self.axes_of(labels))
    }

    /// Sums over the labels that are not `needed`.
    fn keep(&self, needed: &[Label]) -> Self {
        let summed = self.axes_of(&lacking(&self.labels, needed));
        let value =
            reduce::sum(self.value, &summed).reshape(&axes::without(&self.value.shape(), &summed));
        Self {
            value,
            labels: shared(&self.labels, needed),
        }
    }

    /// The product, summed over the labels that are not `needed`.
    fn contract(self, other: Self, needed: &[Label]) -> Self {
        let left = self.keep(&[needed, &other.labels].concat());
        let right = other.keep(&[needed, &self.labels].concat());
        let common = shared(&left.labels, &right.labels);
        let batch = shared(&common, needed);
        let summed = lacking(&common, needed);
        let rows = lacking(&left.labels, &common);
        let columns = lacking(&right.labels, &common);
        let row_sizes = left.sizes_of(&rows);
        let column_sizes = right.sizes_of(&columns);
        let contracted_sizes = left
            .sizes_of(&summed)
            .into_iter()
            .zip(right.sizes_of(&summed))
            .map(|(a, b)| a.broadcast(&b));
        let contracted_sizes: Vec<Dim> = contracted_sizes.collect();

        let matrices = |term: &Self, inner: [&[Label]; 2], sizes: [&[Dim]; 2]| {
            let batch_sizes = term.sizes_of(&batch);
            let arranged = term.arranged(&[&batch, inner[0], inner[1]].concat());
            let full = arranged.broadcast(&[&batch_sizes, sizes[0], sizes[1]].concat());
            full.reshape(&[&batch_sizes[..], &sizes.map(Dim::product)].concat())
        };
        let a = matrices(&left, [&rows, &summed], [&row_sizes, &contracted_sizes]);
        let b = matrices(
            &right,
            [&summed, &columns],
            [&contracted_sizes, &column_sizes],
        );
        let product = if summed.is_empty() {
            a * b
        } else {
            a.matmul(b).cast(a.dtype())
        };
        let value = axes::regroup(
            product,
            batch.len()..batch.len() + 2,
            &[row_sizes, column_sizes].concat(),
        );
        Self {
            value,
            labels: [batch, rows, columns].concat(),
        }
    }
}
