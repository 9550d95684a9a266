//! `mosaic-cli inspect`.

use std::fmt::{self, Write};
use std::path::PathBuf;

use anyhow::{Result, bail};
use mosaic::Artifact;
use mosaic::artifact::{KernelInfo, Param};
use mosaic::runtime::Dim3;

use crate::files::{self, Input};

#[derive(clap::Args)]
pub struct Args {
    /// An artifact, or `-` for standard input
    file: PathBuf,
}

pub fn main(args: &Args) -> Result<()> {
    let Input::Artifact(bundle) = files::read_input(&args.file)? else {
        bail!("{} is not a Mosaic artifact\n  help: make one with `compile --emit artifact`", args.file.display())
    };
    let mut text = String::new();
    bundle.artifacts().iter().try_for_each(|artifact| describe(&mut text, artifact))?;
    files::print(text)
}

fn describe(out: &mut String, artifact: &Artifact) -> fmt::Result {
    let reach = match artifact.arch {
        arch if arch.is_specific() => "this architecture alone",
        arch if arch.is_family() => "this family",
        _ => "later GPUs too",
    };
    writeln!(out, "{} (PTX for {reach}), assembler: {}", artifact.arch, artifact.assembler)?;
    let size = |code: &Option<Vec<u8>>| code.as_ref().map_or("none".into(), |code| format!("{} bytes", code.len()));
    for module in &artifact.modules {
        let (ptx, cubin, simulated) = (module.ptx.len(), size(&module.cubin), size(&module.simulated));
        writeln!(out, "  module {}: PTX {ptx} bytes, cubin {cubin}, simulator code {simulated}", module.name)?;
        module.kernels.iter().try_for_each(|kernel| describe_kernel(out, kernel))?;
    }
    if let Some(host) = &artifact.host {
        writeln!(out, "  host code: {} bytes, interface version {}", host.object.len(), host.abi_version)?;
    }
    for entry in artifact.entries() {
        let results: Vec<String> = entry.results.iter().map(ToString::to_string).collect();
        let arrow = if results.is_empty() { "" } else { " -> " };
        writeln!(out, "    entry {}({}){arrow}{}", entry.name, list(&entry.params), results.join(", "))?;
    }
    artifact.warnings.iter().flat_map(|warning| warning.lines()).try_for_each(|line| writeln!(out, "  {line}"))
}

fn describe_kernel(out: &mut String, kernel: &KernelInfo) -> fmt::Result {
    writeln!(out, "    kernel {}({})", kernel.name, list(&kernel.params))?;
    for (what, sizes) in [("block", kernel.threads), ("grid", kernel.blocks), ("cluster", kernel.cluster)] {
        sizes.iter().try_for_each(|&sizes| writeln!(out, "      needs a {what} of {}", Dim3(sizes)))?;
    }
    kernel.resources.iter().try_for_each(|used| {
        let (registers, shared) = (used.registers, used.shared_bytes + kernel.dynamic_shared_bytes);
        writeln!(
            out,
            "      {registers} registers, {shared} bytes of shared memory, {} bytes spilled",
            used.spill_store_bytes
        )
    })
}

fn list(params: &[Param]) -> String {
    let one = |param: &Param| match &param.name {
        Some(name) => format!("{name}: {}", param.ty),
        None => param.ty.to_string(),
    };
    params.iter().map(one).collect::<Vec<_>>().join(", ")
}
