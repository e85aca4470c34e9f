//! Binds a segment to the sizes of a run: chooses each step's variant, and compiles its kernels.

use std::collections::HashMap;
use std::sync::Arc;

use schwann_gpu::shaders::Grid;
use schwann_ir::Sizes;
use schwann_plan::{Segment, Step};
use schwann_runtime::{Access, DeviceBuffer, RunError};

use super::LoadedSegment;
use super::graphs::Graphs;
use super::launch::{Call, Launch, Part};
use super::layout::Layout;
use crate::kernels::{ExtraBuffer, Kernel, Operation};
use crate::nvidia::Function;

/// All that a binding depends on.
#[derive(PartialEq)]
pub(super) struct Shape {
    pub sizes: Sizes,
    /// For each external buffer, how it reaches the card.
    routes: Vec<Route>,
    /// Whether each step is timed or inspected, and so must have launches of its own.
    is_stepwise: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum Route {
    Internal,
    Upload,
    Download,
    Resident,
}

impl Shape {
    pub fn new<'a, 'b: 'a>(
        sizes: &Sizes,
        external: impl Iterator<Item = &'a DeviceBuffer<'b>>,
        is_stepwise: bool,
    ) -> Self {
        let routes = external.map(|buffer| match buffer.access {
            Access::Internal => Route::Internal,
            Access::Upload(_) => Route::Upload,
            Access::Download(_) => Route::Download,
            Access::Resident(_) => Route::Resident,
        });
        Self {
            sizes: sizes.clone(),
            routes: routes.collect(),
            is_stepwise,
        }
    }

    pub fn has_downloads(&self) -> bool {
        self.routes.contains(&Route::Download)
    }
}

/// A segment's work at one shape.
pub(super) struct Binding {
    pub shape: Shape,
    /// They are dropped before the launches, whose plans they use.
    pub graphs: Graphs,
    pub launches: Vec<Launch>,
    pub layout: Layout,
    /// Whether some kernel checks its data.
    pub may_fail: bool,
    pub flops: u64,
}

/// Names a kernel among the variants of a segment.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct KernelId {
    pub step: usize,
    pub variant: usize,
    operation: usize,
}

/// The function for a group of kernels.
#[derive(Clone)]
pub(super) struct Compiled {
    pub function: Arc<Function>,
    pub shared_bytes: u32,
    may_fail: bool,
}

