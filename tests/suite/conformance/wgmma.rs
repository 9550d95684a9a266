//! `wgmma`, in each type, swizzle and orientation.

use anyhow::Result;

use super::matrices::{accumulator_cells, operand_cells};
use super::{Probe, bits_of, check_all, encode, lines, out_members, pack, small, struct_of, swizzle};

const OPERAND_BYTES: usize = 16_384;

#[derive(Clone, Copy, Debug)]
struct Case {
    a: &'static str,
    b: &'static str,
    d: &'static str,
    n: usize,
    span: usize,
    /// Whether M or N, and not K, runs along memory.
    transposed: [bool; 2],
    a_in_registers: bool,
    accumulates: bool,
    negates: bool,
}

const PLAIN: Case = Case {
    a: "f16",
    b: "f16",
    d: "f32",
    n: 128,
    span: 128,
    transposed: [false; 2],
    a_in_registers: false,
    accumulates: true,
    negates: false,
};

impl Case {
    /// The descriptor's leading and stride offsets. They are not the tightest, so that mixing them up shows.
    fn offsets(self, operand: usize) -> [usize; 2] {
        match (self.span, self.transposed[operand]) {
            (0, _) => [128, 384],
            (span, false) => [16, 8 * span],
            (span, true) => [32 * span, 16 * span],
        }
    }

    /// Where an operand keeps the element at this index along M or N, and along K. A wide swizzle has room for two
    /// steps along K, and the operand is the second.
    fn address(self, operand: usize, outer: usize, k: usize) -> usize {
        let ([leading, stride], size, span) = (self.offsets(operand), bits_of(self.a) / 8, self.span);
        let offset = match (span, self.transposed[operand]) {
            (0, false) => outer / 8 * stride + k * size / 16 * leading + outer % 8 * 16 + k * size % 16,
            (0, true) => outer / 8 * stride + k / 8 * leading + k % 8 * 16 + outer % 8 * size,
            (_, false) => outer / 8 * stride + outer % 8 * span + k * size,
            (_, true) => outer * size / span * leading + k / 8 * stride + k % 8 * span + outer * size % span,
        };
        swizzle(self.start(operand) + offset, span)
    }

    fn start(self, operand: usize) -> usize {
        operand * OPERAND_BYTES + if self.span > 32 && !self.transposed[operand] { 32 } else { 0 }
    }

    fn descriptor(self, operand: usize) -> String {
        let [leading, stride] = self.offsets(operand).map(|bytes| bytes as i64 >> 4);
        let mode = [0, 128, 64, 32].iter().position(|&span| span == self.span).unwrap() as i64;
        format!(
            "%p{operand} = at %smem[{}]
             %address{operand} = llvm.ptrtoint %p{operand} : !llvm.ptr<3> to i32
             %within{operand} = arith.andi %address{operand}, %c262143 : i32
             %field{operand} = arith.shrui %within{operand}, %c4 : i32
             %low{operand} = arith.extui %field{operand} : i32 to i64
             %high{operand} = arith.constant {} : i64
             %descriptor{operand} = arith.ori %low{operand}, %high{operand} : i64",
            self.start(operand),
            mode << 62 | stride << 32 | leading << 16,
        )
    }

    fn instruction(self, whole: &str, last: usize) -> String {
        let Self { a, b, d, n, .. } = self;
        let shape = format!("#nvvm.shape<m = 64, n = {n}, k = {}>", 256 / bits_of(a));
        let layouts =
            [["row", "col"][usize::from(self.transposed[0])], ["col", "row"][usize::from(self.transposed[1])]];
        let attrs = format!(
            "shape = {shape}, typeA = #nvvm.wgmma_type<{a}>, typeB = #nvvm.wgmma_type<{b}>, typeD = #nvvm.wgmma_type<{d}>,
             scaleD = #nvvm.wgmma_scale_out<{}>, layoutB = #nvvm.mma_layout<{}>",
            if self.accumulates { "one" } else { "zero" },
            layouts[1],
        );
        if self.a_in_registers {
            let types = format!("({whole}, i64, i32, i32, i32, i32) -> {whole}");
            return format!(
                "\"mosaic.wgmma_rs\"(%acc{last}, %descriptor1, %a0, %a1, %a2, %a3) {{mosaic.private, {attrs}}} : {types}"
            );
        }
        format!(
            "\"nvvm.wgmma.mma_async\"(%acc{last}, %descriptor0, %descriptor1) {{{attrs}, layoutA = #nvvm.mma_layout<{}>,
               scaleA = #nvvm.wgmma_scale_in<one>, scaleB = #nvvm.wgmma_scale_in<{}>}} : ({whole}, i64, i64) -> {whole}",
            layouts[0],
            if self.negates { "neg" } else { "one" },
        )
    }

