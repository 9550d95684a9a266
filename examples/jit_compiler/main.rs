//! A small JIT compiler: it fuses an expression of arrays into one kernel.

mod array;
mod fuse;

use std::sync::Arc;

use anyhow::{Result, ensure};
use mosaic::Cache;
use mosaic::prelude::*;

use crate::array::{Array, Binary, Unary};

fn main() -> Result<()> {
    let device = Device::from_env()?;
    let cache = Arc::new(Cache::new(1 << 24, None));
    let (engine, stream) = (Engine::new(&device).cache(cache.clone()), device.stream()?);

    for (len, scale) in [(10_007, 0.5), (300, -2.0)] {
        let xs: Vec<f32> = (0..len).map(|i| (i as f32).sin() * 3.0).collect();
        let ys: Vec<f32> = (0..len).map(|i| (i % 17) as f32).collect();
        let (x, y) = (Array::from(stream.upload(&xs)?), Array::from(stream.upload(&ys)?));

        let z = &x * scale + y.map(Unary::Sqrt);
        let result = &z * z.map(Unary::Tanh) / (x.map(Unary::Exp) + 1.0) - z.zip(Binary::Max, 0.25);

        let got = stream.download(&fuse::evaluate(&engine, &stream, &result)?)?;
        ensure!(got.len() == len, "{} elements came back, not {len}", got.len());
        for (i, got) in got.into_iter().enumerate() {
            let z = xs[i] * scale + ys[i].sqrt();
            let expected = z * z.tanh() / (xs[i].exp() + 1.0) - z.max(0.25);
            ensure!((got - expected).abs() < 1e-5, "element {i} is {got}, not {expected}");
        }
    }
    let compiles = cache.stats().compiles;
    ensure!(compiles == 1, "two expressions of one form took {compiles} compiles");
    println!("jit_compiler: both expressions are right on {}, from one compile", device.info().name);
    Ok(())
}

#[test]
fn the_answers_are_right() -> Result<()> {
    main()
}
