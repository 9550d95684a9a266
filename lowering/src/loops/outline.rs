//! Copies a loop into a function of its own, and puts a call of that in front of the loop.

use std::collections::{HashMap, HashSet};

use super::memory::{Memories, Place};
use super::nest::{is_mapped, reaches};
use super::{Tried, fresh_name, tensors};
use crate::device::forall::Level;
use crate::ir::{Block, Cx, Op, Symbols, Type, Value};
use crate::linalg::captured;
use crate::linalg::memrefs::is_view;
use crate::tiles::inline::inline;

/// Marks the call.
pub(super) const CALL: &str = "mosaic.job_call";

const MOST_CALLS: usize = 1000;

pub(super) struct Job {
    /// A module of its own around the function, so that passes touch nothing else.
    pub module: Op,
    /// Of each parameter.
    pub places: Vec<Place>,
    /// The parameters that must be different memory for the iterations to be independent, and may not be.
    pub twins: Vec<[usize; 2]>,
    pub has_tensors: bool,
    /// Whether the program cannot have relied on the order of the iterations.
    pub is_trusted: bool,
}

impl Job {
    pub fn function(&self) -> Op {
        self.module.children_named("func.func")[0]
    }
}

/// What the op uses, in its regions too.
pub(super) fn inputs(op: Op) -> Vec<Value> {
    op.operands().into_iter().chain(captured(op)).collect()
}

fn fits_kernel(ty: Type) -> bool {
    let number = if ty.element().is_vector() { ty.element().element() } else { ty.element() };
    let is_dense = !ty.is_tensor() || ty.encoding().is_none() && !ty.to_string().starts_with("tensor<*");
    is_dense && number.complex_part().unwrap_or(number).width().is_some_and(|bits| bits <= 64)
}

/// Fails unless a kernel can do the op and all in it. `dialects` are those that are still to be lowered.
pub(super) fn screen(op: Op, dialects: &[&str]) -> Tried<()> {
    const ONLY_HOST: [&str; 7] = [
        "vector.print",
        "memref.realloc",
        "memref.dma_",
        "memref.extract_aligned",
        "memref.reshape",
        "affine.dma_",
        "bufferization.to_",
    ];
    for inner in [op].into_iter().chain(op.walk()) {
        let (name, line) = (inner.name(), || inner.on_line());
        let is_known = ["arith", "math", "complex", "index", "ub", "scf", "memref", "vector", "builtin"]
            .iter()
            .chain(dialects)
            .any(|&dialect| dialect == inner.dialect());
        if !is_known && name != "cf.assert" || ONLY_HOST.iter().any(|start| name.starts_with(start)) {
            let what = inner.callee().map_or_else(|| format!("`{name}`"), |callee| format!("call of `@{callee}`"));
            return Err(format!("only the host can run the {what}{}", line()));
        }
        if let Some(value) = inner.operands().into_iter().chain(inner.results()).find(|it| !fits_kernel(it.ty())) {
            return Err(format!("a kernel cannot hold the {} of the `{name}`{}", value.ty(), line()));
        }
    }
    Ok(())
}

const LOWERED: &[&str] = &["affine", "linalg", "tensor", "bufferization"];

fn static_size(value: Value) -> Option<i64> {
    let op = value.definer().filter(|op| matches!(op.name(), "memref.dim" | "tensor.dim"))?;
    *op.operand(0).ty().shape().get(usize::try_from(op.operand(1).constant()?).ok()?)?
}

/// Whether the value is a polynomial of other indices, which the proof of independence should see.
fn is_simple_index(value: Value) -> bool {
    let is_simple = |op: Op| matches!(op.name(), "arith.addi" | "arith.subi" | "arith.muli" | "affine.apply");
    value.ty().is_index() && value.definer().is_some_and(is_simple)
}

/// Whether the function computes the value again, and does not take it.
fn is_recomputed(value: Value) -> Option<Op> {
    let (op, ty) = (value.definer()?, value.ty());
    let is_pure_vector = || {
        let touches = |it: Op| it.operands().iter().any(|it| it.ty().is_memref());
        (ty.is_vector() || op.dialect() == "vector")
            && !op.result_types().iter().any(|ty| ty.is_tensor())
            && !op.walk().into_iter().chain([op]).any(touches)
            && screen(op, LOWERED).is_ok()
    };
    let is_constant = matches!(op.name(), "arith.constant" | "index.constant" | "ub.poison") && !ty.is_tensor();
    (is_constant || is_simple_index(value) || is_view(op) && op.name() != "memref.dim" || is_pure_vector())
        .then_some(op)
}

struct Copier<'c> {
    cx: &'c Cx,
    body: Block,
    copies: HashMap<Value, Value>,
    /// What the function takes, in order.
    taken: Vec<Value>,
    /// By the names of globals.
    globals: HashMap<String, Value>,
}

