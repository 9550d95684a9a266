//! Comparisons, and the tests of a float's class.

use std::cmp::Ordering::{self, Equal, Greater, Less};

use super::{Form, Type};
use crate::cluster::Call;
use crate::ops::{Run, immediate, pure};

/// The outcomes for which a comparison holds. `None` is that of a NaN.
fn outcomes(name: &str) -> Option<Vec<Option<Ordering>>> {
    let (ordered, with_nan) = match name {
        "num" | "nan" => (name, name == "nan"),
        _ => name.strip_suffix('u').map_or((name, false), |name| (name, true)),
    };
    let orders: &[Ordering] = match ordered {
        "eq" => &[Equal],
        "ne" => &[Less, Greater],
        "lt" | "lo" => &[Less],
        "le" | "ls" => &[Less, Equal],
        "gt" | "hi" => &[Greater],
        "ge" | "hs" => &[Greater, Equal],
        "num" => &[Less, Equal, Greater],
        "nan" => &[],
        _ => return None,
    };
    Some(orders.iter().copied().map(Some).chain(with_nan.then_some(None)).collect())
}

/// `ty` is the type of what is compared.
pub(super) fn model(form: &Form<'_>, ty: Type) -> Option<Run> {
    let flushes = form.has("ftz");
    let order = move |a: u64, b: u64| match ty.format {
        Some(format) => {
            let [a, b] =
                [a, b].map(|bits| if flushes { format.flush(format.decode(bits)) } else { format.decode(bits) });
            a.partial_cmp(&b)
        }
        None => Some(ty.integer(a).cmp(&ty.integer(b))),
    };
    match form.name {
        "testp" => return test(form, ty),
        "slct" => {
            let is_first = move |call: Call| order(call.get(2), 0).is_some_and(Ordering::is_ge);
            return form.takes(3, &["ftz"]).and(pure(move |call| call.get(usize::from(!is_first(call)))));
        }
        _ => {}
    }
    let name = *form.modifiers.iter().find(|name| outcomes(name).is_some())?;
    let combine: Option<fn(bool, bool) -> bool> = form.modifiers.iter().find_map(|&name| match name {
        "and" => Some((|a, b| a & b) as fn(_, _) -> _),
        "or" => Some(|a, b| a | b),
        "xor" => Some(|a, b| a ^ b),
        _ => None,
    });
    form.takes(2 + usize::from(combine.is_some()), &[name, "and", "or", "xor", "ftz"])?;
    let outcomes = outcomes(name)?;
    let holds = move |call: Call, shift: u32, is_negated: bool| {
        let own = outcomes.contains(&order(call.get(0) >> shift, call.get(1) >> shift)) != is_negated;
        combine.map_or(own, |combine| combine(own, call.get(2) != 0))
    };
    if form.name == "set" {
        let truth = form.types[0].format.map_or(u64::MAX, |format| format.encode(1.0));
        return pure(move |call| ty.per_lane(|shift| if holds(call, shift, false) { truth } else { 0 }));
    }
    // The second result is that of the other lane, or else the opposite.
    immediate(move |_, call| {
        call.set(0, holds(call, 0, false));
        call.set(1, holds(call, (ty.lanes - 1) * ty.bits, ty.lanes == 1));
        Ok(())
    })
}

fn test(form: &Form<'_>, ty: Type) -> Option<Run> {
    // From the value, and whether it is subnormal. Zero counts as normal.
    let holds: fn(f64, bool) -> bool = match form.modifiers[..] {
        ["finite"] => |value, _| value.is_finite(),
        ["infinite"] => |value, _| value.is_infinite(),
        ["number"] => |value, _| !value.is_nan(),
        ["notanumber"] => |value, _| value.is_nan(),
        ["normal"] => |value, is_subnormal| value.is_finite() && !is_subnormal,
        ["subnormal"] => |_, is_subnormal| is_subnormal,
        _ => return None,
    };
    let format = ty.format.filter(|_| form.sources == 1)?;
    pure(move |call| {
        let value = format.decode(call.get(0));
        holds(value, value != 0.0 && format.flush(value) == 0.0)
    })
}
