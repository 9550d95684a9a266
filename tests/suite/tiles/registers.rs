use mosaic::DType::{self, *};

use super::{Kernel, Matrix, conversions};

/// Warps, scope and shape: wide, tall, tiny, and with odd factors in the sizes and in the warps.
const SETTINGS: [(usize, &str, [usize; 2]); 6] = [
    (4, "block", [32, 64]),
    (2, "warp", [8, 24]),
    (8, "warpgroup", [2, 512]),
    (3, "block", [48, 16]),
    (3, "block", [2, 192]),
    (2, "block", [3, 5]),
];

fn stacked(kernel: &Kernel, [rows, columns]: [usize; 2]) -> [usize; 2] {
    [rows * kernel.scopes(), columns]
}

#[test]
fn loads_and_stores_are_masked_at_every_edge_and_alignment() {
    let cases: [(DType, [usize; 2], [isize; 2], usize); 8] = [
        (F32, [40, 72], [8, 4], 0),
        (F32, [20, 30], [-3, -2], 0),
        (BF16, [33, 48], [-1, -8], 0),
        (F16, [40, 64], [0, 0], 2),
        (I8, [31, 50], [1, 0], 0),
        (F8E4M3, [32, 64], [0, 16], 0),
        (F64, [9, 66], [0, 3], 8),
        (I32, [0, 64], [0, 0], 0),
    ];
    for (dtype, size, [row, column], misalignment) in cases {
        let (input, mut k) = (Matrix::scattered(dtype, size, 1), Kernel { misalignment, ..Kernel::new(4, "block") });
        let (from, to) = (k.param(&input), k.param(&Matrix::blank(dtype, [30, 61 + size[0] % 4])));
        let (fill, at, [down, left]) =
            (k.scalar(dtype, 3), [row, column].map(|at| k.index(at)), [2, -column].map(|at| k.index(at)));
        let tile = k.op("load", &[&from, &fill, &at[0], &at[1]], "", &k.tile([32, 64], dtype));
        k.op("store", &[&tile, &to, &down, &left], "", "");
        let expected =
            Matrix::from_fn(dtype, [30, 61 + size[0] % 4], |r, c| match (r as isize - 2, c as isize + column) {
                (r @ 0..32, c @ 0..64) => input.get(r + row, c + column).unwrap_or(3.0),
                _ => 7.0,
            });
        let compiled = k.expect_last(&expected);
        // A run that straddles the left edge is the one thing that the compiler knows to rule wide accesses out.
        let is_wide =
            ["ld.global.v4.b32", "ld.global.v2.b64"].iter().any(|wide| compiled.artifact.ptx().contains(wide));
        assert_eq!(is_wide, column != -2, "{dtype}");
        assert_eq!(conversions(&compiled), 0);
    }
}

#[test]
fn leading_axes_pick_a_matrix_and_are_masked_on_request() {
    for (plane, is_inside) in [(1, true), (2, false)] {
        let (flat, mut k) = (Matrix::scattered(F32, [16, 8], 2), Kernel::new(1, "warp"));
        let (from, fill, plane, zero) =
            (k.param(&Matrix { shape: vec![2, 8, 8], ..flat.clone() }), k.scalar(F32, 3), k.index(plane), k.index(0));
        let plane = if is_inside { plane } else { k.op("masked_index", &[&plane], "", "index") };
        let tile = k.op("load", &[&from, &fill, &plane, &zero, &zero], "", &k.tile([8, 8], F32));
        k.expect(&tile, 8, &Matrix::from_fn(F32, [8, 8], |r, c| if is_inside { flat.at(8 + r, c) } else { 3.0 }));
    }
}

