//! Graphs that get a kernel of a special form: its answers, and what shows that it has that form.

use mosaic::compiler::Source;
use mosaic::runtime::{Arg, Program, Value};
use mosaic::{bf16, f16};

use super::graphs::{Graph, Tensor};
use crate::hardening::random::Random;
use crate::support;

fn run<const N: usize>(
    is_dynamic: bool,
    shapes: [&[usize]; N],
    build: impl Fn(&mut Graph, [Tensor; N]) -> Tensor,
) -> Program {
    let (mut graph, random) = (Graph::new(is_dynamic), &mut Random::new(1));
    let inputs = shapes.map(|shape| graph.input(random, shape));
    let result = build(&mut graph, inputs);
    graph.check(&support::stream(), &[result]).unwrap()
}

fn kernels(program: &Program) -> usize {
    program.artifact().kernels().count()
}

fn banded_attention(is_dynamic: bool, [batch, rows, keys]: [usize; 3], seen: [i64; 2], fill: f32) -> Program {
    run(is_dynamic, [&[batch, rows, 4], &[batch, 4, keys], &[batch, keys, 3]], |graph, [q, k, v]| {
        let scores = graph.matmul(&q, &k, [true; 2]);
        let masked = graph.banded(&scores, seen, fill);
        let weights = graph.softmax(&masked, 2);
        graph.matmul(&weights, &v, [false; 2])
    })
}

#[test]
fn attention_under_a_band_is_one_kernel() {
    let lowest = f32::NEG_INFINITY;
    // In the last, some rows see no key, and so weigh all alike.
    let cases = [
        (false, [-999, 0], lowest),
        (true, [-40, 35], lowest),
        (false, [-40, 0], f32::MIN),
        (false, [9, 20], f32::MIN),
    ];
    for (is_dynamic, seen, fill) in cases {
        assert_eq!(kernels(&banded_attention(is_dynamic, [1, 135, 140], seen, fill)), 1);
    }
}

#[test]
fn a_finite_fill_keeps_its_weight_where_another_mask_hides_all_else() {
    run(false, [&[1, 40, 4], &[1, 4, 50], &[1, 50, 3]], |graph, [q, k, v]| {
        let scores = graph.matmul(&q, &k, [true; 2]);
        let causal = graph.banded(&scores, [-999, 0], f32::MIN);
        let later = graph.banded(&causal, [1, 999], f32::NEG_INFINITY);
        let weights = graph.softmax(&later, 2);
        graph.matmul(&weights, &v, [false; 2])
    });
}

#[test]
fn a_softmax_is_right_whether_or_not_a_tile_holds_its_row() {
    for is_dynamic in [false, true] {
        let program = run(is_dynamic, [&[70, 1030]], |graph, [x]| graph.softmax(&x, 1));
        assert_eq!(kernels(&program), 1);
    }
}

#[test]
fn blocks_go_on_to_other_tiles() {
    let program = run(false, [&[140, 16, 80], &[140, 80, 16]], |graph, [x, y]| graph.matmul(&x, &y, [true; 2]));
    assert!(program.artifact().kernels().all(|(_, kernel)| kernel.persistent_blocks > 0));
}

#[test]
fn a_long_epilogue_runs_in_pieces() {
    for (is_dynamic, columns) in [(false, 192), (true, 139)] {
        let program =
            run(is_dynamic, [&[70, 24], &[24, columns], &[70, columns], &[columns]], |graph, [x, y, z, bias]| {
                let (product, biases) = (graph.matmul(&x, &y, [true; 2]), graph.broadcast(&bias, 0, 70));
                (0..8).fold(product, |all, step| graph.binary(step % 4, &all, if step % 3 == 0 { &biases } else { &z }))
            });
        assert!(program.artifact().kernels().any(|(_, kernel)| kernel.name.starts_with("product")));
    }
}

#[test]
fn a_float_saturates_in_an_integer() {
    let text = "func.func @f(%x: tensor<5xf32>) -> tensor<5xi8> {
      %y = arith.CAST %x : tensor<5xf32> to tensor<5xi8>
      return %y : tensor<5xi8> }";
    let stream = support::stream();
    let x = stream.upload(&[3e9f32, -200.0, 200.5, -7.9, f32::NAN]).unwrap();
    stream.synchronize().unwrap();
    for (cast, right) in [("fptosi", [127, -128, 127, -7, 0]), ("fptoui", [-1, 0, 200u8 as i8, 0, 0])] {
        let program = support::load(&stream, &Source::new("cast.mlir", text.replace("CAST", cast))).unwrap();
        assert_eq!(call::<i8>(&program, &[x.view().raw().into()]).unwrap(), right);
    }
}

