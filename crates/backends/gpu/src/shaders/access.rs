//! The functions through which a kernel reads and writes its operands: an element at a time, or a
//! vector of neighbours along the last axis, which is moved in as few accesses as possible.

use std::fmt::Write;
use std::ops::Range;

use schwann_ir::{DType, Dim};
use schwann_plan::View;

use super::elements::register;
use super::shader::{Load, bits_type};
use super::writer::{Writer, indices};

/// The most bytes in one load or store.
const WIDEST_ACCESS: usize = 16;
const WORD: usize = size_of::<u32>();

/// The WGSL type of a vector of `width` elements.
pub(super) fn vector(dtype: DType, width: usize) -> String {
    format!("array<{}, {width}>", register(dtype))
}

/// The elements in each vector, for a kernel that goes along the last axis of `views`.
pub(super) fn vector_width<'a>(views: impl IntoIterator<Item = &'a View>) -> usize {
    /// More would take too many registers for the wider operands.
    const MOST: usize = 8;
    let mut width = 1;
    for view in views {
        let len = &view.shape[view.rank() - 1];
        let mut own = MOST.min(WIDEST_ACCESS / view.dtype.size());
        while own > 1 && !is_multiple(len, own) {
            own /= 2;
        }
        width = width.max(own);
    }
    width
}

/// Whether `dim` is a multiple of `factor` at all sizes.
pub fn is_multiple(dim: &Dim, factor: usize) -> bool {
    dim.is(0) || dim.exact_div(&factor.into()).is_some()
}

/// Whether the last axis of `view` is contiguous, and each of its rows starts at a multiple of
/// `width` elements.
pub fn has_aligned_rows(view: &View, width: usize) -> bool {
    let last = view.rank() - 1;
    view.is_contiguous(last)
        && is_multiple(&view.offset, width)
        && (0..last).all(|axis| view.shape[axis].is(1) || is_multiple(&view.strides[axis], width))
}

/// Merges the neighbours among `axes` that are one run of elements in all of `views`, which agree
/// in the sizes of those axes. Returns how many are left, which is at least one.
pub fn coalesce(views: &mut [&mut View], axes: Range<usize>) -> usize {
    let first = axes.start;
    for view in views.iter_mut() {
        **view = view.insert(first, &Dim::ONE, Dim::ZERO);
    }
    let mut outer = first;
    for _ in axes {
        let inner = outer + 1;
        let is_trivial = views.iter().all(|view| view.shape[inner].is(1));
        let is_run = views.iter().all(|view| {
            view.shape[outer].is(1)
                || view.strides[outer] == &view.shape[inner] * &view.strides[inner]
        });
        if !is_trivial && !is_run {
            outer = inner;
            continue;
        }
        for view in views.iter_mut() {
            let len = view.shape.remove(inner);
            view.shape[outer] = &view.shape[outer] * &len;
            view.strides.remove(if is_trivial { inner } else { outer });
        }
    }
    outer + 1 - first
}

/// `view` with the first element of each vector.
fn vector_starts(view: &View, width: usize) -> View {
    let last = view.rank() - 1;
    assert!(
        is_multiple(&view.shape[last], width),
        "a row has whole vectors"
    );
    let count = view.shape[last].floor_div(&width.into());
    view.slice(last, &Dim::ZERO, &count, width as i64)
}

impl Writer {
    /// Defines the type `Vector`, of `WIDTH` elements. An array of an alias would not do, since
    /// naga takes that for another type than the array of what the alias stands for.
    pub(super) fn vector_type(&mut self, dtype: DType, width: usize) {
        self.constant("WIDTH", width);
        self.add(format!("alias Vector = {};", vector(dtype, width)));
    }

    /// Defines `name(i0, i1, ..)`, an element of `view`. Each index counts through as many axes as
    /// its entry of `axes` says.
    pub fn reader(&mut self, name: &str, view: &View, axes: &[usize]) {
        let [parameters, _] = indices(axes.len());
        let at = self.address(view, axes);
        let element = self.element(view, &at);
        let ty = register(view.dtype);
        self.add(format!(
            "fn {name}({parameters}) -> {ty} {{ return {element}; }}"
        ));
    }

    /// Defines `put(i0, i1, .., value)`, which writes an element of `view`.
    pub fn output(&mut self, view: &View, axes: &[usize]) {
        let [parameters, _] = indices(axes.len());
        let at = self.address(view, axes);
        let store = self.store(view.dtype.size());
        let dtype = view.dtype;
        let ty = register(dtype);
        self.add(format!(
            "fn put({parameters}value: {ty}) {{ {store}({at}, to_{dtype}(value)); }}"
        ));
    }