impl Copier<'_> {
    fn take(&mut self, value: Value, op: Op, is_written: bool) -> Value {
        self.taken.push(value);
        match value.ty().is_tensor() {
            true => tensors::parameter(self.cx.at_end(self.body, op.loc()), self.body, value.ty(), is_written),
            false => self.body.add_argument(value.ty(), op.loc()),
        }
    }

    fn value(&mut self, value: Value, user: Op) -> Value {
        let global = value.definer().filter(|op| op.name() == "memref.get_global").and_then(|op| op.attr("name"));
        let value = global.map_or(value, |name| *self.globals.entry(name.to_string()).or_insert(value));
        if !self.copies.contains_key(&value) {
            if let Some(size) = static_size(value) {
                self.copies.insert(value, self.cx.at_end(self.body, user.loc()).index(size));
            } else if let Some(op) = is_recomputed(value) {
                let copy = op.duplicate();
                self.place(copy, &HashSet::new());
                self.copies.extend(op.results().into_iter().zip(copy.results()));
            } else {
                let param = self.take(value, user, false);
                self.copies.insert(value, param);
            }
        }
        self.copies[&value]
    }

    /// Appends a copy of an op, after all that it uses. `own` are in the function already.
    fn place(&mut self, copy: Op, own: &HashSet<Value>) {
        let outside: HashSet<Value> = inputs(copy).into_iter().filter(|it| !own.contains(it)).collect();
        for op in [copy].into_iter().chain(copy.walk()) {
            for (at, operand) in op.operands().into_iter().enumerate().filter(|(_, it)| outside.contains(it)) {
                op.set_operand(at, self.value(operand, op));
            }
        }
        self.body.insert(copy, None);
    }
}

fn inline_calls(cx: &Cx, copy: Op, symbols: &Symbols) {
    let mut calls = copy.walk_named("func.call");
    for _ in 0..MOST_CALLS {
        let Some(call) = calls.pop() else { return };
        let callee = call.callee().and_then(|name| symbols.get(&name));
        if call.has_attr(CALL) {
            call.erase();
        } else if let Some(callee) = callee.filter(|it| it.regions()[0].blocks().len() == 1) {
            calls.extend(inline(cx, call, callee));
        }
    }
}

pub(super) fn copy_out(cx: &Cx, op: Op, memories: &Memories, symbols: &Symbols) -> Tried<Job> {
    let (copy, module) = (op.duplicate(), cx.new_module(op.loc()));
    let (b, top) = (cx.before(op), cx.at_end(module.body().ok_or("a module has no body")?, op.loc()));
    let name = fresh_name(cx);
    let function = top.op("func.func").attr("sym_name", cx.string_attr(&name)).regions(1).build();
    function.set_attr("sym_visibility", cx.string_attr("private"));
    let mut hoisted = Vec::new();
    let mut fill = || {
        inline_calls(cx, copy, symbols);
        screen(copy, LOWERED)?;
        if !reaches(copy, Level::Block) && copy.walk().into_iter().any(|inner| reaches(inner, Level::Block)) {
            return Err("a loop inside it is mapped to blocks".to_owned());
        }
        // These stand for memory, which the function must be given.
        let is_memory = |it: &Op| {
            it.name() == "memref.get_global" || it.name() == "arith.constant" && it.result(0).ty().is_tensor()
        };
        hoisted = copy.walk().into_iter().filter(is_memory).collect();
        hoisted.iter().for_each(|&it| b.insert(it));

        let body = function.regions()[0].append_block(&[], op.loc());
        let mut copier = Copier { cx, body, copies: HashMap::new(), taken: Vec::new(), globals: HashMap::new() };
        let mut outputs = Vec::new();
        for (writer, at) in tensors::destinations(copy) {
            outputs.push(copier.take(writer.operand(at), op, true));
            writer.set_operand(at, outputs[outputs.len() - 1]);
        }
        copier.place(copy, &outputs.iter().copied().collect());
        let end = cx.at_end(body, op.loc());
        let results = if outputs.is_empty() { copy.results() } else { Vec::new() };
        copy.results().into_iter().zip(&body.arguments()[..outputs.len()]).for_each(|it| tensors::give(end, it));
        end.op("func.return").operands(&results).build();
        let types = |values: Vec<Value>| values.into_iter().map(Value::ty).collect::<Vec<_>>();
        function.set_attr("function_type", cx.type_attr(cx.function_type(&types(body.arguments()), &types(results))));

        let has_tensors = function.walk().into_iter().flat_map(Op::results).any(|it| it.ty().is_tensor());
        let is_meant = has_tensors || function.walk().into_iter().any(is_mapped);
        let places = memories.places(&copier.taken, op, is_meant)?;
        let call = b.op("func.call").operands(&copier.taken).results(&op.result_types());
        call.attr("callee", cx.symbol_attr(&name)).attr_text(CALL, "unit").build();
        let is_trusted = is_meant || places.contains(&Place::Device);
        let twins = if is_trusted { Vec::new() } else { memories.twins(&copier.taken, op) };
        Ok(Job { module, is_trusted, places, twins, has_tensors })
    };
    fill().inspect_err(|_| {
        [function, copy].into_iter().for_each(Op::erase);
        hoisted.into_iter().for_each(Op::erase);
    })
}
