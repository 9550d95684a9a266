//! What a thread keeps for its checks, and the code of checks and polls.

use mosaic_abi::fault::MAX_VALUES;

use super::routines::{Routine, Routines};
use super::{POLL_PERIOD, SLOW_ROUND};
use crate::Result;
use crate::dialect::HARMLESS;
use crate::ir::{Attr, Block, Builder, Cx, Op, Value};

/// The offsets of the fields. Once the helpers are inlined, LLVM keeps each in a register or folds it away.
const SLOT: usize = 0;
const KEY: usize = 8;
const ROUNDS: usize = 16;
const FLAGS: usize = 20;

#[derive(Clone, Copy)]
pub(super) enum Flag {
    /// It touches no more memory.
    Muted,
    /// It has failed a check or left a loop early, so the launch's results are not valid.
    Failed,
    /// It has ended in a helper, whose callers return at once.
    Ended,
    /// It has arrived at a cluster barrier, and not yet waited there.
    Arrived,
}

/// How threads leave a loop of an abandoned launch.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Leaving {
    Alone,
    /// A warp's lanes decide together, and wait for their MMAs. Else ptxas would keep descriptors out of uniform registers,
    /// and serialise the MMAs.
    AfterWgmma,
    /// No lane goes without the rest of its warp, since only a whole one can free tensor memory.
    WholeWarps,
}

/// The address of a thread's state, which a kernel hands down to its helpers, and how a function reports.
pub(super) struct State(Value, Routine);

impl State {
    /// `hidden` is the parameter that starts with the slot's address and the kernel's key.
    pub fn create(cx: &Cx, kernel: Op, hidden: Value) -> Self {
        let b = cx.at_start(kernel.body().expect("the kernel has a body"), kernel.loc());
        let state = Self(b.alloca(cx.ty("!llvm.struct<(ptr, i64, i32, array<4 x i8>)>")), Routine::Report);
        let (slot, key) = (b.extract(hidden, &[0], cx.ty("!llvm.ptr")), b.extract(hidden, &[1], cx.ty("i64")));
        for (field, value) in [(SLOT, slot), (KEY, key), (ROUNDS, b.i32(0))] {
            b.store(value, b.offset(state.0, field));
        }
        for flag in [Flag::Muted, Flag::Failed, Flag::Ended, Flag::Arrived] {
            state.set(b, flag, false);
        }
        state
    }

    pub fn received(helper: Op, address: Value) -> Self {
        let hints = helper.attr("passthrough").and_then(Attr::elements).unwrap_or_default();
        let is_called =
            helper.has_attr("no_inline") || hints.into_iter().filter_map(Attr::string).any(|it| it == "noinline");
        Self(address, if is_called { Routine::CalledReport } else { Routine::Report })
    }

    pub fn address(&self) -> Value {
        self.0
    }

    fn read(&self, b: Builder<'_>, field: usize, ty: &str) -> Value {
        b.load(b.offset(self.0, field), b.cx.ty(ty))
    }

    pub fn lacks(&self, b: Builder<'_>, flag: Flag) -> Value {
        b.compare("eq", self.read(b, FLAGS + flag as usize, "i8"), b.int("i8", 0))
    }

    pub fn set(&self, b: Builder<'_>, flag: Flag, value: bool) {
        self.set_to(b, flag, b.int("i1", value.into()));
    }

    pub fn set_to(&self, b: Builder<'_>, flag: Flag, value: Value) {
        b.store(b.resize(value, b.cx.ty("i8"), "llvm.zext"), b.offset(self.0, FLAGS + flag as usize));
    }

    /// `details` are the site and the values.
    fn report(&self, routines: &mut Routines<'_>, b: Builder<'_>, details: &[Value]) -> Result<()> {
        let slot = [self.read(b, SLOT, "!llvm.ptr"), self.read(b, KEY, "i64")];
        routines.call(b, self.1, &[&slot, details].concat())?;
        self.set(b, Flag::Failed, true);
        Ok(())
    }

