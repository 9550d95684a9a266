//! The router's choice of experts, and its gradient. A warp takes each token.

use std::sync::LazyLock;

use mosaic::operator::{Operator, Plan, Result, Schema, for_type};
use mosaic::prelude::*;

const WARPS: usize = 4;
const DOC: &str =
    "`(gates, experts)`: each token's `top_k` greatest logits, as float32 scores and as indices, greatest first.

The scores are the `softmax` of all logits, or the `sigmoid` of each. `normalize` makes a token's gates add up to 1.";

pub(super) static ROUTE: LazyLock<Operator> = LazyLock::new(|| {
    let schema =
        Schema::new("moe_route", DOC).types("T", "bf16|f16|f32").input("logits", "T[..., n]").int("top_k", None);
    let schema = with_options(schema).result("gates", "f32[..., top_k]").result("experts", "i32[..., top_k]");
    Operator::new(
        schema.backward("moe_route_backward"),
        |plan| for_type!(plan.dtype("T")?, T in [bf16, f16, f32] => forward::<T>(plan)),
    )
});

pub(super) static ROUTE_BACKWARD: LazyLock<Operator> = LazyLock::new(|| {
    let schema = Schema::new("moe_route_backward", "The gradient of `moe_route`.").types("T", "bf16|f16|f32");
    let schema = schema.input("logits", "T[..., n]").input("gates", "f32[..., top]").input("experts", "i32[..., top]");
    let schema = with_options(schema.input("d_gates", "f32[..., top]")).result("d_logits", "T[..., n]");
    Operator::new(schema, |plan| for_type!(plan.dtype("T")?, T in [bf16, f16, f32] => backward::<T>(plan)))
});

