//! Attention and its gradient.
//!
//! `rule` has a call's options as kernels see them, `sequence` and `blocks` say which scores a job goes through, and `scores` what
//! happens to each. All kernels share those, so an option works in every one of them.

mod backward;
mod blocks;
mod decode;
mod formula;
mod forward;
mod fp8;
mod pages;
mod params;
mod problem;
mod rule;
mod schema;
mod scores;
mod sequence;
mod softmax;
mod term;

use std::sync::LazyLock;

use mosaic::Feature;
use mosaic::operator::{Args, Operator, Plan};
use mosaic::prelude::*;
use mosaic::runtime::{AsView, AsViewMut, ViewMut};

use self::decode::DECODE_ATTENTION;
pub use self::decode::DecodeOptions;
use self::rule::Variant;
use self::schema::{ATTENTION, ATTENTION_BACKWARD, ATTENTION_FP8};
pub use self::term::Term;
use crate::{Half, Library, Real, Result};

pub(crate) static OPERATORS: &[&LazyLock<Operator>] =
    &[&ATTENTION, &ATTENTION_BACKWARD, &ATTENTION_FP8, &DECODE_ATTENTION];

/// What the plain kernels take.
trait Element: Real + Default {}

impl<T: Real + Default> Element for T {}

/// The tiles of a plain kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Tiles {
    /// The rows of a job, and the columns of a step.
    scores: [usize; 2],
    head_dims: [usize; 2],
}

impl Tiles {
    /// For a kernel that holds so many tiles of scores at once.
    fn plain<T>(plan: &Plan<'_>, head_dims: [usize; 2], held: usize, variant: &Variant) -> Self {
        let widest = head_dims[0].max(head_dims[1]);
        let scores = if size_of::<T>() > 2 || !plan.features().has(Feature::Wgmma) {
            [if widest > 128 && size_of::<T>() > 2 { 32 } else { 64 }, if widest > 64 { 16 } else { 32 }]
        } else {
            let halvings = usize::from(widest > 128)
                + usize::from(variant.is_heavy() || held > 1 && variant.has(rule::Input::Softcap));
            [128, (128 / held) >> halvings]
        };
        Self { scores, head_dims }
    }

    fn grid(self, jobs: usize) -> Grid {
        Grid::new(jobs, 2 * self.scores[0])
    }
}

/// The options of [`Library::attention`].
#[derive(Debug, Default)]
pub struct AttentionOptions<'a> {
    is_causal: bool,
    scale: Option<f32>,
    log_sum_exp: Option<ViewMut<'a, f32, 3>>,
}

impl<'a> AttentionOptions<'a> {
    /// Every query sees every key, and scores are divided by the square root of head_dim.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether a query sees only the keys up to its own position. The last query is at the position of the last key.
    pub fn causal(self, is_causal: bool) -> Self {
        Self { is_causal, ..self }
    }

    /// Multiplies the scores by this number instead.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Also writes the natural logarithm of each query's sum of exponentials, in the shape `[batch, heads, queries]`.
    pub fn log_sum_exp(self, to: &'a mut impl AsViewMut<f32, 3>) -> Self {
        Self { log_sum_exp: Some(to.as_view_mut()), ..self }
    }
}

impl Library {
    /// `out = softmax(q · kᵀ · scale) · v`. The axes of each are `[batch, heads, positions, head_dim]`.
    ///
    /// `k` and `v` may have fewer heads, each of which then serves that many neighbouring heads of `q`. A query that
    /// sees no key gets zeros, and a log-sum-exp of minus infinity. [`call`](Self::call) takes the operator's other options.
    pub fn attention<T: Half>(
        &self,
        stream: &Stream,
        q: &impl AsView<T, 4>,
        k: &impl AsView<T, 4>,
        v: &impl AsView<T, 4>,
        options: AttentionOptions<'_>,
        out: &mut impl AsViewMut<T, 4>,
    ) -> Result<()> {
        let args = Args::new().input("q", q).input("k", k).input("v", v).output("output", out);
        let args = args.set("causal", options.is_causal).set("scale", options.scale);
        self.runner().call(stream, &ATTENTION, args.set("log_sum_exp", options.log_sum_exp))
    }
}
