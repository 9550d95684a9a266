//! The calls of MLIR's C API that melior lacks, and those for strings, since melior panics on one that is empty or not UTF-8.

use std::ffi::c_void;
use std::fmt;
use std::iter::successors;

use melior::Context;
use melior::ir::r#type::ShapedTypeLike;
use melior::ir::{self, AttributeLike, RegionLike, TypeLike, ValueLike};
use mlir_sys::{MlirStringCallback, MlirStringRef};

use super::handle::{self, Attr, Op, Region, Type, Value};

/// Calls a function, and with `=>` takes its result for that kind of melior's.
macro_rules! ffi {
    ($function:ident($($arg:expr),*) $(=> $Kind:ident)?) => {{
        // SAFETY: each handle has just been found alive, its kind has been checked, and a result is in the same context.
        unsafe {
            let result = mlir_sys::$function($($arg),*);
            $(let result = ir::$Kind::from_raw(result);)?
            result
        }
    }};
}

fn string_ref(text: &[u8]) -> MlirStringRef {
    MlirStringRef { data: text.as_ptr().cast(), length: text.len() }
}

/// # Safety
/// The string lives for `'a`.
unsafe fn bytes<'a>(string: MlirStringRef) -> &'a [u8] {
    // SAFETY: MLIR gives a valid pointer with every length but zero.
    if string.length == 0 { &[] } else { unsafe { std::slice::from_raw_parts(string.data.cast(), string.length) } }
}

/// A copy of a string that MLIR has just given.
fn text(string: MlirStringRef) -> String {
    // SAFETY: nothing has been freed since.
    String::from_utf8_lossy(unsafe { bytes(string) }).into_owned()
}

pub(super) fn spelling(identifier: ir::Identifier<'_>) -> String {
    text(identifier.as_string_ref().to_raw())
}

/// Hands `take` each piece that one of the C API's print functions writes. It must not panic.
fn stream(print: impl FnOnce(MlirStringCallback, *mut c_void), mut take: &mut dyn FnMut(&[u8])) {
    unsafe extern "C" fn forward(piece: MlirStringRef, take: *mut c_void) {
        // SAFETY: `take` is the closure below, and the piece lives during this call.
        unsafe { (*take.cast::<&mut dyn FnMut(&[u8])>())(bytes(piece)) };
    }
    print(Some(forward), (&raw mut take).cast());
}

fn collect(print: impl FnOnce(MlirStringCallback, *mut c_void)) -> String {
    let mut text = Vec::new();
    stream(print, &mut |piece| text.extend_from_slice(piece));
    String::from_utf8_lossy(&text).into_owned()
}

/// Parses text or bytecode. With a name, the result is its one op, and without, a module round all its ops.
pub(super) fn parse(context: &Context, name: Option<&str>, contents: &[u8]) -> Option<ir::Operation<'static>> {
    // The lexer reads the byte after the text.
    let terminated = [contents, b"\0"].concat();
    let (context, contents) = (context.to_raw(), string_ref(&terminated[..contents.len()]));
    let op = match name {
        Some(name) => ffi!(mlirOperationCreateParse(context, contents, string_ref(name.as_bytes()))),
        None => {
            let module = Some(ffi!(mlirModuleCreateParse(context, contents))).filter(|it| !it.ptr.is_null())?;
            ffi!(mlirModuleGetOperation(module))
        }
    };
    // SAFETY: nothing else owns it, and the `Cx` that takes it drops it before the context.
    unsafe { ir::Operation::from_option_raw(op) }
}

/// Runs a `transform.named_sequence` of `script` on each target. It may erase only what is inside them.
pub(super) fn transform(targets: &[Op], sequence: Op, script: Op) -> bool {
    let targets: Vec<_> = targets.iter().map(|op| op.raw()).collect();
    let (sequence, script, options) = (sequence.raw(), script.raw(), ffi!(mlirTransformOptionsCreate()));
    handle::end_epoch();
    let apply = |target| ffi!(mlirTransformApplyNamedSequence(target, sequence, script, options)).value != 0;
    let applied = targets.into_iter().all(apply);
    ffi!(mlirTransformOptionsDestroy(options));
    applied
}

impl Op {
    pub fn raw(self) -> mlir_sys::MlirOperation {
        self.get().to_raw()
    }

