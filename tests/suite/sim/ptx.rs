//! PTX as input, and our own programs through their PTX.

use mosaic::compiler::{self, Options, Source};
use mosaic::runtime::{Error, Grid};
use mosaic::{Arch, ErrorKind, Status, Target};

use super::stream;
use crate::conformance::run_body;
use crate::support::{self, check_each, mlir_files, read_source};

#[track_caller]
fn assert_finds(arch: &str, grid: Grid, body: &str, status: Status, parts: &[&str]) {
    let error: Error = run_body(&stream(0), arch, grid, body).unwrap_err().downcast().unwrap();
    assert!(error.status() == status && parts.iter().all(|part| error.to_string().contains(part)), "{error}");
}

#[test]
fn an_instruction_with_no_model_is_named_where_a_thread_reaches_it() {
    let fetch = "tex.1d.v4.u32.s32 {r0, r1, r2, r3}, [words, {t}];";
    let parts = ["body.ptx:3:", "no model of `tex.1d.v4.u32.s32`"];
    assert_finds("sm_90", Grid::new(1, 1), &format!("\n{fetch}"), Status::NOT_SUPPORTED, &parts);
    assert_eq!(run_body(&stream(0), "sm_90", Grid::new(1, 1), &format!("@!first {fetch}")).unwrap()[63], 63);
    let random = "cvt.rs.f16x2.f32 r0, r1, r2, r3;";
    assert_finds("sm_100a", Grid::new(1, 1), random, Status::NOT_SUPPORTED, &["`cvt.rs.f16x2.f32`"]);
}

#[test]
fn each_state_space_has_its_bounds() {
    for (body, part) in [
        ("st.global.u32 [words+256], t;", "byte 256 of a device buffer"),
        ("mov.u32 r0, tile; ld.shared.u32 r1, [r0+1024];", "byte 1024 of shared memory `tile`"),
        (".local .b32 few[4]; cvta.local.u64 l0, few; st.u32 [l0+-4], t;", "byte -4 of a local variable"),
        (
            ".const .b32 table[2] = {1, 2}; mov.u32 r0, table; ld.const.u32 r1, [r0+8];",
            "byte 8 of the variable `table`",
        ),
    ] {
        assert_finds("sm_90", Grid::new(1, 1), body, Status::ILLEGAL_ADDRESS, &["body.ptx:2:", part]);
    }
}

#[test]
fn unwritten_shared_memory_counts_only_where_it_is_used() {
    let body = |kept: &str| {
        format!("st.shared.u32 [tile], 7; ld.shared.v2.u32 {{r0, r1}}, [tile]; {kept}; st.global.u32 [own], r2;")
    };
    assert_eq!(run_body(&stream(0), "sm_90", Grid::new(1, 1), &body("selp.b32 r2, r0, r1, first")).unwrap()[0], 7);
    assert_eq!(run_body(&stream(0), "sm_90", Grid::new(1, 1), &body("mov.b32 r2, r0")).unwrap()[0], 7);
    assert_finds("sm_90", Grid::new(1, 1), &body("mov.b32 r2, r1"), Status::UNINITIALIZED_READ, &["byte 4 of"]);
}

#[test]
fn a_load_that_only_a_guarded_store_uses_races_only_where_that_runs() {
    let body = |rest: &str| {
        format!("ld.global.u32 r0, [words+4]; add.u32 r1, r0, 5; @first st.global.u32 [words+4], r1; {rest}")
    };
    assert_eq!(run_body(&stream(0), "sm_90", Grid::new(1, 64), &body("")).unwrap()[..3], [0, 6, 2]);
    assert_finds("sm_90", Grid::new(2, 64), &body(""), Status::DATA_RACE, &["this read after an earlier write"]);
    for other_use in
        ["st.global.u32 [own+8], r0;", "@!first st.global.u32 [own+8], r0;", "setp.eq.u32 p, r0, 9; @p trap;"]
    {
        assert_finds("sm_90", Grid::new(1, 2), &body(other_use), Status::DATA_RACE, &["byte 4 of"]);
    }
    let outside = "ld.global.u32 r0, [own+4]; @first st.global.u32 [own], r0;";
    assert_finds("sm_90", Grid::new(1, 64), outside, Status::ILLEGAL_ADDRESS, &["byte 256 of"]);
}

#[test]
fn only_a_barrier_of_the_block_stands_for_the_proxy_fence_before_a_copy_overwrites() {
    let body = |between: &str| {
        format!(
            "mbarrier.init.shared.b64 [tile+16], 1; st.shared.u32 [tile], 1; {between}
             mbarrier.arrive.expect_tx.shared.b64 _, [tile+16], 16;
             cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [tile], [words+16], 16, [tile+16];
             again: mbarrier.try_wait.parity.shared.b64 p, [tile+16], 0; @!p bra again;
             ld.shared.u32 r0, [tile]; st.global.u32 [words], r0;"
        )
    };
    assert_eq!(run_body(&stream(0), "sm_90", Grid::new(1, 1), &body("bar.sync 0;")).unwrap()[0], 4);
    assert_finds("sm_90", Grid::new(1, 1), &body(""), Status::DATA_RACE, &["no proxy fence"]);
}

