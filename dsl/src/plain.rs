//! Structs that the host and a kernel both have.

use mosaic_abi::DType;

use crate::ir::{self, Value};
use crate::{Scalar, Traced, Val};

/// One number of a [`Plain`] value.
#[doc(hidden)]
#[derive(Clone, Debug)]
pub struct PlainField {
    pub name: String,
    /// In bytes, in the host's twin.
    pub offset: usize,
    pub dtype: DType,
}

/// A value that has a twin on the host: a number, an array of such values, or a struct of them that is marked
/// `#[device(host = Name)]`. Such a struct can be a kernel's parameter, and the element of a
/// [`StructTensor`](crate::StructTensor).
#[diagnostic::on_unimplemented(
    message = "`{Self}` has no twin on the host",
    note = "numbers have one, as do arrays of them, and structs of those that are marked `#[device(host = Name)]`"
)]
pub trait Plain: Traced + 'static {
    /// The twin, which has plain numbers, and C's layout.
    type Host: Copy + 'static;

    /// Lists its numbers in the order of [`Traced::visit`], which the other functions keep too.
    #[doc(hidden)]
    fn list_fields(name: &str, offset: usize, fields: &mut Vec<PlainField>);
    #[doc(hidden)]
    fn from_values(next: &mut dyn FnMut() -> Value) -> Self;
    #[doc(hidden)]
    fn host_to_bits(host: &Self::Host, take: &mut dyn FnMut(DType, u64));
    #[doc(hidden)]
    fn host_from_bits(next: &mut dyn FnMut() -> u64) -> Self::Host;
}

/// The numbers of an `S` that has this name.
pub fn plain_fields<S: Plain>(name: &str) -> Vec<PlainField> {
    let mut fields = Vec::new();
    S::list_fields(name, 0, &mut fields);
    fields
}

/// The `S` that is made of these values, one for each of its fields.
#[track_caller]
pub(crate) fn assembled<S: Plain>(values: Vec<Value>) -> S {
    let mut values = values.into_iter();
    S::from_values(&mut || values.next().unwrap_or_else(|| Val::constant(false).value))
}

/// Declares a parameter for each number of an `S`.
#[track_caller]
pub fn plain_parameter<S: Plain>(name: &str) -> S {
    let mut values = Vec::new();
    for field in plain_fields::<S>(name) {
        // SAFETY: it has no attributes.
        values.push(unsafe { ir::parameter(&field.name, field.dtype.into(), &[]) });
    }
    assembled(values)
}

#[diagnostic::do_not_recommend]
impl<T: Scalar> Plain for Val<T> {
    type Host = T;

    fn list_fields(name: &str, offset: usize, fields: &mut Vec<PlainField>) {
        fields.push(PlainField { name: name.to_owned(), offset, dtype: T::KIND });
    }

    fn from_values(next: &mut dyn FnMut() -> Value) -> Self {
        Self::from_value(next())
    }

    fn host_to_bits(host: &T, take: &mut dyn FnMut(DType, u64)) {
        take(T::KIND, host.raw_bits());
    }

    fn host_from_bits(next: &mut dyn FnMut() -> u64) -> T {
        T::from_raw_bits(next())
    }
}

impl<P: Plain, const N: usize> Plain for [P; N] {
    type Host = [P::Host; N];

    fn list_fields(name: &str, offset: usize, fields: &mut Vec<PlainField>) {
        (0..N).for_each(|at| P::list_fields(&format!("{name}[{at}]"), offset + at * size_of::<P::Host>(), fields));
    }

    fn from_values(next: &mut dyn FnMut() -> Value) -> Self {
        std::array::from_fn(|_| P::from_values(next))
    }

    fn host_to_bits(host: &Self::Host, take: &mut dyn FnMut(DType, u64)) {
        host.iter().for_each(|item| P::host_to_bits(item, take));
    }

    fn host_from_bits(next: &mut dyn FnMut() -> u64) -> Self::Host {
        std::array::from_fn(|_| P::host_from_bits(next))
    }
}
