//! What a thread keeps for its checks, and the code that reads and writes the fault slot.

use std::fmt::Write;
use std::mem::offset_of;

use mosaic_abi::fault::{FaultRecord, MAX_VALUES};

use crate::Result;
use crate::ir::{Block, Builder, Cx, Op, Value};

const REPORT: &str = "__mosaic_report";

/// A loop looks at the slot once in this many rounds, since that is a trip to host memory.
const POLL_PERIOD: i64 = 1 << 16;
/// How many rounds one try at an mbarrier counts for. The hardware sleeps in each.
const SLOW_ROUND: i64 = 1 << 6;

/// The offsets of the fields. Once the helpers are inlined, LLVM keeps each in a register or folds it away.
const SLOT: usize = 0;
const KEY: usize = 8;
const ROUNDS: usize = 16;
const FAILED: usize = 20;

/// The address of a thread's state, which a kernel hands down to its helpers.
pub(super) struct State(Value);

impl State {
    /// `hidden` is the parameter that holds the slot's address and the kernel's key.
    pub fn create(cx: &Cx, kernel: Op, hidden: Value) -> Self {
        let b = cx.at_start(kernel.body().expect("the kernel has a body"), kernel.loc());
        let state = Self(b.alloca(cx.ty("!llvm.array<3 x i64>")));
        let (slot, key) = (b.extract(hidden, &[0], cx.ty("!llvm.ptr")), b.extract(hidden, &[1], cx.ty("i64")));
        for (field, value) in [(SLOT, slot), (KEY, key), (ROUNDS, b.i32(0)), (FAILED, b.int("i1", 0))] {
            b.store(value, b.offset(state.0, field));
        }
        state
    }

    pub fn received(address: Value) -> Self {
        Self(address)
    }

    pub fn address(&self) -> Value {
        self.0
    }

    fn read(&self, b: Builder<'_>, field: usize, ty: &str) -> Value {
        b.load(b.offset(self.0, field), b.cx.ty(ty))
    }

    pub fn has_failed(&self, b: Builder<'_>) -> Value {
        self.read(b, FAILED, "i1")
    }

    /// `details` are the site and the values.
    fn report(&self, b: Builder<'_>, details: &[Value]) {
        b.call(Some(REPORT), &[&[self.read(b, SLOT, "!llvm.ptr"), self.read(b, KEY, "i64")], details].concat(), None);
    }

    /// A block that reports the details that it is given, and returns.
    pub fn reporting_exit(&self, cx: &Cx, kernel: Op) -> Block {
        let types = [vec![cx.ty("i32")], vec![cx.ty("i64"); MAX_VALUES]].concat();
        let block = kernel.regions()[0].append_block(&types, kernel.loc());
        let b = cx.at_end(block, kernel.loc());
        self.report(b, &block.arguments());
        b.ret(&[]);
        block
    }

    /// On failure the thread goes to `exit` if there is one, and else is marked and goes on.
    pub fn lower_assert(&self, cx: &Cx, op: Op, site: i64, exit: Option<Block>) {
        let (b, rest) = (cx.before(op), Block::split_after(op));
        let mut details = vec![b.i32(site + 1)];
        details.extend((1..=MAX_VALUES).map(|at| op.operands().get(at).copied().unwrap_or_else(|| b.int("i64", 0))));
        if let Some(exit) = exit {
            b.branch(op.operand(0), (rest, &[]), (exit, &details));
        } else {
            let failed = op.block().add_successor_block(&[], op.loc());
            b.branch(op.operand(0), (rest, &[]), (failed, &[]));
            let b = cx.at_end(failed, op.loc());
            self.report(b, &details);
            b.store(b.int("i1", 1), b.offset(self.0, FAILED));
            b.jump(rest, &[]);
        }
        op.erase();
    }

