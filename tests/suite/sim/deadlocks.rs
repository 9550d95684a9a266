//! Waits that never end, and instructions that are used against their rules.

use mosaic::Status;

use super::{assert_clean, assert_finds};
use crate::conformance::Probe;

fn only_below(limit: usize, body: &str) -> String {
    format!("%does = arith.cmpi ult, %t, %c{limit} : i32\nscf.if %does {{\n{body}\n}}")
}

#[test]
fn a_barrier_that_part_of_a_block_skips() {
    let parts =
        ["threads 0-39: at probe.mlir:3:", "barrier 0, which 40 of 96 threads have reached", "threads 40-95: exited"];
    assert_finds(Probe::new(96, only_below(40, "gpu.barrier")), Status::DEADLOCK, &parts);
    let named = only_below(32, "nvvm.barrier id = %c3 number_of_threads = %c64") + "\ngpu.barrier";
    assert_finds(Probe::new(64, named), Status::DEADLOCK, &["barrier 3, which 32 of 64", "barrier 0, which 32 of 64"]);
}

#[test]
fn a_shuffle_whose_mask_names_lanes_that_are_elsewhere() {
    let shuffle = |mask: &str| {
        only_below(16, &format!("%y = nvvm.shfl.sync bfly {mask}, %t, %c1, %c31 : i32 -> i32")) + "\ngpu.barrier"
    };
    assert_clean(Probe::new(32, shuffle("%c65535")));
    assert_finds(Probe::new(32, shuffle("%all")), Status::DEADLOCK, &["lanes 0xffffffff"]);
    assert_finds(Probe::new(32, shuffle("%c255")), Status::ILLEGAL_INSTRUCTION, &["lane 8", "mask 0x000000ff"]);
}

fn spin(poll: &str) -> String {
    format!(
        "scf.while : () -> () {{\n{poll}\n%again = arith.cmpi eq, %seen, %c0 : i32\nscf.condition(%again)\n}} do {{\nscf.yield\n}}"
    )
}

#[test]
fn a_spin_on_a_flag_that_only_a_block_that_never_starts_would_set() {
    let probe = |blocks: usize| {
        let set = format!(
            "%sets = arith.cmpi eq, %b, %c{} : i32\nscf.if %sets {{\nllvm.store volatile %c1, %data : i32, !llvm.ptr<1>\n}}",
            blocks - 1
        );
        let body = format!("{set}\n{}", spin("%seen = llvm.load volatile %data : !llvm.ptr<1> -> i32"));
        Probe::new(1, body).blocks(blocks).grid(|grid| grid.shared_bytes(120_000))
    };
    assert_clean(probe(132));
    assert_finds(probe(133), Status::DEADLOCK, &["spin", "only 132 of the 133 blocks"]);
}

#[test]
fn a_wait_for_many_flags_ends_or_is_a_deadlock() {
    let probe = |flags: usize, threads: usize| {
        let all_set = format!(
            "%seen = scf.for %i = %c0 to %c{flags} step %c1 iter_args(%so_far = %c1) -> i32 : i32 {{
               %flag = at %data[%i * 4]
               %one = llvm.load volatile %flag : !llvm.ptr<1> -> i32  %both = arith.andi %so_far, %one : i32
               scf.yield %both : i32
             }}"
        );
        let set = "%own = at %data[%t * 4]\nllvm.store volatile %c1, %own : i32, !llvm.ptr<1>";
        Probe::new(threads, format!("{set}\n{}", only_below(1, &spin(&all_set))))
    };
    assert_clean(probe(132, 132));
    assert_eq!(super::finding(&probe(6, 5), 0).unwrap().status(), Status::DEADLOCK);
    let busy = "%old = llvm.atomicrmw max %data, %c0 monotonic : !llvm.ptr<1>, i32
        %seen = llvm.load volatile %data : !llvm.ptr<1> -> i32";
    assert_eq!(super::finding(&Probe::new(1, spin(busy)), 0).unwrap().status(), Status::DEADLOCK);
}

#[test]
fn a_long_loop_that_changes_nothing_is_no_deadlock() {
    for step in [
        "%x = llvm.atomicrmw max %data, %c0 monotonic : !llvm.ptr<1>, i32",
        "%x = llvm.load volatile %data : !llvm.ptr<1> -> i32",
        "nvvm.nanosleep %c1  %x = arith.addi %i, %i : i32",
    ] {
        let body = format!(
            "%total = scf.for %i = %c0 to %c2200 step %c1 iter_args(%sum = %c0) -> i32 : i32 {{
               {step}  %next = arith.addi %sum, %x : i32  scf.yield %next : i32
             }}
             %is_one = arith.cmpi eq, %total, %c1 : i32  scf.if %is_one {{ llvm.intr.trap }}"
        );
        assert_eq!(super::finding(&Probe::new(1024, body), 0).map(|error| error.to_string()), None);
    }
}

#[test]
fn a_spin_on_an_mbarrier_says_what_it_lacks() {
    let poll =
        "%done = nvvm.mbarrier.try_wait %smem, %c0 : !llvm.ptr<3>, i32 -> i1\n%seen = arith.extui %done : i1 to i32";
    let body = format!("nvvm.mbarrier.init %smem, %c2 : !llvm.ptr<3>, i32\n{}", spin(poll));
    assert_finds(Probe::new(1, body), Status::DEADLOCK, &["lacks 2 of 2 arrivals"]);
}

#[test]
fn asking_for_more_registers_than_the_block_has() {
    let body = only_below(128, "nvvm.setmaxregister decrease 32")
        + " else {\nnvvm.setmaxregister increase 240\n}\ngpu.barrier";
    let probe = Probe::new(384, body).attributes("nvvm.maxntid = array<i32: 384, 1, 1>, nvvm.minctasm = 1 : i32");
    assert_finds(probe, Status::DEADLOCK, &["registers that no other warp gives up"]);
}

#[test]
fn an_instruction_with_no_model_is_named() {
    let body = "%x = llvm.inline_asm \"mov.u32 $0, %pm0;\", \"=r\" : () -> i32\nout %x : i32";
    assert_finds(Probe::new(1, body), Status::NOT_SUPPORTED, &["no model of `%pm0`", "probe.mlir:1:"]);
}

#[test]
fn an_intrinsic_that_would_follow_a_pointer_unchecked_has_no_model() {
    let body = "%mask = arith.constant dense<true> : vector<4xi1>
        %v = \"llvm.intr.vp.load\"(%smem, %mask, %c4) : (!llvm.ptr<3>, vector<4xi1>, i32) -> vector<4xi32>
        llvm.store %v, %data : vector<4xi32>, !llvm.ptr<1>";
    assert_finds(Probe::new(1, body), Status::NOT_SUPPORTED, &["no model of `llvm.intr.vp.load`", "probe.mlir:2:"]);
}
