//! Calls and launches, whose two sides must agree, and the stack that calls take.

use mosaic::Status;
use mosaic::compiler::{self, Options, Source};
use mosaic::runtime::{Arg, Value};

use super::{check_threads, thread_kernel};
use crate::support;

#[track_caller]
fn assert_refused(source: &Source, message: &str) {
    let error = compiler::compile(source, &Options::default()).unwrap_err();
    assert!(error.to_string().contains(message) && error.location().is_some(), "{error}");
}

/// A program that launches `kernel` with a `memref<1xf32>` and a 7, and prints the memref's element.
fn launching(kernel: &str) -> Source {
    let text = format!(
        "module attributes {{gpu.container_module}} {{
           gpu.module @m {{ {kernel} }}
           func.func @main() {{
             %c0 = arith.constant 0 : index
             %c1 = arith.constant 1 : index
             %seven = arith.constant 7.0 : f32
             %m = gpu.alloc host_shared () : memref<1xf32>
             gpu.launch_func @m::@k blocks in (%c1, %c1, %c1) threads in (%c1, %c1, %c1) args(%m : memref<1xf32>, %seven : f32)
             %value = memref.load %m[%c0] : memref<1xf32>
             vector.print %value : f32
             return
           }}
         }}"
    );
    Source::new("launch.mlir", text)
}

#[test]
fn a_launch_must_match_a_kernel_that_is_lowered_already() {
    let kernel = |params: &str, body: &str| {
        launching(&format!("llvm.func @k({params}) attributes {{gpu.kernel}} {{ {body} llvm.return }}"))
    };
    let memref = "%base: !llvm.ptr, %p: !llvm.ptr, %offset: i64, %size: i64, %stride: i64";
    let right = kernel(&format!("{memref}, %x: f32"), "llvm.store %x, %p : f32, !llvm.ptr");
    assert_eq!(support::run_main(&support::stream(), &right).unwrap(), "7\n");
    for params in
        ["%p: !llvm.ptr, %x: f64", memref, &format!("{memref}, %x: f64"), &format!("{memref}, %x: f32, %y: i1")]
    {
        assert_refused(&kernel(params, ""), "launch.mlir:8:14: error: the arguments do not match");
    }
    let function = "func.func @k(%m: memref<1xf32>, %x: f32) attributes {gpu.kernel} { return }";
    assert_refused(&launching(function), "a kernel is a `gpu.func`");
}

#[test]
fn libdevice_may_be_declared_in_the_func_dialect() {
    let body = "%x = arith.sitofp %t : i32 to f32
        %power = func.call @__nv_exp2f(%x) : (f32) -> f32
        %again = math.exp2 %x : f32
        %sum = arith.addf %power, %again : f32
        %whole = math.roundeven %sum : f32
        %r = arith.fptosi %whole : f32 to i64";
    check_threads(&thread_kernel("func.func private @__nv_exp2f(f32) -> f32", "", body), [8, 1], |t| 2 << t);
}

#[test]
fn a_library_function_must_be_declared_with_its_own_type() {
    let call = |name: &str, ty: &str| {
        let results = if ty.ends_with("()") { "" } else { "%y =" };
        let body = format!("%x = arith.constant 1.0 : f32\n{results} func.call @{name}(%x) : {ty}");
        (format!("func.func private @{name}{ty}"), body)
    };
    for (name, ty, message) in [
        ("__nv_sin", "(f32) -> f32", "libdevice has it as `double (double)`"),
        ("__nv_powf", "(f32) -> f32", "libdevice has it as `float (float, float)`"),
        ("__nv_sqrtf", "(f32) -> ()", "libdevice has it as `float (float)`"),
        ("__nv_sine", "(f32) -> f32", "libdevice has no such function"),
        ("llvm.nonsense", "(f32) -> f32", "`llvm.nonsense` is not supported"),
        ("llvm.nvvm.nonsense", "(f32) -> f32", "could not find LLVM intrinsic"),
        ("llvm.ctlz.i32", "(f32) -> f32", "does not match any of the overloads"),
        ("llvm.nvvm.read.ptx.sreg.tid.x", "(f32) -> f32", "intrinsic call returns float"),
        ("malloc", "(f32) -> f32", "has the type (i64) -> (!llvm.ptr)"),
    ] {
        let (declaration, body) = call(name, ty);
        assert_refused(&thread_kernel(&declaration, "", &(body + "\n%r = arith.extsi %t : i32 to i64")), message);
    }
    for (name, message) in [("sin", "has the type (f64) -> (f64)"), ("powf", "has the type (f32, f32) -> (f32)")] {
        let (declaration, body) = call(name, "(f32) -> f32");
        let text = format!("{declaration}\nfunc.func @main() {{ {body}\nreturn }}");
        assert_refused(&Source::new("host.mlir", text), message);
    }
}

