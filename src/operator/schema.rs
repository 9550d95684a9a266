//! What an operator takes and gives, as data.

use serde::{Deserialize, Serialize};

use super::error::{Check, intern, invalid};
use super::pattern::{Condition, Elements, Pattern, dtypes, is_name};
use super::{Result, Value};
use crate::DType;

/// What a [`Parameter`] is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Role {
    /// A tensor that is read.
    Input,
    /// A tensor that is read and written in place.
    Updated,
    /// An input of random bits, which PyTorch draws from its generator if the caller gives none.
    Seed,
    /// A tensor that is written, and returned.
    Result,
    /// A result that is made only for the gradient, or for a caller who asks.
    Saved,
    /// True or false.
    Flag,
    /// An integer.
    Int,
    /// A real number.
    Float,
    /// One of these names, or any text if there are none.
    Choice(Vec<String>),
    /// The element type that this variable stands for.
    DType(String),
}

/// What PyTorch's autocast does to the inputs whose type is a variable that allows the new one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Autocast {
    /// Those that share a variable get the widest of their types.
    #[default]
    Promote,
    /// They get the 16-bit type, as for a matrix product.
    Lower,
    /// They become `f32`.
    Float32,
}

/// A tensor's type, in the calls for which a condition holds.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Form {
    pub pattern: Pattern,
    pub condition: Option<Condition>,
}

/// An argument or a result.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Parameter {
    /// Its name.
    pub name: String,
    /// What it is.
    pub role: Role,
    /// Whether a call may leave it out.
    pub is_optional: bool,
    /// Whether Python takes it only by name.
    pub is_keyword: bool,
    pub(super) default: Value<()>,
    pub(super) forms: Vec<Form>,
    /// The input whose order of axes in memory a new result gets.
    pub(super) like: Option<String>,
    pub(super) returned_if: Option<Condition>,
    /// For an input: the cotangent, or the result of the backward operator, that is its gradient.
    pub(super) gradient: Option<String>,
    /// For a saved tensor: the inputs whose gradients need it. With none, all do.
    pub(super) saved_for: Vec<String>,
    /// Whether autocast leaves it alone.
    pub(super) is_uncast: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Variable {
    pub name: String,
    pub allowed: Vec<DType>,
    /// The variable whose type it takes, if no argument decides and it allows that. Otherwise it takes its first.
    pub follows: Option<String>,
}

/// Axes that can be split, all in the same proportion, into calls that know nothing of each other.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Parallel {
    pub axes: Vec<String>,
    pub condition: Option<Condition>,
}

/// An operator's parameters and results, with their types and shapes, and its rules for the frameworks.
///
/// A mistake in it, such as a type that does not parse, is the error of [`check`](Self::check) and of every call.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Schema {
    name: String,
    doc: String,
    pub(super) parameters: Vec<Parameter>,
    pub(super) variables: Vec<Variable>,
    pub(super) parallel: Vec<Parallel>,
    pub(super) backward: Option<String>,
    pub(super) autocast: Autocast,
    takes_keywords: bool,
    mistake: Option<String>,
}

impl Parameter {
    /// Whether it is a tensor.
    pub fn is_tensor(&self) -> bool {
        !self.forms.is_empty()
    }

    /// Whether a call makes it.
    pub fn is_result(&self) -> bool {
        matches!(self.role, Role::Result | Role::Saved)
    }

    /// Whether a call writes it.
    pub fn is_written(&self) -> bool {
        self.is_result() || self.role == Role::Updated
    }

    /// Its value in a call that leaves it out.
    pub fn default<T>(&self) -> Value<T> {
        self.default.with_tensor(|()| None)
    }
}

impl Schema {
    /// `doc` becomes the Python function's.
    pub fn new(name: &str, doc: &str) -> Self {
        Self {
            name: name.to_owned(),
            doc: doc.to_owned(),
            parameters: Vec::new(),
            variables: Vec::new(),
            parallel: Vec::new(),
            backward: None,
            autocast: Autocast::default(),
            takes_keywords: false,
            mistake: None,
        }
    }

