//! The limits below which a compile's time and memory follow the size of its input. `docs/errors.md` lists them.

use std::collections::HashMap;

use mosaic_abi::ErrorKind;

use crate::ir::{Attr, Op, Type};
use crate::passes::splats;
use crate::unit::Unit;
use crate::{Error, Result, Source, Stage, worker};

pub(crate) const MOST_DEPTH: usize = 512;
pub(crate) const MOST_ALIAS_BYTES: usize = 16 << 20;
const MOST_GROWTH: usize = 256;
/// LLVM makes code for each element of a value, and of a global, so a short type could otherwise ask for any amount.
const MOST_VALUE_ELEMENTS: u64 = 4096;
pub(crate) const MOST_INITIAL_ELEMENTS: u64 = 1 << 24;
const MOST_GLOBAL_ELEMENTS: u64 = 1 << 32;
/// So no size in bytes overflows.
const MOST_MEMREF_ELEMENTS: u64 = 1 << 44;
/// Below this, a size cannot wrap, even when it is rounded up to an alignment.
pub(crate) const MOST_MEMREF_BYTES: u64 = 1 << 62;
const MOST_INTEGER_BITS: u32 = 1024;
const MOST_AXES: usize = 64;
/// The assembler pads up to it.
const MOST_ALIGNMENT: u64 = 1 << 24;

/// What the scan of text does, for bytecode, which has been read by now.
pub(crate) fn check_nesting(root: Op, file_bytes: usize) -> Result<()> {
    let mut level = vec![root];
    for _ in 0..=MOST_DEPTH {
        let blocks = level.iter().flat_map(|op| op.regions()).flat_map(|region| region.blocks());
        level = blocks.flat_map(|block| block.ops()).collect();
    }
    if let Some(&op) = level.first() {
        return Err(over(op, format!("regions nest past the limit of {MOST_DEPTH} levels here")));
    }
    // Bytecode shares types and attributes as aliases do, so its text may have no end in sight.
    let (most, mut text) = ((4 << 20) + MOST_GROWTH * file_bytes, Vec::new());
    root.print_in_pieces(&mut |piece| {
        if text.len() > most {
            let message = format!("as text, this bytecode is over the limit of 4 MiB and {MOST_GROWTH} times its size");
            worker::abandon(Error::new(Stage::Parse, ErrorKind::Limit, None, message));
        }
        text.extend_from_slice(piece);
    });
    Source::new("the bytecode as text", text).check_nesting()
}

fn over(op: Op, message: String) -> Error {
    op.error(ErrorKind::Limit, message)
}

/// How many numbers and pointers make up each type that has been seen.
#[derive(Default)]
struct Sizes(HashMap<Type, u64>);

fn count(ty: Type) -> u64 {
    ty.shape().into_iter().flatten().fold(1, |all: u64, size| all.saturating_mul(size.unsigned_abs()))
}

