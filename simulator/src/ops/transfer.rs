//! The bytes that an asynchronous copy has yet to move.

use mosaic_abi::DType;

use super::Op;
use super::float::Format;
use crate::place::Place;

/// Combines the bits of an element in memory with those that a copy brings.
pub(super) type Combine = fn(DType, u64, u64) -> u64;

struct Piece {
    to: *mut u8,
    /// Null for a fill.
    from: *const u8,
    bytes: usize,
}

/// Its places were checked when the copy was issued, and the cluster keeps them alive.
#[derive(Default)]
pub(super) struct Transfer {
    pieces: Vec<Piece>,
    /// What a fill repeats.
    pub filler: u16,
    /// Bytes that come from no memory.
    literal: Box<[u8]>,
    pub reduction: Option<(DType, Combine)>,
}

impl Transfer {
    /// One that fills a place with these bytes.
    pub fn of(to: Place, bytes: &[u8]) -> Self {
        assert_eq!(to.bytes, bytes.len());
        let mut transfer = Self { literal: bytes.into(), ..Self::default() };
        transfer.pieces.push(Piece { to: to.host, from: transfer.literal.as_ptr(), bytes: to.bytes });
        transfer
    }

    /// Adds `bytes` bytes, from `from_offset` in one place to `to_offset` in another.
    pub fn copy(&mut self, to: Place, to_offset: usize, from: Place, from_offset: usize, bytes: usize) {
        assert!(to_offset + bytes <= to.bytes && from_offset + bytes <= from.bytes);
        self.pieces.push(Piece {
            to: to.host.wrapping_add(to_offset),
            from: from.host.wrapping_add(from_offset),
            bytes,
        });
    }

    pub fn fill(&mut self, to: Place, offset: usize, bytes: usize) {
        assert!(offset + bytes <= to.bytes);
        self.pieces.push(Piece { to: to.host.wrapping_add(offset), from: std::ptr::null(), bytes });
    }

    pub fn land(self) {
        for Piece { to, from, bytes } in self.pieces {
            // SAFETY: each piece lies inside its places.
            unsafe {
                match self.reduction {
                    _ if from.is_null() => {
                        (0..bytes).for_each(|at| to.add(at).write(self.filler.to_le_bytes()[at % 2]))
                    }
                    None => to.copy_from(from, bytes),
                    Some((dtype, combine)) => {
                        for at in (0..bytes).step_by(dtype.size()) {
                            let result =
                                combine(dtype, load(to.add(at), dtype.size()), load(from.add(at), dtype.size()));
                            to.add(at).copy_from(result.to_le_bytes().as_ptr(), dtype.size());
                        }
                    }
                }
            }
        }
    }
}

/// # Safety
/// `size` bytes, at most 8, can be read at `from`.
unsafe fn load(from: *const u8, size: usize) -> u64 {
    let mut bytes = [0; 8];
    // SAFETY: the caller's promise.
    unsafe { from.copy_to(bytes.as_mut_ptr(), size) };
    u64::from_le_bytes(bytes)
}

impl Place {
    /// The number of `size` bytes at `offset`.
    #[inline]
    pub(crate) fn load(self, offset: usize, size: usize) -> u64 {
        assert!(size <= 8 && offset + size <= self.bytes);
        // SAFETY: the place is in bounds.
        unsafe { load(self.host.add(offset), size) }
    }

    pub(crate) fn store(self, offset: usize, size: usize, value: u64) {
        assert!(size <= 8 && offset + size <= self.bytes);
        // SAFETY: the place is in bounds.
        unsafe { self.host.add(offset).copy_from(value.to_le_bytes().as_ptr(), size) };
    }
}

fn arithmetic(dtype: DType, a: u64, b: u64, float: fn(f64, f64) -> f64, int: fn(i128, i128) -> i128) -> u64 {
    let widen = |bits: u64| match dtype {
        DType::I32 => i128::from(bits as i32),
        DType::I64 => i128::from(bits as i64),
        _ => i128::from(bits),
    };
    match Format::of(dtype) {
        Some(format) => format.encode(float(format.decode(a), format.decode(b))),
        None => int(widen(a), widen(b)) as u64,
    }
}

pub(super) fn reduction(kind: &str) -> Option<Combine> {
    Some(match kind {
        "add" => |dtype, a, b| arithmetic(dtype, a, b, |a, b| a + b, |a, b| a + b),
        "min" => |dtype, a, b| arithmetic(dtype, a, b, super::float::minimum, i128::min),
        "max" => |dtype, a, b| arithmetic(dtype, a, b, super::float::maximum, i128::max),
        "inc" => |_, old, bound| if old >= bound { 0 } else { old + 1 },
        "dec" => |_, old, bound| if old == 0 || old > bound { bound } else { old - 1 },
        "and" => |_, a, b| a & b,
        "or" => |_, a, b| a | b,
        "xor" => |_, a, b| a ^ b,
        _ => return None,
    })
}

/// The type and the operation that the opcode of a PTX atomic or reduction names.
pub(super) fn ptx_reduction(op: Op<'_>) -> Option<(DType, Combine)> {
    let dtype = op.ptx_words().find_map(|word| match word.trim_end_matches("x2") {
        "f16" => Some(DType::F16),
        "bf16" => Some(DType::BF16),
        "f32" => Some(DType::F32),
        "f64" => Some(DType::F64),
        "s32" => Some(DType::I32),
        "s64" => Some(DType::I64),
        "u32" | "b32" => Some(DType::U32),
        "u64" | "b64" => Some(DType::U64),
        _ => None,
    });
    dtype.zip(op.ptx_words().find_map(reduction))
}
