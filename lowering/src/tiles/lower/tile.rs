//! One thread's part of a tile, and the ops on it that only rename registers.

use std::rc::Rc;

use mosaic_layout::{COLUMN, Layout, ROW};

use super::mask::Mask;
use crate::ir::{Builder, Cx, Type, Value};

/// Along one axis, the part of a tile that a load found inside its memref: the positions `p` with `start + p < size`,
/// compared without sign.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Extent {
    pub start: Value,
    pub size: Value,
}

/// An [`Extent`] as the `i32` positions from `first` up to `end`. A test of a constant position then needs no register of
/// its own, and no 64-bit arithmetic.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Bounds {
    pub first: Value,
    pub end: Value,
}

/// Past the end of any tile.
const FAR: i64 = 1 << 30;

impl Extent {
    pub fn bounds(self, b: Builder<'_>) -> Bounds {
        let start = b.binary("llvm.intr.smax", self.start, b.int("i64", -FAR));
        let [first, end] = [b.int("i64", 0), self.size].map(|edge| {
            let distance = b.binary("llvm.intr.smax", b.binary("llvm.sub", edge, start), b.int("i64", 0));
            b.resize(b.binary("llvm.intr.smin", distance, b.int("i64", FAR)), b.cx.ty("i32"), "llvm.sext")
        });
        Bounds { first, end }
    }
}

impl Bounds {
    pub fn everything(b: Builder<'_>) -> Self {
        Self::first(b, FAR as usize)
    }

    pub fn first(b: Builder<'_>, count: usize) -> Self {
        Self { first: b.i32(0), end: b.i32(count as i64) }
    }

    /// The same, seen from this position. Either edge may then be negative.
    pub fn moved(self, b: Builder<'_>, by: Value) -> Self {
        let [first, end] = [self.first, self.end].map(|edge| b.binary("llvm.sub", edge, by));
        Self { first, end }
    }

    pub fn intersection(self, b: Builder<'_>, other: Self) -> Self {
        Self {
            first: b.binary("llvm.intr.smax", self.first, other.first),
            end: b.binary("llvm.intr.smin", self.end, other.end),
        }
    }

    /// Whether it has all of the first `count` positions.
    pub fn covers(self, b: Builder<'_>, count: usize) -> Value {
        b.binary("llvm.and", self.contains(b, 0), self.contains(b, count - 1))
    }

    pub fn contains(self, b: Builder<'_>, position: usize) -> Value {
        let position = b.i32(position as i64);
        b.binary("llvm.and", b.compare("sle", self.first, position), b.compare("sgt", self.end, position))
    }
}

#[derive(Clone)]
pub(super) struct Tile {
    pub layout: Layout,
    /// In the order of [`Layout::registers`].
    pub registers: Vec<Value>,
    pub mask: Mask,
    offsets: Rc<[Vec<usize>; 2]>,
}

impl Tile {
    pub fn new(layout: &Layout, registers: Vec<Value>) -> Self {
        Self {
            layout: layout.clone(),
            registers,
            mask: Mask::default(),
            offsets: Rc::new([ROW, COLUMN].map(|axis| layout.offsets(axis))),
        }
    }

    /// The tile whose register at each offset is what `register` gives.
    pub fn build(layout: &Layout, register: impl FnMut([usize; 2]) -> Value) -> Self {
        Self::new(layout, layout.registers().into_iter().map(register).collect())
    }

    pub fn with_mask(self, mask: Mask) -> Self {
        Self { mask, ..self }
    }

    /// The register at this offset from the thread's origin.
    pub fn at(&self, at: [usize; 2]) -> Value {
        let [row, column] = [ROW, COLUMN]
            .map(|axis| self.offsets[axis].binary_search(&at[axis]).expect("the thread holds this offset"));
        self.registers[row * self.offsets[COLUMN].len() + column]
    }

    /// The registers of `run` neighbours in a row.
    pub fn run(&self, [row, column]: [usize; 2], run: usize) -> Vec<Value> {
        (0..run).map(|step| self.at([row, column + step])).collect()
    }

    pub fn broadcast(&self, b: Builder<'_>, layout: &Layout) -> Self {
        let own = self.layout.shape();
        Self::build(layout, |at| self.at([ROW, COLUMN].map(|axis| if own[axis] == 1 { 0 } else { at[axis] })))
            .with_mask(self.mask.broadcast(b, own, layout))
    }

