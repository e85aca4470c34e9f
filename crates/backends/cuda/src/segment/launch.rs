//! One launch of kernels or call of a library, at the sizes of a run.

use schwann_gpu::shaders::Grid;
use schwann_ir::{Dim, Sizes};
use schwann_plan::{Format, Segment, Storage, View};
use schwann_runtime::ForeignMemory;

use super::binding::Compiled;
use super::layout::{ALIGNMENT, Layout, Place};
use crate::device::Gpu;
use crate::kernels::{ConvCall, GemmCall};
use crate::nvidia::{
    Activation, Convolution, ConvolutionAddresses, ConvolutionPlan, Error, Gemm, GemmAddresses,
    GemmPlan, LaunchConfig, Matrix, Stream, WORKSPACE_BYTES,
};

pub(super) struct Launch {
    /// The first step that it works on, and that step's variant.
    pub step: usize,
    pub variant: usize,
    pub call: Call,
}

pub(super) enum Call {
    Kernels {
        compiled: Compiled,
        threads: u32,
        parts: Vec<Part>,
    },
    Gemm(GemmPlan, Operands),
    Conv(ConvolutionPlan, Operands),
}

/// One of the kernels in a launch.
pub(super) struct Part {
    pub buffers: Vec<usize>,
    pub grid: Grid,
}

/// The output, the two operands, the bias and the residual of a call: each a buffer, and the bytes
/// before the tensor there.
pub(super) struct Operands([Option<(usize, u64)>; 5]);

/// Where the memory of one run is.
#[derive(Clone, PartialEq)]
pub(super) struct Addresses {
    pub arena: u64,
    pub counters: u64,
    pub resident: Vec<u64>,
}

impl Addresses {
    pub fn of(&self, place: Place) -> u64 {
        match place {
            Place::Arena(offset) => self.arena + offset as u64,
            Place::Constant(address) => address,
            Place::Resident(index) => self.resident[index],
            Place::Counters => self.counters,
            Place::Unused => 0,
        }
    }
}

fn size(dim: &Dim, sizes: &Sizes) -> Option<usize> {
    dim.eval(sizes)?.try_into().ok()
}

impl Operands {
    fn new(views: [Option<&View>; 5], sizes: &Sizes) -> Option<Self> {
        let mut operands = [None; 5];
        for (operand, view) in operands.iter_mut().zip(views) {
            if let Some(view) = view {
                let bytes = size(&view.offset, sizes)? * view.dtype.size();
                *operand = Some((view.buffer, bytes as u64));
            }
        }
        Some(Self(operands))
    }

    /// A power of two that divides each address in every run.
    fn alignment(&self, segment: &Segment) -> u32 {
        let mut bits = ALIGNMENT as u64;
        for &(buffer, offset) in self.0.iter().flatten() {
            bits |= offset;
            let storage = segment.buffers.get(buffer).map(|own| &own.storage);
            if let Some(Storage::Input(_) | Storage::Output(_) | Storage::State(_)) = storage {
                bits |= ForeignMemory::ALIGNMENT as u64;
            }
        }
        1 << bits.trailing_zeros()
    }
}

impl Call {
    /// The call of cuBLASLt, if that has an algorithm for it.
    pub fn gemm(
        gpu: &Gpu,
        segment: &Segment,
        call: &GemmCall,
        sizes: &Sizes,
    ) -> Result<Option<Self>, Error> {
        let Some((gemm, operands)) = describe_gemm(segment, call, sizes) else {
            return Ok(None);
        };
        Ok(gpu
            .blas()?
            .plan(&gemm)?
            .map(|plan| Self::Gemm(plan, operands)))
    }

    /// The call of cuDNN, if that has an engine for it.
    pub fn conv(
        gpu: &Gpu,
        segment: &Segment,
        call: &ConvCall,
        sizes: &Sizes,
    ) -> Result<Option<Self>, Error> {
        let Some((convolution, operands)) = describe_conv(segment, call, sizes) else {
            return Ok(None);
        };
        Ok(gpu
            .dnn()?
            .plan(&convolution)?
            .map(|plan| Self::Conv(plan, operands)))
    }

    /// The buffers that the call reads or writes.
    pub fn buffers(&self) -> Vec<usize> {
        match self {
            Self::Kernels { parts, .. } => {
                parts.iter().flat_map(|part| part.buffers.clone()).collect()
            }
            Self::Gemm(_, operands) | Self::Conv(_, operands) => operands
                .0
                .iter()
                .flatten()
                .map(|&(buffer, _)| buffer)
                .collect(),
        }
    }

    /// Whether there is nothing to launch.
    pub fn is_empty(&self) -> bool {
        matches!(self, Self::Kernels { parts, .. } if parts.iter().all(|part| part.grid.workgroups == 0))
    }

    pub fn workspace_bytes(&self) -> usize {
        match self {
            Self::Kernels { .. } => 0,
            Self::Gemm(..) => WORKSPACE_BYTES,
            Self::Conv(plan, _) => plan.workspace_bytes(),
        }
    }

