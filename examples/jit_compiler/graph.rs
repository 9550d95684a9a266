//! What is left to compute of some arrays, without their data. Equal graphs share one program.

use std::collections::HashMap;
use std::rc::Rc;

use anyhow::{Result, bail};
use mosaic::DType;

use crate::array::{Array, Node, Op, State};

#[derive(Clone, PartialEq, Eq, Hash)]
pub enum Source {
    Tensor,
    /// A parameter too, so that another value needs no other program.
    Number,
    /// With the positions of its operands.
    Computed(Op, Vec<usize>),
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Step {
    pub source: Source,
    pub shape: Vec<usize>,
    pub dtype: DType,
}

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Graph {
    /// Each node once, after its operands.
    pub steps: Vec<Step>,
    pub results: Vec<usize>,
}

impl Graph {
    /// The graph of `results`, and the array for each of its parameters.
    pub fn of(results: &[Array]) -> Result<(Self, Vec<Array>)> {
        let (mut graph, mut leaves, mut positions) = (Self::default(), Vec::new(), HashMap::new());
        for result in results {
            let position = graph.add(result, &mut leaves, &mut positions)?;
            graph.results.push(position);
        }
        Ok((graph, leaves))
    }

    fn add(
        &mut self,
        array: &Array,
        leaves: &mut Vec<Array>,
        positions: &mut HashMap<*const Node, usize>,
    ) -> Result<usize> {
        if let Some(&known) = positions.get(&Rc::as_ptr(&array.0)) {
            return Ok(known);
        }
        let source = match &*array.0.state.borrow() {
            State::Data(_) => Source::Tensor,
            State::Number(_) => Source::Number,
            State::Lazy(op, operands) => {
                Source::Computed(*op, operands.iter().map(|it| self.add(it, leaves, positions)).collect::<Result<_>>()?)
            }
            State::Invalid(mistake) => bail!("{mistake}"),
        };
        leaves.extend((!matches!(source, Source::Computed(..))).then(|| array.clone()));
        positions.insert(Rc::as_ptr(&array.0), self.steps.len());
        self.steps.push(Step { source, shape: array.shape().to_vec(), dtype: array.0.dtype });
        Ok(self.steps.len() - 1)
    }
}
