//! The Snake activation, `x + sin(a x)² / a`, and its gradient.

use mosaic::operator::{Operator, Plan, Result, Schema, export, for_type};
use mosaic::prelude::*;

#[kernel(threads = threads)]
fn snake<T: Float>(#[comptime] threads: usize, a: f32, x: &Tensor<T, 1>, y: &mut Tensor<T, 1>) {
    let i = thread::global_index();
    if i < y.len() {
        let wave = (a * x[i] as f32).sin();
        y[i] = (x[i] as f32 + wave * wave / a) as T;
    }
}

#[kernel(threads = threads)]
fn snake_backward<T: Float>(#[comptime] threads: usize, a: f32, [x, d_y]: [&Tensor<T, 1>; 2], d_x: &mut Tensor<T, 1>) {
    let i = thread::global_index();
    if i < d_x.len() {
        d_x[i] = (d_y[i] as f32 * (1.0 + (2.0 * a * x[i] as f32).sin())) as T;
    }
}

/// What both operators take.
fn schema(name: &str, doc: &str) -> Schema {
    Schema::new(name, doc)
        .types("T", "bf16|f16|f32")
        .input("x", "T[...]")
        .float("a", 1.0)
        .keywords()
        .int("threads", None)
        .optional()
        .parallel("...")
}

fn threads(plan: &Plan) -> Result<usize> {
    match plan.get::<Option<usize>>("threads")?.unwrap_or(256) {
        threads @ 1..=1024 => Ok(threads),
        other => Err(plan.check().bad_value("threads", format_args!("is {other}, and must be 1 to 1024"))),
    }
}

fn forward<T: Float>(plan: &Plan) -> Result<()> {
    let (x, y, threads) = (plan.input::<T, 1>("x")?, plan.output::<T, 1>("y")?, threads(plan)?);
    plan.launch(snake::<T>, threads, Grid::covering(y.len(), threads), (plan.get::<f32>("a")?, x, y))
}

fn backward<T: Float>(plan: &Plan) -> Result<()> {
    let inputs = [plan.input::<T, 1>("x")?, plan.input::<T, 1>("d_y")?];
    let (d_x, threads) = (plan.output::<T, 1>("d_x")?, threads(plan)?);
    plan.launch(snake_backward::<T>, threads, Grid::covering(d_x.len(), threads), (plan.get::<f32>("a")?, inputs, d_x))
}

fn operators() -> [Operator; 2] {
    let snake = schema("snake", "`x + sin(a * x)**2 / a`.").result("y", "T[...]").backward("snake_backward");
    let gradient = schema("snake_backward", "Its gradient.").input("d_y", "T[...]").result("d_x", "T[...]");
    [
        Operator::new(snake, |plan| for_type!(plan.dtype("T")?, T in [bf16, f16, f32] => forward::<T>(plan))),
        Operator::new(gradient, |plan| for_type!(plan.dtype("T")?, T in [bf16, f16, f32] => backward::<T>(plan))),
    ]
}

export!("mine", operators());
