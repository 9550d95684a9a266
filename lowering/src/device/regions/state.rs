//! What a thread keeps for its regions, and the code that writes them to the buffer.
//!
//! A begin only reads the clock. A store for each pass costs a loop of tensor-core products about 5%, and holding
//! passes in registers about 1%. So where all lanes of a warp pass through every region together, lane `n % 32` holds
//! pass `n`, and the warp stores 32 at once. Elsewhere its first lane stores each pass as it ends.

use std::mem::offset_of;

use mosaic_abi::regions::{Header, Pass};

use crate::ir::{Block, Builder, Cx, Op, Value, append_params};

/// The offsets of the fields. Flags are `i32`s, as LLVM would keep an `i1` in local memory.
const PART: usize = 0;
const STAMP: usize = 8;
const PASSES: usize = 16;
const CAPACITY: usize = 20;
/// Whether this thread records for its warp, and for its warpgroup.
const RECORDS: [usize; 2] = [24, 28];
const LANE: usize = 32;
/// The begin, the end and the region of the pass that this lane holds.
const HELD: [usize; 3] = [36, 40, 44];

/// The offsets of whether a region is open, and of when it began.
fn fields_of(region: usize) -> [usize; 2] {
    [48 + 8 * region, 52 + 8 * region]
}

const GLOBAL: &str = "!llvm.ptr<1>";

/// A region's number, and whether it is per warpgroup.
pub(super) type Region = (usize, bool);

/// A thread's state, whose address a kernel hands down to its helpers. LLVM keeps the fields in registers.
pub(super) struct State {
    pub address: Value,
    /// Whether the lanes share the work.
    pub is_spread: bool,
}

fn cycles(b: Builder<'_>) -> Value {
    b.value("nvvm.read.ptx.sreg.clock64", &[], b.cx.ty("i64"))
}

fn nanoseconds(b: Builder<'_>) -> Value {
    b.value("nvvm.read.ptx.sreg.globaltimer", &[], b.cx.ty("i64"))
}

fn to_i32(b: Builder<'_>, value: Value) -> Value {
    b.resize(value, b.cx.ty("i32"), "llvm.zext")
}

fn register(b: Builder<'_>, name: &str) -> Value {
    b.to_word(b.value(&format!("nvvm.read.ptx.sreg.{name}"), &[], b.cx.ty("i32")))
}

/// The linear index that the registers `index` give, and how many the registers `size` allow.
fn flatten(b: Builder<'_>, index: &str, size: &str) -> (Value, Value) {
    ["z", "y", "x"].into_iter().fold((b.int("i64", 0), b.int("i64", 1)), |(linear, count), axis| {
        let [index, size] = [index, size].map(|name| register(b, &format!("{name}.{axis}")));
        (b.binary("llvm.add", b.binary("llvm.mul", linear, size), index), b.binary("llvm.mul", count, size))
    })
}

fn all(b: Builder<'_>, conditions: &[Value]) -> Value {
    conditions[1..].iter().fold(conditions[0], |all, &next| b.binary("llvm.and", all, next))
}

