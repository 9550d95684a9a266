//! From a graph to one kernel, through the builder.

use std::collections::HashMap;
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use mosaic::compiler::Source;
use mosaic::dsl::{KernelDef, Param, flow};
use mosaic::prelude::*;
use mosaic::runtime::Arg;

use crate::array::{Array, Binary, Node, Unary};

type Vector = Tensor<f32, 1>;

/// The nodes of a graph, each once and after its operands.
#[derive(Default)]
struct Schedule<'a> {
    nodes: Vec<&'a Node>,
    positions: HashMap<*const Node, usize>,
}

impl<'a> Schedule<'a> {
    fn visit(&mut self, array: &'a Array) {
        if self.positions.contains_key(&Rc::as_ptr(&array.0)) {
            return;
        }
        match &*array.0 {
            Node::Data(_) | Node::Number(_) => {}
            Node::Unary(_, operand) => self.visit(operand),
            Node::Binary(_, left, right) => [left, right].into_iter().for_each(|operand| self.visit(operand)),
        }
        self.positions.insert(Rc::as_ptr(&array.0), self.nodes.len());
        self.nodes.push(&array.0);
    }

    /// A kernel that takes the output, and then each leaf. Numbers are parameters too, so the text depends only on the
    /// graph's form, and the engine's cache knows it again.
    fn trace(&self) -> KernelDef<(&'static mut Vector,)> {
        KernelDef::<(&mut Vector,)>::trace("fused", &["out"], |(out,)| {
            let i = thread::global_index();
            flow::when(i.lt(out.len()), || {
                let mut values: Vec<Val<f32>> = Vec::new();
                for (position, node) in self.nodes.iter().enumerate() {
                    let value = |array: &Array| values[self.positions[&Rc::as_ptr(&array.0)]];
                    values.push(match node {
                        Node::Data(_) => <&Vector>::declare(&format!("data{position}")).load(i),
                        Node::Number(_) => f32::declare(&format!("number{position}")),
                        Node::Unary(Unary::Exp, x) => value(x).exp(),
                        Node::Unary(Unary::Tanh, x) => value(x).tanh(),
                        Node::Unary(Unary::Sqrt, x) => value(x).sqrt(),
                        Node::Binary(Binary::Add, x, y) => value(x) + value(y),
                        Node::Binary(Binary::Sub, x, y) => value(x) - value(y),
                        Node::Binary(Binary::Mul, x, y) => value(x) * value(y),
                        Node::Binary(Binary::Div, x, y) => value(x) / value(y),
                        Node::Binary(Binary::Max, x, y) => value(x).max(value(y)),
                    });
                }
                out.store(i, values[values.len() - 1]);
            });
        })
    }
}

/// Computes an expression with one launch, and no memory for its parts.
pub fn evaluate(engine: &Engine, stream: &Stream, array: &Array) -> Result<Buffer<f32>> {
    let mut schedule = Schedule::default();
    schedule.visit(array);
    let views: Vec<_> = schedule
        .nodes
        .iter()
        .map(|node| if let Node::Data(buffer) = node { Some(buffer.view()) } else { None })
        .collect();
    let lengths: Vec<usize> = views.iter().flatten().map(|view| view.len()).collect();
    let &len = lengths.first().context("the expression has no array in it")?;
    ensure!(lengths.iter().all(|&other| other == len), "the arrays differ in length: {lengths:?}");

    let source = Source::new("fused.mlir", schedule.trace().mlir()?);
    let kernel = engine.load_source(&source)?.kernel("fused")?;

    let mut out = stream.zeros([len])?;
    let mut written = out.view_mut();
    let mut args = vec![Arg::from(written.raw())];
    args.extend(schedule.nodes.iter().zip(&views).filter_map(|(node, view)| match node {
        Node::Number(number) => Some(Arg::scalar(*number)),
        _ => view.as_ref().map(|view| view.raw().into()),
    }));
    // SAFETY: the builder checks every access that the kernel makes.
    unsafe { kernel.launch(stream, Grid::covering(len, 256), &args)? };
    Ok(out)
}
