//! The places in a program that can fail. Code names each by its number, which counts on from one batch to the next.

use std::sync::{Arc, OnceLock};

use mosaic_abi::artifact::Site;

/// Those of one batch, or of the whole program.
#[derive(Default)]
pub(crate) struct Sites {
    list: Vec<Site>,
    /// How many each batch has, once it has ended, and the position of this one.
    counts: Arc<[OnceLock<usize>]>,
    position: usize,
}

impl From<Vec<Site>> for Sites {
    fn from(list: Vec<Site>) -> Self {
        Self { list, counts: Arc::default(), position: 0 }
    }
}

impl Sites {
    /// For this many batches, which must start in this order.
    pub fn in_sequence(batches: usize) -> impl Iterator<Item = Self> {
        let counts: Arc<[_]> = (0..batches).map(|_| OnceLock::new()).collect();
        (0..batches).map(move |position| Self { list: Vec::new(), counts: counts.clone(), position })
    }

    /// Gives its number, and so waits for the batches before this one to end.
    pub fn add(&mut self, site: Site) -> usize {
        self.list.push(site);
        self.counts[..self.position].iter().map(OnceLock::wait).sum::<usize>() + self.list.len() - 1
    }

    pub fn into_list(mut self) -> Vec<Site> {
        self.end();
        std::mem::take(&mut self.list)
    }

    fn end(&self) {
        self.counts.get(self.position).into_iter().for_each(|count| _ = count.set(self.list.len()));
    }
}

impl Drop for Sites {
    /// A batch that fails keeps no other waiting.
    fn drop(&mut self) {
        self.end();
    }
}
