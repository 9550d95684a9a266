//! `dot` in MLIR, and the ops that the pipeliner makes of it, written by hand.

use mosaic::{Arch, DType};

use super::{Kernel, Matrix, Value};

const ARCHS: [Arch; 2] = [Arch::SM_90A, Arch::SM_80];

impl Kernel {
    /// A barrier at which every warp arrives, and the index 0.
    fn block_barrier(&mut self) -> [Value; 2] {
        let attrs = format!("count = 1, arrivals = {}", self.warps);
        [self.op("barrier_alloc", &[], &attrs, "!mosaic.barriers"), self.index(0)]
    }

    fn wait_for_copies(&mut self, [barrier, index]: &[Value; 2]) {
        let parity = self.line("arith.constant false", "i1");
        self.op("barrier_arrive", &[barrier, index], "", "");
        self.op("barrier_wait", &[barrier, index, &parity], "", "");
    }
}

#[test]
fn a_loop_around_a_dot_is_pipelined() {
    let [a, b] = [[60, 200], [200, 32]].map(|shape| Matrix::scattered(DType::F16, shape, shape[0]));
    let wanted =
        Matrix::from_fn(DType::F32, [60, 32], |row, column| (0..200).map(|k| a.at(row, k) * b.at(k, column)).sum());
    for arch in ARCHS {
        let mut k = Kernel { arch: Some(arch), ..Kernel::new(4, "block") };
        let [left, right] = [&a, &b].map(|matrix| k.param(matrix).name);
        let [zero, end, step] = [0, 200, 16].map(|value| k.index(value).name);
        let (fill, ty) = (k.scalar(DType::F16, 0).name, k.tile([64, 32], DType::F32));
        let zeros = k.line(&format!("arith.constant dense<0.0> : {ty}"), &ty).name;
        let text = format!(
            r#"scf.for %k = {zero} to {end} step {step} iter_args(%sums = {zeros}) -> {ty} {{
              %a = "mosaic.load"({left}, {fill}, {zero}, %k) : (memref<?x?xf16>, f16, index, index) -> tensor<64x16xf16>
              %b = "mosaic.load"({right}, {fill}, %k, {zero}) : (memref<?x?xf16>, f16, index, index) -> tensor<16x32xf16>
              %next = "mosaic.dot"(%a, %b, %sums) : (tensor<64x16xf16>, tensor<16x32xf16>, {ty}) -> {ty}
              scf.yield %next : {ty}
            }}"#
        );
        let sums = k.line(&text, &ty);
        let remarks = format!("{:?}", k.expect(&sums, 64, &wanted).diagnostics);
        assert!(remarks.contains("`k` is pipelined, with") && !remarks.contains("not pipelined"), "{remarks}");
    }
}

#[test]
fn picked_rows_are_copied_with_zeros_for_what_is_absent() {
    let source = Matrix::scattered(DType::F16, [50, 72], 1);
    // The last three of the tile's 32 numbers are absent.
    let numbers = Matrix::from_fn(DType::I32, [29, 1], |row, _| (row * 7 % 50) as f64);
    for (arch, first, misalignment) in [(ARCHS[0], 16, 0), (ARCHS[0], 3, 0), (ARCHS[0], -8, 4), (ARCHS[1], 16, 0)] {
        let mut k = Kernel { arch: Some(arch), misalignment, may_conflict: first != 16, ..Kernel::new(2, "block") };
        let (memref, rows, column, barrier) =
            (k.param(&source), k.load(&numbers, [32, 1]), k.index(first), k.block_barrier());
        let shared = k.op("shared_alloc", &[], "", &Kernel::shared(&[32, 64], DType::F16));
        k.op("copy_rows", &[&shared, &barrier[0], &barrier[1], &memref, &rows, &column], "", "");
        k.wait_for_copies(&barrier);
        let tile = k.op("shared_load", &[&shared], "", &k.tile([32, 64], DType::F16));
        let element =
            |row: usize, column: usize| source.get(numbers.get(row as isize, 0)? as isize, first + column as isize);
        k.expect(&tile, 32, &Matrix::from_fn(DType::F16, [32, 64], |row, column| element(row, column).unwrap_or(0.0)));
    }
}

#[test]
fn a_staged_load_has_the_values_of_its_stage_and_the_mask_of_its_tile() {
    // All values are negative, so the zeros past the edge would be the greatest.
    let staged = Matrix::from_fn(DType::F32, [16, 20], |row, column| -1.0 - ((row + 3 * column) % 31) as f64);
    let greatest = |row: usize, _| (0..20).map(|column| staged.at(row, column)).fold(f64::MIN, f64::max);
    for arch in ARCHS {
        let mut k = Kernel { arch: Some(arch), ..Kernel::new(1, "block") };
        let (replaced, memref) = (k.load(&Matrix::blank(DType::F32, [16, 20]), [16, 32]), k.param(&staged));
        let (shared, barrier) =
            (k.op("shared_alloc", &[], "", &Kernel::shared(&[16, 32], DType::F32)), k.block_barrier());
        let [all, zero] = &barrier;
        k.op("tma_load", &[&shared, all, zero, &memref, zero, zero], r#"scope = "block""#, "");
        k.wait_for_copies(&barrier);
        let tile = k.op("load_staged", &[&replaced, &shared], "", &replaced.ty);
        let column = k.op("reduce", &[&tile], r#"kind = "maxnumf", axis = 1"#, &k.tile([16, 1], DType::F32));
        k.expect(&column, 16, &Matrix::from_fn(DType::F32, [16, 1], greatest));
    }
}

#[test]
fn tiles_of_one_overlay_share_their_memory() {
    // Either allocation takes more than half of a block's shared memory.
    let [first, second] = [1, 2].map(|seed| Matrix::scattered(DType::F32, [32, 32], seed));
    let mut k = Kernel::new(4, "block");
    let tiles = [(&first, 40), (&second, 48)].map(|(matrix, count)| {
        let stages = k.op("shared_alloc", &[], "overlay = 5", &Kernel::shared(&[count, 32, 32], DType::F32));
        let (tile, index) = (k.load(matrix, [32, 32]), k.index(39));
        let stage = k.op("shared_stage", &[&stages, &index], "", &Kernel::shared(&[32, 32], DType::F32));
        k.op("shared_store", &[&tile, &stage], "", "");
        k.op("sync", &[], r#"scope = "block""#, "");
        let back = k.op("shared_load", &[&stage], "", &tile.ty);
        k.op("sync", &[], r#"scope = "block""#, "");
        back
    });
    let sum = k.op("arith.addf", &[&tiles[0], &tiles[1]], "", &tiles[0].ty);
    k.expect(
        &sum,
        32,
        &Matrix::from_fn(DType::F32, [32, 32], |row, column| first.at(row, column) + second.at(row, column)),
    );
}
