//! Tile kernels that gather, rearrange, sort and scan, against a model in which an absent element is `None`. The result is added
//! to zeros atomically, which shows the mask too.

use anyhow::ensure;
use mosaic::dsl::{KernelDef, Steps, flow, require};
use mosaic::prelude::*;

use crate::hardening::random::Random;

type Line = Vec<Option<i32>>;
type Model = Vec<Line>;

/// Each works along an axis.
#[derive(Clone, Copy, Debug)]
enum Step {
    /// In a run-time loop of two rounds.
    ShiftTwice,
    /// Keeps the elements that this does not divide.
    OnlyWhere(i32),
    Scan {
        is_reversed: bool,
        by_function: bool,
    },
    /// Subtracts the last present element, by a function that does not commute.
    SubtractLast,
    AddArgmax,
    /// Adds the indices to the elements.
    First {
        k: usize,
        is_descending: bool,
    },
    Mirror,
    Append,
    Interleave,
    /// To this many rows.
    Reshape(usize),
}

#[derive(Clone, Copy, Debug)]
enum Access {
    Whole,
    Rows,
    /// By a predicate for a load, and by positions for an update.
    Elements,
}

#[derive(Debug)]
struct Program {
    scope: (Scope, usize),
    shape: [usize; 2],
    tensor: [usize; 2],
    accesses: [Access; 2],
    steps: Vec<(Step, usize)>,
}

fn element(row: usize, column: usize) -> i32 {
    ((row * 31 + column * 17) % 23) as i32 - 9
}

fn transposed(model: &Model) -> Model {
    (0..model[0].len()).map(|column| model.iter().map(|line| line[column]).collect()).collect()
}

fn generate(random: &mut Random) -> Program {
    let first: [usize; 2] = [*random.pick(&[1, 2, 3, 4, 8]), *random.pick(&[4, 8, 12, 32, 64, 17])];
    let (mut shape, mut steps) = (first, Vec::new());
    for _ in 0..1 + random.below(4) {
        let ([axis, one, other], count) = ([(); 3].map(|()| random.below(2)), shape[0] * shape[1]);
        let divisors: Vec<usize> = (1..=count).filter(|&rows| count.is_multiple_of(rows)).collect();
        let kinds = [
            Step::ShiftTwice,
            Step::OnlyWhere(2 + random.below(3) as i32),
            Step::Scan { is_reversed: one == 1, by_function: other == 1 },
            Step::SubtractLast,
            Step::AddArgmax,
            Step::First { k: shape[axis] - one * random.below(shape[axis]), is_descending: other == 1 },
            Step::Mirror,
            Step::Reshape(*random.pick(&divisors)),
            Step::Append,
            Step::Interleave,
        ];
        let step = *random.pick(&kinds[..if count > 128 { 8 } else { 10 }]);
        match step {
            Step::First { k, .. } => shape[axis] = k,
            Step::Append | Step::Interleave => shape[axis] *= 2,
            Step::Reshape(rows) => shape = [rows, count / rows],
            _ => {}
        }
        steps.push((step, if let Step::Reshape(_) = step { 1 } else { axis }));
    }
    Program {
        scope: *random.pick(&[(Scope::Warp, 32), (Scope::Warpgroup, 128), (Scope::Block, 64), (Scope::Block, 96)]),
        shape: first,
        tensor: first.map(|size| size - random.below(2) * random.below(size)),
        accesses: [(); 2].map(|()| *random.pick(&[Access::Whole, Access::Rows, Access::Elements])),
        steps,
    }
}

impl Step {
    fn model(self, line: &Line) -> Line {
        let map = |change: &dyn Fn(i32) -> Option<i32>| line.iter().map(|cell| cell.and_then(change)).collect();
        let mut present: Vec<(i32, i32)> = line.iter().zip(0..).filter_map(|(cell, at)| cell.zip(Some(at))).collect();
        let negated = line.iter().map(|cell| cell.map(|it| -it));
        match self {
            Self::ShiftTwice => map(&|it| Some(it + 6)),
            Self::OnlyWhere(divisor) => map(&|it| Some(it).filter(|it| it % divisor != 0)),
            Self::Scan { is_reversed, .. } => {
                let sum = |at: usize| if is_reversed { &line[at..] } else { &line[..=at] }.iter().flatten().sum();
                (0..line.len()).map(|at| line[at].map(|_| sum(at))).collect()
            }
            Self::SubtractLast => map(&|it| Some(it - present.last()?.0)),
            Self::AddArgmax => map(&|it| Some(it + present.iter().min_by_key(|it| -it.0)?.1)),
            Self::First { k, is_descending } => {
                present.sort_by_key(|it| if is_descending { -it.0 } else { it.0 });
                (0..k).map(|at| present.get(at).map(|it| it.0 + it.1)).collect()
            }
            Self::Mirror => line.iter().rev().copied().collect(),
            Self::Append => line.iter().copied().chain(negated).collect(),
            Self::Interleave => line.iter().zip(negated).flat_map(|(&even, odd)| [even, odd]).collect(),
            Self::Reshape(_) => line.clone(),
        }
    }

