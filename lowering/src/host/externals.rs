//! Calls to functions that the program declares and does not define.
//!
//! Those that upstream's conversions and runner library use become checked calls. The C library's maths stays as it
//! is, and any other name is refused.

use std::collections::HashSet;

use mosaic_abi::DType;
use mosaic_abi::rt::{self, Function};

use super::emitter::Emitter;
use super::status;
use crate::Result;
use crate::ir::Op;
use crate::passes::c_library::check_call;

fn runner_element(suffix: &str) -> Option<DType> {
    if suffix == "Ind" { Some(DType::U64) } else { DType::from_mlir_name(&suffix.to_ascii_lowercase()) }
}

pub(super) fn lower(emitter: &mut Emitter<'_, '_>, op: Op) -> Result<()> {
    let (cx, name, args) = (emitter.cx, op.callee().unwrap_or_default(), op.operands());
    let b = cx.before(op);
    let signature = args.iter().map(|arg| arg.ty().to_string()).collect::<Vec<_>>().join(", ");
    let returns = op.result_types().first().map(|ty| ty.to_string());
    let memref_element = name.strip_prefix("printMemref").and_then(runner_element);
    let mut print_text = |text: &str| {
        let text = emitter.text(b, text);
        emitter.call(op, Function::PrintText, &[text]);
    };
    match (name.as_str(), signature.as_str(), returns.as_deref()) {
        ("printOpen", "", None) => print_text("( "),
        ("printClose", "", None) => print_text(" )"),
        ("printComma", "", None) => print_text(", "),
        ("printNewline", "", None) => print_text("\n"),
        ("printString", "!llvm.ptr", None) => emitter.call(op, Function::PrintText, &args),
        ("printI64", "i64", None) => emitter.call(op, Function::PrintSigned, &args),
        ("printU64", "i64", None) => emitter.call(op, Function::PrintUnsigned, &args),
        ("printF64", "f64", None) => emitter.call(op, Function::PrintFloat, &args),
        ("printF32", "f32", None) => {
            emitter.call(op, Function::PrintFloat, &[b.value("llvm.fpext", &args, cx.ty("f64"))])
        }
        ("printF16" | "printBF16", "i16", None) => {
            let half = b.value("llvm.bitcast", &args, cx.ty(&name["print".len()..].to_ascii_lowercase()));
            emitter.call(op, Function::PrintFloat, &[b.value("llvm.fpext", &[half], cx.ty("f64"))]);
        }
        (_, "i64, !llvm.ptr", None) if memref_element.is_some() => {
            let code = b.int("i32", memref_element.map_or(0, rt::dtype_code));
            emitter.call(op, Function::PrintMemref, &[args[0], args[1], code]);
        }
        ("memrefCopy", "i64, !llvm.ptr, !llvm.ptr", None) => emitter.call(op, Function::HostCopy, &args),
        // On the host, every address space is the same memory.
        ("free", _, None) if args.len() == 1 && args[0].ty().is_pointer() => {
            emitter.call(op, Function::HostFree, &[b.value("llvm.inttoptr", &[b.to_word(args[0])], cx.ty("!llvm.ptr"))])
        }
        ("malloc", "i64", Some("!llvm.ptr")) | ("aligned_alloc", "i64, i64", Some("!llvm.ptr")) => {
            let (align, bytes) =
                if let [align, bytes] = args[..] { (align, bytes) } else { (b.int("i64", 1), args[0]) };
            let out = emitter.slot(cx.ty("!llvm.ptr"));
            emitter.call(op, Function::HostAlloc, &[bytes, align, out]);
            op.result(0).replace_uses_with(b.load(out, cx.ty("!llvm.ptr")));
        }
        ("abort", "", None) => status::fail(emitter, op, "the program called `abort`"),
        ("printf" | "puts" | "putchar", ..) => {
            check_call(op, &name)?;
            emitter.call(op.next().expect("a call is no terminator"), Function::CheckOutput, &[]);
            return Ok(());
        }
        // The others in the list are for LLVM's own calls.
        _ if rt::HOST_LIBRARY.contains(&name.as_str()) && !name.starts_with("__") => return check_call(op, &name),
        _ => {
            let error = op.invalid(format!("`@{name}` is declared, but defined nowhere"));
            return Err(error.with_help(
                "host code can call its own functions, C's maths on `float` and `double`, and `printMemrefF32` and the like",
            ));
        }
    }
    op.erase();
    Ok(())
}

/// An indirect call is lowered as a call to one of the program's own functions, so no other may be its target.
pub(super) fn check_address(op: Op, external: &HashSet<String>) -> Result<()> {
    match op.attr("global_name").and_then(|name| name.symbol()) {
        Some((_, name)) if external.contains(&name) => {
            Err(op.unsupported(format!("cannot take the address of `@{name}`, which the program does not define")))
        }
        _ => Ok(()),
    }
}
