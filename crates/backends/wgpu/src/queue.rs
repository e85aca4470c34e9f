//! A GPU's queue. Writes, copies and submissions take effect in the order of their calls.

use parking_lot::Mutex;

pub(crate) struct Queue {
    own: wgpu::Queue,
    pending: Mutex<Pending>,
}

/// What waits for the next submission.
#[derive(Default)]
struct Pending {
    commands: Vec<wgpu::CommandBuffer>,
    staged_bytes: usize,
}

impl Queue {
    pub fn new(own: wgpu::Queue) -> Self {
        Self {
            own,
            pending: Mutex::default(),
        }
    }

    /// Stages a write of `bytes`, which are whole words.
    pub fn write(&self, buffer: &wgpu::Buffer, offset: u64, bytes: &[u8]) {
        let mut pending = self.pending.lock();
        // wgpu puts writes at the start of the next submission, ahead of the deferred commands.
        if !pending.commands.is_empty() {
            self.own.submit(std::mem::take(&mut *pending).commands);
        }
        pending.staged_bytes += bytes.len();
        self.own.write_buffer(buffer, offset, bytes);
    }

    /// The bytes that have been written since the last submission.
    pub fn staged_bytes(&self) -> usize {
        self.pending.lock().staged_bytes
    }

    /// Leaves `commands` for the next submission. They must be valid, or that fails as a whole.
    pub fn defer(&self, commands: wgpu::CommandBuffer) {
        self.pending.lock().commands.push(commands);
    }

    pub fn submit(&self, encoder: wgpu::CommandEncoder) -> Option<wgpu::SubmissionIndex> {
        let last = encoder.finish();
        let mut pending = self.pending.lock();
        let mut commands = std::mem::take(&mut *pending).commands;
        commands.push(last);
        self.own.submit(commands)
    }

    /// The nanoseconds of one tick of a timestamp.
    pub fn timestamp_period(&self) -> f64 {
        self.own.get_timestamp_period().into()
    }
}
