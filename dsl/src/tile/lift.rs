//! Lets the code of [`Val`]'s operations work on tiles, so that the two cannot differ.
//!
//! Inside this crate a `Val` may be *lifted*: its value is a whole tile. An op with a lifted operand stretches all its
//! operands to one shape, and has a lifted result. No lifted `Val` reaches the user.

use mosaic_abi::DType;
use mosaic_dialect::Opcode;

use super::{Reduction, Shape, Tile};
use crate::Val;
use crate::ir::{Op, Value};

/// Records an op on scalars, or on each element if an operand is a tile.
#[track_caller]
pub(crate) fn record(mut op: Op, result: DType) -> Value {
    let Some(shape) = stretch_all(&mut op.operands) else { return op.result(result) };
    op.result(shape.ty(result.mlir_name()))
}

/// If any of the values is a tile, gives them all one shape.
#[track_caller]
pub(crate) fn stretch_all(values: &mut [Value]) -> Option<Shape> {
    let mut common: Option<Shape> = None;
    for &value in &*values {
        common = match (common, Shape::of(value)) {
            (Some(common), Some((shape, _))) => Some(common.joined(shape)),
            (common, own) => common.or(own.map(|(shape, _)| shape)),
        };
    }
    for value in values {
        *value = stretched(*value, common?);
    }
    common
}

/// Values of which one is a tile, with the shape that they all stretch to.
#[track_caller]
pub(crate) fn broadcast<A: AsMut<[Value]>>(mut values: A) -> (A, Shape) {
    let shape = stretch_all(values.as_mut());
    (values, shape.unwrap_or([1, 1].into()))
}

/// A scalar or a tile, repeated to fill `shape`.
#[track_caller]
pub(super) fn stretched(value: Value, shape: Shape) -> Value {
    match Shape::of(value) {
        None => Op::trusted(Opcode::Splat).operand(value).result(shape.ty(value.ty().as_str())),
        Some((own, _)) if own == shape => value,
        Some((_, element)) => Op::trusted(Opcode::Broadcast).operand(value).result(shape.ty(&element)),
    }
}

/// Whether a condition holds, in every element that is not masked if it is lifted.
#[track_caller]
pub(crate) fn holds_throughout(condition: Val<bool>) -> Val<bool> {
    if Shape::of(condition.value).is_none() {
        return condition;
    }
    Tile::of(condition).reduce(Reduction::And, 1).reduce(Reduction::And, 0).to_scalar()
}
