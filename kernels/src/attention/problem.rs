//! Reads the arguments that attention and its gradient share, and plans the kernels that prepare for both.

use std::f32::consts::LOG2_E;

use mosaic::operator::{Operand, Plan};
use mosaic::prelude::*;
use mosaic::runtime::{AsViewMut, View, ViewMut};
use mosaic::{DType, Element};

use super::blocks::{MOST_BLOCKS, list_blocks, survey_blocks};
use super::formula::{Formula, Tables};
use super::params::Params;
use super::rule::{Input, Side};
use super::sequence::{HostSizes, LISTED, RECORD, SLOT, check_sequences, list_tiles};
use crate::Result;

/// The longest sequence. Positions have 32 bits.
pub(super) const LONGEST: usize = 1 << 29;
const WIDEST: usize = 256;
/// The bytes that the lines of one section may go through again and again, so that the L2 cache holds them.
const SECTION_BYTES: usize = 32 << 20;
const BOUNDS: [&str; 3] = ["query_starts", "key_starts", "key_lengths"];

/// One call, for either direction.
pub(super) struct Problem<'a> {
    plan: &'a Plan<'a>,
    pub sequences: usize,
    /// Of the queries, and of the keys.
    pub heads: [usize; 2],
    /// The most positions of a sequence, or those of all if they are packed.
    pub lengths: [usize; 2],
    /// The columns of a tile of queries or keys, and of values.
    pub head_dims: [usize; 2],
    /// Without the bias and the mask, which have a view for each side.
    params: Params<'a>,
    /// What [`survey_blocks`] leaves.
    states: Option<View<'a, i32, 4>>,
}

/// The rows of scores of one side, as kernels go through them.
pub(super) struct Jobs<'a> {
    pub params: Params<'a>,
    sizes: HostSizes,
    /// The rows of a line, and the bytes that its jobs share.
    rows: usize,
    shared_bytes: usize,
    multiprocessors: usize,
}

/// Reads the options that concern the scores alone, and which decoding has too.
pub(super) fn score_options<'a>(plan: &'a Plan<'_>) -> Result<Params<'a>> {
    let (check, mut params) = (plan.check(), Params::default());
    for (name, axis) in [("q", "head_dim"), ("v", "value_dim")] {
        if !(1..=WIDEST).contains(&plan.size(axis)?) {
            return Err(check.bad_shape(name, &shape(plan, name)?, format_args!("a head_dim from 1 to {WIDEST}")));
        }
    }
    let heads = plan.size("heads")?;
    if !heads.is_multiple_of(plan.size("kv_heads")?) {
        return Err(check.bad_shape("k", &shape(plan, "k")?, format_args!("a number of heads that divides {heads}")));
    }
    let scale = plan.get::<Option<f32>>("scale")?.unwrap_or((plan.size("head_dim")? as f32).sqrt().recip());
    if !scale.is_finite() {
        return Err(check.bad_value("scale", format_args!("is {scale}, and must be finite")));
    }
    params.variant.has_odd_scale = scale < 0.0 || !(scale * LOG2_E).is_normal();
    params.add_number(Input::Scale, scale);
    match plan.get::<Option<f32>>("softcap")? {
        Some(cap) if cap > 0.0 && (cap * LOG2_E).is_normal() => params.add_number(Input::Softcap, cap),
        Some(cap) => return Err(check.bad_value("softcap", format_args!("is {cap}, and must be a positive number"))),
        None => {}
    }
    plan.tensor("sinks")?.into_iter().for_each(|sinks| params.add_tensor(Input::Sinks, sinks));
    Ok(params)
}

/// How many keys before its own a query sees, if there is a window.
pub(super) fn window(plan: &Plan<'_>) -> Result<Option<usize>> {
    let before =
        |window: usize| window.checked_sub(1).ok_or_else(|| plan.check().bad_value("window", "must be positive"));
    plan.get::<Option<usize>>("window")?.map(|window| before(window.min(LONGEST))).transpose()
}

/// The columns of the tiles of keys, and of values.
pub(super) fn head_dims(plan: &Plan<'_>) -> Result<[usize; 2]> {
    let padded = |size: usize| size.next_multiple_of(if size > 128 { 64 } else { 32 });
    Ok([padded(plan.size("head_dim")?), padded(plan.size("value_dim")?)])
}

fn shape(plan: &Plan<'_>, name: &str) -> Result<Vec<usize>> {
    Ok(plan.tensor(name)?.map_or_else(Vec::new, |tensor| tensor.shape().to_vec()))
}

