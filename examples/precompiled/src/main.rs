//! Runs a GEMM, attention and a kernel of its own, and checks each. It is the same program with and without a compiler.
//!
//! `precompiled record FILE` also writes a pack of those kernels for this device, and `precompiled use FILE` runs from one.

use std::error::Error;

use mosaic::Pack;
use mosaic::prelude::*;
use mosaic_kernels::{AttentionOptions, Library};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

#[kernel]
fn square(x: &mut Tensor<f32, 1>) {
    let i = thread::global_index();
    if i < x.len() {
        x[i] = x[i] * x[i];
    }
}

fn check(name: &str, found: impl IntoIterator<Item = f32>, expected: impl Fn(usize) -> f32) -> Result {
    match found.into_iter().enumerate().find(|&(at, found)| !(..=0.02).contains(&(found - expected(at)).abs())) {
        Some((at, found)) => Err(format!("{name}: element {at} is {found}, not {}", expected(at)).into()),
        None => {
            println!("{name} is right");
            Ok(())
        }
    }
}

fn run_library(engine: &Engine) -> Result {
    let (stream, library) = (engine.device().stream()?, Library::new(engine));
    let number = |at: usize| (at * 7 % 5) as f32 - 2.0;
    let numbers = |count: usize| stream.upload(&(0..count).map(|at| bf16::from_f32(number(at))).collect::<Vec<_>>());

    let [m, n, k] = [24, 72, 56];
    let (a, b, mut c) = (numbers(m * k)?.reshape([m, k])?, numbers(k * n)?.reshape([k, n])?, stream.zeros([m, n])?);
    library.gemm(&stream, &a, &b, &mut c)?;
    let product = |at: usize| (0..k).map(|step| number(at / n * k + step) * number(step * n + at % n)).sum();

    let [tokens, width] = [40, 64];
    let (x, mut y) = (numbers(tokens * width)?.reshape([1, 1, tokens, width])?, stream.zeros([1, 1, tokens, width])?);
    library.attention(&stream, &x, &x, &x, AttentionOptions::new().causal(true).scale(0.01), &mut y)?;
    let attended = |at: usize| {
        let (query, column) = (at / width, at % width);
        let score = |key: usize| (0..width).map(|i| number(query * width + i) * number(key * width + i)).sum::<f32>();
        let weights = || (0..=query).map(|key| (0.01 * score(key)).exp());
        weights().enumerate().map(|(key, weight)| weight * number(key * width + column)).sum::<f32>()
            / weights().sum::<f32>()
    };
    check("the GEMM", stream.download(&c)?.into_iter().map(bf16::to_f32), product)?;
    check("attention", stream.download(&y)?.into_iter().map(bf16::to_f32), attended)
}

fn run_own(engine: &Engine) -> Result {
    let stream = engine.device().stream()?;
    let mut x = stream.upload(&[0.0f32, 1.0, 2.0, 3.0])?;
    engine.load(square)?.launch(&stream, Grid::new(1, 4), (&mut x,))?;
    check("the own kernel", stream.download(&x)?, |at| (at * at) as f32)
}

fn run(arguments: &[&str]) -> Result {
    let engine = Engine::new(&Device::from_env()?);
    let run_all = |engine: &Engine| run_library(engine).and_then(|()| run_own(engine));
    match *arguments {
        [] if engine.has_compiler() => run_all(&engine),
        [] => run_library(&engine),
        ["use", path] => run_all(&engine.pack(&Pack::open(path)?)),
        #[cfg(feature = "worker")]
        ["record", path] => {
            let recorder = mosaic::Recorder::new([mosaic::compiler::Options::new(engine.device().target())]);
            run_all(&engine.record(&recorder))?;
            Ok(std::fs::write(path, recorder.finish()?.as_bytes())?)
        }
        _ => Err("the arguments are none, `use FILE`, or with a compiler `record FILE`".into()),
    }
}

fn main() -> std::process::ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let outcome = run(&arguments.iter().map(String::as_str).collect::<Vec<_>>());
    u8::from(outcome.inspect_err(|error| eprintln!("error: {error}")).is_err()).into()
}
