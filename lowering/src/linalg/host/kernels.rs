//! The kernels of a program: making each once, naming it, and saying what is in it.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::rc::Rc;

use mosaic_abi::ErrorKind;

use crate::ir::Op;
use crate::linalg::emit::{self, Kernel};
use crate::linalg::fusion::Group;
use crate::linalg::graph::Graph;
use crate::linalg::import::{Names, is_given, name_of};
use crate::linalg::schedule::{self, Schedule, Style};
use crate::linalg::terms::NodeId;
use crate::unit::Unit;
use crate::{Diagnostic, Result, Severity};

pub(in crate::linalg) struct Kernels {
    root: Op,
    pub(super) names: Rc<Names>,
    taken: HashSet<String>,
    /// The name of each kernel, by its text.
    known: HashMap<String, String>,
}

pub(super) fn remark(unit: &Unit<'_>, op: Op, message: String) {
    unit.trace.records().diagnostics.push(Diagnostic::new(Severity::Note, op.loc().position(), message));
}

impl Kernels {
    pub fn new(root: Op, names: Names) -> Self {
        Self {
            root,
            names: names.into(),
            taken: root.children().into_iter().map(Op::symbol).collect(),
            known: HashMap::new(),
        }
    }

    /// Adds the kernel of a group to the program, unless it has the same already, and gives its name.
    pub(super) fn add(
        &mut self,
        unit: &Unit<'_>,
        graph: &Graph<'_>,
        group: &Group,
        stored: &HashSet<NodeId>,
    ) -> Result<(String, Kernel)> {
        let (cx, op, stores) = (unit.cx, graph.nodes[group.outputs[0].0].op, group.stores(graph, stored));
        let write = |schedule: Schedule| Ok((emit::kernel(cx, graph, &schedule, op.loc())?, schedule));
        let tiled = schedule::tiles(&graph.terms, group, &stores, unit.features()).map(write).and_then(
            |outcome: Result<_, &str>| {
                outcome.inspect_err(|why| remark(unit, op, format!("this is not computed in tiles: {why}"))).ok()
            },
        );
        let (kernel, schedule) =
            tiled.map_or_else(|| write(schedule::threads(&graph.terms, group, &stores)), Ok).map_err(|why| {
                op.error(ErrorKind::Internal, format!("`{}` has no kernel: {why}", name_of(&self.names, op)))
            })?;
        cx.verify(kernel.holder, ErrorKind::Internal)?;
        let [rows, columns] = schedule.tile;
        let (stem, how) = match schedule.style {
            Style::Threads => ("elements", "a thread for each element".to_owned()),
            Style::Map => ("map", format!("a map in tiles of {rows}x{columns}")),
            Style::Rows => ("rows", format!("reductions in tiles of {rows}x{}", schedule.chunk)),
            Style::Product => ("product", format!("a product in tiles of {rows}x{columns}")),
            Style::Attention => ("attention", format!("attention in tiles of {rows}x{}", schedule.chunk)),
        };
        let count = self.known.len();
        let name = self.known.entry(kernel.holder.print()).or_insert_with(|| {
            let mut name = format!("{stem}_{count}");
            while !self.taken.insert(name.clone()) {
                name.push('_');
            }
            [kernel.module, kernel.function].into_iter().for_each(|op| op.set_attr("sym_name", cx.string_attr(&name)));
            self.root.body().into_iter().for_each(|body| body.insert(kernel.module, None));
            self.root.set_attr("gpu.container_module", cx.attr("unit"));
            name
        });
        let name = name.clone();
        remark(unit, op, format!("kernel `{name}`, {how}, computes {}", self.members(graph, group)));
        if let Some(reason) = group.reason {
            remark(unit, op, format!("this `{}` is not fused with what reads it: {reason}", name_of(&self.names, op)));
        }
        Ok((name, kernel))
    }

    fn members(&self, graph: &Graph<'_>, group: &Group) -> String {
        let mut lines: BTreeMap<&str, BTreeSet<u32>> = BTreeMap::new();
        for op in group
            .members
            .iter()
            .map(|&node| graph.nodes[node].op)
            .filter(|&op| !is_given(op) || group.members.len() == 1)
        {
            lines.entry(name_of(&self.names, op)).or_default().extend(op.loc().position().map(|at| at.line));
        }
        let describe = |(name, lines): (&str, BTreeSet<u32>)| {
            let list = lines.iter().map(u32::to_string).collect::<Vec<_>>().join(", ");
            match lines.len() {
                0 => format!("`{name}`"),
                1 => format!("`{name}` (line {list})"),
                _ => format!("`{name}` (lines {list})"),
            }
        };
        lines.into_iter().map(describe).collect::<Vec<_>>().join(", ")
    }
}
