//! Turns a Rust closure into the text of a [formula](super::formula).

use std::{fmt, ops};

/// A number or a truth value in a closure that changes or masks attention's scores.
///
/// It has Rust's operators. As in Python, `/` gives a float, and `%` has the sign of its divisor.
#[derive(Clone, Debug)]
pub struct Term(String);

impl Term {
    /// The value of `score_mod` for a closure that takes the score, and the batch, the head, the query and the key.
    pub fn score_mod(change: impl FnOnce(Self, [Self; 4]) -> Self) -> String {
        change(Self("score".into()), Self::indices()).0
    }

    /// The value of `mask_mod` for a closure that takes those four, and says whether the score counts.
    pub fn mask_mod(keep: impl FnOnce([Self; 4]) -> Self) -> String {
        keep(Self::indices()).0
    }

    fn indices() -> [Self; 4] {
        ["batch", "head", "query", "key"].map(|name| Self(name.into()))
    }

    fn call<const N: usize>(name: impl fmt::Display, operands: [Self; N]) -> Self {
        Self(operands.into_iter().fold(name.to_string(), |text, operand| text + " " + &operand.0))
    }

    /// An element of the call's `table0`, `table1`, `table2` or `table3`.
    pub fn table<const N: usize>(number: usize, indices: [&Self; N]) -> Self {
        Self::call(format_args!("table{number}"), indices.map(Self::clone))
    }

    /// `yes` where it holds, and `no` elsewhere.
    pub fn select(&self, yes: impl Into<Self>, no: impl Into<Self>) -> Self {
        Self::call("where", [self.clone(), yes.into(), no.into()])
    }
}

macro_rules! functions {
    ($($method:ident $word:literal $(($other:ident))?,)*) => {
        #[allow(clippy::should_implement_trait)]
        impl Term {$(
            #[doc = concat!("The formula's `", $word, "`.")]
            pub fn $method(&self $(, $other: impl Into<Self>)?) -> Self {
                Self::call($word, [self.clone() $(, $other.into())?])
            }
        )*}
    };
}

functions! {
    abs "abs", floor "floor", exp "exp", exp2 "exp2", ln "log", log2 "log2", sqrt "sqrt", tanh "tanh", sin "sin", cos "cos",
    to_float "float", to_int "int", div_floor "floordiv"(divisor), pow "pow"(exponent), min "min"(other), max "max"(other),
    eq "eq"(other), ne "ne"(other), lt "lt"(other), le "le"(other), gt "gt"(other), ge "ge"(other),
}

macro_rules! operators {
    ($Left:ty) => {
        operators!($Left: Add add "add"(other: R), Sub sub "sub"(other: R), Mul mul "mul"(other: R), Div div "div"(other: R),
            Rem rem "mod"(other: R), BitAnd bitand "and"(other: R), BitOr bitor "or"(other: R), BitXor bitxor "xor"(other: R),
            Neg neg "neg", Not not "not");
    };
    ($Left:ty: $($Trait:ident $method:ident $word:literal $(($other:ident: $R:ident))?),*) => {$(
        impl$(<$R: Into<Term>>)? ops::$Trait$(<$R>)? for $Left {
            type Output = Term;

            fn $method(self $(, $other: $R)?) -> Term {
                Term::call($word, [self.into() $(, $other.into())?])
            }
        }
    )*};
}

operators!(Term);
operators!(&Term);

impl From<&Term> for Term {
    fn from(term: &Term) -> Self {
        term.clone()
    }
}

impl From<i32> for Term {
    fn from(number: i32) -> Self {
        Self(number.to_string())
    }
}

impl From<f64> for Term {
    fn from(number: f64) -> Self {
        Self(format!("{number:e}"))
    }
}
