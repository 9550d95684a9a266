//! The types that tensors and their elements take in host code and in kernels.

use crate::ir::{Builder, Cx, Type, Value};

/// MLIR's marker for a size, a stride or an offset that is an operand.
pub(super) const DYNAMIC: i64 = i64::MIN;

/// The type without its sign, which no op of `arith` takes.
pub(super) fn signless(cx: &Cx, ty: Type) -> Type {
    ty.int_width().map_or(ty, |bits| cx.ty(&format!("i{bits}")))
}

/// The type of an element in memory and in a kernel. A tile cannot hold an `index`.
pub(super) fn stored(cx: &Cx, ty: Type) -> Type {
    if ty.is_index() { cx.ty("i64") } else { signless(cx, ty) }
}

pub(super) fn is_number(ty: Type) -> bool {
    ty.width().is_some() || ty.complex_part().is_some()
}

pub(super) fn is_ranked(ty: Type) -> bool {
    ty.is_memref() || ty.is_tensor() && !ty.to_string().starts_with("tensor<*")
}

fn spell(number: Option<i64>) -> String {
    number.map_or("?".to_owned(), |number| number.to_string())
}

fn spell_shape(shape: &[Option<i64>]) -> String {
    shape.iter().map(|&size| spell(size) + "x").collect()
}

/// A row-major memref.
pub(super) fn memref(cx: &Cx, shape: &[Option<i64>], element: Type) -> Type {
    cx.ty(&format!("memref<{}{element}>", spell_shape(shape)))
}

pub(super) fn strided(
    cx: &Cx,
    shape: &[Option<i64>],
    strides: &[Option<i64>],
    offset: Option<i64>,
    element: Type,
) -> Type {
    let strides = strides.iter().map(|&stride| spell(stride)).collect::<Vec<_>>().join(", ");
    cx.ty(&format!("memref<{}{element}, strided<[{strides}], offset: {}>>", spell_shape(shape), spell(offset)))
}

/// The memref that holds a tensor, and any other type itself.
pub(super) fn holder(cx: &Cx, ty: Type) -> Type {
    match ty.is_tensor() {
        true if is_ranked(ty) => memref(cx, &ty.shape(), stored(cx, ty.element())),
        true => cx.ty(&format!("memref<*x{}>", stored(cx, ty.element()))),
        false => ty,
    }
}

/// The same memory, with elements of their [`stored`] type.
pub(super) fn as_stored(b: Builder<'_>, memory: Value) -> Value {
    let (ty, element) = (memory.ty(), stored(b.cx, memory.ty().element()));
    let spelling = ty.to_string().replacen(&ty.element().to_string(), &element.to_string(), 1);
    b.reinterpret(memory, b.cx.ty(&spelling))
}

/// A scalar as another type of the same width: with or without its sign, or as an `index`.
pub(super) fn retyped(b: Builder<'_>, value: Value, ty: Type) -> Value {
    if value.ty().is_index() == ty.is_index() {
        b.reinterpret(value, ty)
    } else {
        b.value("arith.index_cast", &[value], ty)
    }
}

/// The same memory as a row-major memref of a compatible type.
pub(super) fn cast(b: Builder<'_>, memory: Value, ty: Type) -> Value {
    if memory.ty() == ty { memory } else { b.value("memref.cast", &[memory], ty) }
}
