//! Counter-based random numbers: Philox4x32-10, from Salmon et al., "Parallel random numbers: as easy as 1, 2, 3".

use std::f32::consts::TAU;

use crate::ir::Value;
use crate::{Int, IntoTraced, IntoVal, Scalar, Tile, Traced, Val};

const ROUNDS: usize = 10;
const MULTIPLIERS: [u64; 2] = [0xD251_1F53, 0xCD9E_8D57];
/// What each round adds to the key.
const KEY_STEPS: [u32; 2] = [0x9E37_79B9, 0xBB67_AE85];

/// Positions in a sequence of random numbers: a [`Val`] or a [`Tile`] of integers.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a run-time integer, or a tile of integers",
    note = "make a constant a run-time value with `val(..)`"
)]
pub trait Positions: Copy {
    /// A `U` for each position.
    type Each<U: Scalar>;

    #[doc(hidden)]
    #[track_caller]
    fn map<U: Scalar>(self, number_at: impl FnOnce(Val<u64>) -> Val<U>) -> Self::Each<U>;
}

#[diagnostic::do_not_recommend]
impl<I: Int> Positions for Val<I> {
    type Each<U: Scalar> = Val<U>;

    fn map<U: Scalar>(self, number_at: impl FnOnce(Val<u64>) -> Val<U>) -> Val<U> {
        number_at(self.cast())
    }
}

#[diagnostic::do_not_recommend]
impl<I: Int> Positions for Tile<I> {
    type Each<U: Scalar> = Tile<U>;

    /// The `Val`s here are [lifted](crate::tile::lift).
    fn map<U: Scalar>(self, number_at: impl FnOnce(Val<u64>) -> Val<U>) -> Tile<U> {
        Tile::full(self.shape(), number_at(Val::wrap(self.cast::<u64>().into())))
    }
}

/// A sequence of 2⁶⁴ random numbers. Each depends only on the seed, the subsequence and its position, so any grid and any
/// tile shape give the same ones, and a backward pass can make them again.
///
/// The four positions from each multiple of four share one run of the generator. A thread that holds all four, as in a tile
/// whose rows start at such multiples, pays for one.
#[derive(Clone, Copy, Debug)]
pub struct Philox {
    seed: Val<u64>,
    subsequence: Val<u64>,
}

#[track_caller]
fn halves(wide: Val<u64>) -> [Val<u32>; 2] {
    [wide.cast(), (wide >> 32u32).cast()]
}

/// From 0 up to 1, in steps of 2⁻²⁴.
#[track_caller]
fn fraction(bits: Val<u32>) -> Val<f32> {
    (bits >> 8u32).cast::<f32>() * 2f32.powi(-24)
}

impl Philox {
    /// Subsequence 0 of this seed, which is the generator's key.
    #[track_caller]
    pub fn new(seed: impl IntoVal<u64>) -> Self {
        Self { seed: seed.into_val(), subsequence: Val::constant(0) }
    }

    /// Another sequence of the same seed, such as one for each step of training. It is the upper half of the counter.
    #[track_caller]
    pub fn subsequence(self, number: impl IntoVal<u64>) -> Self {
        Self { subsequence: number.into_val(), ..self }
    }

    /// The bits at the four positions from `4 * counter` on.
    #[track_caller]
    pub fn words(self, counter: impl IntoVal<u64>) -> [Val<u32>; 4] {
        let ([mut a, mut b], [mut c, mut d]) = (halves(counter.into_val()), halves(self.subsequence));
        let mut key = halves(self.seed);
        for _ in 0..ROUNDS {
            let [low_a, high_a] = halves(a.cast::<u64>() * MULTIPLIERS[0]);
            let [low_c, high_c] = halves(c.cast::<u64>() * MULTIPLIERS[1]);
            [a, b, c, d] = [high_c ^ b ^ key[0], low_c, high_a ^ d ^ key[1], low_a];
            key = [key[0] + KEY_STEPS[0], key[1] + KEY_STEPS[1]];
        }
        [a, b, c, d]
    }

    /// The two words of the pair that `position` is in, and whether it is the first of them.
    #[track_caller]
    fn pair(self, position: Val<u64>) -> ([Val<u32>; 2], Val<bool>) {
        let ([a, b, c, d], is_early) = (self.words(position >> 2u32), (position & 2).eq(0));
        ([is_early.select(a, c), is_early.select(b, d)], (position & 1).eq(0))
    }

    #[track_caller]
    fn word(self, position: Val<u64>) -> Val<u32> {
        let ([first, second], is_first) = self.pair(position);
        is_first.select(first, second)
    }

    /// 32 random bits for each position.
    #[track_caller]
    pub fn bits<P: Positions>(self, positions: P) -> P::Each<u32> {
        positions.map(|position| self.word(position))
    }

    /// A number from 0 up to, and never equal to, 1 for each position: the top 24 of its [`bits`](Self::bits).
    #[track_caller]
    pub fn uniform<P: Positions>(self, positions: P) -> P::Each<f32> {
        positions.map(|position| fraction(self.word(position)))
    }

    /// A normal number with mean 0 and variance 1 for each position. The Box–Muller transform makes two from each pair of
    /// words, and all are finite.
    #[track_caller]
    pub fn normal<P: Positions>(self, positions: P) -> P::Each<f32> {
        positions.map(|position| {
            let ([first, second], is_first) = self.pair(position);
            let above_zero = first.cast::<f32>().mul_add(2f32.powi(-32), 2f32.powi(-33));
            let (radius, angle) = ((above_zero.ln() * -2.0).sqrt(), fraction(second) * TAU);
            radius * is_first.select(angle.cos(), angle.sin())
        })
    }
}

impl Traced for Philox {
    fn visit(&mut self, visitor: &mut dyn FnMut(&mut Value)) {
        self.seed.visit(visitor);
        self.subsequence.visit(visitor);
    }
}

impl IntoTraced for Philox {
    type Traced = Self;

    fn into_traced(self) -> Self {
        self
    }
}
