//! A mixture of experts, each a gated feed-forward layer: the tokens' choices are sorted by expert, gathered, multiplied in
//! groups, and added up again by token.

mod route;
mod rows;

use std::sync::LazyLock;

use mosaic::operator::{Autocast, Operator, Plan, Result, Schema, for_type};
use mosaic::prelude::*;
use mosaic::runtime::{AsViewMut, View, ViewMut};

use self::rows::{combine, gather, through_unit};
use crate::Half;
use crate::activation::Activation;
use crate::counting_sort::{Sorted, sort};
use crate::fp8::{ScaledRows, ScaledWeights};
use crate::grouped::{Groups, Product, Rows, Weights, in_lines, weight_gradient};

pub(crate) static OPERATORS: &[&LazyLock<Operator>] =
    &[&MOE, &MOE_BACKWARD, &MOE_FP8, &route::ROUTE, &route::ROUTE_BACKWARD];

const DOC: &str = "For each token, the sum over its `experts` of that one's `gated_mlp` times its gate. A negative expert is left out.

With `fp8`, it quantises the products' operands in blocks, except for the weights' gradients.";
const OF_FP8: &str =
    "`moe` for weights in fp8, with scales as in `linear_fp8`. It quantises the activations in blocks of 1x128.";
const HIDDEN: &str = "T[..., top, hidden]";
/// Each weight, its scales and its axes.
const WEIGHTS: [[&str; 3]; 3] = [
    ["gate_weight", "gate_scales", "groups, hidden, k"],
    ["up_weight", "up_scales", "groups, hidden, k"],
    ["down_weight", "down_scales", "groups, n, hidden"],
];

static MOE: LazyLock<Operator> = LazyLock::new(|| {
    let schema = with_options(with_weights(inputs("moe", DOC))).flag("fp8", false).result("y", "T[..., n]");
    let schema = schema.saved("gate", HIDDEN).saved("up", HIDDEN).autocast(Autocast::Lower).backward("moe_backward");
    Operator::new(schema, |plan| for_type!(plan.dtype("T")?, T in [bf16, f16] => of_halves::<T>(plan)))
});

static MOE_BACKWARD: LazyLock<Operator> = LazyLock::new(|| {
    let schema = with_weights(inputs("moe_backward", "The gradients of `moe`.")).input("d_y", "T[..., n]");
    let schema = with_options(schema.input("gate", HIDDEN).input("up", HIDDEN)).flag("fp8", false);
    let schema = schema.gradient_of("x", "T[..., k]").gradient_of("gates", "f32[..., top]");
    let schema = WEIGHTS.iter().fold(schema, |schema, [name, _, axes]| schema.gradient_of(name, &format!("T[{axes}]")));
    Operator::new(schema, |plan| for_type!(plan.dtype("T")?, T in [bf16, f16] => backward::<T>(plan)))
});

static MOE_FP8: LazyLock<Operator> = LazyLock::new(|| {
    let schema = WEIGHTS.iter().fold(inputs("moe_fp8", OF_FP8), |schema, [name, scales, axes]| {
        schema.input(name, &format!("f8e4m3[{axes}]")).input(scales, &format!("f32[*of_{name}]"))
    });
    let schema = with_options(schema).result("y", "T[..., n]").autocast(Autocast::Lower).parallel("...");
    Operator::new(schema, |plan| for_type!(plan.dtype("T")?, T in [bf16, f16] => of_fp8::<T>(plan)))
});

fn inputs(name: &str, doc: &str) -> Schema {
    let schema = Schema::new(name, doc).types("T", "bf16|f16").types("I", "i32|i64").input("x", "T[..., k]");
    schema.input("gates", "f32[..., top]").input("experts", "I[..., top]")
}

fn with_weights(schema: Schema) -> Schema {
    let schema = WEIGHTS.iter().fold(schema, |schema, [name, _, axes]| schema.input(name, &format!("T[{axes}]")));
    schema.parallel_if("hidden", "!fp8")
}

fn with_options(schema: Schema) -> Schema {
    schema.keywords().choice("activation", &Activation::NAMES, "silu")
}

/// What the products of one pass share.
struct Layer<'a> {
    plan: &'a Plan<'a>,
    sorted: Sorted<'a>,
    groups: Groups<'a>,
    activation: Activation,
    is_fp8: bool,
}

impl<'a> Layer<'a> {
    fn new(plan: &'a Plan<'a>, is_fp8: bool) -> Result<Self> {
        let sorted = sort(plan, "experts", plan.size("groups")?)?;
        let groups = Groups::list(plan, sorted.sizes, sorted.order.len(), is_fp8)?;
        Ok(Self { plan, sorted, groups, activation: Activation::of(plan)?.unwrap_or(Activation::Silu), is_fp8 })
    }

