//! Ops that work on each element by itself, and the tiles that are computed afresh for each use.

use std::collections::{HashMap, HashSet};

use mosaic_dialect::Opcode;
use mosaic_layout::Layout;

use super::Lowerer;
use super::tile::{Tile, pack, register_type, to_register, unpack};
use crate::Result;
use crate::ir::{Builder, Op, Type, Value};
use crate::tiles::{int_attr, tile_type};

fn is_fp8(value: Value) -> bool {
    value.ty().element().float_width() == Some(8)
}

/// The results of an `arith` or `math` op. `operands` has `None` for each scalar.
pub(super) fn apply(b: Builder<'_>, op: Op, layout: &Layout, operands: &[Option<Tile>]) -> Result<Vec<Tile>> {
    let finish = |registers: Vec<Value>| Tile::new(layout, registers);
    let (result, count) = (op.result(0), layout.registers().len());
    let source = || operands[0].as_ref().map_or(&[][..], |tile| &tile.registers);
    match op.name() {
        "arith.constant" => return Ok(vec![finish(vec![constant(b, op)?; count])]),
        "arith.select" | "ub.poison" => {}
        "arith.mulf" if op.has_attr("mosaic.mostly_one") && !is_fp8(result) => {
            let factors = operands[1].as_ref().map_or(&[][..], |tile| &tile.registers);
            return Ok(vec![finish(rescale(b, source(), factors))]);
        }
        "arith.bitcast" if is_fp8(result) || is_fp8(op.operand(0)) => return Ok(vec![finish(source().to_vec())]),
        "arith.truncf" if is_fp8(result) && int_attr(op, "roundingmode") != 0 => {
            return Err(op.unsupported("a cast to fp8 rounds to the nearest, and takes no other mode"));
        }
        "arith.truncf" if is_fp8(result) => return Ok(vec![finish(to_fp8(b, source(), result.ty().element()))]),
        "arith.extf" if is_fp8(op.operand(0)) => {
            return Ok(vec![finish(from_fp8(b, source(), op.operand(0).ty().element(), result.ty().element()))]);
        }
        "arith.extf" if widens_bf16_pairs(b, op, layout) => {
            return Ok(vec![finish(in_pairs(source(), |pair| widen_bf16(b, pair)))]);
        }
        name if op.operands().into_iter().chain(op.results()).any(is_fp8) => {
            return Err(op
                .unsupported(format!("`{name}` does not work on fp8"))
                .with_help("cast the tile to f16 or f32 first"));
        }
        _ if works_on_pairs(op, layout) => {
            let pair = |first: usize| {
                let vector = |tile: &Tile| b.vector(&tile.registers[first..first + 2]);
                let both = b.like(
                    op,
                    &operands.iter().flatten().map(vector).collect::<Vec<_>>(),
                    &[b.cx.vector_type(result.ty().element(), 2)],
                );
                [0, 1].map(|lane| b.lane(both.result(0), lane))
            };
            return Ok(vec![finish((0..count).step_by(2).flat_map(pair).collect())]);
        }
        _ => {}
    }
    let scalar = |register: usize| {
        let copy = op.duplicate();
        b.insert(copy);
        for (at, tile) in operands.iter().enumerate() {
            tile.iter().for_each(|tile| copy.set_operand(at, tile.registers[register]));
        }
        copy.results().into_iter().for_each(|result| result.set_type(register_type(b.cx, result.ty().element())));
        copy
    };
    let scalars: Vec<Op> = (0..count).map(scalar).collect();
    Ok((0..op.results().len()).map(|at| finish(scalars.iter().map(|op| op.result(at)).collect())).collect())
}

/// The products, behind a branch that a warp takes only if one of its factors is not one.
fn rescale(b: Builder<'_>, values: &[Value], factors: &[Value]) -> Vec<Value> {
    let (ty, truth, mut seen) = (values[0].ty(), b.cx.ty("i1"), HashSet::new());
    let one = b.op("arith.constant").attr("value", b.cx.float_attr(ty, 1.0)).value(ty);
    let differs = factors.iter().filter(|&&factor| seen.insert(factor)).fold(b.int("i1", 0), |any, &factor| {
        let unordered_or_unequal = b.op("arith.cmpf").operands(&[factor, one]).attr_text("predicate", "13 : i64");
        b.binary("llvm.or", any, unordered_or_unequal.value(truth))
    });
    let vote = b.op("nvvm.vote.sync").operands(&[b.i32(-1), differs]).attr_text("kind", "#nvvm<vote_sync_kind any>");
    let products = |b: Builder<'_>| values.iter().zip(factors).map(|(&x, &by)| b.binary("arith.mulf", x, by)).collect();
    b.choose(vote.value(truth), &vec![ty; values.len()], products, |_| values.to_vec())
}

