//! Tensors in global and shared memory.

mod atomic;
mod coordinates;
mod grid_barrier;
mod ordered;
mod shared;
mod tensor;

pub use atomic::Atomic;
pub use coordinates::Coordinates;
pub use grid_barrier::GridBarrier;
pub use ordered::{AtomicRef, MemoryOrder, MemoryScope};
pub use shared::Shared;
pub use tensor::{Aligned, Layout, Strided, Tensor, UnitStride};

/// The widest access, in bytes.
const VECTOR_BYTES: usize = 16;
