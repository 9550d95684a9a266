//! A stable sort of items by keys of which there are few, with a block for each key.

use mosaic::operator::{Plan, Result, for_type};
use mosaic::prelude::*;
use mosaic::runtime::{AsViewMut, View};

const WARPS: usize = 16;
/// How many loads a thread has under way.
const AT_ONCE: usize = 4;

/// Items with a negative key come last, and count under no key.
#[derive(Clone, Copy)]
pub(crate) struct Sorted<'a> {
    /// The item at each place.
    pub order: View<'a, i32>,
    /// The place of each item, or -1 if its key is negative.
    pub places: View<'a, i32>,
    /// How many items have each key.
    pub sizes: View<'a, i32>,
}

/// Calls `visit` with this warp's share of the items, in order, and their keys. Past the last item, the key is huge.
#[device]
fn each_item<I: Int>(keys: &Tensor<I, 1>, count: usize, #[comptime] mut visit: impl FnMut(Val<usize>, Val<usize>)) {
    let share = keys.len().div_ceil(WARPS * AT_ONCE * warp::SIZE) * (AT_ONCE * warp::SIZE);
    let first = warp::index() * share;
    for start in (first..keys.len().min(first + share)).step_by(AT_ONCE * warp::SIZE) {
        let items: [_; AT_ONCE] = std::array::from_fn(|#[comptime] at: usize| start + at * warp::SIZE + warp::lane());
        let found = items.map(|item| keys[item.min(keys.len() - 1)] as i64);
        for (item, key) in items.into_iter().zip(found) {
            assert!(key < count as i64, "the index {} is out of range, since there are {}", key, count);
            visit(item, (item < keys.len()).select((key < 0).select(count, key as usize), usize::MAX));
        }
    }
}

#[kernel(threads = WARPS * warp::SIZE)]
fn counting_sort<I: Int>(
    keys: &Tensor<I, 1>,
    (order, places, sizes): (&mut Tensor<i32, 1>, &mut Tensor<i32, 1>, &mut Tensor<i32, 1>),
) {
    #[comptime]
    let mut counts = Shared::<u32, 1>::new([WARPS]);
    let (own, lane, [below, equal]) = (block::index(), warp::lane(), [0u32; 2].map(Var::new));
    grid::wait_for_previous();
    grid::start_next();
    each_item(keys, sizes.len(), |_, key| {
        below.set(below.get() + (key < own) as u32);
        equal.set(equal.get() + (key == own) as u32);
    });
    let in_warp = warp::sum(equal.get());
    if lane == 0 {
        counts.store(warp::index(), in_warp);
    }
    block::sync();
    let earlier = warp::sum((lane < warp::index()).select(counts[lane % WARPS], 0));
    let (next, is_dropped) = (Var::new(block::sum(below.get()) + earlier), own == sizes.len());
    if (thread::index() == WARPS * warp::SIZE - 1) & !is_dropped {
        sizes[own] = (earlier + in_warp) as i32;
    }
    each_item(keys, sizes.len(), |item, key| {
        let peers = warp::ballot(key == own);
        if key == own {
            let place = next.get() + (peers & ((val(1u32) << lane as u32) - 1)).count_ones();
            order[place] = item as i32;
            places[item] = is_dropped.select(-1, place as i32);
        }
        next.set(next.get() + peers.count_ones());
    });
}

/// Sorts the elements of the argument `name`, whose type is the variable `I`. A key of `count` or more fails a check.
pub(crate) fn sort<'a>(plan: &'a Plan<'_>, name: &str, count: usize) -> Result<Sorted<'a>> {
    for_type!(plan.dtype("I")?, I in [i32, i64] => {
        let keys = plan.input::<I, 1>(name)?;
        if keys.len() > i32::MAX as usize {
            return Err(plan.check().bad_value(name, format_args!("has {} elements, and may have {}", keys.len(), i32::MAX)));
        }
        let (mut order, mut places) = (plan.scratch([keys.len()])?, plan.scratch([keys.len()])?);
        let (mut sizes, grid) = (plan.scratch([count])?, plan.early(Grid::new(count + 1, WARPS * warp::SIZE)));
        let results = (order.as_view_mut(), places.as_view_mut(), sizes.as_view_mut());
        plan.launch(|()| counting_sort::<I>(), (), grid, (keys, results))?;
        Ok(Sorted { order: order.into_shared(), places: places.into_shared(), sizes: sizes.into_shared() })
    })
}
