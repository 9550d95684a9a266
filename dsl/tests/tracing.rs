//! What tracing gives, and the mistakes that only tracing can find.

extern crate mosaic_dsl as mosaic;

use std::cell::Cell;

use mosaic::ir::{self, Op, Type, Value};
use mosaic::prelude::*;
use mosaic::{IntoKernelDef, IntoTraced, KernelDef, Param, Traced, flow};

/// Tracing must fail with `message`, at the line that has `code` on it.
#[track_caller]
fn fails(kernel: impl IntoKernelDef, message: &str, code: &str) {
    let error = kernel.into_kernel_def().mlir().unwrap_err();
    assert!(error.message().contains(message), "{error}");
    let line = include_str!("tracing.rs").lines().nth(error.location().line as usize - 1).unwrap();
    assert!(error.location().file == file!() && line.contains(code), "{error}");
}

#[test]
fn a_comptime_variable_cannot_change_at_run_time() {
    #[kernel]
    fn counts(#[comptime] in_loop: bool, n: u32) {
        #[comptime]
        let mut rounds = 0;
        if n == 0 {
            return;
        }
        rounds += 1;
        for _ in 0..3 {
            if in_loop && n > rounds {
                break;
            }
            rounds *= 2;
        }
    }
    counts(false).mlir().unwrap();
    fails(counts(true), "`rounds` is comptime", "rounds *= 2");
}

#[test]
fn tensors_cannot_change_places_at_run_time() {
    #[kernel]
    fn alternates(from: &mut Tensor<f32, 1>, to: &mut Tensor<f32, 1>, steps: u32) {
        for _ in 0..steps {
            to[0] = from[0] + 1.0;
            std::mem::swap(from, to);
        }
    }
    fails(alternates, "cannot change under a run-time condition or loop", "swap(from, to)");
}

#[test]
fn a_helper_cannot_recurse_on_a_run_time_value() {
    #[device]
    fn factorial(n: u32) -> u32 {
        if n == 0 { 1 } else { n * factorial(n - 1) }
    }
    #[device]
    fn returns_early(n: u32) -> u32 {
        if n == 0 {
            return 1;
        }
        n * returns_early(n - 1)
    }
    #[kernel]
    fn calls(#[comptime] helper: fn(Val<u32>) -> Val<u32>, n: u32) {
        helper(n);
    }
    fails(calls(factorial), "nest more than 200 deep", "if n == 0");
    fails(calls(returns_early), "nest more than 200 deep", "if n == 0");
}

#[test]
fn a_message_computes_each_argument_once_and_in_order() {
    #[kernel]
    fn prints(counts: &mut Tensor<u32, 1>) {
        println!("{1} {0} {1} {last}", counts.atomic_max(0, 1), counts.atomic_add(0, 1), last = 7);
    }
    let text = prints().mlir().unwrap().to_owned();
    let atomics: Vec<&str> = text.lines().filter(|line| line.contains("atomic")).collect();
    assert!(atomics.len() == 2 && text.contains("%llu %llu %llu 7"), "{text}");
    assert!(atomics[1].contains("{kind = 1}"), "the addition comes second: {text}");
}

#[test]
fn a_value_cannot_leave_its_region_or_its_kernel() {
    let stash = Cell::new(None);
    let leaks = || {
        KernelDef::<(u32, &mut Tensor<u32, 1>)>::trace("leaks", &[], |(n, out)| {
            flow::when(n.gt(0), || stash.set(stash.get().or(Some(n + 1))));
            out.store(0, stash.get().unwrap());
        })
    };
    fails(leaks(), "outside the run-time branch or loop", "out.store");
    fails(leaks(), "outside the kernel", "out.store");
    stash.set(Some(val(1) + 2));
    fails(leaks(), "outside the kernel", "out.store");
}

#[test]
fn limits_and_panics_are_errors() {
    #[kernel]
    fn endless(n: u32) {
        while 1 > 0 {
            if n > 0 {
                break;
            }
        }
    }
    fails(endless, "more than 4096 rounds", "while 1 > 0");

    #[kernel]
    fn large() {
        Shared::<f64, 2>::new([256, 128]);
    }
    fails(large, "262144 bytes", "Shared::<f64, 2>");

    #[kernel]
    fn padded() {
        Shared::<f32, 2>::new([4, 33]).load_vector::<4>((0, 0));
    }
    fails(padded, "misalign vectors of 4", "load_vector");

    #[kernel]
    fn panics(#[comptime] text: &str) {
        thread::index();
        text.parse::<u8>().expect("not a size");
    }
    fails(panics("x"), "not a size", "thread::index()");
}

#[test]
fn counted_loops_stay_structured_and_carry_only_what_changes() {
    #[kernel]
    fn sum(x: &mut Tensor<f32, 1>) {
        let mut state = (0.0, 2.0);
        for i in 0..x.len() {
            if x[i] < 0.0 {
                continue;
            }
            state.0 += x[i] * state.1;
        }
        x[0] = state.0;
    }
    let text = sum().mlir().unwrap().to_owned();
    let header = text.lines().find(|line| line.contains("scf.for")).unwrap();
    assert!(header.contains("-> (f32) :") && !text.contains("scf.while"), "{text}");
    assert_eq!(text, sum().mlir().unwrap());
}

/// A value and a parameter of a library's own.
#[derive(Clone)]
struct Pair(Value);

impl Traced for Pair {
    fn visit(&mut self, visitor: &mut dyn FnMut(&mut Value)) {
        visitor(&mut self.0);
    }
}

impl IntoTraced for Pair {
    type Traced = Self;

    fn into_traced(self) -> Self {
        self
    }
}

impl Param for Pair {
    type Declared = Self;
    type Lent<'a> = Self;

    fn declare(name: &str) -> Self {
        // SAFETY: the parameters promise nothing, and the op touches no memory.
        unsafe {
            let parts = ["re", "im"].map(|part| ir::parameter(&format!("{name}.{part}"), Type::new("f32"), &[]));
            Self(Op::new("vector.from_elements").operands(parts).result(Type::new("vector<2xf32>")))
        }
    }

    fn lend(declared: &mut Self) -> Self {
        declared.clone()
    }
}

#[test]
fn a_library_can_add_values_and_parameters() {
    #[kernel]
    fn doubles(mut z: Pair, n: u32) {
        for _ in 0..n {
            // SAFETY: the op touches no memory.
            z = Pair(unsafe { Op::new("arith.addf") }.operands([z.0, z.0]).result(z.0.ty()));
        }
    }
    let kernel: KernelDef<(Pair, u32)> = doubles();
    let text = kernel.mlir().unwrap();
    assert!(text.contains("\"z.im\"") && text.contains("-> (vector<2xf32>) : i32 {"), "{text}");
}

#[test]
fn a_shared_tensor_cannot_be_given_memory_that_is_only_lent() {
    #[kernel]
    fn smuggles(x: &Tensor<f32, 1>) {
        let shared = Shared::<f32, 1>::new([1]);
        shared.clone().visit(&mut |value| comptime!(*value = x.memref()));
    }
    assert!(smuggles().mlir().unwrap_err().message().contains("only shared memory"));
}
