//! A cluster serves a few queries of one KV head. Its warps take turns along the cache. A few adjacent lanes, a *team*, share
//! each key and keep a softmax of their own, so the teams exchange nothing until the end.
//!
//! A lane has the same piece of both halves of a head, which RoPE pairs.

use std::array::from_fn;

use mosaic::prelude::*;

use crate::fused_decode::pieces::{self, Floats, PIECE_WORDS, Piece, Words, add_products, pack, unpack};
use crate::fused_decode::tuning::{ATTENTION_KEYS as KEYS, ATTENTION_RESIDENT, ATTENTION_WARPS as WARPS};

/// The most queries that share a key.
pub(super) const MOST_QUERIES: usize = 2;

/// Its axes are the page, the head, the slot and head_dim.
type Cache = Words<4>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Config {
    /// The lanes of a team: a power of two.
    pub team: usize,
    pub queries: usize,
    pub blocks: usize,
}

/// A lane's part of a key and its value.
#[device]
#[derive(Clone, Copy)]
struct Token {
    key: [Piece; 2],
    value: [Piece; 2],
    exists: bool,
}

/// A lane's part of an online softmax.
#[device]
#[derive(Clone, Copy)]
struct Softmax {
    greatest: f32,
    total: f32,
    mixed: [[f32; 8]; 2],
}

impl Config {
    /// The keys that a warp takes in one step.
    pub fn step(self) -> usize {
        KEYS * warp::SIZE / self.team
    }

    /// The lane's two columns in a head of so many words, and whether the head is wide enough to have them.
    fn columns(self, words: Val<usize>) -> ([Val<usize>; 2], Val<bool>) {
        let (own, half) = (thread::index() % self.team * PIECE_WORDS, words / (2 * PIECE_WORDS) * PIECE_WORDS);
        ([own, half + own], own.lt(half))
    }

    /// The last of `at` does not count.
    fn head<const N: usize>(self, from: &Words<N>, at: [Val<usize>; N], is_wanted: Val<bool>) -> [Piece; 2] {
        let (columns, is_own) = self.columns(from.dim(N - 1));
        columns.map(|column| {
            pieces::load(from, from_fn(|axis| if axis + 1 < N { at[axis] } else { column }), is_wanted & is_own)
        })
    }

    /// The lane's cosines or sines.
    fn angles(self, table: &Words<2>, position: Val<usize>) -> Floats {
        let column = |piece: usize| (thread::index() % self.team * 2 + piece) * PIECE_WORDS;
        let both = [0, 1].map(|piece| pieces::load(table, [position, column(piece)], val(true)));
        from_fn(|at| Val::from_bits(both[at / PIECE_WORDS][at % PIECE_WORDS]))
    }

    fn extend<T: Float>(self, old: Softmax, query: [Floats; 2], tokens: &[Token]) -> Softmax {
        let score = |token: &Token| {
            let [a, b] = [0, 1].map(|half| add_products(val(0.0), query[half], unpack::<T>(token.key[half])));
            let sum = (0..self.team.ilog2()).fold(a + b, |sum, bit| sum + warp::shuffle_xor::<f32>(sum, 1usize << bit));
            token.exists.select(sum, f32::NEG_INFINITY)
        };
        let scores: Vec<Val<f32>> = tokens.iter().map(score).collect();
        let greatest = scores.iter().fold(old.greatest, |greatest, &score| greatest.max(score));
        let decay = (old.greatest - greatest).exp2_approx();
        let mut new =
            Softmax { greatest, total: old.total * decay, mixed: old.mixed.map(|half| half.map(|sum| sum * decay)) };
        for (token, score) in tokens.iter().zip(scores) {
            let (weight, value) = ((score - greatest).exp2_approx(), token.value.map(unpack::<T>));
            new.total += weight;
            new.mixed = from_fn(|half| from_fn(|at| value[half][at].mul_add(weight, new.mixed[half][at])));
        }
        new
    }
}

fn rotate<T: Float>(head: [Piece; 2], [cos, sin]: [Floats; 2]) -> [Floats; 2] {
    let [a, b] = head.map(unpack::<T>);
    [from_fn(|at| a[at].mul_add(cos[at], -(b[at] * sin[at]))), from_fn(|at| b[at].mul_add(cos[at], a[at] * sin[at]))]
}

/// The greatest score, the total weight and the weighted values of the softmaxes in all rows together.
fn merge([greatest, total, mixed]: [Tile<f32>; 3]) -> [Tile<f32>; 3] {
    let raised = greatest.reduce(Reduction::Max, 0);
    let [total, mixed] =
        [total, mixed].map(|tile| (tile * (greatest - raised).exp2_approx()).reduce(Reduction::Add, 0));
    [raised, total, mixed]
}

