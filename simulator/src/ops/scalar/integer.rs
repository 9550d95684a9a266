//! Integer arithmetic, and the instructions on bits.

use super::{Form, Type};
use crate::cluster::Call;
use crate::ops::convert::{dot, permute};
use crate::ops::{Run, immediate, pure};

pub(super) fn model(form: &Form<'_>, ty: Type) -> Option<Run> {
    if form.has("cc") || ["addc", "subc", "madc"].contains(&form.name) {
        return with_carry(form, ty);
    }
    match form.name.strip_prefix('v') {
        Some(name) => video(form, name),
        None => arithmetic(form, ty).or_else(|| bitwise(form, ty)),
    }
}

/// The half of a product that `is_high` picks.
fn half_product(ty: Type, a: i128, b: i128, is_high: bool) -> i128 {
    ty.integer((a.wrapping_mul(b) >> if is_high { ty.bits } else { 0 }) as u64)
}

fn arithmetic(form: &Form<'_>, ty: Type) -> Option<Run> {
    type Function = fn(Type, bool, [i128; 3]) -> i128;
    fn product24(ty: Type, is_high: bool, [a, b, _]: [i128; 3]) -> i128 {
        let narrow = Type { bits: 24, ..ty };
        ty.integer(((narrow.integer(a as u64) * narrow.integer(b as u64)) >> if is_high { 16 } else { 0 }) as u64)
    }
    let (sources, function): (usize, Function) = match form.name {
        "add" => (2, |_, _, [a, b, _]| a + b),
        "sub" => (2, |_, _, [a, b, _]| a - b),
        "mul" => (2, |ty, is_high, [a, b, _]| half_product(ty, a, b, is_high)),
        "mad" => (3, |ty, is_high, [a, b, c]| half_product(ty, a, b, is_high) + c),
        "mul24" => (2, product24),
        "mad24" => (3, |ty, is_high, all| product24(ty, is_high, all) + all[2]),
        "sad" => (3, |_, _, [a, b, c]| (a - b).abs() + c),
        "div" => (2, |_, _, [a, b, _]| a.checked_div(b).unwrap_or(-1)),
        "rem" => (2, |_, _, [a, b, _]| a.checked_rem(b).unwrap_or(-1)),
        "abs" => (1, |_, _, [a, ..]| a.abs()),
        "min" => (2, |_, _, [a, b, _]| a.min(b)),
        "max" => (2, |_, _, [a, b, _]| a.max(b)),
        "cnot" => (1, |_, _, [a, ..]| (a == 0).into()),
        _ => return None,
    };
    form.takes(sources, &["hi", "lo", "sat", "relu"])?;
    let (is_high, saturates, least) = (form.has("hi"), form.has("sat"), if form.has("relu") { 0 } else { i128::MIN });
    pure(move |call| {
        ty.per_lane(|shift| {
            let operands =
                std::array::from_fn(|index| if index < sources { ty.integer(call.get(index) >> shift) } else { 0 });
            let result = function(ty, is_high, operands).max(least);
            ty.wrap(if saturates { ty.clamp(result) } else { result })
        })
    })
}

/// The carry is the last source and the second result. As on the GPU, a subtraction adds the complement, so it has a carry
/// where it has no borrow. NVIDIA's own 128-bit division relies on that.
fn with_carry(form: &Form<'_>, ty: Type) -> Option<Run> {
    let (name, is_high) = (form.name.strip_suffix('c').unwrap_or(form.name), form.has("hi"));
    let (multiplies, subtracts, takes_carry) = (name == "mad", name == "sub", name != form.name);
    form.takes(3 + usize::from(multiplies), &["cc", "hi", "lo"])
        .filter(|()| multiplies || subtracts || name == "add")?;
    immediate(move |_, call| {
        let unsigned = |word: u64| i128::from(word & ty.mask());
        let product = || half_product(ty, ty.integer(call.get(0)), ty.integer(call.get(1)), is_high) as u64;
        let first = unsigned(if multiplies { product() } else { call.get(0) });
        let second = unsigned(if subtracts { !call.get(1) } else { call.get(call.inputs - 2) });
        let result = first + second + i128::from(if takes_carry { call.get(call.inputs - 1) == 1 } else { subtracts });
        call.set(0, ty.wrap(result));
        call.set(1, result >> ty.bits != 0);
        Ok(())
    })
}

/// `count` ones, from bit `first` up. Those past the word are lost.
fn ones(first: u32, count: u32) -> u64 {
    (((1u128 << count.min(64)) - 1) << first.min(64)) as u64
}

