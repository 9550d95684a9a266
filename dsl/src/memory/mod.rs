//! Tensors in global and shared memory.

mod atomic;
mod coordinates;
mod shared;
mod tensor;

pub use atomic::Atomic;
pub use coordinates::Coordinates;
pub use shared::Shared;
pub use tensor::{Aligned, Layout, Strided, Tensor, UnitStride};

/// The widest access, in bytes.
const VECTOR_BYTES: usize = 16;
