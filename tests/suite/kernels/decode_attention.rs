//! Attention for one new token.

use mosaic::prelude::*;
use mosaic_kernels::{DecodeOptions, Half};

use super::{Rig, Tolerance, normal, rounded};

fn attend(query: &[f64], keys: &[f64], values: &[f64], scale: f64) -> Vec<f64> {
    let score = |key: &[f64]| scale * query.iter().zip(key).map(|(q, k)| q * k).sum::<f64>();
    let scores: Vec<f64> = keys.chunks(query.len()).map(score).collect();
    let max = scores.iter().copied().fold(f64::MIN, f64::max);
    let total: f64 = scores.iter().map(|score| (score - max).exp()).sum();
    let mut mixed = vec![0.0; query.len()];
    for (score, value) in scores.iter().zip(values.chunks(query.len())).filter(|_| total != 0.0) {
        let weight = (score - max).exp() / total;
        mixed.iter_mut().zip(value).for_each(|(sum, value)| *sum += weight * value);
    }
    mixed
}

/// The weights are rounded to `T` for the tensor cores, which adds up to one such rounding of a standard normal value.
fn tolerance<T: Float>() -> Tolerance {
    Tolerance::rounding_to::<T>(Tolerance::rounding_to::<T>(0.0).relative)
}

/// The cache has its positions before its heads in memory, and NaNs after each sequence's keys.
fn check<T: Half>(rig: &Rig, [queries, heads, capacity, size]: [usize; 4], lengths: &[i32]) {
    let (sequences, position) = (lengths.len(), heads * size);
    let (q, qs) = rig.normal::<T, 3>([sequences, queries, size], 1);
    let [ks, vs] = [2, 3].map(|seed| {
        let mut values = rounded::<T>(&normal(sequences * capacity * position, seed));
        for (sequence, &length) in lengths.iter().enumerate() {
            values[sequence * capacity * position..][length as usize * position..capacity * position].fill(f64::NAN);
        }
        values
    });
    let [k, v] = [&ks, &vs].map(|values| rig.upload::<T, 4>([sequences, capacity, heads, size], values));
    let [k, v] = [&k, &v].map(|cache| cache.view().permute([0, 2, 1, 3]).unwrap());
    let (used, mut out) = (rig.stream.upload(lengths).unwrap(), rig.poisoned(q.shape()));
    let options = DecodeOptions::default().lengths(used.view()).scale(0.25);
    rig.library.decode_attention(&rig.stream, &q, &k, &v, options, &mut out).unwrap();

    let expected = qs.chunks(size).enumerate().flat_map(|(index, query)| {
        let (sequence, head) = (index / queries, index % queries / (queries / heads));
        let [keys, values] = [&ks, &vs].map(|all| {
            let own = |at: usize| &all[(sequence * capacity + at) * position + head * size..][..size];
            (0..lengths[sequence] as usize).flat_map(own).copied().collect::<Vec<_>>()
        });
        attend(query, &keys, &values, 0.25)
    });
    let what = format!("{queries} queries for {heads} heads of {size}, with the lengths {lengths:?}");
    tolerance::<T>().check(what, &rig.download(&out), &expected.collect::<Vec<_>>());
}

#[test]
fn every_head_size_with_ragged_lengths() {
    let rig = Rig::new();
    check::<bf16>(&rig, [8, 2, 300, 128], &[300, 0, 1, 33, 190]);
    check::<f16>(&rig, [3, 3, 200, 64], &[129, 64]);
    check::<bf16>(&rig, [20, 1, 2200, 256], &[2111]);
}

#[test]
fn the_kernels_for_older_gpus_are_right() {
    check::<bf16>(&Rig::portable(), [8, 2, 300, 128], &[0, 1, 290]);
}

#[test]
fn no_sequences_heads_or_keys() {
    let rig = Rig::new();
    check::<bf16>(&rig, [8, 2, 300, 128], &[]);
    check::<bf16>(&rig, [0, 0, 300, 128], &[5]);
    check::<bf16>(&rig, [8, 2, 0, 128], &[0, 0]);
}

#[test]
fn scores_of_minus_infinity_get_no_weight() {
    let (rig, mut keys) = (Rig::new(), rounded::<bf16>(&normal(2 * 200 * 128, 4)));
    // All the keys of the second sequence, and the second half of the first's.
    keys.iter_mut().step_by(128).skip(100).for_each(|first| *first = f64::NEG_INFINITY);
    let (q, k) = (rig.upload::<bf16, 3>([2, 1, 128], &[1.0; 256]), rig.upload([2, 1, 200, 128], &keys));
    let ((v, values), mut out) = (rig.normal([2, 1, 200, 128], 5), rig.poisoned([2, 1, 128]));
    rig.library.decode_attention(&rig.stream, &q, &k, &v, DecodeOptions::default(), &mut out).unwrap();
    let first = attend(&[1.0; 128], &keys[..100 * 128], &values, 128f64.sqrt().recip());
    tolerance::<bf16>().check("out", &rig.download(&out), &[first, vec![0.0; 128]].concat());
}