/// Where one head of one sequence lies in the cache.
#[device]
#[derive(Clone, Copy)]
struct Place {
    sequence: usize,
    head: usize,
    /// The earlier tokens, and the slots of a page.
    keys: u32,
    slots: u32,
}

#[device]
impl Place {
    /// With no table, each sequence has one page.
    fn page(self, table: &Tensor<i32, 2>, entry: u32) -> u32 {
        let is_listed = (self.sequence < table.dim(0)) & ((entry as usize) < table.dim(1));
        if is_listed { table[(self.sequence, entry as usize)] as u32 } else { self.sequence as u32 }
    }

    /// No step reaches over the end of a page.
    fn steps(self, #[comptime] config: Config) -> u32 {
        let each = config.step() as u32;
        self.keys / self.slots.max(1) * self.slots.div_ceil(each) + (self.keys % self.slots.max(1)).div_ceil(each)
    }

    /// The page of a step, or 0 after the last, and the team's tokens in it. A page that the cache lacks gives zeros.
    fn load(
        self,
        #[comptime] config: Config,
        caches: [&Cache; 2],
        table: &Tensor<i32, 2>,
        step: u32,
    ) -> (u32, [Token; KEYS]) {
        let in_page = self.slots.div_ceil(config.step() as u32).max(1);
        let (entry, first) = (step / in_page, step % in_page * config.step() as u32);
        let (page, filled) = (self.page(table, entry), self.keys.saturating_sub(entry * self.slots).min(self.slots));
        let token = |#[comptime] at: usize| {
            let slot = first + ((thread::index() % warp::SIZE + at * warp::SIZE) / config.team) as u32;
            let [key, value] = caches
                .map(|cache| config.head(cache, [page as usize, self.head, slot as usize, val(0)], slot < filled));
            Token { key, value, exists: slot < filled }
        };
        ((first < filled).select(page, 0), from_fn(token))
    }
}

