//! Leaves each lane its part of the matrices of a group.
//!
//! A matrix is cut into blocks of 8×8. Of each, lane `4g + t` holds columns `2t` and `2t + 1` of row `g`. That is how `mma.sync`
//! holds A and its sums, and also B if that is seen as N rows of K. So one layout and its transpose serve all operands, and one
//! product can feed the next.

use std::collections::HashMap;

use super::group::{Group, Product, carried, is_elementwise, is_write};
use super::{CONTRACT, converted};
use crate::device::warp::WARP;
use crate::ir::{Attr, Builder, Cx, Op, Type, Value};
use crate::passes::vector::axes_of_vector;

/// The blocks of a matrix, down and across.
#[derive(Clone, Copy)]
struct Blocks {
    rows: usize,
    columns: usize,
}

impl Blocks {
    fn of(ty: Type, flipped: bool) -> Self {
        let size = |axis: bool| ty.shape()[usize::from(axis)].unwrap_or(0) as usize / 8;
        Self { rows: size(flipped), columns: size(!flipped) }
    }

    /// The position in a fragment of the first of a block's two elements.
    fn at(self, row: usize, column: usize) -> usize {
        2 * (row * self.columns + column)
    }

    /// For each element of a fragment, its row and its column in lane 0.
    fn places(self) -> impl Iterator<Item = [usize; 2]> {
        (0..2 * self.rows * self.columns).map(move |at| [at / 2 / self.columns * 8, at / 2 % self.columns * 8 + at % 2])
    }
}

fn fragment_type(cx: &Cx, ty: Type) -> Type {
    cx.vector_type(ty.element(), (ty.lanes() / WARP) as usize)
}

impl Builder<'_> {
    fn vector_of(self, elements: &[Value]) -> Value {
        self.value("vector.from_elements", elements, self.cx.vector_type(elements[0].ty(), elements.len()))
    }

    fn elements_of(self, vector: Value) -> Vec<Value> {
        let types = vec![vector.ty().element(); vector.ty().lanes() as usize];
        self.op("vector.to_elements").operands(&[vector]).results(&types).build().results()
    }

    /// The indices in the vector of each element that this lane holds.
    fn own_indices(self, ty: Type, flipped: bool) -> Vec<[Value; 2]> {
        let lane = self.register("laneid");
        let first = [self.div(lane, 4), self.mul(self.rem(lane, 4), 2)]
            .map(|it| self.value("arith.index_castui", &[it], self.cx.ty("index")));
        let indices = |place: [usize; 2]| {
            [flipped, !flipped]
                .map(usize::from)
                .map(|axis| self.binary("arith.addi", first[axis], self.index(place[axis] as i64)))
        };
        Blocks::of(ty, flipped).places().map(indices).collect()
    }
}

/// For each element that this lane holds: the memref with its indices, and whether those are inside, unless that is promised.
fn addresses(b: Builder<'_>, op: Op, ty: Type, flipped: bool) -> Vec<(Vec<Value>, Option<Value>)> {
    let operands = op.operands().split_off(is_write(op).into());
    let (memref, rank) = (operands[0], operands[0].ty().shape().len());
    let (axes, promises) =
        (axes_of_vector(op, rank, 2), op.attr("in_bounds").and_then(Attr::ints).unwrap_or(vec![1; 2]));
    let address = |own: [Value; 2]| {
        let (mut address, mut is_inside) = (operands[..=rank].to_vec(), None);
        for ((axis, own), &promise) in axes.iter().zip(own).zip(&promises) {
            let Some(axis) = *axis else { continue };
            address[axis + 1] = b.binary("arith.addi", address[axis + 1], own);
            if promise == 0 {
                let test =
                    b.test("ult", address[axis + 1], b.value("memref.dim", &[memref, b.index(axis as i64)], own.ty()));
                is_inside = Some(is_inside.map_or(test, |other| b.binary("arith.andi", other, test)));
            }
        }
        (address, is_inside)
    };
    b.own_indices(ty, flipped).into_iter().map(address).collect()
}