fn constant(b: Builder<'_>, op: Op) -> Result<Value> {
    let refusal = || {
        op.unsupported("a constant tile must repeat one value")
            .with_help(format!("build it from `{}`, or load it", Opcode::Iota))
    };
    let value = op.attr("value").and_then(|value| value.splat()).ok_or_else(refusal)?;
    Ok(to_register(b, b.op("arith.constant").attr("value", value).value(op.result(0).ty().element())))
}

fn cast_float(b: Builder<'_>, value: Value, to: Type) -> Value {
    match (value.ty().float_width(), to.float_width()) {
        _ if value.ty() == to => value,
        (Some(16), Some(16)) => cast_float(b, cast_float(b, value, b.cx.ty("f32")), to),
        (from, width) => b.value(if from < width { "llvm.fpext" } else { "llvm.fptrunc" }, &[value], to),
    }
}

/// The hardware converts two at a time. An odd one out is paired with itself.
fn in_pairs(values: &[Value], convert: impl Fn([Value; 2]) -> Vec<Value>) -> Vec<Value> {
    values.chunks(2).flat_map(|pair| convert([pair[0], pair[pair.len() - 1]])).take(values.len()).collect()
}

/// Whether one instruction gives two neighbours of the 16-bit result. That halves the work of LLVM and the assembler too.
fn works_on_pairs(op: Op, layout: &Layout) -> bool {
    let width = |value: Value| value.ty().element().float_width();
    let has_instruction = match op.name() {
        "arith.truncf" => width(op.operand(0)) == Some(32) && !op.has_attr("roundingmode"),
        name => ["arith.addf", "arith.subf", "arith.mulf"].contains(&name),
    };
    has_instruction && width(op.result(0)) == Some(16) && layout.run(2) == 2
}

fn widens_bf16_pairs(b: Builder<'_>, op: Op, layout: &Layout) -> bool {
    [op.operand(0), op.result(0)].map(|value| value.ty().element()) == ["bf16", "f32"].map(|name| b.cx.ty(name))
        && layout.run(2) == 2
}

/// Neighbours share a register, and `cvt` would take two instructions for the upper one.
fn widen_bf16(b: Builder<'_>, pair: [Value; 2]) -> Vec<Value> {
    let word = pack(b, &pair);
    let halves = [b.binary("llvm.shl", word, b.i32(16)), b.binary("llvm.and", word, b.i32(-1 << 16))];
    halves.map(|bits| b.bitcast(bits, b.cx.ty("f32"))).to_vec()
}

/// An `f32` that rounds to a narrower type as `value` does. An `f64` that none equals becomes its odd neighbour.
fn to_single(b: Builder<'_>, value: Value) -> Value {
    let (single, word) = (cast_float(b, value, b.cx.ty("f32")), b.cx.ty("i32"));
    if value.ty().float_width() != Some(64) {
        return single;
    }
    let [exact, rounded] = [value, cast_float(b, single, value.ty())].map(|it| b.value("math.absf", &[it], value.ty()));
    let [is_above, differs] = ["2 : i64", "6 : i64"].map(|ordered_test| {
        let test = b.op("arith.cmpf").operands(&[rounded, exact]).attr_text("predicate", ordered_test);
        b.resize(test.value(b.cx.ty("i1")), word, "llvm.zext")
    });
    b.bitcast(b.binary("llvm.or", b.binary("llvm.sub", b.bitcast(single, word), is_above), differs), single.ty())
}

