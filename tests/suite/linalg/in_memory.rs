//! Modules that a JIT compiler hands over from memory.

use mosaic::compiler::mlir22::melior::ir::operation::{OperationBuilder, OperationLike};
use mosaic::compiler::mlir22::melior::ir::{BlockLike, Location, Module};
use mosaic::compiler::{self, Options, mlir22};
use mosaic::runtime::Value;

use super::GRAM;
use crate::support;

#[test]
fn a_module_in_memory_compiles_as_bytecode() {
    let (stream, context) = (support::stream(), mlir22::context().unwrap());
    let source = || mlir22::source("gram", &Module::parse(&context, GRAM).unwrap()).unwrap();
    assert!(source().bytes().starts_with(b"ML\xefR"));
    assert_eq!(source(), source(), "a cache must know it again");
    let (entry, x) =
        (support::load(&stream, &source()).unwrap().entry("f").unwrap(), stream.zeros::<f32, 2>([3, 3]).unwrap());
    // SAFETY: the function checks its sizes.
    let results = unsafe { entry.call(&stream, &[x.view().raw().into()]) }.unwrap();
    assert!(matches!(&results[..], [Value::Tensor(y)] if y.to_vec() == Some(vec![3f32; 9])), "{results:?}");
}

#[test]
fn the_context_knows_the_mosaic_dialect() {
    let context = mlir22::context().unwrap();
    let module = Module::parse(&context, include_str!("../../../examples/gemm.mlir")).unwrap();
    let compiled = compiler::compile(&mlir22::source("gemm", &module).unwrap(), &Options::default()).unwrap();
    assert!(compiled.artifact.ptx().contains("wgmma"));
}

#[test]
fn a_module_that_does_not_verify_is_an_error_at_its_own_location() {
    let context = mlir22::context().unwrap();
    let module = Module::new(Location::unknown(&context));
    let bare = OperationBuilder::new("func.func", Location::new(&context, "model.py", 7, 3)).build().unwrap();
    module.body().append_operation(bare);
    let error = mlir22::source("model", &module).unwrap_err().to_string();
    assert!(error.starts_with("model.py:7:3: error: 'func.func' op"), "{error}");
    assert!(module.body().first_operation().is_some_and(|op| op.region_count() == 0));
}
