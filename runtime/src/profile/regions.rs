//! The host's side of regions: lending buffers to launches, and reading the marks that [`mosaic_abi::regions`] describes.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use mosaic_abi::artifact::KernelInfo;
use mosaic_abi::regions::{CYCLE_BITS, Header, Params};

use super::{ProfileOptions, RegionSpan};
use crate::backend::{Handle, Rows, Space};
use crate::memory::{Allocation, byte_size};
use crate::{Grid, Result, Stream};

const HEADER_WORDS: usize = size_of::<Header>() / 8;
/// `%globaltimer` moves in steps of up to a microsecond, so only a longer time tells the clock rate.
const SHORTEST_CALIBRATION: u64 = 10_000;

/// A launch that has recorded into a buffer.
pub(super) struct Recorded {
    pub params: Params,
    buffer: Arc<Allocation>,
    bytes: usize,
    warps_per_block: usize,
    /// Each region's name, and whether it is per warpgroup.
    regions: Vec<(Arc<str>, bool)>,
}

#[derive(Default)]
pub(super) struct RegionBuffers {
    /// The last launches of each kernel on each stream, oldest first. Only launches of one stream can take turns in a
    /// buffer.
    pub launches: HashMap<(u64, usize, usize), VecDeque<Recorded>>,
    pub warnings: BTreeSet<String>,
}

impl RegionBuffers {
    /// A launch that gets no buffer runs all the same, and a warning says why.
    pub fn lend(
        &mut self,
        stream: &Stream,
        kernel: &KernelInfo,
        grid: &Grid,
        options: &ProfileOptions,
    ) -> Option<(Params, Arc<Allocation>)> {
        if options.region_blocks == 0 || options.region_launches == 0 {
            return None;
        }
        // A graph would keep the address after the profiler has freed the buffer.
        let why = match stream.is_capturing() {
            Ok(true) => "it was recorded into a graph; launch it directly".to_owned(),
            _ => match self.next_buffer(stream, kernel, grid, options) {
                Ok(lent) => return Some(lent),
                Err(error) => format!("{}; lower the region blocks or the region capacity", error.message()),
            },
        };
        self.warnings.insert(format!("a launch of `{}` has no regions: {why}", kernel.name));
        None
    }

    fn next_buffer(
        &mut self,
        stream: &Stream,
        kernel: &KernelInfo,
        grid: &Grid,
        options: &ProfileOptions,
    ) -> Result<(Params, Arc<Allocation>)> {
        // A buffer may hold anything at first, the marks of another process too.
        static STAMPS: LazyLock<AtomicU64> = LazyLock::new(|| (RandomState::new().hash_one(0) >> 2 | 1).into());
        let (blocks, warps_per_block) =
            (grid.blocks.count().min(options.region_blocks), grid.threads.count().div_ceil(32));
        let capacity = 2 * options.region_capacity.min(u32::MAX as usize / 2);
        let bytes = byte_size(&[blocks, warps_per_block, HEADER_WORDS + capacity], 8)?;

        let launches = self.launches.entry((kernel.key, stream.device().identity(), stream.handle().0)).or_default();
        let oldest = (launches.len() >= options.region_launches).then(|| launches.pop_front()).flatten();
        let buffer =
            match oldest.map(|oldest| oldest.buffer).filter(|it| it.contains(it.address() + bytes.max(1) as u64 - 1)) {
                Some(buffer) => buffer,
                None => Arc::new(Allocation::new(stream.device(), Space::Device, bytes)?),
            };
        let stamp = STAMPS.fetch_add(1, Relaxed);
        let params = Params { buffer: buffer.address(), blocks: blocks as u64, capacity: capacity as u64, stamp };
        let regions = kernel.regions.iter().map(|region| (region.name.as_str().into(), region.per_warpgroup)).collect();
        launches.push_back(Recorded { params, buffer: buffer.clone(), bytes, warps_per_block, regions });
        Ok((params, buffer))
    }
}

/// What one warp has left in the buffer.
struct Warp {
    index: usize,
    header: Header,
    marks: Vec<u64>,
}