/// A launch whose kernels may not have been compiled yet.
enum Draft<'a> {
    Kernels(Vec<(KernelId, &'a Kernel, Grid)>),
    Library(KernelId, Call),
}

impl LoadedSegment {
    pub(super) fn bind(
        &self,
        segment: &Segment,
        shape: Shape,
        buffers: &[DeviceBuffer],
        functions: &mut HashMap<Vec<KernelId>, Compiled>,
    ) -> Result<Binding, RunError> {
        let sizes = &shape.sizes;
        for (buffer, declared) in buffers.iter().zip(&segment.buffers) {
            // Wider elements are addressed by the word.
            if u32::try_from(buffer.len / declared.ty.dtype.size().min(size_of::<u32>())).is_err() {
                return Err(too_large(&declared.ty));
            }
        }

        let mut drafts = Vec::new();
        let mut flops = 0_u64;
        for (index, step) in segment.steps.iter().enumerate() {
            if step
                .output()
                .shape
                .iter()
                .any(|size| size.eval(sizes) == Some(0))
            {
                continue;
            }
            let (variant, own) = self.choose(segment, index, step, sizes)?;
            flops = flops.saturating_add(self.variants[index][variant].flops(sizes));
            for draft in own {
                match (drafts.last_mut(), draft) {
                    (Some(Draft::Kernels(group)), Draft::Kernels(kernel))
                        if !shape.is_stepwise && self.can_join(group, &kernel[0]) =>
                    {
                        group.extend(kernel);
                    }
                    (_, draft) => drafts.push(draft),
                }
            }
        }
        self.compile(&drafts, functions)?;

        let mut may_fail = false;
        let mut launches = Vec::new();
        for draft in drafts {
            let (first, call) = match draft {
                Draft::Library(id, call) => (id, call),
                Draft::Kernels(group) => {
                    let compiled = functions[&ids(&group)].clone();
                    may_fail |= compiled.may_fail;
                    let (first, threads) = (group[0].0, group[0].1.shader.threads as u32);
                    let parts = group.into_iter().map(|(_, kernel, grid)| Part {
                        buffers: kernel.shader.buffers.clone(),
                        grid,
                    });
                    let parts = parts.collect();
                    (
                        first,
                        Call::Kernels {
                            compiled,
                            threads,
                            parts,
                        },
                    )
                }
            };
            launches.push(Launch {
                step: first.step,
                variant: first.variant,
                call,
            });
        }
        let layout = self.lay_out(&launches, buffers, sizes);
        Ok(Binding {
            layout: layout.ok_or(crate::nvidia::Error::OutOfMemory)?,
            shape,
            graphs: Graphs::default(),
            launches,
            may_fail,
            flops,
        })
    }

    /// The first variant of the step with this `index` that suits `sizes`, and its launches.
    fn choose(
        &self,
        segment: &Segment,
        index: usize,
        step: &Step,
        sizes: &Sizes,
    ) -> Result<(usize, Vec<Draft<'_>>), RunError> {
        'variants: for (variant, own) in self.variants[index].iter().enumerate() {
            if own.limit.as_ref().is_some_and(|limit| !limit.admits(sizes)) {
                continue;
            }
            let mut drafts = Vec::new();
            for (operation, own) in own.operations.iter().enumerate() {
                let id = KernelId {
                    step: index,
                    variant,
                    operation,
                };
                let library = |call| Draft::Library(id, call);
                let draft = match own {
                    Operation::Kernel(kernel) => {
                        let grid = kernel.shader.grid(index, sizes).filter(|_| {
                            kernel
                                .shader
                                .buffers
                                .iter()
                                .all(|&own| self.fits_32_bits(own, sizes))
                        });
                        grid.map(|grid| Draft::Kernels(vec![(id, kernel, grid)]))
                    }
                    Operation::Gemm(call) => {
                        Call::gemm(&self.gpu, segment, call, sizes)?.map(library)
                    }
                    Operation::Conv(call) => {
                        Call::conv(&self.gpu, segment, call, sizes)?.map(library)
                    }
                };
                match draft {
                    Some(draft) => drafts.push(draft),
                    None => continue 'variants,
                }
            }
            return Ok((variant, drafts));
        }
        Err(too_large(step))
    }

    /// Whether a kernel can index `buffer`, if it is scratch memory. Its elements have at least 16
    /// bits.
    fn fits_32_bits(&self, buffer: usize, sizes: &Sizes) -> bool {
        let extra = buffer.checked_sub(self.constants.len());
        match extra.map(|extra| &self.extra_buffers[extra]) {
            Some(ExtraBuffer::Scratch(len)) => len
                .eval(sizes)
                .is_some_and(|len| len / 2 <= u32::MAX.into()),
            _ => true,
        }
    }

    /// Whether `next` can run in one launch with the kernels of `group`, side by side.
    fn can_join(
        &self,
        group: &[(KernelId, &Kernel, Grid)],
        next: &(KernelId, &Kernel, Grid),
    ) -> bool {
        /// A shader has up to 16 KiB of shared memory, and a kernel may declare 48.
        const MOST_KERNELS: usize = 3;
        /// A launch costs little beside the work of more blocks.
        const MOST_BLOCKS: u32 = 1 << 12;
        let is_small = |(_, kernel, grid): &(KernelId, &Kernel, Grid)| {
            kernel.hand_written.is_none()
                && kernel.shader.multiply_adds.is(0)
                && grid.workgroups <= MOST_BLOCKS
        };
        let later = next.1;
        let is_independent = |earlier: &Kernel| {
            let (before, after) = (&earlier.shader.buffers, &later.shader.buffers);
            // State is left alone only after the faults of earlier launches.
            let guards_state =
                later.writes_state && !earlier.writes_state && self.gpu.texts.may_fail(earlier);
            !guards_state && !after.contains(&before[0]) && !before.contains(&after[0])
        };
        let fits_beside = |member: &(KernelId, &Kernel, Grid)| {
            is_small(member)
                && member.1.shader.threads == later.shader.threads
                && is_independent(member.1)
        };
        group.len() < MOST_KERNELS && is_small(next) && group.iter().all(fits_beside)
    }

    /// Adds the functions for `drafts` that are not among `functions` yet.
    fn compile(
        &self,
        drafts: &[Draft],
        functions: &mut HashMap<Vec<KernelId>, Compiled>,
    ) -> Result<(), RunError> {
        let mut missing = Vec::new();
        let mut sources = Vec::new();
        for draft in drafts {
            if let Draft::Kernels(group) = draft
                && !functions.contains_key(&ids(group))
            {
                let kernels = Vec::from_iter(group.iter().map(|&(_, kernel, _)| kernel));
                let may_fail = kernels.iter().any(|kernel| self.gpu.texts.may_fail(kernel));
                missing.push((ids(group), may_fail));
                sources.push(self.gpu.texts.source(&kernels));
            }
        }
        let loaded = self.gpu.context.functions(&sources)?;
        for (((ids, may_fail), source), function) in missing.into_iter().zip(sources).zip(loaded) {
            let compiled = Compiled {
                function,
                shared_bytes: source.shared_bytes,
                may_fail,
            };
            functions.insert(ids, compiled);
        }
        Ok(())
    }
}

fn ids(group: &[(KernelId, &Kernel, Grid)]) -> Vec<KernelId> {
    group.iter().map(|&(id, ..)| id).collect()
}

fn too_large(what: impl std::fmt::Display) -> RunError {
    RunError::Device(format!(
        "a CUDA kernel cannot count the elements of `{what}` in 32 bits; use smaller inputs"
    ))
}
