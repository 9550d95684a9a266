//! Ends a graph: allocates its tensors, and launches its kernels without waiting for them.

use std::collections::{BTreeMap, HashMap, HashSet};

use mosaic_dialect::Feature;

use super::arena::{self, Life};
use super::{Lowering, Owned, change_owners};
use crate::Result;
use crate::host::TEMPORARY;
use crate::ir::{Builder, Op, Type, Value, quoted};
use crate::linalg::emit::{Kernel, Param};
use crate::linalg::fusion::{self, Group};
use crate::linalg::graph::Graph;
use crate::linalg::terms::NodeId;
use crate::linalg::types::{self, holder};

/// Memory in the stream's order, which is the caller's if it is for a result of the entry.
pub(crate) fn temporary(b: Builder<'_>, ty: Type, sizes: &[Value], result: Option<usize>) -> Value {
    let mark = result.map_or(b.cx.attr("unit"), |index| b.cx.int_attr(b.cx.ty("i64"), index as i64));
    b.op("gpu.alloc").operand_groups(&[&[], sizes, &[]]).attr(TEMPORARY, mark).value(ty)
}

fn type_of(graph: &Graph<'_>, node: NodeId) -> Type {
    let shape: Vec<Option<i64>> =
        graph.shape(node).into_iter().map(|size| graph.terms.fixed(size).filter(|&it| it >= 0)).collect();
    types::memref(graph.terms.cx, &shape, types::stored(graph.terms.cx, graph.nodes[node].element))
}

fn allocate(b: Builder<'_>, graph: &Graph<'_>, node: NodeId, result: Option<usize>) -> Value {
    let ty = type_of(graph, node);
    let dynamic = graph.shape(node).into_iter().zip(ty.shape()).filter(|(_, fixed)| fixed.is_none());
    temporary(b, ty, &dynamic.map(|(size, _)| graph.on_host(b, size)).collect::<Vec<_>>(), result)
}

fn start(b: Builder<'_>, graph: &Graph<'_>, (name, kernel): &(String, Kernel), memory: &HashMap<NodeId, Value>) {
    let argument = |param: &Param| match param {
        Param::Scalar(term) => graph.on_host(b, *term),
        Param::View(view) => {
            let memref = graph.memory(view.node).map_or_else(|| memory[&view.node], |given| given.memref);
            view.take(b, graph, memref, |term| graph.on_host(b, term))
        }
    };
    let arguments: Vec<Value> = kernel.params.iter().map(argument).collect();
    let [blocks, threads, one] =
        [graph.on_host(b, kernel.blocks), b.index(kernel.threads), b.index(1)].map(|size| [size]);
    let groups: [&[Value]; 13] = [&[], &blocks, &one, &one, &threads, &one, &one, &[], &[], &[], &[], &arguments, &[]];
    let launch =
        b.op("gpu.launch_func").operand_groups(&groups).attr_text("kernel", &format!("@{0}::@{0}", quoted(name)));
    launch.value(b.cx.ty("!gpu.async.token"));
}

impl Lowering<'_, '_> {
    /// Computes, in front of `op`, each tensor of the graph that is still to be used.
    pub(super) fn launch(&mut self, op: Op, owned: &mut Owned) -> Result<()> {
        let (b, importer) = (self.cx.before(op), &self.importer);
        let is_open = |user: &Op| !user.ancestors().chain([*user]).any(|it| self.done.contains(&it));
        let live: Vec<(Value, NodeId)> = importer
            .defined
            .iter()
            .filter(|it| it.users().iter().any(is_open))
            .map(|&it| (it, importer.nodes[&it]))
            .collect();
        let mut results: BTreeMap<NodeId, Option<usize>> = live.iter().map(|&(_, node)| (node, None)).collect();
        if self.is_outermost && op.name() == "func.return" {
            for (index, value) in op.operands().iter().enumerate().filter(|(_, it)| it.ty().is_tensor()) {
                importer
                    .nodes
                    .get(value)
                    .and_then(|node| results.get_mut(node))
                    .into_iter()
                    .for_each(|it| *it = Some(index));
            }
        }
        let memory = self.run(b, &results)?;
        let mut fresh: HashSet<NodeId> = memory.keys().copied().collect();
        for (value, node) in live {
            let own = self.importer.graph.memory(node).map_or_else(|| memory[&node], |given| given.memref);
            let ty = if value.ty().is_tensor() { holder(self.cx, value.ty()) } else { own.ty() };
            let fits = own.ty().shape().into_iter().zip(ty.shape()).all(|(a, b)| a.zip(b).is_none_or(|(a, b)| a == b));
            if !fits {
                return Err(value.definer().unwrap_or(op).invalid(format!(
                    "this {} has the shape of a {}",
                    value.ty(),
                    own.ty()
                )));
            }
            let memref = types::cast(b, own, ty);
            if !fresh.remove(&node) {
                change_owners(b, memref, 1);
            }
            self.importer.memrefs.insert(value, memref);
            owned.add(value, memref);
        }
        self.importer.start_anew();
        owned.release(b, owned.positions.get(&op).copied().unwrap_or(0));
        Ok(())
    }

