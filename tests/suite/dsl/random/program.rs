//! Random programs. The build script reads this file too, to write some of them as text.

use super::Random;

/// A program has this many pairs of variables. The two of a pair have one type.
pub const PAIRS: usize = 5;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Type {
    I8,
    I16,
    I32,
    I64,
    U8,
    U16,
    U32,
    U64,
    F16,
    Bf16,
    F32,
    F64,
}

const TYPES: [Type; 12] = {
    use Type::*;
    [I8, I16, I32, I64, U8, U16, U32, U64, F16, Bf16, F32, F64]
};
const INTEGERS: usize = 8;

impl Type {
    pub fn is_float(self) -> bool {
        self as usize >= INTEGERS
    }

    pub fn width(self) -> u32 {
        [8, 16, 32, 64, 8, 16, 32, 64, 16, 16, 32, 64][self as usize]
    }

    /// The bits of a number that is often small, or next to a bound.
    pub fn number(self, random: &mut Random) -> u64 {
        let (any, top) = ((random.below(1 << 32) << 32 | random.below(1 << 32)) as u64, 1u64 << (self.width() - 1));
        let bits = if self.is_float() {
            let fraction = [10, 7, 23, 52][self as usize - INTEGERS];
            let (infinity, one) = ((top - 1) >> fraction << fraction, (top - 1) >> (fraction + 1) << fraction);
            let near_one = one + ((random.below(14) as u64) << fraction) - (3 << fraction);
            let power = one + ((*random.pick(&[7, 8, 15, 16, 31, 32, 63, 64]) as u64) << fraction);
            let magnitudes =
                [0, 1, infinity, infinity - 1, any, power, power - 1, near_one | (any & ((1 << fraction) - 1))];
            let short = near_one | ((any & 7) << (fraction - 3));
            magnitudes.get(random.below(14)).unwrap_or(&short) | (any & top)
        } else {
            let near = |center: u64| center.wrapping_add(any % 3).wrapping_sub(1);
            let choices = [near(0), near(top), near(1 << (any >> 58)), any % 70, (any % 9).wrapping_neg(), any, any];
            *random.pick(&choices)
        };
        bits & (top | (top - 1))
    }
}

/// The names are those of methods, or of the operators' traits' methods.
pub const INTEGER_OPERATIONS: [&str; 14] = [
    "add",
    "sub",
    "mul",
    "bitand",
    "bitor",
    "bitxor",
    "min",
    "max",
    "saturating_add",
    "saturating_sub",
    "not",
    "wrapping_neg",
    "leading_zeros",
    "count_ones",
];
pub const FLOAT_OPERATIONS: [&str; 14] =
    ["add", "sub", "mul", "div", "add", "mul", "rem", "min", "max", "neg", "abs", "sqrt", "floor", "round"];
pub const COMPARISONS: [&str; 6] = ["eq", "ne", "lt", "le", "gt", "ge"];

