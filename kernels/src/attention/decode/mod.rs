//! Attention for one new token of each sequence. Blocks share out the keys, and a second kernel merges their results.

mod kernels;

use std::sync::LazyLock;

use mosaic::operator::{Args, Autocast, Operator, Plan, Schema, for_type};
use mosaic::prelude::*;
use mosaic::runtime::{AsView, AsViewMut, View};

use self::kernels::{Config, Merging, decode_attention, decode_paged_attention, merge_decoded};
use super::Element;
use super::pages::keys_and_values;
use super::problem::{LONGEST, head_dims, score_options, window};
use super::rule::Input;
use crate::{Half, Library, Result};

/// The elements of the keys of one step, and so of its values.
const STEP_ELEMENTS: usize = 8192;
/// The keys of a part, where the parts may not depend on the batch.
const FIXED_PART: usize = 512;

pub(super) static DECODE_ATTENTION: LazyLock<Operator> = LazyLock::new(|| {
    let doc = "Attention for one new token. `q` is [batch, heads, head_dim], and `k` and `v` are [batch, kv_heads, positions, \
               head_dim], or pages of that form. `lengths` says how many positions each sequence uses.";
    let schema = Schema::new("decode_attention", doc)
        .types("T", "bf16|f16")
        .input("q", "T[batch, heads, head_dim]")
        .input("k", "T[pages, kv_heads, keys, head_dim]")
        .when("page_table")
        .or("T[batch, kv_heads, keys, head_dim]")
        .input("v", "T[pages, kv_heads, keys, value_dim]")
        .when("page_table")
        .or("T[batch, kv_heads, keys, value_dim]")
        .input("lengths", "i32|i64[batch]")
        .optional()
        .keywords()
        .float("scale", None)
        .optional()
        .input("page_table", "i32|i64[batch, most_pages]")
        .optional()
        .int("window", None)
        .optional()
        .float("softcap", None)
        .optional()
        .input("sinks", "bf16|f16|f32[heads]")
        .optional()
        .flag("batch_invariant", false)
        .result("out", "T[batch, heads, value_dim]")
        .parallel("batch")
        .parallel("heads kv_heads")
        .autocast(Autocast::Lower);
    Operator::new(schema, |plan| for_type!(plan.dtype("T")?, T in [bf16, f16] => decode::<T>(plan)))
});

/// The choices of [`Library::decode_attention`].
#[derive(Clone, Copy, Debug, Default)]
pub struct DecodeOptions<'a> {
    lengths: Option<View<'a, i32>>,
    scale: Option<f32>,
}

impl<'a> DecodeOptions<'a> {
    /// Every sequence uses all its keys, and scores are divided by the square root of head_dim.
    pub fn new() -> Self {
        Self::default()
    }

    /// How many of its first keys each sequence uses. The default is all. What lies after them is never read, and a
    /// length that is negative or too long is a failed check, which the stream reports.
    pub fn lengths(self, lengths: View<'a, i32>) -> Self {
        Self { lengths: Some(lengths), ..self }
    }

    /// The factor of the scores. The default is one over the square root of head_dim.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale: Some(scale), ..self }
    }
}

impl Library {
    /// Writes `softmax(scale * q · kᵀ) · v` to `out`, for one query of each head of each sequence.
    ///
    /// The axes of `q` and `out` are the sequence, the head and head_dim. Those of `k` and `v` are the sequence, the head, the
    /// position and head_dim. They may have fewer heads than `q`, each of which then serves a group of adjacent queries. A
    /// sequence with no keys gets zeros. [`call`](Self::call) takes the operator's other options.
    pub fn decode_attention<T: Half>(
        &self,
        stream: &Stream,
        q: &impl AsView<T, 3>,
        k: &impl AsView<T, 4>,
        v: &impl AsView<T, 4>,
        options: DecodeOptions<'_>,
        out: &mut impl AsViewMut<T, 3>,
    ) -> Result<()> {
        let args = Args::new().input("q", q).input("k", k).input("v", v).output("out", out);
        self.runner().call(stream, &DECODE_ATTENTION, args.set("lengths", options.lengths).set("scale", options.scale))
    }
}

