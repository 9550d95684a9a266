use std::array::from_fn;

use mosaic::dsl::MemoryOrder::Relaxed;
use mosaic::dsl::MemoryScope::{Block, Device};
use mosaic::prelude::*;

type Keys = Tensor<u32, 1, UnitStride>;
/// For each pass, 256 words for the start of the keys, and then 256 for each tile.
type States = Tensor<u32, 2, UnitStride>;

// A block's state is zero, then its own sum marked `PARTIAL`, and then the sum up to its end marked `COMPLETE`. The mark and
// the sum are one word, so relaxed accesses will do. A block waits only for those before it, which have started.
const PARTIAL: u32 = 1 << 30;
const COMPLETE: u32 = 1 << 31;

/// The inclusive sums of `x`, `n` in each warp. `states` has a zero for each block. `ahead` is the distance of a prefetch.
#[kernel(threads = warps * warp::SIZE, resident = 2048 / (n / 32 + 32) / warps)]
pub fn scan(#[comptime] [n, warps, ahead]: [usize; 3], x: &Keys, y: &mut Keys, states: &mut Tensor<u64>) {
    let (block, lane, mut carry) = (block::index(), warp::lane(), Shared::<u32>::new([1]));
    let start = (block * warps + warp::index()) * n;
    let values = x.load_tile_or(warp::tile([1, n]), start, 0);
    x.prefetch(Scope::Warp, start + ahead, n);
    let totals = cluster::gather(values.row_sum());
    if warp::index() == 0 {
        let (own, total) = (states.atomic(block, Device), totals.row_sum().to_scalar());
        own.store((PARTIAL as u64) << 32 | total as u64, Relaxed);
        let (mut end, mut sum, mut complete) = (block, 0, 0);
        while complete == 0 {
            let mut state = if lane < end { 0 } else { (COMPLETE as u64) << 32 };
            while state == 0 {
                state = states.atomic(end - 1 - lane, Device).load(Relaxed);
            }
            (end, complete) = (end - 32, warp::ballot(state >> 63 == 1));
            sum += warp::sum(if lane as u32 <= complete.trailing_zeros() { state as u32 } else { 0 });
        }
        own.store((COMPLETE as u64) << 32 | (sum + total) as u64, Relaxed);
        carry[0] = sum;
    }
    let before = (Tile::iota(totals.shape(), 1) < warp::index()).select(totals, 0).row_sum();
    block::sync();
    y.store_tile(start, values.scan(Reduction::Add) + (before + carry[0]));
}

/// A warp's `N` rows of 32 keys. Those past the end are the greatest key, so they sort last.
#[device]
fn load_rows<const N: usize>(keys: &Keys, start: usize) -> [u32; N] {
    let at: [_; N] = from_fn(|row| start + warp::lane() + 32 * row);
    // SAFETY: each index has been compared with the length.
    let load = |at| unsafe { keys.load_unchecked(at) };
    if start + 32 * N <= keys.len() { at.map(load) } else { at.map(|at| if at < keys.len() { load(at) } else { !0 }) }
}

/// Adds to `counts` how often each byte of a key has each value. Each lane counts in a bank of its own.
#[kernel(threads = 1024)]
pub fn histogram(keys: &Keys, counts: &mut Keys) {
    let (thread, lane, mut own) = (thread::index(), warp::lane(), Shared::<u32, 2>::new([1024, 32]));
    own.store_tile((0, 0), Tile::zeros([1024, 32]));
    block::sync();
    for start in ((block::index() * 32 + warp::index()) * 512..keys.len()).step_by(grid::threads() * 16) {
        for key in load_rows::<16>(keys, start) {
            (0..4).for_each(|byte| _ = own.atomic_add((256 * byte + (key >> (8 * byte) & 255), lane), 1));
        }
    }
    block::sync();
    counts.atomic_add(thread, (0..32).fold(val(0), |sum, bank| sum + own[(thread, lane ^ bank)]));
}

/// Block `pass` writes where the keys with each digit start.
#[kernel(threads = 32)]
pub fn digit_starts(counts: &Keys, states: &mut States) {
    let counts = counts.load_tile([1, 256], 256 * block::index());
    states.store_tile((block::index(), 0), (counts.scan(Reduction::Add) - counts) | COMPLETE);
}

/// Where this tile's keys with `digit` start. It reads eight earlier tiles' states at a time.
#[device]
unsafe fn look_back(states: &mut States, pass: usize, digit: usize) -> u32 {
    let (mut tile, mut sum) = (block::index() as i32, 0);
    while tile >= 0 {
        let at: [_; 8] = from_fn(|back| (pass, (tile - back as i32).max(0) as usize * 256 + digit));
        let mut goes_on = true;
        // SAFETY: the caller's promise that `states` has a row for each tile.
        for state in at.map(|at| unsafe { states.atomic_unchecked(at, Device).load(Relaxed) }) {
            sum += goes_on.select(state % PARTIAL, 0);
            tile = (goes_on & (state >= COMPLETE)).select(-1, tile);
            goes_on &= state as i32 > 0;
            tile -= goes_on as i32;
        }
    }
    sum
}

