//! A kernel's function, and what each of its blocks takes.

use super::folds::Round;
use super::{At, Binding, Emitted, Emitter, Param};
use crate::ir::{Attr, Builder, Cx, Loc, Op, Type, Value};
use crate::linalg::graph::Graph;
use crate::linalg::schedule::{Schedule, Style};
use crate::linalg::terms::Term;

/// Blocks take the tiles of a product in bands of this many rows, so that neighbours share the L2 cache.
const BAND: i64 = 8;

pub(in crate::linalg) struct Kernel {
    /// A module of its own around its `gpu.module`.
    pub holder: Op,
    pub module: Op,
    pub function: Op,
    pub params: Vec<Param>,
    pub blocks: Term,
    pub threads: i64,
}

/// An error says why tiles cannot do it.
pub(in crate::linalg) fn kernel(cx: &Cx, graph: &Graph<'_>, schedule: &Schedule, loc: Loc) -> Emitted<Kernel> {
    let (holder, name) = (cx.new_module(loc), cx.string_attr("kernel"));
    let module = cx.at_end(holder.body().ok_or("a module has no body")?, loc).op("gpu.module");
    let module = module.attr("sym_name", name).regions(1).build();
    let function = cx.at_end(module.regions()[0].append_block(&[], loc), loc).op("gpu.func").attr("sym_name", name);
    let block_size = cx.i32_array_attr(&[schedule.threads as i32, 1, 1]);
    let function = function.attr_text("gpu.kernel", "unit").attr("known_block_size", block_size).regions(1).build();
    let b = cx.before(cx.at_end(function.regions()[0].append_block(&[], loc), loc).op("gpu.return").build());

    let (bindings, wholes, done, params, tables, gathered) = Default::default();
    let (terms, scopes) = (&graph.terms, vec![b]);
    let mut emitter =
        Emitter { cx, graph, terms, schedule, function, scopes, bindings, wholes, done, params, tables, gathered };
    let blocks = if emitter.is_tiled() { emitter.tiles(b)? } else { emitter.threads(b)? };

    let types: Vec<Type> = emitter.params.iter().map(|(_, value)| value.ty()).collect();
    let params: Vec<Param> = emitter.params.into_iter().map(|(param, _)| param).collect();
    let access = |param: &Param| match param {
        Param::View(view) if graph.memory(view.node).is_none_or(|memory| !memory.is_shared) => {
            cx.attr(if view.is_written { r#"{mosaic.access = "write"}"# } else { r#"{mosaic.access = "read"}"# })
        }
        _ => cx.attr("{}"),
    };
    function.set_attr("function_type", cx.type_attr(cx.function_type(&types, &[])));
    function.set_attr("arg_attrs", cx.array_attr(&params.iter().map(access).collect::<Vec<Attr>>()));
    Ok(Kernel { holder, module, function, params, blocks, threads: schedule.threads })
}

fn id<'c>(b: Builder<'c>, name: &'c str) -> Value {
    b.op(name).attr_text("dimension", "#gpu<dim x>").value(b.cx.ty("index"))
}

/// The quotient and the remainder.
fn divide(b: Builder<'_>, number: Value, by: Value) -> [Value; 2] {
    ["arith.divui", "arith.remui"].map(|name| b.binary(name, number, by))
}

impl<'a, 'c> Emitter<'a, 'c> {
    /// Gives the number of blocks, as does the next.
    fn threads(&mut self, b: Builder<'c>) -> Emitted<Term> {
        let (schedule, count) = (self.schedule, self.terms.count(&self.schedule.batch));
        let first = b.binary("arith.muli", id(b, "gpu.block_id"), b.index(schedule.threads));
        let start = b.binary("arith.addi", first, id(b, "gpu.thread_id"));
        [self.scopes[0], _] = b.arms(b.test("slt", start, self.size(b, count)));
        let at =
            self.bind(&At::default(), schedule.batch[0], Binding { start, length: 1, scope: 0, carried: Vec::new() });
        self.store(self.scopes[0], &schedule.stores, &at)?;
        Ok(self.terms.pieces(count, self.terms.int(schedule.threads)))
    }

    fn tiles(&mut self, b: Builder<'c>) -> Emitted<Term> {
        let (schedule, terms, column) = (self.schedule, self.terms, self.schedule.columns.last().copied());
        let mut spread: Vec<(Term, i64)> = schedule.batch.iter().map(|&var| (var, 1)).collect();
        spread.extend(schedule.row.map(|row| (row, schedule.tile[0])));
        spread.extend(column.filter(|_| schedule.style != Style::Rows).map(|column| (column, schedule.tile[1])));
        let counts: Vec<Term> =
            spread.iter().map(|&(var, length)| terms.pieces(terms.extent(var), terms.int(length))).collect();

        let (mut rest, mut numbers) = (id(b, "gpu.block_id"), Vec::new());
        let sizes: Vec<Value> = counts.iter().map(|&count| self.size(b, count)).collect();
        for &size in sizes.iter().rev() {
            let [outer, own] = divide(b, rest, size);
            numbers.insert(0, own);
            rest = outer;
        }
        if let ([.., row, column], &[.., rows, columns], Style::Product) =
            (&mut numbers[..], &sizes[..], schedule.style)
        {
            let [band, within] = divide(b, *row, b.index(BAND));
            let first = b.binary("arith.muli", band, b.index(BAND));
            let height = b.binary("arith.minui", b.binary("arith.subi", rows, first), b.index(BAND));
            let [across, down] =
                divide(b, b.binary("arith.addi", b.binary("arith.muli", within, columns), *column), height);
            (*row, *column) = (b.binary("arith.addi", first, down), across);
        }
        let mut at = At { bindings: Vec::new(), frame: [schedule.row, column] };
        for ((var, length), number) in spread.into_iter().zip(numbers) {
            let start = b.binary("arith.muli", number, b.index(length));
            at = self
                .bind_whole(&at, var, length)
                .unwrap_or_else(|| self.bind(&at, var, Binding { start, length, scope: 0, carried: Vec::new() }));
        }

        let swept = if schedule.style == Style::Rows { &schedule.columns[..] } else { &[] };
        let (inner, outer): (Vec<[Term; 2]>, Vec<[Term; 2]>) =
            schedule.stores.iter().partition(|&&[place, _]| swept.iter().any(|&var| terms.depends(place, var)));
        let round: Round<'_, 'a, 'c> = &|this, b, at, _| this.store(b, &inner, at).map(|()| Vec::new());
        self.sweep(0, &at, (swept, schedule.tile[1]), &[], round)?;
        self.store(b, &outer, &at)?;
        Ok(terms.product(&counts))
    }
}
