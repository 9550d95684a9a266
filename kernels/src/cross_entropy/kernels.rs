//! With smoothing `s` over `n` classes of weights `w`, a row's loss is `(1 - s) w[label] l[label] + s / n Σ w l`, where `l`
//! is `-ln(softmax(row))`.

use mosaic::prelude::*;

use crate::rows::{Config, Holder, Part, exp, exponentials, gather};

/// Which of PyTorch's options a kernel has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Options {
    pub is_weighted: bool,
    pub is_smoothed: bool,
}

/// The labels, the classes' weights, the label to ignore, and the smoothing.
type Targets<'a, I, L> = (&'a Tensor<I, 1>, &'a Tensor<f32, 1, L>, Val<i64>, Val<f32>);

/// A warp's rows.
struct Rows<'a, T, I, L> {
    config: Config,
    options: Options,
    logits: &'a Tensor<T, 2, L>,
    weights: &'a Tensor<f32, 1, L>,
    smoothing: Val<f32>,
    /// The labels as they were loaded. Nothing looks at them before the logits are under way too.
    given: Tile<I>,
    ignored: Val<i64>,
}

#[device]
impl<'a, T: Float, I: Int, L: Layout> Rows<'a, T, I, L> {
    fn new(
        #[comptime] (config, options): (Config, Options),
        logits: &'a Tensor<T, 2, L>,
        (labels, weights, ignored, smoothing): Targets<'a, I, L>,
    ) -> Self {
        grid::wait_for_previous();
        let (row, rows) = (Part::first(config, logits).row, config.tile[0]);
        let given = labels.load_tile_or(warp::tile([1, rows]), row, I::lit(0.0)).transpose();
        Self { config, options, logits, weights, smoothing, given, ignored }
    }

    /// A column, which is negative where a row is ignored.
    fn labels(&self) -> Tile<i64> {
        let row = Tile::<usize>::iota(self.given.shape(), 0) + Part::first(self.config, self.logits).row;
        ((row < self.logits.dim(0)) & (self.given as i64 != self.ignored)).select(self.given as i64, -1)
    }

    /// The labels, but absent where they name no class.
    fn classes(&self) -> Tile<i64> {
        self.labels().only_where((self.labels() as usize) < self.logits.dim(1))
    }

    /// What the label's own term counts, and what each class's weight is multiplied by.
    fn shares(&self) -> [Tile<f32>; 2] {
        let counts = (self.labels() >= 0) as f32;
        let weight =
            if self.options.is_weighted { counts * self.weights.load_elements([self.classes()]) } else { counts };
        [weight * (1.0 - self.smoothing), counts * (self.smoothing / self.logits.dim(1) as f32)]
    }

    fn weights_of(&self, part: Part) -> Tile<f32> {
        if self.options.is_weighted {
            part.load_columns(self.weights, 0.0)
        } else {
            Tile::full(warp::tile([1, 1]), 1.0)
        }
    }

    /// `Σ w` and `Σ w (max - row)`, which only smoothing needs. The rows are still in the cache.
    fn smoothed(&self, max: Tile<f32>) -> [Tile<f32>; 2] {
        let unskewed = comptime!(Config { is_skewed: false, ..self.config });
        let (first, mut totals) = (Part::first(unskewed, self.logits), [Tile::zeros(max.shape()); 2]);
        if self.options.is_smoothed {
            for index in 0..first.remaining(self.logits.dim(1)) {
                let part = first.next(index);
                let column = Tile::<isize>::iota(warp::tile([1, self.config.tile[1]]), 1) + part.column;
                let (is_inside, weights) = ((column as usize) < self.logits.dim(1), self.weights_of(part));
                totals[0] += is_inside.select(weights, 0.0).row_sum();
                totals[1] +=
                    is_inside.select(weights * (max - part.load(self.logits, Some(0.0)) as f32), 0.0).row_sum();
            }
            if comptime!(self.config.holder != Holder::Warp) {
                totals = gather(totals).map(Tile::row_sum);
            }
        }
        totals
    }

    /// Checks the labels, and writes the losses unless they are empty.
    fn finish(&self, [max, sum]: [Tile<f32>; 2], [weight, distance]: [Tile<f32>; 2], losses: &mut Tensor<f32, 1>) {
        let (part, classes) = (Part::first(self.config, self.logits), self.logits.dim(1) as i64);
        if part.is_leader() {
            let (rows, [own, each]) = (Tile::<i64>::iota(max.shape(), 0) + part.row as i64, self.shares());
            let labels = self.labels();
            assert!(labels < classes, "row {} has the label {}, and there are {} classes", rows, labels, classes);
            if losses.len() > 0 {
                let chosen = self.logits.load_elements([rows, self.classes()]) as f32;
                let loss = own * (max - chosen + sum.ln());
                let loss =
                    if self.options.is_smoothed { loss + each * weight.mul_add(sum.ln(), distance) } else { loss };
                losses.store_tile(part.row, (labels >= 0).select(loss, 0.0).transpose());
            }
        }
    }
}

