//! A finished tile waits in registers, as in the plain GEMM, and its epilogue runs in small jobs between the steps of the
//! next tile's main loop. So the tensor cores wait neither for its arithmetic nor for its memory.

use mosaic::prelude::*;

use crate::Half;
use crate::activation::Activation;
use crate::epilogue::{ROWS, natural};
use crate::gemm::config::{Arithmetic, Config, Rounds};
use crate::gemm::epilogue::Place;
use crate::gemm::main_loop::{MainLoop, Matrices};
use crate::gemm::schedule::Schedule;

pub(super) const TILE: [usize; 2] = [2 * ROWS, 256];
pub(super) const CLUSTER: usize = 2;
pub(super) const THREADS: usize = 3 * warpgroup::SIZE;
/// An epilogue's jobs have times below this, which are steps if K has so many.
pub(super) const MOST_STEPS: usize = 32;

/// A warpgroup's rows of a tile move in pieces, and are worked on in strips.
const PIECE: [usize; 2] = [ROWS, 64];
const STRIP: [usize; 2] = [ROWS, 16];
const PIECES: usize = TILE[1] / PIECE[1];
const STRIPS: usize = PIECE[1] / STRIP[1];

type Matrix<T> = Tensor<T, 2, Aligned>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Fusion {
    pub activation: Activation,
    /// Over how many steps of a main loop the jobs are spread. It divides [`MOST_STEPS`].
    pub steps: usize,
}

/// A warpgroup's rows of a finished tile.
struct Finished<T> {
    pieces: [Tile<T>; PIECES],
    row: Val<usize>,
    column: Val<usize>,
}

impl<T: Half> Finished<T> {
    fn strip(&self, piece: usize, strip: usize) -> Tile<f32> {
        self.pieces[piece].slice(STRIP, [0, strip * STRIP[1]]).cast()
    }

    /// Where a piece lies, in a matrix of which a tile has `width` columns.
    fn origin(&self, piece: usize, width: usize) -> (Val<isize>, Val<isize>) {
        (natural(self.row), natural(self.column / TILE[1] * width + piece * PIECE[1]))
    }
}

/// What an epilogue does at a time.
type Job<'a, T> = dyn FnMut(usize, &Finished<T>) + 'a;

/// A warpgroup's two buffers.
fn buffers<T: Half>() -> [SharedTile<T>; 2] {
    [(); 2].map(|()| Stages::new(2, PIECE).stage(warpgroup::index()))
}

/// Multiplies `a` by `b`, which has `columns`, and calls `job` for each time and each finished tile.
#[device]
fn pipeline<T: Half>(
    #[comptime] (fusion, is_k_major): (Fusion, bool),
    a: &Matrices<T>,
    b: &[&Matrices<T>],
    columns: usize,
    job: &mut Job<'_, T>,
) {
    let config = comptime!(Config {
        is_swapped: false,
        tile: TILE,
        widths: 1,
        rows: ROWS,
        is_k_major: [true, is_k_major],
        cluster: [CLUSTER, 1],
        stages: 4,
        buffers: 2,
        rounds: Rounds::Overlapped,
        is_split: false,
        adds: false,
        arithmetic: Arithmetic::Full,
    });
    let (main_loop, each) = (MainLoop::<T, T>::new(config), MOST_STEPS / fusion.steps);
    let schedule = Schedule::new(config, [val(1), a.dim(1), columns], main_loop.steps(a), [val(1); 2]);
    grid::start_next();
    if warpgroup::index() == config.consumers() {
        config.registers().into_iter().for_each(|[producer, _]| warpgroup::set_registers(producer));
        if warp::index() == 4 * config.consumers() {
            main_loop.produce(schedule, a, b);
        }
    } else {
        config.registers().into_iter().for_each(|[_, consumer]| warpgroup::set_registers(consumer));
        let held = [(); PIECES].map(|()| Var::new(Tile::<T>::zeros(warpgroup::tile(PIECE))));
        let (stages, at) = (main_loop.pipeline.consumer(), Var::new(schedule.corner(val(0))));
        let finished = || {
            let Place { row, column, .. } = at.get();
            Finished { pieces: held.each_ref().map(Var::get), row: row + warpgroup::index() * ROWS, column }
        };
        grid::wait_for_previous();
        for round in 0..schedule.rounds {
            let sums = main_loop.consume(&stages, (schedule.steps, schedule.width), &mut |step| {
                if (round > 0) & (step < fusion.steps as u32) {
                    for own in 0..fusion.steps {
                        if step == own as u32 {
                            (own * each..(own + 1) * each).for_each(|time| job(time, &finished()));
                            if own + 1 == fusion.steps {
                                // Were the tile the same all through this loop, every job's arithmetic would be hoisted.
                                held.iter().for_each(|piece| piece.set(Tile::zeros(warpgroup::tile(PIECE))));
                                at.set(schedule.corner(round));
                            }
                        }
                    }
                }
            });
            held.iter().enumerate().for_each(|(index, piece)| piece.set(sums.slice(PIECE, [0, index * PIECE[1]]) as T));
        }
        (0..MOST_STEPS).for_each(|time| job(time, &finished()));
    }
}

