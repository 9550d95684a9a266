use anyhow::{Context, ensure};
use mosaic::compiler::{self, Assembler, Options, Source, Stage};
use mosaic::{Arch, ErrorKind};

use super::thread_kernel;
use crate::support::{check_each, mlir_files, read_source};

#[test]
fn each_program_that_must_not_compile_says_why_and_where() {
    let mut files = mlir_files("cases/fail");
    files.retain(|file| read_source(file).bytes().starts_with(b"// compile: "));
    check_each(&files, |file| {
        let text = std::fs::read_to_string(file)?;
        let pattern = regex::Regex::new(&format!("(?i){}", &text.lines().next().unwrap()["// compile: ".len()..]))?;
        let error = compiler::compile(&read_source(file), &Options::default()).err().context("it compiled")?;
        let first = &error.diagnostics()[0];
        let location = first.location.as_ref().with_context(|| format!("no location in: {error}"))?;
        ensure!(pattern.is_match(&format!("{location}: {}", first.message)), "{error}");
        Ok(())
    });
}

#[test]
fn an_op_that_the_target_lacks_names_the_first_architecture_that_has_it() {
    let cases = [
        ("nvvm.wgmma.fence.aligned", Arch::SM_90, "`nvvm.wgmma.fence.aligned` needs sm_90a, and the target is sm_90"),
        ("nvvm.cluster.arrive", Arch::SM_89, "`nvvm.cluster.arrive` needs sm_90 or later, and the target is sm_89"),
        ("%b = gpu.cluster_id x", Arch::SM_80, "`gpu.cluster_id` needs sm_90 or later, and the target is sm_80"),
        (
            "nvvm.cp.async.commit.group",
            Arch::SM_75,
            "`nvvm.cp.async.commit.group` needs sm_80 or later, and the target is sm_75",
        ),
    ];
    for (op, arch, message) in cases {
        let source = thread_kernel("", "", &format!("{op}\n%r = arith.extsi %t : i32 to i64"));
        let error = compiler::compile(&source, &Options::new(arch)).unwrap_err();
        assert_eq!((error.kind(), error.diagnostics()[0].message.as_str()), (ErrorKind::Unsupported, message));
        assert_eq!(
            error.location().unwrap().to_string(),
            "kernel.mlir:10:".to_owned() + if op.starts_with('%') { "19" } else { "14" }
        );
        compiler::compile(&source, &Options::default()).unwrap();
    }
}

#[test]
fn a_fatal_error_in_llvm_is_an_error_and_the_next_compile_works() {
    // The intrinsic takes any float type, and the back end only some.
    let call = "%v = llvm.mlir.zero : vector<8xf64>
        %wide = arith.sitofp %t : i32 to f64
        %in = vector.insert %wide, %v[0] : f64 into vector<8xf64>
        %all = llvm.call_intrinsic \"llvm.nvvm.fabs\"(%in) : (vector<8xf64>) -> vector<8xf64>
        %one = vector.extract %all[0] : f64 from vector<8xf64>
        %r = arith.fptosi %one : f64 to i64";
    let error = compiler::compile(&thread_kernel("", "", call), &Options::default()).unwrap_err();
    assert!(error.stage() == Stage::Llvm && error.to_string().contains("LLVM cannot compile"), "{error}");
    let source = thread_kernel("", "", "%r = arith.extsi %t : i32 to i64");
    compiler::compile(&source, &Options::default()).unwrap();
}

#[test]
fn the_assemblers_log_is_in_the_error_and_its_report_in_the_result() {
    let source = thread_kernel("", "", "nvvm.inline_ptx \"frobnicate.b32;\"\n%r = arith.extsi %t : i32 to i64");
    let error = compiler::compile(&source, &Options::default()).unwrap_err();
    assert!(error.stage() == Stage::Assemble && error.log().unwrap().contains("frobnicate"), "{error}");
    let artifact = compiler::compile(&source, &Options::default().assembler(Assembler::Driver)).unwrap().artifact;
    assert_eq!((artifact.assembler.name.as_str(), &artifact.modules[0].cubin), ("driver", &None));

    let body = "%sum = gpu.all_reduce add %t {} : (i32) -> i32\n%r = arith.extsi %sum : i32 to i64";
    let artifact = compiler::compile(&thread_kernel("", "", body), &Options::default()).unwrap().artifact;
    let resources = artifact.modules[0].kernels[0].resources.unwrap();
    assert_eq!(artifact.assembler.to_string(), "nvPTXCompiler 13.0");
    assert!(resources.registers > 0 && resources.shared_bytes == 128, "{resources:?}");
}

#[test]
fn many_threads_compile_at_once_and_agree() {
    let source = read_source(&crate::support::path("cases/run/libdevice_math.mlir"));
    let compile = |source: &Source| compiler::compile(source, &Options::default()).unwrap().artifact;
    let artifacts =
        std::thread::scope(|scope| [(); 6].map(|()| scope.spawn(|| compile(&source))).map(|job| job.join().unwrap()));
    assert!(artifacts.iter().all(|artifact| *artifact == artifacts[0]));
}

