//! The sizes of types, and how values travel in 64-bit words.

use std::collections::HashMap;

use crate::ir::{Builder, Op, Type, Value};

fn members(ty: Type) -> Option<Vec<Type>> {
    ty.fields().or_else(|| ty.array().map(|(length, element)| vec![element; length as usize]))
}

/// The bits of a scalar, a pointer or a vector.
fn bits(ty: Type) -> usize {
    ty.element().width().unwrap_or(64) as usize * ty.lanes() as usize
}

/// The size in memory, with its padding, and the alignment.
pub(super) fn layout(ty: Type) -> (usize, usize) {
    if let Some(fields) = ty.fields() {
        let packed = ty.is_packed_struct();
        let (end, align) = fields.into_iter().fold((0usize, 1), |(end, most), field| {
            let (size, align) = layout(field);
            let align = if packed { 1 } else { align };
            (end.next_multiple_of(align) + size, align.max(most))
        });
        return (end.next_multiple_of(align), align);
    }
    if let Some((length, element)) = ty.array() {
        let (size, align) = layout(element);
        return (length as usize * size, align);
    }
    let size = bits(ty).div_ceil(8).next_power_of_two();
    (size, size)
}

/// How many bytes a load or a store of this type touches.
pub(super) fn stored_bytes(ty: Type) -> usize {
    if ty.dialect() == "llvm" { layout(ty).0 } else { bits(ty).div_ceil(8) }
}

/// A bound on a function's stack frame, in which unoptimised code gives most values a slot of their own.
pub(super) fn frame_bound(function: Op) -> usize {
    let arguments = function.regions()[0].blocks().into_iter().flat_map(|block| block.arguments());
    let ops = function.walk().into_iter().filter(|op| op.name() != "llvm.insertvalue");
    let mut sizes = HashMap::new();
    let size = |value: Value| *sizes.entry(value.ty()).or_insert_with(|| layout(value.ty()).0);
    arguments.chain(ops.flat_map(Op::results)).map(size).map(|bytes| 32 + 16 * bytes).sum()
}

fn is_wide_vector(ty: Type) -> bool {
    ty.is_vector() && bits(ty) > 64
}

pub(super) fn element_at(at: Builder<'_>, vector: Value, index: i64) -> Value {
    at.value("llvm.extractelement", &[vector, at.int("i32", index)], vector.ty().element())
}

pub(super) fn with_element(at: Builder<'_>, vector: Value, index: i64, element: Value) -> Value {
    at.value("llvm.insertelement", &[vector, element, at.int("i32", index)], vector.ty())
}

pub(super) fn with_member(at: Builder<'_>, whole: Value, index: usize, member: Value) -> Value {
    let position = at.cx.i64_array_attr(&[index as i64]);
    at.op("llvm.insertvalue").operands(&[whole, member]).attr("position", position).value(whole.ty())
}

/// Appends the values that are to be stored in the words of `value`.
pub(super) fn flatten(at: Builder<'_>, value: Value, words: &mut Vec<Value>) {
    let ty = value.ty();
    if let Some(members) = members(ty) {
        for (index, member) in members.into_iter().enumerate() {
            flatten(at, at.extract(value, &[index as i64], member), words);
        }
    } else if is_wide_vector(ty) {
        (0..ty.lanes()).for_each(|index| flatten(at, element_at(at, value, index), words));
    } else if ty.is_vector() {
        words.push(at.to_word(at.value("llvm.bitcast", &[value], at.cx.ty(&format!("i{}", bits(ty))))));
    } else {
        words.push(if ty.int_width().is_some() { at.to_word(value) } else { value });
    }
}

/// How many words a value of this type takes.
pub(super) fn word_count(ty: Type) -> usize {
    match members(ty) {
        Some(members) => members.into_iter().map(word_count).sum(),
        None if is_wide_vector(ty) => ty.lanes() as usize,
        None => 1,
    }
}

/// Loads a value from the words whose addresses `next` gives.
pub(super) fn assemble(at: Builder<'_>, ty: Type, next: &mut dyn FnMut() -> Value) -> Value {
    if let Some(members) = members(ty) {
        members.into_iter().enumerate().fold(at.value("llvm.mlir.poison", &[], ty), |whole, (index, member)| {
            with_member(at, whole, index, assemble(at, member, next))
        })
    } else if is_wide_vector(ty) {
        (0..ty.lanes()).fold(at.zero(ty), |whole, index| with_element(at, whole, index, at.load(next(), ty.element())))
    } else {
        at.load(next(), ty)
    }
}
