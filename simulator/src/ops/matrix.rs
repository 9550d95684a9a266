//! `ldmatrix` and `stmatrix`, and the arithmetic that the tensor-core instructions share.

use super::float::Format;
use super::warp::whole;
use super::{Op, Run};
use crate::place::Access;

pub(super) fn model(op: Op<'_>) -> Option<Run> {
    let (loads, count) = match op.name() {
        "nvvm.ldmatrix" => (true, op.int("num")?),
        "nvvm.stmatrix" => (false, op.0.types.len().checked_sub(1)?),
        _ => return None,
    };
    if op.shape() != Some([8, 8]) || op.case("eltType") != "b16" || count > 4 {
        return None;
    }
    let transposes = op.case("layout") == "col";
    let access = if loads { Access::read(op.space(0), 16) } else { Access::write(op.space(0), 16) };
    whole(move |cluster, calls| {
        // Each of the first lanes gives the address of one row.
        let mut rows = Vec::with_capacity(32);
        for call in &calls[..8 * count] {
            let place = cluster.touch(cluster.actor(call.thread, call.site), access, call.get(0), 16)?;
            cluster.count_pattern(call.thread, call.site, place);
            rows.push(place);
        }
        for (lane, call) in calls.iter().enumerate() {
            for (matrix, rows) in rows.chunks(8).enumerate() {
                let halves = [0, 1].map(|half| match (lane / 4, lane % 4 * 2 + half) {
                    (row, column) if transposes => (rows[column], 2 * row),
                    (row, column) => (rows[row], 2 * column),
                });
                if loads {
                    call.set(matrix, halves.iter().rev().fold(0, |word, (row, at)| word << 16 | row.load(*at, 2)));
                } else {
                    (0..)
                        .zip(halves)
                        .for_each(|(half, (row, at))| row.store(at, 2, call.get(1 + matrix) >> (16 * half)));
                }
            }
        }
        // The warp makes these accesses as one, so each lane is ordered after all of them.
        cluster.synchronize(calls.iter().map(|call| call.thread));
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
