//! What a program is, and how a seed chooses one.

use mosaic::{Arch, DType};

use crate::hardening::random::Random;

/// The entries of the table that checked accesses read. Each is its own index, modulo [`PERIOD`].
pub const TABLE: usize = 64;
/// A position goes round this many tiles of an input.
pub const PERIOD: usize = 5;
/// A narrowed sum lies within this, which every type holds exactly.
pub const LIMIT: i32 = 40;

/// A number that the kernel learns only at run time.
#[derive(Clone, Copy, Debug)]
pub enum Source {
    Computed,
    /// Through a checked load from the table.
    Table,
}

/// A tile of the program's element type, whose sizes its user gives.
#[derive(Clone, Debug)]
pub enum Operand {
    /// The position moves it along the axis, and the block along the other, unless it `is_common`. Its first column is
    /// `shift` further on.
    Load {
        input: usize,
        axis: usize,
        source: Source,
        shift: usize,
        is_common: bool,
    },
    /// The rows that [`picked`] gives.
    Gather {
        input: usize,
    },
    /// The tile that the `Let` with this number has made, counting those in scope.
    Named(usize),
    /// An accumulator, narrowed.
    Sums(usize),
    /// A narrowed dot. With `is_centred`, each row's maximum is subtracted first.
    Product {
        operands: Box<[Operand; 2]>,
        depth: usize,
        is_centred: bool,
    },
    Transposed(Box<Operand>),
    /// By way of the accumulators' type.
    Doubled(Box<Operand>),
    /// Times a row, or a column, of the second input.
    Scaled(Box<Operand>, usize),
}

impl Operand {
    /// Whether it surely comes from a load, by way of no dot.
    pub fn is_loaded(&self) -> bool {
        match self {
            Self::Load { .. } | Self::Gather { .. } => true,
            Self::Named(_) | Self::Sums(_) | Self::Product { .. } => false,
            Self::Transposed(inner) | Self::Doubled(inner) | Self::Scaled(inner, _) => inner.is_loaded(),
        }
    }
}

#[derive(Clone, Debug)]
pub enum Statement {
    Let([usize; 2], Operand),
    Dot {
        sums: usize,
        operands: [Operand; 2],
        depth: usize,
    },
    Negate(usize),
    Clear(usize),
    /// To a band of columns of its own, in the wide output or the narrow one. With `moves`, the position picks the rows.
    Store {
        sums: usize,
        band: usize,
        is_narrow: bool,
        moves: bool,
    },
    /// A checked scalar store by the first thread.
    Count,
    Sync,
    /// The position inside is `rounds` times that outside, plus the round.
    Loop {
        rounds: usize,
        source: Source,
        is_while: bool,
        body: Vec<Statement>,
    },
    /// On whether the position is a multiple of this.
    Branch(usize, Source, [Vec<Statement>; 2]),
}

/// How a matrix lies in its buffer.
#[derive(Clone, Copy, Debug)]
pub enum Placement {
    /// Each row starts at a multiple of 16 bytes.
    Aligned,
    Dense,
    /// One element further on than `Aligned`.
    Shifted,
    ColumnMajor,
}

#[derive(Debug)]
pub struct Program {
    pub arch: Arch,
    pub element: DType,
    pub threads: usize,
    pub blocks: usize,
    /// Then the position starts at zero, and otherwise at the block's index.
    pub is_cluster: bool,
    pub stages: Option<usize>,
    /// That of both accumulators.
    pub tile: [usize; 2],
    pub inputs: [([usize; 2], Placement); 2],
    /// The wide one and the narrow one.
    pub outputs: [([usize; 2], Placement); 2],
    pub body: Vec<Statement>,
}

/// The row that a gather has at this place, if the input has it. Otherwise that row is absent.
pub fn picked(place: usize) -> Option<usize> {
    Some(place * 7 % 61).filter(|_| place % 6 != 4)
}