fn to_fp8(b: Builder<'_>, values: &[Value], kind: Type) -> Vec<Value> {
    in_pairs(values, |pair| {
        let [low, high] = pair.map(|value| to_single(b, value));
        let convert = b.op("nvvm.convert.f32x2.to.f8x2").operands(&[high, low]).attr("dstTy", b.cx.type_attr(kind));
        let convert = convert.attr_text("rnd", "#nvvm.fp_rnd_mode<rn>").attr_text("sat", "#nvvm.sat_mode<satfinite>");
        unpack(b, convert.value(b.cx.ty("i16")), b.cx.ty("i8"), 2)
    })
}

pub(super) fn from_fp8(b: Builder<'_>, values: &[Value], kind: Type, to: Type) -> Vec<Value> {
    in_pairs(values, |pair| {
        let bytes = b.bitcast(pack(b, &pair), b.cx.ty("vector<2xi8>"));
        let convert = b.op("nvvm.convert.f8x2.to.f16x2").operands(&[bytes]).attr("srcType", b.cx.type_attr(kind));
        let halves = convert.value(b.cx.ty("vector<2xf16>"));
        (0..2).map(|lane| cast_float(b, b.lane(halves, lane), to)).collect()
    })
}

impl Lowerer<'_, '_> {
    /// Makes a signed comparison of an iota, the usual mask, one of constants with `limit - origin`. LLVM would keep the
    /// iota's values outside a loop, in a register each.
    pub(super) fn shift_comparison(&self, b: Builder<'_>, op: Op, operands: &mut [Option<Tile>]) {
        let source = |op: Op| if op.is(Opcode::Broadcast) { op.operand(0).definer() } else { Some(op) };
        let varies = |iota: &Op| iota.is(Opcode::Iota) && tile_type(iota.result(0)).shape[int_attr(*iota, "axis")] > 1;
        let iota = || op.operand(0).definer().and_then(source).filter(varies);
        let is_signed = op.name() == "arith.cmpi" && int_attr(op, "predicate") <= 5;
        let (Some(iota), [Some(indices), Some(limits)]) = (is_signed.then(iota).flatten(), operands) else { return };
        let (axis, ty) = (int_attr(iota, "axis"), tile_type(op.operand(0)).element);
        if ty.int_width() < Some(32) {
            return;
        }
        let (origin, mut shifted) = (indices.registers[0], HashMap::new());
        *indices = Tile::build(&indices.layout, |at| b.int_like(ty, at[axis] as i64));
        for limit in &mut limits.registers {
            // All negative limits compare alike, and the least would overflow.
            let shift = || b.binary("llvm.sub", b.binary("arith.maxsi", *limit, b.int_like(ty, -1)), origin);
            *limit = *shifted.entry(*limit).or_insert_with(shift);
        }
    }

    /// Computes a tile that depends on no other's data, in any layout. `done` has what this use has computed so far.
    pub(super) fn recompute(
        &self,
        b: Builder<'_>,
        value: Value,
        layout: &Layout,
        done: &mut HashMap<(Value, Layout), Tile>,
    ) -> Result<Tile> {
        if let Some(tile) = done.get(&(value, layout.clone())) {
            return Ok(tile.clone());
        }
        let op = value.definer().expect("only results are recomputed");
        let tile = match op.opcode() {
            Some(Opcode::Splat) => Tile::new(layout, vec![to_register(b, op.operand(0)); layout.registers().len()]),
            Some(Opcode::Iota) => {
                let axis = int_attr(op, "axis");
                let first = b.resize(self.origin(b, layout)[axis], tile_type(value).element, "llvm.zext");
                Tile::build(layout, |at| b.add(first, at[axis]))
            }
            Some(Opcode::Broadcast) => self
                .recompute(b, op.operand(0), &layout.resized(tile_type(op.operand(0)).shape), done)?
                .broadcast(b, layout),
            Some(Opcode::Transpose) => self.recompute(b, op.operand(0), &layout.transposed(), done)?.transposed(),
            _ => {
                let operand = |operand: Value| {
                    operand.ty().is_tensor().then(|| self.recompute(b, operand, layout, done)).transpose()
                };
                let mut operands = op.operands().into_iter().map(operand).collect::<Result<Vec<_>>>()?;
                self.shift_comparison(b, op, &mut operands);
                apply(b, op, layout, &operands)?
                    .swap_remove(op.results().iter().position(|&result| result == value).unwrap_or(0))
            }
        };
        Ok(done.entry((value, layout.clone())).or_insert(tile).clone())
    }
}
