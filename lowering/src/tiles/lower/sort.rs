//! `mosaic.sort`, by a bitonic network.
//!
//! Each element becomes an unsigned word: its key above its index. So a comparator is a minimum and a maximum, and the sort is
//! stable. The order of the input does not matter then, and the positions are numbered anew so that the network's short, frequent
//! steps stay in registers, the next are shuffles, and only the longest cross warps.
//!
//! For the first k elements, runs of k are sorted in turns up and down. The minima of two such runs are their k least, and bitonic.
//! So each round halves the tile, and needs only one merge.

use mosaic_layout::{Bit, LANE_BITS, Layout};

use super::Lowerer;
use super::mask::Mask;
use super::tile::Tile;
use crate::Result;
use crate::dialect::Scope;
use crate::ir::{Builder, Op, Type, Value};
use crate::tiles::{axis_of, tile_type, with};

const EXTREMES: [&str; 2] = ["llvm.intr.umin", "llvm.intr.umax"];

/// Turns an element into bits that rise, without sign, in the order that `op` asks for. If it `undoes`, it is the inverse.
fn ordered(b: Builder<'_>, op: Op, bits: Value, undoes: bool) -> Value {
    let (ty, width) = (bits.ty(), i64::from(bits.ty().width().unwrap_or(1)));
    let constant = |value: i64| b.resize(b.int("i64", value), ty, "llvm.zext");
    let is_float = op.operand(0).ty().element().float_width().is_some();
    let sign = if op.has_attr("unsigned") && !is_float { 0 } else { -1 << (width - 1) };
    let flip = |bits: Value| b.binary("llvm.xor", bits, constant(if op.has_attr("descending") { !sign } else { sign }));
    // Negative floats fall as their other bits rise.
    let mirror = |bits: Value| match is_float {
        true => {
            let signs = b.binary("llvm.ashr", bits, constant(width - 1));
            b.binary("llvm.xor", bits, b.binary("llvm.lshr", signs, constant(1)))
        }
        false => bits,
    };
    if undoes { mirror(flip(bits)) } else { flip(mirror(bits)) }
}

fn all_ones(b: Builder<'_>, is_set: Value, ty: Type) -> Value {
    b.resize(is_set, ty, "llvm.sext")
}

