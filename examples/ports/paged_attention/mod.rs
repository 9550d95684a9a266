//! Attention for one new token of each sequence, over a cache in pages. Long sequences are split, as in Flash-Decoding.

mod kernel;

use std::f64::consts::LOG2_E;

use mosaic::prelude::*;

use super::Variants;
use super::support::{compare, scattered, sum, upload};

pub fn variants() -> anyhow::Result<Variants> {
    let mut all = vec![("join,d=128".into(), kernel::join(128).mlir()?.into())];
    for [n, resident] in [[64, 2], [64, 3], [64, 4], [128, 2]] {
        all.push((format!("attend,n={n},resident={resident}"), kernel::attend([n, 128, resident]).mlir()?.into()));
    }
    Ok(all)
}

pub fn check(engine: &Engine, stream: &Stream) -> anyhow::Result<()> {
    let ([heads, group, d, split], lengths, page) = ([2, 3, 64, 2], [200, 7], kernel::PAGE as usize);
    let (rows, most) = (lengths.len() * heads, 13);
    let (pages, slots) = (Vec::from_iter((0..2 * most).map(|at| (at * 7 % (2 * most)) as i32)), 2 * most * page);
    let slot_of = |sequence: usize, at: usize| pages[sequence * most + at / page] as usize * page + at % page;
    let (q, [mut k, mut v]) = (scattered(rows * group * d, 1), [2, 3].map(|seed| scattered(heads * slots * d, seed)));
    // What no sequence has written may be anything.
    for cache in [&mut k, &mut v] {
        cache[slot_of(1, 7) * d] = f64::NAN;
    }
    let inputs = [
        upload(stream, &q, [rows, group, d])?,
        upload(stream, &k, [heads, slots, d])?,
        upload(stream, &v, [heads, slots, d])?,
    ];
    let tables = (&stream.upload(&pages)?.reshape([2, most, 1])?, &stream.upload(&lengths.map(|it| it as i32))?);
    let (mut parts, mut lse) = (stream.zeros([rows, split, group, d])?, stream.zeros([rows, split, group, 1])?);
    let (scale, mut out) = (1.0 / (d as f64).sqrt(), stream.zeros([rows, group, d])?);
    let arguments = (inputs.each_ref(), tables, (&mut parts, &mut lse), (LOG2_E * scale) as f32);
    engine.load(kernel::attend([64, d, 3]))?.launch(stream, Grid::new([split, heads, 2], 128), arguments)?;
    let by_query = [parts.view().permute([0, 2, 1, 3])?, lse.view().permute([0, 2, 1, 3])?];
    engine.load(kernel::join(d))?.launch(stream, Grid::new([rows, group], 128), (by_query, &mut out))?;
    let of_query = |query: usize| {
        let (sequence, head, q, k, v) = (query / group / heads, query / group % heads, &q, &k, &v);
        let start = move |at: usize| (head * slots + slot_of(sequence, at)) * d;
        let weight = |at: usize| (scale * sum(d, |i| q[query * d + i] * k[start(at) + i])).exp();
        let weights = Vec::from_iter((0..lengths[sequence]).map(weight));
        (0..d).map(move |i| sum(weights.len(), |at| weights[at] * v[start(at) + i]) / weights.iter().sum::<f64>())
    };
    compare("out", stream.download(&out)?, &Vec::from_iter((0..rows * group).flat_map(of_query)), 8e-3)
}
