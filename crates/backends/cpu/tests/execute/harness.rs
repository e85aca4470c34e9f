//! Builds graphs with random inputs, and runs them both ways.

use std::cell::RefCell;
use std::collections::BTreeMap;

use fastrand::Rng;
use schwann_compiler::Precision;
use schwann_ir::probe::{distance, random_tensor};
use schwann_ir::{Builder, DType, Datum, Dim, Expr, Graph, Name, Sizes, Tensor, Type, evaluate};
use schwann_runtime::{Executable, ExecutionContext, RunError, Store};

use crate::contexts;

/// Around the edges of vectors, register tiles and panels of every instruction set.
const SIZES: &[usize] = &[
    0, 1, 1, 2, 3, 4, 5, 6, 7, 8, 9, 13, 15, 16, 17, 31, 33, 48, 64, 65, 70,
];

const TOLERANCE: f64 = 2e-5;

/// A graph under construction, with values for its inputs and weights.
pub struct Case {
    pub builder: Builder,
    pub rng: RefCell<Rng>,
    inputs: RefCell<Vec<Datum>>,
    weights: RefCell<BTreeMap<Name, Tensor>>,
    sizes: RefCell<Sizes>,
}

impl Case {
    pub fn new(seed: u64) -> Self {
        let rng = Rng::with_seed(seed).into();
        Self {
            builder: Builder::new(),
            rng,
            inputs: Default::default(),
            weights: Default::default(),
            sizes: Default::default(),
        }
    }

    pub fn pick<T: Clone>(&self, choices: &[T]) -> T {
        choices[self.rng.borrow_mut().usize(..choices.len())].clone()
    }

    pub fn flip(&self) -> bool {
        self.rng.borrow_mut().bool()
    }

    /// `size` as a constant or as a symbol.
    pub fn dim(&self, size: usize) -> Dim {
        if self.flip() {
            size.into()
        } else {
            self.symbol(size)
        }
    }

    pub fn symbol(&self, size: usize) -> Dim {
        let dim = Dim::symbol(&format!("n{size}"));
        self.sizes
            .borrow_mut()
            .set(dim.as_symbol().unwrap(), size as i64);
        dim
    }

    /// An awkward size of at most `most`.
    pub fn any_dim(&self, most: usize) -> Dim {
        self.dim(self.pick(&SIZES[..SIZES.partition_point(|&size| size <= most)]))
    }

    pub fn size_of(&self, dim: &Dim) -> usize {
        dim.eval(&self.sizes.borrow()).unwrap() as usize
    }

    pub fn given(&self, shape: &[Dim], value: Tensor) -> Expr<'_> {
        let input = self.builder.input(
            format!("x{}", self.inputs.borrow().len()),
            Type::new(value.dtype(), shape.to_vec()),
        );
        self.inputs.borrow_mut().push(Datum::Tensor(value));
        input
    }

    pub fn random(&self, dtype: DType, shape: &[Dim]) -> Tensor {
        let sizes: Vec<usize> = shape.iter().map(|dim| self.size_of(dim)).collect();
        random_tensor(dtype, &sizes, &mut self.rng.borrow_mut())
    }

    pub fn input(&self, dtype: DType, shape: &[Dim]) -> Expr<'_> {
        self.given(shape, self.random(dtype, shape))
    }

    pub fn weight(&self, dtype: DType, shape: &[Dim]) -> Expr<'_> {
        let name = Name::from(format!("w{}", self.weights.borrow().len()));
        let value = self.random(dtype, shape);
        self.weights
            .borrow_mut()
            .insert(name.clone(), value.clone());
        self.builder.param(name, value.ty())
    }

    /// Random values in `shape`: an input or a weight, perhaps seen through a transpose, a slice or
    /// a broadcast.
    pub fn tensor(&self, dtype: DType, shape: &[Dim]) -> Expr<'_> {
        let mut source = shape.to_vec();
        let axis = self.rng.borrow_mut().usize(..shape.len().max(1));
        match self.pick(&[
            "input",
            "input",
            "weight",
            "transposed",
            "sliced",
            "broadcast",
        ]) {
            "weight" if shape.iter().all(|dim| dim.as_const().is_some()) => {
                self.weight(dtype, shape)
            }
            "transposed" if !shape.is_empty() => {
                source[axis..].rotate_left(1);
                self.tensor(dtype, &source).move_axis(shape.len() - 1, axis)
            }
            "sliced" if !shape.is_empty() => {
                source[axis] = self.dim(2 * self.size_of(&shape[axis]) + 2);
                let (start, step) =
                    self.pick(&[(Dim::ONE, 1), (Dim::ONE, 2), (shape[axis].clone(), -1)]);
                self.input(dtype, &source)
                    .slice(axis, &start, &shape[axis], step)
            }
            "broadcast" if !shape.is_empty() => {
                source[axis] = self.dim(1);
                self.tensor(dtype, &source).broadcast(shape)
            }
            _ => self.input(dtype, shape),
        }
    }

    pub fn floats(&self, shape: &[Dim]) -> Expr<'_> {
        self.tensor(DType::F32, shape)
    }

    pub fn finish(self) -> Sample {
        Sample {
            graph: self.builder.finish().unwrap(),
            inputs: self.inputs.into_inner(),
            weights: self.weights.into_inner(),
            sizes: self.sizes.into_inner(),
            precision: Precision::default(),
            tolerance: TOLERANCE,
        }
    }
}

