//! Calling operators by name. They compile their kernels, so a library without the compiler refuses.

use std::ffi::c_char;

use crate::boundary::{Out, create, destroy, given, guard, slice, text};
use crate::device::{DeviceHandle, StreamHandle};
use crate::value::CValue;

#[repr(C)]
#[cfg_attr(not(feature = "compiler"), allow(dead_code))]
pub struct CArgument {
    name: *const c_char,
    value: CValue,
    text: *const c_char,
}

#[cfg(feature = "compiler")]
mod handle {
    use mosaic::Engine;
    use mosaic::operator::{self, Args, Operand, Operator, Role, Runner, Value};
    use mosaic_abi::Status;
    use mosaic_interop::Number;
    use mosaic_runtime::{Arg, Device, Stream};

    use super::CArgument;
    use crate::boundary::{Failure, Result, given, text};

    pub struct Operators(Vec<Operator>, Runner);

    impl From<operator::Error> for Failure {
        fn from(error: operator::Error) -> Self {
            match error {
                operator::Error::Mosaic(mosaic::Error::Runtime(error)) => error.into(),
                operator::Error::Mosaic(error) => Self::new(Status::COMPILE_FAILED, error),
                other => Self::invalid(other),
            }
        }
    }

    impl Operators {
        /// # Safety
        /// As for [`operator::load`].
        pub unsafe fn open(device: &Device, path: Option<&str>) -> Result<Self> {
            // SAFETY: the caller's promise.
            let loaded = path.map(|path| unsafe { operator::load(path) }).transpose()?;
            let operators = loaded.map_or_else(|| mosaic_kernels::operators().to_vec(), |(_, operators)| operators);
            Ok(Self(operators, Runner::new(&Engine::new(device))))
        }

        /// # Safety
        /// The arguments are as the header says.
        pub unsafe fn call(&self, name: &str, stream: &Stream, arguments: &[CArgument]) -> Result {
            let (operator, mut args) = (Operator::find(&self.0, name)?, Args::new());
            for argument in arguments {
                // SAFETY: the caller's promise.
                let own = given(unsafe { text(argument.name, "an argument's name")? }, "an argument's name")?;
                let role = &operator.schema().parameters()[operator.schema().position(own)?].role;
                // SAFETY: the same.
                let value = unsafe { read(argument, role) };
                args = args.set(own, value.map_err(|failure| failure.context(format_args!("{name}: `{own}`")))?);
            }
            Ok(self.1.call(stream, operator, args)?)
        }
    }

    /// # Safety
    /// It is as the header says, and a tensor's memory lasts for the call.
    unsafe fn read<'a>(argument: &CArgument, role: &Role) -> Result<Value<Operand<'a>>> {
        // SAFETY: the caller's promise.
        unsafe {
            if let Some(text) = text(argument.text, "its text")? {
                return Ok(text.into());
            }
            let (dense, is_written) =
                (argument.value.dense_strides(), matches!(role, Role::Updated | Role::Result | Role::Saved));
            match (argument.value.arg(&dense, is_written)?, role) {
                (Arg::Tensor(view), _) => Ok(Operand::unbound(view).into()),
                (Arg::Scalar(scalar), Role::DType(_)) => Ok(scalar.dtype().into()),
                (Arg::Scalar(scalar), _) => match Number::of(scalar) {
                    Some(Number::Integer(number)) if *role == Role::Flag => Ok((number != 0).into()),
                    Some(Number::Integer(number)) => Ok(i64::try_from(number).map_err(Failure::invalid)?.into()),
                    Some(Number::Float(number)) => Ok(number.into()),
                    None => Err(Failure::invalid("a number cannot be a float of 8 bits")),
                },
                _ => Err(Failure::invalid("it is neither a number nor a tensor")),
            }
        }
    }
}

#[cfg(not(feature = "compiler"))]
mod handle {
    use mosaic_abi::Status;
    use mosaic_runtime::{Device, Stream};

    use super::CArgument;
    use crate::boundary::{Failure, Result};

    pub enum Operators {}

    impl Operators {
        pub unsafe fn open(_: &Device, _: Option<&str>) -> Result<Self> {
            Err(Failure::new(
                Status::NOT_SUPPORTED,
                "this library was built without the compiler, which operators need",
            ))
        }

        pub unsafe fn call(&self, _: &str, _: &Stream, _: &[CArgument]) -> Result {
            match *self {}
        }
    }
}

use handle::Operators;

#[unsafe(no_mangle)]
pub unsafe extern "C" fn mosaic_operators_open(
    device: Option<&DeviceHandle>,
    path: *const c_char,
    operators: Out<'_, Box<Operators>>,
) -> i32 {
    // SAFETY: the caller's promise; whoever names a library vouches for it.
    create(operators, || unsafe { Operators::open(&given(device, "`device`")?.device, text(path, "`path`")?) })
}

#[unsafe(no_mangle)]
pub extern "C" fn mosaic_operators_free(operators: Option<Box<Operators>>) {
    destroy(operators);
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn mosaic_operators_call(
    operators: Option<&Operators>,
    name: *const c_char,
    stream: Option<&StreamHandle>,
    arguments: *const CArgument,
    count: usize,
) -> i32 {
    // SAFETY: the caller's promise.
    guard(|| unsafe {
        let (name, arguments) = (given(text(name, "`name`")?, "`name`")?, slice(arguments, count, "`arguments`")?);
        given(operators, "`operators`")?.call(name, &given(stream, "`stream`")?.stream, arguments)
    })
}
