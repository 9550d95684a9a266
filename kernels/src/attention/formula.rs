//! A user's rule for scores or for a mask, as text that an operator can take.
//!
//! The text is in prefix notation: `add score mul 0.5 sub key query`. The manual lists its words.

use std::f32::consts::LN_2;

use mosaic::DType;
use mosaic::dsl::{DynTensor, DynVal};
use mosaic::prelude::*;

use super::rule::{Input, Rule};

/// How many tables formulas can look things up in.
pub(super) const TABLES: usize = 4;
/// Reading and tracing recurse over a formula.
const DEEPEST: usize = 64;

const LEAVES: [&str; 5] = ["score", "batch", "head", "query", "key"];
const UNARY: [&str; 14] =
    ["neg", "abs", "not", "float", "int", "floor", "exp", "exp2", "log", "log2", "sqrt", "tanh", "sin", "cos"];
const BINARY: [&str; 18] = [
    "add", "sub", "mul", "div", "floordiv", "mod", "pow", "min", "max", "eq", "ne", "lt", "le", "gt", "ge", "and",
    "or", "xor",
];

/// What a formula can look things up in.
pub(super) struct Tables {
    pub shapes: [Option<Vec<usize>>; TABLES],
    /// The most sequences, heads, queries and keys.
    pub extents: [usize; 4],
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(super) enum Formula {
    Integer(i32),
    /// The bits of an `f32`.
    Real(u32),
    /// An element of the table that has this number.
    Lookup(usize, Vec<Formula>),
    /// The same, where the indices are arguments that cannot be out of range, and a tile's elements are adjacent.
    Slice(usize, Vec<Formula>),
    Call(&'static str, Vec<Formula>),
}

/// What a formula can refer to, besides the score. The positions are inside their sequence.
#[derive(Clone, Copy)]
pub(super) struct Arguments {
    pub batch: Val<i32>,
    pub head: Val<i32>,
    pub query: Tile<i32>,
    pub key: Tile<i32>,
    /// The tile's first query and its first key.
    pub firsts: [Val<i32>; 2],
    /// Whether the tile is of a sequence with queries and keys, and which of its scores count. Only there are indices checked.
    pub is_real: Val<bool>,
    pub counts: Tile<bool>,
}

impl Formula {
    /// Reads one. An error follows the argument's name.
    pub fn parse(text: &str, tables: &Tables, has_score: bool) -> Result<Self, String> {
        let mut words = text.split_whitespace();
        let formula = Self::read(&mut words, tables, 0)?;
        match words.next() {
            Some(word) => Err(format!("has `{word}` after its end")),
            None if !has_score && formula.uses("score") => Err("uses `score`, which a mask cannot".into()),
            None => Ok(formula),
        }
    }

    fn read<'a>(words: &mut impl Iterator<Item = &'a str>, tables: &Tables, depth: usize) -> Result<Self, String> {
        if depth > DEEPEST {
            return Err(format!("is nested more than {DEEPEST} deep"));
        }
        let word = words.next().ok_or("ends before its last operand")?;
        let mut operands = |count| (0..count).map(|_| Self::read(words, tables, depth + 1)).collect::<Result<_, _>>();
        let groups: [&[&'static str]; 4] = [&LEAVES, &UNARY, &BINARY, &["where"]];
        for (count, group) in groups.into_iter().enumerate() {
            if let Some(name) = group.iter().find(|&&name| name == word) {
                return Ok(Self::Call(name, operands(count)?));
            }
        }
        if let Some(table) = word.strip_prefix("table").and_then(|number| number.parse::<usize>().ok()) {
            let shape = tables.shapes.get(table).and_then(Option::as_ref);
            let shape = shape.ok_or(format!("uses `{word}`, which is not given"))?;
            let indices: Vec<Self> = operands(shape.len())?;
            let fits = |(axis, index): (usize, &Self)| {
                let leaf = LEAVES[1..].iter().position(|leaf| matches!(index, Self::Call(name, _) if name == leaf));
                leaf.is_some_and(|leaf| tables.extents[leaf] <= shape[axis] && (leaf < 2 || axis + 1 == shape.len()))
            };
            let is_slice = indices.iter().enumerate().all(fits);
            return Ok(if is_slice { Self::Slice(table, indices) } else { Self::Lookup(table, indices) });
        }
        let real = || word.parse::<f32>().map(|real| Self::Real(real.to_bits()));
        word.parse().map(Self::Integer).or_else(|_| real()).map_err(|_| format!("has the unknown word `{word}`"))
    }

    /// Whether it refers to this one of the score, the batch, the head, the query and the key.
    pub fn uses(&self, leaf: &str) -> bool {
        match self {
            Self::Integer(_) | Self::Real(_) => false,
            Self::Call(name, _) if *name == leaf => true,
            Self::Call(_, operands) | Self::Lookup(_, operands) | Self::Slice(_, operands) => {
                operands.iter().any(|operand| operand.uses(leaf))
            }
        }
    }

    /// Whether it has a checked lookup, which takes many registers.
    pub fn gathers(&self) -> bool {
        match self {
            Self::Call(_, operands) => operands.iter().any(Self::gathers),
            other => matches!(other, Self::Lookup(..)),
        }
    }

    /// The new scores, and their derivatives by the old ones unless those are one.
    pub fn scores(&self, rule: Rule<'_>, arguments: Arguments, scores: Tile<f32>) -> (Tile<f32>, Option<Tile<f32>>) {
        let Dual(value, slope) = self.evaluate(rule, arguments, scores.into());
        let whole = |part: DynVal| arguments.fill(part.cast(DType::F32)).to_tile();
        (whole(value), (!self.only_shifts()).then(|| whole(slope.unwrap_or_else(|| real(0.0)))))
    }

    pub fn mask(&self, rule: Rule<'_>, arguments: Arguments) -> Tile<bool> {
        arguments.fill(self.evaluate(rule, arguments, real(0.0)).0.cast(DType::Bool)).to_tile()
    }

    /// Whether it is the score plus something that does not depend on it.
    fn only_shifts(&self) -> bool {
        match self {
            Self::Call("score", _) => true,
            Self::Call(name @ ("add" | "sub"), pair) => {
                let shifts = |at: usize| pair[at].only_shifts() && !pair[1 - at].uses("score");
                shifts(0) || *name == "add" && shifts(1)
            }
            _ => false,
        }
    }

    fn evaluate(&self, rule: Rule<'_>, arguments: Arguments, score: DynVal) -> Dual {
        let all = |operands: &[Self]| operands.iter().map(|it| it.evaluate(rule, arguments, score)).collect::<Vec<_>>();
        match self {
            &Self::Integer(value) => Dual(DynVal::constant(DType::I32, value), None),
            &Self::Real(bits) => Dual(real(f32::from_bits(bits)), None),
            Self::Lookup(table, indices) => {
                let indices: Vec<DynVal> = all(indices).iter().map(|index| index.index()).collect();
                let table = rule.tensor(Input::Table(*table));
                Dual(table.map_or(score, |table| widened(arguments.look_up(table, &indices))), None)
            }
            Self::Slice(table, indices) => {
                Dual(rule.tensor(Input::Table(*table)).map_or(score, |table| arguments.read(table, indices)), None)
            }
            Self::Call(name, operands) => match (*name, all(operands).as_slice()) {
                ("batch", _) => Dual(arguments.batch.into(), None),
                ("head", _) => Dual(arguments.head.into(), None),
                ("query", _) => Dual(arguments.query.into(), None),
                ("key", _) => Dual(arguments.key.into(), None),
                (_, &[x]) => x.unary(name),
                (_, &[x, y]) => x.binary(name, y),
                (_, &[condition, yes, no]) => yes.unless(condition.0.cast(DType::Bool), no),
                _ => Dual(score, Some(real(1.0))),
            },
        }
    }
}

impl Arguments {
    /// `part`, broadcast to the tile of scores.
    fn fill(self, part: DynVal) -> DynVal {
        DynVal::from(Tile::full(self.counts.shape(), true)).select(part, part)
    }

    /// A negative index counts from the end.
    fn look_up(self, table: DynTensor, indices: &[DynVal]) -> DynVal {
        let one = self.counts.shape().scope().tile([1, 1]);
        let mut is_used = Tile::full(one, self.is_real);
        let extent =
            |axis: usize| indices.iter().filter_map(|index| index.shape()).any(|shape| shape.sizes()[axis] > 1);
        if extent(0) && extent(1) {
            is_used &= self.counts;
        }
        let position = |(axis, &index): (usize, &DynVal)| {
            let index = (DynVal::from(Tile::<i32>::zeros(one)) + index).to_tile::<i32>();
            index.lt(0).select(index + table.dim(axis).cast::<i32>(), index)
        };
        let mut positions = Vec::from_iter(indices.iter().enumerate().map(position));
        positions.resize(table.rank(), Tile::zeros(one));
        table.load_elements_if(is_used, &positions)
    }

    /// The same for indices that need no check, of which only the last can be a position.
    fn read(self, table: DynTensor, indices: &[Formula]) -> DynVal {
        let scope = self.counts.shape().scope();
        let first = |index: &Formula| match index {
            Formula::Call("batch", _) => self.batch.cast(),
            Formula::Call("head", _) => self.head.cast(),
            Formula::Call("query", _) => self.firsts[0].cast(),
            _ => self.firsts[1].cast(),
        };
        let mut origin: Vec<Val<usize>> = indices.iter().map(first).collect();
        origin.resize(table.rank(), val(0));
        let [rows, columns] = match indices.last() {
            Some(Formula::Call("query", _)) => self.query.shape().sizes(),
            Some(Formula::Call("key", _)) => self.key.shape().sizes(),
            _ => [1, 1],
        };
        let row = widened(table.load_tile_or_zero(scope.tile([1, rows * columns]), &origin));
        match row.dtype() {
            _ if rows == 1 => row,
            DType::F32 => row.to_tile::<f32>().transpose().into(),
            DType::I32 => row.to_tile::<i32>().transpose().into(),
            DType::I64 => row.to_tile::<i64>().transpose().into(),
            _ => row.to_tile::<bool>().transpose().into(),
        }
    }
}

/// Narrow integers become `i32`, and floats `f32`.
fn widened(element: DynVal) -> DynVal {
    element.cast(match element.dtype() {
        same @ (DType::Bool | DType::I64) => same,
        DType::F16 | DType::BF16 | DType::F32 | DType::F64 => DType::F32,
        _ => DType::I32,
    })
}

fn real(value: f32) -> DynVal {
    DynVal::constant(DType::F32, value)
}

/// A value of `bool`, `i32`, `i64` or `f32`, and its derivative by the score unless that is zero.
#[derive(Clone, Copy)]
struct Dual(DynVal, Option<DynVal>);

impl Dual {
    /// The type that arithmetic on both has.
    fn common(self, other: Self) -> DType {
        let is_among = |dtype: &DType| [self, other].iter().any(|it| it.0.dtype() == *dtype);
        [DType::F32, DType::I64].into_iter().find(is_among).unwrap_or(DType::I32)
    }

    fn is_integer(self) -> bool {
        [DType::I32, DType::I64].contains(&self.0.dtype())
    }

    /// It as an index. One that 32 bits cannot hold stays out of range.
    fn index(self) -> DynVal {
        let [least, most] = [-i32::MAX, i32::MAX].map(|limit| DynVal::constant(DType::I64, limit));
        if self.0.dtype() == DType::I64 { self.0.max(least).min(most) } else { self.0 }.cast(DType::I32)
    }

    /// It where `condition` holds, and `other` elsewhere.
    fn unless(self, condition: DynVal, other: Self) -> Self {
        let dtype = if self.0.dtype() == other.0.dtype() { self.0.dtype() } else { self.common(other) };
        let slope =
            self.1.or(other.1).map(|_| condition.select(self.1.unwrap_or(real(0.0)), other.1.unwrap_or(real(0.0))));
        Self(condition.select(self.0.cast(dtype), other.0.cast(dtype)), slope)
    }

    fn unary(self, name: &str) -> Self {
        let (number, x) = (self.0.cast(self.common(self)), self.0.cast(DType::F32));
        let (value, derivative) = match name {
            "not" if self.is_integer() => (!self.0, None),
            "not" => (!self.0.cast(DType::Bool), None),
            "int" => (if self.is_integer() { self.0 } else { self.0.cast(DType::I32) }, None),
            "floor" => (x.floor().cast(number.dtype()), None),
            "neg" => (-number, Some(real(-1.0))),
            "abs" => (number.abs(), Some(x.eq(real(0.0)).select(x, x.signum()))),
            "exp" => (x.exp(), Some(x.exp())),
            "exp2" => (x.exp2(), Some(x.exp2() * real(LN_2))),
            "log" => (x.ln(), Some(x.recip())),
            "log2" => (x.log2(), Some((x * real(LN_2)).recip())),
            "sqrt" => (x.sqrt(), Some(x.rsqrt() * real(0.5))),
            "tanh" => (x.tanh(), Some(real(1.0) - x.tanh() * x.tanh())),
            "sin" => (x.sin(), Some(x.cos())),
            "cos" => (x.cos(), Some(-x.sin())),
            _ => (x, Some(real(1.0))),
        };
        Self(value, self.1.zip(derivative).map(|(inner, outer)| inner * outer))
    }

    fn binary(self, name: &str, other: Self) -> Self {
        let [a, b] = [self, other].map(|it| it.0.cast(self.common(other)));
        let [x, y] = [self, other].map(|it| it.0.cast(DType::F32));
        let bits =
            if (self.is_integer() || other.is_integer()) && a.dtype() != DType::F32 { a.dtype() } else { DType::Bool };
        let [p, q] = [self, other].map(|it| it.0.cast(bits));
        // As in Python, the remainder has the sign of the divisor.
        let remainder = || {
            let (rest, zero) = (a % b, DynVal::constant(a.dtype(), 0));
            (rest.ne(zero) & (rest.lt(zero) ^ b.lt(zero))).select(rest + b, rest)
        };
        let (value, derivatives) = match name {
            "add" => (a + b, Some([real(1.0), real(1.0)])),
            "sub" => (a - b, Some([real(1.0), real(-1.0)])),
            "mul" => (a * b, Some([y, x])),
            "div" => (x / y, Some([y.recip(), -x / (y * y)])),
            "pow" => (x.powf(y), Some([y * x.powf(y - real(1.0)), x.powf(y) * x.ln()])),
            "mod" => (remainder(), Some([real(1.0), -(x / y).floor()])),
            "floordiv" if a.dtype() == DType::F32 => ((x / y).floor(), None),
            "floordiv" => ((a - remainder()) / b, None),
            "min" => return self.unless(a.le(b), other),
            "max" => return self.unless(a.ge(b), other),
            "eq" => (a.eq(b), None),
            "ne" => (a.ne(b), None),
            "lt" => (a.lt(b), None),
            "le" => (a.le(b), None),
            "gt" => (a.gt(b), None),
            "ge" => (a.ge(b), None),
            "and" => (p & q, None),
            "or" => (p | q, None),
            _ => (p ^ q, None),
        };
        let terms = derivatives.into_iter().flatten().zip([self.1, other.1]);
        Self(value, terms.filter_map(|(outer, inner)| Some(outer * inner?)).reduce(|sum, term| sum + term))
    }
}
