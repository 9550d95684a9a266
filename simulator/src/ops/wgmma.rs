//! `wgmma`. The product is computed when it is issued. It still counts as running until a wait: a write to its operands
//! before then is a race, and so is a use of its results.

use std::rc::Rc;

use mosaic_abi::{Error, Result, Status};
use mosaic_dialect::Opcode;

use super::copy::commit;
use super::matrix::{Element, Matrix, accumulator_position, left_position};
use super::mma::Fragment;
use super::tma::swizzled;
use super::{Op, Run, immediate, nothing, waiting};
use crate::clock::Clock;
use crate::cluster::{Call, Cluster, Step, Wait};
use crate::place::{Access, Actor, RANK_SHIFT, Space};
use crate::report::misuse;

const WITH_REGISTERS: &str = Opcode::WgmmaRs.name();

/// An operand in shared memory.
#[derive(Clone, Copy)]
struct Operand {
    element: Element,
    /// The word of its descriptor.
    word: usize,
    /// Whether neighbours in memory differ in M or N, and not in K.
    transposed: bool,
}

#[derive(Clone, Copy)]
enum Left {
    Shared(Operand),
    Registers(Fragment),
}

#[derive(Clone, Copy)]
struct Product {
    n: usize,
    k: usize,
    a: Left,
    b: Operand,
    d: Fragment,
    negates: bool,
    saturates: bool,
    /// Whether the accumulator's old value counts.
    accumulates: bool,
}

pub(super) fn model(op: Op<'_>) -> Option<Run> {
    match op.name() {
        "nvvm.wgmma.fence.aligned" => nothing(),
        "nvvm.wgmma.commit.group.sync.aligned" => commit(|in_flight| &mut in_flight.wgmma),
        "nvvm.wgmma.wait.group.sync.aligned" => {
            let spared = op.int("group")?;
            immediate(move |cluster, call| {
                let in_flight = cluster.in_flight(call.thread);
                let (slot, time) = (in_flight.wgmma.slot, in_flight.wgmma.awaited(spared));
                in_flight.wgmma_done = in_flight.wgmma_done.max(time);
                cluster.learn(call.thread, slot, time);
                Ok(())
            })
        }
        "sim.wgmma.ticket" => immediate(|cluster, call| {
            call.set(0, cluster.in_flight(call.thread).wgmma.issued);
            Ok(())
        }),
        "sim.wgmma.use" => immediate(|cluster, call| match call.u32(0) <= cluster.in_flight(call.thread).wgmma_done {
            true => Ok(()),
            false => {
                Err(Error::new(Status::DATA_RACE, "data race: this uses the result of a wgmma that is still running")
                    .with_remedy("commit the wgmma's group, and wait for it first"))
            }
        }),
        name @ ("nvvm.wgmma.mma_async" | WITH_REGISTERS) => {
            let [_, n, k] = op.shape()?;
            let element = |name: &str| Element::named(op.case(name));
            let words = op.group_words(0);
            let (a, transposed) = (element("typeA")?, op.case("layoutA") == "col");
            let (a, word) = match name {
                WITH_REGISTERS => (Left::Registers(Fragment { element: a, first: words + 1, words: 4 }), words),
                _ => (Left::Shared(Operand { element: a, word: words, transposed }), words + 1),
            };
            Product {
                n,
                k,
                a,
                b: Operand { element: element("typeB")?, word, transposed: op.case("layoutB") == "row" },
                d: Fragment { element: element("typeD")?, first: 0, words },
                negates: (op.case("scaleA") == "neg") != (op.case("scaleB") == "neg"),
                saturates: op.case("satfinite") == "satfinite",
                accumulates: op.case("scaleD") == "one",
            }
            .model()
        }
        _ => None,
    }
}

impl Product {
    fn model(self) -> Option<Run> {
        waiting(move |cluster, call| {
            let (group, rank) = (cluster.group_of(call.thread, 128), cluster.rank(call.thread));
            if group.len() < 128 {
                return Err(misuse(format!("a wgmma needs a warpgroup of 128 threads, and this has {}", group.len())));
            }
            cluster.threads[call.thread].extras().call = Some(call);
            let arrived = &mut cluster.blocks[rank].warpgroups[usize::from(cluster.threads[call.thread].linear) / 128];
            *arrived = (*arrived + 1) % 128;
            if *arrived != 0 {
                return Ok(Step::Wait(Wait::Warpgroup));
            }
            self.run(cluster, &group.clone().map(|thread| cluster.call_of(thread)).collect::<Vec<_>>())?;
            group.for_each(|thread| cluster.wake(thread));
            Ok(Step::Done)
        })
    }

