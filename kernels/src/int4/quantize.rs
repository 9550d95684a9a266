//! Rounds weights to 4 bits.

use std::sync::LazyLock;

use mosaic::operator::{Args, Check, Operator, Plan, Schema, for_type};
use mosaic::prelude::*;
use mosaic::runtime::{AsView, AsViewMut};

use super::{BUNDLE, PER_WORD, group_size, pack_word};
use crate::{Half, Library, Result};

const THREADS: usize = 128;
const DOC: &str =
    "`(packed, scales)` for `linear_int4` and `gemv_int4`, or with `zero_points` `(packed, scales, zeros)`.

`group_size` is a multiple of 32 that divides the length of a row.";

pub(super) static QUANTIZE_INT4: LazyLock<Operator> = LazyLock::new(|| {
    let schema = Schema::new("quantize_int4", DOC)
        .types("T", "bf16|f16")
        .input("weights", "T[n, k]")
        .int("group_size", 128)
        .keywords()
        .flag("zero_points", false)
        .result("packed", "i32|u32[n, k//8]")
        .result("scales", "T[n, k/group_size]")
        .result("zeros", "u8[n, k/group_size]")
        .when("zero_points")
        .parallel("n");
    Operator::new(schema, |plan| for_type!(plan.dtype("T")?, T in [bf16, f16] => quantize::<T>(plan)))
});

/// A thread for each group of weights. `zeros` is empty if it is not wanted.
#[kernel(threads = THREADS)]
fn quantize_int4<T: Float>(
    weights: &Tensor<T, 2>,
    (packed, scales, zeros): (&mut Tensor<u32, 2>, &mut Tensor<T, 2>, &mut Tensor<u8, 2>),
) {
    let index = thread::global_index();
    if index >= scales.len() {
        return;
    }
    let (row, group, size) = (index / scales.dim(1), index % scales.dim(1), weights.dim(1) / scales.dim(1));
    let (mut least, mut most, mut poison) = (0.0f32, 0.0f32, 0.0f32);
    for column in group * size..(group + 1) * size {
        let weight = weights[(row, column)] as f32;
        (least, most, poison) = (least.min(weight), most.max(weight), poison + 0.0 * weight);
    }
    let has_zeros = zeros.len() > 0;
    // A weight that is not finite makes the scale a NaN, so that it is not lost.
    let scale = (has_zeros.select(most / 15.0 - least / 15.0, (most / 7.0).max(least / -8.0)) + poison) as T;
    let steps = |weight: f32| ((weight / scale as f32).round_ties_even() as i32).clamp(-15, 15);
    let zero = has_zeros.select(-steps(least), 8);
    scales[(row, group)] = scale;
    if has_zeros {
        zeros[(row, group)] = zero as u8;
    }
    for word in group * size / PER_WORD..(group + 1) * size / PER_WORD {
        packed[(row, word)] = pack_word(word, |at| (steps(weights[(row, at)] as f32) + zero).clamp(0, 15) as u32);
    }
}

impl Library {
    /// Rounds `weights` to 4 bits for [`gemv_int4`](Self::gemv_int4). The shape of `scales` sets the size of a group.
    ///
    /// A group gets the least scale at which the levels from -8 to 7 cover it, and each weight the nearest level.
    pub fn quantize_int4<T: Half>(
        &self,
        stream: &Stream,
        weights: &impl AsView<T, 2>,
        packed: &mut impl AsViewMut<u32, 2>,
        scales: &mut impl AsViewMut<T, 2>,
    ) -> Result<()> {
        let group = group_size(Check("quantize_int4"), weights.as_view().shape(), scales.as_view().shape())?;
        let args = Args::new().input("weights", weights).set("group_size", group);
        self.runner().call(stream, &QUANTIZE_INT4, args.output("packed", packed).output("scales", scales))
    }
}

fn quantize<T: Half>(plan: &Plan<'_>) -> Result<()> {
    let group = plan.get::<usize>("group_size")?;
    if !group.is_multiple_of(BUNDLE) {
        return Err(plan
            .check()
            .bad_value("group_size", format_args!("is {group}, and must be a multiple of {BUNDLE}")));
    }
    let results = (plan.output::<u32, 2>("packed")?, plan.output::<T, 2>("scales")?, plan.output::<u8, 2>("zeros")?);
    let grid = Grid::covering(results.1.len(), THREADS);
    plan.launch(|()| quantize_int4::<T>(), (), grid, (plan.input::<T, 2>("weights")?, results))
}
