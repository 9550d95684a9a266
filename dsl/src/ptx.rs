//! The way out to PTX.

use mosaic_abi::DType;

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
/// array of them. A `bool` is a predicate, and an 8-bit number takes a 16-bit register. The simulator cannot run a kernel
/// that has it.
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
    let (inputs, outputs) = (values_of(&inputs.into_traced()), R::types());
    let mut constraints: Vec<String> = outputs.iter().map(|ty| format!("={}", register_class(ty))).collect();
    for input in &inputs {
        let ty = input.ty();
        if DType::from_mlir_name(ty.as_str()).is_none() {
            ir::error(format!("the inputs of inline PTX are numbers, and this is a {ty}"));
        }
        constraints.push(register_class(&ty).into());
    }
    constraints.push("~{memory}".into());
    // `nvvm.inline_ptx` would take the `%` of a special register for an operand, and has no 16-bit floats.
    let op = Op::trusted("llvm.inline_asm").operands(inputs).attribute("asm_string", ir::string(code));
    let op = op.attribute("constraints", ir::string(&constraints.join(","))).attribute("has_side_effects", "");
    if outputs.len() < 2 {
        return R::from_values(&op.results(outputs));
    }
    let fields: Vec<&str> = outputs.iter().map(Type::as_str).collect();
    let (all, mut values) = (op.result(Type::new(format!("!llvm.struct<({})>", fields.join(", ")))), Vec::new());
    for (index, ty) in outputs.into_iter().enumerate() {
        let position = format!("array<i64: {index}>");
        values.push(Op::trusted("llvm.extractvalue").operand(all).attribute("position", position).result(ty));
    }
    R::from_values(&values)
}

/// LLVM's letter for the registers that hold a scalar type.
fn register_class(ty: &Type) -> &'static str {
    match ty.as_str() {
        "i1" => "b",
        "i32" => "r",
        "i64" => "l",
        "f32" => "f",
        "f64" => "d",
        _ => "h",
    }
}
