//! Main loops that are pipelined by hand keep their `wgmma`s in flight, whatever checks and releases lie around them.

use mosaic::Arch;
use mosaic::compiler::{self, Options, Source};
use mosaic::dsl::KernelDef;
use mosaic::prelude::*;

type Operand = Tensor<bf16, 2, Aligned>;

#[track_caller]
fn check_not_serialised<S>(kernel: &KernelDef<S>, form: impl std::fmt::Debug) {
    let source = Source::new("kernel", kernel.mlir().unwrap());
    let artifact = compiler::compile(&source, &Options::new(Arch::SM_90A)).unwrap().artifact;
    assert!(artifact.ptx().contains("wgmma.mma_async"), "{form:?}");
    assert_eq!(artifact.warnings, [""; 0], "{form:?}");
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Access {
    None,
    ScalarBefore,
    TileBefore,
    AtomicAfter,
}

#[test]
fn a_checked_access_beside_a_loop_that_loads_for_itself_serialises_nothing() {
    const AHEAD: usize = 3;
    #[kernel(threads = 256)]
    fn prefetching(
        #[comptime] access: Access,
        [a, b]: [&Operand; 2],
        tops: &Tensor<i32, 1>,
        c: &mut Tensor<f32, 2, Aligned>,
    ) {
        let top = match access {
            Access::ScalarBefore => tops[block::index()],
            Access::TileBefore => tops.load_tile([1, 1], block::index()).to_scalar(),
            Access::None | Access::AtomicAfter => val(0),
        };
        let [left, right] = [128, 64].map(|rows| Stages::new(AHEAD + 1, [rows, 64]));
        let (ring, rounds) = (Pipeline::new(AHEAD + 1, Scope::Block, 8), a.dim(1).div_ceil(64).max(1));
        let (filler, reader) = (ring.producer(), ring.consumer());
        let request = |round: usize| {
            if round < rounds {
                let slot = filler.acquire();
                slot.load(left, a, (top, 64 * round));
                slot.load(right, b, (64 * round, 0));
                slot.commit();
            }
        };
        for round in 0..AHEAD {
            request(val(round));
        }
        let mut total = Accumulator::zeros(block::tile([128, 64]));
        for round in 0..rounds {
            let full = reader.wait();
            total = total.mma(left.stage(full), right.stage(full));
            mma::wait(1);
            if round > 0 {
                reader.release();
            }
            request(round + AHEAD);
        }
        c.store_tile((0, 0), total.wait());
        if access == Access::AtomicAfter {
            c.atomic_add((128, thread::index()), 1.0);
        }
    }
    for access in [Access::None, Access::ScalarBefore, Access::TileBefore, Access::AtomicAfter] {
        check_not_serialised(&prefetching(access), access);
    }
}

#[derive(Clone, Copy, Debug)]
struct Form {
    /// How many MMAs run on into the next round.
    pending: usize,
    is_never_empty: bool,
    releases_last: bool,
    has_check: bool,
}

#[test]
fn no_way_to_release_a_stage_serialises_a_consumer() {
    #[kernel(threads = 256)]
    fn specialized(#[comptime] form: Form, [a, b]: [&Operand; 2], c: &mut Operand) {
        let ([left, right], ring) = ([(); 2].map(|()| Stages::new(4, [64, 64])), Pipeline::new(4, Scope::Warpgroup, 4));
        let rounds = if form.is_never_empty { a.dim(1).div_ceil(64).max(1) } else { a.dim(1).div_ceil(64) };
        if warpgroup::index() == 1 {
            let filler = ring.producer();
            for round in 0..rounds {
                let slot = filler.acquire();
                slot.load(left, a, (0, 64 * round));
                slot.load(right, b, (64 * round, 0));
                slot.commit();
            }
        } else {
            let reader = ring.consumer();
            let mut total = Accumulator::zeros(warpgroup::tile([64, 64]));
            for round in 0..rounds {
                let full = reader.wait();
                total = total.mma(left.stage(full), right.stage(full));
                mma::wait(form.pending);
                if form.pending == 0 || round > 0 {
                    reader.release();
                }
            }
            let total = total.wait();
            if form.releases_last && rounds > 0 {
                reader.release();
            }
            c.store_tile((0, 0), total as bf16);
            if form.has_check {
                c[(64, thread::index())] = bf16::ONE;
            }
        }
    }
    let flags =
        [[false; 3], [true, false, false], [false, true, false], [true, true, false], [true; 3], [false, true, true]];
    for (pending, [is_never_empty, releases_last, has_check]) in
        flags.map(|it| (1, it)).into_iter().chain([(0, [false; 3])])
    {
        let form = Form { pending, is_never_empty, releases_last, has_check };
        check_not_serialised(&specialized(form), form);
    }
}
