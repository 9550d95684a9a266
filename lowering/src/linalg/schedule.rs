//! Chooses a kernel's loops and tiles from the offsets that it accesses.

use super::fusion::{Form, Group, WIDEST};
use super::terms::{Fold, Kind, Term, Terms};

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
}

/// The side of a tile that covers `extent`, as far as these powers of two allow.
pub(super) fn length(terms: &Terms<'_>, extent: Term, least: i64, most: i64) -> i64 {
    terms.fixed(extent).map_or(most, |extent| (extent.clamp(1, most) as u64).next_power_of_two() as i64).max(least)
}

struct Accesses<'a, 'c> {
    terms: &'a Terms<'c>,
    offsets: Vec<Term>,
}

impl<'a, 'c> Accesses<'a, 'c> {
    fn of(terms: &'a Terms<'c>, roots: &[Term]) -> Self {
        let offset = |term| if let Kind::Load { offset, .. } = *terms.kind(term) { Some(offset) } else { None };
        Self { terms, offsets: terms.walk(roots).into_iter().filter_map(offset).collect() }
    }

    fn stride(&self, offset: Term, var: Term) -> Term {
        self.terms.linear(offset).strides.get(&var).copied().unwrap_or_else(|| self.terms.int(0))
    }

    /// How many of the last of `vars` become one: those that lie together in all memory, or whose extent `is_poor` alone.
    fn run(&self, vars: &[Term], is_poor: impl Fn(i64) -> bool) -> usize {
        let terms = self.terms;
        let continues = |&count: &usize| {
            let (outer, inner) = (vars[vars.len() - count - 1], &vars[vars.len() - count..]);
            let follows = |&offset: &Term| {
                self.stride(offset, outer) == terms.mul(self.stride(offset, inner[0]), terms.extent(inner[0]))
            };
            terms.fixed(terms.count(inner)).is_some_and(&is_poor) || self.offsets.iter().all(follows)
        };
        (1..vars.len()).take_while(continues).count() + usize::from(!vars.is_empty())
    }

    /// Whether some access is contiguous along `var`, and goes across memory along one of `others`.
    fn is_across(&self, var: Term, others: &[Term]) -> bool {
        let terms = self.terms;
        self.offsets.iter().any(|&it| {
            self.stride(it, var) == terms.int(1) && others.iter().any(|&other| other != var && terms.depends(it, other))
        })
    }
}

/// Cuts the variables that become one off the end of `vars`.
fn take_run(vars: &mut Vec<Term>, accesses: &Accesses<'_, '_>, is_poor: impl Fn(i64) -> bool) -> Vec<Term> {
    vars.split_off(vars.len() - accesses.run(vars, is_poor))
}

pub(super) fn threads(terms: &Terms<'_>, group: &Group, stores: &[[Term; 2]]) -> Schedule {
    let (stores, batch) = merge(terms, stores, std::slice::from_ref(&group.vars), &|_| 1);
    Schedule {
        style: Style::Threads,
        stores,
        batch,
        row: None,
        columns: Vec::new(),
        tile: [1, 1],
        chunk: 1,
        threads: 256,
    }
}

/// Makes one variable of each run.
fn merge(
    terms: &Terms<'_>,
    stores: &[[Term; 2]],
    runs: &[Vec<Term>],
    folds: &dyn Fn(&Fold) -> usize,
) -> (Vec<[Term; 2]>, Vec<Term>) {
    let mut vars = Vec::new();
    let indices = |run: &Vec<Term>| terms.indices(terms.fresh(terms.count(run), &mut vars), &terms.extents(run));
    let indices: Vec<Term> = runs.iter().flat_map(indices).collect();
    let mut substitution = terms.substitution(&runs.concat(), &indices).merging(folds);
    (stores.iter().map(|store| store.map(|term| substitution.of(term))).collect(), vars)
}

