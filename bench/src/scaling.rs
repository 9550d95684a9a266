//! How a compile's time and memory grow when its input becomes ten times as large.

use anyhow::Result;

use crate::measure::{Target, report};
use crate::workers::cost;

const GEMM: &str = include_str!("../../examples/gemm.mlir");

fn module(kernels: impl Iterator<Item = String>) -> String {
    format!("gpu.module @m {{\n{}}}", kernels.collect::<String>())
}

/// The example's aliases, and that many copies of its kernel in one module.
fn gemms(count: usize) -> String {
    let (aliases, rest) = GEMM.split_once("\nmodule ").unwrap_or_default();
    let kernel = rest
        .find("    gpu.func")
        .zip(rest.find("\n    }\n"))
        .map_or("", |(start, end)| &rest[start..end + "\n    }\n".len()]);
    format!("{aliases}\n{}", module((0..count).map(|copy| kernel.replacen("@", &format!("@copy{copy}_"), 1))))
}

/// A kernel of that many checked steps, each of which needs the last one's result.
fn kernel(name: usize, steps: usize) -> String {
    let step = |n: usize| {
        format!(
            "%word{n} = memref.load %x[%at{n}] : memref<?xindex>
             %at{next} = arith.xori %word{n}, %at0 : index
             %inside{n} = arith.cmpi ult, %at{next}, %len : index
             cf.assert %inside{n}, \"outside\"\n",
            next = n + 1
        )
    };
    format!(
        "gpu.func @k{name}(%x: memref<?xindex>, %len: index) kernel {{\n%at0 = gpu.global_id x\n{}\
         memref.store %at{steps}, %x[%at0] : memref<?xindex>\ngpu.return }}\n",
        (0..steps).map(step).collect::<String>()
    )
}

/// A kernel that adds up that many checked loads, and then runs `end`.
fn sum(loads: usize, end: &str) -> String {
    const X: &str = "memref<?xf32, strided<[?]>>";
    let load = |n: usize| {
        format!(
            "%at{n} = affine.apply affine_map<(t) -> (t + {n})>(%t)
             %inside{n} = arith.cmpi ult, %at{n}, %len : index
             %word{n} = arith.index_cast %at{n} : index to i64
             \"mosaic.assert\"(%inside{n}, %word{n}) {{message = \"{{}} is outside\"}} : (i1, i64) -> ()
             %x{n} = memref.load %x[%at{n}] : {X}
             %sum{} = arith.addf %sum{n}, %x{n} : f32\n",
            n + 1
        )
    };
    format!(
        "gpu.func @sum(%x: {X}, %len: index, %sum0: f32) kernel {{\n%t = gpu.global_id x\n{}{end}
         memref.store %sum{loads}, %x[%t] : {X}\ngpu.return }}\n",
        (0..loads).map(load).collect::<String>()
    )
}

/// A block's softmax of one row.
fn softmax(width: usize) -> String {
    format!(
        r#"!row = tensor<1x{width}xf32>
        !one = tensor<1x1xf32>
        gpu.module @m {{ gpu.func @softmax(%x: memref<?xf32>, %y: memref<?xf32>, %at: index, %fill: f32)
            kernel attributes {{known_block_size = array<i32: 128, 1, 1>}} {{
          %row = "mosaic.load"(%x, %fill, %at) : (memref<?xf32>, f32, index) -> !row
          %max = "mosaic.reduce"(%row) {{kind = "maxnumf", axis = 1}} : (!row) -> !one
          %maxima = "mosaic.broadcast"(%max) : (!one) -> !row
          %below = arith.subf %row, %maxima : !row
          %weights = math.exp %below : !row
          %sum = "mosaic.reduce"(%weights) {{kind = "add", axis = 1}} : (!row) -> !one
          %sums = "mosaic.broadcast"(%sum) : (!one) -> !row
          %shares = arith.divf %weights, %sums : !row
          "mosaic.store"(%shares, %y, %at) : (!row, memref<?xf32>, index) -> ()
          gpu.return
        }} }}"#
    )
}

pub fn run() -> Result<bool> {
    compare([
        ("10 GEMMs / 1", [1, 10].map(gemms)),
        ("1,000 kernels / 100", [100, 1000].map(|count| module((0..count).map(|name| kernel(name, 2))))),
        ("1,000 dependent checked loads / 100", [100, 1000].map(|steps| module([kernel(0, steps)].into_iter()))),
        ("1,000 independent checked loads / 100", [100, 1000].map(|loads| module([sum(loads, "")].into_iter()))),
        ("the same before a barrier", [100, 1000].map(|loads| module([sum(loads, "gpu.barrier")].into_iter()))),
        ("a softmax of 577 columns / 58", [58, 577].map(softmax)),
        ("a softmax of 10,007 columns / 1,000", [1000, 10_007].map(softmax)),
    ])
}

/// Each case has its name, a small program and one that is ten times as large.
pub fn compare(cases: impl IntoIterator<Item = (&'static str, [String; 2])>) -> Result<bool> {
    // This brings the compiler's code into memory.
    cost(&gemms(1))?;
    let mut all_met = true;
    for (what, [small, large]) in cases {
        let (small, large) = (cost(&small)?, cost(&large)?);
        for (at, (measure, unit)) in [("time", "s"), ("memory", "MiB")].into_iter().enumerate() {
            let details = format!("{:.2} and {:.2} {unit}", large[at], small[at]);
            all_met &= report(&format!("{measure} of {what}"), large[at] / small[at], Target::AtMost(15.0), &details);
        }
    }
    Ok(all_met)
}