#[test]
fn a_recording_replays_with_new_lengths() {
    let rig = Rig::new();
    let Rig { library, stream, .. } = &rig;
    let ((q, query), (k, keys)) = (rig.normal::<bf16, 3>([1, 1, 128], 6), rig.normal([1, 1, 256, 128], 7));
    let (mut lengths, mut out) = (stream.upload(&[0]).unwrap(), rig.poisoned([1, 1, 128]));
    let options = DecodeOptions::default().lengths(lengths.view()).scale(0.1);
    let commands = stream.try_capture(|| library.decode_attention(stream, &q, &k, &k, options, &mut out)).unwrap();
    for length in [256, 70] {
        stream.write(&mut lengths, &[length as i32]).unwrap();
        commands.replay(stream).unwrap();
        tolerance::<bf16>().check(length, &rig.download(&out), &attend(&query, &keys[..length * 128], &keys, 0.1));
    }
}

fn submit(rig: &Rig, q: [usize; 3], k: [usize; 4], lengths: &[i32]) -> mosaic_kernels::Result<()> {
    let (cache, lengths) = (rig.poisoned::<bf16, 4>(k), rig.stream.upload(lengths).unwrap());
    let options = DecodeOptions::default().lengths(lengths.view());
    rig.library.decode_attention(&rig.stream, &rig.poisoned(q), &cache, &cache, options, &mut rig.poisoned(q))
}

#[test]
fn mistakes_name_the_argument() {
    let rig = Rig::new();
    let blamed = |q, k, lengths: &[i32]| submit(&rig, q, k, lengths).unwrap_err().argument();
    assert_eq!(blamed([1, 4, 264], [1, 2, 9, 264], &[9]), Some("q"));
    assert_eq!(blamed([1, 4, 128], [1, 3, 9, 128], &[9]), Some("k"));
    assert_eq!(blamed([1, 4, 128], [1, 2, 9, 128], &[9, 9]), Some("lengths"));
}

#[test]
fn a_bad_length_is_a_failed_check() {
    let rig = Rig::new();
    for length in [-1, 10] {
        submit(&rig, [1, 4, 128], [1, 2, 9, 128], &[length]).unwrap();
        let error = rig.stream.synchronize().unwrap_err();
        assert!(error.message().contains(&format!("sequence 0 has the length {length} in a cache of 9")), "{error}");
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_cache_of_more_than_two_to_the_31_elements() {
    let (rig, sequences, capacity) = (Rig::new(), 2049, 8192);
    let ((q, queries), (tail, keys)) =
        (rig.normal::<bf16, 3>([sequences, 4, 128], 8), rig.normal([1, 1, capacity, 128], 9));
    let (mut k, mut out) = (rig.stream.zeros([sequences, 1, capacity, 128]).unwrap(), rig.poisoned(q.shape()));
    rig.stream.copy(&mut k.view_mut().slice(0, sequences - 1..).unwrap(), &tail).unwrap();
    rig.library.decode_attention(&rig.stream, &q, &k, &k, DecodeOptions::default().scale(0.2), &mut out).unwrap();
    let (zeros, last) = queries.split_at((sequences - 1) * 4 * 128);
    let expected = zeros.iter().map(|_| 0.0).chain(last.chunks(128).flat_map(|query| attend(query, &keys, &keys, 0.2)));
    tolerance::<bf16>().check("out", &rig.download(&out), &expected.collect::<Vec<_>>());
    check::<bf16>(&rig, [4, 1, 16_384, 128], &[16_001]);
}

#[test]
fn threads_can_share_a_library_and_a_stream() {
    let rig = Rig::new();
    std::thread::scope(|scope| {
        for capacity in [150, 300, 450, 600] {
            let rig = &rig;
            scope.spawn(move || {
                (0..3).for_each(|fewer| check::<bf16>(rig, [4, 1, capacity, 128], &[capacity as i32 - fewer]))
            });
        }
    });
}

#[test]
fn the_precompiled_kernels_are_right() {
    check::<bf16>(&Rig::precompiled(), [8, 2, 300, 128], &[300, 0, 1, 33, 190]);
}
