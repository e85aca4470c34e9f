//! Completes a shader's source with its entry point, and with the bindings of its buffers.

use std::fmt::Write;

use schwann_gpu::shaders::{Load, Shader, bits_type};

const WORD: usize = size_of::<u32>();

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
    source += &shader.source();
    source += include_str!("wgsl/fault.wgsl");

    // Other threads have the rest of a word that is written in part.
    let has_narrow_stores = shader.stores.iter().any(|&bytes| bytes < WORD);
    let mut binding = 2;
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
