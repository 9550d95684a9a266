//! `compile`, `opt`, `doctor` and usage.

use crate::support::{KERNEL, Ran, Scratch, assert_has, case};

#[test]
fn each_program_becomes_a_cubin_with_no_path_and_no_tmpdir() {
    let scratch = Scratch::new();
    let files = std::fs::read_dir(case("run")).unwrap().map(|entry| entry.unwrap().path());
    let programs: Vec<_> = files.filter(|file| file.extension().is_some_and(|end| end == "mlir")).collect();
    assert!(programs.len() >= 10);
    for program in programs {
        let mut command = scratch.command("compile --arch sm_90a --emit cubin -o out.cubin");
        let ran = Ran::from(command.arg(&program).env("PATH", "/nowhere").env("TMPDIR", "/nowhere"));
        assert!(ran.0.status.success() && ran.0.stdout.is_empty(), "{}: {}", program.display(), ran.stderr());
        assert!(scratch.read("out.cubin").windows(4).any(|bytes| bytes == b"\x7fELF"), "{}", program.display());
        std::fs::remove_file(scratch.path("out.cubin")).unwrap();
    }
}

#[test]
fn each_form_goes_to_standard_output() {
    let scratch = Scratch::new();
    assert_eq!(scratch.run("compile program.mlir").text().matches(".entry apply").count(), 2);
    for (form, has, lacks) in [
        ("mlir", "nvvm.", "mosaic_rt_"),
        ("host-mlir", "llvm.call @mosaic_rt_launch_kernel", "mgpu"),
        ("llvm", "nvptx64", "mosaic_rt_"),
        ("host-llvm", "declare i32 @mosaic_rt_launch_kernel", "nvptx64"),
    ] {
        let text = scratch.run(&format!("compile program.mlir --emit {form}")).text();
        assert!(text.contains(has) && !text.contains(lacks), "{form}:\n{text}");
    }
}

#[test]
fn passes_are_a_pipeline_or_a_script_and_the_cache_knows_them() {
    let scratch = Scratch::new();
    let script = |body: &str| {
        format!(
            "module attributes {{transform.with_named_sequence}} {{
               transform.named_sequence @__transform_main(%root: !transform.any_op) {{\n{body}\ntransform.yield }} }}"
        )
    };
    scratch.write("script.mlir", script(""));
    assert_eq!(scratch.run("run program.mlir --passes script.mlir --passes func.func(cse)").text(), "42\n");
    scratch.write("script.mlir", script("transform.nonsense"));
    scratch.run("run program.mlir --passes script.mlir --passes func.func(cse)").fails(1, &["script.mlir:3"]);
    scratch.run("compile program.mlir --passes cse,nonsense").fails(1, &["cannot read the passes `nonsense`"]);
    scratch.run("compile program.mlir --passes missing.mlir").fails(2, &["cannot read missing.mlir"]);
}

#[test]
fn one_module_is_a_cubin_and_several_are_a_fat_binary() {
    let scratch = Scratch::new();
    assert!(scratch.run("compile kernel.mlir --emit cubin").bytes().starts_with(b"\x7fELF"));
    let fat = scratch.run("compile program.mlir --emit cubin").bytes();
    assert!(fat.starts_with(&0xba55_ed50u32.to_le_bytes()));
    assert_eq!(fat.windows(4).filter(|bytes| bytes == b"\x7fELF").count(), 2);
    scratch.pipe("compile - --emit cubin", "func.func @main() { return }").fails(1, &["<stdin>", "no kernel"]);
}

#[test]
fn architectures_parse_as_people_type_them() {
    let scratch = Scratch::new();
    for (name, target) in [("SM_90A", "sm_90a"), ("sm90a", "sm_90a"), ("90a", "sm_90a"), ("75", "sm_75")] {
        assert_has(
            &scratch.pipe(&format!("compile - --arch {name}"), KERNEL).text(),
            &[&format!(".target {target}\n")],
        );
    }
    let without_gpus = Ran::from(scratch.command("compile kernel.mlir").env("CUDA_VISIBLE_DEVICES", ""));
    assert_has(&without_gpus.text(), &[".target sm_90a"]);
    scratch.run("compile kernel.mlir --arch sm_70").fails(2, &["sm_70", "sm_75, sm_80"]);
}

#[test]
fn reports_and_dumps_leave_the_result_alone() {
    let scratch = Scratch::new();
    let ran = scratch.run("compile kernel.mlir -v --dump-dir new/dumps");
    assert_has(&ran.stderr(), &["nvPTXCompiler 13", "parse", "assemble", " ms", "registers"]);
    assert_eq!(ran.0.stdout, scratch.run("compile kernel.mlir").bytes());
    assert!(std::fs::read_dir(scratch.path("new/dumps")).unwrap().count() > 5);
}

#[test]
fn another_assembler_can_be_chosen() {
    let scratch = Scratch::new();
    assert_has(&scratch.run("compile kernel.mlir --assembler driver").text(), &[".entry k"]);
    scratch.run("compile kernel.mlir --assembler ./absent").fails(1, &["./absent", "builtin"]);
    scratch.run("compile kernel.mlir --assembler driver --emit cubin").fails(2, &["no cubin"]);
}

#[test]
fn a_failed_compile_exits_with_1_and_points_at_the_line() {
    let ran = Ran::from(Scratch::new().command("compile").arg(case("fail/missing_comma.mlir")));
    ran.fails(1, &["missing_comma.mlir:9:", "error: ", " 9 | "]);
}

#[test]
fn bad_usage_exits_with_2() {
    let scratch = Scratch::new();
    for (args, part) in [
        ("", "Usage"),
        ("build kernel.mlir", "build"),
        ("compile", "<FILE>"),
        ("compile kernel.mlir --emit sass", "host-llvm"),
        ("compile kernel.mlir -o ./kernel.mlir", "overwrite"),
        ("run kernel.mlir --device tpu", "cuda:N"),
        ("run kernel.mlir --kernel k --grid 1", "--block"),
        ("run kernel.mlir --grid 1 --block 1", "--kernel"),
        ("run kernel.mlir --kernel k --grid 1,1,1,1 --block 1", "one to three"),
        ("run kernel.mlir --kernel k --grid 1 --block 1 --entry main", "--entry"),
        ("run kernel.mlir --save out.npy", "2=out.npy"),
    ] {
        scratch.run(args).fails(2, &[part]);
    }
    assert_has(&scratch.run("--help").text(), &["compile", "run", "opt", "doctor"]);
}

#[test]
fn opt_runs_our_passes_and_upstreams() {
    let scratch = Scratch::new();
    let sum = "func.func @f() -> i32 { %a = arith.constant 2 : i32\n %b = arith.addi %a, %a : i32\n return %b : i32 }";
    assert_has(&scratch.pipe("opt - --passes canonicalize,cse", sum).text(), &["arith.constant 4"]);
    let outlined = Ran::from(scratch.command("opt --passes mosaic-outline").arg(case("run/saxpy.mlir")));
    assert_has(&outlined.text(), &["gpu.launch_func"]);
    scratch.run("opt kernel.mlir --passes mosaic-absent").fails(1, &["mosaic-absent", "mosaic-outline"]);
    scratch.run("opt kernel.mlir --passes absent").fails(1, &["absent"]);
}

#[test]
fn doctor_says_what_to_do_without_a_gpu() {
    let ran = Ran::from(Scratch::new().command("doctor").env("CUDA_VISIBLE_DEVICES", ""));
    assert_has(&ran.text(), &["LLVM           22", "nvPTXCompiler", "driver", "help: "]);
}
