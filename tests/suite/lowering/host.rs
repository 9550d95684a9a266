//! Host code's memrefs and names.

use mosaic::Arch;
use mosaic::compiler::{self, Options, Source};
use mosaic::runtime::{Arg, Device, Grid, Value};

use super::{check_threads, run_threads, thread_kernel};
use crate::support;

/// Runs `@f(%n: index)`, which has `body`, and gives what it printed.
fn run(attributes: &str, body: &str, n: i64) -> Result<String, String> {
    let text = format!(
        "module attributes {{{attributes}}} {{ func.func @f(%n: index) {{ %c1 = arith.constant 1 : index
           {body}
           return }} }}"
    );
    let (stream, mut output) = (support::stream(), Vec::new());
    let entry = support::load(&stream, &Source::new("host.mlir", text)).unwrap().entry("f").unwrap();
    // SAFETY: what they do to memory is checked.
    unsafe { entry.call_printing_to(&mut output, &stream, &[Arg::scalar(n)]) }.map_err(|error| error.to_string())?;
    Ok(String::from_utf8(output).unwrap())
}

#[test]
fn an_allocation_whose_size_would_wrap_fails_by_its_line() {
    let grown = "%old = memref.alloc() : memref<2xf32>  %m = memref.realloc %old(%n) : memref<2xf32> to memref<?xf32>";
    for (body, n) in [
        ("%m = memref.alloc(%n, %n) : memref<?x?xf32>", 1 << 32),
        ("%m = memref.alloc(%n) : memref<?xf32>", (1 << 62) + 1),
        ("%m = memref.alloc(%n) : memref<?xf32>", -1),
        ("%m = memref.alloc(%n) : memref<1024x?xcomplex<f64>>", 1 << 50),
        ("%m = memref.alloca(%n, %n) : memref<?x?xi8>", 1 << 32),
        ("%m = memref.alloc(%n) : memref<?xmemref<1xi8>>", i64::MAX / 20 + 1),
        ("%m = memref.alloc(%n) : memref<?xmemref<0xf32>>", 1 << 60),
        (grown, (1 << 62) + 1),
    ] {
        let error = run("", body, n).unwrap_err();
        assert!(error.starts_with("host.mlir:2:") && error.contains("larger than any memory"), "{error}");
        [0, 3].into_iter().for_each(|n| assert_eq!(run("", body, n).unwrap(), ""));
    }
}

#[test]
fn a_copy_compares_its_shapes_in_every_memory_space() {
    for space in ["", ", 1", ", #gpu.address_space<global>"] {
        let body = format!(
            "%from = memref.alloc(%n) : memref<?xindex{space}>  %to = memref.alloc() : memref<4xindex{space}>
             memref.store %n, %from[%c1] : memref<?xindex{space}>
             memref.copy %from, %to : memref<?xindex{space}> to memref<4xindex{space}>
             %got = memref.load %to[%c1] : memref<4xindex{space}>  vector.print %got : index
             memref.dealloc %from : memref<?xindex{space}>"
        );
        assert_eq!(run("", &body, 4).unwrap(), "4\n");
        let error = run("", &body, 8).unwrap_err();
        assert!(error.starts_with("host.mlir:4:") && error.contains("8 elements into 4, along axis 0"), "{error}");
    }
}

#[test]
fn an_allocation_that_cannot_be_measured_is_refused_by_its_line() {
    for (ty, cause) in [
        ("memref<17592186044416xvector<262144xf32>>", "over the limit"),
        ("memref<1xvector<4294967296x4294967296xf32>>", "over the limit"),
        ("memref<2xvector<f32>>", "an axis of size 1"),
    ] {
        let source = Source::new("host.mlir", format!("func.func @f() {{\n%m = memref.alloc() : {ty}  return }}"));
        let error = compiler::compile(&source, &Options::new(Arch::SM_90A)).unwrap_err().to_string();
        assert!(error.contains("host.mlir:2:") && error.contains(cause), "{error}");
    }
}

#[test]
fn the_gpu_copies_whole_elements_of_every_type() {
    let nested = "%x = memref.alloc() : memref<1xindex>  memref.store %n, %x[%c0] : memref<1xindex>";
    let load = "%got = memref.load %y[%c0] : memref<1xindex>";
    let unranked = format!("{}  %x = memref.cast %r : memref<1xindex> to memref<*xindex>", nested.replace("%x", "%r"));
    let ranked = format!("%s = memref.cast %y : memref<*xindex> to memref<1xindex>  {}", load.replace("%y", "%s"));
    for (ty, make, read) in [
        ("memref<1xindex>", nested, load),
        ("memref<*xindex>", &unranked, &ranked),
        (
            "vector<2x3xindex>",
            "%x = vector.broadcast %n : index to vector<2x3xindex>",
            "%got = vector.extract %y[1, 2] : index from vector<2x3xindex>",
        ),
    ] {
        let body = format!(
            "%c0 = arith.constant 0 : index  {make}
             %from = memref.alloc() : !t  %to = memref.alloc() : !t  %device = gpu.alloc() : !t
             memref.store %x, %from[%c1] : !t
             gpu.memcpy %device, %from : !t, !t  gpu.memcpy %to, %device : !t, !t
             %y = memref.load %to[%c1] : !t  {read}  vector.print %got : index"
        );
        assert_eq!(run("", &body.replace("!t", &format!("memref<2x{ty}>")), 7654321).unwrap(), "7654321\n");
    }
}