#[test]
fn warps_may_store_the_same_matrix() {
    let body = |value: &str| {
        format!(
            "mov.u32 r0, %laneid; mov.u32 r1, tile; mad.lo.u32 r1, r0, 16, r1;
             stmatrix.sync.aligned.m8n8.x1.shared.b16 [r1], {{{value}}}; bar.sync 0;
             ld.shared.u32 r2, [tile+20]; st.global.u32 [own], r2;"
        )
    };
    assert_eq!(run_body(&stream(0), "sm_90", Grid::new(1, 64), &body("r0")).unwrap(), [5; 64]);
    assert_finds("sm_90", Grid::new(1, 64), &body("t"), Status::DATA_RACE, &["this write after an earlier write"]);
}

#[test]
fn a_scope_must_hold_both_threads() {
    let (pair, apart) = (Grid::new(2, 1).cluster(2), Grid::new(2, 1));
    let add = |scope: &str| format!("red.relaxed.{scope}.global.add.u32 [words], 1;");
    let hand_over = |scope: &str| {
        format!(
            "setp.eq.u32 p, b, 1; @p bra take; st.global.u32 [words+4], 8; fence.acq_rel.{scope}; st.relaxed.gpu.u32 [words], 1; ret;
             take: ld.acquire.gpu.u32 r0, [words]; setp.eq.u32 p, r0, 0; @p bra take; st.global.u32 [words+4], 9;"
        )
    };
    for (grid, narrow, wide) in [(pair, "cta", "cluster"), (apart, "cluster", "gpu")] {
        assert_eq!(run_body(&stream(0), "sm_90", grid, &add(wide)).unwrap()[0], 2);
        assert_finds("sm_90", grid, &add(narrow), Status::DATA_RACE, &["a scope that holds both"]);
        assert_eq!(run_body(&stream(0), "sm_90", grid, &hand_over(wide)).unwrap()[..2], [1, 9]);
        assert_finds("sm_90", grid, &hand_over(narrow), Status::DATA_RACE, &["byte 4 of"]);
    }
}

#[test]
fn a_wgmma_needs_a_fence_after_its_accumulator_is_set_anew() {
    let product = "wgmma.mma_async.sync.aligned.m64n8k16.f16.f16.f16 {r0, r1}, l0, l0, 1, 1, 1, 0, 0;
        wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;";
    let body = |[first, second]: [&str; 2]| {
        format!(
            "mov.u32 r2, tile; mad.lo.u32 r3, t, 8, r2; st.shared.u64 [r3], 0; fence.proxy.async; bar.sync 0;
             bfe.u32 r2, r2, 4, 14; cvt.u64.u32 l0, r2; mov.b32 r0, 0; mov.b32 r1, 0; {first} {product}
             add.u32 r0, r0, 1; {second} {product} @first st.global.u32 [words], r0;"
        )
    };
    let (fence, grid) = ("wgmma.fence.sync.aligned;", Grid::new(1, 128));
    assert_eq!(run_body(&stream(0), "sm_90a", grid, &body([fence; 2])).unwrap()[0], 1);
    assert_finds("sm_90a", grid, &body(["", fence]), Status::DATA_RACE, &["body.ptx:3:", "no `wgmma.fence`"]);
    assert_finds("sm_90a", grid, &body([fence, ""]), Status::DATA_RACE, &["body.ptx:5:", "no `wgmma.fence`"]);
}

#[test]
fn a_cluster_takes_over_those_that_it_cancels() {
    let body = ".reg .b128 answer; mbarrier.init.shared.b64 [tile], 1; mov.u32 r0, 0; mov.u32 r1, b;
        work: mad.wide.u32 own, r1, 4, words; red.global.add.u32 [own], 100; fence.proxy.async;
        mbarrier.arrive.expect_tx.shared.b64 _, [tile], 16;
        clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes.b128 [tile+16], [tile];
        again: mbarrier.try_wait.parity.shared.b64 p, [tile], r0; @!p bra again; xor.b32 r0, r0, 1;
        ld.shared.b128 answer, [tile+16]; clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 p, answer; @!p ret;
        clusterlaunchcontrol.query_cancel.get_first_ctaid::x.b32.b128 r1, answer; red.global.add.u32 [words+24], 1; bra work;";
    assert_eq!(run_body(&stream(0), "sm_100a", Grid::new(5, 1), body).unwrap()[..7], [100, 101, 102, 103, 104, 5, 10]);
}

