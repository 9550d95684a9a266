//! From a call's tensors to launches.

use mosaic::DType;
use mosaic::dsl::Strided;
use mosaic::operator::{Access, Plan, Result, VECTOR_BYTES, absent, for_type};
use mosaic::prelude::*;
use mosaic::runtime::{AsViewMut, View, ViewMut};

use super::kernels::{Config, WARPS, rope, rope_append};

/// Puts the tokens before the heads.
const BY_TOKEN: [usize; 4] = [0, 2, 1, 3];
const MOST_HEAD_DIM: usize = 1024;

#[derive(Clone, Copy)]
pub(super) enum Form {
    /// It has the names of the input and the result.
    Rotate([&'static str; 2]),
    Append,
    Split,
    /// The gradient of a split.
    Join,
}

pub(super) fn launches(plan: &Plan<'_>, form: Form, is_inverse: bool) -> Result<()> {
    let input = match form {
        Form::Rotate([input, _]) => input,
        Form::Append => "q",
        Form::Split => "qkv",
        Form::Join => "d_q",
    };
    let (check, [tokens, head_dim, rows, pairs]) =
        (plan.check(), [plan.size("tokens")?, plan.size("head_dim")?, plan.size("rows")?, plan.size("pairs")?]);
    let has_positions = plan.has("positions")?;
    if head_dim > MOST_HEAD_DIM {
        return Err(check.bad_value(input, format_args!("has the head_dim {head_dim}, and may have {MOST_HEAD_DIM}")));
    }
    if !(1..=head_dim / 2).contains(&pairs) {
        return Err(check.bad_value(
            "cos",
            format_args!("has {pairs} columns, and must have 1 to {}: one for each pair", head_dim / 2),
        ));
    }
    if !has_positions && rows < tokens {
        return Err(check.bad_value("cos", format_args!("has {rows} rows, and there are {tokens} tokens")));
    }
    let heads = plan.tensor(input)?.map_or(0, |tensor| tensor.shape()[1]);
    if plan.size("batch")?.saturating_mul(tokens).saturating_mul(heads) > i32::MAX as usize {
        return Err(check.bad_value(input, format_args!("may have {} heads in all its tokens", i32::MAX)));
    }
    let (is_interleaved, rest) = (plan.get("interleaved")?, head_dim - 2 * pairs);
    let config = Config { access: Access::Vectors, heads: 0, pairs, rest, is_interleaved, is_inverse, has_positions };
    let (table, index) = (plan.dtype("C")?, if has_positions { plan.dtype("I")? } else { DType::I64 });
    for_type!(plan.dtype("T")?, T in [bf16, f16, f32] => for_type!(index, I in [i64, i32] => {
        match table {
            DType::F32 => Rotation::<f32, I>::new(plan, config)?.apply::<T>(form),
            _ if table == plan.dtype("T")? => Rotation::<T, I>::new(plan, config)?.apply::<T>(form),
            _ => Err(check.bad_value("cos", format_args!("holds {table}, and must hold f32 or the type of `{input}`"))),
        }
    }))
}

struct Rotation<'a, C, I> {
    plan: &'a Plan<'a>,
    /// Its access and its heads are still to be chosen.
    config: Config,
    /// The cosines and the sines, and the positions.
    angles: ([View<'a, C, 3>; 2], View<'a, I, 2>),
}

impl<'a, C: Float, I: Int> Rotation<'a, C, I> {
    fn new(plan: &'a Plan<'a>, config: Config) -> Result<Self> {
        let angles = ([for_batch(plan, "cos")?, for_batch(plan, "sin")?], for_batch(plan, "positions")?);
        Ok(Self { plan, config, angles })
    }

    fn apply<T: Float>(self, form: Form) -> Result<()> {
        let plan = self.plan;
        let read = |name: &str| -> Result<View<'_, T, 4>> { Ok(plan.input(name)?.permute(BY_TOKEN)?) };
        let written = |name: &str| -> Result<ViewMut<'_, T, 4>> { Ok(plan.output(name)?.permute(BY_TOKEN)?) };
        let copy = Self { config: Config { pairs: 0, rest: plan.size("head_dim")?, ..self.config }, ..self };
        let (parts, mut start) = ([(&self, "q"), (&self, "k"), (&copy, "v")], 0);
        let mut next = |count: usize| {
            start += count;
            start - count..start
        };
        match form {
            Form::Rotate([input, result]) => self.rotate(read(input)?, written(result)?),
            Form::Append => self.append(
                [read("q")?, read("k")?, read("v")?],
                [written("y")?, written("k_cache")?, written("v_cache")?],
            ),
            Form::Split => parts.into_iter().try_for_each(|(rotation, name)| {
                let part = written(name)?;
                rotation.rotate(read("qkv")?.slice(2, next(part.shape()[2]))?, part)
            }),
            Form::Join => {
                let mut whole = written("d_qkv")?;
                parts.into_iter().try_for_each(|(rotation, name)| {
                    let part = read(&format!("d_{name}"))?;
                    rotation.rotate(part, whole.as_view_mut().slice(2, next(part.shape()[2]))?)
                })
            }
        }
    }

    /// For a kernel whose tensors allow these accesses, and which has warps for the heads of each of `inputs`.
    fn fitted<T: Float>(&self, accesses: &[Access], inputs: &[View<'_, T, 4>]) -> (Config, Grid) {
        let (Config { pairs, rest, .. }, [batch, tokens, heads, _]) = (self.config, inputs[0].shape());
        let mut all = accesses.iter().copied().chain(self.angles.0.iter().map(Access::of));
        let has_vectors = (pairs * size_of::<T>()).is_multiple_of(VECTOR_BYTES) && all.all(|it| it == Access::Vectors);
        let access = if has_vectors { Access::Vectors } else { Access::Strided };
        let each =
            heads_of_warp(pairs.max(rest / 2) * size_of::<T>(), if self.plan.is_precompiled() { 1 } else { heads });
        let warps = batch * tokens * inputs.iter().map(|input| input.shape()[2].div_ceil(each)).sum::<usize>();
        (
            Config { access, heads: each, ..self.config },
            self.plan.early(Grid::new(warps.div_ceil(WARPS), WARPS * warp::SIZE)),
        )
    }

    fn rotate<T: Float>(&self, x: View<'_, T, 4>, y: ViewMut<'_, T, 4>) -> Result<()> {
        let (config, grid) = self.fitted(&[Access::of(&x), Access::of(&y)], &[x]);
        match config.access {
            Access::Vectors => self.plan.launch(rope::<T, C, I, Aligned>, config, grid, ((x, self.angles), y)),
            _ => self.plan.launch(rope::<T, C, I, Strided>, config, grid, ((x, self.angles), y)),
        }
    }

    fn append<T: Float>(&self, inputs: [View<'_, T, 4>; 3], outputs: [ViewMut<'_, T, 4>; 3]) -> Result<()> {
        let accesses = [inputs.each_ref().map(Access::of), outputs.each_ref().map(Access::of)].concat();
        let (plan, (config, grid), [y, k_cache, v_cache]) = (self.plan, self.fitted(&accesses, &inputs[..2]), outputs);
        let (key, read) = ((config, plan.has("page_table")?), (inputs, self.angles, plan.input("page_table")?));
        match config.access {
            Access::Vectors => plan.launch(rope_append::<T, C, I, Aligned>, key, grid, (read, (y, k_cache, v_cache))),
            _ => plan.launch(rope_append::<T, C, I, Strided>, key, grid, (read, (y, k_cache, v_cache))),
        }
    }
}

/// As many as give each thread two accesses to each half of a head, or one where that leaves fewer of them idle.
fn heads_of_warp(half_bytes: usize, heads: usize) -> usize {
    let least = (warp::SIZE * VECTOR_BYTES / half_bytes.next_power_of_two()).clamp(1, warp::SIZE);
    if heads.div_ceil(least).is_multiple_of(2) { 2 * least } else { least }
}

/// An input whose first axis is the whole batch, if it is given.
fn for_batch<'a, T: Number, const N: usize>(plan: &'a Plan<'_>, name: &str) -> Result<View<'a, T, N>> {
    if !plan.has(name)? {
        return absent();
    }
    let (view, batch) = (plan.input::<T, N>(name)?, plan.size("batch")?);
    Ok(if view.shape()[0] == batch { view } else { view.broadcast(0, batch)? })
}
