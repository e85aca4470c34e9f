//! What only the CPU promises.

use schwann_cpu::{Isa, Target};
use schwann_ir::ops::Reduction;
use schwann_ir::{DType, Dim, Tensor};

use crate::contexts;
use crate::harness::{Case, Sample};

#[test]
fn the_instruction_sets_that_are_tested() {
    let names: Vec<&str> = Isa::available()
        .into_iter()
        .map(|isa| isa.target().name())
        .collect();
    assert_eq!(names[0], "portable");
    // Under an emulator the right answer is known.
    if let Ok(best) = std::env::var("EXPECTED_ISA") {
        return assert_eq!(names[names.len() - 1], best);
    }
    for missing in Target::ALL.map(Target::name).into_iter().filter(|&name| {
        name.starts_with("neon") == cfg!(target_arch = "aarch64") && !names.contains(&name)
    }) {
        // Written past the test harness, which would hide it.
        std::io::Write::write_all(
            &mut std::io::stderr(),
            format!("NOT TESTED: this CPU lacks {missing}\n").as_bytes(),
        )
        .unwrap();
    }
}

#[test]
fn a_row_does_not_depend_on_its_neighbours() {
    let text = "fn(x: float32[n, 900], w: float32[900, 70]) {
        product = matmul(x, w)
        weights = softmax(product)
        sums = reduce(product, reduction=sum, axes=[1])
        return weights = weights, sums = sums
    }";
    let case = Case::new(0);
    let [x, w] =
        [[300_i64, 900], [900, 70]].map(|shape| case.random(DType::F32, &shape.map(Dim::from)));
    for isa in Isa::available() {
        let first_rows = [1, 5, 300].map(|rows| {
            let x = Tensor::from_bytes(DType::F32, &[rows, 900], x.bytes().slice(..rows * 3600))
                .unwrap();
            let sample = Sample::parse(text, vec![x, w.clone()]);
            let outputs = sample
                .executable(isa.machine(2))
                .run(&sample.inputs, &sample.sizes)
                .unwrap();
            let first_row = |tensor: &Tensor| tensor.bytes().slice(..tensor.bytes().len() / rows);
            outputs
                .iter()
                .map(|output| first_row(output.tensor().unwrap()))
                .collect::<Vec<_>>()
        });
        assert!(
            first_rows.iter().all(|rows| *rows == first_rows[0]),
            "{isa:?}"
        );
    }
}

/// Each matmul has many chunks. Some read the same rows, some read an earlier matmul's result, and
/// some reuse its memory.
#[test]
fn matmuls_overlap_only_where_that_changes_nothing() {
    for seed in contexts::seeds(6) {
        let case = Case::new(seed);
        let width = Dim::from(384_usize);
        let mut values = vec![case.input(
            DType::F32,
            &[case.symbol(case.pick(&[1, 3, 8])), width.clone()],
        )];
        let weights =
            [(); 2].map(|()| case.weight(DType::F32, &[width.clone(), width.clone()]) * 0.05);
        for index in 0..8 {
            let bias = case.weight(DType::F32, std::slice::from_ref(&width));
            values.push(case.pick(&values).matmul(case.pick(&weights)) + bias);
            if index == 7 || case.flip() {
                case.builder.output(format!("y{index}"), values[index + 1]);
            }
        }
        case.finish().check(&format!("seed {seed}"));
    }
}

#[test]
fn steps_share_no_kernel_if_a_constant_differs_in_its_last_bit() {
    let case = Case::new(0);
    let x = case.given(&[case.symbol(1)], Tensor::new(&[1], vec![0_i64]).unwrap());
    for (name, term) in [("even", 1 << 60), ("odd", (1 << 60) + 1_i64)] {
        case.builder.output(
            name,
            x + case.builder.constant(Tensor::new(&[], vec![term]).unwrap()),
        );
    }
    for outputs in case.finish().run_everywhere() {
        assert_eq!(
            [outputs[0].ints(), outputs[1].ints()].concat(),
            [1 << 60, (1 << 60) + 1]
        );
    }
}

#[test]
fn steps_share_no_kernel_if_two_kinds_only_print_alike() {
    let case = Case::new(0);
    for dtype in [DType::F32, DType::I64] {
        case.builder.output(
            dtype.to_string(),
            case.input(dtype, &[case.symbol(5)])
                .reduce(Reduction::Max, &[0]),
        );
    }
    case.finish().check("two reductions");
}

#[test]
fn steps_share_no_kernel_if_their_nans_differ() {
    let case = Case::new(0);
    let nans = [f32::NAN, -f32::NAN];
    let x = case.given(&[case.symbol(1)], Tensor::new(&[1], vec![0.0_f32]).unwrap());
    let always = case.given(&[case.symbol(1)], Tensor::from_ints(DType::Bool, &[1], [1]));
    for (name, nan) in ["positive", "negative"].into_iter().zip(nans) {
        case.builder.output(
            name,
            always.select(
                case.builder.constant(Tensor::new(&[], vec![nan]).unwrap()),
                x,
            ),
        );
    }
    for outputs in case.finish().run_everywhere() {
        assert_eq!(
            [0, 1].map(|index| outputs[index].to_vec::<f32>().unwrap()[0].to_bits()),
            nans.map(f32::to_bits)
        );
    }
}

#[test]
fn the_callers_float_mode_is_restored() {
    let sample = Sample::parse(
        "fn(x: float32[n]) { y = neg(x) return y = y }",
        vec![Tensor::new(&[1], vec![1.0_f32]).unwrap()],
    );
    sample
        .executable(contexts::best(1))
        .run(&sample.inputs, &sample.sizes)
        .unwrap();
    assert!((std::hint::black_box(f32::MIN_POSITIVE) / 4.0).is_subnormal());
}

/// A right operand that is an input is read in place, in a way that depends on its layout and on
/// the rows.
#[test]
fn a_live_weight_gives_the_bits_of_a_frozen_one() {
    let sizes = [(1, 77, 2500), (5, 803, 70), (13, 100, 2100), (60, 800, 45)];
    for ((rows, k, columns), is_transposed) in sizes
        .into_iter()
        .flat_map(|size| [(size, false), (size, true)])
    {
        let case = Case::new(0);
        let shape = if is_transposed {
            [columns, k]
        } else {
            [k, columns]
        }
        .map(|size: usize| Dim::from(size));
        let x = case.input(DType::F32, &[case.symbol(rows), k.into()]);
        let bias = case.weight(DType::F32, &[columns.into()]);
        for (name, weight) in [
            ("live", case.input(DType::F32, &shape)),
            ("frozen", case.weight(DType::F32, &shape)),
        ] {
            case.builder.output(
                name,
                x.matmul(if is_transposed {
                    weight.transpose_matrix()
                } else {
                    weight
                }) + bias,
            );
        }
        let mut sample = case.finish();
        sample
            .weights
            .insert("w1".into(), sample.inputs[1].tensor().unwrap().clone());
        sample.check("a live weight");
        for outputs in sample.run_everywhere() {
            assert!(outputs[0] == outputs[1], "{rows} by {k} by {columns}");
        }
    }
}
