//! The device functions that checks call, written as MLIR. Each is added to a module when it is first needed.

use std::collections::HashMap;
use std::fmt::Write;
use std::mem::offset_of;

use mosaic_abi::fault::{FaultRecord, MAX_VALUES};

use super::MOST_SLOW_ROUNDS;
use crate::Result;
use crate::dialect::POLL;
use crate::ir::{Builder, Cx, Op, Value};

#[derive(Clone, Copy, Debug)]
pub(super) enum Routine {
    /// Claims the fault slot and fills it in.
    Report,
    /// The same, never inlined. A kernel that has calls anyway loses nothing by it, and has far less code.
    CalledReport,
    /// Says that this launch's loops are to end.
    Abandon,
    /// The same, and again once the launch's first thread has surely been through `Resume`.
    AbandonFirmly,
    /// Withdraws that, for a graph's next replay, whose launch has the same number.
    Resume,
    /// Whether the launch has not been abandoned.
    GoesOn,
    /// Zeroes the block's counters, for `CountOut` and `CountedBarrier`.
    ClearCounters,
    /// Counts a thread's end, and whether it is sound. It gives false to the last of a block in which one was not.
    CountOut,
    /// Takes part in more cluster barriers than any other thread has left, and so outlasts them all.
    Keep,
    /// `barrier.sync` or `barrier.arrive` with a count.
    CountedBarrier,
    /// Gives true if another thread of the launch will spoil the outputs after this call. Otherwise this thread must.
    OfferSpoiling,
    /// Waits for the stores of the threads that worked with a failed one.
    BeginSpoiling,
    /// Gives true unless another thread has failed since the begin.
    EndSpoiling,
    /// Sets all bits of a tensor's elements, which makes NaN of every float. `space` is its address space.
    Spoil { rank: usize, bits: i64, space: i64 },
}

/// How many abandoned launches of one module can run at once.
pub(super) const LAUNCHES: usize = 256;
/// What keeps the low half of a launch's id from being zero.
pub(super) const MARK: i64 = 1 << 31;
/// Far longer than it takes all of a launch's first blocks to start, in nanoseconds.
pub(super) const HEAD_START: i64 = 50_000;
/// The counters of the hardware's 16 barriers come first, and then that of the threads that have ended.
const BARRIERS: usize = 16;
pub(super) const COUNTER_BYTES: usize = 4 * (BARRIERS + 1);

/// `%id` is the launch's number, shifted to leave two bits free, and never zero.
fn launch_id() -> String {
    format!(
        "%number = nvvm.read.ptx.sreg.gridid : i32
         %wide = llvm.zext %number : i32 to i64
         %two = llvm.mlir.constant(2 : i64) : i64
         %top = llvm.mlir.constant({MARK} : i64) : i64
         %shifted = llvm.shl %wide, %two : i64
         %id = llvm.or %shifted, %top : i64
         %none = llvm.mlir.constant(0 : i64) : i64"
    )
}

/// `%entry` is where the launch's `%id` stands once it is abandoned.
fn table_entry() -> String {
    format!(
        "{}
         %launches = llvm.mlir.constant({LAUNCHES} : i64) : i64
         %place = llvm.urem %wide, %launches : i64
         %table = llvm.mlir.addressof @__mosaic_abandoned : !llvm.ptr<1>
         %entry = llvm.getelementptr %table[%place] : (!llvm.ptr<1>, i64) -> !llvm.ptr<1>, i64
         %pause = llvm.mlir.constant({HEAD_START} : i32) : i32",
        launch_id()
    )
}

/// The lock is zero, or `%held` by a launch, which sets it to `%again` to ask for another pass.
fn spoiling_lock() -> String {
    format!(
        "{}
         %lock = llvm.mlir.addressof @__mosaic_spoiler : !llvm.ptr<1>
         %one = llvm.mlir.constant(1 : i64) : i64
         %held = llvm.or %id, %one : i64
         %again = llvm.or %held, %two : i64
         %true = llvm.mlir.constant(true) : i1",
        launch_id()
    )
}

