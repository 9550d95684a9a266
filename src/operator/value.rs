//! The arguments of a call.

use mosaic_runtime::{AsView, AsViewMut, View};
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use super::{Operand, Parameter, Result, Schema};
use crate::{DType, Element};

/// An argument, where a tensor is a `T`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Value<T> {
    /// It is not given.
    None,
    Tensor(T),
    Bool(bool),
    Int(i64),
    Float(#[serde(with = "float_bits")] f64),
    Choice(String),
    DType(DType),
}

/// JSON has no infinities.
mod float_bits {
    use serde::{Deserialize, Deserializer, Serializer};

    pub fn serialize<S: Serializer>(value: &f64, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_u64(value.to_bits())
    }

    pub fn deserialize<'a, D: Deserializer<'a>>(from: D) -> Result<f64, D::Error> {
        u64::deserialize(from).map(f64::from_bits)
    }
}

impl<T> Value<T> {
    /// Whether it is anything but `None`.
    pub fn is_given(&self) -> bool {
        !matches!(self, Self::None)
    }

    /// The tensor, if it is one.
    pub fn tensor(&self) -> Option<&T> {
        if let Self::Tensor(tensor) = self { Some(tensor) } else { None }
    }

    /// The same value, but a tensor is what `convert` makes of it.
    pub fn with_tensor<'a, U>(&'a self, convert: impl FnOnce(&'a T) -> Option<U>) -> Value<U> {
        match self {
            Self::None => Value::None,
            Self::Tensor(tensor) => convert(tensor).map_or(Value::None, Value::Tensor),
            Self::Bool(value) => Value::Bool(*value),
            Self::Int(value) => Value::Int(*value),
            Self::Float(value) => Value::Float(*value),
            Self::Choice(name) => Value::Choice(name.clone()),
            Self::DType(dtype) => Value::DType(*dtype),
        }
    }
}

macro_rules! values {
    ($($From:ty => |$value:ident| $made:expr;)*) => {$(
        impl<T> From<$From> for Value<T> {
            fn from($value: $From) -> Self {
                $made
            }
        }
    )*};
}

values! {
    bool => |value| Self::Bool(value);
    i32 => |value| Self::Int(value.into());
    u32 => |value| Self::Int(value.into());
    i64 => |value| Self::Int(value);
    usize => |value| Self::Int(value.try_into().unwrap_or(i64::MAX));
    f32 => |value| Self::Float(value.into());
    f64 => |value| Self::Float(value);
    &str => |value| Self::Choice(value.to_owned());
    String => |value| Self::Choice(value);
    DType => |value| Self::DType(value);
}

impl<T, V: Into<Self>> From<Option<V>> for Value<T> {
    fn from(value: Option<V>) -> Self {
        value.map_or(Self::None, Into::into)
    }
}

impl<'a> From<Operand<'a>> for Value<Operand<'a>> {
    fn from(operand: Operand<'a>) -> Self {
        Self::Tensor(operand)
    }
}

impl<'a, T: Element, const N: usize, A> From<View<'a, T, N, A>> for Value<Operand<'a>>
where
    Operand<'a>: From<View<'a, T, N, A>>,
{
    fn from(view: View<'a, T, N, A>) -> Self {
        Self::Tensor(view.into())
    }
}

/// A type in which [`Plan::get`](super::Plan::get) gives a scalar. An `Option` takes one that is left out.
pub trait FromValue: Sized {
    /// `None` if the value is of another kind, or out of range.
    fn from_value<T>(value: &Value<T>) -> Option<Self>;
}

macro_rules! from_values {
    ($($($To:ty)* : $Kind:ident($value:ident) => $made:tt;)*) => {$($(
        impl FromValue for $To {
            fn from_value<T>(value: &Value<T>) -> Option<Self> {
                if let Value::$Kind($value) = value $made else { None }
            }
        }
    )*)*};
}

from_values! {
    bool: Bool(value) => { Some(*value) };
    i32 u32 i64 u64 isize usize: Int(value) => { Self::try_from(i128::from(*value)).ok() };
    f32 f64: Float(value) => { Some(*value as Self) };
    String: Choice(value) => { Some(value.clone()) };
    DType: DType(value) => { Some(*value) };
}

impl<V: FromValue> FromValue for Option<V> {
    fn from_value<T>(value: &Value<T>) -> Option<Self> {
        if value.is_given() { V::from_value(value).map(Some) } else { Some(None) }
    }
}

/// The arguments and the results of a call, by name.
#[derive(Debug, Default)]
pub struct Args<'a>(Vec<(&'a str, Value<Operand<'a>>)>);

impl<'a> Args<'a> {
    /// None yet.
    pub fn new() -> Self {
        Self(Vec::with_capacity(8))
    }

    /// Adds a buffer or a view that is read.
    pub fn input<T: Element, const N: usize>(self, name: &'a str, tensor: &'a impl AsView<T, N>) -> Self {
        self.set(name, tensor.as_view())
    }

    /// Adds a buffer or a view that is written.
    pub fn output<T: Element, const N: usize>(self, name: &'a str, tensor: &'a mut impl AsViewMut<T, N>) -> Self {
        self.set(name, tensor.as_view_mut())
    }

    /// Adds a number, a flag, a choice, a view or an [`Operand`], or an `Option` of one.
    pub fn set(mut self, name: &'a str, value: impl Into<Value<Operand<'a>>>) -> Self {
        self.0.push((name, value.into()));
        self
    }

    /// A value for each of the schema's parameters, with its defaults, as `Runner::prepare` takes them.
    pub fn in_order(self, schema: &Schema) -> Result<SmallVec<[Value<Operand<'a>>; 8]>> {
        let mut values: SmallVec<_> = schema.parameters().iter().map(Parameter::default).collect();
        for (name, value) in self.0 {
            let at = schema.position(name)?;
            match value {
                Value::None => {}
                Value::Int(number) if schema.parameters()[at].role == super::Role::Float => {
                    values[at] = Value::Float(number as f64);
                }
                value => values[at] = value,
            }
        }
        Ok(values)
    }
}