impl<'c> Lowerer<'_, 'c> {
    pub(super) fn sort(&mut self, b: Builder<'c>, op: Op, result: &Layout) -> Result<Vec<Tile>> {
        let (tile, axis, scope) = (self.operand(b, op, 0)?, axis_of(op), tile_type(op.operand(0)).scope);
        let (shape, register, int) = (tile.layout.shape(), tile.registers[0].ty(), b.cx.ty("i32"));
        let kept = result.shape()[axis].next_power_of_two();
        let size = shape[axis].next_power_of_two().max(kept);
        let (key_bits, index_bits) =
            (register.width().unwrap_or(64), if op.result(1).users().is_empty() { 0 } else { size.ilog2() });
        let [key, word] =
            [key_bits, (key_bits + index_bits).next_power_of_two().max(32)].map(|bits| b.cx.ty(&format!("i{bits}")));
        let (shift, last) = (b.int_like(word, index_bits.into()), all_ones(b, b.int("i1", 1), word));
        let (present, first) =
            (Tile::new(&tile.layout, self.counted_in(b, op.operand(0), &tile)), self.origin(b, &tile.layout)[axis]);
        let padded = tile.layout.resized(with(shape, axis, size));
        super::check_size(op, op.operand(0), &padded)?;
        let words = Tile::build(&padded, |at| {
            if at[axis] >= shape[axis] {
                return last;
            }
            let high = b.resize(ordered(b, op, b.bitcast(tile.at(at), key), false), word, "llvm.zext");
            let index = b.resize(b.rem(b.add(first, at[axis]), 1 << index_bits), word, "llvm.zext");
            b.select(present.at(at), b.binary("llvm.or", b.binary("llvm.shl", high, shift), index), last)
        });

        let spare: Vec<Bit> = padded.register_bits(axis).collect();
        let words = self.convert(b, &words, &padded.with_lanes(spare.into_iter().rev()), scope);
        let mut words = Tile::new(&words.layout.blocked(axis, words.layout.offsets(axis).len()), words.registers);
        for run in Bit::range(axis, 2, 2 * kept) {
            words = self.merge(b, words, run, scope);
        }
        while words.layout.shape()[axis] > kept {
            let least = self.lesser_half(b, &words, Bit { axis, step: kept }, scope);
            words = self.merge(b, least, Bit { axis, step: kept }, scope);
        }

        let result =
            if result.group_step().is_some_and(|(own, _)| own == axis) { result.ungrouped() } else { result.clone() };
        let words = self.convert(b, &words, &result.resized(words.layout.shape()), scope);
        let mut tiles = [
            Tile::build(&result, |at| {
                let bits = b.resize(b.binary("llvm.lshr", words.at(at), shift), key, "llvm.zext");
                b.bitcast(ordered(b, op, bits, true), register)
            }),
            Tile::build(&result, |at| b.rem(b.resize(words.at(at), int, "llvm.zext"), 1 << index_bits)),
        ];
        if !tile.mask.is_empty() {
            let ones = Tile::build(&tile.layout, |at| b.resize(present.at(at), int, "llvm.zext"));
            let counts = self.sum(b, &ones, axis, scope);
            let counts = self.convert(b, &counts, &result.resized(counts.layout.shape()), scope);
            let first = self.origin(b, &result)[axis];
            let bits =
                Tile::build(&result, |at| b.compare("ult", b.add(first, at[axis]), counts.at(with(at, axis, 0))));
            tiles = tiles.map(|tile| {
                let cleared = Tile::build(&result, |at| b.select(bits.at(at), tile.at(at), b.zero(tile.at(at).ty())));
                cleared.with_mask(Mask::with_bits([None; 2], &result, bits.registers.clone()))
            });
        }
        Ok(tiles.to_vec())
    }

    /// Sorts each bitonic run of `run.step` words: downwards where its position has that bit, and upwards elsewhere.
    fn merge(&mut self, b: Builder<'c>, words: Tile, run: Bit, scope: Scope) -> Tile {
        let layout = words.layout.clone();
        // A thread whose runs go down sorts the complements of their words.
        let turn = layout.thread_bit(run).map(|index| all_ones(b, self.has_bit(b, index), words.registers[0].ty()));
        let turned = |words: Tile| match turn {
            Some(turn) => Tile::build(&layout, |at| b.binary("llvm.xor", words.at(at), turn)),
            None => words,
        };
        let mut words = turned(words);
        for bit in Bit::range(run.axis, 1, run.step).rev() {
            let extreme = |is_upper: bool, at: [usize; 2], other: Value| {
                b.binary(EXTREMES[usize::from(is_upper != run.is_in(at))], words.at(at), other)
            };
            words = match layout.thread_bit(bit) {
                None => Tile::build(&layout, |at| extreme(bit.is_in(at), at, words.at(bit.flip(at)))),
                Some(index) => {
                    let others = Tile::new(&layout, self.exchange(b, &words.registers, index, scope));
                    let is_upper = self.has_bit(b, index);
                    Tile::build(&layout, |at| {
                        let [upper, lower] = [true, false].map(|is_upper| extreme(is_upper, at, others.at(at)));
                        b.select(is_upper, upper, lower)
                    })
                }
            };
        }
        turned(words)
    }

    /// The lesser of each two words whose positions differ in `bit`.
    fn lesser_half(&mut self, b: Builder<'c>, words: &Tile, bit: Bit, scope: Scope) -> Tile {
        let (mut half, axis) = (words.layout.without(bit), bit.axis);
        let lower = |at: [usize; 2]| with(at, axis, 2 * at[axis] - at[axis] % bit.step);
        let Some(index) = words.layout.thread_bit(bit) else {
            return Tile::build(&half, |at| b.binary(EXTREMES[0], words.at(lower(at)), words.at(bit.flip(lower(at)))));
        };
        // Two lanes would get the same words, so each takes half of them instead.
        let split = half.register_bits(axis).last().filter(|_| index < LANE_BITS);
        half = half.map(half.shape(), |own, bit| if own == index { split } else { bit });
        let is_upper = self.has_bit(b, index);
        let [own, sent] = [false, true].map(|is_sent| {
            Tile::build(&half, |at| {
                let Some(split) = split else { return words.at(lower(at)) };
                let [low, high] = [at, split.flip(at)].map(|at| words.at(lower(at)));
                if is_sent { b.select(is_upper, low, high) } else { b.select(is_upper, high, low) }
            })
        });
        let received = Tile::new(&half, self.exchange(b, &sent.registers, index, scope));
        Tile::build(&half, |at| b.binary(EXTREMES[0], own.at(at), received.at(at)))
    }
}