/// `%{name}` says whether these special registers are zero along all three axes.
fn all_zero(name: &str, registers: &[&str]) -> String {
    let mut text = format!("%{name}0 = llvm.mlir.constant(0 : i32) : i32\n");
    let reads = registers.iter().flat_map(|register| ["x", "y", "z"].map(|axis| format!("{register}.{axis}")));
    for (at, read) in reads.enumerate() {
        let _ = writeln!(
            text,
            "%{name}_{at} = nvvm.read.ptx.sreg.{read} : i32\n%{name}{} = llvm.or %{name}{at}, %{name}_{at} : i32",
            at + 1
        );
    }
    text + &format!("%{name} = llvm.icmp \"eq\" %{name}{}, %{name}0 : i32", 3 * registers.len())
}

const RELAXED: &str = "syncscope(\"device\") monotonic monotonic : !llvm.ptr<1>, i64";
const ROLLED: &str = "{loop_annotation = #llvm.loop_annotation<unroll = <disable = true>>}";
const COUNTERS: &str = "%counters = llvm.mlir.addressof @__mosaic_counters : !llvm.ptr<3>";

impl Routine {
    pub fn symbol(self) -> String {
        let words: String = format!("{self:?}").chars().filter(char::is_ascii_alphanumeric).collect();
        format!("__mosaic_{words}")
    }

