//! Writes a kernel from its schedule.
//!
//! A variable has one value at a time, or runs along an axis of a tile. A term is a scalar or a tile as large as the
//! variables in it, and is computed once, in the outermost loop that has them all.
//!
//! Tiles may hang over the edges of tensors. Loads give zeros there and no mask, and each fold sees to its own edge.

mod attention;
mod epilogue;
mod folds;
mod halves;
mod kernel;
mod memory;
mod opaque;
mod products;

use std::collections::HashMap;
use std::rc::Rc;

use mosaic_dialect::Opcode;

pub(super) use self::kernel::{Kernel, kernel};
pub(super) use self::memory::Param;
use super::graph::Graph;
use super::schedule::{Schedule, Style};
use super::terms::{CHECK, Fold, Kind, NodeId, Operator, Term, Terms, is_division};
use super::types::stored;
use crate::ir::{Builder, Cx, Op, Type, Value};

/// An error says why tiles cannot do it.
type Emitted<T> = Result<T, &'static str>;
/// The variables along the rows and the columns of tiles.
type Frame = [Option<Term>; 2];

/// The values that a variable has in one round of its loop.
struct Binding {
    start: Value,
    length: i64,
    scope: usize,
    carried: Vec<Value>,
}

/// What the variables mean at some point of a kernel.
#[derive(Clone, Default)]
struct At {
    /// Later ones hide earlier ones.
    bindings: Vec<(Term, usize)>,
    frame: Frame,
}

impl At {
    fn framed(&self, frame: Frame) -> Self {
        Self { bindings: self.bindings.clone(), frame }
    }
}

/// A term, whether it is computed in 32 bits, and the binding and the axis of each of its variables.
type Key = (Term, bool, Vec<(usize, Option<usize>)>);

struct Emitter<'a, 'c> {
    cx: &'c Cx,
    graph: &'a Graph<'c>,
    terms: &'a Terms<'c>,
    schedule: &'a Schedule,
    function: Op,
    /// Where code goes, for the kernel and for each loop.
    scopes: Vec<Builder<'c>>,
    bindings: Vec<Binding>,
    /// The bindings that give a variable all its values at once, by their lengths.
    wholes: HashMap<(Term, i64), usize>,
    done: HashMap<Key, Vec<Value>>,
    params: Vec<(Param, Value)>,
    tables: HashMap<NodeId, Value>,
    /// For rows that have been gathered, the same tile with its mask, which a product can load ahead.
    gathered: HashMap<Value, Value>,
    /// For the folds that have run in the loop of another, their totals without their starts.
    totals: HashMap<Fold, Value>,
}

fn shape_of(value: Value) -> Option<[i64; 2]> {
    if let [Some(rows), Some(columns)] = value.ty().shape()[..] { Some([rows, columns]) } else { None }
}

impl<'c> Builder<'c> {
    fn tile_or_scalar(self, shape: Option<[i64; 2]>, element: Type) -> Type {
        shape.map_or(element, |[rows, columns]| self.cx.ty(&format!("tensor<{rows}x{columns}x{element}>")))
    }

    fn integer(self, ty: Type, value: i64) -> Value {
        self.op("arith.constant").attr("value", self.cx.int_attr(ty, value)).value(ty)
    }

    /// A scalar or a tile, repeated to this shape.
    fn spread(self, value: Value, shape: [i64; 2]) -> Value {
        let ty = self.tile_or_scalar(Some(shape), value.ty().element());
        match shape_of(value) {
            Some(own) if own == shape => value,
            Some(_) => self.value(Opcode::Broadcast.name(), &[value], ty),
            None => self.value(Opcode::Splat.name(), &[value], ty),
        }
    }

    fn flipped(self, value: Value) -> Value {
        let flip = |[rows, columns]: [i64; 2]| self.tile_or_scalar(Some([columns, rows]), value.ty().element());
        shape_of(value).map_or(value, |shape| self.value(Opcode::Transpose.name(), &[value], flip(shape)))
    }

    /// An elementwise op, whose operands are repeated to one shape.
    fn each(self, name: &'c str, operands: &[Value], elements: &[Type]) -> Op {
        let shape = operands.iter().filter_map(|&it| shape_of(it)).reduce(|a, b| [a[0].max(b[0]), a[1].max(b[1])]);
        let operands: Vec<Value> =
            operands.iter().map(|&it| shape.map_or(it, |shape| self.spread(it, shape))).collect();
        let types: Vec<Type> = elements.iter().map(|&element| self.tile_or_scalar(shape, element)).collect();
        self.op(name).operands(&operands).results(&types).build()
    }

