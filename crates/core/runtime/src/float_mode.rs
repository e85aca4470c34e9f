//! How a thread's arithmetic treats subnormal floats.
//!
//! Kernels follow IEEE 754. Only the sums of GEMMs take subnormals as zero, and only on
//! x86-64: many of its cores multiply them a hundred times slower, and real weights do hold them.
#![allow(unsafe_code)]

/// Runs `work` under the rules of IEEE 754, whatever mode the caller has chosen, and then restores
/// that mode.
pub(crate) fn with_ieee_floats<R>(work: impl FnOnce() -> R) -> R {
    let _mode = Mode::enter(register::IEEE);
    work()
}

/// Runs `work` with subnormal operands and results taken as zero, where they would be slow.
pub fn with_subnormals_flushed<R>(work: impl FnOnce() -> R) -> R {
    let _mode = Mode::enter(register::FLUSHED);
    work()
}

/// Runs `work`, and gives its result unless it met a subnormal. The result is then the same as
/// under the rules of IEEE 754 and under [`with_subnormals_flushed`].
pub fn unless_subnormal<R>(work: impl FnOnce() -> R) -> Option<R> {
    let _mode = Mode::enter(register::WATCHED);
    let result = work();
    (!register::has_met_subnormals()).then_some(result)
}

/// Restores the thread's previous mode when it is dropped.
struct Mode {
    previous: register::Bits,
}

impl Mode {
    #[inline]
    fn enter(mode: register::Bits) -> Self {
        let previous = register::read();
        register::write(mode);
        Self { previous }
    }
}

impl Drop for Mode {
    #[inline]
    fn drop(&mut self) {
        register::write(self.previous);
    }
}

/// MXCSR. Each mode masks all exceptions, clears their flags and rounds to nearest.
#[cfg(target_arch = "x86_64")]
mod register {
    use std::arch::asm;

    pub type Bits = u32;

    const FLUSH_RESULTS: Bits = 1 << 15;
    const FLUSH_OPERANDS: Bits = 1 << 6;
    const SUBNORMAL_OPERAND_FLAG: Bits = 1 << 1;
    const UNDERFLOW_FLAG: Bits = 1 << 4;

    pub const IEEE: Bits = 0x1f80;
    pub const FLUSHED: Bits = IEEE | FLUSH_RESULTS | FLUSH_OPERANDS;
    /// A subnormal result that is exact raises the underflow flag only if it is flushed.
    pub const WATCHED: Bits = IEEE | FLUSH_RESULTS;

    #[inline]
    pub fn read() -> Bits {
        let mut bits = 0;
        // SAFETY: this writes only `bits`.
        unsafe { asm!("stmxcsr [{}]", in(reg) &mut bits, options(nostack)) };
        bits
    }

    #[inline]
    pub fn write(bits: Bits) {
        // SAFETY: the bits were read from MXCSR, or are a mode that changes no result but a
        // subnormal one.
        unsafe { asm!("ldmxcsr [{}]", in(reg) &bits, options(nostack)) };
    }

    #[inline]
    pub fn has_met_subnormals() -> bool {
        read() & (SUBNORMAL_OPERAND_FLAG | UNDERFLOW_FLAG) != 0
    }
}

/// FPCR. Arm's cores compute with subnormals at full speed, so none is flushed.
#[cfg(target_arch = "aarch64")]
mod register {
    use std::arch::asm;

    pub type Bits = u64;

    pub const IEEE: Bits = 0;
    pub const FLUSHED: Bits = IEEE;
    pub const WATCHED: Bits = IEEE;

    #[inline]
    pub fn read() -> Bits {
        let bits;
        // SAFETY: this only reads FPCR.
        unsafe { asm!("mrs {}, fpcr", out(reg) bits, options(nostack)) };
        bits
    }

    #[inline]
    pub fn write(bits: Bits) {
        // A write stalls the core, and the mode is nearly always right already.
        if read() != bits {
            // SAFETY: the bits were read from FPCR, or are its default.
            unsafe { asm!("msr fpcr, {}", in(reg) bits, options(nostack)) };
        }
    }

    #[inline]
    pub fn has_met_subnormals() -> bool {
        false
    }
}

/// Other CPUs stay in the mode that they have.
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
mod register {
    pub type Bits = u8;

    pub const IEEE: Bits = 0;
    pub const FLUSHED: Bits = IEEE;
    pub const WATCHED: Bits = IEEE;

    #[inline]
    pub fn read() -> Bits {
        IEEE
    }

    #[inline]
    pub fn write(_: Bits) {}

    #[inline]
    pub fn has_met_subnormals() -> bool {
        false
    }
}
