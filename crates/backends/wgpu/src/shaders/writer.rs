//! Assembles the WGSL source of a shader.

use std::fmt::Write;

use schwann_ir::{DType, Dim, Sizes};
use schwann_plan::View;

use super::elements::{self, register};
use crate::fault::Kind;

macro_rules! wgsl {
    ($name:literal) => {
        include_str!(concat!("wgsl/", $name, ".wgsl"))
    };
}
pub(super) use wgsl;

/// A shader's source, without the bindings of its buffers, and how to dispatch it.
pub(crate) struct Shader {
    /// The kernel's name in profiles.
    pub name: String,
    /// The segment's buffers that the shader uses. It writes the first.
    pub buffers: Vec<usize>,
    /// The contents of the uniform buffer, after the step's index and the number of workgroups.
    pub uniforms: Vec<Uniform>,
    pub workgroups: Dim,
    /// The sizes that the shader is restricted to, if any.
    pub limit: Option<SizeLimit>,

    pub multiply_adds: Dim,
    /// Whether the shader writes state that outlasts the run. A run goes on after a fault, but then
    /// leaves that state unchanged.
    pub writes_state: bool,
    writes_whole_words: bool,
    code: String,
}

/// A shader suits only the shapes at which `size` is at most `max`.
pub(crate) struct SizeLimit {
    pub size: Dim,
    pub max: Dim,
}

/// A 32-bit number that is passed to a shader for each shape.
#[derive(PartialEq)]
pub(crate) enum Uniform {
    Size(Dim),
    /// The 32 bits of an `int64` that start at this bit.
    Bits(Dim, u32),
}

impl Uniform {
    /// The number of uniforms that every shader has before its own.
    pub const COMMON: usize = 2;

    /// The value at `sizes`, or `None` if a shader's arithmetic could overflow with it.
    pub fn value(&self, sizes: &Sizes) -> Option<u32> {
        match self {
            Self::Size(dim) => i32::try_from(dim.eval(sizes)?).ok().map(i32::cast_unsigned),
            Self::Bits(dim, first) => Some((dim.eval(sizes)? >> first) as u32),
        }
    }
}

impl Shader {
    pub(super) fn limited(self, size: Dim, max: Dim) -> Self {
        Self {
            limit: Some(SizeLimit { size, max }),
            ..self
        }
    }

    /// The bytes of the shader's uniform buffer.
    pub fn uniform_len(&self) -> usize {
        (Uniform::COMMON + self.uniforms.len()).next_multiple_of(4) * size_of::<u32>()
    }

    /// The complete source. Buffer `i` has `parts[i]` bindings, all but the last of `part_len`
    /// bytes.
    pub fn source(&self, parts: &[usize], part_len: usize) -> String {
        let mut source = self.code.clone();
        let mut binding = 2;
        let part_words = part_len / size_of::<u32>();
        let guard = if self.writes_state {
            "if atomicLoad(&fault.count) != 0u { return; }"
        } else {
            ""
        };
        for (buffer, &parts) in parts.iter().enumerate() {
            let is_atomic = buffer == 0 && !self.writes_whole_words;
            let access = if buffer == 0 { "read_write" } else { "read" };
            let word = if is_atomic { "atomic<u32>" } else { "u32" };
            let names: Vec<String> = (0..parts)
                .map(|part| format!("buffer{buffer}_{part}"))
                .collect();
            for name in &names {
                _ = writeln!(
                    source,
                    "@group(0) @binding({binding}) var<storage, {access}> {name}: array<{word}>;"
                );
                binding += 1;
            }
            // Applies `statement` to word `i`, in whichever part holds it.
            let with_word = |statement: &dyn Fn(&str) -> String| {
                let case = |(part, name)| {
                    (
                        part,
                        statement(&format!("{name}[i - {}u]", part * part_words)),
                    )
                };
                let mut cases = names.iter().enumerate().map(case).rev();
                let last = cases.next().map(|(_, last)| last).unwrap_or_default();
                cases.fold(last, |rest, (part, own)| {
                    format!(
                        "if i < {}u {{ {own} }} else {{ {rest} }}",
                        (part + 1) * part_words
                    )
                })
            };
            let load = with_word(&|word| {
                if is_atomic {
                    format!("return atomicLoad(&{word});")
                } else {
                    format!("return {word};")
                }
            });
            _ = writeln!(source, "fn load{buffer}(i: u32) -> u32 {{ {load} }}");
            if is_atomic {
                let store = with_word(&|word| {
                    format!("atomicAnd(&{word}, ~mask); atomicOr(&{word}, bits & mask);")
                });
                _ = writeln!(
                    source,
                    "fn store(i: u32, bits: u32, mask: u32) {{ {guard} {store} }}"
                );
            } else if buffer == 0 {
                _ = writeln!(
                    source,
                    "fn store(i: u32, bits: u32) {{ {guard} {} }}",
                    with_word(&|word| format!("{word} = bits;"))
                );
            }
        }
        source
    }
}

pub(super) struct Writer {
    name: String,
    pub multiply_adds: Dim,
    /// Whether the shader needs `math.wgsl`.
    pub has_math: bool,
    pub has_int64: bool,
    /// Whether the shader uses cooperative matrices, and so `subgroup`.
    pub is_cooperative: bool,
    code: String,
    buffers: Vec<usize>,
    uniforms: Vec<Uniform>,
    writes_whole_words: bool,
}

