//! Decides which products run as `tcgen05.mma`, and where their accumulators lie in tensor memory.
//!
//! An accumulator is in tensor memory for as long as it is pending: from its first `mma`, or from the loop that carries it, up
//! to its `mma_wait`. All the values that it passes through are one [chain](chains), which has columns of its own while it
//! lives. A chain whose products do not [suit](rules) the instruction, or that finds no room, keeps to `mma.sync`.

mod chains;
mod rules;

use std::collections::{HashMap, HashSet};
use std::ops::Range;

use mosaic_dialect::{Feature, Opcode, Role};
use mosaic_layout::Layout;

use self::chains::{Chain, Chains};
use super::uniformity::{Uniformity, may_reach};
use super::{Launch, flow, steady, tile_type};
use crate::dialect::{Scope, TileType};
use crate::ir::{Cx, Op, Value};
use crate::unit::Unit;

/// Each of its 128 lanes has so many words.
pub(super) const COLUMNS: usize = 512;
/// The least that can be allocated. Every matrix starts at a multiple of it.
const GRANULE: usize = 32;
/// A kernel's attribute: all its blocks must run at once.
pub(super) const COOPERATIVE: &str = "mosaic.cooperative";

/// Where a chain lies among the columns of its scope. Its rows are cut into slabs, which lie side by side.
#[derive(Clone, Copy)]
pub(super) struct Home {
    /// The rows of a slab, which one instruction takes: 64 or 128.
    pub height: usize,
    /// Its first column.
    pub first: usize,
    /// The first one after its sums, where the threads put a left operand or scales.
    pub operands: usize,
    end: usize,
}

impl Home {
    /// The layout in which each warp has rows whose lanes it can reach.
    pub fn layout(self, shape: [usize; 2], warps: usize) -> Layout {
        if self.height == 128 { Layout::tensor_memory(shape, warps) } else { Layout::mma(shape, warps, 2) }
    }

    fn overlaps(self, other: Self) -> bool {
        self.first < other.end && other.first < self.end
    }
}

/// The columns from one slab of a matrix to the next.
pub(super) fn pitch(ty: TileType) -> usize {
    (ty.shape[1] * ty.element_bytes() / 4).next_multiple_of(GRANULE)
}

/// The columns of a shared tile of scales. A word has four scales of a row, and a column has the words of 32 rows.
pub(super) fn scale_columns(ty: TileType) -> usize {
    ty.shape[1].div_ceil(4) * ty.shape[0] / 32
}

/// Whether the program has asked for a form of `mma` that only some instructions have.
pub(super) fn is_demanding(mma: Op) -> bool {
    mma.has_attr("pair") || mma.is(Opcode::MmaScaled)
}

#[derive(Default)]
pub(super) struct Placement {
    /// That of all the products in tensor memory, if there are any.
    pub scope: Option<Scope>,
    pub is_paired: bool,
    /// The columns of each warpgroup, or of the block, and those to allocate.
    pub share: usize,
    pub columns: usize,
    pub homes: HashMap<Value, Home>,
    /// The ops that write columns which a running product may still use.
    pub drains: HashSet<Op>,
    /// The branches and loops at which a failed check could split a warp.
    pub forks: HashSet<Op>,
    /// Why each of the other products is not there.
    pub declined: HashMap<Op, String>,
}

