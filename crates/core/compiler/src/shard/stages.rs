//! Cuts a graph into the stages of a pipeline.

use std::collections::{BTreeSet, HashMap};

use schwann_ir::ops::{Param, Variant};
use schwann_ir::{Builder, Dim, Graph, Node, Op, Port, Sizes, TypeError, Value};

use crate::{Dependencies, SubgraphExtractor};

/// Cuts `graph` into `count` stages of about equal arithmetic, where the fewest values cross, as
/// between two layers.
///
/// A stage takes all the graph's inputs, and then the values that the previous stage passes on. It
/// returns the values that the next stage takes, under the same names, and then the graph's outputs
/// that it computes. The last stage has the first output.
pub fn cut_stages(graph: &Graph, count: usize) -> Result<Vec<Graph>, TypeError> {
    if count == 1 {
        return Ok(vec![graph.clone()]);
    }
    let extractor = SubgraphExtractor::new(graph);
    let ends = ends(graph, &extractor, count)?;
    // The stage that computes each output. There is none for one that needs no activations, such as
    // a counter.
    let home = |(place, port): (usize, &Port)| {
        let latest = extractor
            .dependencies([port.value], |_| true)
            .read
            .last()
            .copied();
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
            let Dependencies {
                computed,
                read: entering,
            } = extractor.dependencies(wanted.iter().copied(), |value| {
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
            .zip(extractor.build(&builder, &inputs, given, &wanted)?)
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
fn ends(
    graph: &Graph,
    extractor: &SubgraphExtractor,
    count: usize,
) -> Result<Vec<Value>, TypeError> {
    let nodes: Vec<&Node> = graph
        .nodes()
        .iter()
        .filter(|node| node.results.iter().any(|&own| extractor.is_passed(own)))
        .collect();
    // Outputs other than the first stay where they are computed.
    let Dependencies {
        computed: needed, ..
    } = extractor.dependencies(graph.outputs().first().map(|port| port.value), |_| false);
    let mut last_readers = HashMap::new();
    for (place, node) in nodes
        .iter()
        .enumerate()
        .filter(|(_, node)| needed.contains(&node.results[0]))
    {
        let Dependencies { read, .. } =
            extractor.dependencies(node.operands.iter().copied(), |_| true);
        last_readers.extend(read.into_iter().map(|value| (value, place)));
    }

    // Between each two layers, the cut that the fewest values cross.
    let mut ending = vec![0; nodes.len()];
    let mut alive = 0_usize;
    let mut work = 0.0;
    let mut cuts: Vec<Cut> = Vec::new();
    for (place, node) in nodes.iter().enumerate() {
        for &last in node
            .results
            .iter()
            .filter_map(|result| last_readers.get(result))
        {
            ending[last] += 1;
            alive += 1;
        }
        alive -= ending[place];
        work += multiply_adds(graph, extractor, node);
        let cut = Cut {
            crossing: alive,
            work_before: work,
            last_value: node.results[node.results.len() - 1],
        };
        match cuts.last_mut().filter(|last| last.work_before == work) {
            Some(last) if cut.crossing < last.crossing => *last = cut,
            Some(_) => {}
            None => cuts.push(cut),
        }
    }
    cuts.retain(|cut| cut.work_before > 0.0 && cut.work_before < work);
    let mut crossings: Vec<usize> = cuts.iter().map(|cut| cut.crossing).collect();
    crossings.sort_unstable();
    let Some(&most_crossing) = crossings.get(count - 2) else {
        return Err(TypeError(format!(
            "the model has only {} layers, too few for {count} stages",
            cuts.len() + 1
        )));
    };
    cuts.retain(|cut| cut.crossing <= most_crossing);

    let mut rest = &cuts[..];
    let mut done = 0.0;
    let mut ends = Vec::new();
    for stage in 1..count {
        let target = done + (work - done) / (count - stage + 1) as f64;
        let distance = |index: usize| (rest[index].work_before - target).abs();
        // The later stages need a cut each too.
        let candidates = rest.len() - (count - 1 - stage);
        let best = (0..candidates)
            .min_by(|&a, &b| distance(a).total_cmp(&distance(b)))
            .expect("a cut is left for each stage");
        ends.push(rest[best].last_value);
        done = rest[best].work_before;
        rest = &rest[best + 1..];
    }
    Ok(ends)
}

/// A place in the order of the nodes at which a stage could end.
struct Cut {
    /// The number of values that would pass to the next stage.
    crossing: usize,
    work_before: f64,
    last_value: Value,
}

/// The multiply-adds of a layer with weights. Attention is left out, so that a model is cut alike
/// with and without dropout.
fn multiply_adds(graph: &Graph, extractor: &SubgraphExtractor, node: &Node) -> f64 {
    const TYPICAL: i64 = 128;
    let k = match node.op {
        Op::MatMul(_) => graph
            .ty(node.operands[0])
            .shape
            .last()
            .cloned()
            .unwrap_or(Dim::ONE),
        Op::Conv(_) => Dim::product(&graph.ty(node.operands[1]).shape[1..]),
        _ => return 0.0,
    };
    let is_weight = |&operand: &Value| extractor.dependencies([operand], |_| true).read.is_empty();
    let count = graph.ty(node.results[0]).count() * k;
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
