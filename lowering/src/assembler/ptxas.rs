//! A `ptxas` program that the user has named.

use std::path::Path;
use std::process::{Command, Output, Stdio};

use super::{Outcome, unavailable};
use crate::Result;

fn run(command: &mut Command) -> Result<Output> {
    command.stdin(Stdio::null()).output().map_err(|error| {
        unavailable(format!("cannot run the assembler `{}`: {error}", command.get_program().display()))
            .with_help("the assembler is `builtin`, `driver`, or the name or path of a ptxas program")
    })
}

pub(super) fn version(program: &Path) -> Result<String> {
    let output = run(Command::new(program).arg("--version"))?;
    let text = String::from_utf8_lossy(&output.stdout);
    let version = text.split_once(", V").and_then(|(_, rest)| rest.split_whitespace().next());
    version
        .map(str::to_owned)
        .ok_or_else(|| unavailable(format!("`{}` does not answer `--version` as ptxas does", program.display())))
}

pub(super) fn assemble(program: &Path, ptx: &str, options: &[String]) -> Result<Outcome> {
    let no_file = |error: std::io::Error| unavailable(format!("cannot pass temporary files to ptxas: {error}"));
    let folder = tempfile::tempdir().map_err(no_file)?;
    let (input, output) = (folder.path().join("module.ptx"), folder.path().join("module.cubin"));
    std::fs::write(&input, ptx).map_err(no_file)?;
    let Output { status, stdout, stderr } =
        run(Command::new(program).args(options).arg(&input).arg("-o").arg(&output))?;
    let log = String::from_utf8_lossy(&[stderr, stdout].concat()).into_owned();
    if !status.success() && log.trim().is_empty() {
        return Err(unavailable(format!("`{}` ended with {status}", program.display())));
    }
    Ok(Outcome { cubin: status.success().then(|| std::fs::read(&output)).transpose().map_err(no_file)?, log })
}
