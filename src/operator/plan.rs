//! What an operator's function sees: the arguments of one call, the GPU's abilities, and a place for launches.

use std::any::{TypeId, type_name};
use std::cell::RefCell;
use std::fmt::Debug;
use std::hash::Hash;
use std::marker::PhantomData;
use std::sync::Arc;

use mosaic_dsl::KernelDef;
use mosaic_runtime::{Arg, Grid, View, ViewMut};

use super::error::invalid;
use super::kernels::{Code, Request};
use super::shapes::Bound;
use super::target::Target;
use super::{Args, Check, FromValue, Operand, Operator, Result, Role, VECTOR_BYTES, Value, absent, is_copyable};
use crate::pack::Sought;
use crate::{Arch, Argument, DType, Element, Feature, Features, PlannedArgs};

/// Where launches go: into a recording, or straight to a stream.
pub(super) trait Sink {
    fn launch(&self, code: &Arc<Code>, grid: Grid, args: &[Arg<'_>]) -> Result<()>;
    /// Bytes that start at a multiple of 256.
    fn scratch(&self, bytes: usize) -> Result<Operand<'_>>;
    /// Runs `step`, whose scratch memory may serve again after it.
    fn scoped(&self, step: &mut dyn FnMut() -> Result<()>) -> Result<()>;
}

/// One call of an operator, as its function turns it into launches.
///
/// Its views have the real shapes and strides, and addresses that are right only modulo 16. So the launches serve every
/// call that differs only in where its tensors are.
pub struct Plan<'a> {
    pub(super) target: &'a dyn Target,
    pub(super) sink: &'a dyn Sink,
    check: Check,
    call: Option<Call<'a>>,
    /// Each tensor that is to get the contents of its stand-in at the end.
    write_backs: RefCell<Vec<[Operand<'static>; 2]>>,
}

#[derive(Clone, Copy)]
struct Call<'a> {
    operator: &'a Operator,
    values: &'a [Value<Operand<'a>>],
    bound: &'a Bound<'a, i64>,
}

/// A kernel that a [`Plan`] can launch, whose run-time parameters are `S`.
pub struct PlannedKernel<'a, S> {
    sink: &'a dyn Sink,
    code: Arc<Code>,
    signature: PhantomData<fn(S)>,
}

impl<S> PlannedKernel<'_, S> {
    /// Adds a launch to the plan, with a tuple of arguments as for [`Kernel::launch`](crate::Kernel::launch).
    pub fn launch<A: Argument<S>>(&self, grid: Grid, arguments: A) -> Result<()> {
        let mut list = PlannedArgs::default();
        arguments.plan(&mut list);
        submit(self.sink, &self.code, grid, list)
    }
}

fn submit(sink: &dyn Sink, code: &Arc<Code>, grid: Grid, list: PlannedArgs<'_>) -> Result<()> {
    sink.launch(code, grid, &list.untyped()?)
}

