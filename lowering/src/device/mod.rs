//! Passes on `gpu.module`s.

pub(crate) mod kernels;
pub(crate) mod retype_nvgpu;

use crate::ir::Op;

/// All the ops in the `gpu.module`s of `root`.
fn device_ops(root: Op) -> Vec<Op> {
    root.children_named("gpu.module").into_iter().flat_map(Op::walk).collect()
}
