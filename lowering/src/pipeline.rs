//! The passes, in the order in which they run.

use mosaic_abi::ErrorKind;

use crate::ir::Op;
use crate::unit::Unit;
use crate::{Error, Result, Stage, describe, device, host, limits, linalg, loops, passes, tiles, worker};

/// A pass of ours. It takes a `builtin.module`, and changes only the side, host or device, that it is about.
type Pass = fn(&mut Unit<'_>, Op) -> Result<()>;

#[derive(Clone, Copy)]
pub(crate) enum Step {
    Own(&'static str, Pass),
    /// Upstream's passes, with a name for the group.
    Upstream(&'static str, &'static str),
}

use Step::{Own, Upstream};

/// On the whole program. Afterwards the GPU modules move to a module of their own.
pub(crate) const FRONT: &[Step] = &[
    Own("mosaic-users-passes", passes::options::users_own),
    Own("mosaic-convert-dialects", passes::convert::run),
    Own("mosaic-check-limits", limits::check_types),
    Own("mosaic-outline", passes::outline::run),
    Own("mosaic-launch-loops", loops::run),
    Own("mosaic-lower-linalg", linalg::run),
    Own("mosaic-expand-splats", passes::splats::run),
    Own("mosaic-check-input", passes::check_input::run),
    Own("mosaic-select-regions", device::regions::select),
    Own("mosaic-describe", describe::run),
    Own("mosaic-lower-contractions", device::contract::run),
    Own("mosaic-lower-divisions", passes::divisions::run),
    Own("mosaic-expand-vector", passes::vector::run),
    Own("mosaic-normalize", passes::normalize::run),
    Own("mosaic-check-access", passes::check_access::run),
];

/// From a module of `gpu.module`s to the `llvm` and `nvvm` dialects, with no inline assembly of the compiler's own.
pub(crate) const DEVICE: &[Step] = &[
    Own("mosaic-check-target", device::check::run),
    Own("mosaic-free-library-names", passes::library_names::run),
    Own("mosaic-fast-math", passes::options::fast_math),
    Own("mosaic-map-loops", device::forall::run),
    Own("mosaic-fold-views", passes::views::fold),
    Own("mosaic-pipeline", tiles::pipeline::run),
    Own("mosaic-lower-tiles", tiles::run),
    Own("mosaic-plan-params", device::params::plan),
    Own("mosaic-lower-collectives", device::collectives::run),
    Own("mosaic-expand-device", device::expand::run),
    Own("mosaic-prepare-math", device::math::prepare),
    Own("mosaic-split-functions", device::split::run),
    Own("mosaic-mark-loops", device::faults::mark_loops),
    Upstream("to-cf", TO_CF),
    Upstream("nvgpu-to-nvvm", "convert-nvgpu-to-nvvm"),
    Own("mosaic-retype-nvgpu", device::retype_nvgpu::run),
    // `convert-gpu-to-nvvm` starts by folding, and fails with no message if ten rounds of that are not enough.
    Upstream("fold", "gpu.module(canonicalize{region-simplify=aggressive max-iterations=1000 enable-patterns=none})"),
    Upstream(
        "to-nvvm",
        "convert-vector-to-llvm,gpu.module(convert-gpu-to-nvvm{has-redux=true}),convert-math-to-llvm,reconcile-unrealized-casts",
    ),
    Own("mosaic-legalize-llvm", passes::legalize_llvm::run),
    Own("mosaic-apply-params", device::params::apply),
    Own("mosaic-legalize-math", device::math::finish),
    Own("mosaic-align-shared", device::shared_memory::align),
    Own("mosaic-lower-regions", device::regions::lower),
    Own("mosaic-check-target", device::check::run),
];

/// The rest of the way to what LLVM's NVPTX target takes.
pub(crate) const NVPTX: &[Step] = &[
    Own("mosaic-lower-faults", device::faults::lower),
    Own("mosaic-place-shared", device::shared_memory::place),
    Own("mosaic-expand-ptx", tiles::ptx::run),
    Own("mosaic-finish-kernels", device::kernels::run),
    Upstream("nvvm-to-llvm", "convert-nvvm-to-llvm,convert-arith-to-llvm,reconcile-unrealized-casts"),
    Own("mosaic-check-lowered", passes::check_lowered::run),
    Own("mosaic-check-llvm", passes::check_llvm::run),
    Own("mosaic-line-info", passes::options::line_info),
];

pub(crate) const HOST: &[Step] = &[
    Own("mosaic-prepare-host", host::prepare::run),
    Own("mosaic-free-library-names", passes::library_names::run),
    Upstream("to-cf", TO_CF),
    Upstream(
        "to-llvm",
        "convert-vector-to-llvm,convert-math-to-llvm{approximate-log1p=false},convert-math-to-libm,convert-vector-to-llvm,finalize-memref-to-llvm{use-aligned-alloc=true},convert-func-to-llvm,convert-to-llvm",
    ),
    Own("mosaic-lower-launches", host::lower_launches),
    Upstream("reconcile", "reconcile-unrealized-casts"),
    Own("mosaic-legalize-llvm", passes::legalize_llvm::run),
    Own("mosaic-check-lowered", passes::check_lowered::run),
    Own("mosaic-check-llvm", passes::check_llvm::run),
];

const TO_CF: &str = "convert-complex-to-standard,convert-vector-to-scf,expand-realloc,memref-expand,expand-strided-metadata,lower-affine,convert-scf-to-cf";

/// Passes that have work only where an op's name starts in one of these ways. Setting a pass up, and loading the
/// dialects that it might create, takes longer than running it on a small kernel.
const TRIGGERS: &[(&str, &[&str])] = &[
    ("lower-affine", &["affine."]),
    (
        "convert-complex-to-standard",
        &[
            "complex.ab",
            "complex.an",
            "complex.at",
            "complex.conj",
            "complex.cos",
            "complex.e",
            "complex.l",
            "complex.n",
            "complex.p",
            "complex.rs",
            "complex.si",
            "complex.sq",
            "complex.t",
        ],
    ),
    ("convert-vector-to-scf", &["vector.transfer_", "vector.print"]),
    ("convert-vector-to-llvm", &["vector."]),
    ("expand-realloc", &["memref.realloc"]),
    ("memref-expand", &["memref.reshape"]),
    (
        "expand-strided-metadata",
        &["memref.subview", "memref.expand_", "memref.collapse_", "memref.extract_", "memref.reinterpret_"],
    ),
    ("convert-nvgpu-to-nvvm", &["nvgpu."]),
    ("convert-math-to-", &["math."]),
    ("convert-arith-to-llvm", &["arith."]),
    (
        "convert-nvvm-to-llvm",
        &[
            "nvvm.inline_ptx",
            "nvvm.wgmma",
            "nvvm.mbarrier",
            "nvvm.cp.",
            "nvvm.prefetch",
            "nvvm.barrier.",
            "nvvm.fence",
            "nvvm.st",
            "nvvm.set",
        ],
    ),
    ("reconcile-unrealized-casts", &["builtin.unrealized"]),
];

fn run_needed(unit: &Unit<'_>, module: Op, passes: &str) -> Result<()> {
    let mut ops: Option<Vec<Op>> = None;
    for pass in split_passes(passes) {
        let triggers = TRIGGERS.iter().find(|(name, _)| pass.starts_with(name)).map(|&(_, starts)| starts);
        let mut has_op = |starts: &[&str]| {
            ops.get_or_insert_with(|| module.walk())
                .iter()
                .map(|op| op.name())
                .any(|name| starts.iter().any(|start| name.starts_with(start)))
        };
        if triggers.is_none_or(&mut has_op) {
            unit.cx.run_passes(module, pass)?;
            ops = None;
        }
    }
    Ok(())
}

/// The passes of a list, which commas separate unless they are inside a pass's own brackets.
fn split_passes(list: &str) -> impl Iterator<Item = &str> {
    let mut depth = 0;
    let at_top_level_comma = move |c: char| {
        depth += i32::from("({".contains(c)) - i32::from(")}".contains(c));
        c == ',' && depth == 0
    };
    list.split(at_top_level_comma).map(str::trim).filter(|name| !name.is_empty())
}

/// Runs `steps` on `module`. `stage`, such as "host MLIR", names them in times, and its first word in dumps.
pub(crate) fn run(unit: &mut Unit<'_>, stage: &'static str, steps: &[Step], module: Op) -> Result<()> {
    let (trace, side) = (unit.trace, stage.trim_end_matches(" MLIR"));
    for &step in steps {
        let (Own(name, _) | Upstream(name, _)) = step;
        trace.timed(stage, || {
            let _range = worker::range(name);
            worker::note_step(name);
            match step {
                Own(_, pass) => pass(unit, module),
                Upstream(_, passes) => run_needed(unit, module, passes),
            }
        })?;
        trace.records().diagnostics.extend(unit.cx.take_diagnostics());
        trace.dump(&format!("{side}-{}.mlir", name.trim_start_matches("mosaic-")), || module.print())?;
        // Printing verifies, and what stands between two steps need not.
        unit.cx.take_diagnostics();
    }
    Ok(())
}

fn own_passes() -> impl Iterator<Item = (&'static str, Pass)> {
    [FRONT, DEVICE, NVPTX, HOST].into_iter().flatten().filter_map(|step| match *step {
        // This one runs a list like the one that is being read, and could name itself.
        Own("mosaic-users-passes", _) => None,
        Own(name, pass) => Some((name, pass)),
        Upstream(..) => None,
    })
}

/// Runs a list of our passes and upstream's, written as `mlir-opt --pass-pipeline` takes it.
pub(crate) fn run_named(unit: &mut Unit<'_>, list: &str, module: Op) -> Result<()> {
    let list = list.trim();
    let unwrapped = list.strip_prefix("builtin.module(").and_then(|inner| inner.strip_suffix(')'));
    for name in split_passes(unwrapped.unwrap_or(list)) {
        match own_passes().find(|&(own, _)| own == name) {
            Some((_, pass)) => pass(unit, module)?,
            None if name.starts_with("mosaic-") => {
                let mut names: Vec<&str> = own_passes().map(|(name, _)| name).collect();
                names.sort_unstable();
                names.dedup();
                let error =
                    Error::new(Stage::Lower, ErrorKind::InvalidInput, None, format!("there is no pass `{name}`"));
                return Err(error.with_help(format!("Mosaic's own passes are {}", names.join(", "))));
            }
            None if name.starts_with('-') => {
                let error = Error::new(Stage::Lower, ErrorKind::InvalidInput, None, format!("`{name}` is no pipeline"));
                return Err(
                    error.with_help("separate passes with commas, and give no dashes: `canonicalize,func.func(cse)`")
                );
            }
            None => unit.cx.run_passes(module, name).map_err(|error| {
                match error.to_string().contains("to schedule pass") {
                    true => error.with_help(format!("name the op that the pass runs on, as in `func.func({name})`")),
                    false => error,
                }
            })?,
        }
    }
    Ok(())
}
