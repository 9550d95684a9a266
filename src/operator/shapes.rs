//! Checks a call against its schema, and finds the types and shapes of its results. Sizes may be symbols.

use std::fmt::Debug;

use serde::{Deserialize, Serialize};

use super::pattern::{Axis, Condition, Elements, Expr, Pattern, Test};
use super::{Error, Parameter, Result, Role, Schema, Value};
use crate::DType;

/// An operation on sizes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[allow(missing_docs)]
pub enum Arithmetic {
    Add,
    Subtract,
    Multiply,
    /// A division that must leave no remainder.
    Divide,
    FloorDivide,
}

impl Arithmetic {
    pub(super) fn sign(self) -> &'static str {
        ["+", "-", "*", "/", "//"][self as usize]
    }
}

/// A size or a stride: a number, or a framework's symbol for one.
pub trait Size: Clone + Debug + From<i64> {
    /// Both divisions round down, and `other` is positive in them.
    fn apply(&self, operation: Arithmetic, other: &Self) -> Self;
    /// Whether the two are equal.
    fn equals(&self, other: &Self) -> bool;
    /// Whether it is the smaller.
    fn is_less(&self, other: &Self) -> bool;
    /// It, or 1 in place of 0.
    fn at_least_one(&self) -> Self {
        if self.equals(&0.into()) { 1.into() } else { self.clone() }
    }
    /// Its value, for a message.
    fn hint(&self) -> usize;
}

impl Size for i64 {
    fn apply(&self, operation: Arithmetic, &other: &Self) -> Self {
        match operation {
            Arithmetic::Add => self.saturating_add(other),
            Arithmetic::Subtract => self.saturating_sub(other),
            Arithmetic::Multiply => self.saturating_mul(other),
            Arithmetic::Divide | Arithmetic::FloorDivide => self.checked_div_euclid(other).unwrap_or(0),
        }
    }

    fn equals(&self, other: &Self) -> bool {
        self == other
    }

    fn is_less(&self, other: &Self) -> bool {
        self < other
    }

    fn hint(&self) -> usize {
        self.unsigned_abs() as usize
    }
}

/// All that is known of a tensor before it has memory.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Meta<S> {
    /// The element type.
    pub dtype: DType,
    /// The size of each axis.
    pub shape: Vec<S>,
    /// The stride of each axis. With none, it is row-major.
    pub strides: Vec<S>,
}

/// A result, for the caller to make.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct NewTensor<S> {
    /// The element type.
    pub dtype: DType,
    /// The size of each axis.
    pub shape: Vec<S>,
    /// The stride of each axis. It is dense.
    pub strides: Vec<S>,
    /// Whether the caller gets it, or it is only saved for the gradient.
    pub is_returned: bool,
}

/// What a name stands for: one size, or those of a run.
struct Binding<'a, S> {
    name: &'a str,
    sizes: Vec<S>,
    /// The parameter that it comes from.
    source: usize,
    /// Whether a size of 1 may still give way to another.
    is_open: bool,
}

/// A call whose arguments fit its schema.
pub(super) struct Bound<'a, S> {
    schema: &'a Schema,
    values: &'a [Value<Meta<S>>],
    axes: Vec<Binding<'a, S>>,
    /// The type of each variable, and the parameter that it comes from.
    types: Vec<(&'a str, DType, usize)>,
}

fn listed(dtypes: &[DType]) -> String {
    dtypes.iter().map(|dtype| dtype.name()).collect::<Vec<_>>().join(" or ")
}

/// The strides of a dense tensor whose leading axes lie in the order of the model's. Those along which the model does
/// not move keep their places.
fn dense_strides<S: Size>(shape: &[S], model: Option<&Meta<S>>) -> Vec<S> {
    let (one, mut order) = (S::from(1), (0..shape.len()).collect::<Vec<_>>());
    if let Some(Meta { shape: sizes, strides, .. }) = model {
        let moves = |&axis: &usize| !sizes[axis].equals(&one) && S::from(0).is_less(&strides[axis]);
        let places: Vec<_> = (0..shape.len().saturating_sub(1)).filter(moves).collect();
        let mut sorted = Vec::new();
        for &axis in &places {
            sorted.insert(sorted.iter().take_while(|&&it: &&usize| !strides[it].is_less(&strides[axis])).count(), axis);
        }
        places.into_iter().zip(sorted).for_each(|(place, axis)| order[place] = axis);
    }
    let (mut strides, mut count) = (vec![one.clone(); shape.len()], one);
    for &axis in order.iter().rev() {
        strides[axis] = count.clone();
        count = count.apply(Arithmetic::Multiply, &shape[axis].at_least_one());
    }
    strides
}

