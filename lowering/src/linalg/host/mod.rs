//! Rewrites a host function: tensors become memrefs, and the ops on them launches.
//!
//! A tensor is never changed, so its ops can wait until other code needs one of their results. Each value that crosses such a
//! point has memory of its own, with a count of owners: the block that defines it, and each loop, branch or caller that it
//! is handed to.

mod arena;
mod in_place;
mod kernels;
mod launch;
pub(crate) mod memrefs;
mod scalars;

use std::collections::{BTreeMap, HashMap, HashSet};

pub(super) use self::kernels::Kernels;
use super::import::{Importer, is_given};
use super::types::{self, holder};
use super::{has_tensors, is_on_tensors};
use crate::Result;
use crate::describe::{is_entry, param_types};
use crate::host::OWNERS;
use crate::ir::{Attr, Block, Builder, Cx, Op, Type, Value};
use crate::unit::Unit;

/// The ops that only hand tensors on, and work on memrefs just as well.
const CONTROL_FLOW: &str = "func.call func.return scf.for scf.if scf.while scf.condition scf.yield scf.index_switch \
    scf.execute_region affine.for affine.if affine.yield cf.br cf.cond_br cf.switch";

struct Lowering<'a, 'c> {
    unit: &'a Unit<'c>,
    cx: &'c Cx,
    kernels: &'a mut Kernels,
    importer: Importer<'a, 'c>,
    function: Op,
    /// Whether nothing in the program calls the function, so that its results are those of the entry.
    is_outermost: bool,
    /// Whether host code may look at memory after a kernel has written it.
    must_wait: bool,
    /// The ops on scalars that stay on the GPU.
    deferred: HashSet<Op>,
    /// The ops that go once the function is done.
    done: HashSet<Op>,
    /// The tensors that control flow gives, each with the cast that stands for it until its type changes.
    handed: Vec<(Value, Op)>,
}

/// The memory that one block owns.
struct Owned {
    block: Block,
    positions: HashMap<Op, usize>,
    /// By the position of its last use.
    memrefs: BTreeMap<usize, Vec<Value>>,
}

impl Owned {
    /// What other blocks of the region use is kept until the call ends.
    fn add(&mut self, tensor: Value, memref: Value) {
        let position = |user: Op| Some(self.positions.get(&user.within(self.block)?).copied().unwrap_or(0));
        if let Some(uses) = tensor.users().into_iter().map(position).collect::<Option<Vec<_>>>() {
            self.memrefs.entry(uses.into_iter().max().unwrap_or(0)).or_default().push(memref);
        }
    }

    /// Gives up all whose last use comes before this position.
    fn release(&mut self, b: Builder<'_>, position: usize) {
        let later = self.memrefs.split_off(&position);
        std::mem::replace(&mut self.memrefs, later)
            .into_values()
            .flatten()
            .for_each(|memref| change_owners(b, memref, -1));
    }
}

pub(crate) fn change_owners(b: Builder<'_>, memref: Value, change: i64) {
    b.op("gpu.dealloc").operands(&[memref]).attr(OWNERS, b.cx.int_attr(b.cx.ty("i64"), change)).build();
}

pub(super) fn convert_signature(cx: &Cx, function: Op) {
    let Some((inputs, results)) = function.function_type().and_then(Type::signature) else { return };
    // A definition whose parameters are still tensors has tiles.
    if function.body().is_none() || !has_tensors(function) {
        let [inputs, results] =
            [inputs, results].map(|all| all.into_iter().map(|ty| holder(cx, ty)).collect::<Vec<_>>());
        function.set_attr("function_type", cx.type_attr(cx.function_type(&inputs, &results)));
    }
}

/// No tensor argument is written, so a caller may pass immutable memory, or the same memory twice.
fn mark_tensors_as_read(cx: &Cx, function: Op) {
    let known = function.attr("arg_attrs").and_then(Attr::elements).unwrap_or_default();
    let marked = |(at, ty): (usize, Type)| {
        let own = known.get(at).map_or_else(|| "{}".to_owned(), Attr::to_string);
        let comma = if own == "{}" { "" } else { ", " };
        match ty.is_tensor() && function.param_attr(at, "mosaic.access").is_none() {
            true => cx.attr(&format!("{{mosaic.access = \"read\"{comma}{}", &own[1..])),
            false => cx.attr(&own),
        }
    };
    let types = param_types(function);
    if is_entry(function) && types.iter().any(|ty| ty.is_tensor()) {
        function.set_attr("arg_attrs", cx.array_attr(&types.into_iter().enumerate().map(marked).collect::<Vec<_>>()));
    }
}

