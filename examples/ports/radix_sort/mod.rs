//! A single-pass scan with decoupled look-back (Merrill and Garland), and Onesweep (Adinets and Merrill), the radix sort that
//! builds on it.

mod kernel;

use anyhow::ensure;
use mosaic::prelude::*;

use super::Variants;

pub fn variants() -> anyhow::Result<Variants> {
    let mut all: Variants = vec![
        ("histogram".to_owned(), kernel::histogram().mlir()?.into()),
        ("digit_starts".to_owned(), kernel::digit_starts().mlir()?.into()),
    ];
    for sizes @ [n, warps, ahead] in
        [[2048, 4, 1 << 20], [2048, 4, 1 << 21], [2048, 2, 1 << 20], [3072, 4, 1 << 20], [3072, 2, 1 << 21]]
    {
        all.push((format!("scan,n={n},warps={warps},ahead={ahead}"), kernel::scan(sizes).mlir()?.into()));
    }
    // SAFETY: nothing launches them here.
    let sweeps = unsafe {
        [
            (32, 256, kernel::onesweep::<32>([256, 4])),
            (48, 256, kernel::onesweep::<48>([256, 3])),
            (24, 384, kernel::onesweep::<24>([384, 3])),
            (32, 512, kernel::onesweep::<32>([512, 2])),
        ]
    };
    for (n, threads, sweep) in sweeps {
        all.push((format!("onesweep,n={n},threads={threads}"), sweep.mlir()?.into()));
    }
    Ok(all)
}

fn scan(engine: &Engine, stream: &Stream, x: &[u32]) -> anyhow::Result<Vec<u32>> {
    let blocks = x.len().div_ceil(2 * 256);
    let (mut y, mut states) = (stream.zeros([x.len()])?, stream.zeros([blocks])?);
    let scan = engine.load(kernel::scan([256, 2, 1024]))?;
    scan.launch(stream, Grid::new(blocks, 64), (&stream.upload(x)?, &mut y, &mut states))?;
    Ok(stream.download(&y)?)
}

fn sort(engine: &Engine, stream: &Stream, keys: &[u32]) -> anyhow::Result<Vec<u32>> {
    const THREADS: usize = 288;
    ensure!(keys.len() < 1 << 30, "{} keys are too many to sort", keys.len());
    let tiles = keys.len().div_ceil(8 * THREADS);
    let (mut from, mut to) = (stream.upload(keys)?, stream.zeros([keys.len()])?);
    let (mut counts, mut states) = (stream.zeros([4 * 256])?, stream.zeros([4, (tiles + 1) * 256])?);
    engine.load(kernel::histogram)?.launch(stream, Grid::new(1, 1024), (&from, &mut counts))?;
    engine.load(kernel::digit_starts)?.launch(stream, Grid::new(4, 32), (&counts, &mut states))?;
    // SAFETY: the passes run in order, on the keys that were counted.
    let onesweep = engine.load(unsafe { kernel::onesweep::<8>([THREADS, 1]) })?;
    for pass in 0..4 {
        onesweep.launch(stream, Grid::new(tiles, THREADS), ((&from, &mut to, &mut states, pass),))?;
        std::mem::swap(&mut from, &mut to);
    }
    Ok(stream.download(&from)?)
}

fn compare(what: &str, got: Vec<u32>, wanted: Vec<u32>) -> anyhow::Result<()> {
    ensure!(got.len() == wanted.len(), "{what} has {} elements, and should have {}", got.len(), wanted.len());
    for (at, (got, wanted)) in got.into_iter().zip(wanted).enumerate() {
        ensure!(got == wanted, "{what}[{at}] is {got:#x}, and should be {wanted:#x}");
    }
    Ok(())
}

pub fn check(engine: &Engine, stream: &Stream) -> anyhow::Result<()> {
    let scattered =
        |count: u64| (1..=count).map(|index| (index.pow(2).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 32) as u32);
    let x = Vec::from_iter(scattered(20_001));
    let sums = x.iter().scan(0u32, |sum, &next| {
        *sum = sum.wrapping_add(next);
        Some(*sum)
    });
    compare("the scan", scan(engine, stream, &x)?, sums.collect())?;
    // The second has long runs that agree in their lower bytes, and many keys that look like the padding.
    for keys in [Vec::from_iter(scattered(23_001)), scattered(3000).map(|key| key | 0x3cfe_fefe).collect(), vec![7]] {
        let mut wanted = keys.clone();
        wanted.sort_unstable();
        compare("the sorted keys", sort(engine, stream, &keys)?, wanted)?;
    }
    Ok(())
}
