//! Drawing tokens from logits.

mod greedy;
mod kernel;

use std::f64::consts::LOG2_E;
use std::sync::LazyLock;

use mosaic::operator::{Access, Operator, Plan, Result, Schema, absent, for_access, for_type};
use mosaic::prelude::*;

use self::greedy::{BLOCKS, SPAN, WARPS, greatest_logit};
use self::kernel::{Config, EACH, sample};
use crate::precompiled::coarse;

/// Tokens are counted in `f32`.
const MOST_TOKENS: usize = 1 << 24;

const DOC: &str =
    "Draws a token from each row of `softmax(logits / temperature)`, by its number in [0, 1) from `uniform`.

`top_k` keeps the greatest logits, and `top_p` then the fewest of those that have this share of their probability. Ties
are kept together. With the temperature 0 the first greatest logit wins, and `uniform` may be left out.";

pub(crate) static OPERATORS: &[&LazyLock<Operator>] = &[&SAMPLE];

static SAMPLE: LazyLock<Operator> = LazyLock::new(|| {
    let schema = Schema::new("sample", DOC)
        .types("T", "bf16|f16|f32")
        .types("I", "i64|i32")
        .input("logits", "T[..., n]")
        .input("uniform", "f32[...]")
        .optional()
        .keywords()
        .float("temperature", 1.0)
        .int("top_k", None)
        .optional()
        .float("top_p", 1.0)
        .dtype("out_dtype", "I")
        .result("y", "I[...]")
        .parallel("...");
    Operator::new(
        schema,
        |plan| for_type!(plan.dtype("T")?, T in [bf16, f16, f32] => for_type!(plan.dtype("I")?, I in [i64, i32] => draw::<T, I>(plan))),
    )
});

fn draw<T: Float, I: Int>(plan: &Plan<'_>) -> Result<()> {
    let (check, logits) = (plan.check(), plan.input::<T, 2>("logits")?);
    let ([rows, length], temperature, top_p) =
        (logits.shape(), plan.get::<f64>("temperature")?, plan.get::<f32>("top_p")?);
    let (top_k, is_greedy) = (plan.get::<Option<i64>>("top_k")?.unwrap_or(i64::MAX), temperature == 0.0);
    if !(1..=MOST_TOKENS).contains(&length) {
        return Err(check.bad_value("logits", format_args!("has rows of {length}, and must have 1 to {MOST_TOKENS}")));
    }
    if !(0.0..f64::INFINITY).contains(&temperature) {
        return Err(
            check.bad_value("temperature", format_args!("is {temperature}, and must be finite and not negative"))
        );
    }
    if top_k < 1 {
        return Err(check.bad_value("top_k", format_args!("is {top_k}, and must be at least 1")));
    }
    if !(0.0..=1.0).contains(&top_p) {
        return Err(check.bad_value("top_p", format_args!("is {top_p}, and must be from 0 to 1")));
    }
    if !is_greedy && !plan.has("uniform")? {
        return Err(check.bad_value("uniform", "must be given, unless `temperature` is 0"));
    }
    let has_few_long_rows = length >= WARPS * SPAN && rows * BLOCKS <= 2 * plan.multiprocessors();
    let suits_cluster = is_greedy && has_few_long_rows && Access::of(&logits) == Access::Vectors;
    if suits_cluster && plan.has_clusters() && plan.max_cluster_blocks()? >= BLOCKS {
        let grid = plan.early(Grid::new(rows * BLOCKS, WARPS * warp::SIZE));
        return plan.launch(|()| greatest_logit::<T, I>(), (), grid, (logits, plan.output("y")?));
    }
    let scale = ((LOG2_E / temperature) as f32).clamp(f32::MIN_POSITIVE, f32::MAX);
    let terms = [scale, if top_k < length as i64 { top_k as f32 } else { 0.0 }, top_p];
    let threads =
        [32, 256].into_iter().find(|threads| length <= 2 * threads * EACH && !plan.is_precompiled()).unwrap_or(512);
    let config = Config {
        threads,
        bits: if T::DTYPE == mosaic::DType::BF16 {
            16
        } else if size_of::<T>() == 2 {
            20
        } else {
            32
        },
    };
    let arguments = ((logits, if is_greedy { absent()? } else { plan.input("uniform")? }), terms, plan.output("y")?);
    let grid = plan.early(Grid::new(rows, threads));
    for_access!(coarse(plan, Access::of(&logits)), L => plan.launch(sample::<T, I, L>, config, grid, arguments))
}
