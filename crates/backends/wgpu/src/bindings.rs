//! Completes a shader's source with its entry point, and with the bindings of its buffers.

use std::fmt::Write;

use schwann_gpu::shaders::{Shader, bits_type};

const WORD: usize = size_of::<u32>();

pub(crate) const UNIFORMS_BINDING: u32 = 0;
pub(crate) const FAULT_BINDING: u32 = 1;
/// The parts of a shader's buffers are bound from here on.
pub(crate) const FIRST_BUFFER_BINDING: u32 = 2;

const TRANSPARENT: &str = "fn opaque(bits: u32) -> u32 { return bits; }";
/// wgpu cannot turn off Metal's fast math, and Vulkan allows the same liberties. The uniform is the
/// number of workgroups, which is below 2^31.
const OPAQUE: &str = "fn opaque(bits: u32) -> u32 { return bits ^ (uniforms[0].y >> 31u); }";

/// Whether `shader` writes or reads the fault record. The others do not bind it, since wgpu puts a
/// barrier between any two dispatches that may write one buffer.
pub(crate) fn uses_fault(shader: &Shader, writes_state: bool) -> bool {
    let code = shader.own_code();
    writes_state || code.contains("fail(") || code.contains("entry_of(")
}

/// The complete source of `shader`. Its buffer `i` has `parts[i]` bindings, all but the last of
/// `part_len` bytes. A run goes on after a fault, but if the shader `writes_state` that outlasts
/// the run, it then leaves that unchanged.
pub(crate) fn source(
    shader: &Shader,
    parts: &[usize],
    part_len: usize,
    writes_state: bool,
) -> String {
    let mut source = String::from(if shader.is_cooperative {
        include_str!("wgsl/cooperative_main.wgsl")
    } else {
        include_str!("wgsl/main.wgsl")
    });
    source += &shader.source().replace(TRANSPARENT, OPAQUE);
    source += include_str!("wgsl/fault.wgsl");

    let mut buffers = Vec::new();
    let mut binding = FIRST_BUFFER_BINDING as usize;
    for (index, &parts) in parts.iter().enumerate() {
        let buffer = Buffer::new(shader, index, parts, part_len);
        source += &buffer.declaration(binding);
        binding += parts;
        buffers.push(buffer);
    }
    for load in &shader.loads {
        source += &buffers[load.buffer].load_function(load.bytes);
    }
    for &bytes in &shader.stores {
        source += &buffers[0].store_function(bytes, writes_state);
    }
    source
}

/// One of a shader's buffers, as arrays of items.
struct Buffer {
    /// Its place among the shader's buffers, of which the first is written.
    index: usize,
    parts: usize,
    part_len: usize,
    /// The bytes of an item: those of the narrowest access, but at least a word. Each item has a
    /// bounds check of its own, which keeps a driver from merging the accesses to several.
    item_len: usize,
    is_atomic: bool,
}

impl Buffer {
    fn new(shader: &Shader, index: usize, parts: usize, part_len: usize) -> Self {
        let loads = shader.loads.iter().filter(|load| load.buffer == index);
        let stores = shader.stores.iter().copied().filter(|_| index == 0);
        let narrowest = loads.map(|load| load.bytes).chain(stores.clone()).min();
        Self {
            index,
            parts,
            part_len,
            item_len: narrowest.unwrap_or(WORD).max(WORD),
            // Other threads have the rest of a word that is written in part.
            is_atomic: stores.min().is_some_and(|bytes| bytes < WORD),
        }
    }

    /// The bindings from `first_binding` on, `item{index}(i)`, and for the first buffer
    /// `set_item(i, bits, mask)`. Only an atomic buffer gets a mask that is not full.
    fn declaration(&self, first_binding: usize) -> String {
        let index = self.index;
        let access = if index == 0 { "read_write" } else { "read" };
        let ty = bits_type(self.item_len);
        let item = if self.is_atomic { "atomic<u32>" } else { ty };
        let mut code = String::new();
        for part in 0..self.parts {
            let binding = first_binding + part;
            _ = writeln!(
                code,
                "@group(0) @binding({binding}) var<storage, {access}> buffer{index}_{part}: array<{item}>;"
            );
        }
        let (load, store) = if self.is_atomic {
            (
                "return atomicLoad(&ITEM);",
                "atomicAnd(&ITEM, ~mask); atomicOr(&ITEM, bits & mask);",
            )
        } else {
            ("return ITEM;", "ITEM = bits;")
        };
        let load = self.with_item(load);
        _ = writeln!(code, "fn item{index}(i: u32) -> {ty} {{ {load} }}");
        if index == 0 {
            let store = self.with_item(store);
            _ = writeln!(
                code,
                "fn set_item(i: u32, bits: {ty}, mask: u32) {{ {store} }}"
            );
        }
        code
    }