/// Sorts by byte `pass`, with `N` keys in each thread, a multiple of 8. The first 256 threads each see to a digit.
///
/// # Safety
/// `pass` is under 4. `from` has under 2³⁰ keys, sorted by their lower bytes, and `to` is as long. The grid just covers them,
/// and `states` is zero but for what `digit_starts` has made of their histogram.
#[kernel(threads = threads, resident = resident)]
pub unsafe fn onesweep<const N: usize>(
    #[comptime] [threads, resident]: [usize; 2],
    (from, to, states, pass): (&Keys, &mut Keys, &mut States, usize),
) {
    let (thread, warp, lane, first) = (thread::index(), warp::index(), warp::lane(), block::index() * threads * N);
    comptime!(assert!(N % 8 == 0 && threads >= 256));
    let (mut counts, mut sorted) = (Shared::<u32>::new([threads / 32 * 256]), Shared::<u32>::new([threads * N]));
    let (mut offsets, start, shift) = (Shared::<u32>::new([256]), first + warp * 32 * N, 8 * pass as u32);
    let (keys, cell) = (load_rows::<N>(from, start), |digit: u32| digit & 255 | 256 * warp as u32);
    from.prefetch(Scope::Warp, start + (1 << 20), 32 * N);
    // SAFETY: a digit is under 256, the places in a tile are a permutation, and so are those in `to` by the caller's promise.
    unsafe {
        (0..8).for_each(|part| counts.store_unchecked(256 * warp + 32 * part + lane, 0));
        warp::sync();
        _ = keys.map(|key| counts.atomic_unchecked(cell(key >> shift), Block).fetch_add(1, Relaxed));
        block::sync();
        let (own, mut total) = ((pass, (block::index() + 1) * 256 + thread), 0);
        if thread < 256 {
            total = (0..threads / 32).fold(val(0), |sum, warp| sum + counts.load_unchecked(256 * warp + thread));
            states.atomic_unchecked(own, Device).store(total | PARTIAL, Relaxed);
        }
        let upto = (0..5).fold(total, |sum, bit| sum + (lane >= 1 << bit).select(warp::shuffle_up(sum, 1 << bit), 0));
        offsets.store_unchecked(warp, warp::shuffle(upto, 31));
        block::sync();
        let before = upto - total + warp::sum(if lane < warp { offsets.load_unchecked(lane) } else { 0 });
        if thread < 256 {
            let own = Vec::from_iter((0..threads / 32).map(|warp| counts.load_unchecked(256 * warp + thread)));
            for warp in 0..threads / 32 {
                counts.store_unchecked(256 * warp + thread, own.iter().take(warp).fold(before, |sum, &it| sum + it));
            }
        }
        block::sync();
        // Keys that agree in their lower bytes need not keep their order. Each arm shuffles the shift, so that it works the
        // digits out again and they take no registers until then.
        if start + 32 * N <= from.len() && warp::all((keys[0] ^ keys[N - 1]) & ((1 << shift) - 1) == 0) {
            let shift = warp::shuffle(shift, 1);
            for &keys in keys.as_chunks::<8>().0 {
                let places = keys.map(|key| counts.atomic_unchecked(cell(key >> shift), Block).fetch_add(1, Relaxed));
                (0..8).for_each(|row| sorted.store_unchecked(places[row], keys[row]));
            }
        } else {
            let shift = warp::shuffle(shift, 2);
            for key in keys {
                let bits = (0..8).map(|bit| (key & val(1 << bit) << shift).ne(0));
                let peers = bits.fold(val(!0), |peers, bit| peers & (warp::ballot(bit) ^ bit.select(0, !0)));
                let place = counts.load_unchecked(cell(key >> shift)) + (peers & ((1 << lane) - 1)).count_ones();
                sorted.store_unchecked(place, key);
                warp::sync();
                if peers >> lane == 1 {
                    counts.store_unchecked(cell(key >> shift), place + 1);
                }
                warp::sync();
            }
        }
        if thread < 256 {
            let place = look_back(states, pass, thread);
            states.atomic_unchecked(own, Device).store((place + total) | COMPLETE, Relaxed);
            offsets.store_unchecked(thread, place - before);
        }
        block::sync();
        let mut write = |at: usize| {
            let key = sorted.load_unchecked(at);
            to.store_unchecked(offsets.load_unchecked(key >> shift & 255) + at as u32, key);
        };
        if first + threads * N <= from.len() {
            (0..N).for_each(|row| write(thread + row * threads));
        } else {
            for at in (thread..from.len() - first).step_by(threads) {
                write(at);
            }
        }
    }
}
