//! Which elements of a tile are present, as values that the kernel computes.

use std::collections::HashMap;
use std::rc::Rc;

use mosaic_layout::{COLUMN, Layout, ROW};

use super::Lowerer;
use super::tile::{Bounds, Tile};
use crate::ir::{Builder, Type, Value};
use crate::tiles::masks::Axes;

/// The origin of a tile that has no position.
const NOWHERE: i64 = i64::MIN;
/// That of one whose elements come from several, or from one that is not known.
const MIXED: i64 = i64::MIN + 1;

/// Along one axis: the positions that are present, and the `i64` index in the tensor at which the tile starts.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Span {
    pub bounds: Bounds,
    pub origin: Value,
}

impl Span {
    pub fn nowhere(b: Builder<'_>) -> Self {
        Self { bounds: Bounds::everything(b), origin: b.int("i64", NOWHERE) }
    }

    pub fn mixed(b: Builder<'_>) -> Self {
        Self { bounds: Bounds::everything(b), origin: b.int("i64", MIXED) }
    }

    pub fn is_nowhere(self, b: Builder<'_>) -> Value {
        b.compare("eq", self.origin, b.int("i64", NOWHERE))
    }

    /// Whether the two cover the same positions.
    pub fn coincides(self, b: Builder<'_>, other: Self) -> Value {
        let is_known = b.compare("ne", self.origin, b.int("i64", MIXED));
        let is_equal = b.binary("llvm.and", b.compare("eq", self.origin, other.origin), is_known);
        b.binary("llvm.or", is_equal, b.binary("llvm.or", self.is_nowhere(b), other.is_nowhere(b)))
    }

    /// The origin of what is computed from the two.
    pub fn common_origin(self, b: Builder<'_>, other: Self) -> Value {
        let own = b.select(self.is_nowhere(b), other.origin, self.origin);
        b.select(self.coincides(b, other), own, b.int("i64", MIXED))
    }

    pub fn intersection(self, b: Builder<'_>, other: Self) -> Self {
        if self == other {
            return self;
        }
        Self { bounds: self.bounds.intersection(b, other.bounds), origin: self.common_origin(b, other) }
    }

    fn moved(self, b: Builder<'_>, by: usize) -> Self {
        let bounds = self.bounds.moved(b, b.i32(by as i64));
        let is_index = b.compare("sgt", self.origin, b.int("i64", MIXED));
        Self { bounds, origin: b.select(is_index, b.add(self.origin, by), self.origin) }
    }

    /// That of an axis of size 1, once it is repeated.
    fn repeated(self, b: Builder<'_>) -> Self {
        let whole = Self::nowhere(b);
        let end = b.select(self.bounds.contains(b, 0), whole.bounds.end, whole.bounds.first);
        Self { bounds: Bounds { end, ..whole.bounds }, ..whole }
    }
}

/// An element is present if it lies in both spans, and its bit is set. A part that is missing leaves nothing out.
#[derive(Clone, Default)]
pub(super) struct Mask {
    pub spans: [Option<Span>; 2],
    /// A tile of `i1` in the same layout.
    pub bits: Option<Rc<Tile>>,
}

impl Mask {
    pub fn with_bits(spans: [Option<Span>; 2], layout: &Layout, bits: Vec<Value>) -> Self {
        Self { spans, bits: Some(Rc::new(Tile::new(layout, bits))) }
    }

    /// Without the spans of other axes. If it has neither, it has no bits either.
    pub fn along(&self, axes: Axes) -> Self {
        let spans = [ROW, COLUMN].map(|axis| self.spans[axis].filter(|_| axes[axis]));
        Self { spans, bits: self.bits.clone().filter(|_| axes != [false; 2]) }
    }

    pub fn is_same_as(&self, other: &Self) -> bool {
        let [own, others] = [self, other].map(|mask| mask.bits.as_ref().map(|bits| &bits.registers));
        self.spans == other.spans && own == others
    }

    pub fn is_empty(&self) -> bool {
        self.is_same_as(&Self::default())
    }

    pub fn intersection(self, b: Builder<'_>, other: &Self) -> Self {
        let spans = [ROW, COLUMN].map(|axis| match (self.spans[axis], other.spans[axis]) {
            (Some(own), Some(other)) => Some(own.intersection(b, other)),
            (own, other) => own.or(other),
        });
        match (self.bits, &other.bits) {
            (Some(own), Some(other)) if own.registers != other.registers => {
                Self::with_bits(spans, &own.layout, pairwise(b, "llvm.and", &own.registers, &other.registers))
            }
            (own, other) => Self { spans, bits: own.or_else(|| other.clone()) },
        }
    }

