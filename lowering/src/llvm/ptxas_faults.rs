//! Rewrites the valid PTX that ptxas 13.0 assembles wrongly.

use std::collections::{HashMap, HashSet};

/// The width of one of LLVM's registers, by its name.
fn register_bits(name: &str) -> Option<u32> {
    match name.trim_end_matches(|c: char| c.is_ascii_digit()) {
        "%rd" => Some(64),
        "%r" => Some(32),
        "%rs" => Some(16),
        _ => None,
    }
}

/// LLVM stores the low part of a register with one instruction, such as `st.global.b32 [a], %rd1`. If a float instruction
/// wrote the register, ptxas converts its value to an integer instead of taking its bits. So the bits are taken by an
/// instruction of their own.
fn narrow_store(line: &str) -> Option<String> {
    let store = Some(line.trim()).filter(|line| line.starts_with("st."))?.strip_suffix(';')?;
    let (target, register) = store.rsplit_once(", ")?;
    let stored: u32 = store.split_whitespace().next()?.rsplit_once(".b")?.1.parse().ok()?;
    let (held, low) = (register_bits(register)?, stored.max(16));
    let take = match held / low {
        _ if held <= stored => return None,
        1 => format!("and.b16 %low, {register}, 255"),
        parts => format!("mov.b{held} {{%low{}}}, {register}", ", _".repeat(parts as usize - 1)),
    };
    Some(format!("\t{{ .reg .b{low} %low; {take}; {target}, %low; }}"))
}

/// ptxas computes in 32 bits what PTX defines in 16, and its shortcuts there go wrong. So these are spelt in 32 bits, a lane
/// at a time:
///
/// - A negation or an absolute value is taken to be sign-extended. That of -32768 is not, and then compares and widens as
///   +32768. This can go with a ptxas that closes LLVM's issue 160482.
/// - The comparison of an integer minimum or maximum with one of its operands gets the answer of the register's other half.
/// - A packed addition of a constant adds zero where it is recomputed after a call.
/// - A minimum or maximum that keeps NaN is merged with one that drops it.
/// - Rounding a known float to a whole number gives the integer's bits.
///
/// The random programs of the tests show on a GPU whether a newer ptxas needs the last four.
fn widened(instruction: &str, to: &str, from: &[&str]) -> Option<String> {
    let (name, ty) = instruction.rsplit_once('.')?;
    let (ty, lanes) = ty.strip_suffix("x2").map_or((ty, 1), |ty| (ty, 2));
    let (name, from) = if (name, from[0]) == ("sub", "0") { ("neg", &from[1..]) } else { (name, from) };
    let rounding = name.strip_suffix(ty).filter(|name| ["cvt.rni.", "cvt.rzi.", "cvt.rmi.", "cvt.rpi."].contains(name));
    let operation = match (name, ty, rounding) {
        ("neg" | "abs" | "min" | "max", "s16" | "u16", _) => format!("{name}.{}32", &ty[..1]),
        ("add", "s16" | "u16", _) if lanes == 2 => "add.s32".into(),
        ("min.NaN" | "max.NaN", "f16" | "bf16", _) => format!("{name}.f32"),
        (_, "f16" | "bf16", Some(rounding)) => format!("{rounding}f32.f32"),
        _ => return None,
    };
    let widen = |wide: &str, half: &str| match ty {
        "bf16" => format!("cvt.u32.u16 {wide}, {half}; shl.b32 {wide}, {wide}, 16;"),
        "f16" => format!("cvt.f32.f16 {wide}, {half};"),
        "s16" if name != "neg" => format!("cvt.s32.s16 {wide}, {half};"),
        _ => format!("cvt.u32.u16 {wide}, {half};"),
    };
    let narrowing = if ty.ends_with("f16") { format!("cvt.rn.{ty}.f32") } else { "cvt.u16.u32".into() };
    // The lanes of operand `at`, and for `at` = 2 those of the result.
    let halves = |at: usize| {
        if lanes == 1 { format!("%half{}", 2 * at) } else { format!("{{%half{}, %half{}}}", 2 * at, 2 * at + 1) }
    };
    let (bits, wide) = (16 * lanes, ["%wide0", "%wide1"]);
    let mut steps = vec![format!(".reg .b16 %half<6>; .reg .b32 %wide<2>; .reg .b{bits} %whole;")];
    steps.extend(
        from.iter()
            .enumerate()
            .map(|(at, from)| format!("mov.b{bits} %whole, {from}; mov.b{bits} {}, %whole;", halves(at))),
    );
    for lane in 0..lanes {
        steps.extend((0..from.len()).map(|at| widen(wide[at], &format!("%half{}", 2 * at + lane))));
        steps.push(format!(
            "{operation} %wide0, {}; {narrowing} %half{}, %wide0;",
            wide[..from.len()].join(", "),
            4 + lane
        ));
    }
    Some(format!("\t{{ {} mov.b{bits} {to}, {}; }}", steps.join(" "), halves(2)))
}