pub struct Sample {
    pub graph: Graph,
    pub inputs: Vec<Datum>,
    pub weights: BTreeMap<Name, Tensor>,
    pub sizes: Sizes,
    pub precision: Precision,
    /// The largest distance from the reference.
    pub tolerance: f64,
}

impl Sample {
    pub fn parse(text: &str, inputs: Vec<Tensor>) -> Self {
        let inputs = inputs.into_iter().map(Datum::Tensor).collect();
        Self {
            graph: Graph::parse(text).unwrap(),
            inputs,
            ..Case::new(0).finish()
        }
    }

    pub fn executable(&self, context: impl Into<ExecutionContext>) -> Executable {
        let context = context.into();
        let plan = context.plan(&context.optimize(&self.graph).unwrap(), &self.precision);
        Executable::new(plan, &mut Store::borrowing(self.weights.clone()), context).unwrap()
    }

    /// The outputs on each kind of context.
    pub fn run_everywhere(&self) -> Vec<Vec<Tensor>> {
        let run = |mut alike: Vec<ExecutionContext>| {
            self.executable(alike.remove(0))
                .run(&self.inputs, &self.sizes)
                .unwrap()
        };
        let tensors = |outputs: Vec<Datum>| {
            outputs
                .iter()
                .map(|output| output.tensor().unwrap().clone())
                .collect()
        };
        contexts::kinds()
            .into_iter()
            .map(run)
            .map(tensors)
            .collect()
    }

    /// Checks every kind of context against the reference evaluator, and that those of a kind agree
    /// in every bit. Returns the names of the kernels that a run calls.
    pub fn check(&self, label: &str) -> Vec<String> {
        let expected = evaluate(&self.graph, &self.inputs, &self.sizes, &self.weights);
        let mut kernels = Vec::new();
        for alike in contexts::kinds() {
            let machine = alike[0].machine;
            let results = alike.into_iter().map(|context| {
                let executable = self.executable(context);
                kernels = contexts::kernels(executable.plan());
                // The second run reuses the binding, whose memory holds what the first run left.
                let first = executable.run(&self.inputs, &self.sizes);
                assert!(
                    first.is_err() || first == executable.run(&self.inputs, &self.sizes),
                    "{label}"
                );
                first
            });
            let results: Vec<_> = results.collect();
            let fail = |problem: String| -> ! {
                panic!(
                    "{label} on {machine:?}: {problem}\n{:#}\n{kernels:?}",
                    self.graph
                )
            };
            match (&results[0], &expected) {
                (Ok(actual), Ok(expected)) => {
                    let error = actual
                        .iter()
                        .zip(expected)
                        .map(|(a, e)| distance(a, e))
                        .fold(0.0, f64::max);
                    if error > self.tolerance || actual.len() != expected.len() {
                        fail(format!(
                            "error {error:e}: {actual:?} instead of {expected:?}"
                        ));
                    }
                    if results.iter().any(|other| *other != results[0]) {
                        fail("the threads changed the result".into());
                    }
                }
                (Err(RunError::Device(problem)), _) => fail(problem.clone()),
                (Err(_), Err(_)) => assert!(results.iter().all(Result::is_err)),
                (found, _) => fail(format!("{found:?} instead of {expected:?}")),
            }
        }
        kernels
    }
}

/// Checks `count` seeded graphs, none of which may fail or need the reference evaluator. At least
/// one must call a kernel whose name starts with `kernel`.
pub fn for_each_case(kernel: &str, count: u64, build: impl for<'g> Fn(&'g Case) -> Expr<'g>) {
    for_each_adjusted_case(kernel, count, build, |_| ());
}

/// Checks seeded graphs as [`for_each_case`] does, after applying `adjust` to each sample.
pub fn for_each_adjusted_case(
    kernel: &str,
    count: u64,
    build: impl for<'g> Fn(&'g Case) -> Expr<'g>,
    adjust: impl Fn(&mut Sample),
) {
    let mut is_exercised = false;
    for seed in contexts::seeds(count) {
        let case = Case::new(seed);
        case.builder.output("y", build(&case));
        let mut sample = case.finish();
        adjust(&mut sample);
        evaluate(
            &sample.graph,
            &sample.inputs,
            &sample.sizes,
            &sample.weights,
        )
        .unwrap();
        let kernels = sample.check(&format!("seed {seed}"));
        assert!(
            !kernels.iter().any(|name| name.starts_with("reference")),
            "seed {seed}: {kernels:?}"
        );
        is_exercised |= kernels
            .iter()
            .any(|name| name.starts_with(contexts::counterpart(kernel)));
    }
    assert!(is_exercised, "no case called `{kernel}`");
}