    /// A block that reports the details that it is given, and goes to `end`.
    pub fn reporting_exit(&self, routines: &mut Routines<'_>, function: Op, end: Block) -> Result<Block> {
        let cx = routines.cx;
        let types = [vec![cx.ty("i32")], vec![cx.ty("i64"); MAX_VALUES]].concat();
        let block = function.regions()[0].append_block(&types, function.loc());
        let b = cx.at_end(block, function.loc());
        self.report(routines, b, &block.arguments())?;
        b.jump(end, &[]);
        Ok(block)
    }

    /// On failure the thread goes to `exit` if there is one, and else goes on.
    pub fn lower_assert(
        &self,
        routines: &mut Routines<'_>,
        op: Op,
        site: i64,
        exit: Option<Block>,
        is_polled: bool,
    ) -> Result<()> {
        let (b, rest) = (routines.cx.before(op), Block::split_after(op));
        let mut details = vec![b.i32(site + 1)];
        details.extend((1..=MAX_VALUES).map(|at| op.operands().get(at).copied().unwrap_or_else(|| b.int("i64", 0))));
        if let Some(exit) = exit {
            b.branch(op.operand(0), (rest, &[]), (exit, &details));
        } else {
            let failed = op.block().add_successor_block(&[], op.loc());
            b.branch(op.operand(0), (rest, &[]), (failed, &[]));
            let b = b.cx.at_end(failed, op.loc());
            self.report(routines, b, &details)?;
            if !op.has_attr(HARMLESS) {
                self.set(b, Flag::Muted, true);
                if is_polled {
                    routines.call(b, Routine::Abandon, &[])?;
                }
            }
            b.jump(rest, &[]);
        }
        op.erase();
        Ok(())
    }

    /// A poll that is marked `muted` asks only whether the thread is.
    pub fn lower_poll(&self, routines: &mut Routines<'_>, op: Op, end: Block, leaving: Leaving) -> Result<()> {
        let cx = routines.cx;
        let agreed = |b: Builder<'_>, holds: Value| match leaving {
            Leaving::Alone => holds,
            Leaving::AfterWgmma => b.in_all(b.intrinsic("llvm.nvvm.activemask", &[], cx.ty("i32")), holds),
            Leaving::WholeWarps => b.in_all(b.i32(-1), holds),
        };
        let (b, rest) = (cx.before(op), Block::split_after(op));
        if op.has_attr("muted") {
            b.branch(agreed(b, self.lacks(b, Flag::Muted)), (rest, &[]), (end, &[]));
            op.erase();
            return Ok(());
        }
        let [leave, look] = [(); 2].map(|()| op.block().add_successor_block(&[], op.loc()));
        let step = [("now", POLL_PERIOD), ("slow", SLOW_ROUND)]
            .into_iter()
            .find(|(name, _)| op.has_attr(name))
            .map_or(1, |(_, step)| step);
        let rounds = b.binary("llvm.add", self.read(b, ROUNDS, "i32"), b.i32(step));
        b.store(rounds, b.offset(self.0, ROUNDS));
        b.branch(agreed(b, b.compare("ult", rounds, b.i32(POLL_PERIOD))), (rest, &[]), (look, &[]));

        let b = cx.at_end(look, op.loc());
        b.store(b.i32(0), b.offset(self.0, ROUNDS));
        let goes_on = routines.call(b, Routine::GoesOn, &[])?.result(0);
        b.branch(agreed(b, b.binary("llvm.and", goes_on, self.lacks(b, Flag::Muted))), (rest, &[]), (leave, &[]));

        let b = cx.at_end(leave, op.loc());
        (leaving == Leaving::AfterWgmma)
            .then(|| b.op("nvvm.wgmma.wait.group.sync.aligned").attr_text("group", "0 : i64").build());
        self.set(b, Flag::Failed, true);
        b.jump(end, &[]);
        op.erase();
        Ok(())
    }
}

impl Builder<'_> {
    /// Whether it holds in all the lanes of this mask.
    pub(crate) fn in_all(self, lanes: Value, holds: Value) -> Value {
        let vote = self.op("nvvm.vote.sync").operands(&[lanes, holds]);
        vote.attr_text("kind", "#nvvm<vote_sync_kind all>").value(holds.ty())
    }
}