    pub fn lower_poll(&self, cx: &Cx, op: Op) {
        let (b, rest) = (cx.before(op), Block::split_after(op));
        let [leave, look] = [(); 2].map(|()| op.block().add_successor_block(&[], op.loc()));
        let step = [("now", POLL_PERIOD), ("slow", SLOW_ROUND)]
            .into_iter()
            .find(|(name, _)| op.has_attr(name))
            .map_or(1, |(_, step)| step);
        let rounds = b.binary("llvm.add", self.read(b, ROUNDS, "i32"), b.i32(step));
        b.store(rounds, b.offset(self.0, ROUNDS));
        b.branch(b.compare("ult", rounds, b.i32(POLL_PERIOD)), (rest, &[]), (look, &[]));

        let b = cx.at_end(look, op.loc());
        b.store(b.i32(0), b.offset(self.0, ROUNDS));
        let claim = b.op("llvm.load").operands(&[self.read(b, SLOT, "!llvm.ptr")]).attr_text("volatile_", "unit");
        b.branch(b.compare("eq", claim.value(cx.ty("i64")), b.int("i64", 0)), (rest, &[]), (leave, &[]));

        let b = cx.at_end(leave, op.loc());
        b.op("nvvm.exit").build();
        b.op("llvm.unreachable").build();
        op.erase();
    }
}

/// Defines the function that claims the slot and fills it in. It reads before it swaps, because millions of threads may
/// fail at once, and each atomic on host memory takes a microsecond.
pub(super) fn define_report(cx: &Cx, module: Op) -> Result<()> {
    let mut stores = String::new();
    let mut store = |value: &str, ty: &str, offset: usize| {
        let _ = writeln!(
            stores,
            "%at{offset} = llvm.getelementptr %slot[{offset}] : (!llvm.ptr) -> !llvm.ptr, i8
             llvm.store volatile %{value}, %at{offset} : {ty}, !llvm.ptr"
        );
    };
    let (mut params, mut reads) = (String::new(), String::new());
    for index in 0..MAX_VALUES {
        let _ = write!(params, ", %value{index}: i64");
        store(&format!("value{index}"), "i64", offset_of!(FaultRecord, values) + 8 * index);
    }
    for (register, field) in [("ctaid", offset_of!(FaultRecord, block)), ("tid", offset_of!(FaultRecord, thread))] {
        for (index, axis) in ["x", "y", "z"].into_iter().enumerate() {
            let _ = writeln!(reads, "%{register}{axis} = nvvm.read.ptx.sreg.{register}.{axis} : i32");
            store(&format!("{register}{axis}"), "i32", field + 4 * index);
        }
    }
    let site = offset_of!(FaultRecord, site);
    let text = format!(
        "llvm.func internal @{REPORT}(%slot: !llvm.ptr, %key: i64, %site: i32{params}) attributes {{always_inline}} {{
           %free = llvm.mlir.constant(0 : i64) : i64
           %seen = llvm.load volatile %slot : !llvm.ptr -> i64
           %is_free = llvm.icmp \"eq\" %seen, %free : i64
           llvm.cond_br %is_free, ^claim, ^done
         ^claim:
           %swapped = llvm.cmpxchg %slot, %free, %key monotonic monotonic : !llvm.ptr, i64
           %won = llvm.extractvalue %swapped[1] : !llvm.struct<(i64, i1)>
           llvm.cond_br %won, ^fill, ^done
         ^fill:
           {reads}{stores}
           nvvm.memory.barrier #nvvm.mem_scope<sys>
           %last = llvm.getelementptr %slot[{site}] : (!llvm.ptr) -> !llvm.ptr, i8
           llvm.store volatile %site, %last : i32, !llvm.ptr
           llvm.br ^done
         ^done:
           llvm.return
         }}"
    );
    let function = cx.parse("report", text.as_bytes())?.duplicate();
    function.walk().into_iter().chain([function]).for_each(|op| op.set_loc(module.loc()));
    module.body().into_iter().for_each(|body| body.insert(function, None));
    Ok(())
}
