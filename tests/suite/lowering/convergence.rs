//! What a whole warp must reach together stays out of the branches around it.

use mosaic::compiler::{self, Options};

use super::{check_threads, thread_kernel};

const HELPER: &str = "llvm.func @meet() attributes {no_inline} { nvvm.barrier0  llvm.return }";
const SLOT: &str = "llvm.mlir.global @slot() : !llvm.ptr {
    %meet = llvm.mlir.addressof @meet : !llvm.ptr  llvm.return %meet : !llvm.ptr }";
const READ_SLOT: &str = "%slot = llvm.mlir.addressof @slot : !llvm.ptr
    %meet = llvm.load volatile %slot : !llvm.ptr -> !llvm.ptr";
const READ_SCRATCH: &str = "%seen = memref.load %scratch[%c1] : memref<64xi32>";
const PRODUCT: [&str; 3] = [
    "%a = arith.constant dense<2.0> : vector<2xf16>
     %b = arith.constant dense<1.0> : vector<2xf16>
     %c = arith.constant 0.0 : f32",
    "%product = nvvm.mma.sync A[%a, %a] B[%b] C[%c, %c, %c, %c]
         {layoutA = #nvvm.mma_layout<row>, layoutB = #nvvm.mma_layout<col>, shape = #nvvm.shape<m = 16, n = 8, k = 8>}
         : (vector<2xf16>, vector<2xf16>, f32) -> !llvm.struct<(f32, f32, f32, f32)>
     %sum = llvm.extractvalue %product[0] : !llvm.struct<(f32, f32, f32, f32)>
     %whole = arith.fptosi %sum : f32 to i32
     memref.store %whole, %scratch[%i] : memref<64xi32>",
    "%seen = memref.load %scratch[%i] : memref<64xi32>",
];

/// LLVM would join the two branches, and give each side a copy of `middle`.
fn between_branches([before, middle, after]: [&str; 3]) -> String {
    format!(
        "%c16 = arith.constant 16 : index
         %is_low = arith.cmpi ult, %i, %c16 : index
         %c32 = arith.constant 32 : index
         %high = arith.addi %i, %c32 : index
         {before}
         scf.if %is_low {{ memref.store %t, %scratch[%i] : memref<64xi32> }}
         {middle}
         scf.if %is_low {{ memref.store %t, %scratch[%high] : memref<64xi32> }}
         {after}
         %r = arith.extsi %seen : i32 to i64"
    )
}

#[test]
fn nothing_collective_is_copied_into_a_branch() {
    let assembly = "llvm.inline_asm has_side_effects \"bar.sync 0;\", \"~{memory}\" : () -> ()";
    let copies = [
        (["", "llvm.call @meet() : () -> ()", READ_SCRATCH], "\tcall"),
        ([READ_SLOT, "llvm.call %meet() : !llvm.ptr, () -> ()", READ_SCRATCH], "\tcall"),
        (["", assembly, READ_SCRATCH], "bar.sync"),
        (PRODUCT, "mma.sync"),
    ]
    .map(|(parts, instruction)| {
        let source = thread_kernel(&format!("{HELPER} {SLOT}"), "", &between_branches(parts));
        compiler::compile(&source, &Options::default()).unwrap().artifact.modules[0].ptx.matches(instruction).count()
    });
    assert_eq!(copies, [1; 4]);
}

#[test]
fn all_lanes_take_part() {
    let call = between_branches(["", "llvm.call @meet() : () -> ()", READ_SCRATCH]);
    check_threads(&thread_kernel(HELPER, "", &call), [32, 1], |_| 1);
    check_threads(&thread_kernel("", "", &between_branches(PRODUCT)), [32, 1], |_| 16);
}