struct Generator<'a> {
    random: &'a mut Random,
    tile: [usize; 2],
    /// The K of most dots.
    depth: usize,
    /// What every K is a multiple of.
    least_depth: usize,
    /// How many more dots it may add, which keeps registers and shared memory within reason.
    dots: usize,
    /// Then there are registers for only one accumulator, and for no dot that gives a right operand.
    is_large: bool,
    /// One dot in so many takes the result of another, as in attention.
    chain_period: usize,
    names: Vec<[usize; 2]>,
    bands: usize,
}

impl Generator<'_> {
    fn one_in(&mut self, count: usize) -> bool {
        self.random.below(count) == 0
    }

    fn sums(&mut self) -> usize {
        usize::from(!self.is_large && self.one_in(3))
    }

    fn source(&mut self) -> Source {
        if self.one_in(4) { Source::Table } else { Source::Computed }
    }

    fn load(&mut self, axis: usize) -> Operand {
        let (input, shift) = (self.random.below(2), *self.random.pick(&[0, 0, 0, 0, 0, 16, 3]));
        if self.one_in(6) {
            Operand::Gather { input }
        } else {
            Operand::Load { input, axis, source: self.source(), shift, is_common: self.one_in(2) }
        }
    }

    /// `axis` is that of K.
    fn operand(&mut self, sizes: [usize; 2], axis: usize) -> Operand {
        let [rows, columns] = sizes;
        let named = |sizes: [usize; 2]| self.names.iter().rposition(|&own| own == sizes).map(Operand::Named);
        let named = named(sizes).or(named([columns, rows]).map(|it| Operand::Transposed(it.into())));
        let is_transposed = self.one_in(3);
        let plain = if is_transposed { Operand::Transposed(self.load(1 - axis).into()) } else { self.load(axis) };
        match (self.random.below(12), named) {
            (0..6, Some(named)) => named,
            (0 | 6, _) if sizes == self.tile => Operand::Sums(self.sums()),
            (1 | 7 | 8, _) if self.dots > 0 && (axis == 1 || !self.is_large) => self.product(sizes),
            (9, _) => Operand::Doubled(plain.into()),
            (10, _) => Operand::Scaled(plain.into(), self.random.below(2)),
            _ => plain,
        }
    }

    fn product(&mut self, [rows, columns]: [usize; 2]) -> Operand {
        let depth = self.depth;
        self.dots -= 1;
        let operands = [self.operand([rows, depth], 1), self.operand([depth, columns], 0)].into();
        Operand::Product { operands, depth, is_centred: self.one_in(3) }
    }

    fn dot(&mut self) -> Statement {
        let [rows, columns] = self.tile;
        let depth = *self.random.pick(&[self.depth, self.depth, self.depth, self.least_depth, columns]);
        let depth = if depth.is_multiple_of(self.least_depth) && depth <= 2 * self.depth { depth } else { self.depth };
        self.dots = self.dots.saturating_sub(1);
        let is_chained = self.dots > 0 && self.one_in(self.chain_period);
        let left = if is_chained { self.product([rows, depth]) } else { self.operand([rows, depth], 1) };
        Statement::Dot { sums: self.sums(), operands: [left, self.operand([depth, columns], 0)], depth }
    }

    fn store(&mut self, sums: usize) -> Statement {
        self.bands += 1;
        Statement::Store { sums, band: self.bands - 1, is_narrow: self.one_in(2), moves: self.one_in(2) }
    }

    fn repeated(&mut self, level: usize) -> Statement {
        let rounds = *self.random.pick(if level == 0 { &[0, 1, 2, 3, 5, 7, 10] } else { &[0, 1, 2, 2, 3, 3, 4] });
        Statement::Loop { rounds, source: self.source(), is_while: self.one_in(5), body: self.block(level + 1, true) }
    }

    /// `level` is how many loops and branches lie around it.
    fn block(&mut self, level: usize, needs_dot: bool) -> Vec<Statement> {
        let (names, mut body) = (self.names.len(), Vec::new());
        let count = 1 + self.random.below(4);
        let main = self.random.below(count);
        for at in 0..count {
            let (sums, has_dots) = (self.sums(), self.dots > 0);
            body.push(match self.random.below(14) {
                _ if at == main && level == 0 => self.repeated(level),
                0..3 if at == main && level < 3 && has_dots => self.repeated(level),
                _ if at == main && needs_dot => self.dot(),
                0..3 if has_dots => self.dot(),
                3 | 4 if has_dots && level < 2 => self.repeated(level),
                5 | 6 if level < 3 => {
                    let arms = [self.block(level + 1, has_dots), self.block(level + 2, false)];
                    Statement::Branch(2 + self.random.below(2), self.source(), arms)
                }
                7..10 if has_dots => {
                    let axis = self.random.below(2);
                    let sizes = if axis == 1 { [self.tile[0], self.depth] } else { [self.depth, self.tile[1]] };
                    let operand = self.operand(sizes, axis);
                    self.names.push(sizes);
                    Statement::Let(sizes, operand)
                }
                10 | 11 if self.bands < 3 => self.store(sums),
                12 => self.random.pick(&[Statement::Count, Statement::Sync, Statement::Clear(sums)]).clone(),
                13 => Statement::Negate(sums),
                _ => continue,
            });
        }
        self.names.truncate(names);
        body
    }

    /// Sizes that cover all of `whole` or a little less, and a placement.
    fn matrix(&mut self, whole: [usize; 2]) -> ([usize; 2], Placement) {
        use Placement::*;
        let sizes = whole.map(|size| size - self.random.pick(&[0, 0, 16, 5]).min(&(size - 1)));
        (sizes, *self.random.pick(&[Aligned, Aligned, Aligned, Aligned, Dense, Shifted, ColumnMajor]))
    }
}

