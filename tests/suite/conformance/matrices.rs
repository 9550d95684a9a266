//! `ldmatrix`, `stmatrix`, `mma.sync` and `wmma`.

use super::{Probe, bits_of, bytes, check_all, lines, names, noise, out_members, pack, repeated, small, struct_of};

const MATRIX_ATTRS: &str = "shape = #nvvm.ld_st_matrix_shape<m = 8, n = 8>, eltType = #nvvm.ld_st_matrix_elt_type<b16>";

fn matrix_forms() -> impl Iterator<Item = (usize, &'static str)> {
    [1, 2, 4].into_iter().flat_map(|count| [(count, "row"), (count, "col")])
}

/// Which 16-byte row of memory each lane points to.
fn row_of(lane: usize) -> usize {
    lane * 11 % 32
}

/// The index in memory of one half of a lane's register.
fn half_index(layout: &str, lane: usize, matrix: usize, half: usize) -> usize {
    let (major, minor) = (lane / 4, lane % 4 * 2 + half);
    let (row, column) = if layout == "row" { (major, minor) } else { (minor, major) };
    row_of(8 * matrix + row) * 8 + column
}

#[test]
fn ldmatrix_deals_out_rows_and_columns() {
    check_all(matrix_forms(), |&(count, layout)| {
        let (ty, out) = if count == 1 {
            ("i32".into(), "out %m : i32".into())
        } else {
            (struct_of("i32", count), out_members("m", "i32", count))
        };
        let body = format!(
            "stage 512
             %row = in i32
             %p = at %smem[%row * 16]
             %m = nvvm.ldmatrix %p {{num = {count} : i32, layout = #nvvm.mma_layout<{layout}>, {MATRIX_ATTRS}}} : (!llvm.ptr<3>) -> {ty}
             {out}"
        );
        let probe = Probe::new(32, body).data((0..256u16).flat_map(u16::to_le_bytes).collect());
        let word =
            |lane, matrix| (half_index(layout, lane, matrix, 1) << 16 | half_index(layout, lane, matrix, 0)) as u32;
        probe
            .inputs(|lane| vec![row_of(lane) as u32])
            .gives(|lane| (0..count).map(|matrix| word(lane, matrix)).collect())
    });
}

#[test]
fn stmatrix_collects_them() {
    check_all(matrix_forms(), |&(count, layout)| {
        let body = format!(
            "stage 512
             %row = in i32
             {}
             %p = at %smem[%row * 16]
             nvvm.stmatrix %p, {} {{layout = #nvvm.mma_layout<{layout}>, {MATRIX_ATTRS}}} : !llvm.ptr<3>, {}
             dump 512",
            lines(count, |n| format!("%v{n} = in i32")),
            names("v", count),
            repeated("i32", count),
        );
        let mut expected = [0u16; 256];
        for (lane, matrix, half) in (0..64 * count).map(|n| (n % 32, n / 64, n / 32 % 2)) {
            expected[half_index(layout, lane, matrix, half)] = (noise(4 * lane + matrix) >> (16 * half)) as u16;
        }
        let inputs = move |lane: usize| {
            [row_of(lane) as u32].into_iter().chain((0..count).map(|n| noise(4 * lane + n))).collect()
        };
        Probe::new(32, body).inputs(inputs).leaves(&expected.map(u16::to_le_bytes).concat())
    });
}

/// The MLIR type of a register that holds elements of a PTX type.
fn register(ty: &str) -> &'static str {
    match ty {
        "f16" => "vector<2xf16>",
        "f32" => "f32",
        "f64" => "f64",
        _ => "i32",
    }
}

/// The rows and columns that a lane holds of an operand whose rows run along K, in register order.
pub fn operand_cells(ty: &str, rows: usize, k: usize, lane: usize) -> Vec<(usize, usize)> {
    let run = (32 / bits_of(ty)).max(1);
    let starts = (lane % 4 * run..k).step_by(4 * run);
    starts
        .flat_map(|start| {
            (lane / 4..rows).step_by(8).flat_map(move |row| (start..start + run).map(move |at| (row, at)))
        })
        .collect()
}

/// The same for an accumulator.
pub fn accumulator_cells(rows: usize, columns: usize, lane: usize) -> Vec<(usize, usize)> {
    operand_cells("f16", rows, columns, lane)
}

/// Takes in the registers of three operands with these types and these numbers of elements in a lane.
fn take_operands(operands: [(&str, usize); 3]) -> (String, [usize; 3]) {
    let counts = operands.map(|(ty, elements)| elements * bits_of(ty) / bits_of(ty).max(32));
    let take =
        |n: usize| lines(counts[n], |at| format!("%{}{at} = in {}", ["a", "v", "s"][n], register(operands[n].0)));
    (lines(3, take), counts)
}

#[test]
fn mma_multiplies_in_every_shape_and_type() {
    let cases = [
        ("f16", "f16", "f32", 16, 16),
        ("f16", "f16", "f32", 16, 8),
        ("f16", "f16", "f16", 16, 16),
        ("bf16", "bf16", "f32", 16, 16),
        ("bf16", "bf16", "f32", 16, 8),
        ("tf32", "tf32", "f32", 16, 8),
        ("tf32", "tf32", "f32", 16, 4),
        ("f64", "f64", "f64", 8, 4),
        ("s8", "s8", "s32", 16, 32),
        ("s8", "u8", "s32", 16, 16),
        ("u8", "s8", "s32", 8, 16),
        ("s4", "u4", "s32", 16, 64),
        ("s4", "s4", "s32", 8, 32),
        ("b1", "b1", "s32", 16, 256),
    ];
    check_all(cases, |&(a, b, c, m, k)| {
        let (take, counts) = take_operands([(a, m * k / 32), (b, k / 4), (c, m / 4)]);
        let extra = match a {
            "b1" => ", b1Op = #nvvm.mma_b1op<and_popc>",
            _ if c == "s32" => ", intOverflowBehavior = #nvvm.mma_int_overflow<wrapped>",
            _ => "",
        };
        let body = format!(
            "{take}
             %d = nvvm.mma.sync A[{}] B[{}] C[{}] {{layoutA = #nvvm.mma_layout<row>, layoutB = #nvvm.mma_layout<col>,
               multiplicandAPtxType = #nvvm.mma_type<{a}>, multiplicandBPtxType = #nvvm.mma_type<{b}>,
               shape = #nvvm.shape<m = {m}, n = 8, k = {k}>{extra}}} : ({}, {}, {}) -> {}
             {}",
            names("a", counts[0]),
            names("v", counts[1]),
            names("s", counts[2]),
            register(a),
            register(b),
            register(c),
            struct_of(register(c), counts[2]),
            out_members("d", register(c), counts[2]),
        );
        let left = move |(row, at): (usize, usize)| small(a, row * 256 + at);
        let right = move |(column, at): (usize, usize)| small(b, 9000 + column * 256 + at);
        let addend = move |(row, column): (usize, usize)| small(c, 20_000 + row * 8 + column);
        let inputs = move |lane| {
            let (a, b) = (
                pack(a, operand_cells(a, m, k, lane).into_iter().map(left)),
                pack(b, operand_cells(b, 8, k, lane).into_iter().map(right)),
            );
            [a, b, pack(c, accumulator_cells(m, 8, lane).into_iter().map(addend))].concat()
        };
        let sum =
            |(row, column)| addend((row, column)) + (0..k).map(|at| left((row, at)) * right((column, at))).sum::<i32>();
        Probe::new(32, body).inputs(inputs).gives(|lane| pack(c, accumulator_cells(m, 8, lane).into_iter().map(sum)))
    });
}

#[test]
fn mma_on_quad_pairs_makes_four_products() {
    check_all([("row", "col", "f32"), ("col", "row", "f32"), ("row", "row", "f16")], |&(a_layout, b_layout, c)| {
        let (take, counts) = take_operands([("f16", 4), ("f16", 4), (c, 8)]);
        let body = format!(
            "{take}
             %d = nvvm.mma.sync A[%a0, %a1] B[%v0, %v1] C[{}] {{layoutA = #nvvm.mma_layout<{a_layout}>,
               layoutB = #nvvm.mma_layout<{b_layout}>, shape = #nvvm.shape<m = 8, n = 8, k = 4>}}
               : (vector<2xf16>, vector<2xf16>, {}) -> {}
             {}",
            names("s", counts[2]),
            register(c),
            struct_of(register(c), counts[2]),
            out_members("d", register(c), counts[2]),
        );
        let value = |operand: usize, lane: usize, outer: usize, k: usize| {
            small("f16", operand * 999 + lane / 4 % 4 * 32 + outer * 4 + k)
        };
        let inputs = move |lane: usize| {
            let cell = |along_k: bool, at: usize| {
                if along_k { (lane % 4 + lane / 16 * 4, at) } else { (at + lane / 16 * 4, lane % 4) }
            };
            let operand = |which, along_k| {
                pack("f16", (0..4).map(|at| cell(along_k, at)).map(|(outer, k)| value(which, lane, outer, k)))
            };
            [operand(0, a_layout == "row"), operand(1, b_layout == "col"), pack(c, [1; 8])].concat()
        };
        Probe::new(32, body).inputs(inputs).gives(|lane| {
            let cell = |at: usize| {
                if c == "f16" { (lane % 4, at) } else { ((lane & 1) + (at & 2), (at & 4) + (lane & 2) + (at & 1)) }
            };
            let sum = |(row, column)| {
                (0..4).map(|k| value(0, lane, row + lane / 16 * 4, k) * value(1, lane, column, k)).sum::<i32>()
            };
            pack(c, (0..8).map(|at| 1 + sum(cell(at))))
        })
    });
}

#[test]
fn sparse_mma_places_its_elements_by_their_metadata() {
    let cases = [
        ("f16", "f32", 16, 3),
        ("f16", "f32", 32, 1),
        ("tf32", "f32", 16, 0),
        ("s8", "s32", 32, 1),
        ("s8", "s32", 64, 0),
    ];
    check_all(cases, |&(ty, c, k, selector)| {
        let (take, counts) = take_operands([(ty, k / 4), (ty, k / 4), (c, 4)]);
        let overflow = if c == "s32" { ", intOverflowBehavior = #nvvm.mma_int_overflow<wrapped>" } else { "" };
        let body = format!(
            "{take}
             %meta = in i32
             %d = nvvm.mma.sp.sync A[{}] B[{}] C[{}] sparseMetadata[%meta] selector[%c{selector}] {{
               multiplicandAPtxType = #nvvm.mma_type<{ty}>, multiplicandBPtxType = #nvvm.mma_type<{ty}>,
               shape = #nvvm.shape<m = 16, n = 8, k = {k}>{overflow}}} : ({}, {}, {}) -> {}
             {}",
            names("a", counts[0]),
            names("v", counts[1]),
            names("s", 4),
            register(ty),
            register(ty),
            register(c),
            struct_of(register(c), 4),
            out_members("d", register(c), 4),
        );
        // Four bits for each chunk of a row: of four elements, or of two that are `tf32`.
        let chunk = if ty == "tf32" { 2 } else { 4 };
        let nibble = move |row: usize, at: usize| match noise(row * 16 + at) as usize {
            choice if ty == "tf32" => [0b0100, 0b1110][choice % 2],
            choice => [0b0100, 0b1000, 0b1100, 0b1001, 0b1101, 0b1110u32][choice % 6],
        };
        let metadata = move |lane: usize| {
            let Some(part) = (lane % 4).checked_sub(selector * k / chunk / 4).filter(|part| *part < k / chunk / 4)
            else {
                return 0x4444_4444;
            };
            let source = |n: usize| if ty == "s8" { (part % 2, part / 2 * 8 + n) } else { (n / 4, part * 4 + n % 4) };
            (0..8).map(|n| nibble(lane / 4 + 8 * source(n).0, source(n).1) << (4 * n)).sum()
        };
        let column = |row: usize, kept: usize| match ty {
            "tf32" => 2 * kept + usize::from(nibble(row, kept) == 0b1110),
            _ => kept / 2 * 4 + (nibble(row, kept / 2) >> (kept % 2 * 2) & 3) as usize,
        };
        let left = move |(row, at): (usize, usize)| small(ty, 500 + row * 64 + at);
        let right = move |(column, at): (usize, usize)| small(ty, 9000 + column * 64 + at);
        let inputs = move |lane| {
            let a = pack(ty, operand_cells(ty, 16, k / 2, lane).into_iter().map(left));
            [a, pack(ty, operand_cells(ty, 8, k, lane).into_iter().map(right)), vec![0; 4], vec![metadata(lane)]]
                .concat()
        };
        let sum = |(row, n)| (0..k / 2).map(|at| left((row, at)) * right((n, column(row, at)))).sum::<i32>();
        Probe::new(32, body).inputs(inputs).gives(|lane| pack(c, accumulator_cells(16, 8, lane).into_iter().map(sum)))
    });
}

#[test]
fn wmma_loads_multiplies_and_stores() {
    let cases = [
        ("f16", "f32", [16, 16, 16], ["row", "col", "row"]),
        ("f16", "f16", [32, 8, 16], ["col", "row", "col"]),
        ("f16", "f32", [8, 32, 16], ["col", "col", "col"]),
        ("tf32", "f32", [16, 16, 8], ["row", "row", "row"]),
        ("s8", "s32", [16, 16, 16], ["row", "col", "row"]),
    ];
    check_all(cases, |&(ty, c, [m, n, k], layouts)| {
        // Each matrix has 4096 bytes, in lines of 32 elements.
        let shapes = [(ty, m, k), (ty, k, n), (c, m, n)];
        let value = |which: usize, row: usize, column: usize| small(shapes[which].0, which * 2000 + row * 32 + column);
        let image = |which: usize, value: &dyn Fn(usize, usize) -> i32| {
            let cell = |at: usize| if layouts[which] == "row" { (at / 32, at % 32) } else { (at % 32, at / 32) };
            let mut image = bytes(&pack(shapes[which].0, (0..1024).map(cell).map(|(row, column)| value(row, column))));
            image.resize(4096, 0);
            image
        };
        let data: Vec<u8> = (0..3).flat_map(|which| image(which, &|row, column| value(which, row, column))).collect();
        let counts = [0, 1, 2].map(|which| match shapes[which] {
            ("f16", ..) if which < 2 => 8,
            (ty, rows, columns) => rows * columns * bits_of(ty) / 1024,
        });
        let shape = format!("m = {m} : i32, n = {n} : i32, k = {k} : i32");
        let load = lines(3, |which| {
            let (name, (element, ..), count) = (["a", "v", "s"][which], shapes[which], counts[which]);
            let whole = struct_of(register(element), count);
            format!(
                "%p{which} = at %data[{}]
                 %{name} = nvvm.wmma.load %p{which}, %c32 {{{shape}, eltype = #nvvm.mma_type<{element}>,
                   frag = #nvvm.mma_frag<{}>, layout = #nvvm.mma_layout<{}>}} : (!llvm.ptr<1>) -> {whole}
                 {}",
                4096 * which,
                ["a", "b", "c"][which],
                layouts[which],
                lines(count, |at| format!("%{name}{at} = llvm.extractvalue %{name}[{at}] : {whole}")),
            )
        });
        let (result, types) = (struct_of(register(c), counts[2]), repeated(register(c), counts[2]));
        let body = format!(
            "{load}
             %d = nvvm.wmma.mma {}, {}, {} {{{shape}, eltypeA = #nvvm.mma_type<{ty}>, eltypeB = #nvvm.mma_type<{c}>,
               layoutA = #nvvm.mma_layout<{}>, layoutB = #nvvm.mma_layout<{}>}} : ({}, {types}) -> {result}
             {}
             nvvm.wmma.store %p2, %c32, {} {{{shape}, eltype = #nvvm.mma_type<{c}>, layout = #nvvm.mma_layout<{}>}} : !llvm.ptr<1>, {types}",
            names("a", counts[0]),
            names("v", counts[1]),
            names("s", counts[2]),
            layouts[0],
            layouts[1],
            repeated(register(ty), counts[0] + counts[1]),
            lines(counts[2], |at| format!("%d{at} = llvm.extractvalue %d[{at}] : {result}")),
            names("d", counts[2]),
            layouts[2],
        );
        let product = |row, column| (0..k).map(|at| value(0, row, at) * value(1, at, column)).sum::<i32>();
        let sums = image(2, &|row, column| {
            value(2, row, column) + if row < m && column < n { product(row, column) } else { 0 }
        });
        Probe::new(32, body).data(data.clone()).leaves(&[&data[..8192], &sums].concat())
    });
}

/// Upstream lowers this op to inline assembly. With ones in A, each row of the product sums the kept rows of B.
#[test]
fn the_sparse_mma_of_nvgpu_works_too() -> anyhow::Result<()> {
    let body = "%a = arith.constant dense<1.0> : vector<2x2xf16>
         %sums = arith.constant dense<0.5> : vector<2x2xf32>
         %v0 = in vector<2xf16>
         %v = vector.broadcast %v0 : vector<2xf16> to vector<2x2xf16>
         %meta = in vector<2xi16>
         %d = nvgpu.mma.sp.sync(%a, %v, %sums) metadata(%meta) {mmaShape = [16, 8, 16], sparsitySelector = 1 : i32}
           : (vector<2x2xf16>, vector<2x2xf16>, vector<2x2xf32>) -> vector<2x2xf32>
         %one = vector.extract %d[1, 0] : f32 from vector<2x2xf32>
         out %one : f32";
    // Row k of B is k % 8, and the lanes that the selector picks keep rows 2 and 3 of each four.
    let inputs = |lane: usize| {
        vec![pack("f16", [0, 1].map(|at| (lane % 4 * 2 + at) as i32))[0], [0x4444_4444, 0xeeee_eeee][lane % 2]]
    };
    Probe::new(32, body).inputs(inputs).gives(|_| vec![36.5f32.to_bits()])
}
