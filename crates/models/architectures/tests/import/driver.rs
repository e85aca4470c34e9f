//! Feeds sequences to a graph, with a cache whose pages are out of order.

use std::collections::BTreeMap;
use std::ops::Range;

use schwann_checkpoint::PAGE_SIZE;
use schwann_ir::{DType, Datum, Module, Sizes, Tensor, evaluate};

/// The pages of each sequence. Its encoder input gets as many.
const PAGES_PER_SEQUENCE: usize = 3;

/// One sequence's part of a step.
pub struct Chunk<'a> {
    pub sequence: usize,
    pub tokens: &'a [i64],
    /// The encoder's input, if the model has an encoder. It goes in with the first tokens.
    pub source: &'a [i64],
    pub new: Range<usize>,
}

pub struct Driver<'m> {
    module: &'m Module,
    pages: usize,
    /// The state is kept here between runs.
    inputs: BTreeMap<String, Tensor>,
}

impl<'m> Driver<'m> {
    pub fn new(module: &'m Module, sequences: usize) -> Self {
        let pages = 2 * PAGES_PER_SEQUENCE * sequences;
        let mut inputs = BTreeMap::from([(
            "pages".into(),
            Tensor::from_floats(DType::Bool, &[0, pages], []),
        )]);
        let types = module
            .graph
            .inputs()
            .iter()
            .map(|port| (&port.name, module.graph.ty(port.value)));
        let mut sizes = Sizes::default();
        for (name, ty) in types {
            if &**name == "pages" {
                assert!(sizes.unify(&ty.shape, &[0, pages]));
            } else if name.starts_with("cache.") {
                // Large, so that reading a slot which was never written would show.
                let shape = ty.eval_shape(&sizes).unwrap();
                inputs.insert(
                    name.to_string(),
                    Tensor::from_floats(ty.dtype, &shape, vec![1e4; shape.iter().product()]),
                );
            }
        }
        Self {
            module,
            pages,
            inputs,
        }
    }

    /// The logits of the `wanted` ones among the new tokens.
    pub fn run(&mut self, chunks: &[Chunk], wanted: Range<usize>) -> Vec<f64> {
        let own: Vec<_> = chunks
            .iter()
            .map(|chunk| (2 * chunk.sequence, chunk.tokens, chunk.new.clone()))
            .collect();
        self.lay_out(&own, "", ["page_table", "query_offsets", "key_offsets"]);
        let sources = chunks.iter().map(|chunk| {
            let len = chunk.source.len();
            (
                2 * chunk.sequence + 1,
                chunk.source,
                if chunk.new.start == 0 {
                    0..len
                } else {
                    len..len
                },
            )
        });
        self.lay_out(
            &sources.collect::<Vec<_>>(),
            "source_",
            ["memory_table", "source_offsets", "memory_offsets"],
        );
        self.set("wanted", wanted.map(|row| row as i64));

        let Module { graph, weights, .. } = self.module;
        let inputs: Vec<_> = graph
            .inputs()
            .iter()
            .map(|port| Datum::Tensor(self.inputs[&*port.name].clone()))
            .collect();
        let outputs = evaluate(graph, &inputs, &Sizes::default(), weights).unwrap();
        for (port, output) in graph.outputs().iter().zip(&outputs).skip(1) {
            self.inputs
                .insert(port.name.to_string(), output.tensor().unwrap().clone());
        }
        outputs[0].tensor().unwrap().floats()
    }

    /// Each of `rows` has the number of its run of pages, its tokens, and which of them are new.
    fn lay_out(
        &mut self,
        rows: &[(usize, &[i64], Range<usize>)],
        prefix: &str,
        [table, new, whole]: [&str; 3],
    ) {
        let pages = self.pages;
        let page =
            |run: usize, index: usize| pages - 1 - (index * pages / PAGES_PER_SEQUENCE + run);
        let tokens = || {
            rows.iter()
                .flat_map(|(run, ids, new)| new.clone().map(move |at| (*run, ids[at], at)))
        };
        self.set(&format!("{prefix}tokens"), tokens().map(|(_, id, _)| id));
        self.set(
            &format!("{prefix}positions"),
            tokens().map(|(_, _, at)| at as i64),
        );
        self.set(
            &format!("{prefix}slots"),
            tokens().map(|(run, _, at)| {
                (page(run, at / PAGE_SIZE) * PAGE_SIZE + at % PAGE_SIZE) as i64
            }),
        );

        let offsets = |len: fn(&Range<usize>) -> usize| {
            (0..=rows.len())
                .map(move |end| rows[..end].iter().map(|(_, _, new)| len(new) as i64).sum())
        };
        self.set(new, offsets(|new| new.len()));
        self.set(whole, offsets(|new| new.end));
        let entries = rows.iter().flat_map(|&(run, ..)| {
            (0..PAGES_PER_SEQUENCE).map(move |index| page(run, index) as i64)
        });
        self.inputs.insert(
            table.into(),
            Tensor::new(&[rows.len(), PAGES_PER_SEQUENCE], entries.collect()).unwrap(),
        );
    }

    fn set(&mut self, name: &str, values: impl Iterator<Item = i64>) {
        let values: Vec<i64> = values.collect();
        self.inputs
            .insert(name.into(), Tensor::new(&[values.len()], values).unwrap());
    }
}

/// The logits of the stored tokens, in one run.
pub fn prefill(module: &Module) -> Vec<f64> {
    let tokens = &crate::fixtures::ids("tokens");
    let source = &crate::fixtures::ids("source");
    Driver::new(module, 1).run(
        &[Chunk {
            sequence: 0,
            tokens,
            source,
            new: 0..tokens.len(),
        }],
        0..tokens.len(),
    )
}
