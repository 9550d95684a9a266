use std::fmt;
use std::str::FromStr;

/// An NVIDIA GPU architecture, such as `sm_90a`.
///
/// The suffix `a` adds instructions that run on that one compute capability alone, and `f` those that the later members
/// of its family have too.
#[derive(Clone, Copy, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
pub struct Arch {
    sm: u16,
    specific: bool,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    family: bool,
}

impl Arch {
    /// Turing.
    pub const SM_75: Self = Self::portable(75);
    /// Ampere (A100).
    pub const SM_80: Self = Self::portable(80);
    /// Ampere (RTX 30).
    pub const SM_86: Self = Self::portable(86);
    /// Ada.
    pub const SM_89: Self = Self::portable(89);
    /// Hopper, without `wgmma` and `setmaxnreg`.
    pub const SM_90: Self = Self::portable(90);
    /// Hopper, with all its instructions.
    pub const SM_90A: Self = Self::specific(90);

    /// Every architecture that Mosaic compiles for, oldest first.
    pub const ALL: &'static [Self] = &[
        Self::SM_75,
        Self::SM_80,
        Self::SM_86,
        Self::portable(87),
        Self::portable(88),
        Self::SM_89,
        Self::SM_90,
        Self::SM_90A,
        Self::portable(100),
        Self::family(100),
        Self::specific(100),
        Self::portable(103),
        Self::family(103),
        Self::specific(103),
        Self::portable(110),
        Self::family(110),
        Self::specific(110),
        Self::portable(120),
        Self::family(120),
        Self::specific(120),
        Self::portable(121),
        Self::family(121),
        Self::specific(121),
    ];

    const fn portable(sm: u16) -> Self {
        Self { sm, specific: false, family: false }
    }

    const fn family(sm: u16) -> Self {
        Self { family: true, ..Self::portable(sm) }
    }

    const fn specific(sm: u16) -> Self {
        Self { specific: true, ..Self::portable(sm) }
    }

    /// The richest architecture whose code runs on a GPU of this compute capability. `None` before Turing.
    pub fn for_capability(major: u32, minor: u32) -> Option<Self> {
        Self::ALL.iter().rev().copied().find(|arch| arch.ptx_runs_on(major, minor))
    }

    /// The number in the name: 90 for `sm_90a`.
    pub const fn sm(self) -> u32 {
        self.sm as u32
    }

    /// Whether the name ends in `a`.
    pub const fn is_specific(self) -> bool {
        self.specific
    }

    /// Whether the name ends in `f`.
    pub const fn is_family(self) -> bool {
        self.family
    }

    /// Whether a GPU of this compute capability runs a cubin made for this architecture.
    pub fn cubin_runs_on(self, major: u32, minor: u32) -> bool {
        self.sm() / 10 == major && self.ptx_runs_on(major, minor)
    }

    /// Whether the driver can compile PTX of this architecture for a GPU of this compute capability.
    pub fn ptx_runs_on(self, major: u32, minor: u32) -> bool {
        let own = (self.sm() / 10, self.sm() % 10);
        if self.specific { own == (major, minor) } else { own <= (major, minor) && (!self.family || own.0 == major) }
    }
}

impl Default for Arch {
    fn default() -> Self {
        Self::SM_90A
    }
}

impl fmt::Display for Arch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let suffix = match (self.specific, self.family) {
            (true, _) => "a",
            (_, true) => "f",
            _ => "",
        };
        f.pad(&format!("sm_{}{suffix}", self.sm))
    }
}

impl fmt::Debug for Arch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

/// A name that is not in [`Arch::ALL`].
#[derive(Clone, Debug, thiserror::Error)]
#[error("unknown architecture `{0}`; choose one of {all}", all = all_names())]
pub struct ParseArchError(String);

fn all_names() -> String {
    Arch::ALL.iter().map(Arch::to_string).collect::<Vec<_>>().join(", ")
}

impl FromStr for Arch {
    type Err = ParseArchError;

    /// Takes `sm_90a`, `sm90a`, `90a` and `9.0a`, in any letter case.
    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let lower = text.trim().to_ascii_lowercase().replace('.', "");
        let bare = lower.strip_prefix("sm").unwrap_or(&lower).trim_start_matches(['_', '-']);
        let name = format!("sm_{bare}");
        let found = Self::ALL.iter().find(|arch| arch.to_string() == name);
        found.copied().ok_or_else(|| ParseArchError(text.to_owned()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_parse_as_people_type_them() {
        for name in ["sm_90a", "SM_90A", "sm90a", "90a", "9.0a"] {
            assert_eq!(name.parse::<Arch>().unwrap(), Arch::SM_90A);
        }
        let message = "sm_70".parse::<Arch>().unwrap_err().to_string();
        assert!(message.contains("`sm_70`") && message.contains("sm_75, sm_80"), "{message}");
    }

    #[test]
    fn a_gpu_gets_the_richest_architecture_that_it_runs() {
        assert_eq!(Arch::for_capability(7, 0), None);
        assert_eq!(Arch::for_capability(8, 6), Some(Arch::SM_86));
        assert_eq!(Arch::for_capability(9, 0), Some(Arch::SM_90A));
        assert_eq!(Arch::for_capability(14, 0).unwrap().to_string(), "sm_121");
        assert!(Arch::SM_80.cubin_runs_on(8, 9) && !Arch::SM_80.cubin_runs_on(9, 0));
        assert!(Arch::SM_80.ptx_runs_on(9, 0) && !Arch::SM_90A.ptx_runs_on(10, 0));
        let family: Arch = "sm_100f".parse().unwrap();
        assert!(family.cubin_runs_on(10, 0) && family.cubin_runs_on(10, 3) && !family.ptx_runs_on(12, 0));
    }
}
