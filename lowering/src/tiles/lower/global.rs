//! Masked loads and stores between a memref and registers.
//!
//! Each has two versions, and a test that all threads agree on picks one. Where the runs of the layout are aligned and
//! none straddles the edge, each is one access. Otherwise each element is.

use std::rc::Rc;

use mosaic_dialect::{Feature, Opcode, Role};
use mosaic_layout::{Bit, COLUMN, Layout, ROW};

use super::Lowerer;
use super::mask::{Mask, Span};
use super::mma::pin;
use super::selection::Selection;
use super::tile::{Bounds, Extent, Tile, bytes_of, pack, register_type, to_register, unpack};
use crate::Result;
use crate::ir::{Block, Builder, Op, Type, Value};
use crate::tiles::infer::is_staged;
use crate::tiles::{ALIGNED, REMATERIALIZES, ROLLED, int_attr};

/// With so many single elements in each thread, one test for the whole tile is worth a version with no others.
const MANY: usize = 8;

/// The place in a memref that an op's indices name. All its numbers are `i64`.
#[derive(Clone)]
pub(super) struct Window {
    /// The address of the element at the indices, which may lie outside the memref.
    start: Value,
    /// In elements.
    strides: [Value; 2],
    /// An index outside one of the leading axes leaves no rows.
    pub extents: [Extent; 2],
    pub bounds: [Bounds; 2],
    pub element_bytes: usize,
    /// The rows that the thread picks, and the elements that it accesses, if not all.
    pub selection: Option<Rc<Selection>>,
    /// Which element of each run is meant, if not the first.
    within_run: Option<Value>,
    /// Whether its op is [`ALIGNED`].
    is_aligned: bool,
}

impl Window {
    /// For an op that picks rows, it starts at row 0.
    pub fn of(b: Builder<'_>, op: Op) -> Self {
        let (memref, mut indices) = (op.the(Role::Memref), op.all(Role::Origin));
        if !op.all(Role::Rows).is_empty() {
            indices.insert(indices.len() - 1, b.index(0));
        }
        let (parts, element_bytes) = (b.memref_parts(memref), bytes_of(memref.ty().element()));
        let is_local = op.has_attr(REMATERIALIZES);
        let local = |value: Value| if is_local && value.constant().is_none() { pin(b, &[value])[0] } else { value };
        let mut axes: Vec<(Extent, Value)> = indices
            .into_iter()
            .zip(parts.sizes.into_iter().zip(parts.strides))
            .map(|(index, (size, stride))| (Extent { start: local(b.index_to("i64", index)), size }, local(stride)))
            .collect();
        let offset = axes.iter().fold(parts.offset, |sum, (extent, stride)| {
            b.binary("llvm.add", sum, b.binary("llvm.mul", extent.start, *stride))
        });
        let zero = b.int("i64", 0);
        let (columns, column_stride) = axes.pop().expect("the verifier has found an axis");
        let (mut rows, row_stride) = axes.pop().unwrap_or((Extent { start: zero, size: b.int("i64", 1) }, zero));
        for (outer, _) in axes {
            rows.size = b.select(b.compare("ult", outer.start, outer.size), rows.size, zero);
        }
        let start = b.advance(parts.data, b.mul(offset, element_bytes));
        let extents = [rows, columns];
        Self {
            start,
            strides: [row_stride, column_stride],
            extents,
            bounds: extents.map(|own| own.bounds(b)),
            element_bytes,
            selection: None,
            within_run: None,
            is_aligned: op.has_attr(ALIGNED),
        }
    }

    /// The bytes from row 0 to this one.
    pub fn row_offset(&self, b: Builder<'_>, row: Value) -> Value {
        b.mul(b.binary("llvm.mul", row, self.strides[ROW]), self.element_bytes)
    }

    fn picks_rows(&self) -> bool {
        self.selection.as_ref().is_some_and(|selection| !selection.rows.is_empty())
    }

    /// The same, with nothing past a tile of this shape.
    pub fn cut_to(self, b: Builder<'_>, shape: Option<&[usize; 2]>) -> Self {
        let Some(shape) = shape else { return self };
        let extents = [ROW, COLUMN].map(|axis| {
            let Extent { start, size } = self.extents[axis];
            let end = b.binary("llvm.intr.smax", b.add(start, shape[axis]), b.int("i64", 0));
            Extent { start, size: b.binary("llvm.intr.smin", size, end) }
        });
        Self { extents, bounds: extents.map(|own| own.bounds(b)), is_aligned: false, ..self }
    }