    fn edit(mut self, change: impl FnOnce(&mut Self) -> Result<(), String>) -> Self {
        let mistake = change(&mut self).err();
        Self { mistake: self.mistake.or(mistake), ..self }
    }

    fn edit_last(self, change: impl FnOnce(&mut Parameter) -> Result<(), String>) -> Self {
        self.edit(|schema| change(schema.parameters.last_mut().ok_or("a modifier comes before any parameter")?))
    }

    fn add(mut self, name: &str, role: Role, default: Value<()>) -> Self {
        self.parameters.push(Parameter {
            name: name.to_owned(),
            is_optional: default.is_given() || matches!(role, Role::Saved | Role::DType(_)),
            is_keyword: self.takes_keywords,
            role,
            default,
            forms: Vec::new(),
            like: None,
            returned_if: None,
            gradient: None,
            saved_for: Vec::new(),
            is_uncast: false,
        });
        self
    }

    /// Declares a type variable, such as `("T", "bf16|f16")`. All the tensors that name it hold the same type.
    pub fn types(self, variable: &str, allowed: &str) -> Self {
        self.edit(|schema| {
            schema.variables.push(Variable { name: variable.to_owned(), allowed: dtypes(allowed)?, follows: None });
            Ok(())
        })
    }

    /// Where no argument decides the last type variable, it is this other one if it allows that, and else its first type.
    pub fn following(self, variable: &str) -> Self {
        self.edit(|schema| {
            schema.variables.last_mut().ok_or("`following` comes before `types`")?.follows = Some(variable.to_owned());
            Ok(())
        })
    }

    /// A tensor that is read, with a type such as `T[..., n]`.
    pub fn input(self, name: &str, pattern: &str) -> Self {
        self.add(name, Role::Input, Value::None).or(pattern)
    }

    /// A tensor that is read and written in place. A call that is given one has no gradient.
    pub fn updated(self, name: &str, pattern: &str) -> Self {
        self.add(name, Role::Updated, Value::None).or(pattern)
    }

    /// An `i64[1]` of random bits. PyTorch draws it on the device, so each replay of a graph has new ones.
    pub fn seed(self, name: &str) -> Self {
        self.add(name, Role::Seed, Value::None).or("i64[1]")
    }

    /// A tensor that is written whole, and returned.
    pub fn result(self, name: &str, pattern: &str) -> Self {
        self.add(name, Role::Result, Value::None).or(pattern)
    }

    /// A result that is made only for the gradient, or for a caller who passes a tensor for it.
    pub fn saved(self, name: &str, pattern: &str) -> Self {
        self.add(name, Role::Saved, Value::None).or(pattern)
    }

    /// In a backward operator: the flag `needs_<input>`, and the result `d_<input>` that is made if that is set.
    pub fn gradient_of(self, input: &str, pattern: &str) -> Self {
        let flag = format!("needs_{input}");
        self.keywords().flag(&flag, true).result(&format!("d_{input}"), pattern).when(&flag).optional()
    }

    /// True or false.
    pub fn flag(self, name: &str, default: bool) -> Self {
        self.add(name, Role::Flag, Value::Bool(default))
    }

    /// An integer, which sizes may name. With no default it must be given, unless it is [`optional`](Self::optional).
    pub fn int(self, name: &str, default: impl Into<Option<i64>>) -> Self {
        self.add(name, Role::Int, default.into().map_or(Value::None, Value::Int))
    }

    /// A real number, with a default as for [`int`](Self::int).
    pub fn float(self, name: &str, default: impl Into<Option<f64>>) -> Self {
        self.add(name, Role::Float, default.into().map_or(Value::None, Value::Float))
    }

