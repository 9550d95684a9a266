//! What each GPU architecture can do. Nothing else compares architectures by their numbers.

use mosaic_abi::Arch;

/// Something that only some architectures have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Feature {
    /// `cp.async`.
    AsyncCopies,
    /// Barriers in shared memory.
    Mbarriers,
    /// `redux.sync` on integers.
    WarpReductions,
    /// `bf16` and tf32 in conversions and on the tensor cores, which also take `f64`, sparse operands and longer steps.
    Bf16,
    /// 8-bit floats, in conversions and on the tensor cores.
    Fp8,
    /// Clusters of blocks, their shared memory and their scope.
    Clusters,
    /// TMA and other bulk copies, the mbarriers that count their bytes, and the fences of their proxy.
    Tma,
    /// Programmatic dependent launch.
    DependentLaunch,
    /// `stmatrix`.
    MatrixStores,
    /// Atomics on 16 bytes.
    WideAtomics,
    /// `wgmma`.
    Wgmma,
    /// `setmaxnreg`.
    RegisterReallocation,
    /// Cluster launch control, `st.bulk` and saturating conversions to tf32.
    ClusterLaunchControl,
    /// The same control for a cluster of several blocks.
    MulticastLaunchControl,
    /// Tensor memory, and the `tcgen05` instructions.
    TensorMemory,
    /// `mma.sync` with block scales.
    BlockScaledMma,
    /// Floats of 4 and 6 bits, their scales, and `ldmatrix` of narrow elements.
    NarrowFloats,
    /// `redux.sync` on floats.
    FloatReductions,
    /// Conversions that round stochastically.
    StochasticRounding,
    /// Arithmetic on pairs of `f32`.
    PackedFloats,
}

/// Which architectures have a feature.
enum Reach {
    /// This one and all later ones.
    From(u32),
    /// The `f` and `a` variants of these.
    Families(&'static [u32]),
    /// Only the `a` variants of these.
    Specific(&'static [u32]),
}

impl Feature {
    const fn reach(self) -> Reach {
        match self {
            Self::AsyncCopies | Self::Mbarriers | Self::WarpReductions | Self::Bf16 => Reach::From(80),
            Self::Fp8 => Reach::From(89),
            Self::Clusters | Self::Tma | Self::DependentLaunch | Self::MatrixStores | Self::WideAtomics => {
                Reach::From(90)
            }
            Self::Wgmma => Reach::Specific(&[90]),
            Self::RegisterReallocation => Reach::Families(&[90, 100, 103, 110, 120, 121]),
            Self::ClusterLaunchControl => Reach::From(100),
            Self::TensorMemory => Reach::Families(&[100, 103, 110]),
            Self::BlockScaledMma => Reach::Families(&[120, 121]),
            Self::NarrowFloats | Self::MulticastLaunchControl => Reach::Families(&[100, 103, 110, 120, 121]),
            Self::FloatReductions => Reach::Families(&[100, 103]),
            Self::StochasticRounding => Reach::Specific(&[100, 103]),
            Self::PackedFloats => Reach::From(100),
        }
    }

    /// The architectures that have it, in words.
    pub fn architectures(self) -> String {
        let mut able = Arch::ALL.iter().filter(|&&arch| Features::of(arch).has(self)).map(Arch::to_string);
        match self.reach() {
            Reach::From(_) => format!("{} or later", able.next().unwrap_or_default()),
            _ => {
                let names: Vec<String> = able.collect();
                match &names[..] {
                    [first @ .., last] if !first.is_empty() => format!("{} or {last}", first.join(", ")),
                    _ => names.concat(),
                }
            }
        }
    }
}

/// A family of instructions for matrix products.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MmaKind {
    /// `tcgen05.mma`, by one thread, into tensor memory and in the background.
    TensorMemory,
    /// `wgmma`, by a warpgroup, from shared memory and in the background.
    Warpgroup,
    /// `mma.sync`, by a warp, from registers.
    Warp,
    /// Fused multiply-adds, which keep all the bits of an `f32`.
    Scalar,
}

/// What one architecture can do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Features(Arch);

impl Features {
    /// Those of this architecture.
    pub const fn of(arch: Arch) -> Self {
        Self(arch)
    }

    /// Whether it has this one.
    pub fn has(self, feature: Feature) -> bool {
        let (arch, sm) = (self.0, self.0.sm());
        match feature.reach() {
            Reach::From(first) => sm >= first,
            Reach::Families(numbers) => (arch.is_family() || arch.is_specific()) && numbers.contains(&sm),
            Reach::Specific(numbers) => arch.is_specific() && numbers.contains(&sm),
        }
    }

    /// The kinds of product that the compiler has for it, fastest first.
    pub fn mma_kinds(self) -> impl Iterator<Item = MmaKind> {
        let kinds = [
            (MmaKind::TensorMemory, Some(Feature::TensorMemory)),
            (MmaKind::Warpgroup, Some(Feature::Wgmma)),
            (MmaKind::Warp, Some(Feature::Bf16)),
            (MmaKind::Scalar, None),
        ];
        kinds.into_iter().filter(move |(_, needs)| needs.is_none_or(|feature| self.has(feature))).map(|(kind, _)| kind)
    }

    /// Whether its fastest products are for whole warpgroups, and run in the background.
    pub fn has_async_mma(self) -> bool {
        self.has(Feature::Wgmma) || self.has(Feature::TensorMemory)
    }

    /// The most shared memory that one block can have, static and dynamic together, in bytes.
    pub const fn shared_bytes(self) -> usize {
        let kib = match self.0.sm() {
            75 => 64,
            80 | 87 => 163,
            90..=110 => 227,
            _ => 99,
        };
        kib * 1024
    }

    /// Whether a TMA load into a block's own shared memory must name it `shared::cta`. With `shared::cluster`, the assembler
    /// puts a slow routine in the instruction's place.
    pub const fn tma_needs_cta_addresses(self) -> bool {
        self.0.sm() >= 120
    }

    /// The oldest version of PTX that has all of it, times ten, so that older drivers can compile it too.
    pub const fn ptx_version(self) -> u32 {
        match self.0.sm() {
            88 | 110 => 90,
            100.. => 88,
            _ => 87,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_family_has_what_its_members_share() {
        let has = |name: &str, feature| Features::of(name.parse().unwrap()).has(feature);
        assert_eq!(["sm_100", "sm_100f", "sm_100a"].map(|name| has(name, Feature::TensorMemory)), [false, true, true]);
        assert_eq!(["sm_100f", "sm_100a"].map(|name| has(name, Feature::StochasticRounding)), [false, true]);
        assert_eq!(["sm_89", "sm_90", "sm_120"].map(|name| has(name, Feature::Tma)), [false, true, true]);
        assert_eq!([Feature::Wgmma, Feature::Fp8].map(Feature::architectures), ["sm_90a", "sm_89 or later"]);
    }

    #[test]
    fn each_generation_has_its_own_product() {
        let fastest = |name: &str| Features::of(name.parse().unwrap()).mma_kinds().next().unwrap();
        assert_eq!(
            ["sm_75", "sm_90", "sm_90a", "sm_100a", "sm_120a"].map(fastest),
            [MmaKind::Scalar, MmaKind::Warp, MmaKind::Warpgroup, MmaKind::TensorMemory, MmaKind::Warp]
        );
    }
}
