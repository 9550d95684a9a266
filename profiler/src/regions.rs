//! The host's side of regions: lending buffers to launches, and reading the passes that [`mosaic_abi::regions`] describes.

use std::collections::{BTreeSet, HashMap, VecDeque};
use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use mosaic_abi::artifact::KernelInfo;
use mosaic_abi::regions::{Header, Params, Pass};
use mosaic_runtime::hooks::RawBuffer;
use mosaic_runtime::{Grid, Result, Stream};

use super::{ProfileOptions, RegionSpan};

/// How many passes would fit in a header.
const HEADER: usize = size_of::<Header>() / size_of::<Pass>();
/// `%globaltimer` moves in steps of up to a microsecond, so only a longer time tells the clock rate.
const SHORTEST_CALIBRATION: u64 = 10_000;

/// A launch that has recorded into a buffer.
pub(crate) struct Recorded {
    pub params: Params,
    buffer: Arc<RawBuffer>,
    bytes: usize,
    warps_per_block: usize,
    /// Each region's name, and whether it is per warpgroup.
    regions: Vec<(Arc<str>, bool)>,
}

#[derive(Default)]
pub(crate) struct RegionBuffers {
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
    ) -> Option<(Params, Arc<RawBuffer>)> {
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
    ) -> Result<(Params, Arc<RawBuffer>)> {
        // A buffer may hold anything at first, the passes of another process too.
        static STAMPS: LazyLock<AtomicU64> = LazyLock::new(|| (RandomState::new().hash_one(0) >> 2 | 1).into());
        let (blocks, warps_per_block) =
            (grid.blocks.count().min(options.region_blocks), grid.threads.count().div_ceil(32));
        let capacity = options.region_capacity.min(u32::MAX as usize);
        let bytes = RawBuffer::size_for(&[blocks, warps_per_block, HEADER + capacity], size_of::<Pass>())?;

        let launches = self.launches.entry((kernel.key, stream.device().identity(), stream.handle().0)).or_default();
        let oldest = (launches.len() >= options.region_launches).then(|| launches.pop_front()).flatten();
        let buffer = match oldest.map(|oldest| oldest.buffer).filter(|it| it.holds(bytes)) {
            Some(buffer) => buffer,
            None => Arc::new(RawBuffer::new(stream.device(), bytes)?),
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
    passes: Vec<Pass>,
}

/// The regions of one launch.
#[derive(Default)]
pub(crate) struct Decoded {
    pub spans: Vec<RegionSpan>,
    pub dropped: u64,
    /// The most passes that one warp made.
    pub longest: u64,
}

impl Recorded {
    /// Fetches the headers, and then only the passes that were made.
    fn download(&self) -> Result<Vec<Warp>> {
        let capacity = self.params.capacity as usize;
        let pitch = size_of::<Pass>() * (HEADER + capacity);
        // SAFETY: the callers ask for rows of the buffer, and have room for them.
        let fetch = |to, offset, width, count| unsafe { self.buffer.read(to, offset, pitch, width, count) };
        self.buffer.device().wait_for_all()?;
        let mut headers = vec![Header::default(); self.bytes / pitch];
        if !headers.is_empty() {
            fetch(headers.as_mut_ptr().cast(), 0, size_of::<Header>(), headers.len())?;
        }
        // A warp that failed a check, or whose launch was refused, has left no stamp.
        let stamped = headers.into_iter().enumerate().filter(|(_, header)| header.stamp == self.params.stamp);
        let read = |(index, header): (usize, Header)| {
            let mut passes = vec![Pass::default(); capacity.min(header.passes as usize)];
            if !passes.is_empty() {
                fetch(passes.as_mut_ptr().cast(), index * pitch + size_of::<Header>(), size_of_val(&passes[..]), 1)?;
            }
            Ok(Warp { index, header, passes })
        };
        stamped.map(read).collect()
    }

    /// `timing` is the kernel's start and the GPU's highest clock rate in kilohertz. The simulator has neither.
    pub fn decode(&self, timing: Option<(Duration, usize)>) -> Result<Decoded> {
        let warps = self.download()?;
        let clock = timing.map(|(start, kilohertz)| Clock::new(&warps, start, kilohertz));
        let mut decoded = Decoded::default();
        for warp in &warps {
            decoded.dropped += warp.header.passes - warp.passes.len() as u64;
            decoded.longest = decoded.longest.max(warp.header.passes);
            for (region, [begin, end]) in if clock.is_some() { unwind(warp) } else { untimed(warp) } {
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
                    cycles: end - begin,
                });
            }
        }
        Ok(decoded)
    }
}

