//! Kernels and their parameters.

use std::fmt;
use std::marker::PhantomData;

use crate::ir::{self, print, trace};
use crate::{Layout, Scalar, Tensor, TraceError, Val};

/// The type of a kernel's parameter. One may stand for any number of MLIR parameters.
#[diagnostic::on_unimplemented(
    message = "a kernel cannot take `{Self}` at run time",
    label = "not a number, `&Tensor` or `&mut Tensor`, or a tuple or an array of those",
    note = "mark the parameter `#[comptime]` to give it a value before the kernel is compiled"
)]
pub trait Param {
    /// What is kept while the kernel is traced.
    type Declared: 'static;
    /// What the kernel's body gets.
    type Lent<'a>;

    /// Declares its MLIR parameters, with [`ir::parameter`].
    #[track_caller]
    fn declare(name: &str) -> Self::Declared;

    /// Gives it to the body.
    fn lend(declared: &mut Self::Declared) -> Self::Lent<'_>;
}

#[diagnostic::do_not_recommend]
impl<T: Scalar> Param for T {
    type Declared = Val<T>;
    type Lent<'a> = Val<T>;

    fn declare(name: &str) -> Val<T> {
        // SAFETY: it has no attributes.
        Val::wrap(unsafe { ir::parameter(name, T::KIND.into(), &[]) })
    }

    fn lend(declared: &mut Val<T>) -> Val<T> {
        *declared
    }
}

macro_rules! tensors {
    ($access:literal $($mut:tt)?) => {
        impl<T: mosaic_abi::Element, const N: usize, L: Layout> Param for &$($mut)? Tensor<T, N, L> {
            type Declared = Tensor<T, N, L>;
            type Lent<'a> = &'a $($mut)? Tensor<T, N, L>;

            fn declare(name: &str) -> Self::Declared {
                Tensor::parameter(name, $access)
            }

            fn lend(declared: &mut Self::Declared) -> Self::Lent<'_> {
                declared
            }
        }
    };
}
tensors!("read");
tensors!("write" mut);

impl<P: Param, const N: usize> Param for [P; N] {
    type Declared = [P::Declared; N];
    type Lent<'a> = [P::Lent<'a>; N];

    fn declare(name: &str) -> Self::Declared {
        std::array::from_fn(|index| P::declare(&format!("{name}[{index}]")))
    }

    fn lend(declared: &mut Self::Declared) -> Self::Lent<'_> {
        declared.each_mut().map(P::lend)
    }
}

/// A kernel's run-time parameters: a tuple of up to 16 [`Param`]s.
pub trait Signature: Param {
    /// Declares each parameter under the name that `name` gives for its position.
    #[track_caller]
    fn declare_each(name: impl Fn(usize) -> String) -> Self::Declared;
}

macro_rules! tuple {
    ($($P:ident $_U:ident $index:tt)*) => {
        #[allow(clippy::unused_unit)]
        impl<$($P: Param),*> Param for ($($P,)*) {
            type Declared = ($($P::Declared,)*);
            type Lent<'a> = ($($P::Lent<'a>,)*);

            fn declare(name: &str) -> Self::Declared {
                Self::declare_each(|index| format!("{name}.{index}"))
            }

            fn lend(_declared: &mut Self::Declared) -> Self::Lent<'_> {
                ($($P::lend(&mut _declared.$index),)*)
            }
        }

        #[allow(clippy::unused_unit)]
        impl<$($P: Param),*> Signature for ($($P,)*) {
            fn declare_each(_name: impl Fn(usize) -> String) -> Self::Declared {
                ($($P::declare(&_name($index)),)*)
            }
        }
    };
}
crate::__for_each_tuple!(tuple);

/// A traced kernel whose run-time parameters are `S`. Calling a `#[kernel]` function gives one.
pub struct KernelDef<S> {
    text: KernelText,
    signature: PhantomData<fn(S)>,
}

