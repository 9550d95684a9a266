use mosaic::runtime::Grid;

use super::{check_threads, run_threads, thread_kernel};
use crate::support;

/// Gives the bits of the `f32` that `op` computes in `%y`, from `%x`, which is `t * 1234.567 + 0.3`.
fn float_kernel(op: &str) -> mosaic::compiler::Source {
    let body = format!(
        "%tf = arith.sitofp %t : i32 to f32
         %scale = arith.constant 1234.567 : f32
         %shift = arith.constant 0.3 : f32
         %scaled = arith.mulf %tf, %scale : f32
         %x = arith.addf %scaled, %shift : f32
         {op}
         %bits = arith.bitcast %y : f32 to i32
         %r = arith.extui %bits : i32 to i64"
    );
    thread_kernel("", "", &body)
}

#[test]
fn exact_maths_is_exact() {
    type Reference = fn(f32) -> f32;
    let cases: [(&str, Reference); 8] = [
        ("%y = math.sqrt %x : f32", f32::sqrt),
        ("%y = arith.remf %x, %shift : f32", |x| x % 0.3),
        ("%y = llvm.frem %x, %shift : f32", |x| x % 0.3),
        ("%y = arith.divf %shift, %x : f32", |x| 0.3 / x),
        ("%y = math.round %x : f32", f32::round),
        ("%y = math.roundeven %x : f32", f32::round_ties_even),
        ("%y = math.fma %x, %x, %shift : f32", |x| x.mul_add(x, 0.3)),
        (
            "%v = vector.broadcast %x : f32 to vector<2xf32>
             %minus = arith.negf %v : vector<2xf32>
             %square = arith.mulf %v, %v : vector<2xf32>
             %error = vector.fma %minus, %v, %square : vector<2xf32>
             %y = vector.extract %error[1] : f32 from vector<2xf32>",
            |x| (-x).mul_add(x, x * x),
        ),
    ];
    for (op, reference) in cases {
        check_threads(&float_kernel(op), [256, 1], |t| reference(t as f32 * 1234.567 + 0.3).to_bits().into());
    }
}

#[test]
fn every_maths_op_is_close_for_scalars_and_vectors() {
    type Reference = fn(f64) -> f64;
    let unary: [(&str, Reference); 24] = [
        ("math.acos", f64::acos),
        ("math.asin", f64::asin),
        ("math.asinh", f64::asinh),
        ("math.atan", f64::atan),
        ("math.atanh", f64::atanh),
        ("math.cbrt", f64::cbrt),
        ("math.ceil", f64::ceil),
        ("math.cos", f64::cos),
        ("math.cosh", f64::cosh),
        ("math.exp", f64::exp),
        ("math.exp2", f64::exp2),
        ("math.expm1", f64::exp_m1),
        ("math.floor", f64::floor),
        ("math.log", f64::ln),
        ("math.log10", f64::log10),
        ("math.log1p", f64::ln_1p),
        ("math.log2", f64::log2),
        ("math.rsqrt", |x| x.sqrt().recip()),
        ("math.sin", f64::sin),
        ("math.sinh", f64::sinh),
        ("math.sqrt", f64::sqrt),
        ("math.tan", f64::tan),
        ("math.tanh", f64::tanh),
        ("math.trunc", f64::trunc),
    ];
    for (element, shape, tolerance) in
        [("f64", "", 1e-9), ("f32", "2x2x", 1e-5), ("f16", "2x", 2e-3), ("bf16", "", 8e-3)]
    {
        let ty = if shape.is_empty() { element.to_owned() } else { format!("vector<{shape}{element}>") };
        let mut body = format!(
            "%block = gpu.block_id x  %zero = arith.index_cast %block : index to i32
             %tf = arith.sitofp %zero : i32 to {element}
             %half = arith.constant 0.75 : {element}
             %scalar = arith.addf %tf, %half : {element}\n"
        );
        body += &match shape {
            "" => format!("%x = arith.bitcast %scalar : {ty} to {ty}\n"),
            _ => format!("%x = vector.broadcast %scalar : {element} to {ty}\n"),
        };
        body += &format!("%own0 = arith.subf %x, %x : {ty}\n");
        for (at, (op, _)) in unary.iter().enumerate() {
            body += &format!("%n{at} = arith.constant {at} : i32  %is{at} = arith.cmpi eq, %t, %n{at} : i32\n");
            body +=
                &format!("%y{at} = {op} %x : {ty}\n%own{} = arith.select %is{at}, %y{at}, %own{at} : {ty}\n", at + 1);
        }
        let (last, position) = (unary.len(), vec!["1"; shape.matches('x').count()].join(", "));
        body += &match shape {
            "" => format!("%one = arith.bitcast %own{last} : {ty} to {ty}\n"),
            _ => format!("%one = vector.extract %own{last}[{position}] : {element} from {ty}\n"),
        };
        let widen = if element == "f64" { "arith.bitcast" } else { "arith.extf" };
        body += &format!("%wide = {widen} %one : {element} to f64\n%r = arith.bitcast %wide : f64 to i64");
        let source = thread_kernel("", "", &body);
        mosaic::compiler::compile(&source, &Default::default()).unwrap();
        let stream = support::stream();
        for ((op, reference), bits) in
            unary.iter().zip(run_threads(&stream, &source, Grid::new(1, unary.len())).unwrap())
        {
            let (got, expected) = (f64::from_bits(bits as u64), reference(0.75));
            assert!((got - expected).abs() <= tolerance * expected.abs(), "{op} of {ty}: {got} is not {expected}");
        }
    }
}

