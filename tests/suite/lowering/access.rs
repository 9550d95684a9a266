//! What the compiler works out about a kernel's accesses: which parameters it writes, whether it may start early, and
//! what its atomics order.

use mosaic::compiler::{self, Options, Source};
use mosaic::{Arch, Artifact};

use super::thread_kernel;

const MEMORY: &str = "memref<?xf32>";

/// A kernel that only reads `%x`, by its mark, and a host function that passes it a tensor with the same mark.
fn program(body: &str, host: &str) -> Source {
    let text = format!(
        "module attributes {{gpu.container_module}} {{ gpu.module @m {{
           func.func @same(%from: {MEMORY}) -> {MEMORY} {{ return %from : {MEMORY} }}
           func.func @set(%to: {MEMORY}, %v: f32) {{ %i = arith.constant 0 : index
             memref.store %v, %to[%i] : {MEMORY} // here
             return }}
           gpu.func @k(%x: {MEMORY} {{mosaic.access = \"read\", mosaic.name = \"x\"}}, %y: {MEMORY}, %flag: i1) kernel {{
             %t = gpu.thread_id x
             %v = arith.constant 7.0 : f32
             {body}
             gpu.return
           }} }}
           func.func @host(%x: {MEMORY} {{mosaic.access = \"read\", mosaic.name = \"x\"}}, %y: {MEMORY}, %flag: i1) {{
             %one = arith.constant 1 : index
             {host}
             return
           }}
         }}"
    );
    Source::new("access.mlir", text.replace("MEMORY", MEMORY))
}

fn compile(source: &Source, arch: Arch) -> Artifact {
    compiler::compile(source, &Options::new(arch)).unwrap().artifact
}

const LAUNCH: &str = "gpu.launch_func @m::@k blocks in (%one, %one, %one) threads in (%one, %one, %one)";

#[test]
fn a_write_to_a_parameter_that_is_marked_read_is_refused_at_its_line() {
    let swapped = format!("{LAUNCH} args(%y : MEMORY, %x : MEMORY, %flag : i1)");
    for (body, host) in [
        ("memref.store %v, %x[%t] : MEMORY // here", ""),
        ("%old = memref.atomic_rmw addf %v, %x[%t] : (f32, MEMORY) -> f32 // here", ""),
        ("func.call @set(%x, %v) : (MEMORY, f32) -> ()", ""),
        ("%z = func.call @same(%x) : (MEMORY) -> MEMORY\nmemref.copy %y, %z : MEMORY to MEMORY // here", ""),
        (
            "%z = scf.if %flag -> MEMORY { scf.yield %x : MEMORY } else { scf.yield %y : MEMORY }
             %w = memref.cast %z : MEMORY to memref<4xf32>
             memref.store %v, %w[%t] : memref<4xf32> // here",
            "",
        ),
        (
            "%at = memref.extract_aligned_pointer_as_index %x : MEMORY -> index
             %word = arith.index_cast %at : index to i64
             %p = llvm.inttoptr %word : i64 to !llvm.ptr
             %q = llvm.getelementptr %p[3] : (!llvm.ptr) -> !llvm.ptr, f32
             llvm.store %v, %q : f32, !llvm.ptr // here",
            "",
        ),
        (
            "%slot = memref.alloca() : memref<MEMORY>
             memref.store %x, %slot[] : memref<MEMORY>
             %z = memref.load %slot[] : memref<MEMORY>
             memref.store %v, %z[%t] : MEMORY // here",
            "",
        ),
        ("", "gpu.memcpy %x, %y : MEMORY, MEMORY // here"),
        ("memref.store %v, %y[%t] : MEMORY // here", &swapped),
    ] {
        let source = program(body, host);
        let error = compiler::compile(&source, &Options::default()).unwrap_err();
        let line = String::from_utf8_lossy(source.bytes())
            .lines()
            .nth(error.location().unwrap().line as usize - 1)
            .unwrap()
            .to_owned();
        assert!(error.to_string().contains("writes to parameter `x`") && line.ends_with("// here"), "{error}");
    }
    let reads = "%z = func.call @same(%x) : (MEMORY) -> MEMORY\nmemref.copy %z, %y : MEMORY to MEMORY";
    compile(&program(reads, &format!("{LAUNCH} args(%x : MEMORY, %y : MEMORY, %flag : i1)")), Arch::SM_90A);
}

#[test]
fn only_a_kernel_that_waits_in_time_starts_early() {
    let (wait, load) = ("nvvm.griddepcontrol wait {mosaic.optional}", "%u = memref.load %x[%t] : MEMORY");
    for (body, arch, starts_early) in [
        (format!("{wait}\n{load}"), Arch::SM_90A, true),
        (format!("scf.if %flag {{ {wait}\n{load} }}"), Arch::SM_90A, true),
        (format!("scf.if %flag {{ {wait} }} else {{ {wait} }}\n{load}"), Arch::SM_90A, true),
        (format!("{wait}\n{load}"), Arch::SM_80, false),
        (load.to_owned(), Arch::SM_90A, false),
        (format!("{load}\n{wait}"), Arch::SM_90A, false),
        (format!("scf.if %flag {{ {wait} }}\n{load}"), Arch::SM_90A, false),
        (format!("func.call @set(%y, %v) : (MEMORY, f32) -> ()\n{wait}"), Arch::SM_90A, false),
    ] {
        assert_eq!(compile(&program(&body, ""), arch).modules[0].kernels[0].waits_for_previous, starts_early, "{body}");
    }
}

#[test]
fn a_marked_parameter_may_be_read_before_the_wait_and_not_written() {
    for (access, starts_early) in [
        ("%u = memref.load %x[%t] : MEMORY", true),
        ("%u = memref.load %y[%t] : MEMORY", false),
        ("memref.store %v, %x[%t] : MEMORY", false),
        ("%u = memref.atomic_rmw addf %v, %x[%t] : (f32, MEMORY) -> f32", false),
    ] {
        let text = format!(
            "gpu.module @m {{ gpu.func @k(%x: MEMORY {{mosaic.early_reads}}, %y: MEMORY, %v: f32) kernel {{
               %t = gpu.thread_id x
               {}
               nvvm.griddepcontrol wait
               memref.store %u, %y[%t] : MEMORY
               gpu.return
             }} }}",
            if access.starts_with("%u") { access.into() } else { format!("{access}\n%u = arith.negf %v : f32") }
        );
        let artifact = compile(&Source::new("early.mlir", text.replace("MEMORY", "memref<?xf32>")), Arch::SM_90A);
        assert_eq!(artifact.modules[0].kernels[0].waits_for_previous, starts_early, "{access}");
    }
}

#[test]
fn an_atomic_has_the_fences_that_its_ordering_asks_for() {
    for (ordering, fences) in [
        ("monotonic", [false, false]),
        ("release", [true, false]),
        ("acquire", [false, true]),
        ("seq_cst", [true, true]),
    ] {
        let body = format!(
            "%at = memref.extract_aligned_pointer_as_index %scratch : memref<64xi32> -> index
             %word = arith.index_cast %at : index to i64
             %p = llvm.inttoptr %word : i64 to !llvm.ptr<1>
             %old = llvm.atomicrmw add %p, %t {ordering} : !llvm.ptr<1>, i32
             %r = arith.extsi %old : i32 to i64"
        );
        let ptx = compile(&thread_kernel("", "", &body), Arch::SM_90A).modules[0].ptx.clone();
        let (before, after) = ptx.split_once("atom.").unwrap();
        assert_eq!([before, after].map(|part| part.contains("fence.")), fences, "{ordering}");
    }
}