fn with_options(schema: Schema) -> Schema {
    schema.keywords().choice("scores", &["softmax", "sigmoid"], "softmax").flag("normalize", true).parallel("...")
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Scoring {
    is_sigmoid: bool,
    normalizes: bool,
}

impl Scoring {
    fn of(plan: &Plan<'_>) -> Result<Self> {
        Ok(Self { is_sigmoid: plan.get::<String>("scores")? == "sigmoid", normalizes: plan.get("normalize")? })
    }

    /// Whether a gate depends on the logits of experts that were not chosen.
    fn reads_all(self) -> bool {
        !self.is_sigmoid && !self.normalizes
    }
}

/// `ln(sigmoid(x))`.
#[device]
fn log_sigmoid(x: f32) -> f32 {
    x.min(0.0) - (-x.abs()).exp().ln_1p()
}

/// The greatest of `term(0..count)`, and the sum of the exponentials of their differences from it.
#[device]
fn exponentials(count: usize, #[comptime] term: impl Fn(Val<usize>) -> Val<f32>) -> (f32, f32) {
    let (mut most, mut total) = (f32::MIN, 0.0f32);
    for at in (warp::lane()..count).step_by(warp::SIZE) {
        most = most.max(term(at));
    }
    let most = warp::max(most);
    for at in (warp::lane()..count).step_by(warp::SIZE) {
        total += (term(at) - most).exp();
    }
    (most, warp::sum(total))
}

#[kernel(threads = WARPS * warp::SIZE, resident = 4)]
fn moe_route<T: Float>(
    #[comptime] scoring: Scoring,
    logits: &Tensor<T, 2>,
    (gates, experts): (&mut Tensor<f32, 2>, &mut Tensor<i32, 2>),
) {
    let (token, lane, top) = (block::index() * WARPS + warp::index(), warp::lane(), gates.dim(1));
    grid::wait_for_previous();
    grid::start_next();
    if token < logits.dim(0) {
        // Keys are ordered as their logits, with NaNs on top, and then put the lower expert first. So no two are equal.
        let mut previous = u64::MAX;
        for choice in 0..top {
            let mut best = 0u64;
            for expert in (lane..logits.dim(1)).step_by(warp::SIZE) {
                let logit = logits[(token, expert)] as f32 + 0.0;
                let ordered = (logit < 0.0).select(!logit.to_bits(), logit.to_bits() | 1 << 31);
                let key = (logit.is_nan().select(u32::MAX - 1, ordered) as u64) << 32 | (!(expert as u32)) as u64;
                best = (key < previous).select(best.max(key), best);
            }
            previous = warp::max(best);
            if lane == choice % warp::SIZE {
                experts[(token, choice)] = (!(previous as u32)) as i32;
            }
        }
        let log_score = |choice: usize| {
            let logit = logits[(token, experts[(token, choice)])] as f32;
            if scoring.is_sigmoid { log_sigmoid(logit) } else { logit }
        };
        let (most, total) = if scoring.normalizes {
            exponentials(top, &log_score)
        } else if scoring.reads_all() {
            exponentials(logits.dim(1), |expert| logits[(token, expert)] as f32)
        } else {
            (val(0.0), val(1.0))
        };
        for choice in (lane..top).step_by(warp::SIZE) {
            gates[(token, choice)] = (log_score(choice) - most).exp() / total;
        }
    }
}

#[kernel(threads = WARPS * warp::SIZE, resident = 4)]
fn moe_route_backward<T: Float>(
    #[comptime] scoring: Scoring,
    (logits, experts, [gates, d_gates]): (&Tensor<T, 2>, &Tensor<i32, 2>, [&Tensor<f32, 2>; 2]),
    d_logits: &mut Tensor<T, 2>,
) {
    let (token, lane, top) = (block::index() * WARPS + warp::index(), warp::lane(), gates.dim(1));
    grid::wait_for_previous();
    grid::start_next();
    if token < logits.dim(0) {
        let logit = |expert: usize| logits[(token, expert)] as f32;
        let mut mean = 0.0f32;
        for choice in 0..top {
            mean += gates[(token, choice)] * d_gates[(token, choice)];
        }
        let (most, total) =
            if scoring.reads_all() { exponentials(logits.dim(1), &logit) } else { (val(0.0), val(1.0)) };
        for expert in (lane..logits.dim(1)).step_by(warp::SIZE) {
            let mut slope = 0.0f32;
            for choice in 0..top {
                if experts[(token, choice)] as usize == expert {
                    let d_gate = d_gates[(token, choice)];
                    slope = gates[(token, choice)] * if scoring.normalizes { d_gate - mean } else { d_gate };
                }
            }
            if scoring.is_sigmoid {
                slope /= 1.0 + logit(expert).exp();
            } else if scoring.reads_all() {
                slope -= mean * (logit(expert) - most).exp() / total;
            }
            d_logits[(token, expert)] = slope as T;
        }
    }
}

fn grid(plan: &Plan<'_>) -> Result<Grid> {
    Ok(plan.early(Grid::new(plan.size("...")?.div_ceil(WARPS), WARPS * warp::SIZE)))
}

fn forward<T: Float>(plan: &Plan<'_>) -> Result<()> {
    let (top, count) = (plan.get::<usize>("top_k")?, plan.size("n")?);
    if top > count {
        return Err(plan.check().bad_value("top_k", format_args!("is {top}, and there are {count} experts")));
    }
    let results = (plan.output::<f32, 2>("gates")?, plan.output::<i32, 2>("experts")?);
    plan.launch(moe_route::<T>, Scoring::of(plan)?, grid(plan)?, (plan.input::<T, 2>("logits")?, results))
}

fn backward<T: Float>(plan: &Plan<'_>) -> Result<()> {
    let gates = [plan.input::<f32, 2>("gates")?, plan.input("d_gates")?];
    let inputs = (plan.input::<T, 2>("logits")?, plan.input::<i32, 2>("experts")?, gates);
    plan.launch(moe_route_backward::<T>, Scoring::of(plan)?, grid(plan)?, (inputs, plan.output::<T, 2>("d_logits")?))
}
