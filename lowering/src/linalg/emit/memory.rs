//! Loads, stores, and the parameters that they need.
//!
//! The host gives each access a view of its own, with an axis for each variable. So a slice, a transpose or a reshape is an
//! ordinary tile load, whose edges are those of the loops, and which TMA can make.

use mosaic_dialect::Opcode;

use super::{At, Emitted, Emitter, shape_of};
use crate::ir::{Builder, Cx, Type, Value};
use crate::linalg::graph::{Graph, Source};
use crate::linalg::schedule::Style;
use crate::linalg::terms::{Kind, NodeId, Term};
use crate::linalg::types::{self, DYNAMIC};

#[derive(Clone, PartialEq)]
pub(in crate::linalg) struct View {
    pub node: NodeId,
    pub is_written: bool,
    offset: Term,
    sizes: Vec<Term>,
    strides: Vec<Term>,
}

#[derive(Clone, PartialEq)]
pub(in crate::linalg) enum Param {
    Scalar(Term),
    View(View),
}

impl View {
    /// The offset, the sizes and the strides, where the view's type can have them.
    fn fixed(&self, graph: &Graph<'_>) -> [Vec<Option<i64>>; 3] {
        let each =
            |all: &[Term], least: i64| all.iter().map(|&it| graph.terms.fixed(it).filter(|&it| it >= least)).collect();
        [each(&[self.offset], 0), each(&self.sizes, 0), each(&self.strides, 1)]
    }

    fn ty(&self, cx: &Cx, graph: &Graph<'_>) -> Type {
        let [offset, sizes, strides] = self.fixed(graph);
        types::strided(cx, &sizes, &strides, offset[0], types::stored(cx, graph.nodes[self.node].element))
    }

