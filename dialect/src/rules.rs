//! How the types and the attributes of each op must fit together.

use mosaic_abi::DType;
use mosaic_abi::fault::MAX_VALUES;

use crate::{AttributeValue, Instance, Scope, TileType, Type};

type Check = Result<(), String>;

fn require(holds: bool, complaint: impl FnOnce() -> String) -> Check {
    if holds { Ok(()) } else { Err(complaint()) }
}

/// The op's first tile and its last, which is its result if it has one.
fn ends(op: &Instance) -> [TileType; 2] {
    let tiles = op.tiles();
    [tiles[0], tiles[tiles.len() - 1]]
}

fn gives(op: &Instance, expected: TileType) -> Check {
    let [first, last] = ends(op);
    let scopes = if expected.scope == last.scope {
        String::new()
    } else {
        format!(" over a {}, not a {}", expected.scope, last.scope)
    };
    require(last == expected, || format!("of {first} gives {expected}{scopes}, and its result is {last}"))
}

fn shaped(op: &Instance, shape: [usize; 2]) -> Check {
    gives(op, TileType { shape, ..ends(op)[0] })
}

/// The op's first scalar has the type of its first tile's elements.
fn holds_scalar(op: &Instance) -> Check {
    let (element, scalar) = (
        ends(op)[0].element.mlir_name(),
        op.types().find_map(|ty| if let Type::Scalar(name) = ty { Some(name) } else { None }),
    );
    scalar.map_or(Ok(()), |scalar| {
        require(scalar == element, || format!("has a tile of {element} and is given {scalar}"))
    })
}

fn fits_kind(op: &Instance) -> Check {
    let Some(AttributeValue::Text(kind)) = op.attribute("kind").or_else(|| op.attribute("reduce")) else {
        return Ok(());
    };
    let (element, is_for_any) = (ends(op)[0].element, ["add", "mul", "min", "max", "swap"].contains(&kind.as_str()));
    let fits = (is_for_any || element.is_float() == kind.ends_with('f')) && !is_fp8(element);
    require(fits, || format!("cannot use \"{kind}\" on {}", element.mlir_name()))
}

fn is_fp8(element: DType) -> bool {
    element.is_float() && element.bits() == 8
}

fn is_integer(element: DType) -> bool {
    !element.is_float() && element.bits() > 1
}

/// The memref's element, its rank and its spelling, and how many operands after it are indices or tiles.
fn memref(op: &Instance) -> (&str, usize, &str, usize) {
    let mut rest = op.operands.iter().skip_while(|(ty, _)| !matches!(ty, Type::Memref { .. }));
    let Some((Type::Memref { element, rank }, spelling)) = rest.next() else { return Default::default() };
    let picks = |ty: &Type| matches!(ty, Type::Tile(tile) if tile.element != DType::Bool);
    (element, *rank, spelling, rest.filter(|(ty, name)| name == "index" || picks(ty)).count())
}

fn holds_elements(op: &Instance, tile: TileType) -> Check {
    let (own, element) = (tile.element.mlir_name(), memref(op).0);
    require(element == own, || format!("has a tile of {own} and a memref of {element}; cast the tile"))
}

pub(crate) fn indexed(op: &Instance) -> Check {
    let (_, rank, spelling, indices) = memref(op);
    require(indices == rank, || format!("needs an index for each of the {rank} axes of {spelling}, and has {indices}"))
}

/// A tile, and the place in a memref that it is moved to or from.
pub(crate) fn window(op: &Instance) -> Check {
    window_of(op, ends(op)[0])
}

fn window_of(op: &Instance, tile: TileType) -> Check {
    fits_kind(op).and_then(|()| indexed(op)).and_then(|()| holds_elements(op, tile))?;
    require(memref(op).1 > 1 || tile.shape[0] == 1, || {
        format!("on a memref with one axis needs a tile with one row, not {tile}")
    })
}

pub(crate) fn same_type(op: &Instance) -> Check {
    gives(op, ends(op)[0])
}

pub(crate) fn same_elements(op: &Instance) -> Check {
    let [first, last] = ends(op);
    require(TileType { scope: last.scope, ..first } == last, || {
        format!("needs tiles of one shape and type, not {first} and {last}")
    })
}

pub(crate) fn splat(op: &Instance) -> Check {
    holds_scalar(op)
}

pub(crate) fn iota(op: &Instance) -> Check {
    let element = ends(op)[0].element;
    require(is_integer(element), || format!("gives integers, not {}", element.mlir_name()))
}

