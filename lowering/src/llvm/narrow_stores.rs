//! LLVM stores the low part of a register with one instruction, such as `st.global.b32 [a], %rd1`. That is valid PTX,
//! but if a float instruction wrote the register, ptxas 13.0 converts its value to an integer instead of taking its
//! bits. So the bits are taken by an instruction of their own.

/// The width of one of LLVM's registers, by its name.
fn register_bits(name: &str) -> Option<u32> {
    match name.trim_end_matches(|c: char| c.is_ascii_digit()) {
        "%rd" => Some(64),
        "%r" => Some(32),
        "%rs" => Some(16),
        _ => None,
    }
}

fn rewrite(line: &str) -> Option<String> {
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

pub(super) fn make_explicit(ptx: &str) -> String {
    ptx.lines().map(|line| rewrite(line).unwrap_or_else(|| line.to_owned()) + "\n").collect()
}
