//! What the compiler gives and the runtime loads.
//!
//! The names of these fields and variants are part of the artifact file's format. One may be added, with a default that
//! suits older files, and none may be renamed.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Arch, DType};

/// A compiled program: its GPU modules, and its host code if it has any.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Artifact {
    /// The architecture that it was compiled for.
    pub arch: Arch,
    /// What turned its PTX into cubins.
    pub assembler: Tool,
    /// One for each `gpu.module`, and one for each `gpu.launch`.
    pub modules: Vec<GpuModule>,
    /// The host functions.
    pub host: Option<HostCode>,
    /// The places in the source that can fail at run time.
    pub sites: Vec<Site>,
    /// What the compiler warned of, such as spills.
    pub warnings: Vec<String>,
}

impl Artifact {
    /// Every kernel with its module, in the order by which host code numbers them.
    pub fn kernels(&self) -> impl Iterator<Item = (&GpuModule, &KernelInfo)> {
        self.modules.iter().flat_map(|module| module.kernels.iter().map(move |kernel| (module, kernel)))
    }

    /// The host functions that can be called.
    pub fn entries(&self) -> &[EntryInfo] {
        self.host.as_ref().map_or(&[], |host| &host.entries)
    }

    /// The PTX of all modules, one after another.
    pub fn ptx(&self) -> String {
        self.modules.iter().map(|module| module.ptx.as_str()).collect::<Vec<_>>().join("\n")
    }
}

/// The name and version of a tool.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Tool {
    /// Such as `nvPTXCompiler`.
    pub name: String,
    /// Such as `13.0.88`.
    pub version: String,
}

impl fmt::Display for Tool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(format!("{} {}", self.name, self.version).trim_end())
    }
}

/// The device code of one `gpu.module`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct GpuModule {
    /// Its name in the source.
    pub name: String,
    /// Its PTX.
    pub ptx: String,
    /// Its cubin, or `None` when the driver is to compile the PTX as it loads it.
    #[serde(with = "serde_bytes")]
    pub cubin: Option<Vec<u8>>,
    /// Its code for the simulator, if the [`Target`](crate::Target) asked for that. The bytes carry their own version.
    #[serde(with = "serde_bytes")]
    pub simulated: Option<Vec<u8>>,
    /// The assembler's report: registers, spills and shared memory.
    pub log: String,
    /// Its kernels.
    pub kernels: Vec<KernelInfo>,
}

/// What a launcher must know about a kernel.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct KernelInfo {
    /// Its name in the source.
    pub name: String,
    /// Its name in the PTX, which allows fewer characters.
    pub symbol: String,
    /// A hash, never zero, by which fault reports name it.
    pub key: u64,
    /// Its parameters, without the fault slot.
    pub params: Vec<Param>,
    /// The tensor maps that it takes after those, which each launch builds from the arguments.
    pub tensor_maps: Vec<TensorMapInfo>,
    /// The tensors that it takes transposed, or only as views that TMA can take.
    pub views: Vec<ViewInfo>,
    /// The regions that it times. If it has any, it takes a [buffer for them](crate::regions) after its tensor maps.
    pub regions: Vec<RegionInfo>,
    /// Whether it has checks, and so takes a fault slot as its last parameter.
    pub checked: bool,
    /// Whether it waits for the kernel ahead of it before it touches global memory, so that it may start early.
    pub waits_for_previous: bool,
    /// Whether its blocks all wait for each other, so that only a cooperative grid can run it.
    pub cooperative: bool,
    /// The counters of such barriers, which each launch clears. Each is a memref of `i32` with one axis, given by the
    /// position of its first field once each memref is split into its fields.
    pub cleared: Vec<usize>,
    /// The block size that it was compiled for, if it was promised one.
    pub threads: Option<[usize; 3]>,
    /// The threads that the compiler has added to load tiles ahead. Each block gets them along x, on top of what it asks for.
    pub producer_threads: usize,
    /// Unless it is zero, a launch starts at most so many blocks along x for each multiprocessor, and they do the others' work.
    pub persistent_blocks: usize,
    /// The grid size that it was compiled for, if it was promised one.
    pub blocks: Option<[usize; 3]>,
    /// The cluster size that it was compiled for, if it was promised one.
    pub cluster: Option<[usize; 3]>,
    /// The dynamic shared memory that holds its own buffers, in bytes. Each launch gets this on top of what it asks for.
    pub dynamic_shared_bytes: usize,
    /// What the assembler reported, if one ran.
    pub resources: Option<Resources>,
}

/// A named part of a kernel, whose times a profile records.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct RegionInfo {
    /// Its name.
    pub name: String,
    /// Whether one warp records it for its whole warpgroup.
    pub per_warpgroup: bool,
    /// Where it first begins.
    pub location: Option<Location>,
}

/// How a kernel's code differs from the type of one of its tensor parameters.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct ViewInfo {
    /// The tensor's position among the parameters.
    pub param: usize,
    /// The position of its first field, once each memref is split into its fields.
    pub first_scalar: usize,
    /// Whether each launch swaps the view's last two axes, for the code and for its tensor maps.
    pub is_transposed: bool,
    /// Whether the code counts on TMA being able to take the view. Any other needs a variant of the kernel.
    pub is_assumed: bool,
    /// Whether that goes for stores too.
    pub is_written: bool,
}

