//! Tensors whose elements are structs.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::panic::Location;

use mosaic_abi::DType;

use super::coordinates::check_index;
use super::{Coordinates, Tensor, UnitStride, VECTOR_BYTES};
use crate::ir::{self, At, Op, Type, Value, with};
use crate::plain::{PlainField, assembled, plain_fields};
use crate::traced::values_of;
use crate::{Param, Plain, Val};

/// A tensor of `N` axes whose elements are [`Plain`] structs, each laid out as in C. A launch takes a `StructBuffer` for it.
///
/// In a kernel, `t[i]` and `t[i].field` can be read and assigned. Only the fields that are used are read or written.
#[derive(Debug)]
pub struct StructTensor<S, const N: usize = 1> {
    /// Its last axis counts bytes.
    pub(crate) bytes: Tensor<u8, N, UnitStride>,
    element: PhantomData<fn() -> S>,
}

/// The greatest power of two that divides `bytes`, up to that of the widest access.
fn alignment(bytes: usize) -> usize {
    1 << (bytes | VECTOR_BYTES).trailing_zeros()
}

/// A `bool` is a byte in memory.
fn stored(dtype: DType) -> DType {
    if dtype == DType::Bool { DType::U8 } else { dtype }
}

fn bytes_of(dtype: DType) -> Type {
    Type::new(format!("vector<{}xi8>", stored(dtype).size()))
}

impl<S: Plain, const N: usize> StructTensor<S, N> {
    const SIZE: usize = {
        assert!(N > 0 && size_of::<S::Host>() > 0, "a tensor of structs has an axis, and its struct has a field");
        size_of::<S::Host>()
    };

    /// The size of one axis.
    #[track_caller]
    pub fn dim(&self, axis: usize) -> Val<usize> {
        if axis + 1 == N { self.bytes.dim(axis) / Self::SIZE } else { self.bytes.dim(axis) }
    }

    /// The size of each axis.
    #[track_caller]
    pub fn shape(&self) -> [Val<usize>; N] {
        std::array::from_fn(|axis| self.dim(axis))
    }

    /// The number of elements.
    #[track_caller]
    pub fn len(&self) -> Val<usize> {
        (1..N).fold(self.dim(0), |count, axis| count * self.dim(axis))
    }

    /// Whether it has no elements.
    #[track_caller]
    pub fn is_empty(&self) -> Val<bool> {
        self.len().eq(0)
    }

    /// Checks each index, and gives those of the element's first byte.
    #[track_caller]
    fn checked<I: Coordinates<N>>(&self, at: I) -> [Val<usize>; N] {
        let mut at = at.coordinates();
        for (axis, index) in at.into_iter().zip(I::ARE_SIGNED).enumerate() {
            check_index(index, self.dim(axis), axis, N);
        }
        at[N - 1] *= Self::SIZE;
        at
    }

    #[track_caller]
    fn access(&self, op: Op, mut first: [Val<usize>; N], field: &PlainField) -> Op {
        if field.offset.saturating_add(stored(field.dtype).size()) > Self::SIZE {
            ir::error(format!("the field `{}` lies outside its struct", field.name));
        }
        first[N - 1] += field.offset;
        self.bytes.access(op, first).attribute("alignment", alignment(Self::SIZE | field.offset))
    }

    #[track_caller]
    fn read(&self, first: [Val<usize>; N]) -> S {
        let mut values = Vec::new();
        for field in plain_fields::<S>("") {
            let bytes = self.access(Op::trusted("vector.load"), first, &field).result(bytes_of(field.dtype));
            let number = Op::trusted("llvm.bitcast").operand(bytes).result(stored(field.dtype));
            values.push(if field.dtype == DType::Bool { Val::<u8>::wrap(number).ne(0).value } else { number });
        }
        assembled(values)
    }

    /// Writes the fields of `element` that differ from those in `before`.
    #[track_caller]
    fn write(&mut self, first: [Val<usize>; N], element: &S, before: &[Value]) {
        for (at, (field, mut value)) in plain_fields::<S>("").into_iter().zip(values_of(element)).enumerate() {
            if before.get(at) == Some(&value) {
                continue;
            }
            if field.dtype == DType::Bool {
                value = Val::<bool>::wrap(value).cast::<u8>().value;
            }
            let bytes = Op::trusted("llvm.bitcast").operand(value).result(bytes_of(field.dtype));
            self.access(Op::trusted("vector.store").operand(bytes), first, &field).record();
        }
    }

    /// Reads an element. An index out of bounds is a failed check.
    #[track_caller]
    pub fn load(&self, at: impl Coordinates<N>) -> S {
        self.read(self.checked(at))
    }

    /// Writes an element. An index out of bounds is a failed check.
    #[track_caller]
    pub fn store(&mut self, at: impl Coordinates<N>, element: S) {
        self.write(self.checked(at), &element, &[]);
    }

    #[track_caller]
    pub(crate) fn borrow_element(&mut self, at: impl Coordinates<N>) -> BorrowedElement<'_, S, N> {
        let first = self.checked(at);
        let (element, region) = (self.read(first), with(|trace| trace.region()));
        BorrowedElement { before: values_of(&element), element, tensor: self, first, region, at: Location::caller() }
    }
}

/// An element that is changed in place. Its changed fields are written when this is dropped.
pub struct BorrowedElement<'a, S: Plain, const N: usize> {
    tensor: &'a mut StructTensor<S, N>,
    first: [Val<usize>; N],
    element: S,
    before: Vec<Value>,
    region: usize,
    at: At,
}

impl<S: Plain, const N: usize> Deref for BorrowedElement<'_, S, N> {
    type Target = S;

    fn deref(&self) -> &S {
        &self.element
    }
}

impl<S: Plain, const N: usize> DerefMut for BorrowedElement<'_, S, N> {
    fn deref_mut(&mut self) -> &mut S {
        &mut self.element
    }
}

impl<S: Plain, const N: usize> Drop for BorrowedElement<'_, S, N> {
    fn drop(&mut self) {
        if values_of(&self.element) != self.before {
            ir::loans::refuse_jump_since(self.region, self.at);
            self.tensor.write(self.first, &self.element, &self.before);
        }
    }
}

macro_rules! parameters {
    ($access:literal $($mut:tt)?) => {
        impl<S: Plain, const N: usize> Param for &$($mut)? StructTensor<S, N> {
            type Declared = StructTensor<S, N>;
            type Lent<'a> = &'a $($mut)? StructTensor<S, N>;

            fn declare(name: &str) -> Self::Declared {
                let bytes = Tensor::aligned_parameter(name, $access, Some(alignment(StructTensor::<S, N>::SIZE)));
                StructTensor { bytes, element: PhantomData }
            }

            fn lend(declared: &mut Self::Declared) -> Self::Lent<'_> {
                declared
            }
        }
    };
}
parameters!("read");
parameters!("write" mut);
