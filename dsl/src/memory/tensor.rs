use std::marker::PhantomData;
use std::ops::Deref;

use mosaic_abi::{DType, Element};

use super::{Coordinates, VECTOR_BYTES, check_index};
use crate::ir::{self, Op, Type, Value};
use crate::{IntoVal, Number, Val, check};

mod sealed {
    pub trait Sealed {
        const HAS_UNIT_STRIDE: bool;
        const IS_ALIGNED: bool;
    }
}

/// What a [`Tensor`] parameter demands of its argument. A launch refuses a view that does not have it.
pub trait Layout: sealed::Sealed + 'static {}

macro_rules! layouts {
    ($($(#[$doc:meta])* $Name:ident $unit:literal $aligned:literal $(: $Weaker:ident)?;)*) => {$(
        $(#[$doc])*
        #[derive(Clone, Copy, Debug)]
        pub enum $Name {}

        impl Layout for $Name {}
        impl sealed::Sealed for $Name {
            const HAS_UNIT_STRIDE: bool = $unit;
            const IS_ALIGNED: bool = $aligned;
        }

        $(impl<T, const N: usize> Deref for Tensor<T, N, $Name> {
            type Target = Tensor<T, N, $Weaker>;

            fn deref(&self) -> &Self::Target {
                // SAFETY: `Tensor` is `repr(C)`, and the two types differ only in a marker.
                unsafe { &*std::ptr::from_ref(self).cast() }
            }
        })?
    )*};
}

layouts! {
    /// Any view, with strides of any sign.
    Strided false false;
    /// The elements along the last axis are adjacent.
    UnitStride true false: Strided;
    /// As [`UnitStride`], and each row starts at a multiple of 16 bytes. It allows vector accesses.
    Aligned true true: UnitStride;
}

/// A tensor of `N` axes in device memory, as a kernel sees it. Its sizes are run-time values.
///
/// A kernel takes `&Tensor` to read and `&mut Tensor` to write. There, `t[i]` and `t[(row, column)]` are
/// [`Tensor::load`] and [`Tensor::store`].
#[derive(Debug)]
#[repr(C)]
pub struct Tensor<T, const N: usize = 1, L = Strided> {
    pub(crate) memref: Value,
    marker: PhantomData<fn() -> (T, L)>,
}

impl<T: Element, const N: usize, L: Layout> Tensor<T, N, L> {
    pub(crate) fn wrap(memref: Value) -> Self {
        Self { memref, marker: PhantomData }
    }

    /// Declares a parameter. `access` is `read` or `write`.
    #[track_caller]
    pub(crate) fn parameter(name: &str, access: &str) -> Self {
        Self::aligned_parameter(name, access, L::IS_ALIGNED.then_some(VECTOR_BYTES))
    }

    /// The same, where each row starts at a multiple of `align` bytes.
    #[track_caller]
    pub(super) fn aligned_parameter(name: &str, access: &str, align: Option<usize>) -> Self {
        Self::wrap(declare_memref(name, (T::DTYPE, N), access, L::HAS_UNIT_STRIDE, align))
    }

    /// Its memref, for [`ir::Op`].
    pub fn memref(&self) -> Value {
        self.memref
    }

    /// The size of one axis.
    #[track_caller]
    pub fn dim(&self, axis: usize) -> Val<usize> {
        if axis >= N {
            ir::error(format!("a tensor of {N} axes has no axis {axis}"));
        }
        Val::of(Op::trusted("arith.index_cast").operand(self.size_as_index(axis)))
    }

    #[track_caller]
    pub(super) fn size_as_index(&self, axis: usize) -> Value {
        size_as_index(self.memref, axis)
    }

    /// The size of each axis.
    #[track_caller]
    pub fn shape(&self) -> [Val<usize>; N] {
        std::array::from_fn(|axis| self.dim(axis))
    }

    /// The number of elements.
    #[track_caller]
    pub fn len(&self) -> Val<usize> {
        let mut count = if N == 0 { Val::constant(1) } else { self.dim(0) };
        for axis in 1..N {
            count *= self.dim(axis);
        }
        count
    }

    /// How many elements the one at `at` lies past a multiple of 16 bytes. A tile that starts so many columns earlier
    /// can be loaded and stored with the widest accesses. `at` need not be in bounds.
    #[track_caller]
    pub fn misalignment(&self, at: impl Coordinates<N>) -> Val<usize> {
        let (base, offset) = self.address(at);
        (base / size_of::<T>() + offset) % (VECTOR_BYTES / size_of::<T>())
    }

    #[track_caller]
    pub(super) fn is_shared(&self) -> bool {
        self.memref.ty().as_str().contains("workgroup")
    }

    /// How a memref's type ends, to be in the same kind of memory.
    #[track_caller]
    pub(super) fn address_space(&self) -> &'static str {
        if self.is_shared() { ", #gpu.address_space<workgroup>" } else { "" }
    }

    /// The address of its memory, and how many elements past that the one at `at` lies.
    #[track_caller]
    pub(super) fn address(&self, at: impl Coordinates<N>) -> (Val<usize>, Val<usize>) {
        let base = Type::new(format!("memref<{}{}>", T::DTYPE.mlir_name(), self.address_space()));
        let types = std::iter::once(base).chain(std::iter::repeat_n(Type::index(), 1 + 2 * N));
        let parts = Op::trusted("memref.extract_strided_metadata").operand(self.memref).results(types);
        let number = |part: Value| Val::<usize>::of(Op::trusted("arith.index_cast").operand(part));
        let steps = at.coordinates().into_iter().zip(&parts[2 + N..]).map(|(index, &stride)| index * number(stride));
        let offset = steps.fold(number(parts[1]), |sum, step| sum + step);
        (Val::of_index(Op::trusted("memref.extract_aligned_pointer_as_index").operand(self.memref)), offset)
    }

    /// Whether it has no elements.
    #[track_caller]
    pub fn is_empty(&self) -> Val<bool> {
        self.len().eq(0)
    }
}

impl<T: Number, const N: usize, L: Layout> Tensor<T, N, L> {
    /// Checks each index against its axis.
    #[track_caller]
    pub(super) fn checked<I: Coordinates<N>>(&self, at: I) -> [Val<usize>; N] {
        let at = at.coordinates();
        for (axis, index) in at.into_iter().zip(I::ARE_SIGNED).enumerate() {
            check_index(index, self.dim(axis), axis, N);
        }
        at
    }

    /// Gives `op` the memref and the indices.
    #[track_caller]
    pub(super) fn access(&self, mut op: Op, at: [Val<usize>; N]) -> Op {
        op = op.operand(self.memref);
        for index in at {
            op = op.operand(index.to_index());
        }
        op
    }

    /// Reads an element. An index out of bounds is a failed check.
    #[track_caller]
    pub fn load(&self, at: impl Coordinates<N>) -> Val<T> {
        // SAFETY: a thread that fails the check makes no access.
        unsafe { self.load_unchecked(self.checked(at)) }
    }

    /// Writes an element. An index out of bounds is a failed check.
    #[track_caller]
    pub fn store(&mut self, at: impl Coordinates<N>, value: impl IntoVal<T>) {
        // SAFETY: a thread that fails the check makes no access.
        unsafe { self.store_unchecked(self.checked(at), value) }
    }

    /// Reads an element with no check.
    ///
    /// # Safety
    /// Each index is in bounds, in every launch of the kernel.
    #[track_caller]
    pub unsafe fn load_unchecked(&self, at: impl Coordinates<N>) -> Val<T> {
        Val::of(self.access(Op::trusted("memref.load"), at.coordinates()))
    }

    /// Writes an element with no check.
    ///
    /// # Safety
    /// Each index is in bounds, in every launch of the kernel.
    #[track_caller]
    pub unsafe fn store_unchecked(&mut self, at: impl Coordinates<N>, value: impl IntoVal<T>) {
        self.access(Op::trusted("memref.store").operand(value.into_val()), at.coordinates()).record();
    }

    /// Checks a vector of `W` elements along the last axis, given that rows are aligned, and finishes `op`.
    #[track_caller]
    fn vector_access<const W: usize>(&self, op: Op, at: impl Coordinates<N>) -> Op {
        const {
            assert!(N > 0, "a vector lies along the last axis, and this tensor has none");
            assert!(W.is_power_of_two() && W * size_of::<T>() <= VECTOR_BYTES, "a vector has 1, 2, 4, 8 or 16 bytes");
        }
        let at = self.checked(at);
        let (first, size) = (at[N - 1], self.dim(N - 1));
        let message = "a vector of {} elements at index {} is out of bounds for length {}";
        check((first + W).le(size), message, &[&W, &first, &size]);
        let message = "a vector of {} elements is misaligned at index {}: the index must be a multiple of {}";
        check((first & (W - 1)).eq(0), message, &[&W, &first, &W]);
        self.access(op, at).attribute("alignment", W * size_of::<T>())
    }

    #[track_caller]
    pub(super) fn load_row_part<const W: usize>(&self, at: impl Coordinates<N>) -> [Val<T>; W] {
        let vector = self.vector_access::<W>(Op::trusted("vector.load"), at).result(vector_type::<T>(W));
        let mut items = [Val::wrap(vector); W];
        for (index, item) in items.iter_mut().enumerate() {
            let position = format!("array<i64: {index}>");
            *item = Val::of(Op::trusted("vector.extract").operand(vector).attribute("static_position", position));
        }
        items
    }

    #[track_caller]
    pub(super) fn store_row_part<const W: usize>(&mut self, at: impl Coordinates<N>, items: [impl IntoVal<T>; W]) {
        let items = items.map(IntoVal::into_val);
        let vector = Op::trusted("vector.from_elements").operands(items).result(vector_type::<T>(W));
        self.vector_access::<W>(Op::trusted("vector.store").operand(vector), at).record();
    }
}

/// Declares a parameter of this element type and rank. `access` is `read` or `write`.
#[track_caller]
pub(crate) fn declare_memref(
    name: &str,
    (dtype, rank): (DType, usize),
    access: &str,
    has_unit_stride: bool,
    align: Option<usize>,
) -> Value {
    let (access, bytes) = (ir::string(access), align.unwrap_or(1).to_string());
    let attributes = [("mosaic.access", access.as_str()), ("mosaic.align", bytes.as_str())];
    let ty = memref_type(dtype, rank, has_unit_stride);
    // SAFETY: a launch checks the strides, the alignment, and that nothing overlaps what is written.
    unsafe { ir::parameter(name, ty, &attributes[..1 + usize::from(align.is_some())]) }
}

pub(super) fn memref_type(dtype: DType, rank: usize, has_unit_stride: bool) -> Type {
    let strides: Vec<&str> = (1..=rank).map(|axis| if axis == rank && has_unit_stride { "1" } else { "?" }).collect();
    Type::new(format!("memref<{}{}, strided<[{}]>>", "?x".repeat(rank), dtype.mlir_name(), strides.join(", ")))
}

#[track_caller]
pub(crate) fn size_as_index(memref: Value, axis: usize) -> Value {
    let axis = Op::trusted("arith.constant").attribute("value", format!("{axis} : index")).result(Type::index());
    Op::trusted("memref.dim").operands([memref, axis]).result(Type::index())
}

fn vector_type<T: Number>(width: usize) -> Type {
    Type::new(format!("vector<{width}x{}>", T::KIND.mlir_name()))
}

impl<T: Number, const N: usize> Tensor<T, N, Aligned> {
    /// Reads `W` adjacent elements in one access of up to 16 bytes. It is a failed check unless all are in bounds and
    /// the last index is a multiple of `W`.
    #[track_caller]
    pub fn load_vector<const W: usize>(&self, at: impl Coordinates<N>) -> [Val<T>; W] {
        self.load_row_part(at)
    }

    /// Writes `W` adjacent elements in one access, with the checks of [`Tensor::load_vector`].
    #[track_caller]
    pub fn store_vector<const W: usize>(&mut self, at: impl Coordinates<N>, items: [impl IntoVal<T>; W]) {
        self.store_row_part(at, items);
    }
}
