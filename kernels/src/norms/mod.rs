//! RMSNorm and LayerNorm, each also with a residual that is added first, and their gradients.

mod kernels;

use std::sync::LazyLock;

use mosaic::operator::{Access, Args, Operator, Plan, Schema, absent, for_access, for_type};
use mosaic::prelude::*;
use mosaic::runtime::{AsView, AsViewMut, View};

use self::kernels::{layer_norm, rms_norm};
use crate::row_gradient::{Kind, row_gradient};
use crate::rows::{Operation, configure, shifted, skew};
use crate::{Library, Real, Result};

const ROWS: &str = "T[..., n]";

pub(crate) static OPERATORS: &[&LazyLock<Operator>] = &[
    &RMS_NORM,
    &RMS_NORM_BACKWARD,
    &LAYER_NORM,
    &LAYER_NORM_BACKWARD,
    &ADD_RMS_NORM,
    &ADD_RMS_NORM_BACKWARD,
    &ADD_LAYER_NORM,
    &ADD_LAYER_NORM_BACKWARD,
];

pub(crate) static RMS_NORM: LazyLock<Operator> = LazyLock::new(|| Norm::RMS.forward());
static RMS_NORM_BACKWARD: LazyLock<Operator> = LazyLock::new(|| Norm::RMS.backward());
static LAYER_NORM: LazyLock<Operator> = LazyLock::new(|| Norm::LAYER.forward());
static LAYER_NORM_BACKWARD: LazyLock<Operator> = LazyLock::new(|| Norm::LAYER.backward());
static ADD_RMS_NORM: LazyLock<Operator> = LazyLock::new(|| Norm::RMS.adding().forward());
static ADD_RMS_NORM_BACKWARD: LazyLock<Operator> = LazyLock::new(|| Norm::RMS.adding().backward());
static ADD_LAYER_NORM: LazyLock<Operator> = LazyLock::new(|| Norm::LAYER.adding().forward());
static ADD_LAYER_NORM_BACKWARD: LazyLock<Operator> = LazyLock::new(|| Norm::LAYER.adding().backward());

#[derive(Clone, Copy)]
struct Norm {
    /// Whether it is LayerNorm.
    is_centred: bool,
    /// Whether it takes a residual.
    adds: bool,
}

impl Norm {
    const RMS: Self = Self { is_centred: false, adds: false };
    const LAYER: Self = Self { is_centred: true, adds: false };

    fn adding(self) -> Self {
        Self { adds: true, ..self }
    }

    fn name(self) -> String {
        format!("{}{}_norm", if self.adds { "add_" } else { "" }, if self.is_centred { "layer" } else { "rms" })
    }

