//! Matrix products.

mod config;
mod epilogue;
mod fused;
mod helpers;
mod input;
mod kernel;
mod main_loop;
mod plan;
mod schedule;

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use mosaic::dsl::mma::Multiplies;
use mosaic::dsl::{DynParams, DynType, Param};
use mosaic::prelude::*;
use mosaic::runtime::{AsView, AsViewMut, View, ViewMut};
use mosaic::{Argument, ErrorKind, Kernel};

use self::config::LINE_BYTES;
use self::epilogue::Finish;
pub use self::epilogue::Place;
pub use self::fused::Fused;
use self::helpers::{SUMMED, add_splits};
use self::input::Input;
use self::kernel::gemm;
use self::main_loop::Matrices;
use self::plan::{Plan, Problem};
use crate::check::{Check, VECTOR_BYTES, is_copyable};
use crate::{GemmElement, Library, Real, Result};

/// The most that M, N, K or the batch may be. TMA's coordinates have 32 bits.
const MOST: usize = 1 << 30;
/// An epilogue that needs shared memory gets it in these steps, up to this many.
const SPARE_BYTES: usize = 32 << 10;
const MOST_SPARE_STEPS: usize = 3;

type Scales = (&'static Tensor<f32, 1>, &'static Tensor<f32, 1>);

impl Library {
    /// `c = a · b`, summed in `f32`. Each is a matrix, or a batch of them along a first axis. `a` or `b` may be a single
    /// matrix that the whole batch uses.
    ///
    /// Any strides will do, so pass a transposed view for a transposed operand. An operand is read in place if one of its
    /// last two strides is 1 and its lines start at multiples of 16 bytes; an 8-bit one, if that stride is K's. Others
    /// are first copied to the stream's scratch memory.
    pub fn gemm<
        A: GemmElement + Multiplies<B, Sum = f32>,
        B: GemmElement + Multiplies<A, Sum = f32>,
        O: Real,
        const I: usize,
        const J: usize,
        const N: usize,
    >(
        &self,
        stream: &Stream,
        a: &impl AsView<A, I>,
        b: &impl AsView<B, J>,
        c: &mut impl AsViewMut<O, N>,
    ) -> Result<()> {
        let spare_bytes = &AtomicUsize::new(0);
        let product = Product::<()> {
            check: Check("gemm"),
            library: self,
            own: self,
            finish: &unchanged,
            types: &[],
            spare_bytes,
        };
        product.submit(stream, a, b, c, ())
    }

    /// `c[i, j] = a_scales[i] · b_scales[j] · (a · b)[i, j]`, as 8-bit operands need it. Scales with one element hold for
    /// every row or column. The rest is as for [`Library::gemm`].
    pub fn gemm_scaled<
        A: GemmElement + Multiplies<B, Sum = f32>,
        B: GemmElement + Multiplies<A, Sum = f32>,
        O: Real,
        const I: usize,
        const J: usize,
        const N: usize,
    >(
        &self,
        stream: &Stream,
        (a, a_scales): (&impl AsView<A, I>, &impl AsView<f32, 1>),
        (b, b_scales): (&impl AsView<B, J>, &impl AsView<f32, 1>),
        c: &mut impl AsViewMut<O, N>,
    ) -> Result<()> {
        let (check, [_, m, n]) = (Check("gemm_scaled"), batched(&c.as_view())?.shape());
        let scales =
            (repeated(check, "a_scales", a_scales.as_view(), m)?, repeated(check, "b_scales", b_scales.as_view(), n)?);
        let spare_bytes = &AtomicUsize::new(0);
        Product::<Scales> { check, library: self, own: self, finish: &scaled, types: &[], spare_bytes }
            .submit(stream, a, b, c, scales)
    }

    /// A grid for a kernel of one warpgroup that works through this many tiles.
    fn grid_for_tiles(&self, tiles: usize) -> Grid {
        self.early(Grid::new(tiles.min(16 * self.multiprocessors()), warpgroup::SIZE))
    }
}

