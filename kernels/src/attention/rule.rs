//! The options of a call as its kernels get them. A kernel has parameters and code only for those that are used.

use mosaic::DType;
use mosaic::dsl::{DynParams, DynTensor, DynType, Scalar};
use mosaic::prelude::*;

use super::formula::Formula;

/// A parameter that a kernel may have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Input {
    Scale,
    Softcap,
    /// How many keys a query sees before its own position, and after it.
    Left,
    Right,
    /// The share of the weights that are dropped, in units of 2⁻³², and the factor of the others.
    Dropped,
    Boost,
    Seed,
    Sinks,
    /// These two have the axes batch, head, row and column, where the rows are those of the kernel's scores.
    Bias,
    Mask,
    /// What a formula looks up.
    Table(usize),
    /// `query_starts`, `key_starts` and `key_lengths`.
    Bounds(usize),
    /// What [`list_tiles`](super::sequence::list_tiles) leaves.
    Tiles,
    /// What [`list_blocks`](super::blocks::list_blocks) leaves.
    Blocks,
    /// The page table, and the number of pages and of positions in each.
    Pages,
    PageCount,
    PageSize,
    /// In the keys' pool (0) or the values' (1), the rows between pages (0), heads (1) or positions (2).
    PoolStep(usize, usize),
}

/// What the rows of a kernel's scores are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) enum Side {
    #[default]
    Queries,
    Keys,
}

/// All of a call's options that decide a kernel's code.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Variant {
    pub side: Side,
    pub inputs: Vec<Input>,
    pub types: Vec<DynType>,
    /// Whether the first query is at the position of the first key. Otherwise the last is at that of the last.
    pub is_top_left: bool,
    /// Whether the sequences of queries, and of keys, lie end to end in a batch of one.
    pub is_packed: [bool; 2],
    /// Whether what follows a sequence in its tensors may be anything but their end.
    pub is_ragged: bool,
    /// Whether the scale is no positive, normal number, so that it cannot be applied after the greatest score is found.
    pub has_odd_scale: bool,
    /// The side of a block of [`Input::Blocks`].
    pub granule: usize,
    pub score_mod: Option<Formula>,
    pub mask_mod: Option<Formula>,
}

impl Variant {
    pub fn has(&self, input: Input) -> bool {
        self.inputs.contains(&input)
    }

    /// Whether some keys are hidden other than by their distance.
    pub fn has_pattern(&self) -> bool {
        self.has(Input::Mask) || self.mask_mod.is_some()
    }

    /// Whether the scores are more than a multiple of the products or of their tangents.
    pub fn changes_scores(&self) -> bool {
        self.has_odd_scale || self.has(Input::Bias) || self.score_mod.is_some()
    }

    /// Whether each score costs many registers.
    pub fn is_heavy(&self) -> bool {
        let gathers = self.mask_mod.as_ref().is_some_and(Formula::gathers);
        let has_wide_table = self
            .inputs
            .iter()
            .zip(&self.types)
            .any(|it| matches!(it, (Input::Table(_), DynType::Tensor(DType::I64, _))));
        self.changes_scores() || gathers || has_wide_table || self.has(Input::Mask) || self.has(Input::Dropped)
    }
}

/// A [`Variant`] with its parameters, inside a kernel.
#[derive(Clone, Copy, Debug)]
pub(super) struct Rule<'a> {
    pub variant: &'a Variant,
    params: &'a DynParams,
}

impl<'a> Rule<'a> {
    pub fn new(variant: &'a Variant, params: &'a DynParams) -> Self {
        Self { variant, params }
    }

    fn position(self, input: Input) -> Option<usize> {
        self.variant.inputs.iter().position(|&other| other == input)
    }

    pub fn scalar<T: Scalar>(self, input: Input) -> Option<Val<T>> {
        Some(self.params.scalar(self.position(input)?).to_val())
    }

    /// A number that the variant is known to have.
    pub fn given<T: Scalar>(self, input: Input) -> Val<T> {
        self.params.scalar(self.position(input).unwrap_or(usize::MAX)).to_val()
    }

    pub fn tensor(self, input: Input) -> Option<DynTensor> {
        Some(self.params.tensor(self.position(input)?))
    }

    pub fn is_by_queries(self) -> bool {
        self.variant.side == Side::Queries
    }
}
