//! Loops, and the folds that are not products.

use std::collections::HashMap;

use mosaic_dialect::Opcode;

use super::{At, Binding, Emitted, Emitter, shape_of};
use crate::ir::{Builder, Type, Value};
use crate::linalg::schedule::{Style, length};
use crate::linalg::terms::{Fold, Join, Kind, Term};

/// Takes what a loop carries, and gives the next values.
pub(super) type Round<'r, 'a, 'c> = &'r dyn Fn(&mut Emitter<'a, 'c>, Builder<'c>, &At, &[Value]) -> Emitted<Vec<Value>>;

/// Reduces each row of a tile with the op `name`.
pub(super) fn reduce_rows(b: Builder<'_>, name: &str, tile: Value) -> Value {
    let kind = match name.trim_start_matches("arith.") {
        own @ ("addf" | "addi" | "mulf" | "muli" | "andi" | "ori" | "xori") => &own[..own.len() - 1],
        own => own,
    };
    let ty = b.tile_or_scalar(shape_of(tile).map(|[rows, _]| [rows, 1]), tile.ty().element());
    b.op(Opcode::Reduce.name())
        .operands(&[tile])
        .attr("kind", b.cx.string_attr(kind))
        .attr_text("axis", "1 : i64")
        .value(ty)
}

impl<'a, 'c> Emitter<'a, 'c> {
    /// Runs `round` for all values of `vars`, with `length` of the last one's at a time.
    pub(super) fn sweep(
        &mut self,
        scope: usize,
        at: &At,
        (vars, length): (&[Term], i64),
        starts: &[Value],
        round: Round<'_, 'a, 'c>,
    ) -> Emitted<Vec<Value>> {
        let (b, Some((&var, inner))) = (self.scopes[scope], vars.split_first()) else {
            return round(self, self.scopes[scope], at, starts);
        };
        let step = if inner.is_empty() { length } else { 1 };
        if let Some(at) = self.bind_whole(at, var, step) {
            return self.sweep(scope, &at, (inner, length), starts, round);
        }
        let range = [b.index(0), self.size(b, self.terms.extent(var))];
        let rest: Round<'_, 'a, 'c> =
            &|this, _, at, carried| this.sweep(this.scopes.len() - 1, at, (inner, length), carried, round);
        self.counted(scope, at, (var, step), range, starts, rest)
    }

    /// Runs `round` for the values of `var` in `range`, with `step` at a time, in a new scope that is the last.
    pub(super) fn counted(
        &mut self,
        scope: usize,
        at: &At,
        (var, step): (Term, i64),
        range: [Value; 2],
        starts: &[Value],
        round: Round<'_, 'a, 'c>,
    ) -> Emitted<Vec<Value>> {
        let (b, types): (_, Vec<Type>) = (self.scopes[scope], starts.iter().map(|start| start.ty()).collect());
        let bounds = [range[0], range[1], b.index(step)];
        let op = b.op("scf.for").operands(&bounds).operands(starts).results(&types).regions(1).build();
        let block = op.regions()[0].append_block(&[&[bounds[0].ty()], &types[..]].concat(), b.loc);
        let (arguments, inside) = (block.arguments(), self.cx.at_end(block, b.loc));
        // What the loop does not change goes in front of it.
        self.scopes[scope] = self.cx.before(op);
        self.scopes.push(inside);
        let own = self.scopes.len() - 1;
        let at = self.bind(
            at,
            var,
            Binding { start: arguments[0], length: step, scope: own, carried: arguments[1..].to_vec() },
        );
        let next = round(self, inside, &at, &arguments[1..])?;
        inside.op("scf.yield").operands(&next).build();
        self.scopes[scope] = b;
        Ok(op.results())
    }

    pub(super) fn fold(&mut self, scope: usize, fold: &Fold, at: &At) -> Emitted<Vec<Value>> {
        let starts: Vec<Value> = fold.starts.iter().map(|&start| self.value(start, at)).collect::<Emitted<_>>()?;
        if !self.is_tiled() {
            let round: Round<'_, 'a, 'c> =
                &|this, _, at, _| fold.steps.iter().map(|&step| this.value(step, at)).collect();
            return self.sweep(scope, at, (&fold.vars, 1), &starts, round);
        }
        let (b, frame, join) =
            (self.scopes[scope], self.frame_of(&self.terms.outer_vars(fold), at)?, self.terms.join(fold));
        // Rows go down the tile, whichever axis the result needs them on.
        let orient = |value: Value| if frame[1].is_some() { b.flipped(value) } else { value };
        let inside = at.framed([frame[0].or(frame[1]), Some(fold.innermost())]);
        let (total, name) = match (frame, join) {
            ([Some(row), Some(column)], Some(join)) => (self.product(scope, fold, at, [row, column])?, join.name),
            ([Some(_), Some(_)], None) => return Err("it reduces along a third axis"),
            (_, Some(join)) => (orient(self.reduce(scope, fold, join, &inside)?), join.name),
            (_, None) => {
                let starts: Vec<Value> = starts.into_iter().map(orient).collect();
                return Ok(self.search(scope, fold, &starts, &inside)?.into_iter().map(orient).collect());
            }
        };
        let start = fold.starts[0];
        let adds_nothing = name.starts_with("arith.add")
            && start == self.terms.zero(self.terms.ty(start))
            && frame.iter().all(Option::is_some);
        Ok(vec![if adds_nothing { total } else { b.alike(name, &[starts[0], total]) }])
    }

    /// The shape of the tiles in which a fold's elements come.
    fn chunk(&self, fold: &Fold, at: &At) -> [i64; 2] {
        let least = if self.schedule.style == Style::Rows { 1 } else { 16 };
        [
            self.shape([at.frame[0], None], at)[0],
            length(self.terms, self.terms.extent(fold.innermost()), least, self.schedule.chunk),
        ]
    }

    fn reduce(&mut self, scope: usize, fold: &Fold, join: Join, at: &At) -> Emitted<Value> {
        let (b, shape) = (self.scopes[scope], self.chunk(fold, at));
        if let Some(total) = self.with_its_shift(scope, fold, at, shape)? {
            return Ok(total);
        }
        let nothing = self.value(self.terms.identity(join.name, self.terms.ty(join.element)), at)?;
        let round: Round<'_, 'a, 'c> = &|this, b, at, carried| {
            let elements = this.value(join.element, at)?;
            Ok(vec![b.alike(join.name, &[carried[0], b.unless_outside(this.edge(b, at, 1)?, elements, nothing)])])
        };
        let all = self.sweep(scope, at, (&fold.vars, shape[1]), &[b.spread(nothing, shape)], round)?;
        Ok(reduce_rows(b, join.name, all[0]))
    }

    /// A fold that picks among its elements, in their order.
    fn search(&mut self, scope: usize, fold: &Fold, starts: &[Value], at: &At) -> Emitted<Vec<Value>> {
        let (b, shape) = (self.scopes[scope], self.chunk(fold, at));
        let elements = self.terms.competitors(fold).ok_or("its reduction may not be reordered")?;
        if starts.iter().any(|&start| shape_of(start).is_some_and(|own| own[0] > shape[0] || own[1] > 1)) {
            return Err("it reduces along a third axis");
        }
        let starts: Vec<Value> = starts.iter().map(|&start| b.spread(start, [shape[0], 1])).collect();
        let types: Vec<Type> = starts.iter().map(|start| start.ty().element()).collect();
        // `reduce_with` takes tiles of one type.
        let word = self.cx.ty(if types.iter().any(|ty| ty.width() > Some(32)) { "i64" } else { "i32" });
        let bits = |ty: Type| b.cx.ty(&format!("i{}", ty.width().unwrap_or(64)));
        let recast = |b: Builder<'c>, it: Value, ty: Type| {
            if it.ty().element() == ty { it } else { b.each("arith.bitcast", &[it], &[ty]).result(0) }
        };
        let pack = |b: Builder<'c>, it: Value| b.converted(recast(b, it, bits(it.ty().element())), word, "arith.extui");
        let unpack = |b: Builder<'c>, words: &[Value]| -> Vec<Value> {
            words.iter().zip(&types).map(|(&it, &ty)| recast(b, b.converted(it, bits(ty), "arith.extui"), ty)).collect()
        };
        let join = |this: &Self, b: Builder<'c>, first: &[Value], second: &[Value]| -> Emitted<Vec<Value>> {
            let carried =
                fold.starts.iter().enumerate().map(|(at, &start)| this.terms.carried(fold.innermost(), at, start));
            let mut known = carried.chain(elements.iter().copied()).zip(first.iter().chain(second).copied()).collect();
            fold.steps.iter().map(|&step| this.replay(b, step, &mut known)).collect()
        };
        let round: Round<'_, 'a, 'c> = &|this, b, at, carried| {
            let mut tiles: Vec<Value> = elements.iter().map(|&it| this.value(it, at)).collect::<Emitted<_>>()?;
            tiles.extend(this.edge(b, at, 1)?);
            let tiles: Vec<Value> = tiles.into_iter().map(|tile| b.spread(pack(b, tile), shape)).collect();
            let results = vec![b.tile_or_scalar(Some([shape[0], 1]), word); tiles.len()];
            let op = b
                .op(Opcode::ReduceWith.name())
                .operands(&tiles)
                .results(&results)
                .attr_text("axis", "1 : i64")
                .regions(1)
                .build();
            let block = op.regions()[0].append_block(&vec![word; 2 * tiles.len()], b.loc);
            let (inside, arguments) = (this.cx.at_end(block, b.loc), block.arguments());
            let (first, second) = arguments.split_at(tiles.len());
            let joined = join(this, inside, &unpack(inside, first), &unpack(inside, second))?;
            // Past the edge, the later of the two is the one that is missing.
            let has_second = second.get(types.len()).map(|&flag| inside.converted(flag, b.cx.ty("i1"), "arith.extui"));
            let mut picked = first.to_vec();
            picked
                .iter_mut()
                .zip(joined)
                .for_each(|(own, it)| *own = inside.unless_outside(has_second, pack(inside, it), *own));
            inside.op("gpu.yield").operands(&picked).build();
            join(this, b, carried, &unpack(b, &op.results()))
        };
        self.sweep(scope, at, (&fold.vars, shape[1]), &starts, round)
    }

    /// Computes a step of a fold from the values that are `known`.
    fn replay(&self, b: Builder<'c>, term: Term, known: &mut HashMap<Term, Value>) -> Emitted<Value> {
        let value = match (known.get(&term), &*self.terms.kind(term)) {
            (Some(&value), _) => value,
            (_, Kind::Constant(value)) => b.op("arith.constant").attr("value", *value).value(self.terms.ty(term)),
            (_, Kind::Apply { operator, operands, result }) => {
                let operands: Vec<Value> =
                    operands.iter().map(|&it| self.replay(b, it, known)).collect::<Emitted<_>>()?;
                self.apply(b, operator, &operands, *result)
            }
            _ => return Err("its reduction may not be reordered"),
        };
        known.insert(term, value);
        Ok(value)
    }
}
