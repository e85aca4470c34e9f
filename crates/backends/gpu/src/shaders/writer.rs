//! Assembles the WGSL source of a shader: its constants, its sizes and its index arithmetic.

use schwann_ir::{DType, Dim};
use schwann_plan::View;

use super::shader::{Shader, Uniform};
use super::{Target, elements};
use crate::fault::Kind;

macro_rules! wgsl {
    ($name:literal) => {
        include_str!(concat!("wgsl/", $name, ".wgsl"))
    };
}
pub(super) use wgsl;

/// A shader that is being written.
pub struct Writer {
    pub(super) target: Target,
    pub(super) shader: Shader,
}

/// `view` as unsigned integers of the same size, for kernels that only copy elements.
pub fn raw(view: &View) -> View {
    let unsigned = [DType::U8, DType::U16, DType::U32, DType::U64];
    View {
        dtype: unsigned[view.dtype.size().ilog2() as usize],
        ..view.clone()
    }
}

/// The parameter list `i0: u32, i1: u32, ` and the argument list `i0, i1, ` for `count` indices.
pub(super) fn indices(count: usize) -> [String; 2] {
    [": u32", ""].map(|ty| (0..count).map(|index| format!("i{index}{ty}, ")).collect())
}

impl Writer {
    /// A writer for a step that writes the buffer of `output`.
    pub fn new(target: Target, name: String, output: &View) -> Self {
        let shader = Shader {
            name,
            buffers: vec![output.buffer],
            loads: Default::default(),
            stores: Default::default(),
            uniforms: Vec::new(),
            threads: 0,
            workgroups: Dim::ZERO,
            limit: None,
            multiply_adds: Dim::ZERO,
            is_cooperative: false,
            has_math: false,
            has_int64: false,
            code: String::new(),
        };
        Self { target, shader }
    }

    /// Adds WGSL.
    pub fn add(&mut self, code: impl AsRef<str>) {
        self.shader.code.extend([code.as_ref(), "\n"]);
    }

    /// Defines the constant `name`, a `u32`.
    pub fn constant(&mut self, name: &str, value: usize) {
        self.add(format!("const {name} = {value}u;"));
    }

    /// Defines the constant `name`, a `bool`.
    pub fn flag(&mut self, name: &str, value: bool) {
        self.add(format!("const {name} = {value};"));
    }

    /// Defines `name()`, which returns the size `dim`.
    pub fn size(&mut self, name: &str, dim: &Dim) {
        let value = self.number(dim);
        self.add(format!("fn {name}() -> u32 {{ return {value}; }}"));
    }

    /// As [`Writer::size`], but never compiled in, so that shaders which differ only in `dim` have
    /// the same source.
    pub(super) fn uniform_size(&mut self, name: &str, dim: &Dim) {
        let value = Self::uniform_at(self.shader.uniforms.len());
        self.shader.uniforms.push(Uniform::Size(dim.clone()));
        self.add(format!("fn {name}() -> u32 {{ return {value}; }}"));
    }

    /// Defines `name()`, which returns `value` as an `f32`.
    pub fn float(&mut self, name: &str, value: f64) {
        self.add(format!(
            "fn {name}() -> f32 {{ return {}; }}",
            elements::number(DType::F32, value)
        ));
    }

    /// Sets the arithmetic that profiles count for the shader.
    pub fn count_multiply_adds(&mut self, multiply_adds: Dim) {
        self.shader.multiply_adds = multiply_adds;
    }

    /// An expression for `dim` as the two words of an `int64`.
    pub(super) fn int64(&mut self, dim: &Dim) -> String {
        let [low, high] = [0, 32].map(|first| self.uniform(Uniform::Bits(dim.clone(), first)));
        format!("vec2({low}, {high})")
    }

    /// The place of the segment's `buffer` among the shader's.
    pub fn bind(&mut self, buffer: usize) -> usize {
        let buffers = &mut self.shader.buffers;
        buffers
            .iter()
            .position(|&known| known == buffer)
            .unwrap_or_else(|| {
                buffers.push(buffer);
                buffers.len() - 1
            })
    }

    /// Defines `name(i0, i1, ..)`, the index of an element of `view` in its buffer. Each index
    /// counts through as many axes as its entry of `axes` says.
    pub fn locator(&mut self, name: &str, view: &View, axes: &[usize]) {
        let [parameters, _] = indices(axes.len());
        let at = self.address(view, axes);
        self.add(format!("fn {name}({parameters}) -> u32 {{ return {at}; }}"));
    }

    /// An expression for the index of an element in its buffer. Negative strides wrap.
    pub(super) fn address(&mut self, view: &View, axes: &[usize]) -> String {
        self.shader.has_int64 |= view.dtype == DType::I64;
        // Never compiled in, so that the slices of one tensor share their shader.
        let mut terms = vec![if view.offset.is(0) {
            "0u".into()
        } else {
            self.uniform(Uniform::Size(view.offset.clone()))
        }];
        let mut all = view.shape.iter().zip(&view.strides);
        for (index, &count) in axes.iter().enumerate() {
            let mut loops: Vec<(Dim, &Dim)> = Vec::new();
            for (len, stride) in all.by_ref().take(count).filter(|(len, _)| !len.is(1)) {
                match loops.last_mut() {
                    Some(outer) if *outer.1 == len * stride => *outer = (&outer.0 * len, stride),
                    _ => loops.push((len.clone(), stride)),
                }
            }
            let mut rest = format!("i{index}");
            for (place, (len, stride)) in loops.iter().enumerate().rev() {
                // An empty axis is never read, and must not make a division by zero.
                let len = if place == 0 {
                    None
                } else {
                    Some(self.number(if len.is(0) { &Dim::ONE } else { len }))
                };
                if !stride.is(0) {
                    let entry = len
                        .as_ref()
                        .map_or(rest.clone(), |len| format!("{rest} % {len}"));
                    terms.push(format!("{entry} * {}", self.number(stride)));
                }
                rest.extend(len.map(|len| format!(" / {len}")));
            }
        }
        terms.join(" + ")
    }

    pub(super) fn number(&mut self, dim: &Dim) -> String {
        match dim.as_const().and_then(|value| i32::try_from(value).ok()) {
            Some(value) => format!("{}u", value.cast_unsigned()),
            None => self.uniform(Uniform::Size(dim.clone())),
        }
    }

    fn uniform(&mut self, uniform: Uniform) -> String {
        let place = self
            .shader
            .uniforms
            .iter()
            .position(|known| *known == uniform)
            .unwrap_or(self.shader.uniforms.len());
        if place == self.shader.uniforms.len() {
            self.shader.uniforms.push(uniform);
        }
        Self::uniform_at(place)
    }

    fn uniform_at(place: usize) -> String {
        format!(
            "uniforms[{}][{}]",
            (Uniform::COMMON + place) / 4,
            (Uniform::COMMON + place) % 4
        )
    }

    /// Completes the shader.
    pub fn finish(mut self, threads: usize, workgroups: Dim) -> Shader {
        self.constant("THREADS", threads);
        for kind in Kind::ALL {
            self.constant(kind.name(), kind as usize);
        }
        Shader {
            threads,
            workgroups,
            ..self.shader
        }
    }
}
