//! Checks and printing.

use std::fmt::Display;

use mosaic_abi::DType;
use mosaic_abi::fault::MAX_VALUES;
use mosaic_dialect::Opcode;

use crate::ir::{self, Op, Value, with};
use crate::{IntoVal, Scalar, Val};

/// The most values that the device's `printf` takes.
const MAX_PRINTED: usize = 32;

/// Something in a message: a [`Val`], or anything with [`Display`], which is formatted while tracing.
#[diagnostic::on_unimplemented(message = "`{Self}` is not a run-time number, and does not implement `Display`")]
pub trait Show {
    #[doc(hidden)]
    fn shown(&self) -> Shown<'_>;
}

#[doc(hidden)]
pub enum Shown<'a> {
    Comptime(&'a dyn Display),
    Value(Value, DType),
}

#[diagnostic::do_not_recommend]
impl<T: Display> Show for T {
    fn shown(&self) -> Shown<'_> {
        Shown::Comptime(self)
    }
}

impl<T: Scalar> Show for Val<T> {
    fn shown(&self) -> Shown<'_> {
        Shown::Value(self.value, T::KIND)
    }
}

enum Piece {
    Text(String),
    Value { value: Value, dtype: DType, precision: Option<usize> },
}

/// Splits a template at each `{}` and `{:.N}`.
#[track_caller]
fn pieces(template: &str, arguments: &[&dyn Show]) -> Vec<Piece> {
    let (mut pieces, mut rest, mut arguments) = (Vec::new(), template, arguments.iter());
    while let Some(start) = rest.find(['{', '}']) {
        let (text, tail) = rest.split_at(start);
        pieces.push(Piece::Text(text.to_owned()));
        if tail.starts_with("{{") || tail.starts_with("}}") {
            pieces.push(Piece::Text(tail[..1].to_owned()));
            rest = &tail[2..];
            continue;
        }
        let placeholder = tail.strip_prefix('{').and_then(|tail| tail.split_once('}')).and_then(|(spec, after)| {
            let precision = if spec.is_empty() { None } else { Some(spec.strip_prefix(":.")?.parse::<u8>().ok()?) };
            Some((precision.map(usize::from), arguments.next()?.shown(), after))
        });
        let Some((precision, shown, after)) = placeholder else {
            ir::error(format!("{template:?} has too few arguments, or a placeholder other than {{}} and {{:.N}}"));
            return pieces;
        };
        pieces.push(match (shown, precision) {
            (Shown::Comptime(value), None) => Piece::Text(value.to_string()),
            (Shown::Comptime(value), Some(precision)) => Piece::Text(format!("{value:.precision$}")),
            (Shown::Value(value, dtype), _) => Piece::Value { value, dtype, precision },
        });
        rest = after;
    }
    if arguments.next().is_some() {
        ir::error(format!("{template:?} has too many arguments"));
    }
    pieces.push(Piece::Text(rest.to_owned()));
    pieces
}

#[track_caller]
fn convert(op: &str, value: Value, from: DType, to: DType) -> Value {
    if from.signless() == to { value } else { Op::trusted(op).operand(value).result(to) }
}

/// `assert!(condition, template, arguments..)`. The message can show three run-time values.
///
/// When it fails, the stream's next synchronisation or launch returns an error with the message and this line. The
/// thread goes on, so that no barrier waits for it in vain, but touches no more memory. If it is sure to fail in every
/// thread, the trace fails instead.
#[track_caller]
pub fn check(condition: impl IntoVal<bool>, template: &str, arguments: &[&dyn Show]) {
    let condition = condition.into_val();
    let known = condition.value.constant();
    if known == Some(1) {
        return;
    }
    let (mut message, mut values) = (String::new(), Vec::new());
    for piece in pieces(template, arguments) {
        match piece {
            Piece::Text(text) => message += &text,
            Piece::Value { value, dtype, .. } => {
                message += &format!("{{{dtype}}}");
                let bits = match dtype {
                    DType::F16 | DType::BF16 => DType::I16,
                    DType::F32 => DType::I32,
                    DType::F64 => DType::I64,
                    other => other.signless(),
                };
                values.push(convert("arith.extui", convert("arith.bitcast", value, dtype, bits), bits, DType::I64));
            }
        }
    }
    if values.len() > MAX_VALUES {
        ir::error(format!("this message has {} run-time values, and can have at most {MAX_VALUES}", values.len()));
    }
    if known == Some(0) && values.is_empty() && with(|trace| trace.region() == 0) {
        ir::error(&message);
    }
    Op::trusted(Opcode::Assert).operand(condition).operands(values).attribute("message", ir::string(&message)).record();
}

/// `print!(template, arguments..)`, from each thread that gets here. It appears when the stream is synchronised.
#[track_caller]
pub fn print(template: &str, arguments: &[&dyn Show]) {
    let (mut format, mut values) = (String::new(), Vec::new());
    for piece in pieces(template, arguments) {
        match piece {
            Piece::Text(text) => format += &text.replace('%', "%%"),
            Piece::Value { value, dtype, precision } if dtype.is_float() => {
                let default = if dtype == DType::F64 { "%.15g" } else { "%g" };
                format += &precision.map_or(default.to_owned(), |digits| format!("%.{digits}f"));
                values.push(convert("arith.extf", value, dtype, DType::F64));
            }
            Piece::Value { value, dtype, .. } => {
                let is_signed = dtype == dtype.signless() && dtype != DType::Bool;
                format += if is_signed { "%lld" } else { "%llu" };
                values.push(convert(if is_signed { "arith.extsi" } else { "arith.extui" }, value, dtype, DType::I64));
            }
        }
    }
    if values.len() > MAX_PRINTED {
        ir::error(format!("this prints {} run-time values, and can print at most {MAX_PRINTED}", values.len()));
    }
    Op::trusted("gpu.printf").operands(values).attribute("format", ir::string(&format)).record();
}