    /// The same memref, seen from this position in the window.
    pub fn moved(&self, b: Builder<'_>, by: [Value; 2]) -> Self {
        let by = if self.picks_rows() { [b.i32(0), by[COLUMN]] } else { by };
        let by = by.map(|steps| b.resize(steps, b.cx.ty("i64"), "llvm.zext"));
        let [down, right] = [ROW, COLUMN].map(|axis| b.binary("llvm.mul", by[axis], self.strides[axis]));
        let start = b.advance(self.start, b.mul(b.binary("llvm.add", down, right), self.element_bytes));
        let extents = [ROW, COLUMN].map(|axis| Extent {
            start: b.binary("llvm.add", self.extents[axis].start, by[axis]),
            ..self.extents[axis]
        });
        Self { start, extents, bounds: extents.map(|own| own.bounds(b)), ..self.clone() }
    }

    /// The same, for a thread that tests many places from there on. LLVM sees through bounds that come from the extents, and
    /// would widen each test to 64 bits again. These keep the window's own bounds in registers instead.
    fn for_thread(&self, b: Builder<'_>, origin: [Value; 2]) -> Self {
        let by = if self.picks_rows() { [b.i32(0), origin[COLUMN]] } else { origin };
        Self { bounds: [ROW, COLUMN].map(|axis| self.bounds[axis].moved(b, by[axis])), ..self.moved(b, origin) }
    }

    /// The same, with strides that LLVM can work on no earlier than here.
    pub fn pinned(&self, b: Builder<'_>) -> Self {
        Self { strides: self.strides.map(|stride| pin(b, &[stride])[0]), ..self.clone() }
    }

    /// The address at a position that is known only at run time, and whether that is inside. This takes few registers.
    pub fn locate(&self, b: Builder<'_>, at: [Value; 2]) -> (Value, Value) {
        let [row, column] = [ROW, COLUMN].map(|axis| {
            let Bounds { first, end } = self.bounds[axis];
            b.binary("llvm.and", b.compare("sle", first, at[axis]), b.compare("sgt", end, at[axis]))
        });
        (self.moved(b, at).start, b.binary("llvm.and", row, column))
    }

    pub fn transposed(&self) -> Self {
        let mut other = self.clone();
        other.strides.reverse();
        other.extents.reverse();
        other.bounds.reverse();
        other
    }

    /// The same, once it is known that neighbours in a row are neighbours in memory.
    pub fn contiguous(&self, b: Builder<'_>) -> Self {
        Self { strides: [self.strides[ROW], b.int("i64", 1)], ..self.clone() }
    }

    pub fn address(&self, b: Builder<'_>, at: [usize; 2]) -> Value {
        let step =
            |address: Value, axis: usize| b.advance(address, b.mul(self.strides[axis], at[axis] * self.element_bytes));
        let picked = self.selection.as_ref().and_then(|selection| selection.rows.get(&at[ROW]));
        let (start, axes) = picked.map_or((self.start, ROW..2), |&offset| (b.advance(self.start, offset), COLUMN..2));
        axes.filter(|&axis| at[axis] > 0).fold(start, step)
    }

    pub fn contains(&self, b: Builder<'_>, at: [usize; 2]) -> Value {
        let [row, column] = [ROW, COLUMN].map(|axis| self.bounds[axis].contains(b, at[axis]));
        let inside = if self.picks_rows() { column } else { b.binary("llvm.and", row, column) };
        self.selection.as_ref().map_or(inside, |it| b.binary("llvm.and", inside, it.has(b, at, self.within_run)))
    }

