//! Elementwise ops on tiles that have masks. [`Meeting`] says what each does.

use mosaic_layout::{COLUMN, Layout, ROW};

use super::Lowerer;
use super::control::{carried, uncarried};
use super::elementwise::apply;
use super::mask::{Mask, Span, pairwise};
use super::reduce::identity;
use super::tile::{Bounds, Tile};
use crate::ir::{Builder, Op, Value};
use crate::tiles::masks::{Axes, Meeting, folds_like};
use crate::tiles::tile_type;
use crate::{Diagnostic, Result, Severity};

/// An op, and its operands as [`apply`] takes them.
struct Site<'l> {
    op: Op,
    layout: &'l Layout,
    operands: Vec<Option<Tile>>,
}

impl Site<'_> {
    fn mask(&self, at: usize) -> Mask {
        self.operands[at].as_ref().map(|tile| tile.mask.clone()).unwrap_or_default()
    }

    /// The intersection of the masks of all operands but `own`.
    fn others(&self, b: Builder<'_>, own: Option<usize>) -> Mask {
        let others = (0..self.operands.len()).filter(|&at| Some(at) != own);
        others.fold(Mask::default(), |all, at| all.intersection(b, &self.mask(at)))
    }

    fn registers(&self, at: usize) -> Vec<Value> {
        let count = self.layout.registers().len();
        self.operands[at].as_ref().map_or_else(|| vec![self.op.operand(at); count], |tile| tile.registers.clone())
    }

    /// Puts the identity of the op `join` in operand `at`, wherever it is not `present`.
    fn fill(&mut self, b: Builder<'_>, at: usize, present: &[Value], join: &str) {
        let values = self.registers(at);
        let neutral = vec![identity(b, join, values[0].ty()); values.len()];
        self.operands[at] = Some(Tile::new(self.layout, choose(b, present, &values, &neutral)));
    }
}

fn choose(b: Builder<'_>, conditions: &[Value], yes: &[Value], no: &[Value]) -> Vec<Value> {
    conditions
        .iter()
        .zip(yes.iter().zip(no))
        .map(|(&it, (&yes, &no))| if yes == no { yes } else { b.select(it, yes, no) })
        .collect()
}

/// Whether the two masks' origins agree along these axes.
fn coincide(b: Builder<'_>, [one, other]: [&Mask; 2], axes: Axes) -> Value {
    let pairs =
        [ROW, COLUMN].into_iter().filter(|&axis| axes[axis]).filter_map(|axis| one.spans[axis].zip(other.spans[axis]));
    pairs.fold(b.int("i1", 1), |all, (one, other)| b.binary("llvm.and", all, one.coincides(b, other)))
}

/// Spans that leave nothing out, with the origins of what is computed from both masks.
fn origins(b: Builder<'_>, [one, other]: [&Mask; 2]) -> [Option<Span>; 2] {
    [ROW, COLUMN].map(|axis| {
        let origin = match (one.spans[axis], other.spans[axis]) {
            (Some(one), Some(other)) => one.common_origin(b, other),
            (one, other) => one.or(other)?.origin,
        };
        Some(Span { bounds: Bounds::everything(b), origin })
    })
}

