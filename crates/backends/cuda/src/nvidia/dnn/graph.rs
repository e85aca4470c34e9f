//! Describes a convolution to cuDNN, as a graph of operations.

use cudarc::cudnn::sys::cudnnBackendAttributeName_t::*;
use cudarc::cudnn::sys::cudnnBackendDescriptorType_t::*;
use cudarc::cudnn::sys::{self, cudnnDataType_t as DataType, cudnnPointwiseMode_t as Mode};
use schwann_ir::DType;

use super::Convolution;
use super::descriptor::{Descriptor, Descriptors, Link};
use crate::nvidia::Error;

/// The ids by which a launch gives each tensor's address.
pub const INPUT: i64 = 1;
pub const FILTERS: i64 = 2;
pub const OUTPUT: i64 = 3;
pub const BIAS: i64 = 4;
pub const RESIDUAL: i64 = 5;
const FIRST_VIRTUAL: i64 = 6;

/// No engine gains from a larger alignment.
const LARGEST_ALIGNMENT: u32 = 32;

/// Builds the operation graph, whose descriptors go to `owner`. `None` if cuDNN cannot take it.
pub fn build(
    handle: sys::cudnnHandle_t,
    convolution: &Convolution,
    owner: &mut Descriptors,
) -> Result<Option<Link>, Error> {
    let (Some(operand_type), Some(output_type), Some(output_size)) = (
        data_type(convolution.operand_type),
        data_type(convolution.output_type),
        convolution.output_size(),
    ) else {
        return Ok(None);
    };
    let mut builder = Builder { convolution, owner };
    let batches = convolution.batches;
    let channels = convolution.input_channels;
    let features = convolution.output_channels;
    let input_shape = Shape(batches, channels, convolution.input_size);
    let filter_shape = Shape(
        features,
        channels / convolution.groups,
        convolution.filter_size,
    );
    let output_shape = Shape(batches, features, output_size);

    // This is the order of cuDNN's precompiled fused engines.
    let mut epilogue = Vec::new();
    if convolution.residual {
        let residual = builder.tensor(RESIDUAL, output_type, output_shape)?;
        epilogue.push((Mode::CUDNN_POINTWISE_ADD, Some(residual)));
    }
    if convolution.bias {
        let bias = builder.tensor(BIAS, output_type, Shape(1, features, [1, 1]))?;
        epilogue.push((Mode::CUDNN_POINTWISE_ADD, Some(bias)));
    }
    if convolution.relu {
        epilogue.push((Mode::CUDNN_POINTWISE_RELU_FWD, None));
    }
    let mut results = Vec::new();
    for id in (FIRST_VIRTUAL..).take(epilogue.len()) {
        results.push(builder.tensor(id, DataType::CUDNN_DATA_FLOAT, output_shape)?);
    }
    results.push(builder.tensor(OUTPUT, output_type, output_shape)?);

    let input = builder.tensor(INPUT, operand_type, input_shape)?;
    let filters = builder.tensor(FILTERS, operand_type, filter_shape)?;
    let Some(first) = builder.convolve(input, filters, results[0])? else {
        return Ok(None);
    };
    let mut operations = vec![first];
    for ((mode, addend), ends) in epilogue.into_iter().zip(results.windows(2)) {
        operations.push(builder.pointwise(mode, ends[0], addend, ends[1])?);
    }
    let graph = Descriptor::new(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR)?
        .set(CUDNN_ATTR_OPERATIONGRAPH_OPS, &operations)?
        .set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, &[handle])?
        .finalize_if_supported()?;
    Ok(graph.map(|graph| owner.keep(graph)))
}

fn data_type(dtype: DType) -> Option<DataType> {
    match dtype {
        DType::F32 => Some(DataType::CUDNN_DATA_FLOAT),
        DType::BF16 => Some(DataType::CUDNN_DATA_BFLOAT16),
        DType::F16 => Some(DataType::CUDNN_DATA_HALF),
        _ => None,
    }
}

/// The number of images, their channels, and their height and width.
#[derive(Clone, Copy)]
struct Shape(usize, usize, [usize; 2]);

struct Builder<'a> {
    convolution: &'a Convolution,
    owner: &'a mut Descriptors,
}