impl Schema {
    /// Checks a call that has a value for each parameter, and describes each result that it has, in that parameter's
    /// place. A result that is given is checked too.
    pub fn results<S: Size>(&self, values: &[Value<Meta<S>>]) -> Result<Vec<Option<NewTensor<S>>>> {
        let bound = Bound::new(self, values)?;
        (0..values.len()).map(|at| bound.result(at)).collect()
    }

    /// The same, but of the saved tensors only those that are returned, are given, or have their bit set in `saved`. The
    /// first that the schema saves has the lowest.
    pub fn wanted_results<S: Size>(&self, values: &[Value<Meta<S>>], saved: u32) -> Result<Vec<Option<NewTensor<S>>>> {
        let mut results = self.results(values)?;
        let positions = (0..values.len()).filter(|&at| self.parameters[at].role == Role::Saved);
        for (bit, at) in (0..).zip(positions) {
            let is_asked = values[at].is_given() || saved.checked_shr(bit).is_some_and(|bits| bits & 1 != 0);
            results[at].take_if(|result| !result.is_returned && !is_asked);
        }
        Ok(results)
    }

    /// Whether the call with these arguments takes or makes the tensor at `position`.
    pub fn has_tensor<T>(&self, position: usize, values: &[Value<T>]) -> bool {
        self.parameters.get(position).is_some_and(|parameter| self.pattern(parameter, values).is_some())
    }

    pub(super) fn holds<T>(&self, condition: &Condition, values: &[Value<T>]) -> bool {
        let passes = |Test { name, choice, is_negated }: &Test| {
            let is_set = match (self.find(name).and_then(|at| values.get(at)), choice) {
                (Some(Value::Choice(given)), Some(choice)) => given == choice,
                (None | Some(Value::None | Value::Bool(false) | Value::Int(0)), _) | (_, Some(_)) => false,
                (Some(&Value::Float(number)), _) => number != 0.0,
                _ => true,
            };
            is_set != *is_negated
        };
        condition.any.iter().any(|all| all.iter().all(passes))
    }

    pub(super) fn pattern<'a, T>(&self, parameter: &'a Parameter, values: &[Value<T>]) -> Option<&'a Pattern> {
        let mut forms = parameter.forms.iter();
        forms.find(|form| form.condition.as_ref().is_none_or(|it| self.holds(it, values))).map(|form| &form.pattern)
    }
}

impl<'a, S: Size> Bound<'a, S> {
    pub fn new(schema: &'a Schema, values: &'a [Value<Meta<S>>]) -> Result<Self> {
        schema.check_syntax()?;
        if values.len() != schema.parameters.len() {
            let (name, count, got) = (schema.name(), schema.parameters.len(), values.len());
            return Err(super::error::invalid(format!("{name}: it takes {count} values, and got {got}")));
        }
        let (mut bound, mut tensors) = (Self { schema, values, axes: Vec::new(), types: Vec::new() }, Vec::new());
        for at in 0..values.len() {
            bound.check_kind(at)?;
        }
        // Inputs come first, so that a result takes the blame.
        for is_result in [false, true] {
            tensors.clear();
            for (at, parameter) in schema.parameters.iter().enumerate().filter(|it| it.1.is_result() == is_result) {
                if let Some((meta, pattern)) = values[at].tensor().zip(schema.pattern(parameter, values)) {
                    bound.bind_type(at, &pattern.elements, meta.dtype)?;
                    let spans = pattern.spans(meta.shape.len()).ok_or_else(|| bound.misfit(at, pattern, None))?;
                    let axes = pattern.axes.iter().zip(spans);
                    tensors.extend(axes.map(|(axis, span)| (at, pattern, axis, &meta.shape[span])));
                }
            }
            tensors.sort_by_key(|(_, _, axis, _)| (axis.name().is_none(), axis.broadcasts));
            for &(at, pattern, axis, sizes) in &tensors {
                if !bound.bind_axis(at, axis, sizes)? {
                    return Err(bound.misfit(at, pattern, Some(axis)));
                }
            }
        }
        Ok(bound)
    }

    fn refusal(&self, at: usize, problem: impl std::fmt::Display) -> Error {
        self.schema.checker().bad_value(&self.schema.parameters[at].name, problem)
    }

