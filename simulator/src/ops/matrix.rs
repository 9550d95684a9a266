//! `ldmatrix`, `stmatrix` and `movmatrix`, and the arithmetic that the tensor-core instructions share.

use super::float::Format;
use super::warp::whole;
use super::{Op, Run};
use crate::place::Access;

/// The row and the byte there of each part of a lane's register, from the lane, the register within its matrix, and the part.
type Source = fn(usize, usize, usize) -> (usize, usize);

pub(super) fn model(op: Op<'_>) -> Option<Run> {
    let (loads, count) = match op.name() {
        "nvvm.ldmatrix" => (true, op.0.results),
        "nvvm.stmatrix" => (false, op.0.types.len().checked_sub(1)?),
        "sim.movmatrix" => return transpose(),
        _ => return None,
    };
    // With the registers that a matrix takes, and the bytes of a part.
    let (source, registers, size): (Source, usize, usize) = match (op.shape()?, op.case("eltType"), op.case("layout")) {
        ([8, 8], "b16", "col") => (|lane, _, part| (lane % 4 * 2 + part, lane / 4 * 2), 1, 2),
        ([8, 8], "b16", _) => (|lane, _, part| (lane / 4, lane % 4 * 4 + 2 * part), 1, 2),
        ([16, 16], "b8", "col") => (|lane, register, part| (lane % 4 * 4 + part, lane / 4 + 8 * register), 2, 1),
        ([16, 8], "b8", "col") => (|lane, _, part| (lane % 4 * 2 + part % 2, lane / 4 + part / 2 * 8), 1, 1),
        _ => return None,
    };
    if count > 4 || !count.is_multiple_of(registers) {
        return None;
    }
    // Several warps may hold the same tile, and all store it.
    let store = Access { may_repeat: true, ..Access::write(op.space(0), 16) };
    let access = if loads { Access::read(op.space(0), 16) } else { store };
    whole(move |cluster, calls| {
        // Each of the first lanes gives the address of one row.
        let mut rows = Vec::with_capacity(32);
        for call in &calls[..8 * count] {
            let place = cluster.touch(cluster.actor(call.thread, call.site), access, call.get(0), 16)?;
            cluster.count_pattern(call.thread, call.site, place);
            rows.push(place);
        }
        for (lane, call) in calls.iter().enumerate() {
            for register in 0..count {
                let parts = (0..4 / size).map(|part| {
                    let (row, at) = source(lane, register % registers, part);
                    (rows[8 * (register - register % registers) + row], at, 8 * size * part)
                });
                if loads {
                    call.set(register, parts.map(|(row, at, shift)| row.load(at, size) << shift).sum::<u64>());
                } else {
                    parts.for_each(|(row, at, shift)| row.store(at, size, call.get(1 + register) >> shift));
                }
            }
        }
        // The warp makes these accesses as one, so each lane is ordered after all of them.
        cluster.synchronize(calls.iter().map(|call| call.thread));
        Ok(())
    })
}

fn transpose() -> Option<Run> {
    whole(|_, calls| {
        let element = |row: usize, column: usize| calls[4 * row + column / 2].u32(0) >> (column % 2 * 16) & 0xffff;
        for (lane, call) in calls.iter().enumerate() {
            call.set(0, element(lane % 4 * 2, lane / 4) | element(lane % 4 * 2 + 1, lane / 4) << 16);
        }
        Ok(())
    })
}

/// The type of a matrix's elements. An `f64` holds every value of each, and every sum of their products that is exact
/// on the GPU.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Element {
    Float(Format),
    /// An `f32` whose low 13 bits are ignored.
    Tf32,
    /// A float of 6 or 4 bits in a byte: at the bottom, or in the middle.
    Padded(Format),
    Signed(u32),
    Unsigned(u32),
}

impl Element {
    pub fn named(name: &str) -> Option<Self> {
        Some(match name {
            "tf32" => Self::Tf32,
            "s32" | "i32" => Self::Signed(32),
            "s8" => Self::Signed(8),
            "s4" => Self::Signed(4),
            "u8" => Self::Unsigned(8),
            "u4" => Self::Unsigned(4),
            "b1" => Self::Unsigned(1),
            _ => Self::Float(Format::named(name)?),
        })
    }

