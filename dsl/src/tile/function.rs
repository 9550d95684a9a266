//! Reductions and scans of several tiles at once, by a user's function.

use mosaic_abi::DType;
use mosaic_dialect::Opcode;

use super::{Shape, along, lift};
use crate::Traced;
use crate::ir::{self, Op, Value};
use crate::traced::{rebuilt, values_of};

/// Joins the elements along `axis`, which is left with size 1, and leaves out those that are absent in any of the tiles.
///
/// `tiles` is a tile, or a tuple, an array or a `#[device]` struct of tiles, which are broadcast against each other. `join`
/// gets an earlier and a later element of each, and must be associative. It may use elementwise operations and scalars.
#[track_caller]
pub fn reduce_with<T: Traced>(tiles: T, axis: usize, join: impl FnOnce(T, T) -> T) -> T {
    record(Op::trusted(Opcode::ReduceWith), tiles, (axis, Some(1)), join)
}

/// [`reduce_with`] for a function that is commutative too. Each thread then joins all its own elements before any shuffle.
#[track_caller]
pub fn reduce_commutative<T: Traced>(tiles: T, axis: usize, join: impl FnOnce(T, T) -> T) -> T {
    record(Op::trusted(Opcode::ReduceWith).attribute("commutative", ""), tiles, (axis, Some(1)), join)
}

/// Joins each element with all those before it along `axis`. The arguments are those of [`reduce_with`].
#[track_caller]
pub fn scan_with<T: Traced>(tiles: T, axis: usize, join: impl FnOnce(T, T) -> T) -> T {
    record(Op::trusted(Opcode::ScanWith), tiles, (axis, None), join)
}

/// [`scan_with`] from the end of the axis. The first argument of `join` is the one nearer to that end.
#[track_caller]
pub fn scan_reversed_with<T: Traced>(tiles: T, axis: usize, join: impl FnOnce(T, T) -> T) -> T {
    record(Op::trusted(Opcode::ScanWith).attribute("reverse", ""), tiles, (axis, None), join)
}

/// `size` is that of the results along the axis, if it changes.
#[track_caller]
fn record<T: Traced>(op: Op, tiles: T, (axis, size): (usize, Option<usize>), join: impl FnOnce(T, T) -> T) -> T {
    let values = values_of(&tiles);
    let elements = values.iter().map(|&value| DType::from_mlir_name(&Shape::of(value)?.1));
    let Some(elements) = elements.collect::<Option<Vec<_>>>().filter(|elements| !elements.is_empty()) else {
        ir::error("a reduction or a scan takes only tiles, and at least one; make one of a scalar with `Tile::full`");
        return tiles;
    };
    // The op takes tiles of one type, so those of several go through it as their bits.
    let widest = elements.iter().map(|element| element.bits()).max().unwrap_or(64);
    let common = if elements.iter().all(|&element| element == elements[0]) { elements[0] } else { integer(widest) };
    let pack =
        |values: &[Value]| Vec::from_iter(values.iter().zip(&elements).map(|(&it, &own)| recast(it, own, common)));
    let unpack = |values: &[Value]| {
        rebuilt(tiles.clone(), &Vec::from_iter(values.iter().zip(&elements).map(|(&it, &own)| recast(it, common, own))))
    };
    let (values, shape) = lift::broadcast(pack(&values));
    let op = along(op, axis).operands(values).region(&vec![common.into(); 2 * elements.len()], |arguments| {
        let (first, second) = arguments.split_at(elements.len());
        Op::trusted("gpu.yield").operands(pack(&values_of(&join(unpack(first), unpack(second))))).record();
    });
    let shape = size.map_or(shape, |size| shape.with_size(axis, size));
    unpack(&op.results(vec![shape.ty(common.mlir_name()); elements.len()]))
}

fn integer(bits: usize) -> DType {
    [DType::Bool, DType::I8, DType::I16, DType::I32].into_iter().find(|it| it.bits() == bits).unwrap_or(DType::I64)
}

/// The same bits in another type, with zeros added or taken away at the top.
#[track_caller]
fn recast(mut value: Value, from: DType, to: DType) -> Value {
    let [source, target] = [from, to].map(|it| integer(it.bits()));
    let resize = if from.bits() < to.bits() { "arith.extui" } else { "arith.trunci" };
    for (name, before, after) in
        [("arith.bitcast", from, source), (resize, source, target), ("arith.bitcast", target, to)]
    {
        if from != to && before != after {
            value = lift::record(Op::trusted(name).operand(value), after);
        }
    }
    value
}
