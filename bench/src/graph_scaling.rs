//! How a compile's time and memory grow from a graph of 200 ops on tensors to one of 2,000.

use anyhow::Result;

use crate::scaling::compare;

const MATRIX: &str = "tensor<256x256xf32>";

/// A function of `%v0` and `%w`, with `ops` ops in steps of `each`. Step `n` defines `%v{n + 1}`, and the last is returned.
fn steps(ops: usize, each: usize, step: impl Fn(usize) -> String) -> String {
    let (count, t) = (ops / each, MATRIX);
    let body: String = (0..count).map(step).collect();
    format!("func.func @main(%v0: {t}, %w: {t}) -> {t} {{\n{body}return %v{count} : {t}\n}}")
}

/// No two are equal, so no two kernels are.
fn constant(n: usize, ty: &str) -> String {
    format!("%c{n} = arith.constant dense<0.{:04}> : {ty}\n", n + 1)
}

/// Elementwise ops, each of which needs the last one's result.
fn chain(ops: usize) -> String {
    steps(ops, 4, |n| {
        format!(
            "{}%a{n} = arith.mulf %v{n}, %c{n} : {MATRIX}
             %b{n} = math.tanh %a{n} : {MATRIX}
             %d{n} = arith.addf %b{n}, %w : {MATRIX}
             %v{} = arith.subf %d{n}, %v{n} : {MATRIX}\n",
            constant(n, MATRIX),
            n + 1
        )
    })
}

/// Layers of a product, an activation, a norm and a residual.
fn layers(ops: usize) -> String {
    const ROW: &str = "tensor<256xf32>";
    steps(ops, 10, |n| {
        format!(
            "{}%z{n} = arith.constant dense<0.0> : {ROW}
             %p{n} = linalg.matmul ins(%v{n}, %w : {MATRIX}, {MATRIX}) outs(%c{n} : {MATRIX}) -> {MATRIX}
             %a{n} = math.tanh %p{n} : {MATRIX}
             %q{n} = arith.mulf %a{n}, %a{n} : {MATRIX}
             %s{n} = linalg.reduce {{ arith.addf }} ins(%q{n} : {MATRIX}) outs(%z{n} : {ROW}) dimensions = [1]
             %r{n} = math.rsqrt %s{n} : {ROW}
             %b{n} = linalg.broadcast ins(%r{n} : {ROW}) outs(%w : {MATRIX}) dimensions = [1]
             %m{n} = arith.mulf %a{n}, %b{n} : {MATRIX}
             %g{n} = arith.mulf %m{n}, %c{n} : {MATRIX}
             %h{n} = arith.maximumf %g{n}, %m{n} : {MATRIX}
             %v{} = arith.addf %h{n}, %v{n} : {MATRIX}\n",
            constant(n, MATRIX),
            n + 1
        )
    })
}

/// Branches from one tensor, which are added up.
fn fan_in(ops: usize) -> String {
    steps(ops, 4, |n| format!("{}%v{} = arith.addf %v{n}, %b{n} : {MATRIX}\n", branch(n), n + 1))
}

/// Branches from one tensor, each of which is a result.
fn fan_out(ops: usize) -> String {
    let branches = 0..ops / 3;
    let (body, types) = (String::from_iter(branches.clone().map(branch)), vec![MATRIX; branches.len()].join(", "));
    let results = Vec::from_iter(branches.map(|n| format!("%b{n}"))).join(", ");
    format!("func.func @main(%v0: {MATRIX}, %w: {MATRIX}) -> ({types}) {{\n{body}return {results} : {types}\n}}")
}

/// Three ops, which define `%b{n}`.
fn branch(n: usize) -> String {
    format!(
        "{}%a{n} = arith.mulf %v0, %c{n} : {MATRIX}
         %e{n} = math.exp %a{n} : {MATRIX}
         %b{n} = arith.subf %e{n}, %w : {MATRIX}\n",
        constant(n, MATRIX)
    )
}

pub fn run() -> Result<bool> {
    const OPS: [usize; 2] = [200, 2000];
    compare([
        ("a chain of 2,000 ops / 200", OPS.map(chain)),
        ("layers of 2,000 ops / 200", OPS.map(layers)),
        ("a sum of branches, 2,000 ops / 200", OPS.map(fan_in)),
        ("branches as results, 2,000 ops / 200", OPS.map(fan_out)),
    ])
}
