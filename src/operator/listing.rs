//! Lists the kernels of precompiled plans without compiling them, to test that a set of configurations is closed.

use std::cell::RefCell;

use super::kernels::{Code, Kernels};
use super::recording::Recording;
use super::target::{Card, Target, Tracer};
use super::{Args, Operator, Result};
use crate::Arch;
use crate::pack::Sought;

/// Keeps the kernels that it has traced.
#[derive(Default)]
pub struct Lister(Kernels);

impl Lister {
    /// Shows `each` the label and the MLIR of every kernel of a call, whose results may be left out.
    pub fn list(
        &self,
        (arch, multiprocessors): (Arch, usize),
        operator: &Operator,
        args: Args<'_>,
        each: impl FnMut(&str, &str),
    ) -> Result<()> {
        let card = Card::precompiled(arch, multiprocessors);
        let tracer = Tracer { card, clusters: card.portable_clusters(), kernels: &self.0 };
        Recording::new(&Listing(tracer, RefCell::new(each)), operator, &operator.complete(args)?).map(drop)
    }
}

struct Listing<'a, F>(Tracer<'a>, RefCell<F>);

impl<F: FnMut(&str, &str)> Target for Listing<'_, F> {
    fn card(&self) -> Card {
        self.0.card
    }

    fn kernels(&self) -> &Kernels {
        self.0.kernels
    }

    fn make(&self, sought: Sought<'_>) -> crate::Result<Code> {
        self.0.make(sought)
    }

    fn observe(&self, kernel: &Code) {
        if let Code::Text { name, mlir, label } = kernel {
            self.1.borrow_mut()(label.as_ref().unwrap_or(name), mlir);
        }
    }
}