    /// Its text. An op that does not verify is printed in the generic form.
    pub fn print(self) -> String {
        let text = collect(|callback, data| ffi!(mlirOperationPrint(self.raw(), callback, data)));
        format!("{}\n", text.trim_end())
    }

    pub fn print_in_pieces(self, take: &mut dyn FnMut(&[u8])) {
        stream(|callback, data| ffi!(mlirOperationPrint(self.raw(), callback, data)), take);
    }
}

impl Value {
    /// The ops that use it, once for each use.
    pub fn users(self) -> Vec<Op> {
        let present = |operand| Some(operand).filter(|&operand| !ffi!(mlirOpOperandIsNull(operand)));
        let first = present(ffi!(mlirValueGetFirstUse(self.get().to_raw())));
        successors(first, |&operand| present(ffi!(mlirOpOperandGetNextUse(operand))))
            .map(|operand| Op::new(ffi!(mlirOpOperandGetOwner(operand) => OperationRef)))
            .collect()
    }

    pub fn replace_uses_with(self, new: Self) {
        if self != new {
            ffi!(mlirValueReplaceAllUsesOfWith(self.get().to_raw(), new.get().to_raw()));
        }
    }
}

impl Region {
    /// Takes the blocks of `other`, which is left empty. It has none of its own.
    pub fn take_body(self, other: Self) {
        assert!(self.get().first_block().is_none(), "the region has a body");
        ffi!(mlirRegionTakeBody(self.get().to_raw(), other.get().to_raw()));
    }
}

/// A vector, a memref or a tensor.
pub(super) struct Shaped(ir::Type<'static>);

impl TypeLike<'static> for Shaped {
    fn to_raw(&self) -> mlir_sys::MlirType {
        self.0.to_raw()
    }
}

impl ShapedTypeLike<'static> for Shaped {}

impl Type {
    pub fn raw(self) -> mlir_sys::MlirType {
        self.get().to_raw()
    }

    /// The name of the dialect that defines it.
    pub fn dialect(self) -> &'static str {
        let dialect = ffi!(mlirTypeGetDialect(self.raw()));
        handle::intern(dialect.ptr, || text(ffi!(mlirDialectGetNamespace(dialect))))
    }

    pub(super) fn shaped(self) -> Option<Shaped> {
        self.get().is_shaped().then(|| Shaped(self.get()))
    }

    /// The type of a complex number's two parts.
    pub fn complex_part(self) -> Option<Self> {
        self.get().is_complex().then(|| Self::new(ffi!(mlirComplexTypeGetElementType(self.raw()) => Type)))
    }

    /// The strides and the offset of a ranked memref, if its layout has them.
    pub(super) fn raw_strides_and_offset(self) -> Option<(Vec<i64>, i64)> {
        let (mut strides, mut offset) = (vec![0; self.shape().len()], 0);
        let has_them = self.is_memref()
            && ffi!(mlirMemRefTypeGetStridesAndOffset(self.raw(), strides.as_mut_ptr(), &mut offset)).value != 0;
        has_them.then_some((strides, offset))
    }

    pub(super) fn unranked_memory_space(self) -> Option<Attr> {
        let space = self.is_unranked_memref().then(|| ffi!(mlirUnrankedMemrefGetMemorySpace(self.raw()) => Attribute));
        space.filter(|space| !space.to_raw().ptr.is_null()).map(Attr::new)
    }

    pub(super) fn unranked_memref(element: Self, space: Attr) -> Self {
        Self::new(ffi!(mlirUnrankedMemRefTypeGet(element.raw(), space.get().to_raw()) => Type))
    }

    pub(super) fn pointer_space(self) -> Option<u32> {
        self.is_pointer().then(|| ffi!(mlirLLVMPointerTypeGetAddressSpace(self.raw())))
    }

    /// The fields of an LLVM struct.
    pub fn fields(self) -> Option<Vec<Self>> {
        self.get().is_llvm_struct_type().then(|| {
            let count = ffi!(mlirLLVMStructTypeGetNumElementTypes(self.raw()));
            (0..count).map(|at| Self::new(ffi!(mlirLLVMStructTypeGetElementType(self.raw(), at) => Type))).collect()
        })
    }

    pub fn is_packed_struct(self) -> bool {
        self.get().is_llvm_struct_type() && ffi!(mlirLLVMStructTypeIsPacked(self.raw()))
    }

    /// The length and the element type of an LLVM array. The C API has no test for one, and no way to its length.
    pub fn array(self) -> Option<(u64, Self)> {
        let may_be_one = self.dialect() == "llvm" && !self.is_pointer() && !self.get().is_llvm_struct_type();
        let spelling = may_be_one.then(|| self.to_string())?;
        let len = spelling.strip_prefix("!llvm.array<")?.split(' ').next()?.parse().ok()?;
        Some((len, Self::new(ffi!(mlirLLVMArrayTypeGetElementType(self.raw()) => Type))))
    }

    /// The result of an LLVM function type, unless that is void.
    pub(super) fn llvm_result(self) -> Option<Self> {
        let is_function = self.to_string().starts_with("!llvm.func<");
        let result = is_function.then(|| Self::new(ffi!(mlirLLVMFunctionTypeGetReturnType(self.raw()) => Type)));
        result.filter(|result| result.to_string() != "!llvm.void")
    }
}

