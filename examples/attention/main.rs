//! `softmax(q * kᵀ / √d) * v` for each head, in one pass over the keys that never stores the scores.

use std::f32::consts::LOG2_E;

use anyhow::ensure;
use mosaic::prelude::*;

const THREADS: usize = 2 * warpgroup::SIZE;
/// A block takes this many queries, and this many keys at a time.
const ROWS: usize = 64;
/// The length of a query, a key and a value.
const DEPTH: usize = 64;
const STAGES: usize = 2;

/// Its axes are the head, the position in the sequence, and `DEPTH`.
type Heads = Tensor<f16, 3, Aligned>;

/// Softmax attention, with one block for each 64 queries of each head.
#[kernel(threads = THREADS)]
pub fn attention(q: &Heads, k: &Heads, v: &Heads, out: &mut Heads) {
    let (keys, values) = (Stages::new(STAGES, [ROWS, DEPTH]), Stages::new(STAGES, [ROWS, DEPTH]));
    let pipeline = Pipeline::new(STAGES, Scope::Warpgroup, 4);
    let ([part, head, _], length) = (block::index_xyz(), k.dim(1) as i32);
    let steps = k.dim(1).div_ceil(ROWS) as i32;
    if warpgroup::index() == 1 {
        let producer = pipeline.producer();
        for step in 0..steps {
            let (slot, origin) = (producer.acquire(), (head, step * ROWS as i32, 0));
            slot.load(keys, k, origin);
            slot.load(values, v, origin);
            slot.commit();
        }
    } else {
        let [wide, square, column] = [DEPTH, ROWS, 1].map(|columns| warpgroup::tile([ROWS, columns]));
        let (consumer, origin) = (pipeline.consumer(), (head, part * ROWS, 0));
        let queries = q.load_tile(wide, origin);
        let mut greatest = Tile::full(column, f32::NEG_INFINITY);
        let (mut total, mut sums) = (Tile::<f32>::zeros(column), Tile::<f32>::zeros(wide));
        for step in 0..steps {
            let stage = consumer.wait();
            let scores = Accumulator::zeros(square).mma(queries, keys.stage(stage).transposed()).wait();
            // TMA gave zeros for the keys past the end, and those must get no weight.
            let is_key = Tile::<i32>::iota(square, 1) < length - step * ROWS as i32;
            let scores = is_key.select(scores * (LOG2_E / (DEPTH as f32).sqrt()), f32::NEG_INFINITY);
            // What has been added up so far is relative to the greatest score so far.
            let raised = greatest.max(scores.row_max());
            let (weights, decay) = ((scores - raised).exp2_approx(), (greatest - raised).exp2_approx());
            (greatest, total) = (raised, total * decay + weights.row_sum());
            sums = Accumulator::new(sums * decay).mma(weights as f16, values.stage(stage)).wait();
            consumer.release();
        }
        out.store_tile(origin, (sums * total.recip()) as f16);
    }
}

/// The answer for one query.
fn attend(query: &[f16], keys: &[f16], values: &[f16]) -> Vec<f64> {
    let score = |key: &[f16]| query.iter().zip(key).map(|(q, k)| q.to_f64() * k.to_f64()).sum::<f64>();
    let weights: Vec<f64> = keys.chunks(DEPTH).map(|key| (score(key) / (DEPTH as f64).sqrt()).exp()).collect();
    let mix = |at: usize| weights.iter().zip(values.chunks(DEPTH)).map(|(w, v)| w * v[at].to_f64()).sum::<f64>();
    (0..DEPTH).map(|at| mix(at) / weights.iter().sum::<f64>()).collect()
}

/// Checks the kernel for these numbers of heads, queries and keys.
pub fn run(engine: &Engine, [heads, queries, keys]: [usize; 3]) -> anyhow::Result<()> {
    let stream = engine.device().stream()?;
    let [q, k, v] = [(queries, 0.37), (keys, 0.91), (keys, 0.53)].map(|(length, pace)| {
        (0..heads * length * DEPTH).map(|i| f16::from_f64(2.0 * (pace * (i * i) as f64).sin())).collect::<Vec<_>>()
    });
    let upload = |data: &[f16], length: usize| stream.upload(data)?.reshape([heads, length, DEPTH]);
    let mut out = stream.zeros([heads, queries, DEPTH])?;
    let arguments = (&upload(&q, queries)?, &upload(&k, keys)?, &upload(&v, keys)?, &mut out);
    engine.load(attention)?.launch(&stream, Grid::new([queries.div_ceil(ROWS), heads], THREADS), arguments)?;

    for (row, (query, answer)) in q.chunks(DEPTH).zip(stream.download(&out)?.chunks(DEPTH)).enumerate() {
        let head = row / queries * keys * DEPTH..(row / queries + 1) * keys * DEPTH;
        for (got, expected) in answer.iter().zip(attend(query, &k[head.clone()], &v[head])) {
            ensure!((got.to_f64() - expected).abs() < 3e-3, "row {row} has {got} for {expected}");
        }
    }
    println!(
        "attention: {heads} heads of {queries} queries and {keys} keys are right on {}",
        engine.device().info().name
    );
    Ok(())
}

fn main() -> anyhow::Result<()> {
    run(&Engine::new(&Device::from_env()?), [2, 100, 203])
}