impl Placement {
    pub fn choose(unit: &Unit<'_>, kernel: Op, launch: &Launch) -> Self {
        let mut this = Self::default();
        if !unit.has(Feature::TensorMemory) {
            return this;
        }
        let (chains, uniformity) = (Chains::find(kernel), Uniformity::analyse(kernel, launch));
        let demands = |chain: &Chain| chain.mmas.iter().any(|&mma| is_demanding(mma));
        let mut chosen: Vec<usize> = (0..chains.all.len()).collect();
        chosen.sort_by_key(|&number| !demands(&chains.all[number]));
        let clashes = chains.clashes(kernel);
        this.decline(&chains, &mut chosen, |number, chain| match clashes.contains(&number) {
            true => Some("two values of its accumulator are needed at once".into()),
            false => chain.mmas.iter().find_map(|&mma| rules::check_product(unit.cx, mma, launch).err()),
        });
        let Some(&first) = chosen.first().map(|&number| &chains.all[number].mmas[0]) else { return this };
        let (scope, is_paired) = (tile_type(first.result(0)).scope, first.has_attr("pair"));
        let is_steady = steady::is_steady(kernel);
        let obstacle = rules::check_kernel(kernel, launch, &uniformity, scope, is_steady).err();
        this.decline(&chains, &mut chosen, |_, chain| {
            let differs = |mma: &Op| (tile_type(mma.result(0)).scope, mma.has_attr("pair")) != (scope, is_paired);
            let reason = || format!("its scope, or its use of pairs, is not that of the product{}", first.on_line());
            obstacle.clone().or_else(|| chain.mmas.iter().any(differs).then(reason))
        });

        let mmas: Vec<Op> = chosen.iter().flat_map(|&number| chains.all[number].mmas.clone()).collect();
        let takes_part = |&group: &usize| mmas.iter().any(|&mma| may_reach(mma, 128 * group, &uniformity));
        let last = (0..launch.all_warps / 4).rfind(takes_part).filter(|_| scope == Scope::Warpgroup);
        let (owners, resident) =
            (1 + last.unwrap_or(0), if kernel.has_attr(COOPERATIVE) { launch.resident } else { 1 });
        let room = (COLUMNS / resident.next_power_of_two()) / owners;
        let (lives, mut homes) = (chains.lives(kernel), HashMap::new());
        this.decline(&chains, &mut chosen, |number, chain| {
            let meets = |other: &Range<usize>| other.start < lives[number].end && lives[number].start < other.end;
            let taken: Vec<Home> = homes.iter().filter(|&(&it, _)| meets(&lives[it])).map(|(_, &home)| home).collect();
            let home = first_fit(unit.cx, chain, launch, &taken);
            homes.extend((home.end <= room).then_some((number, home)));
            (home.end > room).then(|| format!("it would end at column {}, and its {scope} has {room}", home.end))
        });
        let Some(share) = homes.values().map(|home| home.end).max() else { return this };

        let values = |(&number, &home): (&usize, &Home)| chains.all[number].values.iter().map(move |&it| (it, home));
        Self {
            scope: Some(scope),
            is_paired,
            share,
            columns: (share * owners).next_power_of_two(),
            homes: homes.iter().flat_map(values).collect(),
            drains: chains.drains(unit.cx, kernel, &homes, scope),
            forks: if is_steady { HashSet::new() } else { forks(kernel, &uniformity) },
            ..this
        }
    }

    /// Drops the chains for which `objection` has one.
    fn decline(
        &mut self,
        chains: &Chains,
        chosen: &mut Vec<usize>,
        mut objection: impl FnMut(usize, &Chain) -> Option<String>,
    ) {
        chosen.retain(|&number| {
            let Some(why) = objection(number, &chains.all[number]) else { return true };
            self.declined.extend(chains.all[number].mmas.iter().map(|&mma| (mma, why.clone())));
            false
        });
    }
}

/// Whether this `mma_wait` is for the products of this scope.
pub(super) fn waits_for(wait: Op, scope: Scope) -> bool {
    wait.operands().first().is_none_or(|&sums| tile_type(sums).scope == scope)
}

/// The lowest place for a chain that none of these has.
fn first_fit(cx: &Cx, chain: &Chain, launch: &Launch, taken: &[Home]) -> Home {
    let sums = tile_type(chain.values[0]);
    let height = rules::height(sums, launch);
    let beside = |&mma: &Op| {
        let left = TileType::of(mma.the(Role::A).ty()).map_or(0, |left| sums.shape[0] / height * pitch(left));
        let scales = mma.scales().into_iter().filter_map(|it| TileType::of_shared(cx, it.ty()));
        left + scales.map(scale_columns).sum::<usize>().next_multiple_of(GRANULE)
    };
    let (own, extra) = (sums.shape[0] / height * pitch(sums), chain.mmas.iter().map(beside).max().unwrap_or(0));
    let at = |first: usize| Home { height, first, operands: first + own, end: first + own + extra };
    let starts = taken.iter().map(|home| home.end).chain([0]);
    at(starts.filter(|&first| !taken.iter().any(|home| home.overlaps(at(first)))).min().unwrap_or(0))
}

/// The loads of a thread whose check has failed give zeros, so where those steer, it may part from its warp.
fn forks(kernel: Op, uniformity: &Uniformity) -> HashSet<Op> {
    let ops = kernel.walk();
    let sources = flow::sources(&ops);
    let is_fork = |&op: &Op| {
        let controls = match op.name() {
            "scf.condition" => vec![op.operand(0)],
            "scf.for" | "scf.if" | "scf.index_switch" => flow::controls(op),
            _ => return false,
        };
        uniformity.keeps_warps_whole(kernel, op) && !flow::all_behind(controls, &sources, steady::is_kept_by_failure)
    };
    ops.iter().copied().filter(is_fork).collect()
}

/// The tiles that `op` hands from registers to a value in tensor memory, by their positions.
pub(super) fn entering<T>(op: Op, members: &HashMap<Value, T>) -> Vec<(usize, Value)> {
    let mut targets = if op.is_mma() { vec![(2, op.result(0))] } else { flow::targets(op) };
    targets.retain(|(at, target)| members.contains_key(target) && !members.contains_key(&op.operand(*at)));
    targets
}