pub(crate) fn broadcast(op: &Instance) -> Check {
    let [from, to] = ends(op).map(|tile| tile.shape);
    shaped(op, [0, 1].map(|axis| if from[axis] == 1 { to[axis] } else { from[axis] }))
}

pub(crate) fn reduce(op: &Instance) -> Check {
    let is_reduced = |axis: usize| op.attribute("axis") == Some(&AttributeValue::Int(axis as i64));
    fits_kind(op).and(shaped(op, [0, 1].map(|axis| if is_reduced(axis) { 1 } else { ends(op)[0].shape[axis] })))
}

pub(crate) fn scan(op: &Instance) -> Check {
    fits_kind(op).and(same_type(op))
}

fn axis_of(op: &Instance) -> usize {
    usize::from(op.attribute("axis") != Some(&AttributeValue::Int(0)))
}

/// `tile` with this size along the op's axis.
fn with_size(op: &Instance, mut tile: TileType, size: usize) -> TileType {
    tile.shape[axis_of(op)] = size;
    tile
}

fn are_alike(tiles: &[TileType]) -> Check {
    let first = *tiles.first().ok_or("needs at least one tile")?;
    let other = tiles.iter().find(|tile| (tile.shape, tile.scope) != (first.shape, first.scope));
    other.map_or(Ok(()), |other| Err(format!("needs tiles of one shape and scope, not {first} and {other}")))
}

/// The op has a result for each operand, whose type `change` gives.
fn maps_each(op: &Instance, change: impl Fn(TileType) -> TileType) -> Check {
    let tiles = op.tiles();
    let (operands, results) = tiles.split_at(op.operands.len());
    are_alike(operands)?;
    require(operands.len() == results.len(), || format!("gives a result for each of its {} tiles", operands.len()))?;
    operands.iter().zip(results).try_for_each(|(&tile, &result)| {
        require(result == change(tile), || format!("of {tile} gives {}, and its result is {result}", change(tile)))
    })
}

pub(crate) fn reduce_with(op: &Instance) -> Check {
    maps_each(op, |tile| with_size(op, tile, 1))
}

pub(crate) fn scan_with(op: &Instance) -> Check {
    maps_each(op, |tile| tile)
}

pub(crate) fn sort(op: &Instance) -> Check {
    let &[tile, sorted, indices] = &op.tiles()[..] else { return Err("gives the elements and their indices".into()) };
    let expected = with_size(op, tile, sorted.shape[axis_of(op)].min(tile.shape[axis_of(op)]));
    let positions = TileType { element: DType::I32, ..expected };
    require([sorted, indices] == [expected, positions], || {
        format!("of {tile} gives {expected} and {positions}, and its results are {sorted} and {indices}")
    })
}

pub(crate) fn histogram(op: &Instance) -> Check {
    let [tile, counts] = ends(op);
    require(is_integer(tile.element), || format!("counts integers, not {}", tile.element.mlir_name()))?;
    gives(op, TileType { shape: [1, counts.shape[1]], element: DType::I32, ..tile })
}

pub(crate) fn take(op: &Instance) -> Check {
    let &[tile, indices, _] = &op.tiles()[..] else { return Ok(()) };
    let expected = with_size(op, tile, indices.shape[axis_of(op)]);
    require(is_integer(indices.element) && indices == TileType { element: indices.element, ..expected }, || {
        format!("needs integers with the scope of {tile} and its size across the axis, and has {indices}")
    })?;
    gives(op, expected)
}

pub(crate) fn reshape(op: &Instance) -> Check {
    let [from, to] = ends(op);
    let [count, new_count] = [from, to].map(|tile| tile.shape[0] * tile.shape[1]);
    require(count == new_count, || format!("cannot make {to} of the {count} elements of {from}"))?;
    shaped(op, to.shape)
}

pub(crate) fn concat(op: &Instance) -> Check {
    let (&[left, right, _], axis) = (&op.tiles()[..], axis_of(op)) else { return Ok(()) };
    require(right == with_size(op, left, right.shape[axis]), || {
        format!("needs tiles that differ only along axis {axis}, not {left} and {right}")
    })?;
    gives(op, with_size(op, left, left.shape[axis] + right.shape[axis]))
}

pub(crate) fn assert_all(op: &Instance) -> Check {
    let tiles = op.tiles();
    let fits = tiles[0].element == DType::Bool && tiles[1..].iter().all(|tile| tile.element == DType::I64);
    require(fits && tiles.len() <= 1 + MAX_VALUES, || format!("takes a tile of i1, and up to {MAX_VALUES} of i64"))?;
    are_alike(&tiles)
}

