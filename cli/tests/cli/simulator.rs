//! `run` on the simulator.

use crate::support::{Ran, Scratch, assert_has, case};

/// 32 threads each store to shared and to global memory, 128 bytes apart, and two of them print.
const STRIDED: &str = r#"func.func @main() {
  %c1 = arith.constant 1 : index
  %c32 = arith.constant 32 : index
  %table = gpu.alloc () : memref<32x32xi32>
  gpu.launch blocks(%x, %y, %z) in (%gx = %c1, %gy = %c1, %gz = %c1) threads(%i, %j, %k) in (%sx = %c32, %sy = %c1, %sz = %c1)
      workgroup(%tile : memref<32x32xi32, 3>) {
    %t = arith.index_cast %i : index to i32
    memref.store %t, %tile[%i, %j] : memref<32x32xi32, 3>
    memref.store %t, %table[%i, %j] : memref<32x32xi32>
    %prints = arith.cmpi ule, %i, %c1 : index
    scf.if %prints {
      %below = arith.subi %i, %c32 : index
      %f = arith.sitofp %t : i32 to f32
      gpu.printf "%03d|%lld|%-6.2f|%#x|%e|100%%\n", %t, %below, %f, %t, %f : i32, index, f32, i32, f32
    }
    gpu.terminator
  }
  vector.print %c32 : index
  return
}"#;
const PRINTED: &str = "000|-32|0.00  |0|0.000000e+00|100%\n001|-31|1.00  |0x1|1.000000e+00|100%\n32\n";

fn scratch() -> Scratch {
    let scratch = Scratch::new();
    scratch.write("strided.mlir", STRIDED);
    scratch
}

#[test]
fn a_kernel_prints_before_the_host_does() {
    assert_eq!(scratch().run("run strided.mlir --device sim").text(), PRINTED);
}

#[test]
fn a_negative_precision_is_none() {
    let program = r#"func.func @main() {
      %one = arith.constant 1 : index
      gpu.launch blocks(%a, %b, %c) in (%d = %one, %e = %one, %f = %one) threads(%g, %h, %i) in (%j = %one, %k = %one, %l = %one) {
        %digits = arith.constant -1 : i32  %x = arith.constant 1.5 : f64
        gpu.printf "[%.*f] [%*d]\n", %digits, %x, %digits, %digits : i32, f64, i32, i32
        gpu.terminator
      }
      return
    }"#;
    assert_eq!(Scratch::new().pipe("run - --device sim", program).text(), "[1.500000] [-1]\n");
}

#[test]
fn auto_falls_back_with_one_line_and_cuda_does_not() {
    let scratch = scratch();
    let run = |args: &str| Ran::from(scratch.command(args).env_remove("MOSAIC_DEVICE").env("CUDA_VISIBLE_DEVICES", ""));
    let ran = run("run strided.mlir");
    assert_eq!((ran.stderr().lines().count(), ran.0.stdout.as_slice()), (1, PRINTED.as_bytes()));
    assert_has(&ran.stderr(), &["no GPU", "simulator"]);
    run("run strided.mlir --device cuda").fails(1, &[]);
    run("run strided.mlir --device cuda --seed 3").fails(2, &["need the device `sim`"]);
}

#[test]
fn slow_accesses_are_reported_by_line_on_request() {
    let scratch = scratch();
    let ran = scratch.run("run strided.mlir --device sim --bank-conflicts --coalescing");
    assert_eq!((ran.0.status.code(), ran.0.stdout.as_slice()), (Some(0), PRINTED.as_bytes()));
    let parts = [
        "strided.mlir:8:5: kernel `main_kernel`: bank conflicts, 32.0x",
        "strided.mlir:9:5",
        "uncoalesced access, 8.0x",
    ];
    assert_has(&ran.stderr(), &parts);
    scratch.write("dense.mlir", STRIDED.replace("[%i, %j]", "[%j, %i]"));
    assert_eq!(scratch.run("run dense.mlir --device sim --bank-conflicts").stderr(), "no bank conflicts\n");
}

#[test]
fn a_finding_ends_the_program_with_status_one() {
    let scratch = Scratch::new();
    let mut command = scratch.command("run --device sim --seed 9");
    let race = command.current_dir(case("fail")).arg("read_before_sync.mlir");
    Ran::from(race).fails(1, &["data race", "read_before_sync.mlir:16:", "read_before_sync.mlir:18:"]);
}

#[test]
fn a_seed_must_be_a_number() {
    let scratch = scratch();
    Ran::from(scratch.command("run strided.mlir --device sim").env("MOSAIC_SIM_SEED", "x"))
        .fails(1, &["MOSAIC_SIM_SEED"]);
}

#[test]
fn a_tile_prints_each_present_element_once() {
    let program = r#"!T = tensor<2x2xi64>
        gpu.module @m { gpu.func @k() kernel attributes {known_block_size = array<i32: 64, 1, 1>} {
          %row = "mosaic.iota"() {axis = 0} : () -> !T
          %column = "mosaic.iota"() {axis = 1} : () -> !T
          %is_lower = arith.cmpi uge, %row, %column : !T
          %lower = "mosaic.only_where"(%row, %is_lower) : (!T, tensor<2x2xi1>) -> !T
          %half = arith.constant dense<0x3FE0000000000000> : !T
          "mosaic.print"(%lower, %half) {format = "%lld %g\n"} : (!T, !T) -> ()
          gpu.return
        } }"#;
    let scratch = Scratch::new();
    scratch.write("print.mlir", program);
    let printed = scratch.run("run print.mlir --device sim --kernel k --grid 1 --block 64").text();
    let mut lines: Vec<&str> = printed.lines().collect();
    lines.sort();
    assert_eq!(lines, ["[0, 0] 0 0.5", "[1, 0] 1 0.5", "[1, 1] 1 0.5"]);
}