#[kernel(threads = config.threads(), cluster = config.blocks, resident = config.resident)]
pub(super) fn losses<T: Float, I: Int, L: Layout>(
    #[comptime] (config, options): (Config, Options),
    logits: &Tensor<T, 2, L>,
    targets: (&Tensor<I, 1>, &Tensor<f32, 1, L>, i64, f32),
    losses: &mut Tensor<f32, 1>,
) {
    let (summary, _) = exponentials().first(config, &[logits], &[]);
    let rows = Rows::new((config, options), logits, targets);
    rows.finish(summary, rows.smoothed(summary[0]), losses);
}

/// The gradient of each row's loss, times its slope over the divisor. Empty slopes or divisors count as 1, and empty
/// losses are not written.
#[kernel(threads = config.threads(), cluster = config.blocks, resident = config.resident)]
pub(super) fn gradients<T: Float, I: Int, L: Layout>(
    #[comptime] (config, options): (Config, Options),
    (logits, [slopes, divisor]): (&Tensor<T, 2, L>, [&Tensor<f32, 1>; 2]),
    targets: (&Tensor<I, 1>, &Tensor<f32, 1, L>, i64, f32),
    (losses, gradients): (&mut Tensor<f32, 1>, &mut Tensor<T, 2, L>),
) {
    let (rows, row) = (Rows::new((config, options), logits, targets), Part::first(config, logits).row);
    let slopes = slopes.load_tile_or(warp::tile([1, config.tile[0]]), row, 1.0).transpose();
    let divisor = divisor.load_tile_or(warp::tile([1, 1]), 0, 1.0);
    let between = |[max, sum]: [Tile<f32>; 2]| {
        let [weight, distance] = rows.smoothed(max);
        let factor = (rows.labels() >= 0).select(slopes * divisor.recip_approx(), 0.0);
        let [own, each] = rows.shares().map(|share| share * factor);
        [
            max,
            each.mul_add(weight, own) * (sum == 0.0).select(0.0, sum.recip_approx()),
            own,
            each,
            sum,
            weight,
            distance,
        ]
    };
    let made = exponentials().both(config, &[logits], between, |part, kept, [max, all, own, each, ..]| {
        let [own_max, powers] = kept();
        let gradient = powers * (exp(own_max - max) * all);
        let gradient = if options.is_smoothed { gradient - each * rows.weights_of(part) } else { gradient };
        let column = (rows.labels() - part.column as i64).clamp(-1, part.width() as i64) as i32;
        // Of a long row's parts, only one has the label.
        let has_label = if config.tile[0] > 1 { val(true) } else { (column.to_scalar() as u32) < part.width() as u32 };
        let is_label = || Tile::<i32>::iota(warp::tile([1, part.width()]), 1) == column;
        part.store(gradients, if has_label { is_label().select(gradient - own, gradient) } else { gradient });
    });
    let [max, .., sum, weight, distance] = made;
    rows.finish([max, sum], [weight, distance], losses);
}

pub(super) const TOTAL_THREADS: usize = 1024;

/// One block adds up the losses, and the weights of the labels that count. `loss` gets the first sum, over the second if
/// this is a mean, and `divisor` the second. Either may be empty, and so may the losses and the weights.
#[kernel(threads = TOTAL_THREADS)]
pub(super) fn totals<I: Int>(
    #[comptime] is_mean: bool,
    (losses, labels, weights, ignored): (&Tensor<f32, 1>, &Tensor<I, 1>, &Tensor<f32, 1>, i64),
    (loss, divisor): (&mut Tensor<f32, 1>, &mut Tensor<f32, 1>),
) {
    let shape = [1, 8 * TOTAL_THREADS];
    let (mut sum, mut count) = (Tile::<f32>::zeros(shape), Tile::<f32>::zeros(shape));
    grid::wait_for_previous();
    grid::start_next();
    for start in (0..labels.len()).step_by(shape[1]) {
        sum += losses.load_tile_or(shape, start, 0.0);
        if is_mean {
            let given = labels.load_tile_or(shape, start, I::lit(0.0)) as i64;
            let counts = (Tile::<usize>::iota(shape, 1) + start < labels.len()) & (given >= 0) & (given != ignored);
            let is_listed = counts & ((given as usize) < weights.len());
            count += is_listed.select(weights.load_elements([given.only_where(is_listed)]), counts as f32);
        }
    }
    let count = if is_mean { count.row_sum() } else { Tile::full([1, 1], 1.0) };
    loss.store_tile(0, sum.row_sum() / count);
    divisor.store_tile(0, count);
}
