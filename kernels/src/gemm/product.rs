//! The launches of one product.

use std::hash::Hash;

use mosaic::dsl::mma::Multiplies;
use mosaic::dsl::{DynParams, DynType, Param};
use mosaic::operator::{Plan, PlannedKernel, VECTOR_BYTES, is_copyable};
use mosaic::prelude::*;
use mosaic::runtime::{AsViewMut, View, ViewMut};
use mosaic::{Argument, ErrorKind};

use super::config::{LINE_BYTES, Mode};
use super::epilogue::{Finish, Place};
use super::helpers::{SUMMED, add_splits};
use super::input::Input;
use super::kernel::gemm;
use super::main_loop::Matrices;
use super::plan::{Plan as Choice, Problem};
use crate::{GemmElement, Real, Result};

/// The most that M, N, K or the batch may be. TMA's coordinates have 32 bits.
pub(super) const MOST: usize = 1 << 30;
/// An epilogue that needs shared memory gets it in these steps, up to this many.
const SPARE_BYTES: usize = 32 << 10;
const MOST_SPARE_STEPS: usize = 3;

/// A grid for a kernel of one warpgroup that works through this many tiles.
pub(super) fn grid_for_tiles(plan: &Plan<'_>, tiles: usize) -> Grid {
    plan.early(Grid::new(tiles.min(16 * plan.multiprocessors()), warpgroup::SIZE))
}

fn unchanged(sums: Tile<f32>, _: Place, (): &()) -> Tile<f32> {
    sums
}

/// A kind of product.
pub(super) struct Product<'a, K, P: Param + 'static> {
    pub plan: &'a Plan<'a>,
    /// Tells `finish` from the other epilogues with these parameters that the plan's operator has.
    pub key: K,
    pub finish: &'a Finish<P>,
    /// What [`DynParams`] among `P` stand for.
    pub types: &'a [DynType],
    pub mode: Mode,
}

/// The key of a product that has no epilogue.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Plain;

impl<'a> Product<'a, Plain, ()> {
    pub fn plain(plan: &'a Plan<'a>) -> Self {
        Self { plan, key: Plain, finish: &unchanged, types: &[], mode: Mode::default() }
    }
}

impl<'a, K: Copy + Eq + Hash + Send + Sync + 'static, P: Param + 'static> Product<'a, K, P> {
    /// `a` and `b` each have one matrix, or as many as `c`.
    pub fn multiply<A: GemmElement + Multiplies<B, Sum = f32>, B: GemmElement + Multiplies<A, Sum = f32>, O: Real>(
        &self,
        a: View<'_, A, 3>,
        b: View<'_, B, 3>,
        c: ViewMut<'_, O, 3>,
        extras: impl Argument<P>,
    ) -> Result<()> {
        let (plan, shape) = (self.plan, c.shape());
        let depth = check_shapes(plan, [a.shape(), b.shape(), shape])?;
        if shape.contains(&0) {
            return Ok(());
        }
        let (a, b) = (Input::new(a)?, Input::new(b.permute([0, 2, 1])?)?);
        let mut problem = Problem {
            arch: plan.arch(),
            multiprocessors: plan.multiprocessors(),
            shape,
            depth,
            sizes: [size_of::<A>(), size_of::<O>()],
            is_k_major: [a.is_k_major(), b.is_k_major()],
            stores_lines: is_copyable(&c) && (shape[2] * size_of::<O>()).is_multiple_of(VECTOR_BYTES),
            has_extras: size_of::<P>() > 0,
            spare_bytes: 0,
            mode: self.mode,
        };

        let choice = problem.plan();
        let (a, b) = (a.prepare(plan)?, b.prepare(plan)?);
        if choice.splits > 1 {
            let [batch, m, n] = shape;
            let add = plan.kernel_by_key(self.key, || self.traced(|| add_splits::<O, P>(self.finish)))?;
            let scratch = plan.scratch([batch * choice.splits, m, n.next_multiple_of(LINE_BYTES / 4)])?;
            let mut parts = scratch.slice(2, ..n.next_multiple_of(VECTOR_BYTES / 4))?;
            Product::plain(plan).load::<A, B, f32>(choice)?.launch((a, b), parts.as_view_mut(), ())?;
            let grid = grid_for_tiles(plan, batch * m.div_ceil(SUMMED[0]) * n.div_ceil(SUMMED[1]));
            return add.launch(grid, (&parts, c, choice.splits as u32, extras));
        }
        loop {
            match self.load::<A, B, O>(problem.fitted(choice)) {
                Err(error)
                    if error.kind() == ErrorKind::Limit && problem.spare_bytes < MOST_SPARE_STEPS * SPARE_BYTES =>
                {
                    problem.spare_bytes += SPARE_BYTES;
                }
                loaded => return loaded?.launch((a, b), c, extras),
            }
        }
    }

