//! TMA loads, stores and reductions.

use anyhow::Result;
use mosaic::runtime::{Swizzle, TensorMap, TensorMapOptions, View};
use mosaic::{Element, bf16, f16};

use super::copies::{mbarrier, wait};
use super::{Combine, Probe, bytes, check_all, lines, noise, noise_bytes, pack, small, swizzle};

/// The tensor starts here in the buffer. The bytes before it are the image of shared memory.
const TENSOR: usize = 2048;

/// A box of a tensor, with axes outermost first. Rows of the tensor are 256 bytes apart.
#[derive(Clone, Copy, Debug)]
struct Tile<const N: usize> {
    shape: [usize; N],
    tile: [usize; N],
    start: [i32; N],
    span: usize,
    nan_fill: bool,
}

impl<const N: usize> Tile<N> {
    fn new(shape: [usize; N], tile: [usize; N], start: [i32; N], span: usize) -> Self {
        Self { shape, tile, start, span, nan_fill: false }
    }

    fn strides(self, size: usize) -> [usize; N] {
        std::array::from_fn(|axis| {
            if axis == N - 1 { size } else { 256 * self.shape[axis + 1..N - 1].iter().product::<usize>() }
        })
    }

    fn buffer_bytes(self) -> usize {
        TENSOR + 256 * self.shape[..N - 1].iter().product::<usize>()
    }

    /// For each element of the box, its offset in shared memory and, if it is inside the tensor, in the buffer.
    fn elements(self, size: usize) -> Vec<(usize, Option<usize>)> {
        let (width, strides) = (self.tile[N - 1], self.strides(size));
        let element = |linear: usize| {
            let index = |axis: usize| {
                self.start[axis] + (linear / self.tile[axis + 1..].iter().product::<usize>() % self.tile[axis]) as i32
            };
            let offset = |axis: usize| {
                usize::try_from(index(axis)).ok().filter(|&at| at < self.shape[axis]).map(|at| at * strides[axis])
            };
            let shared = linear / width * (width * size).max(self.span) + linear % width * size;
            (swizzle(shared, self.span), (0..N).map(offset).sum::<Option<usize>>().map(|at| TENSOR + at))
        };
        (0..self.tile.iter().product()).map(element).collect()
    }

    /// `body` finds the box's coordinates in place of `BOX`.
    fn probe<T: Element>(self, body: &str) -> Probe {
        let constants = lines(N, |axis| format!("%x{axis} = arith.constant {} : i32", self.start[axis]));
        let coordinates: Vec<String> = (0..N).rev().map(|axis| format!("%x{axis}")).collect();
        let body = constants + &body.replace("BOX", &format!("box[{}]", coordinates.join(", ")));
        Probe::new(32, body).map(move |stream, data| {
            let swizzles = [Swizzle::None, Swizzle::Bytes32, Swizzle::Bytes64, Swizzle::Bytes128];
            let options =
                TensorMapOptions::default().swizzle(swizzles.into_iter().find(|&it| it as usize == self.span).unwrap());
            let strides = self.strides(size_of::<T>()).map(|bytes| (bytes / size_of::<T>()) as isize);
            // SAFETY: the buffer has `buffer_bytes`.
            let view = unsafe { View::<T, N>::from_raw(data.address() + TENSOR as u64, self.shape, strides) }.unwrap();
            TensorMap::new(stream.device(), view, self.tile, if self.nan_fill { options.nan_fill() } else { options })
                .unwrap()
        })
    }

    /// With several blocks, block 1 loads for all, and block 0 shows what it got.
    fn check_load<T: Element>(self, blocks: usize) -> Result<()> {
        let (size, data) = (size_of::<T>(), noise_bytes(self.buffer_bytes()));
        let (elements, mut expected) = (self.elements(size), data.clone());
        let multicast = if blocks > 1 { "multicast_mask = %mask" } else { "" };
        let body = format!(
            "stage {TENSOR}
             {}
             %mask = arith.constant {} : i16
             %to = llvm.addrspacecast %smem : !llvm.ptr<3> to !llvm.ptr<7>
             %loads = arith.cmpi eq, %g, %c{} : i32
             nvvm.prefetch tensormap, %map : !llvm.ptr
             nvvm.mbarrier.arrive.expect_tx %bar, %c{}, predicate = %first : !llvm.ptr<3>, i32, i1
             nvvm.cp.async.bulk.tensor.shared.cluster.global %to, %map, %bar, BOX {multicast} predicate = %loads : !llvm.ptr<7>, !llvm.ptr
             {}
             nvvm.cluster.arrive
             nvvm.cluster.wait
             %shows = arith.cmpi eq, %b, %c0 : i32
             scf.if %shows {{
               dump {TENSOR}
             }}",
            mbarrier(1),
            (1 << blocks) - 1,
            32 * usize::from(blocks > 1),
            elements.len() * size,
            wait("%c0"),
        );
        for ((shared, global), byte) in
            elements.into_iter().flat_map(|element| (0..size).map(move |byte| (element, byte)))
        {
            expected[shared + byte] =
                global.map_or(if self.nan_fill { [0xf7, 0x7f][byte % 2] } else { 0 }, |at| data[at + byte]);
        }
        self.probe::<T>(&body).cluster(blocks).data(data).leaves(&expected)
    }

