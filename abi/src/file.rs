//! The artifact file: one program, for one or several architectures. `docs/embedding.md` gives the format.

use sha2::{Digest, Sha256};

use crate::artifact::{KernelInfo, ParamType, ViewInfo};
use crate::{Arch, Artifact, Target};

const MAGIC: &[u8; 8] = b"\x89MOSAIC\n";
/// The newest format that this release reads, and the one that it writes.
const VERSION: u32 = 2;

/// Why bytes are not an artifact file that this release can open.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum FileError {
    /// They do not start as one does.
    #[error("this is not a Mosaic artifact")]
    NotAnArtifact,
    /// A later release wrote them.
    #[error("this artifact has format version {0}, and this release of Mosaic reads up to {VERSION}; update Mosaic")]
    TooNew(u32),
    /// They are cut short, or changed.
    #[error("this artifact is damaged: {0}")]
    Damaged(String),
    /// They hold several architectures, where one was wanted.
    #[error("this artifact holds {0} architectures; open it as a `Bundle`")]
    NotOne(usize),
}

/// One program, compiled for several architectures.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Bundle(Vec<Artifact>);

impl FromIterator<Artifact> for Bundle {
    fn from_iter<I: IntoIterator<Item = Artifact>>(artifacts: I) -> Self {
        Self(artifacts.into_iter().collect())
    }
}

impl Bundle {
    /// The length of a file's header, which ends in the checksum of the rest.
    #[doc(hidden)]
    pub const HEADER_BYTES: usize = MAGIC.len() + size_of::<u32>() + 32;

    /// Its artifacts.
    pub fn artifacts(&self) -> &[Artifact] {
        &self.0
    }

    /// The artifact that suits a device best: the richest whose cubins it runs, or else whose PTX it can compile. The
    /// simulator runs code for later GPUs too, where there is no other.
    pub fn best_for(&self, target: Target) -> Option<&Artifact> {
        let (major, minor) = (target.arch.sm() / 10, target.arch.sm() % 10);
        let runs = |artifact: &&Artifact| match target.simulated {
            true => artifact.modules.iter().all(|module| module.simulated.is_some()),
            false => artifact.arch.ptx_runs_on(major, minor),
        };
        self.0.iter().filter(runs).max_by_key(|artifact| {
            let (own, rank) = (artifact.arch, Arch::ALL.iter().position(|&arch| arch == artifact.arch));
            (own.cubin_runs_on(major, minor), own.ptx_runs_on(major, minor), rank)
        })
    }

    /// The contents of its file.
    pub fn to_bytes(&self) -> Vec<u8> {
        encode(&self.0)
    }

    /// Opens a file's contents. They hold machine code, so open only what you would run: the checksum finds damage, and
    /// is no signature.
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, FileError> {
        let cut_short = || FileError::Damaged("it is cut short".into());
        let (version, rest) =
            bytes.strip_prefix(MAGIC).ok_or(FileError::NotAnArtifact)?.split_first_chunk().ok_or_else(cut_short)?;
        if let newer @ (0 | 3..) = u32::from_le_bytes(*version) {
            return Err(if newer == 0 {
                FileError::Damaged("its version is 0".into())
            } else {
                FileError::TooNew(newer)
            });
        }
        let (checksum, body) = rest.split_first_chunk::<32>().ok_or_else(cut_short)?;
        if Sha256::digest(body)[..] != checksum[..] {
            return Err(FileError::Damaged("its checksum does not match".into()));
        }
        let bundle = ciborium::from_reader(body).map(Self).map_err(|error| FileError::Damaged(error.to_string()))?;
        bundle.0.iter().try_for_each(Artifact::check_types).map(|()| bundle)
    }
}

fn encode(artifacts: &[Artifact]) -> Vec<u8> {
    let mut body = Vec::new();
    // Neither a vector nor these types can fail. If they did, the file would be refused as damaged.
    let _ = ciborium::into_writer(artifacts, &mut body);
    [&MAGIC[..], &VERSION.to_le_bytes(), &Sha256::digest(&body), &body].concat()
}

impl Artifact {
    /// Refuses a type that contradicts itself, which all that reads one may then rely on.
    #[doc(hidden)]
    pub fn check_types(&self) -> Result<(), FileError> {
        let kernels = self.kernels().map(|(_, kernel)| &kernel.params);
        let params = kernels.chain(self.entries().iter().map(|entry| &entry.params)).flatten().map(|param| &param.ty);
        let is_sound = |ty: &ParamType| match ty {
            ParamType::Tensor(tensor) => tensor.strides.len() == tensor.shape.len() && tensor.align.is_power_of_two(),
            _ => true,
        };
        let all_sound = params.chain(self.entries().iter().flat_map(|entry| &entry.results)).all(is_sound);
        let has_matrices = |kernel: &KernelInfo| {
            let ty = |view: &ViewInfo| kernel.params.get(view.param).map(|param| &param.ty);
            kernel.views.iter().all(
                |view| matches!(ty(view), Some(ParamType::Tensor(it)) if it.shape.len() > view.is_transposed.into()),
            )
        };
        if all_sound && self.kernels().all(|(_, kernel)| has_matrices(kernel)) {
            Ok(())
        } else {
            Err(FileError::Damaged("a tensor's strides or alignment are impossible".into()))
        }
    }

    /// The contents of a file that holds it alone.
    pub fn to_bytes(&self) -> Vec<u8> {
        encode(std::slice::from_ref(self))
    }

    /// Opens a file that holds one architecture. See [`Bundle::from_bytes`].
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, FileError> {
        let [artifact] =
            Bundle::from_bytes(bytes)?.0.try_into().map_err(|all: Vec<Self>| FileError::NotOne(all.len()))?;
        Ok(artifact)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Arch;
    use crate::artifact::GpuModule;

    fn artifact(arch: Arch) -> Artifact {
        let module = GpuModule { name: "m".into(), cubin: Some(vec![0, 1, 255]), ..GpuModule::default() };
        Artifact { arch, modules: vec![module], ..Artifact::default() }
    }

    #[test]
    fn any_change_to_a_file_is_refused() {
        let bytes = artifact(Arch::SM_80).to_bytes();
        assert_eq!(Artifact::from_bytes(&bytes), Ok(artifact(Arch::SM_80)));
        for at in 0..bytes.len() {
            let mut changed = bytes.clone();
            changed[at] ^= 1;
            assert!(Bundle::from_bytes(&changed).is_err() && Bundle::from_bytes(&bytes[..at]).is_err(), "{at}");
        }
        assert_eq!(Bundle::from_bytes(&[&MAGIC[..], &[3, 0, 0, 0]].concat()), Err(FileError::TooNew(3)));
    }

    #[test]
    fn a_device_gets_a_cubin_if_there_is_one_and_else_the_latest_ptx() {
        let bundle: Bundle = [Arch::SM_80, Arch::SM_89, Arch::SM_90A].into_iter().map(artifact).collect();
        let bundle = Bundle::from_bytes(&bundle.to_bytes()).unwrap();
        let best = |name: &str| bundle.best_for(name.parse::<Arch>().unwrap().into()).map(|artifact| artifact.arch);
        assert_eq!(
            ["75", "86", "90a", "100a"].map(best),
            [None, Some(Arch::SM_80), Some(Arch::SM_90A), Some(Arch::SM_89)]
        );
        assert_eq!(bundle.best_for(Target::simulated(Arch::SM_90A)), None);
        assert_eq!(Artifact::from_bytes(&bundle.to_bytes()), Err(FileError::NotOne(3)));
    }
}
