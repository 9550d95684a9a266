//! The instructions that the simulator models, against answers computed here. The same tests run on the GPU, which is
//! the judge of both.

mod copies;
mod from_ptx;
mod matrices;
mod memory;
mod numbers;
mod probe;
mod scalars;
mod threads;
mod tma;
mod warps;
mod wgmma;

use mosaic::{bf16, f16};

pub use self::from_ptx::run_body;
pub use self::probe::Probe;

type Combine = fn(u32, u32) -> u32;

/// Numbers that look random, and are the same in every run.
pub fn noise(seed: usize) -> u32 {
    let mixed = (seed as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    ((mixed ^ mixed >> 31).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 32) as u32
}

fn noise_bytes(count: usize) -> Vec<u8> {
    (0..count).map(|index| noise(index) as u8).collect()
}

/// The width of a PTX type.
fn bits_of(ty: &str) -> usize {
    match ty {
        "e4m3" | "e5m2" => 8,
        _ => ty.trim_start_matches(char::is_alphabetic).parse().unwrap(),
    }
}

/// A small integer that a type holds, so that every sum of products is exact in whatever order it is added.
fn small(ty: &str, seed: usize) -> i32 {
    match ty {
        "b1" => noise(seed) as i32 & 1,
        "u4" | "u8" => noise(seed) as i32 & 7,
        _ => (noise(seed) % 9) as i32 - 4,
    }
}

/// The bits of a small integer in a PTX type. A `tf32` gets low bits that must be ignored.
fn encode(ty: &str, value: i32) -> u64 {
    let half = f16::from_f32(value as f32).to_bits();
    match ty {
        "f64" => f64::from(value).to_bits(),
        "f32" => (value as f32).to_bits().into(),
        "tf32" => ((value as f32).to_bits() | if value == 0 { 0 } else { 0x1abc }).into(),
        "f16" => half.into(),
        "bf16" => bf16::from_f32(value as f32).to_bits().into(),
        "e5m2" => (half >> 8).into(),
        "e4m3" => [0, 0x38, 0x40, 0x44, 0x48][value.unsigned_abs() as usize] | u64::from(value < 0) << 7,
        _ => value as u64 & ((1 << bits_of(ty)) - 1),
    }
}

/// Packs elements into 32-bit words, the first in the lowest bits.
fn pack(ty: &str, values: impl IntoIterator<Item = i32>) -> Vec<u32> {
    let (bits, mut words) = (bits_of(ty), Vec::new());
    for (index, value) in values.into_iter().enumerate() {
        words.resize(((index + 1) * bits).div_ceil(32), 0);
        words[index * bits / 32] |= (encode(ty, value) as u32) << (index * bits % 32);
        if bits == 64 {
            words[2 * index + 1] = (encode(ty, value) >> 32) as u32;
        }
    }
    words
}

fn bytes(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

/// The lines that `line` gives for each number below `count`.
fn lines(count: usize, line: impl Fn(usize) -> String) -> String {
    (0..count).map(|index| line(index) + "\n").collect()
}

/// Such as `%a0, %a1`.
fn names(prefix: &str, count: usize) -> String {
    (0..count).map(|index| format!("%{prefix}{index}")).collect::<Vec<_>>().join(", ")
}

fn repeated(ty: &str, count: usize) -> String {
    vec![ty; count].join(", ")
}

fn struct_of(ty: &str, count: usize) -> String {
    format!("!llvm.struct<({})>", repeated(ty, count))
}

/// Puts out each member of a struct.
fn out_members(value: &str, ty: &str, count: usize) -> String {
    let whole = struct_of(ty, count);
    lines(count, |at| format!("%{value}_{at} = llvm.extractvalue %{value}[{at}] : {whole}\nout %{value}_{at} : {ty}"))
}

/// Where TMA and wgmma put the byte at `offset` of a buffer that is aligned to 1024.
fn swizzle(offset: usize, span: usize) -> usize {
    match span {
        128 => offset ^ (offset >> 3 & 0x70),
        64 => offset ^ (offset >> 3 & 0x30),
        32 => offset ^ (offset >> 3 & 0x10),
        _ => offset,
    }
}

/// Runs every case, and then fails with all that went wrong.
fn check_all<T: std::fmt::Debug>(cases: impl IntoIterator<Item = T>, check: impl Fn(&T) -> anyhow::Result<()>) {
    let failures: Vec<String> =
        cases.into_iter().filter_map(|case| Some(format!("{case:?}: {:#}", check(&case).err()?))).collect();
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}
