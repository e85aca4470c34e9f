//! cuDNN's convolutions.

use std::error::Error;
use std::time::Instant;

use schwann_cuda::nvidia::{Convolution, ConvolutionAddresses, Dnn, Event};
use schwann_ir::DType::{self, BF16, F16, F32};

use crate::{Array, Gpu, check_all, sum_tolerance};

/// The type of all tensors, and whether TF32 is allowed.
const TYPES: [(DType, bool); 4] = [(F32, false), (F32, true), (BF16, false), (F16, false)];

fn plain((dtype, tf32): (DType, bool)) -> Convolution {
    Convolution {
        batches: 2,
        input_channels: 16,
        output_channels: 24,
        groups: 1,
        input_size: [9, 7],
        filter_size: [3, 3],
        strides: [1, 1],
        dilations: [1, 1],
        padding_before: [1, 1],
        padding_after: [1, 1],
        operand_type: dtype,
        output_type: dtype,
        tf32,
        bias: false,
        residual: false,
        relu: false,
        alignment: 256,
    }
}

/// The elements of the input, the filters and the output.
fn lens(convolution: &Convolution) -> [usize; 3] {
    let area = |[height, width]: [usize; 2]| height * width;
    let output_size = convolution.output_size().unwrap();
    let group_channels = convolution.input_channels / convolution.groups;
    [
        convolution.batches * area(convolution.input_size) * convolution.input_channels,
        convolution.output_channels * area(convolution.filter_size) * group_channels,
        convolution.batches * area(output_size) * convolution.output_channels,
    ]
}

/// The sum for the output element at `index`.
fn convolve(convolution: &Convolution, input: &Array, filters: &Array, index: usize) -> f64 {
    let [height, width] = convolution.output_size().unwrap();
    let feature = index % convolution.output_channels;
    let pixel = index / convolution.output_channels;
    let image = pixel / (height * width);
    let position = [pixel / width % height, pixel % width];
    let group_channels = convolution.input_channels / convolution.groups;
    let group = feature / (convolution.output_channels / convolution.groups);
    let source = |axis: usize, tap: usize| {
        let padded = position[axis] * convolution.strides[axis] + tap * convolution.dilations[axis];
        let source = padded.checked_sub(convolution.padding_before[axis]);
        source.filter(|&source| source < convolution.input_size[axis])
    };
    let [filter_height, filter_width] = convolution.filter_size;
    let mut sum = 0.0;
    for tap in 0..filter_height * filter_width {
        let (Some(y), Some(x)) = (source(0, tap / filter_width), source(1, tap % filter_width))
        else {
            continue;
        };
        let pixel = (image * convolution.input_size[0] + y) * convolution.input_size[1] + x;
        let first_input = pixel * convolution.input_channels + group * group_channels;
        let first_weight = (feature * filter_height * filter_width + tap) * group_channels;
        for channel in 0..group_channels {
            sum += input.at(first_input + channel) * filters.at(first_weight + channel);
        }
    }
    sum
}

fn check_convolutions(cases: &[Convolution]) {
    let Some(gpu) = Gpu::open() else { return };
    let dnn = Dnn::new(&gpu.context).unwrap();
    check_all(cases, |convolution, captures| {
        check(&gpu, &dnn, convolution, captures)
    });
}

fn check(
    gpu: &Gpu,
    dnn: &Dnn,
    convolution: &Convolution,
    captures: bool,
) -> Result<(), Box<dyn Error>> {
    let mut rng = fastrand::Rng::with_seed(1);
    let alignment = convolution.alignment;
    let mut random = |dtype, len| Array::random(gpu, dtype, len, alignment, &mut rng);
    let [input_len, filters_len, output_len] = lens(convolution);
    let input = random(convolution.operand_type, input_len);
    let filters = random(convolution.operand_type, filters_len);
    let bias = random(convolution.output_type, convolution.output_channels);
    let residual = random(convolution.output_type, output_len);
    let output = Array::new(
        gpu,
        convolution.output_type,
        &vec![f32::NAN; output_len],
        alignment,
    );

    let plan = dnn.plan(convolution)?.ok_or("there is no plan")?;
    let workspace = gpu.allocate(plan.workspace_bytes());
    let addresses = ConvolutionAddresses {
        input: input.address(),
        filters: filters.address(),
        output: output.address(),
        bias: bias.address(),
        residual: residual.address(),
        workspace: workspace.address(),
    };
    // SAFETY: the tensors are as the convolution describes them.
    gpu.run(captures, || unsafe {
        dnn.launch(&gpu.stream, &plan, &addresses)
    })?;

    let mut expected = Vec::new();
    for index in 0..output_len {
        let mut value = convolve(convolution, &input, &filters, index);
        if convolution.bias {
            value += bias.at(index % convolution.output_channels);
        }
        if convolution.residual {
            value += residual.at(index);
        }
        expected.push(if convolution.relu {
            value.max(0.0)
        } else {
            value
        });
    }
    let tolerance = sum_tolerance(filters_len / convolution.output_channels, convolution.tf32);
    let compared = output.compare(gpu, &expected, tolerance);
    Ok(compared.map_err(|error| format!("{error} ({plan})"))?)
}