#[test]
fn an_index_has_64_bits_whatever_the_data_layout_says() {
    let body =
        "%m = memref.alloc(%c1) : memref<?xf32>  %twice = arith.addi %n, %n : index  vector.print %twice : index";
    let printed = run("dlti.dl_spec = #dlti.dl_spec<index = 32 : i64>", body, 1 << 32);
    assert_eq!(printed.unwrap(), "8589934592\n");
}

#[test]
fn a_symbol_may_have_the_name_of_a_library_function() {
    let declarations = "memref.global \"private\" constant @ceil : memref<1xf64> = dense<100.0>
        func.func private @floor(%x: f64) -> f64 attributes {no_inline} { %y = arith.addf %x, %x : f64  return %y : f64 }
        func.func private @own$floor(%x: f64) -> f64 { %y = arith.negf %x : f64  return %y : f64 }
        func.func private @free(%x: f64) -> f64 { return %x : f64 }";
    // For t + 0.5: the floor and the ceiling, less twice the number, and 100.
    let body = "%half = arith.constant 0.5 : f64  %whole = arith.sitofp %t : i32 to f64
        %x = arith.addf %whole, %half : f64
        %down = math.floor %x : f64  %up = math.ceil %x : f64  %both = arith.addf %down, %up : f64
        %twice = func.call @floor(%x) : (f64) -> f64  %less = func.call @own$floor(%twice) : (f64) -> f64
        %table = memref.get_global @ceil : memref<1xf64>  %first = memref.load %table[%c0] : memref<1xf64>
        %hundred = func.call @free(%first) : (f64) -> f64
        %none = arith.addf %both, %less : f64  %sum = arith.addf %none, %hundred : f64
        %r = arith.fptosi %sum : f64 to i64";
    check_threads(&thread_kernel(declarations, "", body), [4, 1], |_| 100);

    let text = format!(
        "{declarations}
         func.func @cbrt(%t: i32) -> (i64, f64) {{
           %c0 = arith.constant 0 : index
           {body}
           %m = memref.alloc() : memref<1xf32>  memref.dealloc %m : memref<1xf32>
           %root = math.cbrt %whole : f64
           return %r, %root : i64, f64
         }}
         gpu.module @m {{ gpu.func @floor(%x: f64, %out: memref<1xf64>) kernel {{
           %c0 = arith.constant 0 : index  %y = math.floor %x : f64  memref.store %y, %out[%c0] : memref<1xf64>
           gpu.return
         }} }}"
    );
    let stream = support::stream();
    let (program, mut out) =
        (support::load(&stream, &Source::new("names.mlir", text)).unwrap(), stream.zeros::<f64, 1>([1]).unwrap());
    // SAFETY: both stay inside their memory.
    let results = unsafe {
        let kernel = program.kernel("floor").unwrap();
        kernel.launch(&stream, Grid::new(1, 1), &[Arg::scalar(2.5f64), out.view_mut().raw().into()]).unwrap();
        program.entry("cbrt").unwrap().call(&stream, &[Arg::scalar(8i32)]).unwrap()
    };
    assert_eq!(results, [Value::Scalar(100i64.into()), Value::Scalar(2.0f64.into())]);
    assert_eq!(stream.download(&out).unwrap(), [2.0]);
}

#[test]
fn a_helper_does_not_replace_libdevices_and_a_kernel_cannot() {
    let declarations = "func.func @__nv_exp(%x: f64) -> f64 { return %x : f64 }
        func.func @__nv_cbrt(%x: f64) -> f64 { return %x : f64 }";
    let body = "%x = arith.sitofp %t : i32 to f64  %same = func.call @__nv_exp(%x) : (f64) -> f64
        %power = math.exp %same : f64  %root = math.cbrt %power : f64  %r = arith.fptosi %root : f64 to i64";
    check_threads(&thread_kernel(declarations, "", body), [16, 1], |t| (t as f64).exp().cbrt() as i64);

    for name in ["free", "malloc", "vprintf", "__nv_floor"] {
        let source = Source::new("k.mlir", format!("gpu.module @m {{ gpu.func @{name}() kernel {{ gpu.return }} }}"));
        let error = compiler::compile(&source, &Options::new(Arch::SM_90A)).unwrap_err().to_string();
        assert!(error.contains(&format!("a kernel cannot be named `@{name}`")), "{error}");
    }
}

