use mosaic_dsl::IntoKernelDef;
use mosaic_lowering::{Options, Source};
use mosaic_runtime::Device;

use crate::{Kernel, Result};

/// Compiles kernels for one device, and loads them there. Any thread may use it.
#[derive(Clone, Debug)]
pub struct Engine {
    device: Device,
    options: Options,
}

impl Engine {
    /// An engine that compiles for the device's own architecture.
    pub fn new(device: &Device) -> Self {
        Self::with_options(device, Options::new(device.target()))
    }

    /// An engine that compiles with these options, such as another assembler or a folder for dumps.
    pub fn with_options(device: &Device, options: Options) -> Self {
        Self { device: device.clone(), options }
    }

    /// The device that it loads kernels on.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Traces, compiles and loads a kernel: `load(saxpy)`, `load(scale::<f16>)`, or, with the values of its
    /// `#[comptime]` parameters, `load(reduce(256))`.
    pub fn load<K: IntoKernelDef>(&self, kernel: K) -> Result<Kernel<K::Signature>> {
        let definition = kernel.into_kernel_def();
        let source = Source::new(format!("{}.mlir", definition.name()), definition.mlir()?);
        let artifact = mosaic_lowering::compile(&source, &self.options)?.artifact;
        let kernel = self.device.load(artifact)?.kernel(definition.name())?;
        // SAFETY: it was compiled from a `KernelDef` with this signature.
        Ok(unsafe { Kernel::from_untyped(kernel) })
    }
}