    /// Temporary matrices with a row for each place.
    fn scratch<T: Half>(&self, count: usize, axis: &str) -> Result<ViewMut<'a, T, 3>> {
        in_lines(self.plan, [count, self.sorted.order.len(), self.plan.size(axis)?])
    }

    fn product<'b, T: Half>(&'b self, y: &'b mut ViewMut<'_, T, 3>, index: usize) -> Result<Product<'b, T>> {
        Product::plain(Some(self.groups), y.as_view_mut().slice(0, index..=index)?.with_rank()?)
    }

    /// Writes `x` times the weights of this name, which are not transposed, to one matrix of `y`.
    fn backwards<T: Half>(&self, x: View<'_, T, 2>, name: &str, y: &mut ViewMut<'_, T, 3>, index: usize) -> Result<()> {
        let Self { plan, is_fp8, .. } = *self;
        let weights = Weights::new(plan, plan.input(name)?.permute([0, 2, 1])?, None, is_fp8)?;
        self.product(y, index)?.of(plan, Rows::new(plan, x, is_fp8)?, weights)
    }

    fn forward<T: Half>(&self, [first, second]: [Weights<'_, T>; 2], saved: [ViewMut<'_, T, 2>; 2]) -> Result<()> {
        let Self { plan, sorted: Sorted { order, places, .. }, is_fp8, .. } = *self;
        // A token is quantised once, for all its choices.
        let x = match Rows::new(plan, plan.input("x")?, is_fp8)? {
            Rows::Half(x) => Rows::Half(gather(plan, x, order)?),
            Rows::Fp8(x) => {
                Rows::Fp8(ScaledRows { values: gather(plan, x.values, order)?, scales: gather(plan, x.scales, order)? })
            }
        };
        let (mut units, mut outputs) = (self.scratch(1, "hidden")?, self.scratch(1, "n")?);
        Product { gate: Some((self.activation, saved)), ..self.product(&mut units, 0)? }.of(plan, x, first)?;
        self.product(&mut outputs, 0)?.of(plan, Rows::new(plan, units.into_shared().with_rank()?, is_fp8)?, second)?;
        combine(plan, (outputs.into_shared(), places, plan.input("gates")?), plan.output("y")?)
    }
}

fn of_halves<T: Half>(plan: &Plan<'_>) -> Result<()> {
    let is_fp8 = plan.get("fp8")?;
    let first = Weights::new(plan, plan.input::<T, 3>("gate_weight")?, Some(plan.input("up_weight")?), is_fp8)?;
    let second = Weights::new(plan, plan.input("down_weight")?, None, is_fp8)?;
    Layer::new(plan, is_fp8)?.forward([first, second], [plan.output("gate")?, plan.output("up")?])
}

fn of_fp8<T: Half>(plan: &Plan<'_>) -> Result<()> {
    let [gate, up, down] = WEIGHTS.map(|[name, scales, _]| ScaledWeights::given(plan, name, scales));
    let (gate, up, down) = (gate?, up?, down?);
    if gate.scaling != up.scaling {
        return Err(plan
            .check()
            .bad_value("up_scales", "must be for rows, 1x128 or larger blocks, as `gate_scales` are"));
    }
    let weights = [Weights::<T>::Fp8([gate, up]), Weights::Fp8([down; 2])];
    Layer::new(plan, true)?.forward(weights, [plan.scratch([0, 0])?, plan.scratch([0, 0])?])
}

/// The router's gate is applied between the products. Its gradient then comes from the gated unit, and the experts' outputs
/// need not be kept.
fn backward<T: Half>(plan: &Plan<'_>) -> Result<()> {
    let layer = Layer::new(plan, plan.get("fp8")?)?;
    let Layer { sorted: Sorted { order, places, .. }, groups, .. } = layer;
    let (d_y, mut slopes) = (gather(plan, plan.input::<T, 2>("d_y")?, order)?, layer.scratch(1, "hidden")?);
    layer.backwards(d_y, "down_weight", &mut slopes, 0)?;
    let inputs = [plan.input("gate")?, plan.input("up")?, slopes.into_shared().with_rank()?];
    let all = through_unit(plan, layer.activation, inputs, order)?;
    let matrix = |index: usize| all.slice(0, index..=index)?.with_rank::<2>();
    let (d_gate, d_up, units) = (matrix(0)?, matrix(1)?, matrix(2)?);

    weight_gradient(plan, groups, [d_y, units], plan.output("d_down_weight")?)?;
    if plan.has("d_gate_weight")? || plan.has("d_up_weight")? {
        let x = gather(plan, plan.input("x")?, order)?;
        weight_gradient(plan, groups, [d_gate, x], plan.output("d_gate_weight")?)?;
        weight_gradient(plan, groups, [d_up, x], plan.output("d_up_weight")?)?;
    }
    if !plan.has("d_x")? {
        return Ok(());
    }
    let mut parts = layer.scratch(2, "k")?;
    layer.backwards(d_gate, "gate_weight", &mut parts, 0)?;
    layer.backwards(d_up, "up_weight", &mut parts, 1)?;
    combine(plan, (parts.into_shared(), places, plan.input("gates")?), plan.output("d_x")?)
}
