//! Matrix multiplication of register tiles. The compiler pipelines the loops around it.

use mosaic_dialect::Opcode;

use super::mma::Multiplies;
use super::{Storable, Tile};
use crate::Number;
use crate::ir::{self, Op};

fn start<A, B, T>(a: Tile<A>, b: Tile<B>, sums: Tile<T>) -> Op {
    Op::trusted(Opcode::Dot).operands([a.value, b.value, sums.value])
}

/// `sums + a · b`, where `a` is M×K and `b` is K×N. M and N are multiples of 8, one of them of 16, and K is a multiple of 32
/// bytes. `f32` and `f64` keep all their bits, and so run without the tensor cores.
#[track_caller]
pub fn dot<A, B: Storable, T: Number>(a: Tile<A>, b: Tile<B>, sums: Tile<T>) -> Tile<T>
where
    A: Storable + Multiplies<B, Sum = T>,
{
    Tile::made_by(start(a, b, sums), sums.shape())
}

/// [`dot`] on the tensor cores, which keep only 10 bits of each operand's fraction.
#[track_caller]
pub fn dot_tf32(a: Tile<f32>, b: Tile<f32>, sums: Tile<f32>) -> Tile<f32> {
    Tile::made_by(start(a, b, sums).attribute("precision", ir::string("tf32")), sums.shape())
}

/// The same in three passes, which keep about 21 bits.
#[track_caller]
pub fn dot_tf32x3(a: Tile<f32>, b: Tile<f32>, sums: Tile<f32>) -> Tile<f32> {
    Tile::made_by(start(a, b, sums).attribute("precision", ir::string("tf32x3")), sums.shape())
}

/// [`dot`] for one block along K of quantised operands. Each comes with its scales, which are broadcast to the result: a
/// column for `a`, a row for `b`, or one element.
#[track_caller]
pub fn dot_scaled<A, B: Storable>(a: (Tile<A>, Tile<f32>), b: (Tile<B>, Tile<f32>), sums: Tile<f32>) -> Tile<f32>
where
    A: Storable + Multiplies<B, Sum = f32>,
{
    dot(a.0, b.0, Tile::zeros(sums.shape())).mul_add(a.1 * b.1, sums)
}
