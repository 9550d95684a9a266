//! The arithmetic of an atomic, on the host address that the check of the access gave.

use std::sync::atomic::{AtomicU16, AtomicU32, AtomicU64, Ordering::Relaxed};

use mosaic_abi::DType;
use mosaic_abi::sim::SHARED_WINDOW;

use super::transfer::{self, Combine};
use super::{Op, Run, pure};

/// The operands are the host address, the value, and the generic address.
pub(super) fn model(op: Op<'_>) -> Option<Run> {
    match op.name() {
        "sim.add.f32" => update(DType::F32, transfer::reduction("add")?, 4),
        "sim.combine" => {
            let (dtype, combine) = transfer::ptx_reduction(op)?;
            update(dtype, combine, op.int("bytes").filter(|bytes| [2, 4, 8].contains(bytes))?)
        }
        _ => None,
    }
}

fn update(dtype: DType, combine: Combine, bytes: usize) -> Option<Run> {
    let mask = u64::MAX >> (64 - dtype.bits());
    pure(move |call| {
        // The PTX ISA has an `f32` addition flush subnormal inputs and results in global memory, and not in shared memory.
        let flushes = dtype == DType::F32 && call.get(2) >> 40 != SHARED_WINDOW >> 40;
        let flush =
            |bits: u64| if flushes && f32::from_bits(bits as u32).is_subnormal() { bits & 1 << 31 } else { bits };
        let new = |old: u64| -> u64 {
            let lane = |at: usize| {
                flush(combine(dtype, flush(old >> at & mask), flush(call.get(1) >> at & mask)) & mask) << at
            };
            (0..8 * bytes).step_by(dtype.bits()).map(lane).sum()
        };
        macro_rules! in_cell {
            ($cell:ty) => {{
                // SAFETY: the check has found these bytes in bounds and aligned.
                let cell = unsafe { <$cell>::from_ptr(call.get(0) as *mut _) };
                u64::from(
                    cell.fetch_update(Relaxed, Relaxed, |old| Some(new(old.into()) as _)).unwrap_or_else(|old| old),
                )
            }};
        }
        match bytes {
            2 => in_cell!(AtomicU16),
            4 => in_cell!(AtomicU32),
            _ => in_cell!(AtomicU64),
        }
    })
}