/// A schedule in tiles, if those suit the kernel.
pub(super) fn tiles(terms: &Terms<'_>, group: &Group, stores: &[[Term; 2]]) -> Option<Schedule> {
    let accesses = Accesses::of(terms, &stores.concat());
    let among = |set: &[Term], is_in: bool| {
        group.vars.iter().copied().filter(|it| set.contains(it) == is_in).collect::<Vec<_>>()
    };
    let (mut outer, is_ragged) = (Vec::new(), |extent: i64| extent < WIDEST && extent % 64 != 0);
    let (style, rows, columns) = match &group.form {
        Form::Threads => return None,
        Form::Map => {
            let mut vars = group.vars.clone();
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
        Form::Product { sides, softmax: Some(side), .. } => (
            Style::Attention,
            take_run(&mut among(&sides[*side], true), &accesses, |it| it < 16),
            among(&sides[1 - side], true),
        ),
        Form::Product { sides, .. } => {
            let side = usize::from(among(&sides.concat(), true).last().is_some_and(|last| sides[0].contains(last)));
            let [rows, columns] =
                [side, 1 - side].map(|side| take_run(&mut among(&sides[side], true), &accesses, is_ragged));
            (Style::Product, rows, columns)
        }
    };
    let batch = among(&[&rows[..], &outer, &columns].concat(), false);
    let alone = |vars: &[Term]| vars.iter().map(|&var| vec![var]).collect::<Vec<_>>();
    let mut runs = [alone(&batch), vec![rows.clone()], alone(&outer), vec![columns]].concat();
    runs.retain(|run| !run.is_empty());
    let is_poor = |extent: i64| extent < 64 && (style == Style::Rows || extent % 16 != 0);
    let (stores, mut vars) =
        merge(terms, stores, &runs, &|fold| Accesses::of(terms, &fold.steps).run(&fold.vars, is_poor));
    let columns = vars.split_off(batch.len() + usize::from(!rows.is_empty()));
    let row = vars.split_off(batch.len()).pop();
    let mut schedule = Schedule { style, stores, batch: vars, row, columns, tile: [1, 1], chunk: 1, threads: 128 };
    match style {
        Style::Map => schedule.size_map(terms)?,
        Style::Rows => schedule.size_rows(terms),
        _ => schedule.size_product(terms),
    }
    Some(schedule)
}

impl Schedule {
    fn extents(&self, terms: &Terms<'_>) -> [Term; 2] {
        [self.row, self.columns.last().copied()].map(|var| terms.count(var.as_slice()))
    }

    /// Tiles gain nothing where they are tiny, or where each element has an address of its own.
    fn size_map(&mut self, terms: &Terms<'_>) -> Option<()> {
        let (accesses, [rows, columns], &column) =
            (Accesses::of(terms, &self.stores.concat()), self.extents(terms), self.columns.last()?);
        let is_transposed = self.row.is_some_and(|row| accesses.is_across(row, &[column]));
        let widest = match (is_transposed, self.row, terms.fixed(columns)) {
            (true, ..) => 32,
            (_, Some(_), None) => 256,
            _ => 1024,
        };
        let width = length(terms, columns, 1, widest);
        self.tile = [length(terms, rows, 1, 1024 / width), width];
        self.threads = (self.tile[0] * width / 4).clamp(32, 128);
        let is_regular = accesses.offsets.iter().all(|&offset| !terms.depends(terms.linear(offset).rest, column));
        (is_regular && (self.tile[0] * width >= 128 || self.batch.is_empty())).then_some(())
    }

    fn size_rows(&mut self, terms: &Terms<'_>) {
        let (folds, [rows, columns]) = (terms.folds(&self.stores.concat()), self.extents(terms));
        let goes_down =
            |fold: &Fold| self.row.is_some_and(|row| Accesses::of(terms, &fold.steps).is_across(row, &fold.vars));
        let extents: Vec<Term> = folds.iter().map(|fold| terms.extent(fold.innermost())).chain([columns]).collect();
        let longest = extents
            .iter()
            .map(|&extent| terms.fixed(extent))
            .collect::<Option<Vec<_>>>()
            .and_then(|all| all.into_iter().max());
        let height;
        (self.chunk, height) = match longest {
            _ if folds.iter().any(goes_down) => (64, 32),
            Some(longest @ ..=16384) => {
                let width = length(terms, terms.int(longest), 1, 16384);
                (width, (1024 / width).clamp(1, 128))
            }
            Some(_) => (4096, 1),
            None => (1024, 1),
        };
        self.tile = [length(terms, rows, 1, height), length(terms, columns, 1, self.chunk)];
        let elements = self.tile[0] * self.chunk;
        self.threads = (elements / 16).clamp((elements / 4).clamp(32, 128), 512);
    }

    fn size_product(&mut self, terms: &Terms<'_>) {
        let (folds, [rows, columns]) = (terms.folds(&self.stores.concat()), self.extents(terms));
        let widths = folds.iter().filter_map(|fold| terms.ty(terms.factors(fold)?[0]).width());
        let is_narrow = widths.max() <= Some(16);
        let fitted = |[height, width]: [i64; 2]| [length(terms, rows, 16, height), length(terms, columns, 16, width)];
        let fills = |&[height, width]: &[i64; 2]| {
            let tiles = (terms.estimate(rows) / height as f64).ceil() * (terms.estimate(columns) / width as f64).ceil();
            tiles * terms.estimate(terms.count(&self.batch)) >= 120.0
        };
        // The largest tile leaves no registers for a second one in the epilogue.
        let is_whole = |&&offset: &&Term| self.row.iter().chain(&self.columns).all(|&var| terms.depends(offset, var));
        let is_lean =
            folds.len() == 1 && Accesses::of(terms, &self.stores.concat()).offsets.iter().filter(is_whole).count() == 1;
        let sizes: &[[i64; 2]] = match (self.style, is_narrow) {
            (Style::Attention, true) => &[[128, WIDEST], [64, WIDEST]],
            (Style::Attention, false) => &[[64, WIDEST]],
            (_, true) if is_lean => &[[128, 256], [128, 128], [64, 128], [64, 64]],
            (_, true) if folds.len() == 1 => &[[128, 128], [64, 128], [64, 64]],
            _ => &[[128, 64], [64, 64]],
        };
        self.tile = sizes.iter().copied().map(fitted).find(fills).unwrap_or(fitted(sizes[sizes.len() - 1]));
        (self.threads, self.chunk) = (2 * self.tile[0], if is_narrow { 64 } else { 32 });
    }
}