    /// Goes through the columns of all a thread's runs at once. This is a loop, because it is the rare case, and unrolled
    /// it would be most of a kernel's code.
    ///
    /// Each run is an integer that moves down by one element in each round. `visit` takes its number and its value, and
    /// may give bits to put in at its top.
    fn each_column<'c>(
        &self,
        b: Builder<'c>,
        origin: [Value; 2],
        runs: &[Value],
        run: usize,
        visit: impl Fn(Builder<'c>, &Self, usize, Value) -> Option<Value>,
    ) -> Vec<Value> {
        let (bits, first) = (8 * self.element_bytes, self.for_thread(b, origin));
        let integers: Vec<Value> =
            runs.iter().map(|&packed| b.bitcast(packed, b.cx.ty(&format!("i{}", bits * run)))).collect();
        let last = b.rolled(run, &integers, |b, column, integers| {
            let own = Self { within_run: Some(column), ..first.for_thread(b, [b.i32(0), column]) };
            let next = |(index, &integer): (usize, &Value)| {
                let rest = b.binary("llvm.lshr", integer, b.int_like(integer.ty(), bits as i64));
                visit(b, &own, index, integer).map_or(rest, |top| b.binary("llvm.or", rest, top))
            };
            integers.iter().enumerate().map(next).collect()
        });
        last.into_iter().map(|integer| b.bitcast(integer, runs[0].ty())).collect()
    }

    /// Whether all of a tile of this shape lies inside.
    fn holds(&self, b: Builder<'_>, shape: [usize; 2]) -> Value {
        if self.selection.is_some() {
            return b.int("i1", 0);
        }
        b.binary("llvm.and", self.contains(b, [0, 0]), self.contains(b, shape.map(|size| size - 1)))
    }

    /// Whether every run of a tile of this shape is aligned, and wholly inside or wholly outside.
    pub fn allows_runs(&self, b: Builder<'_>, [rows, columns]: [usize; 2], run: usize) -> Value {
        if self.is_aligned {
            return self.selection.as_ref().map_or_else(|| b.int("i1", 1), |selection| selection.has_whole_runs);
        }
        let divides = |step: usize, value: Value| b.compare("eq", b.rem(value, step), b.int("i64", 0));
        let Extent { start, size } = self.extents[COLUMN];
        let no_ragged_end = b.binary(
            "llvm.or",
            divides(run, b.binary("llvm.sub", size, start)),
            b.compare("sle", b.add(start, columns), size),
        );
        let no_ragged_start = b.binary("llvm.or", divides(run, start), b.compare("sge", start, b.int("i64", 0)));
        let mut tests = vec![no_ragged_end, no_ragged_start, b.compare("eq", self.strides[COLUMN], b.int("i64", 1))];
        tests.extend((rows > 1 || self.picks_rows()).then(|| divides(run, self.strides[ROW])));
        tests.extend(self.selection.as_ref().map(|selection| selection.has_whole_runs));
        tests
            .into_iter()
            .fold(divides(run * self.element_bytes, b.to_word(self.start)), |all, test| b.binary("llvm.and", all, test))
    }
}

/// The results of masked loads. LLVM would move a cast of one into its branch, and each load would wait for the last.
fn issued_together(b: Builder<'_>, loaded: Vec<Value>) -> Vec<Value> {
    let (ty, word) = (loaded[0].ty(), b.cx.ty("i32"));
    if bytes_of(ty) > 4 {
        return loaded;
    }
    let words: Vec<Value> = loaded.into_iter().map(|value| b.resize(value, word, "llvm.zext")).collect();
    words.chunks(32).flat_map(|words| pin(b, words)).map(|value| b.resize(value, ty, "llvm.zext")).collect()
}

/// The offsets at which a thread's runs start.
pub(super) fn run_starts(layout: &Layout, run: usize) -> Vec<[usize; 2]> {
    layout.registers().into_iter().filter(|at| at[COLUMN] % run == 0).collect()
}

