//! Errors that shaders find in their data. A shader cannot abort, so the first fault is recorded,
//! and read back after the run.

use schwann_ir::EvalError;
use schwann_plan::Segment;

/// The bytes of a fault record: the number of faults, and then the first one's step and kind, an
/// index as two words, and a size.
pub const LEN: usize = 32;

#[derive(Clone, Copy)]
pub(crate) enum Kind {
    IndexOutOfRange,
    DivisionByZero,
    BadOffsets,
    NoRoom,
}

impl Kind {
    pub const ALL: [Self; 4] = [
        Self::IndexOutOfRange,
        Self::DivisionByZero,
        Self::BadOffsets,
        Self::NoRoom,
    ];

    /// The name of the WGSL constant.
    pub fn name(self) -> &'static str {
        match self {
            Self::IndexOutOfRange => "INDEX_OUT_OF_RANGE",
            Self::DivisionByZero => "DIVISION_BY_ZERO",
            Self::BadOffsets => "BAD_OFFSETS",
            Self::NoRoom => "NO_ROOM",
        }
    }
}

/// Fails if `record` holds a fault of `segment`.
pub fn check(record: &[u8], segment: &Segment) -> Result<(), EvalError> {
    let [count, step, kind, low, high, size] =
        std::array::from_fn(|word| u32::from_le_bytes(record.as_chunks().0[word]));
    let error = match Kind::ALL[kind as usize] {
        _ if count == 0 => return Ok(()),
        Kind::IndexOutOfRange => EvalError::IndexOutOfRange {
            index: i64::from(high) << 32 | i64::from(low),
            size: size as usize,
        },
        Kind::DivisionByZero => EvalError::DivisionByZero,
        Kind::BadOffsets => EvalError::WrongValue(
            "sequence offsets must ascend from 0 to the number of tokens".into(),
        ),
        Kind::NoRoom => {
            EvalError::WrongValue(format!("the page table has no room for {size} keys"))
        }
    };
    let origin = segment.steps[step as usize].origins.first();
    Err(error.at(&origin.cloned().unwrap_or_default()))
}