#[test]
fn llvm_intrinsics_without_an_instruction_go_to_libdevice() {
    let body = "%x = arith.sitofp %t : i32 to f64
         %million = arith.constant 1.0e6 : f64
         %sin = llvm.intr.sin(%x) : (f64) -> f64
         %power = llvm.intr.pow(%sin, %x) : (f64, f64) -> f64
         %scaled = arith.mulf %power, %million : f64
         %r = arith.fptosi %scaled : f64 to i64";
    check_threads(&thread_kernel("", "", body), [8, 1], |t| ((t as f64).sin().powf(t as f64) * 1e6) as i64);
}

#[test]
fn integer_maths() {
    let body = "%three = arith.constant 3 : i32
         %cube = math.ipowi %t, %three : i32
         %ones = math.ctpop %cube : i32
         %zeros = math.ctlz %cube : i32
         %low, %high = arith.mului_extended %cube, %cube : i32
         %a = arith.addi %ones, %zeros : i32
         %b = arith.addi %a, %high : i32
         %up = index.ceildivu %i, %sx
         %c = index.casts %up : index to i32
         %d = arith.addi %b, %c : i32
         %r = arith.extsi %d : i32 to i64";
    check_threads(&thread_kernel("", "", body), [128, 1], |t| {
        let cube = t.pow(3);
        i64::from(cube.count_ones() + (cube as u32).leading_zeros()) + ((cube * cube) >> 32) + i64::from(t > 0)
    });
}

