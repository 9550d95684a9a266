//! Attention's forward pass, for many queries at once.

mod config;
mod kernel;
mod main_loop;
mod repair;
mod schedule;
mod softmax;

use std::f32::consts::LOG2_E;

use mosaic::prelude::*;
use mosaic::runtime::{AsView, AsViewMut, ViewMut};

use self::config::{Config, HEAD_DIMS};
use self::kernel::attention;
use self::repair::repair_attention;
use crate::check::{Check, has_unit_stride};
use crate::{Half, Library, Result};

/// The longest sequence. Positions have 32 bits.
const LONGEST: usize = 1 << 29;
/// The keys and values that the heads of one section of the schedule may have, so that the L2 cache holds them.
const SECTION_BYTES: usize = 32 << 20;

/// The options of [`Library::attention`].
#[derive(Debug, Default)]
pub struct AttentionOptions<'a> {
    is_causal: bool,
    scale: Option<f32>,
    log_sum_exp: Option<ViewMut<'a, f32, 3>>,
}

impl<'a> AttentionOptions<'a> {
    /// Every query sees every key, and scores are divided by the square root of head_dim.
    pub fn new() -> Self {
        Self::default()
    }

    /// Whether a query sees only the keys up to its own position. The last query is at the position of the last key.
    pub fn causal(self, is_causal: bool) -> Self {
        Self { is_causal, ..self }
    }

    /// Multiplies the scores by this positive number instead.
    pub fn scale(self, scale: f32) -> Self {
        Self { scale: Some(scale), ..self }
    }

    /// Also writes the natural logarithm of each query's sum of exponentials, in the shape `[batch, heads, queries]`.
    pub fn log_sum_exp(self, to: &'a mut impl AsViewMut<f32, 3>) -> Self {
        Self { log_sum_exp: Some(to.as_view_mut()), ..self }
    }
}

impl Library {
    /// `out = softmax(q · kᵀ · scale) · v`. The axes of each are `[batch, heads, positions, head_dim]`, in any order in
    /// memory that has the last one last, and head_dim is 64, 128 or 256.
    ///
    /// `k` and `v` may have fewer heads, each of which then serves that many neighbouring heads of `q`. A query that
    /// sees no key gets zeros, and a log-sum-exp of minus infinity.
    pub fn attention<T: Half>(
        &self,
        stream: &Stream,
        q: &impl AsView<T, 4>,
        k: &impl AsView<T, 4>,
        v: &impl AsView<T, 4>,
        options: AttentionOptions<'_>,
        out: &mut impl AsViewMut<T, 4>,
    ) -> Result<()> {
        let (check, q, k, v, mut out) = (Check("attention"), q.as_view(), k.as_view(), v.as_view(), out.as_view_mut());
        let ([batch, heads, queries, head_dim], [_, key_heads, keys, _]) = (q.shape(), k.shape());
        if !HEAD_DIMS.contains(&head_dim) {
            return Err(check.bad_shape("q", &q.shape(), format_args!("one of {HEAD_DIMS:?} as its head_dim")));
        }
        check.shape("k", k.shape(), [batch, key_heads, keys, head_dim])?;
        if !heads.is_multiple_of(key_heads) {
            return Err(check.bad_shape("k", &k.shape(), format_args!("a number of heads that divides {heads}")));
        }
        check.shape("v", v.shape(), k.shape())?;
        check.shape("out", out.shape(), q.shape())?;
        for (argument, view) in [("q", q), ("k", k), ("v", v), ("out", out.as_view())] {
            check.copyable(argument, &view)?;
            if view.shape()[2] > LONGEST {
                return Err(check.bad_shape(argument, &view.shape(), format_args!("at most {LONGEST} positions")));
            }
        }
        let scale = options.scale.unwrap_or((head_dim as f32).sqrt().recip());
        if !(scale * LOG2_E).is_normal() || scale < 0.0 {
            return Err(check.bad_value("scale", format_args!("is {scale}, and must be a positive number")));
        }
        let mut nothing = stream.scratch([0; 3])?;
        let mut log_sum_exp = match options.log_sum_exp {
            Some(view) => check.shape("log_sum_exp", view.shape(), [batch, heads, queries]).map(|()| view)?,
            None => nothing.view_mut(),
        };
        if !has_unit_stride(&log_sum_exp) {
            return Err(check.bad_layout("log_sum_exp", "must have a last stride of 1"));
        }
        if q.is_empty() {
            return Ok(());
        }

        let (all_heads, multiprocessors) = (batch * heads, self.multiprocessors());
        let config =
            Config::choose(self.engine().arch(), multiprocessors, [all_heads, queries, head_dim], options.is_causal);
        let jobs = all_heads * queries.div_ceil(config.queries());
        let grid = Grid::new(jobs.min(multiprocessors), config.threads());
        // A section has two rounds of jobs or more, without which the deal is uneven.
        let fitting = SECTION_BYTES / (2 * keys.max(1) * head_dim * size_of::<T>()) * (heads / key_heads);
        let section = fitting.max((2 * multiprocessors).div_ceil(jobs / all_heads));
        let section = all_heads.div_ceil(all_heads.div_ceil(section)) as u32;
        let (attend, scale) = (self.kernel(attention::<T>, config)?, scale * LOG2_E);
        let repair = self.kernel(repair_attention::<T>, config)?;
        attend.launch(stream, self.early(grid), (q, k, v, &mut out, &mut log_sum_exp, scale, section))?;
        Ok(repair.launch(stream, self.early(Grid::new(jobs, warp::SIZE)), ([q, k, v], out, log_sum_exp, scale))?)
    }
}
