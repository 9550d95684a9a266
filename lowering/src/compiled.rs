//! What a compile gives.

use std::time::Duration;

use mosaic_abi::Artifact;

use crate::{Diagnostic, Listing};

/// The outcome of a compile that succeeded.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Compiled {
    /// The program.
    pub artifact: Artifact,
    /// Warnings, and notes on what the compiler chose.
    pub diagnostics: Vec<Diagnostic>,
    /// The time of each stage. Host and device code are compiled in parallel, so they add up to more than the whole.
    pub times: Vec<(String, Duration)>,
    pub(crate) listings: Vec<(Listing, usize, String)>,
}

impl Compiled {
    /// A listing that [`Options::keep`](crate::Options::keep) asked for. It is empty if the program has no code on that side.
    pub fn listing(&self, listing: Listing) -> String {
        let texts = self.listings.iter().filter(|(kind, ..)| *kind == listing).map(|(.., text)| text.as_str());
        texts.collect::<Vec<_>>().join("\n")
    }
}

/// What a worker answers.
pub(crate) enum Answer {
    Compiled(Box<Compiled>),
    Text(String),
}
