use super::{check_threads, thread_kernel};

/// Small enough for every type to hold sums exactly.
fn value(t: i64) -> i64 {
    t * t % 7 - 3
}

/// Applies `op` to [`value`], held in `%v` as a `ty`, and converts its result `%x` back.
fn with_value(ty: &str, op: &str) -> String {
    let (to, from) = match ty {
        "i64" => ("arith.bitcast", "arith.bitcast"),
        _ if ty.starts_with('i') => ("arith.trunci", "arith.extsi"),
        _ => ("arith.sitofp", "arith.fptosi"),
    };
    format!(
        "%n = affine.apply affine_map<(i)[s] -> ((i * s) mod 7 - 3)>(%i)[%i]
         %wide = arith.index_cast %n : index to i64
         %v = {to} %wide : i64 to {ty}
         {op}
         %r = {from} %x : {ty} to i64"
    )
}

fn warp_of(t: i64, threads: i64) -> std::ops::Range<i64> {
    t / 32 * 32..threads.min(t / 32 * 32 + 32)
}

#[test]
fn warps_reduce_every_type_even_when_the_last_is_not_full() {
    for ty in ["i8", "i32", "i64", "f16", "bf16", "f32", "f64"] {
        let body = with_value(ty, &format!("%x = gpu.subgroup_reduce add %v : ({ty}) -> {ty}"));
        check_threads(&thread_kernel("", "", &body), [15, 3], |t| warp_of(t, 45).map(value).sum());
    }
    for (kind, ty) in [("maxsi", "i32"), ("maxsi", "i16"), ("maximumf", "f32"), ("maxnumf", "f16")] {
        let body = with_value(ty, &format!("%x = gpu.subgroup_reduce {kind} %v uniform : ({ty}) -> {ty}"));
        let source = thread_kernel("", "known_block_size = array<i32: 64, 1, 1>", &body);
        check_threads(&source, [64, 1], |t| warp_of(t, 64).map(value).max().unwrap());
    }
}

#[test]
fn clusters_of_lanes_reduce_apart() {
    let body = with_value("f32", "%x = gpu.subgroup_reduce add %v cluster(size = 4, stride = 2) : (f32) -> f32");
    for threads in [64, 37] {
        let same_cluster = |t: i64| (0..threads).filter(move |other| other & !6 == t & !6);
        check_threads(&thread_kernel("", "", &body), [threads as usize, 1], |t| same_cluster(t).map(value).sum());
    }
}

#[test]
fn blocks_reduce_in_a_loop_and_in_order() {
    for (ty, threads) in [("i32", [1024, 1]), ("f32", [33, 3]), ("i64", [1, 1])] {
        let kind = &ty[..1];
        let op = format!(
            "%c3 = arith.constant 3 : index
             %x = scf.for %round = %c0 to %c3 step %c1 iter_args(%last = %v) -> {ty} {{
               %twice = arith.add{kind} %v, %v : {ty}
               %is_last = arith.cmpi ugt, %round, %c1 : index  %own = arith.select %is_last, %v, %twice : {ty}
               %sum = gpu.all_reduce add %own uniform {{}} : ({ty}) -> {ty}
               scf.yield %sum : {ty}
             }}"
        );
        let total: i64 = (0..(threads[0] * threads[1]) as i64).map(value).sum();
        check_threads(&thread_kernel("", "", &with_value(ty, &op)), threads, |_| total);
    }
    let keep_last = "%x = gpu.all_reduce %v { ^bb0(%a: i32, %b: i32): gpu.yield %b : i32 } : (i32) -> i32";
    check_threads(&thread_kernel("", "", &with_value("i32", keep_last)), [75, 1], |_| value(74));
}

#[test]
fn shuffles_move_any_type_and_say_when_there_is_no_source() {
    type Source = fn(i64) -> i64;
    let modes: [(&str, Source); 4] = [("xor", |l| l ^ 3), ("up", |l| l - 3), ("down", |l| l + 3), ("idx", |_| 3)];
    for (ty, width) in [("f64", 32), ("f16", 32), ("i32", 10)] {
        for (mode, source) in modes {
            let op = format!(
                "%three = arith.constant 3 : i32
                 %width = arith.constant {width} : i32
                 %got, %valid = gpu.shuffle {mode} %v, %three, %width : {ty}
                 %x = arith.select %valid, %got, %v : {ty}"
            );
            check_threads(&thread_kernel("", "", &with_value(ty, &op)), [64, 1], |t| {
                let (lane, from) = (t % 32, source(t % 32));
                value(if lane < width && (0..width).contains(&from) { t - lane + from } else { t })
            });
        }
    }
}

#[test]
fn lanes_rotate_broadcast_and_know_their_warp() {
    let rotate = with_value("i64", "%x, %valid = gpu.rotate %v, 5, 32 : i64");
    check_threads(&thread_kernel("", "", &rotate), [64, 1], |t| value(t / 32 * 32 + (t + 5) % 32));
    let broadcast = "%lane = arith.constant 9 : i32\n%x = gpu.subgroup_broadcast %v, specific_lane %lane : f32";
    check_threads(&thread_kernel("", "", &with_value("f32", broadcast)), [64, 1], |t| value(t / 32 * 32 + 9));
    let ids = "%lane = gpu.lane_id
         %warp = gpu.subgroup_id : index
         %warps = gpu.num_subgroups : index
         %size = gpu.subgroup_size : index
         %all = affine.apply affine_map<(a, b, c, d) -> (a + b * 100 + c * 1000 + d * 10000)>(%lane, %warp, %warps, %size)
         %r = arith.index_cast %all : index to i64";
    check_threads(&thread_kernel("", "", ids), [10, 7], |t| t % 32 + t / 32 * 100 + 3000 + 320_000);
}

#[test]
fn every_elementwise_op_works_on_a_matrix_fragment() {
    let floats = [("addf", 9), ("subf", 3), ("mulf", 18), ("divf", 2), ("maxf", 6), ("minf", 3), ("negatef", -6)];
    let integers = [("addi", 9), ("subi", 3), ("muli", 18), ("divs", 2), ("divu", 2), ("negates", -6)];
    let cases = ["f16", "f32"]
        .into_iter()
        .flat_map(|ty| floats.map(|case| (ty, case)))
        .chain(integers.map(|case| ("i32", case)));
    for (ty, (kind, expected)) in cases.chain([("f16", ("extf", 6))]) {
        let (result, point) = (if kind == "extf" { "f32" } else { ty }, if ty == "i32" { "" } else { ".0" });
        let [from, to] = [ty, result].map(|element| format!("!gpu.mma_matrix<16x16x{element}, \"COp\">"));
        let operands = if kind.starts_with("neg") || kind == "extf" {
            format!("%a : ({from})")
        } else {
            format!("%a, %b : ({from}, {from})")
        };
        let body = format!(
            "%six = arith.constant 6{point} : {ty}
             %three = arith.constant 3{point} : {ty}
             %at = arith.constant 5 : index
             %b = gpu.subgroup_mma_constant_matrix %three : {from}
             %a = gpu.subgroup_mma_insert_thread_local %six, %b[%at] : {ty}, {from} -> {from}
             %c = gpu.subgroup_mma_elementwise {kind} {operands} -> {to}
             %x = gpu.subgroup_mma_extract_thread_local %c[%at] : {to} -> {result}
             %r = arith.{} %x : {result} to i64",
            if ty == "i32" { "extsi" } else { "fptosi" }
        );
        check_threads(&thread_kernel("", "", &body), [32, 1], |_| expected);
    }
}
