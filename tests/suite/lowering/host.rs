//! Host code's memrefs and names.

use mosaic::compiler::Source;
use mosaic::runtime::{Arg, Grid, Value};

use super::{check_threads, thread_kernel};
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
        func.func private @floor.own(%x: f64) -> f64 { %y = arith.negf %x : f64  return %y : f64 }
        func.func private @free(%x: f64) -> f64 { return %x : f64 }";
    // For t + 0.5: the floor and the ceiling, less twice the number, and 100.
    let body = "%half = arith.constant 0.5 : f64  %whole = arith.sitofp %t : i32 to f64
        %x = arith.addf %whole, %half : f64
        %down = math.floor %x : f64  %up = math.ceil %x : f64  %both = arith.addf %down, %up : f64
        %twice = func.call @floor(%x) : (f64) -> f64  %less = func.call @floor.own(%twice) : (f64) -> f64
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