impl<'a> Problem<'a> {
    pub fn read(plan: &'a Plan<'a>) -> Result<Self> {
        let (check, params) = (plan.check(), score_options(plan)?);
        let (heads, batch, k) = ([plan.size("heads")?, plan.size("kv_heads")?], plan.size("batch")?, shape(plan, "k")?);
        let keys = if plan.has("page_table")? { plan.size("most_pages")?.saturating_mul(k[2]) } else { k[2] };
        let (lengths, is_packed) = ([plan.size("queries")?, keys], [plan.has(BOUNDS[0])?, plan.has(BOUNDS[1])?]);
        let sequences = if is_packed[0] { shape(plan, BOUNDS[0])?[0].saturating_sub(1) } else { batch };
        for (side, name) in ["q", "k"].into_iter().enumerate() {
            let slots = if is_packed[side] { sequences } else { 0 };
            if lengths[side].saturating_add(slots.saturating_mul(SLOT)) > LONGEST {
                return Err(check.bad_shape(name, &shape(plan, name)?, format_args!("at most {LONGEST} positions")));
            }
            if is_packed[side] && ([batch, k[0]][side] != 1 || sequences == 0 && lengths[side] > 0) {
                let expected = format_args!("a batch of 1, whose positions `{}` shares out", BOUNDS[side]);
                return Err(check.bad_shape(name, &shape(plan, name)?, expected));
            }
        }
        let counted = [("key_starts", 1), ("key_lengths", 0), ("page_table", 0)];
        for (name, more) in counted.into_iter().chain((!is_packed[1] && !plan.has("page_table")?).then_some(("k", 0))) {
            if shape(plan, name)?.first().is_some_and(|&size| size != sequences + more) {
                return Err(check.bad_shape(
                    name,
                    &shape(plan, name)?,
                    format_args!("a first size of {}", sequences + more),
                ));
            }
        }
        let clashes = [
            ("page_table", "key_starts"),
            ("key_lengths", "key_starts"),
            ("bias", "query_starts"),
            ("bias", "key_starts"),
            ("mask", "query_starts"),
            ("mask", "key_starts"),
        ];
        for (one, other) in clashes {
            if plan.has(one)? && plan.has(other)? {
                return Err(check.bad_value(one, format_args!("cannot be combined with `{other}`")));
            }
        }
        let mut this = Self { plan, sequences, heads, lengths, head_dims: head_dims(plan)?, params, states: None };
        this.params.variant.is_packed = is_packed;
        this.params.variant.is_ragged =
            BOUNDS.into_iter().try_fold(false, |any, name| plan.has(name).map(|has| any || has))?;
        this.read_band()?;
        this.read_dropout()?;
        this.read_formulas()?;
        Ok(this)
    }

    fn read_band(&mut self) -> Result<()> {
        let (plan, params) = (self.plan, &mut self.params);
        params.variant.is_top_left = plan.get::<String>("alignment")? == "top_left";
        let (left, right) = (window(plan)?, plan.get::<Option<usize>>("lookahead")?);
        let right = if plan.get("causal")? { Some(0) } else { right.or(left) };
        // A pack has these options only with a whole band, which may reach everywhere.
        let has_options = params.variant.is_ragged || params.variant.has(Input::Softcap);
        let [left, right] = [left, right].map(|it| it.or((plan.is_precompiled() && has_options).then_some(LONGEST)));
        for (input, reach) in [(Input::Left, left), (Input::Right, right)] {
            reach.into_iter().for_each(|reach| params.add_number(input, reach.min(LONGEST) as i32));
        }
        Ok(())
    }

    fn read_dropout(&mut self) -> Result<()> {
        let share = self.plan.get::<f64>("dropout")?;
        if !(0.0..=1.0).contains(&share) {
            return Err(self.plan.check().bad_value("dropout", format_args!("is {share}, and must be from 0 to 1")));
        }
        if let Some(seed) = self.plan.tensor("seed")?.filter(|_| share > 0.0) {
            self.params.add_tensor(Input::Seed, seed);
            self.params.add_number(Input::Dropped, (share * 2f64.powi(32)) as u32);
            self.params.add_number(Input::Boost, if share < 1.0 { (1.0 - share).recip() as f32 } else { 0.0 });
        }
        Ok(())
    }

