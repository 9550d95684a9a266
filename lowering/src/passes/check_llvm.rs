//! Refuses, by name and line, the forms of `llvm` ops on which LLVM's back ends would end in a fatal error or a crash.

use mosaic_abi::Arch;

use crate::Result;
use crate::ir::{Attr, Op, Type};
use crate::unit::Unit;

/// The second word of the intrinsics that belong to one target.
const TARGETS: &[&str] = &[
    "aarch64",
    "amdgcn",
    "arm",
    "bpf",
    "dx",
    "hexagon",
    "loongarch",
    "mips",
    "nvvm",
    "ppc",
    "r600",
    "riscv",
    "s390",
    "spv",
    "ve",
    "vscale",
    "wasm",
    "x86",
    "xcore",
];

/// Intrinsics of no one target that NVPTX has no code for, by how their names start.
const NOT_IN_KERNELS: &[&str] = &[
    "llvm.sincos",
    "llvm.modf",
    "llvm.canonicalize",
    "llvm.get.",
    "llvm.set.",
    "llvm.reset.",
    "llvm.frameaddress",
    "llvm.returnaddress",
    "llvm.addressofreturnaddress",
    "llvm.sponentry",
    "llvm.thread.pointer",
    "llvm.eh.",
    "llvm.coro.",
    "llvm.experimental.constrained.",
    "llvm.lround",
    "llvm.llround",
    "llvm.lrint",
    "llvm.llrint",
];

/// The name of the intrinsic that `op` calls by name.
pub(crate) fn called_intrinsic(op: Op) -> Option<String> {
    match op.name() {
        "llvm.call_intrinsic" => op.attr("intrin")?.string(),
        "llvm.call" => op.callee().filter(|name| name.starts_with("llvm.")),
        _ => None,
    }
}

pub(crate) fn run(unit: &mut Unit<'_>, root: Op) -> Result<()> {
    for top in root.children() {
        let arch = (top.name() == "gpu.module").then_some(unit.arch);
        for op in top.walk() {
            check_intrinsic(op, arch.is_some())?;
            match (op.name(), arch) {
                ("llvm.inline_asm", Some(_)) => check_assembly(op)?,
                ("llvm.inline_asm", None) => {
                    return Err(op.unsupported("inline assembly is not supported in host code"));
                }
                ("llvm.mlir.global", Some(_)) => check_global(op)?,
                ("llvm.load" | "llvm.store" | "llvm.atomicrmw" | "llvm.cmpxchg" | "llvm.fence", Some(arch)) => {
                    check_access(op, arch)?
                }
                ("llvm.fptosi" | "llvm.fptoui" | "llvm.sitofp" | "llvm.uitofp", _) => {
                    check_conversion(op, if arch.is_some() { 64 } else { 128 })?
                }
                ("llvm.alloca", Some(_))
                    if op.result(0).ty().address_space() == Some(5) && op.operand(0).constant().is_none() =>
                {
                    return Err(op.unsupported("a buffer whose size is not constant must be in address space 0, not 5"));
                }
                _ => {}
            }
            // On x86, these stand for segments.
            let is_segment = |ty: &Type| ty.is_pointer() && ty.address_space() > Some(255);
            if let Some(ty) =
                arch.is_none().then(|| op.defined_values().iter().map(|value| value.ty()).find(is_segment)).flatten()
            {
                return Err(op.unsupported(format!("{ty} is in an address space that the host does not have")));
            }
        }
    }
    Ok(())
}

fn check_intrinsic(op: Op, is_device: bool) -> Result<()> {
    let own = || op.name().strip_prefix("llvm.intr.").map(|name| format!("llvm.{name}"));
    let Some(name) = called_intrinsic(op).or_else(own) else { return Ok(()) };
    let starts = |starts: &[&str]| starts.iter().any(|start| name.starts_with(start));
    let is_ours = starts(if is_device { &["llvm.nvvm."] } else { &["llvm.x86.sse.", "llvm.x86.sse2."] });
    let is_foreign = !is_ours && name.split('.').nth(1).is_some_and(|word| TARGETS.contains(&word));
    if is_foreign || is_device && starts(NOT_IN_KERNELS) {
        let side = if is_device { "a kernel" } else { "host code, which is for any x86-64" };
        return Err(op.unsupported(format!("the intrinsic `{name}` is not supported in {side}")));
    }
    let has_f80 = || op.operands().iter().any(|value| value.ty().element().float_width() == Some(80));
    if (name.ends_with("maximum") || name.ends_with("minimum")) && has_f80() {
        return Err(op.unsupported("there is no maximum or minimum of f80"));
    }
    Ok(())
}

fn check_conversion(op: Op, most: u32) -> Result<()> {
    match [op.operand(0).ty(), op.result(0).ty()].into_iter().find(|ty| ty.element().int_width() > Some(most)) {
        Some(ty) => {
            Err(op.unsupported(format!("{ty} does not convert to or from floats here; {most} bits are the most")))
        }
        None => Ok(()),
    }
}

