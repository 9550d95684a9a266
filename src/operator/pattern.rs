//! The two small languages of a schema: tensor types, such as `T[..., n]`, and conditions, such as `bias | !causal`.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::shapes::Arithmetic;
use crate::DType;

type Parsed<T> = Result<T, String>;

/// The size of an axis.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Expr {
    Number(i64),
    /// A named axis, or an integer parameter. `_` is any size.
    Name(String),
    Apply(Arithmetic, Box<[Expr; 2]>),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Axis {
    /// For a run of axes, its name.
    pub size: Expr,
    /// Whether it stands for any number of axes.
    pub is_run: bool,
    /// Whether it may also have the size 1, or be missing at the front.
    pub broadcasts: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum Elements {
    Variable(String),
    OneOf(Vec<DType>),
}

/// The type of a tensor.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Pattern {
    pub elements: Elements,
    pub axes: Vec<Axis>,
    /// The axes as they were written.
    pub text: String,
}

/// A parameter that is set, or that has this choice; or the opposite.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Test {
    pub name: String,
    pub choice: Option<String>,
    pub is_negated: bool,
}

/// It holds if all the tests of any one list do.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Condition {
    pub any: Vec<Vec<Test>>,
    pub text: String,
}

pub(super) fn is_name(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
        && text.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

fn name(text: &str) -> Parsed<String> {
    if is_name(text.trim()) { Ok(text.trim().to_owned()) } else { Err(format!("`{}` is not a name", text.trim())) }
}

/// A list such as `bf16|f16`.
pub(super) fn dtypes(text: &str) -> Parsed<Vec<DType>> {
    use DType::*;
    let all = [Bool, I8, I16, I32, I64, U8, U16, U32, U64, F8E4M3, F8E5M2, F16, BF16, F32, F64];
    let find = |name: &str| all.into_iter().find(|it| it.name() == name).ok_or(format!("`{name}` is no element type"));
    text.split('|').map(str::trim).map(find).collect()
}

impl Expr {
    fn parse(text: &str) -> Parsed<Self> {
        let text = text.trim();
        for signs in ["+-", "*/"] {
            let mut depth = 0;
            for (at, sign) in text.char_indices().rev() {
                depth += i32::from(sign == ')') - i32::from(sign == '(');
                if depth == 0 && signs.contains(sign) {
                    let (left, right) = (&text[..at], &text[at + 1..]);
                    let (operation, left) = match (sign, left.strip_suffix('/')) {
                        ('+', _) => (Arithmetic::Add, left),
                        ('-', _) => (Arithmetic::Subtract, left),
                        ('*', _) => (Arithmetic::Multiply, left),
                        (_, Some(left)) => (Arithmetic::FloorDivide, left),
                        (_, None) => (Arithmetic::Divide, left),
                    };
                    return Ok(Self::Apply(operation, Box::new([Self::parse(left)?, Self::parse(right)?])));
                }
            }
        }
        match text.strip_prefix('(').and_then(|rest| rest.strip_suffix(')')) {
            Some(inner) => Self::parse(inner),
            None => text.parse().map(Self::Number).or_else(|_| name(text).map(Self::Name)),
        }
    }

    pub fn names(&self) -> Vec<&str> {
        match self {
            Self::Number(_) => Vec::new(),
            Self::Name(name) => vec![name],
            Self::Apply(_, sides) => sides.iter().flat_map(Self::names).collect(),
        }
    }
}

impl fmt::Display for Expr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => write!(f, "{number}"),
            Self::Name(name) => f.write_str(name),
            Self::Apply(operation, sides) => write!(f, "({} {} {})", sides[0], operation.sign(), sides[1]),
        }
    }
}

impl Axis {
    fn parse(text: &str) -> Parsed<Self> {
        let (broadcasts, text) = text.trim().strip_prefix('#').map_or((false, text.trim()), |rest| (true, rest));
        let size = match (text, text.strip_prefix('*')) {
            ("...", _) => Expr::Name(text.to_owned()),
            (_, Some(rest)) => Expr::Name(name(rest)?),
            _ => return Ok(Self { size: Expr::parse(text)?, is_run: false, broadcasts }),
        };
        Ok(Self { size, is_run: true, broadcasts })
    }

    /// Its name, if it is no more than one.
    pub fn name(&self) -> Option<&str> {
        if let Expr::Name(name) = &self.size { Some(name) } else { None }
    }
}

impl Pattern {
    pub fn parse(text: &str) -> Parsed<Self> {
        let parts = text.trim().strip_suffix(']').and_then(|rest| rest.split_once('['));
        let (elements, list) = parts.ok_or_else(|| format!("`{text}` is not a type such as `T[..., n]`"))?;
        let elements = match elements.starts_with(char::is_uppercase) {
            true => Elements::Variable(name(elements)?),
            false => Elements::OneOf(dtypes(elements)?),
        };
        let axes: Vec<_> = list.split_terminator(',').map(Axis::parse).collect::<Parsed<_>>()?;
        if axes.iter().filter(|axis| axis.is_run).count() > 1 {
            return Err(format!("`{text}` has two runs of axes"));
        }
        Ok(Self { elements, axes, text: format!("[{list}]") })
    }

    /// Which of a tensor's axes each of its own stands for, if the rank fits.
    pub fn spans(&self, rank: usize) -> Option<Vec<std::ops::Range<usize>>> {
        let fixed = self.axes.iter().filter(|axis| !axis.is_run).count();
        let (spare, missing) = (rank.saturating_sub(fixed), fixed.saturating_sub(rank));
        let may_lack = self.axes.iter().filter(|axis| !axis.is_run).take_while(|axis| axis.broadcasts).count();
        if missing > may_lack || spare > 0 && fixed == self.axes.len() {
            return None;
        }
        let (mut start, mut seen) = (0, 0);
        let span = |axis: &Axis| {
            seen += usize::from(!axis.is_run);
            let count = if axis.is_run { spare } else { usize::from(seen > missing) };
            start += count;
            start - count..start
        };
        Some(self.axes.iter().map(span).collect())
    }
}

impl Condition {
    pub fn parse(text: &str) -> Parsed<Self> {
        let test = |text: &str| {
            let (subject, choice, is_negated) = match (text.split_once("=="), text.split_once("!=")) {
                (Some((subject, choice)), _) => (subject, Some(choice), false),
                (_, Some((subject, choice))) => (subject, Some(choice), true),
                _ => text.trim().strip_prefix('!').map_or((text, None, false), |subject| (subject, None, true)),
            };
            Ok(Test { name: name(subject)?, choice: choice.map(|choice| choice.trim().to_owned()), is_negated })
        };
        let any = text.split('|').map(|all| all.split('&').map(test).collect()).collect::<Parsed<_>>()?;
        Ok(Self { any, text: text.to_owned() })
    }
}
