//! The functions that generated host code calls, and how the runtime calls that code.
//!
//! Every function takes the call's context first, and returns a [`Status`](crate::Status). A memref is passed as a
//! rank, an element size in bytes, and a pointer to MLIR's descriptor: the allocated pointer, the aligned pointer, the
//! offset, the sizes and the strides, the last three counted in elements.

use std::ffi::c_void;

use crate::DType;

/// The version of this interface. Host code records the one that it was compiled against.
pub const VERSION: u32 = 1;

/// An entry point. Each scalar of an argument or a result takes one 64-bit word, and a memref is its descriptor's
/// fields in order.
pub type Entry = unsafe extern "C" fn(context: *mut c_void, args: *const u64, results: *mut u64) -> i32;

/// The symbol of the entry at `index` in [`HostCode::entries`](crate::artifact::HostCode::entries).
pub fn entry_symbol(index: usize) -> String {
    format!("mosaic_entry_{index}")
}

/// The type of a parameter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Type {
    I32,
    I64,
    F64,
    Ptr,
}

macro_rules! functions {
    ($($(#[$doc:meta])* $variant:ident = $name:literal ($($param:ident),*),)*) => {
        /// A function of the runtime.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub enum Function {
            $($(#[$doc])* $variant,)*
        }

        impl Function {
            /// Every function.
            pub const ALL: &'static [Self] = &[$(Self::$variant),*];

            /// The symbol that host code refers to.
            pub const fn symbol(self) -> &'static str {
                match self {
                    $(Self::$variant => concat!("mosaic_rt_", $name),)*
                }
            }

            /// The parameters after the context.
            pub const fn params(self) -> &'static [Type] {
                match self {
                    $(Self::$variant => &[$(Type::$param),*],)*
                }
            }
        }
    };
}

functions! {
    /// `(status, site, values)`: records where a failure happened, and returns `status`. `values` may be null.
    Fail = "fail"(I32, I32, Ptr),
    /// `(kernel, shape, params, count)`: `kernel` counts through the kernels of all modules, `shape` is a [`LaunchShape`],
    /// and `params` points to the values of `count` parameters. It has one spare element, for the fault slot.
    LaunchKernel = "launch_kernel"(I32, Ptr, Ptr, I64),
    /// Waits for the call's stream.
    Synchronize = "synchronize"(),
    /// `(rank, element size, descriptor, host_shared)`: reads the descriptor's sizes, and sets its pointers.
    Alloc = "alloc"(I64, I64, Ptr, I32),
    /// `(address)`.
    Free = "free"(Ptr),
    /// `(rank, element size, destination, source)`.
    Memcpy = "memcpy"(I64, I64, Ptr, Ptr),
    /// `(rank, element size, destination, bits)`.
    Memset = "memset"(I64, I64, Ptr, I64),
    /// `(rank, element size, descriptor)`.
    HostRegister = "host_register"(I64, I64, Ptr),
    /// `(rank, element size, descriptor)`.
    HostUnregister = "host_unregister"(I64, I64, Ptr),
    /// `(rank, descriptor, request, out)`: `request` is a [`TensorMapRequest`]. Stores the map's address in `out`.
    EncodeTensorMap = "encode_tensor_map"(I64, Ptr, Ptr, Ptr),
    /// `(ordinal)`.
    SetDevice = "set_device"(I32),
    /// `(bytes, alignment, out)`.
    HostAlloc = "host_alloc"(I64, I64, Ptr),
    /// `(address)`.
    HostFree = "host_free"(Ptr),
    /// `(element size, source, destination)`: both point to unranked memrefs in host memory.
    HostCopy = "host_copy"(I64, Ptr, Ptr),
    /// `(count, element size)`: fails unless the stack has room for that many elements, and for further calls.
    CheckStack = "check_stack"(I64, I64),
    /// `(value)`.
    PrintSigned = "print_signed"(I64),
    /// `(value)`.
    PrintUnsigned = "print_unsigned"(I64),
    /// `(value)`.
    PrintFloat = "print_float"(F64),
    /// `(text)`, which ends in a zero byte.
    PrintText = "print_text"(Ptr),
    /// `(rank, descriptor, element type)`, the type as a [`dtype_code`].
    PrintMemref = "print_memref"(I64, Ptr, I32),
    /// Fails if the C library could not write what the code has just printed through it.
    CheckOutput = "check_output"(),
    /// `(rank, element size, descriptor, result)`: like `Alloc`, in the stream's order and with one owner. Unless `result`
    /// is negative, it is for that result of the entry, and is the caller's memory if the caller supplies that.
    AllocTemporary = "alloc_temporary"(I64, I64, Ptr, I32),
    /// `(address, change)`: adds to the owners of a temporary, and frees one that has none, without waiting. It does
    /// nothing for any other address.
    ChangeOwners = "change_owners"(Ptr, I64),
}

/// The sizes of a launch.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct LaunchShape {
    /// Blocks in the grid.
    pub blocks: [i64; 3],
    /// Threads in a block.
    pub threads: [i64; 3],
    /// Blocks in a cluster. Read only when `clustered` is not zero.
    pub cluster: [i64; 3],
    /// Whether the launch has clusters.
    pub clustered: i64,
    /// Dynamic shared memory, in bytes.
    pub shared_bytes: i64,
}