/// Puts what `body` builds in front of `op`, for the threads in which `condition` holds. The assembler predicates so
/// short a body, and adds no branch.
fn only_if(cx: &Cx, op: Op, condition: Value, body: impl FnOnce(Builder<'_>)) {
    let anchor = cx.before(op).zero(cx.ty("i1")).definer().expect("an op made this value");
    let (start, rest) = (op.block(), Block::split_after(anchor));
    let then = start.add_successor_block(&[], op.loc());
    anchor.erase();
    let b = cx.at_end(start, op.loc());
    b.op("llvm.cond_br").operand_groups(&[&[condition], &[], &[]]).successors(&[then, rest]).build();
    let b = cx.at_end(then, op.loc());
    body(b);
    b.jump(rest, &[]);
}

impl State {
    /// `first` is the kernel's first op after its variables.
    pub fn create(cx: &Cx, kernel: Op, first: Op, regions: usize, is_spread: bool) -> Self {
        let word = cx.ty("i64");
        let params = append_params(cx, kernel, &[cx.ty(GLOBAL), word, word, word], kernel.llvm_result());
        let [buffer, blocks, capacity, stamp] = std::array::from_fn(|at| params[at]);
        let b = cx.before(first);
        let address = b.alloca(cx.ty(&format!("!llvm.array<{} x i64>", fields_of(regions)[0] / 8)));
        let state = Self { address, is_spread };

        let ((thread, threads), (block, _)) = (flatten(b, "tid", "ntid"), flatten(b, "ctaid", "nctaid"));
        let warp = b.binary("llvm.add", b.binary("llvm.mul", block, b.div(b.add(threads, 31), 32)), b.div(thread, 32));
        let bytes = b.add(b.mul(capacity, size_of::<Pass>()), size_of::<Header>());
        state.write(b, PART, b.advance(buffer, b.binary("llvm.mul", warp, bytes)));
        state.write(b, STAMP, stamp);
        state.write(b, CAPACITY, to_i32(b, capacity));
        state.write(b, LANE, to_i32(b, b.rem(thread, 32)));
        for (field, size) in RECORDS.into_iter().zip([32, 128]) {
            let leads = b.compare("ult", b.rem(thread, size), b.int("i64", if is_spread { 32 } else { 1 }));
            state.write(b, field, to_i32(b, all(b, &[b.compare("ult", block, blocks), leads])));
        }
        let zeroed = [PASSES].into_iter().chain((HELD[0]..fields_of(regions)[0]).step_by(4));
        zeroed.for_each(|field| state.write(b, field, b.int("i32", 0)));

        let start =
            [(offset_of!(Header, start_nanoseconds), nanoseconds(b)), (offset_of!(Header, start_cycles), cycles(b))];
        state.write_header(cx, first, &start);
        state
    }

    fn read(&self, b: Builder<'_>, field: usize) -> Value {
        b.load(b.offset(self.address, field), b.cx.ty("i32"))
    }

    fn write(&self, b: Builder<'_>, field: usize, value: Value) {
        b.store(value, b.offset(self.address, field));
    }

    fn is_set(&self, b: Builder<'_>, field: usize) -> Value {
        b.compare("ne", self.read(b, field), b.int("i32", 0))
    }

    fn part(&self, b: Builder<'_>) -> Value {
        b.load(b.offset(self.address, PART), b.cx.ty(GLOBAL))
    }

    fn write_header(&self, cx: &Cx, before: Op, fields: &[(usize, Value)]) {
        let b = cx.before(before);
        let is_first = b.compare("eq", self.read(b, LANE), b.int("i32", 0));
        only_if(cx, before, all(b, &[self.is_set(b, RECORDS[0]), is_first]), |b| {
            fields.iter().for_each(|&(offset, value)| b.store_aligned(value, b.offset(self.part(b), offset), 8));
        });
    }

    /// Stores a pass as number `index`, where `condition` holds and there is room.
    fn write_pass(&self, cx: &Cx, before: Op, condition: Value, index: Value, pass: [Value; 3]) {
        let b = cx.before(before);
        only_if(cx, before, all(b, &[condition, b.compare("ult", index, self.read(b, CAPACITY))]), |b| {
            let empty = b.value("llvm.mlir.poison", &[], cx.ty("vector<4xi32>"));
            let vector = pass.into_iter().zip(0..).fold(empty, |vector, (word, at)| b.with_lane(vector, at, word));
            let offset = b.add(b.mul(b.to_word(index), size_of::<Pass>()), size_of::<Header>());
            b.store_aligned(
                b.with_lane(vector, 3, b.int("i32", 0)),
                b.advance(self.part(b), offset),
                size_of::<Pass>(),
            );
        });
    }

    /// The number of the pass that this lane holds, among the 32 that `passes` is one of.
    fn held_index(&self, b: Builder<'_>, passes: Value) -> Value {
        b.binary("llvm.or", b.binary("llvm.and", passes, b.int("i32", !31)), self.read(b, LANE))
    }

    pub fn begin(&self, cx: &Cx, before: Op, (region, _): Region) {
        let (b, [is_open, began]) = (cx.before(before), fields_of(region));
        self.write(b, began, to_i32(b, cycles(b)));
        self.write(b, is_open, b.int("i32", 1));
    }

    /// It does nothing in a thread where the region is not open, which LLVM can nearly always tell.
    pub fn end(&self, cx: &Cx, before: Op, (region, per_warpgroup): Region) {
        let (b, [is_open, began]) = (cx.before(before), fields_of(region));
        let pass = [self.read(b, began), to_i32(b, cycles(b)), b.int("i32", region as i64)];
        let (was_open, passes) = (self.is_set(b, is_open), self.read(b, PASSES));
        let counts = all(b, &[was_open, self.is_set(b, RECORDS[usize::from(per_warpgroup)])]);
        self.write(b, is_open, b.int("i32", 0));
        self.write(b, PASSES, b.binary("llvm.add", passes, to_i32(b, counts)));
        if !self.is_spread {
            return self.write_pass(cx, before, counts, passes, pass);
        }
        // A pass that does not count is overwritten by the next that does, before anything stores it.
        let is_turn_of = |lane| b.compare("eq", b.rem(passes, 32), lane);
        let is_own = all(b, &[was_open, is_turn_of(self.read(b, LANE))]);
        let held = [0, 1, 2].map(|at| b.select(is_own, pass[at], self.read(b, HELD[at])));
        HELD.into_iter().zip(held).for_each(|(field, value)| self.write(b, field, value));
        self.write_pass(cx, before, all(b, &[counts, is_turn_of(b.int("i32", 31))]), self.held_index(b, passes), held);
    }

    /// Ends what is still open, stores what the lanes hold, and stamps the header.
    pub fn finish(&self, cx: &Cx, exit: Op, regions: impl Iterator<Item = Region>) {
        regions.for_each(|region| self.end(cx, exit, region));
        let b = cx.before(exit);
        let (time, now) = (nanoseconds(b), cycles(b));
        let passes = self.read(b, PASSES);
        let fields = [
            (offset_of!(Header, end_nanoseconds), time),
            (offset_of!(Header, end_cycles), now),
            (offset_of!(Header, multiprocessor), register(b, "smid")),
            (offset_of!(Header, passes), b.to_word(passes)),
            (offset_of!(Header, stamp), b.load(b.offset(self.address, STAMP), cx.ty("i64"))),
        ];
        if self.is_spread {
            let index = self.held_index(b, passes);
            self.write_pass(cx, exit, b.compare("ult", index, passes), index, HELD.map(|field| self.read(b, field)));
        }
        self.write_header(cx, exit, &fields);
    }
}
