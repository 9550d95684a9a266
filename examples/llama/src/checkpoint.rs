//! The safetensors files of a model, mapped into memory.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::ops::Range;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use memmap2::Mmap;
use mosaic::runtime::{Stream, ViewMut};
use mosaic::{bf16, f16};
use safetensors::tensor::TensorInfo;
use safetensors::{Dtype, SafeTensors};
use serde::Deserialize;

use crate::config::read_json;

pub const WHOLE: &str = "model.safetensors";
pub const INDEX: &str = "model.safetensors.index.json";
pub const HEAD: &str = "lm_head.weight";

pub struct Checkpoint {
    files: Vec<Mmap>,
    tensors: BTreeMap<String, Entry>,
}

struct Entry {
    dtype: Dtype,
    shape: Vec<usize>,
    file: usize,
    bytes: Range<usize>,
}

/// The names of the files that an index lists, each with one of its tensors.
pub fn shards(index: &Path) -> Result<BTreeMap<String, String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let shard = |(tensor, file): (String, String)| {
        let is_beside = Path::new(&file).file_name().is_some_and(|name| *name == *file);
        ensure!(is_beside, "{} puts `{tensor}` in `{file}`, which is not a file's name", index.display());
        Ok((file, tensor))
    };
    read_json::<Index>(index)?.weight_map.into_iter().map(shard).collect()
}

/// The tensors of a file. The crate's own check comes last, since it does not say which of them is wrong.
fn entries(bytes: &[u8], file: usize) -> Result<Vec<(String, Entry)>> {
    let (length, rest) = bytes.split_first_chunk().context("it has no header")?;
    let (header, data) = rest.split_at_checked(usize::from_le_bytes(*length)).context("it ends inside its header")?;
    let header: BTreeMap<String, serde_json::Value> =
        serde_json::from_slice(header).context("its header is damaged")?;
    let (offset, mut all) = (bytes.len() - data.len(), Vec::new());
    for (name, value) in header.into_iter().filter(|(name, _)| name != "__metadata__") {
        let TensorInfo { dtype, shape, data_offsets: (start, end) } =
            serde_json::from_value(value).with_context(|| format!("the entry of `{name}` is damaged"))?;
        let own = data
            .get(start..end)
            .with_context(|| format!("`{name}` lies at {start}..{end}, and there are {} bytes", data.len()))?;
        let bits = shape.iter().try_fold(dtype.bitsize(), |bits, &size| bits.checked_mul(size));
        ensure!(bits == Some(8 * own.len()), "`{name}` is {dtype}{shape:?}, and has {} bytes", own.len());
        all.push((name, Entry { dtype, shape, file, bytes: offset + start..offset + end }));
    }
    SafeTensors::read_metadata(bytes)?;
    Ok(all)
}

impl Checkpoint {
    pub fn open(folder: &Path) -> Result<Self> {
        let is_sharded = !folder.join(WHOLE).exists() && folder.join(INDEX).exists();
        let names = if is_sharded { shards(&folder.join(INDEX))? } else { [(WHOLE.into(), String::new())].into() };
        let mut checkpoint = Self { files: Vec::new(), tensors: BTreeMap::new() };
        for (path, tensor) in names.into_iter().map(|(name, tensor)| (folder.join(name), tensor)) {
            let holding = if is_sharded { format!(", which is to hold `{tensor}`") } else { String::new() };
            checkpoint.add(&path).with_context(|| format!("cannot read {}{holding}", path.display()))?;
        }
        Ok(checkpoint)
    }

    fn add(&mut self, path: &Path) -> Result<()> {
        // SAFETY: as for any reader that maps a checkpoint, nobody may change the file meanwhile.
        let bytes = unsafe { Mmap::map(&File::open(path)?)? };
        for (name, entry) in entries(&bytes, self.files.len())? {
            ensure!(!self.tensors.contains_key(&name), "`{name}` is in another file too");
            self.tensors.insert(name, entry);
        }
        self.files.push(bytes);
        Ok(())
    }

    pub fn has(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    /// Whether it has both, with different contents.
    pub fn differ(&self, one: &str, other: &str) -> bool {
        let both = self.tensors.get(one).zip(self.tensors.get(other));
        both.is_some_and(|(one, other)| self.bytes(one) != self.bytes(other))
    }

    fn entry(&self, name: &str) -> Result<&Entry> {
        self.tensors.get(name).with_context(|| format!("the checkpoint has no tensor `{name}`"))
    }

    /// Fails unless it has these floats.
    pub fn check(&self, name: &str, wanted: &[usize]) -> Result<()> {
        let Entry { dtype, shape, .. } = self.entry(name)?;
        ensure!(
            [Dtype::BF16, Dtype::F16, Dtype::F32].contains(dtype),
            "`{name}` holds {dtype}, and must hold BF16, F16 or F32"
        );
        ensure!(shape == wanted, "`{name}` has the shape {shape:?}, and the configuration gives it {wanted:?}");
        Ok(())
    }

    /// Fails if it has a tensor that is not among `used`, since the model would then be another.
    pub fn check_all_used(&self, used: &BTreeSet<String>) -> Result<()> {
        let is_redundant = |name: &str| name.ends_with("rotary_emb.inv_freq") || name == HEAD;
        match self.tensors.keys().find(|name| !used.contains(*name) && !is_redundant(name)) {
            Some(name) => bail!("the checkpoint has the tensor `{name}`, for which this model has no use"),
            None => Ok(()),
        }
    }

    fn bytes(&self, entry: &Entry) -> &[u8] {
        &self.files[entry.file][entry.bytes.clone()]
    }

    fn rounded(&self, entry: &Entry) -> impl Iterator<Item = bf16> {
        self.bytes(entry).chunks_exact((entry.dtype.bitsize() / 8).max(1)).map(move |bytes| {
            match (entry.dtype, bytes) {
                (Dtype::BF16, &[a, b]) => bf16::from_le_bytes([a, b]),
                (Dtype::F16, &[a, b]) => bf16::from_f32(f16::from_le_bytes([a, b]).to_f32()),
                (Dtype::F32, &[a, b, c, d]) => bf16::from_f32(f32::from_le_bytes([a, b, c, d])),
                _ => bf16::ZERO,
            }
        })
    }

    /// Copies a tensor that has been checked to the device.
    pub fn write<const N: usize>(&self, stream: &Stream, name: &str, mut to: ViewMut<'_, bf16, N>) -> Result<()> {
        let entry = self.entry(name)?;
        match entry.dtype {
            Dtype::BF16 => stream.write_raw(to.raw(), self.bytes(entry)),
            _ => stream.write(&mut to, &Vec::from_iter(self.rounded(entry))),
        }
        .with_context(|| format!("cannot copy `{name}` to the device"))
    }

    /// A tensor with a NaN or an infinity. This reads them all, so it is for explaining a failure.
    pub fn find_not_finite(&self) -> Option<&str> {
        let found = self.tensors.iter().find(|(_, entry)| self.rounded(entry).any(|weight| !weight.is_finite()));
        found.map(|(name, _)| name.as_str())
    }
}
