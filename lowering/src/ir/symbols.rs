//! Which functions and globals of a module refer to which.

use std::collections::{HashMap, HashSet};

use petgraph::algo::kosaraju_scc;
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::{Dfs, IntoNeighbors, Reversed, Visitable};

use super::{Attr, Op};

impl Op {
    /// The ops in it that call a symbol of the same module or take its address, each with that symbol's name.
    pub fn references(self) -> Vec<(Self, String)> {
        let reference = |op: Self| Some((op, op.attr(op.reference_attr()?)?.symbol()?.1));
        self.walk().into_iter().filter_map(reference).collect()
    }

    /// Points one of the [`references`](Self::references) at another symbol.
    pub fn refer_to(self, symbol: Attr) {
        self.reference_attr().into_iter().for_each(|name| self.set_attr(name, symbol));
    }

    fn reference_attr(self) -> Option<&'static str> {
        match self.name() {
            "func.call" | "llvm.call" => Some("callee"),
            "func.constant" => Some("value"),
            "memref.get_global" => Some("name"),
            "llvm.mlir.addressof" => Some("global_name"),
            _ => None,
        }
    }
}

/// The references among some symbols, as they were when it was made. Each search takes linear time.
pub(crate) struct Symbols {
    graph: DiGraph<Op, ()>,
    nodes: HashMap<String, NodeIndex>,
}

impl Symbols {
    pub fn new(symbols: &[Op]) -> Self {
        let mut graph = DiGraph::new();
        let nodes: HashMap<_, _> = symbols.iter().map(|&op| (op.symbol(), graph.add_node(op))).collect();
        for from in graph.node_indices() {
            for &to in graph[from].references().iter().filter_map(|(_, name)| nodes.get(name)) {
                graph.add_edge(from, to, ());
            }
        }
        Self { graph, nodes }
    }

    pub fn get(&self, name: &str) -> Option<Op> {
        Some(self.graph[*self.nodes.get(name)?])
    }

    /// `roots`, and all that they refer to, however indirectly.
    pub fn reached_from(&self, roots: impl IntoIterator<Item = Op>) -> HashSet<Op> {
        self.search(&self.graph, roots)
    }

    /// `targets`, and all that refer to them, however indirectly.
    pub fn leading_to(&self, targets: impl IntoIterator<Item = Op>) -> HashSet<Op> {
        self.search(Reversed(&self.graph), targets)
    }

    /// Those that lead back to themselves.
    pub fn in_cycles(&self) -> HashSet<Op> {
        let is_cycle = |group: &Vec<NodeIndex>| group.len() > 1 || self.graph.contains_edge(group[0], group[0]);
        kosaraju_scc(&self.graph).into_iter().filter(is_cycle).flatten().map(|node| self.graph[node]).collect()
    }

    fn search<G>(&self, edges: G, starts: impl IntoIterator<Item = Op>) -> HashSet<Op>
    where
        G: IntoNeighbors<NodeId = NodeIndex> + Visitable,
    {
        let mut search = Dfs::empty(edges);
        search.stack.extend(starts.into_iter().filter_map(|op| self.nodes.get(&op.symbol())));
        std::iter::from_fn(|| search.next(edges)).map(|node| self.graph[node]).collect()
    }
}