impl<'c> Lowerer<'_, 'c> {
    pub(super) fn load(&self, b: Builder<'c>, op: Op, layout: &Layout) -> Tile {
        let window = Window::of(b, op).cut_to(b, self.plan.real_shapes.get(&op.result(0)));
        let (read, rank) = (self.plan.masks.read(op.result(0)), op.operand(0).ty().shape().len());
        let span = |axis: usize| {
            let per_element = if op.is(Opcode::LoadInt4) && axis == COLUMN { 2 } else { 1 };
            let Extent { start, size } = window.extents[axis];
            let extent = Extent { start: b.mul(start, per_element), size: b.mul(size, per_element) };
            Span {
                bounds: if op.has_attr("padded") { Bounds::everything(b) } else { extent.bounds(b) },
                origin: extent.start,
            }
        };
        let spans = [ROW, COLUMN].map(|axis| (read[axis] && rank + axis > 1).then(|| span(axis)));
        let mask = Mask { spans, bits: None };
        if is_staged(op) {
            return Tile::unread(b, op, layout).with_mask(mask);
        }
        if op.is(Opcode::Load) {
            return Tile::new(layout, self.load_window(b, &window, layout, to_register(b, op.operand(1))))
                .with_mask(mask);
        }
        let halve = |bit: Bit| if bit.axis == COLUMN { Bit::column(bit.step / 2) } else { bit };
        let of_bytes = layout.map([layout.shape()[ROW], layout.shape()[COLUMN] / 2], |_, bit| bit.map(halve));
        let (four, shift) = (b.int("i8", 4), if op.has_attr("signed") { "llvm.ashr" } else { "llvm.lshr" });
        let nibbles = |byte: Value| [b.binary("llvm.shl", byte, four), byte].map(|high| b.binary(shift, high, four));
        Tile::new(
            layout,
            self.load_window(b, &window, &of_bytes, b.int("i8", 0)).into_iter().flat_map(nibbles).collect(),
        )
        .with_mask(mask)
    }

    pub(super) fn load_window(&self, b: Builder<'c>, window: &Window, layout: &Layout, fill: Value) -> Vec<Value> {
        let (register, run) = (register_type(b.cx, fill.ty()), layout.run(16 / window.element_bytes));
        let (starts, origin, bits) = (run_starts(layout, run), self.origin(b, layout), 8 * window.element_bytes);
        let read = |b: Builder<'c>, own: &Window, at: [usize; 2], fill: Value, run: usize| {
            let load = |b: Builder<'c>| vec![b.load_aligned(own.address(b, at), fill.ty(), run * window.element_bytes)];
            b.choose(own.contains(b, at), &[fill.ty()], load, |_| vec![fill])[0]
        };
        let (one, whole) = (pack(b, &[fill]), pack(b, &vec![fill; run]));
        let by_run =
            |b: Builder<'c>, window: Window| starts.iter().map(|&at| read(b, &window, at, whole, run)).collect();
        let by_element = |b: Builder<'c>| {
            window.each_column(b, origin, &vec![whole; starts.len()], run, |b, own, index, rest| {
                let element = b.resize(read(b, own, starts[index], one, 1), rest.ty(), "llvm.zext");
                Some(b.binary("llvm.shl", element, b.int_like(rest.ty(), (bits * (run - 1)) as i64)))
            })
        };
        let runs = if run == 1 && starts.len() >= MANY {
            let own = window.for_thread(b, origin);
            let all = |b: Builder<'c>| {
                starts.iter().map(|&at| b.load_aligned(own.address(b, at), one.ty(), own.element_bytes)).collect()
            };
            let some = |b: Builder<'c>| issued_together(b, by_run(b, window.for_thread(b, origin)));
            b.choose(window.holds(b, layout.shape()), &vec![one.ty(); starts.len()], all, some)
        } else if run == 1 {
            by_run(b, window.for_thread(b, origin))
        } else {
            let aligned = |b: Builder<'c>| by_run(b, window.contiguous(b).for_thread(b, origin));
            b.choose_unless_certain(
                window.allows_runs(b, layout.shape(), run),
                &vec![whole.ty(); starts.len()],
                aligned,
                by_element,
            )
        };
        runs.into_iter().flat_map(|packed| unpack(b, packed, register, run)).collect()
    }

    /// Asks for the whole 16-byte pieces of the span that lie inside the memref.
    pub(super) fn prefetch(&self, b: Builder<'c>, op: Op) {
        if !self.unit.has(Feature::Tma) || !matches!(op.operand(0).ty().address_space(), Some(0 | 1)) {
            return;
        }
        self.as_leader(b, op.named_scope(), |b| {
            let window = Window::of(b, op);
            let Bounds { first, end } = window.bounds[COLUMN];
            let end = b.binary("llvm.intr.smin", end, b.i32(int_attr(op, "count") as i64));
            let [first, end] = [(first, 15), (end, 0)].map(|(column, rounding)| {
                let bytes = b.mul(b.resize(column, b.cx.ty("i64"), "llvm.zext"), window.element_bytes);
                b.binary("llvm.and", b.add(b.to_word(b.advance(window.start, bytes)), rounding), b.int("i64", -16))
            });
            let is_adjacent = b.compare("eq", window.strides[COLUMN], b.int("i64", 1));
            let has_row = b.binary("llvm.and", window.bounds[ROW].contains(b, 0), is_adjacent);
            b.when(b.binary("llvm.and", has_row, b.compare("ult", first, end)), |b| {
                let bytes = b.resize(b.binary("llvm.sub", end, first), b.cx.ty("i32"), "llvm.zext");
                let address = b.value("llvm.inttoptr", &[first], b.cx.ty("!llvm.ptr<1>"));
                b.op("nvvm.cp.async.bulk.prefetch").operands(&[address, bytes]).build();
            });
        });
    }

    pub(super) fn store(&mut self, b: Builder<'c>, op: Op) -> Result<()> {
        let (tile, window) =
            (self.operand(b, op, 0)?, Window::of(b, op).cut_to(b, self.plan.real_shapes.get(&op.operand(0))));
        self.write_window(b, &window, &tile, |b, value, address, bytes| b.store_aligned(value, address, bytes));
        Ok(())
    }

    /// `access` takes packed elements, their address, and their bytes.
    pub(super) fn write_window(
        &self,
        b: Builder<'c>,
        window: &Window,
        tile: &Tile,
        access: impl Fn(Builder<'c>, Value, Value, usize),
    ) {
        let (layout, origin, run) =
            (&tile.layout, self.origin(b, &tile.layout), tile.layout.run(16 / window.element_bytes));
        let starts = run_starts(layout, run);
        let runs: Vec<Value> = starts.iter().map(|&at| pack(b, &tile.run(at, run))).collect();
        let write = |b: Builder<'c>, own: &Window, index: usize, value: Value, run: usize| {
            b.when(own.contains(b, starts[index]), |b| {
                access(b, value, own.address(b, starts[index]), run * own.element_bytes)
            });
        };
        let by_run = |b: Builder<'c>, own: Window| {
            runs.iter().enumerate().for_each(|(index, &packed)| write(b, &own, index, packed, run));
            Vec::new()
        };
        let by_element = |b: Builder<'c>| {
            window.each_column(b, origin, &runs, run, |b, own, index, rest| {
                write(b, own, index, b.resize(rest, b.cx.ty(&format!("i{}", 8 * own.element_bytes)), "llvm.zext"), 1);
                None
            });
            Vec::new()
        };
        self.as_owner(b, layout, |b| {
            let aligned = |b: Builder<'c>| by_run(b, window.contiguous(b).for_thread(b, origin));
            if run == 1 && starts.len() >= MANY {
                let own = window.for_thread(b, origin);
                let all = |b: Builder<'c>| {
                    let elements = runs.iter().zip(&starts);
                    elements.for_each(|(&value, &at)| access(b, value, own.address(b, at), own.element_bytes));
                    Vec::new()
                };
                b.choose(window.holds(b, layout.shape()), &[], all, |b| by_run(b, window.for_thread(b, origin)))
            } else if run == 1 {
                by_run(b, window.for_thread(b, origin))
            } else {
                b.choose_unless_certain(window.allows_runs(b, layout.shape(), run), &[], aligned, by_element)
            };
        });
    }
}

