//! A warp rotates some heads of one token, which share their angles.

use mosaic::operator::Access;
use mosaic::prelude::*;

use crate::elementwise::arranged;

pub(super) const WARPS: usize = 4;

/// Its axes are the batch, the tokens, the heads and head_dim.
type Tokens<T, L> = Tensor<T, 4, L>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Config {
    pub access: Access,
    /// The heads of a warp.
    pub heads: usize,
    /// The pairs that are rotated, and the elements after those, which are copied.
    pub pairs: usize,
    pub rest: usize,
    pub is_interleaved: bool,
    pub is_inverse: bool,
    pub has_positions: bool,
}

/// A head's place in a tensor: the indices of its first three axes.
type Place = (Val<usize>, Val<usize>, Val<usize>);

#[device]
impl Config {
    /// The warp's sequence, token and group of heads, of which a token has `groups`. Its sequence may lie past the last.
    fn own(self, tokens: usize, groups: usize) -> Place {
        let (index, tokens, groups) = ((block::index() * WARPS + warp::index()) as u32, tokens as u32, groups as u32);
        let (token, group) = (index / groups.max(1), index % groups.max(1));
        ((token / tokens.max(1)) as usize, (token % tokens.max(1)) as usize, group as usize)
    }

    fn load<T: Float, L: Layout>(
        self,
        x: &Tokens<T, L>,
        at: Place,
        #[comptime] [column, width]: [usize; 2],
    ) -> Tile<T> {
        let tile = warp::tile([self.heads, width.next_power_of_two()]);
        arranged(self.access, x.load_tile_or(tile, (masked(at.0), masked(at.1), at.2, column), T::lit(0.0)))
    }

    fn store<T: Float, L: Layout>(
        self,
        y: &mut Tokens<T, L>,
        at: Place,
        #[comptime] [column, width]: [usize; 2],
        tile: Tile<T>,
    ) {
        let origin = (masked(at.0), masked(at.1), at.2, column);
        if width.is_power_of_two() {
            y.store_tile(origin, tile);
        } else {
            y.narrow_mut(3, 0, column + width).store_tile(origin, tile);
        }
    }

    fn copy<T: Float, L: Layout>(
        self,
        (x, from): (&Tokens<T, L>, Place),
        (y, to): (&mut Tokens<T, L>, Place),
        #[comptime] columns: [usize; 2],
    ) {
        if columns[1] > 0 {
            self.store(y, to, columns, self.load(x, from, columns));
        }
    }

    fn rotate<T: Float, C: Float, L: Layout>(
        self,
        tables: [&Tensor<C, 3, L>; 2],
        position: usize,
        (x, from): (&Tokens<T, L>, Place),
        (y, to): (&mut Tokens<T, L>, Place),
    ) {
        let (row, halves) = (warp::tile([1, self.pairs.next_power_of_two()]), [[0, self.pairs], [self.pairs; 2]]);
        let [cos, sin] = tables.map(|table| table.load_tile_or(row, (masked(from.0), position, 0), C::lit(0.0)) as f32);
        let (sin, both) = (if self.is_inverse { -sin } else { sin }, [0, 2 * self.pairs]);
        let [a, b] = if self.is_interleaved {
            (self.load(x, from, both) as f32).deinterleave()
        } else {
            halves.map(|#[comptime] half: [usize; 2]| self.load(x, from, half) as f32)
        };
        let (first, second) = (a.mul_add(cos, -(b * sin)), b.mul_add(cos, a * sin));
        if self.is_interleaved {
            self.store(y, to, both, first.interleave(second) as T);
        } else {
            self.store(y, to, halves[0], first as T);
            self.store(y, to, halves[1], second as T);
        }
        self.copy((x, from), (y, to), [2 * self.pairs, self.rest]);
    }
}

/// A negative position, which marks padding, counts as 0.
#[device]
fn checked(position: i64, rows: usize) -> usize {
    assert!(position < rows as i64, "a token has the position {}, and `cos` has {} rows", position, rows);
    position.max(0) as usize
}

/// `tables` are the cosines and the sines. They and the positions have the whole batch, if only by a stride of zero.
#[kernel(threads = WARPS * warp::SIZE, resident = 4)]
pub(super) fn rope<T: Float, C: Float, I: Int, L: Layout>(
    #[comptime] config: Config,
    (x, (tables, positions)): (&Tokens<T, L>, ([&Tensor<C, 3, L>; 2], &Tensor<I, 2>)),
    y: &mut Tokens<T, L>,
) {
    let (sequence, token, group) = config.own(x.dim(1), x.dim(2).div_ceil(config.heads));
    grid::wait_for_previous();
    grid::start_next();
    if sequence < x.dim(0) {
        let at = (sequence, token, group * config.heads);
        let position =
            if config.has_positions { checked(positions[(sequence, token)] as i64, tables[0].dim(1)) } else { token };
        if config.pairs > 0 {
            config.rotate(tables, position, (x, at), (y, at));
        } else {
            config.copy((x, at), (y, at), [0, config.rest]);
        }
    }
}

/// The first two axes of a cache are the pages and their slots, or with no `pages` the batch and the positions.
#[kernel(threads = WARPS * warp::SIZE, resident = 4)]
pub(super) fn rope_append<T: Float, C: Float, I: Int, L: Layout>(
    #[comptime] (config, is_paged): (Config, bool),
    ([q, k, v], (tables, positions), pages): (
        [&Tokens<T, L>; 3],
        ([&Tensor<C, 3, L>; 2], &Tensor<I, 2>),
        &Tensor<i32, 2>,
    ),
    (out, k_cache, v_cache): (&mut Tokens<T, L>, &mut Tokens<T, L>, &mut Tokens<T, L>),
) {
    let [of_q, of_k] = [q, k].map(|x| x.dim(2).div_ceil(config.heads));
    let (sequence, token, group) = config.own(q.dim(1), of_q + of_k);
    grid::wait_for_previous();
    grid::start_next();
    if sequence < q.dim(0) {
        let given = positions[(sequence, token)] as i64;
        let (position, slots) = (checked(given, tables[0].dim(1)), k_cache.dim(1));
        if group < of_q {
            let at = (sequence, token, group * config.heads);
            config.rotate(tables, position, (q, at), (out, at));
        } else if given >= 0 {
            let (head, room) = ((group - of_q) * config.heads, if is_paged { slots * pages.dim(1) } else { slots });
            assert!(position < room, "a token has the position {}, and the cache has room for {}", position, room);
            let to = if is_paged {
                let page = pages[(sequence, position / slots.max(1))];
                assert!(
                    (page as usize) < k_cache.dim(0),
                    "`page_table` names page {}, and there are {}",
                    page,
                    k_cache.dim(0)
                );
                (page as usize, position % slots.max(1), head)
            } else {
                (sequence, position, head)
            };
            let (from, width) = ((sequence, token, head), 2 * config.pairs + config.rest);
            config.rotate(tables, position, (k, from), (k_cache, to));
            // Values may have a head_dim of their own.
            for column in (0..v.dim(3)).step_by(width.next_power_of_two()) {
                let tile = warp::tile([config.heads, width.next_power_of_two()]);
                let values = v.load_tile(tile, (masked(sequence), masked(token), head, column));
                v_cache.store_tile((masked(to.0), masked(to.1), head, column), arranged(config.access, values));
            }
        }
    }
}
