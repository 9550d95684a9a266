//! Programs of several GPU modules, which are lowered in parallel. With a memory limit, one thread lowers them all.

use mosaic::compiler::{self, Options, Source};
use mosaic::runtime::Grid;

use crate::support;

const MODULES: usize = 5;

/// Module `n` is on line `n + 1`. Its kernel `k{n}` has shared memory, and `n` checks, of which the last fails.
fn program(more: &str) -> Source {
    let module = |n: usize| {
        let check = |at: usize| format!("cf.assert %{}, \"check {at} of {n}\" ", if at == n { "no" } else { "yes" });
        let checks: String = (1..=n).map(check).collect();
        format!(
            "gpu.module @m{n} {{ gpu.func @k{n}() kernel {{ %t = gpu.thread_id x %size = gpu.block_dim x \
             %i = arith.index_cast %t : index to i32 %sum = gpu.all_reduce add %i uniform {{}} : (i32) -> i32 \
             %yes = arith.cmpi ult, %t, %size : index %no = arith.cmpi eq, %sum, %i : i32 {checks} gpu.return }} }}\n"
        )
    };
    Source::new("modules.mlir", (0..MODULES).map(module).collect::<String>() + more)
}

#[test]
fn the_artifact_does_not_depend_on_the_number_of_threads() {
    let assembly = "gpu.module @own { gpu.func @k() kernel { llvm.inline_asm has_side_effects \"\", \"\" : () -> () \
        gpu.return } }";
    let (source, options) = (program(assembly), Options::new(support::stream().device().target()));
    let [parallel, serial] = [options.clone(), options.memory_limit(1 << 30)]
        .map(|options| compiler::compile(&source, &options).unwrap().artifact);
    assert_eq!(parallel.ptx(), serial.ptx());
    assert!(parallel.to_bytes() == serial.to_bytes());
}

#[test]
fn a_failed_check_of_any_module_names_its_own_line() {
    let stream = support::stream();
    let loaded = support::load(&stream, &program("")).unwrap();
    for n in 1..MODULES {
        // SAFETY: the kernel has no parameters.
        unsafe { loaded.kernel(&format!("k{n}")).unwrap().launch(&stream, Grid::new(1, 64), &[]).unwrap() };
        let error = stream.synchronize().unwrap_err();
        assert!(error.message().contains(&format!("check {n} of {n}")), "{error}");
        assert_eq!(error.location().map(|location| location.line as usize), Some(n + 1), "{error}");
    }
}

#[test]
fn a_module_that_is_refused_keeps_none_with_checks_waiting() {
    let refused = "gpu.module @new { gpu.func @k() kernel { nvvm.cluster.arrive gpu.return } }\n";
    let source = Source::new("modules.mlir", [refused.as_bytes(), program("").bytes()].concat());
    let error = compiler::compile(&source, &Options::new(mosaic::Arch::SM_75)).unwrap_err().to_string();
    assert!(error.contains("modules.mlir:1:") && error.contains("sm_75"), "{error}");
}
