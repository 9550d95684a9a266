//! The product of a mixture of experts, which gathers its rows and scatters its results, as vLLM's does.

mod kernel;

use mosaic::prelude::*;

use super::Variants;
use super::support::{compare, scattered, sum, upload};

pub fn variants() -> anyhow::Result<Variants> {
    let variant = |([m, n], top): ([usize; 2], i32)| {
        Ok((format!("experts,m={m},n={n},top={top}"), kernel::experts(([m, n], top)).mlir()?.into()))
    };
    let tiles = [[128, 256], [128, 128], [64, 256], [64, 128]];
    tiles.into_iter().flat_map(|tile| [(tile, 2), (tile, 8)]).map(variant).collect()
}

pub fn check(engine: &Engine, stream: &Stream) -> anyhow::Result<()> {
    let ([tokens, top, count], [n, k]) = ([75, 2, 3], [72, 136]);
    let (x, w, gates) = (scattered(tokens * k, 1), scattered(count * n * k, 2), scattered(tokens * top, 3));
    let expert_of = |choice: usize| choice * choice % 5 % count;
    let (mut slots, mut owners) = (Vec::new(), Vec::new());
    for expert in 0..count {
        slots.extend((0..tokens * top).filter(|&choice| expert_of(choice) == expert).map(|choice| choice as i32));
        slots.resize(slots.len().next_multiple_of(64), -1);
        owners.resize(slots.len() / 64, expert as i32);
    }
    let gates_in = stream.upload(&Vec::from_iter(gates.iter().map(|&it| it as f32)))?.reshape([tokens * top, 1])?;
    let inputs = (&upload(stream, &x, [tokens, k])?, &upload(stream, &w, [count, n, k])?, &gates_in);
    let (experts, mut y) = (engine.load(kernel::experts(([64, 64], top as i32)))?, stream.zeros([tokens * top, n])?);
    experts.launch(stream, Grid::new(3, 128), (inputs, [&stream.upload(&slots)?, &stream.upload(&owners)?], &mut y))?;
    let product = |choice: usize, column: usize| {
        gates[choice] * sum(k, |i| x[choice / top * k + i] * w[(expert_of(choice) * n + column) * k + i])
    };
    compare("y", stream.download(&y)?, &Vec::from_iter((0..tokens * top * n).map(|at| product(at / n, at % n))), 4e-3)
}
