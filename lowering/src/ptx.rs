//! PTX as input: a user's own file, or what the compiler has made, on its way to the simulator.

use mosaic_abi::artifact::{GpuModule, Location};
use mosaic_abi::{Arch, Artifact, ErrorKind};

use crate::llvm::{self, Machine};
use crate::trace::Trace;
use crate::unit::stable_hash;
use crate::{Assembler, Diagnostic, Error, Result, Severity, Source, Stage, worker};

fn place(file: &str, at: mosaic_ptx::Position) -> Option<Location> {
    Some(Location { file: file.into(), line: at.line, column: at.column })
}

fn refusal(file: &str, error: mosaic_ptx::Error) -> Error {
    Error::new(Stage::Parse, error.kind, place(file, error.at), error.message)
}

fn parse<'t>(file: &str, text: &'t str, trace: &Trace) -> Result<mosaic_ptx::Module<'t>> {
    trace.timed("parse PTX", || mosaic_ptx::parse(text)).map_err(|error| refusal(file, error))
}

/// The simulator's code for a module whose PTX the compiler has made.
pub(crate) fn simulate_own(module: &GpuModule, trace: &Trace) -> Result<Vec<u8>> {
    let file = format!("{}.ptx", module.name);
    simulate(&parse(&file, &module.ptx, trace)?, &file, module, trace)
}

fn simulate(parsed: &mosaic_ptx::Module<'_>, file: &str, module: &GpuModule, trace: &Trace) -> Result<Vec<u8>> {
    let translated = trace.timed("translate PTX", || mosaic_ptx::translate(parsed, file, &module.kernels));
    let mosaic_ptx::Translation { llvm, mut code, exported } = translated.map_err(|error| refusal(file, error))?;
    trace.dump(&format!("{}.simulator.ll", module.name), || &llvm)?;
    code.object = trace.timed("simulator code generation", || {
        llvm::to_simulator_object(&llvm::Module::parse(&llvm, &Machine::simulator()?)?, &exported, "globaldce")
    })?;
    Ok(code.encode())
}

/// The architecture to assemble for: the one that was asked for if it runs this PTX, and else the PTX's own.
fn choose_arch(file: &str, parsed: &mosaic_ptx::Module<'_>, wanted: Arch) -> Result<Arch> {
    let name = parsed.target.replace("compute_", "sm_");
    match name.parse::<Arch>() {
        Ok(own) if own.is_specific() || own.is_family() || own.sm() > wanted.sm() => Ok(own),
        Ok(_) => Ok(wanted),
        Err(_) if name["sm_".len()..].parse().is_ok_and(|sm: u32| sm < Arch::SM_75.sm()) => Ok(wanted),
        Err(error) => {
            Err(Error::new(Stage::Parse, ErrorKind::Unsupported, place(file, parsed.target_at), error.to_string()))
        }
    }
}

/// Points the assembler's refusal at the line that it names.
fn locate(file: &str, text: &str, mut error: Error) -> Error {
    let problems =
        error.log().unwrap_or_default().lines().filter(|line| line.contains("error") || line.contains("fatal"));
    let line = problems.filter_map(|line| line.split_once(", line ")?.1.split(';').next()?.parse::<u32>().ok()).next();
    if let Some(line) = line {
        let quoted = text.lines().nth((line as usize).saturating_sub(1)).unwrap_or_default();
        let column = 1 + (quoted.len() - quoted.trim_start().len()) as u32;
        error.diagnostics.truncate(1);
        error.diagnostics[0].location = Some(Location { file: file.into(), line, column });
    }
    error
}

/// Makes an artifact of a file of PTX. The assembler checks its instructions.
pub(crate) fn build(source: &Source, text: &str, trace: &Trace) -> Result<Artifact> {
    worker::note_step("parse");
    let (file, options) = (source.name(), &trace.options);
    if !options.passes.is_empty() {
        return Err(Error::new(
            Stage::Parse,
            ErrorKind::InvalidInput,
            None,
            format!("{file} is PTX, and passes need MLIR"),
        ));
    }
    let parsed = parse(file, text, trace)?;
    let mut artifact = Artifact::default();
    (artifact.arch, artifact.assembler) = (choose_arch(file, &parsed, options.arch)?, options.assembler.tool()?);
    let mut module = GpuModule::default();
    module.name = std::path::Path::new(file).file_stem().unwrap_or_default().to_string_lossy().into_owned();
    // The assembler takes only ASCII, even in comments.
    module.ptx = text.replace(|c: char| !c.is_ascii(), "?").replace('\0', "");
    module.kernels = parsed.kernels();
    let hash = stable_hash(&[source.bytes()]).to_le_bytes();
    module.kernels.iter_mut().for_each(|kernel| kernel.key = stable_hash(&[&hash, kernel.name.as_bytes()]).max(1));
    match trace.timed("assemble", || options.assembler.assemble(&mut module, artifact.arch, None, trace)) {
        Err(error) if options.assembler == Assembler::BuiltIn && error.to_string().contains("Unsupported .version") => {
            let message =
                format!("{file} is newer than {}, so it is left to the driver to assemble", artifact.assembler);
            trace.records().diagnostics.push(Diagnostic::new(Severity::Warning, None, message));
            artifact.assembler = Assembler::Driver.tool()?;
        }
        outcome => outcome.map_err(|error| locate(file, text, error))?,
    }
    if options.simulated {
        module.simulated = Some(simulate(&parsed, file, &module, trace)?);
    }
    artifact.modules.push(module);
    Ok(artifact)
}
