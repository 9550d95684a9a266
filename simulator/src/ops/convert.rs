//! Conversions, and integer instructions on packed bytes.

use super::float::{Format, Rounding};
use super::{Op, Run, pure};
use crate::cluster::Call;

/// A `cvt`'s target and modifiers.
#[derive(Clone, Copy)]
struct Target {
    format: Format,
    rounding: Rounding,
    saturates: bool,
    relu: bool,
}

impl Target {
    fn one(self, value: f64) -> u64 {
        self.format.round(if self.relu && value <= 0.0 { 0.0 } else { value }, self.rounding, self.saturates)
    }

    fn pair(self, high: f64, low: f64) -> u64 {
        self.one(high) << self.format.bits() | self.one(low)
    }

    /// From two `f32` operands, the first of which goes to the upper half.
    fn two_singles(self) -> Option<Run> {
        pure(move |call| self.pair(call.f32(0).into(), call.f32(1).into()))
    }

    /// From one operand that packs two values.
    fn packed(self, from: Format) -> Option<Run> {
        pure(move |call| self.pair(from.decode(call.get(0) >> from.bits()), from.decode(call.get(0))))
    }

    fn single(self) -> Option<Run> {
        let shift = if self.format == Format::TF32 { 13 } else { 0 };
        pure(move |call| self.one(call.f32(0).into()) << shift)
    }
}

pub(super) fn model(op: Op<'_>) -> Option<Run> {
    if let Some(name) = op.name().strip_prefix("llvm.nvvm.") {
        return intrinsic(name);
    }
    let to = |format: Format| {
        // Conversions to 8 bits always saturate.
        let saturates = op.case("sat") == "satfinite" || format.bits() == 8;
        Some(Target { format, rounding: Rounding::named(op.case("rnd"))?, saturates, relu: op.flag("relu") })
    };
    let format = |name: &str| Format::named(op.0.attr(name)?);
    let signs = || ["a_type", "b_type"].map(|name| op.case(name) == "signed");
    match op.name() {
        "nvvm.convert.f32x2.to.f16x2" => to(Format::F16)?.two_singles(),
        "nvvm.convert.f32x2.to.bf16x2" => to(Format::BF16)?.two_singles(),
        "nvvm.convert.f32x2.to.f8x2" => to(format("dstTy")?)?.two_singles(),
        "nvvm.convert.f16x2.to.f8x2" => to(format("dstTy")?)?.packed(Format::F16),
        "nvvm.convert.f8x2.to.f16x2" => to(Format::F16)?.packed(format("srcType")?),
        "nvvm.convert.float.to.tf32" => to(Format::TF32)?.single(),
        "nvvm.prmt" => permute(op.case("mode"), op.0.types.len() == 3),
        "nvvm.dot.accumulate.4way" => dot(signs(), 8, 0),
        "nvvm.dot.accumulate.2way" => dot(signs(), 16, if op.flag("b_hi") { 2 } else { 0 }),
        _ => None,
    }
}

/// The same instructions, under LLVM's names.
fn intrinsic(name: &str) -> Option<Run> {
    let has = |modifier: &str| name.split('.').any(|part| part == modifier);
    let rounding = name.split('.').find_map(Rounding::named).unwrap_or(Rounding::NearestEven);
    let to = |format: Format| Target {
        format,
        rounding,
        saturates: has("satfinite") || format.bits() == 8,
        relu: has("relu"),
    };
    match name.split('.').collect::<Vec<_>>()[..] {
        _ if has("rs") => None,
        ["ff2f16x2", ..] => to(Format::F16).two_singles(),
        ["ff2bf16x2", ..] => to(Format::BF16).two_singles(),
        ["f2bf16", ..] => to(Format::BF16).single(),
        ["f2tf32", ..] => to(Format::TF32).single(),
        ["ff", "to", format, ..] => to(Format::named(format.strip_suffix("x2")?)?).two_singles(),
        [from, "to", format, ..] => {
            to(Format::named(format.strip_suffix("x2")?)?).packed(Format::named(from.strip_suffix("x2")?)?)
        }
        ["prmt"] => permute("default", true),
        ["prmt", mode] => permute(mode, matches!(mode, "f4e" | "b4e")),
        _ => None,
    }
}

pub(super) fn permute(mode: &str, has_high: bool) -> Option<Run> {
    // The source of each byte of the result, from the selector. 8 more spreads that byte's sign.
    let source: fn(u32, u32) -> u32 = match mode {
        "" | "default" => |selector, byte| selector >> (4 * byte) & 15,
        "f4e" => |selector, byte| selector % 4 + byte,
        "b4e" => |selector, byte| (selector % 4 + 8 - byte) % 8,
        "rc8" => |selector, _| selector % 4,
        "ecl" => |selector, byte| byte.max(selector % 4),
        "ecr" => |selector, byte| byte.min(selector % 4),
        "rc16" => |selector, byte| selector % 2 * 2 + byte % 2,
        _ => return None,
    };
    pure(move |call: Call| {
        let bytes = (u64::from(call.u32(0)) | if has_high { call.get(1) << 32 } else { 0 }).to_le_bytes();
        u32::from_le_bytes([0, 1, 2, 3].map(|byte| match source(call.u32(call.inputs - 1), byte) as usize {
            from @ 0..8 => bytes[from],
            from => (bytes[from - 8] as i8 >> 7) as u8,
        }))
    })
}

/// `dp4a` and `dp2a`: `a` has elements of `bits` bits, and meets the bytes of `b` from the `first` on.
pub(super) fn dot([a_signed, b_signed]: [bool; 2], bits: u32, first: u32) -> Option<Run> {
    let element = |word: u32, index: u32, bits: u32, signed: bool| {
        let top = word << (32 - bits * (index + 1));
        if signed { top as i32 >> (32 - bits) } else { (top >> (32 - bits)) as i32 }
    };
    pure(move |call| {
        let product = |at| element(call.u32(0), at, bits, a_signed) * element(call.u32(1), first + at, 8, b_signed);
        (0..32 / bits).fold(call.u32(2), |sum, index| sum.wrapping_add_signed(product(index)))
    })
}
