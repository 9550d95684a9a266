//! 16 bytes of a row. The kernels take their tensors as words, so that elements stay packed in registers until they are used.

use mosaic::DType;
use mosaic::dsl::flow;
use mosaic::prelude::*;

pub(super) type Words<const N: usize> = Tensor<u32, N, Aligned>;
pub(super) type Piece = [Val<u32>; PIECE_WORDS];
pub(super) const PIECE_WORDS: usize = 4;
/// A piece of 16-bit floats, widened.
pub(super) type Floats = [Val<f32>; 2 * PIECE_WORDS];

/// These are the tests of an access's own checks, which the compiler therefore drops.
fn is_inside<const N: usize>(tensor: &Words<N>, at: [Val<usize>; N]) -> Val<bool> {
    let ends_inside = (at[N - 1] + PIECE_WORDS).le(tensor.dim(N - 1));
    (0..N).fold(ends_inside, |all, axis| all & at[axis].lt(tensor.dim(axis)))
}

/// Zeros, unless it is wanted and lies in the tensor.
pub(super) fn load<const N: usize>(from: &Words<N>, at: [Val<usize>; N], is_wanted: Val<bool>) -> Piece {
    flow::branch(is_wanted & is_inside(from, at), || from.load_vector(at), || [val(0u32); PIECE_WORDS])
}

pub(super) fn store<const N: usize>(to: &mut Words<N>, at: [Val<usize>; N], is_wanted: Val<bool>, piece: Piece) {
    flow::when(is_wanted & is_inside(to, at), || to.store_vector(at, piece));
}

pub(super) fn unpack<T: Float>(piece: Piece) -> Floats {
    std::array::from_fn(|at| match (T::DTYPE, piece[at / 2]) {
        (DType::BF16, word) => Val::from_bits(if at % 2 == 0 { word << 16u32 } else { word & 0xffff_0000u32 }),
        (_, word) => Val::<f16>::from_bits((word >> (16 * (at as u32 % 2))).cast::<u16>()).cast(),
    })
}

pub(super) fn pack<T: Float>(floats: Floats) -> Piece {
    let bits = floats.map(|float| float.cast::<T>().to_bits().cast::<u32>());
    std::array::from_fn(|at| bits[2 * at] | (bits[2 * at + 1] << 16u32))
}

/// `sum + a · b`
pub(super) fn add_products(sum: Val<f32>, a: Floats, b: Floats) -> Val<f32> {
    a.into_iter().zip(b).fold(sum, |sum, (a, b)| a.mul_add(b, sum))
}