/// `view` as unsigned integers of the same size, for kernels that only copy elements.
pub(super) fn raw(view: &View) -> View {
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
    pub fn new(name: String, output: &View) -> Self {
        Self {
            name,
            multiply_adds: Dim::ZERO,
            has_math: false,
            has_int64: false,
            is_cooperative: false,
            code: String::new(),
            buffers: vec![output.buffer],
            uniforms: Vec::new(),
            writes_whole_words: output.dtype.size() >= size_of::<u32>(),
        }
    }

    pub fn add(&mut self, code: impl AsRef<str>) {
        self.code.extend([code.as_ref(), "\n"]);
    }

    pub fn constant(&mut self, name: &str, value: usize) {
        self.add(format!("const {name} = {value}u;"));
    }

    pub fn flag(&mut self, name: &str, value: bool) {
        self.add(format!("const {name} = {value};"));
    }

    /// Defines `name()`, which returns the size `dim`.
    pub fn size(&mut self, name: &str, dim: &Dim) {
        let value = self.number(dim);
        self.add(format!("fn {name}() -> u32 {{ return {value}; }}"));
    }

    /// Defines `name()`, which returns `value` as an `f32`.
    pub fn float(&mut self, name: &str, value: f64) {
        self.add(format!(
            "fn {name}() -> f32 {{ return {}; }}",
            elements::number(DType::F32, value)
        ));
    }

    /// An expression for `dim` as the two words of an `int64`.
    pub fn int64(&mut self, dim: &Dim) -> String {
        let [low, high] = [0, 32].map(|first| self.uniform(Uniform::Bits(dim.clone(), first)));
        format!("vec2({low}, {high})")
    }

    /// Defines `name(i0, i1, ..)`, an element of `view`. Each index counts through as many axes as
    /// its entry of `axes` says.
    pub fn reader(&mut self, name: &str, view: &View, axes: &[usize]) {
        let known = self
            .buffers
            .iter()
            .position(|&buffer| buffer == view.buffer);
        if known.is_none() {
            self.buffers.push(view.buffer);
        }
        let load = format!("load{}", known.unwrap_or(self.buffers.len() - 1));
        let bits = match view.dtype.size() {
            4 => format!("{load}(at)"),
            8 => format!("vec2({load}(2u * at), {load}(2u * at + 1u))"),
            size => format!(
                "{load}(at / {0}u) >> (at % {0}u * {1}u)",
                4 / size,
                8 * size
            ),
        };
        let [parameters, _] = indices(axes.len());
        let at = self.address(view, axes);
        let dtype = view.dtype;
        self.add(format!(
            "fn {name}({parameters}) -> {} {{ let at = {at}; return from_{dtype}({bits}); }}",
            register(dtype)
        ));
    }

    /// Defines `put(i0, i1, .., value)`.
    pub fn output(&mut self, view: &View, axes: &[usize]) {
        let store = match view.dtype.size() {
            4 => "store(at, bits);".into(),
            8 => "store(2u * at, bits.x); store(2u * at + 1u, bits.y);".into(),
            // Other threads have the rest of the word.
            size => {
                let count = 4 / size;
                let width = 8 * size;
                let mask = (1 << (8 * size)) - 1;
                format!(
                    "let shift = at % {count}u * {width}u; store(at / {count}u, bits << shift, {mask}u << shift);"
                )
            }
        };
        let [parameters, _] = indices(axes.len());
        let at = self.address(view, axes);
        let dtype = view.dtype;
        let value = register(dtype);
        self.add(format!(
            "fn put({parameters}value: {value}) {{ let at = {at}; let bits = to_{dtype}(value); {store} }}"
        ));
    }

    /// An expression for the index of an element in its buffer. Negative strides wrap.
    fn address(&mut self, view: &View, axes: &[usize]) -> String {
        self.has_int64 |= view.dtype == DType::I64;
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

    fn number(&mut self, dim: &Dim) -> String {
        match dim.as_const().and_then(|value| i32::try_from(value).ok()) {
            Some(value) => format!("{}u", value.cast_unsigned()),
            None => self.uniform(Uniform::Size(dim.clone())),
        }
    }

    fn uniform(&mut self, uniform: Uniform) -> String {
        let place = self
            .uniforms
            .iter()
            .position(|known| *known == uniform)
            .unwrap_or(self.uniforms.len());
        if place == self.uniforms.len() {
            self.uniforms.push(uniform);
        }
        format!(
            "uniforms[{}][{}]",
            (Uniform::COMMON + place) / 4,
            (Uniform::COMMON + place) % 4
        )
    }

    /// Completes the shader. The kernel must have defined `work(group, thread)`.
    pub fn finish(mut self, threads: usize, workgroups: Dim) -> Shader {
        self.constant("THREADS", threads);
        for kind in Kind::ALL {
            self.constant(kind.name(), kind as usize);
        }
        let vectors = (Uniform::COMMON + self.uniforms.len()).div_ceil(4);
        self.add(format!(
            "@group(0) @binding(0) var<uniform> uniforms: array<vec4u, {vectors}>;"
        ));
        let main = if self.is_cooperative {
            wgsl!("cooperative_main")
        } else {
            wgsl!("main")
        };
        let libraries = [
            (true, wgsl!("common")),
            (self.has_math, wgsl!("math")),
            (self.has_int64, wgsl!("int64")),
        ];
        let libraries = libraries
            .into_iter()
            .filter_map(|(is_used, library)| is_used.then_some(library));
        let Self {
            name,
            multiply_adds,
            code,
            buffers,
            uniforms,
            writes_whole_words,
            ..
        } = self;
        let code = [main, &code].into_iter().chain(libraries).collect();
        Shader {
            name,
            buffers,
            uniforms,
            workgroups,
            limit: None,
            multiply_adds,
            writes_state: false,
            writes_whole_words,
            code,
        }
    }
}
