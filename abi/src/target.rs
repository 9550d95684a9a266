use crate::Arch;

/// What a program is compiled for. An [`Arch`] converts to the target of a real GPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Target {
    /// The GPU architecture.
    pub arch: Arch,
    /// Whether the artifact also holds code for the simulator.
    pub simulated: bool,
    /// Whether that code is made from the artifact's PTX.
    pub through_ptx: bool,
}

impl Target {
    /// The target whose artifacts run on the simulator, as well as on a GPU of this architecture.
    pub const fn simulated(arch: Arch) -> Self {
        Self { arch, simulated: true, through_ptx: false }
    }
}

impl From<Arch> for Target {
    fn from(arch: Arch) -> Self {
        Self { arch, simulated: false, through_ptx: false }
    }
}