impl Builder<'_> {
    /// cuDNN lists the channels second, wherever they are in memory.
    fn tensor(&mut self, id: i64, data_type: DataType, shape: Shape) -> Result<Link, Error> {
        let Shape(images, channels, [height, width]) = shape;
        let sizes = [images, channels, height, width];
        let strides = [height * width * channels, 1, width * channels, channels];
        let is_virtual = id >= FIRST_VIRTUAL;
        // A virtual tensor has no address, but its alignment must still suit its type.
        let alignment = if is_virtual {
            LARGEST_ALIGNMENT
        } else {
            self.convolution.alignment.min(LARGEST_ALIGNMENT)
        };
        let tensor = Descriptor::new(CUDNN_BACKEND_TENSOR_DESCRIPTOR)?
            .set(CUDNN_ATTR_TENSOR_DATA_TYPE, &[data_type])?
            .set(CUDNN_ATTR_TENSOR_DIMENSIONS, &signed(sizes))?
            .set(CUDNN_ATTR_TENSOR_STRIDES, &signed(strides))?
            .set(CUDNN_ATTR_TENSOR_UNIQUE_ID, &[id])?
            .set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, &[i64::from(alignment)])?
            .set(CUDNN_ATTR_TENSOR_IS_VIRTUAL, &[is_virtual])?
            .finalize()?;
        Ok(self.owner.keep(tensor))
    }

    /// cuDNN takes the number of groups from the channels of the input and of the filters.
    fn convolve(
        &mut self,
        input: Link,
        filters: Link,
        output: Link,
    ) -> Result<Option<Link>, Error> {
        let convolution = self.convolution;
        let mode = sys::cudnnConvolutionMode_t::CUDNN_CROSS_CORRELATION;
        let window = Descriptor::new(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR)?
            .set(
                CUDNN_ATTR_CONVOLUTION_COMP_TYPE,
                &[DataType::CUDNN_DATA_FLOAT],
            )?
            .set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, &[mode])?
            .set(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, &[2_i64])?
            .set(
                CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS,
                &signed(convolution.padding_before),
            )?
            .set(
                CUDNN_ATTR_CONVOLUTION_POST_PADDINGS,
                &signed(convolution.padding_after),
            )?
            .set(
                CUDNN_ATTR_CONVOLUTION_DILATIONS,
                &signed(convolution.dilations),
            )?
            .set(
                CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES,
                &signed(convolution.strides),
            )?
            .finalize()?;
        let window = self.owner.keep(window);
        let operation = Descriptor::new(CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR)?
            .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X, &[input])?
            .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W, &[filters])?
            .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y, &[output])?
            .set(
                CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
                &[window],
            )?
            .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA, &[1.0_f32])?
            .set(CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA, &[0.0_f32])?
            .finalize_if_supported()?;
        Ok(operation.map(|operation| self.owner.keep(operation)))
    }

    fn pointwise(
        &mut self,
        mode: Mode,
        input: Link,
        addend: Option<Link>,
        output: Link,
    ) -> Result<Link, Error> {
        let mut function = Descriptor::new(CUDNN_BACKEND_POINTWISE_DESCRIPTOR)?
            .set(CUDNN_ATTR_POINTWISE_MODE, &[mode])?
            .set(
                CUDNN_ATTR_POINTWISE_MATH_PREC,
                &[DataType::CUDNN_DATA_FLOAT],
            )?;
        if mode == Mode::CUDNN_POINTWISE_RELU_FWD {
            // This is the only value that cuDNN supports, though not its default.
            let propagates = sys::cudnnNanPropagation_t::CUDNN_PROPAGATE_NAN;
            function = function.set(CUDNN_ATTR_POINTWISE_NAN_PROPAGATION, &[propagates])?;
        }
        let function = self.owner.keep(function.finalize()?);
        let mut operation = Descriptor::new(CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR)?
            .set(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, &[function])?
            .set(CUDNN_ATTR_OPERATION_POINTWISE_XDESC, &[input])?
            .set(CUDNN_ATTR_OPERATION_POINTWISE_YDESC, &[output])?;
        if let Some(addend) = addend {
            operation = operation.set(CUDNN_ATTR_OPERATION_POINTWISE_BDESC, &[addend])?;
        }
        Ok(self.owner.keep(operation.finalize()?))
    }
}

fn signed<const N: usize>(sizes: [usize; N]) -> [i64; N] {
    sizes.map(|size| size as i64)
}