/// The regions of one launch.
#[derive(Default)]
pub(super) struct Decoded {
    pub spans: Vec<RegionSpan>,
    pub dropped: u64,
    /// The most passes that one warp made.
    pub longest: u64,
}

impl Recorded {
    /// Fetches the headers, and then only the marks that were made.
    fn download(&self) -> Result<Vec<Warp>> {
        let (backend, capacity) = (self.buffer.device().backend(), self.params.capacity as usize);
        let pitch = 8 * (HEADER_WORDS + capacity);
        let fetch = |to: u64, offset: usize, width: usize, count: usize| {
            let (to, from) =
                (Rows { address: to, pitch: width }, Rows { address: self.params.buffer + offset as u64, pitch });
            // SAFETY: the callers have room for the rows, and this waits for the copy.
            unsafe { backend.copy(Handle(0), to, from, width, count) }.and(backend.synchronize(Handle(0)))
        };
        self.buffer.device().synchronize()?;
        let mut headers = vec![Header::default(); self.bytes / pitch];
        if !headers.is_empty() {
            fetch(headers.as_mut_ptr() as u64, 0, size_of::<Header>(), headers.len())?;
        }
        // A warp that failed a check, or whose launch was refused, has left no stamp.
        let stamped = headers.into_iter().enumerate().filter(|(_, header)| header.stamp == self.params.stamp);
        let read = |(index, header): (usize, Header)| {
            let mut marks = vec![0u64; capacity.min(header.marks as usize)];
            if !marks.is_empty() {
                fetch(marks.as_mut_ptr() as u64, index * pitch + size_of::<Header>(), 8 * marks.len(), 1)?;
            }
            Ok(Warp { index, header, marks })
        };
        stamped.map(read).collect()
    }

    /// `timing` is the kernel's start and the card's highest clock rate in kilohertz. The simulator has neither.
    pub fn decode(&self, timing: Option<(Duration, usize)>) -> Result<Decoded> {
        let warps = self.download()?;
        let clock = timing.map(|(start, kilohertz)| Clock::new(&warps, start, kilohertz));
        let mut decoded = Decoded::default();
        for warp in &warps {
            let (passes, lost) = pair(warp);
            decoded.dropped += lost;
            decoded.longest = decoded.longest.max(passes.len() as u64 + lost);
            for (region, [begin, end]) in passes {
                let Some((name, per_warpgroup)) = self.regions.get(region).cloned() else { continue };
                let [start, finish] =
                    [begin, end].map(|at| clock.as_ref().map_or(Duration::ZERO, |it| it.time(warp, at)));
                decoded.spans.push(RegionSpan {
                    name,
                    block: warp.index / self.warps_per_block,
                    warp: warp.index % self.warps_per_block,
                    per_warpgroup,
                    multiprocessor: warp.header.multiprocessor as usize,
                    start,
                    duration: finish.saturating_sub(start),
                    cycles: if clock.is_some() { end.saturating_sub(begin) } else { 0 },
                });
            }
        }
        Ok(decoded)
    }
}

/// Each region with the cycles from the warp's start to its begin and its end, in order, and how many were lost.
///
/// A region that is not ended lasts until it begins again, or until the warp ends. An end with no begin is passed over.
fn pair(Warp { header, marks, .. }: &Warp) -> (Vec<(usize, [u64; 2])>, u64) {
    let (mut passes, mut open) = (Vec::<(usize, [u64; 2])>::new(), HashMap::<usize, usize>::new());
    let last = header.end_cycles.wrapping_sub(header.start_cycles);
    for &mark in marks {
        let (tag, time) = ((mark >> CYCLE_BITS) as usize, mark.wrapping_sub(header.start_cycles) % (1 << CYCLE_BITS));
        if let Some(index) = open.remove(&(tag / 2)) {
            passes[index].1[1] = time;
        }
        if tag % 2 == 0 {
            open.insert(tag / 2, passes.len());
            passes.push((tag / 2, [time, last]));
        }
    }
    let unrecorded = header.marks - marks.len() as u64;
    if unrecorded == 0 {
        return (passes, 0);
    }
    let whole = passes.into_iter().enumerate().filter(|(index, (region, _))| open.get(region) != Some(index));
    (whole.map(|(_, pass)| pass).collect(), (unrecorded + open.len() as u64).div_ceil(2))
}

