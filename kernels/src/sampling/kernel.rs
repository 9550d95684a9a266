//! A block draws a token from a row of logits. It sorts nothing: top-k and top-p each become the least logit that they
//! keep, which a search finds two bits at a time while the row stays in the cache.

use mosaic::prelude::*;

/// The elements that a thread takes at a time.
pub(super) const EACH: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Config {
    pub threads: usize,
    /// How many leading bits of an `f32` tell logits apart, rounded up to an even number.
    pub bits: u32,
}

/// A block's row.
struct Row<'a, T, L> {
    config: Config,
    logits: &'a Tensor<T, 2, L>,
}

/// The float that has this place in the order of all floats, where only the first bits of the place count.
#[device]
fn float_at(place: u32, #[comptime] bits: u32) -> f32 {
    let is_positive = place >= 1 << 31;
    Val::<f32>::from_bits(is_positive.select(place ^ (1 << 31), !place) & (u32::MAX << (32 - bits)))
}

#[device]
impl<T: Float, L: Layout> Row<'_, T, L> {
    #[comptime]
    fn tile(&self) -> [usize; 2] {
        [1, self.config.threads * EACH]
    }

    fn load(&self, start: usize) -> Tile<f32> {
        self.logits.load_tile_or(self.tile(), (block::index(), start), T::lit(f32::NEG_INFINITY)) as f32
    }

    /// The greatest logit, or a NaN if there is one.
    fn greatest(&self) -> f32 {
        let mut greatest = Tile::full(self.tile(), f32::NEG_INFINITY);
        for start in (0..self.logits.dim(1)).step_by(self.tile()[1]) {
            let logits = self.load(start);
            greatest = ((logits > greatest) | logits.is_nan()).select(logits, greatest);
        }
        greatest.reduce(Reduction::Maximum, 1).to_scalar()
    }

    /// For each bound, the sum of the weights of the logits that reach it.
    fn masses<const N: usize>(&self, bounds: [f32; N], weigh: &dyn Fn(Tile<f32>) -> Tile<f32>) -> [f32; N] {
        // A row for each thread, so that the loop needs no barrier.
        let by_thread = [self.config.threads, EACH];
        let mut totals = [Tile::<f32>::zeros([by_thread[0], 1]); N];
        for start in (0..self.logits.dim(1)).step_by(self.tile()[1]) {
            let logits = self.load(start).reshape(by_thread);
            let weights = weigh(logits);
            for at in 0..N {
                totals[at] += (logits >= bounds[at]).select(weights, 0.0).row_sum();
            }
        }
        totals.map(|total| total.reduce(Reduction::Add, 0).to_scalar())
    }

    /// The greatest bound whose mass is at least `target`, or else -inf.
    fn search(&self, target: f32, weigh: &dyn Fn(Tile<f32>) -> Tile<f32>) -> f32 {
        let (mut place, bits) = (0u32, self.config.bits);
        for round in 1..=val(bits / 2) {
            let step = val(1u32) << (32 - 2 * round);
            // The places before that of -inf hold NaNs, which are to keep everything.
            let bounds = [1u32, 2, 3].map(|count| (place + step * count, float_at(place + step * count, bits)));
            let bounds = bounds.map(|(place, bound)| (place < 1 << 31).select(bound.max(f32::NEG_INFINITY), bound));
            for mass in self.masses(bounds, weigh) {
                place += (mass >= target).select(step, 0);
            }
        }
        float_at(place, bits).max(f32::NEG_INFINITY)
    }

    /// The first token at which the running sum of the weights passes `target`, or else the last that has a weight.
    fn find(&self, target: f32, weigh: &dyn Fn(Tile<f32>) -> Tile<f32>) -> i64 {
        let (mut before, mut chosen, mut left) = (0.0f32, 0usize, target);
        for start in (0..self.logits.dim(1)).step_by(self.tile()[1]) {
            let sum = weigh(self.load(start)).row_sum().to_scalar();
            if (sum > 0.0) & (before <= target) {
                (chosen, left) = (start, target - before);
            }
            before += sum;
        }
        let (weights, columns) = (weigh(self.load(chosen)), Tile::<i32>::iota(self.tile(), 1));
        let last = (weights > 0.0).select(columns, 0).row_max();
        let passed = ((weights > 0.0) & (weights.scan(Reduction::Add) > left)).select(columns, last);
        chosen as i64 + passed.row_min().to_scalar() as i64
    }
}

/// `scale` is log₂ e over the temperature. A `top_k` of zero keeps all, and with no `uniform` the first greatest wins.
#[kernel(threads = config.threads, resident = 512 / config.threads)]
pub(super) fn sample<T: Float, I: Int, L: Layout>(
    #[comptime] config: Config,
    (logits, uniform): (&Tensor<T, 2, L>, &Tensor<f32, 1>),
    [scale, top_k, top_p]: [f32; 3],
    tokens: &mut Tensor<I, 1>,
) {
    let (row, index) = (Row { config, logits }, block::index());
    grid::wait_for_previous();
    grid::start_next();
    let greatest = row.greatest();
    let weigh = |logits: Tile<f32>| ((logits - greatest) * scale).exp2_approx();
    let (mut least, mut target) = (greatest, 0.0f32);
    if uniform.len() > 0 {
        least = f32::NEG_INFINITY;
        if top_k > 0.0 {
            least = row.search(top_k, &|logits| Tile::full(logits.shape(), 1.0));
        }
        if top_p < 1.0 {
            let share = (top_p * row.masses([least], &weigh)[0]).max(f32::MIN_POSITIVE);
            least = least.max(row.search(share, &weigh));
        }
        target = uniform.load_tile_or([1, 1], index, 0.0).to_scalar().max(0.0) * row.masses([least], &weigh)[0];
    }
    let bound = least;
    let token = row.find(target, &|logits| (logits >= bound).select(weigh(logits), 0.0));
    if thread::index() == 0 {
        assert!(greatest.is_finite(), "the greatest logit of row {} is {}", index, greatest);
        tokens[index] = token as I;
    }
}
