//! Runs a program on the host. An absent element is a zero.

use super::program::{LIMIT, Operand, PERIOD, Program, Statement, picked};

#[derive(Clone)]
pub struct Matrix {
    pub sizes: [usize; 2],
    pub values: Vec<i32>,
}

impl Matrix {
    fn from_fn(sizes: [usize; 2], value: impl Fn(usize, usize) -> i32) -> Self {
        Self { sizes, values: (0..sizes[0] * sizes[1]).map(|at| value(at / sizes[1], at % sizes[1])).collect() }
    }

    fn place(&self, row: usize, column: usize) -> Option<usize> {
        (row < self.sizes[0] && column < self.sizes[1]).then(|| row * self.sizes[1] + column)
    }

    pub fn at(&self, row: usize, column: usize) -> i32 {
        self.place(row, column).map_or(0, |at| self.values[at])
    }

    fn map(&self, change: impl Fn(i32) -> i32) -> Self {
        Self { sizes: self.sizes, values: self.values.iter().map(|&value| change(value)).collect() }
    }

    fn narrowed(&self) -> Self {
        self.map(|value| value.clamp(-LIMIT, LIMIT))
    }
}

pub struct Model<'a> {
    program: &'a Program,
    pub inputs: [Matrix; 2],
    pub outputs: [Matrix; 2],
    /// How often each block has passed a `Count`.
    pub counts: Vec<i32>,
    block: usize,
    sums: [Matrix; 2],
    names: Vec<Matrix>,
}

impl<'a> Model<'a> {
    pub fn run(program: &'a Program) -> Self {
        let scattered = |seed: usize| {
            move |row: usize, column: usize| ((row * 131 + column * 71 + seed).pow(2) % 8191 % 5) as i32 - 2
        };
        let zeros = |sizes| Matrix::from_fn(sizes, |_, _| 0);
        let mut this = Self {
            program,
            inputs: [0, 1].map(|at| Matrix::from_fn(program.inputs[at].0, scattered(at))),
            outputs: program.outputs.map(|(sizes, _)| zeros(sizes)),
            counts: vec![0; program.blocks],
            block: 0,
            sums: [program.tile; 2].map(zeros),
            names: Vec::new(),
        };
        for block in 0..program.blocks {
            (this.block, this.sums) = (block, [program.tile; 2].map(zeros));
            this.statements(&program.body, if program.is_cluster { 0 } else { block });
        }
        this
    }

    fn product(&self, [left, right]: &[Operand; 2], [m, n]: [usize; 2], depth: usize, position: usize) -> Matrix {
        let (left, right) = (self.operand(left, [m, depth], position), self.operand(right, [depth, n], position));
        Matrix::from_fn([m, n], |row, column| {
            (0..depth).map(|k| left.values[row * depth + k] * right.values[k * n + column]).sum()
        })
    }

    fn operand(&self, operand: &Operand, sizes: [usize; 2], position: usize) -> Matrix {
        let step = position % PERIOD;
        match operand {
            &Operand::Load { input, axis, shift, is_common, .. } => {
                let block = if is_common { 0 } else { self.block };
                let [top, left] = [0, 1].map(|own| sizes[own] * if own == axis { step } else { block });
                Matrix::from_fn(sizes, |row, column| self.inputs[input].at(top + row, left + shift + column))
            }
            &Operand::Gather { input } => Matrix::from_fn(sizes, |row, column| {
                picked(step + row).map_or(0, |row| self.inputs[input].at(row, self.block * sizes[1] + column))
            }),
            &Operand::Named(number) => self.names[number].clone(),
            &Operand::Sums(number) => self.sums[number].narrowed(),
            Operand::Product { operands, depth, is_centred } => {
                let mut product = self.product(operands, sizes, *depth, position);
                for row in product.values.chunks_mut(sizes[1]).filter(|_| *is_centred) {
                    let greatest = *row.iter().max().unwrap();
                    row.iter_mut().for_each(|value| *value -= greatest);
                }
                product.narrowed()
            }
            Operand::Transposed(inner) => {
                let inner = self.operand(inner, [sizes[1], sizes[0]], position);
                Matrix::from_fn(sizes, |row, column| inner.at(column, row))
            }
            Operand::Doubled(inner) => self.operand(inner, sizes, position).map(|value| 2 * value),
            Operand::Scaled(inner, axis) => {
                let inner = self.operand(inner, sizes, position);
                let scale = |row, column| {
                    if *axis == 0 { self.inputs[1].at(step, column) } else { self.inputs[1].at(row, step) }
                };
                Matrix::from_fn(sizes, |row, column| inner.at(row, column) * scale(row, column))
            }
        }
    }

    fn statements(&mut self, statements: &[Statement], position: usize) {
        let (names, tile) = (self.names.len(), self.program.tile);
        for statement in statements {
            match statement {
                Statement::Let(sizes, operand) => self.names.push(self.operand(operand, *sizes, position)),
                Statement::Dot { sums, operands, depth } => {
                    let product = self.product(operands, tile, *depth, position);
                    self.sums[*sums].values.iter_mut().zip(product.values).for_each(|(sum, term)| *sum += term);
                }
                &Statement::Negate(sums) => self.sums[sums] = self.sums[sums].map(|value| -value),
                &Statement::Clear(sums) => self.sums[sums].values.fill(0),
                &Statement::Store { sums, band, is_narrow, moves } => {
                    let stored = if is_narrow { self.sums[sums].narrowed() } else { self.sums[sums].clone() };
                    let top = (2 * self.block + if moves { position % 2 } else { 1 }) * tile[0];
                    let output = &mut self.outputs[usize::from(is_narrow)];
                    for (at, value) in stored.values.into_iter().enumerate() {
                        if let Some(place) = output.place(top + at / tile[1], band * tile[1] + at % tile[1]) {
                            output.values[place] = value;
                        }
                    }
                }
                Statement::Count => self.counts[self.block] += 1,
                Statement::Sync => {}
                Statement::Loop { rounds, body, .. } => {
                    (0..*rounds).for_each(|round| self.statements(body, position * rounds + round));
                }
                Statement::Branch(divisor, _, arms) => {
                    self.statements(&arms[usize::from(!(position % PERIOD).is_multiple_of(*divisor))], position);
                }
            }
        }
        self.names.truncate(names);
    }
}
