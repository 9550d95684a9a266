//! The host's mode of float arithmetic, which the instruction models count on.

use std::arch::asm;

/// Rounding to the nearest, with subnormals kept and no traps.
const IEEE_754: u32 = 0x1f80;

/// While it lives, the thread computes as IEEE 754 says. A caller such as XLA flushes subnormals, and new threads inherit that.
pub(crate) struct ExactFloats(u32);

fn set(mode: u32) {
    // SAFETY: the mode is the default one, or one that this thread has had.
    unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const mode, options(nostack, readonly)) };
}

impl ExactFloats {
    pub fn enter() -> Self {
        let mut mode = 0;
        // SAFETY: it writes four bytes.
        unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut mode, options(nostack, preserves_flags)) };
        set(IEEE_754);
        Self(mode)
    }
}

impl Drop for ExactFloats {
    fn drop(&mut self) {
        set(self.0);
    }
}
