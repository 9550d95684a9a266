//! Lazy arrays. An operator computes nothing: it adds a node to a graph.

use std::ops::{Add, Div, Mul, Sub};
use std::rc::Rc;

use mosaic::prelude::*;

#[derive(Clone, Copy)]
pub enum Unary {
    Exp,
    Tanh,
    Sqrt,
}

#[derive(Clone, Copy)]
pub enum Binary {
    Add,
    Sub,
    Mul,
    Div,
    Max,
}

pub enum Node {
    Data(Buffer<f32>),
    /// The same number at every position.
    Number(f32),
    Unary(Unary, Array),
    Binary(Binary, Array, Array),
}

/// An expression. Its clones share its node, which is then computed once.
#[derive(Clone)]
pub struct Array(pub Rc<Node>);

impl From<Buffer<f32>> for Array {
    fn from(buffer: Buffer<f32>) -> Self {
        Self(Rc::new(Node::Data(buffer)))
    }
}

impl From<f32> for Array {
    fn from(number: f32) -> Self {
        Self(Rc::new(Node::Number(number)))
    }
}

impl From<&Array> for Array {
    fn from(array: &Array) -> Self {
        array.clone()
    }
}

impl Array {
    pub fn map(&self, op: Unary) -> Self {
        Self(Rc::new(Node::Unary(op, self.clone())))
    }

    pub fn zip(&self, op: Binary, other: impl Into<Self>) -> Self {
        Self(Rc::new(Node::Binary(op, self.clone(), other.into())))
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