pub(crate) fn print(op: &Instance) -> Check {
    let fits = op.tiles().iter().all(|tile| matches!(tile.element, DType::I32 | DType::I64 | DType::F64));
    require(fits, || "takes tiles of i32, i64 or f64; extend the others".into()).and(are_alike(&op.tiles()))
}

pub(crate) fn slice(op: &Instance) -> Check {
    let ([whole, part], Some(AttributeValue::Ints(offsets))) = (ends(op), op.attribute("offsets")) else {
        return Ok(());
    };
    let is_inside = (0..2).all(|axis| (offsets[axis] as usize).saturating_add(part.shape[axis]) <= whole.shape[axis]);
    require(is_inside, || format!("of {part} at {offsets:?} does not lie inside {whole}")).and(shaped(op, part.shape))
}

pub(crate) fn transpose(op: &Instance) -> Check {
    let [rows, columns] = ends(op)[0].shape;
    shaped(op, [columns, rows])
}

pub(crate) fn gather(op: &Instance) -> Check {
    let [own, all] = ends(op);
    let is_column = own.scope == Scope::Warp && own.shape[1] == 1 && own.element.bits() >= 32;
    require(is_column, || format!("takes one column of 32- or 64-bit numbers over a warp, not {own}"))?;
    shaped(op, [own.shape[0], all.shape[1]])
}

pub(crate) fn unpack_int4(op: &Instance) -> Check {
    let [words, halves] = ends(op);
    let ([rows, columns], element) = (words.shape, halves.element);
    require(words.element == DType::I32 && columns % 4 == 0, || {
        format!("takes a multiple of 4 columns of `i32`, not {words}")
    })?;
    require(matches!(element, DType::F16 | DType::BF16), || {
        format!("gives `f16` or `bf16`, not {}", element.mlir_name())
    })?;
    gives(op, TileType { shape: [rows, columns.saturating_mul(8)], element, ..words })
}

pub(crate) fn to_scalar(op: &Instance) -> Check {
    let tile = ends(op)[0];
    holds_scalar(op)
        .and(require(tile.shape == [1, 1], || format!("takes a 1x1 tile, not {tile}; reduce or slice it first")))
}

pub(crate) fn load(op: &Instance) -> Check {
    holds_scalar(op).and_then(|()| window(op))
}

pub(crate) fn load_int4(op: &Instance) -> Check {
    let tile = ends(op)[0];
    require(tile.element == DType::I8 && tile.shape[1].is_multiple_of(2), || {
        format!("gives an even number of `i8` columns, not {tile}")
    })?;
    window(op)
}

pub(crate) fn load_elements(op: &Instance) -> Check {
    positioned(op, ends(op)[1], 0)
}

pub(crate) fn store_elements(op: &Instance) -> Check {
    positioned(op, ends(op)[0], 1)
}

/// The op's tile operands from `first` on are the positions of `tile`.
fn positioned(op: &Instance, tile: TileType, first: usize) -> Check {
    op.tiles()[first..op.tiles().len() - op.results.len()].iter().try_for_each(|&positions| {
        let fits = is_integer(positions.element) && TileType { element: tile.element, ..positions } == tile;
        require(fits, || format!("needs tiles of integers with the shape and the scope of {tile}, and has {positions}"))
    })?;
    indexed(op).and_then(|()| holds_elements(op, tile))
}

fn predicated(tile: TileType, predicate: TileType) -> Check {
    require(predicate == TileType { element: DType::Bool, ..tile }, || {
        format!("needs a tile of i1 with the shape and the scope of {tile}, and has {predicate}")
    })
}

pub(crate) fn only_where(op: &Instance) -> Check {
    predicated(op.tiles()[0], op.tiles()[1]).and(same_type(op))
}

pub(crate) fn load_if(op: &Instance) -> Check {
    let ([predicate, tile], (_, fill)) = (ends(op), &op.operands[1]);
    require(fill == tile.element.mlir_name(), || format!("gives {tile}, and its fill is {fill}"))?;
    predicated(tile, predicate).and_then(|()| window_of(op, tile))
}

pub(crate) fn store_if(op: &Instance) -> Check {
    let [tile, predicate] = ends(op);
    predicated(tile, predicate).and_then(|()| window(op))
}

