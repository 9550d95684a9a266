//! The simulator's own encoding of a tensor map. The driver's is not documented, so a kernel too can build one only
//! through instructions.

use bytemuck::{Pod, Zeroable};
use mosaic_abi::backend::{Descriptor, TensorMapSpec};
use mosaic_abi::{DType, Error, Result, Status, rt};

use super::warp::whole;
use super::{Op, Run, immediate, no_model};
use crate::cluster::{Call, Cluster};
use crate::place::{Access, Place, Space};
use crate::report::misuse;

const MAGIC: u32 = u32::from_le_bytes(*b"TMAP");

/// Axes are innermost first, as the instructions' coordinates are.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct TensorMap {
    pub address: u64,
    pub shape: [u64; 5],
    pub byte_strides: [u64; 5],
    pub tile: [u32; 5],
    pub rank: u32,
    dtype: u32,
    pub swizzle: u8,
    pub interleave: u8,
    pub nan_fill: u16,
    magic: u32,
    _spare: u32,
}

/// The descriptor that TMA instructions read here.
pub fn encode(spec: &TensorMapSpec) -> Result<Descriptor> {
    if ![0, 64, 128, 256].contains(&spec.l2_promotion) {
        let message = format!("bad tensor map: L2 fetches 64, 128 or 256 bytes, and not {}", spec.l2_promotion);
        return Err(Error::new(Status::INVALID_VALUE, message));
    }
    let reversed =
        |sizes: &[usize], rest| std::array::from_fn(|axis| *sizes.iter().rev().nth(axis).unwrap_or(&rest) as u64);
    Ok(Descriptor(bytemuck::cast(TensorMap {
        address: spec.address,
        shape: reversed(&spec.shape, 1),
        byte_strides: reversed(&spec.byte_strides, 0),
        tile: reversed(&spec.tile, 1).map(|size| size as u32),
        rank: spec.shape.len() as u32,
        dtype: rt::dtype_code(spec.dtype) as u32,
        swizzle: spec.swizzle as u8,
        interleave: spec.interleave as u8,
        nan_fill: spec.nan_fill.into(),
        magic: MAGIC,
        _spare: 0,
    })))
}

impl TensorMap {
    fn at(place: Place) -> Self {
        bytemuck::cast::<[u64; 16], _>(std::array::from_fn(|word| place.load(8 * word, 8)))
    }

    fn store(self, place: Place) {
        bytemuck::cast::<_, [u64; 16]>(self)
            .into_iter()
            .enumerate()
            .for_each(|(word, bits)| place.store(8 * word, 8, bits));
    }

    pub fn read(cluster: &mut Cluster<'_>, call: Call, address: u64) -> Result<(Self, DType)> {
        let mut map = Self::at(cluster.locate(call.thread, Access::read(Space::Generic, 8), address, address, 128)?);
        for axis in map.rank as usize..5 {
            (map.shape[axis], map.tile[axis]) = (1, 1);
        }
        let is_sound = map.magic == MAGIC && map.tile.iter().all(|size| (1..=256).contains(size));
        let dtype = rt::dtype_from_code(map.dtype.into()).filter(|_| is_sound);
        Ok((map, dtype.ok_or_else(|| misuse("the descriptor is not a tensor map that the simulator encoded"))?))
    }

    /// `tensormap.replace`, with the PTX ISA's names and numbers.
    fn replace(&mut self, field: &str, axis: usize, value: u64) -> Result<()> {
        use DType::{BF16, F16, F32, F64, I32, I64, U8, U16, U32, U64};
        const TYPES: [DType; 11] = [U8, U16, U32, I32, U64, I64, F16, F32, F32, F64, BF16];
        match (field, value as usize) {
            _ if axis + usize::from(field == "global_stride") > 4 => return Err(misuse("a tensor map has five axes")),
            ("global_address", _) => self.address = value,
            ("rank", last @ 0..5) => self.rank = last as u32 + 1,
            ("box_dim", _) => self.tile[axis] = value as u32,
            ("global_dim", _) => self.shape[axis] = value,
            ("global_stride", _) => self.byte_strides[axis + 1] = value,
            ("elemtype", code @ 0..11) => self.dtype = rt::dtype_code(TYPES[code]) as u32,
            ("interleave_layout", code @ 0..3) => self.interleave = [0, 16, 32][code],
            ("swizzle_mode", code @ 0..4) => self.swizzle = [0, 32, 64, 128][code],
            ("fill_mode", code @ 0..2) => self.nan_fill = code as u16,
            ("element_stride", 1) | ("swizzle_atomicity", 0) => {}
            _ => return Err(no_model(&format!("a tensor map whose `{field}` is {value}"))),
        }
        self.magic = MAGIC;
        Ok(())
    }
}

pub(super) fn model(op: Op<'_>) -> Option<Run> {
    let space = op.space(0);
    match op.name() {
        "sim.tensormap.replace" => {
            let field = op.0.attr("field")?.to_owned();
            immediate(move |cluster, call| {
                let place =
                    cluster.touch(cluster.actor(call.thread, call.site), Access::write(space, 64), call.get(0), 128)?;
                let mut map = TensorMap::at(place);
                map.replace(&field, call.u32(1) as usize, call.get(2)).map(|()| map.store(place))
            })
        }
        "sim.tensormap.copy" => whole(move |cluster, calls| {
            cluster.synchronize(calls.iter().map(|call| call.thread));
            let actor = cluster.actor(calls[0].thread, calls[0].site);
            let map = TensorMap::at(cluster.touch(actor, Access::read(Space::Shared, 64), calls[0].get(1), 128)?);
            map.store(cluster.touch(actor, Access::write(space, 64), calls[0].get(0), 128)?);
            cluster.synchronize(calls.iter().map(|call| call.thread));
            Ok(())
        }),
        _ => None,
    }
}
