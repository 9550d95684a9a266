//! The `mosaic-cli` command.

use anyhow::Result;
use mosaic::compiler::{self, Options, Source};
use mosaic::runtime::Device;

fn main() -> Result<()> {
    let args: Vec<String> = std::env::args().collect();
    let source = Source::new(&args[2], std::fs::read(&args[2])?);
    let mut options = Options::default();
    if let Some(folder) = args.get(3) {
        options = options.dump_dir(folder);
    }
    let compiled = compiler::compile(&source, &options)?;
    if args[1] == "compile" {
        print!("{}", compiled.artifact.ptx());
        eprintln!("{:?}", compiled.times);
        return Ok(());
    }
    let device = Device::from_env()?;
    let main = device.load(compiled.artifact)?.entry("main")?;
    // SAFETY: the user vouches for the program.
    unsafe { main.call(&device.stream()?, &[])? };
    Ok(())
}
