//! `wgmma`. The product is computed when it is issued. It still counts as running until a wait: a write to its operands
//! before then is a race, and so is a use of its results.

use std::rc::Rc;

use mosaic_abi::{Error, Result, Status};
use mosaic_dialect::Opcode;

use super::copy::commit;
use super::matrix::{Element, Matrix, accumulator_position, left_position};
use super::mma::Fragment;
use super::operand::Layout;
use super::{Op, Run, immediate, waiting};
use crate::clock::Clock;
use crate::cluster::{Call, Cluster, Step, Wait};
use crate::place::Actor;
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
    /// Whether the accumulator's old value counts, or `None` if the last operand says.
    accumulates: Option<bool>,
}

/// Where a thread stands with `wgmma.fence`. One must precede its first wgmma, and come between any other access to a
/// register and a wgmma that takes it. Compilers move plain arithmetic past the fence, and the assembler mends that. So the
/// rule here is only that one follows the wait whose results the thread has used, if the wgmma takes new values.
#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Fencing {
    #[default]
    Never,
    Fenced,
    Waited,
    Used,
    /// It has used results, and the next wgmma takes registers that other instructions have written.
    Taken,
}

fn change_fencing(cluster: &mut Cluster<'_>, call: Call, from: Fencing, to: Fencing) {
    let fencing = &mut cluster.in_flight(call.thread).wgmma_fence;
    if *fencing == from {
        *fencing = to;
    }
}

fn use_result(cluster: &mut Cluster<'_>, call: Call) -> Result<()> {
    if call.u32(0) > cluster.in_flight(call.thread).wgmma_done {
        return Err(Error::new(Status::DATA_RACE, "data race: this uses the result of a wgmma that is still running")
            .with_remedy("commit the wgmma's group, and wait for it first"));
    }
    if call.u32(0) > 0 {
        change_fencing(cluster, call, Fencing::Waited, Fencing::Used);
    }
    Ok(())
}

pub(super) fn model(op: Op<'_>) -> Option<Run> {
    match op.name() {
        "nvvm.wgmma.fence.aligned" => immediate(|cluster, call| {
            cluster.in_flight(call.thread).wgmma_fence = Fencing::Fenced;
            Ok(())
        }),
        // Its operand is the ticket of what the next wgmma takes.
        "sim.wgmma.take" => immediate(|cluster, call| {
            if call.u32(0) == 0 {
                change_fencing(cluster, call, Fencing::Used, Fencing::Taken);
            }
            Ok(())
        }),
        "nvvm.wgmma.commit.group.sync.aligned" => commit(|in_flight| &mut in_flight.wgmma),
        "nvvm.wgmma.wait.group.sync.aligned" => {
            let spared = op.int("group")?;
            immediate(move |cluster, call| {
                let in_flight = cluster.in_flight(call.thread);
                let (slot, time) = (in_flight.wgmma.slot, in_flight.wgmma.awaited(spared));
                in_flight.wgmma_done = in_flight.wgmma_done.max(time);
                cluster.learn(call.thread, slot, time);
                change_fencing(cluster, call, Fencing::Fenced, Fencing::Waited);
                Ok(())
            })
        }
        "sim.wgmma.ticket" => immediate(|cluster, call| {
            call.set(0, cluster.in_flight(call.thread).wgmma.issued);
            Ok(())
        }),
        "sim.wgmma.use" => immediate(use_result),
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
                accumulates: Some(op.case("scaleD")).filter(|&scale| scale != "operand").map(|scale| scale == "one"),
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
            if matches!(cluster.in_flight(call.thread).wgmma_fence, Fencing::Never | Fencing::Taken) {
                let message = "data race: no `wgmma.fence` orders this wgmma after the other accesses to its registers";
                let remedy =
                    "put one before the first wgmma, and after the accumulator or the left operand has been set";
                return Err(Error::new(Status::DATA_RACE, message).with_remedy(remedy));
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
        if self.accumulates.unwrap_or_else(|| calls[0].get(calls[0].inputs - 1) != 0) {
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
        put: impl FnMut(usize, usize, f64),
    ) -> Result<()> {
        let descriptor = calls[0].get(self.word);
        if calls.iter().any(|call| call.get(self.word) != descriptor) {
            return Err(misuse("the threads of a warpgroup must all give a wgmma the same descriptors"));
        }
        let layout = Layout { descriptor, rank: cluster.rank(actor.thread), transposed: self.transposed };
        layout.read(cluster, actor, self.element, [extent, depth], put)
    }
}