fn decode<T: Element>(plan: &Plan<'_>) -> Result<()> {
    let (mut params, q, is_paged) = (score_options(plan)?, plan.input::<T, 3>("q")?, plan.has("page_table")?);
    let ([sequences, queries, _], heads) = (q.shape(), plan.size("kv_heads")?);
    let capacity = plan.size("keys")?.saturating_mul(if is_paged { plan.size("most_pages")? } else { 1 });
    if capacity > 2 * LONGEST {
        return Err(plan.check().bad_value("k", format_args!("has {capacity} positions, and may have 2^30")));
    }
    let before = window(plan)?;
    before.into_iter().for_each(|before| params.add_number(Input::Left, before as i32));
    plan.tensor("lengths")?.into_iter().for_each(|lengths| params.add_tensor(Input::Bounds(2), lengths));
    let ([k, v], head_dims) = (keys_and_values::<T>(plan, &mut params)?, head_dims(plan)?);

    let (pairs, group) = (sequences * heads, queries / heads.max(1));
    let keys = STEP_ELEMENTS / head_dims[0].max(head_dims[1]).next_power_of_two().max(64);
    let span = plan.get::<bool>("batch_invariant")?.then_some(FIXED_PART / keys);
    let config = Config { head_dims, queries: if is_paged && group <= 8 { 8 } else { 16 }, keys, span };
    let (bands, seen) = (group.div_ceil(config.queries), before.map_or(capacity, |before| capacity.min(before + 1)));
    let parts = span.map_or_else(
        || parts_of_cache(plan, config, is_paged, pairs * bands, seen),
        |_| seen.div_ceil(FIXED_PART).max(1),
    );
    let (mut sums, mut totals) =
        plan.scratch::<f32, 4>([pairs, parts, group, head_dims[1] + 8])?.split_at(3, head_dims[1])?;
    let (attend, threads) = match is_paged {
        true => (params.kernel(plan, decode_paged_attention::<T>, config)?, warpgroup::SIZE),
        false => (params.kernel(plan, decode_attention::<T>, config)?, warp::SIZE),
    };
    attend.launch(
        plan.early(Grid::new([pairs, parts, bands], threads)),
        (q, [k, v], (heads as u32, capacity as i32), [&mut sums, &mut totals], &*params.args()),
    )?;

    let at_a_time = if span.is_some() || plan.is_precompiled() { 16 } else { parts.next_power_of_two().min(32) };
    let width = head_dims[1].next_power_of_two();
    let warps = (at_a_time * width / 1024).clamp(1, 8);
    let params = params.only(|input| matches!(input, Input::Sinks | Input::Bounds(_)));
    let results = [sums.as_view().permute([0, 2, 1, 3])?, totals.as_view().permute([0, 2, 1, 3])?];
    params.kernel(plan, merge_decoded::<T>, Merging { tile: [at_a_time, width / warps], warps })?.launch(
        plan.early(Grid::new(sequences * queries, warps * warp::SIZE)),
        (results, capacity as i32, plan.output::<T, 3>("out")?, &*params.args()),
    )
}

/// How many blocks share so many keys of each of `heads`.
fn parts_of_cache(plan: &Plan<'_>, config: Config, is_paged: bool, heads: usize, keys: usize) -> usize {
    // The driver keeps 1 KiB of a block's shared memory, and its tiles are aligned to as much.
    let shared_bytes = 2 * (2 * STEP_ELEMENTS + config.queries * config.head_dims[0]) + 2048;
    let (multiprocessors, heads) = (plan.multiprocessors(), heads.max(1));
    let resident =
        if is_paged { kernels::PAGED_RESIDENT } else { (plan.features().shared_bytes() + 1024) / shared_bytes };
    let room = multiprocessors * resident;
    // A last wave of few blocks could not keep the memory busy.
    let fills = |parts: &usize| 5 * (parts * heads) >= 4 * (parts * heads).next_multiple_of(room) && *parts > 0;
    let parts = (1..=4).map(|waves| waves * room / heads).find(fills).unwrap_or(1);
    // More parts take longer to merge.
    parts.min((2 * multiprocessors / heads).max(64)).min(keys / (2 * config.keys)).max(1)
}
