//! Copies of a norm's weight and bias, of which one is aligned wherever a row of the matrix is.

use mosaic::operator::{Plan, Result, VECTOR_BYTES};
use mosaic::prelude::*;
use mosaic::runtime::{View, ViewMut};

const THREADS: usize = 256;

/// For rows with this [`skew`](super::skew). Each vector that is not empty becomes as many copies, evenly spaced, as 16 bytes
/// have elements. A row takes the copy of its own number, modulo that.
pub(crate) fn shifted<'a, T: Float>(
    plan: &'a Plan<'_>,
    vectors: [View<'a, T>; 2],
    skew: [usize; 2],
) -> Result<[View<'a, T>; 2]> {
    let (copies, [first, step]) = (VECTOR_BYTES / size_of::<T>(), skew.map(|bytes| bytes / size_of::<T>()));
    let room = |vector: View<'a, T>| -> Result<ViewMut<'a, T>> {
        // It ends with a whole vector.
        let end = (first + copies * (vector.len().next_multiple_of(copies) + step)).next_multiple_of(copies);
        if vector.is_empty() { plan.scratch([0]) } else { Ok(plan.scratch([end])?.slice(0, first..)?) }
    };
    let mut all = [room(vectors[0])?, room(vectors[1])?];
    let grid = plan.early(Grid::covering(vectors[0].len().max(vectors[1].len()), THREADS));
    plan.launch(repeat_vectors::<T>, (), grid, (vectors, all.each_mut()))?;
    Ok(all.map(ViewMut::into_shared))
}

#[kernel(threads = THREADS)]
fn repeat_vectors<T: Float>(#[comptime] (): (), vectors: [&Tensor<T, 1>; 2], all: [&mut Tensor<T, 1>; 2]) {
    let (copies, index) = (VECTOR_BYTES / size_of::<T>(), thread::global_index());
    grid::wait_for_previous();
    grid::start_next();
    for (from, to) in vectors.into_iter().zip(all) {
        if index < from.len() {
            let (value, pitch) = (from[index], to.len() / copies);
            for copy in 0..copies {
                to[index + copy * pitch] = value;
            }
        }
    }
}
