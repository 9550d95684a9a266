//! Refuses device code that the target cannot run, by the op's name and line. LLVM would abort on most of it.

use std::collections::{HashMap, HashSet};

use mosaic_abi::Arch;

use super::device_ops;
use crate::Result;
use crate::describe::is_function;
use crate::ir::{Attr, Op, Type};
use crate::passes::c_library::{DEVICE_LIBRARY, check_call};
use crate::passes::intrinsics::called_intrinsic;
use crate::unit::Unit;

/// The architectures that have an instruction.
#[derive(Clone, Copy)]
enum Needs {
    /// This one and all later ones.
    From(u32),
    /// Only the `a` variants of these.
    Specific(&'static [u32]),
}

use Needs::{From, Specific};

const HOPPER: Needs = Specific(&[90]);
const TENSOR_MEMORY: Needs = Specific(&[100, 103, 110]);
const BLACKWELL: Needs = Specific(&[100, 103, 110, 120, 121]);

/// By the start of an op's name. The first match counts.
const BY_NAME: &[(&str, Needs)] = &[
    ("nvvm.wgmma.", HOPPER),
    ("nvgpu.warpgroup.mma", HOPPER),
    ("nvvm.setmax", Specific(&[90, 100, 103, 110, 120, 121])),
    ("nvvm.tcgen05.", TENSOR_MEMORY),
    ("nvvm.mma.block_scale", Specific(&[120, 121])),
    ("nvvm.mma.sp.block_scale", Specific(&[120, 121])),
    ("nvvm.convert.f32x4.", Specific(&[100, 103])),
    ("nvvm.convert.f32x2.to.f4", BLACKWELL),
    ("nvvm.convert.f32x2.to.f6", BLACKWELL),
    ("nvvm.convert.f4", BLACKWELL),
    ("nvvm.convert.f6", BLACKWELL),
    ("nvvm.convert.bf16x2.to.f8", BLACKWELL),
    ("nvvm.convert.f8x2.to.bf16", BLACKWELL),
    ("nvvm.clusterlaunchcontrol.", From(100)),
    ("nvvm.st.bulk", From(100)),
    ("gpu.cluster_", From(90)),
    ("nvgpu.tma.", From(90)),
    ("nvgpu.mbarrier.try_wait", From(90)),
    ("nvgpu.mbarrier.arrive.expect_tx", From(90)),
    ("nvvm.cluster.", From(90)),
    ("nvvm.barrier.cluster.", From(90)),
    ("nvvm.read.ptx.sreg.cluster", From(90)),
    ("nvvm.read.ptx.sreg.ncluster", From(90)),
    ("nvvm.read.ptx.sreg.aggr", From(90)),
    ("nvvm.cp.async.bulk.", From(90)),
    ("nvvm.mbarrier.try_wait", From(90)),
    ("nvvm.mbarrier.expect_tx", From(90)),
    ("nvvm.mbarrier.complete_tx", From(90)),
    ("nvvm.mbarrier.arrive.expect_tx", From(90)),
    ("nvvm.mbarrier.arrive_drop.expect_tx", From(90)),
    ("nvvm.fence.", From(90)),
    ("nvvm.elect.sync", From(90)),
    ("nvvm.griddepcontrol", From(90)),
    ("nvvm.mapa", From(90)),
    ("nvvm.stmatrix", From(90)),
    ("nvvm.convert.f32x2.to.f8", From(89)),
    ("nvvm.convert.f16x2.to.f8", From(89)),
    ("nvvm.convert.f8", From(89)),
    ("nvvm.convert.", From(80)),
    ("nvvm.mbarrier.", From(80)),
    ("nvgpu.mbarrier.", From(80)),
    ("nvvm.cp.async.", From(80)),
    ("nvgpu.device_async_", From(80)),
    ("nvvm.redux.sync", From(80)),
    ("nvvm.mma.sp.", From(80)),
    ("nvgpu.mma.sp.", From(80)),
];

/// By the start and the end of an intrinsic's name, for the forms that their ops tell apart by types or attributes.
const INTRINSICS: &[(&str, &str, Needs)] = &[
    ("nvvm.redux.sync.f", "", Specific(&[100, 103])),
    ("nvvm.f2tf32.", "satfinite", From(100)),
    ("nvvm.ff2bf16x2.rs", "", Specific(&[100, 103])),
    ("nvvm.ff2f16x2.rs", "", Specific(&[100, 103])),
    ("nvvm.f32x4.to.", "", Specific(&[100, 103])),
    ("nvvm.ff.to.e2m", "", BLACKWELL),
    ("nvvm.ff.to.e3m2", "", BLACKWELL),
    ("nvvm.ff.to.ue8m0", "", BLACKWELL),
    ("nvvm.e2m", "", BLACKWELL),
    ("nvvm.e3m2", "", BLACKWELL),
    ("nvvm.ue8m0", "", BLACKWELL),
    ("nvvm.bf16x2.to.ue8m0", "", BLACKWELL),
];

fn intrinsic_needs(name: &str) -> Option<Needs> {
    let name = name.trim_start_matches("llvm.");
    let own = INTRINSICS.iter().find(|(start, end, _)| name.starts_with(start) && name.ends_with(end));
    // Any other's name is nearly always its op's.
    own.map(|&(.., needs)| needs).or_else(|| Some(BY_NAME.iter().find(|(start, _)| name.starts_with(start))?.1))
}

impl Needs {
    fn is_met_by(self, arch: Arch) -> bool {
        match self {
            From(first) => arch.sm() >= first,
            Specific(generations) => arch.is_specific() && generations.contains(&arch.sm()),
        }
    }
}

/// What this form of an op needs beyond the op as such, and the words that name the form.
fn form_needs(op: Op) -> Option<(String, Needs)> {
    let spelling = |name: &str| op.attr(name).map(|attr| attr.to_string().replace(' ', "")).unwrap_or_default();
    let case = |name: &str| op.attr(name).map(Attr::case).unwrap_or_default();
    let first_type = || op.operands().first().map(|value| value.ty().element().to_string()).unwrap_or_default();
    let needs_of_mma = |ty: &str, is_wide: bool| match ty {
        "e4m3" | "e5m2" => Some((format!("on {ty}"), From(89))),
        "bf16" | "tf32" | "f32" | "f64" => Some((format!("on {ty}"), From(80))),
        _ => is_wide.then(|| ("of this shape".to_owned(), From(80))),
    };
    match op.name() {
        "nvvm.redux.sync" if first_type() == "f32" => Some(("on floats".into(), Specific(&[100, 103]))),
        "nvvm.mma.sync" => {
            let shape = spelling("shape");
            needs_of_mma(&case("multiplicandAPtxType"), shape.contains("m=16") && !shape.contains("k=8>"))
        }
        "nvgpu.mma.sync" => needs_of_mma(&first_type(), spelling("mmaShape") != "[16,8,8]"),
        "nvvm.wmma.mma" => needs_of_mma(&case("eltypeA"), false),
        "nvvm.wmma.load" if case("eltype") != "f32" => needs_of_mma(&case("eltype"), false),
        "nvvm.ldmatrix" | "nvvm.stmatrix" if case("eltType") != "b16" => {
            Some((format!("on {}", case("eltType")), BLACKWELL))
        }
        "nvvm.prefetch" if op.has_attr("tensormap") => Some(("of a tensor map".into(), From(90))),
        _ if op.dialect() == "nvvm" && case("scope") == "cluster" => Some(("with cluster scope".into(), From(90))),
        _ if op.dialect() == "nvvm" && spelling("group").contains("cta_") => {
            Some(("with a CTA group".into(), TENSOR_MEMORY))
        }
        _ if case("rnd") == "rs" => Some(("with stochastic rounding".into(), Specific(&[100, 103]))),
        _ => None,
    }
}

fn require(arch: Arch, op: Op, what: impl FnOnce() -> String, needs: Needs) -> Result<()> {
    if needs.is_met_by(arch) {
        return Ok(());
    }
    let mut able = Arch::ALL.iter().filter(|&&arch| needs.is_met_by(arch)).map(Arch::to_string);
    let able = match needs {
        From(_) => format!("{} or later", able.next().unwrap_or_default()),
        Specific(_) => able.collect::<Vec<_>>().join(" or "),
    };
    Err(op.unsupported(format!("{} needs {able}, and the target is {arch}", what())))
}

fn check_type(arch: Arch, op: Op, ty: Type) -> Result<()> {
    let is_buffer = ty.is_memref() || ty.is_unranked_memref();
    match ty.address_space() {
        Some(0 | 1 | 3 | 4 | 5) => {}
        Some(101) if ty.is_pointer() => {}
        Some(7) => require(arch, op, || "address space 7, a cluster's shared memory,".into(), From(90))?,
        Some(6) if ty.is_pointer() => require(arch, op, || "address space 6, tensor memory,".into(), TENSOR_MEMORY)?,
        None if !is_buffer => {}
        _ => {
            let error = op.unsupported(format!("{ty} is in a memory space that a kernel cannot load from or store to"));
            return Err(error.with_help("use 0 (generic), 1 (global), 3 (shared), 4 (constant) or 5 (local)"));
        }
    }
    match ty.element().float_width() {
        Some(65..) => Err(op.unsupported(format!("a kernel cannot compute with {}", ty.element()))),
        _ => Ok(()),
    }
}

pub(crate) fn run(unit: &mut Unit<'_>, root: Op) -> Result<()> {
    let (arch, mut seen) = (unit.arch, HashSet::new());
    for op in device_ops(root) {
        let name = op.name();
        if matches!(op.dialect(), "gpu" | "nvgpu" | "nvvm") {
            if let Some((form, needs)) = form_needs(op) {
                require(arch, op, || format!("`{name}` {form}"), needs)?;
            }
            if let Some(&(_, needs)) = BY_NAME.iter().find(|(start, _)| name.starts_with(start)) {
                require(arch, op, || format!("`{name}`"), needs)?;
            }
        }
        if let Some(intrinsic) = called_intrinsic(op)
            && let Some(needs) = intrinsic_needs(&intrinsic)
        {
            require(arch, op, || format!("the intrinsic `{intrinsic}`"), needs)?;
        }
        op.defined_values()
            .into_iter()
            .map(|value| value.ty())
            .filter(|&ty| seen.insert(ty))
            .try_for_each(|ty| check_type(arch, op, ty))?;
    }
    root.children_named("gpu.module").into_iter().try_for_each(check_calls)
}

/// libdevice's functions are checked when it is linked, and the driver supplies the others.
fn check_calls(module: Op) -> Result<()> {
    let declared: HashMap<String, Op> = module
        .children()
        .into_iter()
        .filter(|&op| is_function(op) && op.body().is_none())
        .map(|op| (op.symbol(), op))
        .collect();
    for (op, name) in module.references().into_iter().filter(|(_, name)| declared.contains_key(name)) {
        if DEVICE_LIBRARY.contains(&name.as_str()) && op.callee().is_some() {
            check_call(op, &name)?;
        } else if !name.starts_with("__nv_") && !name.starts_with("llvm.") {
            return Err(op
                .invalid(format!("`@{name}` is declared, but defined nowhere"))
                .with_note(declared[&name].loc().position(), "declared here")
                .with_help("a kernel can call the functions of its own `gpu.module`, and libdevice's"));
        }
    }
    Ok(())
}
