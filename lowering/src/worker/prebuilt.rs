//! Starts the compiler of the archive or the wheel as a worker, for a caller that links none.
//!
//! `PROGRAM worker` describes that compiler, and `PROGRAM worker BUILD` serves if it is still that build.

use std::io::{self, Read};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use mosaic_abi::artifact::Tool;

use super::identity::{GREETING, INTERFACE, Identity, identity};
use super::unavailable;
use crate::Result;

const MOST_DESCRIPTION_BYTES: u64 = 4096;
const REMEDY: &str = concat!(
    "put the `mosaic-worker` of Mosaic ",
    env!("CARGO_PKG_VERSION"),
    "'s archive or wheel on PATH, or set MOSAIC_WORKER to it"
);

fn program() -> PathBuf {
    std::env::var_os("MOSAIC_WORKER").filter(|path| !path.is_empty()).unwrap_or("mosaic-worker".into()).into()
}

pub(super) fn worker() -> io::Result<Command> {
    let mut command = Command::new(program());
    // A terminal's Ctrl-C is for the caller to act on.
    command.args(["worker", &identity().map_err(io::Error::other)?.build]).stdout(Stdio::null()).process_group(0);
    Ok(command)
}

fn description() -> io::Result<String> {
    let mut child = {
        let _hold = mosaic_process::hold_off_forks();
        Command::new(program()).arg("worker").stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?
    };
    let mut text = Vec::new();
    let read = child.stdout.take().map(|output| output.take(MOST_DESCRIPTION_BYTES).read_to_end(&mut text));
    let _ = (child.kill(), child.wait());
    read.transpose().map(|_| String::from_utf8_lossy(&text).into_owned())
}

pub(super) fn identify() -> Result<Identity> {
    let refusal = |problem: String| unavailable(format!("`{}` {problem}", program().display())).with_help(REMEDY);
    // SAFETY: the call has no preconditions.
    if unsafe { libc::getauxval(libc::AT_SECURE) } != 0 {
        return Err(unavailable("this program has privileges that its user lacks; compile ahead of time"));
    }
    let text = description().map_err(|error| refusal(format!("does not run: {error}")))?;
    let tool = |line: &str| {
        let ((name, version), mut tool) = (line.split_once(' ').unwrap_or((line, "")), Tool::default());
        (tool.name, tool.version) = (name.into(), version.into());
        tool
    };
    match text.strip_prefix(GREETING).unwrap_or_default().lines().collect::<Vec<_>>()[..] {
        [INTERFACE, build, llvm, assembler] => {
            Ok(Identity { build: build.into(), llvm: tool(llvm), assembler: tool(assembler) })
        }
        [other, ..] if other != INTERFACE => {
            Err(refusal(format!("is Mosaic {other}, and this program needs {INTERFACE}")))
        }
        _ => Err(refusal("does not answer as Mosaic's compiler does".into())),
    }
}
