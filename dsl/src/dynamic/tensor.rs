use mosaic_abi::{DType, Element};
use mosaic_dialect::Opcode;

use super::DynVal;
use crate::ir::{self, Op, Value, with};
use crate::memory::{check_index, declare_memref, size_as_index};
use crate::tile::lift;
use crate::{Shape, Strided, SubTensor, Tile, Val};

/// A [`Tensor`](crate::Tensor) whose element type and rank are values. A position is a slice, with an index for each axis.
#[derive(Clone, Copy, Debug)]
pub struct DynTensor {
    memref: Value,
    dtype: DType,
    rank: usize,
    is_writable: bool,
}

impl DynTensor {
    #[track_caller]
    pub(super) fn parameter(name: &str, dtype: DType, rank: usize, is_writable: bool) -> Self {
        let memref = declare_memref(name, (dtype, rank), if is_writable { "write" } else { "read" }, false, None);
        Self { memref, dtype, rank, is_writable }
    }

    /// Its element type.
    pub fn dtype(self) -> DType {
        self.dtype
    }

    /// The number of its axes.
    pub fn rank(self) -> usize {
        self.rank
    }

    /// The size of one axis.
    #[track_caller]
    pub fn dim(self, axis: usize) -> Val<usize> {
        if axis >= self.rank {
            ir::error(format!("a tensor of {} axes has no axis {axis}", self.rank));
        }
        Val::of(Op::trusted("arith.index_cast").operand(size_as_index(self.memref, axis)))
    }

    /// The number of elements.
    #[track_caller]
    pub fn len(self) -> Val<usize> {
        (0..self.rank).fold(Val::constant(1), |count, axis| count * self.dim(axis))
    }

    /// Whether it has no elements.
    #[track_caller]
    pub fn is_empty(self) -> Val<bool> {
        self.len().eq(0)
    }

    /// The position of the element with this number, in row-major order. Past the last, the first index is out of bounds.
    #[track_caller]
    pub fn unravel(self, mut number: Val<usize>) -> Vec<Val<usize>> {
        let mut position = vec![number; self.rank];
        for axis in (1..self.rank).rev() {
            let size = self.dim(axis).max(1);
            (position[axis], number) = (number % size, number / size);
            position[0] = number;
        }
        position
    }

    /// Gives `op` an index for each axis, which is checked unless the op masks its accesses.
    #[track_caller]
    fn at(self, mut op: Op, position: &[Val<usize>], is_masked: bool) -> Op {
        if position.len() != self.rank {
            ir::error(format!("a tensor of {} axes needs as many indices, and got {}", self.rank, position.len()));
        }
        if is_masked && self.rank == 0 {
            ir::error("a tensor with no axes has no tiles");
        }
        for (axis, &index) in position.iter().enumerate() {
            if !is_masked {
                check_index((index, false), self.dim(axis), axis, self.rank);
            }
            op = op.operand(index.to_index());
        }
        op
    }

    #[track_caller]
    fn require_writable(self) {
        if !self.is_writable {
            ir::error("this tensor is only read; declare it as a `DynType::TensorMut`");
        }
    }

    /// Reads an element. An index out of bounds is a failed check.
    #[track_caller]
    pub fn load(self, position: &[Val<usize>]) -> DynVal {
        let load = self.at(Op::trusted("memref.load").operand(self.memref), position, false);
        DynVal::wrap(load.result(self.dtype), self.dtype)
    }

    /// Writes an element, which has the tensor's type. An index out of bounds is a failed check.
    #[track_caller]
    pub fn store(self, position: &[Val<usize>], value: impl Into<DynVal>) {
        self.require_writable();
        let value = value.into().expect(self.dtype, false);
        self.at(Op::trusted("memref.store").operands([value, self.memref]), position, false).record();
    }

    /// As [`Tensor::load_tile`](crate::Tensor::load_tile).
    #[track_caller]
    pub fn load_tile(self, shape: impl Into<Shape>, origin: &[Val<usize>]) -> DynVal {
        DynVal::wrap(self.tile_load(origin, false).result(shape.into().ty(self.dtype.mlir_name())), self.dtype)
    }

    /// As [`Tensor::load_tile_or`](crate::Tensor::load_tile_or), with zeros outside the tensor along any axis.
    #[track_caller]
    pub fn load_tile_or_zero(self, shape: impl Into<Shape>, origin: &[Val<usize>]) -> DynVal {
        let load = self.tile_load(origin, true).attribute("padded", "");
        DynVal::wrap(load.result(shape.into().ty(self.dtype.mlir_name())), self.dtype)
    }

    #[track_caller]
    fn tile_load(self, origin: &[Val<usize>], masks_all: bool) -> Op {
        let load = Op::trusted(Opcode::Load).operands([self.memref, with(|trace| trace.constant(self.dtype, 0))]);
        if !masks_all || origin.len() != self.rank || self.rank < 3 {
            return self.at(load, origin, true);
        }
        let (leading, own) = origin.split_at(self.rank - 2);
        let masked =
            |index: &Val<usize>| Op::trusted(Opcode::MaskedIndex).operand(index.to_index()).result(ir::Type::index());
        load.operands(Vec::from_iter(leading.iter().map(masked).chain(own.iter().map(|index| index.to_index()))))
    }

    /// As [`Tensor::load_elements`](crate::Tensor::load_elements) where `condition` holds, and zeros elsewhere.
    #[track_caller]
    pub fn load_elements_if(self, condition: Tile<bool>, positions: &[Tile<i32>]) -> DynVal {
        if positions.len() != self.rank || self.rank == 0 {
            ir::error(format!("a tensor of {} axes has no elements at {} positions", self.rank, positions.len()));
        }
        let (positions, shape) =
            lift::broadcast(Vec::from_iter(positions.iter().map(|at| at.only_where(condition).into())));
        let load = Op::trusted(Opcode::LoadElements).operand(self.memref).operands(positions);
        let found = DynVal::wrap(load.result(shape.ty(self.dtype.mlir_name())), self.dtype);
        DynVal::from(condition).select(found, DynVal::wrap(with(|trace| trace.constant(self.dtype, 0)), self.dtype))
    }

    /// As [`Tensor::store_tile`](crate::Tensor::store_tile).
    #[track_caller]
    pub fn store_tile(self, origin: &[Val<usize>], tile: impl Into<DynVal>) {
        self.require_writable();
        let tile = tile.into().expect(self.dtype, true);
        self.at(Op::trusted(Opcode::Store).operands([tile, self.memref]), origin, true).record();
    }

    /// The same tensor with all the methods of a typed one. The trace fails if it has another type or rank.
    #[track_caller]
    pub fn typed<T: Element, const N: usize>(&self) -> SubTensor<'_, T, N, Strided> {
        self.as_part()
    }

    /// [`typed`](Self::typed), to read and write.
    #[track_caller]
    pub fn typed_mut<T: Element, const N: usize>(&self) -> SubTensor<'_, T, N, Strided, true> {
        self.require_writable();
        self.as_part()
    }

    #[track_caller]
    fn as_part<T: Element, const N: usize, const WRITES: bool>(&self) -> SubTensor<'_, T, N, Strided, WRITES> {
        if (T::DTYPE, N) != (self.dtype, self.rank) {
            let Self { dtype, rank, .. } = self;
            ir::error(format!("expected a tensor of {} with {N} axes, and got one of {dtype} with {rank}", T::DTYPE));
        }
        SubTensor::whole(self.memref)
    }
}
