//! The way out to PTX.

use crate::ir::{self, Op, Type, Value};
use crate::traced::values_of;
use crate::{IntoTraced, Scalar, Val};

/// What [`inline_ptx`] gives: a [`Val`], or a tuple of any number of them.
pub trait PtxOutputs: sealed::Outputs {}

mod sealed {
    pub trait Outputs {
        fn types() -> Vec<crate::ir::Type>;
        fn from_values(values: &[crate::ir::Value]) -> Self;
    }
}

impl<T: Scalar> PtxOutputs for Val<T> {}
impl<T: Scalar> sealed::Outputs for Val<T> {
    fn types() -> Vec<Type> {
        vec![T::KIND.into()]
    }

    fn from_values(values: &[Value]) -> Self {
        Self::wrap(values[0])
    }
}

macro_rules! tuple {
    ($($T:ident $_U:ident $index:tt)*) => {
        impl<$($T: Scalar),*> PtxOutputs for ($(Val<$T>,)*) {}
        #[allow(clippy::unused_unit)]
        impl<$($T: Scalar),*> sealed::Outputs for ($(Val<$T>,)*) {
            fn types() -> Vec<Type> {
                vec![$($T::KIND.into()),*]
            }

            fn from_values(_values: &[Value]) -> Self {
                ($(Val::wrap(_values[$index]),)*)
            }
        }
    };
}
crate::__for_each_tuple!(tuple);

/// Runs PTX in each thread. `$0`, `$1` and so on name the outputs, and then the `inputs`: a number, or a tuple or an
/// array of them. The simulator cannot run a kernel that has it.
///
/// ```
/// # extern crate mosaic_dsl as mosaic;
/// use mosaic::{Val, inline_ptx};
///
/// fn reversed(bits: Val<u32>) -> Val<u32> {
///     // SAFETY: it touches no memory.
///     unsafe { inline_ptx("brev.b32 $0, $1;", bits) }
/// }
/// ```
///
/// # Safety
/// The code stays inside the kernel's own memory, and writes only where the kernel may, for all arguments and all grids.
#[track_caller]
pub unsafe fn inline_ptx<R: PtxOutputs>(code: &str, inputs: impl IntoTraced) -> R {
    let inputs = values_of(&inputs.into_traced());
    let op = Op::trusted("nvvm.inline_ptx").attribute("ptxCode", ir::string(code));
    let op = op.attribute("operandSegmentSizes", format!("array<i32: {}, 0, 0>", inputs.len()));
    R::from_values(&op.operands(inputs).results(R::types()))
}
