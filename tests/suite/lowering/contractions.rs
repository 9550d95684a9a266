//! `vector.contract` in kernels: shared by the lanes of a warp where they agree, and else in each thread.

use mosaic::Arch;
use mosaic::compiler::{self, Options, Source};

use super::inputs::remarks;
use crate::support;

/// Each group of `lanes` threads adds a product of its own rows of A with B to its rows of C, in two steps along K.
#[derive(Clone, Copy, Debug)]
struct Product {
    types: [&'static str; 2],
    shape: [usize; 3],
    threads: usize,
    lanes: usize,
    declares_block: bool,
}

fn element(row: usize, column: usize) -> i64 {
    ((row * 5 + column * 3 + (row + column) / 4) % 7) as i64 - 3
}

impl Product {
    fn rows(self) -> usize {
        self.threads.div_ceil(self.lanes) * self.shape[0]
    }

    fn source(self) -> Source {
        let Self { types: [operand, sum], shape: [m, n, k], threads, lanes, declares_block } = self;
        let (rows, depth) = (self.rows(), 2 * k);
        let matrix = |name: &str, [rows, columns]: [usize; 2], ty: &str| {
            let cast = if ty.starts_with('i') { "trunci" } else { "sitofp" };
            format!(
                "%{name} = gpu.alloc host_shared () : !{name}
                 affine.for %i = 0 to {rows} {{ affine.for %j = 0 to {columns} {{
                   %n = affine.apply affine_map<(i, j) -> ((i * 5 + j * 3 + (i + j) floordiv 4) mod 7 - 3)>(%i, %j)
                   %w = arith.index_cast %n : index to i64
                   %x = arith.{cast} %w : i64 to {ty}
                   memref.store %x, %{name}[%i, %j] : !{name}
                 }} }}\n"
            )
        };
        let fills =
            [matrix("a", [rows, depth], operand), matrix("b", [depth, n], operand), matrix("c", [rows, n], sum)]
                .concat();
        let known =
            if declares_block { format!("known_block_size = array<i32: {threads}, 1, 1>") } else { String::new() };
        let guarded = if declares_block { "%thread" } else { "%c0" };
        let text = format!(
            "!a = memref<{rows}x{depth}x{operand}>  !b = memref<{depth}x{n}x{operand}>  !c = memref<{rows}x{n}x{sum}>
             !left = vector<{m}x{k}x{operand}>  !right = vector<{n}x{k}x{operand}>  !sums = vector<{m}x{n}x{sum}>
             module attributes {{gpu.container_module}} {{
             gpu.module @m {{ gpu.func @k(%a: !a, %b: !b, %c: !c) kernel attributes {{{known}}} {{
               %c0 = arith.constant 0 : index
               %pad = ub.poison : {operand}
               %none = ub.poison : {sum}
               %thread = gpu.thread_id x
               %row = affine.apply affine_map<(t) -> (t floordiv {lanes} * {m})>(%thread)
               %limit = arith.constant 64 : index
               %takes_part = arith.cmpi ult, {guarded}, %limit : index
               scf.if %takes_part {{
               %start = vector.transfer_read %c[%row, %c0], %none {{in_bounds = [true, true]}} : !c, !sums
               %total = affine.for %k = 0 to {depth} step {k} iter_args(%sums = %start) -> !sums {{
                 %left = vector.transfer_read %a[%row, %k], %pad {{in_bounds = [true, true]}} : !a, !left
                 %right = vector.transfer_read %b[%k, %c0], %pad
                   {{in_bounds = [true, true], permutation_map = affine_map<(k, n) -> (n, k)>}} : !b, !right
                 %next = vector.contract {{iterator_types = [\"parallel\", \"parallel\", \"reduction\"], indexing_maps = [
                   affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (n, k)>, affine_map<(m, n, k) -> (m, n)>]}}
                   %left, %right, %sums : !left, !right into !sums
                 affine.yield %next : !sums
               }}
               vector.transfer_write %total, %c[%row, %c0] {{in_bounds = [true, true]}} : !sums, !c
               }}
               gpu.return
             }} }}
             func.func @main() {{
               %one = arith.constant 1 : index
               %threads = arith.constant {threads} : index
               {fills}
               gpu.launch_func @m::@k blocks in (%one, %one, %one) threads in (%threads, %one, %one) args(%a : !a, %b : !b, %c : !c)
               affine.for %i = 0 to {rows} {{ affine.for %j = 0 to {n} {{
                 %x = memref.load %c[%i, %j] : !c
                 vector.print %x : {sum}
               }} }}
               return
             }} }}"
        );
        Source::new("product.mlir", text)
    }

    /// Checks the answer, the remark, and whether sm_90a uses the tensor cores.
    fn check(self, remark: &str) {
        let [_, n, k] = self.shape;
        let total =
            |i: usize, j: usize| element(i, j) + (0..2 * k).map(|at| element(i, at) * element(at, j)).sum::<i64>();
        let expected: String = (0..self.rows() * n).map(|at| format!("{}\n", total(at / n, at % n))).collect();
        assert_eq!(support::run_main(&support::stream(), &self.source()).unwrap(), expected, "{self:?}");
        let compiled = compiler::compile(&self.source(), &Options::new(Arch::SM_90A)).unwrap();
        assert!(remarks(&compiled).contains(remark), "{self:?}: {}", remarks(&compiled));
        assert_eq!(compiled.artifact.modules[0].ptx.contains("mma.sync"), remark == ON_CORES, "{self:?}");
    }
}

const ON_CORES: &str = "on the tensor cores";
const PLAIN: Product =
    Product { types: ["f16", "f32"], shape: [8, 8, 8], threads: 64, lanes: 32, declares_block: true };

#[test]
fn a_warp_multiplies_on_the_tensor_cores() {
    for (types, shape) in [
        (["f16", "f32"], [16, 16, 16]),
        (["f16", "f16"], [8, 24, 8]),
        (["bf16", "f32"], [32, 8, 24]),
        (["i8", "i32"], [24, 8, 24]),
    ] {
        Product { types, shape, ..PLAIN }.check(ON_CORES);
    }
    let old = compiler::compile(&Product { shape: [16, 8, 16], ..PLAIN }.source(), &Options::new(Arch::SM_75)).unwrap();
    assert!(old.artifact.modules[0].ptx.contains("mma.sync.aligned.m16n8k8"));
}

#[test]
fn a_kernel_of_any_block_size_has_both_ways() {
    [64, 40].into_iter().for_each(|threads| Product { threads, declares_block: false, ..PLAIN }.check(ON_CORES));
}

#[test]
fn any_other_contraction_is_right_too() {
    Product { types: ["f32", "f32"], shape: [16, 8, 8], ..PLAIN }.check("by a warp without the tensor cores");
    Product { types: ["i16", "i32"], ..PLAIN }.check("by a warp without the tensor cores");
    Product { shape: [3, 5, 4], ..PLAIN }.check("not all multiples of 8");
    Product { threads: 40, ..PLAIN }.check("may not have all 32 lanes");
    [1, 16].into_iter().for_each(|lanes| Product { threads: 32, lanes, ..PLAIN }.check("lanes of a warp may differ"));
}
