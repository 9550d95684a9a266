//! The laws, on seeded random layouts, checked by brute force over all threads.

use std::collections::{HashMap, HashSet};

use fastrand::Rng;

use crate::{Bit, COLUMN, Layout, ROW, Staging, Swizzle, core, twists};

const CASES: u64 = 300;

fn random_layout(rng: &mut Rng, shape: [usize; 2], warps: usize) -> Layout {
    let mut bits: Vec<String> = [ROW, COLUMN]
        .into_iter()
        .flat_map(|axis| {
            Bit::range(axis, 1, core(shape[axis])).map(move |bit| format!("{}{}", ["r", "c"][axis], bit.step))
        })
        .collect();
    let count = 5 + warps.trailing_zeros() as usize;
    bits.resize(bits.len().max(count) + 1, "-".into());
    rng.shuffle(&mut bits);
    match rng.u8(..4) {
        0 => Layout::rows(shape, warps, 1 << rng.u8(..5), 16 << rng.u8(..5)),
        1 => Layout::mma(shape, warps, 1 << rng.u8(..3)),
        _ => Layout::parse(&bits[..count].join(" "), shape, warps).unwrap(),
    }
}

fn for_random_layouts(check: impl Fn(&mut Rng, Layout)) {
    for seed in 0..CASES {
        let mut rng = Rng::with_seed(seed);
        let shape = [(); 2].map(|()| rng.choice([1, 1, 1, 3, 5]).unwrap() << rng.u8(..6));
        let warps = rng.choice([1, 2, 3, 4, 12]).unwrap();
        let layout = random_layout(&mut rng, shape, warps);
        check(&mut rng, layout);
    }
}

fn held(layout: &Layout, thread: usize) -> Vec<[usize; 2]> {
    let origin = layout.origin(thread);
    layout.registers().into_iter().map(|[row, column]| [origin[0] + row, origin[1] + column]).collect()
}

fn threads(layout: &Layout) -> std::ops::Range<usize> {
    0..32 * layout.warps()
}

/// The passes that shared memory needs for the worst phase of a warp's access.
fn passes(addresses: &[usize], bytes: usize) -> usize {
    let worst = |phase: &[usize]| {
        let words: HashSet<usize> =
            phase.iter().flat_map(|address| address / 4..(address + bytes).div_ceil(4)).collect();
        (0..32).map(|bank| words.iter().filter(|&word| word % 32 == bank).count()).max().unwrap()
    };
    addresses.chunks((128 / bytes).min(32)).map(worst).max().unwrap()
}

#[test]
fn each_element_has_exactly_one_owner() {
    for_random_layouts(|_, layout| {
        let mut owned: Vec<_> =
            threads(&layout).filter(|thread| thread & layout.copy_mask() == 0).flat_map(|t| held(&layout, t)).collect();
        owned.sort_unstable();
        let [rows, columns] = layout.shape();
        assert_eq!(owned, (0..rows * columns).map(|at| [at / columns, at % columns]).collect::<Vec<_>>(), "{layout:?}");
    });
}

#[test]
fn text_and_transposition_round_trip() {
    for_random_layouts(|_, layout| {
        assert_eq!(Layout::parse(&layout.to_string(), layout.shape(), layout.warps()).unwrap(), layout);
        assert_eq!(layout.transposed().transposed(), layout);
        for thread in threads(&layout).step_by(7) {
            let turned: HashSet<_> =
                held(&layout.transposed(), thread).into_iter().map(|[row, column]| [column, row]).collect();
            assert_eq!(turned, held(&layout, thread).into_iter().collect());
        }
    });
}

#[test]
fn a_reduced_layout_holds_the_rows_of_its_source_and_spreads_back() {
    for_random_layouts(|_, layout| {
        let reduced = layout.resized([layout.shape()[ROW], 1]);
        assert_eq!(reduced.spread(layout.shape()).resized(reduced.shape()), reduced);
        for thread in threads(&layout).step_by(7) {
            let rows = |layout| held(layout, thread).into_iter().map(|[row, _]| row).collect::<HashSet<_>>();
            assert_eq!(rows(&reduced), rows(&layout), "{layout:?}");
        }
    });
}

#[test]
fn a_slice_of_a_sliceable_layout_moves_no_data() {
    for_random_layouts(|rng, layout| {
        let part = layout.shape().map(|size| rng.usize(1..=size));
        let offsets = [ROW, COLUMN].map(|axis| rng.usize(0..=layout.shape()[axis] - part[axis]));
        let whole = layout.sliceable(offsets, part);
        assert_eq!(whole.sliceable(offsets, part), whole);
        for thread in threads(&layout).step_by(37) {
            let has: HashSet<_> = held(&whole, thread).into_iter().collect();
            let needs = held(&whole.resized(part), thread);
            assert!(
                needs.iter().all(|at| has.contains(&[at[0] + offsets[0], at[1] + offsets[1]])),
                "{whole:?} {offsets:?} {part:?}"
            );
        }
    });
}

