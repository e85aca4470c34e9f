//! Cuts a graph into the stages of a pipeline.

use std::collections::{BTreeSet, HashMap};

use schwann_ir::ops::{Param, Variant};
use schwann_ir::{Builder, Dim, Graph, Node, Op, Port, Sizes, TypeError, Value};

use crate::Excerpts;

/// Graphs of about equal arithmetic, each cut where the fewest values cross, as between two layers.
///
/// Each takes all the inputs and then what the one before gives; and gives what the next one takes,
/// under the same names, and then those of the graph's outputs that it computes. The last has the
/// first output.
pub fn cut_stages(graph: &Graph, count: usize) -> Result<Vec<Graph>, TypeError> {
    if count == 1 {
        return Ok(vec![graph.clone()]);
    }
    let excerpts = Excerpts::new(graph);
    let ends = ends(graph, &excerpts, count)?;
    // The stage that computes each output. There is none for one that needs no activations, such as
    // a counter.
    let home = |(place, port): (usize, &Port)| {
        let latest = excerpts.reach([port.value], |_| true)[1].last().copied();
        if place == 0 {
            Some(count - 1)
        } else {
            latest.map(|latest| ends.partition_point(|&end| end < latest))
        }
    };
    let homes: Vec<Option<usize>> = graph.outputs().iter().enumerate().map(home).collect();
    let name = |value: &Value| format!("%passed.{}", value.index());

    let mut stages = Vec::new();
    let mut leaving = BTreeSet::new();
    for stage in (0..count).rev() {
        let mut read = BTreeSet::new();
        let (names, wanted, entering) = loop {
            // Each stage that has a copy of such a variable keeps that up to date.
            let is_own = |(port, home): &(&Port, &Option<usize>)| {
                home.map_or(stage + 1 == count || read.contains(&port.name), |home| {
                    home == stage
                })
            };
            let own = graph
                .outputs()
                .iter()
                .zip(&homes)
                .filter(is_own)
                .map(|(port, _)| (port.name.to_string(), port.value));
            let (names, wanted): (Vec<String>, Vec<Value>) = leaving
                .iter()
                .map(|value| (name(value), *value))
                .chain(own)
                .unzip();
            let [computed, entering] = excerpts.reach(wanted.iter().copied(), |value| {
                stage > 0 && value <= ends[stage - 1]
            });
            let params = computed
                .into_iter()
                .filter_map(|value| Param::of(&graph.producer(value)?.op));
            let weights: BTreeSet<_> = params.map(|param| &param.name).collect();
            if std::mem::replace(&mut read, weights) == read {
                break (names, wanted, entering);
            }
        };

        let builder = Builder::new();
        let inputs = graph.declare_inputs(&builder);
        let given: HashMap<_, _> = entering
            .iter()
            .map(|value| (*value, builder.input(name(value), graph.ty(*value).clone())))
            .collect();
        for (name, x) in names
            .into_iter()
            .zip(excerpts.build(&builder, &inputs, given, &wanted)?)
        {
            builder.output(name, x);
        }
        stages.push(builder.finish()?);
        leaving = entering;
    }
    stages.reverse();
    Ok(stages)
}

/// The last value of each stage but the last.
fn ends(graph: &Graph, excerpts: &Excerpts, count: usize) -> Result<Vec<Value>, TypeError> {
    let nodes: Vec<&Node> = graph
        .nodes()
        .iter()
        .filter(|node| node.results.iter().any(|&own| excerpts.is_passed(own)))
        .collect();
    // Outputs other than the first stay where they are computed.
    let [needed, _] = excerpts.reach(graph.outputs().first().map(|port| port.value), |_| false);
    let mut last_readers = HashMap::new();
    for (place, node) in nodes
        .iter()
        .enumerate()
        .filter(|(_, node)| needed.contains(&node.results[0]))
    {
        let [_, read] = excerpts.reach(node.operands.iter().copied(), |_| true);
        last_readers.extend(read.into_iter().map(|value| (value, place)));
    }

    // For each stretch between two layers, its narrowest place: how many values cross it, the work
    // before it, and its last value.
    let mut ending = vec![0; nodes.len()];
    let mut alive = 0_usize;
    let mut work = 0.0;
    let mut places: Vec<(usize, f64, Value)> = Vec::new();
    for (place, node) in nodes.iter().enumerate() {
        for &last in node
            .results
            .iter()
            .filter_map(|result| last_readers.get(result))
        {
            ending[last] += 1;
            alive += 1;
        }
        alive = alive - ending[place];
        work = work + arithmetic(graph, excerpts, node);
        let own = (alive, work, node.results[node.results.len() - 1]);
        match places.last_mut().filter(|last| last.1 == work) {
            Some(last) if own.0 < last.0 => *last = own,
            Some(_) => {}
            None => places.push(own),
        }
    }
    places.retain(|place| place.1 > 0.0 && place.1 < work);
    let mut widths: Vec<usize> = places.iter().map(|place| place.0).collect();
    widths.sort_unstable();
    let too_few = || {
        TypeError(format!(
            "the model has only {} layers, too few for {count} stages",
            places.len() + 1
        ))
    };
    let widest = *widths.get(count - 2).ok_or_else(too_few)?;
    places.retain(|place| place.0 <= widest);

    let mut rest = &places[..];
    let mut done = 0.0;
    let ends = (1..count).map(|stage| {
        let due = done + (work - done) / (count - stage + 1) as f64;
        let room = rest.len() - (count - 1 - stage);
        let best = (0..room)
            .min_by(|&a, &b| (rest[a].1 - due).abs().total_cmp(&(rest[b].1 - due).abs()))
            .expect("room is left");
        let (_, before, end) = rest[best];
        rest = &rest[best + 1..];
        done = before;
        end
    });
    Ok(ends.collect())
}

/// The multiply-adds of a layer with weights. Attention is left out, so that a model is cut alike
/// with and without dropout.
fn arithmetic(graph: &Graph, excerpts: &Excerpts, node: &Node) -> f64 {
    const TYPICAL: i64 = 128;
    let depth = match node.op {
        Op::MatMul(_) => graph
            .ty(node.operands[0])
            .shape
            .last()
            .cloned()
            .unwrap_or(Dim::ONE),
        Op::Conv(_) => Dim::product(&graph.ty(node.operands[1]).shape[1..]),
        _ => return 0.0,
    };
    let is_weight = |&operand: &Value| excerpts.reach([operand], |_| true)[1].is_empty();
    let count = graph.ty(node.results[0]).count() * depth;
    let mut sizes = Sizes::default();
    for symbol in count.symbols() {
        sizes.set(symbol, TYPICAL);
    }
    if node.operands.iter().any(is_weight) {
        count.eval(&sizes).unwrap_or(i64::MAX) as f64
    } else {
        0.0
    }
}