#[test]
fn packed_nibbles_load_with_and_without_sign() {
    for (attrs, shape, layout) in [("signed", [8, 256], ""), ("", [2, 6], ""), ("signed", [32, 32], "columns")] {
        let bytes = Matrix::from_fn(I8, [shape[0], shape[1] / 2 - 1], |r, c| ((r * 37 + c * 101) % 256) as f64 - 128.0);
        let mut k = Kernel::new(2, "block");
        let (from, zero) = (k.param(&bytes), k.index(0));
        let tile = k.op("load_int4", &[&from, &zero, &zero], attrs, &k.tile(shape, I8));
        let tile = k.pin(&tile, layout);
        let nibble =
            |r: usize, c: usize| (bytes.get(r as isize, c as isize / 2).unwrap_or(0.0) as i8) << (4 - c % 2 * 4);
        let expected = Matrix::from_fn(I8, shape, |r, c| {
            if attrs.is_empty() { (nibble(r, c) as u8 >> 4).into() } else { (nibble(r, c) >> 4).into() }
        });
        k.expect(&tile, shape[0], &expected);
    }
}

#[test]
fn casts_keep_what_both_types_hold() {
    let chains: [&[(&str, DType)]; 3] = [
        &[("arith.truncf", F8E4M3), ("arith.extf", BF16), ("arith.fptosi", I8), ("arith.extsi", I64)],
        &[("arith.truncf", F16), ("arith.truncf", F8E5M2), ("arith.extf", F64)],
        &[("arith.fptosi", I16), ("arith.sitofp", BF16), ("arith.truncf", F8E4M3)],
    ];
    for (chain, shape) in chains.into_iter().zip([[16, 32], [3, 5], [8, 64]]) {
        let (input, mut k) = (Matrix::scattered(F32, shape, 3), Kernel::new(1, "warp"));
        let first = k.load(&input, shape);
        let last = chain.iter().fold(first, |tile, &(cast, dtype)| k.op(cast, &[&tile], "", &k.tile(shape, dtype)));
        k.expect(&last, shape[0], &Matrix { dtype: chain[chain.len() - 1].1, ..input });
    }
}

#[test]
fn a_double_is_rounded_to_fp8_only_once() {
    // As `f32`s, the first four are ties.
    let cases =
        [(1.0625 + 1e-12, 1.125), (1.0625 - 1e-12, 1.0), (-1.1875 + 1e-12, -1.125), (1.0625, 1.0), (1e300, 448.0)];
    let mut k = Kernel::new(1, "warp");
    let wide = k.load(&Matrix::from_fn(F64, [1, 5], |_, c| cases[c].0), [1, 5]);
    let narrow = k.op("arith.truncf", &[&wide], "", &k.tile([1, 5], F8E4M3));
    let back = k.op("arith.extf", &[&narrow], "", &k.tile([1, 5], F32));
    k.expect(&back, 1, &Matrix::from_fn(F32, [1, 5], |_, c| cases[c].1));
}

#[test]
fn iotas_splats_selects_and_broadcasts_need_no_conversion() {
    for (warps, scope, shape) in SETTINGS {
        let mut k = Kernel::new(warps, scope);
        let (input, weights) =
            (Matrix::scattered(I32, stacked(&k, shape), 4), Matrix::scattered(I32, stacked(&k, [1, shape[1]]), 5));
        let (ty, tile, row) = (k.tile(shape, I32), k.load(&input, shape), k.load(&weights, [1, shape[1]]));
        let [down, across] = [0, 1].map(|axis| k.op("iota", &[], &format!("axis = {axis}"), &ty));
        let is_below = k.op("arith.cmpi", &[&down, &across], "predicate = 4", &k.tile(shape, Bool));
        let (wide, five) = (k.op("broadcast", &[&row], "", &ty), k.scalar(I32, 5));
        let (product, fives) = (k.op("arith.muli", &[&tile, &wide], "", &ty), k.op("splat", &[&five], "", &ty));
        let result = k.op("arith.select", &[&is_below, &fives, &product], "", &ty);
        let value =
            |r: usize, c: usize| if r % shape[0] > c { 5.0 } else { input.at(r, c) * weights.at(r / shape[0], c) };
        let expected = Matrix::from_fn(I32, stacked(&k, shape), value);
        assert_eq!(conversions(&k.expect(&result, shape[0], &expected)), 0);
    }
}

