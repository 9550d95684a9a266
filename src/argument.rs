//! What a launch takes for each type of parameter.

use mosaic_abi::{Element, bf16, f16};
use mosaic_dsl::{DynParams, GridBarrier, Plain, Tensor};
use mosaic_runtime::{Arg, AsView, AsViewMut, Error, Result, Scalar, Stream, View, ViewMut};
use smallvec::SmallVec;

use crate::operator::Operand;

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

/// The same for a launch in a plan. Adding to it cannot fail, which keeps the code of each of a library's launches small.
#[doc(hidden)]
#[derive(Default)]
pub struct PlannedArgs<'a> {
    args: Vec<Planned<'a>>,
    refusal: Option<Error>,
}

enum Planned<'a> {
    Tensor(Operand<'a>),
    Other(Arg<'a>),
}

impl PlannedArgs<'_> {
    /// # Safety
    /// If it is a tensor, that is valid for as long as the list.
    unsafe fn push(&mut self, arg: Arg<'_>) {
        match arg {
            // SAFETY: the caller's promise.
            Arg::Tensor(view) => self.args.push(Planned::Tensor(unsafe { Operand::unbound(view) })),
            Arg::Scalar(number) => self.args.push(Planned::Other(Arg::Scalar(number))),
            _ => self.refuse(Error::invalid("a plan's launches take only numbers and tensors")),
        }
    }

    pub fn push_struct<S: Plain>(&mut self, twin: &S::Host) {
        let mut add = |dtype, bits| self.args.push(Planned::Other(Arg::Scalar(Scalar::from_bits(dtype, bits))));
        S::host_to_bits(twin, &mut add);
    }

    fn refuse(&mut self, error: Error) {
        self.refusal.get_or_insert(error);
    }

    pub(crate) fn untyped(&self) -> Result<SmallVec<[Arg<'_>; 32]>> {
        let all = self.args.iter().map(|arg| match arg {
            Planned::Tensor(tensor) => Arg::Tensor(tensor.raw()),
            Planned::Other(arg) => *arg,
        });
        self.refusal.clone().map_or_else(|| Ok(all.collect()), Err)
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

    /// Adds its arguments to a launch in an operator's plan, which has no stream.
    #[doc(hidden)]
    fn plan<'a>(self, list: &mut PlannedArgs<'a>)
    where
        Self: Sized + 'a,
    {
        list.refuse(Error::invalid(format!("a plan cannot pass a `{}`", std::any::type_name::<Self>())));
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
                let $this = self;
                Ok($hold)
            }

            fn plan<'a>(self, list: &mut PlannedArgs<'a>) where Self: 'a {
                let $this = self;
                let $this = &mut { $hold };
                // SAFETY: it was borrowed for as long, and only this list has it now.
                unsafe { list.push($arg.into()) };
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

fn check_distinct(args: &[Arg<'_>]) -> Result<()> {
    let written = |arg: &Arg<'_>| match arg {
        Arg::Tensor(view) if view.is_writable() && !view.shape().contains(&0) => Some(view.address()),
        _ => None,
    };
    // Unlike a typed view, a raw one can be copied.
    for (at, address) in args.iter().enumerate().filter_map(|(at, arg)| Some((at, written(arg)?))) {
        if let Some(first) = args[..at].iter().position(|other| written(other) == Some(address)) {
            return Err(Error::invalid(format!("the arguments {first} and {at} are the same writable view")));
        }
    }
    Ok(())
}

/// An argument for each of the parameters. The launch checks their number, their types and their ranks.
#[diagnostic::do_not_recommend]
impl<'v> Argument<DynParams> for &'v [Arg<'v>] {
    type Held = Self;

    fn hold(self, _: &Stream) -> Result<Self> {
        check_distinct(self).map(|()| self)
    }

    fn plan<'a>(self, list: &mut PlannedArgs<'a>)
    where
        Self: 'a,
    {
        check_distinct(self).unwrap_or_else(|error| list.refuse(error));
        list.args.extend(self.iter().map(|&arg| Planned::Other(arg)));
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

    fn plan<'a>(self, list: &mut PlannedArgs<'a>)
    where
        Self: 'a,
    {
        for item in self {
            item.plan(list);
        }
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

            fn plan<'a>(self, _list: &mut PlannedArgs<'a>) where Self: 'a {
                $(self.$index.plan(_list);)*
            }

            #[inline]
            fn push<'a>(_held: &'a mut Self::Held, _list: &mut ArgList<'a>) {
                $($A::push(&mut _held.$index, _list);)*
            }
        }
    };
}
mosaic_dsl::__for_each_tuple!(tuple);