impl Builder<'_> {
    /// [`choose`](Self::choose), with no code for `other` if the condition is the constant `true`.
    fn choose_unless_certain(
        self,
        condition: Value,
        types: &[Type],
        usual: impl FnOnce(Self) -> Vec<Value>,
        other: impl FnOnce(Self) -> Vec<Value>,
    ) -> Vec<Value> {
        if condition.constant() == Some(1) { usual(self) } else { self.choose(condition, types, usual, other) }
    }

    /// [`count`](Self::count) from zero, in a loop that is not to be unrolled.
    pub(super) fn rolled(
        self,
        rounds: usize,
        carried: &[Value],
        body: impl FnOnce(Self, Value, &[Value]) -> Vec<Value>,
    ) -> Vec<Value> {
        self.count(self.i32(0), self.i32(rounds as i64), carried, |b, round, carried| {
            round
                .owner()
                .and_then(Block::parent)
                .into_iter()
                .for_each(|it| it.set_attr("loop_annotation", b.cx.attr(ROLLED)));
            body(b, round, carried)
        })
    }
}

impl Tile {
    /// What a load gives whose mask is all that is used.
    pub(super) fn unread(b: Builder<'_>, load: Op, layout: &Layout) -> Self {
        Self::new(layout, vec![b.zero(register_type(b.cx, load.result(0).ty().element())); layout.registers().len()])
    }
}
