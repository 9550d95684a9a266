//! The pack file: an index, and artifact files in compressed blocks. `docs/precompiled.md` gives the format.
//!
//! The names of these fields and variants are part of it.

use std::collections::BTreeMap;
use std::io::Read;

use mosaic_abi::{Arch, Artifact, Status, Target};
use mosaic_dialect::Features;
use mosaic_runtime::{Error, Result};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::sought::Key;

const MAGIC: &[u8; 8] = b"\x89MOSPAK\n";
/// The newest format that this release reads, and the one that it writes.
const VERSION: u32 = 1;
/// A block ends with the artifact that takes it past this. Like kernels compress well together, but loading one
/// decompresses those before it too.
const BLOCK_BYTES: u32 = 1 << 20;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Index {
    /// The sources that its labels are from.
    pub libraries: Vec<String>,
    pub sections: Vec<Section>,
    pub artifacts: Vec<Stored>,
    pub blocks: Vec<Block>,
}

/// The kernels for one target.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Section {
    pub arch: Arch,
    pub is_simulated: bool,
    /// Whether operators were planned for it.
    pub has_plans: bool,
    pub entries: BTreeMap<Key, Entry>,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(super) enum Entry {
    /// A position in [`Index::artifacts`].
    Artifact(usize),
    /// The compiler's refusals. An operator may answer the first with a smaller kernel.
    OverLimit(String),
    Unsupported(String),
}

/// Where an artifact file lies in a block, once that is decompressed.
#[derive(Serialize, Deserialize)]
pub(super) struct Stored {
    block: usize,
    start: u32,
    bytes: u32,
}

/// A stream of LZMA2, which starts so far after the index.
#[derive(Serialize, Deserialize)]
pub(super) struct Block {
    start: usize,
    bytes: usize,
    checksum: [u8; 32],
}

fn damaged(how: impl std::fmt::Display) -> Error {
    Error::new(Status::INVALID_ARTIFACT, format!("this pack is damaged: {how}"))
}

impl Section {
    /// How well it suits a device, if it runs there: a cubin is better than PTX, and then one planned for no more
    /// shared memory than the device has, and then a later architecture.
    pub fn rank(&self, device: Target) -> Option<impl Ord + use<>> {
        let (major, minor) = (device.arch.sm() / 10, device.arch.sm() % 10);
        let (has_cubin, ptx_runs) = (self.arch.cubin_runs_on(major, minor), self.arch.ptx_runs_on(major, minor));
        let fits = Features::of(self.arch).shared_bytes() <= Features::of(device.arch).shared_bytes();
        let runs = if device.simulated { self.is_simulated } else { ptx_runs };
        runs.then(|| (has_cubin, ptx_runs, fits, Arch::ALL.iter().position(|&arch| arch == self.arch)))
    }
}

impl Index {
    /// The index of a file, and where its blocks start.
    pub fn read(file: &[u8]) -> Result<(Self, usize)> {
        let refusal = |message: String| Error::new(Status::INVALID_ARTIFACT, message);
        let cut_short = || damaged("it is cut short");
        let rest = file.strip_prefix(MAGIC).ok_or_else(|| refusal("this is not a pack of Mosaic's kernels".into()))?;
        let (version, rest) = rest.split_first_chunk().ok_or_else(cut_short)?;
        match u32::from_le_bytes(*version) {
            0 => return Err(damaged("its version is 0")),
            1..=VERSION => {}
            newer => {
                let message = format!("this pack has format version {newer}, and this release reads up to {VERSION}");
                return Err(refusal(message).with_remedy("update Mosaic"));
            }
        }
        let (checksum, rest) = rest.split_first_chunk::<32>().ok_or_else(cut_short)?;
        let (length, rest) = rest.split_first_chunk().ok_or_else(cut_short)?;
        let (index, blocks) = rest.split_at_checked(u32::from_le_bytes(*length) as usize).ok_or_else(cut_short)?;
        if Sha256::digest(index)[..] != checksum[..] {
            return Err(damaged("the checksum of its index does not match"));
        }
        let index: Self = ciborium::from_reader(index).map_err(damaged)?;
        match index.blocks.last().map_or(0, |last| last.start.saturating_add(last.bytes)).cmp(&blocks.len()) {
            std::cmp::Ordering::Equal => Ok((index, file.len() - blocks.len())),
            std::cmp::Ordering::Greater => Err(cut_short()),
            std::cmp::Ordering::Less => Err(damaged("it has bytes past its end")),
        }
    }

    /// Checks and decompresses only the block that has this one.
    pub fn artifact(&self, blocks: &[u8], position: usize) -> Result<Artifact> {
        let find = || {
            let stored = self.artifacts.get(position)?;
            let block = self.blocks.get(stored.block)?;
            Some((stored, block, blocks.get(block.start..)?.get(..block.bytes)?))
        };
        let (stored, block, compressed) = find().ok_or_else(|| damaged("its index points outside it"))?;
        if Sha256::digest(compressed)[..] != block.checksum {
            return Err(damaged(format_args!("the checksum of block {} does not match", stored.block)));
        }
        let (mut reader, mut bytes) = (lzma_rust2::Lzma2Reader::new(compressed, BLOCK_BYTES, None), Vec::new());
        std::io::copy(&mut reader.by_ref().take(stored.start.into()), &mut std::io::sink()).map_err(damaged)?;
        reader.take(stored.bytes.into()).read_to_end(&mut bytes).map_err(damaged)?;
        Artifact::from_bytes(&bytes)
            .map_err(|error| Error::new(Status::INVALID_ARTIFACT, format!("in a pack, {error}")))
    }

    /// The file with these sections, whose entries are positions in `artifacts`.
    #[cfg(feature = "worker")]
    pub fn write(libraries: Vec<String>, sections: Vec<Section>, artifacts: &[&Artifact]) -> std::io::Result<Vec<u8>> {
        use std::io::Write;

        let mut index = Self { libraries, sections, ..Self::default() };
        let (mut blocks, mut open) = (Vec::new(), Vec::new());
        let size = |bytes: usize| u32::try_from(bytes).map_err(std::io::Error::other);
        for (position, artifact) in artifacts.iter().enumerate() {
            let bytes = artifact.to_bytes();
            index.artifacts.push(Stored {
                block: index.blocks.len(),
                start: size(open.len())?,
                bytes: size(bytes.len())?,
            });
            open.extend(bytes);
            if open.len() >= BLOCK_BYTES as usize || position + 1 == artifacts.len() {
                let mut options = lzma_rust2::Lzma2Options::with_preset(6);
                options.lzma_options.dict_size = BLOCK_BYTES;
                let mut writer = lzma_rust2::Lzma2Writer::new(Vec::new(), options);
                writer.write_all(&std::mem::take(&mut open))?;
                let compressed = writer.finish()?;
                let checksum = Sha256::digest(&compressed).into();
                index.blocks.push(Block { start: blocks.len(), bytes: compressed.len(), checksum });
                blocks.extend(compressed);
            }
        }
        let mut encoded = Vec::new();
        ciborium::into_writer(&index, &mut encoded).map_err(std::io::Error::other)?;
        let (checksum, length) = (Sha256::digest(&encoded), size(encoded.len())?.to_le_bytes());
        Ok([&MAGIC[..], &VERSION.to_le_bytes(), &checksum, &length, &encoded, &blocks].concat())
    }
}
