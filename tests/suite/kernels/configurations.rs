//! The quantised and grouped products at the sizes of real models. They are captured and never run, so this checks only that each
//! configuration compiles with no spill and no serialised `wgmma`.

use mosaic::Element;
use mosaic::prelude::*;
use mosaic_kernels::Args;

use super::Rig;

fn zeros<T: Element, const N: usize>(rig: &Rig, shape: [usize; N]) -> Buffer<T, N> {
    rig.stream.zeros(shape).unwrap()
}

fn compile(rig: &Rig, operator: &str, args: Args<'_>) {
    rig.stream.try_capture(|| rig.library.call(&rig.stream, operator, args)).unwrap();
}

/// With `has_extras`, it adds a bias, the costliest activation and a residual.
fn compile_linear<T: Float>(rig: &Rig, operator: &str, args: Args<'_>, [m, n]: [usize; 2], has_extras: bool) {
    let (bias, residual, mut y) = (zeros::<T, 1>(rig, [n]), zeros::<T, 2>(rig, [m, n]), zeros::<T, 2>(rig, [m, n]));
    let args = args.output("y", &mut y);
    let args = if has_extras {
        args.input("bias", &bias).set("activation", "gelu").input("residual", &residual)
    } else {
        args
    };
    compile(rig, operator, args);
}

#[test]
#[ignore = "takes minutes"]
fn four_bit_weights() {
    let (rig, k) = (Rig::new(), 4096);
    for m in [1, 16, 32, 64, 128, 192, 256] {
        for (n, group, has_extras) in [(16896, 128, false), (16896, 32, true), (2048, 128, true), (2048, k, true)] {
            let (x, packed) = (zeros::<bf16, 2>(&rig, [m, k]), zeros::<u32, 2>(&rig, [n, k / 8]));
            let (scales, points) = (zeros::<bf16, 2>(&rig, [n, k / group]), zeros::<u8, 2>(&rig, [n, k / group]));
            let args = Args::new().input("x", &x).input("packed", &packed).input("scales", &scales);
            let args = if has_extras { args.input("zeros", &points) } else { args };
            compile_linear::<bf16>(&rig, "linear_int4", args, [m, n], has_extras);
        }
    }
}

#[test]
#[ignore = "takes minutes"]
fn fp8() {
    let (rig, k) = (Rig::new(), 4096);
    for [m, n] in [[1, 4096], [1, 28672], [128, 8192], [512, 6144], [4096, 4096]] {
        for blocks in [[n / 128, k / 128], [n, 1], [n, k / 128]] {
            let [x, weight] = [m, n].map(|rows| zeros::<f8e4m3, 2>(&rig, [rows, k]));
            let [x_scales, scales] = [[m, k / 128], blocks].map(|shape| zeros::<f32, 2>(&rig, shape));
            let args = || {
                Args::new()
                    .input("x", &x)
                    .input("x_scales", &x_scales)
                    .input("weight", &weight)
                    .input("weight_scales", &scales)
            };
            compile_linear::<bf16>(&rig, "linear_fp8", args(), [m, n], false);
            compile_linear::<f32>(&rig, "linear_fp8", args(), [m, n], true);
        }
    }
}

#[test]
#[ignore = "takes minutes"]
fn experts() {
    let (rig, [count, top, k, hidden]) = (Rig::new(), [8, 2, 2048, 1408]);
    let weights = [[count, hidden, k], [count, hidden, k], [count, k, hidden]];
    let (names, inputs) = (["gate_weight", "up_weight", "down_weight"], weights.map(|it| zeros::<bf16, 3>(&rig, it)));
    for (tokens, activation, is_fp8) in
        [(8, "gelu", false), (8, "silu", true), (4096, "silu", false), (4096, "gelu", true)]
    {
        let (gates, experts) = (zeros::<f32, 2>(&rig, [tokens, top]), zeros::<i32, 2>(&rig, [tokens, top]));
        let [x, mut y, mut d_x] = [(); 3].map(|()| zeros::<bf16, 2>(&rig, [tokens, k]));
        let [mut gate, mut up] = [(); 2].map(|()| zeros::<bf16, 3>(&rig, [tokens, top, hidden]));
        let args = || {
            let args = Args::new().input("x", &x).input("gates", &gates).input("experts", &experts).set("fp8", is_fp8);
            names.iter().zip(&inputs).fold(args.set("activation", activation), |args, (name, it)| args.input(name, it))
        };
        compile(&rig, "moe", args().output("y", &mut y));
        compile(&rig, "moe", args().output("y", &mut y).output("gate", &mut gate).output("up", &mut up));
        let mut d_weight = zeros::<bf16, 3>(&rig, weights[0]);
        let args = args().input("d_y", &y).input("gate", &gate).input("up", &up).output("d_x", &mut d_x);
        compile(&rig, "moe_backward", args.output("d_gate_weight", &mut d_weight));
    }
}
