//! Packed 4-bit weights as an operand of the tensor cores.

use mosaic_abi::DType;
use mosaic_dialect::Opcode;

use super::Tile;
use crate::Float;
use crate::ir::Op;

impl Tile<u32> {
    /// The 4-bit integers in these words, each less 8, as `f16` or `bf16`: eight columns for each word, from -8 to 7.
    ///
    /// Four adjacent words hold 32 adjacent columns. Column `8 * s + 2 * w + h` of those is in word `w`, from bit
    /// `16 * h + 4 * s`. In that order, words from a [`SharedTile`](super::SharedTile) become the first operand of an
    /// `mma` with three instructions for two elements, and with no exchange between threads.
    #[track_caller]
    pub fn unpack_int4<T: Float>(self) -> Tile<T> {
        self.unpacked(Op::trusted(Opcode::UnpackInt4))
    }

    /// The same with these zero points in the place of 8, for no more instructions. They are whole numbers from 0 to 127.
    #[track_caller]
    pub fn unpack_int4_less<T: Float>(self, zero_points: Tile<T>) -> Tile<T> {
        let base = T::lit(if T::KIND == DType::BF16 { 128.0 } else { 1024.0 });
        self.unpacked::<T>(Op::trusted(Opcode::UnpackInt4).attribute("raised", "")) - (zero_points + base)
    }

    #[track_caller]
    fn unpacked<T: Float>(self, op: Op) -> Tile<T> {
        let sizes = [self.shape().rows, self.shape().columns.saturating_mul(8)];
        Tile::made_by(op.operand(self), self.shape().scope.tile(sizes))
    }
}
