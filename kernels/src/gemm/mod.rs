//! Matrix products.

mod config;
mod cycles;
mod epilogue;
mod family;
mod fused;
pub(crate) mod gated;
mod gradient;
mod helpers;
mod input;
mod kernel;
mod main_loop;
mod named;
mod operator;
mod plan;
mod product;
mod reduction;
mod schedule;

use mosaic::dsl::mma::Multiplies;
use mosaic::operator::{Args, Check};
use mosaic::prelude::*;
use mosaic::runtime::{AsView, AsViewMut, View, ViewMut};

pub(crate) use self::config::Mode;
pub use self::epilogue::Place;
pub use self::fused::Fused;
pub(crate) use self::gradient::before_epilogue;
pub(crate) use self::named::{Extras, matmul};
pub(crate) use self::operator::{GEMM, OPERATORS};
pub(crate) use self::product::MOST;
use crate::{GemmElement, Library, Real, Result};

impl Library {
    /// `c = a · b`, summed in `f32`. Each is a matrix, or a batch of them along a first axis. `a` or `b` may be a single
    /// matrix that the whole batch uses.
    ///
    /// Any strides will do, so pass a transposed view for a transposed operand. An operand is read in place if one of its
    /// last two strides is 1 and its lines start at multiples of 16 bytes; one whose elements have 8 or 32 bits, if that stride is K's. Others
    /// are first copied to the stream's scratch memory.
    pub fn gemm<
        A: GemmElement + Multiplies<B, Sum: Number>,
        B: GemmElement + Multiplies<A, Sum: Number>,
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
        self.runner().call(stream, &GEMM, matrices(a.as_view(), b.as_view(), c.as_view_mut())?)
    }

    /// `c = a · b`, exactly, unless a sum leaves the range of `i32` and wraps around. The rest is as for [`Library::gemm`].
    pub fn gemm_i8<const I: usize, const J: usize, const N: usize>(
        &self,
        stream: &Stream,
        a: &impl AsView<i8, I>,
        b: &impl AsView<i8, J>,
        c: &mut impl AsViewMut<i32, N>,
    ) -> Result<()> {
        self.runner().call(stream, &GEMM, matrices(a.as_view(), b.as_view(), c.as_view_mut())?)
    }

    /// `c[i, j] = a_scales[i] · b_scales[j] · (a · b)[i, j]`, as 8-bit operands need it. Scales with one element hold for
    /// every row or column. The rest is as for [`Library::gemm`].
    pub fn gemm_scaled<
        A: GemmElement + Multiplies<B, Sum: Number>,
        B: GemmElement + Multiplies<A, Sum: Number>,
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
        let [_, m, n] = batched(c.as_view())?.shape();
        for (argument, length, count) in
            [("a_scales", a_scales.as_view().len(), m), ("b_scales", b_scales.as_view().len(), n)]
        {
            if length != 1 && length != count {
                return Err(Check("gemm_scaled").bad_shape(argument, &[length], format_args!("[{count}] or [1]")));
            }
        }
        let args = matrices(a.as_view(), b.as_view(), c.as_view_mut())?;
        self.runner().call(stream, &GEMM, args.input("a_scale", a_scales).input("b_scale", b_scales))
    }
}

fn batched<T: Storable, const N: usize, A>(view: View<'_, T, N, A>) -> Result<View<'_, T, 3, A>> {
    const { assert!(N == 2 || N == 3, "a GEMM takes matrices, or batches of them") };
    Ok(view.with_rank()?)
}

/// Here it is `c` that decides the batch.
fn matrices<'a, A: Storable, B: Storable, O: Storable, const I: usize, const J: usize, const N: usize>(
    a: View<'a, A, I>,
    b: View<'a, B, J>,
    c: ViewMut<'a, O, N>,
) -> Result<Args<'a>> {
    let (a, b, c) = (batched(a)?, batched(b)?, batched(c)?);
    let a = if a.shape()[0] == 1 { a.broadcast(0, c.shape()[0])? } else { a };
    Ok(Args::new().set("a", a).set("b", b).set("c", c))
}
