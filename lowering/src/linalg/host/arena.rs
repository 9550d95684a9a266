//! Lays out temporaries in one allocation. Those that never live together share their bytes.

use std::collections::BTreeSet;

/// Enough for any vector load, and for a tensor map's base address.
const ALIGNMENT: i64 = 256;

/// The positions of the kernel that writes a temporary and of the last that reads it, and its size.
pub(super) struct Life {
    pub first: usize,
    pub last: usize,
    pub bytes: i64,
}

/// The offset of each, and the size of it all. They come in the order in which they are written.
pub(super) fn lay_out(lives: &[Life]) -> (Vec<i64>, i64) {
    let (mut sizes, mut slots) = (Vec::new(), Vec::new());
    // Slots, by their sizes and by their last readers.
    let (mut free, mut busy) = (BTreeSet::<(i64, usize)>::new(), BTreeSet::<(usize, usize)>::new());
    for life in lives {
        let later = busy.split_off(&(life.first, 0));
        free.extend(std::mem::replace(&mut busy, later).into_iter().map(|(_, slot)| (sizes[slot], slot)));
        let bytes = (life.bytes + ALIGNMENT - 1) / ALIGNMENT * ALIGNMENT;
        let (size, slot) = free.range((bytes, 0)..).next().or(free.last()).copied().unwrap_or((0, sizes.len()));
        free.remove(&(size, slot));
        sizes.resize(sizes.len().max(slot + 1), 0);
        sizes[slot] = size.max(bytes);
        busy.insert((life.last, slot));
        slots.push(slot);
    }
    let starts: Vec<i64> = sizes.iter().scan(0, |end, size| Some(std::mem::replace(end, *end + size))).collect();
    (slots.into_iter().map(|slot| starts[slot]).collect(), sizes.iter().sum())
}
