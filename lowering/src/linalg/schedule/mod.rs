//! Chooses a kernel's loops and tiles from the offsets that it accesses.

mod accesses;
mod pieces;
mod sizes;

use mosaic_dialect::Features;

use self::accesses::Accesses;
use super::fusion::{Form, Group, WIDEST};
use super::terms::{Fold, Term, Terms};

/// Those of the GPUs that tiles are chosen for.
pub(super) const MULTIPROCESSORS: i64 = 132;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Style {
    /// Each thread computes one element.
    Threads,
    Map,
    /// A block goes along whole rows.
    Rows,
    Product,
    Attention,
}

pub(super) struct Schedule {
    pub style: Style,
    /// The place and the value of each output.
    pub stores: Vec<[Term; 2]>,
    /// The variables that have one value in a block, or in a thread.
    pub batch: Vec<Term>,
    pub row: Option<Term>,
    /// The last runs along a tile's columns. Only [`Style::Rows`] has others.
    pub columns: Vec<Term>,
    pub tile: [i64; 2],
    /// The most elements of a fold that one tile takes.
    pub chunk: i64,
    pub threads: i64,
    /// How many blocks, one above the other, share their loads.
    pub cluster: i64,
    /// Whether a block goes on to other tiles, so that their loads overlap its stores.
    pub is_persistent: bool,
    /// Whether the last rows come first, as they take longest.
    pub is_reversed: bool,
}

impl Schedule {
    fn new(style: Style, stores: Vec<[Term; 2]>, batch: Vec<Term>, row: Option<Term>, columns: Vec<Term>) -> Self {
        let (tile, chunk, threads, cluster) = ([1, 1], 1, 256, 1);
        Self {
            style,
            stores,
            batch,
            row,
            columns,
            tile,
            chunk,
            threads,
            cluster,
            is_persistent: false,
            is_reversed: false,
        }
    }
}

/// The side of a tile that covers `extent`, as far as these powers of two allow.
pub(super) fn length(terms: &Terms<'_>, extent: Term, least: i64, most: i64) -> i64 {
    terms.fixed(extent).map_or(most, |extent| (extent.clamp(1, most) as u64).next_power_of_two() as i64).max(least)
}

/// Cuts the variables that become one off the end of `vars`.
fn take_run(vars: &mut Vec<Term>, accesses: &Accesses<'_, '_>, is_poor: impl Fn(i64) -> bool) -> Vec<Term> {
    vars.split_off(vars.len() - accesses.run(vars, is_poor))
}

pub(super) fn threads(terms: &Terms<'_>, group: &Group, stores: &[[Term; 2]]) -> Schedule {
    let unmerged = |fold: &Fold| fold.vars.iter().map(|&var| vec![var]).collect();
    let (stores, batch) = merge(terms, stores, std::slice::from_ref(&group.vars), &unmerged);
    Schedule::new(Style::Threads, stores, batch, None, Vec::new())
}

/// Makes one variable of each run.
fn merge(
    terms: &Terms<'_>,
    stores: &[[Term; 2]],
    runs: &[Vec<Term>],
    folds: &dyn Fn(&Fold) -> Vec<Vec<Term>>,
) -> (Vec<[Term; 2]>, Vec<Term>) {
    let mut vars = Vec::new();
    let indices = |run: &Vec<Term>| terms.indices(terms.fresh(terms.count(run), &mut vars), &terms.extents(run));
    let indices: Vec<Term> = runs.iter().flat_map(indices).collect();
    let mut substitution = terms.substitution(&runs.concat(), &indices).merging(folds);
    (stores.iter().map(|store| store.map(|term| substitution.of(term))).collect(), vars)
}

/// A schedule in tiles, if those suit the kernel.
pub(super) fn tiles(terms: &Terms<'_>, group: &Group, stores: &[[Term; 2]], features: Features) -> Option<Schedule> {
    let (parts, stores) = pieces::undivided(terms, &group.vars, stores);
    let all: Vec<Term> = parts.iter().map(|part| part[0]).collect();
    let (all, stores) =
        if group.form == Form::Map { pieces::side_by_side(terms, &all, &stores) } else { (all, stores) };
    // The form names the variables as they were.
    let is_among =
        |set: &[Term], var: Term| set.contains(&parts.iter().find(|part| part[0] == var).map_or(var, |it| it[1]));
    let accesses = Accesses::of(terms, &stores.concat());
    let among =
        |set: &[Term], is_in: bool| all.iter().copied().filter(|&it| is_among(set, it) == is_in).collect::<Vec<_>>();
    let (mut outer, is_ragged) = (Vec::new(), |extent: i64| extent < WIDEST && extent % 64 != 0);
    let (style, rows, columns) = match &group.form {
        Form::Threads => return None,
        Form::Map => {
            let mut vars = all.clone();
            let columns = take_run(&mut vars, &accesses, |_| false);
            vars.truncate(
                vars.iter().position(|&var| accesses.is_across(var, &columns)).map_or(vars.len(), |at| at + 1),
            );
            (Style::Map, take_run(&mut vars, &accesses, |_| false), columns)
        }
        Form::Rows(rows) => {
            outer = among(rows, false);
            (
                Style::Rows,
                take_run(&mut among(rows, true), &accesses, |_| false),
                take_run(&mut outer, &accesses, |it| it < 64),
            )
        }
        Form::Product { sides, softmax: Some(side), .. } if terms.folds(&stores.concat()).len() > 1 => (
            Style::Attention,
            take_run(&mut among(&sides[*side], true), &accesses, |it| it < 16),
            among(&sides[1 - side], true),
        ),
        Form::Product { sides, .. } => {
            let side = usize::from(among(&sides.concat(), true).last().is_some_and(|&last| is_among(&sides[0], last)));
            let [rows, columns] =
                [side, 1 - side].map(|side| take_run(&mut among(&sides[side], true), &accesses, is_ragged));
            (Style::Product, rows, columns)
        }
    };
    let batch: Vec<Term> =
        all.iter().copied().filter(|var| [&rows, &outer, &columns].iter().all(|it| !it.contains(var))).collect();
    let alone = |vars: &[Term]| vars.iter().map(|&var| vec![var]).collect::<Vec<_>>();
    let mut runs = [alone(&batch), vec![rows.clone()], alone(&outer), vec![columns]].concat();
    runs.retain(|run| !run.is_empty());
    let is_poor = |extent: i64| extent < 64 && (style == Style::Rows || extent % 16 != 0);
    let (stores, mut vars) = merge(terms, &stores, &runs, &|fold| Accesses::loops(terms, fold, is_poor));
    let columns = vars.split_off(batch.len() + usize::from(!rows.is_empty()));
    let row = vars.split_off(batch.len()).pop();
    let mut schedule = Schedule::new(style, stores, vars, row, columns);
    match style {
        Style::Map => schedule.size_map(terms)?,
        Style::Rows => schedule.size_rows(terms),
        Style::Attention => schedule.size_attention(terms, features),
        _ => schedule.size_product(terms, features),
    }
    Some(schedule)
}