    fn check(&self) -> Result<()> {
        let Self { a, b, d, n, .. } = *self;
        let (k, size) = (256 / bits_of(a), bits_of(a) / 8);
        let (register, count) = (if d == "s32" { "i32" } else { "f32" }, n / 2);
        let whole = struct_of(register, count);
        let body = format!(
            "stage {}\n{}\n{}\n{}
             %acc0 = llvm.mlir.poison : {whole}
             {}
             nvvm.wgmma.fence.aligned
             %d = {}
             nvvm.wgmma.commit.group.sync.aligned
             nvvm.wgmma.wait.group.sync.aligned 0
             {}",
            2 * OPERAND_BYTES,
            self.descriptor(0),
            self.descriptor(1),
            lines(4, |at| format!("%a{at} = in i32")),
            lines(count, |at| format!(
                "%s{at} = in {register}\n%acc{} = llvm.insertvalue %s{at}, %acc{at}[{at}] : {whole}",
                at + 1
            )),
            self.instruction(&whole, count),
            out_members("d", register, count),
        );
        let value =
            move |operand: usize, outer: usize, at: usize| small([a, b][operand], operand * 50_000 + outer * 32 + at);
        let mut data = vec![0; 2 * OPERAND_BYTES];
        for (operand, outer) in
            (0..64).filter(|_| !self.a_in_registers).map(|row| (0, row)).chain((0..n).map(|column| (1, column)))
        {
            for at in 0..k {
                let bits = encode([a, b][operand], value(operand, outer, at));
                data[self.address(operand, outer, at)..][..size].copy_from_slice(&bits.to_le_bytes()[..size]);
            }
        }
        let cells = move |t: usize| {
            accumulator_cells(16, n, t % 32).into_iter().map(move |(row, column)| (t / 32 * 16 + row, column))
        };
        let addend = move |(row, column): (usize, usize)| 1000 + small(d, 99_000 + row * 256 + column);
        let inputs = move |t: usize| {
            let left = operand_cells(a, 16, k, t % 32).into_iter().map(|(row, at)| value(0, t / 32 * 16 + row, at));
            [pack(a, left), pack(d, cells(t).map(addend))].concat()
        };
        let sum = |(row, column)| {
            let product: i32 = (0..k).map(|at| value(0, row, at) * value(1, column, at)).sum();
            i32::from(self.accumulates) * addend((row, column)) + if self.negates { -product } else { product }
        };
        let probe = Probe::new(128, body).grid(|grid| grid.shared_bytes(2 * OPERAND_BYTES));
        probe.data(data).inputs(inputs).gives(|t| pack(d, cells(t).map(sum)))
    }
}

#[test]
fn each_swizzle_in_each_orientation() {
    let forms = [0, 32, 64, 128]
        .into_iter()
        .flat_map(|span| [[false, true], [true, false]].map(|transposed| (span, transposed)));
    check_all(forms.map(|(span, transposed)| Case { span, transposed, ..PLAIN }), Case::check);
}

#[test]
fn each_type() {
    let types = [
        ("bf16", "bf16", "f32"),
        ("tf32", "tf32", "f32"),
        ("e4m3", "e5m2", "f32"),
        ("e5m2", "e4m3", "f32"),
        ("s8", "s8", "s32"),
        ("u8", "u8", "s32"),
    ];
    check_all(types.map(|(a, b, d)| Case { a, b, d, n: 24, span: 64, ..PLAIN }), Case::check);
}

#[test]
fn scales_and_the_widest_shape() {
    let cases = [Case { accumulates: false, n: 8, ..PLAIN }, Case { negates: true, n: 256, span: 32, ..PLAIN }];
    check_all(cases, Case::check);
}

#[test]
fn the_left_operand_may_be_in_registers() {
    let base = Case { a_in_registers: true, n: 64, ..PLAIN };
    let cases = [
        Case { transposed: [false, true], ..base },
        Case { a: "tf32", b: "tf32", ..base },
        Case { a: "e4m3", b: "e4m3", ..base },
    ];
    check_all(cases, Case::check);
}
