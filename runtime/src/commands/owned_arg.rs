//! Arguments that outlive their borrows, for a custom call that runs at each replay.

use crate::memory::Strided;
use crate::{Arg, RawView, Scalar, TensorMap};

pub(super) enum OwnedArg {
    Scalar(Scalar),
    /// The view's own shape and strides are empty.
    Tensor(RawView<'static>, Vec<usize>, Vec<isize>),
    TensorMap(Box<TensorMap<'static>>),
    Bytes(Vec<u8>),
}

fn with_axes<'a>(view: &RawView<'_>, shape: &'a [usize], strides: &'a [isize]) -> RawView<'a> {
    let RawView { memory: Strided { address, size, .. }, dtype, writable, owner } = *view;
    RawView { memory: Strided { address, size, shape, strides }, dtype, writable, owner }
}

impl From<&Arg<'_>> for OwnedArg {
    fn from(arg: &Arg<'_>) -> Self {
        match arg {
            Arg::Scalar(scalar) => Self::Scalar(*scalar),
            Arg::Tensor(view) => Self::Tensor(with_axes(view, &[], &[]), view.shape().into(), view.strides().into()),
            Arg::TensorMap(map) => Self::TensorMap(Box::new(map.detached())),
            Arg::Bytes(bytes) => Self::Bytes(bytes.to_vec()),
        }
    }
}

pub(super) fn lend<T>(owned: &[OwnedArg], use_them: impl FnOnce(&[Arg<'_>]) -> T) -> T {
    let args = owned.iter().map(|arg| match arg {
        OwnedArg::Scalar(scalar) => Arg::Scalar(*scalar),
        OwnedArg::Tensor(view, shape, strides) => Arg::Tensor(with_axes(view, shape, strides)),
        OwnedArg::TensorMap(map) => Arg::TensorMap(map),
        OwnedArg::Bytes(bytes) => Arg::Bytes(bytes),
    });
    use_them(&args.collect::<Vec<_>>())
}
