//! The instructions that only PTX reaches.

use anyhow::Result;
use mosaic::compiler::Source;
use mosaic::runtime::{Arg, Grid, Stream};

use crate::support;

/// Runs a body on 64 words that start as 0 to 63, and gives them afterwards.
///
/// `t` is the thread's number and `b` the block's, `first` says whether `t` is 0, `words` points to the words and `own` to
/// word `t`, and `tile` has 1,024 shared bytes. Line `n` of the body is line `n + 1` of `body.ptx`.
pub fn run_body(stream: &Stream, arch: &str, grid: Grid, body: &str) -> Result<Vec<u32>> {
    let text = format!(
        ".version 8.8 .target {arch} .address_size 64 .entry body(.param .u64 all) {{ .shared .align 128 .b8 tile[1024]; \
         .reg .b32 t, b, r<8>; .reg .b64 words, own, l<4>; .reg .pred first, p; ld.param.u64 words, [all]; \
         mov.u32 t, %tid.x; mov.u32 b, %ctaid.x; mad.wide.u32 own, t, 4, words; setp.eq.u32 first, t, 0;\n{body}\n}}"
    );
    let kernel = support::load(stream, &Source::new("body.ptx", text))?.kernel("body")?;
    let mut words = stream.upload(&(0..64).collect::<Vec<u32>>())?;
    // SAFETY: a body that leaves its memory runs only on the simulator.
    unsafe { kernel.launch(stream, grid, &[Arg::from(words.view_mut().raw())])? };
    Ok(stream.download(&words)?)
}

fn run(grid: Grid, body: &str) -> Vec<u32> {
    run_body(&support::stream(), "sm_90a", grid, body).unwrap()
}

#[test]
fn movmatrix_transposes_and_elect_names_its_lane() {
    let body =
        "mad.lo.u32 r0, t, 0x20002, 0x10000; movmatrix.sync.aligned.m8n8.trans.b16 r1, r0; st.global.b32 [own], r1;
        elect.sync r2|p, -1; sub.u32 r2, r2, t; @p st.global.b32 [words+128], r2;";
    let words = run(Grid::new(1, 32), body);
    let expected: Vec<u32> = (0..32).map(|lane| (lane % 4 * 16 + lane / 4) * 0x10001 + 0x80000).chain([0]).collect();
    assert_eq!(words[..33], expected);
}

#[test]
fn atomics_of_each_kind() {
    let body = "atom.global.inc.u32 r0, [words], 4; atom.global.dec.u32 r0, [words+4], 9; not.b32 r0, t;
        red.global.min.s32 [words+8], r0; red.global.xor.b64 [words+16], 0x300000001;
        mov.b32 r1, 0x40003c00; red.global.add.noftz.f16x2 [words+24], r1;
        mov.b32 r2, 0f3f800000; mov.b32 r3, 0f40000000; red.global.add.v2.f32 [words+32], {r2, r3};";
    let words = run(Grid::new(1, 7), body);
    assert_eq!(words[..10], [2, 4, !6, 3, 5, 6, 0x4b00_4700, 7, 7f32.to_bits(), 14f32.to_bits()]);
}

#[test]
fn a_barrier_does_not_wait_for_threads_that_have_exited() {
    let body = "setp.ge.u32 p, t, 40; @p exit; mov.u32 r0, tile; mad.lo.u32 r1, t, 4, r0; st.shared.u32 [r1], t;
        bar.red.popc.u32 r2, 0, !first; mad.lo.s32 r1, t, -4, r0; ld.shared.u32 r3, [r1+156]; add.u32 r3, r3, r2;
        st.global.u32 [own], r3;";
    assert_eq!(run(Grid::new(1, 96), body), (0..40).map(|t| 78 - t).chain(40..64).collect::<Vec<_>>());
}

#[test]
fn an_indirect_branch_takes_each_label() {
    let body = "rem.u32 r0, t, 3; list: .branchtargets zero, one, two; brx.idx r0, list;
        zero: mov.u32 r1, 10; bra done; one: mov.u32 r1, 20; bra done; two: mov.u32 r1, 30; done: st.global.u32 [own], r1;";
    assert_eq!(run(Grid::new(1, 4), body)[..5], [10, 20, 30, 10, 4]);
}

#[test]
fn a_bulk_copy_adds_to_global_memory() {
    let body = "st.shared.v4.u32 [tile], {1, 2, 3, 4}; fence.proxy.async;
        cp.reduce.async.bulk.global.shared::cta.bulk_group.add.u32 [words], [tile], 16;
        cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;";
    assert_eq!(run(Grid::new(3, 1), body)[..5], [3, 7, 11, 15, 4]);
}

#[test]
fn asynchronous_stores_and_sums_reach_another_block() {
    let body = "st.shared.u32 [tile+24], 5; mbarrier.init.shared.b64 [tile], 1; fence.mbarrier_init.release.cluster;
        mbarrier.arrive.expect_tx.shared.b64 _, [tile], 12; barrier.cluster.arrive; barrier.cluster.wait;
        xor.b32 r0, b, 1; mov.u32 r1, tile; mapa.shared::cluster.u32 r1, r1, r0; mov.u32 r2, 9;
        st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.b32 [r1+16], {b, r2}, [r1];
        red.async.relaxed.cluster.shared::cluster.mbarrier::complete_tx::bytes.add.u32 [r1+24], r2, [r1];
        again: mbarrier.try_wait.parity.acquire.cluster.shared.b64 p, [tile], 0; @!p bra again;
        ld.shared.v2.u32 {r3, r4}, [tile+16]; ld.shared.u32 r5, [tile+24]; mad.wide.u32 own, b, 16, words;
        st.global.v4.u32 [own], {r3, r4, r5, b}; barrier.cluster.arrive; barrier.cluster.wait;";
    assert_eq!(run(Grid::new(2, 1).cluster(2), body)[..8], [1, 9, 14, 0, 0, 9, 14, 1]);
}

#[test]
fn inline_assembly_runs() {
    let body = "%x = llvm.inline_asm \"{ .reg .b32 lane; mov.u32 lane, %laneid; mad.lo.u32 $0, $1, 2, lane; }\", \"=r,r\" %t : (i32) -> i32
        out %x : i32";
    super::Probe::new(40, body).gives(|thread| vec![(2 * thread + thread % 32) as u32]).unwrap();
}
