//! Device memory that holds structs.

use std::marker::PhantomData;

use mosaic_dsl::__private::plain_fields;
use mosaic_dsl::{Plain, StructTensor};
use mosaic_runtime::{Buffer, Error, Result, Stream, View, ViewMut};

use crate::{ArgList, Argument};

/// A row-major tensor of `N` axes whose elements are the struct `S`, for a kernel's [`StructTensor`]. The host's side of
/// each copy is the struct's twin.
#[derive(Debug)]
pub struct StructBuffer<S, const N: usize = 1> {
    /// Its last axis counts bytes.
    bytes: Buffer<u8, N>,
    element: PhantomData<fn() -> S>,
}

impl<S: Plain, const N: usize> StructBuffer<S, N> {
    const SIZE: usize = {
        assert!(N > 0 && size_of::<S::Host>() > 0, "a tensor of structs has an axis, and its struct has a field");
        size_of::<S::Host>()
    };

    /// Allocates one of this shape, in which every field is zero.
    pub fn zeros(stream: &Stream, mut shape: [usize; N]) -> Result<Self> {
        shape[N - 1] = shape[N - 1].saturating_mul(Self::SIZE);
        Ok(Self { bytes: stream.zeros(shape)?, element: PhantomData })
    }

    /// Copies `data` into a new one of this shape, and waits for the copy.
    pub fn upload(stream: &Stream, data: &[S::Host], shape: [usize; N]) -> Result<Self> {
        if shape.into_iter().try_fold(1, usize::checked_mul) != Some(data.len()) {
            return Err(Error::invalid(format!("{} host elements do not match the shape {shape:?}", data.len())));
        }
        let (fields, mut bytes) = (plain_fields::<S>(""), vec![0; size_of_val(data)]);
        for (element, bytes) in data.iter().zip(bytes.chunks_mut(Self::SIZE)) {
            let mut fields = fields.iter();
            S::host_to_bits(element, &mut |dtype, bits| {
                let own = bytes.iter_mut().skip(fields.next().map_or(Self::SIZE, |field| field.offset));
                own.zip(bits.to_le_bytes()).take(dtype.size()).for_each(|(byte, new)| *byte = new);
            });
        }
        let mut buffer = Self::zeros(stream, shape)?;
        stream.write(&mut buffer.bytes, &bytes)?;
        Ok(buffer)
    }

    /// Its elements in row-major order. It waits for the stream, so it reports a check that failed.
    pub fn download(&self, stream: &Stream) -> Result<Vec<S::Host>> {
        let fields = plain_fields::<S>("");
        let element = |bytes: &[u8]| {
            let mut numbers = fields.iter().map(|field| {
                let own = bytes.iter().skip(field.offset).take(field.dtype.size());
                own.rev().fold(0, |bits, &byte| bits << 8 | u64::from(byte))
            });
            S::host_from_bits(&mut || numbers.next().unwrap_or(0))
        };
        Ok(stream.download(&self.bytes)?.chunks(Self::SIZE).map(element).collect())
    }

    /// The size of each axis.
    pub fn shape(&self) -> [usize; N] {
        let mut shape = self.bytes.shape();
        shape[N - 1] /= Self::SIZE;
        shape
    }
}

#[diagnostic::do_not_recommend]
impl<'v, S, const N: usize> Argument<&StructTensor<S, N>> for &'v StructBuffer<S, N> {
    type Held = View<'v, u8, N>;

    fn hold(self, _: &Stream) -> Result<Self::Held> {
        Ok(self.bytes.view())
    }

    fn push<'a>(bytes: &'a mut Self::Held, list: &mut ArgList<'a>) {
        list.push(bytes.raw());
    }
}

#[diagnostic::do_not_recommend]
impl<'v, S, const N: usize> Argument<&mut StructTensor<S, N>> for &'v mut StructBuffer<S, N> {
    type Held = ViewMut<'v, u8, N>;

    fn hold(self, _: &Stream) -> Result<Self::Held> {
        Ok(self.bytes.view_mut())
    }

    fn push<'a>(bytes: &'a mut Self::Held, list: &mut ArgList<'a>) {
        list.push(bytes.raw());
    }
}
