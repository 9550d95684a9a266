//! Rounds awkward sizes of tiles up.
//!
//! Threads share out only the powers of two in a size, so each would hold all 577 elements of a row that wide. As 640 it is
//! five for each of 128 threads. Loads, stores and reductions keep to the real size.

use std::collections::{HashMap, HashSet};

use mosaic_dialect::Opcode;
use mosaic_layout::core;

use super::infer::slice_of;
use super::{Launch, tile_type};
use crate::dialect::TileType;
use crate::ir::{Attr, Cx, Op, Value};

/// The greatest odd factor that a size keeps. Rounding to it adds less than an eighth.
const MOST_REPEATS: usize = 15;

/// A slice along one axis.
struct Part {
    size: usize,
    offset: usize,
    whole: usize,
}

fn rounded(size: usize) -> usize {
    size.next_multiple_of((size.next_power_of_two() / (MOST_REPEATS + 1)).max(1))
}

/// The new value of each size that changes. A tile grows to hold its parts, or else they stay as they are.
fn grow(awkward: &HashSet<usize>, mut fixed: HashSet<usize>, mut parts: Vec<Part>) -> HashMap<usize, usize> {
    parts.sort_by_key(|part| part.size);
    'attempt: loop {
        let mut grown: HashMap<usize, usize> = awkward.difference(&fixed).map(|&size| (size, rounded(size))).collect();
        for &Part { size, offset, whole } in &parts {
            let [new_size, new_whole] = [size, whole].map(|size| grown.get(&size).copied().unwrap_or(size));
            if offset + new_size <= new_whole {
                continue;
            }
            if fixed.contains(&whole) {
                fixed.insert(size);
                continue 'attempt;
            }
            grown.insert(whole, rounded(offset + new_size));
        }
        return grown;
    }
}

/// Gives the real shapes of the register tiles that it has changed.
pub(super) fn run(cx: &Cx, kernel: Op, launch: &Launch) -> HashMap<Value, [usize; 2]> {
    let ops = kernel.walk();
    let type_of = |value: Value| TileType::of(value.ty()).or_else(|| TileType::of_shared(cx, value.ty()));
    let registers = ops.iter().flat_map(|op| op.defined_values()).filter_map(|value| TileType::of(value.ty()));
    let idles = |ty: &TileType| {
        core(ty.shape[0]) * core(ty.shape[1]) * ty.element_bytes() < 4 * 32 * ty.scope.warps(launch.warps)
    };
    let awkward: HashSet<usize> =
        registers.filter(idles).flat_map(|ty| ty.shape).filter(|&size| size / core(size) > MOST_REPEATS).collect();
    if awkward.is_empty() {
        return HashMap::new();
    }
    let (mut fixed, mut parts) = (HashSet::from([1]), Vec::new());
    for &op in &ops {
        let sizes = op.operands().into_iter().chain(op.results()).filter_map(type_of).flat_map(|ty| ty.shape);
        match op.opcode() {
            Some(Opcode::Slice) => {
                let ((offsets, part), whole) = (slice_of(op), tile_type(op.operand(0)).shape);
                let cut = (0..2).filter(|&axis| part[axis] != whole[axis]);
                parts.extend(cut.map(|axis| Part { size: part[axis], offset: offsets[axis], whole: whole[axis] }));
            }
            Some(Opcode::Convert)
                if op
                    .attr("layout")
                    .and_then(Attr::string)
                    .is_some_and(|it| ["rows", "columns", "elements"].contains(&it.as_str())) => {}
            Some(
                Opcode::Convert
                | Opcode::Concat
                | Opcode::CopyRows
                | Opcode::Gather
                | Opcode::LoadInt4
                | Opcode::Mma
                | Opcode::MmaScaled
                | Opcode::Reshape
                | Opcode::SharedSlice
                | Opcode::TmaLoad
                | Opcode::TmaStore
                | Opcode::UnpackInt4,
            ) => fixed.extend(sizes),
            _ => {}
        }
    }
    let grown = grow(&awkward, fixed, parts);
    let padded = |size: usize| grown.get(&size).copied().unwrap_or(size);
    let mut real = HashMap::new();
    for (value, ty) in ops.iter().flat_map(|op| op.defined_values()).filter_map(|value| Some((value, type_of(value)?)))
    {
        let [[rows, columns], [more_rows, more_columns]] = [ty.shape, ty.shape.map(padded)];
        if [rows, columns] != [more_rows, more_columns] {
            let [old, new] =
                [format!("{rows}x{columns}x{}", ty.element), format!("{more_rows}x{more_columns}x{}", ty.element)];
            value.set_type(cx.ty(&value.ty().to_string().replacen(&old, &new, 1)));
            real.insert(value, ty.shape);
        }
    }
    real
}