    fn read_formulas(&mut self) -> Result<()> {
        let extents = [self.sequences, self.heads[0], self.lengths[0], self.lengths[1]];
        let (plan, mut tables) = (self.plan, Tables { shapes: Default::default(), extents });
        for (number, shape) in tables.shapes.iter_mut().enumerate() {
            if let Some(table) = plan.tensor(&format!("table{number}"))? {
                *shape = Some(table.shape().to_vec());
                self.params
                    .add_tensor(Input::Table(number), table.with_rank(table.shape().len().max(1)).unwrap_or(table));
            }
        }
        let read = |name: &str, has_score: bool| {
            let parse =
                |text: String| Formula::parse(&text, &tables, has_score).map_err(|it| plan.check().bad_value(name, it));
            plan.get::<Option<String>>(name)?.map(parse).transpose()
        };
        (self.params.variant.score_mod, self.params.variant.mask_mod) =
            (read("score_mod", true)?, read("mask_mod", false)?);
        Ok(())
    }

    /// How many slots the sequences of a side have in all.
    pub fn slots(&self, side: Side) -> usize {
        let length = self.lengths[side as usize];
        if self.params.variant.is_packed[side as usize] {
            length / SLOT + self.sequences
        } else {
            self.sequences * length.div_ceil(SLOT)
        }
    }

    /// Adds the starts and the lengths of the sequences.
    pub fn with_bounds(&self, mut params: Params<'a>) -> Result<Params<'a>> {
        for (which, name) in BOUNDS.into_iter().enumerate() {
            self.plan.tensor(name)?.into_iter().for_each(|bounds| params.add_tensor(Input::Bounds(which), bounds));
        }
        Ok(params)
    }

    fn totals(&self) -> (u32, [i32; 2]) {
        (self.sequences as u32, self.lengths.map(|length| length as i32))
    }

    /// Ends a plan.
    pub fn check_sequences(&self) -> Result<()> {
        if !self.params.variant.is_ragged {
            return Ok(());
        }
        let (params, grid) = (self.with_bounds(self.params.only(|_| false))?, Grid::covering(self.sequences, LISTED));
        params.kernel(self.plan, check_sequences, ())?.launch(self.plan.early(grid), (self.totals(), &*params.args()))
    }

    /// The parameters for a kernel whose rows are of this side, with no lists.
    pub fn params(&self, side: Side) -> Result<Params<'a>> {
        let mut params = self.params.clone();
        params.variant.side = side;
        for (input, name) in [(Input::Bias, "bias"), (Input::Mask, "mask")] {
            let Some(tensor) = self.plan.tensor(name)? else { continue };
            let whole = [self.sequences, self.heads[0], self.lengths[0], self.lengths[1]];
            let refusal =
                |_| self.plan.check().bad_shape(name, tensor.shape(), format_args!("one that broadcasts to {whole:?}"));
            let whole = tensor.broadcast_to(&whole).map_err(refusal)?;
            let whole = if side == Side::Keys { whole.permute(&[0, 1, 3, 2])? } else { whole };
            params.add_tensor(input, if whole.dtype() == DType::Bool { whole.view::<u8, 4>()?.into() } else { whole });
        }
        Ok(params)
    }