impl Sizes {
    /// A memref is a few words, and a tile is spread over threads and has limits of its own.
    fn of(&mut self, op: Op, ty: Type) -> Result<u64> {
        if let Some(&known) = self.0.get(&ty) {
            return Ok(known);
        }
        if let Some(bits) = ty.int_width().filter(|&bits| bits > MOST_INTEGER_BITS) {
            return Err(over(op, format!("an integer of {bits} bits is over the limit of {MOST_INTEGER_BITS}")));
        }
        if ty.int_width() == Some(0) {
            return Err(op.unsupported(format!("{ty} has no bits, and an integer needs at least one")));
        }
        if ty.complex_part().is_some_and(|part| !part.width().is_some_and(u32::is_power_of_two)) {
            return Err(op.unsupported(format!("{ty} is not supported")));
        }
        if ty.shape().len() > MOST_AXES {
            return Err(over(op, format!("a type of {} axes is over the limit of {MOST_AXES}", ty.shape().len())));
        }
        if ty.is_memref() && count(ty) > MOST_MEMREF_ELEMENTS {
            return Err(over(op, format!("{ty} is over the limit of {MOST_MEMREF_ELEMENTS} elements")));
        }
        let bytes = || count(ty).saturating_mul(ty.element().stored_bytes().map_or(1, i64::unsigned_abs));
        if ty.is_memref() && bytes() > MOST_MEMREF_BYTES {
            return Err(over(op, format!("{ty} is over the limit of {MOST_MEMREF_BYTES} bytes")));
        }
        // A struct may name itself.
        self.0.insert(ty, u64::MAX);
        let mut part =
            |part: Type| match part.dialect() == "llvm" || is_number_of_llvm(part.element()) && !part.is_memref() {
                true => self.of(op, part).map(|size| size.max(1)),
                false => Err(op.unsupported(format!("an LLVM array or struct cannot hold {part}"))),
            };
        let size = match (ty.fields(), ty.array()) {
            (Some(fields), _) => {
                fields.into_iter().try_fold(0, |all: u64, field| Ok(all.saturating_add(part(field)?)))?
            }
            (_, Some((len, element))) => part(element)?.saturating_mul(len),
            _ if ty.is_vector() => self.of(op, ty.element())?.saturating_mul(count(ty)),
            _ if ty.element() != ty => self.of(op, ty.element()).map(|_| 1)?,
            _ => 1,
        };
        self.0.insert(ty, size);
        Ok(size)
    }

    fn check_global(&mut self, op: Op) -> Result<()> {
        let ty = |name| op.attr(name).and_then(Attr::ty);
        let has = |name| op.attr(name).is_some_and(|value| !value.is_unit());
        let (size, has_value) = match (op.name(), ty("type"), ty("global_type")) {
            ("memref.global", Some(ty), _) => {
                (self.of(op, ty.element())?.saturating_mul(count(ty)), has("initial_value"))
            }
            ("llvm.mlir.global", _, Some(ty)) => (self.of(op, ty)?, has("value") || op.body().is_some()),
            _ => return Ok(()),
        };
        let is_zeros = op.attr("value").and_then(Attr::splat).is_some_and(Attr::is_zero);
        let has_elements = has_value && !is_zeros && splats::repeated(op).is_none();
        if size > if has_elements { MOST_INITIAL_ELEMENTS } else { MOST_GLOBAL_ELEMENTS } {
            return Err(too_large(op, has_elements));
        }
        Ok(())
    }
}

/// For a global, whose elements the program's code would have to hold, or not.
pub(crate) fn too_large(global: Op, has_elements: bool) -> Error {
    let (most, what) =
        if has_elements { (MOST_INITIAL_ELEMENTS, " with an initial value") } else { (MOST_GLOBAL_ELEMENTS, "") };
    over(global, format!("this global is over the limit of {most} elements for one{what}"))
        .with_help("pass the memory as an argument")
}

fn is_number_of_llvm(ty: Type) -> bool {
    ty.is_pointer() || ty.int_width().is_some() || matches!(ty.float_width(), Some(16 | 32..))
}

pub(crate) fn check_types(_: &mut Unit<'_>, root: Op) -> Result<()> {
    let mut sizes = Sizes::default();
    for op in root.walk() {
        sizes.check_global(op)?;
        if let Some(bytes) = op.attr("alignment").and_then(Attr::int).filter(|&bytes| bytes as u64 > MOST_ALIGNMENT) {
            return Err(over(
                op,
                format!("an alignment of {} bytes is over the limit of {MOST_ALIGNMENT}", bytes as u64),
            ));
        }
        for ty in op.defined_values().into_iter().map(|value| value.ty()) {
            // Strings and tables are written as such values inside their globals.
            if sizes.of(op, ty)? > MOST_VALUE_ELEMENTS
                && op.parent().is_some_and(|outer| outer.name() != "llvm.mlir.global")
            {
                let error = over(op, format!("a value of {ty} is over the limit of {MOST_VALUE_ELEMENTS} elements"));
                return Err(error.with_help("keep it in memory, and work on it in a loop"));
            }
        }
    }
    Ok(())
}
