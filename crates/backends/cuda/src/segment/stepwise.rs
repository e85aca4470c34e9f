//! Runs in which each step is timed or inspected.

use std::time::{Duration, Instant};

use schwann_plan::Segment;
use schwann_runtime::{DeviceBuffer, Dispatch, RunError, RunHooks};

use super::LoadedSegment;
use super::binding::Binding;
use super::graphs::Work;
use super::launch::Addresses;
use crate::nvidia::Event;
use crate::queue::Queue;

impl LoadedSegment {
    /// Adds the work of `binding` to the stream, and reports each step to the `hooks`.
    pub(super) fn run_stepwise(
        &self,
        queue: &mut Queue,
        segment: &Segment,
        binding: &Binding,
        addresses: &Addresses,
        buffers: &[DeviceBuffer],
        hooks: &mut RunHooks,
    ) -> Result<(), RunError> {
        let work = Work {
            gpu: &self.gpu,
            launches: &binding.launches,
            layout: &binding.layout,
            addresses,
        };
        let steps: Vec<_> = binding.launches.chunk_by(|a, b| a.step == b.step).collect();
        let events = (0..=steps.len()).map(|_| Event::new(&self.gpu.context, true));
        let events = events.collect::<Result<Vec<_>, _>>()?;

        // SAFETY: here and below, the addresses are those of the binding's buffers.
        unsafe { work.begin(queue) }?;
        queue.wait(&hooks.cancellation)?;
        let start = Instant::now();
        queue.stream.record(&events[0])?;
        for (launches, end) in steps.iter().zip(&events[1..]) {
            // SAFETY: as above.
            unsafe { work.launch(queue, launches) }?;
            queue.stream.record(end)?;
            if let Some(inspect) = hooks.inspect {
                hooks.cancellation.check()?;
                let step = launches[0].step;
                let buffer = segment.steps[step].output().buffer;
                let mut written = vec![0; buffers[buffer].len];
                let from = addresses.of(binding.layout.places[buffer]);
                // SAFETY: as above.
                unsafe { queue.staging.download(&queue.stream, from, &mut written) }?;
                inspect(step, &written)?;
            }
        }
        // SAFETY: as above.
        unsafe { work.end(queue) }?;
        queue.wait(&hooks.cancellation)?;

        let Some(dispatches) = &mut hooks.times else {
            return Ok(());
        };
        let mut time = start..start;
        for (launches, end) in steps.iter().zip(&events[1..]) {
            time = time.end..start + Duration::from_secs_f64(end.seconds_since(&events[0])?);
            let step = launches[0].step;
            let variant = &self.variants[step][launches[0].variant];
            dispatches.push(Dispatch {
                step,
                kernel: variant.name.clone(),
                flops: variant.flops(&binding.shape.sizes),
                time: time.clone(),
            });
        }
        Ok(())
    }
}