#[test]
fn an_intrinsic_may_be_declared_and_gets_constants_where_it_needs_them() {
    let calls = [
        "llvm.call @llvm.ctlz.i32(%t, %flag) : (i32, i1) -> i32",
        "llvm.call_intrinsic \"llvm.ctlz\"(%t, %flag) : (i32, i1) -> i32",
    ];
    for call in calls {
        let kernel = |compared: &str| {
            let body = format!(
                "%seven = llvm.mlir.constant(7 : i32) : i32  %flag = llvm.icmp \"ne\" %seven, {compared} : i32
                 %zeros = {call}
                 %r = arith.extsi %zeros : i32 to i64"
            );
            thread_kernel("llvm.func @llvm.ctlz.i32(i32, i1) -> i32", "", &body)
        };
        check_threads(&kernel("%seven"), [8, 1], |t| (t as u32).leading_zeros().into());
        assert_refused(&kernel("%t"), "kernel.mlir:11:27: error: operand 1 of the intrinsic `llvm.ctlz");
    }
    let host = "llvm.func @f(%x: i32, %flag: i1) -> i32 {
                  %zeros = llvm.call_intrinsic \"llvm.ctlz\"(%x, %flag) : (i32, i1) -> i32
                  llvm.return %zeros : i32
                }";
    assert_refused(&Source::new("host.mlir", host), "host.mlir:2:28: error: operand 1 of the intrinsic");
}

#[test]
fn a_parameter_of_no_bytes_is_refused() {
    for param in [
        "!llvm.struct<()>",
        "!llvm.array<0 x i32>",
        "!llvm.struct<(array<2 x struct<()>>)>",
        "!llvm.ptr {llvm.byval = !llvm.struct<()>}",
    ] {
        let kernel = format!("gpu.module @m {{\ngpu.func @k(%none: {param}) kernel {{ gpu.return }} }}");
        assert_refused(&Source::new("k.mlir", kernel), "k.mlir:2:1: error: `@k` takes a !llvm.");
    }
    let kernel = "gpu.module @m {
          llvm.func @helper(%none: !llvm.struct<()>) { llvm.return }
          gpu.func @k(%some: !llvm.struct<(struct<()>, i32)>) kernel {
            %none = llvm.mlir.zero : !llvm.struct<()>  llvm.call @helper(%none) : (!llvm.struct<()>) -> ()  gpu.return
          }
        }";
    compiler::compile(&Source::new("k.mlir", kernel), &Options::default()).unwrap();
}

#[test]
fn an_exponent_may_have_any_width() {
    for (ty, exponent, base, expected) in [
        ("i8", -3, -0.5, -8),
        ("i16", 3, 2.0, 8),
        ("i64", -3, -0.5, -8),
        ("i64", (1i64 << 60) + 1, -1.0, -1),
        ("i64", 1 << 32, 0.5, 0),
    ] {
        let body = format!(
            "%exponent = arith.constant {exponent} : {ty}
             %base = arith.constant {base:?} : f32
             %power = math.fpowi %base, %exponent : f32, {ty}
             %whole = math.roundeven %power : f32
             %r = arith.fptosi %whole : f32 to i64"
        );
        check_threads(&thread_kernel("", "", &body), [1, 1], |_| expected);
        let host = Source::new("host.mlir", format!("func.func @main() {{ {body}\nvector.print %r : i64\nreturn }}"));
        assert_eq!(support::run_main(&support::stream(), &host).unwrap(), format!("{expected}\n"));
    }
}

const GREEDY: &str = "func.func @sum(%n: index) -> index {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %is_last = arith.cmpi eq, %n, %c0 : index
  %sum = scf.if %is_last -> index {
    scf.yield %c0 : index
  } else {
    %less = arith.subi %n, %c1 : index
    %rest = func.call @sum(%less) : (index) -> index
    %all = arith.addi %rest, %n : index
    scf.yield %all : index
  }
  return %sum : index
}
func.func @sized(%n: index) -> index {
  %memory = memref.alloca(%n) : memref<?xf32>
  return %n : index
}
func.func @large(%n: index) -> index {
  %memory = memref.alloca() : memref<100000000xf32>
  return %n : index
}";

#[test]
fn host_code_that_runs_out_of_stack_fails_with_its_line() {
    let stream = support::stream();
    let program = support::load(&stream, &Source::new("greedy.mlir", GREEDY)).unwrap();
    // SAFETY: they touch no memory.
    let call = |name: &str, n: i64| unsafe { program.entry(name).unwrap().call(&stream, &[Arg::scalar(n)]) };
    for (name, n, line) in [("sum", 1 << 40, 9), ("sized", 1 << 30, 16), ("sized", -1, 16), ("large", 0, 20)] {
        let error = call(name, n).unwrap_err();
        assert_eq!((error.status(), error.location().unwrap().line), (Status::HOST_OUT_OF_MEMORY, line), "{error}");
    }
    assert_eq!(call("sum", 1000).unwrap(), [Value::Scalar(500_500i64.into())]);
    assert_eq!(call("sized", 1000).unwrap(), [Value::Scalar(1000i64.into())]);
}
