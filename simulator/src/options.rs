use mosaic_abi::{Error, Result};

/// How the simulator runs kernels.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SimOptions {
    pub(crate) seed: u64,
    pub(crate) bank_conflicts: bool,
    pub(crate) coalescing: bool,
    through_ptx: bool,
}

impl SimOptions {
    /// The defaults, with what `MOSAIC_SIM_SEED` and `MOSAIC_SIM_THROUGH_PTX` say if they are set.
    pub fn from_env() -> Result<Self> {
        let number = |name: &str| {
            let Some(text) = std::env::var_os(name).filter(|text| !text.is_empty()) else { return Ok(0) };
            let number = text.to_str().and_then(|text| text.trim().parse().ok());
            number.ok_or_else(|| Error::invalid(format!("{name} is {text:?}, and must be a whole number")))
        };
        Ok(Self::default().seed(number("MOSAIC_SIM_SEED")?).through_ptx(number("MOSAIC_SIM_THROUGH_PTX")? != 0))
    }

    /// Has the device's target ask for `Options::through_ptx`, so that all that is compiled for it runs from its PTX.
    pub fn through_ptx(self, through_ptx: bool) -> Self {
        Self { through_ptx, ..self }
    }

    #[doc(hidden)]
    pub fn is_through_ptx(self) -> bool {
        self.through_ptx
    }

    /// Chooses the schedule. With 0, the default, threads and blocks run in order; any other seed shuffles them.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Counts bank conflicts in shared memory, for `Device::take_access_patterns`.
    pub fn bank_conflicts(self, count: bool) -> Self {
        Self { bank_conflicts: count, ..self }
    }

    /// Counts the sectors that accesses to global memory fetch, for the same report.
    pub fn coalescing(self, count: bool) -> Self {
        Self { coalescing: count, ..self }
    }
}