#[test]
fn reductions_along_both_axes_ignore_masked_lanes() {
    type Join = fn(f64, f64) -> f64;
    let kinds: [(&str, DType, Join); 4] =
        [("add", F32, |a, b| a + b), ("maxnumf", BF16, f64::max), ("minsi", I8, f64::min), ("add", I64, |a, b| a + b)];
    for (at, (warps, scope, shape)) in SETTINGS.into_iter().enumerate() {
        for (axis, layout) in [(1, ""), (0, ""), (1, "columns"), (0, "mma")] {
            let ((kind, dtype, join), mut k) = (kinds[(at + axis + layout.len()) % 4], Kernel::new(warps, scope));
            // The last row and column are masked. Their fill value is in no input, and is squared with the rest.
            let size = stacked(&k, shape).map(|size| size - 1);
            let input = Matrix::from_fn(dtype, size, |r, c| {
                if kind == "minsi" { 4.0 + (r + c) as f64 % 3.0 } else { (r + c) as f64 % 3.0 }
            });
            let tile = k.load(&input, shape);
            let tile = k.pin(&tile, layout);
            let squares =
                k.op(if dtype.is_float() { "arith.mulf" } else { "arith.muli" }, &[&tile, &tile], "", &tile.ty);
            let small = if axis == 0 { [1, shape[1]] } else { [shape[0], 1] };
            let result =
                k.op("reduce", &[&squares], &format!("kind = \"{kind}\", axis = {axis}"), &k.tile(small, dtype));
            let line = |r: usize, c: usize| -> Vec<f64> {
                let cell = |at: usize| if axis == 0 { [r * shape[0] + at, c] } else { [r, at] };
                (0..shape[axis]).map(cell).filter_map(|[r, c]| input.get(r as isize, c as isize)).collect()
            };
            let checked = if axis == 0 { [k.scopes(), size[1]] } else { [size[0], 1] };
            let expected =
                Matrix::from_fn(dtype, checked, |r, c| line(r, c).into_iter().map(|x| x * x).reduce(join).unwrap());
            k.expect(&result, small[0], &expected);
        }
    }
}

#[test]
fn a_tile_reduces_to_a_scalar_that_every_thread_has() {
    let (input, mut k) = (Matrix::scattered(I32, [30, 60], 6), Kernel::new(4, "block"));
    let tile = k.load(&input, [32, 64]);
    let rows = k.op("reduce", &[&tile], "kind = \"add\", axis = 1", &k.tile([32, 1], I32));
    let all = k.op("reduce", &[&rows], "kind = \"add\", axis = 0", &k.tile([1, 1], I32));
    let sum = k.op("to_scalar", &[&all], "", "i32");
    let (out, thread) =
        (k.param(&Matrix { shape: vec![128], ..Matrix::blank(I32, [1, 128]) }), k.line("gpu.thread_id x", "index"));
    k.op("memref.store", &[&sum, &out, &thread], "", "");
    k.expect_last(&Matrix::from_fn(I32, [1, 128], |_, _| input.values.iter().sum()));
}

#[test]
fn scans_run_along_rows() {
    for (warps, scope, shape) in SETTINGS {
        for (dtype, layout) in [(I32, ""), (F32, "mma"), (F64, "columns")] {
            let mut k = Kernel::new(warps, scope);
            let input = Matrix::scattered(dtype, stacked(&k, shape), 7);
            let tile = k.load(&input, shape);
            let tile = k.pin(&tile, layout);
            let sums = k.op("scan", &[&tile], "kind = \"add\"", &tile.ty);
            let expected = Matrix::from_fn(dtype, stacked(&k, shape), |r, c| (0..=c).map(|c| input.at(r, c)).sum());
            k.expect(&sums, shape[0], &expected);
        }
    }
}

