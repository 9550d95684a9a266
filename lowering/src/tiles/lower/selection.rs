//! Loads and stores that pick rows by their numbers, or elements by a predicate. They keep the wide accesses of the others.

use std::collections::HashMap;
use std::rc::Rc;

use mosaic_dialect::Role;
use mosaic_layout::{COLUMN, Layout, ROW};

use super::Lowerer;
use super::elements::Fit;
use super::global::{Window, run_starts};
use super::mask::{Mask, Span, pairwise};
use super::tile::{Bounds, Tile, register_type, to_register};
use crate::Result;
use crate::ir::{Builder, Op, Value};

/// What one thread accesses of a [`Window`].
pub(super) struct Selection {
    /// For each of its rows, the bytes from row 0 to the one that it picks. It is empty if the rows are in order.
    pub rows: HashMap<usize, Value>,
    /// For each of its runs, an `i32` with a bit for each element that it accesses.
    bits: HashMap<[usize; 2], Value>,
    /// Whether it accesses all or nothing of each run.
    pub has_whole_runs: Value,
}

impl Selection {
    pub fn new(b: Builder<'_>, rows: HashMap<usize, Value>, wanted: &Tile, run: usize) -> Self {
        let (word, mut has_whole_runs) = (b.cx.ty("i32"), b.int("i1", 1));
        let of_run = |at: [usize; 2]| {
            let flags = wanted.run(at, run);
            if flags.iter().all(|&flag| flag == flags[0]) {
                return (at, b.resize(flags[0], word, "llvm.sext"));
            }
            let shifted = flags.iter().zip(0..).map(|(&flag, bit)| b.select(flag, b.i32(1 << bit), b.i32(0)));
            let bits = shifted.fold(b.i32(0), |bits, bit| b.binary("llvm.or", bits, bit));
            let [none, all] = [0, (1 << run) - 1].map(|whole| b.compare("eq", bits, b.i32(whole)));
            has_whole_runs = b.binary("llvm.and", has_whole_runs, b.binary("llvm.or", none, all));
            (at, bits)
        };
        let bits = run_starts(&wanted.layout, run).into_iter().map(of_run).collect();
        Self { rows, bits, has_whole_runs }
    }

    /// Whether it accesses this element of the run that starts `at`.
    pub fn has(&self, b: Builder<'_>, at: [usize; 2], element: Option<Value>) -> Value {
        let bits = element.map_or(self.bits[&at], |element| b.binary("llvm.lshr", self.bits[&at], element));
        b.resize(bits, b.cx.ty("i1"), "llvm.zext")
    }
}