#[test]
fn a_serialised_wgmma_is_a_warning() {
    let product = |sums: &str| {
        format!(
            "nvvm.wgmma.mma_async %wide, %wide, {sums}, <m = 64, n = 8, k = 16>, D[<f32>, <one>], A[<f16>, <one>, <row>], \
             B[<f16>, <one>, <col>] : !llvm.struct<(f32, f32, f32, f32)> -> !llvm.struct<(f32, f32, f32, f32)>"
        )
    };
    // An ordinary instruction changes the accumulator while the first product may still run.
    let body = format!(
        "%wide = arith.extsi %t : i32 to i64
         %zeros = llvm.mlir.zero : !llvm.struct<(f32, f32, f32, f32)>
         nvvm.wgmma.fence.aligned
         %first = {}
         %early = llvm.extractvalue %first[0] : !llvm.struct<(f32, f32, f32, f32)>
         %square = arith.mulf %early, %early : f32
         %changed = llvm.insertvalue %square, %first[0] : !llvm.struct<(f32, f32, f32, f32)>
         %second = {}
         nvvm.wgmma.commit.group.sync.aligned
         nvvm.wgmma.wait.group.sync.aligned 0
         %late = llvm.extractvalue %second[0] : !llvm.struct<(f32, f32, f32, f32)>
         %r = arith.fptosi %late : f32 to i64",
        product("%zeros"),
        product("%changed")
    );
    let warnings = compiler::compile(&thread_kernel("", "", &body), &Options::default()).unwrap().artifact.warnings;
    assert!(
        warnings
            .iter()
            .any(|warning| warning.contains("warning: the assembler says") && warning.contains("serialized")),
        "{warnings:?}"
    );
}

#[test]
fn what_llvm_would_die_of_is_refused_with_its_line() {
    let pointer = |space: u32| format!("%p = llvm.inttoptr %t : i32 to !llvm.ptr<{space}>");
    for (body, message) in [
        ("llvm.call_intrinsic \"llvm.nvvm.wgmma.fence.sync.aligned\"() : () -> ()".into(), "aligned` needs sm_90a"),
        ("llvm.call_intrinsic \"llvm.x86.sse2.pause\"() : () -> ()".into(), "not supported in a kernel"),
        ("llvm.fence syncscope(\"cluster\") seq_cst".into(), "sm_80 has no atomics or fences with the scope"),
        (pointer(4) + " llvm.store %t, %p : i32, !llvm.ptr<4>", "constant memory"),
        ("llvm.inline_asm has_side_effects \"add $1\", \"r\" %t : (i32) -> ()".into(), "names `$1`"),
        ("llvm.inline_asm has_side_effects \"\", \"h\" %t : (i32) -> ()".into(), "does not suit its constraint `h`"),
    ] {
        let source = thread_kernel("", "", &format!("{body}\n%r = arith.extsi %t : i32 to i64"));
        let error = compiler::compile(&source, &Options::new(Arch::SM_80)).unwrap_err();
        assert!(error.diagnostics()[0].message.contains(message) && error.location().unwrap().line == 10, "{error}");
    }
}

#[test]
fn atomics_and_intrinsics_that_the_target_lacks_are_refused_with_their_line() {
    let given = "%p = llvm.inttoptr %t : i32 to !llvm.ptr  %f = arith.sitofp %t : i32 to f32 ";
    for (body, message) in [
        ("%a = llvm.atomicrmw add %p, %t monotonic {alignment = 1} : !llvm.ptr, i32", "aligned to 4 bytes, not 1"),
        ("%a = llvm.load %p atomic acquire {alignment = 32} : !llvm.ptr -> i256", "up to 16 bytes"),
        (
            "%a = llvm.call_intrinsic \"llvm.nvvm.redux.sync.fmax\"(%f, %t) : (f32, i32) -> f32",
            "needs sm_100f, sm_100a",
        ),
        ("%a = llvm.call_intrinsic \"llvm.nvvm.f2tf32.rn.satfinite\"(%f) : (f32) -> i32", "needs sm_100"),
        ("%a = llvm.call_intrinsic \"llvm.sponentry\"() : () -> !llvm.ptr", "not supported in a kernel"),
        ("%a = llvm.call_intrinsic \"llvm.stackguard\"() : () -> !llvm.ptr", "`llvm.stackguard` is not supported"),
        ("%a = tensor.empty() : tensor<4xf32>", "`tensor.empty` is not supported"),
        ("omp.barrier", "`omp.barrier` is not supported"),
        ("%a = llvm.mlir.none : !llvm.token", "`llvm.mlir.none` is not supported"),
        ("%a = \"mosaic.pin\"(%t) : (i32) -> i32", "private"),
    ] {
        let source = thread_kernel("", "", &format!("{given}{body}\n%r = arith.extsi %t : i32 to i64"));
        let error = compiler::compile(&source, &Options::default()).unwrap_err();
        assert!(error.diagnostics()[0].message.contains(message) && error.location().unwrap().line == 10, "{error}");
    }
}

#[test]
fn globals_may_share_addresses_but_not_in_a_circle() {
    let compile = |links: &[(&str, &str)]| {
        let global = |(name, target): &(&str, &str)| {
            format!(
                "llvm.mlir.global internal @{name}() {{addr_space = 1 : i32}} : !llvm.ptr<1> {{ \
                 %p = llvm.mlir.addressof @{target} : !llvm.ptr<1> llvm.return %p : !llvm.ptr<1> }}\n"
            )
        };
        let globals = links.iter().map(global).collect::<String>()
            + "llvm.mlir.global @end(1 : i32) {addr_space = 1 : i32} : i32";
        let body = "%p = llvm.mlir.addressof @a : !llvm.ptr<1>  %r = llvm.ptrtoint %p : !llvm.ptr<1> to i64";
        compiler::compile(&thread_kernel(&globals, "", body), &Options::default())
    };
    compile(&[("a", "c"), ("b", "c"), ("c", "end"), ("unused", "unused")]).unwrap();
    for (links, line) in [(&[("a", "a")][..], 1), (&[("a", "b"), ("b", "c"), ("c", "b")], 2)] {
        let error = compile(links).unwrap_err();
        assert!(
            error.to_string().contains("leads back to its own") && error.location().unwrap().line == line,
            "{error}"
        );
    }
}