    /// Adds the call to `stream`. If it `follows_kernel`, it may start before that has ended.
    ///
    /// # Safety
    /// `layout` must be that of the call's binding, and `addresses` must have room for it until the
    /// call has run.
    pub unsafe fn enqueue(
        &self,
        gpu: &Gpu,
        stream: &Stream,
        layout: &Layout,
        addresses: &Addresses,
        follows_kernel: bool,
    ) -> Result<(), Error> {
        let address = |buffer: usize| addresses.of(layout.places[buffer]);
        let locate = |operands: &Operands| {
            operands
                .0
                .map(|own| own.map_or(0, |(buffer, offset)| address(buffer) + offset))
        };
        let workspace = addresses.of(Place::Arena(layout.workspace));
        match self {
            Self::Kernels {
                compiled,
                threads,
                parts,
            } => {
                let mut argument = Vec::new();
                for part in parts {
                    argument.extend(addresses.of(Place::Arena(layout.fault)).to_ne_bytes());
                    for &buffer in &part.buffers {
                        argument.extend(address(buffer).to_ne_bytes());
                    }
                    argument.extend(bytemuck::cast_slice::<u32, u8>(&part.grid.uniforms));
                }
                let config = LaunchConfig {
                    blocks: parts.iter().map(|part| part.grid.workgroups).sum(),
                    threads: *threads,
                    shared_bytes: compiled.shared_bytes,
                    overlaps: follows_kernel,
                };
                // SAFETY: the argument has the fields of each kernel's struct, which has no padding.
                unsafe { stream.launch(&compiled.function, &config, &argument) }
            }
            Self::Gemm(plan, operands) => {
                let [output, left, right, bias, residual] = locate(operands);
                let addresses = GemmAddresses {
                    left,
                    right,
                    output,
                    bias,
                    residual,
                    workspace,
                };
                // SAFETY: the plan was made from the views of these operands.
                unsafe { gpu.blas()?.launch(stream, plan, &addresses) }
            }
            Self::Conv(plan, operands) => {
                let [output, input, filters, bias, residual] = locate(operands);
                let addresses = ConvolutionAddresses {
                    input,
                    filters,
                    output,
                    bias,
                    residual,
                    workspace,
                };
                // SAFETY: the plan was made from the views of these operands.
                unsafe { gpu.dnn()?.launch(stream, plan, &addresses) }
            }
        }
    }
}

/// `None` if a stride is negative.
fn describe_gemm(segment: &Segment, call: &GemmCall, sizes: &Sizes) -> Option<(Gemm, Operands)> {
    let GemmCall {
        output,
        left,
        right,
        bias,
        residual,
        ..
    } = call;
    let views = [
        Some(output),
        Some(left),
        Some(right),
        bias.as_ref(),
        residual.as_ref(),
    ];
    let operands = Operands::new(views, sizes)?;
    let matrix = |view: &View| {
        Some(Matrix {
            batch_stride: size(&view.strides[0], sizes)?,
            row_stride: size(&view.strides[1], sizes)?,
            column_stride: size(&view.strides[2], sizes)?,
        })
    };
    let gemm = Gemm {
        batches: size(&output.shape[0], sizes)?,
        rows: size(&output.shape[1], sizes)?,
        columns: size(&output.shape[2], sizes)?,
        k_len: size(&left.shape[2], sizes)?,
        left: matrix(left)?,
        right: matrix(right)?,
        output: matrix(output)?,
        operand_type: left.dtype,
        output_type: output.dtype,
        tf32: call.format == Format::Tf32,
        bias: bias.as_ref().map(|bias| bias.dtype),
        residual: match residual {
            Some(residual) => Some(matrix(residual)?),
            None => None,
        },
        activation: call.activation,
        alpha: 1.0_f32.to_bits(),
        alignment: operands.alignment(segment),
    };
    Some((gemm, operands))
}

fn describe_conv(
    segment: &Segment,
    call: &ConvCall,
    sizes: &Sizes,
) -> Option<(Convolution, Operands)> {
    let ConvCall {
        conv,
        output,
        input,
        filters,
        bias,
        residual,
        ..
    } = call;
    let views = [
        Some(output),
        Some(input),
        Some(filters),
        bias.as_ref(),
        residual.as_ref(),
    ];
    let operands = Operands::new(views, sizes)?;
    let shape = |view: &View| -> Option<Vec<usize>> {
        view.shape.iter().map(|own| size(own, sizes)).collect()
    };
    let (input_shape, filter_shape) = (shape(input)?, shape(filters)?);
    // A convolution in one dimension has images of one row.
    let pair = |values: &[usize], height: usize| match *values {
        [height, width] => [height, width],
        [width] => [height, width],
        _ => [height; 2],
    };
    let padding = |side: usize| pair(&Vec::from_iter(conv.padding.iter().map(|own| own[side])), 0);
    let convolution = Convolution {
        batches: input_shape[0],
        input_channels: input_shape[1],
        output_channels: filter_shape[0],
        groups: conv.op.groups,
        input_size: pair(&input_shape[2..], 1),
        filter_size: pair(&filter_shape[2..], 1),
        strides: pair(&conv.op.strides, 1),
        dilations: pair(&conv.op.dilations, 1),
        padding_before: padding(0),
        padding_after: padding(1),
        operand_type: input.dtype,
        output_type: output.dtype,
        tf32: conv.contraction.format == Format::Tf32,
        bias: bias.is_some(),
        residual: residual.is_some(),
        relu: call.activation == Activation::Relu,
        alignment: operands.alignment(segment),
    };
    Some((convolution, operands))
}