    pub fn bits(self) -> usize {
        match self {
            Self::Float(format) => format.bits() as usize,
            Self::Tf32 => 32,
            Self::Padded(_) => 8,
            Self::Signed(bits) | Self::Unsigned(bits) => bits as usize,
        }
    }

    /// How many of them a register holds.
    pub fn packed(self) -> usize {
        (32 / self.bits()).max(1)
    }

    /// The `index`th element of a word.
    #[inline]
    pub fn unpack(self, word: u64, index: usize) -> f64 {
        let bits = word >> (index * self.bits());
        match self {
            Self::Float(format) => format.decode(bits),
            Self::Padded(format) => format.decode(bits >> (6 - format.bits())),
            Self::Tf32 => Format::F32.decode(bits & !0x1fff),
            Self::Signed(width) => ((bits as i64) << (64 - width) >> (64 - width)) as f64,
            Self::Unsigned(width) => (bits & ((1 << width) - 1)) as f64,
        }
    }

    /// The register that holds the first `packed()` of `values`. Integers wrap, unless they are to saturate.
    #[inline]
    pub fn pack(self, saturates: bool, value: impl Fn(usize) -> f64) -> u64 {
        let encode = |value: f64| match self {
            Self::Float(format) => format.encode(value),
            _ if saturates => (value as i32 as u32).into(),
            _ => (value as i64 as u32).into(),
        };
        (0..self.packed()).map(|index| encode(value(index)) << (index * self.bits())).sum()
    }
}

/// Row-major.
#[derive(Clone)]
pub(super) struct Matrix {
    pub columns: usize,
    pub values: Vec<f64>,
}

impl Matrix {
    pub fn new(rows: usize, columns: usize) -> Self {
        Self { columns, values: vec![0.0; rows * columns] }
    }

    #[inline]
    pub fn at(&mut self, (row, column): (usize, usize)) -> &mut f64 {
        &mut self.values[row * self.columns + column]
    }

    #[inline]
    pub fn get(&self, (row, column): (usize, usize)) -> f64 {
        self.values[row * self.columns + column]
    }

    /// Multiplies each element by what `factor` gives for its row and column.
    pub fn scale(&mut self, factor: impl Fn(usize, usize) -> f64) {
        self.values
            .iter_mut()
            .enumerate()
            .for_each(|(at, value)| *value *= factor(at / self.columns, at % self.columns));
    }

    /// Adds the product of `a` and `b`, in which `step` adds to a sum what two elements give.
    #[inline]
    pub fn accumulate(&mut self, a: &Self, b: &Self, step: impl Fn(f64, f64, f64) -> f64) {
        for (sums, row) in self.values.chunks_mut(self.columns).zip(a.values.chunks(a.columns)) {
            for (&left, rights) in row.iter().zip(b.values.chunks(b.columns)) {
                sums.iter_mut().zip(rights).for_each(|(sum, &right)| *sum = step(*sum, left, right));
            }
        }
    }

    pub fn add_product(&mut self, a: &Self, b: &Self, of: Element) {
        match of {
            Element::Float(Format::F64) => self.accumulate(a, b, |sum, a, b| libm::fma(a, b, sum)),
            _ => self.accumulate(a, b, |sum, a, b| sum + a * b),
        }
    }
}

/// The row and the column of the `index`th element that a lane holds of the left operand, which has `rows` rows.
pub(super) fn left_position(rows: usize, of: Element, lane: usize, index: usize) -> (usize, usize) {
    let (packed, halves) = (of.packed(), rows / 8);
    let register = index / packed;
    (lane / 4 + 8 * (register % halves), (register / halves * 4 + lane % 4) * packed + index % packed)
}

/// The same for an accumulator, whose pairs of elements go down its 16 rows and then along them.
#[inline]
pub(super) fn accumulator_position(lane: usize, index: usize) -> (usize, usize) {
    (lane / 4 + 8 * (index / 2 % 2), index / 4 * 8 + lane % 4 * 2 + index % 2)
}
