//! A kernel's CUDA C: a shader that has been printed, and any hand-written code that calls it.
//!
//! All of it is one struct, `Kernel`, which a launch passes by value. Its fields are the address of
//! the fault record, those of the shader's buffers, and the shader's uniforms.

use std::collections::{HashMap, HashSet};
use std::fmt::Write;
use std::sync::Arc;

use parking_lot::Mutex;
use schwann_gpu::shaders::{Load, Shader, Writer, bits_type};
use schwann_ir::DType;
use schwann_plan::View;

use super::printer::print;
use crate::nvidia::KernelSource;

/// The shaders' functions that `cu/wgsl.cu` and the kernel's struct define, besides loads and
/// stores.
const NATIVE: [&str; 5] = [
    "fail",
    "from_float16",
    "to_float16",
    "to_bfloat16",
    "quotient",
];

/// A kernel that has not been compiled yet.
pub(crate) struct Kernel {
    pub shader: Shader,
    /// Whether the kernel writes state that outlasts the run, which it leaves alone after a fault.
    pub writes_state: bool,
    pub hand_written: Option<HandWritten>,
}

/// The CUDA C of a kernel that is not printed from WGSL. It calls the shader's functions and
/// constants as members of the kernel's struct.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(crate) struct HandWritten {
    /// Files of `cu`, whose function templates take the kernel's struct.
    pub files: Vec<&'static str>,
    /// The statement that does the work of `block` and `thread`, such as
    /// `matvec(*this, block, thread);`.
    pub call: String,
    /// More members of the kernel's struct.
    pub members: String,
    /// The dynamic shared memory of a block.
    pub shared_bytes: usize,
    /// The blocks that should fit a multiprocessor, which limits their registers. 0 for no limit.
    pub resident_blocks: usize,
    /// Whether `call` itself waits for the earlier kernels, after it has begun to read constants.
    pub waits: bool,
}

impl HandWritten {
    /// Defines the type `Half`, for elements of `dtype`.
    pub fn half_type(&mut self, dtype: DType) {
        let name = if dtype == DType::F16 { "Fp16" } else { "Bf16" };
        _ = writeln!(self.members, "typedef {name} Half;");
    }

    /// Defines `{name}_address(i0, i1, ..)`, a `u8*` to an element of `view`. Each index counts
    /// through as many axes as its entry of `axes` says, and any further axes are at 0.
    pub fn address(&mut self, writer: &mut Writer, name: &str, view: &View, axes: &[usize]) {
        writer.locator(&format!("{name}_index"), view, axes);
        let buffer = writer.bind(view.buffer);
        let size = view.dtype.size();
        _ = writeln!(
            self.members,
            "template <class... I> DEVICE u8* {name}_address(I... i) const \
             {{ return buffers[{buffer}] + (u64){name}_index(i...) * {size}; }}"
        );
    }
}

/// The text of each kernel that has been printed, since the layers of a model repeat theirs.
#[derive(Default)]
pub(crate) struct Texts(Mutex<HashMap<TextKey, Arc<Text>>>);

/// The definition of a kernel's struct.
struct Text {
    code: String,
    may_fail: bool,
}

#[derive(PartialEq, Eq, Hash)]
struct TextKey {
    code: String,
    buffers: usize,
    writes_state: bool,
    hand_written: Option<HandWritten>,
}

