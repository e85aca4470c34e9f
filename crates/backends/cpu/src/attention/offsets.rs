//! The tables that say where each packed sequence starts.

use schwann_ir::EvalError;

use crate::Layout;

/// Reads a table of offsets, which is an input and could point anywhere. It has to ascend from 0,
/// to `total` if that is given.
///
/// # Safety
/// `start` must be the first element of an `int64` vector with this `layout`.
pub(super) unsafe fn read_offsets(
    start: *const u8,
    layout: &Layout,
    total: Option<usize>,
) -> Result<Vec<usize>, EvalError> {
    let wrong = || {
        EvalError::WrongValue("sequence offsets must ascend from 0 to the number of tokens".into())
    };
    let mut offsets = Vec::with_capacity(layout.shape[0]);
    for index in 0..layout.shape[0] {
        let entry = start.wrapping_offset(index as isize * layout.strides[0]);
        // SAFETY: the index is within the vector.
        let offset = unsafe { entry.cast::<i64>().read_unaligned() };
        offsets.push(usize::try_from(offset).map_err(|_| wrong())?);
    }
    let ends_right = total.is_none() || offsets.last() == total.as_ref();
    if offsets.first() == Some(&0) && ends_right && offsets.is_sorted() {
        Ok(offsets)
    } else {
        Err(wrong())
    }
}
