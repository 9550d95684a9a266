//! The simulator's own encoding of a tensor map. The driver's is not documented.

use bytemuck::{Pod, Zeroable};
use mosaic_abi::backend::{Descriptor, TensorMapSpec};
use mosaic_abi::{DType, Error, Result, Status, rt};

use crate::cluster::{Call, Cluster};
use crate::place::{Access, Space};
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
    pub fn read(cluster: &mut Cluster<'_>, call: Call, address: u64) -> Result<(Self, DType)> {
        let place = cluster.locate(call.thread, Access::read(Space::Generic, 8), address, address, 128)?;
        let map: Self = bytemuck::cast::<[u64; 16], _>(std::array::from_fn(|word| place.load(8 * word, 8)));
        let is_sound = map.magic == MAGIC && map.tile.iter().all(|size| (1..=256).contains(size));
        let dtype = rt::dtype_from_code(map.dtype.into()).filter(|_| is_sound);
        Ok((map, dtype.ok_or_else(|| misuse("the descriptor is not a tensor map that the simulator encoded"))?))
    }
}
