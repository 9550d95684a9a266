use mosaic_abi::{bf16, f16};

use super::{Coordinates, Layout, Tensor};
use crate::ir::Op;
use crate::{Int, IntoVal, Number, Val};

/// A type that has atomic operations: an integer of 32 or 64 bits, or a float.
#[diagnostic::on_unimplemented(message = "`{Self}` has no atomic operations", note = "use an integer of 32 or 64 bits")]
pub trait Atomic: Number {}

macro_rules! atomics {
    ($($T:ty)*) => {$(impl Atomic for $T {})*};
}
atomics!(i32 u32 i64 u64 isize usize f16 bf16 f32 f64);

/// The numbers are those of `arith`'s `AtomicRMWKind`, for a signed integer, an unsigned one and a float.
macro_rules! updates {
    ($($name:ident $kinds:tt $doc:literal;)*) => {$(
        #[doc = concat!($doc, ", atomically, and gives the old value. The index is checked.")]
        #[track_caller]
        pub fn $name(&mut self, at: impl Coordinates<N>, value: impl IntoVal<T>) -> Val<T> {
            let op = Op::trusted("memref.atomic_rmw").attribute("kind", Val::<T>::by_kind($kinds));
            Val::of(self.access(op.operand(value.into_val()), self.checked(at)))
        }
    )*};
}

impl<T: Atomic, const N: usize, L: Layout> Tensor<T, N, L> {
    updates! {
        atomic_add [1, 1, 0] "Adds `value` to an element";
        atomic_swap [3, 3, 3] "Replaces an element";
        atomic_max [6, 7, 5] "Raises an element to `value`";
        atomic_min [10, 11, 9] "Lowers an element to `value`";
    }
}

impl<T: Atomic + Int, const N: usize, L: Layout> Tensor<T, N, L> {
    updates! {
        atomic_and [2, 2, 2] "Clears the bits of an element that `value` lacks";
        atomic_or [14, 14, 14] "Sets the bits of an element that `value` has";
        atomic_xor [15, 15, 15] "Flips the bits of an element that `value` has";
    }

    /// Replaces an element by `new` if it is `expected`, atomically, and gives the old value. The index is checked.
    #[track_caller]
    pub fn atomic_compare_swap(
        &mut self,
        at: impl Coordinates<N>,
        expected: impl IntoVal<T>,
        new: impl IntoVal<T>,
    ) -> Val<T> {
        let (expected, new) = (expected.into_val(), new.into_val());
        let op = self.access(Op::trusted("memref.generic_atomic_rmw"), self.checked(at));
        Val::of(op.region(&[T::KIND.into()], |arguments| {
            let old = Val::<T>::wrap(arguments[0]);
            Op::trusted("memref.atomic_yield").operand(old.eq(expected).select(new, old)).record();
        }))
    }
}
