//! `run` on PTX, on the device that `MOSAIC_DEVICE` chooses unless a test needs the simulator.

use crate::run::{floats, npy};
use crate::support::Scratch;

const REVERSE: &str = include_str!("../../../examples/reverse.ptx");
const LAUNCH: &str = "run k.ptx --kernel reverse --grid 2 --block 64";

fn counting(count: usize) -> Vec<f32> {
    (0..count).map(|index| index as f32).collect()
}

#[test]
fn a_pointer_takes_a_file_or_zeros() {
    let scratch = Scratch::new();
    scratch.write("x.npy", floats(&counting(128)));
    let expected: Vec<f32> = (0..128).map(|index| 0.5 * (index ^ 63) as f32).collect();
    for text in [REVERSE.into(), format!("\u{feff}// é\r\n{}\0", REVERSE.replace('\n', "\r\n"))] {
        scratch.write("k.ptx", text);
        let saved = scratch.run(&format!("{LAUNCH} --arg x.npy --arg zeros:128:f32 --arg 0.5 --save 1=-")).bytes();
        assert_eq!(saved, floats(&expected));
    }
    let bytes = scratch.run(&format!("{LAUNCH} --arg x.npy --arg zeros:512 --arg f32:0.5 --save 1=-")).bytes();
    assert_eq!(bytes, npy(1, "|u1", "False", "(512,)", &floats(&expected)[128..]));
    scratch.run(&format!("{LAUNCH} --arg x.npy --arg zeros --arg 1")).fails(1, &["argument 1", "`zeros:4096`"]);
    scratch
        .run(&format!("{LAUNCH} --arg x.npy --arg 0 --arg 1 --device sim"))
        .fails(1, &["k.ptx:32:", "where the device has no memory"]);
    scratch.run("run k.ptx").fails(1, &["--kernel reverse --grid"]);
}

#[test]
fn a_finding_names_the_line_of_the_source() {
    let scratch = Scratch::new();
    let text =
        REVERSE.replace("    bar.sync 0;\n", ".loc 1 12 3\n").replace("    st.shared", ".loc 1 11 3\n    st.shared");
    scratch.write("k.ptx", text + ".file 1 \"reverse.cu\"\n");
    let ran = scratch.run(&format!("{LAUNCH} --arg zeros:512 --arg zeros:512 --arg 1 --device sim"));
    ran.fails(
        1,
        &["reverse.cu:11:3: kernel `reverse`: data race", "at reverse.cu:12:3", "`st.shared.f32`, at k.ptx:27:"],
    );
}

#[test]
fn a_tensor_map_and_a_struct_are_described() {
    let scratch = Scratch::new();
    scratch.write(
        "k.ptx",
        ".version 8.0 .target sm_90 .address_size 64
         .entry _Z4pick3Map4Pair(.param .align 64 .b8 map[128], .param .align 8 .b8 pair[16]) {
             .shared .align 1024 .b8 tile[1024]; .shared .align 8 .b64 full; .reg .b64 l; .reg .b32 r; .reg .pred p;
             mbarrier.init.shared.b64 [full], 1; fence.mbarrier_init.release.cluster; fence.proxy.async;
             mbarrier.arrive.expect_tx.shared.b64 _, [full], 256; mov.u64 l, map; cvta.param.u64 l, l; ld.param.u32 r, [pair];
             cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [tile], [l, {0, r}], [full];
             again: mbarrier.try_wait.parity.shared.b64 p, [full], 0; @!p bra again;
             ld.param.u64 l, [pair+8]; ld.shared.b32 r, [tile+128]; st.b32 [l], r;
         }",
    );
    scratch.write("x.npy", npy(1, "<f4", "False", "(4, 32)", &floats(&counting(128))[128..]));
    let run = |map: &str, pair: &str| {
        scratch.run(&format!("run k.ptx --kernel pick --grid 1 --block 1 --arg {map} --arg {pair} --save 1=-"))
    };
    assert_eq!(run("map:x.npy,box=2x32", "struct:i32:1,zeros:1:f32").bytes(), floats(&[64.0]));
    assert_eq!(run("map:x.npy,box=2x32,swizzle=128", "struct:i32:2,zeros:1:f32").bytes(), floats(&[100.0]));
    run("x.npy", "struct:").fails(1, &["argument 0", "`map:a.npy,box=64x32`"]);
    run("map:x.npy,box=2x32", "struct:1,x.npy").fails(1, &["argument 1", "`i32:1`"]);
    run("map:x.npy,box=2x32", "struct:x.npy,x.npy,i8:0").fails(1, &["16 bytes, and the fields take 17"]);
}

#[test]
fn a_program_runs_through_its_own_ptx() {
    let scratch = Scratch::new();
    let case = |name: &str| std::fs::read(crate::support::case(name)).unwrap();
    assert_eq!(scratch.pipe("run - --device sim --through-ptx", case("run/saxpy.mlir")).bytes(), case("run/saxpy.out"));
    let store = "gpu.module @m { gpu.func @k(%x: memref<?xf32>) kernel {\n%c = arith.constant 9 : index
        %v = arith.constant 1.0 : f32\nmemref.store %v, %x[%c] : memref<?xf32>\ngpu.return } }";
    let launch = "run - --device sim --through-ptx --kernel k --grid 1 --block 1 --arg zeros:4";
    scratch.pipe(launch, store).fails(1, &["m.ptx:", "out of bounds", "the instruction is `st."]);
    scratch.pipe(&format!("{launch} --line-info"), store).fails(1, &["<stdin>:4:", "out of bounds"]);
}
