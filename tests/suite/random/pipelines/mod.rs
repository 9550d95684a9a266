//! Kernels in the plain style, with dots in loops, which the compiler pipelines. Their numbers are small integers, so every
//! result is exact. A refusal is a failure, as is a warning that `wgmma` is serialised.

mod model;
mod program;
mod trace;

use anyhow::{Context, ensure};
use mosaic::compiler::{self, Options, Source};
use mosaic::dsl::mma::Multiplies;
use mosaic::prelude::*;
use mosaic::runtime::ViewMut;
use mosaic::{Arch, DType, Element};

use self::model::{Matrix, Model};
use self::program::{PERIOD, Placement, Program, TABLE, picked};
use crate::blackwell;

/// A matrix on the device, in a buffer that may be larger.
struct Placed<T: Element> {
    buffer: Buffer<T, 2>,
    sizes: [usize; 2],
    placement: Placement,
}

impl<T: Element> Placed<T> {
    /// What lies around the matrix is not zero, so that an access there shows.
    fn new(stream: &Stream, matrix: &Matrix, placement: Placement, number: fn(i32) -> T) -> anyhow::Result<Self> {
        let (shape, all) = Self::image(matrix, placement, number);
        Ok(Self { buffer: stream.upload(&all)?.reshape(shape)?, sizes: matrix.sizes, placement })
    }

    /// The shape and the elements of the buffer.
    fn image(matrix: &Matrix, placement: Placement, number: fn(i32) -> T) -> ([usize; 2], Vec<T>) {
        let [rows, columns] = matrix.sizes;
        let shape = match placement {
            Placement::Aligned | Placement::Shifted => [rows, (columns + 1).next_multiple_of(16)],
            Placement::Dense => [rows, columns],
            Placement::ColumnMajor => [columns, rows],
        };
        let element = |at: usize| match (placement, at / shape[1], at % shape[1]) {
            (Placement::ColumnMajor, column, row) => matrix.at(row, column),
            (Placement::Shifted, row, column) if (1..=columns).contains(&column) => matrix.at(row, column - 1),
            (Placement::Aligned | Placement::Dense, row, column) if column < columns => matrix.at(row, column),
            _ => 99,
        };
        (shape, (0..shape[0] * shape[1]).map(|at| number(element(at))).collect())
    }

    fn view(&mut self) -> anyhow::Result<ViewMut<'_, T, 2>> {
        let (whole, columns) = (self.buffer.view_mut(), self.sizes[1]);
        Ok(match self.placement {
            Placement::Aligned | Placement::Dense => whole.slice(1, ..columns)?,
            Placement::Shifted => whole.slice(1, 1..=columns)?,
            Placement::ColumnMajor => whole.transpose(),
        })
    }

    fn check(&self, stream: &Stream, matrix: &Matrix, number: fn(i32) -> T) -> anyhow::Result<()>
    where
        T: PartialEq + std::fmt::Debug,
    {
        let ((shape, wanted), got) = (Self::image(matrix, self.placement, number), stream.download(&self.buffer)?);
        let Some(at) = got.iter().zip(&wanted).position(|(got, wanted)| got != wanted) else { return Ok(()) };
        anyhow::bail!("[{}, {}] of its buffer is {:?}, and not {:?}", at / shape[1], at % shape[1], got[at], wanted[at])
    }
}

fn check<T, S>(stream: &Stream, program: &Program, narrow: fn(i32) -> T, wide: fn(i32) -> S) -> anyhow::Result<()>
where
    T: Number + Storable + Multiplies<T, Sum = S> + PartialEq + std::fmt::Debug,
    S: Number + Storable + PartialEq + std::fmt::Debug,
{
    let (kernel, model) = (trace::kernel::<T, S>(program), Model::run(program));
    if program.arch == Arch::SM_90A {
        let compiled = compiler::compile(&Source::new("random.mlir", kernel.mlir()?), &Options::new(program.arch))?;
        let warnings = compiled.artifact.warnings;
        ensure!(!warnings.iter().any(|warning| warning.contains("wgmma")), "{warnings:?}");
    }
    let options = crate::support::options_for(stream.device(), program.arch);
    let kernel = Engine::with_options(stream.device(), options).on_warning(|_| {}).load(kernel)?;

    let input = |at: usize| Placed::new(stream, &model.inputs[at], program.inputs[at].1, narrow);
    let blank = |at: usize| Matrix { values: vec![0; model.outputs[at].values.len()], ..model.outputs[at] };
    let (mut a, mut b, mut counts) = (input(0)?, input(1)?, stream.zeros::<i32, 1>([program.blocks])?);
    let mut y = Placed::new(stream, &blank(0), program.outputs[0].1, wide)?;
    let mut z = Placed::new(stream, &blank(1), program.outputs[1].1, narrow)?;
    let table = stream.upload(&Vec::from_iter((0..TABLE).map(|at| (at % PERIOD) as i32)))?;
    let picks = stream.upload(&Vec::from_iter((0..512).map(|at| picked(at).map_or(-1, |row| row as i32))))?;
    let (inputs, outputs) = ([&a.view()?, &b.view()?], (&mut y.view()?, &mut z.view()?, &mut counts));
    kernel.launch(stream, Grid::new(program.blocks, program.threads), (inputs, [&table, &picks], outputs))?;

    ensure!(stream.download(&counts)? == model.counts, "the counts differ");
    y.check(stream, &model.outputs[0], wide).context("the wide output differs")?;
    z.check(stream, &model.outputs[1], narrow).context("the narrow output differs")
}

fn check_program(stream: &Stream, program: &Program) -> anyhow::Result<()> {
    let single = |value: i32| value as f32;
    let outcome = match program.element {
        DType::F16 => check(stream, program, |value| f16::from_f32(value as f32), single),
        DType::BF16 => check(stream, program, |value| bf16::from_f32(value as f32), single),
        DType::I8 => check(stream, program, |value| value as i8, |value| value),
        _ => check(stream, program, single, single),
    };
    outcome.with_context(|| format!("{program:?}"))
}

#[test]
fn pipelined_loops_agree_with_the_host() {
    super::check_programs(8, |stream, random| check_program(stream, &Program::generate(random)));
}

#[test]
fn pipelined_loops_for_blackwell_agree_with_the_host() {
    super::check_programs(6, |_, random| {
        // The others would mostly test `mma.sync` again.
        let suits = |it: &Program| {
            it.element.size() == 2 && it.threads.is_multiple_of(128) && it.tile[0].is_multiple_of(it.threads / 2)
        };
        let program = std::iter::repeat_with(|| Program::generate(random)).find(suits).context("no program")?;
        check_program(&blackwell::simulator().stream()?, &Program { arch: blackwell::sm_100a(), ..program })
    });
}