/// `scale` has the factor log₂ e. `room` is how many positions a sequence can have.
#[kernel(threads = WARPS * warp::SIZE, cluster = config.blocks, resident = ATTENTION_RESIDENT)]
pub(super) fn decode_rope_attention<T: Float>(
    #[comptime] config: Config,
    [q, k, v]: [&Words<3>; 3],
    ([cos, sin], positions, table): ([&Words<2>; 2], &Tensor<i32, 1>, &Tensor<i32, 2>),
    (scale, room, is_constant): (f32, i32, bool),
    [k_cache, v_cache]: [&mut Cache; 2],
    out: &mut Tensor<T, 3>,
) {
    let Config { team, queries, blocks } = config;
    let (heads, group) = ((q.dim(1) as u32).max(1), (q.dim(1) as u32 / (k.dim(1) as u32).max(1)).max(1));
    let (index, turn) = ((block::index() / blocks * queries) as u32, (warp::index() * blocks + cluster::rank()) as u32);
    let (sequence, first_query) = ((index / heads) as usize, index % heads);
    grid::allow_early_reads(positions);
    grid::allow_early_reads(table);
    for (angles, cache) in [(cos, &*k_cache), (sin, &*v_cache)] {
        grid::allow_early_reads(angles);
        grid::allow_early_reads(cache);
    }
    if !is_constant {
        grid::wait_for_previous();
    }
    grid::start_next();

    let position = if sequence < positions.dim(0) { positions[sequence] } else { val(-1) };
    let (keys, slots) = (position.min(room).max(0) as u32, k_cache.dim(2) as u32);
    let place = Place { sequence, head: (first_query / group) as usize, keys, slots };
    let angles = [cos, sin].map(|table| config.angles(table, keys as usize));
    let own_page = place.page(table, keys / slots.max(1));
    let (first_page, first_tokens) = place.load(config, [k_cache, v_cache], table, turn);
    grid::wait_for_previous();

    // The first team has the new token too, and one team of each KV head adds it to the cache.
    let [key, value] = [k, v].map(|new| config.head(new, [sequence, place.head, val(0)], val(true)));
    let query = |#[comptime] at: usize| {
        let query = config.head(q, [sequence, first_query as usize + at % queries, val(0)], val(true));
        rotate::<T>(query, angles).map(|half| half.map(|element| element * scale))
    };
    let rotated: [[Floats; 2]; MOST_QUERIES] = from_fn(query);
    let is_first = (cluster::rank() == 0) & (thread::index() < team) & (0 <= position) & (position < room);
    let own = Token { key: rotate::<T>(key, angles).map(pack::<T>), value, exists: is_first };
    for (cache, new) in [(&mut *k_cache, own.key), (&mut *v_cache, own.value)] {
        let (columns, is_own) = config.columns(cache.dim(3));
        for half in 0..2 {
            let at = [own_page as usize, place.head, (keys % slots.max(1)) as usize, columns[half]];
            pieces::store(cache, at, is_first & is_own & (first_query % group == 0), new[half]);
        }
    }

    let empty = Softmax { greatest: val(f32::MIN), total: val(0.0), mixed: [[val(0.0); 8]; 2] };
    // A value that does not count may still not be finite.
    let own = Token { value: own.value.map(|half| half.map(|word| is_first.select(word, 0u32))), ..own };
    let (mut softmaxes, mut worst_page) = ([empty; MOST_QUERIES], first_page);
    for at in 0..queries {
        softmaxes[at] = config.extend::<T>(empty, rotated[at], &comptime!([&[own], &first_tokens[..]].concat()));
    }
    for step in (turn + (blocks * WARPS) as u32..place.steps(config)).step_by(blocks * WARPS) {
        let (page, tokens) = place.load(config, [k_cache, v_cache], table, step);
        worst_page = worst_page.max(page);
        for at in 0..queries {
            softmaxes[at] = config.extend::<T>(softmaxes[at], rotated[at], &tokens);
        }
    }

    // Each query has two planes, with a row for each team: of its greatest score and its total, and of its two halves.
    let (teams, width, row) = (WARPS * warp::SIZE / team, 8 * team, thread::index() / team);
    let mut scalars = Shared::<f32, 3>::new([2 * queries, teams, 1]);
    let mut vectors = Shared::<f32, 3>::new([2 * queries, teams, width]);
    for plane in 0..2 * queries {
        let Softmax { greatest, total, mixed } = softmaxes[plane / 2];
        if thread::index() % team == 0 {
            scalars[[val(plane), row, val(0)]] = [greatest, total][plane % 2];
        }
        // Half of the lanes store their second vector first, so that no two meet in a bank.
        for round in 0..2 {
            let vector = (thread::index() / 4 + round) % 2;
            let four = [0, 1, 2, 3]
                .map(|#[comptime] at: usize| (vector == 0).select(mixed[plane % 2][at], mixed[plane % 2][4 + at]));
            vectors.store_vector([val(plane), row, thread::index() % team * 8 + 4 * vector], four);
        }
    }
    block::sync();

    // A warp merges a plane of its block, and then in the first block those of the cluster.
    let gathered = [1, 1, width]
        .map(|#[comptime] width: usize| Stages::<f32>::swizzled(2 * queries, [blocks, width], Swizzle::None));
    let (plane, is_merging) = (warp::index(), warp::index() < 2 * queries);
    let mut merged = [1, 1, width].map(|#[comptime] width: usize| Tile::<f32>::zeros(warp::tile([1, width])));
    if is_merging {
        let [greatest, total] = [plane / 2 * 2, plane / 2 * 2 + 1]
            .map(|plane| scalars.load_tile_or(warp::tile([teams, 1]), (masked(plane), 0, 0), 0.0));
        merged = merge([greatest, total, vectors.load_tile_or(warp::tile([teams, width]), (masked(plane), 0, 0), 0.0)]);
        for at in (0..3).filter(|_| comptime!(blocks > 1)) {
            gathered[at].stage(plane).part([1, [1, 1, width][at]], (cluster::rank(), 0)).in_block(0).store(merged[at]);
        }
    }
    if blocks > 1 {
        cluster::sync();
    }
    if is_merging & (cluster::rank() == 0) {
        if blocks > 1 {
            merged = merge(gathered.map(|stages| stages.stage(plane).load(Scope::Warp)));
        }
        let (result, half) = (merged[2] * (merged[1] == 0.0).select(0.0, merged[1].recip_approx()), out.dim(2) / 2);
        let origin = (masked(sequence), first_query as usize + plane / 2, 0);
        out.narrow_mut(2, plane % 2 * half, half).store_tile(origin, result as T);
    }

    let (page, pages) = (worst_page.max(own_page), k_cache.dim(0));
    assert!(position < room, "a token has the position {}, and the cache or `cos` has room for {}", position, room);
    assert!(
        (position < 0) | ((page as usize) < pages),
        "`page_table` names page {}, and there are {}",
        page as i32,
        pages
    );
}
