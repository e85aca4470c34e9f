//! Completes a shader's source with its entry point, and with the bindings of its buffers.

use std::fmt::Write;

use schwann_gpu::shaders::{Load, Shader, bits_type};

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

    // Other threads have the rest of a word that is written in part.
    let has_narrow_stores = shader.stores.iter().any(|&bytes| bytes < WORD);
    let mut binding = FIRST_BUFFER_BINDING as usize;
    for (index, &parts) in parts.iter().enumerate() {
        let buffer = Buffer {
            index,
            parts,
            part_words: part_len / WORD,
            is_atomic: index == 0 && has_narrow_stores,
        };
        source += &buffer.declaration(binding);
        binding += parts;
    }
    for &load in &shader.loads {
        source += &load_function(load);
    }
    for &bytes in &shader.stores {
        source += &store_function(bytes, writes_state);
    }
    source
}

/// One of a shader's buffers, as arrays of words.
struct Buffer {
    /// Its place among the shader's buffers, of which the first is written.
    index: usize,
    parts: usize,
    part_words: usize,
    is_atomic: bool,
}

impl Buffer {
    /// The bindings from `first_binding` on, `word{index}(i)`, and for the first buffer
    /// `set_word(i, bits, mask)`.
    fn declaration(&self, first_binding: usize) -> String {
        let index = self.index;
        let access = if index == 0 { "read_write" } else { "read" };
        let word = if self.is_atomic { "atomic<u32>" } else { "u32" };
        let mut code = String::new();
        for part in 0..self.parts {
            let binding = first_binding + part;
            _ = writeln!(
                code,
                "@group(0) @binding({binding}) var<storage, {access}> buffer{index}_{part}: array<{word}>;"
            );
        }
        let (load, store) = if self.is_atomic {
            (
                "return atomicLoad(&WORD);",
                "atomicAnd(&WORD, ~mask); atomicOr(&WORD, bits & mask);",
            )
        } else {
            ("return WORD;", "WORD = bits;")
        };
        let load = self.with_word(load);
        _ = writeln!(code, "fn word{index}(i: u32) -> u32 {{ {load} }}");
        if index == 0 {
            let store = self.with_word(store);
            _ = writeln!(
                code,
                "fn set_word(i: u32, bits: u32, mask: u32) {{ {store} }}"
            );
        }
        code
    }

    /// `statement` with word `i` for `WORD`, in whichever part holds that.
    fn with_word(&self, statement: &str) -> String {
        let in_part = |part: usize| {
            let word = format!(
                "buffer{}_{part}[i - {}u]",
                self.index,
                part * self.part_words
            );
            statement.replace("WORD", &word)
        };
        let mut code = in_part(self.parts - 1);
        for part in (0..self.parts - 1).rev() {
            let end = (part + 1) * self.part_words;
            code = format!("if i < {end}u {{ {} }} else {{ {code} }}", in_part(part));
        }
        code
    }
}

fn load_function(Load { buffer, bytes }: Load) -> String {
    let ty = bits_type(bytes);
    let bits = if bytes < WORD {
        let count = WORD / bytes;
        format!(
            "word{buffer}(i / {count}u) >> (i % {count}u * {}u)",
            8 * bytes
        )
    } else {
        let count = bytes / WORD;
        let words = (0..count).map(|word| format!("word{buffer}(i * {count}u + {word}u)"));
        format!("{ty}({})", Vec::from_iter(words).join(", "))
    };
    format!("fn load{buffer}_{bytes}(i: u32) -> {ty} {{ return {bits}; }}\n")
}

fn store_function(bytes: usize, writes_state: bool) -> String {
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
            " set_word(i / {count}u, bits << shift, {mask}u << shift);"
        );
    } else if bytes == WORD {
        body += " set_word(i, bits, ~0u);";
    } else {
        let count = bytes / WORD;
        for word in 0..count {
            _ = write!(
                body,
                " set_word(i * {count}u + {word}u, bits[{word}], ~0u);"
            );
        }
    }
    let ty = bits_type(bytes);
    format!("fn store_{bytes}(i: u32, bits: {ty}) {{ {body} }}\n")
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
    fn constants_are_hidden_from_the_driver() {
        assert!(source(&matmul(8), &[1; 3], 1 << 20, false).contains(OPAQUE));
    }

    #[test]
    fn a_matmul_needs_the_fault_record_only_to_write_state() {
        assert!(!uses_fault(&matmul(8), false));
        assert!(uses_fault(&matmul(8), true));
    }
}