    fn load<A: GemmElement + Multiplies<B, Sum = f32>, B: GemmElement + Multiplies<A, Sum = f32>, O: Real>(
        &self,
        Choice { config, splits, grid }: Choice,
    ) -> Result<Loaded<'a, A, B, O, P>> {
        let (plan, key) = (self.plan, (self.key, config));
        let kernel = match config.is_swapped {
            false => Order::Given(plan.kernel_by_key(key, || self.traced(|| gemm::<A, B, O, P>(config, self.finish)))?),
            true => {
                Order::Swapped(plan.kernel_by_key(key, || self.traced(|| gemm::<B, A, O, P>(config, self.finish)))?)
            }
        };
        Ok(Loaded { kernel, grid: plan.early(grid), splits: splits as u32 })
    }

    fn traced<D>(&self, trace: impl FnOnce() -> D) -> D {
        DynParams::of_types(self.types, trace)
    }
}

/// Gives K.
fn check_shapes(plan: &Plan<'_>, [a, b, c]: [[usize; 3]; 3]) -> Result<usize> {
    let (check, [_, m, k], [_, b_rows, n], [batch, c_rows, c_columns]) = (plan.check(), a, b, c);
    if b_rows != k {
        return Err(check.bad_shape("b", &b, format_args!("{k} rows, as `a` has {k} columns")));
    }
    if [c_rows, c_columns] != [m, n] {
        return Err(check.bad_shape("c", &c, format_args!("{m} rows like `a`, and {n} columns like `b`")));
    }
    for (argument, shape) in [("a", a), ("b", b), ("c", c)] {
        if shape[0] != 1 && shape[0] != batch {
            return Err(check.bad_shape(argument, &shape, format_args!("one matrix, or {batch} like `c`")));
        }
        if shape.iter().any(|&size| size > MOST) {
            return Err(check.bad_shape(argument, &shape, format_args!("at most {MOST} along each axis")));
        }
    }
    Ok(k)
}

type Gemm<'a, A, B, O, P> =
    PlannedKernel<'a, (&'static Matrices<A>, &'static Matrices<B>, &'static mut Tensor<O, 3>, u32, P)>;

enum Order<'a, A: 'static, B: 'static, O: 'static, P> {
    Given(Gemm<'a, A, B, O, P>),
    Swapped(Gemm<'a, B, A, O, P>),
}

/// The main kernel of a product.
struct Loaded<'a, A: 'static, B: 'static, O: 'static, P> {
    kernel: Order<'a, A, B, O, P>,
    grid: Grid,
    splits: u32,
}

impl<A: GemmElement, B: GemmElement, O: Real, P> Loaded<'_, A, B, O, P> {
    fn launch(
        &self,
        (a, b): (View<'_, A, 3>, View<'_, B, 3>),
        c: ViewMut<'_, O, 3>,
        extras: impl Argument<P>,
    ) -> Result<()> {
        match &self.kernel {
            Order::Given(kernel) => kernel.launch(self.grid, (a, b, c, self.splits, extras)),
            Order::Swapped(kernel) => kernel.launch(self.grid, (b, a, c, self.splits, extras)),
        }
    }
}
