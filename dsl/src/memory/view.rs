//! Parts of a tensor, which are tensors themselves.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};

use mosaic_abi::Element;

use super::coordinates::check_index;
use super::{Coordinate, Layout, Tensor, VECTOR_BYTES};
use crate::ir::{self, Op, Type, Value};
use crate::{IntoTraced, Traced, Val, check};

/// How `memref.subview` spells a number that is an operand.
const DYNAMIC: i64 = i64::MIN;

/// A part of a [`Tensor`], which dereferences to a tensor whose edges are the part's own. It can be written if `WRITES`.
#[derive(Debug)]
pub struct SubTensor<'a, T, const N: usize, L, const WRITES: bool = false> {
    tensor: Tensor<T, N, L>,
    whole: PhantomData<&'a ()>,
}

impl<T: Element, const N: usize, L: Layout, const WRITES: bool> SubTensor<'_, T, N, L, WRITES> {
    pub(crate) fn whole(memref: Value) -> Self {
        Self { tensor: Tensor::wrap(memref), whole: PhantomData }
    }
}

/// The strides of a memref's type, as they are spelt.
fn strides_of(ty: &Type) -> Vec<String> {
    if let Some((_, rest)) = ty.as_str().split_once("strided<[") {
        return rest.split(']').next().unwrap_or_default().split(", ").map(str::to_owned).collect();
    }
    let sizes =
        Vec::from_iter(ty.as_str().trim_start_matches("memref<").split('x').map_while(|size| size.parse().ok()));
    (1..=sizes.len()).map(|next| sizes[next..].iter().copied().fold(1, usize::saturating_mul).to_string()).collect()
}

impl<T: Element, const N: usize, L: Layout> Tensor<T, N, L> {
    /// The part from `start` on along `axis`. With no `length` that axis is dropped.
    #[track_caller]
    fn part<'a, const M: usize, const WRITES: bool>(
        &self,
        axis: usize,
        start: Val<usize>,
        length: Option<Val<usize>>,
    ) -> SubTensor<'a, T, M, L, WRITES> {
        let is_kept = |own: usize| own != axis || length.is_some();
        let mut op = Op::trusted("memref.subview").operands([self.memref, start.to_index()]);
        for own in (0..N).filter(|&own| is_kept(own)) {
            op = op.operand(match length {
                Some(length) if own == axis => length.to_index(),
                _ => self.size_as_index(own),
            });
        }
        let list = |item: &dyn Fn(usize) -> i64| {
            format!("array<i64: {}>", Vec::from_iter((0..N).map(|own| item(own).to_string())).join(", "))
        };
        let op = op
            .attribute("operandSegmentSizes", format!("array<i32: 1, 1, {M}, 0>"))
            .attribute("static_offsets", list(&|own| if own == axis { DYNAMIC } else { 0 }))
            .attribute("static_sizes", list(&|own| if is_kept(own) { DYNAMIC } else { 1 }))
            .attribute("static_strides", list(&|_| 1));
        let strides = strides_of(&self.memref.ty()).into_iter().enumerate().filter(|&(own, _)| is_kept(own));
        let strides = Vec::from_iter(strides.map(|(_, stride)| stride)).join(", ");
        let (sizes, element, space) = ("?x".repeat(M), T::DTYPE.mlir_name(), self.address_space());
        let ty = Type::new(format!("memref<{sizes}{element}, strided<[{strides}], offset: ?>{space}>"));
        SubTensor { tensor: Tensor::wrap(op.result(ty)), whole: PhantomData }
    }

    #[track_caller]
    fn narrowed<'a, I: Coordinate, J: Coordinate, const WRITES: bool>(
        &self,
        axis: usize,
        start: I,
        length: J,
    ) -> SubTensor<'a, T, N, L, WRITES> {
        let (size, start, length) = (self.dim(axis), start.coordinate(), length.coordinate());
        let message = "{} elements from index {} on do not fit axis {}, of size {}";
        let shown = [length.cast::<isize>(), start.cast()];
        check(start.le(size) & length.le(size - start), message, &[&shown[0], &shown[1], &axis, &size]);
        if L::IS_ALIGNED && axis + 1 == N {
            let step = VECTOR_BYTES / size_of::<T>();
            let message = "a part of an `Aligned` tensor cannot start at index {}, which is no multiple of {}";
            check((start % step).eq(0), message, &[&start, &step]);
        }
        self.part(axis, start, Some(length))
    }

    #[track_caller]
    fn selected<'a, I: Coordinate, const M: usize, const WRITES: bool>(
        &self,
        axis: usize,
        index: I,
    ) -> SubTensor<'a, T, M, L, WRITES> {
        if L::HAS_UNIT_STRIDE && axis + 1 == N {
            ir::error("without its last axis this tensor would lose its layout; declare it `Strided`, the default");
        }
        let index = index.coordinate();
        check_index((index, I::IS_SIGNED), self.dim(axis), axis, N);
        self.part(axis, index, None)
    }

    /// The `length` indices from `start` on along `axis`. It is a failed check unless all are in bounds.
    #[track_caller]
    pub fn narrow(&self, axis: usize, start: impl Coordinate, length: impl Coordinate) -> SubTensor<'_, T, N, L> {
        self.narrowed(axis, start, length)
    }

    /// [`Tensor::narrow`], to read and write.
    #[track_caller]
    pub fn narrow_mut(
        &mut self,
        axis: usize,
        start: impl Coordinate,
        length: impl Coordinate,
    ) -> SubTensor<'_, T, N, L, true> {
        self.narrowed(axis, start, length)
    }
}

macro_rules! selections {
    ($($N:literal $M:literal;)*) => {$(
        impl<T: Element, L: Layout> Tensor<T, $N, L> {
            /// What has this index along `axis`, without that axis. The index is checked.
            #[track_caller]
            pub fn select(&self, axis: usize, index: impl Coordinate) -> SubTensor<'_, T, $M, L> {
                self.selected(axis, index)
            }

            /// [`select`](Self::select), to read and write.
            #[track_caller]
            pub fn select_mut(&mut self, axis: usize, index: impl Coordinate) -> SubTensor<'_, T, $M, L, true> {
                self.selected(axis, index)
            }
        }
    )*};
}
selections!(2 1; 3 2; 4 3; 5 4; 6 5;);

impl<T, const N: usize, L, const WRITES: bool> Deref for SubTensor<'_, T, N, L, WRITES> {
    type Target = Tensor<T, N, L>;

    fn deref(&self) -> &Tensor<T, N, L> {
        &self.tensor
    }
}

impl<T, const N: usize, L> DerefMut for SubTensor<'_, T, N, L, true> {
    fn deref_mut(&mut self) -> &mut Tensor<T, N, L> {
        &mut self.tensor
    }
}

impl<T: Element, const N: usize, L: Layout, const WRITES: bool> Clone for SubTensor<'_, T, N, L, WRITES> {
    fn clone(&self) -> Self {
        Self::whole(self.tensor.memref)
    }
}

impl<T: Element, const N: usize, L: Layout, const WRITES: bool> Traced for SubTensor<'_, T, N, L, WRITES> {
    fn visit(&mut self, visitor: &mut dyn FnMut(&mut Value)) {
        visitor(&mut self.tensor.memref);
    }
}

impl<T: Element, const N: usize, L: Layout, const WRITES: bool> IntoTraced for SubTensor<'_, T, N, L, WRITES> {
    type Traced = Self;

    fn into_traced(self) -> Self {
        self
    }
}