fn make_leaf(b: Builder<'_>, op: Op, flipped: bool) -> Value {
    let (ty, element) = (op.result(0).ty(), op.result(0).ty().element());
    let splat =
        op.attr("value").and_then(Attr::splat).map(|value| b.op("arith.constant").attr("value", value).value(element));
    let source = if op.name() == "vector.broadcast" { op.operand(0) } else { splat.unwrap_or(op.result(0)) };
    if !source.ty().is_vector() {
        return b.value("vector.broadcast", &[source], fragment_type(b.cx, ty));
    }
    let elements: Vec<Value> = if matches!(op.name(), "vector.transfer_read" | "vector.load") {
        let read = |(address, is_inside): (Vec<Value>, Option<Value>)| {
            let load = |b: Builder<'_>| vec![b.value("memref.load", &address, element)];
            is_inside.map_or_else(|| load(b), |it| b.choose(it, &[element], load, |_| vec![op.operand(address.len())]))
                [0]
        };
        addresses(b, op, ty, flipped).into_iter().map(read).collect()
    } else {
        let (shape, count) = (source.ty().shape(), source.ty().lanes() as usize);
        let flat = b.value("vector.shape_cast", &[source], b.cx.vector_type(element, count));
        let pick = |own: [Value; 2]| {
            let axes = shape.iter().flatten().zip(&own[2 - shape.len()..]).filter(|(size, _)| **size > 1);
            let at = axes.fold(b.index(0), |at, (&size, &own)| {
                b.binary("arith.addi", b.binary("arith.muli", at, b.index(size)), own)
            });
            b.op("vector.extract")
                .operands(&[flat, at])
                .attr("static_position", b.cx.i64_array_attr(&[i64::MIN]))
                .value(element)
        };
        b.own_indices(ty, flipped).into_iter().map(pick).collect()
    };
    b.vector_of(&elements)
}

fn write(b: Builder<'_>, op: Op, ty: Type, flipped: bool) {
    // Each lane had done all of the write itself, in order with its other accesses.
    b.synchronize_among(Some(WARP));
    for ((address, is_inside), value) in addresses(b, op, ty, flipped).into_iter().zip(b.elements_of(op.operand(0))) {
        let store = |b: Builder<'_>| _ = b.op("memref.store").operands(&[value]).operands(&address).build();
        is_inside.map_or_else(|| store(b), |it| b.when(it, store));
    }
    b.synchronize_among(Some(WARP));
}

/// An operand of a product: a lane's elements, and its blocks, which run along K across.
type Operand = (Vec<Value>, Blocks);

fn on_tensor_cores(b: Builder<'_>, ptx_type: &str, sides: &[Operand; 2], sums: &mut [Value], has_k16: bool) {
    let ([(_, left), (_, right)], word) = (sides, b.cx.ty("i32"));
    let result = Blocks { rows: left.rows, columns: right.rows };
    // Any order of K will do that both sides share, so a word of bytes is the pairs of two blocks.
    let per_word = if ptx_type == "s8" { 2 } else { 1 };
    let word_of = |(elements, blocks): &Operand, row: usize, first: usize| {
        let pair = |column: usize| match row < blocks.rows && column < blocks.columns {
            true => elements[blocks.at(row, column)..][..2].to_vec(),
            false => vec![b.zero(elements[0].ty()); 2],
        };
        b.bitcast(b.vector_of(&(first..first + per_word).flat_map(pair).collect::<Vec<_>>()), word)
    };
    let step = if has_k16 && (left.columns % 2 == 0 || per_word == 2) { 2 } else { 1 };
    for k in (0..left.columns).step_by(step) {
        for (row, column) in (0..left.rows).step_by(2).flat_map(|row| (0..right.rows).map(move |column| (row, column)))
        {
            let firsts = || (k..k + step).step_by(per_word);
            let a = firsts().flat_map(|k| [row, row + 1].map(|row| word_of(&sides[0], row, k))).collect();
            let places: Vec<usize> =
                (row..left.rows.min(row + 2)).flat_map(|row| [0, 1].map(|it| result.at(row, column) + it)).collect();
            let before: Vec<Value> = (0..4).map(|at| sums[places[at % places.len()]]).collect();
            let after =
                b.mma_sync(ptx_type, 8 * step, [a, firsts().map(|k| word_of(&sides[1], column, k)).collect()], &before);
            places.into_iter().zip(after).for_each(|(at, sum)| sums[at] = sum);
        }
    }
}

fn with_shuffles(b: Builder<'_>, sides: &[Operand; 2], sums: &mut [Value]) {
    let (lane, ty) = (b.register("laneid"), sums[0].ty());
    let [multiply, add] =
        if ty.float_width().is_some() { ["arith.mulf", "arith.addf"] } else { ["arith.muli", "arith.addi"] };
    let (row, column) = (b.div(lane, 4), b.mul(b.rem(lane, 4), 2));
    for k in 0..8 * sides[0].1.columns {
        let fetch = |(elements, blocks): &Operand, block: usize, row: Value| {
            let (own, source) = (elements[blocks.at(block, k / 8) + k % 2], b.add(b.mul(row, 4), k % 8 / 2));
            converted(b, b.shuffle("idx", own, source, b.i32(-1), b.i32(WARP - 1)), ty)
        };
        let left: Vec<Value> = (0..sides[0].1.rows).map(|block| fetch(&sides[0], block, row)).collect();
        let right: Vec<Value> =
            (0..2 * sides[1].1.rows).map(|at| fetch(&sides[1], at / 2, b.add(column, at % 2))).collect();
        for (at, sum) in sums.iter_mut().enumerate() {
            *sum = b.binary(add, *sum, b.binary(multiply, left[at / right.len()], right[at % right.len()]));
        }
    }
}