impl<'c> Lowerer<'_, 'c> {
    /// The operand that has this role, if `op` has one.
    pub(super) fn operand_in(&mut self, b: Builder<'c>, op: Op, role: Role) -> Result<Option<Tile>> {
        (0..op.operands().len()).find(|&at| op.role(at) == Some(role)).map(|at| self.operand(b, op, at)).transpose()
    }

    /// The mask that has an element where `predicate` is present and holds.
    fn holding(&self, b: Builder<'c>, predicate: &Tile) -> Mask {
        let spans = [Some(Span::nowhere(b)); 2];
        predicate.mask.clone().intersection(b, &Mask::with_bits(spans, &predicate.layout, predicate.registers.clone()))
    }

    pub(super) fn only_where(&mut self, b: Builder<'c>, op: Op) -> Result<Tile> {
        let (tile, predicate) = (self.operand(b, op, 0)?, self.operand(b, op, 1)?);
        let mask = tile.mask.clone().intersection(b, &self.holding(b, &predicate));
        Ok(tile.with_mask(mask))
    }

    /// The window in which `op` accesses `tile`, within `mask`. With it comes the mask that its rows or its predicate make.
    pub(super) fn select(
        &mut self,
        b: Builder<'c>,
        op: Op,
        (tile, layout): (Value, &Layout),
        mask: &Mask,
    ) -> Result<(Window, Mask)> {
        let (mut window, mut real) = (Window::of(b, op), self.plan.real_shapes.get(&tile).copied());
        let (mut rows, mut own, mut inside) = (HashMap::new(), Mask::default(), None);
        if let Some(predicate) = self.operand_in(b, op, Role::Predicate)? {
            own = self.holding(b, &predicate);
        }
        if let Some(numbers) = self.operand_in(b, op, Role::Rows)? {
            let sizes = b.memref_parts(op.the(Role::Memref)).sizes;
            let real_rows = self.real_part(b, op.the(Role::Rows));
            let present = self.present(b, &numbers.mask.clone().intersection(b, &real_rows), &numbers.layout);
            let (mut fit, mut wanted) = (Fit::new(b, sizes[sizes.len() - 2]), Vec::new());
            for ((&number, present), row) in numbers.registers.iter().zip(present).zip(layout.offsets(ROW)) {
                let (number, is_wanted) = fit.admit(b, number, present);
                rows.insert(row, window.row_offset(b, number));
                wanted.push(is_wanted);
            }
            fit.check(self, b, "row {} is outside a tensor of {} rows");
            inside = Some(Tile::new(&numbers.layout, wanted).broadcast(b, layout).registers);
            // An index outside one of the leading axes leaves no rows.
            let whole = Span::nowhere(b);
            let end = b.select(window.bounds[ROW].contains(b, 0), whole.bounds.end, whole.bounds.first);
            let any =
                Mask { spans: [Some(Span { bounds: Bounds { end, ..whole.bounds }, ..whole }), None], bits: None };
            own = numbers.mask.broadcast(b, numbers.layout.shape(), layout).intersection(b, &any);
            own.spans[COLUMN] = own.spans[COLUMN].map(|span| Span { origin: whole.origin, ..span });
            real = real.map(|[_, columns]| [usize::MAX >> 2, columns]);
        }
        window = window.cut_to(b, real.as_ref());
        let counted = match inside {
            Some(_) => own.along([true, false]).intersection(b, mask),
            None => own.clone().intersection(b, mask),
        };
        if !counted.is_empty() {
            let present = self.present(b, &counted, layout);
            let wanted = inside.map_or(present.clone(), |inside| pairwise(b, "llvm.and", &present, &inside));
            let run = layout.run(16 / window.element_bytes);
            window.selection = Some(Rc::new(Selection::new(b, rows, &Tile::new(layout, wanted), run)));
        }
        Ok((window, own))
    }

    pub(super) fn load_selected(&mut self, b: Builder<'c>, op: Op, layout: &Layout) -> Result<Tile> {
        let (window, own) = self.select(b, op, (op.result(0), layout), &Mask::default())?;
        let zero = || b.zero(register_type(b.cx, op.result(0).ty().element()));
        let fill = op.all(Role::Fill).first().map_or_else(zero, |&fill| to_register(b, fill));
        let has_row_origin = op.all(Role::Origin).len() > 1 && op.all(Role::Rows).is_empty();
        let span = |axis: usize| {
            let bounds = if op.has_attr("padded") { Bounds::everything(b) } else { window.bounds[axis] };
            Span { bounds, origin: window.extents[axis].start }
        };
        let edges = Mask { spans: [has_row_origin.then(|| span(ROW)), Some(span(COLUMN))], bits: None };
        let mask = if op.has_attr("padded") { edges } else { edges.intersection(b, &own) };
        if crate::tiles::infer::is_staged(op) {
            return Ok(Tile::unread(b, op, layout).with_mask(mask));
        }
        Ok(Tile::new(layout, self.load_window(b, &window, layout, fill)).with_mask(mask))
    }

    pub(super) fn store_selected(&mut self, b: Builder<'c>, op: Op) -> Result<()> {
        let tile = self.operand(b, op, 0)?;
        let (window, _) = self.select(b, op, (op.operand(0), &tile.layout), &Mask::default())?;
        self.write_window(b, &window, &tile, |b, value, address, bytes| b.store_aligned(value, address, bytes));
        Ok(())
    }
}