fn picked(op: &Instance, tile: TileType, rows: TileType) -> Check {
    let (_, rank, spelling, indices) = memref(op);
    let fits = is_integer(rows.element) && rows.shape == [tile.shape[0], 1] && rows.scope == tile.scope;
    require(fits, || format!("needs one column of integers with the rows and the scope of {tile}, and has {rows}"))?;
    require(rank > 1, || format!("needs a memref with at least two axes, not {spelling}"))?;
    require(indices == rank, || {
        format!("needs an index for each axis of {spelling} but the rows', and has {}", indices - 1)
    })?;
    holds_elements(op, tile)
}

pub(crate) fn load_rows(op: &Instance) -> Check {
    picked(op, ends(op)[1], ends(op)[0])
}

pub(crate) fn copy_rows(op: &Instance) -> Check {
    let [tile, rows] = ends(op);
    require((tile.shape[1] * tile.element.bits()).is_multiple_of(128), || {
        format!("needs rows of a multiple of 16 bytes, and has {tile}")
    })?;
    picked(op, TileType { scope: rows.scope, ..tile }, rows)
}

pub(crate) fn load_staged(op: &Instance) -> Check {
    let (tile, shared) = (op.tiles()[0], op.tiles()[1]);
    require(TileType { scope: tile.scope, ..shared } == tile, || {
        format!("needs tiles of one shape and type, not {tile} and {shared}")
    })?;
    same_type(op)
}

pub(crate) fn store_rows(op: &Instance) -> Check {
    picked(op, ends(op)[0], ends(op)[1])
}

fn has_atomics(op: &Instance) -> Check {
    let element = ends(op)[0].element;
    require(element.bits() >= if element.is_float() { 16 } else { 32 }, || {
        format!("has no instruction for {}; use a float, or an integer of 32 or 64 bits", element.mlir_name())
    })?;
    fits_kind(op)
}

pub(crate) fn atomic(op: &Instance) -> Check {
    has_atomics(op).and_then(|()| window(op))
}

pub(crate) fn atomic_rows(op: &Instance) -> Check {
    has_atomics(op).and_then(|()| store_rows(op))
}

pub(crate) fn atomic_elements(op: &Instance) -> Check {
    has_atomics(op).and_then(|()| store_elements(op)).and_then(|()| same_type(op))
}

pub(crate) fn shared_alloc(op: &Instance) -> Check {
    let (tile, Some(&AttributeValue::Int(span))) = (ends(op)[0], op.attribute("swizzle")) else { return Ok(()) };
    require([0, 32, 64, 128].contains(&span), || format!("takes a swizzle of 0, 32, 64 or 128 bytes, not {span}"))?;
    let (rows, bytes) = (tile.shape[0], tile.shape[1] * tile.element.size());
    require(span == 0 || tile.takes_swizzle(span as usize), || {
        format!(
            "with a swizzle of {span} needs rows of a multiple of {span} bytes, in a multiple of 8; {tile} has {rows} rows of {bytes}"
        )
    })
}

pub(crate) fn shared_stage(op: &Instance) -> Check {
    let all = ends(op)[0];
    require(all.stages.is_some(), || format!("takes several stages, and {all} is one"))?;
    gives(op, TileType { stages: None, ..all })
}

pub(crate) fn shared_slice(op: &Instance) -> Check {
    let [whole, part] = ends(op);
    require((0..2).all(|axis| whole.shape[axis] % part.shape[axis] == 0), || {
        format!("cannot cut {whole} into parts of {part}")
    })?;
    shaped(op, part.shape)
}

pub(crate) fn mma(op: &Instance) -> Check {
    let &[a, b, accumulator, result] = &op.tiles()[..] else { return Ok(()) };
    let transposed = ["transpose_a", "transpose_b"].map(|flag| op.attribute(flag).is_some());
    let [_, n, k] = product_shape(op, [a, b, accumulator], transposed)?;
    multiplies([a, b, accumulator, result], [n, k], op.attribute("tf32").is_some())
}

/// M, N and K, if the operands agree on them. Each block of a pair has half of B.
fn product_shape(
    op: &Instance,
    [a, b, accumulator]: [TileType; 3],
    transposed: [bool; 2],
) -> Result<[usize; 3], String> {
    let oriented =
        |tile: TileType, side: usize| if transposed[side] { [tile.shape[1], tile.shape[0]] } else { tile.shape };
    let ([m, k], [b_k, own]) = (oriented(a, 0), oriented(b, 1));
    let n = own << usize::from(op.attribute("pair").is_some());
    if matches!(op.operands[0].0, Type::Tile(_)) {
        require(!transposed[0], || "takes `transpose_a` only for a shared A; transpose the tile itself".into())?;
        require(a.scope == accumulator.scope, || {
            format!("has A over a {} and its accumulator over a {}", a.scope, accumulator.scope)
        })?;
    }
    let hint = if op.operands.len() == 3 { "check `transpose_a` and `transpose_b`" } else { "B is stored as N×K" };
    require(k == b_k && accumulator.shape == [m, n], || {
        format!("cannot add {m}x{k} times {b_k}x{n} to {accumulator}; {hint}")
    })?;
    Ok([m, n, k])
}

