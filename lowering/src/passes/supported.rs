//! What a program may hold. All else is refused by name, before a pass that does not expect it can crash.

use crate::Result;
use crate::ir::Op;

/// Dialects all of whose ops go on. One that no pass then lowers, for its types or its side, is refused at the end.
const DIALECTS: &str = "affine arith builtin cf complex func index math memref mosaic nvgpu nvvm scf ub vector";

const GPU_OPS: &str = "all_reduce alloc barrier block_dim block_id cluster_block_id cluster_dim cluster_dim_blocks \
    cluster_id dealloc dynamic_shared_memory func global_id grid_dim host_register host_unregister lane_id launch \
    launch_func memcpy memset module num_subgroups printf return rotate set_default_device shuffle subgroup_broadcast \
    subgroup_id subgroup_mma_compute subgroup_mma_constant_matrix subgroup_mma_elementwise \
    subgroup_mma_extract_thread_local subgroup_mma_insert_thread_local subgroup_mma_load_matrix \
    subgroup_mma_store_matrix subgroup_reduce subgroup_size terminator thread_id wait yield";

/// Those that need no linker and no unwinder, and hide no call.
const LLVM_OPS: &str = "add addrspacecast alloca and ashr atomicrmw bitcast br call call_intrinsic cmpxchg comdat \
    comdat_selector cond_br extractelement extractvalue fadd fcmp fdiv fence fmul fneg fpext fptosi fptoui fptrunc freeze \
    frem fsub func getelementptr icmp inline_asm insertelement insertvalue inttoptr load lshr mlir.addressof \
    mlir.constant mlir.global mlir.poison mlir.undef mlir.zero module_flags mul or ptrtoint return sdiv select sext shl \
    shufflevector sitofp srem store sub switch trunc udiv uitofp unreachable urem va_arg xor zext";

/// LLVM's intrinsics for both sides. Each stands for itself, and for those whose names go on after a dot.
const INTRINSICS: &str = "abs acos annotation arithmetic.fence asin assume atan atan2 bitreverse bswap ceil clmul \
    convert copysign cos cosh ctlz ctpop cttz dbg debugtrap donothing exp exp10 exp2 expect experimental.cttz experimental.noalias \
    experimental.vp fabs fake.use floor fma fmuladd fptosi.sat fptoui.sat frexp fshl fshr get.active.lane.mask invariant \
    is launder ldexp lifetime log log10 log2 masked matrix maximum maximumnum maxnum memcpy memmove memset minimum \
    minimumnum minnum nearbyint objectsize pow powi prefetch ptr.annotation ptrmask readcyclecounter readsteadycounter \
    rint round roundeven sadd scmp sdiv sideeffect sin sinh smax smin smul sqrt ssa.copy sshl ssub stackrestore stacksave \
    stepvector strip tan tanh trap trunc uadd ubsantrap ucmp udiv umax umin umul ushl usub va_copy va_end va_start vacopy \
    vaend var.annotation vastart vector vp";
const KERNEL_INTRINSICS: &str = "nvvm";
/// For any x86-64.
const HOST_INTRINSICS: &str = "addressofreturnaddress canonicalize experimental.constrained frameaddress get llrint \
    llround lrint lround modf reset returnaddress set sincos thread.pointer x86.sse x86.sse2";

/// What to do instead, by the start of an op's name.
const REMEDIES: &[(&[&str], &str)] = &[
    (&["llvm.invoke", "llvm.landingpad", "llvm.resume"], "there are no exceptions; use `llvm.call`"),
    (&["llvm.mlir.alias", "llvm.mlir.ifunc", "llvm.dso_local_equivalent"], "name the function or the global itself"),
    (&["llvm.block", "llvm.indirectbr"], "use `llvm.switch`"),
    (&["llvm.mlir.global_"], "nothing runs by itself when a program loads or unloads"),
    (&["llvm.linker_options"], "a program is not linked with any other"),
    (&["gpu.binary"], "give the `gpu.module`, from before `gpu-module-to-binary`"),
    (
        &["tensor.", "linalg.", "bufferization."],
        "it works in host code, where it becomes a kernel; a kernel uses tiles, or `linalg` on memrefs",
    ),
];

pub(super) fn check_op(op: Op) -> Result<()> {
    let (name, has) = (op.name(), |list: &str, word: &str| list.split(' ').any(|own| own == word));
    let is_supported = match name.split_once('.').unwrap_or_default() {
        ("gpu", own) => has(GPU_OPS, own),
        // Lowering makes intrinsics too, so they are checked afterwards.
        ("llvm", own) => own.starts_with("intr.") || has(LLVM_OPS, own),
        (dialect, _) => has(DIALECTS, dialect),
    };
    if is_supported {
        return Ok(());
    }
    let error = op.unsupported(format!("`{name}` is not supported"));
    Err(match REMEDIES.iter().find(|(starts, _)| starts.iter().any(|start| name.starts_with(start))) {
        Some(&(_, remedy)) => error.with_help(remedy),
        None => error,
    })
}

/// `name` starts with `llvm.`.
pub(super) fn has_intrinsic(name: &str, is_device: bool) -> bool {
    let mut families =
        INTRINSICS.split(' ').chain(if is_device { KERNEL_INTRINSICS } else { HOST_INTRINSICS }.split(' '));
    let is_in = |family| name.strip_prefix("llvm.")?.strip_prefix(family);
    families.any(|family: &str| is_in(family).is_some_and(|rest| rest.is_empty() || rest.starts_with('.')))
}
