//! A back end that the compiler has never heard of gets its plans through the trait alone.

use schwann_compiler::lower::{Epilogue, SegmentBuilder};
use schwann_compiler::{Backend, Backends, EpilogueCandidate, Format, Precision, plan};
use schwann_ir::{DType, Graph, Node, Op, ops};
use schwann_plan::{Compute, Contraction, Location, MatMul, View};

/// A back end in the manner of a BLAS library. As a device, it computes in `float16`, wants dense
/// operands, and takes one bias as its only epilogue. As the host it supports nothing.
struct Blas {
    is_device: bool,
}

impl Backend for Blas {
    fn name(&self) -> String {
        "blas".into()
    }

    fn activation_dtype(&self, dtype: DType) -> DType {
        dtype
    }

    fn matmul_format(&self, _: Format, _: bool) -> Format {
        Format::F32
    }

    fn multiplies_integers(&self) -> bool {
        false
    }

    fn supports(&self, _: &Graph, node: &Node) -> bool {
        self.is_device && (matches!(node.op, Op::MatMul(_)) || node.op.is_elementwise())
    }

    fn accepts_epilogue(&self, candidate: &EpilogueCandidate) -> bool {
        matches!(candidate.members, [only] if only.op.mnemonic() == "add")
    }

    fn accepts_prologue(&self) -> bool {
        false
    }

    fn lower_matmul(&self, builder: &mut SegmentBuilder, node: &Node, epilogue: Epilogue) -> View {
        let output = builder.destination(epilogue.result, &[0, 1]);
        let left = builder.operand(node, 0);
        let columns = builder.operand(node, 1).select(&[1, 0]);
        let own = vec![output, builder.densify(&left), builder.densify(&columns)];
        let (epilogue, operands) = epilogue.attach(own);
        let matmul = MatMul {
            batch_axes: 0,
            contraction: Contraction {
                epilogue,
                ..Contraction::default()
            },
        };
        builder.emit(Compute::MatMul(matmul), operands)
    }

    fn lower_conv(&self, _: &mut SegmentBuilder, _: &Node, _: &ops::Conv, _: Epilogue) -> View {
        unreachable!("it supports no convolution")
    }

    fn lower_reduce(
        &self,
        _: &mut SegmentBuilder,
        _: &ops::Reduce,
        _: Epilogue,
        _: Epilogue,
    ) -> View {
        unreachable!("it supports no reduction")
    }
}

#[test]
fn a_new_back_end_chooses_its_types_nodes_epilogues_and_layouts() {
    let graph = Graph::parse(
        "fn(x: float16[n, 8], w: float16[8, 4], bias: float16[n, 4]) {
           sums = matmul(x, w)
           biased = add(sums, bias)
           squared = mul(biased, biased)
           y = softmax(squared)
           return y = y
         }",
    )
    .unwrap();
    let backends = Backends {
        host: &Blas { is_device: false },
        device: Some(&Blas { is_device: true }),
    };
    let plan = plan(&graph, backends, &Precision::default());

    let mut steps = Vec::new();
    for segment in plan.program.segments() {
        for step in &segment.steps {
            assert_eq!(step.output().dtype, DType::F16, "{step}");
            steps.push((segment.location, step.compute.name()));
        }
    }
    let expected = [
        (Location::Device, "copy"),
        (Location::Device, "matmul+add"),
        (Location::Device, "mul"),
        (Location::Host, "reference softmax"),
    ];
    assert_eq!(steps, expected.map(|(at, name)| (at, name.to_owned())));
}