    /// One of these names, with a default as for [`int`](Self::int).
    pub fn choice<'a>(self, name: &str, choices: &[&str], default: impl Into<Option<&'a str>>) -> Self {
        let role = Role::Choice(choices.iter().map(|&choice| choice.to_owned()).collect());
        self.add(name, role, default.into().map_or(Value::None, Value::from))
    }

    /// An optional string.
    pub fn text(self, name: &str) -> Self {
        self.choice(name, &[], None).optional()
    }

    /// An optional element type, which decides this type variable.
    pub fn dtype(self, name: &str, variable: &str) -> Self {
        self.add(name, Role::DType(variable.to_owned()), Value::None)
    }

    /// Python takes the parameters after this only by name.
    pub fn keywords(self) -> Self {
        Self { takes_keywords: true, ..self }
    }

    /// A call may leave the last parameter out.
    pub fn optional(self) -> Self {
        self.edit_last(|last| {
            last.is_optional = true;
            Ok(())
        })
    }

    /// The last tensor has its last type only under this condition. Where it has none, it is absent.
    ///
    /// A condition joins tests with `&` and `|`. A test is `name == choice`, `name != choice`, `!name`, or `name`, which
    /// holds for an input that is given and is not false or zero.
    pub fn when(self, condition: &str) -> Self {
        self.edit_last(|last| {
            last.forms.last_mut().ok_or("`when` follows no tensor")?.condition = Some(Condition::parse(condition)?);
            Ok(())
        })
    }

    /// Another type for the last tensor, in the calls that no earlier [`when`](Self::when) takes.
    pub fn or(self, pattern: &str) -> Self {
        self.edit_last(|last| {
            last.forms.push(Form { pattern: Pattern::parse(pattern)?, condition: None });
            Ok(())
        })
    }

    /// The last result, where a framework makes it, is dense with its axes in the order of this input's strides. Its
    /// last axis stays last.
    pub fn like(self, input: &str) -> Self {
        self.edit_last(|last| {
            last.like = Some(input.to_owned());
            Ok(())
        })
    }

    /// The last [`saved`](Self::saved) tensor is also returned under this condition.
    pub fn returned_if(self, condition: &str) -> Self {
        self.edit_last(|last| Condition::parse(condition).map(|condition| last.returned_if = Some(condition)))
    }

    /// The last [`saved`](Self::saved) tensor is made only if this input, or another that is named so, needs a gradient.
    pub fn saved_for(self, input: &str) -> Self {
        self.edit_last(|last| {
            last.saved_for.push(input.to_owned());
            Ok(())
        })
    }

    /// Autocast leaves the last input alone.
    pub fn uncast(self) -> Self {
        self.edit_last(|last| {
            last.is_uncast = true;
            Ok(())
        })
    }

    /// The gradient of the last input is this cotangent, or this result of the backward operator, and costs no copy.
    pub fn gradient_is(self, tensor: &str) -> Self {
        self.edit_last(|last| {
            last.gradient = Some(tensor.to_owned());
            Ok(())
        })
    }

    /// The operator that gives the gradient. Its parameters get, by name, this one's arguments and results, and the
    /// cotangent `d_<result>`, which is zeros where it is missing and not optional. Its result `d_<input>` is the gradient
    /// of that input.
    pub fn backward(self, operator: &str) -> Self {
        Self { backward: Some(operator.to_owned()), ..self }
    }

    /// What PyTorch's autocast does.
    pub fn autocast(self, autocast: Autocast) -> Self {
        Self { autocast, ..self }
    }

    /// A call can be split along this axis, or each axis of this run, into independent calls. Several names, such as
    /// `heads kv_heads`, are split together. An input without the axis goes whole to each call, and a result without it
    /// is the sum of theirs. `vmap` and sharding use this.
    pub fn parallel(self, axes: &str) -> Self {
        self.add_parallel(axes, None)
    }

    /// The same, but only under a condition.
    pub fn parallel_if(self, axes: &str, condition: &str) -> Self {
        self.add_parallel(axes, Some(condition))
    }

    fn add_parallel(self, axes: &str, condition: Option<&str>) -> Self {
        self.edit(|schema| {
            let axes = axes.split_whitespace().map(|axis| axis.trim_start_matches('*').to_owned()).collect();
            schema.parallel.push(Parallel { axes, condition: condition.map(Condition::parse).transpose()? });
            Ok(())
        })
    }

    /// The operator's name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What the operator does.
    pub fn doc(&self) -> &str {
        &self.doc
    }

    /// Its arguments and results, in the order in which they were declared.
    pub fn parameters(&self) -> &[Parameter] {
        &self.parameters
    }

    /// The position of the parameter of this name.
    pub fn position(&self, name: &str) -> Result<usize> {
        self.find(name).ok_or_else(|| {
            let known = self.parameters.iter().map(|it| it.name.as_str()).collect::<Vec<_>>().join(", ");
            invalid(format!("{}: there is no parameter `{name}`; there are {known}", self.name))
        })
    }

    pub(super) fn find(&self, name: &str) -> Option<usize> {
        self.parameters.iter().position(|parameter| parameter.name == name)
    }

    pub(super) fn checker(&self) -> Check {
        Check(intern(&self.name))
    }

    pub(super) fn variable(&self, name: &str) -> Option<&Variable> {
        self.variables.iter().find(|variable| variable.name == name)
    }

    pub(super) fn mistake(&self, mistake: impl std::fmt::Display) -> super::Error {
        invalid(format!("the schema of `{}` has a mistake: {mistake}", self.name))
    }

    /// Fails if the builder met a mistake.
    pub(super) fn check_syntax(&self) -> Result<()> {
        self.mistake.as_ref().map_or(Ok(()), |mistake| Err(self.mistake(mistake)))
    }

    /// Fails if it does not parse, or uses a name that it does not declare.
    pub fn check(&self) -> Result<()> {
        self.check_syntax()?;
        let require = |holds: bool, name: &str, problem: &str| match holds {
            true => Ok(()),
            false => Err(self.mistake(format_args!("`{name}` {problem}"))),
        };
        require(is_name(&self.name), &self.name, "is not a name")?;
        let forms = || self.parameters.iter().flat_map(|parameter| &parameter.forms);
        let has_axis = |name: &str| forms().flat_map(|form| &form.pattern.axes).any(|axis| axis.name() == Some(name));
        for (at, Parameter { name, role, like, saved_for, .. }) in self.parameters.iter().enumerate() {
            require(is_name(name) && self.find(name) == Some(at), name, "is declared twice, or is not a name")?;
            require(
                !["stream", "save"].contains(&name.as_str()) && !name.starts_with('_'),
                name,
                "is a name that the bindings use",
            )?;
            like.iter().chain(saved_for).try_for_each(|it| require(self.find(it).is_some(), it, "is no parameter"))?;
            if let Role::DType(variable) = role {
                require(self.variable(variable).is_some(), variable, "is no type variable")?;
            }
        }
        for Form { pattern, .. } in forms() {
            if let Elements::Variable(variable) = &pattern.elements {
                require(self.variable(variable).is_some(), variable, "is no type variable")?;
            }
            for name in pattern.axes.iter().flat_map(|axis| axis.size.names()) {
                require(has_axis(name) || self.find(name).is_some(), name, "is neither an axis nor a parameter")?;
            }
        }
        let conditions = (forms().map(|form| &form.condition))
            .chain(self.parameters.iter().map(|parameter| &parameter.returned_if))
            .chain(self.parallel.iter().map(|parallel| &parallel.condition));
        for test in conditions.flatten().flat_map(|condition| condition.any.iter().flatten()) {
            let role = &self.parameters[self.position(&test.name)?].role;
            let has = |choice| matches!(role, Role::Choice(all) if all.contains(choice));
            test.choice.iter().try_for_each(|choice| require(has(choice), choice, "is not among the choices"))?;
        }
        self.parallel.iter().flat_map(|it| &it.axes).try_for_each(|axis| require(has_axis(axis), axis, "is no axis"))
    }
}
