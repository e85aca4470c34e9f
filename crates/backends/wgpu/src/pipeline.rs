//! Compiled shaders. Steps with the same source share one pipeline.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use schwann_gpu::shaders::Shader;
use schwann_runtime::RunError;
use wgpu::{BufferBindingType, naga};

use crate::bindings::{self, FAULT_BINDING, FIRST_BUFFER_BINDING, UNIFORMS_BINDING};
use crate::device::Gpu;

pub(crate) struct Pipeline {
    pub compute: wgpu::ComputePipeline,
    pub layout: wgpu::BindGroupLayout,
    /// Whether the layout has the fault record.
    pub uses_fault: bool,
}

/// The pipelines of a GPU, by their WGSL source.
#[derive(Default)]
pub(crate) struct Pipelines(Mutex<HashMap<String, Arc<Entry>>>);

/// Is locked while its pipeline compiles, so that only the threads that need this one wait.
type Entry = Mutex<Weak<Pipeline>>;

impl Pipelines {
    fn entry(&self, source: &str) -> Arc<Entry> {
        let mut known = self.0.lock();
        if known.len() == known.capacity() {
            known
                .retain(|_, entry| Arc::strong_count(entry) > 1 || entry.lock().strong_count() > 0);
        }
        known.entry(source.into()).or_default().clone()
    }
}

impl Pipeline {
    /// The pipeline of `shader`, whose buffer `i` has `parts[i]` bindings.
    pub fn of(
        gpu: &Gpu,
        shader: &Shader,
        parts: &[usize],
        writes_state: bool,
    ) -> Result<Arc<Self>, RunError> {
        if parts.iter().sum::<usize>() >= gpu.limits.max_storage_buffers_per_shader_stage as usize {
            let problem = format_args!(
                "cannot bind all operands of `{}` at once; use smaller inputs",
                shader.name
            );
            return Err(gpu.error(problem));
        }
        let source = bindings::source(shader, parts, gpu.part_len, writes_state);
        let entry = gpu.pipelines.entry(&source);
        let mut known = entry.lock();
        if let Some(pipeline) = known.upgrade() {
            return Ok(pipeline);
        }
        let uses_fault = bindings::uses_fault(shader, writes_state);
        let compiled = gpu.guarded(|| Ok(Self::compile(&gpu.device, &source, parts, uses_fault)));
        let pipeline = Arc::new(compiled.map_err(|error| match diagnose(&source) {
            Some(problem) => gpu.error(format_args!(
                "cannot compile the shader of `{}`, which is a bug of schwann: {problem}",
                shader.name
            )),
            None => error,
        })?);
        *known = Arc::downgrade(&pipeline);
        Ok(pipeline)
    }

    #[allow(unsafe_code)]
    fn compile(device: &wgpu::Device, source: &str, parts: &[usize], uses_fault: bool) -> Self {
        let entry = |binding, ty| wgpu::BindGroupLayoutEntry {
            binding,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer {
                ty,
                has_dynamic_offset: false,
                min_binding_size: None,
            },
            count: None,
        };
        let mut entries = vec![entry(UNIFORMS_BINDING, BufferBindingType::Uniform)];
        if uses_fault {
            entries.push(entry(
                FAULT_BINDING,
                BufferBindingType::Storage { read_only: false },
            ));
        }
        for (part, binding) in (0..parts.iter().sum::<usize>()).zip(FIRST_BUFFER_BINDING..) {
            let read_only = part >= parts[0];
            entries.push(entry(binding, BufferBindingType::Storage { read_only }));
        }
        let layout = device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
            label: None,
            entries: &entries,
        });
        let whole = wgpu::PipelineLayoutDescriptor {
            bind_group_layouts: &[Some(&layout)],
            ..Default::default()
        };

        let descriptor = wgpu::ShaderModuleDescriptor {
            label: None,
            source: wgpu::ShaderSource::Wgsl(source.into()),
        };
        let checks = wgpu::ShaderRuntimeChecks {
            force_loop_bounding: false,
            ..wgpu::ShaderRuntimeChecks::checked()
        };
        // SAFETY: every loop counts up to a size below 2^31, or halves a range. A counter in each
        // would keep drivers from unrolling it. Accesses are still checked.
        let module = unsafe { device.create_shader_module_trusted(descriptor, checks) };
        let compute = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: None,
            layout: Some(&device.create_pipeline_layout(&whole)),
            module: &module,
            entry_point: None,
            compilation_options: wgpu::PipelineCompilationOptions {
                constants: &[],
                zero_initialize_workgroup_memory: false,
            },
            cache: None,
        });
        Self {
            compute,
            layout,
            uses_fault,
        }
    }
}

/// What is wrong with `source`, with the lines in question. wgpu's own error says neither.
pub(crate) fn diagnose(source: &str) -> Option<String> {
    use naga::valid::{Capabilities, ValidationFlags, Validator};
    let module = match naga::front::wgsl::parse_str(source) {
        Ok(module) => module,
        Err(error) => return Some(error.emit_to_string(source)),
    };
    let mut validator = Validator::new(ValidationFlags::all(), Capabilities::all());
    let error = validator.validate(&module).err()?;
    Some(error.emit_to_string(source))
}

#[cfg(test)]
mod tests {
    use super::diagnose;

    #[test]
    fn a_bad_shader_is_quoted() {
        assert_eq!(diagnose("fn fine() {}"), None);
        let unparsed = diagnose("fn bad() { missing(); }").unwrap();
        assert!(unparsed.contains("fn bad() { missing(); }"), "{unparsed}");
        let invalid = diagnose("var<uniform> unbound: u32;").unwrap();
        assert!(invalid.contains("var<uniform> unbound"), "{invalid}");
    }
}
