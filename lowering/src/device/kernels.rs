//! Gives kernels the names and attributes that PTX needs.

use crate::Result;
use crate::describe::is_kernel;
use crate::ir::Op;
use crate::unit::Unit;

pub(crate) fn run(unit: &mut Unit<'_>, root: Op) -> Result<()> {
    let cx = unit.cx;
    for (module, info) in root.children_named("gpu.module").into_iter().zip(&unit.modules) {
        // The architecture is the compile's, whatever target the source names.
        module.remove_attr("targets");
        for (kernel, info) in module.children().into_iter().filter(|&op| is_kernel(op)).zip(&info.kernels) {
            kernel.set_attr("sym_name", cx.string_attr(&info.symbol));
            kernel.set_attr("nvvm.kernel", cx.attr("unit"));
            // The launch asks for no clusters then.
            if info.cluster == Some([1; 3]) {
                kernel.remove_attr("nvvm.cluster_dim");
            }
        }
    }
    Ok(())
}