/// Turns cycles into times. Each multiprocessor counts its own cycles, so one reading of the global timer places all
/// its warps, which stay exact against each other. The first warp of all is taken to start with the kernel.
struct Clock {
    start: Duration,
    cycles_per_nanosecond: f64,
    /// For each multiprocessor, a reading of its cycles, and the nanoseconds since the first warp started.
    anchors: HashMap<u64, (u64, u64)>,
}

impl Clock {
    fn new(warps: &[Warp], start: Duration, kilohertz: usize) -> Self {
        let headers = || warps.iter().map(|warp| &warp.header);
        let lifetime = |it: &&Header| it.end_nanoseconds.saturating_sub(it.start_nanoseconds);
        let cycles_per_nanosecond = match headers().max_by_key(lifetime) {
            Some(it) if lifetime(&it) >= SHORTEST_CALIBRATION => {
                it.end_cycles.saturating_sub(it.start_cycles) as f64 / lifetime(&it) as f64
            }
            _ => kilohertz as f64 / 1e6,
        };
        let first = headers().map(|header| header.start_nanoseconds).min().unwrap_or(0);
        let mut anchors = HashMap::new();
        for header in headers() {
            let reading = (header.start_cycles, header.start_nanoseconds - first);
            let anchor = anchors.entry(header.multiprocessor).or_insert(reading);
            *anchor = reading.min(*anchor);
        }
        Self { start, cycles_per_nanosecond, anchors }
    }

    fn time(&self, warp: &Warp, cycles: u64) -> Duration {
        let (anchor, nanoseconds) = self.anchors[&warp.header.multiprocessor];
        let since = (warp.header.start_cycles - anchor).saturating_add(cycles) as f64 / self.cycles_per_nanosecond;
        self.start + Duration::from_nanos(nanoseconds) + Duration::from_nanos(since as u64)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The clock's low bits wrap round after the second mark.
    const START: u64 = (5 << CYCLE_BITS) - 25;

    fn warp(tags: &[u64], made: u64) -> Warp {
        let marks = tags.iter().zip(1..).map(|(tag, at)| tag << CYCLE_BITS | (START + 10 * at) % (1 << CYCLE_BITS));
        let header = Header { start_cycles: START, end_cycles: START + 100, marks: made, ..Header::default() };
        Warp { index: 0, header, marks: marks.collect() }
    }

    #[test]
    fn marks_pair_up_however_they_come() {
        assert_eq!(pair(&warp(&[0, 2, 3, 1], 4)), (vec![(0, [10, 40]), (1, [20, 30])], 0));
        assert_eq!(pair(&warp(&[0, 2, 1, 3], 4)), (vec![(0, [10, 30]), (1, [20, 40])], 0));
        assert_eq!(pair(&warp(&[1, 0, 0], 3)), (vec![(0, [20, 30]), (0, [30, 100])], 0));
    }

    #[test]
    fn what_was_open_when_the_buffer_filled_is_lost_too() {
        assert_eq!(pair(&warp(&[0, 2, 3, 2], 10)), (vec![(1, [20, 30])], 4));
    }

    #[test]
    fn the_global_timer_places_each_multiprocessor() {
        let warp = |multiprocessor, start_nanoseconds: u64, start_cycles: u64| {
            let (end_nanoseconds, end_cycles) = (start_nanoseconds + 20_000, start_cycles + 30_000);
            let header = Header {
                multiprocessor,
                start_nanoseconds,
                start_cycles,
                end_nanoseconds,
                end_cycles,
                ..<_>::default()
            };
            Warp { index: 0, header, marks: Vec::new() }
        };
        let warps = [warp(0, 7000, 900), warp(0, 7000, 930), warp(1, 7500, 5)];
        let clock = Clock::new(&warps, Duration::from_nanos(100), 2_000_000);
        assert_eq!(warps.each_ref().map(|warp| clock.time(warp, 300).as_nanos()), [300, 320, 800]);
    }
}
