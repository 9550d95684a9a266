//! Memrefs as the `llvm` dialect has them.

use super::{Builder, Cx, Type, Value};

/// A ranked memref's fields. All but the pointer are `i64`, and are constants where the type has them.
pub(crate) struct MemrefParts {
    pub data: Value,
    pub offset: Value,
    pub sizes: Vec<Value>,
    pub strides: Vec<Value>,
}

impl Cx {
    /// The struct that a memref, ranked or not, is converted to.
    pub fn descriptor_type(&self, memref: Type) -> Type {
        if memref.is_unranked_memref() {
            return self.ty("!llvm.struct<(i64, ptr)>");
        }
        let (pointer, rank) = (format!("ptr<{}>", memref.address_space().unwrap_or(0)), memref.shape().len());
        let arrays = if rank == 0 { String::new() } else { format!(", array<{rank} x i64>").repeat(2) };
        self.ty(&format!("!llvm.struct<({pointer}, {pointer}, i64{arrays})>"))
    }
}

impl Type {
    /// The distance between two elements of this type in a memref, or `i64::MAX` if it is more.
    pub fn stored_bytes(self) -> Option<i64> {
        Some(match self.complex_part() {
            Some(part) => 2 * part.stored_bytes()?,
            None if self.is_memref() => 8 * (3 + 2 * self.shape().len() as i64),
            None if self.is_unranked_memref() => 16,
            None if self.is_pointer() => 8,
            None if self.is_vector() => {
                let mut sizes: Vec<u64> = self.shape().into_iter().flatten().map(i64::unsigned_abs).collect();
                // LLVM pads the innermost axis to a power of two.
                let innermost = sizes.pop().unwrap_or(1).next_power_of_two();
                let lanes = sizes.into_iter().fold(innermost, u64::saturating_mul);
                self.element().stored_bytes()?.saturating_mul(lanes.try_into().unwrap_or(i64::MAX))
            }
            None => self.width()?.div_ceil(8).next_power_of_two().into(),
        })
    }
}

impl Builder<'_> {
    /// The two pointers, the offset, and then the sizes and strides of the first `rank` axes.
    pub fn descriptor_fields(self, descriptor: Value, rank: usize) -> Vec<Value> {
        let types = descriptor.ty().fields().unwrap_or_default();
        let head = types.into_iter().zip(0..3).map(|(ty, at)| self.extract(descriptor, &[at], ty));
        let axes = [3, 4].into_iter().flat_map(|array| (0..rank as i64).map(move |axis| [array, axis]));
        head.chain(axes.map(|position| self.extract(descriptor, &position, self.cx.ty("i64")))).collect()
    }

    /// The parts of a memref that has strides.
    pub fn memref_parts(self, memref: Value) -> MemrefParts {
        let (ty, (strides, offset)) = (memref.ty(), memref.ty().strides_and_offset().unwrap_or_default());
        let fields = self.descriptor_fields(self.reinterpret(memref, self.cx.descriptor_type(ty)), strides.len());
        let known = [offset].into_iter().chain(ty.shape()).chain(strides.iter().copied());
        let numbers: Vec<Value> = known
            .zip(&fields[2..])
            .map(|(known, &field)| known.map_or(field, |value| self.int("i64", value)))
            .collect();
        let (sizes, strides) = numbers[1..].split_at(strides.len());
        MemrefParts { data: fields[1], offset: numbers[0], sizes: sizes.to_vec(), strides: strides.to_vec() }
    }
}
