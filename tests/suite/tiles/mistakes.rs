use mosaic::Arch;
use mosaic::compiler::{self, Options, Source};

use super::Kernel;

/// Lines 2 to 5 of every kernel. The mistake is on line 6.
const PRELUDE: &str = r#"%c0 = arith.constant 0 : index %warp = gpu.subgroup_id : index %lane = gpu.lane_id
    %a = "mosaic.shared_alloc"() : () -> !A  %acc = arith.constant dense<1.0> : !T
    %running = "mosaic.mma"(%a, %a, %acc) : (!A, !A, !T) -> !T
    %first = arith.cmpi eq, %warp, %c0 : index
"#;

const SHARED: &str = "!mosaic.shared<tensor<64x64xbf16>>";
const TILE: &str = "tensor<64x64xf32, #mosaic.warpgroup>";

#[test]
fn each_names_the_op_the_line_the_numbers_and_the_remedy() {
    let cases: [(&str, &[&str]); 25] = [
        (
            r#"%x = "mosaic.scan_with"(%acc) ({ ^join(%p: f32): gpu.yield %p : f32 }) {axis = 1} : (!T) -> !T"#,
            &["must be one block that takes (f32, f32), and gives (f32)"],
        ),
        (r#""mosaic.reduce_with"() ({ gpu.yield }) {axis = 1} : () -> ()"#, &["needs at least one tile"]),
        (
            r#"%x:2 = "mosaic.sort"(%acc) {axis = 1} : (!T) -> (!T, !T)"#,
            &["gives 64x64xf32 and 64x64xi32, and its results are"],
        ),
        (r#"%x = "mosaic.only_where"(%acc, %acc) : (!T, !T) -> !T"#, &["needs a tile of i1", "has 64x64xf32"]),
        (
            "%x = arith.addf %running, %acc : !T",
            &["`arith.addf` uses an accumulator before its wait", "tiles.mlir:4:", "mosaic.mma_wait"],
        ),
        (
            r#"%x = "mosaic.mma_wait"(%running) {pending = 1} : (!T) -> !T"#,
            &["leaves 1 `mma`s running, and only 0 follow", "at most 0"],
        ),
        (
            r#"scf.if %first { %x = "mosaic.mma"(%a, %a, %acc) : (!A, !A, !T) -> !T }"#,
            &[
                "a whole warpgroup must run `mosaic.mma`",
                "the warps of a warpgroup may go different ways",
                "smaller scope",
            ],
        ),
        (
            r#"scf.for %i = %c0 to %lane step %warp { "mosaic.sync"() {scope = "warp"} : () -> () }"#,
            &["a whole warp must run `mosaic.sync`", "the threads of a warp"],
        ),
        (
            r#"%b = "mosaic.shared_alloc"() : () -> !mosaic.shared<tensor<64x12xbf16>> %z = arith.constant dense<0.0> : tensor<64x12xf32> %x = "mosaic.mma"(%a, %b, %z) : (!A, !mosaic.shared<tensor<64x12xbf16>>, tensor<64x12xf32>) -> tensor<64x12xf32>"#,
            &["`mosaic.mma` has no instruction for N = 12", "multiple of 8", "pad"],
        ),
        (
            r#"%z = arith.constant dense<0.0> : tensor<64x64xf32> %x = "mosaic.mma"(%a, %a, %z) : (!A, !A, tensor<64x64xf32>) -> tensor<64x64xf32>"#,
            &["no instruction for M = 64 over 12 warps", "multiple of 192 rows"],
        ),
        (
            r#"%b = "mosaic.shared_alloc"() {swizzle = 0} : () -> !A %x = "mosaic.mma"(%a, %b, %acc) : (!A, !A, !T) -> !T"#,
            &["wgmma cannot read B, 64x64xbf16", "swizzle of 32, 64 or 128"],
        ),
        (
            r#"%s = "mosaic.shared_alloc"() : () -> !mosaic.shared<tensor<30x64x64xbf16>> %b = "mosaic.shared_stage"(%s, %c0) : (!mosaic.shared<tensor<30x64x64xbf16>>, index) -> !A %x = "mosaic.mma"(%a, %b, %acc) : (!A, !A, !T) -> !T"#,
            &["needs 253952 bytes of shared memory, and sm_90a has 232448", "245760 bytes", "fewer stages"],
        ),
        (
            r#""mosaic.set_registers"() {count = 232} : () -> ()"#,
            &["[232, 232, 232] registers per thread, 696 in all", "504", "lower a count"],
        ),
        (
            r#""mosaic.set_registers"() {count = 40} : () -> () %x = "mosaic.mma"(%a, %a, %acc) : (!A, !A, !T) -> !T"#,
            &["takes 32 of the 40 registers", "mosaic.set_registers"],
        ),
        (
            r#"%x = "mosaic.mma"(%a, %a, %acc) {transpose} : (!A, !A, !T) -> !T"#,
            &["no attribute `transpose`; it takes transpose_a, transpose_b"],
        ),
        (
            r#"%x = "mosaic.reduce"(%acc) {kind = "add", axis = 1} : (!T) -> !T"#,
            &["`mosaic.reduce` of 64x64xf32 gives 64x1xf32"],
        ),
        (
            r#"%x = "mosaic.shared_remote"(%a, %c0) : (!A, index) -> !A %y = "mosaic.shared_load"(%x) : (!A) -> tensor<64x64xbf16> "mosaic.shared_store"(%y, %a) : (tensor<64x64xbf16>, !A) -> ()"#,
            &["declares none", "known_cluster_size"],
        ),
        (
            "%x = arith.constant dense<1.0> : tensor<8xf32>",
            &["tensor<8xf32> is not a register tile", "two static sizes"],
        ),
        (
            "%x = scf.if %first -> !T { %y = arith.negf %acc : !T scf.yield %y : !T } else { scf.yield %acc : !T }",
            &["a whole warpgroup must run `scf.yield`"],
        ),
        (
            r#"%own = memref.alloca_scope -> i1 { %is = arith.cmpi eq, %lane, %c0 : index memref.alloca_scope.return %is : i1 } scf.if %own { "mosaic.sync"() {scope = "block"} : () -> () }"#,
            &["a whole block must run `mosaic.sync`"],
        ),
        (
            r#"%b = gpu.block_id x scf.for %i = %c0 to %b step %b { "mosaic.set_registers"() {count = 104} : () -> () "mosaic.set_registers"() {count = 64} : () -> () }"#,
            &["with 64 registers or 168, and 104 lies between"],
        ),
        (
            r#"%x = arith.truncf %acc toward_zero : !T to !E %s = "mosaic.shared_alloc"() : () -> !mosaic.shared<tensor<64x64xf8E5M2>> "mosaic.shared_store"(%x, %s) : (!E, !mosaic.shared<tensor<64x64xf8E5M2>>) -> ()"#,
            &["takes no other mode"],
        ),
        (
            "%yes = arith.constant true %z = arith.constant dense<0.0> : !H %x = scf.if %yes -> !H { scf.yield %z : !H } else { scf.yield %z : !H }",
            &["elements for each thread, and the limit is 1024"],
        ),
        (
            r#"%s = "mosaic.shared_alloc"() : () -> !mosaic.shared<!H> %x = "mosaic.shared_load"(%s) : (!mosaic.shared<!H>) -> !H "mosaic.shared_store"(%x, %s) : (!H, !mosaic.shared<!H>) -> ()"#,
            &["bytes of shared memory, and sm_90a has"],
        ),
        (r#"gpu.return ^dead: %x = arith.negf %acc : !T"#, &["nothing leads to this block"]),
    ];
    for (line, pieces) in cases {
        let mut kernel = Kernel::new(12, "block");
        kernel.body = format!("{PRELUDE}{line}\n").replace("!A", SHARED).replace("!T", TILE);
        kernel.body =
            kernel.body.replace("!E", &TILE.replace("f32", "f8E5M2")).replace("!H", "tensor<1048576x1048576xf32>");
        let error = compiler::compile(&kernel.source(), &Options::default()).map(drop).expect_err(line);
        let text = error.to_string();
        assert!(error.location().unwrap().line == 6 && pieces.iter().all(|piece| text.contains(piece)), "{text}");
    }
}

#[test]
fn what_a_kernel_takes_and_calls_must_suit_tiles() {
    let (sync, strided) = (r#""mosaic.sync"() {scope = "block"} : () -> ()"#, "memref<64x64xbf16, strided<[128, 2]>>");
    let copy = format!(
        r#"%c0 = arith.constant 0 : index %s = "mosaic.shared_alloc"() : () -> {SHARED} "mosaic.tma_store"(%s, %p, %c0, %c0) {{scope = "block"}} : ({SHARED}, {strided}, index, index) -> ()"#
    );
    let helpers = format!("llvm.func @low() {{ {sync} llvm.return }} func.func @high() {{ {sync} return }}");
    for (ty, body, message) in [
        (TILE, sync, "a kernel cannot take a tensor<"),
        (SHARED, sync, "a kernel cannot take a !mosaic.shared<"),
        ("!mosaic.barriers", sync, "a kernel cannot take a !mosaic.barriers"),
        (strided, &copy, "last stride is 1, not 2"),
        ("i32", "llvm.call @low() : () -> ()", "`@low` uses tiles, and cannot be inlined"),
        ("i32", "%f = func.constant @high : () -> () func.call_indirect %f() : () -> ()", "`@high` uses tiles"),
    ] {
        let text = format!(
            "gpu.module @m {{ {helpers}
             gpu.func @k(%p: {ty}) kernel attributes {{known_block_size = array<i32: 128, 1, 1>}} {{ {body} gpu.return }} }}"
        );
        let error = compiler::compile(&Source::new("k.mlir", text), &Options::new(Arch::SM_80)).unwrap_err();
        assert!(error.to_string().contains(message) && error.location().unwrap().line == 2, "{error}");
    }
}