    /// Stores the box, or reduces it into the tensor with `kind`.
    fn check_store<T: Element>(
        self,
        data: Vec<u8>,
        kind: Option<&str>,
        combine: impl Fn(u32, u32) -> u32,
    ) -> Result<()> {
        let copy = match kind {
            Some(kind) => format!("reduce %map, %smem, BOX {{redKind = #nvvm.tma_redux_kind<{kind}>}}"),
            None => "global.shared.cta %map, %smem, BOX".to_owned(),
        };
        let body = format!(
            "stage {TENSOR}
             scf.if %first {{
               nvvm.cp.async.bulk.tensor.{copy} : !llvm.ptr, !llvm.ptr<3>
               nvvm.cp.async.bulk.commit.group
               nvvm.cp.async.bulk.wait_group 0 {{read}}
             }}"
        );
        let (size, mut expected) = (size_of::<T>(), data.clone());
        let load = |at: usize| data[at..at + size].iter().rev().fold(0, |word, &byte| word << 8 | u32::from(byte));
        // The GPU writes whole pieces of 16 bytes, although the ISA says that a store stops at the tensor's edge.
        let mut written = self;
        written.shape[N - 1] = self.shape[N - 1].next_multiple_of(16 / size);
        for (shared, global) in
            written.elements(size).into_iter().filter_map(|(shared, global)| Some((shared, global?)))
        {
            expected[global..][..size].copy_from_slice(&combine(load(global), load(shared)).to_le_bytes()[..size]);
        }
        self.probe::<T>(&body).data(data.clone()).leaves(&expected)
    }
}

/// Boxes that reach past the tensor's right and lower edges, in each swizzle.
fn ragged_tiles() -> [Tile<2>; 4] {
    [(0, 24), (32, 16), (64, 32), (128, 64)].map(|(span, width)| Tile::new([20, 83], [16, width], [7, 72], span))
}

#[test]
fn loads_swizzle_and_fill_with_zeros() {
    let before_the_start = Tile::new([20, 83], [16, 64], [-3, -16], 128);
    let outside = Tile::new([20, 83], [4, 16], [40, 0], 0);
    check_all(ragged_tiles().into_iter().chain([before_the_start, outside]), |tile| tile.check_load::<f16>(1));
}

#[test]
fn rows_narrower_than_the_swizzle_still_take_its_span() {
    check_all([(128, 32), (64, 8)], |&(span, width)| {
        Tile::new([20, 83], [16, width], [1, 8], span).check_load::<f16>(1)
    });
}

#[test]
fn loads_fill_with_nan() -> Result<()> {
    let tile = Tile { nan_fill: true, ..Tile::new([5, 6], [8, 8], [-1, 0], 0) };
    tile.check_load::<f16>(1).and(tile.check_load::<bf16>(1)).and(tile.check_load::<f32>(1))
}

#[test]
fn loads_take_one_to_five_axes() -> Result<()> {
    Tile::new([200], [128], [96], 0).check_load::<u8>(1)?;
    Tile::new([3, 5, 20], [2, 4, 8], [1, 3, 16], 64).check_load::<f64>(1)?;
    Tile::new([2, 3, 2, 3, 40], [2, 2, 1, 3, 8], [0, 2, 1, -1, 36], 32).check_load::<i32>(1)
}

#[test]
fn a_multicast_reaches_every_block_of_its_mask() -> Result<()> {
    Tile::new([20, 83], [16, 64], [2, 8], 128).check_load::<f16>(4)
}

#[test]
fn stores_unswizzle_and_stop_after_the_piece_that_holds_the_edge() {
    check_all(ragged_tiles(), |tile| tile.check_store::<f16>(noise_bytes(tile.buffer_bytes()), None, |_, new| new));
}

#[test]
fn reductions_combine_with_the_tensor() -> Result<()> {
    let tile = Tile::new([10, 41], [8, 16], [4, 32], 64);
    let words = tile.buffer_bytes() / 4;
    let kinds: [(&str, Combine); 8] = [
        ("add", u32::wrapping_add),
        ("min", u32::min),
        ("max", u32::max),
        ("inc", |old, bound| if old >= bound { 0 } else { old + 1 }),
        ("dec", |old, bound| if old == 0 || old > bound { bound } else { old - 1 }),
        ("and", |a, b| a & b),
        ("or", |a, b| a | b),
        ("xor", |a, b| a ^ b),
    ];
    let integers = bytes(&(0..words).map(noise).collect::<Vec<_>>());
    check_all(kinds, |&(kind, combine)| tile.check_store::<u32>(integers.clone(), Some(kind), combine));
    tile.check_store::<i32>(integers, Some("min"), |a, b| (a as i32).min(b as i32) as u32)?;
    let floats = |ty: &str, count: usize| bytes(&pack(ty, (0..count).map(|at| small(ty, at))));
    tile.check_store::<f32>(floats("f32", words), Some("add"), |a, b| {
        (f32::from_bits(a) + f32::from_bits(b)).to_bits()
    })?;
    let half = |bits: u32| f16::from_bits(bits as u16);
    Tile { span: 32, ..tile }
        .check_store::<f16>(floats("f16", 2 * words), Some("max"), |a, b| half(a).max(half(b)).to_bits().into())
}
