//! Emits checked calls within one host function.

use std::collections::{BTreeSet, HashMap};

use mosaic_abi::Status;
use mosaic_abi::fault::MAX_VALUES;
use mosaic_abi::rt::Function;

use crate::Result;
use crate::ir::{Block, Builder, Cx, Op, Type, Value, append_params, quoted};
use crate::unit::Unit;

/// A place where the function returns early unless `passed` holds.
struct Exit {
    /// The op after which it branches.
    after: Op,
    passed: Value,
    status: Value,
    /// `None` when the failure comes from another host function, which has reported it.
    site: Option<i64>,
    values: Vec<Value>,
}

pub(super) struct Emitter<'a, 'c> {
    pub unit: &'a mut Unit<'c>,
    pub cx: &'c Cx,
    /// The runtime's context.
    pub context: Value,
    /// Where the function's own result goes, if it has one.
    pub result: Option<Value>,
    function: Op,
    used: &'a mut BTreeSet<Function>,
    /// The global that holds each string.
    texts: &'a mut HashMap<String, String>,
    exits: Vec<Exit>,
}

impl<'a, 'c> Emitter<'a, 'c> {
    /// Gives `function` its new signature: its own parameters, the context, then the result's address if it had one.
    pub fn new(
        unit: &'a mut Unit<'c>,
        function: Op,
        used: &'a mut BTreeSet<Function>,
        texts: &'a mut HashMap<String, String>,
    ) -> Result<Self> {
        let cx = unit.cx;
        if function.function_type().is_some_and(|ty| ty.to_string().ends_with("...)>")) {
            return Err(function.unsupported("a host function cannot be defined with variadic parameters"));
        }
        let extra = vec![cx.ty("!llvm.ptr"); 1 + usize::from(function.llvm_result().is_some())];
        let added = append_params(cx, function, &extra, Some(cx.ty("i32")));
        Ok(Self {
            unit,
            cx,
            context: added[0],
            result: added.get(1).copied(),
            function,
            used,
            texts,
            exits: Vec::new(),
        })
    }

    /// Stack space that is set aside once, however often a loop passes the op that needs it.
    pub fn slot(&self, ty: Type) -> Value {
        let entry = self.function.body().expect("the function has a body");
        self.cx.at_start(entry, self.function.loc()).alloca(ty)
    }

    /// A slot of `count` 64-bit words.
    pub fn words_slot(&self, count: usize) -> Value {
        self.slot(self.cx.ty(&format!("!llvm.array<{count} x i64>")))
    }

    /// The address of a copy of `value`.
    pub fn spill(&self, b: Builder<'_>, value: Value) -> Value {
        let slot = self.slot(value.ty());
        b.store(value, slot);
        slot
    }

    /// The address of a copy of `values`, one in each word.
    pub fn spill_words(&self, b: Builder<'_>, values: &[Value]) -> Value {
        let slot = self.words_slot(values.len());
        b.store_words(values, slot);
        slot
    }

    /// The address of a constant string that ends in a zero byte.
    pub fn text(&mut self, b: Builder<'_>, text: &str) -> Value {
        let (cx, count) = (self.cx, self.texts.len());
        let name = self.texts.entry(text.to_owned()).or_insert_with(|| {
            let name = format!("mosaic_rt_text_{count}");
            cx.before(self.function)
                .op("llvm.mlir.global")
                .attr("sym_name", cx.string_attr(&name))
                .attr("global_type", cx.type_attr(cx.ty(&format!("!llvm.array<{} x i8>", text.len() + 1))))
                .attr_text("value", &quoted(&format!("{text}\0")))
                .attr_text("linkage", "#llvm.linkage<private>")
                .attr_text("constant", "unit")
                .regions(1)
                .build();
            name
        });
        b.address_of(name, cx.ty("!llvm.ptr"))
    }

    fn unchecked_call(&mut self, b: Builder<'_>, function: Function, args: &[Value]) -> Op {
        self.used.insert(function);
        b.call(Some(function.symbol()), &[&[self.context], args].concat(), Some(self.cx.ty("i32")))
    }

    /// Calls the runtime in front of `op`, and returns early if that fails.
    pub fn call(&mut self, op: Op, function: Function, args: &[Value]) {
        let call = self.unchecked_call(self.cx.before(op), function, args);
        let site = self.unit.add_site_at(op, "");
        self.check_status(call, Some(site));
    }

    /// Returns early if `call` gives any status but success.
    pub fn check_status(&mut self, call: Op, site: Option<i64>) {
        let (b, status) = (self.cx.after(call), call.result(0));
        let passed = b.compare("eq", status, b.int("i32", 0));
        let after = passed.definer().expect("the comparison is an op");
        self.exits.push(Exit { after, passed, status, site, values: Vec::new() });
    }

    /// Returns early, in front of `op`, unless `passed` holds.
    pub fn require(&mut self, op: Op, passed: Value, site: i64, values: &[Value]) {
        let b = self.cx.before(op);
        // Ops of our own hold the values, since the ops that define them may yet be replaced.
        let hold = |value: Value| b.value("llvm.freeze", &[value], value.ty());
        let (passed, values) = (hold(passed), values.iter().copied().map(hold).collect());
        let status = b.int("i32", Status::CHECK_FAILED.code().into());
        let after = status.definer().expect("the constant is an op");
        self.exits.push(Exit { after, passed, status, site: Some(site), values });
    }

    /// Splits the blocks at every early return.
    pub fn finish(mut self) {
        let cx = self.cx;
        while let Some(Exit { after, passed, status, site, values }) = self.exits.pop() {
            let rest = Block::split_after(after);
            let failed = after.block().region().append_block(&[], after.loc());
            cx.after(after).branch(passed, (rest, &[]), (failed, &[]));
            let b = cx.at_end(failed, after.loc());
            let Some(site) = site else {
                b.ret(&[status]);
                continue;
            };
            let address = if values.is_empty() { b.zero(cx.ty("!llvm.ptr")) } else { self.words_slot(MAX_VALUES) };
            b.store_words(&values, address);
            let report = self.unchecked_call(b, Function::Fail, &[status, b.int("i32", site), address]);
            b.ret(&report.results());
        }
    }
}