    /// As [`Writer::reader`], for vectors of `width` elements, in which the last axis is counted.
    pub fn vector_reader(&mut self, name: &str, view: &View, axes: &[usize], width: usize) {
        let at = self.address(&vector_starts(view, width), axes);
        let mut body = format!("let at = {at};");
        let mut elements = Vec::new();
        if has_aligned_rows(view, width) {
            let layout = VectorLayout::new(view.dtype, width);
            let load = self.load(view, layout.access);
            for part in 0..layout.parts {
                _ = write!(body, " let part{part} = {load}({});", layout.index(part));
            }
            for element in 0..width {
                elements.push(format!("from_{}({})", view.dtype, layout.bits(element)));
            }
        } else if view.repeats(view.rank() - 1) {
            _ = write!(body, " let only = {};", self.element(view, "at"));
            elements.resize(width, "only".into());
        } else {
            let stride = self.number(&view.strides[view.rank() - 1]);
            _ = write!(body, " let stride = {stride};");
            for element in 0..width {
                elements.push(self.element(view, &format!("at + {element}u * stride")));
            }
        }
        let [parameters, _] = indices(axes.len());
        let ty = vector(view.dtype, width);
        self.add(format!(
            "fn {name}({parameters}) -> {ty} {{ {body} return {ty}({}); }}",
            elements.join(", ")
        ));
    }

    /// As [`Writer::output`], for vectors of `width` elements, in which the last axis is counted.
    pub fn vector_output(&mut self, view: &View, axes: &[usize], width: usize) {
        let at = self.address(&vector_starts(view, width), axes);
        let mut body = format!("let at = {at};");
        let dtype = view.dtype;
        if has_aligned_rows(view, width) {
            let layout = VectorLayout::new(dtype, width);
            let store = self.store(layout.access);
            for part in 0..layout.parts {
                let bits = layout.packed(part);
                _ = write!(body, " {store}({}, {bits});", layout.index(part));
            }
        } else {
            let store = self.store(dtype.size());
            let stride = self.number(&view.strides[view.rank() - 1]);
            _ = write!(body, " let stride = {stride};");
            for element in 0..width {
                let bits = format!("to_{dtype}(value[{element}])");
                _ = write!(body, " {store}(at + {element}u * stride, {bits});");
            }
        }
        let [parameters, _] = indices(axes.len());
        let ty = vector(dtype, width);
        self.add(format!("fn put({parameters}value: {ty}) {{ {body} }}"));
    }

    /// An expression for the element of `view` at the index `at` of its buffer.
    fn element(&mut self, view: &View, at: &str) -> String {
        let load = self.load(view, view.dtype.size());
        format!("from_{}({load}({at}))", view.dtype)
    }

    /// The function that reads so many `bytes` of the buffer of `view`.
    fn load(&mut self, view: &View, bytes: usize) -> String {
        let buffer = self.bind(view.buffer);
        self.shader.loads.insert(Load { buffer, bytes });
        format!("load{buffer}_{bytes}")
    }

    /// The function that writes so many `bytes`.
    fn store(&mut self, bytes: usize) -> String {
        self.shader.stores.insert(bytes);
        format!("store_{bytes}")
    }
}

/// How the elements of a contiguous, aligned vector lie in the parts that are moved at once.
struct VectorLayout {
    dtype: DType,
    /// The bytes of each part.
    access: usize,
    parts: usize,
    /// The elements of each part.
    per_part: usize,
}

impl VectorLayout {
    fn new(dtype: DType, width: usize) -> Self {
        let bytes = width * dtype.size();
        let access = bytes.min(WIDEST_ACCESS);
        Self {
            dtype,
            access,
            parts: bytes / access,
            per_part: access / dtype.size(),
        }
    }

    /// The index of a part, if the vector starts at the element `at`.
    fn index(&self, part: usize) -> String {
        format!("at / {}u + {part}u", self.per_part)
    }

    /// The bits of an element, from `part0`, `part1` and so on.
    fn bits(&self, element: usize) -> String {
        let part = element / self.per_part;
        let byte = element % self.per_part * self.dtype.size();
        let word = |word: usize| match self.access {
            ..=WORD => format!("part{part}"),
            _ => format!("part{part}[{word}]"),
        };
        match self.dtype.size() {
            8 => format!("vec2({}, {})", word(byte / WORD), word(byte / WORD + 1)),
            _ => format!("{} >> {}u", word(byte / WORD), byte % WORD * 8),
        }
    }

    /// The bits of a part, from the vector `value`.
    fn packed(&self, part: usize) -> String {
        let size = self.dtype.size();
        let mut words = Vec::new();
        let first = part * self.per_part;
        let elements: Vec<usize> = (first..first + self.per_part).collect();
        for in_word in elements.chunks((WORD / size).max(1)) {
            let mut fields = Vec::new();
            for (place, element) in in_word.iter().enumerate() {
                let bits = format!("to_{}(value[{element}])", self.dtype);
                fields.push(if size < WORD {
                    let mask = (1 << (8 * size)) - 1;
                    format!("(({bits} & {mask}u) << {}u)", 8 * size * place)
                } else {
                    bits
                });
            }
            words.push(fields.join(" | "));
        }
        format!("{}({})", bits_type(self.access), words.join(", "))
    }
}
