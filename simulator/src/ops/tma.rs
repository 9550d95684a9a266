//! Copies between a box of a tensor and shared memory.

use mosaic_abi::{DType, Result};

use super::copy::{Target, issue_store, push_store};
use super::tensor_map::TensorMap;
use super::transfer::{self, Combine, Transfer};
use super::{Op, Run, immediate, no_model, predicated};
use crate::cluster::{Call, Cluster};
use crate::place::{Access, Actor, Place, Space};
use crate::report::{self, misuse};
use crate::shadow::ATOMIC;

/// What the H100 repeats where it is to fill with NaN. It is one in every float type of 16 bits or more.
const NAN_FILL: u16 = 0x7ff7;

/// Where a swizzle with this span, or with none if it is zero, puts the byte that would be at a shared address: the
/// number of the 128-byte line is added, without carries, to that of the 16-byte piece.
#[inline]
pub(super) fn swizzled(address: usize, span: usize, phase: usize) -> usize {
    address ^ ((address >> 7).wrapping_sub(phase) << 4 & span.saturating_sub(16))
}

/// What an instruction's coordinates are.
#[derive(Clone, Copy, PartialEq)]
enum Rank {
    /// The corner of a box with this many axes.
    Box(usize),
    /// A column, and any four rows of a matrix.
    FourRows,
}

pub(super) fn model(op: Op<'_>) -> Option<Run> {
    let rank = match (op.case("mode"), op.group_words(2)) {
        ("" | "tile", rank) => Rank::Box(rank),
        ("gather4" | "scatter4" | "tile_gather4" | "tile_scatter4", 5) => Rank::FourRows,
        _ => return None,
    };
    let pair = op.flag("pair");
    match op.name() {
        "nvvm.cp.async.bulk.tensor.shared.cluster.global" => {
            let (space, mbarrier, multicast) = (op.space(0), op.group(3)?, op.group(5));
            let load = move |cluster: &mut Cluster<'_>, call: Call| {
                let tile = Tile::new(cluster, call, call.get(1), rank)?;
                let (address, mbarrier) = (call.get(0), call.get(mbarrier));
                let target =
                    Target { space, address, align: 128, bytes: tile.shared_bytes(), mbarrier, flags: 0, pair };
                target.load(cluster, call, multicast.map(|word| call.u32(word)), |cluster, actor, shared| {
                    let transfer = tile.plan(cluster, actor, Access::read(Space::Global, 1).proxied(), shared)?;
                    Ok((transfer, tile.rows() * tile.row_bytes()))
                })
            };
            predicated(op.group(7), immediate(load))
        }
        "nvvm.cp.async.bulk.tensor.global.shared.cta" => {
            predicated(op.group(4), immediate(move |cluster, call| store(cluster, call, rank, None)))
        }
        "nvvm.cp.async.bulk.tensor.reduce" => {
            let combine = transfer::reduction(op.case("redKind"))?;
            immediate(move |cluster, call| store(cluster, call, rank, Some(combine)))
        }
        _ => None,
    }
}

fn store(cluster: &mut Cluster<'_>, call: Call, rank: Rank, combine: Option<Combine>) -> Result<()> {
    let tile = Tile::new(cluster, call, call.get(0), rank)?;
    if let Some(start) = tile.start.iter().find(|&&start| start < 0) {
        return Err(misuse(format!("a TMA store cannot start at the negative coordinate {start}")));
    }
    let [reader, writer] = issue_store(cluster, call);
    let read = Access::read(Space::Shared, 128).proxied().copying();
    let shared = cluster.touch(reader, read, call.get(1), tile.shared_bytes())?;
    let write = Access::write(Space::Global, 1).proxied().with(if combine.is_some() { ATOMIC } else { 0 });
    let mut transfer = tile.plan(cluster, writer, write, shared)?;
    transfer.reduction = combine.map(|combine| (tile.dtype, combine));
    push_store(cluster, call, transfer);
    Ok(())
}

/// A box at its coordinates.
struct Tile {
    map: TensorMap,
    dtype: DType,
    start: [i64; 5],
    /// Whether the last four of those are its rows.
    is_scattered: bool,
}