    /// Its parameters, whether it gives an `i1`, and its body.
    fn text(self) -> (String, bool, String) {
        let none = String::new;
        match self {
            Self::Report | Self::CalledReport => report(),
            Self::Abandon => (
                none(),
                false,
                format!("{}\nllvm.store volatile %id, %entry : i64, !llvm.ptr<1>\nllvm.return", table_entry()),
            ),
            Self::AbandonFirmly => (
                none(),
                false,
                format!(
                    "{}
                     llvm.store volatile %id, %entry : i64, !llvm.ptr<1>
                     nvvm.nanosleep %pause
                     llvm.store volatile %id, %entry : i64, !llvm.ptr<1>
                     llvm.return",
                    table_entry()
                ),
            ),
            Self::Resume => (
                none(),
                false,
                format!(
                    "{}
                     llvm.cond_br %first weights([1, 2000]), ^withdraw, ^done
                   ^withdraw:
                     {}
                     %swapped = llvm.cmpxchg %entry, %id, %none {RELAXED}
                     llvm.br ^done
                   ^done:
                     llvm.return",
                    all_zero("first", &["tid", "ctaid"]),
                    table_entry()
                ),
            ),
            // What the last replay has left is gone after the pause.
            Self::GoesOn => (
                none(),
                true,
                format!(
                    "{}
                     %seen = llvm.load volatile %entry : !llvm.ptr<1> -> i64
                     %other = llvm.icmp \"ne\" %seen, %id : i64
                     llvm.cond_br %other, ^done(%other : i1), ^confirm
                   ^confirm:
                     nvvm.nanosleep %pause
                     %later = llvm.load volatile %entry : !llvm.ptr<1> -> i64
                     %withdrawn = llvm.icmp \"ne\" %later, %id : i64
                     llvm.br ^done(%withdrawn : i1)
                   ^done(%answer: i1):
                     llvm.return %answer : i1",
                    table_entry()
                ),
            ),
            Self::ClearCounters => (
                none(),
                false,
                format!(
                    "{}
                     llvm.cond_br %first, ^clear, ^done
                   ^clear:
                     {COUNTERS}
                     %zeros = llvm.mlir.zero : !llvm.array<{count} x i32>
                     llvm.store %zeros, %counters {{alignment = 16 : i64}} : !llvm.array<{count} x i32>, !llvm.ptr<3>
                     llvm.br ^done
                   ^done:
                     nvvm.barrier0
                     llvm.return",
                    all_zero("first", &["tid"]),
                    count = BARRIERS + 1
                ),
            ),
            // The low half counts the threads that have ended, and the high half those of them that had failed.
            Self::CountOut => (
                "%sound: i1".into(),
                true,
                format!(
                    "{COUNTERS}
                     %census = llvm.getelementptr %counters[{BARRIERS}] : (!llvm.ptr<3>) -> !llvm.ptr<3>, i32
                     %one = llvm.mlir.constant(1 : i32) : i32
                     %low = llvm.mlir.constant(65535 : i32) : i32
                     %failure = llvm.mlir.constant(65536 : i32) : i32
                     llvm.cond_br %sound weights([2000, 1]), ^count, ^tell
                   ^tell:
                     %told = llvm.atomicrmw add %census, %failure monotonic : !llvm.ptr<3>, i32
                     llvm.br ^count
                   ^count:
                     %before = llvm.atomicrmw add %census, %one monotonic : !llvm.ptr<3>, i32
                     %after = llvm.add %before, %one : i32
                     %ended = llvm.and %after, %low : i32
                     %x = nvvm.read.ptx.sreg.ntid.x : i32
                     %y = nvvm.read.ptx.sreg.ntid.y : i32
                     %z = nvvm.read.ptx.sreg.ntid.z : i32
                     %plane = llvm.mul %x, %y : i32
                     %threads = llvm.mul %plane, %z : i32
                     %early = llvm.icmp \"ne\" %ended, %threads : i32
                     %all_sound = llvm.icmp \"ult\" %after, %failure : i32
                     %may_go = llvm.or %early, %all_sound : i1
                     llvm.return %may_go : i1"
                ),
            ),
            // The second half of the rounds gives the last copies time to land.
            Self::Keep => (
                "%is_outside: i1".into(),
                false,
                format!(
                    "%one = llvm.mlir.constant(1 : i32) : i32
                     %rounds = llvm.mlir.constant({} : i32) : i32
                     llvm.cond_br %is_outside, ^round(%rounds : i32), ^inside
                   ^inside:
                     nvvm.cluster.wait
                     llvm.br ^round(%rounds : i32)
                   ^round(%left: i32):
                     nvvm.cluster.arrive.relaxed
                     nvvm.cluster.wait
                     %next = llvm.sub %left, %one : i32
                     %more = llvm.icmp \"ne\" %left, %one : i32
                     llvm.cond_br %more, ^round(%next : i32), ^done {ROLLED}
                   ^done:
                     llvm.return",
                    2 * MOST_SLOW_ROUNDS
                ),
            ),
            Self::CountedBarrier => counted_barrier(),
            Self::OfferSpoiling => (
                none(),
                true,
                format!(
                    "{}
                     llvm.br ^look
                   ^look:
                     %seen = llvm.load volatile %lock : !llvm.ptr<1> -> i64
                     %is_asked = llvm.icmp \"eq\" %seen, %again : i64
                     llvm.cond_br %is_asked, ^done(%true : i1), ^swap
                   ^swap:
                     %is_held = llvm.icmp \"eq\" %seen, %held : i64
                     %old = llvm.select %is_held, %held, %none : i1, i64
                     %new = llvm.select %is_held, %again, %held : i1, i64
                     %swapped = llvm.cmpxchg %lock, %old, %new {RELAXED}
                     %won = llvm.extractvalue %swapped[1] : !llvm.struct<(i64, i1)>
                     llvm.cond_br %won, ^done(%is_held : i1), ^look
                   ^done(%answer: i1):
                     llvm.return %answer : i1",
                    spoiling_lock()
                ),
            ),
            Self::BeginSpoiling => (
                none(),
                false,
                format!(
                    "{}
                     llvm.store volatile %held, %lock : i64, !llvm.ptr<1>
                     %longest = llvm.mlir.constant(1000000 : i32) : i32
                     nvvm.nanosleep %longest
                     llvm.return",
                    spoiling_lock()
                ),
            ),
            Self::EndSpoiling => (
                none(),
                true,
                format!(
                    "{}
                     %swapped = llvm.cmpxchg %lock, %held, %none {RELAXED}
                     %won = llvm.extractvalue %swapped[1] : !llvm.struct<(i64, i1)>
                     llvm.return %won : i1",
                    spoiling_lock()
                ),
            ),
            Self::Spoil { rank, bits, space } => spoil(rank, bits, space),
        }
    }
}

