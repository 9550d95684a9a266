//! One compile, from start to end.

use std::sync::Arc;

use mosaic_abi::artifact::{GpuModule, HostCode, Tool};
use mosaic_abi::{Artifact, rt};
use mosaic_ranges::{RangeKind, range};

use crate::compiled::{Answer, Compiled};
use crate::ir::{Op, Parked};
use crate::llvm::{self, Machine};
use crate::trace::Trace;
use crate::unit::{Unit, stable_hash};
use crate::worker::{self, Job};
use crate::{
    Assembler, Diagnostic, Listing, Options, Result, Severity, Source, describe, host, limits, passes, pipeline, ptx,
    sim, spare, variants,
};

/// The tools that are built in: LLVM, whose version is also MLIR's, and the assembler.
pub fn toolchain() -> Result<Vec<Tool>> {
    Ok(vec![llvm::version(), Assembler::BuiltIn.tool()?])
}

/// Compiles a whole program, or kernels alone, in a worker process. It needs no GPU, driver, toolkit or temporary file.
pub fn compile(source: &Source, options: &Options) -> Result<Compiled> {
    let _range = range(RangeKind::Compile, format_args!("compile {}", source.name()));
    match worker::call(source, options, None)? {
        Answer::Compiled(compiled) => Ok(*compiled),
        Answer::Text(_) => Err(worker::internal("the compile worker gave no program")),
    }
}

/// Runs passes on a program and gives its text. `passes` names Mosaic's own and upstream's, separated by commas.
///
/// Mosaic's own passes are there for debugging: their names and what they give follow the compiler.
pub fn run_passes(source: &Source, passes: &str, options: &Options) -> Result<String> {
    match worker::call(source, options, Some(passes))? {
        Answer::Text(text) => Ok(text),
        Answer::Compiled(_) => Err(worker::internal("the compile worker gave no text")),
    }
}

/// What a worker does for [`compile`], or with `passes` for [`run_passes`].
pub(crate) fn answer(source: &Source, options: &Options, passes: Option<&str>) -> Result<Answer> {
    let Some(passes) = passes else { return compile_here(source, options).map(|it| Answer::Compiled(it.into())) };
    let work = with_parsed(source, &Trace::new(options), |unit, root| {
        describe::run(unit, root)?;
        pipeline::run_named(unit, passes, root)?;
        Ok(root.print())
    });
    quoting(source, work.map(|(text, _)| Answer::Text(text)))
}

fn compile_here(source: &Source, options: &Options) -> Result<Compiled> {
    let trace = Arc::new(Trace::new(options));
    let mut artifact =
        quoting(source, source.ptx().map_or_else(|| build(source, &trace), |text| ptx::build(source, text, &trace)))?;
    let mut records = std::mem::take(&mut *trace.records());
    source.quote_in(&mut records.diagnostics);
    let warnings = records.diagnostics.iter().filter(|diagnostic| diagnostic.severity == Severity::Warning);
    artifact.warnings = warnings.map(Diagnostic::to_string).collect();
    artifact.warnings.sort();
    records.listings.sort_by_key(|&(_, module, _)| module);
    Ok(Compiled { artifact, diagnostics: records.diagnostics, times: records.times, listings: records.listings })
}

fn quoting<T>(source: &Source, mut result: Result<T>) -> Result<T> {
    if let Err(error) = &mut result {
        source.quote_in(&mut error.diagnostics);
    }
    result
}