pub(crate) fn mma_scaled(op: &Instance) -> Check {
    let &[a, b, accumulator, of_a, of_b, result] = &op.tiles()[..] else { return Ok(()) };
    let ([m, n, bytes], is_fp4) =
        (product_shape(op, [a, b, accumulator], [false, true])?, op.attribute("fp4").is_some());
    let is_narrow = |tile: TileType| if is_fp4 { tile.element == DType::I8 } else { is_fp8(tile.element) };
    require(is_narrow(a) && is_narrow(b), || format!("takes fp8, or with `fp4` pairs in an i8, and has {a} and {b}"))?;
    let [a, b] = [a, b].map(|tile| TileType { element: DType::F8E4M3, ..tile });
    multiplies([a, b, accumulator, result], [n, bytes], false)?;
    let block = match (of_a.element, of_b.element) {
        (DType::I8, DType::I8) => 32,
        (DType::F8E4M3, DType::F8E4M3) if is_fp4 => 16,
        _ => return Err(format!("takes scales of i8, or with `fp4` of f8E4M3FN, and has {of_a} and {of_b}")),
    };
    let count = (bytes << usize::from(is_fp4)) / block;
    require([of_a.shape, of_b.shape] == [[m, count], [n, count]], || {
        format!("needs {m}x{count} and {n}x{count} scales, one for each {block} elements, and has {of_a} and {of_b}")
    })
}

pub(crate) fn dot(op: &Instance) -> Check {
    let &[a, b, accumulator, result] = &op.tiles()[..] else { return Ok(()) };
    let ([m, k], [b_k, n]) = (a.shape, b.shape);
    require(k == b_k && accumulator.shape == [m, n], || {
        format!("cannot add {m}x{k} times {b_k}x{n} to {accumulator}")
    })?;
    require(a.scope == accumulator.scope && b.scope == a.scope, || "needs three tiles of one scope".into())?;
    require(m % 16 == 0 || m % 8 == 0 && n % 16 == 0, || {
        format!("has no instruction for M = {m} and N = {n}: both are multiples of 8, and one of 16; pad the tiles")
    })?;
    multiplies([a, b, accumulator, result], [n, k], op.attribute("precision").is_some())
}

fn multiplies([a, b, accumulator, result]: [TileType; 4], [n, k]: [usize; 2], is_tf32: bool) -> Check {
    let elements = [a, b, accumulator].map(|tile| tile.element);
    let fits = match elements {
        [DType::I8, DType::I8, DType::I32] | [DType::F64, DType::F64, DType::F64] => true,
        [a @ (DType::F16 | DType::BF16 | DType::F32), b, DType::F32] => a == b,
        [a, b, sum] => sum == DType::F32 && is_fp8(a) && is_fp8(b),
    };
    let [left, right, sum] = elements.map(DType::mlir_name);
    require(fits, || {
        format!(
            "has no instruction for {left} times {right} into {sum}; use f16, bf16, f32 or fp8 into f32, f64 into f64, or i8 into i32"
        )
    })?;
    require(a.element == DType::F32 || !is_tf32, || format!("takes `tf32` only for f32, not {left}"))?;
    let step = 256 / a.element.bits();
    require(n % 8 == 0 && k % step == 0, || {
        format!("has no instruction for N = {n} and K = {k}: N must be a multiple of 8, and K of {step}; pad the tiles")
    })?;
    require(result == accumulator, || format!("gives its accumulator's type, {accumulator}"))
}

pub(crate) fn mma_wait(op: &Instance) -> Check {
    require(op.operands.len() == op.results.len(), || "has a result just when it has an accumulator".into())?;
    if op.operands.is_empty() { Ok(()) } else { same_type(op) }
}

pub(crate) fn barrier_arrive(op: &Instance) -> Check {
    require(op.operands.len() == 2 || op.attribute("cluster").is_none(), || {
        "takes a rank or `cluster`, not both".into()
    })
}