/// A [`KernelDef`] without its type. A library has hundreds of those, and code that takes this is compiled only once.
#[doc(hidden)]
#[derive(Clone)]
pub struct KernelText {
    pub name: String,
    pub mlir: Result<String, TraceError>,
    /// Whether its body was built.
    pub is_traced: bool,
}

impl KernelText {
    #[track_caller]
    fn trace(name: &str, body: Box<dyn FnOnce() + '_>) -> Self {
        let mlir = trace::record(body).map(|trace| print::module(&trace, name));
        Self { name: name.to_owned(), mlir, is_traced: true }
    }

    #[track_caller]
    fn untraced(name: &str) -> Self {
        let message = format!("the source of `{name}` was left out; turn on the feature `trace` of mosaic-kernels");
        let mlir = Err(TraceError::new(message, std::panic::Location::caller()));
        Self { name: name.to_owned(), mlir, is_traced: false }
    }
}

impl<S: Signature> KernelDef<S> {
    /// Traces `body`. `names` are those of the parameters, for messages.
    #[track_caller]
    pub fn trace(name: &str, names: &[&str], body: impl for<'a> FnOnce(S::Lent<'a>)) -> Self {
        let name_of = |index: usize| names.get(index).map_or_else(|| index.to_string(), |&name| name.to_owned());
        Self::__trace(name, || body(S::lend(&mut S::declare_each(name_of))))
    }
}

impl<S> KernelDef<S> {
    /// Traces a body that declares the parameters itself, so that rustc reports a bad type where it is written.
    #[doc(hidden)]
    #[track_caller]
    pub fn __trace(name: &str, body: impl FnOnce()) -> Self {
        Self { text: KernelText::trace(name, Box::new(body)), signature: PhantomData }
    }

    /// A kernel whose body was left out of the build.
    #[doc(hidden)]
    #[track_caller]
    pub fn __untraced(name: &str) -> Self {
        Self { text: KernelText::untraced(name), signature: PhantomData }
    }

    #[doc(hidden)]
    pub fn __into_text(self) -> KernelText {
        self.text
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.text.name
    }

    /// A `gpu.module` with the kernel in it, or the first mistake that tracing found. The same kernel always gives
    /// the same text.
    pub fn mlir(&self) -> Result<&str, TraceError> {
        self.text.mlir.as_deref().map_err(Clone::clone)
    }
}

impl<S> Clone for KernelDef<S> {
    fn clone(&self) -> Self {
        Self { text: self.text.clone(), signature: PhantomData }
    }
}

impl<S> fmt::Debug for KernelDef<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("KernelDef").field("name", &self.text.name).finish_non_exhaustive()
    }
}

/// A [`KernelDef`], or a `#[kernel]` function that has no `#[comptime]` parameters.
#[diagnostic::on_unimplemented(
    message = "this is not a kernel, or it still needs its `#[comptime]` arguments",
    note = "call a kernel that has `#[comptime]` parameters with their values: `reduce(256)`"
)]
pub trait IntoKernelDef {
    /// Its run-time parameters.
    type Signature;

    /// Traces it, if that has not happened.
    fn into_kernel_def(self) -> KernelDef<Self::Signature>;
}

impl<S> IntoKernelDef for KernelDef<S> {
    type Signature = S;

    fn into_kernel_def(self) -> Self {
        self
    }
}

#[diagnostic::do_not_recommend]
impl<S, F: FnOnce() -> KernelDef<S>> IntoKernelDef for F {
    type Signature = S;

    fn into_kernel_def(self) -> KernelDef<S> {
        self()
    }
}

/// What a kernel demands of its launches, which refuse anything else. `#[kernel(threads = 256)]` calls these.
pub mod require {
    use crate::ir;

    /// Sizes along x, y and z: a number, or an array of up to three. Missing sizes are 1.
    pub trait Sizes {
        /// All three.
        fn xyz(self) -> [usize; 3];
    }