fn check_global(op: Op) -> Result<()> {
    let (name, space) = (op.symbol(), op.attr("addr_space").and_then(Attr::int).unwrap_or(0));
    let is_undefined =
        |inner: &Op| matches!(inner.name(), "llvm.mlir.undef" | "llvm.mlir.poison" | "llvm.mlir.zero" | "llvm.return");
    let has_value = op.attr("value").is_some_and(|value| !value.is_zero()) || !op.walk().iter().all(is_undefined);
    match space {
        3 | 5 if has_value => {
            Err(op.unsupported(format!("`@{name}` is in shared or local memory, which cannot have an initial value")))
        }
        0 | 1 | 3 | 4 | 5 => Ok(()),
        _ => Err(op.unsupported(format!("`@{name}` is in address space {space}, which cannot hold a global"))),
    }
}

fn check_access(op: Op, arch: Arch) -> Result<()> {
    match op.attr("syncscope").and_then(Attr::string).as_deref() {
        None | Some("" | "block" | "device") => {}
        Some("cluster") if arch.sm() >= 90 => {}
        Some(scope) => {
            let error = op.unsupported(format!("{arch} has no atomics or fences with the scope \"{scope}\""));
            return Err(error.with_help(
                "the scopes are \"block\", \"cluster\" from sm_90 on, \"device\", and none for the system",
            ));
        }
    }
    let (pointer, value) = match op.name() {
        "llvm.fence" => return Ok(()),
        "llvm.load" => (op.operand(0), op.result(0)),
        "llvm.store" => (op.operand(1), op.operand(0)),
        _ => (op.operand(0), op.operand(1)),
    };
    let is_plain = op.name() != "llvm.cmpxchg" && op.attr("ordering").is_none_or(|ordering| ordering.is_zero());
    if !is_plain {
        check_atomic(op, value.ty(), arch)?;
    }
    match pointer.ty().address_space() {
        _ if op.name() == "llvm.load" => Ok(()),
        Some(4) => Err(op.invalid("a kernel cannot write to address space 4, constant memory")),
        Some(space @ (6 | 101)) if !is_plain => Err(op.unsupported(format!("address space {space} has no atomics"))),
        _ => Ok(()),
    }
}

fn check_atomic(op: Op, ty: Type, arch: Arch) -> Result<()> {
    let Some(bytes) = ty.element().width().map(|bits| i64::from(bits) * ty.lanes() / 8) else { return Ok(()) };
    let most = if arch.sm() >= 90 { 16 } else { 8 };
    match op.attr("alignment").and_then(Attr::int) {
        _ if bytes > most => Err(op.unsupported(format!("{ty} is too wide: {arch}'s atomics have up to {most} bytes"))),
        Some(align) if align < bytes => {
            Err(op.unsupported(format!("an atomic on {ty} must be aligned to {bytes} bytes, not {align}")))
        }
        _ => Ok(()),
    }
}

/// The bits of the register that a constraint's letter stands for.
fn register_bits(letter: &str) -> Option<i64> {
    Some(match letter {
        "b" => 1,
        "c" | "h" => 16,
        "r" | "f" => 32,
        "l" | "d" | "N" => 64,
        "q" => 128,
        _ => return None,
    })
}

fn check_assembly(op: Op) -> Result<()> {
    let text = |name| op.attr(name).and_then(Attr::string).unwrap_or_default();
    let (constraints, code) = (text("constraints"), text("asm_string"));
    let constraints: Vec<&str> =
        constraints.split(',').filter(|one| !one.is_empty() && !one.starts_with('~')).collect();
    let outputs: Vec<Type> =
        op.result_types().into_iter().flat_map(|ty| ty.fields().unwrap_or_else(|| vec![ty])).collect();
    let types: Vec<Type> = outputs.iter().copied().chain(op.operands().iter().map(|value| value.ty())).collect();
    if constraints.len() != types.len() {
        let (given, needed) = (constraints.len(), types.len());
        return Err(
            op.invalid(format!("the inline assembly has {given} constraints for its {needed} results and operands"))
        );
    }
    for (index, (&constraint, ty)) in constraints.iter().zip(&types).enumerate() {
        let bits = ty.element().width().map(|bits| i64::from(bits) * ty.lanes());
        let fits = |letter| {
            register_bits(letter)
                .is_some_and(|most| ty.is_pointer() || bits.is_some_and(|bits| bits <= most && bits.count_ones() == 1))
        };
        let is_sound = match constraint.parse::<usize>() {
            _ if index < outputs.len() => {
                constraint.strip_prefix('=').is_some_and(|rest| fits(rest.trim_start_matches('&')))
            }
            Ok(tied) => outputs.get(tied) == Some(ty),
            Err(_) => ["n", "i"].contains(&constraint) || fits(constraint),
        };
        if !is_sound {
            let error = op.invalid(format!(
                "`${index}` of the inline assembly is {ty}, which does not suit its constraint `{constraint}`"
            ));
            return Err(error.with_help(
                "b is a predicate, h 16 bits, r and f 32, l and d 64, q 128 and n a constant; a result's starts with =",
            ));
        }
    }
    for rest in code.replace("$$", "").split('$').skip(1).filter(|rest| !rest.starts_with("{:uid}")) {
        let number = rest
            .trim_start_matches('{')
            .split(|c: char| !c.is_ascii_digit())
            .next()
            .and_then(|digits| digits.parse::<usize>().ok());
        if number.is_none_or(|number| number >= types.len()) {
            let shown: String = rest.chars().take_while(|c| !c.is_whitespace()).take(12).collect();
            return Err(op.invalid(format!(
                "the inline assembly names `${shown}`, and has {} results and operands",
                types.len()
            )));
        }
    }
    Ok(())
}