fn unchanged(sums: Tile<f32>, _: Place, (): &()) -> Tile<f32> {
    sums
}

fn scaled(sums: Tile<f32>, at: Place, (rows, columns): &(&Tensor<f32, 1>, &Tensor<f32, 1>)) -> Tile<f32> {
    sums * at.per_row(sums, rows) * at.per_column(sums, columns)
}

fn batched<'a, T: Storable, const N: usize>(view: &View<'a, T, N>) -> Result<View<'a, T, 3>> {
    const { assert!(N == 2 || N == 3, "a GEMM takes matrices, or batches of them") };
    Ok(view.with_rank()?)
}

fn repeated<'a>(check: Check, argument: &'static str, scales: View<'a, f32>, count: usize) -> Result<View<'a, f32>> {
    match scales.len() {
        1 => Ok(scales.broadcast(0, count)?),
        length if length == count => Ok(scales),
        length => Err(check.bad_shape(argument, &[length], format_args!("[{count}] or [1]"))),
    }
}

/// A kind of product.
struct Product<'a, P: Param + 'static> {
    check: Check,
    library: &'a Library,
    /// Keeps the kernels that have `finish` in them. It has no others with these parameters.
    own: &'a Library,
    finish: &'a Finish<P>,
    /// What [`DynParams`] among `P` stand for.
    types: &'a [DynType],
    /// The shared memory that `finish` has been found to need.
    spare_bytes: &'a AtomicUsize,
}

impl<P: Param + 'static> Product<'_, P> {
    fn submit<
        A: GemmElement + Multiplies<B, Sum = f32>,
        B: GemmElement + Multiplies<A, Sum = f32>,
        O: Real,
        const I: usize,
        const J: usize,
        const N: usize,
    >(
        &self,
        stream: &Stream,
        a: &impl AsView<A, I>,
        b: &impl AsView<B, J>,
        c: &mut impl AsViewMut<O, N>,
        extras: impl Argument<P>,
    ) -> Result<()> {
        let (library, shape) = (self.library, batched(&c.as_view())?.shape());
        let (a, b) = (a.as_view(), b.as_view());
        let depth = self.check_shapes(&a.shape(), &b.shape(), &c.as_view().shape())?;
        if shape.contains(&0) {
            return Ok(());
        }
        let (mut a, mut b) = (Input::new(batched(&a)?)?, Input::new(batched(&b)?.permute([0, 2, 1])?)?);
        let c = c.as_view_mut().with_rank::<3>()?;
        let mut problem = Problem {
            arch: library.engine().arch(),
            multiprocessors: library.multiprocessors(),
            shape,
            depth,
            sizes: [size_of::<A>(), size_of::<O>()],
            is_k_major: [a.is_k_major(), b.is_k_major()],
            stores_lines: is_copyable(&c) && (shape[2] * size_of::<O>()).is_multiple_of(VECTOR_BYTES),
            has_extras: size_of::<P>() > 0,
            spare_bytes: 0,
        };

        let plan = problem.plan();
        let (a, b) = (a.prepare(library, stream)?, b.prepare(library, stream)?);
        if plan.splits > 1 {
            let [batch, m, n] = shape;
            let add = self.own.kernel_by_key((), || self.traced(|| add_splits::<O, P>(self.finish)))?;
            let mut scratch = stream.scratch([batch * plan.splits, m, n.next_multiple_of(LINE_BYTES / 4)])?;
            let mut parts = scratch.view_mut().slice(2, ..n.next_multiple_of(VECTOR_BYTES / 4))?;
            let plain = Product::<()> {
                own: library,
                finish: &unchanged,
                types: &[],
                check: self.check,
                library,
                spare_bytes: self.spare_bytes,
            };
            plain.load::<A, B, f32>(plan)?.launch(stream, (a, b), parts.as_view_mut(), ())?;
            let grid = library.grid_for_tiles(batch * m.div_ceil(SUMMED[0]) * n.div_ceil(SUMMED[1]));
            return Ok(add.launch(stream, grid, (&parts, c, plan.splits as u32, extras))?);
        }
        loop {
            problem.spare_bytes = self.spare_bytes.load(Relaxed);
            match self.load::<A, B, O>(problem.fitted(plan)) {
                Err(error)
                    if error.kind() == ErrorKind::Limit && problem.spare_bytes < MOST_SPARE_STEPS * SPARE_BYTES =>
                {
                    self.spare_bytes.fetch_max(problem.spare_bytes + SPARE_BYTES, Relaxed);
                }
                loaded => return loaded?.launch(stream, (a, b), c, extras),
            }
        }
    }