/// A TMA descriptor of one of a kernel's tensor parameters.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct TensorMapInfo {
    /// The tensor's position among the parameters.
    pub param: usize,
    /// The position of its first field, once each memref is split into its fields.
    pub first_scalar: usize,
    /// The box that one copy moves, outermost axis first.
    pub tile: Vec<usize>,
    /// The span of the swizzle in bytes, or zero.
    pub swizzle: usize,
    /// Whether the kernel stores through it.
    pub is_written: bool,
    /// Whether the kernel does without it where TMA cannot take the view, which it tests by itself.
    pub is_optional: bool,
}

impl TensorMapInfo {
    /// The most elements along an axis. Coordinates have 32 bits, and a kernel uses this one to mean "outside".
    pub const MAX_EXTENT: usize = (1 << 31) - (1 << 21);
    /// Its strides are fewer bytes than this.
    pub const STRIDE_LIMIT: usize = 1 << 40;
}

/// What a kernel takes from the hardware.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Resources {
    /// Registers per thread.
    pub registers: usize,
    /// Static shared memory per block, in bytes.
    pub shared_bytes: usize,
    /// Local memory per thread, in bytes.
    pub stack_bytes: usize,
    /// Bytes of spill stores.
    pub spill_store_bytes: usize,
    /// Bytes of spill loads.
    pub spill_load_bytes: usize,
}

/// A parameter of a kernel or of a host function.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Param {
    /// Its name, from the attribute `mosaic.name`.
    pub name: Option<String>,
    /// Its type.
    pub ty: ParamType,
    /// Whether host code is seen to load or store the tensor itself, which must then be memory that the host can reach.
    pub is_used_on_host: bool,
}

impl Param {
    /// Names an argument in an error.
    #[doc(hidden)]
    pub fn describe(params: &[Self], index: usize) -> String {
        match params.get(index).and_then(|param| param.name.as_ref()) {
            Some(name) => format!("argument {index} (`{name}`)"),
            None => format!("argument {index}"),
        }
    }
}

/// The type of a parameter or of a result.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ParamType {
    /// A number.
    Scalar(DType),
    /// A ranked memref.
    Tensor(TensorType),
    /// A bare address.
    #[default]
    Pointer,
    /// A TMA descriptor.
    TensorMap,
    /// A type that only generated host code can pass, with its MLIR spelling.
    Opaque(String),
    /// A struct or an array of this many bytes, which a kernel in PTX takes by value.
    Bytes(usize),
}

/// What a memref parameter demands of its argument. `None` stands for a value that is not known until the launch.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct TensorType {
    /// The element type.
    pub dtype: DType,
    /// The size of each axis.
    pub shape: Vec<Option<usize>>,
    /// The stride of each axis, in elements.
    pub strides: Vec<Option<isize>>,
    /// How many elements the code adds to the pointer that it is given.
    pub offset: Option<isize>,
    /// Whether the elements must lie in row-major order with no gaps.
    pub contiguous: bool,
    /// What the first element's address must be a multiple of, in bytes. Where this is more than an element, it also
    /// holds for the start of every row.
    pub align: usize,
    /// How the code uses it.
    pub access: Access,
}

impl TensorType {
    /// A contiguous tensor of this shape.
    pub fn new(dtype: DType, shape: Vec<Option<usize>>) -> Self {
        let strides = vec![None; shape.len()];
        Self { dtype, shape, strides, offset: Some(0), contiguous: true, align: dtype.size(), access: Access::Unknown }
    }
}

/// How code uses a tensor, from the attribute `mosaic.access`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Access {
    /// It makes no promise, and assumes none.
    Unknown,
    /// `"read"`: it only reads, and assumes that no other argument changes the tensor.
    Read,
    /// `"write"`: it may write, and assumes that no other argument overlaps the tensor.
    Write,
}

impl fmt::Display for ParamType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Scalar(dtype) => write!(f, "{dtype}"),
            Self::Tensor(tensor) => {
                let size = |size: &Option<usize>| size.map_or("?".to_owned(), |size| size.to_string());
                write!(f, "{}[{}]", tensor.dtype, tensor.shape.iter().map(size).collect::<Vec<_>>().join(", "))
            }
            Self::Pointer => f.write_str("a pointer"),
            Self::TensorMap => f.write_str("a tensor map"),
            Self::Bytes(bytes) => write!(f, "a struct of {bytes} bytes"),
            Self::Opaque(spelling) => f.write_str(spelling),
        }
    }
}

/// The host functions of a program.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct HostCode {
    /// The version of the `mosaic_rt_*` interface that it calls.
    pub abi_version: u32,
    /// A position-independent x86-64 ELF object file.
    #[serde(with = "serde_bytes")]
    pub object: Vec<u8>,
    /// The functions that can be called.
    pub entries: Vec<EntryInfo>,
    /// Whether it has a global that can hold an address, so that what one call allocates may be used by the next.
    pub keeps_addresses: bool,
}

/// A host function that can be called.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct EntryInfo {
    /// Its name in the source.
    pub name: String,
    /// Its parameters.
    pub params: Vec<Param>,
    /// The types of its results.
    pub results: Vec<ParamType>,
}

/// A place in the source that can fail at run time.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Site {
    /// Where it is.
    pub location: Option<Location>,
    /// For a check, what to say when it fails. Empty for a call into the runtime, which brings its own message.
    pub message: String,
    /// The types of the values that replace each `{}` in the message.
    pub values: Vec<DType>,
}

/// A position in a source file. Lines and columns count from 1.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Location {
    /// The file's name.
    pub file: String,
    /// The line.
    pub line: u32,
    /// The column.
    pub column: u32,
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}:{}", self.file, self.line, self.column)
    }
}