    fn check_kind(&mut self, at: usize) -> Result<()> {
        let parameter = &self.schema.parameters[at];
        let is_taken = !parameter.is_tensor() || self.schema.pattern(parameter, self.values).is_some();
        let expected = match (&parameter.role, &self.values[at]) {
            (_, Value::None) if parameter.is_optional || parameter.is_result() || !is_taken => return Ok(()),
            (_, Value::None) => return Err(self.refusal(at, "must be given")),
            (Role::Flag, Value::Bool(_)) | (Role::Float, Value::Float(_)) => return Ok(()),
            (Role::Int, &Value::Int(number)) => {
                self.axes.push(Binding {
                    name: &parameter.name,
                    sizes: vec![number.into()],
                    source: at,
                    is_open: false,
                });
                return Ok(());
            }
            (Role::Choice(all), Value::Choice(given)) if all.is_empty() || all.contains(given) => return Ok(()),
            (Role::Choice(all), Value::Choice(given)) => {
                return Err(self.refusal(at, format_args!("is {given:?}, and must be one of {}", all.join(", "))));
            }
            (Role::DType(variable), &Value::DType(dtype)) => return self.bind_variable(at, variable, dtype),
            // A seed that nothing uses does no harm.
            (role, Value::Tensor(_)) if parameter.is_tensor() && (is_taken || *role == Role::Seed) => return Ok(()),
            (_, Value::Tensor(_)) if parameter.is_tensor() => {
                let conditions = parameter.forms.iter().flat_map(|form| &form.condition).map(|it| it.text.as_str());
                let conditions = conditions.collect::<Vec<_>>().join(" | ");
                return Err(self.refusal(at, format_args!("is given, and is taken only with `{conditions}`")));
            }
            (Role::Flag, _) => "true or false".into(),
            (Role::Int, _) => "an integer".into(),
            (Role::Float, _) => "a number".into(),
            (Role::Choice(all), _) if all.is_empty() => "a string".to_owned(),
            (Role::Choice(all), _) => format!("one of {}", all.join(", ")),
            (Role::DType(_), _) => "an element type".into(),
            _ => "a tensor".into(),
        };
        Err(self.refusal(at, format_args!("must be {expected}")))
    }

    fn check_type(&self, at: usize, dtype: DType, allowed: &[DType]) -> Result<()> {
        // Unsigned words may come as signed ones, which are all that some frameworks compute with.
        match allowed.iter().any(|&it| it == dtype || it.signless() == dtype) {
            true => Ok(()),
            false => Err(self.refusal(at, format_args!("holds {dtype}, and must hold {}", listed(allowed)))),
        }
    }

    fn bind_type(&mut self, at: usize, elements: &'a Elements, dtype: DType) -> Result<()> {
        match elements {
            Elements::OneOf(allowed) => self.check_type(at, dtype, allowed),
            Elements::Variable(name) => self.bind_variable(at, name, dtype),
        }
    }

    fn bind_variable(&mut self, at: usize, name: &'a str, dtype: DType) -> Result<()> {
        match self.types.iter().find(|known| known.0 == name) {
            Some(&(_, known, _)) if known == dtype => Ok(()),
            Some(&(_, known, source)) => {
                let source = &self.schema.parameters[source].name;
                Err(self.refusal(at, format_args!("holds {dtype}, and must hold {known} like `{source}`")))
            }
            None => {
                self.types.push((name, dtype, at));
                self.check_type(at, dtype, &self.variable(name)?.allowed)
            }
        }
    }

