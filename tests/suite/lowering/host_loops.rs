//! The host's parallel loops on an entry's arguments. `cases/inputs` has whole programs of them.

use mosaic::ErrorKind;
use mosaic::compiler::{self, Options, Severity, Source};

use crate::support;

/// `@f(from, to)` around `body`, in a loop over `%i` and `%j` that covers `to`.
fn function(body: &str, attributes: &str) -> Source {
    let text = format!(
        "!M = memref<?x?xi32>
         func.func @f(%from: !M, %to: !M) {{
           %c0 = arith.constant 0 : index
           %c1 = arith.constant 1 : index
           %rows = memref.dim %to, %c0 : !M
           %columns = memref.dim %to, %c1 : !M
           scf.forall (%j, %i) in (%columns, %rows) {{
             {body}
             memref.store %x, %to[%i, %j] : !M
           }} {attributes}
           return
         }}"
    );
    Source::new("loop.mlir", text)
}

#[test]
fn a_loop_on_device_memory_is_coalesced_and_can_be_captured() {
    let (stream, source) = (support::stream(), function("%x = memref.load %from[%j, %i] : !M", ""));
    let entry = support::load(&stream, &source).unwrap().entry("f").unwrap();
    let from = stream.upload(&Vec::from_iter(0..21 * 50)).unwrap().reshape([50, 21]).unwrap();
    let mut to = stream.zeros::<i32, 2>([21, 50]).unwrap();
    // SAFETY: the kernel checks its indices.
    let call = || unsafe { entry.call_into(&stream, &[from.view().raw().into(), to.view_mut().raw().into()], &[]) };
    let commands = stream.capture(|| { call }().map(drop)).unwrap();
    commands.replay(&stream).unwrap();
    assert_eq!(stream.download(&to).unwrap(), Vec::from_iter((0..21 * 50).map(|at| at % 50 * 21 + at / 50)));

    // The loop's first axis is the contiguous one, so that must be the remainder of the thread's number.
    let passes = "mosaic-launch-loops,gpu.module(canonicalize)";
    let text =
        compiler::run_passes(&function("%x = arith.index_cast %j : index to i32", ""), passes, &Options::default());
    let text = text.unwrap();
    let remainder = text.lines().find(|line| line.contains("arith.remui")).and_then(|it| it.split_whitespace().next());
    assert!(text.contains(&format!(", {}] : memref<?x?xi32>", remainder.unwrap())), "{text}");
}

#[test]
fn accesses_and_divisions_are_checked() {
    let stream = support::stream();
    let slice = "%row = memref.subview %from[%i, 2] [1, 9] [1, 1] : !M to memref<9xi32, strided<[1], offset: ?>>";
    for (body, message) in [
        ("%x = memref.load %from[%rows, %j] : !M".to_owned(), "`memref.load` reaches index 3 of an axis of size 3"),
        (
            format!("{slice} %x = memref.load %row[%c1] : memref<9xi32, strided<[1], offset: ?>>"),
            "index 3 of an axis of size 3",
        ),
        ("%y = memref.load %from[%i, %j] : !M  %x = arith.divsi %y, %y : i32".to_owned(), "division by zero"),
    ] {
        let entry = support::load(&stream, &function(&body, "")).unwrap().entry("f").unwrap();
        let [from, mut to] = [(); 2].map(|()| stream.zeros::<i32, 2>([3, 3]).unwrap());
        // SAFETY: the kernel checks its indices.
        let outcome = unsafe { entry.call(&stream, &[from.view().raw().into(), to.view_mut().raw().into()]) };
        let error = outcome.map(drop).and_then(|()| stream.synchronize()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Fault);
        assert!(error.to_string().contains(message) && error.to_string().contains("loop.mlir:8"), "{error}");
    }
}

#[test]
fn a_mapped_loop_that_the_host_must_run_is_a_warning() {
    let source =
        function("%x = arith.constant 1 : i32  vector.print %x : i32", "{mapping = [#gpu.block<x>, #gpu.block<y>]}");
    let compiled = compiler::compile(&source, &Options::default()).unwrap();
    let warning = compiled.diagnostics.iter().find(|it| it.severity == Severity::Warning).unwrap();
    assert_eq!(
        warning.message,
        "this `scf.forall` runs on the CPU: only the host can run the `vector.print` on line 8"
    );
}
