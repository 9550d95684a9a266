//! Functions on tensors and `linalg` on memrefs: their answers, their kernels, and how they are called.

mod graphs;
mod in_memory;
mod random;
mod schedules;

use mosaic::compiler::{self, Options, Source};
use mosaic::runtime::Arg;

use crate::support;

/// `exp(x) · exp(x)ᵀ` for a square `x`, which needs a temporary.
const GRAM: &str = "func.func @f(%x: tensor<?x?xf32>) -> tensor<?x?xf32> {
  %e = math.exp %x : tensor<?x?xf32>
  %t = linalg.transpose ins(%e : tensor<?x?xf32>) outs(%x : tensor<?x?xf32>) permutation = [1, 0]
  %y = linalg.matmul ins(%e, %t : tensor<?x?xf32>, tensor<?x?xf32>) outs(%x : tensor<?x?xf32>) -> tensor<?x?xf32>
  return %y : tensor<?x?xf32>
}";

#[test]
fn an_entry_writes_the_callers_memory_and_can_be_captured() {
    let stream = support::stream();
    let entry = support::load(&stream, &Source::new("gram.mlir", GRAM)).unwrap().entry("f").unwrap();
    let [x, mut y, mut wide] = [[5, 5], [5, 5], [5, 6]].map(|shape| stream.zeros::<f32, 2>(shape).unwrap());
    // SAFETY: the function checks its sizes.
    let call = |x: Arg<'_>, y: mosaic::runtime::RawView<'_>| unsafe { entry.call_into(&stream, &[x], &[y]) }.map(drop);
    let error = call(x.view().raw().into(), wide.view_mut().raw()).unwrap_err().to_string();
    assert!(error.contains("has the shape [5, 5], and its memory [5, 6]"), "{error}");
    let error = call(wide.view().raw().into(), y.view_mut().raw()).unwrap_err().to_string();
    assert!(
        error.contains("`linalg.transpose` needs two sizes to be equal") && error.contains("gram.mlir:3"),
        "{error}"
    );

    let commands = stream.capture(|| call(x.view().raw().into(), y.view_mut().raw())).unwrap();
    assert_eq!(stream.download(&y).unwrap(), [0.0; 25]);
    commands.replay(&stream).unwrap();
    assert_eq!(stream.download(&y).unwrap(), [5.0; 25]);
}

#[test]
fn remarks_say_what_is_fused_and_what_is_not() {
    let compiled = compiler::compile(&Source::new("gram.mlir", GRAM), &Options::default()).unwrap();
    let remarks: String = compiled.diagnostics.iter().map(|remark| remark.message.clone() + "\n").collect();
    assert!(remarks.contains("computes `linalg.matmul` (line 4), `linalg.transpose` (line 3)"), "{remarks}");
    assert!(remarks.contains("this `math.exp` is not fused with what reads it: a product would"), "{remarks}");
}

#[test]
fn loops_memrefs_and_serial_bodies_give_their_answers() {
    let text = "func.func @main() {
      %c0 = arith.constant 0 : index
      %c1 = arith.constant 1 : index
      %c3 = arith.constant 3 : index
      %x = arith.constant dense<[1, 2, 3]> : tensor<3xi32>
      %y = scf.for %i = %c0 to %c3 step %c1 iter_args(%t = %x) -> tensor<3xi32> {
        %e = tensor.extract %t[%i] : tensor<3xi32>
        %s = tensor.splat %e : tensor<3xi32>
        %n = arith.addi %t, %s : tensor<3xi32>
        scf.yield %n : tensor<3xi32>
      }
      %zero = arith.constant dense<0> : tensor<i32>
      %h = linalg.reduce ins(%y : tensor<3xi32>) outs(%zero : tensor<i32>) dimensions = [0] (%in: i32, %all: i32) {
        %doubled = scf.for %j = %c0 to %c3 step %c1 iter_args(%v = %all) -> i32 {
          %w = arith.addi %v, %v : i32
          scf.yield %w : i32
        }
        %next = arith.addi %doubled, %in : i32
        linalg.yield %next : i32
      }
      %v = tensor.extract %h[] : tensor<i32>
      vector.print %v : i32
      %m = memref.alloc() : memref<3xi32>
      linalg.fill ins(%v : i32) outs(%m : memref<3xi32>)
      linalg.add ins(%m, %m : memref<3xi32>, memref<3xi32>) outs(%m : memref<3xi32>)
      %w = memref.load %m[%c1] : memref<3xi32>
      vector.print %w : i32
      return
    }";
    // The loop gives [12, 13, 14], which the reduction reads as digits in base 8.
    assert_eq!(support::run_main(&support::stream(), &Source::new("mixed.mlir", text)).unwrap(), "886\n1772\n");
}

#[test]
fn what_cannot_run_is_refused_with_its_line_and_a_remedy() {
    let text = "func.func @f(%x: tensor<4xvector<2xf32>>, %y: tensor<4xf32>) {\n return }";
    let sparse = "func.func @f(%x: f32) -> tensor<4xf32, 1> {
      %z = tensor.splat %x : tensor<4xf32, 1>
      return %z : tensor<4xf32, 1> }";
    for (text, message, line) in [(text, "cannot hold a tensor<4xvector<2xf32>>", 1), (sparse, "`tensor.splat`", 2)] {
        let error = compiler::compile(&Source::new("bad.mlir", text), &Options::default()).unwrap_err();
        assert!(error.to_string().contains(message) && error.to_string().contains("help:"), "{error}");
        assert_eq!(error.location().unwrap().line, line);
    }
}

#[test]
fn two_memref_arguments_may_be_the_same_memory() {
    let ops = [
        "linalg.transpose ins(%a : !M) outs(%b : !M) permutation = [1, 0]",
        "linalg.matmul ins(%a, %a : !M, !M) outs(%b : !M)",
        "linalg.add ins(%a, %b : !M, !M) outs(%b : !M)",
    ];
    let (stream, side) = (support::stream(), 150);
    let old = |row: usize, column: usize| ((3 * row + column) % 5) as f32;
    let answers: [&dyn Fn(usize, usize) -> f32; 3] = [
        &|row, column| old(column, row),
        &|row, column| old(row, column) + (0..side).map(|k| old(row, k) * old(k, column)).sum::<f32>(),
        &|row, column| 2.0 * old(row, column),
    ];
    let table = |at: &dyn Fn(usize, usize) -> f32| Vec::from_iter((0..side * side).map(|it| at(it / side, it % side)));
    for (op, answer) in ops.into_iter().zip(answers) {
        let text = format!("!M = memref<?x?xf32>\nfunc.func @f(%a: !M, %b: !M) {{\n{op}\nreturn\n}}");
        let entry = support::load(&stream, &Source::new("same.mlir", text)).unwrap().entry("f").unwrap();
        let mut x = stream.upload(&table(&old)).unwrap().reshape([side, side]).unwrap();
        let mut view = x.view_mut();
        let both = view.raw();
        // SAFETY: the function checks its sizes.
        unsafe { entry.call(&stream, &[both.into(), both.into()]) }.unwrap();
        assert!(stream.download(&x).unwrap() == table(answer), "{op}");
    }
}
