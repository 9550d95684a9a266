//! The PTX instructions that only compute, as they are written. A result is extended to its whole word, by its type.

mod compare;
mod convert;
mod float;
mod integer;

use mosaic_abi::sim::PTX_SCALAR;

use super::float::{Format, Rounding};
use super::{Op, Run};

/// The type of an operand, or of each of its lanes.
#[derive(Clone, Copy)]
struct Type {
    /// `None` for an integer.
    format: Option<Format>,
    is_signed: bool,
    /// What a lane takes of its register.
    bits: u32,
    lanes: u32,
}

impl Type {
    fn named(name: &str) -> Option<Self> {
        let (name, lanes) = name.strip_suffix("x2").map_or((name, 1), |name| (name, 2));
        let format = match name {
            "tf32" => Some(Format::TF32),
            _ => Format::named(name).filter(|_| !name.contains('x')),
        };
        let bits = match (format, name.split_at_checked(1)?) {
            (Some(Format::E2M1), _) => 4,
            (Some(format), _) => format.bits().next_power_of_two(),
            (_, ("b" | "u" | "s", bits @ ("2" | "4" | "8" | "16" | "32" | "64"))) => bits.parse().ok()?,
            _ => return None,
        };
        Some(Self { format, is_signed: name.starts_with('s'), bits, lanes }).filter(|_| bits * lanes <= 64)
    }

    fn mask(self) -> u64 {
        u64::MAX >> (64 - self.bits)
    }

    /// The integer in the low bits of a word.
    fn integer(self, word: u64) -> i128 {
        if self.is_signed {
            ((word << (64 - self.bits)) as i64 >> (64 - self.bits)).into()
        } else {
            (word & self.mask()).into()
        }
    }

    fn wrap(self, value: i128) -> u64 {
        self.integer(value as u64) as u64
    }

    fn clamp(self, value: i128) -> i128 {
        let most = i128::from(self.mask() >> u32::from(self.is_signed));
        value.clamp(if self.is_signed { -most - 1 } else { 0 }, most)
    }

    /// The word whose lanes `result` gives, from how far up each lies.
    fn per_lane(self, result: impl Fn(u32) -> u64) -> u64 {
        match self.lanes {
            1 => result(0),
            lanes => (0..lanes).map(|lane| (result(lane * self.bits) & self.mask()) << (lane * self.bits)).sum(),
        }
    }
}

/// An opcode, taken apart.
struct Form<'a> {
    name: &'a str,
    types: Vec<Type>,
    /// The rest of its words.
    modifiers: Vec<&'a str>,
    sources: usize,
}

impl Form<'_> {
    fn has(&self, modifier: &str) -> bool {
        self.modifiers.contains(&modifier)
    }

    /// `None` unless it has this many sources, and no modifier but these.
    fn takes(&self, sources: usize, known: &[&str]) -> Option<()> {
        (self.sources == sources && self.modifiers.iter().all(|modifier| known.contains(modifier))).then_some(())
    }

    fn rounding(&self) -> Rounding {
        let named = |modifier: &&str| Rounding::named(modifier.strip_suffix('i').unwrap_or(modifier));
        self.modifiers.iter().find_map(named).unwrap_or(Rounding::NearestEven)
    }
}

pub(super) fn model(op: Op<'_>) -> Option<Run> {
    let mut words = op.ptx_words().filter(|_| op.name() == PTX_SCALAR);
    let name = words.next()?;
    let (types, modifiers): (Vec<&str>, Vec<&str>) = words.partition(|word| Type::named(word).is_some());
    let types: Vec<Type> = types.into_iter().filter_map(Type::named).collect();
    let (last, form) = (*types.last()?, Form { name, types, modifiers, sources: op.0.groups.len() });
    match (name, last.format) {
        ("setp" | "set" | "slct" | "testp", _) => compare::model(&form, last),
        ("cvt", _) => convert::model(&form),
        (_, Some(_)) => float::model(&form, form.types[0], last),
        (_, None) => integer::model(&form, last),
    }
}
