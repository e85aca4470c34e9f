//! Writes the updates of a graph's variables into the variables' own memory.
//!
//! An update is lowered like any output. Where the old value is no longer needed by then, the new
//! one is computed straight into its variable, so a training step holds its weights once and copies
//! none.

use std::collections::{HashMap, HashSet};

use schwann_ir::{Name, Type, Value};
use schwann_plan::{Buffer, Segment, Step, Storage, View};

/// The next value of a variable.
pub(crate) struct Update {
    pub name: Name,
    /// The variable's index in [`Storage::State`].
    pub state: usize,
    pub value: Value,
    pub ty: Type,
}

/// Changes the last `segment` of a program so that it applies the `updates`. The program's
/// `outputs` stay outputs.
pub(crate) fn update_in_place(segment: &mut Segment, updates: &[Update], outputs: &[Value]) {
    let outputs: HashSet<&Value> = outputs.iter().collect();
    let pairs = buffers_of(&mut segment.buffers, updates);
    let mut schedule = Schedule::new(segment, &pairs);
    for (pair, update) in pairs.iter().zip(updates) {
        let storage = &mut segment.buffers[pair.next].storage;
        if *storage == Storage::Output(update.value) && !outputs.contains(&update.value) {
            *storage = Storage::Temporary;
        }
        if *storage != Storage::Temporary || !schedule.try_alias(pair) {
            schedule.add_copy(pair, &update.ty);
        }
    }
    segment.steps = schedule.finish();
}

/// The buffers of one update.
struct BufferPair {
    variable: usize,
    next: usize,
}

/// For each update, its buffers. Those that the segment lacks are added.
fn buffers_of(buffers: &mut Vec<Buffer>, updates: &[Update]) -> Vec<BufferPair> {
    let mut states = HashMap::new();
    let mut values = HashMap::new();
    for (index, buffer) in buffers.iter().enumerate() {
        match buffer.storage {
            Storage::State(state) => _ = states.insert(state, index),
            Storage::Input(value) | Storage::Output(value) => _ = values.insert(value, index),
            _ => {}
        }
    }
    let mut pairs = Vec::new();
    for update in updates {
        let mut add = |storage| {
            let ty = update.ty.clone();
            buffers.push(Buffer { storage, ty });
            buffers.len() - 1
        };
        pairs.push(BufferPair {
            variable: *states
                .entry(update.state)
                .or_insert_with(|| add(Storage::State(update.state))),
            next: *values
                .entry(update.value)
                .or_insert_with(|| add(Storage::Input(update.value))),
        });
    }
    pairs
}

/// Where a step goes in the new order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Position {
    /// The index of a step in the old order.
    step: usize,
    /// Whether this one comes after that step, rather than being it.
    is_after: bool,
}

impl Position {
    fn after(step: usize) -> Self {
        Self {
            step,
            is_after: true,
        }
    }
}

/// The steps of a segment, while updates are moved and added.
struct Schedule {
    steps: Vec<Step>,
    positions: Vec<Position>,
    /// For each buffer, the steps that read it and those that write it, in the old order.
    readers: Vec<Vec<usize>>,
    writers: Vec<Vec<usize>>,
    /// The buffers of all variables that are updated.
    variables: HashSet<usize>,
    /// The buffers of next values that are replaced by their variable's.
    aliases: HashMap<usize, usize>,
}

impl Schedule {
    /// Takes the steps of `segment`.
    fn new(segment: &mut Segment, pairs: &[BufferPair]) -> Self {
        let mut this = Self {
            steps: std::mem::take(&mut segment.steps),
            positions: Vec::new(),
            readers: vec![Vec::new(); segment.buffers.len()],
            writers: vec![Vec::new(); segment.buffers.len()],
            variables: pairs.iter().map(|pair| pair.variable).collect(),
            aliases: HashMap::new(),
        };
        for (index, step) in this.steps.iter().enumerate() {
            this.writers[step.output().buffer].push(index);
            for input in step.inputs() {
                this.readers[input.buffer].push(index);
            }
            this.positions.push(Position {
                step: index,
                is_after: false,
            });
        }
        this
    }

    /// Lets the next value be computed in the variable's memory, if some order allows that.
    fn try_alias(&mut self, pair: &BufferPair) -> bool {
        let Some(&writer) = self.writers[pair.next].first() else {
            return false;
        };
        let mut redirected = self.steps[writer].clone();
        redirected.operands[0].buffer = pair.variable;
        if self.aliases.contains_key(&pair.next) || redirected.overwrites_an_input() {
            return false;
        }
        let mut readers = self.readers[pair.variable].iter().copied();
        if let Some(last_reader) = readers.rfind(|&reader| reader != writer)
            && last_reader > writer
        {
            if !self.can_delay(writer, pair) {
                return false;
            }
            self.positions[writer] = Position::after(last_reader);
        }
        self.aliases.insert(pair.next, pair.variable);
        true
    }

    /// Whether `writer` alone makes the next value, no step reads that, and it reads no other
    /// variable, which might have changed by then.
    fn can_delay(&self, writer: usize, pair: &BufferPair) -> bool {
        let mut buffers = self.steps[writer].operands.iter().map(|view| view.buffer);
        self.writers[pair.next].len() == 1
            && self.readers[pair.next].is_empty()
            && buffers.all(|buffer| buffer == pair.variable || !self.variables.contains(&buffer))
    }

    /// Copies the next value into the variable, once it is written and the old one has been read.
    fn add_copy(&mut self, pair: &BufferPair, ty: &Type) {
        let last_writer = self.writers[pair.next].last();
        let written = last_writer.map(|&writer| self.positions[writer].step);
        let last_read = self.readers[pair.variable].last().copied();
        self.positions
            .push(Position::after(written.max(last_read).unwrap_or(0)));
        self.readers[pair.next].push(self.steps.len());
        self.steps.push(Step::copy(
            View::dense(pair.variable, ty.dtype, &ty.shape),
            View::dense(pair.next, ty.dtype, &ty.shape),
        ));
    }

    fn finish(mut self) -> Vec<Step> {
        for view in self.steps.iter_mut().flat_map(|step| &mut step.operands) {
            if let Some(&variable) = self.aliases.get(&view.buffer) {
                view.buffer = variable;
            }
        }
        let mut ordered: Vec<_> = self.positions.into_iter().zip(self.steps).collect();
        ordered.sort_by_key(|&(position, _)| position);
        ordered.into_iter().map(|(_, step)| step).collect()
    }
}
