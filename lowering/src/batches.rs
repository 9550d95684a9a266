//! Lowers a program's GPU modules to LLVM IR, in batches that run in parallel, each in an MLIR context of its own.
//!
//! The first batch stays in the program's context, and the others leave it as bytecode. No pass looks from one module into
//! another, so the artifact does not depend on how they are shared out.

use std::sync::Arc;

use mosaic_abi::artifact::{GpuModule, HostCode, Site};

use crate::ir::{Cx, Mark, Op, Parked};
use crate::llvm::{self, Machine};
use crate::sites::Sites;
use crate::trace::Trace;
use crate::unit::Unit;
use crate::worker::{self, Job};
use crate::{Listing, Result, passes, pipeline, ptx, sim, spare};

/// What one of the jobs after the batches gives.
pub(crate) enum Code {
    Device(GpuModule),
    /// For the simulator, of the module with this index. It comes after that module's `Device`.
    Simulated(usize, Vec<u8>),
    /// With all the program's sites.
    Host(Option<HostCode>, Vec<Site>),
    None,
}

/// One batch or several, after MLIR.
#[derive(Default)]
pub(crate) struct Lowered {
    /// That of each batch. There is at least one.
    pub contexts: Vec<Parked>,
    pub modules: Vec<GpuModule>,
    pub sites: Vec<Site>,
    /// They make the modules' code.
    pub jobs: Vec<Job<Code>>,
}

/// A `builtin.module` of a batch's GPU modules.
enum Input {
    InPlace(Parked, Mark),
    Bytecode(Vec<u8>),
}

struct Batch {
    input: Input,
    /// The index of its first module in the program.
    first: usize,
    modules: Vec<GpuModule>,
    sites: Sites,
    /// Takes the remarks of its passes, which would otherwise come in no fixed order.
    trace: Arc<Trace>,
}

/// Takes the GPU modules, which `modules` describes, out of `root`, and lowers them on at most `threads` threads.
pub(crate) fn lower(cx: Cx, root: Op, modules: Vec<GpuModule>, trace: &Arc<Trace>, threads: usize) -> Result<Lowered> {
    // A dump or a listing shows all modules together.
    let is_shown = trace.options.dump_dir.is_some() || trace.options.listings.contains(&Listing::Mlir);
    let count = if is_shown { 1 } else { modules.len().clamp(1, threads) };
    let (ops, start) = (root.children_named("gpu.module"), |batch: usize| batch * modules.len() / count);
    let gather = |batch: usize| {
        let holder = cx.new_module(root.loc());
        let members = &ops[start(batch)..start(batch + 1)];
        holder.body().into_iter().for_each(|body| members.iter().for_each(|&op| body.insert(op, None)));
        holder
    };
    let others: Vec<Input> = (1..count).map(|batch| Input::Bytecode(gather(batch).to_bytecode())).collect();
    let own = cx.mark(gather(0));
    let inputs = [Input::InPlace(cx.park(), own)].into_iter().chain(others);

    let own_traces: Vec<Arc<Trace>> = (1..count).map(|_| Arc::new(Trace::new(&trace.options))).collect();
    let parts = inputs.zip(Sites::in_sequence(count)).zip([trace].into_iter().chain(&own_traces));
    let jobs = parts.enumerate().map(|(at, ((input, sites), own_trace))| -> Job<Lowered> {
        let (first, modules) = (start(at), modules[start(at)..start(at + 1)].to_vec());
        let (batch, trace) = (Batch { input, first, modules, sites, trace: own_trace.clone() }, trace.clone());
        Box::new(move || batch.lower(&trace))
    });
    let mut all = Lowered::default();
    for batch in worker::run_all(jobs.collect(), threads)? {
        all.contexts.extend(batch.contexts);
        all.modules.extend(batch.modules);
        all.sites.extend(batch.sites);
        all.jobs.extend(batch.jobs);
    }
    own_traces.iter().for_each(|own| trace.absorb(own));
    Ok(all)
}

impl Batch {
    /// `trace` is for the jobs that it gives.
    fn lower(self, trace: &Arc<Trace>) -> Result<Lowered> {
        let (cx, devices) = match self.input {
            Input::InPlace(context, mark) => {
                let cx = context.enter();
                let devices = cx.marked(mark);
                (cx, devices)
            }
            Input::Bytecode(bytecode) => {
                let cx = self.trace.timed("set-up", spare::take)?;
                let devices = self.trace.timed("parse", || cx.parse("batch", &bytecode))?;
                (cx, devices)
            }
        };
        let mut unit = Unit { modules: self.modules, sites: self.sites, ..Unit::new(&cx, &self.trace) };
        pipeline::run(&mut unit, "device MLIR", pipeline::DEVICE, devices)?;
        let simulated = trace.options.simulated.then(|| sim::branch(&unit, devices));
        let through_ptx = simulated.as_ref().map(|branch| branch.through_ptx.clone()).unwrap_or_default();
        let mut jobs = lower_to_ptx(&mut unit, devices, self.first, &through_ptx, trace)?;
        if let Some(branch) = simulated {
            for (index, job) in sim::lower(&mut unit, &branch, trace)? {
                jobs.push(Box::new(move || Ok(Code::Simulated(self.first + index, job()?))));
            }
        }
        let (modules, sites) = (unit.modules, unit.sites.into_list());
        Ok(Lowered { contexts: vec![cx.park()], modules, sites, jobs })
    }
}

/// `through_ptx` lists the modules of the batch whose code for the simulator is made from their PTX.
fn lower_to_ptx(
    unit: &mut Unit<'_>,
    devices: Op,
    first: usize,
    through_ptx: &[usize],
    trace: &Arc<Trace>,
) -> Result<Vec<Job<Code>>> {
    pipeline::run(unit, "device MLIR", pipeline::NVPTX, devices)?;
    // Inline assembly should not cost a kernel the source lines of its findings.
    if !through_ptx.is_empty() && !trace.options.through_ptx && !trace.options.line_info {
        passes::options::add_line_info_to(unit, devices, through_ptx)?;
    }
    trace.keep(Listing::Mlir, 0, || devices.print());
    let machine = Machine::nvptx(unit.arch)?;
    let job = |(index, (op, info)): (usize, (Op, &GpuModule))| {
        let module = trace.timed("translate", || llvm::translate(unit.cx, op, &machine))?;
        let (trace, mut info, location) = (trace.clone(), info.clone(), op.loc().position());
        let is_simulated = through_ptx.contains(&index);
        let job: Job<Code> = Box::new(move || {
            info.ptx = llvm::to_ptx(&module, &info, first + index, &trace)?;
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