impl<'c> Lowerer<'_, 'c> {
    pub(super) fn meet(
        &self,
        b: Builder<'c>,
        op: Op,
        layout: &Layout,
        operands: Vec<Option<Tile>>,
    ) -> Result<Vec<Tile>> {
        let mut site = Site { op, layout, operands };
        let (meeting, apart) = self.plan.masks.meeting(op);
        if let (Meeting::Accumulate { own, .. }, Some(&axes)) = (meeting, self.plan.masks.counted.get(&op)) {
            let is_whole = self.is_whole(b, op.result(0), &site.others(b, Some(own)).along(axes), layout);
            let message = "this update skips the elements past the tensor's edge, and a tile that counts the rounds does not; \
                           add `select(is_inside, 1, 0)` to that count";
            self.check(b, is_whole, message, &[]);
        }
        let mask = match meeting {
            Meeting::Intersect => site.others(b, None),
            Meeting::Except { own } => site.others(b, Some(own)),
            Meeting::Select => self.selected(b, &site),
            Meeting::Fold { own } => return self.fold(b, &mut site, own, apart),
            Meeting::Contest { own } => {
                let ([in_one, in_other], mask) = self.joint_mask(b, &site, own, apart);
                let both = pairwise(b, "llvm.and", &in_one, &in_other);
                let decide =
                    |tile: Tile| Tile::new(layout, choose(b, &both, &tile.registers, &in_one)).with_mask(mask.clone());
                return Ok(apply(b, op, layout, &site.operands)?.into_iter().map(decide).collect());
            }
            Meeting::Accumulate { own, is_seeded: false } if folds_like(op, own).is_some() => {
                return self.fold(b, &mut site, own, apart);
            }
            Meeting::Accumulate { own, is_seeded } => return self.accumulate(b, &mut site, own, is_seeded, apart),
            Meeting::Ambiguous { own, axes } => {
                self.check_agreement(b, &site, own, axes, true);
                site.others(b, None)
            }
            Meeting::Covered { own } => {
                self.check_agreement(b, &site, own, apart, false);
                site.others(b, None)
            }
        };
        Ok(apply(b, op, layout, &site.operands)?.into_iter().map(|tile| tile.with_mask(mask.clone())).collect())
    }

    /// A condition that has a mask comes from data, and then a constant among the operands adds no element.
    fn selected(&self, b: Builder<'c>, site: &Site<'_>) -> Mask {
        let [condition, yes, no] = [0, 1, 2].map(|at| site.mask(at));
        if [&yes, &no].iter().all(|mask| mask.is_empty() || mask.is_same_as(&condition)) {
            return condition;
        }
        if yes.is_same_as(&no) {
            return condition.intersection(b, &yes);
        }
        let [if_yes, if_no] = [&yes, &no].map(|mask| self.present(b, mask, site.layout));
        let picked = choose(b, &site.registers(0), &if_yes, &if_no);
        condition.intersection(b, &Mask::with_bits(origins(b, [&yes, &no]), site.layout, picked))
    }

    /// The op's results, which are its operand `own` wherever the other side is not `present`.
    fn skipping(
        &self,
        b: Builder<'c>,
        site: &Site<'_>,
        own: usize,
        present: &[Value],
        mask: &Mask,
    ) -> Result<Vec<Tile>> {
        let kept = site.registers(own);
        let skip = |tile: Tile| match tile.registers[0].ty() == kept[0].ty() {
            true => Tile::new(site.layout, choose(b, present, &tile.registers, &kept)),
            false => tile,
        };
        Ok(apply(b, site.op, site.layout, &site.operands)?
            .into_iter()
            .map(|tile| skip(tile).with_mask(mask.clone()))
            .collect())
    }

    fn fold(&self, b: Builder<'c>, site: &mut Site<'_>, own: usize, apart: Axes) -> Result<Vec<Tile>> {
        let ([in_one, in_other], mask) = self.joint_mask(b, site, own, apart);
        site.fill(b, own, &in_one, folds_like(site.op, own).unwrap_or_default());
        self.skipping(b, site, own, &in_other, &mask)
    }

    /// Where each side of a fold is present, and the mask of its result.
    fn joint_mask(&self, b: Builder<'c>, site: &Site<'_>, own: usize, apart: Axes) -> ([Vec<Value>; 2], Mask) {
        let (one, other) = (site.mask(own), site.others(b, Some(own)));
        let mut spans = one.clone().intersection(b, &other).spans;
        for axis in [ROW, COLUMN].into_iter().filter(|&axis| apart[axis]) {
            let (is_shared, whole) =
                (coincide(b, [&one, &other], [axis == ROW, axis == COLUMN]), Bounds::everything(b));
            for Bounds { first, end } in spans[axis].iter_mut().map(|span| &mut span.bounds) {
                (*first, *end) = (b.select(is_shared, *first, whole.first), b.select(is_shared, *end, whole.end));
            }
        }
        let [in_one, in_other] = [&one, &other]
            .map(|mask| self.present(b, &Mask { bits: mask.bits.clone(), ..mask.along(apart) }, site.layout));
        let [both, any] = ["llvm.and", "llvm.or"].map(|name| pairwise(b, name, &in_one, &in_other));
        let bits = choose(b, &vec![coincide(b, [&one, &other], apart); both.len()], &both, &any);
        ([in_one, in_other], Mask::with_bits(spans, site.layout, bits))
    }

    /// The tile that `op` hands to a product, with zeros for the absent elements that this would sum.
    pub(super) fn cleared(&self, b: Builder<'c>, op: Op, tile: Tile) -> Tile {
        let Some(&axes) = self.plan.masks.cleared.get(&op) else { return tile };
        let zeros = vec![b.value("llvm.mlir.zero", &[], tile.registers[0].ty()); tile.registers.len()];
        let (mask, layout) = (tile.mask.along(axes), &tile.layout);
        let clear =
            |b: Builder<'c>| Tile::new(layout, choose(b, &self.present(b, &mask, layout), &tile.registers, &zeros));
        if mask.bits.is_some() {
            let message = "each element is tested here, as the product must leave out absent ones; a fill, as in `load_tile_or`, avoids that";
            self.unit.trace.records().diagnostics.push(Diagnostic::new(Severity::Note, op.loc().position(), message));
            return clear(b).with_mask(tile.mask);
        }
        let covers = mask
            .spans
            .iter()
            .zip(layout.shape())
            .filter_map(|(span, size)| Some(span.as_ref()?.bounds.covers(b, size)));
        let is_whole = covers.fold(b.int("i1", 1), |all, covers| b.binary("llvm.and", all, covers));
        let whole = carried(b, tile.clone());
        let types: Vec<_> = whole.iter().map(|word| word.ty()).collect();
        let words = b.choose(is_whole, &types, |_| whole, |b| carried(b, clear(b)));
        uncarried(b, layout, tile_type(op.operand(0)).element, &mut words.into_iter()).with_mask(tile.mask)
    }

    fn accumulate(
        &self,
        b: Builder<'c>,
        site: &mut Site<'_>,
        own: usize,
        is_seeded: bool,
        apart: Axes,
    ) -> Result<Vec<Tile>> {
        let (one, other) = (site.mask(own), site.others(b, Some(own)));
        if !is_seeded {
            self.check_agreement(b, site, own, apart, false);
        }
        let mut in_other = self.present(b, &other, site.layout);
        // An accumulator that nothing has reached yet has no element of its own.
        let is_blank =
            one.spans.iter().flatten().fold(b.int("i1", 1), |all, span| b.binary("llvm.and", all, span.is_nowhere(b)));
        let is_used = vec![b.binary("llvm.xor", is_blank, b.int("i1", 1)); in_other.len()];
        let in_one = pairwise(b, "llvm.and", &self.present(b, &one, site.layout), &is_used);
        let mut spans = origins(b, [&one, &other]);
        for span in spans.iter_mut().zip(other.spans).filter_map(|(span, other)| other.and(span.as_mut())) {
            span.origin = b.select(span.is_nowhere(b), Span::mixed(b).origin, span.origin);
        }
        let mask = Mask::with_bits(spans, site.layout, pairwise(b, "llvm.or", &in_one, &in_other));
        // In `sum * decay + term`, the sum decays even where the term is absent.
        if site.op.name() == "math.fma" && own < 2 {
            for (at, join) in [(1 - own, "arith.mulf"), (2, "arith.addf")] {
                site.fill(b, at, &self.present(b, &site.mask(at), site.layout), join);
            }
            in_other.fill(b.int("i1", 1));
        }
        self.skipping(b, site, own, &in_other, &mask)
    }

    /// Checks that along these axes the two sides have one origin, or else that the other has no element that operand `own`
    /// lacks. If it is `mutual`, the same holds the other way round.
    fn check_agreement(&self, b: Builder<'c>, site: &Site<'_>, own: usize, axes: Axes, is_mutual: bool) {
        let sides = [site.mask(own).along(axes), site.others(b, Some(own)).along(axes)];
        if sides.iter().any(Mask::is_empty) {
            return;
        }
        let real = self.real_part(b, site.op.result(0));
        let [in_one, in_other] =
            sides.each_ref().map(|mask| self.present(b, &mask.clone().intersection(b, &real), site.layout));
        let agree = in_one
            .into_iter()
            .zip(in_other)
            .map(|(one, other)| b.compare(if is_mutual { "eq" } else { "uge" }, one, other));
        let all_agree = agree.fold(b.int("i1", 1), |all, agrees| b.binary("llvm.and", all, agrees));
        let message = "these tiles start at different positions and only one reaches past its tensor's edge, so it is unclear \
                       what a reduction of the result should count; load that one with a fill, or `select` the elements that count";
        self.check(b, b.binary("llvm.or", all_agree, coincide(b, sides.each_ref(), axes)), message, &[]);
    }
}