/// What a tensor map needs besides its tensor.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct TensorMapRequest {
    /// A [`dtype_code`].
    pub dtype: i64,
    /// The span of the swizzle in bytes, or zero.
    pub swizzle: i64,
    /// The size of the interleave in bytes, or zero.
    pub interleave: i64,
    /// The size of L2 fetches in bytes, or zero.
    pub l2_promotion: i64,
    /// Whether elements outside the tensor read as NaN, not zero.
    pub nan_fill: i64,
    /// How many sizes of `tile` are set.
    pub rank: i64,
    /// The box that one copy moves, outermost axis first.
    pub tile: [i64; 5],
}

/// Stored host code holds positions in this list, so it only grows.
const DTYPES: [DType; 15] = {
    use DType::*;
    [Bool, I8, I16, I32, I64, U8, U16, U32, U64, F8E4M3, F8E5M2, F16, BF16, F32, F64]
};

/// The number that stands for `dtype` in host code.
pub fn dtype_code(dtype: DType) -> i64 {
    DTYPES.iter().position(|&known| known == dtype).map_or(-1, |index| index as i64)
}

/// The inverse of [`dtype_code`].
pub fn dtype_from_code(code: i64) -> Option<DType> {
    DTYPES.get(usize::try_from(code).ok()?).copied()
}

/// Calls `$then!` with the C library functions and compiler helpers that host code may use besides [`Function`]s.
/// The compiler refuses any other undefined symbol, and the loader supplies exactly these.
#[macro_export]
#[doc(hidden)]
macro_rules! with_host_library {
    ($then:ident) => {
        $then! {
            system: memcpy memmove memset memcmp bcmp printf puts putchar
                acos acosf acosh acoshf asin asinf asinh asinhf atan atanf atan2 atan2f atanh atanhf cbrt cbrtf
                ceil ceilf copysign copysignf cos cosf cosh coshf erf erff erfc erfcf exp expf exp2 exp2f exp10 exp10f
                expm1 expm1f fabs fabsf floor floorf fma fmaf fmax fmaxf fmin fminf fmod fmodf frexp frexpf
                ldexp ldexpf log logf log10 log10f log1p log1pf log2 log2f lrint lrintf llrint llrintf
                lround lroundf llround llroundf nearbyint nearbyintf pow powf rint rintf round roundf
                roundeven roundevenf sin sinf sincos sincosf sinh sinhf sqrt sqrtf tan tanf tanh tanhf trunc truncf
                fdim fdimf hypot hypotf ilogb ilogbf lgamma lgammaf logb logbf modf modff nextafter nextafterf
                remainder remainderf remquo remquof nan nanf scalbln scalblnf scalbn scalbnf tgamma tgammaf
                __powisf2 __powidf2 __divti3 __udivti3 __modti3 __umodti3 __floattisf __floattidf __floatuntisf
                __floatuntidf __fixsfti __fixdfti __fixunssfti __fixunsdfti;
            own: __extendhfsf2 __extendhfdf2 __truncsfhf2 __truncdfhf2 __truncsfbf2 __truncdfbf2 rtclock;
        }
    };
}

macro_rules! names {
    (system: $($system:ident)*; own: $($own:ident)*;) => {
        &[$(stringify!($system),)* $(stringify!($own),)*]
    };
}

/// The names that [`with_host_library`] lists.
pub const HOST_LIBRARY: &[&str] = with_host_library!(names);
