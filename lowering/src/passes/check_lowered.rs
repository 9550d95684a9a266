//! Refuses, by name and line, whatever the conversions have left behind.

use mosaic_abi::ErrorKind;

use crate::Result;
use crate::ir::Op;
use crate::unit::Unit;

const CAST: &str = "builtin.unrealized_conversion_cast";

pub(crate) fn run(unit: &mut Unit<'_>, root: Op) -> Result<()> {
    let is_left = |op: &Op| !matches!(op.dialect(), "llvm" | "nvvm") && op.name() != "gpu.module";
    let left: Vec<Op> = root.walk().into_iter().filter(is_left).collect();
    // A cast is only a symptom if any other op is left.
    let Some(&op) = left.iter().find(|op| op.name() != CAST).or(left.first()) else {
        return unit.cx.verify(root, ErrorKind::Unsupported);
    };
    let side = if op.ancestors().any(|outer| outer.name() == "gpu.module") { "a kernel" } else { "host code" };
    let types = op.operands().into_iter().chain(op.results()).map(|value| value.ty().to_string()).collect::<Vec<_>>();
    Err(op.unsupported(match op.name() {
        CAST => format!("in {side}, there is no conversion between {}", types.join(" and ")),
        name if types.is_empty() => format!("`{name}` is not supported in {side}"),
        name => format!("`{name}` is not supported in {side}, with the types {}", types.join(", ")),
    }))
}
