//! Input past a limit is refused by the limit's name, and input just below it compiles.

use mosaic::ErrorKind;
use mosaic::compiler::{self, Options, Source};

use super::GOOD;

#[track_caller]
fn assert_over(text: impl AsRef<[u8]>, limit: &str) {
    let error = compiler::compile(&Source::new("big.mlir", text), &Options::default()).unwrap_err();
    assert!(error.kind() == ErrorKind::Limit && error.to_string().contains(limit), "{error}");
}

fn nest(open: &str, inner: &str, close: &str, depth: usize) -> String {
    open.repeat(depth) + inner + &close.repeat(depth)
}

fn kernel(params: &str, body: &str) -> String {
    format!("gpu.module @m {{ gpu.func @k({params}) kernel {{\n{body}\ngpu.return }} }}")
}

fn branches(depth: usize) -> String {
    kernel("%c: i1", &nest("scf.if %c {\n", "gpu.barrier\n", "}\n", depth))
}

/// Each alias holds `copies` of the one before it.
fn aliases(count: usize, copies: usize) -> String {
    let line = |n: usize| format!("!t{} = tuple<{}>\n", n + 1, vec![format!("!t{n}"); copies].join(", "));
    format!("!t0 = i8\n{}func.func private @f(!t{count})", (0..count).map(line).collect::<String>())
}

#[test]
fn size_and_nesting() {
    assert_over(vec![b' '; Source::MAX_BYTES + 1], "limit of 64 MiB");
    let attribute = |text: String| format!("module attributes {{a.b = {text}}} {{}}");
    for text in [
        branches(20_000),
        attribute(nest("[", "", "]", 20_000)),
        attribute(nest("tuple<", "i8", ">", 513)),
        attribute(nest("(", "i8", ") -> i8", 513)),
        attribute(format!("affine_map<(d) -> {}>", nest("(", "d", ")", 600))),
        format!("module {{}} loc({})", nest("callsite(unknown at ", "unknown", ")", 600)),
        attribute(format!("affine_map<(d) -> {}d>", "- ".repeat(600))),
        attribute(format!("affine_map<(d) -> (d{})>", " floordiv 3 * 5 mod 7".repeat(300))),
        aliases(600, 1),
    ] {
        assert_over(text, "limit of 512 levels");
    }
    for spelling in ["= tuple", "= // note\n tuple", "// note\n = tuple", "= tuple\n"] {
        assert_over(aliases(60, 2).replace("= tuple", spelling), "limit of 16 MiB");
    }

    let decoys = "(<[{".repeat(600);
    let sets = "affine_set<(d) : (d <= 4, d >= 0)>, () -> (), ".repeat(600);
    let harmless = format!("// {decoys}\n#a = [{sets} \"\\\"{decoys}\\\\\"]\n{}\n{GOOD}", aliases(10, 2));
    for text in [harmless, branches(500)] {
        compiler::compile(&Source::new("deep.mlir", text), &Options::default()).unwrap();
    }
}

#[test]
fn nesting_in_bytecode() {
    let mlir_opt = concat!(env!("MLIR_SYS_220_PREFIX"), "/bin/mlir-opt");
    if !std::path::Path::new(mlir_opt).exists() {
        return crate::support::note_skipped(format!("all: it needs {mlir_opt}, which a pack does not bring"));
    }
    for (text, limit) in [
        (branches(600), "regions nest past"),
        (aliases(600, 1), "attributes nest past"),
        (aliases(40, 2), "times its size"),
    ] {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, text).unwrap();
        let mut to_bytecode = std::process::Command::new(mlir_opt);
        assert_over(to_bytecode.arg("--emit-bytecode").arg(file.path()).output().unwrap().stdout, limit);
    }
}

#[test]
fn short_types_that_stand_for_much() {
    for ty in ["vector<4097xf32>", "vector<4294967296x4294967296xi8>", "!llvm.array<100 x struct<(array<100 x f32>)>>"]
    {
        assert_over(kernel(&format!("%v: {ty}"), ""), "limit of 4096 elements");
    }
    assert_over(kernel("%m: memref<4xvector<2xi8000000>>", ""), "bits is over the limit of 1024");
    assert_over(kernel(&format!("%m: memref<{}f32>", "?x".repeat(65)), ""), "axes is over the limit of 64");
    assert_over("memref.global @g : memref<100000x100000xf32> = dense<1.0>", "limit of 4294967296 elements");
    let ones = "llvm.mlir.global @g(dense<1> : tensor<17000000xi8>) : !llvm.array<17000000 x i8>";
    assert_over(ones, "limit of 16777216 elements");
}

#[test]
fn what_fuzzing_has_found() {
    let global = |ty: &str| {
        format!("gpu.module @m {{ llvm.mlir.global internal @g() {{addr_space = 3 : i32}} : !llvm.array<{ty}> }}")
    };
    let map = |aliases: &str, tile: &str| {
        format!(
            "{aliases}
             func.func @main(%m: memref<*xf32>, %n: index) {{
               %map = nvgpu.tma.create.descriptor %m box[%n, %n] : memref<*xf32> -> !nvgpu.tensormap.descriptor<tensor = {tile}, swizzle = swizzle_128b, l2promo = none, oob = zero, interleave = none>
               return
             }}"
        )
    };
    let canonical = "llvm.func @f(%x: vector<2xf32>) -> vector<2xf32> {
        %r = llvm.call_intrinsic \"llvm.canonicalize\"(%x) : (vector<2xf32>) -> vector<2xf32>  llvm.return %r : vector<2xf32> }";
    for (text, message) in [
        (map("", "memref<8x16xindex, 3>"), "must be integers or floats"),
        (map("!pair = vector<2xi32>\n!tile = memref<8x16x!pair, 3>", "!tile"), "must be integers or floats"),
        (kernel("%n: index, %x: i32", "%s = memref.alloca(%n) : memref<?xi32, 7> memref.store %x, %s[%n] : memref<?xi32, 7>"), "must be in address space 0"),
        (
            "func.func @f(%x: vector<5xf128>) -> f128 { %r = vector.reduction <maximumf>, %x : vector<5xf128> into f128 return %r : f128 }".into(),
            "no maximum or minimum of vector<5xf128>",
        ),
        (canonical.into(), "not supported on vectors"),
        (kernel("%p: !llvm.ptr", "%r = llvm.load %p atomic seq_cst {alignment = 16} : !llvm.ptr -> i128"), "`seq_cst`"),
        (kernel("", "%s = memref.alloca() {alignment = 2147483648} : memref<4xi32>"), "limit of 16777216"),
        (global("4 x array<4 x complex<f32>>"), "cannot hold complex<f32>"),
        (global("4 x f4E2M1FN"), "cannot hold f4E2M1FN"),
        (global("4 x array<9223372036854775807 x f32>"), "limit of 4294967296 elements"),
        ("module attributes {a.b = array<index: 1>} {}".into(), "cannot hold `index`"),
        (kernel("", "%s = memref.alloc() : memref<9223372036854775807xi32, 3>"), "limit of 17592186044416 elements"),
        (kernel("%z: complex<tf32>", ""), "complex<tf32> is not supported"),
    ] {
        let error = compiler::compile(&Source::new("found.mlir", text), &Options::default()).unwrap_err();
        assert!(error.diagnostics()[0].message.contains(message) && error.location().is_some(), "{error}");
    }
}
