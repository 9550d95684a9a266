//! The kernels that a product chooses among.
//!
//! A kernel for each tile suits a program with few shapes. A linear layer sees every number of rows, and a pack holds only
//! so much, so those take a few kernels that each serve many shapes.

use mosaic::{Feature, Features};

use super::config::{Rounds, WIDTH_STEP};
use super::plan::Problem;
use crate::epilogue::ROWS;

/// What a tile may take of the second operand. Some suit only one that has K as its last axis.
const WIDTHS: [usize; 18] = [256, 192, 128, 64, 240, 224, 208, 176, 160, 144, 112, 96, 80, 56, 48, 40, 32, 16];

/// How many kernels a kind of product may have.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Variety {
    /// Its epilogue may store or count, so it must see each element once.
    Any,
    /// Few, if it is a linear layer's.
    Few,
    /// Only those of a pack.
    Precompiled,
    /// Only those of a pack that write sums, for a second kernel to finish.
    Staged,
}

/// A kernel, before the fields that follow from the problem. Those here are a `Config`'s.
#[derive(Clone, Copy, Debug)]
pub(super) struct Kind {
    pub is_swapped: bool,
    pub tile: [usize; 2],
    pub widths: usize,
    pub cluster: [usize; 2],
    /// The best that it may have. `One` is for a kernel that has whichever suit the problem.
    pub rounds: Rounds,
    pub is_split: bool,
}

impl Kind {
    /// It suits every problem.
    pub const LEAST: Self = PORTABLE[0];
}

const fn fixed(tile: [usize; 2], cluster: [usize; 2], rounds: Rounds) -> Kind {
    Kind { is_swapped: false, tile, widths: 1, cluster, rounds, is_split: false }
}

/// Its tile has up to `tile[1]` of C's rows, and at most 48 fewer.
const fn ranging(tile: [usize; 2], cluster: [usize; 2], rounds: Rounds) -> Kind {
    Kind { is_swapped: true, widths: ROWS / WIDTH_STEP, ..fixed(tile, cluster, rounds) }
}

const fn staged(tile: [usize; 2]) -> Kind {
    Kind { is_split: true, ..fixed(tile, [1, 1], Rounds::Many) }
}

/// Eight that lose little against all kernels, over the layers of language models with 1 to 8,192 rows.
const LINEAR: [Kind; 8] = [
    ranging([64, 64], [1, 1], Rounds::Shared),
    ranging([64, 128], [1, 1], Rounds::Shared),
    ranging([128, 64], [1, 1], Rounds::Overlapped),
    ranging([128, 128], [1, 1], Rounds::Shared),
    ranging([128, 128], [1, 2], Rounds::Overlapped),
    ranging([128, 192], [2, 1], Rounds::Overlapped),
    ranging([192, 128], [1, 2], Rounds::Overlapped),
    ranging([128, 256], [2, 1], Rounds::Overlapped),
];
/// For operands in any order, and a result that TMA may not be able to store.
const GENERAL: [Kind; 3] = [
    fixed([64, 128], [1, 1], Rounds::Shared),
    fixed([128, 128], [1, 1], Rounds::Many),
    fixed([128, 256], [2, 1], Rounds::Overlapped),
];
/// For `mma.sync`, and for `f32`.
const PORTABLE: [Kind; 3] = [
    fixed([64, 64], [1, 1], Rounds::Many),
    fixed([64, 128], [1, 1], Rounds::Many),
    fixed([128, 128], [1, 1], Rounds::Many),
];
const STAGED: [Kind; 2] = [staged([64, 64]), staged([128, 128])];

impl Problem {
    /// Whether the product takes one of a few kernels.
    pub(super) fn has_family(&self) -> bool {
        let is_linear = self.is_k_major == [true; 2] && !self.mode.adds && self.sizes[0] > 1;
        match self.variety {
            Variety::Any => false,
            Variety::Few => is_linear && !Features::of(self.arch).has(Feature::TensorMemory),
            Variety::Precompiled | Variety::Staged => true,
        }
    }

    /// Some may not suit the problem.
    pub(super) fn kinds(&self) -> Vec<Kind> {
        if self.variety == Variety::Staged {
            return STAGED.to_vec();
        }
        if !self.has_family() {
            return self.all_kinds();
        }
        let has_ranges = self.is_k_major == [true; 2] && self.stores_lines && !self.mode.adds;
        let direct: &[Kind] = match self.has_wgmma() {
            true if has_ranges => &LINEAR,
            true => &GENERAL,
            false => &PORTABLE,
        };
        // It stands in for those that a short K would keep from overlapping.
        let spare = (self.has_wgmma() && has_ranges && self.variety == Variety::Precompiled).then_some(GENERAL[1]);
        direct.iter().copied().chain(spare).chain([STAGED[0]]).collect()
    }

    fn all_kinds(&self) -> Vec<Kind> {
        let clusters: &[[usize; 2]] = if self.is_async() { &[[1, 1], [2, 1], [1, 2]] } else { &[[1, 1]] };
        let heights = [4 * ROWS, 2 * ROWS, ROWS].into_iter().filter(|&height| height <= 2 * self.most_rows());
        let tiles =
            heights.chain(self.has_wgmma().then_some(3 * ROWS)).flat_map(|height| WIDTHS.map(|width| [height, width]));
        let mut kinds = Vec::new();
        for (tile, is_swapped) in tiles.flat_map(|tile| [(tile, false), (tile, true)]) {
            let alone = Kind { is_swapped, ..fixed(tile, [1, 1], Rounds::One) };
            for &cluster in clusters {
                kinds.extend([false, true].map(|is_split| Kind { cluster, is_split, ..alone }));
            }
            // The sums lie over the first operand's stages, of which an epilogue with spare bytes may leave too few.
            if self.has_wgmma() && tile.iter().all(|&size| size <= 2 * ROWS) && self.spare_bytes == 0 {
                kinds.push(Kind { rounds: Rounds::Shared, ..alone });
            }
        }
        kinds
    }
}