/// ptxas takes an absolute value never to be negative, and LLVM takes that of the least integer to be itself. LLVM's pull
/// request 183851 keeps the instruction for where that cannot matter.
fn wrapping_abs(instruction: &str, to: &str, from: &[&str]) -> Option<String> {
    let (bits, &[from]) = (instruction.strip_prefix("abs.s")?.parse::<u32>().ok()?, from) else { return None };
    let flip = format!("shr.s{bits} %sign, {from}, {}; xor.b{bits} %flipped, {from}, %sign;", bits - 1);
    Some(format!("\t{{ .reg .b{bits} %sign, %flipped; {flip} sub.s{bits} {to}, %flipped, %sign; }}"))
}

/// ptxas moves the negation of a truncated word into the instruction that shifts it right and adds, which negates after the shift.
fn unfused_negation(instruction: &str, to: &str, from: &[&str]) -> Option<String> {
    let (("neg.s32", &[from]) | ("sub.s32", &["0", from])) = (instruction, from) else { return None };
    Some(format!("\t{{ .reg .b32 %flipped; not.b32 %flipped, {from}; add.s32 {to}, %flipped, 1; }}"))
}

/// An instruction and its operands.
fn parse(line: &str) -> Option<(&str, Vec<&str>)> {
    let (instruction, operands) = line.trim().strip_suffix(';')?.split_once(char::is_whitespace)?;
    Some((instruction, operands.split(',').map(str::trim).collect()))
}

/// Whether a function has a counter that runs to a constant within a few steps of a signed overflow, as LLVM's strength
/// reduction may leave one. ptxas unrolls such a loop for as long as the counter is those steps short of its end, by a
/// signed comparison with a bound that has wrapped. That may never end.
fn counts_near_overflow(function: &str) -> bool {
    const MOST_UNROLLED: i128 = 32;
    let (mut steps, mut moves, mut ends) = (Vec::new(), HashSet::new(), HashMap::<&str, Vec<i128>>::new());
    for (instruction, operands) in function.lines().filter_map(parse) {
        match (operands.last().and_then(|last| last.parse::<i128>().ok()), &operands[..]) {
            (Some(step), &[to, from, _]) if instruction.starts_with("add.s") => steps.push((to, from, step)),
            (Some(end), &[_, counter, _]) if ["setp.ne.", "setp.eq."].iter().any(|it| instruction.starts_with(it)) => {
                ends.entry(counter).or_default().push(end);
            }
            (None, &[to, from]) if instruction.starts_with("mov.") => _ = moves.insert((to, from)),
            _ => {}
        }
    }
    steps.into_iter().filter(|&(to, from, _)| to == from || moves.contains(&(from, to))).any(|(to, from, step)| {
        let limit = 1i128 << (register_bits(to).unwrap_or(64) - 1);
        let mut ends = [to, from].into_iter().filter_map(|counter| ends.get(counter)).flatten();
        ends.any(|end| !(-limit..limit).contains(&(end - MOST_UNROLLED * step)))
    })
}

fn arithmetic(line: &str) -> Option<String> {
    let (instruction, operands) = parse(line)?;
    let (to, from) =
        operands.split_first().filter(|(_, from)| (1..=2).contains(&from.len()) && !line.contains("; "))?;
    [widened, wrapping_abs, unfused_negation].iter().find_map(|rewrite| rewrite(instruction, to, from))
}

pub(super) fn avoid(ptx: &str) -> String {
    let rewrite = |line: &str| narrow_store(line).or_else(|| arithmetic(line)).unwrap_or_else(|| line.to_owned());
    let rewritten: String = ptx.lines().map(|line| rewrite(line) + "\n").collect();
    match ptx.split("\n}").any(counts_near_overflow) {
        true => rewritten.replacen(".address_size 64\n", ".address_size 64\n.pragma \"nounroll\";\n", 1),
        false => rewritten,
    }
}
