//! Compiles a call's kernels side by side.

use std::cell::RefCell;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::thread;

use super::kernels::{Code, Kernels};
use super::recording::Recording;
use super::target::{Card, Clusters, Target, Tracer};
use super::{Operand, Operator, Result, Value};
use crate::Engine;
use crate::pack::Sought;

/// Notes the name and the text of each kernel that is new to the tracer.
struct Collector<'a> {
    tracer: Tracer<'a>,
    texts: RefCell<Vec<[String; 2]>>,
}

impl Target for Collector<'_> {
    fn card(&self) -> Card {
        self.tracer.card()
    }

    fn kernels(&self) -> &Kernels {
        self.tracer.kernels()
    }

    fn make(&self, sought: Sought<'_>) -> crate::Result<Code> {
        self.texts.borrow_mut().push([sought.name, sought.mlir()?].map(str::to_owned));
        self.tracer.make(sought)
    }

    fn clusters(&self) -> Result<Clusters> {
        self.tracer.clusters()
    }
}

/// Puts the kernels into the engine's cache. The plan that follows reports a failure, or a warning, of any.
pub(super) fn compile_all(
    engine: &Engine,
    tracer: Tracer<'_>,
    operator: &Operator,
    values: &[Value<Operand<'_>>],
) -> Result<()> {
    let collector = Collector { tracer, texts: RefCell::default() };
    Recording::new(&collector, operator, values)?;
    let (texts, next, engine) = (collector.texts.into_inner(), AtomicUsize::new(0), engine.clone().on_warning(|_| {}));
    let work = || {
        while let Some([name, mlir]) = texts.get(next.fetch_add(1, Relaxed)) {
            if engine.load_sought(&Sought::of_mlir(name, mlir)).is_err() {
                next.store(texts.len(), Relaxed);
            }
        }
    };
    thread::scope(|scope| {
        for _ in 1..thread::available_parallelism().map_or(1, usize::from).min(texts.len()) {
            drop(thread::Builder::new().spawn_scoped(scope, work));
        }
        work();
    });
    Ok(())
}