fn bitwise(form: &Form<'_>, ty: Type) -> Option<Run> {
    let (bits, clamps) = (ty.bits, form.has("clamp"));
    let amount = move |word: u32| if clamps { word.min(32) } else { word % 32 };
    match form.name {
        "popc" => form.takes(1, &[]).and(pure(move |call| (call.get(0) & ty.mask()).count_ones())),
        "clz" => form.takes(1, &[]).and(pure(move |call| (call.get(0) & ty.mask()).leading_zeros() - (64 - bits))),
        "brev" => form.takes(1, &[]).and(pure(move |call| call.get(0).reverse_bits() >> (64 - bits))),
        "bfind" => {
            let gives_shift = form.has("shiftamt");
            form.takes(1, &["shiftamt"]).and(pure(move |call| {
                let value = ty.integer(call.get(0));
                let top = (value ^ value >> 127).checked_ilog2();
                top.map_or(u32::MAX, |top| if gives_shift { bits - 1 - top } else { top })
            }))
        }
        "fns" => form.takes(3, &[]).and(pure(|call| find_nth(call.u32(0), call.u32(1), call.u32(2) as i32))),
        "bfe" => form.takes(3, &[]).and(pure(move |call| {
            let (field, count) = (ty.integer(call.get(0)) >> (call.u32(1) % 256).min(64), call.u32(2) % 256);
            if count == 0 { 0 } else { Type { bits: count.min(bits), ..ty }.wrap(field) }
        })),
        "bfi" => form.takes(4, &[]).and(pure(|call| {
            let (first, count) = (call.u32(2) % 256, call.u32(3) % 256);
            call.get(1) & !ones(first, count) | call.get(0) << first.min(63) & ones(first, count)
        })),
        "szext" => form.takes(2, &["clamp", "wrap"]).and(pure(move |call| match amount(call.u32(1)) {
            0 => 0,
            bits => Type { bits, ..ty }.integer(call.get(0)) as u64,
        })),
        "bmsk" => {
            form.takes(2, &["clamp", "wrap"]).and(pure(move |call| ones(amount(call.u32(0)), amount(call.u32(1)))))
        }
        "shf" => {
            let is_left = form.has("l");
            form.takes(3, &["l", "r", "clamp", "wrap"]).and(pure(move |call| {
                let (both, by) = (call.get(1) << 32 | u64::from(call.u32(0)), amount(call.u32(2)));
                (if is_left { both << by >> 32 } else { both >> by }) as u32
            }))
        }
        "lop3" => look_up(form),
        "prmt" if form.sources == 3 => permute(form.modifiers.first().unwrap_or(&""), true),
        "dp4a" | "dp2a" => {
            let &[a, b] = &form.types[..] else { return None };
            let (bits, first) = (if form.name == "dp4a" { 8 } else { 16 }, if form.has("hi") { 2 } else { 0 });
            form.takes(3, &["hi", "lo"]).and(dot([a.is_signed, b.is_signed], bits, first))
        }
        _ => None,
    }
}

/// The position of the `offset`th one in `mask`, from `base` on in the direction of its sign.
fn find_nth(mask: u32, base: u32, offset: i32) -> u32 {
    let step = i64::from(offset.signum());
    let positions = (0..if offset == 0 { 1 } else { 32 }).map(|count| i64::from(base) + count * step);
    let mut set = positions.filter(|position| (0..32).contains(position) && mask >> position & 1 == 1);
    set.nth(offset.unsigned_abs().saturating_sub(1) as usize).map_or(u32::MAX, |position| position as u32)
}

/// `lop3`, which may also combine whether its result has any ones with a predicate.
fn look_up(form: &Form<'_>) -> Option<Run> {
    let needs_both = form.has("and");
    form.takes(4 + form.modifiers.len(), &["and", "or"])?;
    immediate(move |_, call: Call| {
        let term = |row: u32| {
            (0..3).fold(u32::MAX, |term, index| term & (call.u32(index) ^ (row >> (2 - index) & 1).wrapping_sub(1)))
        };
        let result = (0..8).filter(|row| call.u32(3) >> row & 1 == 1).fold(0, |result, row| result | term(row));
        let other = call.get(call.inputs - 1) != 0;
        call.set(0, result);
        call.set(1, if needs_both { result != 0 && other } else { result != 0 || other });
        Ok(())
    })
}

/// The video instructions, on whole registers or on all their halves or bytes.
fn video(form: &Form<'_>, name: &str) -> Option<Run> {
    let (name, lanes) = match name.split_at_checked(name.len().checked_sub(1)?)? {
        (name, "2") => (name, 2),
        (name, "4") => (name, 4),
        _ => (name, 1),
    };
    let function: fn(i128, i128) -> i128 = match (name, form.has("clamp")) {
        ("add", _) => |a, b| a + b,
        ("sub", _) => |a, b| a - b,
        ("absdiff", _) => |a, b| (a - b).abs(),
        ("avrg", _) => |a, b| (a + b + i128::from(a + b >= 0)) >> 1,
        ("min", _) => i128::min,
        ("max", _) => i128::max,
        ("shl", true) => |a, b| a << b.clamp(0, 32),
        ("shr", true) => |a, b| a >> b.clamp(0, 32),
        ("shl", false) => |a, b| a << (b & 31),
        ("shr", false) => |a, b| a >> (b & 31),
        _ => return None,
    };
    let [d, a, b] = <[Type; 3]>::try_from(&form.types[..]).ok()?.map(|ty| Type { bits: 32 / lanes, lanes, ..ty });
    let (saturates, adds) = (form.has("sat"), form.has("add"));
    form.takes(2 + usize::from(adds || lanes > 1), &["sat", "add", "clamp", "wrap"])?;
    pure(move |call| {
        let lane = |shift: u32| {
            let result = function(a.integer(call.get(0) >> shift), b.integer(call.get(1) >> shift));
            (if saturates { d.clamp(result) } else { result }) as u64
        };
        if adds {
            (0..lanes).fold(call.get(2), |sum, index| sum.wrapping_add(lane(index * d.bits)))
        } else {
            d.per_lane(lane)
        }
    })
}