    /// The same, for an op whose elements are like those of its last operand.
    fn alike(self, name: &'c str, operands: &[Value]) -> Value {
        self.each(name, operands, &[operands[operands.len() - 1].ty().element()]).result(0)
    }

    /// A comparison, by the number of its predicate.
    fn compared(self, name: &'c str, predicate: i64, left: Value, right: Value) -> Value {
        let op = self.each(name, &[left, right], &[self.cx.ty("i1")]);
        op.set_attr("predicate", self.cx.int_attr(self.cx.ty("i64"), predicate));
        op.result(0)
    }

    /// Integers or floats of another width.
    fn converted(self, value: Value, element: Type, extension: &'c str) -> Value {
        let (own, is_float) = (value.ty().element(), element.float_width().is_some());
        let name = match own.width() < element.width() {
            _ if own == element => return value,
            true => extension,
            false if is_float => "arith.truncf",
            false => "arith.trunci",
        };
        self.each(name, &[value], &[element]).result(0)
    }

    fn both(self, left: Option<Value>, right: Option<Value>) -> Option<Value> {
        left.zip(right).map(|(left, right)| self.alike("arith.andi", &[left, right])).or(left).or(right)
    }

    /// `value` where `condition` holds, if there is one, and else `other`.
    fn unless_outside(self, condition: Option<Value>, value: Value, other: Value) -> Value {
        condition.map_or(value, |condition| self.alike("arith.select", &[condition, value, other]))
    }
}

/// The quotient and the remainder.
fn divide(b: Builder<'_>, number: Value, by: Value) -> [Value; 2] {
    ["arith.divui", "arith.remui"].map(|name| b.binary(name, number, by))
}

/// An `i32` that is not negative, as an `index`.
fn widened(b: Builder<'_>, number: Value) -> Value {
    b.value("arith.index_castui", &[number], b.cx.ty("index"))
}

const SIGNED_LESS: i64 = 2;

