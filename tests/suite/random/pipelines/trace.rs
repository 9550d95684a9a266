//! Makes a program a kernel.

use mosaic::dsl::mma::Multiplies;
use mosaic::dsl::{KernelDef, Steps, flow, require};
use mosaic::prelude::*;

use super::program::{LIMIT, Operand, PERIOD, Program, Source, Statement, TABLE};

/// The inputs, the table and the rows to gather; then the outputs and the counts.
pub type Params<'a, T, S> = (
    [&'a Tensor<T, 2>; 2],
    [&'a Tensor<i32, 1>; 2],
    (&'a mut Tensor<S, 2>, &'a mut Tensor<T, 2>, &'a mut Tensor<i32, 1>),
);

struct Tracer<'a, T: Storable, S: Storable> {
    program: &'a Program,
    params: Params<'a, T, S>,
    sums: [Var<Tile<S>>; 2],
    names: Vec<Tile<T>>,
}

pub fn kernel<T, S>(program: &Program) -> KernelDef<Params<'static, T, S>>
where
    T: Number + Storable + Multiplies<T, Sum = S>,
    S: Number + Storable,
{
    let names = ["inputs", "tables", "outputs"];
    KernelDef::<Params<'static, T, S>>::trace("random", &names, |params| {
        require::threads(program.threads);
        program.stages.into_iter().for_each(require::stages);
        if program.is_cluster {
            require::cluster(program.blocks);
        }
        let position = if program.is_cluster { val(0) } else { block::index() };
        let sums = [(); 2].map(|()| Var::new(Tile::<S>::zeros(program.tile)));
        Tracer { program, params, sums, names: Vec::new() }.statements(&program.body, position);
    })
}

impl<T: Number + Storable + Multiplies<T, Sum = S>, S: Number + Storable> Tracer<'_, T, S> {
    fn step(&self, position: Val<usize>, source: Source) -> Val<usize> {
        match source {
            Source::Computed => position % PERIOD,
            Source::Table => self.params.1[0].load(position % (TABLE / PERIOD * PERIOD)).cast(),
        }
    }

    fn narrowed(sums: Tile<S>) -> Tile<T> {
        sums.max(S::lit(-LIMIT)).min(S::lit(LIMIT)).cast()
    }

    /// The result of a dot has no mask, so a kernel must say which of its columns count in a sum or a maximum.
    fn counting_all<U: Number + Storable>(&self, tile: Tile<U>) -> Tile<U> {
        Tile::<usize>::iota([1, tile.shape().columns], 1).lt(self.params.1[1].len()).select(tile, U::lit(0))
    }

    fn product(&self, [left, right]: &[Operand; 2], sums: Tile<S>, depth: usize, position: Val<usize>) -> Tile<S> {
        let [m, n] = sums.shape().sizes();
        let tile = self.operand(left, [m, depth], position);
        let tile = if left.is_loaded() || right.is_loaded() { tile } else { self.counting_all(tile) };
        dot(tile, self.operand(right, [depth, n], position), sums)
    }

    fn operand(&self, operand: &Operand, sizes: [usize; 2], position: Val<usize>) -> Tile<T> {
        let (inputs, [_, picks], _) = self.params;
        match operand {
            &Operand::Load { input, axis, source, shift, is_common } => {
                let (step, block) = (self.step(position, source), if is_common { val(0) } else { block::index() });
                let [top, left] = [0, 1].map(|own| if own == axis { step } else { block } * sizes[own]);
                inputs[input].load_tile(sizes, (top, left + shift))
            }
            &Operand::Gather { input } => {
                let rows = picks.load_tile([1, sizes[0]], position % PERIOD).transpose();
                let is_present = rows.ge(0) & rows.lt(inputs[input].dim(0).cast::<i32>());
                inputs[input].load_rows(rows.only_where(is_present), sizes[1], block::index() * sizes[1])
            }
            &Operand::Named(number) => self.names[number],
            &Operand::Sums(number) => Self::narrowed(self.sums[number].get()),
            Operand::Product { operands, depth, is_centred } => {
                let product = self.product(operands, Tile::zeros(sizes), *depth, position);
                Self::narrowed(if *is_centred { product - self.counting_all(product).row_max() } else { product })
            }
            Operand::Transposed(inner) => self.operand(inner, [sizes[1], sizes[0]], position).transpose(),
            Operand::Doubled(inner) => (self.operand(inner, sizes, position).cast::<S>() * S::lit(2)).cast(),
            Operand::Scaled(inner, 0) => {
                self.operand(inner, sizes, position) * inputs[1].load_tile([1, sizes[1]], (position % PERIOD, 0))
            }
            Operand::Scaled(inner, _) => {
                self.operand(inner, sizes, position) * inputs[1].load_tile([sizes[0], 1], (0, position % PERIOD))
            }
        }
    }

    fn statements(&mut self, statements: &[Statement], position: Val<usize>) {
        let names = self.names.len();
        statements.iter().for_each(|statement| self.statement(statement, position));
        self.names.truncate(names);
    }

    fn statement(&mut self, statement: &Statement, position: Val<usize>) {
        let tile = self.program.tile;
        match statement {
            Statement::Let(sizes, operand) => self.names.push(self.operand(operand, *sizes, position)),
            Statement::Dot { sums, operands, depth } => {
                self.sums[*sums].set(self.product(operands, self.sums[*sums].get(), *depth, position));
            }
            &Statement::Negate(sums) => self.sums[sums].set(self.sums[sums].get() * S::lit(-1)),
            &Statement::Clear(sums) => self.sums[sums].set(Tile::zeros(tile)),
            &Statement::Store { sums, band, is_narrow, moves } => {
                let top = (block::index() * 2 + if moves { position % 2 } else { val(1) }) * tile[0];
                let (origin, sums, (wide, narrow, _)) =
                    ((top, band * tile[1]), self.sums[sums].get(), &mut self.params.2);
                if is_narrow { narrow.store_tile(origin, Self::narrowed(sums)) } else { wide.store_tile(origin, sums) }
            }
            Statement::Count => flow::when(thread::index().eq(0), || {
                let counts = &mut *self.params.2.2;
                counts.store(block::index(), counts.load(block::index()) + 1);
            }),
            Statement::Sync => block::sync(),
            &Statement::Loop { rounds, source, is_while, ref body } => {
                let end = match source {
                    Source::Computed => self.params.1[0].len() - (TABLE - rounds),
                    Source::Table => self.step(val(rounds), source) + rounds / PERIOD * PERIOD,
                };
                let mut round = |round: Val<usize>| self.statements(body, position * rounds + round);
                if is_while {
                    let count = Var::new(val(0usize));
                    let advance = || {
                        round(count.get());
                        count.set(count.get() + 1);
                    };
                    flow::repeat_while(|| count.get().lt(end), advance);
                } else {
                    flow::for_each(Steps::new(0, end), round);
                }
            }
            Statement::Branch(divisor, source, [first, second]) => {
                let condition = (self.step(position, *source) % *divisor).eq(0);
                let this = std::cell::RefCell::new(self);
                let arm = |statements| this.borrow_mut().statements(statements, position);
                flow::branch(condition, || arm(first), || arm(second));
            }
        }
    }
}
