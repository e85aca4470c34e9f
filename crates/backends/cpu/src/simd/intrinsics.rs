//! What the instruction sets that are written in intrinsics share.

/// The top bit of each code of `bits` in a half of a lane.
pub(super) const fn sign_bits(bits: usize) -> i16 {
    (if bits == 4 { 0x8888_u16 } else { 0x8080 }) as i16
}

/// Wraps intrinsics that need no more than the instruction set.
macro_rules! proven {
    ($intrinsics:expr) => {{
        // SAFETY: tokens and vectors exist only after `detect` has found the instruction set.
        unsafe { $intrinsics }
    }};
}
pub(super) use proven;

/// Defines methods that are always inlined, and whose bodies are [`proven`].
macro_rules! methods {
    ($(
        fn $name:ident($self:ident $(, $argument:ident: $ty:ty)* $(,)?) -> $result:ty $body:block
    )*) => {$(
        #[inline(always)]
        fn $name($self $(, $argument: $ty)*) -> $result {
            proven!($body)
        }
    )*};
}
pub(super) use methods;
