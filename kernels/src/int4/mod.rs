//! 4-bit weights: their layout, the operators that make them, and those that multiply by them.

mod config;
mod convert;
mod gemv;
mod kernel;
mod linear;
mod quantize;

use std::sync::LazyLock;

use mosaic::operator::{Check, Operator, Result};
use mosaic::prelude::*;

pub(crate) static OPERATORS: &[&LazyLock<Operator>] =
    &[&linear::LINEAR_INT4, &gemv::GEMV_INT4, &quantize::QUANTIZE_INT4, &convert::FROM_GPTQ, &convert::FROM_AWQ];

/// The weights in a word.
const PER_WORD: usize = 8;
/// The weights in four words, which are packed together.
const BUNDLE: usize = 32;

/// A row's word of this number, from the level of each column.
#[device]
fn pack_word(word: usize, #[comptime] level: impl Fn(Val<usize>) -> Val<u32>) -> u32 {
    let mut bits = 0u32;
    for nibble in 0..PER_WORD {
        bits |= level(word / 4 * BUNDLE + nibble % 4 * 8 + word % 4 * 2 + nibble / 4) << (4 * nibble);
    }
    bits
}

/// The number of columns that share a scale.
fn group_size(check: Check, [rows, length]: [usize; 2], scales: [usize; 2]) -> Result<usize> {
    match length.checked_div(scales[1]) {
        None if scales[0] == rows && length == 0 => Ok(BUNDLE),
        Some(size) if scales[0] == rows && size > 0 && size * scales[1] == length && size.is_multiple_of(BUNDLE) => {
            Ok(size)
        }
        _ => {
            let expected = format_args!("[{rows}, n], where {length} columns make n groups of a multiple of {BUNDLE}");
            Err(check.bad_shape("scales", &scales, expected))
        }
    }
}

/// The columns of a slice: a power of two that divides a group, so that they have one scale.
fn slice_width(group: usize) -> usize {
    1 << group.trailing_zeros().min(7)
}