    fn run(self, cluster: &mut Cluster<'_>, calls: &[Call]) -> Result<()> {
        if calls.iter().any(|call| call.site != calls[0].site) {
            return Err(misuse("the threads of a warpgroup must all execute the same wgmma"));
        }
        // The operands must be ready for every thread, and the product is done for each once any has waited for it.
        let mut view = Clock::clone(&cluster.threads[calls[0].thread].clock);
        for pair in
            cluster.threads[calls[0].thread..][..128].windows(2).filter(|it| !Rc::ptr_eq(&it[0].clock, &it[1].clock))
        {
            view.meet(&pair[1].clock);
        }
        let end = cluster.enqueue(calls[0].thread, |in_flight| &mut in_flight.wgmma, 1);
        for call in &calls[1..] {
            let queue = &mut cluster.in_flight(call.thread).wgmma;
            (queue.slot, queue.issued) = end;
        }
        let actor = Actor { view: Some(&view), ..cluster.issue(calls[0], end) };

        let in_warp = |thread: usize, (row, column): (usize, usize)| (thread / 32 * 16 + row, column);
        let mut left = Matrix::new(64, self.k);
        match self.a {
            Left::Shared(a) => a.read(cluster, actor, calls, 64, self.k, |row, k, value| *left.at((row, k)) = value)?,
            Left::Registers(a) => {
                left =
                    a.gather(calls, left, |thread, at| in_warp(thread, left_position(16, a.element, thread % 32, at)));
            }
        }
        if self.negates {
            left.values.iter_mut().for_each(|value| *value = -*value);
        }
        let mut right = Matrix::new(self.k, self.n);
        self.b.read(cluster, actor, calls, self.n, self.k, |column, k, value| *right.at((k, column)) = value)?;

        let position = |thread: usize, index: usize| in_warp(thread, accumulator_position(thread % 32, index));
        let mut sums = Matrix::new(64, self.n);
        if self.accumulates {
            sums = self.d.gather(calls, sums, position);
        }
        sums.add_product(&left, &right, self.b.element);
        for (thread, &call) in calls.iter().enumerate() {
            self.d.write(call, self.saturates, |index| sums.get(position(thread, index)));
        }
        Ok(())
    }
}

impl Operand {
    /// Gives `put` each element of an operand with `extent` rows or columns, after its index among those and along K.
    fn read(
        self,
        cluster: &mut Cluster<'_>,
        actor: Actor<'_>,
        calls: &[Call],
        extent: usize,
        depth: usize,
        mut put: impl FnMut(usize, usize, f64),
    ) -> Result<()> {
        let descriptor = calls[0].get(self.word);
        if calls.iter().any(|call| call.get(self.word) != descriptor) {
            return Err(misuse("the threads of a warpgroup must all give a wgmma the same descriptors"));
        }
        let [start, leading, stride] = [0, 16, 32].map(|shift| (descriptor as usize >> shift & 0x3fff) << 4);
        let (phase, span) = (descriptor as usize >> 49 & 7, [0, 128, 64, 32][descriptor as usize >> 62]);
        let (bits, rank) = (self.element.bits(), cluster.rank(actor.thread));
        let per_piece = 128 / bits;
        // Memory holds lines of 16-byte pieces, in groups of eight lines. A line runs along K unless it is transposed.
        let (lines, pieces) = if self.transposed { (depth, extent / per_piece) } else { (extent, depth / per_piece) };
        let offset = |line: usize, piece: usize| match span {
            0 if self.transposed => line / 8 * leading + line % 8 * 16 + piece * stride,
            0 => line / 8 * stride + line % 8 * 16 + piece * leading,
            _ => line / 8 * stride + line % 8 * span + piece * 16 % span + piece * 16 / span * leading,
        };
        for (line, piece) in (0..lines).flat_map(|line| (0..pieces).map(move |piece| (line, piece))) {
            let address = swizzled(start + offset(line, piece), span, phase) | rank << RANK_SHIFT;
            let place = cluster.touch(actor, Access::read(Space::Shared, 16).proxied(), address as u64, 16)?;
            let words = [place.load(0, 8), place.load(8, 8)];
            for index in 0..per_piece {
                let value = self.element.unpack(words[index * bits / 64] >> (index * bits % 64), 0);
                let along = piece * per_piece + index;
                if self.transposed { put(along, line, value) } else { put(line, along, value) }
            }
        }
        Ok(())
    }
}