/// Parses the source, and runs `work` on it. It also gives the context, which has served.
fn with_parsed<T>(
    source: &Source,
    trace: &Trace,
    work: impl FnOnce(&mut Unit<'_>, Op) -> Result<T>,
) -> Result<(T, Parked)> {
    let cx = trace.timed("set-up", spare::take)?;
    worker::note_step("parse");
    source.check_is_program()?;
    source.check_nesting()?;
    source.check_tensor_maps()?;
    let root = trace.timed("parse", || cx.parse_module(source.name(), source.bytes()));
    let root = root.map_err(|error| source.explain(error))?;
    if source.is_bytecode() {
        limits::check_nesting(root, source.bytes().len())?;
    }
    trace.dump("input.mlir", || root.print())?;
    let Options { arch, simulated, passes, fast_math, regions, variant, .. } = &trace.options;
    let choices = (simulated, passes, trace.options.level(), fast_math, regions, variant);
    let source_hash = stable_hash(&[format!("{arch} {choices:?} {}", source.name()).as_bytes(), source.bytes()]);
    let (modules, entries, sites) = Default::default();
    let result = work(
        &mut Unit {
            cx: &cx,
            trace,
            arch: *arch,
            source_hash,
            modules,
            entries,
            sites,
            steady_kernels: Default::default(),
        },
        root,
    )?;
    Ok((result, cx.park()))
}

/// What one of the jobs after MLIR gives.
enum Code {
    Device(GpuModule),
    /// For the simulator, of the module with this index. It comes after that module's `Device`.
    Simulated(usize, Vec<u8>),
    Host(HostCode),
    None,
}

fn build(source: &Source, trace: &Arc<Trace>) -> Result<Artifact> {
    let ((mut artifact, mut jobs), used) = with_parsed(source, trace, |unit, root| lower(unit, root, trace))?;
    jobs.push(Box::new(move || spare::replace(used).map(|()| Code::None)));
    artifact.assembler = trace.options.assembler.tool()?;
    // A thread's stack and arena would count against a limit on memory.
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    for code in worker::run_all(jobs, if trace.options.allowance.bytes.is_some() { 1 } else { cores })? {
        match code {
            Code::Device(module) => artifact.modules.push(module),
            Code::Simulated(index, code) => artifact.modules[index].simulated = Some(code),
            Code::Host(host) => artifact.host = Some(host),
            Code::None => {}
        }
    }
    Ok(artifact)
}

/// Does all that needs MLIR, and gives the artifact so far with the jobs that complete it.
fn lower(unit: &mut Unit<'_>, root: Op, trace: &Arc<Trace>) -> Result<(Artifact, Vec<Job<Code>>)> {
    pipeline::run(unit, "front MLIR", pipeline::FRONT, root)?;
    variants::keep_only_the_kernel(unit, root);
    let devices = unit.cx.new_module(root.loc());
    for module in root.children_named("gpu.module") {
        devices.body().into_iter().for_each(|body| body.insert(module, None));
    }
    let mut jobs = lower_devices(unit, devices, trace)?;
    if !unit.entries.is_empty() {
        jobs.push(lower_host(unit, root, trace)?);
    }
    let mut artifact = Artifact::default();
    (artifact.arch, artifact.sites) = (unit.arch, std::mem::take(&mut unit.sites));
    Ok((artifact, jobs))
}

fn lower_devices(unit: &mut Unit<'_>, devices: Op, trace: &Arc<Trace>) -> Result<Vec<Job<Code>>> {
    pipeline::run(unit, "device MLIR", pipeline::DEVICE, devices)?;
    let simulated = trace.options.simulated.then(|| sim::branch(unit, devices));
    let through_ptx = simulated.as_ref().map(|branch| branch.through_ptx.clone()).unwrap_or_default();
    let mut jobs = lower_to_ptx(unit, devices, &through_ptx, trace)?;
    if let Some(branch) = simulated {
        for (index, job) in sim::lower(unit, &branch, trace)? {
            jobs.push(Box::new(move || Ok(Code::Simulated(index, job()?))));
        }
    }
    Ok(jobs)
}

/// `through_ptx` lists the modules whose code for the simulator is made from their PTX.
fn lower_to_ptx(unit: &mut Unit<'_>, devices: Op, through_ptx: &[usize], trace: &Arc<Trace>) -> Result<Vec<Job<Code>>> {
    pipeline::run(unit, "device MLIR", pipeline::NVPTX, devices)?;
    // Inline assembly should not cost a kernel the source lines of its findings.
    if !through_ptx.is_empty() && !trace.options.through_ptx && !trace.options.line_info {
        passes::options::add_line_info(unit, devices)?;
    }
    trace.keep(Listing::Mlir, 0, || devices.print());
    let machine = Machine::nvptx(unit.arch)?;
    let job = |(index, (op, info)): (usize, (Op, &GpuModule))| {
        let module = trace.timed("translate", || llvm::translate(unit.cx, op, &machine))?;
        let (trace, mut info, location) = (trace.clone(), info.clone(), op.loc().position());
        let is_simulated = through_ptx.contains(&index);
        let job: Job<Code> = Box::new(move || {
            info.ptx = llvm::to_ptx(&module, &info, index, &trace)?;
            trace.dump(&format!("{}.ptx", info.name), || &info.ptx)?;
            trace.timed("assemble", || {
                trace.options.assembler.assemble(&mut info, trace.options.arch, location, &trace)
            })?;
            info.simulated = is_simulated.then(|| ptx::simulate_own(&info, &trace)).transpose()?;
            Ok(Code::Device(info))
        });
        Ok(job)
    };
    devices.children().into_iter().zip(&unit.modules).enumerate().map(job).collect()
}

fn lower_host(unit: &mut Unit<'_>, root: Op, trace: &Arc<Trace>) -> Result<Job<Code>> {
    let only_launches = host::only_launches(root);
    pipeline::run(unit, "host MLIR", pipeline::HOST, root)?;
    trace.keep(Listing::HostMlir, 0, || root.print());
    let module = trace.timed("translate", || llvm::translate(unit.cx, root, &Machine::host()?))?;
    let mut code = HostCode::default();
    (code.abi_version, code.entries, code.keeps_addresses) =
        (rt::VERSION, unit.entries.clone(), host::keeps_addresses(root));
    let trace = trace.clone();
    Ok(Box::new(move || {
        code.object = llvm::to_host_object(&module, code.entries.len(), only_launches, &trace)?;
        Ok(Code::Host(code))
    }))
}
