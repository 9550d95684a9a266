//! Where the elements of a tile live: in which thread's registers, and at which address in shared memory.
//!
//! # An example
//!
//! One warp holds the 16×8 accumulator of `mma.sync` like this, each cell giving a lane:
//!
//! ```text
//!           column 0  1  2  3  4  5  6  7
//! rows 0, 8        0  0  1  1  2  2  3  3
//! rows 1, 9        4  4  5  5  6  6  7  7
//! ...
//! rows 7, 15      28 28 29 29 30 30 31 31
//! ```
//!
//! Lane 1 is lane 0 moved by two columns. Lane 2 is moved by four, and lane 3 by both. Lanes 4, 8 and 16 are moved by
//! one, two and four rows. So five [`Bit`]s say it all, `lanes c2 c4 r1 r2 r4`, and what no lane bit moves along, one
//! column and eight rows, is each thread's four registers.
//!
//! ```
//! let layout = mosaic_layout::Layout::mma([16, 8], 1, 2);
//! assert_eq!(layout.to_string(), "lanes c2 c4 r1 r2 r4");
//! assert_eq!(layout.origin(7), [1, 6]);
//! assert_eq!(layout.registers(), [[0, 0], [0, 1], [8, 0], [8, 1]]);
//! ```
//!
//! # Why bits
//!
//! Every layout that the hardware asks for has this form, and so does every swizzle: an address is the exclusive-or of
//! one number for each set bit of the row and the column. Questions then need no case for each layout. An access is as
//! wide as the low column bits that are registers. A reduction shuffles over the lane bits on its axis. Lanes hit
//! different banks if their bits' addresses are linearly independent in the bank bits.
//!
//! # The maths
//!
//! A size is a power of two, its *core*, times an odd number. Within the cores, a [`Layout`] is a linear map over GF(2)
//! from the bits of (register, lane, warp) to the bits of (row, column), and a [`Swizzle`] or a [`Staging`] is one from
//! those to the bits of an address. The odd factors are whole repeats of the core. A thread holds all repeats, unless
//! the number of warps has the same odd factor and they are shared out.

mod banks;
mod layout;
mod staging;
mod swizzle;
#[cfg(test)]
mod tests;

pub use banks::{spread_over_banks, twists};
pub use layout::{Bit, Layout};
pub use staging::Staging;
pub use swizzle::Swizzle;

/// The axis along which the row number changes.
pub const ROW: usize = 0;
/// The axis along which the column number changes.
pub const COLUMN: usize = 1;
/// The bits of a lane number.
pub const LANE_BITS: usize = 5;

/// The largest power of two that divides `size`, which is not zero.
pub fn core(size: usize) -> usize {
    1 << size.trailing_zeros()
}