/// Each pass's region, and the cycles from the warp's start to its begin and its end. Each comes before those that it
/// encloses. The clock's low half tells them, as long as no pass, and no time between two ends, takes 2³¹ cycles.
fn unwind(Warp { header, passes, .. }: &Warp) -> Vec<(usize, [u64; 2])> {
    /// Lanes that have parted read the clock at different times.
    const SLACK: u64 = 1 << 16;
    let (lifetime, mut reached) = (header.end_cycles.wrapping_sub(header.start_cycles), 0u64);
    let place = |pass: &Pass| {
        // Another lane may have timed the pass before, so the step can go back.
        let step = pass.end.wrapping_sub(header.start_cycles.wrapping_add(reached) as u32) as i32;
        // What lies outside the warp's life was left by an earlier launch, where a lane has failed a check.
        let end = reached.checked_add_signed(step.into()).filter(|end| end.saturating_sub(SLACK) <= lifetime)?;
        reached = reached.max(end);
        Some((pass.region as usize, [end.checked_sub(pass.end.wrapping_sub(pass.begin).into())?, end]))
    };
    let mut placed: Vec<_> = passes.iter().filter_map(place).collect();
    placed.reverse();
    placed.sort_by_key(|&(_, [begin, _])| begin);
    placed
}

/// The same from the simulator, whose clock means nothing.
fn untimed(warp: &Warp) -> Vec<(usize, [u64; 2])> {
    let mut passes: Vec<_> = warp.passes.iter().map(|pass| (pass.region as usize, [0; 2])).collect();
    passes.sort_unstable();
    passes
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

    /// The clock's low half wraps round after 25 cycles.
    const START: u64 = (5 << 32) - 25;

    fn unwound(lifetime: u64, passes: &[[u64; 2]]) -> Vec<(usize, [u64; 2])> {
        let low = |cycles: u64| (START + cycles) as u32;
        let passes =
            passes.iter().zip(0..).map(|(&[begin, end], region)| Pass { begin: low(begin), end: low(end), region });
        let header = Header { start_cycles: START, end_cycles: START + lifetime, ..Header::default() };
        unwind(&Warp { index: 0, header, passes: passes.collect() })
    }

    #[test]
    fn passes_are_put_in_the_order_in_which_they_begin() {
        assert_eq!(unwound(100, &[[20, 30], [10, 15], [10, 40]]), [(2, [10, 40]), (1, [10, 15]), (0, [20, 30])]);
    }

    #[test]
    fn a_warp_may_live_longer_than_the_clocks_low_half_counts() {
        let passes = [1, 2, 3, 4, 5].map(|at| [at * 2_000_000_000 - 7, at * 2_000_000_000]);
        assert_eq!(unwound(13_000_000_000, &passes), passes.into_iter().enumerate().collect::<Vec<_>>());
    }

    #[test]
    fn a_pass_from_outside_the_warps_life_is_left_out() {
        assert_eq!(unwound(100, &[[10, 20], [500_000, 600_000], [30, 40]]), [(0, [10, 20]), (2, [30, 40])]);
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
            Warp { index: 0, header, passes: Vec::new() }
        };
        let warps = [warp(0, 7000, 900), warp(0, 7000, 930), warp(1, 7500, 5)];
        let clock = Clock::new(&warps, Duration::from_nanos(100), 2_000_000);
        assert_eq!(warps.each_ref().map(|warp| clock.time(warp, 300).as_nanos()), [300, 320, 800]);
    }
}
