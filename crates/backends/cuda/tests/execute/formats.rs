//! Which kernels multiply in TF32, in FP8 and with quantized weights, and that they round as the CPU does.

use schwann_compiler::{Format, Precision};
use schwann_cpu::Isa;
use schwann_ir::{DType, Datum, Dim};
use schwann_runtime::RunControl;

use crate::contexts;
use crate::harness::{Case, Sample};
use crate::weight_quantization::CODES;

/// 256 rows times a matrix of `k_len` by `columns`. That is a weight, unless `k_len` is symbolic.
fn layer(format: Format, [k_len, columns]: [usize; 2], is_symbolic: bool) -> Sample {
    let case = Case::new(0);
    let k_len = if is_symbolic {
        case.symbol(k_len)
    } else {
        k_len.into()
    };
    let x = case.input(DType::F32, &[case.symbol(256), k_len.clone()]);
    let shape = [k_len, columns.into()];
    let matrix = if is_symbolic {
        case.input(DType::F32, &shape)
    } else {
        case.weight(DType::F32, &shape)
    };
    case.builder.output("y", x.matmul(matrix));
    Sample {
        precision: Precision {
            weighted: format,
            computed: format,
            ..Precision::default()
        },
        ..case.finish()
    }
}

/// The kernels that the card runs for `sample`, and the relative distance from the CPU's result.
fn compare_with_cpu(sample: &Sample) -> (Vec<String>, f64) {
    let floats = |outputs: Vec<Datum>| outputs[0].tensor().unwrap().floats();
    let cpu = sample.executable(Isa::available().pop().unwrap().machine(1));
    let expected = floats(cpu.run(&sample.inputs, &sample.sizes).unwrap());

    let mut times = Vec::new();
    let control = RunControl {
        times: Some(&mut times),
        ..RunControl::default()
    };
    let card = sample.executable(contexts::best(1));
    let outputs = card.run_with(&sample.inputs, &sample.sizes, control);
    let found = floats(outputs.unwrap());

    let pairs = found.iter().zip(&expected);
    let error: f64 = pairs.map(|(own, right)| (own - right).powi(2)).sum();
    let norm: f64 = expected.iter().map(|value| value.powi(2)).sum();
    let kernels = times.into_iter().map(|step| step.kernel).collect();
    (kernels, (error / norm).sqrt())
}

#[test]
fn tf32_rounds_as_on_the_cpu() {
    let (kernels, distance) = compare_with_cpu(&layer(Format::Tf32, [256, 256], false));
    assert_eq!(kernels, ["matmul_tf32"]);
    // Without rounding, the distance would be 3e-4.
    assert!(distance < 5e-5, "{distance}");
}

#[test]
fn fp8_rounds_as_on_the_cpu_whatever_multiplies_it() {
    let has_fp8 = schwann_cuda::nvidia::cards().unwrap()[0].capability >= (8, 9);
    let best = if has_fp8 { "fp8_e4m3" } else { "bf16" };
    for (sizes, is_symbolic, arithmetic) in [
        ([64, 48], false, best),
        ([64, 48], true, best),
        ([72, 48], false, "bf16"),
        ([72, 48], true, "bf16"),
        ([64, 50], false, "bf16"),
    ] {
        let (kernels, distance) = compare_with_cpu(&layer(Format::Fp8E4M3, sizes, is_symbolic));
        let matmul = format!("matmul_{arithmetic}+mul+mul");
        assert_eq!(kernels.last(), Some(&matmul), "{sizes:?}: {kernels:?}");
        // Without rounding, the distance would be 3e-2.
        assert!(distance < 1e-3, "{sizes:?}: {distance}");
        if !is_symbolic {
            // One kernel finds the scales, and one stores the rows as they are multiplied.
            assert_eq!(kernels.len(), 3, "{kernels:?}");
        }
    }
}

/// With `bfloat16` scales and a fixed zero point, 4-bit codes are dequantized in pairs.
#[test]
fn the_matvec_reads_every_kind_of_codes() {
    for codes in CODES {
        let case = Case::new(0);
        let x = case.input(DType::F32, &[case.symbol(3), 256_usize.into()]);
        let shape = [40, 2, 16 * codes.bits].map(Dim::from);
        let bytes = (case.weight(DType::F32, &shape) * 64.0 + 128.0).cast(DType::U8);
        let scales = case.weight(DType::BF16, &shape[..2]).cast(DType::F32);
        let zeros = scales.scalar(codes.middle().into()).broadcast(&shape[..2]);
        let rows = case.builder.apply(codes, &[bytes, scales, zeros]);
        case.builder.output("y", x.matmul(rows.transpose_matrix()));
        let mut sample = case.finish();
        sample.precision.weighted = Format::Bf16;
        let (kernels, distance) = compare_with_cpu(&sample);
        let has_matvec = kernels.iter().any(|name| name.starts_with("matvec_bf16_w"));
        assert!(
            has_matvec && distance < 1e-2,
            "{codes:?}: {kernels:?} {distance}"
        );
    }
}