impl Program {
    pub fn generate(random: &mut Random) -> Self {
        let element = *random.pick(&[DType::F16, DType::F16, DType::BF16, DType::BF16, DType::I8, DType::F32]);
        let (threads, least_depth) = (
            *random.pick(&[32, 64, 96, 160, 192, 128, 128, 128, 128, 128, 256, 256, 384]),
            16.max(32 / element.size()),
        );
        // A large tile leaves it to the compiler to fit the stages into shared memory.
        let is_large = element != DType::F32 && threads % 128 == 0 && random.below(8) == 0;
        let (tile, depth, stages) = if is_large {
            ([threads / 2, 128], *random.pick(&[64, 128]), None)
        } else {
            // Five or six warps would hold copies of most of 128 rows.
            let tall = if [160, 192].contains(&threads) { 64 } else { threads.min(128) };
            let rows = *random.pick(&[threads / 2, threads / 2, threads / 2, threads / 2, tall, 8, 32, 48]);
            let columns =
                *random.pick(&[16, 32, 32, 64, if rows == 8 { 48 } else { 8 }, if rows == 8 { 16 } else { 24 }]);
            let stages = *random.pick(&[None, None, None, Some(0), Some(1), Some(2), Some(3)]);
            (
                [rows, columns],
                least_depth * if element == DType::F32 { 1 } else { *random.pick(&[1, 1, 2, 2, 3]) },
                stages,
            )
        };
        let (blocks, dots) = (1 + random.below(2), 1 + random.below(if is_large { 3 } else { 4 }));
        let chain_period = *random.pick(&[1, 4]);
        let mut generator =
            Generator { random, tile, depth, least_depth, dots, is_large, chain_period, names: Vec::new(), bands: 0 };
        let mut body = generator.block(0, true);
        body.extend([0, 1].map(|sums| generator.store(sums)));
        let side = (blocks * tile[0].max(tile[1])).max(PERIOD * depth);
        let inputs = [(); 2].map(|()| generator.matrix([side, side]));
        let outputs = [(); 2].map(|()| generator.matrix([2 * blocks * tile[0], generator.bands * tile[1]]));
        let arch = *random.pick(&[Arch::SM_90A, Arch::SM_90A, Arch::SM_90A, Arch::SM_80]);
        let is_cluster = arch == Arch::SM_90A && blocks == 2 && random.below(3) > 0;
        Self { arch, element, threads, blocks, is_cluster, stages, tile, inputs, outputs, body }
    }
}
