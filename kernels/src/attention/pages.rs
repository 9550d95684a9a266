//! Tiles of keys and values, from plain tensors or from a paged cache.

use mosaic::dsl::TileIndex;
use mosaic::operator::Plan;
use mosaic::prelude::*;
use mosaic::runtime::View;
use mosaic::{DType, Element};

use super::params::Params;
use super::rule::{Input, Rule, Side};
use super::sequence::{Heads, Rows};
use crate::Result;

/// The keys and the values, as [`load_keys`] takes them. If they are paged, this adds what that needs to `params`.
pub(super) fn keys_and_values<'a, T: Element>(
    plan: &'a Plan<'_>,
    params: &mut Params<'a>,
) -> Result<[View<'a, T, 4>; 2]> {
    let mut both = [plan.aligned(plan.input::<T, 4>("k")?)?, plan.aligned(plan.input::<T, 4>("v")?)?];
    let Some(table) = plan.tensor("page_table")? else { return Ok(both) };
    let [pages, _, page_size, _] = both[0].shape();
    params.add_tensor(Input::Pages, table);
    params.add_number(Input::PageCount, pages as u64);
    params.add_number(Input::PageSize, page_size as u32);
    for (which, view) in both.iter_mut().enumerate() {
        let (shape, vector) = (view.shape(), 16 / size_of::<T>() as isize);
        let steps = [0, 1, 2].map(|axis| if shape[axis] > 1 { view.strides()[axis] / vector } else { 0 });
        (0..3).for_each(|axis| params.add_number(Input::PoolStep(which, axis), steps[axis] as i64));
        let rows = if view.is_empty() {
            0
        } else {
            1 + (0..3).map(|axis| (shape[axis] - 1) * steps[axis] as usize).sum::<usize>()
        };
        // SAFETY: its rows start at each 16 bytes from the view's first row to its last, and only the view's own are read.
        *view = unsafe {
            View::from_untyped(view.raw().part(0, T::DTYPE, &[1, 1, rows, shape[3]], &[0, 0, vector, 1], false))?
        };
    }
    Ok(both)
}

/// A tile of the keys (0) or of the values (1). The head is one of the keys.
///
/// A paged cache comes as a *pool*: a matrix that has every key among its rows. Only the sequence's own keys are read there, and a
/// page that the cache lacks is a failed check.
pub(super) fn load_keys<T: Storable>(
    rule: Rule<'_>,
    which: usize,
    from: &Heads<T>,
    rows: Rows,
    shape: impl Into<Shape>,
    column: impl TileIndex,
) -> Tile<T> {
    let shape = shape.into();
    let [count, width] = shape.sizes();
    let Some(table) = rule.tensor(Input::Pages) else {
        return from.load_tile(shape, rule.origin(Side::Keys, rows, column));
    };
    let positions = Tile::<i32>::iota([count, 1], 0) + rows.row;
    let (is_key, size) = (positions.lt(rows.sequence.keys), rule.given::<u32>(Input::PageSize).max(1));
    let entries = positions.cast::<u32>() / size;
    let place = [Tile::full([1, 1], rows.sequence.index.cast::<i32>()), entries.cast()];
    let pages = table.load_elements_if(is_key, &place).cast(DType::I64).to_tile::<i64>();
    let [page, head, position] = [0, 1, 2].map(|axis| rule.given::<i64>(Input::PoolStep(which, axis)));
    let found = pages * page
        + (positions.cast::<u32>() - entries * size).cast::<i64>() * position
        + rows.head.cast::<i64>() * head;
    let found = pages.cast::<u64>().lt(rule.given::<u64>(Input::PageCount)).select(found, -1);
    from.load_rows(found.only_where(is_key), width, (masked(0), masked(0), column))
}
