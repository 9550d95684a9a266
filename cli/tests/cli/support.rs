use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

use tempfile::TempDir;

pub const KERNEL: &str = "gpu.module @m {\n  gpu.func @k() kernel {\n    gpu.return\n  }\n}\n";
pub const PROGRAM: &str = include_str!("program.mlir");

pub fn case(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../tests/cases").join(name)
}

/// A folder to run in, which holds `kernel.mlir` and `program.mlir`.
pub struct Scratch(TempDir);

/// What a command did.
pub struct Ran(pub Output);

impl Scratch {
    pub fn new() -> Self {
        let scratch = Self(tempfile::tempdir().unwrap());
        scratch.write("kernel.mlir", KERNEL);
        scratch.write("program.mlir", PROGRAM);
        scratch
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), contents).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.path(name)).unwrap()
    }

    /// The command with these space-separated arguments.
    pub fn command(&self, args: &str) -> Command {
        let mut command = self.program(env!("CARGO_BIN_EXE_mosaic-cli"));
        command.args(args.split_whitespace());
        command
    }

    /// A program that runs in this folder, with a cache of its own.
    pub fn program(&self, path: impl AsRef<Path>) -> Command {
        let mut command = Command::new(path.as_ref());
        command.current_dir(self.0.path());
        command
            .env("MOSAIC_CACHE_DIR", self.path("cache"))
            .env_remove("MOSAIC_CACHE_BYTES")
            .env_remove("MOSAIC_SIM_SEED");
        // `auto` would say on standard error that it falls back.
        if std::env::var_os("MOSAIC_DEVICE").is_none() && mosaic::runtime::DeviceInfo::cuda(0).is_err() {
            command.env("MOSAIC_DEVICE", "sim");
        }
        command
    }

    pub fn run(&self, args: &str) -> Ran {
        Ran::from(&mut self.command(args))
    }

    pub fn pipe(&self, args: &str, input: impl AsRef<[u8]>) -> Ran {
        let mut command = self.command(args);
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        child.stdin.take().unwrap().write_all(input.as_ref()).unwrap();
        Ran(child.wait_with_output().unwrap())
    }
}

impl From<&mut Command> for Ran {
    fn from(command: &mut Command) -> Self {
        Self(command.output().unwrap())
    }
}

#[track_caller]
pub fn assert_has(text: &str, parts: &[&str]) {
    parts.iter().for_each(|part| assert!(text.contains(part), "no `{part}` in:\n{text}"));
}

impl Ran {
    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&self.0.stderr).into_owned()
    }

    /// Standard output, of a command that must have succeeded and said nothing else.
    #[track_caller]
    pub fn bytes(self) -> Vec<u8> {
        assert_eq!((self.0.status.code(), self.stderr().as_str()), (Some(0), ""));
        self.0.stdout
    }

    #[track_caller]
    pub fn text(self) -> String {
        String::from_utf8(self.bytes()).unwrap()
    }

    /// Asserts the exit status, that standard error has each of `parts`, and that standard output is empty.
    #[track_caller]
    pub fn fails(self, status: i32, parts: &[&str]) {
        assert_eq!((self.0.status.code(), self.0.stdout.len()), (Some(status), 0), "{}", self.stderr());
        assert_has(&self.stderr(), parts);
    }
}
