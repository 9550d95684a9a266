//! Activation functions and their derivatives.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI, LOG2_E};

use mosaic::operator::{Plan, Result};
use mosaic::prelude::*;

/// `gelu_tanh(x)` is `x * sigmoid(SLOPE * (x + CUBIC * x³))`.
const SLOPE: f32 = FRAC_2_SQRT_PI / FRAC_1_SQRT_2;
const CUBIC: f32 = 0.044_715;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Activation {
    Relu,
    Gelu,
    GeluTanh,
    Silu,
}

fn sigmoid(x: Tile<f32>) -> Tile<f32> {
    // A reciprocal would spend four more instructions on subnormal numbers.
    let root = ((x * -LOG2_E).exp2_approx() + 1.0).rsqrt_approx();
    root * root
}

impl Activation {
    pub const NAMES: [&str; 4] = ["relu", "gelu", "gelu_tanh", "silu"];

    /// The one that a call's argument `activation` names, if any.
    pub fn of(plan: &Plan<'_>) -> Result<Option<Self>> {
        let name = plan.get::<Option<String>>("activation")?;
        let mut all = Self::NAMES.into_iter().zip([Self::Relu, Self::Gelu, Self::GeluTanh, Self::Silu]);
        Ok(all.find(|(own, _)| Some(*own) == name.as_deref()).map(|(_, activation)| activation))
    }

    pub fn apply(self, x: Tile<f32>) -> Tile<f32> {
        self.with_slope(x)[0]
    }

    /// The function's value, and its derivative.
    pub fn with_slope(self, x: Tile<f32>) -> [Tile<f32>; 2] {
        match self {
            Self::Relu => [x.lt(0.0).select(0.0, x), x.gt(0.0).cast()],
            Self::Gelu => {
                let below = (x * FRAC_1_SQRT_2).erf().mul_add(0.5, 0.5);
                [x * below, (x * (SLOPE / 4.0)).mul_add((x * x * (-0.5 * LOG2_E)).exp2_approx(), below)]
            }
            Self::GeluTanh => {
                let gate = sigmoid((x * x).mul_add(CUBIC * SLOPE, SLOPE) * x);
                // Far out the gate is flat, and the square must not overflow beside that zero.
                let inner = (x * x).min(1e4).mul_add(3.0 * CUBIC * SLOPE, SLOPE);
                [x * gate, (x * gate * (1.0 - gate)).mul_add(inner, gate)]
            }
            Self::Silu => {
                let gate = sigmoid(x);
                [x * gate, (x * gate).mul_add(1.0 - gate, gate)]
            }
        }
    }

    /// The gradients of `gate` and `up`, from the gradient `dy` of `self(gate) * up`.
    pub fn gated_gradients(self, [gate, up, dy]: [Tile<f32>; 3]) -> [Tile<f32>; 2] {
        let [value, slope] = self.with_slope(gate);
        [dy * up * slope, dy * value]
    }
}