/// It reads before it swaps, because millions of threads may fail at once, and each atomic on host memory takes a
/// microsecond.
fn report() -> (String, bool, String) {
    let mut stores = String::new();
    let mut store = |value: &str, ty: &str, offset: usize| {
        let _ = writeln!(
            stores,
            "%at{offset} = llvm.getelementptr %slot[{offset}] : (!llvm.ptr) -> !llvm.ptr, i8
             llvm.store volatile %{value}, %at{offset} : {ty}, !llvm.ptr"
        );
    };
    let (mut params, mut reads) = ("%slot: !llvm.ptr, %key: i64, %site: i32".to_owned(), String::new());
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
    let body = format!(
        "%free = llvm.mlir.constant(0 : i64) : i64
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
         llvm.return"
    );
    (params, false, body)
}

/// A counter's low half has the threads that have arrived, and its high half counts the times that all had. As in the
/// hardware, a warp counts for 32 threads, whatever lanes it has left.
fn counted_barrier() -> (String, bool, String) {
    let body = format!(
        "{COUNTERS}
         %all = llvm.mlir.constant(-1 : i32) : i32
         %zero = llvm.mlir.constant(0 : i32) : i32
         %last = llvm.mlir.constant({} : i32) : i32
         %clamp = llvm.mlir.constant(31 : i32) : i32
         %warp = llvm.mlir.constant(32 : i32) : i32
         %low = llvm.mlir.constant(65535 : i32) : i32
         %lap = llvm.mlir.constant(65536 : i32) : i32
         %true = llvm.mlir.constant(true) : i1
         %index = llvm.and %id, %last : i32
         %counter = llvm.getelementptr %counters[%index] : (!llvm.ptr<3>, i32) -> !llvm.ptr<3>, i32
         nvvm.bar.warp.sync %all : i32
         %lanes = nvvm.vote.sync ballot %all, %true -> i32
         %leader = \"llvm.intr.cttz\"(%lanes) <{{is_zero_poison = true}}> : (i32) -> i32
         %lane = nvvm.read.ptx.sreg.laneid : i32
         %leads = llvm.icmp \"eq\" %lane, %leader : i32
         llvm.cond_br %leads, ^arrive, ^share(%zero : i32)
       ^arrive:
         llvm.fence syncscope(\"block\") acq_rel
         %before = llvm.atomicrmw add %counter, %warp monotonic : !llvm.ptr<3>, i32
         %after = llvm.add %before, %warp : i32
         %arrived = llvm.and %after, %low : i32
         %is_full = llvm.icmp \"eq\" %arrived, %count : i32
         llvm.cond_br %is_full, ^open, ^share(%before : i32)
       ^open:
         %step = llvm.sub %lap, %count : i32
         %opened = llvm.atomicrmw add %counter, %step monotonic : !llvm.ptr<3>, i32
         llvm.br ^share(%before : i32)
       ^share(%own: i32):
         %ticket = nvvm.shfl.sync idx %all, %own, %leader, %clamp : i32 -> i32
         llvm.cond_br %waits, ^wait, ^done
       ^wait:
         \"{POLL}\"() : () -> ()
         %now = llvm.load volatile %counter : !llvm.ptr<3> -> i32
         %changed = llvm.xor %now, %ticket : i32
         %is_open = llvm.icmp \"uge\" %changed, %lap : i32
         llvm.cond_br %is_open, ^leave, ^wait
       ^leave:
         llvm.fence syncscope(\"block\") acq_rel
         nvvm.bar.warp.sync %all : i32
         llvm.br ^done
       ^done:
         llvm.return",
        BARRIERS - 1
    );
    ("%id: i32, %count: i32, %waits: i1".into(), false, body)
}

/// It takes a memref's fields, from its data pointer on.
fn spoil(rank: usize, bits: i64, space: i64) -> (String, bool, String) {
    let (pointer, element) = (format!("!llvm.ptr<{space}>"), format!("i{}", bits.max(8)));
    let fields =
        ["size", "stride"].into_iter().flat_map(|field| (0..rank).map(move |axis| format!(", %{field}{axis}: i64")));
    let step = |to: &str, from: &str, by: &str| {
        format!("%{to} = llvm.getelementptr %{from}[%{by}] : ({pointer}, i64) -> {pointer}, {element}")
    };
    // Each axis wraps a loop round the text, which works on the address `%at{axis + 1}`. A `bool` becomes true.
    let store = format!("llvm.store volatile %ones, %at{rank} : {element}, {pointer}");
    let nest = (0..rank).rev().fold(store, |inner, axis| {
        let (own, next) = (format!("at{}", axis + 1), format!("next{axis}"));
        format!(
            "llvm.br ^head{axis}(%size{axis}, %at{axis} : i64, {pointer})
           ^head{axis}(%left{axis}: i64, %{own}: {pointer}):
             %more{axis} = llvm.icmp \"sgt\" %left{axis}, %zero : i64
             llvm.cond_br %more{axis}, ^body{axis}, ^after{axis}
           ^body{axis}:
             {inner}
             {}
             %fewer{axis} = llvm.sub %left{axis}, %one : i64
             llvm.br ^head{axis}(%fewer{axis}, %{next} : i64, {pointer}) {ROLLED}
           ^after{axis}:",
            step(&next, &own, &format!("stride{axis}"))
        )
    });
    let body = format!(
        "%zero = llvm.mlir.constant(0 : i64) : i64
         %one = llvm.mlir.constant(1 : i64) : i64
         %ones = llvm.mlir.constant({} : {element}) : {element}
         {}
         {nest}
         llvm.return",
        if bits == 1 { 1 } else { -1 },
        step("at0", "data", "offset")
    );
    (format!("%data: {pointer}, %offset: i64{}", fields.collect::<String>()), false, body)
}

/// The routines and the variables that one module has been given.
pub(super) struct Routines<'c> {
    pub cx: &'c Cx,
    module: Op,
    symbols: HashMap<String, Op>,
}

impl<'c> Routines<'c> {
    pub fn new(cx: &'c Cx, module: Op) -> Self {
        Self { cx, module, symbols: HashMap::new() }
    }

    pub fn defined(&self, routine: Routine) -> Option<Op> {
        self.symbols.get(&routine.symbol()).copied()
    }

    pub fn call(&mut self, b: Builder<'_>, routine: Routine, operands: &[Value]) -> Result<Op> {
        let function = self.defined(routine).map_or_else(|| self.define(routine), Ok)?;
        Ok(b.call(Some(&routine.symbol()), operands, function.llvm_result()))
    }

    /// The address of the table of abandoned launches.
    pub fn table(&mut self, b: Builder<'_>) -> Result<Value> {
        self.defined(Routine::Abandon).map_or_else(|| self.define(Routine::Abandon), Ok)?;
        Ok(b.to_word(b.address_of("__mosaic_abandoned", b.cx.ty("!llvm.ptr<1>"))))
    }

    fn define(&mut self, routine: Routine) -> Result<Op> {
        let (symbol, (params, answers, body)) = (routine.symbol(), routine.text());
        let zeroed = |name: &str, ty: String| {
            format!("@{name}(#llvm.zero) {{addr_space = 1 : i32, alignment = 8 : i64}} : {ty}")
        };
        let variables = [
            zeroed("__mosaic_abandoned", format!("!llvm.array<{LAUNCHES} x i64>")),
            zeroed("__mosaic_spoiler", "i64".into()),
            format!(
                "@__mosaic_counters() {{addr_space = 3 : i32, alignment = 16 : i64}} : !llvm.array<{} x i32>",
                BARRIERS + 1
            ),
        ];
        let is_used = |variable: &&String| variable.split('(').next().is_some_and(|name| body.contains(name));
        let variables: String =
            variables.iter().filter(is_used).map(|it| format!("llvm.mlir.global internal {it}\n")).collect();
        let text = format!(
            "module {{ {variables} llvm.func internal @{symbol}({params}){} attributes {{{}}} {{\n{body}\n}} }}",
            if answers { " -> i1" } else { "" },
            if matches!(routine, Routine::CalledReport) { "no_inline" } else { "always_inline" }
        );
        for parsed in self.cx.parse("routine", text.as_bytes())?.children() {
            self.symbols.entry(parsed.symbol()).or_insert_with(|| {
                let copy = parsed.duplicate();
                copy.walk().into_iter().chain([copy]).for_each(|op| op.set_loc(self.module.loc()));
                self.module.body().into_iter().for_each(|body| body.insert(copy, None));
                copy
            });
        }
        Ok(self.symbols[&symbol])
    }
}