    /// `zero` is that at run time.
    fn trace(self, tile: Tile<i32>, axis: usize, zero: Val<usize>) -> Tile<i32> {
        let sizes = tile.shape().sizes();
        match self {
            Self::ShiftTwice => {
                let tile = Var::new(tile);
                flow::for_each(Steps::new(zero, zero + 2), |_| tile.set(tile.get() + 3));
                tile.get()
            }
            Self::OnlyWhere(divisor) => tile.only_where((tile % divisor).ne(0)),
            Self::Scan { is_reversed: false, by_function: false } => tile.scan_along(Reduction::Add, axis),
            Self::Scan { is_reversed: true, by_function: false } => tile.scan_reversed(Reduction::Add, axis),
            Self::Scan { is_reversed: false, .. } => scan_with(tile, axis, |a, b| a + b),
            Self::Scan { .. } => scan_reversed_with(tile, axis, |a, b| a + b),
            Self::SubtractLast => tile - reduce_with(tile, axis, |_, later| later),
            Self::AddArgmax => tile + tile.argmax(axis).cast::<i32>(),
            Self::First { k, is_descending } => {
                let (first, at) = if is_descending { tile.top_k(k, axis) } else { tile.bottom_k(k, axis) };
                first + at.cast::<i32>()
            }
            Self::Mirror => tile.take(sizes[axis] as i32 - 1 - Tile::<i32>::iota(tile.shape(), axis), axis),
            Self::Append => tile.concat(-tile, axis),
            Self::Interleave if axis == 0 => tile.transpose().interleave(-tile.transpose()).transpose(),
            Self::Interleave => tile.interleave(-tile),
            Self::Reshape(rows) => tile.reshape([rows, sizes[0] * sizes[1] / rows]),
        }
    }
}

impl Program {
    fn model(&self) -> Model {
        let load = |row: usize, column: usize| {
            let (row, is_wanted) = match self.accesses[0] {
                Access::Whole => (row, true),
                Access::Rows => (row * 3 % 5, true),
                Access::Elements => (row, (row + column) % 5 != 2),
            };
            Some(element(row, column)).filter(|_| is_wanted && row < self.tensor[0] && column < self.tensor[1])
        };
        let first = (0..self.shape[0]).map(|row| (0..self.shape[1]).map(|column| load(row, column)).collect());
        self.steps.iter().fold(first.collect(), |model: Model, &(step, axis)| match (step, axis) {
            (Step::Reshape(rows), _) => model.concat().chunks(model.concat().len() / rows).map(Vec::from).collect(),
            (_, 0) => transposed(&transposed(&model).iter().map(|line| step.model(line)).collect()),
            _ => model.iter().map(|line| step.model(line)).collect(),
        })
    }

    fn trace(&self, x: &Tensor<i32, 2>, y: &mut Tensor<i32, 2>) {
        let shape = self.scope.0.tile(self.shape);
        let iota = |shape: Shape, axis: usize| Tile::<u32>::iota(shape, axis);
        let numbers = |shape: Shape| iota(shape.scope.tile([shape.rows, 1]), 0);
        let first = match self.accesses[0] {
            Access::Whole => x.load_tile(shape, (0, 0)),
            Access::Rows => {
                let rows = numbers(shape) * 3 % 5;
                x.load_rows(rows.only_where(rows.lt(self.tensor[0] as u32)), shape.columns, 0)
            }
            Access::Elements => x.load_tile_if(((iota(shape, 0) + iota(shape, 1)) % 5).ne(2), (0, 0)),
        };
        // No element that is present becomes zero.
        let tile = self.steps.iter().fold(first, |tile, &(step, axis)| step.trace(tile, axis, block::index())) * 2 + 1;
        match self.accesses[1] {
            Access::Whole => y.atomic_add_tile((0, 0), tile),
            Access::Rows => y.atomic_add_rows(numbers(tile.shape()), 0, tile),
            Access::Elements => _ = y.atomic_add_elements([0, 1].map(|axis| iota(tile.shape(), axis)), tile),
        }
    }
}

fn check(stream: &Stream, random: &mut Random) -> anyhow::Result<()> {
    let program = generate(random);
    let (model, [rows, columns], threads) = (program.model(), program.tensor, program.scope.1);
    let kernel = KernelDef::<(&Tensor<i32, 2>, &mut Tensor<i32, 2>)>::trace("random", &["x", "y"], |(x, y)| {
        require::threads(threads);
        program.trace(x, y);
    });
    let x: Vec<i32> = (0..rows * columns).map(|at| element(at / columns, at % columns)).collect();
    let (x, mut y) = (stream.upload(&x)?.reshape(program.tensor)?, stream.zeros([model.len(), model[0].len()])?);
    let run = || {
        Engine::new(stream.device()).load(kernel)?.launch(stream, Grid::new(1, threads), (&x, &mut y))?;
        anyhow::Ok(stream.download(&y)?)
    };
    let got = run().map_err(|error| error.context(format!("{program:?}")))?;
    let wanted = Vec::from_iter(model.concat().into_iter().map(|cell| cell.map_or(0, |it| 2 * it + 1)));
    ensure!(got == wanted, "{program:?} gives {got:?} and not {wanted:?}");
    Ok(())
}

#[test]
fn rearranged_tiles_agree_with_the_host() {
    super::check_programs(24, check);
}
