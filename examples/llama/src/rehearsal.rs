//! Compiling or loading the kernels of calls that are still to come, on all cores.

use std::collections::HashSet;
use std::sync::Mutex;

use anyhow::Result;
use mosaic::operator::{Args, Operand, Operator, Value, Wanted};
use mosaic_kernels::Library;

/// Distinct calls, whose tensors are only described.
#[derive(Default)]
pub struct Rehearsal {
    calls: Vec<(&'static Operator, Vec<Value<Operand<'static>>>)>,
    seen: HashSet<String>,
}

impl Rehearsal {
    pub fn note(&mut self, name: &str, args: Args<'_>) -> Result<()> {
        let operator = Operator::find(mosaic_kernels::operators(), name)?;
        let describe =
            |it: &Operand<'_>| Some(Operand::described(it.dtype(), it.shape(), it.strides(), it.raw().address()));
        let values = Vec::from_iter(args.in_order(operator.schema())?.iter().map(|value| value.with_tensor(describe)));
        if self.seen.insert(format!("{name}{values:?}")) {
            self.calls.push((operator, values));
        }
        Ok(())
    }

    /// Prepares them in their order. A call that fails here fails again when it is made.
    pub fn prepare(&self, library: &Library) {
        let waiting = Mutex::new(self.calls.iter());
        let work = || {
            while let Some((operator, values)) = waiting.lock().ok().and_then(|mut calls| calls.next()) {
                _ = library.runner().prepare(operator, values, Wanted::Given);
            }
        };
        let threads = std::thread::available_parallelism().map_or(1, usize::from).min(self.calls.len());
        std::thread::scope(|scope| (0..threads).for_each(|_| drop(scope.spawn(work))));
    }
}