    fn variable(&self, name: &str) -> Result<&'a super::schema::Variable> {
        self.schema.variable(name).ok_or_else(|| self.schema.mistake(format_args!("`{name}` is no type variable")))
    }

    /// The type that a variable stands for.
    pub fn dtype(&self, name: &str) -> Result<DType> {
        let known = |name: &str| self.types.iter().find(|known| known.0 == name).map(|known| known.1);
        let variable = self.variable(name)?;
        let followed = variable.follows.as_deref().and_then(known).and_then(|own| {
            let alike = || variable.allowed.iter().copied().find(|it| it.is_float() == own.is_float());
            if variable.allowed.contains(&own) { Some(own) } else { alike() }
        });
        known(name).or(followed).or(variable.allowed.first().copied()).ok_or_else(|| self.schema.mistake("no types"))
    }

    /// Whether `sizes` fit.
    fn bind_axis(&mut self, at: usize, axis: &'a Axis, sizes: &[S]) -> Result<bool> {
        let is_one = |size: &S| size.equals(&1.into());
        let Some(name) = axis.name() else {
            let expected = self.evaluate(&axis.size)?;
            return Ok(sizes.iter().all(|size| size.equals(&expected) || axis.broadcasts && is_one(size)));
        };
        let Some(known) = self.axes.iter_mut().find(|known| known.name == name) else {
            if name != "_" {
                let sizes = if sizes.is_empty() && !axis.is_run { vec![1.into()] } else { sizes.to_vec() };
                self.axes.push(Binding { name, sizes, source: at, is_open: axis.broadcasts });
            }
            return Ok(true);
        };
        let is_open = known.is_open && axis.broadcasts;
        if is_open {
            let extra = sizes.len().saturating_sub(known.sizes.len());
            known.sizes.splice(..0, sizes[..extra].iter().cloned());
        }
        if sizes.len() > known.sizes.len() || sizes.len() < known.sizes.len() && !axis.broadcasts {
            return Ok(false);
        }
        Ok(known.sizes.iter_mut().rev().zip(sizes.iter().rev()).all(|(known, size)| {
            if is_open && is_one(known) {
                *known = size.clone();
            }
            axis.broadcasts && is_one(size) || size.equals(known)
        }))
    }

    /// The sizes of an axis or a run.
    pub fn sizes(&self, name: &str) -> Result<&[S]> {
        self.binding(name).map(|known| known.sizes.as_slice())
    }

    fn binding(&self, name: &str) -> Result<&Binding<'a, S>> {
        self.axes.iter().find(|known| known.name == name).ok_or_else(|| match self.schema.find(name) {
            Some(at) => self.refusal(at, "must be given"),
            None => self.schema.mistake(format_args!("no argument of this call gives the size `{name}`")),
        })
    }

    fn evaluate(&self, size: &Expr) -> Result<S> {
        let (operation, [left, right]) = match size {
            &Expr::Number(number) => return Ok(number.into()),
            Expr::Name(name) => {
                return Ok(self
                    .sizes(name)?
                    .iter()
                    .cloned()
                    .reduce(|a, b| a.apply(Arithmetic::Multiply, &b))
                    .unwrap_or(1.into()));
            }
            Expr::Apply(operation, sides) => (*operation, &**sides),
        };
        let (a, b) = (self.evaluate(left)?, self.evaluate(right)?);
        let divides = matches!(operation, Arithmetic::Divide | Arithmetic::FloorDivide);
        let result = (!divides || S::from(0).is_less(&b)).then(|| a.apply(operation, &b));
        let is_exact = |it: &S| operation != Arithmetic::Divide || it.apply(Arithmetic::Multiply, &b).equals(&a);
        result.filter(is_exact).ok_or_else(|| {
            let source = size.names().last().and_then(|name| self.binding(name).ok()).map_or(0, |it| it.source);
            self.refusal(source, format_args!("must make {size} a whole number, and that is {a:?} / {b:?}"))
        })
    }

    fn shape(&self, pattern: &Pattern) -> Result<Vec<S>> {
        let mut shape = Vec::new();
        for axis in &pattern.axes {
            match axis.name() {
                Some(name) => shape.extend_from_slice(self.sizes(name)?),
                None => shape.push(self.evaluate(&axis.size)?),
            }
        }
        Ok(shape)
    }

    #[cold]
    fn misfit(&self, at: usize, pattern: &Pattern, axis: Option<&Axis>) -> Error {
        let parameter = &self.schema.parameters[at];
        let found: Vec<_> = self.values[at].tensor().iter().flat_map(|it| &it.shape).map(S::hint).collect();
        let explain = |name: &str| {
            let Binding { sizes, source, .. } = self.binding(name).ok()?;
            let size = if axis?.is_run { format!("{sizes:?}") } else { format!("{:?}", sizes.first()?) };
            Some(format!(", where {name} is {size} as in `{}`", self.schema.parameters[*source].name))
        };
        let expected = match self.shape(pattern) {
            Ok(shape) if parameter.is_result() => format!("{shape:?}"),
            _ => {
                let reasons = axis.iter().flat_map(|axis| axis.size.names()).filter_map(explain);
                pattern.text.replace('#', "1 or ").replace("1 or ...", "...") + &reasons.collect::<String>()
            }
        };
        self.schema.checker().bad_shape(&parameter.name, &found, expected)
    }

    /// The result at this position, if it is one that the call has.
    pub fn result(&self, at: usize) -> Result<Option<NewTensor<S>>> {
        let (schema, parameter) = (self.schema, &self.schema.parameters[at]);
        let Some(pattern) = schema.pattern(parameter, self.values).filter(|_| parameter.is_result()) else {
            return Ok(None);
        };
        let dtype = match &pattern.elements {
            Elements::Variable(name) => self.dtype(name)?,
            Elements::OneOf(allowed) => *allowed.first().ok_or_else(|| schema.mistake("no types"))?,
        };
        let shape = match self.values[at].tensor() {
            Some(given) => given.shape.clone(),
            None => self.shape(pattern)?,
        };
        if shape.iter().any(|size| size.is_less(&0.into())) {
            return Err(self.refusal(at, format_args!("would have the shape {} = {shape:?}", pattern.text)));
        }
        let model = parameter.like.as_ref().and_then(|name| self.values[schema.find(name)?].tensor());
        let strides = dense_strides(&shape, model.filter(|model| model.strides.len() == shape.len()));
        let is_asked = parameter.returned_if.as_ref().is_some_and(|condition| schema.holds(condition, self.values));
        Ok(Some(NewTensor { dtype, shape, strides, is_returned: parameter.role == Role::Result || is_asked }))
    }
}
