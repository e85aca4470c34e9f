//! Reads the two encodings of tree ensembles: the old one names nodes by id, the new one by
//! position.

use std::collections::{HashMap, HashSet};

use schwann_ir::ops::Reduction;
use schwann_ir::{DType, Expr, Tensor};

use super::forest::{Aggregate, Forest, Split, Test};
use super::samples;
use super::scores::{self, Transform};
use crate::error::{Outcome, ensure};
use crate::node::{Node, missing};
use crate::ops::vector;
use crate::proto::AttributeType;

/// In the order of their numbers.
const TESTS: [(&str, Test); 6] = [
    ("BRANCH_LEQ", [true, true, false]),
    ("BRANCH_LT", [true, false, false]),
    ("BRANCH_GTE", [false, true, true]),
    ("BRANCH_GT", [false, false, true]),
    ("BRANCH_EQ", [false, true, false]),
    ("BRANCH_NEQ", UNEQUAL),
];
const UNEQUAL: Test = [true, false, true];

/// The number of the test for membership in a set.
const MEMBER: i128 = 6;

/// In the order of their numbers.
const AGGREGATES: [(&str, Aggregate); 4] = [
    ("AVERAGE", Aggregate::Mean),
    ("SUM", SUM),
    ("MIN", Aggregate::By(Reduction::Min)),
    ("MAX", Aggregate::By(Reduction::Max)),
];
const SUM: Aggregate = Aggregate::By(Reduction::Sum);

pub fn regressor<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    let aggregate = node
        .optional_choice("aggregate_function", &AGGREGATES)?
        .unwrap_or(SUM);
    let forest = by_id(node, "target", node.required_int("n_targets")?, aggregate)?;
    let scores = with_base(node, forest.scores(node, samples(node)?)?)?;
    Ok(Transform::of(node)?.apply(scores).cast(DType::F32))
}

pub fn classifier<'g>(node: &Node<'_, 'g>) -> Outcome<Vec<Expr<'g>>> {
    let labels = scores::labels(node, "classlabels_int64s")?;
    let transform = Transform::of(node)?;
    let forest = by_id(node, "class", labels.len() as i64, SUM)?;
    let mut scores = with_base(node, forest.scores(node, samples(node)?)?)?;
    // Of two classes, exporters score only the second, under either id: with a probability, or else
    // with a margin.
    if let ([_, _], [voted, others @ ..]) = (labels, node.required_ints("class_ids")?)
        && others.iter().all(|other| other == voted)
    {
        let second = scores.gather(1, node.builder.sizes(&[(*voted).into()]));
        let is_probability = transform == Transform::None
            && reals(node, "class_weights")?
                .iter()
                .all(|&weight| weight >= 0.0);
        scores = node
            .builder
            .concat(&[-second + f64::from(is_probability), second], 1);
    }
    Ok(vec![
        scores::best_label(node, labels, scores),
        transform.apply(scores).cast(DType::F32),
    ])
}

fn with_base<'g>(node: &Node<'_, 'g>, scores: Expr<'g>) -> Outcome<Expr<'g>> {
    let base = reals(node, "base_values")?;
    Ok(if base.is_empty() {
        scores
    } else {
        scores
            + node
                .table("base", vector(&base))
                .cast(scores.dtype())
                .broadcast(&scores.shape())
    })
}

/// A list of floats, or the tensor that holds them with more precision. Empty if there is neither.
fn reals(node: &Node<'_, '_>, name: &str) -> Outcome<Vec<f64>> {
    let listed = node.floats(name)?.map(vector);
    Ok(node
        .tensor(&format!("{name}_as_tensor"))?
        .or(listed)
        .map_or(Vec::new(), |values| values.floats()))
}

/// Attributes that each have an entry for every one of `count` things.
fn columns<'n, const N: usize>(
    node: &Node<'n, '_>,
    prefix: &str,
    names: [&str; N],
    count: usize,
) -> Outcome<[&'n [i64]; N]> {
    let mut columns = [&[][..]; N];
    for (column, name) in columns.iter_mut().zip(names) {
        *column = node.ints(&format!("{prefix}_{name}"))?.unwrap_or_default();
        ensure!(
            column.len() == count,
            "`{prefix}_{name}` has {} entries, not {count}",
            column.len()
        );
    }
    Ok(columns)
}

/// Tells whether the node at an index sends NaN down its true branch.
fn missing_is_true<'n>(node: &Node<'n, '_>) -> Outcome<impl Fn(usize) -> bool + use<'n>> {
    let flags = node
        .ints("nodes_missing_value_tracks_true")?
        .unwrap_or_default();
    Ok(|index| flags.get(index).is_some_and(|&flag: &i64| flag != 0))
}

/// NaN is unequal to everything, whatever the node says of missing values.
fn successors(test: Test, missing_is_true: bool, if_true: usize, if_false: usize) -> [usize; 4] {
    [
        test[0],
        test[1],
        test[2],
        missing_is_true || test == UNEQUAL,
    ]
    .map(|holds| if holds { if_true } else { if_false })
}

