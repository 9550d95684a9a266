//! Copies and fills of any views, as steps of a plan. A copy engine would need a call for each row of most.

use std::cmp::Reverse;

use mosaic_runtime::{AsView, AsViewMut};

use super::error::invalid;
use super::{Operand, Plan, Result, for_type};
use crate::prelude::*;
use crate::{DType, Element};

/// The axes that a kernel takes.
const RANK: usize = 4;
const THREADS: usize = 256;

/// The index of the element that this thread has, in row-major order. Past the end, its first part is too large.
#[device]
fn own_index<T: Int>(to: &Tensor<T, RANK>) -> (usize, usize, usize, usize) {
    let index = thread::global_index();
    let rows = index / to.dim(3);
    let planes = rows / to.dim(2);
    (planes / to.dim(1), planes % to.dim(1), rows % to.dim(2), index % to.dim(3))
}

#[kernel(threads = THREADS)]
fn copy_view<T: Int>(from: &Tensor<T, RANK>, to: &mut Tensor<T, RANK>) {
    let index = own_index(to);
    if index.0 < to.dim(0) {
        to[index] = from[index];
    }
}

#[kernel(threads = THREADS)]
fn fill_view<T: Int>(bits: u64, to: &mut Tensor<T, RANK>) {
    let index = own_index(to);
    if index.0 < to.dim(0) {
        to[index] = bits as T;
    }
}

/// An axis of two tensors: its size, and their strides.
type Axis = (usize, [isize; 2]);

/// Calls `launch` for parts of two tensors of one shape. The parts have [`RANK`] axes, and hold integers.
fn for_each_part(
    tensors: [&Operand<'_>; 2],
    mut launch: impl FnMut([Operand<'_>; 2], Grid) -> Result<()>,
) -> Result<()> {
    let (shape, size) = (tensors[0].shape(), tensors[0].dtype().size());
    if shape.contains(&0) {
        return Ok(());
    }
    let mut sorted: Vec<Axis> = (0..shape.len()).map(|at| (shape[at], tensors.map(|it| it.strides()[at]))).collect();
    sorted.sort_by_key(|(_, strides)| Reverse(strides[0].unsigned_abs()));
    let mut axes: Vec<Axis> = vec![(1, [0; 2]); RANK];
    for (count, strides) in sorted.into_iter().filter(|axis| axis.0 > 1) {
        match axes.last_mut() {
            Some(outer) if outer.1 == strides.map(|it| it * count as isize) => *outer = (outer.0 * count, strides),
            _ => axes.push((count, strides)),
        }
    }
    let (outer, inner) = axes.split_at(axes.len() - RANK);
    let dtype = [DType::I8, DType::I16, DType::I32, DType::I64][size.ilog2() as usize];
    let shape: Vec<_> = inner.iter().map(|axis| axis.0).collect();
    for part in 0..outer.iter().map(|axis| axis.0).product() {
        let part_of = |side: usize| {
            let step = |(rest, offset): (usize, isize), axis: &Axis| {
                (rest / axis.0, offset + (rest % axis.0) as isize * axis.1[side])
            };
            let offset = outer.iter().fold((part, 0), step).1 * size as isize;
            let strides: Vec<_> = inner.iter().map(|axis| axis.1[side]).collect();
            // SAFETY: these are its own axes, in another order.
            unsafe { tensors[side].part(offset as i64, dtype, &shape, &strides) }
        };
        launch([0, 1].map(part_of), Grid::covering(shape.iter().product::<usize>(), THREADS))?;
    }
    Ok(())
}

impl Plan<'_> {
    /// Adds a copy between views of one shape, with any strides. It takes an element at a time.
    pub fn copy<T: Element, const N: usize>(
        &self,
        to: &mut impl AsViewMut<T, N>,
        from: &impl AsView<T, N>,
    ) -> Result<()> {
        self.copy_operand(&to.as_view_mut().into(), &from.as_view().into())
    }

    /// The same, where the type and the rank are values.
    pub fn copy_operand(&self, to: &Operand<'_>, from: &Operand<'_>) -> Result<()> {
        if (to.shape(), to.dtype().signless()) != (from.shape(), from.dtype().signless()) {
            let [to, from] = [to, from].map(|it| format!("{}{:?}", it.dtype(), it.shape()));
            return Err(invalid(format!("{}: cannot copy {from} into {to}", self.check().0)));
        }
        for_each_part([to, from], |[to, from], grid| {
            for_type!(to.dtype(), T in [u8, u16, u32, u64] => {
                self.launch(|()| copy_view::<T>(), (), grid, (from.view::<T, RANK>()?, to.view_mut::<T, RANK>()?))
            })
        })
    }

    /// Adds a fill of a view with any strides.
    pub fn fill<T: Element, const N: usize>(&self, to: &mut impl AsViewMut<T, N>, value: T) -> Result<()> {
        let (to, bits) = (Operand::from(to.as_view_mut()), mosaic_runtime::Scalar::from(value).bits());
        for_each_part([&to, &to], |[to, _], grid| {
            for_type!(to.dtype(), U in [u8, u16, u32, u64] => {
                self.launch(|()| fill_view::<U>(), (), grid, (bits, to.view_mut::<U, RANK>()?))
            })
        })
    }
}
