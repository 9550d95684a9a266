//! Lists the kernels of precompiled plans without compiling them, to test that a set of configurations is closed.

use super::kernels::{Code, Kernels};
use super::recording::Recording;
use super::target::{Card, Tracer};
use super::{Args, Operator, Result};
use crate::Arch;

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
        mut each: impl FnMut(&str, &str),
    ) -> Result<()> {
        let card = Card::precompiled(arch, multiprocessors);
        let target = Tracer { card, clusters: card.portable_clusters(), kernels: &self.0 };
        for launch in Recording::new(&target, operator, &operator.complete(args)?)?.launches {
            if let Code::Text { name, mlir, label } = &*launch.code {
                each(label.as_ref().unwrap_or(name), mlir);
            }
        }
        Ok(())
    }
}