#[test]
fn a_product_with_few_tiles_is_split_along_its_sum() {
    assert_eq!(kernels(&run(false, [&[5, 3072], &[3072, 19]], |graph, [x, y]| graph.matmul(&x, &y, [true; 2]))), 2);
}

#[test]
fn f32_by_bf16_keeps_its_bits_on_the_tensor_cores() {
    let text = "func.func @f(%x: tensor<2x70xf32>, %y: tensor<70x2xbf16>, %z: tensor<2x2xf32>) -> tensor<2x2xf32> {
      %p = linalg.matmul ins(%x, %y : tensor<2x70xf32>, tensor<70x2xbf16>) outs(%z : tensor<2x2xf32>) -> tensor<2x2xf32>
      return %p : tensor<2x2xf32> }";
    let (stream, fine) = (support::stream(), f32::from_bits(0x3fab_cdef));
    let program = support::load(&stream, &Source::new("mixed.mlir", text)).unwrap();
    assert!(program.artifact().ptx().contains("mma"));
    let (mut x, mut y) = ([0.0; 140], [bf16::ZERO; 140]);
    (x[69], x[139], y[138], y[139]) = (fine, f32::NEG_INFINITY, bf16::from_f32(2.0), bf16::INFINITY);
    let (x, y) =
        (stream.upload(&x).unwrap().reshape([2, 70]).unwrap(), stream.upload(&y).unwrap().reshape([70, 2]).unwrap());
    let z = stream.zeros::<f32, 2>([2, 2]).unwrap();
    stream.synchronize().unwrap();
    let sums = call::<f32>(&program, &[x.view().raw().into(), y.view().raw().into(), z.view().raw().into()]).unwrap();
    assert_eq!(sums, [2.0 * fine, f32::INFINITY, f32::NEG_INFINITY, f32::NEG_INFINITY]);
}

#[test]
fn an_operand_that_is_transposed_and_then_reshaped_goes_through_tma() {
    let program = run(false, [&[64, 2, 24], &[128, 24]], |graph, [x, y]| {
        let turned = graph.transpose(&x, 0, 1);
        let joined = graph.collapse(&turned);
        let left = graph.transpose(&joined, 0, 1);
        graph.matmul(&left, &y, [false; 2])
    });
    assert!(
        program
            .artifact()
            .kernels()
            .all(|(_, kernel)| kernel.tensor_maps.iter().filter(|it| !it.is_written).count() == 2)
    );
}

fn call<T: mosaic::Element>(program: &Program, args: &[Arg<'_>]) -> mosaic::runtime::Result<Vec<T>> {
    let stream = program.device().stream()?;
    // SAFETY: the function checks its sizes and its indices.
    let results = unsafe { program.entry("f")?.call(&stream, args)? };
    let [Value::Tensor(result)] = &results[..] else { panic!("the result is no tensor") };
    Ok(result.to_vec().unwrap())
}

/// Applies the ops to each value of a 16-bit type, and compares with the nearest to the exact result, or its neighbour.
fn check_halves<T: mosaic::Element + Into<f64>>(ty: &str, from_bits: fn(u16) -> T, round: fn(f64) -> T, bits: i32) {
    let (stream, all) = (support::stream(), Vec::from_iter((0..=u16::MAX).step_by(5).map(from_bits)));
    let (x, ty) = (stream.upload(&all).unwrap(), format!("tensor<?x{ty}>"));
    stream.synchronize().unwrap();
    let reciprocal = format!(
        "%one = arith.constant 1.0 : {0}\n%y = linalg.map ins(%x : {ty}) outs(%x : {ty}) (%own: {0}, %old: {0}) {{
        %r = arith.divf %one, %own : {0}\nlinalg.yield %r : {0} }}",
        &ty[9..ty.len() - 1]
    );
    let exact: [fn(f64) -> f64; 3] = [f64::exp, f64::tanh, f64::recip];
    for (ops, exact) in
        [format!("%y = math.exp %x : {ty}"), format!("%y = math.tanh %x : {ty}"), reciprocal].into_iter().zip(exact)
    {
        let text = format!("func.func @f(%x: {ty}) -> {ty} {{\n{ops}\nreturn %y : {ty} }}");
        let program = support::load(&stream, &Source::new("halves.mlir", text)).unwrap();
        for (&x, got) in all.iter().zip(call::<T>(&program, &[x.view().raw().into()]).unwrap()) {
            let (got, right): (f64, f64) = (got.into(), exact(x.into()));
            let nearest: f64 = round(right).into();
            let slack = (nearest - right).abs() + right.abs() * 2f64.powi(-bits - 3) + f64::from(f32::MIN_POSITIVE);
            assert!(
                got == nearest || got.is_nan() && right.is_nan() || (got - right).abs() <= slack,
                "{ops} of {}: {got}",
                x.into()
            );
        }
    }
}