/// Gives the result, and the words for a remark.
fn multiply(b: Builder<'_>, op: Op, sides: [(Value, Blocks); 2], has_bf16: bool) -> (Value, &'static str) {
    let narrowest = |it: Value| {
        it.definer().filter(|op| matches!(op.name(), "arith.extf" | "arith.extsi")).map_or(it, |op| op.operand(0))
    };
    let [left, right] = sides.map(|(value, _)| narrowest(value).ty().element().to_string());
    let total = op.operand(2).ty().element();
    let kind = match (left.as_str(), total.to_string().as_str()) {
        _ if left != right => None,
        ("f16", "f16" | "f32") => Some(("f16", "f32")),
        ("bf16", "bf16" | "f32") if has_bf16 => Some(("bf16", "f32")),
        ("i8", "i8" | "i16" | "i32") if has_bf16 => Some(("s8", "i32")),
        _ => None,
    };
    let sides = sides.map(|(value, blocks)| (b.elements_of(narrowest(value)), blocks));
    let mut sums = b.elements_of(converted(b, op.operand(2), kind.map_or(total, |(_, sum)| b.cx.ty(sum))));
    match kind {
        Some((ptx_type, _)) => on_tensor_cores(b, ptx_type, &sides, &mut sums, has_bf16),
        None => with_shuffles(b, &sides, &mut sums),
    }
    let how = match kind {
        Some(_) => "is computed by a warp on the tensor cores",
        None => "is computed by a warp without the tensor cores, which take f16, and from sm_80 on bf16 and i8",
    };
    (converted(b, b.vector_of(&sums), total), how)
}

/// `tell` gets each contraction, with the words for a remark.
pub(super) fn distribute(cx: &Cx, group: &Group, has_bf16: bool, tell: &dyn Fn(Op, &str)) {
    let types: HashMap<Value, Type> = group.ops.iter().flat_map(|op| op.operands()).map(|it| (it, it.ty())).collect();
    let mut leaves = HashMap::new();
    let mut take = |user: Op, at: usize, flipped: bool| {
        let value = user.operand(at);
        if let Some(leaf) = value.definer().filter(|_| value.ty().is_vector() && !group.flipped.contains_key(&value)) {
            user.set_operand(
                at,
                *leaves.entry((leaf, flipped)).or_insert_with(|| make_leaf(cx.after(leaf), leaf, flipped)),
            );
        }
    };
    // For each op: the shapes of a product's operands, and whether the fragments that it gives or writes are flipped.
    let mut plans = Vec::new();
    for &op in &group.ops {
        let own = if is_write(op) { Some(op.operand(0)) } else { op.results().first().copied() };
        let (flipped, mut sides) = (own.and_then(|it| group.flipped.get(&it).copied()).unwrap_or(false), Vec::new());
        if let Some(Ok(mut product)) = (op.name() == CONTRACT).then(|| Product::of(op)) {
            product.sides.rotate_left(flipped.into());
            sides.extend(product.sides.map(|(at, flipped)| (at, Blocks::of(types[&op.operand(at)], flipped))));
            product.sides.into_iter().chain([(2, flipped)]).for_each(|(at, flipped)| take(op, at, flipped));
        } else if op.name() == "vector.transpose" {
            take(op, 0, flipped != (op.attr("permutation").and_then(Attr::ints) == Some(vec![1, 0])));
        } else if is_write(op) {
            take(op, 0, flipped);
        } else if is_elementwise(op) {
            (0..op.operands().len()).for_each(|at| take(op, at, flipped));
        } else if let Some(&exit) = op.children().last() {
            for at in 0..op.results().len() {
                let Some(&flipped) = group.flipped.get(&carried(op, at)[3]) else { continue };
                take(op, op.operands().len() - op.results().len() + at, flipped);
                take(exit, at, flipped);
            }
        }
        plans.push((op, flipped, sides, own.map(Value::ty)));
    }
    group.flipped.keys().for_each(|value| value.set_type(fragment_type(cx, value.ty())));
    for (op, flipped, sides, ty) in plans {
        let b = cx.before(op);
        if let [left, right] = sides[..] {
            let (result, how) = multiply(b, op, [left, right].map(|(at, blocks)| (op.operand(at), blocks)), has_bf16);
            tell(op, how);
            op.replace_with(&[result]);
        } else if op.name() == "vector.transpose" {
            op.replace_with(&op.operands());
        } else if let Some(ty) = ty.filter(|_| is_write(op)) {
            write(b, op, ty, flipped);
            op.erase();
        }
    }
    for (leaf, _) in leaves.into_keys() {
        if leaf.result(0).users().is_empty() {
            leaf.erase();
        }
    }
}