impl<'a> Plan<'a> {
    /// Runs `body` on a plan that has no named arguments.
    pub(super) fn bare(
        (target, sink): (&'a dyn Target, &'a dyn Sink),
        check: Check,
        body: impl FnOnce(&Plan<'_>) -> Result<()>,
    ) -> Result<()> {
        Self { target, sink, check, call: None, write_backs: RefCell::default() }.fill_in(body)
    }

    /// Checks a call that has a value for each parameter, and plans it.
    pub(super) fn call(
        (target, sink): (&dyn Target, &dyn Sink),
        operator: &Operator,
        values: &[Value<Operand<'_>>],
    ) -> Result<()> {
        let (schema, check) = (operator.schema(), Check(operator.name));
        let metas: Vec<_> = values.iter().map(|value| value.with_tensor(|tensor| Some(tensor.meta()))).collect();
        let bound = Bound::new(schema, &metas)?;
        for (at, (parameter, value)) in schema.parameters().iter().zip(values).enumerate() {
            match value.tensor() {
                None if parameter.role == Role::Result && !parameter.is_optional && schema.has_tensor(at, values) => {
                    return Err(check.bad_value(&parameter.name, "must be given"));
                }
                Some(tensor) if parameter.is_written() && !tensor.raw().is_writable() => {
                    return Err(check.bad_value(&parameter.name, "is read-only"));
                }
                _ => {}
            }
        }
        let call = Some(Call { operator, values, bound: &bound });
        Plan { target, sink, check, call, write_backs: RefCell::default() }.fill_in(&*operator.planner)
    }

    fn fill_in(self, body: impl FnOnce(&Plan<'_>) -> Result<()>) -> Result<()> {
        body(&self)?;
        self.write_backs.take().iter().rev().try_for_each(|[to, from]| self.copy_operand(to, from))
    }

    fn called(&self) -> Result<Call<'a>> {
        self.call.ok_or_else(|| invalid(format!("{}: this plan has no named arguments", self.check.0)))
    }

    /// A value for each of the schema's parameters.
    pub(super) fn values(&self) -> Result<&'a [Value<Operand<'a>>]> {
        Ok(self.called()?.values)
    }

    /// The argument of this name, to pass on to [`run`](Self::run).
    pub fn value(&self, name: &str) -> Result<Value<Operand<'_>>> {
        let Call { operator, values, .. } = self.called()?;
        Ok(values[operator.schema.position(name)?].clone())
    }

    /// Whether the call has this argument, or wants this result.
    pub fn has(&self, name: &str) -> Result<bool> {
        Ok(self.value(name)?.is_given())
    }

    /// A scalar argument: `get::<f32>("epsilon")`, or `get::<Option<String>>("activation")`.
    pub fn get<V: FromValue>(&self, name: &str) -> Result<V> {
        let value = self.value(name)?;
        V::from_value(&value).ok_or_else(|| match value {
            Value::Int(number) => self.check.bad_value(name, format_args!("is {number}, which is out of range")),
            _ => self.check.bad_value(name, format_args!("must be a `{}`", std::any::type_name::<V>())),
        })
    }

    /// The type that a type variable of the schema stands for.
    pub fn dtype(&self, variable: &str) -> Result<DType> {
        self.called()?.bound.dtype(variable)
    }

    /// The size of a named axis, or the product of those of a run.
    pub fn size(&self, axis: &str) -> Result<usize> {
        Ok(self.called()?.bound.sizes(axis)?.iter().fold(1, |count, &size| count.saturating_mul(size as usize)))
    }