impl Attr {
    pub fn string(self) -> Option<String> {
        self.get().is_string().then(|| text(ffi!(mlirStringAttrGetValue(self.get().to_raw()))))
    }

    /// The outermost and the innermost name of a symbol reference, which are the same for a flat one.
    pub fn symbol(self) -> Option<(String, String)> {
        let raw = self.get().is_symbol_ref().then(|| self.get().to_raw())?;
        Some((text(ffi!(mlirSymbolRefAttrGetRootReference(raw))), text(ffi!(mlirSymbolRefAttrGetLeafReference(raw)))))
    }
}

/// A result of an affine map.
#[derive(PartialEq)]
pub(crate) enum AffineExpr {
    /// A dimension, or a symbol counted on from the last dimension.
    Input(usize),
    Constant(i64),
    /// With its operator as MLIR spells it.
    Binary(&'static str, Box<[Self; 2]>),
}

impl AffineExpr {
    fn read(expr: mlir_sys::MlirAffineExpr, dimensions: usize) -> Self {
        if ffi!(mlirAffineExprIsADim(expr)) {
            return Self::Input(ffi!(mlirAffineDimExprGetPosition(expr)) as usize);
        } else if ffi!(mlirAffineExprIsASymbol(expr)) {
            return Self::Input(dimensions + ffi!(mlirAffineSymbolExprGetPosition(expr)) as usize);
        } else if ffi!(mlirAffineExprIsAConstant(expr)) {
            return Self::Constant(ffi!(mlirAffineConstantExprGetValue(expr)));
        }
        let name = match () {
            () if ffi!(mlirAffineExprIsAAdd(expr)) => "+",
            () if ffi!(mlirAffineExprIsAMul(expr)) => "*",
            () if ffi!(mlirAffineExprIsAFloorDiv(expr)) => "floordiv",
            () if ffi!(mlirAffineExprIsACeilDiv(expr)) => "ceildiv",
            () => "mod",
        };
        let sides = [ffi!(mlirAffineBinaryOpExprGetLHS(expr)), ffi!(mlirAffineBinaryOpExprGetRHS(expr))];
        Self::Binary(name, Box::new(sides.map(|side| Self::read(side, dimensions))))
    }
}

impl Attr {
    /// The results of an affine map.
    pub fn affine_results(self) -> Option<Vec<AffineExpr>> {
        let raw = self.get().to_raw();
        let map = ffi!(mlirAttributeIsAAffineMap(raw)).then(|| ffi!(mlirAffineMapAttrGetValue(raw)))?;
        let dimensions = ffi!(mlirAffineMapGetNumDims(map)) as usize;
        let result = |at| AffineExpr::read(ffi!(mlirAffineMapGetResult(map, at)), dimensions);
        Some((0..ffi!(mlirAffineMapGetNumResults(map))).map(result).collect())
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&collect(|callback, data| ffi!(mlirTypePrint(self.raw(), callback, data))))
    }
}

impl fmt::Display for Attr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&collect(|callback, data| ffi!(mlirAttributePrint(self.get().to_raw(), callback, data))))
    }
}
