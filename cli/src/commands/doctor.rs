//! `mosaic-cli doctor`. A missing driver or GPU is a finding, not a failure: compiling needs neither.

use anyhow::Result;
use mosaic::compiler::{self, Assembler, Options, Source};
use mosaic::profile::Cupti;
use mosaic::runtime::{self, Device, DeviceInfo, DriverInfo, Grid};

use crate::compiling::local_arch;
use crate::files;

const PROBE: &str = "gpu.module @doctor { gpu.func @probe() kernel { gpu.return } }";
/// The built-in assembler's cubins load on drivers for this major version of CUDA, and later.
const CUBIN_CUDA_VERSION: u32 = 13;

fn row(label: &str, text: &str) -> Result<()> {
    files::print(format!("{label:<15}{}\n", text.replace('\n', &format!("\n{:15}", ""))))
}

fn trouble(error: &runtime::Error) -> String {
    let help = error.remedy().map_or(String::new(), |remedy| format!("\nhelp: {remedy}"));
    // This command is where that sends people.
    format!(
        "{}: {}{}",
        error.message(),
        error.status(),
        help.replace("; `mosaic-cli doctor` shows what is missing", "")
    )
}

pub fn main() -> Result<()> {
    row("Mosaic", env!("CARGO_PKG_VERSION"))?;
    for tool in compiler::toolchain()? {
        let also = if tool.name == "LLVM" { ", with MLIR" } else { "" };
        row(&tool.name, &format!("{}{also}, built in", tool.version))?;
    }
    match Assembler::Ptxas("ptxas".into()).tool() {
        Ok(tool) => row("ptxas", &format!("{}, on PATH", tool.version))?,
        Err(_) => row("ptxas", "not on PATH; only `--assembler ptxas` needs it")?,
    }
    let arch = local_arch();
    compiler::compile(&Source::new("probe", PROBE), &Options::new(arch))?;
    row("compiler", &format!("works; the default architecture is {arch}"))?;
    let driver = DriverInfo::query();
    report_cupti(driver.is_ok())?;
    match driver {
        Ok(driver) => report_gpus(driver),
        Err(error) => row(
            "driver",
            &format!("{}\ncompiling needs no driver and no GPU, and kernels run on the simulator", trouble(&error)),
        ),
    }
}

fn report_cupti(has_driver: bool) -> Result<()> {
    let text = match Cupti::load() {
        Ok(cupti) => {
            let verdict = match has_driver.then(|| cupti.check()) {
                Some(Ok(())) => "ready to profile".to_owned(),
                Some(Err(error)) => trouble(&error),
                None => "not tried, as there is no driver".to_owned(),
            };
            format!("{}, API version {}\n{verdict}", cupti.path().display(), cupti.api_version())
        }
        Err(error) => format!("{}\nonly profiling on a GPU needs it", trouble(&error)),
    };
    row("CUPTI", &text)
}

fn report_gpus(driver: DriverInfo) -> Result<()> {
    let (major, minor) = driver.cuda_version;
    row("driver", &format!("for CUDA {major}.{minor}"))?;
    if major < CUBIN_CUDA_VERSION {
        row("", "it is older than 580, so it compiles each program's PTX itself, which slows the first load")?;
    }
    if driver.device_count == 0 {
        row("GPUs", "none\nhelp: check `nvidia-smi` and CUDA_VISIBLE_DEVICES")?;
    }
    for ordinal in 0..driver.device_count {
        let text = match DeviceInfo::cuda(ordinal) {
            Ok(gpu) => {
                let verdict = probe(&gpu).map_or_else(|error| format!("fails: {error:#}"), |()| "runs".into());
                let DeviceInfo { name, arch, multiprocessors, .. } = &gpu;
                let (memory, shared) = (gpu.memory_bytes as f64 / f64::from(1 << 30), gpu.max_shared_bytes / 1024);
                let sizes = format!("{multiprocessors} SMs, {memory:.1} GiB, {shared} KiB of shared memory per block");
                format!("{name}, {arch}, {sizes}\na test kernel {verdict}")
            }
            Err(error) => trouble(&error),
        };
        row(&format!("cuda:{ordinal}"), &text)?;
    }
    Ok(())
}

fn probe(gpu: &DeviceInfo) -> Result<()> {
    let device = Device::cuda(gpu.ordinal)?;
    let artifact = compiler::compile(&Source::new("probe", PROBE), &Options::new(gpu.arch))?.artifact;
    let (kernel, stream) = (device.load(artifact)?.kernel("probe")?, device.stream()?);
    // SAFETY: the kernel does nothing.
    unsafe { kernel.launch(&stream, Grid::new(1, 1), &[])? };
    Ok(stream.synchronize()?)
}