/// The attributes for the votes start with `prefix`.
fn by_id(node: &Node<'_, '_>, prefix: &str, targets: i64, aggregate: Aggregate) -> Outcome<Forest> {
    node.allow(&["nodes_hitrates", "nodes_hitrates_as_tensor"]);
    let modes = &node
        .attribute("nodes_modes", AttributeType::Strings)?
        .ok_or_else(|| missing("nodes_modes"))?
        .strings;
    let names = [
        "treeids",
        "nodeids",
        "featureids",
        "truenodeids",
        "falsenodeids",
    ];
    let [trees, ids, features, if_true, if_false] = columns(node, "nodes", names, modes.len())?;
    let thresholds = reals(node, "nodes_values")?;
    let missing_is_true = missing_is_true(node)?;
    ensure!(
        thresholds.len() == modes.len(),
        "`nodes_values` has {} entries, not {}",
        thresholds.len(),
        modes.len()
    );

    let (leaves, splits): (Vec<usize>, Vec<usize>) =
        (0..modes.len()).partition(|&index| modes[index] == b"LEAF");
    let positions: HashMap<_, _> = leaves
        .iter()
        .chain(&splits)
        .map(|&index| (trees[index], ids[index]))
        .zip(0..)
        .collect();
    ensure!(
        positions.len() == modes.len(),
        "two nodes of a tree have the same id"
    );
    let location = |tree: i64, id: i64| {
        positions
            .get(&(tree, id))
            .copied()
            .ok_or_else(|| format!("tree {tree} has no node {id}"))
    };

    let mut forest = Forest::new(leaves.len(), targets, aggregate)?;
    for index in splits {
        let known = TESTS
            .iter()
            .find(|(name, _)| name.as_bytes() == modes[index]);
        let &(_, test) = known.ok_or_else(|| {
            format!(
                "mode `{}` is not supported",
                String::from_utf8_lossy(&modes[index])
            )
        })?;
        let yes = location(trees[index], if_true[index])?;
        let no = location(trees[index], if_false[index])?;
        let successors = successors(test, missing_is_true(index), yes, no);
        forest.splits.push(Split {
            feature: features[index],
            threshold: thresholds[index],
            successors,
        });
    }
    // A tree starts at the first of its nodes.
    let mut seen = HashSet::new();
    let firsts = trees.iter().zip(ids).filter(|&(tree, _)| seen.insert(tree));
    forest.roots = firsts
        .map(|(&tree, &id)| location(tree, id))
        .collect::<Outcome<_>>()?;

    let weights = reals(node, &format!("{prefix}_weights"))?;
    let [trees, ids, targets] =
        columns(node, prefix, ["treeids", "nodeids", "ids"], weights.len())?;
    for (index, weight) in weights.into_iter().enumerate() {
        forest.add_vote(location(trees[index], ids[index])?, targets[index], weight)?;
    }
    Ok(forest)
}

pub fn by_position<'g>(node: &Node<'_, 'g>) -> Outcome<Expr<'g>> {
    node.allow(&["nodes_hitrates"]);
    let tensor = |name| node.tensor(name)?.ok_or_else(|| missing(name));
    let modes = tensor("nodes_modes")?.ints();
    let thresholds = tensor("nodes_splits")?.floats();
    let weights = tensor("leaf_weights")?.floats();
    ensure!(
        thresholds.len() == modes.len(),
        "`nodes_splits` has {} entries, not {}",
        thresholds.len(),
        modes.len()
    );
    let names = [
        "featureids",
        "truenodeids",
        "trueleafs",
        "falsenodeids",
        "falseleafs",
    ];
    let [features, if_true, true_is_leaf, if_false, false_is_leaf] =
        columns(node, "nodes", names, modes.len())?;
    let location = |position: i64, is_leaf: i64| {
        let (kind, first, count) = if is_leaf != 0 {
            ("leaf", 0, weights.len())
        } else {
            ("node", weights.len(), modes.len())
        };
        ensure!(
            (0..count as i64).contains(&position),
            "it has no {kind} {position}"
        );
        Ok(first + position as usize)
    };

    let aggregate = numbered(
        "aggregate_function",
        node.int("aggregate_function", 1)?.into(),
        &AGGREGATES,
    )?;
    let mut forest = Forest::new(weights.len(), node.required_int("n_targets")?, aggregate)?;
    forest.roots = node
        .required_ints("tree_roots")?
        .iter()
        .map(|&root| location(root, 0))
        .collect::<Outcome<_>>()?;
    let [targets] = columns(node, "leaf", ["targetids"], weights.len())?;
    (0..weights.len()).try_for_each(|leaf| forest.add_vote(leaf, targets[leaf], weights[leaf]))?;

    // The splits that search sets come after those of the file, so these are given their positions
    // first.
    let unlinked = |(&feature, threshold)| Split {
        feature,
        threshold,
        successors: [0; 4],
    };
    forest.splits = features.iter().zip(thresholds).map(unlinked).collect();
    let members = node
        .tensor("membership_values")?
        .as_ref()
        .map(Tensor::floats)
        .unwrap_or_default();
    let mut sets = members.split(|member| member.is_nan());
    let missing_is_true = missing_is_true(node)?;
    for (index, &mode) in modes.iter().enumerate() {
        let yes = location(if_true[index], true_is_leaf[index])?;
        let no = location(if_false[index], false_is_leaf[index])?;
        forest.splits[index].successors = if mode == MEMBER {
            let mut set = sets
                .next()
                .ok_or("`membership_values` has too few sets")?
                .to_vec();
            set.sort_by(f64::total_cmp);
            let if_missing = if missing_is_true(index) { yes } else { no };
            let search = forest.add_search(features[index], &set, yes, no, if_missing);
            [search, search, search, if_missing]
        } else {
            successors(
                numbered("mode", mode, &TESTS)?,
                missing_is_true(index),
                yes,
                no,
            )
        };
    }

    let x = samples(node)?;
    let transform = numbered(
        "post_transform",
        node.int("post_transform", 0)?.into(),
        &Transform::NAMES,
    )?;
    Ok(transform.apply(forest.scores(node, x)?).cast(x.dtype()))
}

fn numbered<T: Copy>(what: &str, number: i128, choices: &[(&str, T)]) -> Outcome<T> {
    let chosen = usize::try_from(number)
        .ok()
        .and_then(|number| choices.get(number));
    chosen
        .map(|&(_, meaning)| meaning)
        .ok_or_else(|| format!("{what} {number} is not supported"))
}
