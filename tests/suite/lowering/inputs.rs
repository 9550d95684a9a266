//! What other compilers leave in a program: each `cases/inputs/NAME.mlir` prints `NAME.out`, and has the remarks that its
//! comments name.

use anyhow::ensure;
use mosaic::compiler::mlir22::Pass;
use mosaic::compiler::{self, Compiled, Options, Source};
use mosaic::runtime::Stream;

use crate::support::{self, check_each, mlir_files, read_source};

/// Compiles for the stream's device with these passes first, and gives that with what `@main` prints.
fn run(stream: &Stream, source: &Source, passes: &[Pass]) -> anyhow::Result<(Compiled, String)> {
    let options = passes.iter().cloned().fold(Options::new(stream.device().target()), Options::pass);
    let (compiled, mut output) = (compiler::compile(source, &options)?, Vec::new());
    let entry = stream.device().load(compiled.artifact.clone())?.entry("main")?;
    // SAFETY: these programs stay inside their own memory.
    unsafe { entry.call_printing_to(&mut output, stream, &[])? };
    Ok((compiled, String::from_utf8(output)?))
}

pub(super) fn remarks(compiled: &Compiled) -> String {
    compiled.diagnostics.iter().map(|remark| format!("{remark}\n")).collect()
}

#[test]
fn each_prints_its_answer_and_has_its_remarks() {
    let stream = support::stream();
    check_each(&mlir_files("cases/inputs"), |file| {
        let (compiled, printed) = run(&stream, &read_source(file), &[])?;
        let expected = std::fs::read_to_string(file.with_extension("out"))?;
        ensure!(printed == expected, "expected\n{expected}and got\n{printed}");
        for (text, next) in std::fs::read_to_string(file)?.lines().zip(2..) {
            let Some(wanted) = text.trim().strip_prefix("// remark: ") else { continue };
            let mut on_next =
                compiled.diagnostics.iter().filter(|it| it.location.as_ref().is_some_and(|at| at.line == next));
            ensure!(
                on_next.any(|it| it.message.contains(wanted)),
                "line {next} lacks `{wanted}`:\n{}",
                remarks(&compiled)
            );
        }
        Ok(())
    });
}

