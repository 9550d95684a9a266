//! What the passes of one compile share.

use std::collections::HashSet;

use mosaic_abi::Arch;
use mosaic_abi::artifact::{EntryInfo, GpuModule, Site};
use mosaic_dialect::{Feature, Features};
use sha2::{Digest, Sha256};

use crate::ir::{Cx, Op};
use crate::sites::Sites;
use crate::trace::Trace;
use crate::{Diagnostic, Severity};

/// A hash that is the same in every build, so that the same source always gives the same code.
pub(crate) fn stable_hash(parts: &[&[u8]]) -> u64 {
    let digest = parts.iter().fold(Sha256::new(), Sha256::chain_update).finalize();
    digest[..8].iter().fold(0, |hash, &byte| hash << 8 | u64::from(byte))
}

pub(crate) struct Unit<'c> {
    pub cx: &'c Cx,
    pub trace: &'c Trace,
    pub arch: Arch,
    /// Tells this program's kernels from those of others.
    pub source_hash: u64,
    /// The GPU modules in source order, still without their code.
    pub modules: Vec<GpuModule>,
    pub entries: Vec<EntryInfo>,
    pub sites: Sites,
    /// The kernels in which a failed check keeps no thread waiting, by the positions of their modules and their own.
    pub steady_kernels: HashSet<[usize; 2]>,
}

impl<'c> Unit<'c> {
    pub fn new(cx: &'c Cx, trace: &'c Trace) -> Self {
        let (source_hash, modules, entries, sites, steady_kernels) = Default::default();
        Self { cx, trace, arch: trace.options.arch, source_hash, modules, entries, sites, steady_kernels }
    }

    pub fn features(&self) -> Features {
        Features::of(self.arch)
    }

    /// Whether the target has this feature.
    pub fn has(&self, feature: Feature) -> bool {
        self.features().has(feature)
    }

    /// Fails at `op` unless it has, with words for `what` needs it.
    pub fn require(&self, op: Op, feature: Feature, what: impl FnOnce() -> String) -> crate::Result<()> {
        if self.has(feature) {
            return Ok(());
        }
        Err(op.unsupported(format!("{} needs {}, and the target is {}", what(), feature.architectures(), self.arch)))
    }

    /// Adds a warning or a remark on `op`, at the nearest position that it has.
    pub fn tell(&self, severity: Severity, op: Op, message: String) {
        let position = [op].into_iter().chain(op.ancestors()).find_map(|op| op.loc().position());
        self.trace.records().diagnostics.push(Diagnostic::new(severity, position, message));
    }

    /// Adds a place that can fail, and gives its number.
    pub fn add_site(&mut self, site: Site) -> i64 {
        self.sites.add(site) as i64
    }

    /// Adds the place of `op`. The message is empty where the runtime supplies it.
    pub fn add_site_at(&mut self, op: Op, message: &str) -> i64 {
        let mut site = Site::default();
        (site.location, site.message) = (op.loc().position(), message.to_owned());
        self.add_site(site)
    }
}
