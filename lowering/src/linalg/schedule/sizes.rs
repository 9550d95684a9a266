//! The sizes of tiles, blocks and clusters. They were tuned on an H100.

use mosaic_dialect::{Feature, Features};

use super::accesses::Accesses;
use super::{MULTIPROCESSORS, Schedule, length};
use crate::linalg::fusion::WIDEST;
use crate::linalg::terms::{Fold, Kind, Term, Terms};

/// Tiles of one product of narrow types, each with its share of the best one's speed.
const ONE_PRODUCT: &[([i64; 2], f64)] = &[([128, 256], 1.0), ([128, 128], 0.86), ([64, 128], 0.6), ([64, 64], 0.42)];
const TWO_PRODUCTS: &[([i64; 2], f64)] = &[([128, 128], 1.0), ([128, 64], 0.8), ([64, 64], 0.55)];
const WIDE_TYPES: &[([i64; 2], f64)] = &[([128, 64], 1.0), ([64, 64], 0.8)];

impl Schedule {
    fn extents(&self, terms: &Terms<'_>) -> [Term; 2] {
        [self.row, self.columns.last().copied()].map(|var| terms.count(var.as_slice()))
    }

    /// About how many tiles of this shape there are.
    fn count(&self, terms: &Terms<'_>, tile: [i64; 2]) -> f64 {
        let pieces =
            self.extents(terms).into_iter().zip(tile).map(|(it, side)| (terms.estimate(it) / side as f64).ceil());
        pieces.product::<f64>() * terms.estimate(terms.count(&self.batch))
    }

    /// Tiles gain nothing where they are tiny, or where each element has an address of its own.
    pub(super) fn size_map(&mut self, terms: &Terms<'_>) -> Option<()> {
        let (accesses, [rows, columns], &column) =
            (Accesses::of(terms, &self.stores.concat()), self.extents(terms), self.columns.last()?);
        let is_transposed = self.row.is_some_and(|row| accesses.is_across(row, &[column]));
        // A thread takes 16 bytes of the narrowest tensor, or twice that if it would have too few in flight.
        let bytes =
            |term: Term| matches!(*terms.kind(term), Kind::Load { .. }).then(|| terms.ty(term).stored_bytes())?;
        let all: Vec<i64> = terms.walk(&self.stores.concat()).into_iter().filter_map(bytes).collect();
        let run = 16 / all.iter().copied().min().unwrap_or(4).max(2);
        let each = if run * all.iter().sum::<i64>() < 64 { 2 * run } else { run };
        let (widest, elements, threads) = match (is_transposed, self.row) {
            (true, _) => (64, 4096, 256),
            (_, Some(_)) => (256, 128 * each, 128),
            _ => (128 * each, 128 * each, 128),
        };
        let tall = length(terms, rows, 1, elements);
        let width = length(terms, columns, 1, widest.max(elements / tall));
        self.tile = [tall.min(elements / width), width];
        self.threads = (self.tile[0] * width / 4).clamp(32, threads);
        let is_regular = accesses.offsets.iter().all(|&offset| !terms.depends(terms.linear(offset).rest, column));
        (is_regular && (self.tile[0] * width >= 128 || self.batch.is_empty())).then_some(())
    }

    pub(super) fn size_rows(&mut self, terms: &Terms<'_>) {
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
            _ if folds.iter().any(goes_down) => {
                let fills = |&height: &i64| self.count(terms, [height, i64::MAX]) >= 2.0 * MULTIPROCESSORS as f64;
                let height = [128, 64].into_iter().find(fills).unwrap_or(32);
                (4096 / height.max(64), height)
            }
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

    fn is_narrow(&self, terms: &Terms<'_>) -> bool {
        let folds = terms.folds(&self.stores.concat());
        folds.iter().filter_map(|fold| terms.ty(terms.factors(fold)?[0]).width()).max() <= Some(16)
    }

    /// Takes the tile with which the last wave of blocks ends first.
    fn fit(&mut self, terms: &Terms<'_>, tiles: &[([i64; 2], f64)]) {
        let [rows, columns] = self.extents(terms);
        let time = |&([height, width], speed): &([i64; 2], f64)| {
            let tile = [length(terms, rows, 16, height), length(terms, columns, 16, width)];
            let speed = tiles.iter().rfind(|it| it.0[0] >= tile[0] && it.0[1] >= tile[1]).map_or(speed, |it| it.1);
            (tile, (self.count(terms, tile) / MULTIPROCESSORS as f64).ceil() * (tile[0] * tile[1]) as f64 / speed)
        };
        self.tile = tiles.iter().map(time).min_by(|a, b| a.1.total_cmp(&b.1)).map_or([64; 2], |it| it.0);
        self.threads = 2 * self.tile[0];
    }

    /// Whether blocks should stay, to load their next tile while they finish the last.
    fn has_many_tiles(&self, terms: &Terms<'_>, features: Features, each: f64) -> bool {
        features.has(Feature::Tma)
            && self.is_narrow(terms)
            && self.count(terms, self.tile) > each * MULTIPROCESSORS as f64
    }

    pub(super) fn size_product(&mut self, terms: &Terms<'_>, features: Features) {
        let (folds, is_narrow) = (terms.folds(&self.stores.concat()), self.is_narrow(terms));
        let is_mixed = folds.iter().filter_map(|fold| terms.factors(fold)).any(|[a, b]| terms.ty(a) != terms.ty(b));
        let tiles = match (is_narrow, folds.len()) {
            (true, 1) => ONE_PRODUCT,
            (true, _) => TWO_PRODUCTS,
            (false, 1) if is_mixed => TWO_PRODUCTS,
            _ => WIDE_TYPES,
        };
        self.fit(terms, tiles);
        // Two blocks, one above the other, share the wider operand.
        let rows = terms.fixed(terms.pieces(self.extents(terms)[0], terms.int(self.tile[0])));
        let wastes_little = rows.is_none_or(|count| count % 2 == 0 || count > 16);
        self.cluster = 1 + i64::from(features.has(Feature::Clusters) && self.tile == [128, WIDEST] && wastes_little);
        self.is_persistent = self.has_many_tiles(terms, features, 1.0);
    }

    pub(super) fn size_attention(&mut self, terms: &Terms<'_>, features: Features) {
        let is_narrow = self.is_narrow(terms);
        let tiles = [([128, WIDEST], 1.0), ([64, WIDEST], 0.8)];
        self.fit(terms, &tiles[usize::from(!is_narrow)..]);
        self.chunk = match (is_narrow, features.has(Feature::Wgmma)) {
            (true, true) => 128,
            (true, false) => 64,
            _ => 32,
        };
        let bounds = |fold: &Fold| {
            let (key, row) = (fold.innermost(), self.row?);
            let scores = terms.factors(fold)?.into_iter().find_map(|factor| terms.softmax(factor, key))?;
            Some(terms.scores(scores, [row, key]).bounds)
        };
        let bounds = terms.folds(&self.stores.concat()).iter().find_map(bounds).unwrap_or_default();
        self.is_reversed = bounds.iter().any(|bound| bound.steps[0] > 0 && bound.steps[1] < 0);
        let [rows, columns] =
            [0, 1].map(|at| terms.fixed(terms.pieces(self.extents(terms)[at], terms.int(self.tile[at]))));
        let has_pairs = rows.is_some_and(|count| count % 2 == 0) && columns == Some(1);
        self.is_persistent = match self.is_reversed {
            true => has_pairs && self.has_many_tiles(terms, features, 3.0),
            false => self.has_many_tiles(terms, features, 1.0),
        };
    }
}
