//! Kernels that are compiled for the views that they are likely to get, and again for others.

use serde::{Deserialize, Serialize};

/// What the code for a tensor parameter takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum ViewKind {
    /// A view that TMA can take.
    RowMajor,
    /// One that TMA can take once its last two axes are swapped.
    ColumnMajor,
    /// Every view.
    Any,
}

/// Which code to make of a program. The default is the whole program, for the views that its types suggest.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Variant {
    /// The only kernel to compile, by its position in [`Artifact::kernels`](crate::Artifact::kernels).
    pub kernel: Option<usize>,
    /// Those of its parameters, by position, whose views are of another kind.
    pub views: Vec<(usize, ViewKind)>,
}

impl Variant {
    /// The kind of view that it names for this parameter.
    pub fn kind(&self, param: usize) -> Option<ViewKind> {
        self.views.iter().find(|&&(own, _)| own == param).map(|&(_, kind)| kind)
    }
}
