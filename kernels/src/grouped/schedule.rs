//! Which tiles each block takes. A small kernel first reads the groups' sizes, and lists their rows of tiles.

use mosaic::operator::{Plan, Result};
use mosaic::prelude::*;
use mosaic::runtime::{AsViewMut, View};

use super::config::{Cluster, Config, height_for};
use crate::split_k::own_steps;

/// A group's rows of tiles are walked in bands of so many, column by column, so that the tiles of one time share the L2 cache.
const BAND: u32 = 16;

/// An entry for each row of tiles: its group, and its band's first entry, first row and end. The last holds their number.
/// The rows after the last group count as one more, which has no weights.
pub(super) type Table = Tensor<u32, 2, Aligned>;

/// A warp for each group.
#[kernel(threads = warp::SIZE)]
fn list_tiles<I: Int>(sizes: &Tensor<I, 1>, [rows, height]: [u32; 2], table: &mut Table, starts: &mut Tensor<u32, 1>) {
    let (group, height) = (block::index(), height.max(1));
    grid::wait_for_previous();
    grid::start_next();
    let (mut before, mut entries) = (0u64, 0u32);
    for earlier in (warp::lane()..group).step_by(warp::SIZE) {
        let size = (sizes[earlier] as i64).max(0).min(rows as i64) as u32;
        (before, entries) = (before + size as u64, entries + size.div_ceil(height));
    }
    let (before, first) = (warp::sum(before), warp::sum(entries));
    // Otherwise an earlier group has failed its check.
    if before <= rows as u64 {
        let (start, left) = (before as u32, rows as i64 - before as i64);
        let size = if group < sizes.len() { sizes[group] as i64 } else { left };
        assert!((size >= 0) & (size <= left), "group {} has the size {}, and {} rows are left", group, size, left);
        let (end, count) = (start + size as u32, (size as u32).div_ceil(height));
        for own in (warp::lane() as u32..count).step_by(warp::SIZE) {
            let band = own / BAND * BAND;
            let row = start + band * height;
            table.store_vector((first + own, 0), [group as u32, first + band, row, end.min(row + BAND * height)]);
        }
        if warp::lane() == 0 {
            starts[group] = start;
            if group == sizes.len() {
                let last = table.dim(0) - 1;
                table[(last, 0)] = first + count;
            }
        }
    }
}

/// Groups of adjacent rows, as the kernels take them.
#[derive(Clone, Copy)]
pub(crate) struct Groups<'a> {
    pub(super) table: View<'a, u32, 2>,
    /// Each group's first row, and then the end of the last.
    pub(super) starts: View<'a, u32>,
    pub(super) height: usize,
}

impl<'a> Groups<'a> {
    /// Lists them for any number of products. A size that is negative, or that passes the last of `rows`, fails a check.
    pub fn list<I: Int>(plan: &'a Plan<'_>, sizes: View<'_, I>, rows: usize, is_fp8: bool) -> Result<Self> {
        let (count, height) = (sizes.len(), height_for(plan.features(), rows, sizes.len(), is_fp8));
        let (mut table, mut starts) = (plan.scratch([rows / height + count + 2, 4])?, plan.scratch([count + 1])?);
        let args = (sizes, [rows as u32, height as u32], table.as_view_mut(), starts.as_view_mut());
        plan.launch(|()| list_tiles::<I>(), (), plan.early(Grid::new(count + 1, warp::SIZE)), args)?;
        Ok(Self { table: table.into_shared(), starts: starts.into_shared(), height })
    }

    pub(super) fn count(&self) -> usize {
        self.starts.len() - 1
    }
}

/// An element of what [`list_tiles`] has written, or the nearest one. With a check, a kernel whose loops depend on it would have
/// to look out for a failure at every barrier.
pub(super) fn read<const N: usize, L: Layout>(listed: &Tensor<u32, N, L>, at: [Val<usize>; N]) -> Val<u32> {
    let inside: [_; N] = std::array::from_fn(|axis| at[axis].min(listed.dim(axis) - 1));
    // SAFETY: neither tensor of a `Groups` is empty.
    unsafe { listed.load_unchecked(inside) }
}

/// A block's work on one tile.
#[device]
#[derive(Clone, Copy)]
pub(super) struct Job {
    pub group: u32,
    pub row: usize,
    pub column: usize,
    /// No row from here on is the tile's to store.
    pub end: usize,
    /// Its first step along K, and the end of its steps.
    pub steps: [u32; 2],
}

#[derive(Clone, Copy)]
pub(super) struct Schedule<'a> {
    config: Config,
    table: &'a Table,
    /// The result's rows and columns, the number of groups, and the steps along all of K.
    sizes: [Val<usize>; 4],
}

#[device]
impl<'a> Schedule<'a> {
    pub fn new(#[comptime] config: Config, table: &'a Table, sizes: [usize; 4]) -> Self {
        Self { config, table, sizes }
    }

    fn dense(self) -> Scheduler {
        Scheduler::new([self.sizes[0], self.sizes[1]], self.config.tile)
    }

    /// This block's cluster, how many clusters there are, and how many of their tiles lie side by side.
    fn clusters(self) -> [u32; 3] {
        let blocks = self.config.cluster.tiles();
        let across = self.sizes[1].div_ceil(self.config.span() * blocks);
        [block::index() / blocks, grid::blocks() / blocks, across].map(|count| count as u32)
    }

    /// How many tiles this block gets.
    pub fn rounds(self) -> u32 {
        if self.config.cluster.is_split() {
            val(1)
        } else if self.config.variant.is_grouped {
            let ([own, all, across], last) = (self.clusters(), self.table.dim(0) - 1);
            (read(self.table, [last, val(0)]).min(last as u32) * across).saturating_sub(own).div_ceil(all.max(1))
        } else {
            self.dense().rounds()
        }
    }

    pub fn job(self, round: u32) -> Job {
        let (Config { tile, cluster, .. }, [rows, _, groups, steps]) = (self.config, self.sizes);
        if !self.config.variant.is_grouped {
            let ([_, down, across], (first, end)) = (block::index_xyz(), own_steps(steps as u32, cluster.is_split()));
            let (row, column) =
                if cluster.is_split() { (down * tile[0], across * tile[1]) } else { self.dense().origin(round) };
            Job { group: val(0), row, column, end: rows, steps: [first, end] }
        } else {
            let [own, all, across] = self.clusters();
            let number = own + round * all;
            let entry = (number / across.max(1)) as usize;
            let [group, first, row, end] = [0, 1, 2, 3].map(|#[comptime] at: usize| read(self.table, [entry, val(at)]));
            let (within, height) = (number - first * across, (end - row).div_ceil(tile[0] as u32).max(1));
            let rank = if comptime!(cluster == Cluster::Rows) { cluster::rank() } else { val(0) };
            Job {
                group,
                row: (row + within % height * tile[0] as u32) as usize,
                column: ((within / height) as usize * cluster.tiles() + rank) * self.config.span(),
                end: end as usize,
                steps: [val(0), (group < groups as u32).select(steps as u32, 0)],
            }
        }
    }
}
