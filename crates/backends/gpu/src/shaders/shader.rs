//! A generated kernel, and what a back end must know to launch it.

use std::collections::BTreeSet;
use std::fmt::Write;

use schwann_ir::{Dim, Sizes};

use super::writer::wgsl;

/// A kernel's WGSL, which defines `work(group, thread)`, and how to dispatch it.
///
/// The back end defines the rest: `uniforms`, an array of `vec4u`; `fail(kind, index, size)`, which
/// records a [fault](crate::fault); and a function for each of the `loads` and `stores`.
pub struct Shader {
    /// The kernel's name in profiles.
    pub name: String,
    /// The segment's buffers that the shader uses. It writes the first.
    pub buffers: Vec<usize>,
    /// The ways in which the shader reads its buffers, each `load{buffer}_{bytes}(index)`.
    pub loads: BTreeSet<Load>,
    /// The sizes in which the shader writes its first buffer, each `store_{bytes}(index, bits)`.
    pub stores: BTreeSet<usize>,
    /// The values in `uniforms`, after the step's index and the number of workgroups.
    pub uniforms: Vec<Uniform>,
    /// The threads of each workgroup.
    pub threads: usize,
    /// The number of workgroups.
    pub workgroups: Dim,
    /// The sizes that the shader is restricted to, if any.
    pub limit: Option<SizeLimit>,
    /// The arithmetic in its matmuls.
    pub multiply_adds: Dim,
    /// Whether the shader uses cooperative matrices, and so `subgroup`.
    pub is_cooperative: bool,
    pub(super) has_math: bool,
    pub(super) has_int64: bool,
    pub(super) code: String,
}

/// A read of 1, 2, 4, 8 or 16 bytes, whose index counts in that size.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Load {
    /// The place of the buffer among the shader's.
    pub buffer: usize,
    /// The size of the read.
    pub bytes: usize,
}

/// The WGSL type of the bits of a load or a store. A narrow one has its bits at the low end, and
/// anything above them.
pub fn bits_type(bytes: usize) -> &'static str {
    match bytes {
        16 => "vec4u",
        8 => "vec2u",
        _ => "u32",
    }
}

/// A kernel suits only the shapes at which `size` is at most `max`.
#[derive(Clone)]
pub struct SizeLimit {
    /// The size that is limited.
    pub size: Dim,
    /// Its largest value.
    pub max: Dim,
}

impl SizeLimit {
    /// Whether `sizes` are within the limit.
    pub fn admits(&self, sizes: &Sizes) -> bool {
        self.size.eval(sizes) <= self.max.eval(sizes)
    }
}

/// A 32-bit number that is passed to a shader for each shape.
#[derive(PartialEq)]
pub enum Uniform {
    /// A size, an offset or a stride.
    Size(Dim),
    /// The 32 bits of an `int64` that start at this bit.
    Bits(Dim, u32),
}

impl Uniform {
    /// The number of uniforms that every shader has before its own.
    pub(super) const COMMON: usize = 2;

    /// The value at `sizes`, or `None` if a shader's arithmetic could overflow with it.
    fn value(&self, sizes: &Sizes) -> Option<u32> {
        match self {
            Self::Size(dim) => i32::try_from(dim.eval(sizes)?).ok().map(i32::cast_unsigned),
            Self::Bits(dim, first) => Some((dim.eval(sizes)? >> first) as u32),
        }
    }
}

/// A shader's launch at one shape.
pub struct Grid {
    /// The number of workgroups.
    pub workgroups: u32,
    /// The contents of `uniforms`.
    pub uniforms: Vec<u32>,
}

impl Shader {
    /// The shader, for only the shapes at which `size` is at most `max`.
    #[must_use]
    pub fn limited(self, size: Dim, max: Dim) -> Self {
        Self {
            limit: Some(SizeLimit { size, max }),
            ..self
        }
    }

    /// The number of vectors in `uniforms`.
    pub fn uniform_vectors(&self) -> usize {
        (Uniform::COMMON + self.uniforms.len()).div_ceil(4)
    }

    /// The launch for the step with this index, or `None` if a size does not fit 32 bits.
    pub fn grid(&self, step: usize, sizes: &Sizes) -> Option<Grid> {
        let workgroups = Uniform::Size(self.workgroups.clone()).value(sizes)?;
        let mut uniforms = vec![step as u32, workgroups];
        for uniform in &self.uniforms {
            uniforms.push(uniform.value(sizes)?);
        }
        uniforms.resize(4 * self.uniform_vectors(), 0);
        Some(Grid {
            workgroups,
            uniforms,
        })
    }

    /// The code that is the shader's own. Shaders that agree in it have the same source.
    pub fn own_code(&self) -> &str {
        &self.code
    }

    /// The shader's code, with the libraries that it calls and the declaration of its uniforms.
    pub fn source(&self) -> String {
        let mut source = self.code.clone();
        _ = writeln!(
            source,
            "@group(0) @binding(0) var<uniform> uniforms: array<vec4u, {}>;",
            self.uniform_vectors()
        );
        source += wgsl!("common");
        if self.has_math {
            source += wgsl!("math");
        }
        if self.has_int64 {
            source += wgsl!("int64");
        }
        source
    }
}