/// A tile has 128 columns of `gate` and the same of `up`, which are stored too if it `saves`.
#[kernel(threads = THREADS, cluster = CLUSTER)]
pub(super) fn gate_and_up<T: Half>(
    #[comptime] (fusion, saves): (Fusion, bool),
    [x, gate_weight, up_weight]: [&Matrices<T>; 3],
    (gate, up, gated): (&mut Matrix<T>, &mut Matrix<T>, &mut Matrix<T>),
) {
    const EACH: usize = 2 * MOST_STEPS / PIECES;
    let ([first, second], columns) = (buffers::<T>(), 2 * gated.dim(1));
    pipeline(
        (fusion, true),
        x,
        &[gate_weight, up_weight],
        columns,
        &mut |#[comptime] time: usize, tile: &Finished<T>| {
            let (piece, time, other) = (time / EACH, time % EACH, time / EACH + PIECES / 2);
            let origin = tile.origin(piece, TILE[1] / 2);
            if saves && time == 0 {
                tma::wait_for_stores(Scope::Warpgroup, 0);
                first.store(tile.pieces[piece]);
                tma::store(Scope::Warpgroup, first, gate, origin);
            } else if saves && time == 2 {
                second.store(tile.pieces[other]);
                tma::store(Scope::Warpgroup, second, up, origin);
            } else if (6..6 + 2 * STRIPS).contains(&time) && time % 2 == 0 {
                let strip = (time - 6) / 2;
                if strip == 0 {
                    tma::wait_for_stores(Scope::Warpgroup, 0);
                }
                let values = fusion.activation.apply(tile.strip(piece, strip)) * tile.strip(other, strip);
                first.part(STRIP, (0, strip)).store(values as T);
                if strip + 1 == STRIPS {
                    tma::store(Scope::Warpgroup, first, gated, origin);
                }
            }
        },
    );
}

/// The product is the gradient of the unit's result. Pieces of `gate` and `up` come into the buffers, and their gradients
/// leave from there.
#[kernel(threads = THREADS, cluster = CLUSTER)]
pub(super) fn gate_and_up_gradients<T: Half>(
    #[comptime] fusion: Fusion,
    [d_y, weight]: [&Matrices<T>; 2],
    [gate, up]: [&Matrix<T>; 2],
    (d_gate, d_up): (&mut Matrix<T>, &mut Matrix<T>),
) {
    const EACH: usize = MOST_STEPS / PIECES;
    /// The time of a piece's first strip, by which its loads should have landed.
    const LANDED: usize = 3;
    let ([first, second], landed) = (buffers::<T>(), Barriers::new(2, 4).at(warpgroup::index()));
    pipeline((fusion, false), d_y, &[weight], gate.dim(1), &mut |#[comptime] time: usize, tile: &Finished<T>| {
        let (piece, time) = (time / EACH, time % EACH);
        let origin = tile.origin(piece, TILE[1]);
        if time == 0 {
            tma::wait_for_stores(Scope::Warpgroup, 0);
            tma::load(Scope::Warpgroup, first, gate, origin, landed);
            tma::load(Scope::Warpgroup, second, up, origin, landed);
            landed.arrive();
        } else if (LANDED..LANDED + STRIPS).contains(&time) {
            let strip = time - LANDED;
            if strip == 0 {
                landed.wait(piece % 2 == 1);
            }
            let parts = [first, second].map(|buffer| buffer.part(STRIP, (0, strip)));
            let [gates, ups] = parts.map(|part| part.load(Scope::Warpgroup) as f32);
            let gradients = fusion.activation.gated_gradients([gates, ups, tile.strip(piece, strip)]);
            parts.into_iter().zip(gradients).for_each(|(part, gradient)| part.store(gradient as T));
            if strip + 1 == STRIPS {
                tma::store(Scope::Warpgroup, first, d_gate, origin);
                tma::store(Scope::Warpgroup, second, d_up, origin);
            }
        }
    });
}