#[test]
fn slices_and_transposes_move_what_they_must() {
    for ((warps, scope, shape), dtype) in SETTINGS.into_iter().zip([F16, I8, F32, I64, BF16, I32]) {
        for (offsets, part) in [([0, shape[1] / 2], [shape[0], shape[1] / 2]), ([shape[0] / 2, 1], [shape[0] / 2, 4])] {
            let mut k = Kernel::new(warps, scope);
            let input = Matrix::scattered(dtype, stacked(&k, shape), 8);
            let tile = k.load(&input, shape);
            let slice = k.op(
                "slice",
                &[&tile],
                &format!("offsets = array<i64: {}, {}>", offsets[0], offsets[1]),
                &k.tile(part, dtype),
            );
            let turned = k.op("transpose", &[&slice], "", &k.tile([part[1], part[0]], dtype));
            let value =
                |r: usize, c: usize| input.at(r / part[1] * shape[0] + offsets[0] + c, offsets[1] + r % part[1]);
            let expected = Matrix::from_fn(dtype, stacked(&k, [part[1], part[0]]), value);
            k.expect(&turned, part[1], &expected);
        }
    }
}

#[test]
fn conversions_keep_every_element() {
    let layouts = ["rows", "mma", "lanes r4 c1 - c32 r1, warps c2 r32", "elements", "columns"];
    for dtype in [I8, BF16, F32, F64] {
        let (input, mut k) = (Matrix::scattered(dtype, [128, 64], 9), Kernel::new(8, "warpgroup"));
        let first = k.load(&input, [64, 64]);
        let last = layouts.iter().fold(first, |tile, layout| k.pin(&tile, layout));
        assert_eq!(conversions(&k.expect(&last, 64, &input)), 5);
    }
}

#[test]
fn tiles_pass_through_control_flow_and_are_converted_outside_loops() {
    let (input, mut k) = (Matrix::scattered(F32, [16, 32], 10), Kernel::new(1, "block"));
    let tile = k.load(&input, [16, 32]);
    let (start, ty) = (k.pin(&tile, "columns").name, tile.ty);
    let text = format!(
        "scf.execute_region -> {ty} {{
           %c0 = arith.constant 0 : index
           %c1 = arith.constant 1 : index
           %c3 = arith.constant 3 : index
           %last, %rounds = scf.while (%sum = {start}, %round = %c0) : ({ty}, index) -> ({ty}, index) {{
             %more = arith.cmpi ult, %round, %c3 : index
             scf.condition(%more) %sum, %round : {ty}, index
           }} do {{
           ^body(%sum: {ty}, %round: index):
             %odd = arith.index_cast %round : index to i1
             %next = scf.if %odd -> {ty} {{
               %pinned = \"mosaic.convert\"(%sum) {{layout = \"mma\"}} : ({ty}) -> {ty}
               %twice = arith.addf %pinned, %pinned : {ty}
               scf.yield %twice : {ty}
             }} else {{
               %ones = arith.constant dense<1.0> : {ty}
               %more = arith.addf %sum, %ones : {ty}
               scf.yield %more : {ty}
             }}
             %after = arith.addi %round, %c1 : index
             scf.yield %next, %after : {ty}, index
           }}
           scf.yield %last : {ty}
         }}"
    );
    let result = k.line(&text, &ty);
    let compiled = k.expect(&result, 16, &Matrix::from_fn(F32, [16, 32], |r, c| 2.0 * input.at(r, c) + 3.0));
    assert!(
        conversions(&compiled) == 1 && compiled.diagnostics[0].message.contains("for `scf.while`"),
        "{:#?}",
        compiled.diagnostics
    );
}

#[test]
fn a_tile_whose_threads_hold_copies_is_updated_in_place() {
    let (input, mut k) = (Matrix::scattered(F32, [3, 24], 11), Kernel::new(4, "block"));
    let (data, fill, zero, ty) = (k.param(&input), k.scalar(F32, 0), k.index(0), k.tile([3, 24], F32));
    let view = k.op("memref.cast", &[&data], "", "memref<3x24xf32>");
    for _ in 0..2 {
        let tile = k.op("load", &[&data, &fill, &zero, &zero], "", &ty);
        let twice = k.op("arith.addf", &[&tile, &tile], "", &ty);
        k.op("store", &[&twice, &view, &zero, &zero], "", "");
    }
    k.expect_last(&Matrix::from_fn(F32, [3, 24], |r, c| 4.0 * input.at(r, c)));
}