    /// `statement` with item `i` for `ITEM`, in whichever part holds that.
    fn with_item(&self, statement: &str) -> String {
        let part_items = self.part_len / self.item_len;
        let in_part = |part: usize| {
            let item = format!("buffer{}_{part}[i - {}u]", self.index, part * part_items);
            statement.replace("ITEM", &item)
        };
        let mut code = in_part(self.parts - 1);
        for part in (0..self.parts - 1).rev() {
            let end = (part + 1) * part_items;
            code = format!("if i < {end}u {{ {} }} else {{ {code} }}", in_part(part));
        }
        code
    }

    fn load_function(&self, bytes: usize) -> String {
        let index = self.index;
        let ty = bits_type(bytes);
        let bits = if bytes < WORD {
            let count = WORD / bytes;
            format!(
                "item{index}(i / {count}u) >> (i % {count}u * {}u)",
                8 * bytes
            )
        } else {
            let count = bytes / self.item_len;
            let items = (0..count).map(|item| format!("item{index}(i * {count}u + {item}u)"));
            format!("{ty}({})", Vec::from_iter(items).join(", "))
        };
        format!("fn load{index}_{bytes}(i: u32) -> {ty} {{ return {bits}; }}\n")
    }

    fn store_function(&self, bytes: usize, writes_state: bool) -> String {
        let mut body = String::new();
        if writes_state {
            body += "if atomicLoad(&fault.count) != 0u { return; }";
        }
        if bytes < WORD {
            let count = WORD / bytes;
            let mask = (1 << (8 * bytes)) - 1;
            _ = write!(body, " let shift = i % {count}u * {}u;", 8 * bytes);
            _ = write!(
                body,
                " set_item(i / {count}u, bits << shift, {mask}u << shift);"
            );
        } else if bytes == self.item_len {
            body += " set_item(i, bits, ~0u);";
        } else {
            let count = bytes / self.item_len;
            for (item, words) in b"xyzw"[..bytes / WORD]
                .chunks(self.item_len / WORD)
                .enumerate()
            {
                let swizzle = words.escape_ascii();
                _ = write!(
                    body,
                    " set_item(i * {count}u + {item}u, bits.{swizzle}, ~0u);"
                );
            }
        }
        let ty = bits_type(bytes);
        format!("fn store_{bytes}(i: u32, bits: {ty}) {{ {body} }}\n")
    }
}

#[cfg(test)]
mod tests {
    use schwann_gpu::shaders::{Target, TensorCores, shaders};
    use schwann_ir::{DType, Dim};
    use schwann_plan::{Compute, Contraction, Format, MatMul, View};

    use super::*;
    use crate::pipeline::diagnose;

    /// A square matmul on tensor cores with this `fragment`.
    fn matmul(fragment: usize) -> Shader {
        let target = Target {
            tensor_cores: Some(TensorCores {
                fragment,
                largest_subgroup: 64,
            }),
            subgroup_size: None,
        };
        let compute = Compute::MatMul(MatMul {
            batch_axes: 0,
            contraction: Contraction {
                format: Format::Fp16,
                ..Contraction::default()
            },
        });
        let shape = [100_usize; 2].map(Dim::from);
        let operands = [0, 1, 2].map(|buffer| View::dense(buffer, DType::F32, &shape));
        shaders(target, &compute, &operands).remove(0)
    }

    /// A driver runs only the fragments that it lists.
    #[test]
    fn each_fragment_gives_a_valid_shader() {
        for fragment in [8, 16] {
            let source = source(&matmul(fragment), &[1; 3], 1 << 20, false);
            assert!(source.contains(&format!("coop_mat{fragment}x{fragment}")));
            assert_eq!(diagnose(&source), None);
        }
    }

    #[test]
    fn rows_of_a_bfloat16_cache_are_written_as_vectors_without_atomics() {
        let operands = [
            View::dense(0, DType::BF16, &[100_usize, 64].map(Dim::from)),
            View::dense(1, DType::I64, &[Dim::from(3_usize)]),
            View::dense(2, DType::BF16, &[3_usize, 64].map(Dim::from)),
        ];
        for shader in shaders(Target::default(), &Compute::Scatter(None), &operands) {
            let source = source(&shader, &[1; 3], 1 << 20, true);
            assert!(source.contains("buffer0_0: array<vec4u>"), "{source}");
        }
    }

    #[test]
    fn constants_are_hidden_from_the_driver() {
        assert!(source(&matmul(8), &[1; 3], 1 << 20, false).contains(OPAQUE));
    }

    #[test]
    fn a_matmul_needs_the_fault_record_only_to_write_state() {
        assert!(!uses_fault(&matmul(8), false));
        assert!(uses_fault(&matmul(8), true));
    }
}
