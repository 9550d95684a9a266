use mosaic::Arch;
use mosaic::DType::*;

use super::{Kernel, Matrix};

#[test]
fn each_swizzle_stores_one_layout_and_loads_another() {
    let layouts = [("", "mma"), ("mma", ""), ("lanes r2 r4 c1 c2 c4, warps r16 r32", "mma")];
    for (dtype, columns) in [(I8, 128), (BF16, 192), (F32, 64)] {
        for (at, swizzle) in [0, 32, 64, 128].into_iter().enumerate() {
            // Only with a swizzle can eight rows of a matrix lie in different banks.
            let (written, read) =
                if swizzle == 0 { ("", "") } else { layouts[(at + dtype.size()) % if dtype == BF16 { 3 } else { 2 }] };
            let (input, mut k) = (Matrix::scattered(dtype, [128, columns], 1), Kernel::new(8, "warpgroup"));
            k.arch = (swizzle == 64).then_some(Arch::SM_80);
            let stages =
                k.op("shared_alloc", &[], &format!("swizzle = {swizzle}"), &Kernel::shared(&[3, 64, columns], dtype));
            let index = k.per_scope(4);
            let stage = k.op("shared_stage", &[&stages, &index], "", &Kernel::shared(&[64, columns], dtype));
            let tile = k.load(&input, [64, columns]);
            let tile = k.pin(&tile, written);
            k.op("shared_store", &[&tile, &stage], "", "");
            k.op("sync", &[], "scope = \"warpgroup\"", "");
            let back = k.op("shared_load", &[&stage], "", &tile.ty);
            let back = k.pin(&back, read);
            k.expect(&back, 64, &input);
        }
    }
}

#[test]
fn slices_are_counted_in_parts() {
    for (swizzle, part) in [(128, [8, 16]), (128, [16, 64]), (32, [8, 32]), (0, [4, 64])] {
        let (input, mut k) = (Matrix::scattered(F16, [32, 128], 2), Kernel::new(1, "block"));
        let whole = k.op("shared_alloc", &[], &format!("swizzle = {swizzle}"), &Kernel::shared(&[32, 128], F16));
        let tile = k.load(&input, [32, 128]);
        k.op("shared_store", &[&tile, &whole], "", "");
        k.op("sync", &[], "scope = \"block\"", "");
        let (row, column) = (k.index(1), k.index(5));
        let slice = k.op("shared_slice", &[&whole, &row, &column], "", &Kernel::shared(&part, F16));
        let back = k.op("shared_load", &[&slice], "", &k.tile(part, F16));
        k.expect(&back, part[0], &Matrix::from_fn(F16, part, |r, c| input.at(part[0] + r, 5 * part[1] % 128 + c)));
    }
}

#[test]
fn a_block_stores_into_its_neighbour_and_arrives_at_its_barrier() {
    let (input, mut k) = (Matrix::scattered(F32, [24, 32], 3), Kernel { cluster: 3, ..Kernel::new(2, "block") });
    let (from, to, ty) = (k.param(&input), k.param(&Matrix::blank(F32, [24, 32])), k.tile([8, 32], F32));
    let mail = k.op("shared_alloc", &[], "", &Kernel::shared(&[8, 32], F32));
    let barriers = k.op("barrier_alloc", &[], "count = 1, arrivals = 2", "!mosaic.barriers");
    let (rank, zero, fill, even) =
        (k.line("gpu.cluster_block_id x", "index"), k.index(0), k.scalar(F32, 0), k.line("arith.constant false", "i1"));
    let [next, row] = ["r + 1", "r * 8"]
        .map(|map| k.line(&format!("affine.apply affine_map<(r) -> ({map})>({})", rank.name), "index"));
    let (tile, remote) =
        (k.op("load", &[&from, &fill, &row, &zero], "", &ty), k.op("shared_remote", &[&mail, &next], "", &mail.ty));
    k.op("shared_store", &[&tile, &remote], "", "");
    k.op("barrier_arrive", &[&barriers, &zero, &next], "", "");
    k.op("barrier_wait", &[&barriers, &zero, &even], "", "");
    let received = k.op("shared_load", &[&mail], "", &ty);
    k.op("sync", &[], "scope = \"cluster\"", "");
    let sent = k.op("shared_load", &[&remote], "", &ty);
    let difference = k.op("arith.subf", &[&received, &sent], "", &ty);
    k.op("store", &[&difference, &to, &row, &zero], "", "");
    k.expect_last(&Matrix::from_fn(F32, [24, 32], |r, c| input.at((r + 16) % 24, c) - input.at(r, c)));
}

#[test]
fn roles_hand_a_tile_over_at_a_named_barrier() {
    let (input, mut k) = (Matrix::scattered(I32, [16, 32], 4), Kernel::new(8, "warpgroup"));
    let (from, to, ty) = (k.param(&input), k.param(&Matrix::blank(I32, [16, 32])), k.tile([16, 32], I32));
    let (mail, zero, fill) =
        (k.op("shared_alloc", &[], "", &Kernel::shared(&[16, 32], I32)), k.index(0), k.scalar(I32, 0));
    let role = k.per_scope(1);
    let is_first = k.op("arith.cmpi", &[&role, &zero], "predicate = 0", "i1");
    k.line(&format!("scf.if {} {{", is_first.name), "");
    k.op("set_registers", &[], "count = 56", "");
    let tile = k.op("load", &[&from, &fill, &zero, &zero], "", &ty);
    k.op("shared_store", &[&tile, &mail], "", "");
    k.op("named_barrier", &[&zero], "warps = 8, arrive_only", "");
    k.line("} else {", "");
    k.op("named_barrier", &[&zero], "warps = 8", "");
    let tile = k.op("shared_load", &[&mail], "", &ty);
    k.op("store", &[&tile, &to, &zero, &zero], "", "");
    k.line("}", "");
    k.expect_last(&input);
}

#[test]
fn a_lone_warp_may_follow_the_warpgroups() {
    let (input, mut k) = (Matrix::scattered(F32, [64, 64], 5), Kernel::new(5, "warpgroup"));
    let (from, to, fill) = (k.param(&input), k.param(&Matrix::blank(F32, [64, 64])), k.scalar(F32, 0));
    let (warp, [zero, four]) = (k.line("gpu.subgroup_id : index", "index"), [0, 4].map(|value| k.index(value)));
    let is_consumer = k.op("arith.cmpi", &[&warp, &four], "predicate = 6", "i1");
    k.line(&format!("scf.if {} {{", is_consumer.name), "");
    let tile = k.op("load", &[&from, &fill, &zero, &zero], "", &k.tile([64, 64], F32));
    let turned = k.op("transpose", &[&tile], "", &tile.ty);
    k.op("store", &[&turned, &to, &zero, &zero], "", "");
    k.line("}", "");
    k.expect_last(&Matrix::from_fn(F32, [64, 64], |r, c| input.at(c, r)));
}

#[test]
fn buffers_that_fit_static_memory_only_with_no_gaps_are_assembled() {
    // They take 45 KiB, and each large one starts at a multiple of 1 KiB.
    let mut k = Kernel::new(1, "block");
    for rows in [8, 1].repeat(40) {
        let (shared, value) = (k.op("shared_alloc", &[], "", &Kernel::shared(&[rows, 32], F32)), k.scalar(F32, 1));
        let tile = k.op("splat", &[&value], "", &k.tile([rows, 32], F32));
        k.op("shared_store", &[&tile, &shared], "", "");
        k.op("sync", &[], r#"scope = "block""#, "");
    }
    assert!(crate::support::ptx(&k.source()).contains(".extern .shared"));
}
