//! How the parameters of a backward operator get their values.

use serde::Serialize;

use super::{Operator, Result, Role};

/// Where a value of a backward pass comes from. Positions are those of the forward operator's parameters.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub enum Source {
    /// An argument or a result of the forward call.
    Forward(usize),
    /// The cotangent of a result.
    Cotangent(usize),
    /// Whether the gradient of any of these inputs is needed.
    Needs(Vec<usize>),
    /// The result at this position of the backward operator.
    Backward(usize),
    /// Nowhere: a parameter keeps its default, and an input has no gradient.
    Nothing,
}

/// An operator's gradient: one call of another.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Gradient<'a> {
    /// The operator to call.
    pub backward: &'a Operator,
    /// One for each of its parameters.
    pub arguments: Vec<Source>,
    /// The gradient of each of the forward operator's parameters.
    pub gradients: Vec<Source>,
}

impl Operator {
    /// Its gradient, if it has one. The backward operator is among `operators`.
    pub fn gradient<'a>(&self, operators: &'a [Self]) -> Result<Option<Gradient<'a>>> {
        let Some(name) = &self.schema.backward else { return Ok(None) };
        let (own, backward) = (self.schema(), Self::find(operators, name)?);
        let theirs = backward.schema();
        let cotangent = |name: &str| {
            own.find(name.strip_prefix("d_")?).filter(|&at| own.parameters[at].is_result()).map(Source::Cotangent)
        };
        let made = |name: &str| theirs.find(name).filter(|&at| theirs.parameters[at].is_result()).map(Source::Backward);
        let gradients = own.parameters.iter().map(|parameter| match &parameter.gradient {
            Some(name) => (made(name).or_else(|| cotangent(name)))
                .ok_or_else(|| own.mistake(format_args!("`{name}` is no cotangent, and no result of its backward"))),
            None if parameter.role == Role::Input => {
                Ok(made(&format!("d_{}", parameter.name)).unwrap_or(Source::Nothing))
            }
            None => Ok(Source::Nothing),
        });
        let gradients = gradients.collect::<Result<Vec<_>>>()?;
        let arguments = theirs.parameters.iter().enumerate().map(|(at, parameter)| {
            let name = parameter.name.as_str();
            let needs = || {
                let result = made(&format!("d_{}", name.strip_prefix("needs_")?))?;
                Some(Source::Needs((0..gradients.len()).filter(|&at| gradients[at] == result).collect()))
            };
            match own.find(name).map(Source::Forward).or_else(|| cotangent(name)).or_else(needs) {
                _ if parameter.is_result() => Ok(Source::Backward(at)),
                Some(source) => Ok(source),
                None if parameter.is_optional => Ok(Source::Nothing),
                None => Err(theirs.mistake(format_args!("`{}` has nothing to pass for `{name}`", self.name))),
            }
        });
        Ok(Some(Gradient { backward, arguments: arguments.collect::<Result<_>>()?, gradients }))
    }
}