    /// Plans the lists of one side's tiles or blocks, where the call has those.
    pub fn jobs(&mut self, side: Side) -> Result<Jobs<'a>> {
        let (plan, mut params, own) = (self.plan, self.params(side)?, side as usize);
        let (mut lines, mut rows) = (self.sequences * self.heads[own], self.lengths[own]);
        let mut columns = self.lengths[1 - own];
        if !self.params.variant.is_ragged && params.variant.has_pattern() && !self.lengths.contains(&0) {
            let states = self.survey()?.permute(if side == Side::Keys { [0, 1, 3, 2] } else { [0, 1, 2, 3] })?;
            let [batch, heads, rows, columns] = states.shape();
            let mut lists = plan.scratch::<i32, 4>([batch, heads, rows, 1 + columns])?;
            plan.launch(list_blocks, (), Grid::new(batch * heads * rows, warp::SIZE), (states, &mut lists))?;
            params.add_tensor(Input::Blocks, lists.into_shared());
            params.variant.granule = self.granule();
        }
        if self.params.variant.is_ragged || params.variant.has(Input::Blocks) && side == Side::Queries {
            let mut tiles = plan.scratch::<i32, 2>([self.slots(side).max(1), RECORD])?;
            let mut few =
                self.with_bounds(params.only(|it| matches!(it, Input::Left | Input::Right | Input::Blocks)))?;
            few.variant.granule = params.variant.granule;
            let grid = plan.early(Grid::covering(tiles.shape()[0], LISTED));
            few.kernel(plan, list_tiles, ())?.launch(grid, (self.totals(), &mut tiles, &*few.args()))?;
            params.add_tensor(Input::Tiles, tiles.into_shared());
            (lines, rows, columns) =
                (self.heads[own], self.slots(side) * SLOT, self.slots([Side::Keys, Side::Queries][own]) * SLOT);
        }
        let (group, [queries, keys]) = (self.heads[0] / self.heads[1].max(1), self.totals().1);
        // Lines of queries share keys and values. Those of keys go through the queries, their gradients, and sums in `f32`.
        let bytes = 2 * columns * (self.head_dims[0] + self.head_dims[1]);
        let shared_bytes = if side == Side::Queries { bytes / group.max(1) } else { 2 * bytes * group };
        let [heads, group, lines] = [self.heads[own], group, lines].map(|count| count as u32);
        let sizes = HostSizes { heads, group, queries, keys, lines, per_line: 0, section: 0 };
        Ok(Jobs { params, sizes, rows, shared_bytes, multiprocessors: plan.multiprocessors() })
    }

    fn granule(&self) -> usize {
        self.lengths[0].max(self.lengths[1]).div_ceil(MOST_BLOCKS).next_multiple_of(SLOT)
    }

    /// The state of each block. Batches and heads share theirs if the pattern is the same for all.
    fn survey(&mut self) -> Result<View<'a, i32, 4>> {
        if let Some(states) = self.states {
            return Ok(states);
        }
        let (plan, all) = (self.plan, self.params(Side::Queries)?);
        let mut params = all.only(|input| matches!(input, Input::Left | Input::Right | Input::Mask | Input::Table(_)));
        (params.variant.mask_mod, params.variant.granule) = (all.variant.mask_mod, self.granule());
        let mask = plan.tensor("mask")?.and_then(|mask| mask.with_rank(4));
        let count = |axis: usize, name: &str, all: usize| {
            let in_mask = mask.as_ref().is_some_and(|mask| mask.shape()[axis] > 1 && mask.strides()[axis] != 0);
            if in_mask || params.variant.mask_mod.as_ref().is_some_and(|formula| formula.uses(name)) { all } else { 1 }
        };
        let [rows, columns] = self.lengths.map(|length| length.div_ceil(self.granule()));
        let mut states =
            plan.scratch([count(0, "batch", self.sequences), count(1, "head", self.heads[0]), rows, columns])?;
        let grid = Grid::new(states.len(), 128);
        params.kernel(plan, survey_blocks, ())?.launch(grid, (self.totals().1, &mut states, &*params.args()))?;
        Ok(*self.states.insert(states.into_shared()))
    }
}

impl Jobs<'_> {
    /// How many lines there are, how many rows each has, and the keys of the tensors.
    pub fn extent(&self) -> [usize; 3] {
        [self.sizes.lines as usize, self.rows, self.sizes.keys as usize]
    }

    /// For jobs of so many rows, and their number.
    pub fn of(&self, rows: usize) -> (HostSizes, usize) {
        let (lines, per_line) = (self.sizes.lines as usize, self.rows.div_ceil(rows));
        // A section has two rounds of jobs or more, without which the deal is uneven.
        let section =
            (SECTION_BYTES / self.shared_bytes.max(1)).max((2 * self.multiprocessors).div_ceil(per_line.max(1)));
        let section = lines.div_ceil(lines.div_ceil(section).max(1));
        (HostSizes { per_line: per_line as u32, section: section as u32, ..self.sizes }, lines * per_line)
    }
}

/// A result that TMA can store to: the tensor itself, or else a stand-in with rows of whole vectors.
pub(super) struct Output<'a, T> {
    pub view: ViewMut<'a, T, 4>,
    original: Option<ViewMut<'a, T, 4>>,
}

impl<'a, T: Element> Output<'a, T> {
    /// One that is not wanted has this shape, in scratch memory.
    pub fn new(plan: &'a Plan<'_>, name: &str, shape: [usize; 4]) -> Result<Self> {
        let (view, mut padded) = (plan.tensor(name)?.map(Operand::view_mut).transpose()?, shape);
        padded[3] = shape[3].next_multiple_of(16 / size_of::<T>());
        Ok(match view {
            Some(view) if padded == shape => Self { view: plan.aligned_mut(view, false)?, original: None },
            original => Self { view: plan.scratch(padded)?, original },
        })
    }

    pub fn finish(self, plan: &Plan<'_>) -> Result<()> {
        let Some(mut original) = self.original else { return Ok(()) };
        let own = self.view.into_shared().slice(3, ..original.shape()[3])?;
        plan.copy(&mut original.as_view_mut(), &own)
    }
}
