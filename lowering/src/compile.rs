//! One compile, from start to end.

use std::sync::Arc;

use mosaic_abi::artifact::HostCode;
use mosaic_abi::{Artifact, rt};

use crate::batches::{self, Code, Lowered};
use crate::compiled::{Answer, Compiled};
use crate::ir::{Cx, Op};
use crate::llvm::{self, Machine};
use crate::trace::Trace;
use crate::unit::{Unit, stable_hash};
use crate::worker::{self, Job};
use crate::{
    Diagnostic, Listing, Options, Result, Severity, Source, describe, host, limits, pipeline, ptx, spare, variants,
};

/// What a worker does for [`compile`](crate::compile()), or with `passes` for [`run_passes`](crate::run_passes).
pub(crate) fn answer(source: &Source, options: &Options, passes: Option<&str>) -> Result<Answer> {
    let Some(passes) = passes else { return compile_here(source, options).map(|it| Answer::Compiled(it.into())) };
    let (trace, cx) = (Trace::new(options), spare::take()?);
    let work = parse(source, &cx, &trace).and_then(|(mut unit, root)| {
        describe::run(&mut unit, root)?;
        pipeline::run_named(&mut unit, passes, root)?;
        Ok(root.print())
    });
    quoting(source, work.map(Answer::Text))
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

fn parse<'c>(source: &Source, cx: &'c Cx, trace: &'c Trace) -> Result<(Unit<'c>, Op)> {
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
    Ok((Unit { source_hash, ..Unit::new(cx, trace) }, root))
}

/// The front passes run on this thread. Then batches of GPU modules go through MLIR in parallel, and last LLVM and the
/// assembler work on each module in parallel, beside all the work on the host's code.
fn build(source: &Source, trace: &Arc<Trace>) -> Result<Artifact> {
    // A thread's stack and arena would count against a limit on memory.
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let threads = if trace.options.allowance.bytes.is_some() { 1 } else { cores };
    let cx = trace.timed("set-up", spare::take)?;
    let (mut unit, root) = parse(source, &cx, trace)?;
    pipeline::run(&mut unit, "front MLIR", pipeline::FRONT, root)?;
    variants::keep_only_the_kernel(&mut unit, root);
    let (Unit { modules, entries, .. }, host_root) = (unit, cx.mark(root));
    let Lowered { mut contexts, modules, sites, mut jobs } = batches::lower(cx, root, modules, trace, threads)?;

    let (context, own_trace) = (contexts.remove(0), trace.clone());
    let mut artifact = Artifact::default();
    (artifact.arch, artifact.assembler) = (trace.options.arch, trace.options.assembler.tool()?);
    let host: Job<Code> = Box::new(move || {
        let cx = context.enter();
        let mut unit = Unit { modules, entries, sites: sites.into(), ..Unit::new(&cx, &own_trace) };
        let code = (!unit.entries.is_empty()).then(|| compile_host(&mut unit, cx.marked(host_root))).transpose()?;
        let sites = unit.sites.into_list();
        spare::replace(cx.park()).map(|()| Code::Host(code, sites))
    });
    jobs.insert(0, host);
    for used in contexts {
        jobs.push(Box::new(move || spare::replace(used).map(|()| Code::None)));
    }
    for code in worker::run_all(jobs, threads)? {
        match code {
            Code::Device(module) => artifact.modules.push(module),
            Code::Simulated(index, code) => artifact.modules[index].simulated = Some(code),
            Code::Host(host, sites) => (artifact.host, artifact.sites) = (host, sites),
            Code::None => {}
        }
    }
    Ok(artifact)
}

fn compile_host(unit: &mut Unit<'_>, root: Op) -> Result<HostCode> {
    let (trace, only_launches) = (unit.trace, host::only_launches(root));
    pipeline::run(unit, "host MLIR", pipeline::HOST, root)?;
    trace.keep(Listing::HostMlir, 0, || root.print());
    let module = trace.timed("translate", || llvm::translate(unit.cx, root, &Machine::host()?))?;
    let mut code = HostCode::default();
    (code.abi_version, code.entries, code.keeps_addresses) =
        (rt::VERSION, unit.entries.clone(), host::keeps_addresses(root));
    code.object = llvm::to_host_object(&module, code.entries.len(), only_launches, trace)?;
    Ok(code)
}
