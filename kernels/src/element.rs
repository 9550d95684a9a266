//! The types of elements that the operations take.

use mosaic::dsl::mma::Multiplies;
use mosaic::prelude::*;

mod sealed {
    pub trait Sealed {}
}

/// `bf16`, `f16` or `f32`.
pub trait Real: Float + GemmElement + Multiplies<Self, Sum = f32> {}

/// `bf16` or `f16`.
pub trait Half: Real {}

/// What a matrix product takes: `bf16`, `f16`, `f32`, `f8e4m3`, `f8e5m2` or `i8`.
pub trait GemmElement: Storable + sealed::Sealed {}

macro_rules! members {
    ($($Trait:path: $($T:ty)*;)*) => {$($(impl $Trait for $T {})*)*};
}

members! {
    sealed::Sealed: bf16 f16 f32 f8e4m3 f8e5m2 i8;
    Real: bf16 f16 f32;
    Half: bf16 f16;
    GemmElement: bf16 f16 f32 f8e4m3 f8e5m2 i8;
}
