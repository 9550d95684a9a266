//! The GEMM kernel: persistent, and warp-specialized into a producer and consumers.

use mosaic::dsl::Param;
use mosaic::dsl::mma::Multiplies;
use mosaic::prelude::*;

use super::config::{Config, Rounds};
use super::epilogue::{Epilogue, Finish, Function, Place};
use super::main_loop::{MainLoop, Matrices};
use super::reduction::Reduction;
use super::schedule::Schedule;

/// `c` becomes `finish` of the operands' product, or of its transpose if they are swapped. Errors give their names, and
/// either may be the caller's `a`. If K is split, each GEMM has `splits` matrices of `c`, one for each part of K.
///
/// One warp loads, and each warpgroup before it multiplies 64 or 128 of a tile's rows.
#[kernel(threads = config.threads(), cluster = config.fixed_cluster())]
pub(super) fn gemm<A: Storable + Multiplies<B, Sum: Number>, B: Storable, O: Number + Storable, P: Param + 'static>(
    #[comptime] config: Config,
    #[comptime] finish: &Finish<P>,
    one_operand: &Matrices<A>,
    other_operand: &Matrices<B>,
    c: &mut Tensor<O, 3>,
    splits_and_width: [u32; 2],
    extras: P,
) {
    let main_loop = MainLoop::<A, B>::new(config);
    let schedule = Schedule::new(config, c.shape(), main_loop.steps(one_operand), splits_and_width);
    let reduction = comptime!(config.rounds == Rounds::Shared).then(|| Reduction::new(config));
    let function = |sums: Tile<f32>, place: Place| finish(sums, place, &extras);
    grid::start_next();

    if warpgroup::index() == config.consumers() {
        config.registers().into_iter().for_each(|[producer, _]| warpgroup::set_registers(producer));
        if warp::index() == 4 * config.consumers() {
            main_loop.produce(schedule, one_operand, &[other_operand]);
        }
    } else {
        config.registers().into_iter().for_each(|[_, consumer]| warpgroup::set_registers(consumer));
        let epilogue = Epilogue::<O>::new(config, schedule.width);
        grid::wait_for_previous();
        if comptime!(config.rounds == Rounds::Overlapped) {
            overlapped_consumer(&main_loop, schedule, epilogue, &function, c);
        } else {
            consumer(&main_loop, schedule, (epilogue, reduction), &function, c);
        }
    }
    if let Some(reduction) = reduction {
        if schedule.peers() > 1 {
            reduction.finish(schedule, &function, c);
        }
    }
}

/// For each tile, the main loop and then the epilogue.
#[device]
fn consumer<A: Storable + Multiplies<B, Sum: Number>, B: Storable, O: Number + Storable>(
    main_loop: &MainLoop<A, B>,
    schedule: Schedule,
    (epilogue, reduction): (Epilogue<O>, Option<Reduction>),
    function: &Function<'_>,
    c: &mut Tensor<O, 3>,
) {
    let stages = main_loop.pipeline.consumer();
    for round in 0..schedule.rounds {
        let corner = schedule.corner(round);
        let (_, first, end) = schedule.share(corner);
        let sums = main_loop.consume(&stages, (end - first, schedule.width), &mut |_| {});
        if let Some(reduction) = reduction {
            if schedule.peers() > 1 {
                reduction.hold(sums);
            } else {
                epilogue.store_all(function, sums, c, corner);
            }
        } else {
            epilogue.store_all(function, sums, c, corner);
        }
    }
}

/// A finished tile waits in registers, and leaves piece by piece in the first steps of the next one's main loop.
#[device]
fn overlapped_consumer<A: Storable + Multiplies<B, Sum: Number>, B: Storable, O: Number + Storable>(
    main_loop: &MainLoop<A, B>,
    schedule: Schedule,
    epilogue: Epilogue<O>,
    function: &Function<'_>,
    c: &mut Tensor<O, 3>,
) {
    let stages = main_loop.pipeline.consumer();
    let held = Vec::from_iter((0..epilogue.pieces()).map(|_| Var::new(Tile::<O>::zeros(epilogue.piece()))));
    let (at, count) = (Var::new(schedule.corner(val(0))), epilogue.pieces() as u32);
    for round in 0..schedule.rounds {
        let sums = main_loop.consume(&stages, (schedule.steps, schedule.width), &mut |step| {
            if (round > 0) & (step <= count) {
                for (index, piece) in held.iter().enumerate() {
                    if step == index as u32 {
                        epilogue.store(piece.get(), c, at.get(), index);
                    }
                }
                if step == count {
                    at.set(schedule.corner(round));
                }
            }
        });
        held.iter().enumerate().for_each(|(index, piece)| piece.set(epilogue.apply(function, sums, at.get(), index)));
    }
    held.iter().enumerate().for_each(|(index, piece)| epilogue.store(piece.get(), c, at.get(), index));
}