#[derive(Clone, Debug)]
pub enum Expr {
    Constant(Type, u64),
    Variable(Place),
    /// Both operands and the result have one type. An operation on one number ignores the second.
    Apply(&'static str, Box<[Expr; 2]>),
    /// `shl`, `shr` or `rotate_left`, by an integer of any type.
    Shift(&'static str, Box<[Expr; 2]>),
    Cast(Type, Box<Expr>),
    /// One or zero.
    Count(Type, Box<Test>),
    Choice(Box<Test>, Box<[Expr; 2]>),
}

#[derive(Clone, Debug)]
pub enum Test {
    Compare(&'static str, [Expr; 2]),
    And(Box<[Test; 2]>),
    Or(Box<[Test; 2]>),
}

/// A pair, and which of its variables: one that is comptime, or the second if a test holds.
#[derive(Clone, Debug)]
pub struct Place(pub usize, pub Result<usize, Box<Test>>);

/// What a jump can leave is numbered from the outermost. A loop has a number for `break`, and the next for `continue`.
#[derive(Debug)]
pub enum Statement {
    /// With an operator, it is a compound assignment.
    Assign(Place, Option<&'static str>, Expr),
    Swap(usize),
    If(Test, [Vec<Statement>; 2]),
    /// Counts between two `i8`s or `u8`s, and adds the counter to a variable.
    For {
        bounds: [Expr; 2],
        step: usize,
        reversed: bool,
        sum: Place,
        body: Vec<Statement>,
    },
    Unrolled(Vec<Statement>),
    /// At most three rounds.
    While(Test, Vec<Statement>),
    Block(Kind, Vec<Statement>),
    Exit(usize),
}

/// How a block is written.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Labelled,
    /// It reaches the variables through a new `&mut`.
    Borrowing,
    /// It is a helper function, so no jump leaves more than it.
    Helper,
}

#[derive(Debug)]
pub struct Program {
    pub types: [Type; PAIRS],
    pub body: Vec<Statement>,
}

struct Generator<'a> {
    random: &'a mut Random,
    types: [Type; PAIRS],
}

impl Program {
    pub fn new(random: &mut Random) -> Self {
        let types = std::array::from_fn(|pair| *random.pick(&TYPES[..if pair < 2 { INTEGERS } else { TYPES.len() }]));
        let mut generator = Generator { random, types };
        Self { types, body: (0..3).map(|_| generator.block(2, 0..0)).collect() }
    }
}

impl Generator<'_> {
    fn any_type(&mut self) -> Type {
        if self.random.below(3) == 0 { *self.random.pick(&TYPES) } else { *self.random.pick(&self.types) }
    }

    fn place(&mut self, pair: usize, depth: usize) -> Place {
        let is_comptime = depth == 0 || self.random.below(6) > 0;
        Place(pair, if is_comptime { Ok(self.random.below(2)) } else { Err(Box::new(self.test(0))) })
    }

    fn test(&mut self, depth: usize) -> Test {
        match self.random.below(if depth == 0 { 1 } else { 8 }) {
            6 => Test::And(Box::new([(); 2].map(|()| self.test(depth - 1)))),
            7 => Test::Or(Box::new([(); 2].map(|()| self.test(depth - 1)))),
            _ => {
                let ty = self.any_type();
                Test::Compare(
                    COMPARISONS[self.random.below(10).saturating_sub(1) % 6],
                    [self.variable(ty, 0), self.expr(ty, depth)],
                )
            }
        }
    }

    /// A variable of this type if there is one, and else any, cast to it.
    fn variable(&mut self, ty: Type, depth: usize) -> Expr {
        let first = self.random.below(PAIRS);
        match (first..first + PAIRS).map(|pair| pair % PAIRS).find(|&pair| self.types[pair] == ty) {
            Some(pair) => Expr::Variable(self.place(pair, depth)),
            None => Expr::Cast(ty, Box::new(Expr::Variable(self.place(first, depth)))),
        }
    }

    fn expr(&mut self, ty: Type, depth: usize) -> Expr {
        let compare = |name, a: &Expr, ty, bits| Test::Compare(name, [a.clone(), Expr::Constant(ty, bits)]);
        match self.random.below(if depth == 0 { 4 } else { 16 }) {
            0 => Expr::Constant(ty, ty.number(self.random)),
            1..4 => self.variable(ty, depth),
            4..7 => {
                let from = self.any_type();
                Expr::Cast(ty, Box::new(self.expr(from, depth - 1)))
            }
            7 => Expr::Choice(Box::new(self.test(depth - 1)), Box::new([(); 2].map(|()| self.expr(ty, depth - 1)))),
            8 if !ty.is_float() => Expr::Count(ty, Box::new(self.test(depth - 1))),
            kind @ (9 | 10) if !ty.is_float() => {
                let by = *self.random.pick(&[ty, Type::U32, TYPES[self.types[0] as usize]]);
                let (value, amount) = (self.expr(ty, depth - 1), self.expr(by, 0));
                let guard = Box::new(compare("lt", &amount, by, ty.width().into()));
                let shift = Expr::Shift(
                    ["shl", "shr", "shl", "shr", "rotate_left"][self.random.below(5)],
                    Box::new([value, amount]),
                );
                if kind == 9 { shift } else { Expr::Choice(guard, Box::new([shift, Expr::Constant(ty, 0)])) }
            }
            11 if !ty.is_float() => {
                let (dividend, divisor) = (self.expr(ty, depth - 1), self.expr(ty, 0));
                let guard = [0, u64::MAX >> (64 - ty.width())].map(|bits| compare("ne", &divisor, ty, bits));
                let name = *self.random.pick(&["div", "rem", "div_euclid", "rem_euclid"]);
                let arms = [Expr::Apply(name, Box::new([dividend, divisor])), self.expr(ty, 0)];
                Expr::Choice(Box::new(Test::And(Box::new(guard))), Box::new(arms))
            }
            _ => {
                let name = *self.random.pick(if ty.is_float() { &FLOAT_OPERATIONS } else { &INTEGER_OPERATIONS });
                Expr::Apply(name, Box::new([(); 2].map(|()| self.expr(ty, depth - 1))))
            }
        }
    }

    /// `labels` are the numbers that a jump can leave.
    fn block(&mut self, depth: usize, labels: std::ops::Range<usize>) -> Statement {
        let kind = *self.random.pick(&[Kind::Labelled, Kind::Borrowing, Kind::Helper]);
        let first = if kind == Kind::Helper { labels.end } else { labels.start };
        Statement::Block(kind, self.statements(depth, first..labels.end + 1))
    }

    fn statements(&mut self, depth: usize, labels: std::ops::Range<usize>) -> Vec<Statement> {
        (0..2 + self.random.below(2)).map(|_| self.statement(depth, labels.clone())).collect()
    }

    fn statement(&mut self, depth: usize, labels: std::ops::Range<usize>) -> Statement {
        let (pair, in_loop) = (self.random.below(PAIRS), labels.start..labels.end + 2);
        let ty = self.types[pair];
        match self.random.below(if depth == 0 { 7 } else { 15 }) {
            0..5 => {
                let operator = *self.random.pick(&[None, None, Some("add"), Some("sub"), Some("mul")]);
                Statement::Assign(self.place(pair, 1), operator, self.expr(ty, 2))
            }
            5 => Statement::Swap(pair),
            6 => {
                let exit = Statement::Exit(labels.start + self.random.below(labels.len()));
                let mut arms = [vec![self.statement(0, labels), exit], Vec::new()];
                arms.rotate_left(self.random.below(2));
                Statement::If(self.test(1), arms)
            }
            7..10 => Statement::If(self.test(1), [(); 2].map(|()| self.statements(depth - 1, labels.clone()))),
            10 | 11 => {
                // Both bounds lie among eight numbers, which may be the last of their type.
                let counter = *self.random.pick(&[Type::I8, Type::U8]);
                let base = *self.random.pick(&[0, 0x78, 0x80, 0xf8]);
                let bounds = [3, 7].map(|mask| {
                    let low = Expr::Apply("bitand", Box::new([self.expr(counter, 0), Expr::Constant(counter, mask)]));
                    Expr::Apply("bitor", Box::new([low, Expr::Constant(counter, base)]))
                });
                let (step, reversed) = (*self.random.pick(&[1, 1, 2, 3]), self.random.below(3) == 0);
                Statement::For {
                    bounds,
                    step,
                    reversed,
                    sum: self.place(pair, 0),
                    body: self.statements(depth - 1, in_loop),
                }
            }
            12 => Statement::While(self.test(1), self.statements(depth - 1, in_loop)),
            13 => Statement::Unrolled(self.statements(depth - 1, in_loop)),
            _ => self.block(depth - 1, labels),
        }
    }
}
