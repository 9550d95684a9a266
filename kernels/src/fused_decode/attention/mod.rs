//! RoPE, the append to the KV cache, and attention for one new token of each sequence, in one kernel.

mod kernel;

use std::f32::consts::LOG2_E;
use std::sync::LazyLock;

use mosaic::operator::{Operator, Plan, Result, Schema, for_type, is_copyable};
use mosaic::prelude::*;

use self::kernel::{Config, MOST_QUERIES, decode_rope_attention};
use super::tuning::{ATTENTION_BLOCKS, ATTENTION_CLUSTER, ATTENTION_WARPS};

const MOST_HEAD_DIM: usize = 256;
const MOST_POSITIONS: usize = 1 << 30;

const DOC: &str = "Attention for one new token of each sequence, after RoPE. It adds the token to a KV cache at its position.

A cache is [batch, kv_heads, positions, head_dim], or with `page_table` [pages, kv_heads, page_size, head_dim]. A token whose
position is negative is padding, and gets zeros. `constant_cache` promises that no kernel which may still run writes any
argument but `q`, `k` and `v`, so that those can be read early.";

pub(super) static DECODE_ROPE_ATTENTION: LazyLock<Operator> = LazyLock::new(|| {
    let mut schema = Schema::new("decode_rope_attention", DOC)
        .types("T", "bf16|f16")
        .input("q", "T[batch, heads, head_dim]")
        .input("k", "T[batch, kv_heads, head_dim]")
        .input("v", "T[batch, kv_heads, head_dim]")
        .input("cos", "f32[rows, head_dim/2]")
        .input("sin", "f32[rows, head_dim/2]")
        .input("positions", "i32[batch]");
    for cache in ["k_cache", "v_cache"] {
        schema = schema.updated(cache, "T[pages, kv_heads, slots, head_dim]").when("page_table");
        schema = schema.or("T[batch, kv_heads, slots, head_dim]");
    }
    let schema = schema.input("page_table", "i32[batch, most_pages]").optional().keywords();
    let schema = schema.float("scale", None).optional().flag("constant_cache", false);
    let schema = schema.result("out", "T[batch, heads, head_dim]").parallel("heads kv_heads");
    Operator::new(schema, |plan| for_type!(plan.dtype("T")?, T in [bf16, f16] => attend::<T>(plan)))
});

fn attend<T: Float>(plan: &Plan<'_>) -> Result<()> {
    let (check, [batch, heads, head_dim]) = (plan.check(), plan.input::<T, 3>("q")?.shape());
    let kv_heads = plan.size("kv_heads")?;
    if !(1..=MOST_HEAD_DIM).contains(&head_dim) || !head_dim.is_multiple_of(16) {
        let rule = format_args!("has the head_dim {head_dim}, and must have a multiple of 16 up to {MOST_HEAD_DIM}");
        return Err(check.bad_value("q", rule));
    }
    if kv_heads == 0 || heads == 0 || !heads.is_multiple_of(kv_heads) {
        return Err(check.bad_value("k", format_args!("has {kv_heads} heads, which must divide the {heads} of `q`")));
    }
    let slots = plan.size("slots")?;
    let capacity = slots.saturating_mul(if plan.has("page_table")? { plan.size("most_pages")? } else { 1 });
    if capacity.max(slots) > MOST_POSITIONS || batch.saturating_mul(heads) > MOST_POSITIONS / ATTENTION_CLUSTER {
        return Err(check.bad_value("k_cache", format_args!("is too large, with {batch} times {capacity} positions")));
    }
    let scale = plan.get::<Option<f32>>("scale")?.unwrap_or((head_dim as f32).sqrt().recip());
    if !scale.is_finite() {
        return Err(check.bad_value("scale", format_args!("is {scale}, and must be finite")));
    }

    let [cos, sin] = [plan.input::<f32, 2>("cos")?, plan.input("sin")?];
    let [k_cache, v_cache] = [plan.output::<T, 4>("k_cache")?, plan.output("v_cache")?];
    // A copy is written just ahead of the kernel.
    let is_in_place = [cos, sin].iter().all(is_copyable) && is_copyable(&k_cache) && is_copyable(&v_cache);
    let room = capacity.min(plan.size("rows")?);
    let config = configure(plan, batch * heads, heads / kv_heads, [room, head_dim])?;
    let new = |name: &str| -> Result<_> { Ok(plan.aligned(plan.input::<T, 3>(name)?)?.reinterpret()?) };
    let angles = [plan.aligned(cos)?.reinterpret()?, plan.aligned(sin)?.reinterpret()?];
    let arguments = (
        [new("q")?, new("k")?, new("v")?],
        (angles, plan.input("positions")?, plan.input("page_table")?),
        (scale * LOG2_E, room as i32, plan.get::<bool>("constant_cache")? && is_in_place),
        [plan.aligned_mut(k_cache, true)?.reinterpret()?, plan.aligned_mut(v_cache, true)?.reinterpret()?],
        plan.output("out")?,
    );
    let grid = Grid::new(batch * heads / config.queries * config.blocks, ATTENTION_WARPS * warp::SIZE);
    plan.launch(decode_rope_attention::<T>, config, plan.early(grid), arguments)
}

/// Shares each key among as many queries as still fill the GPU. A cluster has one of two sizes, which keeps the kernels few.
fn configure(plan: &Plan<'_>, all_queries: usize, group: usize, [keys, head_dim]: [usize; 2]) -> Result<Config> {
    let alone = Config { team: (head_dim / 16).next_power_of_two().max(4), queries: 1, blocks: 1 };
    let (wanted, can_split) = (ATTENTION_BLOCKS * plan.multiprocessors(), keys > ATTENTION_WARPS * alone.step());
    let blocks = if can_split && plan.has_clusters() { ATTENTION_CLUSTER.min(plan.max_cluster_blocks()?) } else { 1 };
    let shares = group.is_multiple_of(MOST_QUERIES) && 4 * all_queries / MOST_QUERIES * blocks >= 3 * wanted;
    let queries = if shares { MOST_QUERIES } else { 1 };
    Ok(Config { queries, blocks: if all_queries / queries >= 2 * wanted { 1 } else { blocks }, ..alone })
}
