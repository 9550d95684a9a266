//! GEMMs with an epilogue of the user's.

use std::fmt;
use std::sync::Arc;

use mosaic::Argument;
use mosaic::dsl::mma::Multiplies;
use mosaic::dsl::{DynParams, DynType, Param};
use mosaic::operator::Runner;
use mosaic::prelude::*;
use mosaic::runtime::{AsView, AsViewMut};

use super::batched;
use super::config::Mode;
use super::epilogue::{Finish, Place};
use super::family::Variety;
use super::product::Product;
use crate::{GemmElement, Library, Real, Result};

/// Matrix products that pass their sums through a closure, from [`Library::fuse`]. Clones share its kernels, which are
/// unloaded with the last.
pub struct Fused<P: Param>(Arc<Inner<P>>);

struct Inner<P: Param> {
    /// It has no other kernels with these parameters.
    runner: Runner,
    finish: Box<Finish<P>>,
    types: Vec<DynType>,
}

impl Library {
    /// Products whose `f32` sums go through `epilogue` on their way to C. `P` is a tuple of the epilogue's own kernel
    /// parameters, such as a bias.
    ///
    /// The closure is traced into the kernel. It gets a tile of a warpgroup, of any size, and gives one of the same size.
    pub fn fuse<P: Param + 'static>(
        &self,
        epilogue: impl for<'a> Fn(Tile<f32>, Place, &P::Lent<'a>) -> Tile<f32> + Send + Sync + 'static,
    ) -> Fused<P> {
        self.fused(Vec::new(), Box::new(epilogue))
    }

    /// The same for a JIT compiler, which learns the epilogue's parameters only as it runs. Each product then takes a slice
    /// of `Arg`s, with one for each of `types`.
    pub fn fuse_dyn(
        &self,
        types: &[DynType],
        epilogue: impl Fn(Tile<f32>, Place, &DynParams) -> Tile<f32> + Send + Sync + 'static,
    ) -> Fused<DynParams> {
        self.fused::<DynParams>(types.to_vec(), Box::new(move |sums, at, params| epilogue(sums, at, params)))
    }

    fn fused<P: Param>(&self, types: Vec<DynType>, finish: Box<Finish<P>>) -> Fused<P> {
        Fused(Arc::new(Inner { runner: self.runner().apart(), finish, types }))
    }
}

impl<P: Param + 'static> Fused<P> {
    /// `c = epilogue(a · b)`, where `extras` has an argument for each of `P`. The rest is as for [`Library::gemm`].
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
        extras: impl Argument<P>,
    ) -> Result<()> {
        let (Inner { runner, finish, types }, a, b) = (&*self.0, batched(a.as_view())?, batched(b.as_view())?);
        let c = batched(c.as_view_mut())?;
        runner.submit(stream, "gemm", |plan| {
            Product { plan, key: (), finish, types, mode: Mode::default(), variety: Variety::Any }
                .multiply(a, b, c, extras)
        })
    }
}

impl<P: Param> Clone for Fused<P> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<P: Param> fmt::Debug for Fused<P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Fused").field(&self.0.runner).finish()
    }
}
