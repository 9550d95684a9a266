//! Kernels that were compiled ahead of time, for programs with no compiler.

mod file;
#[cfg(feature = "worker")]
mod recorder;
mod sought;

use std::borrow::Cow;
use std::cmp::Reverse;
use std::fmt;
use std::path::Path;
use std::sync::Arc;

use mosaic_abi::{Arch, Artifact, ErrorKind, Status, Target};
use mosaic_runtime::{Device, Error, Result};

use self::file::{Entry, Index, Section};
#[cfg(feature = "worker")]
pub use self::recorder::Recorder;
pub(crate) use self::sought::Sought;

/// Compiled kernels for some architectures, for [`Engine::pack`](crate::Engine::pack). Clones share it.
///
/// Opening one reads only its index. A kernel is checked, decompressed and loaded when it is first used.
#[derive(Clone)]
pub struct Pack(Arc<Opened>);

struct Opened {
    file: Cow<'static, [u8]>,
    index: Index,
    blocks_start: usize,
}

impl Pack {
    /// Opens a file's contents, such as those of `include_bytes!`. They hold machine code, so open only what you would run.
    pub fn from_bytes(bytes: impl Into<Cow<'static, [u8]>>) -> Result<Self> {
        let file = bytes.into();
        let (index, blocks_start) = Index::read(&file)?;
        Ok(Self(Arc::new(Opened { file, index, blocks_start })))
    }

    /// The same for the file at `path`.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let unreadable = |error: std::io::Error| Error::new(Status::FILE_NOT_FOUND, error.to_string());
        let opened = std::fs::read(&path).map_err(unreadable).and_then(Self::from_bytes);
        opened.map_err(|error| error.context(path.as_ref().display()))
    }

    /// The contents of its file.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0.file
    }

    /// The architectures that it was compiled for.
    pub fn archs(&self) -> Vec<Arch> {
        self.0.index.sections.iter().map(|section| section.arch).collect()
    }

    /// How many compiled kernels it has, for all of those together.
    pub fn kernel_count(&self) -> usize {
        self.0.index.artifacts.len()
    }

    /// The code that suits the device best, if it has the kernel.
    pub(crate) fn find(&self, sought: &Sought<'_>, device: Target) -> Option<Result<Artifact>> {
        let (Opened { file, index, blocks_start }, key) = (&*self.0, sought.key()?);
        let entries = usable(std::slice::from_ref(self), device).into_iter().filter_map(|it| it.entries.get(&key));
        let refusal = |message: &str| Error::new(Status::COMPILE_FAILED, format!("when it was packed: {message}"));
        // A limit of the best section is the device's too, and an operator may answer it with a smaller kernel.
        Some(match entries.min_by_key(|entry| matches!(entry, Entry::Unsupported(_)))? {
            &Entry::Artifact(position) => index.artifact(&file[*blocks_start..], position),
            Entry::OverLimit(message) => Err(refusal(message).with_kind(ErrorKind::Limit)),
            Entry::Unsupported(message) => Err(refusal(message).with_kind(ErrorKind::Unsupported)),
        })
    }
}

/// The sections that a device runs, the best first.
fn usable(packs: &[Pack], device: Target) -> Vec<&Section> {
    let sections = packs.iter().flat_map(|pack| &pack.0.index.sections);
    let mut sections: Vec<_> = sections.filter(|section| section.rank(device).is_some()).collect();
    sections.sort_by_key(|section| Reverse(section.rank(device)));
    sections
}

pub(crate) fn planned_archs(packs: &[Pack], device: Target) -> Vec<Arch> {
    let mut archs: Vec<_> = usable(packs, device).iter().filter(|it| it.has_plans).map(|it| it.arch).collect();
    archs.dedup();
    archs
}

/// Why none of `packs` has this kernel, and how to add it.
pub(crate) fn missing(packs: &[Pack], sought: &Sought<'_>, device: &Device) -> Error {
    const RECORD: &str = "run once with a compiler and `Engine::record`, and give the pack to `Engine::pack`";
    let (feature, library) =
        if sought.is_traced() { ("`jit` or `worker`", None) } else { ("`jit` or `trace`", sought.library) };
    let others: Vec<_> = packs.iter().flat_map(|pack| &pack.0.index.libraries).map(String::as_str).collect();
    let cause = match library {
        None if !sought.is_traced() => "its source was left out of the build".into(),
        _ if packs.is_empty() => "this program has no pack".into(),
        Some(own) if !others.is_empty() && !others.contains(&own) => {
            format!("the pack was made from {}, and this program has {own}", others.join(" and "))
        }
        _ if usable(packs, device.target()).is_empty() => {
            let own = if device.is_simulator() { "the simulator".into() } else { device.info().arch.to_string() };
            let archs: Vec<_> = packs.iter().flat_map(Pack::archs).collect();
            format!("the pack is for GPUs of {archs:?}, and has no code for {own}")
        }
        _ => "it is in no pack".into(),
    };
    let message = format!("the kernel `{}` is missing and cannot be compiled here: {cause}", sought.name);
    let error = Error::new(Status::NO_BINARY_FOR_GPU, message);
    let error = sought.label.iter().fold(error, |error, label| error.with_note(format!("it is {label}")));
    error.with_remedy(format!("turn on the feature {feature}; or {RECORD}"))
}

impl fmt::Debug for Pack {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pack").field("archs", &self.archs()).field("kernels", &self.kernel_count()).finish()
    }
}

#[test]
fn code_for_an_older_gpu_with_more_shared_memory_does_not_hide_a_limit() {
    let sought = Sought::of_mlir("large", "module {}");
    let section = |(arch, entry)| Section {
        arch,
        is_simulated: false,
        has_plans: true,
        entries: [(sought.key().unwrap(), entry)].into(),
    };
    let sections =
        [(Arch::SM_80, Entry::Artifact(0)), (Arch::SM_86, Entry::OverLimit("too large".into()))].map(section).into();
    let pack =
        Pack(Arc::new(Opened { file: Cow::default(), index: Index { sections, ..Index::default() }, blocks_start: 0 }));
    let found = pack.find(&sought, Arch::SM_86.into()).unwrap();
    assert_eq!(found.unwrap_err().kind(), ErrorKind::Limit);
}
