use std::ops::{Deref, DerefMut};

use super::{Coordinates, Tensor};
use crate::ir::{self, Type, Value, with};
use crate::{IntoTraced, IntoVal, Number, Traced, Val};

/// The most that any architecture allows. The assembler knows the limit of each.
const MAX_STATIC_BYTES: usize = 227 << 10;

/// A row-major [`Tensor`] in shared memory, which the threads of a block have in common. A clone is the same memory.
#[derive(Debug)]
pub struct Shared<T, const N: usize = 1> {
    tensor: Tensor<T, N>,
}

impl<T: Number, const N: usize> Shared<T, N> {
    /// Sets aside memory of this shape for each block. Its elements are unspecified until they are written.
    #[track_caller]
    pub fn new(shape: [usize; N]) -> Self {
        let bytes = shape.into_iter().fold(size_of::<T>(), usize::saturating_mul);
        if bytes == 0 || bytes > MAX_STATIC_BYTES {
            ir::error(format!("{}{shape:?} has {bytes} bytes, and a `Shared` has 1 to {MAX_STATIC_BYTES}", T::KIND));
        }
        let sizes: String = shape.iter().map(|size| format!("{size}x")).collect();
        let ty = Type::new(format!("memref<{sizes}{}, #gpu.address_space<workgroup>>", T::KIND.mlir_name()));
        let memref = with(|trace| {
            let memref = trace.define_in(0, ty);
            trace.shared.push(memref.id);
            memref
        });
        Self { tensor: Tensor::wrap(memref) }
    }

    /// Reads the shape from the type, because `DerefMut` lets a caller swap in another tensor.
    #[track_caller]
    fn check_rows_hold_vectors(&self, width: usize) {
        let ty = self.tensor.memref.ty();
        let size = ty.as_str().trim_start_matches("memref<").split('x').nth(N.saturating_sub(1));
        if !size.and_then(|size| size.parse::<usize>().ok()).is_some_and(|row| N == 1 || row.is_multiple_of(width)) {
            ir::error(format!("the rows of {ty} misalign vectors of {width}; pad them to a multiple of {width}"));
        }
    }

    /// As [`Tensor::load_vector`]. The length of a row must be a multiple of `W`.
    #[track_caller]
    pub fn load_vector<const W: usize>(&self, at: impl Coordinates<N>) -> [Val<T>; W] {
        self.check_rows_hold_vectors(W);
        self.tensor.load_row_part(at)
    }

    /// As [`Tensor::store_vector`]. The length of a row must be a multiple of `W`.
    #[track_caller]
    pub fn store_vector<const W: usize>(&mut self, at: impl Coordinates<N>, items: [impl IntoVal<T>; W]) {
        self.check_rows_hold_vectors(W);
        self.tensor.store_row_part(at, items);
    }
}

impl<T, const N: usize> Deref for Shared<T, N> {
    type Target = Tensor<T, N>;

    fn deref(&self) -> &Tensor<T, N> {
        &self.tensor
    }
}

impl<T, const N: usize> DerefMut for Shared<T, N> {
    fn deref_mut(&mut self) -> &mut Tensor<T, N> {
        &mut self.tensor
    }
}

impl<T: Number, const N: usize> Clone for Shared<T, N> {
    fn clone(&self) -> Self {
        Self { tensor: Tensor::wrap(self.tensor.memref) }
    }
}

impl<T: Number, const N: usize> Traced for Shared<T, N> {
    fn visit(&mut self, visitor: &mut dyn FnMut(&mut Value)) {
        let before = self.tensor.memref;
        visitor(&mut self.tensor.memref);
        // Any other memory may have been lent only to be read.
        if self.tensor.memref != before && !self.tensor.memref.ty().as_str().ends_with("<workgroup>>") {
            ir::error("a `Shared` can hold only shared memory");
        }
    }
}

impl<T: Number, const N: usize> IntoTraced for Shared<T, N> {
    type Traced = Self;

    fn into_traced(self) -> Self {
        self
    }
}