    impl Sizes for usize {
        fn xyz(self) -> [usize; 3] {
            [self, 1, 1]
        }
    }

    impl<const N: usize> Sizes for [usize; N] {
        fn xyz(self) -> [usize; 3] {
            const { assert!(N <= 3, "a launch has three axes") };
            std::array::from_fn(|axis| self.get(axis).copied().unwrap_or(1))
        }
    }

    /// [`Sizes`], or an `Option` of them. With `None`, each launch chooses.
    pub trait ClusterSizes {
        /// All three, if the kernel fixes them.
        fn declared(self) -> Option<[usize; 3]>;
    }

    impl<S: Sizes> ClusterSizes for S {
        fn declared(self) -> Option<[usize; 3]> {
            Some(self.xyz())
        }
    }

    impl<S: Sizes> ClusterSizes for Option<S> {
        fn declared(self) -> Option<[usize; 3]> {
            self.map(Sizes::xyz)
        }
    }

    const ANY_CLUSTER: &str = "mosaic.any_cluster";

    #[track_caller]
    fn sizes(attribute: &str, what: &str, [x, y, z]: [usize; 3], most: usize) {
        if !(1..=most).contains(&x.saturating_mul(y).saturating_mul(z)) {
            ir::error(format!("{what}, and this one has {x}x{y}x{z}"));
        }
        // SAFETY: a launch refuses other sizes.
        unsafe { ir::kernel_attribute(attribute, format!("array<i32: {x}, {y}, {z}>")) };
    }

    /// What [`sizes`] has set this attribute to.
    #[track_caller]
    pub(crate) fn declared(attribute: &str) -> Option<[usize; 3]> {
        let text = ir::with(|trace| trace.attributes.get(attribute).cloned())?;
        let sizes = text.strip_prefix("array<i32: ")?.strip_suffix('>')?.split(", ").map(|size| size.parse().ok());
        sizes.collect::<Option<Vec<usize>>>()?.try_into().ok()
    }

    /// The size of a block. Knowing it, the compiler budgets registers for it and folds `block::size()`.
    #[track_caller]
    pub fn threads(threads: impl Sizes) {
        sizes("known_block_size", "a block has 1 to 1024 threads", threads.xyz(), 1024);
    }

    /// How many blocks must fit on a multiprocessor at once. Each thread may use all the registers that this leaves it,
    /// and no more. Without it the assembler chooses, and may spill to fit more blocks.
    #[track_caller]
    pub fn resident(blocks: usize) {
        if !(1..=32).contains(&blocks) {
            ir::error(format!("an SM holds 1 to 32 blocks, not {blocks}"));
        }
        // SAFETY: it changes only how registers are allocated.
        unsafe { ir::kernel_attribute("nvvm.minctasm", format!("{blocks} : i32")) };
    }

    /// How many rounds' tiles a pipelined loop keeps in shared memory. Without it the compiler chooses, and with 0 it does
    /// not pipeline.
    #[track_caller]
    pub fn stages(count: usize) {
        // SAFETY: it changes only when tiles are loaded.
        unsafe { ir::kernel_attribute("mosaic.stages", format!("{count} : i64")) };
    }

    /// The size of a cluster, which a launch then need not give, or [`ANY`](crate::cluster::ANY). Needs sm_90.
    #[track_caller]
    pub fn cluster(blocks: impl ClusterSizes) {
        match blocks.declared() {
            Some(blocks) => sizes("known_cluster_size", "a cluster has 1 to 16 blocks", blocks, 16),
            // SAFETY: the compiler refuses what would need the size.
            None => unsafe { ir::kernel_attribute(ANY_CLUSTER, "true") },
        }
    }

    #[track_caller]
    pub(crate) fn has_any_cluster() -> bool {
        ir::with(|trace| trace.attributes.contains_key(ANY_CLUSTER))
    }
}