    /// Takes the view of its tensor's memory. `number` computes what its type does not have.
    pub fn take(
        &self,
        b: Builder<'_>,
        graph: &Graph<'_>,
        memory: Value,
        mut number: impl FnMut(Term) -> Value,
    ) -> Value {
        let (mut op, mut groups) = (b.op("memref.reinterpret_cast"), vec![vec![memory]]);
        let names = ["static_offsets", "static_sizes", "static_strides"];
        for ((name, fixed), all) in
            names.into_iter().zip(self.fixed(graph)).zip([&[self.offset][..], &self.sizes, &self.strides])
        {
            groups.push(
                all.iter().zip(&fixed).filter(|(_, fixed)| fixed.is_none()).map(|(&term, _)| number(term)).collect(),
            );
            op = op.attr(name, b.cx.i64_array_attr(&fixed.iter().map(|it| it.unwrap_or(DYNAMIC)).collect::<Vec<_>>()));
        }
        op.operand_groups(&groups.iter().map(Vec::as_slice).collect::<Vec<_>>()).value(self.ty(b.cx, graph))
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Way {
    Window,
    Rows,
    Elements,
}

/// How a tile meets memory.
struct Access {
    way: Way,
    view: Value,
    /// The op's last operands.
    position: Vec<Value>,
    /// With the frame of the tile as it lies in memory.
    at: At,
    is_flipped: bool,
    /// Where it accesses anything, if the view's edges do not say.
    condition: Option<Value>,
}

impl<'c> Emitter<'_, 'c> {
    pub(super) fn param(&mut self, param: Param) -> Value {
        if let Some((_, value)) = self.params.iter().find(|(own, _)| *own == param) {
            return *value;
        }
        let ty = match &param {
            Param::Scalar(term) => self.terms.ty(*term),
            Param::View(view) => view.ty(self.cx, self.graph),
        };
        let value =
            self.function.body().expect("the kernel was made with a body").add_argument(ty, self.function.loc());
        self.params.push((param, value));
        value
    }

    fn view(&mut self, node: NodeId, is_written: bool, offset: Term, axes: &[[Term; 2]]) -> Value {
        let (graph, terms, b) = (self.graph, self.terms, self.scopes[0]);
        let offset = graph.memory(node).map_or(offset, |memory| terms.add(memory.offset, offset));
        let (sizes, strides) = axes.iter().map(|&[size, stride]| (size, stride)).unzip();
        let view = View { node, is_written, offset, sizes, strides };
        let Source::Table(elements) = graph.nodes[node].source else { return self.param(Param::View(view)) };
        let (cx, name, function) = (self.cx, format!("table_{}", self.tables.len()), self.function);
        let table = *self.tables.entry(node).or_insert_with(|| {
            let ty = types::memref(cx, &graph.nodes[node].op.result(0).ty().shape(), graph.nodes[node].element);
            let global = cx.before(function).op("memref.global").attr("sym_name", cx.string_attr(&name));
            let global = global.attr("sym_visibility", cx.string_attr("private")).attr("type", cx.type_attr(ty));
            global
                .attr("initial_value", elements)
                .attr_text("constant", "unit")
                .attr_text("alignment", "16 : i64")
                .build();
            types::as_stored(b, b.op("memref.get_global").attr("name", cx.symbol_attr(&name)).value(ty))
        });
        view.take(b, graph, table, |term| self.size(b, term))
    }

    fn flat_view(&mut self, node: NodeId, is_written: bool) -> Value {
        self.view(node, is_written, self.terms.int(0), &[[self.graph.span(node), self.terms.int(1)]])
    }

    pub(super) fn whole(&mut self, node: NodeId) -> Value {
        let axes: Vec<[Term; 2]> =
            self.graph.shape(node).into_iter().zip(self.graph.strides(node)).map(Into::into).collect();
        self.view(node, false, self.terms.int(0), &axes)
    }

    /// An offset into a tensor, in as few bits as any element's needs.
    fn position(&mut self, node: NodeId, offset: Term, at: &At) -> Emitted<Value> {
        self.index(offset, at, self.terms.fits_32_bits(self.graph.span(node)))
    }

    fn access(&mut self, b: Builder<'c>, place: Term, at: &At, is_written: bool) -> Emitted<Access> {
        let (terms, [zero, one]) = (self.terms, [0, 1].map(|value| self.terms.int(value)));
        let Kind::Load { node, offset, guard } = *terms.kind(place) else { return Err("it is not in memory") };
        let (linear, frame) = (terms.linear(offset), self.frame_of(&terms.vars(place), at)?);
        let stride = |var: Term| linear.strides.get(&var).copied().unwrap_or(zero);
        let is_contiguous = |var: &Term| stride(*var) == one && !terms.depends(linear.rest, *var);
        let is_flipped =
            frame[0].filter(is_contiguous).is_some() && frame[1].is_some_and(|column| !is_contiguous(&column));
        let at = at.framed(if is_flipped { [frame[1], frame[0]] } else { frame });
        let (shape, mut condition) =
            (self.shape(at.frame, &at), guard.map(|guard| self.value(guard, &at)).transpose()?);
        let masked = |tile: Value, shape: [i64; 2], condition: Option<Value>| {
            let tile = b.spread(tile, shape);
            condition.map_or(tile, |it| b.value(Opcode::OnlyWhere.name(), &[tile, b.spread(it, shape)], tile.ty()))
        };
        let column = at.frame[1].filter(|var| is_contiguous(var) && guard.is_none_or(|it| !terms.depends(it, *var)));
        // Only rows can be loaded ahead of a product under a condition.
        let has_padded_rows =
            self.schedule.style == Style::Product && guard.is_some() && column.and(at.frame[0]).is_some();
        let (way, view, position) = if linear.rest == zero && !has_padded_rows {
            let mut vars: Vec<Term> =
                linear.strides.keys().copied().filter(|&var| !at.frame.contains(&Some(var))).collect();
            vars.sort_by(|&a, &b| terms.estimate(stride(b)).total_cmp(&terms.estimate(stride(a))));
            vars.extend(at.frame.iter().flatten());
            let mut axes: Vec<[Term; 2]> = vars.iter().map(|&var| [terms.extent(var), stride(var)]).collect();
            let mut origin: Vec<Value> =
                vars.iter().map(|&var| Ok(self.bindings[self.binding(var, &at)?].start)).collect::<Emitted<_>>()?;
            if at.frame[1].is_none() {
                axes.push([one, one]);
                origin.push(b.index(0));
            }
            // The loops keep these inside, so they need no check.
            for index in origin.iter_mut().rev().skip(2) {
                *index = b.value(Opcode::MaskedIndex.name(), &[*index], index.ty());
            }
            (Way::Window, self.view(node, is_written, linear.base, &axes), origin)
        } else if let Some(column) = column {
            let split = |pitch: Term| {
                let [row, shift] = terms.divide(terms.sub(offset, column), pitch);
                let is_within = terms.fixed(shift).is_some() && (shift == zero || terms.fixed(pitch).is_some());
                (is_within && pitch != zero).then_some([pitch, row, shift])
            };
            let [pitch, row, shift] =
                self.graph.strides(node).into_iter().chain([one]).find_map(split).ok_or("it has no rows")?;
            let axes = [[terms.pieces(self.graph.span(node), pitch), pitch], [terms.extent(column), one]];
            condition = b.both(condition, self.edge(b, &at, 0)?);
            let rows = masked(self.position(node, row, &at)?, [shape[0], 1], condition);
            (
                Way::Rows,
                self.view(node, is_written, shift, &axes),
                vec![rows, self.bindings[self.binding(column, &at)?].start],
            )
        } else {
            condition = b.both(condition, self.edges(b, &at)?);
            (
                Way::Elements,
                self.flat_view(node, is_written),
                vec![masked(self.position(node, offset, &at)?, shape, condition)],
            )
        };
        Ok(Access { way, view, position, at, is_flipped, condition })
    }

    /// The memref and the index of one element.
    fn element(&mut self, b: Builder<'c>, place: Term, at: &At, is_written: bool) -> Emitted<[Value; 2]> {
        let Kind::Load { node, offset, .. } = *self.terms.kind(place) else { return Err("it is not in memory") };
        let position = self.position(node, offset, at)?;
        Ok([self.flat_view(node, is_written), b.value("arith.index_cast", &[position], self.cx.ty("index"))])
    }

    pub(super) fn load(&mut self, b: Builder<'c>, place: Term, at: &At) -> Emitted<Value> {
        let element = types::stored(self.cx, self.terms.ty(place));
        let zero = |this: &mut Self| this.value(this.terms.zero(element), at);
        if !self.is_tiled() {
            let operands = self.element(b, place, at, false)?;
            let load = |b: Builder<'c>| vec![b.value("memref.load", &operands, element)];
            let Kind::Load { guard: Some(guard), .. } = *self.terms.kind(place) else { return Ok(load(b)[0]) };
            let zero = zero(self)?;
            return Ok(b.choose(self.value(guard, at)?, &[element], load, |_| vec![zero])[0]);
        }
        let (Access { way, view, position, at, is_flipped, condition }, zero) =
            (self.access(b, place, at, false)?, zero(self)?);
        let shape = self.shape(at.frame, &at);
        let (ty, orient) =
            (b.tile_or_scalar(Some(shape), element), |tile| if is_flipped { b.flipped(tile) } else { tile });
        if way == Way::Window {
            let (predicate, code) =
                (condition.map(|it| b.spread(it, shape)), condition.map_or(Opcode::Load, |_| Opcode::LoadIf));
            let load = b.op(code.name()).operands(&[view, zero]).operands(predicate.as_slice()).operands(&position);
            return Ok(orient(load.attr_text("padded", "unit").value(ty)));
        }
        let code = if way == Way::Rows { Opcode::LoadRows } else { Opcode::LoadElements };
        let tile = b.op(code.name()).operands(&[view]).operands(&position).value(ty);
        let condition = if way == Way::Rows { b.both(condition, self.edge(b, &at, 1)?) } else { condition };
        let padded = orient(b.unless_outside(condition, tile, zero));
        self.gathered.extend((way == Way::Rows).then(|| (padded, orient(tile))));
        Ok(padded)
    }

    /// Computes all the values before it stores any, since a memref may be updated in place.
    pub(super) fn store(&mut self, b: Builder<'c>, stores: &[[Term; 2]], at: &At) -> Emitted<()> {
        let values: Vec<Value> = stores.iter().map(|&[_, value]| self.value(value, at)).collect::<Emitted<_>>()?;
        for (&[place, _], value) in stores.iter().zip(values) {
            if !self.is_tiled() {
                let operands = self.element(b, place, at, true)?;
                b.op("memref.store").operands(&[value]).operands(&operands).build();
                continue;
            }
            let Access { way, view, position, at, is_flipped, .. } = self.access(b, place, at, true)?;
            let (value, shape) = (if is_flipped { b.flipped(value) } else { value }, self.shape(at.frame, &at));
            if shape_of(value).is_some_and(|own| own[0] > shape[0] || own[1] > shape[1]) {
                return Err("its elements share their places");
            }
            if matches!(*self.terms.kind(place), Kind::Load { node, .. } if self.graph.memory(node).is_some()) {
                b.op(Opcode::Sync.name()).attr("scope", self.cx.string_attr("block")).build();
            }
            let code = match way {
                Way::Window => Opcode::Store,
                Way::Rows => Opcode::StoreRows,
                Way::Elements => Opcode::StoreElements,
            };
            b.op(code.name()).operands(&[b.spread(value, shape), view]).operands(&position).build();
        }
        Ok(())
    }
}