    pub fn map_bits(&self, change: impl FnOnce(&Tile) -> Tile) -> Option<Rc<Tile>> {
        self.bits.as_deref().map(change).map(Rc::new)
    }

    pub fn transposed(&self) -> Self {
        Self { spans: [self.spans[COLUMN], self.spans[ROW]], bits: self.map_bits(Tile::transposed) }
    }

    pub fn slice(&self, b: Builder<'_>, part: ([usize; 2], [usize; 2])) -> Self {
        let spans = [ROW, COLUMN].map(|axis| self.spans[axis].map(|span| span.moved(b, part.0[axis])));
        Self { spans, bits: self.map_bits(|bits| bits.slice(b, part)) }
    }

    /// That of a tile of the shape `from`, once it is broadcast.
    pub fn broadcast(&self, b: Builder<'_>, from: [usize; 2], layout: &Layout) -> Self {
        let span = |axis: usize| {
            self.spans[axis].map(|span| if from[axis] == layout.shape()[axis] { span } else { span.repeated(b) })
        };
        Self { spans: [ROW, COLUMN].map(span), bits: self.map_bits(|bits| bits.broadcast(b, layout)) }
    }
}

/// The op `name` on each pair of values.
pub(super) fn pairwise(b: Builder<'_>, name: &str, left: &[Value], right: &[Value]) -> Vec<Value> {
    let mut made = HashMap::new();
    left.iter()
        .zip(right)
        .map(|(&left, &right)| *made.entry((left, right)).or_insert_with(|| b.binary(name, left, right)))
        .collect()
}

impl Lowerer<'_, '_> {
    /// For each register of a tile in `layout`, whether its element is present.
    pub(super) fn present(&self, b: Builder<'_>, mask: &Mask, layout: &Layout) -> Vec<Value> {
        let (origin, registers) = (self.origin(b, layout), layout.registers());
        let along = |axis: usize| {
            let own = mask.spans[axis]?.bounds.moved(b, origin[axis]);
            let mut tests = HashMap::new();
            let test = |at: &[usize; 2]| *tests.entry(at[axis]).or_insert_with(|| own.contains(b, at[axis]));
            Some(registers.iter().map(test).collect())
        };
        let parts = [along(ROW), along(COLUMN), mask.bits.as_ref().map(|bits| bits.registers.clone())];
        let all = parts.into_iter().flatten().reduce(|all: Vec<Value>, part| pairwise(b, "llvm.and", &all, &part));
        all.unwrap_or_else(|| vec![b.int("i1", 1); registers.len()])
    }

    /// The types of the values in which control flow carries the mask of `tile`.
    pub(super) fn mask_types(&self, tile: Value, layout: &Layout) -> Vec<Type> {
        let (cx, masks) = (self.unit.cx, &self.plan.masks);
        let spans = masks
            .read(tile)
            .into_iter()
            .filter(|&is_read| is_read)
            .flat_map(|_| ["i32", "i32", "i64"].map(|ty| cx.ty(ty)));
        spans.chain(vec![cx.ty("i1"); if masks.is_scattered(tile) { layout.registers().len() } else { 0 }]).collect()
    }

    /// Those values, for `tile` on its way to `target`.
    pub(super) fn flat_mask(&self, b: Builder<'_>, tile: &Tile, target: Value) -> Vec<Value> {
        let masks = &self.plan.masks;
        let spans = [ROW, COLUMN].into_iter().filter(|&axis| masks.read(target)[axis]);
        let spans = spans.map(|axis| tile.mask.spans[axis].unwrap_or_else(|| Span::nowhere(b)));
        let mut values: Vec<Value> = spans.flat_map(|span| [span.bounds.first, span.bounds.end, span.origin]).collect();
        if masks.is_scattered(target) {
            values.extend(self.present(b, &Mask { spans: [None; 2], bits: tile.mask.bits.clone() }, &tile.layout));
        }
        values
    }

    /// The inverse of [`flat_mask`](Self::flat_mask).
    pub(super) fn carried_mask(&self, tile: Value, layout: &Layout, flat: &mut impl Iterator<Item = Value>) -> Mask {
        let masks = &self.plan.masks;
        let mut span =
            || Some(Span { bounds: Bounds { first: flat.next()?, end: flat.next()? }, origin: flat.next()? });
        let spans = masks.read(tile).map(|is_read| is_read.then(&mut span).flatten());
        match masks.is_scattered(tile) {
            true => Mask::with_bits(spans, layout, flat.take(layout.registers().len()).collect()),
            false => Mask { spans, bits: None },
        }
    }
}