    fn vectors(self) -> &'static [&'static str] {
        if self.is_centred { &["weight", "bias"] } else { &["weight"] }
    }

    fn forward(self) -> Operator {
        let doc = match (self.is_centred, self.adds) {
            (false, false) => "`x / sqrt(mean(x²) + epsilon) * weight` along the last axis.",
            (true, false) => "`(x - mean(x)) / sqrt(variance(x) + epsilon) * weight + bias` along the last axis.",
            (false, true) => "`rms_norm(sum)` and `sum`, which is `x + residual`.",
            (true, true) => "`layer_norm(sum)` and `sum`, which is `x + residual`.",
        };
        let schema = Schema::new(&self.name(), doc).types("T", "bf16|f16|f32").input("x", ROWS);
        let schema = if self.adds { schema.input("residual", ROWS).gradient_is("d_x") } else { schema };
        let schema = self.vectors().iter().fold(schema, |schema, vector| schema.input(vector, "T[n]").optional());
        let schema = schema.keywords().float("epsilon", 1e-5).flag("batch_invariant", false).result("y", ROWS);
        let schema = if self.adds { schema.result("sum", ROWS) } else { schema };
        Operator::new(
            schema.parallel("...").backward(&(self.name() + "_backward")),
            move |plan| for_type!(plan.dtype("T")?, T in [bf16, f16, f32] => self.normalise::<T>(plan)),
        )
    }

    fn backward(self) -> Operator {
        let schema = Schema::new(&(self.name() + "_backward"), &format!("The gradients of `{}`.", self.name()));
        let schema = schema.types("T", "bf16|f16|f32").input(self.normalised(), ROWS).input("d_y", ROWS);
        let schema = if self.adds { schema.input("d_sum", ROWS).optional() } else { schema };
        let schema = schema.input("weight", "T[n]").optional().keywords().float("epsilon", 1e-5).result("d_x", ROWS);
        let schema = self.vectors().iter().fold(schema, |schema, vector| schema.gradient_of(vector, "T[n]"));
        Operator::new(
            schema.parallel("..."),
            move |plan| for_type!(plan.dtype("T")?, T in [bf16, f16, f32] => self.differentiate::<T>(plan)),
        )
    }

    /// The tensor whose rows are normalised.
    fn normalised(self) -> &'static str {
        if self.adds { "sum" } else { "x" }
    }

    fn normalise<T: Real>(self, plan: &Plan<'_>) -> Result<()> {
        let (x, y) = (plan.input::<T, 2>("x")?, plan.output::<T, 2>("y")?);
        let (residual, sum) =
            if self.adds { (plan.input("residual")?, plan.output("sum")?) } else { (absent()?, plan.scratch([0; 2])?) };
        let vectors = [plan.input::<T, 1>("weight")?, if self.is_centred { plan.input("bias")? } else { absent()? }];
        let others =
            [[&y, &sum].map(Access::of), vectors.each_ref().map(Access::of), [Access::of(&residual); 2]].concat();
        let operation = if self.is_centred { Operation::LayerNorm } else { Operation::RmsNorm };
        // A skewed row is summed in an order that depends on its address, and few rows do not repay the vectors' copies.
        let are_alike = skew(&y) == skew(&x) && (!self.adds || [skew(&residual), skew(&sum)] == [skew(&x); 2]);
        let can_skew =
            are_alike && x.shape()[0] >= 4 * plan.multiprocessors() && !plan.get::<bool>("batch_invariant")?;
        let config = configure(plan, operation, &x, &others, can_skew)?;
        let vectors = if config.is_skewed { shifted(plan, vectors, skew(&x))? } else { vectors };
        let config = if self.adds { config.with_residual() } else { config };
        let (grid, arguments) =
            (plan.early(config.grid(x.shape()[0])), (([x, residual], vectors), terms(plan)?, (y, sum)));
        for_access!(config.access, L => match self.is_centred {
            true => plan.launch(layer_norm::<T, L>, config, grid, arguments),
            false => plan.launch(rms_norm::<T, L>, config, grid, arguments),
        })
    }

    fn differentiate<T: Real>(self, plan: &Plan<'_>) -> Result<()> {
        let d_sum = if self.adds { plan.input("d_sum")? } else { absent()? };
        let inputs = ([plan.input(self.normalised())?, plan.input("d_y")?, d_sum], plan.input("weight")?, terms(plan)?);
        let vectors = self.vectors().iter().map(|vector| plan.output(&format!("d_{vector}"))).collect::<Result<_>>()?;
        let kind = if self.is_centred { Kind::LayerNorm } else { Kind::RmsNorm };
        row_gradient::<T>(plan, kind, inputs, plan.output("d_x")?, vectors)
    }
}

/// The argument of that name, if it is valid.
pub(crate) fn epsilon(plan: &Plan<'_>) -> Result<f32> {
    let epsilon = plan.get::<f32>("epsilon")?;
    if !(0.0..f32::INFINITY).contains(&epsilon) {
        return Err(plan
            .check()
            .bad_value("epsilon", format_args!("is {epsilon}, and must be finite and not negative")));
    }
    Ok(epsilon)
}

/// `epsilon`, and what turns a row's sum into its mean.
fn terms(plan: &Plan<'_>) -> Result<[f32; 2]> {
    Ok([epsilon(plan)?, (plan.size("n")? as f32).recip()])
}

impl Library {
    /// Writes `x / sqrt(mean(x²) + epsilon) * weight` for each row of `x` to `y`.
    pub fn rms_norm<T: Real>(
        &self,
        stream: &Stream,
        x: &impl AsView<T, 2>,
        weight: Option<View<'_, T>>,
        epsilon: f32,
        y: &mut impl AsViewMut<T, 2>,
    ) -> Result<()> {
        let args = Args::new().input("x", x).set("weight", weight).set("epsilon", epsilon);
        self.runner().call(stream, &RMS_NORM, args.output("y", y))
    }

    /// Writes `(x - mean(x)) / sqrt(variance(x) + epsilon) * weight + bias` for each row of `x` to `y`.
    pub fn layer_norm<T: Real>(
        &self,
        stream: &Stream,
        x: &impl AsView<T, 2>,
        weight: Option<View<'_, T>>,
        bias: Option<View<'_, T>>,
        epsilon: f32,
        y: &mut impl AsViewMut<T, 2>,
    ) -> Result<()> {
        let args = Args::new().input("x", x).set("weight", weight).set("bias", bias).set("epsilon", epsilon);
        self.runner().call(stream, &LAYER_NORM, args.output("y", y))
    }
}