#[test]
fn tensor_memory_has_its_rules() {
    let with = |rest: &str| {
        format!("tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [tile], 32; ld.shared.u32 r0, [tile]; {rest}")
    };
    let (store, warp) = ("tcgen05.st.sync.aligned.32x32b.x1.b32", Grid::new(1, 32));
    let rest =
        "tcgen05.ld.sync.aligned.32x32b.x1.b32 {r1}, [r0]; tcgen05.wait::ld.sync.aligned; st.global.u32 [own], r1;
        tcgen05.dealloc.cta_group::1.sync.aligned.b32 r0, 32;";
    let sound = with(&format!("add.u32 r2, t, 7; {store} [r0], {{r2}}; tcgen05.wait::st.sync.aligned; {rest}"));
    assert_eq!(run_body(&stream(0), "sm_100a", warp, &sound).unwrap()[..3], [7, 8, 9]);
    for (body, status, part) in [
        (format!("{store} [r0], {{t}}; {rest}"), Status::DATA_RACE, "lane 0, column 0 of tensor memory"),
        (format!("{store} [r0+32], {{t}};"), Status::ILLEGAL_ADDRESS, "columns 32 to 32"),
        (format!("{store} [r0+0x200000], {{t}};"), Status::ILLEGAL_INSTRUCTION, "reaches lanes 0 to 31"),
        (String::new(), Status::ILLEGAL_INSTRUCTION, "has not freed this tensor memory"),
    ] {
        assert_finds("sm_100a", warp, &with(&body), status, &[part]);
    }
}

#[test]
fn malformed_ptx_is_refused_at_its_line() {
    for (line, kind, part) in [
        ("add.u32 r, r 1;", ErrorKind::InvalidInput, "expected `,` or `;`, and found `1`"),
        ("add.u32 r, r, s;", ErrorKind::InvalidInput, "`s` is not declared"),
        ("bra nowhere;", ErrorKind::InvalidInput, "`nowhere` is not declared"),
        ("add.u64 r, r, 1;", ErrorKind::InvalidInput, "the assembler refused"),
        ("frobnicate.u32 r;", ErrorKind::InvalidInput, "the assembler refused"),
        (&"{".repeat(9999), ErrorKind::Limit, "over the limit of 128 levels"),
        (".global .b8 huge[1<<41];", ErrorKind::Limit, "`huge` is over the limit"),
    ] {
        let text = format!(".version 8.0\n.target sm_80\n.address_size 64\n.entry k() {{ .reg .b32 r;\n  {line}\n}}\n");
        let error = compiler::compile(&Source::new("bad.ptx", text), &Options::new(Target::simulated(Arch::SM_90A)))
            .unwrap_err();
        let at = error.location().map(|at| (at.file.as_str(), at.line));
        assert!((error.kind(), at) == (kind, Some(("bad.ptx", 5))) && error.to_string().contains(part), "{error}");
    }
}

/// Whether a case prints its answer.
fn is_right(file: &std::path::Path, options: &Options) -> anyhow::Result<bool> {
    let (stream, mut printed) = (stream(0), Vec::new());
    let program = stream.device().load(compiler::compile(&read_source(file), options)?.artifact)?;
    // SAFETY: it runs on the simulator.
    unsafe { program.entry("main")?.call_printing_to(&mut printed, &stream, &[])? };
    Ok(printed == std::fs::read(file.with_extension("out"))?)
}

#[test]
fn each_whole_program_is_right_through_its_ptx() {
    let options = Options::new(Target::simulated(Arch::SM_90A)).through_ptx(true);
    check_each(&mlir_files("cases/run"), |file| {
        anyhow::ensure!(is_right(file, &options)?, "the answer is wrong");
        Ok(())
    });
}

#[test]
fn without_their_workarounds_llvms_miscompiles_show_only_through_ptx() {
    let options = Options::new(Target::simulated(Arch::SM_90A)).keep_miscompiles();
    for name in ["float_to_bit", "guarded_shift", "top_bit_shift"] {
        let file = support::path(&format!("cases/run/{name}.mlir"));
        let verdicts =
            [false, true].map(|through_ptx| is_right(&file, &options.clone().through_ptx(through_ptx)).unwrap());
        assert_eq!(verdicts, [true, false], "{name}");
    }
}

#[test]
fn through_ptx_changes_nothing_that_ships() {
    let (source, options) =
        (read_source(&support::path("cases/run/saxpy.mlir")), Options::new(Target::simulated(Arch::SM_90A)));
    let [plain, through] =
        [false, true].map(|it| compiler::compile(&source, &options.clone().through_ptx(it)).unwrap().artifact);
    assert_eq!((plain.ptx(), &plain.modules[0].cubin), (through.ptx(), &through.modules[0].cubin));
    assert_ne!(plain.modules[0].simulated, through.modules[0].simulated);
}
