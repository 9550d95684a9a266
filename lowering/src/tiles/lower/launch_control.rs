//! `mosaic.next_block`, through cluster launch control.
//!
//! The last warp of the cluster's first block asks, since that is a producer's and runs ahead. The answers go round a ring
//! in every block, so each warp reads them in its own time.

use mosaic_dialect::Feature;

use super::Lowerer;
use crate::dialect::Scope;
use crate::ir::{Builder, Op, Value};
use crate::tiles::ptx::instruction;

const STAGES: usize = 2;
const ANSWER_BYTES: usize = 16;

const READ: &str = "{
    .reg .b128 answer;
    .reg .b32 unused;
    mov.b128 answer, {$4, $5};
    mov.b32 $0, 0;
    mov.b32 $1, 0;
    mov.b32 $2, 0;
    .reg .pred found;
    clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 found, answer;
    @found clusterlaunchcontrol.query_cancel.get_first_ctaid.v4.b32.b128 {$0, $1, $2, unused}, answer;
    selp.b32 $3, 1, 0, found;
    }";

#[derive(Clone, Copy)]
pub(super) struct Answers {
    stages: Value,
    /// For each stage, the one at which its answer lands. Then for each, the one at which all warps have read it.
    barriers: Value,
    /// The variable in which a thread counts the answers. It is negative after a refusal, when nobody may ask again.
    count: Value,
}

impl<'c> Lowerer<'_, 'c> {
    pub(super) fn next_block(&mut self, b: Builder<'c>, op: Op) {
        let blocks = self.launch.cluster_blocks();
        let register = |name: String| b.op(&format!("nvvm.read.ptx.sreg.{name}")).value(b.cx.ty("i32"));
        let [sizes, within] =
            ["nctaid", "cluster.ctaid"].map(|name| move |axis: char| register(format!("{name}.{axis}")));
        let sizes = ['x', 'y', 'z'].map(|axis| b.to_word(sizes(axis)));
        let mut next = b.binary("llvm.mul", sizes[0], b.binary("llvm.mul", sizes[1], sizes[2]));
        if self.unit.has(if blocks > 1 { Feature::MulticastLaunchControl } else { Feature::ClusterLaunchControl }) {
            let answers = self.answers(op);
            let within = ['x', 'y', 'z'].map(|axis| if blocks > 1 { within(axis) } else { b.i32(0) });
            let (count, none) = (b.load(answers.count, b.cx.ty("i32")), next);
            let ask = |b: Builder<'c>| {
                let answer = self.next_answer(b, answers, count);
                let index = (0..3).rev().fold(b.int("i64", 0), |outer, axis| {
                    let own = b.to_word(b.binary("llvm.add", answer[axis], within[axis]));
                    b.binary("llvm.add", b.binary("llvm.mul", outer, sizes[axis]), own)
                });
                let is_found = b.compare("ne", answer[3], b.i32(0));
                b.store(b.select(is_found, b.rem(b.add(count, 1), 2 * STAGES), b.i32(-1)), answers.count);
                vec![b.select(is_found, index, none)]
            };
            next = b.choose(b.compare("sge", count, b.i32(0)), &[none.ty()], ask, |_| vec![none])[0];
        }
        op.result(0).replace_uses_with(b.value("arith.index_cast", &[next], b.cx.ty("index")));
    }

    fn answers(&mut self, op: Op) -> Answers {
        let answers = self.answers.unwrap_or_else(|| {
            let (b, readers) = (self.prologue, self.launch.all_warps * self.launch.cluster_blocks());
            let count = b.alloca(b.cx.ty("i32"));
            b.store(b.i32(0), count);
            let stages = self.allocate(op, STAGES * ANSWER_BYTES, ANSWER_BYTES).1;
            Answers { stages, barriers: self.set_up(op, &[[1; STAGES], [readers; STAGES]].concat()), count }
        });
        *self.answers.insert(answers)
    }

    /// The answer with this number: the coordinates of a cluster's first block, and whether there is one.
    fn next_answer(&self, b: Builder<'c>, answers: Answers, count: Value) -> Vec<Value> {
        let (stage, parity, is_cluster) =
            (b.rem(count, STAGES), b.div(count, STAGES), self.launch.cluster_blocks() > 1);
        let (answer, landed) =
            (b.advance(answers.stages, b.mul(stage, ANSWER_BYTES)), b.advance(answers.barriers, b.mul(stage, 8)));
        let read = b.offset(landed, 8 * STAGES);
        b.when(b.compare("eq", self.warp, b.i32(self.launch.all_warps as i64 - 1)), |b| {
            let expect = format!("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {ANSWER_BYTES};");
            self.as_leader(b, Scope::Warp, |b| _ = instruction(b, &expect, &[], &[landed]));
            let rank = b.value("nvvm.read.ptx.sreg.cluster.ctarank", &[], b.cx.ty("i32"));
            b.when(b.compare("eq", rank, b.i32(0)), |b| {
                self.wait_for_phase(b, read, b.binary("llvm.xor", parity, b.i32(1)), is_cluster);
                let ask = format!(
                    "clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes{}.b128 [$0], [$1];",
                    if is_cluster { ".multicast::cluster::all" } else { "" }
                );
                self.as_leader(b, Scope::Warp, |b| _ = instruction(b, &ask, &[], &[answer, landed]));
            });
        });
        self.wait_for_phase(b, landed, parity, is_cluster);
        let halves = [0, 8].map(|at| b.load_aligned(b.offset(answer, at), b.cx.ty("i64"), 8));
        let fields = b.fields(instruction(b, READ, &[b.cx.ty("i32"); 4], &halves).result(0));
        instruction(b, "fence.proxy.async.shared::cta;", &[], &[]);
        self.sync(b, Scope::Warp);
        b.when(b.compare("eq", b.rem(self.thread, 32), b.i32(0)), |b| match is_cluster {
            true => self.arrive_in_block(b, read, b.i32(0)),
            false => _ = b.op("nvvm.mbarrier.arrive").operands(&[read]).value(b.cx.ty("i64")),
        });
        fields
    }
}
