use mosaic::runtime::{self, Grid};
use mosaic::{Status, compiler};

use super::{run_threads, thread_kernel};
use crate::support;

/// Thread 40 fails, on line 13 of the kernel. `%far` is then an index that would ruin the context.
const CHECK: &str = "%limit = arith.constant 40 : i32
    %ok = arith.cmpi ne, %t, %limit : i32
    %word = arith.extsi %t : i32 to i64
    \"mosaic.assert\"(%ok, %word) {message = \"thread {u32} says {no}\"} : (i1, i64) -> ()
    %huge = arith.constant 1000000000000 : index
    %far = arith.select %ok, %i, %huge : index\n";

/// The kernel fails at [`CHECK`], whatever `rest` does after it, and the stream then works.
#[track_caller]
fn check_survives(declarations: &str, rest: &str) {
    let source = thread_kernel(declarations, "", &format!("{CHECK}{rest}"));
    assert!(compiler::compile(&source, &Default::default()).unwrap().artifact.modules[0].kernels[0].checked);
    let stream = support::stream();
    for _ in 0..2 {
        let error: runtime::Error = run_threads(&stream, &source, Grid::new(1, 64)).unwrap_err().downcast().unwrap();
        assert_eq!((error.status(), error.kernel()), (Status::CHECK_FAILED, Some("k")), "{error}");
        assert!(error.message().contains("thread 40 says {no}"), "{error}");
        assert_eq!(error.location().map(|location| location.line), Some(13), "{error}");
    }
    let good = thread_kernel("", "", "%r = arith.extsi %t : i32 to i64");
    assert_eq!(run_threads(&stream, &good, Grid::new(1, 3)).unwrap(), [0, 1, 2]);
}

#[test]
fn a_failed_thread_does_not_make_its_access() {
    check_survives("", "%x = memref.load %scratch[%far] : memref<64xi32>\n%r = arith.extsi %x : i32 to i64");
}

#[test]
fn a_failed_thread_joins_barriers_and_touches_no_memory_in_helpers() {
    let helper = "func.func @bump(%to: memref<64xi32>, %at: index, %by: i32) -> i32 { \
        %old = memref.atomic_rmw addi %by, %to[%at] : (i32, memref<64xi32>) -> i32 return %old : i32 }";
    check_survives(
        helper,
        "%old = func.call @bump(%scratch, %far, %t) : (memref<64xi32>, index, i32) -> i32
         %x = gpu.all_reduce add %old uniform {} : (i32) -> i32
         %r = arith.extsi %x : i32 to i64",
    );
}

#[test]
fn a_failed_thread_does_not_count_to_a_wrapped_bound() {
    check_survives(
        "",
        "%rounds = arith.muli %far, %c1 : index
         %x = scf.for %round = %c0 to %rounds step %c1 iter_args(%mixed = %t) -> i32 {
           %square = arith.muli %mixed, %mixed : i32
           %next = arith.addi %square, %t : i32
           scf.yield %next : i32
         }
         gpu.barrier
         %r = arith.extsi %x : i32 to i64",
    );
}

#[test]
fn threads_that_wait_for_a_failed_one_give_up() {
    check_survives(
        "",
        "%one = arith.constant 1 : i32
         %zero = arith.constant 0 : i32
         %all = arith.constant 64 : i32
         %old = memref.atomic_rmw addi %one, %scratch[%c0] : (i32, memref<64xi32>) -> i32
         scf.while : () -> () {
           %count = memref.atomic_rmw addi %zero, %scratch[%c0] : (i32, memref<64xi32>) -> i32
           %waiting = arith.cmpi ne, %count, %all : i32
           scf.condition(%waiting)
         } do {
           scf.yield
         }
         %r = arith.extsi %t : i32 to i64",
    );
    check_survives(
        "",
        "%gate = nvgpu.mbarrier.create -> !nvgpu.mbarrier.group<memorySpace = #gpu.address_space<workgroup>>
         %first = arith.cmpi eq, %i, %c0 : index
         scf.if %first {
           nvgpu.mbarrier.init %gate[%c0], %sx : !nvgpu.mbarrier.group<memorySpace = #gpu.address_space<workgroup>>
         }
         gpu.barrier
         scf.if %ok {
           %token = nvgpu.mbarrier.arrive %gate[%c0]
               : !nvgpu.mbarrier.group<memorySpace = #gpu.address_space<workgroup>> -> !nvgpu.mbarrier.token
         }
         %even = arith.constant false
         nvgpu.mbarrier.try_wait.parity %gate[%c0], %even, %sx : !nvgpu.mbarrier.group<memorySpace = #gpu.address_space<workgroup>>
         %r = arith.extsi %t : i32 to i64",
    );
}

#[test]
fn host_code_returns_its_own_failures() {
    let cases = [
        ("%q = arith.divsi %n, %zero : i32\nvector.print %q : i32", Status::CHECK_FAILED, "division by zero"),
        ("%q = arith.remsi %lowest, %n : i32\nvector.print %q : i32", Status::CHECK_FAILED, "overflows"),
        ("llvm.call_intrinsic \"llvm.trap\"() : () -> ()", Status::CHECK_FAILED, "trapped"),
        (
            "%no = arith.cmpi eq, %n, %zero : i32 cf.assert %no, \"n is {}\"",
            Status::CHECK_FAILED,
            "assertion failed: n is {}",
        ),
        (
            "%m = memref.alloc(%size) : memref<?xi8> %v = memref.load %m[%size] : memref<?xi8> vector.print %v : i8",
            Status::HOST_OUT_OF_MEMORY,
            "cannot allocate",
        ),
        (
            "%m = gpu.alloc(%size) : memref<?xi32> gpu.memset %m, %n : memref<?xi32>, i32",
            Status::OUT_OF_MEMORY,
            "allocate",
        ),
        (
            "%m = gpu.alloc() : memref<4xf32> gpu.dealloc %m : memref<4xf32> gpu.dealloc %m : memref<4xf32>",
            Status::INVALID_ARGUMENT,
            "freed already",
        ),
    ];
    for (body, status, message) in cases {
        let text = format!(
            "func.func private @inner(%n: i32, %zero: i32, %lowest: i32, %size: index) {{
               {body}
               return
             }}
             func.func @main() {{
               %n = arith.constant -1 : i32
               %zero = arith.constant 0 : i32
               %lowest = arith.constant -2147483648 : i32
               %size = arith.constant 1000000000000000 : index
               affine.for %round = 0 to 3 {{
                 vector.print %round : index
                 func.call @inner(%n, %zero, %lowest, %size) : (i32, i32, i32, index) -> ()
               }}
               return
             }}"
        );
        let source = compiler::Source::new("host.mlir", text);
        compiler::compile(&source, &Default::default()).unwrap();
        let stream = support::stream();
        let (main, mut printed) = (support::load(&stream, &source).unwrap().entry("main").unwrap(), Vec::new());
        // SAFETY: the program fails before it touches memory.
        let error = unsafe { main.call_printing_to(&mut printed, &stream, &[]) }.unwrap_err();
        assert!(error.status() == status && error.message().contains(message), "{error}");
        assert_eq!((error.location().unwrap().line, printed.as_slice()), (2, &b"0\n"[..]), "{error}");
    }
}