impl Tile {
    /// The coordinates are the words from the third on.
    fn new(cluster: &mut Cluster<'_>, call: Call, descriptor: u64, rank: Rank) -> Result<Self> {
        let (map, dtype) = TensorMap::read(cluster, call, descriptor)?;
        if map.interleave != 0 {
            return Err(no_model("TMA with an interleaved layout"));
        }
        let is_scattered = rank == Rank::FourRows;
        let (rank, count) = if let Rank::Box(rank) = rank { (rank, rank) } else { (2, 5) };
        if is_scattered && map.tile[1] != 1 {
            return Err(misuse(format!("a copy of four rows needs a box of one row, and this has {}", map.tile[1])));
        }
        if map.rank as usize != rank {
            return Err(misuse(format!("the copy has {rank} coordinates, and its tensor map has {} axes", map.rank)));
        }
        let start = std::array::from_fn(|axis| if axis < count { i64::from(call.u32(2 + axis) as i32) } else { 0 });
        let offset = start[0] * dtype.size() as i64;
        if offset % 16 != 0 {
            return Err(misuse(format!(
                "misaligned box: it starts {offset} bytes into a row, and TMA needs a multiple of 16"
            )));
        }
        Ok(Self { map, dtype, start, is_scattered })
    }

    fn row_bytes(&self) -> usize {
        self.map.tile[0] as usize * self.dtype.size()
    }

    /// In shared memory, a swizzled row takes the whole span.
    fn pitch(&self) -> usize {
        self.row_bytes().max(self.map.swizzle.into())
    }

    fn rows(&self) -> usize {
        if self.is_scattered { 4 } else { self.map.tile[1..].iter().map(|&size| size as usize).product() }
    }

    fn shared_bytes(&self) -> usize {
        self.rows() * self.pitch()
    }

    /// The address at which a row of the box would start if it began at column zero, unless it is outside the tensor.
    fn row_address(&self, mut row: usize) -> Option<u64> {
        if self.is_scattered {
            let index = u64::try_from(self.start[1 + row]).ok().filter(|&index| index < self.map.shape[1])?;
            return Some(self.map.address.wrapping_add(index.wrapping_mul(self.map.byte_strides[1])));
        }
        (1..5).try_fold(self.map.address, |address, axis| {
            let size = self.map.tile[axis] as usize;
            let index = u64::try_from(self.start[axis] + (row % size) as i64).ok()?;
            row /= size;
            (index < self.map.shape[axis])
                .then(|| address.wrapping_add(index.wrapping_mul(self.map.byte_strides[axis])))
        })
    }

    /// Records the accesses to the tensor, and lists what moves. `access` says which way.
    fn plan(&self, cluster: &mut Cluster<'_>, actor: Actor<'_>, access: Access, shared: Place) -> Result<Transfer> {
        let (size, row_bytes, loads) = (self.dtype.size() as i64, self.row_bytes(), access.uses);
        // The bytes of a row that are inside the tensor.
        let inside = |column: i64| ((column - self.start[0]) * size).clamp(0, row_bytes as i64) as usize;
        let (first, end) = (inside(0), inside(self.map.shape[0] as i64));
        let mut transfer = Transfer::default();
        transfer.filler = if self.map.nan_fill != 0 { NAN_FILL } else { 0 };
        for row in 0..self.rows() {
            let touch = |address: u64| {
                let address = address.wrapping_add_signed(self.start[0] * size + first as i64);
                let mut locate =
                    |end: usize| cluster.locate(actor.thread, access, address, self.map.address, end - first);
                // The H100 stores all of a row's last 16-byte piece. Past the end of an allocation that does no harm.
                let place = locate(if loads { end } else { end.next_multiple_of(16) }).or_else(|_| locate(end))?;
                cluster.record(actor, access, place).map(|()| place)
            };
            let global = self.row_address(row).filter(|_| first < end).map(touch).transpose();
            let global = global.map_err(|error| report::blame(cluster, actor.thread, actor.site, error))?;
            for piece in (0..row_bytes).step_by(16) {
                let at =
                    swizzled(shared.offset + row * self.pitch() + piece, self.map.swizzle.into(), 0) - shared.offset;
                let bytes =
                    global.filter(|_| piece >= first).map_or(0, |it| (first + it.bytes).saturating_sub(piece).min(16));
                match global.filter(|_| bytes > 0) {
                    Some(global) if loads => transfer.copy(shared, at, global, piece - first, bytes),
                    Some(global) => transfer.copy(global, piece - first, shared, at, bytes),
                    None => {}
                }
                if loads && bytes < 16 {
                    transfer.fill(shared, at + bytes, 16 - bytes);
                }
            }
        }
        Ok(transfer)
    }
}
