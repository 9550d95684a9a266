//! Memory that kernels can reach: who owns it, views of it, and copies.

mod allocation;
mod buffer;
mod confined;
mod kept;
mod lent;
mod pieces;
mod pinned;
mod raw;
mod raw_buffer;
mod scratch;
mod strided;
mod transfer;
mod view;

pub(crate) use allocation::{Allocation, byte_size};
pub use buffer::Buffer;
#[cfg(feature = "cudarc")]
pub(crate) use confined::Confinement;
pub(crate) use kept::KeptMemory;
pub(crate) use pieces::ScratchPool;
pub use pinned::Pinned;
pub use raw::RawView;
pub use raw_buffer::RawBuffer;
pub use scratch::Scratch;
pub(crate) use strided::{Strided, row_major_strides};
pub use view::{AsView, AsViewMut, Exclusive, Shared, View, ViewMut};