    /// Launches the kernels for `results`, some of which are results of the entry, and gives the new memory of those.
    pub(super) fn run(
        &mut self,
        b: Builder<'_>,
        results: &BTreeMap<NodeId, Option<usize>>,
    ) -> Result<HashMap<NodeId, Value>> {
        let graph = &mut self.importer.graph;
        let mut groups = fusion::plan(graph, &results.keys().copied().collect(), self.unit.has(Feature::Bf16));
        let free = groups.iter().flat_map(Group::contiguous_axes).filter(|(node, _)| !results.contains_key(node));
        graph.contiguous_axes.extend(free);
        let graph = &*graph;
        let stored: HashSet<NodeId> = groups.iter().flat_map(|group| &group.outputs).map(|&(node, _)| node).collect();
        let mut memory = HashMap::new();
        let is_new = |node: NodeId| graph.memory(node).is_none();
        // These have no elements, or none that is defined.
        let needs_no_kernel = |&(node, _): &(NodeId, _)| {
            graph.span(node) == graph.terms.int(0) || graph.nodes[node].op.name() == "tensor.empty"
        };
        let idle: Vec<NodeId> = groups
            .extract_if(.., |it| it.outputs.iter().all(needs_no_kernel))
            .flat_map(|it| it.outputs)
            .map(|it| it.0)
            .collect();
        let kernels: Vec<(String, Kernel)> =
            groups.iter().map(|group| self.kernels.add(self.unit, graph, group, &stored)).collect::<Result<_>>()?;

        let mut last: HashMap<NodeId, usize> = HashMap::new();
        for (at, (_, kernel)) in kernels.iter().enumerate() {
            last.extend(
                kernel
                    .params
                    .iter()
                    .filter_map(|it| if let Param::View(view) = it { Some((view.node, at)) } else { None }),
            );
        }
        let written =
            || groups.iter().enumerate().flat_map(|(at, group)| group.outputs.iter().map(move |&(node, _)| (node, at)));
        let life = |(node, first): (NodeId, usize)| {
            let count = graph
                .terms
                .fixed(graph.span(node))
                .filter(|_| !results.contains_key(&node) && !type_of(graph, node).shape().contains(&None))?;
            let bytes = count * type_of(graph, node).element().stored_bytes()?;
            Some((node, Life { first, last: last.get(&node).copied().unwrap_or(first), bytes }))
        };
        let (planned, lives): (Vec<NodeId>, Vec<Life>) = written().filter_map(life).unzip();
        let (offsets, bytes) = arena::lay_out(&lives);
        let arena =
            (!planned.is_empty()).then(|| temporary(b, types::memref(b.cx, &[Some(bytes)], b.cx.ty("i8")), &[], None));
        for ((node, offset), arena) in planned.into_iter().zip(offsets).zip(arena.iter().cycle()) {
            memory.insert(node, b.value("memref.view", &[*arena, b.index(offset)], type_of(graph, node)));
        }
        // Those of dynamic sizes are allocated as late, and freed as early, as can be.
        let mut ends: BTreeMap<usize, Vec<Value>> = BTreeMap::new();
        let create =
            |node: NodeId, at: usize, ends: &mut BTreeMap<usize, Vec<Value>>, memory: &mut HashMap<NodeId, Value>| {
                if is_new(node) && !memory.contains_key(&node) {
                    let memref = allocate(b, graph, node, results.get(&node).copied().flatten());
                    memory.insert(node, memref);
                    if !results.contains_key(&node) {
                        ends.entry(last.get(&node).copied().unwrap_or(at)).or_default().push(memref);
                    }
                }
            };
        idle.into_iter().for_each(|node| create(node, 0, &mut ends, &mut memory));
        for (at, (group, kernel)) in groups.iter().zip(&kernels).enumerate() {
            group.outputs.iter().for_each(|&(node, _)| create(node, at, &mut ends, &mut memory));
            start(b.at(graph.nodes[group.outputs[0].0].op.loc()), graph, kernel, &memory);
            ends.remove(&at).into_iter().flatten().for_each(|memref| change_owners(b, memref, -1));
        }
        ends.into_values().flatten().chain(arena).for_each(|memref| change_owners(b, memref, -1));
        memory.retain(|node, _| results.contains_key(node));
        Ok(memory)
    }
}
