//! What a launch takes for each type of parameter.

use mosaic_abi::{Element, bf16, f16};
use mosaic_dsl::{DynParams, GridBarrier, Plain, Tensor};
use mosaic_runtime::{Arg, AsView, AsViewMut, Error, Result, Scalar, Stream, View, ViewMut};
use smallvec::SmallVec;

/// The untyped arguments of a launch. It allocates only past 32 of them.
#[derive(Debug, Default)]
pub struct ArgList<'a>(SmallVec<[Arg<'a>; 32]>);

impl<'a> ArgList<'a> {
    /// Adds the argument for the next MLIR parameter.
    #[inline]
    pub fn push(&mut self, arg: impl Into<Arg<'a>>) {
        self.0.push(arg.into());
    }

    /// Adds the arguments for a struct, which is a parameter for each of its numbers.
    pub fn push_struct<S: Plain>(&mut self, twin: &S::Host) {
        S::host_to_bits(twin, &mut |dtype, bits| self.push(Arg::Scalar(Scalar::from_bits(dtype, bits))));
    }

    #[inline]
    pub(crate) fn as_slice(&self) -> &[Arg<'a>] {
        &self.0
    }
}

/// A value that can be passed for a kernel's parameter of the type `P`.
#[diagnostic::on_unimplemented(
    message = "`{Self}` cannot be passed for `{P}`",
    note = "pass a tuple with an item for each run-time parameter: a number of the same type, `&buffer` for a \
            `&Tensor`, and `&mut buffer` for a `&mut Tensor`"
)]
pub trait Argument<P> {
    /// What is kept during the launch, for the untyped arguments to borrow.
    type Held;

    /// Prepares it for a launch on `stream`.
    fn hold(self, stream: &Stream) -> Result<Self::Held>;

    /// Prepares it for an operator's plan, which has no stream.
    fn hold_for_plan(self) -> Result<Self::Held>
    where
        Self: Sized,
    {
        Err(Error::invalid(format!("a plan cannot pass a `{}`", std::any::type_name::<Self>())))
    }

    /// Adds an argument for each MLIR parameter that `P` declares.
    fn push<'a>(held: &'a mut Self::Held, list: &mut ArgList<'a>);
}

macro_rules! arguments {
    ($([$($generics:tt)*] $A:ty => $P:ty, $Held:ty, |$this:ident| $hold:expr, $arg:expr;)*) => {$(
        #[diagnostic::do_not_recommend]
        impl<$($generics)*> Argument<$P> for $A {
            type Held = $Held;

            #[inline]
            fn hold(self, _: &Stream) -> Result<$Held> {
                <Self as Argument<$P>>::hold_for_plan(self)
            }

            #[inline]
            fn hold_for_plan(self) -> Result<$Held> {
                let $this = self;
                Ok($hold)
            }

            #[inline]
            fn push<'a>($this: &'a mut $Held, list: &mut ArgList<'a>) {
                list.push($arg);
            }
        }
    )*};
}

macro_rules! numbers {
    ($($T:ty)*) => {arguments!($([] $T => $T, $T, |number| number, Arg::scalar(*number);)*);};
}
numbers!(i8 i16 i32 i64 isize u8 u16 u32 u64 usize f16 bf16 f32 f64);

arguments! {
    [] bool => bool, bool, |flag| flag, Arg::Scalar(Scalar::from_bool(*flag));
    ['v, T: Element, const N: usize, L, V: AsView<T, N>]
        &'v V => &Tensor<T, N, L>, View<'v, T, N>, |view| view.as_view(), view.raw();
    ['v, T: Element, const N: usize, L]
        View<'v, T, N> => &Tensor<T, N, L>, Self, |view| view, view.raw();
    ['v, T: Element, const N: usize, L, V: AsViewMut<T, N>]
        &'v mut V => &mut Tensor<T, N, L>, ViewMut<'v, T, N>, |view| view.as_view_mut(), view.raw();
    ['v, T: Element, const N: usize, L]
        ViewMut<'v, T, N> => &mut Tensor<T, N, L>, Self, |view| view, view.raw();
    ['v, V: AsViewMut<u32, 1>]
        &'v mut V => &mut GridBarrier, ViewMut<'v, u32, 1>, |view| view.as_view_mut(), view.raw();
}

/// An argument for each of the parameters. The launch checks their number, their types and their ranks.
#[diagnostic::do_not_recommend]
impl<'v> Argument<DynParams> for &'v [Arg<'v>] {
    type Held = Self;

    fn hold(self, _: &Stream) -> Result<Self> {
        self.hold_for_plan()
    }

    fn hold_for_plan(self) -> Result<Self> {
        let written = |arg: &Arg<'_>| match arg {
            Arg::Tensor(view) if view.is_writable() && !view.shape().contains(&0) => Some(view.address()),
            _ => None,
        };
        // Unlike a typed view, a raw one can be copied.
        for (at, address) in self.iter().enumerate().filter_map(|(at, arg)| Some((at, written(arg)?))) {
            if let Some(first) = self[..at].iter().position(|other| written(other) == Some(address)) {
                return Err(Error::invalid(format!("the arguments {first} and {at} are the same writable view")));
            }
        }
        Ok(self)
    }

    fn push<'a>(held: &'a mut Self, list: &mut ArgList<'a>) {
        held.iter().for_each(|&arg| list.push(arg));
    }
}

impl<P, A: Argument<P>, const N: usize> Argument<[P; N]> for [A; N] {
    type Held = SmallVec<[A::Held; N]>;

    #[inline]
    fn hold(self, stream: &Stream) -> Result<Self::Held> {
        self.into_iter().map(|item| item.hold(stream)).collect()
    }

    fn hold_for_plan(self) -> Result<Self::Held> {
        self.into_iter().map(A::hold_for_plan).collect()
    }

    #[inline]
    fn push<'a>(held: &'a mut Self::Held, list: &mut ArgList<'a>) {
        held.iter_mut().for_each(|item| A::push(item, list));
    }
}

macro_rules! tuple {
    ($($P:ident $A:ident $index:tt)*) => {
        impl<$($P, $A: Argument<$P>),*> Argument<($($P,)*)> for ($($A,)*) {
            type Held = ($($A::Held,)*);

            #[inline]
            fn hold(self, _stream: &Stream) -> Result<Self::Held> {
                Ok(($(self.$index.hold(_stream)?,)*))
            }

            fn hold_for_plan(self) -> Result<Self::Held> {
                Ok(($(self.$index.hold_for_plan()?,)*))
            }

            #[inline]
            fn push<'a>(_held: &'a mut Self::Held, _list: &mut ArgList<'a>) {
                $($A::push(&mut _held.$index, _list);)*
            }
        }
    };
}
mosaic_dsl::__for_each_tuple!(tuple);
