//! How a pack knows a kernel: by its MLIR, or where that was never traced, by a label.

use std::fmt::Debug;

use mosaic_dsl::KernelText;
#[cfg(feature = "worker")]
use mosaic_lowering::Source;
use sha2::{Digest, Sha256};

use crate::Result;

/// The first half of a SHA-256.
pub(super) type Key = [u64; 2];

/// A kernel or a program that is to be loaded.
pub(crate) struct Sought<'a> {
    pub name: &'a str,
    text: Text<'a>,
    /// What tells it from the other kernels of its library.
    pub label: Option<String>,
    /// The exact source of that library.
    pub library: Option<&'static str>,
}

enum Text<'a> {
    Traced(&'a str),
    Untraced(mosaic_dsl::TraceError),
    #[cfg(feature = "worker")]
    Given(&'a Source),
}

fn key<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> Key {
    let hash = parts.into_iter().fold(Sha256::new(), Digest::chain_update).finalize();
    [0, 8].map(|start| hash[start..start + 8].iter().fold(0, |word, &byte| word << 8 | u64::from(byte)))
}

/// The words of a type's name that every version of rustc prints: no paths, no lifetimes, and none of `Tensor`'s defaults.
fn words_of(name: &str) -> String {
    let words = name.split(|c: char| !c.is_alphanumeric() && !"_:'".contains(c));
    let words = words.filter_map(|path| path.rsplit(':').next());
    words
        .filter(|word| !word.is_empty() && !word.starts_with('\'') && !["1", "Strided"].contains(word))
        .collect::<Vec<_>>()
        .join(" ")
}

impl<'a> Sought<'a> {
    pub fn of(kernel: &'a KernelText) -> Result<Self> {
        let text = match kernel.mlir.as_deref().map_err(Clone::clone) {
            Err(error) if !kernel.is_traced => Text::Untraced(error),
            mlir => Text::Traced(mlir?),
        };
        Ok(Self { name: &kernel.name, text, label: None, library: None })
    }

    pub fn of_mlir(name: &'a str, mlir: &'a str) -> Self {
        Self { name, text: Text::Traced(mlir), label: None, library: None }
    }

    /// For a kernel that its name, the name of its `signature` and `config` decide.
    pub fn labelled(self, signature: &str, config: &dyn Debug) -> Self {
        Self { label: Some(format!("{}({}) {config:?}", self.name, words_of(signature))), ..self }
    }

    pub fn is_traced(&self) -> bool {
        !matches!(self.text, Text::Untraced(_))
    }

    pub fn mlir(&self) -> Result<&str> {
        match &self.text {
            Text::Traced(mlir) => Ok(mlir),
            Text::Untraced(error) => Err(error.clone().into()),
            #[cfg(feature = "worker")]
            Text::Given(_) => Err(mosaic_runtime::Error::invalid("this program was not traced").into()),
        }
    }

    /// Locations are left out, so that a kernel is the same wherever its crate was built.
    pub(super) fn code_key(&self) -> Option<Key> {
        match self.text {
            Text::Traced(mlir) => Some(key([&b"mlir "[..], mlir.split("\n#at").next()?.as_bytes()])),
            Text::Untraced(_) => None,
            #[cfg(feature = "worker")]
            Text::Given(source) => Some(key([b"source ", source.bytes()])),
        }
    }

    pub(super) fn label_key(&self) -> Option<Key> {
        Some(key(["label ", self.library?, " ", self.label.as_ref()?].map(str::as_bytes)))
    }

    /// A label is trusted only where there is nothing else, as no hash vouches for the source of a user's own kernel.
    pub(super) fn key(&self) -> Option<Key> {
        self.code_key().or_else(|| self.label_key())
    }
}

#[cfg(feature = "worker")]
impl<'a> Sought<'a> {
    pub fn of_source(source: &'a Source) -> Self {
        Self { name: source.name(), text: Text::Given(source), label: None, library: None }
    }

    pub fn source(&self) -> Result<Source> {
        match self.text {
            Text::Given(source) => Ok(source.clone()),
            _ => Ok(Source::new(format!("{}.mlir", self.name), self.mlir()?)),
        }
    }
}

#[test]
fn a_type_has_the_same_words_however_rustc_prints_it() {
    let old = "(f32, &mut mosaic_dsl::Tensor<half::bfloat::bf16, 2>, [&a::Tensor<u8, 1, a::b::Aligned>; 2])";
    let new = "(f32, &'_ mut dsl::tensor::Tensor<half::bf16, 2, dsl::Strided>, [&'static Tensor<u8, 1, Aligned>; 2])";
    assert_eq!([old, new].map(words_of), ["f32 mut Tensor bf16 2 Tensor u8 Aligned 2"; 2]);
}