#[test]
fn dynamic_shared_memory_may_have_any_name() {
    for name in ["exp", "my.buffer", "_", "1st", "tampon é"] {
        let declaration = format!("memref.global @\"{name}\" : memref<0xi64, 3>");
        let body = format!(
            "%all = memref.get_global @\"{name}\" : memref<0xi64, 3>
             %four = memref.reinterpret_cast %all to offset: [0], sizes: [4], strides: [1] : memref<0xi64, 3> to memref<4xi64, 3>
             %mine = arith.extsi %t : i32 to i64  memref.store %mine, %four[%i] : memref<4xi64, 3>
             gpu.barrier
             %r = memref.load %four[%c1] : memref<4xi64, 3>"
        );
        let source = thread_kernel(&declaration, "", &body);
        compiler::compile(&source, &Options::new(Arch::SM_90A)).unwrap();
        assert_eq!(run_threads(&support::stream(), &source, Grid::new(1, 4).shared_bytes(32)).unwrap(), [1; 4]);
    }
}

#[test]
fn shared_buffers_of_padded_vectors_do_not_overlap() {
    // Each takes 40 KiB, so both move to dynamic memory. Without its padding, one would end at element 1920.
    let declarations = "memref.global \"private\" @a : !t  memref.global \"private\" @b : !t";
    let body = "%a = memref.get_global @a : !t  %b = memref.get_global @b : !t
        %c1920 = arith.constant 1920 : index  %far = arith.addi %i, %c1920 : index
        %mine = vector.broadcast %t : i32 to vector<3xi32>  %other = arith.constant dense<100> : vector<3xi32>
        memref.store %mine, %a[%far] : !t  memref.store %mine, %b[%far] : !t
        gpu.barrier
        memref.store %other, %a[%i] : !t  memref.store %other, %b[%i] : !t
        gpu.barrier
        %x = memref.load %a[%far] : !t  %y = memref.load %b[%far] : !t  %sum = arith.addi %x, %y : vector<3xi32>
        %last = vector.extract %sum[2] : i32 from vector<3xi32>  %r = arith.extsi %last : i32 to i64";
    let [declarations, body] = [declarations, body].map(|text| text.replace("!t", "memref<2560xvector<3xi32>, 3>"));
    let source = thread_kernel(&declarations, "", &body);
    let artifact = compiler::compile(&source, &Options::new(Arch::SM_90A)).unwrap().artifact;
    assert_eq!(artifact.kernels().next().unwrap().1.dynamic_shared_bytes, 2 * 2560 * 16);
    assert_eq!(run_threads(&support::stream(), &source, Grid::new(1, 4)).unwrap(), [0, 2, 4, 6]);
}

#[test]
fn the_simulator_names_shared_memory_as_the_source_does() {
    for name in ["exp", "my.buffer$1"] {
        let declaration = format!("memref.global \"private\" @{name} : memref<2xi64, 3>");
        let body = format!(
            "%all = memref.get_global @{name} : memref<2xi64, 3>
             %r = arith.extsi %t : i32 to i64  memref.store %r, %all[%i] : memref<2xi64, 3>"
        );
        let stream = Device::simulator(Default::default()).stream().unwrap();
        let error = run_threads(&stream, &thread_kernel(&declaration, "", &body), Grid::new(1, 3)).unwrap_err();
        assert!(error.to_string().contains(&format!("`{name}`")), "{error}");
    }
}

#[test]
fn maths_that_has_no_op_can_be_called() {
    let text = "func.func private @hypot(f64, f64) -> f64
        func.func private @tgammaf(f32) -> f32
        func.func @f(%x: f64, %y: f64, %z: f32) -> (f64, f32) {
          %long = func.call @hypot(%x, %y) : (f64, f64) -> f64  %gamma = func.call @tgammaf(%z) : (f32) -> f32
          return %long, %gamma : f64, f32
        }
        func.func @lanes(%x: f32) -> vector<2xf32> { %v = vector.broadcast %x : f32 to vector<2xf32>  return %v : vector<2xf32> }";
    let stream = support::stream();
    let program = support::load(&stream, &Source::new("maths.mlir", text)).unwrap();
    let args = [Arg::scalar(3.0f64), Arg::scalar(4.0f64), Arg::scalar(5.0f32)];
    // SAFETY: it touches no memory.
    let results = unsafe { program.entry("f").unwrap().call(&stream, &args) }.unwrap();
    assert_eq!(results, [Value::Scalar(5.0f64.into()), Value::Scalar(24.0f32.into())]);
    assert!(program.entry("lanes").unwrap_err().to_string().contains("returns only numbers"));
}