    fn load<A: GemmElement + Multiplies<B, Sum = f32>, B: GemmElement + Multiplies<A, Sum = f32>, O: Real>(
        &self,
        Plan { config, splits, grid }: Plan,
    ) -> Result<Loaded<A, B, O, P>> {
        let kernel = match config.is_swapped {
            false => Order::Given(
                self.own.kernel_by_key(config, || self.traced(|| gemm::<A, B, O, P>(config, self.finish)))?,
            ),
            true => Order::Swapped(
                self.own.kernel_by_key(config, || self.traced(|| gemm::<B, A, O, P>(config, self.finish)))?,
            ),
        };
        Ok(Loaded { kernel, grid: self.library.early(grid), splits: splits as u32 })
    }

    fn traced<K>(&self, trace: impl FnOnce() -> K) -> K {
        DynParams::of_types(self.types, trace)
    }

    /// Gives K. Each shape has two or three axes.
    fn check_shapes(&self, a: &[usize], b: &[usize], c: &[usize]) -> Result<usize> {
        let padded =
            |shape: &[usize]| [0, 1, 2].map(|axis| (axis + shape.len()).checked_sub(3).map_or(1, |at| shape[at]));
        let ([a_batch, m, k], [b_batch, b_rows, n], [batch, c_rows, c_columns]) = (padded(a), padded(b), padded(c));
        if b_rows != k {
            return Err(self.check.bad_shape("b", b, format_args!("{k} rows, as `a` has {k} columns")));
        }
        if [c_rows, c_columns] != [m, n] {
            return Err(self.check.bad_shape("c", c, format_args!("{m} rows like `a`, and {n} columns like `b`")));
        }
        for (argument, shape, count) in [("a", a, a_batch), ("b", b, b_batch), ("c", c, batch)] {
            if count != 1 && count != batch {
                return Err(self.check.bad_shape(argument, shape, format_args!("one matrix, or {batch} like `c`")));
            }
            if shape.iter().any(|&size| size > MOST) {
                return Err(self.check.bad_shape(argument, shape, format_args!("at most {MOST} along each axis")));
            }
        }
        Ok(k)
    }
}

type Gemm<A, B, O, P> = Kernel<(&'static Matrices<A>, &'static Matrices<B>, &'static mut Tensor<O, 3>, u32, P)>;

enum Order<A: 'static, B: 'static, O: 'static, P> {
    Given(Gemm<A, B, O, P>),
    Swapped(Gemm<B, A, O, P>),
}

/// The main kernel of a plan.
struct Loaded<A: 'static, B: 'static, O: 'static, P> {
    kernel: Order<A, B, O, P>,
    grid: Grid,
    splits: u32,
}

impl<A: GemmElement, B: GemmElement, O: Real, P> Loaded<A, B, O, P> {
    fn launch(
        &self,
        stream: &Stream,
        (a, b): (View<'_, A, 3>, View<'_, B, 3>),
        c: ViewMut<'_, O, 3>,
        extras: impl Argument<P>,
    ) -> Result<()> {
        Ok(match &self.kernel {
            Order::Given(kernel) => kernel.launch(stream, self.grid, (a, b, c, self.splits, extras)),
            Order::Swapped(kernel) => kernel.launch(stream, self.grid, (b, a, c, self.splits, extras)),
        }?)
    }
}
