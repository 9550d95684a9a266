//! Checks and printing.

use std::fmt::Display;

use mosaic_abi::DType;
use mosaic_abi::fault::MAX_VALUES;
use mosaic_dialect::Opcode;

use crate::ir::{self, Op, Value, with};
use crate::tile::lift;
use crate::{IntoVal, Scalar, Tile, Val};

/// The most values that the device's `printf` takes.
const MAX_PRINTED: usize = 32;

/// Something in a message: a [`Val`], a [`Tile`], or anything with [`Display`], which is formatted while tracing.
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

impl<T: Scalar> Show for Tile<T> {
    fn shown(&self) -> Shown<'_> {
        Shown::Value((*self).into(), T::KIND)
    }
}

/// What can be asserted: a `bool`, a `Val<bool>`, or a `Tile<bool>`, which must hold in each element that is present.
#[diagnostic::on_unimplemented(message = "mismatched types: expected `bool` or a tile of it, found `{Self}`")]
pub trait Assertion: Copy {
    #[doc(hidden)]
    type Verdict;

    /// Whether one thread can tell that it holds, and so that the message is not needed.
    #[doc(hidden)]
    fn is_known_to_hold(self) -> Self::Verdict;

    #[doc(hidden)]
    #[track_caller]
    fn asserted(self) -> Value;
}

#[diagnostic::do_not_recommend]
impl<C: IntoVal<bool>> Assertion for C {
    type Verdict = Self;

    fn is_known_to_hold(self) -> Self {
        self
    }

    fn asserted(self) -> Value {
        self.into_val().value
    }
}

impl Assertion for Tile<bool> {
    type Verdict = bool;

    fn is_known_to_hold(self) -> bool {
        false
    }

    fn asserted(self) -> Value {
        self.into()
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
    if from.signless() == to { value } else { lift::record(Op::trusted(op).operand(value), to) }
}

/// `assert!(condition, template, arguments..)`. The message can show three run-time values. With a tile among them, or
/// as the condition, it is checked for each element that is present.
///
/// When it fails, the stream's next synchronisation or launch returns an error with the message and this line. The
/// thread goes on, so that no barrier waits for it in vain, but touches no more memory. If it is sure to fail in every
/// thread, the trace fails instead.
#[track_caller]
pub fn check(condition: impl Assertion, template: &str, arguments: &[&dyn Show]) {
    let condition = condition.asserted();
    let known = condition.constant();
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
    values.insert(0, condition);
    let code = if lift::stretch_all(&mut values).is_some() { Opcode::AssertAll } else { Opcode::Assert };
    Op::trusted(code).operands(values).attribute("message", ir::string(&message)).record();
}

/// `print!(template, arguments..)`, from each thread that gets here. It appears when the stream is synchronised.
///
/// With a tile among the arguments, it prints once for each element that is present, after its row and its column.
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
    let (name, most) = match lift::stretch_all(&mut values) {
        Some(_) => {
            // The op takes tiles of one type.
            values = values
                .into_iter()
                .map(|value| lift::record(Op::trusted("arith.bitcast").operand(value), DType::I64))
                .collect();
            (Opcode::Print.name(), MAX_PRINTED - 2)
        }
        None => ("gpu.printf", MAX_PRINTED),
    };
    if values.len() > most {
        ir::error(format!("this prints {} run-time values, and can print at most {most}", values.len()));
    }
    Op::trusted(name).operands(values).attribute("format", ir::string(&format)).record();
}