#[test]
fn vectors_reduce_scan_contract_and_mask() {
    let prelude = "%one = vector.broadcast %t : i32 to vector<2x3xi32>
         %steps = arith.constant dense<[[0, 1, 2], [3, 4, 5]]> : vector<2x3xi32>
         %m = arith.addi %one, %steps : vector<2x3xi32>
         %zero = arith.constant 0 : i32
         %zeros = arith.constant dense<0> : vector<2xi32>\n";
    type Reference = fn(i64) -> i64;
    let cases: [(&str, Reference); 5] = [
        (
            "%rows = vector.multi_reduction <add>, %m, %zeros [1] : vector<2x3xi32> to vector<2xi32>
             %x = vector.extract %rows[1] : i32 from vector<2xi32>",
            |t| 3 * t + 12,
        ),
        (
            "%sums, %last = vector.scan <add>, %m, %zeros {inclusive = true, reduction_dim = 1} : vector<2x3xi32>, vector<2xi32>
             %x = vector.extract %sums[1, 1] : i32 from vector<2x3xi32>",
            |t| 2 * t + 7,
        ),
        (
            "%turned = vector.transpose %m, [1, 0] : vector<2x3xi32> to vector<3x2xi32>
             %acc = arith.constant dense<0> : vector<2x2xi32>
             %product = vector.contract {
               indexing_maps = [affine_map<(m, n, k) -> (m, k)>, affine_map<(m, n, k) -> (k, n)>, affine_map<(m, n, k) -> (m, n)>],
               iterator_types = [\"parallel\", \"parallel\", \"reduction\"]
             } %m, %turned, %acc : vector<2x3xi32>, vector<3x2xi32> into vector<2x2xi32>
             %x = vector.extract %product[0, 1] : i32 from vector<2x2xi32>",
            |t| (0..3).map(|k| (t + k) * (t + k + 3)).sum(),
        ),
        (
            "%own = memref.alloca() : memref<2x3xi32>
             vector.transfer_write %m, %own[%c0, %c0] : vector<2x3xi32>, memref<2x3xi32>
             %padded = vector.transfer_read %own[%c0, %c1], %t {permutation_map = affine_map<(a, b) -> (b, a)>}
                 : memref<2x3xi32>, vector<4x4xi32>
             %x = vector.multi_reduction <add>, %padded, %zero [0, 1] : vector<4x4xi32> to i32",
            |t| 16 * t + 12,
        ),
        (
            "%own = memref.alloca() : memref<2x3xi32>
             vector.transfer_write %m, %own[%c0, %c0] : vector<2x3xi32>, memref<2x3xi32>
             %mask = vector.create_mask %i : vector<3xi1>
             %row = vector.mask %mask { vector.transfer_read %own[%c1, %c0], %zero : memref<2x3xi32>, vector<3xi32> }
                 : vector<3xi1> -> vector<3xi32>
             %x = vector.reduction <add>, %row : vector<3xi32> into i32",
            |t| (0..t.min(3)).map(|k| t + k + 3).sum(),
        ),
    ];
    for (op, reference) in cases {
        check_threads(
            &thread_kernel("", "", &format!("{prelude}{op}\n%r = arith.extsi %x : i32 to i64")),
            [8, 1],
            reference,
        );
    }
}

#[test]
fn shared_buffers_are_allocated_viewed_and_copied() {
    let body = "%tile = memref.alloc() : memref<8x8xi32, #gpu.address_space<workgroup>>
         memref.store %t, %tile[%ty, %tx] : memref<8x8xi32, #gpu.address_space<workgroup>>
         gpu.barrier
         %column = memref.subview %tile[0, %tx][4, 1][2, 1] : memref<8x8xi32, #gpu.address_space<workgroup>>
             to memref<4xi32, strided<[16], offset: ?>, #gpu.address_space<workgroup>>
         %own = memref.alloca() : memref<4xi32>
         memref.copy %column, %own : memref<4xi32, strided<[16], offset: ?>, #gpu.address_space<workgroup>> to memref<4xi32>
         %all = vector.load %own[%c0] : memref<4xi32>, vector<4xi32>
         %x = vector.reduction <add>, %all : vector<4xi32> into i32
         memref.dealloc %tile : memref<8x8xi32, #gpu.address_space<workgroup>>
         %r = arith.extsi %x : i32 to i64";
    check_threads(&thread_kernel("", "", body), [8, 8], |t| 4 * (t % 8) + 96);
}

#[test]
fn more_than_48_kib_of_static_shared_memory_works_beside_dynamic() {
    let body = "%big = memref.get_global @big : memref<15000xi32, 3>
         %raw = gpu.dynamic_shared_memory : memref<?xi8, #gpu.address_space<workgroup>>
         %small = memref.view %raw[%c0][] : memref<?xi8, #gpu.address_space<workgroup>> to memref<64xi32, #gpu.address_space<workgroup>>
         %spread = affine.apply affine_map<(i) -> (i * 238)>(%i)
         %double = arith.addi %t, %t : i32
         memref.store %t, %big[%spread] : memref<15000xi32, 3>
         memref.store %double, %small[%i] : memref<64xi32, #gpu.address_space<workgroup>>
         gpu.barrier
         %mirror = affine.apply affine_map<(i) -> (63 - i)>(%i)
         %far = affine.apply affine_map<(i) -> (i * 238)>(%mirror)
         %a = memref.load %big[%far] : memref<15000xi32, 3>
         %b = memref.load %small[%mirror] : memref<64xi32, #gpu.address_space<workgroup>>
         %x = arith.addi %a, %b : i32
         %r = arith.extsi %x : i32 to i64";
    let source = thread_kernel("memref.global \"private\" @big : memref<15000xi32, 3>", "", body);
    let artifact =
        mosaic::compiler::compile(&source, &mosaic::compiler::Options::new(mosaic::Arch::SM_80)).unwrap().artifact;
    assert_eq!(artifact.modules[0].kernels[0].dynamic_shared_bytes, 60_000);
    let stream = support::stream();
    let expected: Vec<i64> = (0..64).map(|t| 3 * (63 - t)).collect();
    assert_eq!(run_threads(&stream, &source, Grid::new(1, 64).shared_bytes(256)).unwrap(), expected);
}

#[test]
fn atomics_without_an_instruction_become_loops() {
    let body = "%cell = memref.alloc() : memref<2xf32, 3>
         %first = arith.cmpi eq, %i, %c0 : index
         %one = arith.constant 1.0 : f32
         %two = arith.constant 2.0 : f32
         scf.if %first {
           memref.store %one, %cell[%c0] : memref<2xf32, 3>
           memref.store %one, %cell[%c1] : memref<2xf32, 3>
         }
         gpu.barrier
         %tf = arith.sitofp %t : i32 to f32
         %old = memref.atomic_rmw mulf %two, %cell[%c0] : (f32, memref<2xf32, 3>) -> f32
         %older = memref.atomic_rmw maximumf %tf, %cell[%c1] : (f32, memref<2xf32, 3>) -> f32
         gpu.barrier
         %product = memref.load %cell[%c0] : memref<2xf32, 3>
         %largest = memref.load %cell[%c1] : memref<2xf32, 3>
         %x = arith.addf %product, %largest : f32
         %r = arith.fptosi %x : f32 to i64";
    check_threads(&thread_kernel("", "", body), [20, 1], |_| (1 << 20) + 19);
}

#[test]
fn address_arithmetic_allows_a_negative_stride() {
    let text =
        "gpu.module @m { gpu.func @k(%data: memref<?x?xi32, strided<[?, ?]>>, %i: index, %j: index, %x: i32) kernel {
        memref.store %x, %data[%i, %j] : memref<?x?xi32, strided<[?, ?]>>
        gpu.return } }";
    let (source, listing) = (mosaic::compiler::Source::new("strided.mlir", text), mosaic::compiler::Listing::Llvm);
    let ir = mosaic::compiler::compile(&source, &mosaic::compiler::Options::default().keep(listing))
        .unwrap()
        .listing(listing);
    assert!(ir.contains("mul nsw i64") && !ir.contains("nuw"), "{ir}");
}

