//! A kernel's function, and what each of its blocks takes.

use super::folds::Round;
use super::{At, Binding, Emitted, Emitter, Param, divide, widened};
use crate::ir::{Attr, Builder, Cx, Loc, Op, Type, Value};
use crate::linalg::graph::Graph;
use crate::linalg::schedule::{Schedule, Style};
use crate::linalg::terms::Term;
use crate::tiles::{GENERATED, PERSISTENT};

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
    if schedule.cluster > 1 {
        function.set_attr("known_cluster_size", cx.i32_array_attr(&[schedule.cluster as i32, 1, 1]));
    }
    function.set_attr(GENERATED, cx.attr("unit"));
    if schedule.is_persistent {
        function.set_attr(PERSISTENT, cx.attr("unit"));
    }
    let b = cx.before(cx.at_end(function.regions()[0].append_block(&[], loc), loc).op("gpu.return").build());

    let (bindings, wholes, done, params, tables, gathered, totals) = Default::default();
    let (terms, scopes) = (&graph.terms, vec![b]);
    let mut emitter = Emitter {
        cx,
        graph,
        terms,
        schedule,
        function,
        scopes,
        bindings,
        wholes,
        done,
        params,
        tables,
        gathered,
        totals,
    };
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

    fn tiles(&mut self, mut b: Builder<'c>) -> Emitted<Term> {
        let (schedule, terms, column) = (self.schedule, self.terms, self.schedule.columns.last().copied());
        let mut spread: Vec<(Term, i64)> = schedule.batch.iter().map(|&var| (var, 1)).collect();
        spread.extend(schedule.row.map(|row| (row, schedule.tile[0])));
        spread.extend(column.filter(|_| schedule.style != Style::Rows).map(|column| (column, schedule.tile[1])));
        let counts: Vec<Term> = spread
            .iter()
            .map(|&(var, length)| terms.pieces(terms.extent(var), terms.int(self.stride(var, length))))
            .collect();

        // A launch has fewer than 2³¹ blocks.
        let (word, total) = (self.cx.ty("i32"), terms.product(&counts));
        let narrow = |value: Value| b.value("arith.index_cast", &[value], word);
        let sizes: Vec<Value> = counts.iter().map(|&count| narrow(self.size(b, count))).collect();
        let cluster = b.integer(word, schedule.cluster);
        let ([mut rest, rank], [clusters, _]) =
            (divide(b, narrow(id(b, "gpu.block_id")), cluster), divide(b, narrow(id(b, "gpu.grid_dim")), cluster));
        // A block that stays takes a long row and then a short one, so that all have as much to do.
        let together = if schedule.is_persistent && schedule.is_reversed { 2 } else { 1 };
        let total = terms.quotient(total, terms.int(together));
        if schedule.is_persistent {
            (b, rest) = looped(b, [rest, narrow(self.size(b, total)), clusters]);
            if together > 1 {
                let first = b.binary("arith.addi", rest, rest);
                (b, rest) = looped(b, [first, b.binary("arith.addi", first, b.integer(word, 2)), b.integer(word, 1)]);
            }
            self.scopes[0] = b;
        }
        let mut numbers = Vec::new();
        for (at, &size) in sizes.iter().enumerate().rev() {
            let [outer, own] = if at == 0 { [rest; 2] } else { divide(b, rest, size) };
            numbers.insert(0, own);
            rest = outer;
        }
        if let ([.., row, column], &[.., rows, columns], Style::Product) =
            (&mut numbers[..], &sizes[..], schedule.style)
        {
            [*row, *column] = in_bands(b, [*row, *column], [rows, columns], BAND / schedule.cluster);
        }
        let mut at = At { bindings: Vec::new(), frame: [schedule.row, column] };
        for (((var, length), mut number), size) in spread.into_iter().zip(numbers).zip(sizes) {
            if Some(var) == schedule.row && schedule.is_reversed {
                let [pair, second] = divide(b, number, b.integer(word, together));
                let late = b.binary("arith.subi", b.binary("arith.subi", size, b.integer(word, 1)), pair);
                number = b.alike("arith.select", &[b.test("eq", second, b.integer(word, 0)), late, pair]);
            }
            if Some(var) == schedule.row && schedule.cluster > 1 {
                number = b.binary("arith.addi", b.binary("arith.muli", number, cluster), rank);
            }
            let start = b.binary("arith.muli", widened(b, number), b.index(length));
            at = self
                .bind_whole(&at, var, length)
                .unwrap_or_else(|| self.bind(&at, var, Binding { start, length, scope: 0, carried: Vec::new() }));
        }

        let blocks = terms.mul(total, terms.int(schedule.cluster));
        if schedule.style == Style::Product {
            return self.epilogue(b, &at).map(|()| blocks);
        }
        let swept = if schedule.style == Style::Rows { &schedule.columns[..] } else { &[] };
        let (inner, outer): (Vec<[Term; 2]>, Vec<[Term; 2]>) =
            schedule.stores.iter().partition(|&&[place, _]| swept.iter().any(|&var| terms.depends(place, var)));
        let round: Round<'_, 'a, 'c> = &|this, b, at, _| this.store(b, &inner, at).map(|()| Vec::new());
        if !inner.is_empty() {
            self.sweep(0, &at, (swept, schedule.tile[1]), &[], round)?;
        }
        self.store(b, &outer, &at)?;
        Ok(blocks)
    }
}

/// The body of a new loop with these bounds and this step, and its counter.
fn looped(b: Builder<'_>, bounds: [Value; 3]) -> (Builder<'_>, Value) {
    let op = b.op("scf.for").operands(&bounds).regions(1).build();
    let body = op.regions()[0].append_block(&[bounds[0].ty()], b.loc);
    (b.cx.before(b.cx.at_end(body, b.loc).op("scf.yield").build()), body.arguments()[0])
}

/// The row and the column of the tile that comes at this position, if tiles go down bands of `height` rows.
fn in_bands(b: Builder<'_>, [row, column]: [Value; 2], [rows, columns]: [Value; 2], height: i64) -> [Value; 2] {
    let height = b.integer(row.ty(), height);
    let [band, within] = divide(b, row, height);
    let first = b.binary("arith.muli", band, height);
    let height = b.binary("arith.minui", b.binary("arith.subi", rows, first), height);
    let [across, down] = divide(b, b.binary("arith.addi", b.binary("arith.muli", within, columns), column), height);
    [b.binary("arith.addi", first, down), across]
}
