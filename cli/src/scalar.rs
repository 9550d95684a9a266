//! Numbers on the command line.

use anyhow::{Context, Result, bail, ensure};
use mosaic::DType;
use mosaic::runtime::Scalar;

/// Reads `text` as a `dtype`. A number that does not fit is an error, and a float is rounded to the nearest.
pub fn parse(text: &str, dtype: DType) -> Result<Scalar> {
    let text = text.trim().to_ascii_lowercase().replace('_', "");
    match (dtype, text.as_str()) {
        (DType::Bool, "true" | "1") => Ok(Scalar::from_bool(true)),
        (DType::Bool, "false" | "0") => Ok(Scalar::from_bool(false)),
        (DType::Bool, _) => bail!("expected true or false, and got `{text}`"),
        (DType::F16 | DType::BF16 | DType::F32 | DType::F64, _) => float(&text, dtype),
        _ if dtype.is_float() && !text.starts_with("0x") => bail!("write an {dtype} as its bits, such as 0x38"),
        _ => integer(&text, dtype),
    }
}

fn float(text: &str, dtype: DType) -> Result<Scalar> {
    let refusal = || format!("expected a number such as 2.5 for the {dtype}, and got `{text}`");
    let (double, single): (f64, f32) = text.parse().ok().zip(text.parse().ok()).with_context(refusal)?;
    let value =
        Scalar::from_float(dtype, if dtype == DType::F32 { single.into() } else { double }).with_context(refusal)?;
    let is_finite = value.to_float().is_some_and(f64::is_finite);
    ensure!(is_finite || !text.contains(|c: char| c.is_ascii_digit()), "{text} does not fit in {dtype}");
    Ok(value)
}

fn integer(text: &str, dtype: DType) -> Result<Scalar> {
    let value = match text.split_once("0x") {
        Some((sign @ ("" | "-" | "+"), digits)) => i128::from_str_radix(&format!("{sign}{digits}"), 16),
        _ => text.parse(),
    };
    let value = value.ok().with_context(|| format!("expected a whole number for the {dtype}, and got `{text}`"))?;
    // MLIR's integers have no sign, so either reading may be meant.
    let span = 1i128 << (8 * dtype.size());
    let least = if dtype.signless() == dtype { -span / 2 } else { 0 };
    ensure!((least..span).contains(&value), "{text} does not fit in {dtype}");
    Ok(Scalar::from_bits(dtype, value as u64))
}
