//! Tensors in global and shared memory.

mod atomic;
mod coordinates;
mod grid_barrier;
mod ordered;
mod shared;
mod structs;
mod tensor;
mod view;

pub use atomic::Atomic;
pub(crate) use coordinates::check_index;
pub use coordinates::{Coordinate, Coordinates};
pub use grid_barrier::GridBarrier;
pub use ordered::{AtomicRef, MemoryOrder, MemoryScope};
pub use shared::Shared;
pub(crate) use structs::BorrowedElement;
pub use structs::StructTensor;
pub use tensor::{Aligned, Layout, Strided, Tensor, UnitStride};
pub(crate) use tensor::{declare_memref, size_as_index};
pub use view::SubTensor;

/// The widest access, in bytes.
const VECTOR_BYTES: usize = 16;