fn script(body: &str) -> Pass {
    let text = format!(
        "!op = !transform.any_op
         module attributes {{transform.with_named_sequence}} {{
           transform.named_sequence @__transform_main(%root: !op) {{
             %f = transform.structured.match ops{{[\"func.func\"]}} attributes {{sym_name = \"layer\"}} in %root : (!op) -> !op
             %fill = transform.structured.match ops{{[\"linalg.fill\"]}} in %root : (!op) -> !op
             %product = transform.structured.match ops{{[\"linalg.matmul\"]}} in %root : (!op) -> !op
             %sum = transform.structured.match ops{{[\"linalg.add\"]}} in %root : (!op) -> !op
             {}
             transform.yield
           }}
         }}",
        body.replace("@ ", "transform.structured.")
    );
    Pass::transform("script.mlir", text)
}

#[test]
fn scripts_and_pipelines_change_the_kernels_and_not_the_answer() {
    let (stream, file) = (support::stream(), support::path("cases/inputs/layer.mlir"));
    let fused = "%t, %blocks = @ tile_using_forall %sum tile_sizes [16, 16] (mapping = [#gpu.block<y>, #gpu.block<x>]) : (!op) -> (!op, !op)
        %p, %l = @ fuse_into_containing_op %product into %blocks : (!op, !op) -> (!op, !op)
        %q, %m = @ fuse_into_containing_op %fill into %l : (!op, !op) -> (!op, !op)
        %k, %n = @ tile_using_for %p tile_sizes [0, 0, 8] : (!op) -> (!op, !op)";
    let vectorize =
        "%v = @ vectorize_children_and_apply_patterns %f {fold_type_extensions_into_contract} : (!op) -> !op";
    let bufferize =
        "one-shot-bufferize{bufferize-function-boundaries function-boundary-type-conversion=identity-layout-map}";
    for (pass, wanted) in [
        (script("%t, %l = @ tile_using_forall %product tile_sizes [7, 20] : (!op) -> (!op, !op)"), "a block for each iteration"),
        (
            script(
                "%t, %l = @ tile_using_forall %product tile_sizes [16, 16] (mapping = [#gpu.block<y>, #gpu.block<x>]) : (!op) -> (!op, !op)
                 %u, %m = @ tile_using_forall %t tile_sizes [2, 4] (mapping = [#gpu.thread<y>, #gpu.thread<x>]) : (!op) -> (!op, !op)",
            ),
            "as it is mapped, in blocks of 4x8x1",
        ),
        (script(fused), "as it is mapped, in blocks of 256x1x1"),
        (script(&format!("{fused}\n{vectorize}")), "by a warp on the tensor cores"),
        (
            script(
                "%t, %l:3 = @ tile_using_for %product tile_sizes [3, 5, 4] : (!op) -> (!op, !op, !op, !op)
                 @ vectorize %t vector_sizes [3, 5, 4] : !op",
            ),
            "`scf.for` is the kernel `loop_0`, a thread for each iteration, in blocks of 128x1x1",
        ),
        (Pass::pipeline(format!("{bufferize},buffer-deallocation-pipeline")), "works on copies on the GPU"),
        (
            Pass::pipeline(format!("{bufferize},convert-linalg-to-parallel-loops,func.func(gpu-map-parallel-loops)")),
            "as it is mapped",
        ),
    ] {
        let (compiled, printed) = run(&stream, &read_source(&file), std::slice::from_ref(&pass)).unwrap();
        assert_eq!(printed, std::fs::read_to_string(file.with_extension("out")).unwrap(), "{pass:?}");
        assert!(remarks(&compiled).contains(wanted), "{pass:?}\n{}", remarks(&compiled));
    }
}

#[test]
fn winograd_convolutions_give_the_direct_answer() {
    let (stream, file) = (support::stream(), support::path("cases/inputs/convolutions.mlir"));
    let form = |name: &str, case: u32| {
        format!(
            "%{name} = @ match attributes {{{name}}} in %root : (!op) -> !op
             %{name}_done = @ winograd_conv2d %{name} {{fmr = {case} : i32}} : (!op) -> !op\n"
        )
    };
    let pass = script(&[form("small", 0), form("square", 1), form("wide", 2)].concat());
    let (compiled, printed) = run(&stream, &read_source(&file), &[pass]).unwrap();
    assert_eq!(printed, std::fs::read_to_string(file.with_extension("out")).unwrap());
    assert!(!remarks(&compiled).contains("`linalg.conv_2d"), "{}", remarks(&compiled));
}

#[test]
fn passes_are_in_the_cache_key_and_their_faults_are_errors() {
    let source = read_source(&support::path("cases/inputs/layer.mlir"));
    let key = |pass: Pass| Options::default().pass(pass).cache_key(&source).unwrap();
    let keys = [Pass::pipeline("cse"), Pass::pipeline("inline"), script(""), script("transform.apply_cse to %f : !op")]
        .map(key);
    assert!(keys.iter().enumerate().all(|(at, key)| key.is_some() && !keys[..at].contains(key)));
    assert_eq!(key(Pass::pipeline("transform-preload-library{transform-library-paths=a.mlir}")), None);

    for (pass, parts) in [
        (Pass::pipeline("no-such-pass"), ["cannot read the passes", "no-such-pass"]),
        (Pass::pipeline("--cse"), ["is no pipeline", "commas"]),
        (Pass::pipeline("tosa-to-linalg"), ["help:", "`func.func(tosa-to-linalg)`"]),
        (Pass::transform("empty.mlir", "module {}"), ["empty.mlir has no transform script", "@__transform_main"]),
        (script("transform.nonsense"), ["script.mlir:8", "transform.nonsense"]),
        (script("%a, %b = transform.split_handle %f : (!op) -> (!op, !op)"), ["script.mlir:8", "2 payloads"]),
    ] {
        let error = compiler::compile(&source, &Options::default().pass(pass)).unwrap_err().to_string();
        assert!(parts.iter().all(|part| error.contains(part)), "{error}");
    }
}

#[test]
fn other_dialects_and_older_syntax_are_refused_by_name() {
    for (line, parts) in [
        (
            "%y = stablehlo.add %t, %t : tensor<4xf32>",
            ["`stablehlo.add`", "stablehlo-opt --stablehlo-legalize-to-linalg"],
        ),
        ("%y = chlo.erf %t : tensor<4xf32> -> tensor<4xf32>", ["`chlo.erf`", "--chlo-legalize-to-stablehlo"]),
        ("%y = \"mhlo.abs\"(%t) : (tensor<4xf32>) -> tensor<4xf32>", ["`mhlo.abs`", "--hlo-legalize-to-stablehlo"]),
        ("%y = ub.poison : !torch.vtensor<[4],f32>", ["`torch.vtensor`", "torch-mlir-opt"]),
        ("%y = \"onnx.Relu\"(%t) : (tensor<4xf32>) -> tensor<4xf32>", ["`onnx.Relu`", "onnx-mlir-opt"]),
        ("gpu.printf \"%d\" %x : i32", ["a comma follows the format", "sed -i"]),
        ("%y = bufferization.to_memref %t : memref<4xf32>", ["`bufferization.to_buffer`", "sed -i"]),
        ("%y = bufferization.to_tensor %m : memref<4xf32>", ["older MLIR", "to tensor<4xf32>"]),
        ("%y = tensor.expand_shape %t [[0, 1]] : tensor<4xf32> into tensor<2x2xf32>", ["older MLIR", "output_shape"]),
        ("%y = \"tosa.const\"() <{value = dense<1> : tensor<i8>}> : () -> tensor<i8>", ["older MLIR", "`values`"]),
        ("%y = async.runtime.create : !async.token", ["`async.runtime.create`", "before `async-to-async-runtime`"]),
    ] {
        let text = format!("func.func @f(%x: i32, %t: tensor<4xf32>, %m: memref<4xf32>) {{\n{line}\nreturn\n}}");
        let error = compiler::compile(&Source::new("old.mlir", text), &Options::default()).unwrap_err().to_string();
        assert!(error.starts_with("old.mlir:") && parts.iter().all(|part| error.contains(part)), "{error}");
    }
}

#[test]
fn inline_assembly_may_give_void() {
    let body = "%v = llvm.inline_asm has_side_effects \"membar.cta;\", \"\" : () -> !llvm.void\n%r = arith.extsi %t : i32 to i64";
    assert!(support::ptx(&super::thread_kernel("", "", body)).contains("membar.cta;"));
}