#[test]
fn staging_loses_nothing_and_has_no_bank_conflict() {
    for_random_layouts(|rng, from| {
        let (to, element) = (random_layout(rng, from.shape(), from.warps()), 1 << rng.u8(..4));
        let plan = Staging::new(&from, &to, element);
        let address = |at| plan.of_core(at) + plan.of_repeats(at);
        let mut taken = HashMap::new();
        for at in (0..from.shape()[0]).flat_map(|row| (0..from.shape()[1]).map(move |column| [row, column])) {
            let round: Vec<bool> = plan.rounds.iter().map(|bit| bit.is_in(at)).collect();
            assert!(
                address(at) + element <= plan.bytes && taken.insert((round, address(at)), at).is_none(),
                "{plan:?}"
            );
        }
        for layout in [&from, &to] {
            let first: Vec<usize> = (0..32).map(|lane| address(layout.origin(lane))).collect();
            assert_eq!(passes(&first, element << plan.vector.len()), 1, "{layout} in {from} to {to}: {plan:?}");
        }
    });
}

#[test]
fn a_coalesced_layout_has_long_runs_and_keeps_its_warps() {
    for_random_layouts(|_, layout| {
        let coalesced = layout.coalesced(4);
        assert_eq!(Layout::parse(&coalesced.to_string(), layout.shape(), layout.warps()).unwrap(), coalesced);
        assert!(
            coalesced.run(4) >= Layout::rows(layout.shape(), layout.warps(), 4, 32).run(4),
            "{layout} gives {coalesced}"
        );
    });
    assert_eq!(Layout::mma([64, 256], 4, 2).coalesced(8).to_string(), "lanes c8 c16 c32 r1 r2, warps r16 r32");
}

#[test]
fn a_swizzle_permutes_each_panel() {
    for span in [0, 32, 64, 128] {
        let swizzle = Swizzle::new([24, 128], 2, span);
        let offsets: HashSet<usize> = (0..24 * 128).map(|at| swizzle.offset([at / 128, at % 128])).collect();
        assert_eq!(offsets, (0..24 * 128).map(|at| 2 * at).collect());
    }
    assert_eq!(Swizzle::new([8, 64], 2, 128).offset([3, 8]), 3 * 128 + (1 ^ 3) * 16);
}

#[test]
fn twists_remove_the_conflicts_of_the_usual_layouts() {
    for (element, span) in [1, 2, 4].into_iter().flat_map(|element| [0, 32, 64, 128].map(|span| (element, span))) {
        let (shape, swizzle) = ([64, 128], Swizzle::new([64, 128], element, span));
        for layout in [
            Layout::mma(shape, 4, 2),
            Layout::rows(shape, 4, 16, swizzle.pitch / element),
            Layout::rows(shape, 1, 4, swizzle.pitch / element),
        ] {
            let run = layout.run(16 / element);
            let twists = twists(&layout, &swizzle, run);
            let twisted = |lane: usize| {
                twists
                    .iter()
                    .filter(|(bit, _)| lane >> bit & 1 != 0)
                    .fold(layout.origin(lane), |at, (_, bit)| bit.flip(at))
            };
            let addresses: Vec<usize> = (0..32).map(|lane| swizzle.offset(twisted(lane))).collect();
            assert_eq!(passes(&addresses, run * element), 1, "{layout} with {swizzle:?}");
        }
    }
}

#[test]
fn damaged_text_is_refused_or_reads_as_a_sound_layout() {
    const WORDS: [&str; 12] = ["-", "r0", "r1", "c2", "c3", "r64", "c", "é", "ré", "", "c-1", "r18446744073709551616"];
    for_random_layouts(|rng, layout| {
        let text = layout.to_string();
        let mut words: Vec<&str> = text.split(' ').collect();
        for _ in 0..rng.usize(1..4) {
            let at = rng.usize(..words.len());
            words.splice(at..at + rng.usize(..2), rng.choice(WORDS).filter(|_| rng.bool()));
        }
        let Ok(read) = Layout::parse(&words.join(" "), layout.shape(), layout.warps()) else { return };
        let all: HashSet<_> = threads(&read).flat_map(|thread| held(&read, thread)).collect();
        assert_eq!(all.len(), layout.shape().iter().product(), "{words:?}");
    });
}