#[test]
fn the_low_bits_of_a_float_are_stored_as_bits() {
    for (float, bits, narrow) in [
        ("f64", "i64", "i32"),
        ("f64", "i64", "i16"),
        ("f64", "i64", "i8"),
        ("f32", "i32", "i16"),
        ("f32", "i32", "i8"),
        ("f16", "i16", "i8"),
    ] {
        let body = format!(
            "%cells = memref.alloc() : memref<32x{narrow}, 3>
             %x = arith.sitofp %t : i32 to {float}
             %factor = arith.constant 1.1 : {float}
             %y = arith.mulf %x, %factor : {float}
             %bits = arith.bitcast %y : {float} to {bits}
             %low = arith.trunci %bits : {bits} to {narrow}
             memref.store %low, %cells[%i] : memref<32x{narrow}, 3>
             gpu.barrier
             %back = memref.load %cells[%i] : memref<32x{narrow}, 3>
             %r = arith.extui %back : {narrow} to i64"
        );
        let mask = (1u64 << narrow[1..].parse::<u32>().unwrap()) - 1;
        let product = |t: i64| match float {
            "f64" => (t as f64 * 1.1).to_bits(),
            "f32" => (t as f32 * 1.1).to_bits().into(),
            _ => (mosaic::f16::from_f32(t as f32) * mosaic::f16::from_f32(1.1)).to_bits().into(),
        };
        check_threads(&thread_kernel("", "", &body), [32, 1], |t| (product(t) & mask) as i64);
    }
}

#[test]
fn maths_that_nvptx_has_no_code_for() {
    let body = "%whole = arith.sitofp %t : i32 to f32
        %half = arith.constant 0.5 : f32
        %x = arith.mulf %whole, %half : f32
        %away = llvm.intr.lround(%x) : (f32) -> i64
        %even = llvm.intr.llrint(%x) : (f32) -> i64
        %sine, %cosine = math.sincos %x : f32
        %is_above = arith.cmpf ogt, %sine, %cosine : f32
        %rounded = arith.select %is_above, %away, %even : i64
        %power = llvm.call_intrinsic \"llvm.exp10\"(%half) : (f32) -> f32
        %three = arith.fptosi %power : f32 to i64
        %r = arith.muli %rounded, %three : i64";
    check_threads(&thread_kernel("", "", body), [32, 1], |t| {
        let x = t as f64 / 2.0;
        3 * if x.sin() > x.cos() { x.round() } else { x.round_ties_even() } as i64
    });
}

#[test]
fn lanes_are_packed_into_shared_memory_and_spread_from_it() {
    let body = "%buffer = memref.alloc() : memref<8xi64, 3>
         %values = arith.constant dense<[1, 20, 300, 4000]> : vector<4xi64>  %zeros = arith.constant dense<0> : vector<4xi64>
         %odd = arith.constant dense<[false, true, false, true]> : vector<4xi1>
         %even = arith.constant dense<[true, false, true, false]> : vector<4xi1>
         vector.compressstore %buffer[%i], %odd, %values : memref<8xi64, 3>, vector<4xi1>, vector<4xi64>
         %spread = vector.expandload %buffer[%i], %even, %zeros : memref<8xi64, 3>, vector<4xi1>, vector<4xi64> into vector<4xi64>
         %weighted = arith.muli %spread, %values : vector<4xi64>
         %r = vector.reduction <add>, %weighted : vector<4xi64> into i64";
    check_threads(&thread_kernel("", "", body), [1, 1], |_| 20 + 4000 * 300);
}
