//! Lazy arrays. An operator computes nothing: it adds a node to a graph.

use std::cell::RefCell;
use std::ops::{Add, Div, Mul, Sub};
use std::rc::Rc;

use mosaic::DType;
use mosaic::prelude::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Unary {
    Exp,
    Tanh,
    Rsqrt,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Binary {
    Add,
    Sub,
    Mul,
    Div,
    Max,
}

/// Each computes in `f32`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Op {
    Cast,
    Transpose,
    Unary(Unary),
    /// With NumPy's broadcasting.
    Binary(Binary),
    /// Along the last axis, which keeps a size of 1.
    Sum,
    Max,
    Matmul,
}

#[derive(Clone)]
pub enum State {
    /// Row-major elements on the device, in whole words.
    Data(Rc<Buffer<f32>>),
    Number(f32),
    Lazy(Op, Vec<Array>),
    /// An operator cannot fail, so its mistake waits for the evaluation.
    Invalid(String),
}

pub struct Node {
    pub shape: Vec<usize>,
    pub dtype: DType,
    pub state: RefCell<State>,
}

/// Its clones share its node, which is then computed once.
#[derive(Clone)]
pub struct Array(pub Rc<Node>);

impl Array {
    pub fn new(shape: Vec<usize>, dtype: DType, state: State) -> Self {
        Self(Rc::new(Node { shape, dtype, state: state.into() }))
    }

    /// `shape` is `None` if the operands do not fit.
    fn lazy(op: Op, operands: Vec<Self>, shape: Option<Vec<usize>>, dtype: DType) -> Self {
        let invalid = |it: &Self| Some(it.0.state.borrow().clone()).filter(|it| matches!(it, State::Invalid(_)));
        let state = operands.iter().find_map(invalid).unwrap_or_else(|| match shape {
            Some(_) => State::Lazy(op, operands.clone()),
            None => {
                State::Invalid(format!("{op:?} cannot take {:?}", Vec::from_iter(operands.iter().map(Self::shape))))
            }
        });
        Self::new(shape.unwrap_or_default(), dtype, state)
    }

    pub fn shape(&self) -> &[usize] {
        &self.0.shape
    }

    /// To `f32`, `f16` or `bf16`.
    pub fn cast(&self, dtype: DType) -> Self {
        let fits = matches!(dtype, DType::F32 | DType::F16 | DType::BF16);
        Self::lazy(Op::Cast, vec![self.clone()], fits.then(|| self.shape().to_vec()), dtype)
    }

    /// Reverses the axes.
    pub fn transpose(&self) -> Self {
        Self::lazy(Op::Transpose, vec![self.clone()], Some(self.shape().iter().rev().copied().collect()), self.0.dtype)
    }

    pub fn map(&self, op: Unary) -> Self {
        Self::lazy(Op::Unary(op), vec![self.clone()], Some(self.shape().to_vec()), DType::F32)
    }

    pub fn zip(&self, op: Binary, other: impl Into<Self>) -> Self {
        let other: Self = other.into();
        let size = |from_end: usize| match [self, &other].map(|it| *it.shape().iter().nth_back(from_end).unwrap_or(&1))
        {
            [1, size] | [size, 1] => Some(size),
            [left, right] => (left == right).then_some(left),
        };
        let shape = (0..self.shape().len().max(other.shape().len())).rev().map(size).collect();
        Self::lazy(Op::Binary(op), vec![self.clone(), other], shape, DType::F32)
    }

    pub fn sum(&self) -> Self {
        self.reduce(Op::Sum)
    }

    pub fn max(&self) -> Self {
        self.reduce(Op::Max)
    }

    fn reduce(&self, op: Op) -> Self {
        let shape = self.shape().split_last().map(|(_, rest)| [rest, &[1]].concat());
        Self::lazy(op, vec![self.clone()], shape, DType::F32)
    }

    pub fn matmul(&self, other: &Self) -> Self {
        let shape = match (self.shape(), other.shape()) {
            (&[rows, left], &[right, columns]) if left == right => Some(vec![rows, columns]),
            _ => None,
        };
        Self::lazy(Op::Matmul, vec![self.clone(), other.clone()], shape, DType::F32)
    }
}

impl From<f32> for Array {
    fn from(number: f32) -> Self {
        Self::new(Vec::new(), DType::F32, State::Number(number))
    }
}

impl From<&Array> for Array {
    fn from(array: &Array) -> Self {
        array.clone()
    }
}

macro_rules! operators {
    ($Left:ty: $($Op:ident $method:ident),*) => {$(
        impl<Right: Into<Array>> $Op<Right> for $Left {
            type Output = Array;

            fn $method(self, other: Right) -> Array {
                self.zip(Binary::$Op, other)
            }
        }
    )*};
}
operators!(Array: Add add, Sub sub, Mul mul, Div div);
operators!(&Array: Add add, Sub sub, Mul mul, Div div);