pub(super) fn lower(unit: &Unit<'_>, kernels: &mut Kernels, function: Op, is_outermost: bool) -> Result<()> {
    let (cx, names) = (unit.cx, kernels.names.clone());
    mark_tensors_as_read(cx, function);
    let mut this = Lowering {
        unit,
        cx,
        kernels,
        importer: Importer::new(cx, &names, function),
        function,
        is_outermost,
        must_wait: !is_outermost || memrefs::host_touches_memory(function),
        deferred: scalars::deferred(function),
        done: HashSet::new(),
        handed: Vec::new(),
    };
    function.regions()[0].blocks().into_iter().try_for_each(|block| this.block(block))?;
    function.walk().into_iter().rev().filter(|op| this.done.contains(op)).for_each(Op::erase);
    for (tensor, cast) in this.handed {
        tensor.set_type(cast.result(0).ty());
        cast.replace_with(&[tensor]);
    }
    Ok(())
}

impl Lowering<'_, '_> {
    /// Gives a memref for a tensor that control flow has given.
    fn receive(&mut self, b: Builder<'_>, tensor: Value) -> Result<Value> {
        let cast = b.op("builtin.unrealized_conversion_cast").operands(&[tensor]);
        let ty = tensor.ty();
        if !types::is_ranked(ty) || !types::is_number(ty.element()) || ty.encoding().is_some() {
            let error = tensor.definer().unwrap_or(self.function).unsupported(format!("host code cannot hold a {ty}"));
            return Err(error.with_help("use a ranked tensor of numbers, with no encoding"));
        }
        let cast = cast.results(&[holder(self.cx, ty)]).build();
        self.handed.push((tensor, cast));
        self.importer.memrefs.insert(tensor, cast.result(0));
        Ok(cast.result(0))
    }

    fn block(&mut self, block: Block) -> Result<()> {
        let ops = block.ops();
        let mut owned = Owned { block, positions: ops.iter().copied().zip(0..).collect(), memrefs: BTreeMap::new() };
        for tensor in block.arguments().into_iter().filter(|argument| argument.ty().is_tensor()) {
            let memref = self.receive(self.cx.at_start(block, self.function.loc()), tensor)?;
            if Some(block) != self.function.body() {
                owned.add(tensor, memref);
            }
        }
        for op in ops {
            let is_control = CONTROL_FLOW.split_whitespace().any(|name| name == op.name());
            match op.name() {
                _ if is_given(op) => {}
                "bufferization.dealloc_tensor" => {}
                "tensor.dim" => op.result(0).replace_uses_with(self.importer.dim(op)?),
                "tensor.rank" if types::is_ranked(op.operand(0).ty()) => {
                    op.result(0).replace_uses_with(self.cx.before(op).index(op.operand(0).ty().shape().len() as i64))
                }
                "func.call" if op.has_attr(crate::loops::IN_PLACE) => self.call_in_place(op, &mut owned)?,
                _ if self.deferred.contains(&op) => drop(self.importer.import(op)?),
                _ if memrefs::is_transfer(op) => self.transfer(op, &mut owned)?,
                _ if is_on_tensors(op) && !is_control => self.compute(op, &mut owned)?,
                _ if has_tensors(op)
                    || Some(op) == block.terminator()
                    || op.walk().iter().any(|it| self.deferred.contains(it)) =>
                {
                    self.control(op, &mut owned)?;
                    continue;
                }
                _ => continue,
            }
            self.done.insert(op);
        }
        Ok(())
    }

    /// Launches what is pending, and gives the memory of each tensor that `op` takes.
    fn memrefs_for(&mut self, op: Op, owned: &mut Owned) -> Result<Vec<(usize, Value)>> {
        let mut taken = Vec::new();
        for (at, tensor) in op.operands().into_iter().enumerate().filter(|(_, it)| it.ty().is_tensor()) {
            if let Some(given) = tensor.definer().filter(|&it| is_given(it)) {
                let copy = given.duplicate();
                self.cx.before(op).insert(copy);
                op.set_operand(at, copy.result(0));
                self.importer.import(copy)?;
                self.done.insert(copy);
            }
            taken.push(at);
        }
        self.launch(op, owned)?;
        let refusal = || op.unsupported(format!("`{}` uses a tensor before it is computed", op.name()));
        let memref = |at: usize| Ok((at, *self.importer.memrefs.get(&op.operand(at)).ok_or_else(refusal)?));
        taken.into_iter().map(memref).collect()
    }

    fn control(&mut self, op: Op, owned: &mut Owned) -> Result<()> {
        let b = self.cx.before(op);
        for (at, memref) in self.memrefs_for(op, owned)? {
            op.set_operand(at, memref);
            // A callee only borrows.
            if op.name() != "func.call" && memref.ty().is_memref() {
                change_owners(b, memref, 1);
            }
        }
        if Some(op) == op.block().terminator() {
            owned.release(b, usize::MAX);
        }
        op.regions().into_iter().flat_map(|region| region.blocks()).try_for_each(|block| self.block(block))?;
        for tensor in op.results().into_iter().filter(|result| result.ty().is_tensor()) {
            let memref = self.receive(self.cx.after(op), tensor)?;
            owned.add(tensor, memref);
        }
        Ok(())
    }
}