#[test]
fn functions_of_16_bit_floats_are_all_but_correctly_rounded() {
    check_halves("bf16", bf16::from_bits, bf16::from_f64, 8);
    check_halves("f16", f16::from_bits, f16::from_f64, 11);
}

#[test]
fn an_index_that_the_gpu_computes_is_checked() {
    let extract = "%y = linalg.generic {indexing_maps = [affine_map<(i, j) -> (i, j)>], iterator_types = [\"parallel\", \"parallel\"]}
        outs(%out : !Y) { ^b(%old: f32):
        %i = linalg.index 0 : index
        %j = linalg.index 1 : index
        %at = tensor.extract %picks[%i, %c0] : tensor<3x1xindex>
        %own = tensor.extract %x[INDICES] : !X
        linalg.yield %own : f32 } -> !Y";
    let offset = "%at = tensor.extract %picks[%c2, %c0] : tensor<3x1xindex>\n";
    let cases = [
        (extract.replace("INDICES", "%at, %j"), "tensor.extract", 69.0 * 70.0),
        (extract.replace("INDICES", "%j, %at"), "tensor.extract", 69.0),
        (
            "%y = tensor.gather %x[%picks] gather_dims([0]) : (!X, tensor<3x1xindex>) -> !Y".into(),
            "tensor.gather",
            69.0 * 70.0,
        ),
        (
            format!("{offset}%y = tensor.extract_slice %x[%at, 0][3, 70][0, 1] : !X to !Y"),
            "tensor.extract_slice",
            69.0 * 70.0,
        ),
    ];
    let stream = support::stream();
    let x = stream.upload(&Vec::from_iter((0..4900).map(|it| it as f32))).unwrap().reshape([70, 70]).unwrap();
    for (ops, name, last_row) in cases {
        let text = format!(
            "!X = tensor<70x70xf32>\n!Y = tensor<3x70xf32>\nfunc.func @f(%x: !X, %picks: tensor<3x1xindex>) -> !Y {{
             %c0 = arith.constant 0 : index\n%c2 = arith.constant 2 : index\n%out = tensor.empty() : !Y\n{ops}\nreturn %y : !Y }}"
        );
        let program = support::load(&stream, &Source::new("gather.mlir", text)).unwrap();
        let pick = |last: i64| {
            let picks = stream.upload(&[0, 5, last]).unwrap().reshape([3, 1]).unwrap();
            stream.synchronize().unwrap();
            call::<f32>(&program, &[x.view().raw().into(), picks.view().raw().into()])
        };
        for bad in [70, -1, 1 << 32] {
            let error = pick(bad).unwrap_err().to_string();
            let message = format!("`{name}` reaches index {bad} of an axis of size 70");
            assert!(error.contains(&message) && error.contains("gather.mlir:"), "{error}");
        }
        assert_eq!(pick(69).unwrap()[140], last_row, "{ops}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn large_products_share_out_their_tiles() {
    for is_dynamic in [false, true] {
        let program = run(is_dynamic, [&[2700, 2], &[2, 3000], &[2700, 3000]], |graph, [x, y, z]| {
            let product = graph.matmul(&x, &y, [true; 2]);
            let sum = graph.binary(2, &product, &z);
            graph.binary(3, &sum, &product)
        });
        assert!(
            program.artifact().kernels().any(|(_, kernel)| kernel.persistent_blocks > 0 && kernel.cluster.is_some())
        );
    }
}
