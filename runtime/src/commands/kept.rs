//! Defers the freeing of memory that a command buffer uses.
//!
//! A view does not know its buffer, so a recording notes addresses. An allocation that is dropped while it holds such an
//! address is adopted here, and freed with the last command buffer that uses it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;

use crate::error::lock;
use crate::memory::Allocation;

struct Table {
    /// How many recordings use each address.
    uses: BTreeMap<u64, usize>,
    adopted: Vec<Allocation>,
}

static TABLE: Mutex<Table> = Mutex::new(Table { uses: BTreeMap::new(), adopted: Vec::new() });

fn is_used(uses: &BTreeMap<u64, usize>, allocation: &Allocation) -> bool {
    uses.range(allocation.address()..).next().is_some_and(|(&address, _)| allocation.contains(address))
}

/// Takes the memory out of `allocation` if a command buffer uses it.
pub(crate) fn adopt_if_recorded(allocation: &mut Allocation) {
    let mut table = lock(&TABLE);
    if is_used(&table.uses, allocation) {
        table.adopted.push(allocation.take());
    }
}

/// Keeps the allocations that hold these addresses.
#[derive(Default)]
pub(super) struct KeptMemory(BTreeSet<u64>);

impl KeptMemory {
    pub fn keep(&mut self, address: u64) {
        if self.0.insert(address) {
            *lock(&TABLE).uses.entry(address).or_default() += 1;
        }
    }
}

impl Drop for KeptMemory {
    fn drop(&mut self) {
        let mut table = lock(&TABLE);
        let Table { uses, adopted } = &mut *table;
        for address in &self.0 {
            match uses.get_mut(address) {
                Some(count) if *count > 1 => *count -= 1,
                _ => drop(uses.remove(address)),
            }
        }
        let unused: Vec<Allocation> = adopted.extract_if(.., |allocation| !is_used(uses, allocation)).collect();
        // Freeing takes the lock again.
        drop(table);
        drop(unused);
    }
}
