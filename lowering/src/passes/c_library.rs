//! The types of the C functions that a program may declare and call.

use mosaic_abi::rt::HOST_LIBRARY;

use crate::Result;
use crate::ir::{Op, Type};

/// What the driver supplies to kernels.
pub(crate) const DEVICE_LIBRARY: [&str; 3] = ["free", "malloc", "vprintf"];

/// The parameters and the result. `F` is a maths function's float, and `P` a pointer.
fn signature(name: &str) -> (&'static str, &'static str) {
    match name {
        "malloc" => ("i64", "P"),
        "free" => ("P", ""),
        "vprintf" => ("P, P", "i32"),
        "memcpy" | "memmove" => ("P, P, i64", "P"),
        "memset" => ("P, i32, i64", "P"),
        "memcmp" | "bcmp" => ("P, P, i64", "i32"),
        "puts" | "printf" => ("P", "i32"),
        "putchar" => ("i32", "i32"),
        "rtclock" => ("", "f64"),
        "atan2" | "copysign" | "fdim" | "fmax" | "fmin" | "fmod" | "hypot" | "nextafter" | "pow" | "remainder" => {
            ("F, F", "F")
        }
        "fma" => ("F, F, F", "F"),
        "frexp" | "modf" => ("F, P", "F"),
        "ilogb" => ("F", "i32"),
        "remquo" => ("F, F, P", "F"),
        "ldexp" | "scalbn" => ("F, i32", "F"),
        "scalbln" => ("F, i64", "F"),
        "nan" => ("P", "F"),
        "lrint" | "llrint" | "lround" | "llround" => ("F", "i64"),
        "sincos" => ("F, P, P", ""),
        _ => ("F", "F"),
    }
}

/// Fails unless `call` passes what the function takes, and expects its result or none.
pub(crate) fn check_call(call: Op, name: &str) -> Result<()> {
    let single = name.strip_suffix('f').filter(|double| HOST_LIBRARY.contains(double));
    let (params, result) = signature(single.unwrap_or(name));
    let [params, result] = [params, result]
        .map(|types| types.replace('P', "!llvm.ptr").replace('F', if single.is_some() { "f32" } else { "f64" }));
    let spell = |types: Vec<Type>| types.iter().map(Type::to_string).collect::<Vec<_>>().join(", ");
    let fixed = call.operands().into_iter().take(if name == "printf" { 1 } else { usize::MAX });
    let (given, expected) = (spell(fixed.map(|value| value.ty()).collect()), spell(call.result_types()));
    if given == params && (expected == result || expected.is_empty()) {
        return Ok(());
    }
    Err(call.invalid(format!("`@{name}` has the type ({params}) -> ({result}), not ({given}) -> ({expected})")))
}
