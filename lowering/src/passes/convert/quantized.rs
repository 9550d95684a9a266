//! The types of the `quant` dialect become the integers that store them. TOSA's ops take their zero points and scales as
//! operands, and upstream turns the casts into arithmetic.

use mosaic_abi::ErrorKind;

use crate::Result;
use crate::ir::{Cx, Op, Type};
use crate::passes::retype::retype;

pub(super) fn store_plainly(cx: &Cx, root: Op) -> Result<()> {
    if !root.walk().into_iter().flat_map(Op::defined_values).any(|it| it.ty().element().dialect() == "quant") {
        return Ok(());
    }
    cx.run_passes(root, "func.func(lower-quant-ops)")?;
    retype(cx, root, |ty| stored(cx, ty));
    root.walk_named("quant.scast").into_iter().for_each(|cast| cast.replace_with(&cast.operands()));
    cx.verify(root, ErrorKind::Unsupported)
        .map_err(|error| error.with_note(None, "with quantized types as their integers"))
}

/// The storage type comes first in the spelling, as in `!quant.uniform<u8:f32, 0.5>`.
fn stored(cx: &Cx, ty: Type) -> Option<Type> {
    let quantized = Some(ty.element()).filter(|it| it.dialect() == "quant")?.to_string();
    let storage = quantized.split_once('<')?.1.strip_prefix(['i', 'u'])?;
    let bits: u32 = storage.split(|c: char| !c.is_ascii_digit()).next()?.parse().ok()?;
    Some(cx.ty(&ty.to_string().replacen(&quantized, &format!("i{bits}"), 1)))
}