impl Texts {
    /// The source of one launch of `kernels`, which have as many threads. The blocks of each follow
    /// those of the one before, and its struct follows that one's in the argument.
    pub fn source(&self, kernels: &[&Kernel]) -> KernelSource {
        let first = kernels[0];
        let hand_written = first.hand_written.clone().unwrap_or_default();
        let mut text = [include_str!("cu/primitives.cu"), include_str!("cu/wgsl.cu")].concat();
        text.extend(hand_written.files);

        let mut fields = String::new();
        let mut body = String::from("let_next_kernel_start();\n");
        if !hand_written.waits {
            body += "wait_for_earlier_kernels();\n";
        }
        body += "u32 block = blockIdx.x;\n";
        for (index, kernel) in kernels.iter().enumerate() {
            _ = writeln!(
                text,
                "namespace part{index} {{\n{}}}",
                self.text(kernel).code
            );
            _ = writeln!(fields, "part{index}::Kernel kernel{index};");
            let work = format!("parts.kernel{index}.work(block, threadIdx.x);");
            if index + 1 == kernels.len() {
                body += &work;
            } else {
                let blocks = format!("parts.kernel{index}.uniforms.v[0].v[1]");
                _ = writeln!(body, "if (block < {blocks}) {{ {work} return; }}");
                _ = writeln!(body, "block -= {blocks};");
            }
        }

        let names = kernels.iter().map(|kernel| kernel.shader.name.as_str());
        let name = Vec::from_iter(names).join("_and_");
        let entry = "schwann_".to_owned() + &name.replace(|own: char| !own.is_alphanumeric(), "_");
        let mut bounds = first.shader.threads.to_string();
        if hand_written.resident_blocks > 0 {
            _ = write!(bounds, ", {}", hand_written.resident_blocks);
        } else if first.hand_written.is_none() && !first.shader.multiply_adds.is(0) {
            // Otherwise the compiler spills a few registers to fit one more block.
            bounds += ", 1";
        }
        _ = writeln!(
            text,
            "struct Parts {{\n{fields}}};\n\
             extern \"C\" __global__ void __launch_bounds__({bounds}) \
             {entry}(const __grid_constant__ Parts parts) {{\n{body}\n}}"
        );
        KernelSource {
            entry,
            text,
            shared_bytes: hand_written.shared_bytes as u32,
        }
    }

    /// Whether `kernel` checks its data, and may record a fault.
    pub fn may_fail(&self, kernel: &Kernel) -> bool {
        self.text(kernel).may_fail
    }

    fn text(&self, kernel: &Kernel) -> Arc<Text> {
        let key = TextKey {
            code: kernel.shader.own_code().into(),
            buffers: kernel.shader.buffers.len(),
            writes_state: kernel.writes_state,
            hand_written: kernel.hand_written.clone(),
        };
        let mut known = self.0.lock();
        let text = known.entry(key).or_insert_with(|| kernel.text().into());
        text.clone()
    }
}

impl Kernel {
    fn text(&self) -> Text {
        let shader = &self.shader;
        // naga needs the native functions declared, and their bodies are not printed.
        let mut wgsl = shader.source() + "fn fail(kind: u32, index: vec2u, size: u32) {}\n";
        let mut members = String::from(
            "DEVICE void fail(u32 kind, Array<u32, 2> index, u32 size) const \
             { record_fault(fault, uniforms.v[0].v[0], kind, index, size); }\n",
        );
        let mut accessors = Vec::new();
        for &Load { buffer, bytes } in &shader.loads {
            let name = format!("load{buffer}_{bytes}");
            let ty = bits_type(bytes);
            _ = writeln!(wgsl, "fn {name}(i: u32) -> {ty} {{ return {ty}(); }}");
            _ = writeln!(
                members,
                "DEVICE Stored<{bytes}>::Value {name}(u32 i) const \
                 {{ return Stored<{bytes}>::load(buffers[{buffer}], i); }}"
            );
            accessors.push(name);
        }
        let guard = if self.writes_state {
            "if (*fault == 0) "
        } else {
            ""
        };
        for &bytes in &shader.stores {
            let name = format!("store_{bytes}");
            _ = writeln!(wgsl, "fn {name}(i: u32, bits: {}) {{}}", bits_type(bytes));
            _ = writeln!(
                members,
                "DEVICE void {name}(u32 i, Stored<{bytes}>::Value bits) const \
                 {{ {guard}Stored<{bytes}>::store(buffers[0], i, bits); }}"
            );
            accessors.push(name);
        }

        let mut roots = HashSet::new();
        if let Some(own) = &self.hand_written {
            members += &own.members;
            let call = &own.call;
            _ = writeln!(
                members,
                "DEVICE void work(u32 block, u32 thread) const {{ {call} }}"
            );
            for text in own.files.iter().copied().chain([&*own.members, call]) {
                roots.extend(text.split(|own: char| !own.is_alphanumeric() && own != '_'));
            }
        } else {
            roots.insert("work");
        }
        let is_native =
            |name: &str| NATIVE.contains(&name) || accessors.iter().any(|own| own == name);
        let printed = print(&wgsl, &roots, is_native);
        let code = format!(
            "{}struct Kernel {{\nu32* fault;\nu8* buffers[{}];\n\
             Array<Array<u32, 4>, {}> uniforms;\n{}{members}}};\n",
            printed.globals,
            shader.buffers.len(),
            shader.uniform_vectors(),
            printed.members
        );
        let may_fail = roots.contains("fail") || printed.members.contains("fail(");
        Text { code, may_fail }
    }
}
