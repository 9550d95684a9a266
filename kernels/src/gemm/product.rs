//! The launches of one product.

use std::hash::Hash;

use mosaic::dsl::mma::Multiplies;
use mosaic::dsl::{DynParams, DynType, Param};
use mosaic::operator::{Plan, PlannedKernel, VECTOR_BYTES, is_copyable};
use mosaic::prelude::*;
use mosaic::runtime::{AsViewMut, View, ViewMut};
use mosaic::{Argument, ErrorKind};

use super::config::{Arithmetic, Config, LINE_BYTES, Mode};
use super::epilogue::{Finish, Place};
use super::family::Variety;
use super::helpers::{SUMMED, add_splits};
use super::input::Input;
use super::kernel::gemm;
use super::main_loop::{Matrices, is_promoted};
use super::plan::{Choice, Plan as Launch, Problem};
use crate::{GemmElement, Result, hopper};

/// The most that M, N, K or the batch may be. TMA's coordinates have 32 bits.
pub(crate) const MOST: usize = 1 << 30;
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
    pub variety: Variety,
}

/// The key of a product that has no epilogue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Plain;

impl<'a> Product<'a, Plain, ()> {
    pub fn plain(plan: &'a Plan<'a>) -> Self {
        let variety = if plan.is_precompiled() { Variety::Precompiled } else { Variety::Few };
        Self { plan, key: Plain, finish: &unchanged, types: &[], mode: Mode::default(), variety }
    }
}

impl<'a, K: Copy + std::fmt::Debug + Eq + Hash + Send + Sync + 'static, P: Param + 'static> Product<'a, K, P> {
    /// `a` and `b` each have one matrix, or as many as `c`.
    pub fn multiply<
        A: GemmElement + Multiplies<B, Sum: Number>,
        B: GemmElement + Multiplies<A, Sum: Number>,
        O: Number + Storable,
    >(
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
            resident_clusters: plan.resident_clusters()?,
            shape,
            depth,
            sizes: [size_of::<A>(), size_of::<O>()],
            is_promoted: is_promoted::<A>(),
            is_k_major: [a.is_k_major(), b.is_k_major()],
            straddling: [a.straddling(), b.straddling()],
            stores_lines: is_copyable(&c) && (shape[2] * size_of::<O>()).is_multiple_of(VECTOR_BYTES),
            has_extras: size_of::<P>() > 0,
            spare_bytes: 0,
            mode: self.mode,
            variety: self.variety,
        };
        // The second kernel stores sums of `f32`, so it can neither add to `c` nor pass on the bits of integers.
        let can_stage = !self.mode.adds && self.mode.arithmetic != Arithmetic::Integer;
        if problem.variety == Variety::Precompiled && can_stage && !(problem.stores_lines && size_of::<O>() == 2) {
            problem.variety = Variety::Staged;
        }
        let (a, b) = (a.prepare(plan)?, b.prepare(plan)?);
        if plan.is_warming_up() {
            for config in problem.family() {
                match config.is_split {
                    true => self.adder::<O>().and(Product::plain(plan).load::<A, B, f32>(config)).map(drop)?,
                    false => self.load::<A, B, O>(config).map(drop)?,
                }
            }
        }
        loop {
            let launch = plan.choose(problem.plan(), || problem.alternatives());
            let Choice { config, splits, .. } = launch.choice;
            let launch = Launch {
                grid: hopper::launch(plan, launch.grid, problem.blocks(launch.choice) * splits, launch.cycles),
                ..launch
            };
            if config.is_split {
                let [batch, m, n] = shape;
                let scratch = plan.scratch([batch * splits, m, n.next_multiple_of(LINE_BYTES / 4)])?;
                let mut parts = scratch.slice(2, ..n.next_multiple_of(VECTOR_BYTES / 4))?;
                let (add, main) = (self.adder()?, Product::plain(plan).load::<A, B, f32>(config)?);
                main.launch(launch, (a, b), parts.as_view_mut(), ())?;
                let grid = grid_for_tiles(plan, batch * m.div_ceil(SUMMED[0]) * n.div_ceil(SUMMED[1]));
                return add.launch(grid, (&parts, c, splits as u32, extras));
            }
            match self.load::<A, B, O>(config) {
                Err(error)
                    if error.kind() == ErrorKind::Limit && problem.spare_bytes < MOST_SPARE_STEPS * SPARE_BYTES =>
                {
                    problem.spare_bytes += SPARE_BYTES;
                }
                loaded => return loaded?.launch(launch, (a, b), c, extras),
            }
        }
    }

    fn adder<O: Number + Storable>(&self) -> Result<Adder<'a, O, P>> {
        self.plan.kernel_by_key(self.key, || self.traced(|| add_splits::<O, P>(self.finish)))
    }

    fn load<
        A: GemmElement + Multiplies<B, Sum: Number>,
        B: GemmElement + Multiplies<A, Sum: Number>,
        O: Number + Storable,
    >(
        &self,
        config: Config,
    ) -> Result<Loaded<'a, A, B, O, P>> {
        let (plan, key) = (self.plan, (self.key, config));
        Ok(match config.is_swapped {
            false => {
                Loaded::Given(plan.kernel_by_key(key, || self.traced(|| gemm::<A, B, O, P>(config, self.finish)))?)
            }
            true => {
                Loaded::Swapped(plan.kernel_by_key(key, || self.traced(|| gemm::<B, A, O, P>(config, self.finish)))?)
            }
        })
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
    PlannedKernel<'a, (&'static Matrices<A>, &'static Matrices<B>, &'static mut Tensor<O, 3>, [u32; 2], P)>;
type Adder<'a, O, P> = PlannedKernel<'a, (&'static Matrices<f32>, &'static mut Tensor<O, 3>, u32, P)>;

/// The main kernel of a product.
enum Loaded<'a, A: 'static, B: 'static, O: 'static, P> {
    Given(Gemm<'a, A, B, O, P>),
    Swapped(Gemm<'a, B, A, O, P>),
}

impl<A: GemmElement, B: GemmElement, O: Storable, P> Loaded<'_, A, B, O, P> {
    fn launch(
        &self,
        Launch { grid, choice, .. }: Launch,
        (a, b): (View<'_, A, 3>, View<'_, B, 3>),
        c: ViewMut<'_, O, 3>,
        extras: impl Argument<P>,
    ) -> Result<()> {
        let sizes = [choice.splits as u32, choice.width as u32];
        match self {
            Self::Given(kernel) => kernel.launch(grid, (a, b, c, sizes, extras)),
            Self::Swapped(kernel) => kernel.launch(grid, (b, a, c, sizes, extras)),
        }
    }
}