impl<'c> Emitter<'_, 'c> {
    fn is_tiled(&self) -> bool {
        self.schedule.style != Style::Threads
    }

    fn binding(&self, var: Term, at: &At) -> Emitted<usize> {
        Ok(at.bindings.iter().rfind(|&&(own, _)| own == var).ok_or("a variable has no loop")?.1)
    }

    fn bind(&mut self, at: &At, var: Term, binding: Binding) -> At {
        self.bindings.push(binding);
        At { bindings: [&at.bindings[..], &[(var, self.bindings.len() - 1)]].concat(), frame: at.frame }
    }

    /// Gives `var` all its values at once, if a tile of this length holds them.
    fn bind_whole(&mut self, at: &At, var: Term, length: i64) -> Option<At> {
        self.terms.fixed(self.terms.extent(var)).filter(|extent| (1..=length).contains(extent) && self.is_tiled())?;
        let number = *self.wholes.entry((var, length)).or_insert_with(|| {
            self.bindings.push(Binding { start: self.scopes[0].index(0), length, scope: 0, carried: Vec::new() });
            self.bindings.len() - 1
        });
        Some(At { bindings: [&at.bindings[..], &[(var, number)]].concat(), frame: at.frame })
    }

    /// Those of `vars` that run along each axis.
    fn frame_of(&self, vars: &[Term], at: &At) -> Emitted<Frame> {
        let mut frame = [None; 2];
        for &var in vars {
            if self.bindings[self.binding(var, at)?].length > 1 {
                frame[at.frame.iter().position(|&own| own == Some(var)).ok_or("it needs a tile with three axes")?] =
                    Some(var);
            }
        }
        Ok(frame)
    }

    fn shape(&self, frame: Frame, at: &At) -> [i64; 2] {
        frame.map(|var| var.and_then(|var| self.binding(var, at).ok()).map_or(1, |it| self.bindings[it].length))
    }

    /// How many values of a variable a whole cluster takes, if a tile has `length` of them.
    fn stride(&self, var: Term, length: i64) -> i64 {
        match self.schedule.style {
            _ if Some(var) == self.schedule.row => length * self.schedule.cluster,
            Style::Product if self.schedule.columns.contains(&var) => self.schedule.tile[1],
            _ => length,
        }
    }

    /// A tile along `axis` that says where the variable is within its extent, unless it always is.
    fn edge(&mut self, b: Builder<'c>, at: &At, axis: usize) -> Emitted<Option<Value>> {
        let Some(var) = at.frame[axis] else { return Ok(None) };
        let (&Binding { start, length, .. }, extent) = (&self.bindings[self.binding(var, at)?], self.terms.extent(var));
        if length == 1 || self.terms.divide(extent, self.terms.int(self.stride(var, length)))[1] == self.terms.int(0) {
            return Ok(None);
        }
        let left = b.binary("arith.minsi", b.binary("arith.subi", self.size(b, extent), start), b.index(length));
        let word = self.cx.ty("i32");
        Ok(Some(b.compared(
            "arith.cmpi",
            SIGNED_LESS,
            self.iota(b, axis, length, word),
            b.value("arith.index_cast", &[left], word),
        )))
    }

    /// The same for both axes.
    fn edges(&mut self, b: Builder<'c>, at: &At) -> Emitted<Option<Value>> {
        Ok(b.both(self.edge(b, at, 0)?, self.edge(b, at, 1)?))
    }

    fn iota(&self, b: Builder<'c>, axis: usize, length: i64, element: Type) -> Value {
        let ty = b.tile_or_scalar(Some(if axis == 0 { [length, 1] } else { [1, length] }), element);
        b.op(Opcode::Iota.name()).attr("axis", self.cx.int_attr(self.cx.ty("i64"), axis as i64)).value(ty)
    }

    /// A term that the host knows, as an `index`.
    fn size(&mut self, b: Builder<'c>, term: Term) -> Value {
        self.terms.fixed(term).map_or_else(|| self.param(Param::Scalar(term)), |fixed| b.index(fixed))
    }

    /// An `index` is an `i64`.
    fn value(&mut self, term: Term, at: &At) -> Emitted<Value> {
        Ok(self.values(term, at, false)?[0])
    }

    /// An index as an `i32` if it `is_narrow`, which is right modulo 2³².
    fn index(&mut self, term: Term, at: &At, is_narrow: bool) -> Emitted<Value> {
        Ok(self.values(term, at, is_narrow)?[0])
    }

    /// What a term is known by, and the scope that computes it.
    fn key(&self, term: Term, at: &At, is_narrow: bool) -> Emitted<(Key, usize)> {
        let (vars, mut key, mut scope) = (self.terms.vars(term), (term, is_narrow, Vec::new()), 0);
        for &var in vars.iter() {
            let binding = self.binding(var, at)?;
            scope = scope.max(self.bindings[binding].scope);
            key.2.push((binding, at.frame.iter().position(|&own| own == Some(var))));
        }
        Ok((key, scope))
    }

    fn values(&mut self, term: Term, at: &At, is_narrow: bool) -> Emitted<Vec<Value>> {
        let at = &at.framed(self.frame_of(&self.terms.vars(term), at)?);
        let (key, scope) = self.key(term, at, is_narrow)?;
        if let Some(known) = self.done.get(&key) {
            return Ok(known.clone());
        }
        let values = match &*self.terms.kind(term) {
            Kind::Fold(fold) => self.fold(scope, fold, at)?,
            Kind::Opaque { op, inputs } => self.opaque(self.scopes[scope], *op, inputs, at)?,
            _ => vec![self.compute(self.scopes[scope], term, at, is_narrow)?],
        };
        self.done.insert(key, values.clone());
        Ok(values)
    }

    fn compute(&mut self, b: Builder<'c>, term: Term, at: &At, is_narrow: bool) -> Emitted<Value> {
        let (terms, word) = (self.terms, self.cx.ty(if is_narrow { "i32" } else { "i64" }));
        Ok(match &*terms.kind(term) {
            Kind::Host { .. } if !terms.ty(term).is_index() => self.param(Param::Scalar(term)),
            Kind::Sum(sum) if terms.fixed(term).is_some() => b.integer(word, sum.values().sum()),
            _ if terms.is_on_host(term) => b.value("arith.index_cast", &[self.size(b, term)], word),
            Kind::Var { .. } => {
                let Binding { start, length, .. } = self.bindings[self.binding(term, at)?];
                let start = b.value("arith.index_cast", &[start], word);
                let axis = at.frame.iter().position(|&own| own == Some(term));
                axis.map_or(start, |axis| b.alike("arith.addi", &[self.iota(b, axis, length, word), start]))
            }
            Kind::Sum(sum) => {
                let mut parts = Vec::new();
                for (factors, &coefficient) in sum {
                    let mut factors: Vec<Value> =
                        factors.iter().map(|&it| self.index(it, at, is_narrow)).collect::<Emitted<_>>()?;
                    factors.extend((coefficient != 1 || factors.is_empty()).then(|| b.integer(word, coefficient)));
                    parts.extend(factors.into_iter().reduce(|all, next| b.alike("arith.muli", &[all, next])));
                }
                parts.sort_by_key(|&part| shape_of(part));
                parts.into_iter().reduce(|all, next| b.alike("arith.addi", &[all, next])).ok_or("a sum is empty")?
            }
            &Kind::Quotient(dividend, divisor) => {
                let fits = terms.fits_32_bits(dividend) && terms.fits_32_bits(divisor);
                let by = self.index(divisor, at, fits)?;
                let by = if terms.is_safe(divisor) {
                    by
                } else {
                    b.alike("arith.maxsi", &[by, b.integer(by.ty().element(), 1)])
                };
                let name = if terms.range(dividend)[0] >= 0.0 { "arith.divui" } else { "arith.floordivsi" };
                b.converted(b.alike(name, &[self.index(dividend, at, fits)?, by]), word, "arith.extsi")
            }
            _ if is_narrow => b.converted(self.value(term, at)?, word, "arith.extsi"),
            Kind::Constant(value) => b.op("arith.constant").attr("value", *value).value(terms.ty(term)),
            Kind::Apply { operator, operands, .. } if operator.name == CHECK => {
                self.check(terms.location(operator).map_or(b, |loc| b.at(loc)), operator, operands, at)?
            }
            Kind::Apply { operator, operands, result } => {
                let fits = operator.name == "arith.cmpi" && operands.iter().all(|&it| terms.fits_32_bits(it))
                    || operator.name == "arith.index_cast"
                        && terms.ty(term).int_width() <= Some(32)
                        && terms.ty(operands[0]).is_index();
                let mut values: Vec<Value> =
                    operands.iter().map(|&it| self.index(it, at, fits)).collect::<Emitted<_>>()?;
                if is_division(operator.name) && !terms.is_safe(operands[1]) {
                    values[1] = b.unless_outside(self.edges(b, at)?, values[1], b.integer(values[1].ty().element(), 1));
                }
                let is_reciprocal = operands.first().and_then(|&first| terms.number(first)) == Some(1.0);
                let cheap = halves::function(b, operator.name, &values, is_reciprocal);
                cheap.unwrap_or_else(|| self.apply(b, operator, &values, *result))
            }
            Kind::Load { .. } => self.load(b, term, at)?,
            &Kind::Whole(node) => self.whole(node),
            &Kind::Carried { var, number } => {
                *self.bindings[self.binding(var, at)?].carried.get(number).ok_or("nothing is carried")?
            }
            &Kind::Part(whole, number) => self.values(whole, at, false)?[number],
            _ => return Err("a tensor is neither computed nor in memory"),
        })
    }

    /// Gives what a [`CHECK`] tests. It does not count past the edges of tiles.
    fn check(&mut self, b: Builder<'c>, operator: &Operator, operands: &[Term], at: &At) -> Emitted<Value> {
        let mut values: Vec<Value> = operands.iter().map(|&it| self.value(it, at)).collect::<Emitted<_>>()?;
        let (is_inside, counts) = (values.remove(0), b.both(Some(values[0]), self.edges(b, at)?));
        values[0] = b.unless_outside(counts, is_inside, self.value(self.terms.truth(true), at)?);
        let shape = Some(self.shape(at.frame, at)).filter(|_| values.iter().any(|&it| shape_of(it).is_some()));
        let values: Vec<Value> = values.into_iter().map(|it| shape.map_or(it, |shape| b.spread(it, shape))).collect();
        let code = if shape.is_some() { Opcode::AssertAll } else { Opcode::Assert };
        b.op(code.name()).operands(&values).attr("message", operator.attrs[0].1).build();
        Ok(is_inside)
    }

    fn apply(&self, b: Builder<'c>, operator: &Rc<Operator>, operands: &[Value], result: usize) -> Value {
        let b = self.terms.location(operator).map_or(b, |loc| b.at(loc));
        let types: Vec<Type> = operator.types.iter().map(|&ty| stored(self.cx, ty)).collect();
        match operator.name {
            "arith.index_cast" => b.converted(operands[0], types[0], "arith.extsi"),
            "arith.index_castui" => b.converted(operands[0], types[0], "arith.extui"),
            // PTX saturates, but has no such conversion to a byte.
            name @ ("arith.fptosi" | "arith.fptoui") if types[0].int_width() == Some(8) => {
                let (word, [least, most]) =
                    (self.cx.ty("i32"), if name == "arith.fptosi" { [-128, 127] } else { [0, 255] });
                let wide = b.alike(
                    "arith.maxsi",
                    &[b.each("arith.fptosi", operands, &[word]).result(0), b.integer(word, least)],
                );
                b.converted(b.alike("arith.minsi", &[wide, b.integer(word, most)]), types[0], "")
            }
            name => {
                let op = b.each(name, operands, &types);
                operator.attrs.iter().for_each(|(name, value)| op.set_attr(name, *value));
                op.result(result)
            }
        }
    }
}