fn windows(base: Convolution) -> [Convolution; 7] {
    [
        base,
        Convolution {
            strides: [2, 1],
            filter_size: [3, 2],
            padding_before: [0, 1],
            padding_after: [0, 1],
            ..base
        },
        Convolution {
            strides: [2, 2],
            padding_before: [0, 0],
            ..base
        },
        Convolution {
            dilations: [2, 1],
            alignment: 16,
            ..base
        },
        Convolution { groups: 2, ..base },
        Convolution {
            groups: 16,
            output_channels: 16,
            ..base
        },
        Convolution {
            input_channels: 3,
            filter_size: [7, 7],
            strides: [2, 2],
            padding_before: [3, 3],
            padding_after: [3, 3],
            ..base
        },
    ]
}

#[test]
fn windows_and_groups() {
    check_convolutions(&TYPES.map(plain).map(windows).concat());
}

#[test]
fn windows_and_groups_with_an_epilogue() {
    let fused = |types| Convolution {
        bias: true,
        relu: true,
        ..plain(types)
    };
    check_convolutions(&[TYPES[0], TYPES[2]].map(fused).map(windows).concat());
}

#[test]
fn epilogues() {
    let mut cases = Vec::new();
    for types in TYPES {
        for (residual, relu) in [(false, false), (false, true), (true, false), (true, true)] {
            cases.push(Convolution {
                bias: true,
                residual,
                relu,
                ..plain(types)
            });
        }
    }
    check_convolutions(&cases);
}

#[test]
fn an_empty_convolution_has_no_plan() {
    let Some(gpu) = Gpu::open() else { return };
    let dnn = Dnn::new(&gpu.context).unwrap();
    let base = plain(TYPES[0]);
    for empty in [
        Convolution { batches: 0, ..base },
        Convolution {
            filter_size: [12, 3],
            ..base
        },
    ] {
        assert!(dnn.plan(&empty).unwrap().is_none(), "{empty:?}");
    }
}

#[test]
#[ignore = "measures, and needs a card"]
fn times_of_resnet_layers() {
    let gpu = Gpu::open().unwrap();
    let dnn = Dnn::new(&gpu.context).unwrap();
    // Channels in and out, the image's side, the filter's side, and the stride.
    let layers = [
        [3, 64, 224, 7, 2],
        [8, 64, 224, 7, 2],
        [64, 64, 56, 3, 1],
        [128, 128, 56, 3, 2],
        [256, 256, 14, 3, 1],
        [512, 512, 7, 3, 1],
    ];
    for batches in [1, 128] {
        for [input_channels, output_channels, side, window, stride] in layers {
            print!("{batches} x {side}² x {input_channels}, {window}²/{stride}:");
            for (name, bias, residual) in [
                ("plain", false, false),
                ("bias", true, false),
                ("residual", true, true),
            ] {
                let convolution = Convolution {
                    batches,
                    input_channels,
                    output_channels,
                    input_size: [side; 2],
                    filter_size: [window; 2],
                    strides: [stride; 2],
                    padding_before: [window / 2; 2],
                    padding_after: [window / 2; 2],
                    bias,
                    residual,
                    relu: bias,
                    ..plain((BF16, false))
                };
                let report = measure(&gpu, &dnn, &convolution);
                print!(
                    " | {name} {}",
                    report.unwrap_or_else(|error| error.to_string())
                );
            }
            println!();
        }
    }
}

#[test]
fn the_least_alignment_is_no_error() {
    let Some(gpu) = Gpu::open() else { return };
    let convolution = Convolution {
        bias: true,
        relu: true,
        alignment: 2,
        ..plain((BF16, false))
    };
    let plan = Dnn::new(&gpu.context).unwrap().plan(&convolution);
    assert!(plan.is_ok(), "{:?}", plan.err());
}

fn measure(gpu: &Gpu, dnn: &Dnn, convolution: &Convolution) -> Result<String, Box<dyn Error>> {
    const REPEATS: u32 = 10;
    let started = Instant::now();
    let plan = dnn.plan(convolution)?.ok_or("no plan")?;
    let planning = started.elapsed().as_millis();
    let [input_len, filters_len, output_len] = lens(convolution);
    let tensors = [input_len, filters_len, output_len, output_len].map(|len| gpu.allocate(2 * len));
    for tensor in &tensors {
        // SAFETY: the tensor is that long.
        unsafe { gpu.stream.zero(tensor.address(), tensor.len()) }?;
    }
    let [input, filters, output, addend] = tensors.each_ref().map(|tensor| tensor.address());
    let workspace = gpu.allocate(plan.workspace_bytes());
    let addresses = ConvolutionAddresses {
        input,
        filters,
        output,
        bias: addend,
        residual: addend,
        workspace: workspace.address(),
    };
    // SAFETY: the tensors are as the convolution describes them.
    let launch = |_| unsafe { dnn.launch(&gpu.stream, &plan, &addresses) };
    let graph = gpu.stream.capture(|| (0..REPEATS).try_for_each(launch))?;
    let events = [
        Event::new(&gpu.context, true)?,
        Event::new(&gpu.context, true)?,
    ];
    // The first replay warms up.
    for event in &events {
        // SAFETY: the tensors outlive the wait below.
        unsafe { gpu.stream.replay(&graph) }?;
        gpu.stream.record(event)?;
    }
    gpu.stream.synchronize()?;
    let microseconds = events[1].seconds_since(&events[0])? * 1e6 / f64::from(REPEATS);
    Ok(format!(
        "{microseconds:.1} µs ({plan}; planned in {planning} ms)"
    ))
}