    pub fn transposed(&self) -> Self {
        Self::build(&self.layout.transposed(), |[row, column]| self.at([column, row])).with_mask(self.mask.transposed())
    }

    pub fn slice(&self, b: Builder<'_>, part @ (offsets, shape): ([usize; 2], [usize; 2])) -> Self {
        Self::build(&self.layout.resized(shape), |at| self.at([ROW, COLUMN].map(|axis| at[axis] + offsets[axis])))
            .with_mask(self.mask.slice(b, part))
    }
}

/// The type of a register that holds an element. LLVM has no 8-bit floats.
pub(super) fn register_type(cx: &Cx, element: Type) -> Type {
    if element.float_width() == Some(8) { cx.ty("i8") } else { element }
}

pub(super) fn to_register(b: Builder<'_>, scalar: Value) -> Value {
    to_element(b, scalar, register_type(b.cx, scalar.ty()))
}

pub(super) fn to_element(b: Builder<'_>, register: Value, element: Type) -> Value {
    if register.ty() == element { register } else { b.value("arith.bitcast", &[register], element) }
}

pub(super) fn bytes_of(register: Type) -> usize {
    register.width().unwrap_or(8).div_ceil(8) as usize
}

/// The type in which this many bytes move as one.
pub(super) fn packed_type(cx: &Cx, bytes: usize) -> Type {
    cx.ty(&if bytes <= 8 { format!("i{}", 8 * bytes) } else { format!("vector<{}xi32>", bytes / 4) })
}

impl Builder<'_> {
    /// A vector of these lanes: the one that they were taken from, if they are all of one.
    pub(super) fn vector(self, lanes: &[Value]) -> Value {
        self.source_of(lanes).unwrap_or_else(|| {
            let blank = self.value("llvm.mlir.poison", &[], self.cx.vector_type(lanes[0].ty(), lanes.len()));
            lanes.iter().zip(0..).fold(blank, |vector, (&lane, at)| self.with_lane(vector, at, lane))
        })
    }

    fn source_of(self, lanes: &[Value]) -> Option<Value> {
        let ty = self.cx.vector_type(lanes[0].ty(), lanes.len());
        let source = |(lane, at): (&Value, i64)| {
            let taken = lane.definer().filter(|op| op.name() == "llvm.extractelement")?;
            Some(taken.operand(0)).filter(|whole| whole.ty() == ty && taken.operand(1).constant() == Some(at))
        };
        lanes.iter().zip(0..).map(source).reduce(|all, own| all.filter(|_| all == own)).flatten()
    }
}

/// The registers side by side, as a [`packed_type`].
pub(super) fn pack(b: Builder<'_>, registers: &[Value]) -> Value {
    let in_memory = |register: Value| {
        if register.ty().int_width() == Some(1) { b.resize(register, b.cx.ty("i8"), "llvm.zext") } else { register }
    };
    let registers: Vec<Value> = registers.iter().copied().map(in_memory).collect();
    // A conversion to fp8 gives pairs, which would otherwise be split into bytes and joined again.
    if registers.len() > 2 && registers[0].ty().int_width() == Some(8) {
        let pairs: Option<Vec<Value>> = registers.chunks(2).map(|pair| b.source_of(pair)).collect();
        if let Some(pairs) = pairs {
            return pack(b, &Vec::from_iter(pairs.into_iter().map(|pair| b.bitcast(pair, b.cx.ty("i16")))));
        }
    }
    let whole = match registers[..] {
        [one] => one,
        _ => b.vector(&registers),
    };
    b.bitcast(whole, packed_type(b.cx, registers.len() * bytes_of(registers[0].ty())))
}

/// The inverse of [`pack`].
pub(super) fn unpack(b: Builder<'_>, packed: Value, register: Type, count: usize) -> Vec<Value> {
    if register.int_width() == Some(1) {
        return unpack(b, packed, b.cx.ty("i8"), count)
            .into_iter()
            .map(|byte| b.resize(byte, register, "llvm.zext"))
            .collect();
    }
    if count == 1 {
        return vec![b.bitcast(packed, register)];
    }
    let vector = b.bitcast(packed, b.cx.vector_type(register, count));
    (0..count as i64).map(|lane| b.lane(vector, lane)).collect()
}