    /// A tensor as it was given, if it was.
    pub fn tensor(&self, name: &str) -> Result<Option<Operand<'_>>> {
        Ok(self.value(name)?.tensor().cloned())
    }

    /// A tensor with `N` axes, as [`merged`](Self::merged) gives it. One that is not given is empty.
    pub fn input<T: Element, const N: usize>(&self, name: &str) -> Result<View<'_, T, N>> {
        self.tensor(name)?.map_or_else(absent, |tensor| self.merged(&tensor))
    }

    /// A tensor with `N` axes, of which the first stands for all its leading ones. If their strides do not allow that, it
    /// is a copy. Axes of size 1 are added at the front of too few.
    pub fn merged<'b, T: Element, const N: usize>(&'b self, tensor: &Operand<'b>) -> Result<View<'b, T, N>> {
        match tensor.with_rank(N) {
            Some(merged) => merged.view(),
            None => self.stand_in(tensor, false, [true, false])?.with_rank(N).as_ref().unwrap_or(tensor).view(),
        }
    }

    /// A result or an updated tensor, as for [`input`](Self::input). A copy is written back at the end of the plan.
    pub fn output<T: Element, const N: usize>(&self, name: &str) -> Result<ViewMut<'_, T, N>> {
        let Some(tensor) = self.tensor(name)? else { return self.scratch([0; N]) };
        let schema = self.called()?.operator.schema();
        let is_read = schema.parameters()[schema.position(name)?].role == Role::Updated;
        match tensor.with_rank(N) {
            Some(merged) => merged.view_mut(),
            None => self.stand_in(&tensor, false, [is_read, true])?.with_rank(N).unwrap_or(tensor).view_mut(),
        }
    }

    /// The view if it is `Aligned` and TMA can take it, and else a copy that is so.
    pub fn aligned<'b, T: Element, const N: usize>(&'b self, view: View<'b, T, N>) -> Result<View<'b, T, N>> {
        if is_copyable(&view) { Ok(view) } else { self.stand_in(&view.into(), true, [true, false])?.view() }
    }

    /// The same for a view that is written. A copy has its contents if it `is_read`, and is written back at the end.
    pub fn aligned_mut<'b, T: Element, const N: usize>(
        &'b self,
        view: ViewMut<'b, T, N>,
        is_read: bool,
    ) -> Result<ViewMut<'b, T, N>> {
        if is_copyable(&view) { Ok(view) } else { self.stand_in(&view.into(), true, [is_read, true])?.view_mut() }
    }

    fn stand_in(&self, tensor: &Operand<'_>, pads: bool, [is_read, is_written]: [bool; 2]) -> Result<Operand<'_>> {
        let multiple = if pads { VECTOR_BYTES / tensor.dtype().size() } else { 1 };
        let copy = self.padded_scratch(tensor.dtype(), tensor.shape(), multiple)?;
        if is_read {
            self.copy_operand(&copy, tensor)?;
        }
        if is_written {
            // SAFETY: a plan's tensors, and its scratch memory, last until `fill_in` has used these.
            self.write_backs.borrow_mut().push([tensor, &copy].map(|it| unsafe { Operand::unbound(it.raw()) }));
        }
        Ok(copy)
    }

    /// A row-major tensor of unspecified contents, which lasts for the call.
    pub fn scratch<T: Element, const N: usize>(&self, shape: [usize; N]) -> Result<ViewMut<'_, T, N>> {
        self.scratch_of(T::DTYPE, &shape)?.view_mut()
    }

    /// The same, where the type and the rank are values.
    pub fn scratch_of(&self, dtype: DType, shape: &[usize]) -> Result<Operand<'_>> {
        self.padded_scratch(dtype, shape, 1)
    }

    /// Its rows start at a multiple of this many elements.
    fn padded_scratch(&self, dtype: DType, shape: &[usize], multiple: usize) -> Result<Operand<'_>> {
        let (mut strides, mut count) = (vec![0; shape.len()], 1usize);
        for (stride, &size) in strides.iter_mut().zip(shape).rev() {
            *stride = count as isize;
            count = count.saturating_mul(size.max(1)).checked_next_multiple_of(multiple).unwrap_or(usize::MAX);
        }
        let bytes = if shape.contains(&0) { 0 } else { count.saturating_mul(dtype.size()) };
        // SAFETY: it has that many bytes.
        Ok(unsafe { self.sink.scratch(bytes)?.part(0, dtype, shape, &strides) })
    }

    /// Adds a launch of the kernel that `define(config)` gives, as for [`kernel`](Self::kernel).
    pub fn launch<F, C, S>(&self, define: F, config: C, grid: Grid, arguments: impl Argument<S>) -> Result<()>
    where
        F: FnOnce(C) -> KernelDef<S> + 'static,
        C: Clone + Debug + Eq + Hash + Send + Sync + 'static,
    {
        let mut list = PlannedArgs::default();
        arguments.plan(&mut list);
        self.launch_request(Request::of(define, &config), grid, list)
    }

    fn launch_request(&self, request: Request<'_>, grid: Grid, list: PlannedArgs<'_>) -> Result<()> {
        submit(self.sink, &self.find_kernel(request)?, grid, list)
    }

    /// The kernel that `define(config)` gives, which is traced and compiled only once. `define` is a kernel function, or
    /// a closure that captures nothing, so that its type and `config` decide the kernel.
    pub fn kernel<F, C, S>(&self, define: F, config: C) -> Result<PlannedKernel<'_, S>>
    where
        F: FnOnce(C) -> KernelDef<S> + 'static,
        C: Clone + Debug + Eq + Hash + Send + Sync + 'static,
    {
        Ok(PlannedKernel {
            sink: self.sink,
            code: self.find_kernel(Request::of(define, &config))?,
            signature: PhantomData,
        })
    }

    /// The kernel that `define` gives, which is called only for a `key` and parameters that are new to this operator.
    pub fn kernel_by_key<K, S>(&self, key: K, define: impl FnOnce() -> KernelDef<S>) -> Result<PlannedKernel<'_, S>>
    where
        K: Clone + Debug + Eq + Hash + Send + Sync + 'static,
        S: 'static,
    {
        // Outside an operator, the key says nothing of the closures that `define` may hold.
        let (operator, signature) = self.call.map(|call| (call.operator.id, type_name::<S>())).unzip();
        let (family, define) = ((operator, TypeId::of::<S>()), Box::new(|| define().__into_text()));
        let code = self.find_kernel(Request { family, key: &key, signature, define })?;
        Ok(PlannedKernel { sink: self.sink, code, signature: PhantomData })
    }

    fn find_kernel(&self, Request { family, key, signature, define }: Request<'_>) -> Result<Arc<Code>> {
        let code = self.target.kernels().get_or_make(family, key, || {
            let text = define();
            self.target.make(signature.into_iter().fold(Sought::of(&text)?, |sought, it| sought.labelled(it, key)))
        })?;
        self.target.observe(&code);
        Ok(code)
    }

    /// Adds the launches of another operator. Its scratch memory serves again afterwards.
    pub fn run(&self, operator: &Operator, args: Args<'_>) -> Result<()> {
        let values = args.in_order(operator.schema())?;
        self.sink.scoped(&mut || Plan::call((self.target, self.sink), operator, &values))
    }

    /// `best`, unless a [`Trial`](super::Trial) asks for one of the `others`, of which the most promising come first.
    pub fn choose<C: Debug + PartialEq>(&self, best: C, others: impl FnOnce() -> Vec<C>) -> C {
        match self.target.trial() {
            Some(trial) => trial.pick(best, others()),
            None => best,
        }
    }

    /// Makes errors that name this operator.
    pub fn check(&self) -> Check {
        self.check
    }

    /// The architecture that kernels are compiled for.
    pub fn arch(&self) -> Arch {
        self.target.card().arch
    }

    /// What that can do.
    pub fn features(&self) -> Features {
        Features::of(self.arch())
    }

    /// Whether kernels may use clusters and TMA.
    pub fn has_clusters(&self) -> bool {
        self.features().has(Feature::Clusters)
    }

    /// Whether its kernels must have been compiled ahead of time. An operator then chooses among a few configurations
    /// that serve every shape, and takes unusual layouts through [`aligned`](Self::aligned).
    pub fn is_precompiled(&self) -> bool {
        self.target.card().is_precompiled
    }

    /// Whether the call is planned only to make its kernels ready. An operator then also asks for those of calls with other
    /// sizes, if they are few.
    pub fn is_warming_up(&self) -> bool {
        self.target.card().is_warming_up
    }

    /// How many SMs the call may use.
    pub fn multiprocessors(&self) -> usize {
        self.target.card().multiprocessors
    }

    /// The most blocks that a cluster can have.
    pub fn max_cluster_blocks(&self) -> Result<usize> {
        Ok(self.target.clusters()?.most_blocks)
    }

    /// How many clusters of 1 to 8 blocks run at once on the SMs that the call may use, if each block takes a whole one.
    pub fn resident_clusters(&self) -> Result<[usize; 8]> {
        let all = self.target.clusters()?.resident;
        Ok(std::array::from_fn(|at| all[at].min(self.multiprocessors() / (at + 1))))
    }

    /// Lets a kernel that calls `grid::wait_for_previous` start early, where the GPU can do that.
    pub fn early(&self, grid: Grid) -> Grid {
        // Its blocks would wait on the very multiprocessors that a limit leaves free.
        if self.has_clusters() && !self.target.card().is_limited { grid.programmatic() } else { grid }
    }
}
