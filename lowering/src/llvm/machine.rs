use std::sync::Once;

use inkwell::OptimizationLevel;
use inkwell::targets::{CodeModel, InitializationConfig, RelocMode, Target, TargetMachine, TargetTriple};
use mosaic_abi::{Arch, ErrorKind};
use mosaic_dialect::Features;

use super::failure;
use crate::Result;

/// A target that LLVM generates code for.
pub(crate) struct Machine(pub(super) TargetMachine);

fn initialize() {
    static DONE: Once = Once::new();
    DONE.call_once(|| {
        Target::initialize_nvptx(&InitializationConfig::default());
        Target::initialize_x86(&InitializationConfig::default());
        // Shared-memory pointers take 32 bits, which saves registers. The option is global, but this LLVM is ours alone.
        let args = [c"mosaic".as_ptr(), c"-nvptx-short-ptr".as_ptr()];
        // SAFETY: both strings are static, and `Once` keeps other threads out.
        unsafe { inkwell::llvm_sys::support::LLVMParseCommandLineOptions(2, args.as_ptr(), c"".as_ptr()) };
    });
}

impl Machine {
    pub fn nvptx(arch: Arch) -> Result<Self> {
        let ptx = format!("+ptx{}", Features::of(arch).ptx_version());
        Self::new("nvptx64-nvidia-cuda", &arch.to_string(), &ptx, OptimizationLevel::Aggressive)
    }

    /// The baseline that every x86-64 CPU has, so that an artifact runs on machines other than the one that made it.
    pub fn host() -> Result<Self> {
        Self::new("x86_64-unknown-linux-gnu", "x86-64", "", OptimizationLevel::Default)
    }

    /// The same, with no optimisation.
    pub(super) fn quick_host() -> Result<Self> {
        Self::new("x86_64-unknown-linux-gnu", "x86-64", "", OptimizationLevel::None)
    }

    /// The host, for kernels on the simulator. They spend their time in its hooks, so optimising them would not pay.
    /// Atomics of 16 bytes need `cmpxchg16b`.
    pub fn simulator() -> Result<Self> {
        Self::new("x86_64-unknown-linux-gnu", "x86-64", "+cx16", OptimizationLevel::None)
    }

    fn new(triple: &str, cpu: &str, features: &str, level: OptimizationLevel) -> Result<Self> {
        initialize();
        let triple = TargetTriple::create(triple);
        let target =
            Target::from_triple(&triple).map_err(|error| failure(ErrorKind::Internal, error.to_string_lossy()))?;
        let machine = target.create_target_machine(&triple, cpu, features, level, RelocMode::PIC, CodeModel::Small);
        machine.map(Self).ok_or_else(|| failure(ErrorKind::Internal, format!("LLVM has no target for {cpu}")))
    }

    pub(super) fn data_layout(&self) -> String {
        self.0.get_target_data().get_data_layout().as_str().to_string_lossy().into_owned()
    }

    pub(super) fn triple(&self) -> String {
        self.0.get_triple().as_str().to_string_lossy().into_owned()
    }
}
