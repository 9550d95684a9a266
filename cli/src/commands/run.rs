//! `mosaic-cli run`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use clap::builder::{OsStringValueParser, TypedValueParser};
use mosaic::Arch;
use mosaic::artifact::ParamType;
use mosaic::runtime::{
    Device, DeviceChoice, Dim3, Entry, Grid, Kernel, PatternKind, Program, SimOptions, Stream, Value,
};

use super::bad_usage;
use crate::arguments::{Arguments, Place};
use crate::array::Array;
use crate::compiling::CompileFlags;
use crate::files::{self, Input};
use crate::npy;

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// MLIR text or bytecode, PTX, an artifact, or `-` for standard input
    file: PathBuf,
    /// The host function to call
    #[arg(long, value_name = "NAME", default_value = "main", conflicts_with = "kernel")]
    entry: String,
    /// Where to run: auto, cuda, cuda:N or sim [default: $MOSAIC_DEVICE, else auto]
    #[arg(long)]
    device: Option<DeviceChoice>,
    /// The next argument: a number, a .npy file, or `zeros` with the shape where it is not static: `zeros:64x8`.
    /// PTX also takes `zeros:BYTES`, `zeros:64x8:f32`, `f32:2.5`, `map:a.npy,box=64x32,swizzle=128` and `struct:a.npy,i32:7`
    #[arg(long = "arg", value_name = "VALUE|X.npy", allow_hyphen_values = true)]
    args: Vec<OsString>,
    /// Save argument N, counted from 0, as it is after the run. `resultN=OUT.npy` saves a result
    #[arg(long = "save", value_name = "N=OUT.npy", value_parser = OsStringValueParser::new().try_map(parse_save))]
    saves: Vec<Save>,
    #[command(flatten)]
    flags: CompileFlags,
    #[command(flatten)]
    launch: Launch,
    #[command(flatten)]
    simulation: Simulation,
}

#[derive(clap::Args)]
#[command(next_help_heading = "The simulator (each of these chooses it)")]
struct Simulation {
    /// Shuffle the order of threads and blocks; 0 keeps them in order [default: $MOSAIC_SIM_SEED, else 0]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Report the lines whose accesses to shared memory have bank conflicts
    #[arg(long)]
    bank_conflicts: bool,
    /// Report the lines whose accesses to global memory are not coalesced
    #[arg(long)]
    coalescing: bool,
}

impl Simulation {
    fn open(&self, choice: DeviceChoice) -> Result<Device> {
        if self.seed.is_none() && !self.bank_conflicts && !self.coalescing {
            return Ok(Device::open(choice)?);
        }
        if !matches!(choice, DeviceChoice::Auto | DeviceChoice::Sim) {
            return Err(bad_usage("--seed, --bank-conflicts and --coalescing need the device `sim`"));
        }
        let options = self.seed.map_or_else(SimOptions::from_env, |seed| Ok(SimOptions::default().seed(seed)))?;
        Ok(Device::simulator(options.bank_conflicts(self.bank_conflicts).coalescing(self.coalescing)))
    }

    fn report(&self, device: &Device) {
        let patterns = device.take_access_patterns();
        patterns.iter().for_each(files::say);
        let asked = [
            (self.bank_conflicts, PatternKind::BankConflict, "no bank conflicts"),
            (self.coalescing, PatternKind::Uncoalesced, "no uncoalesced accesses"),
        ];
        for (_, _, all_clear) in
            asked.iter().filter(|&&(asked, kind, _)| asked && patterns.iter().all(|it| it.kind != kind))
        {
            files::say(all_clear);
        }
    }
}

#[derive(clap::Args)]
#[command(next_help_heading = "Launching one kernel")]
struct Launch {
    /// Launch this kernel in place of a host function. Write `module::name` where several modules have the name
    #[arg(long, value_name = "NAME", requires_all = ["grid", "block"])]
    kernel: Option<String>,
    /// Blocks in the grid; a size that is left out is 1
    #[arg(long, value_name = "X,Y,Z", value_parser = parse_sizes, requires = "kernel")]
    grid: Option<Dim3>,
    /// Threads in a block
    #[arg(long, value_name = "X,Y,Z", value_parser = parse_sizes, requires = "kernel")]
    block: Option<Dim3>,
    /// Blocks in a cluster
    #[arg(long, value_name = "X,Y,Z", value_parser = parse_sizes, requires = "kernel")]
    cluster: Option<Dim3>,
    /// Dynamic shared memory for each block
    #[arg(long, value_name = "BYTES", requires = "kernel")]
    shared: Option<usize>,
    /// Make all blocks resident at once, so that they can wait for each other
    #[arg(long, requires = "kernel")]
    cooperative: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Saved {
    Argument(usize),
    Result(usize),
}

#[derive(Clone)]
struct Save {
    what: Saved,
    path: PathBuf,
}

fn parse_save(text: OsString) -> Result<Save> {
    let parse = || {
        let mut parts = text.as_bytes().splitn(2, |&byte| byte == b'=');
        let what = str::from_utf8(parts.next()?).ok()?;
        let path = OsStr::from_bytes(parts.next().filter(|path| !path.is_empty())?);
        let what = match what.trim().strip_prefix("result") {
            Some("") => Saved::Result(0),
            Some(index) => Saved::Result(index.parse().ok()?),
            None => Saved::Argument(what.trim().parse().ok()?),
        };
        Some(Save { what, path: path.into() })
    };
    parse().context("expected an argument's number and a path, as in `2=out.npy`, or `result0=out.npy`")
}

fn parse_sizes(text: &str) -> Result<Dim3> {
    let sizes: Result<Vec<usize>, _> = text.split([',', 'x']).map(|size| size.trim().parse()).collect();
    match sizes.as_deref() {
        Ok(&[x]) => Ok(x.into()),
        Ok(&[x, y]) => Ok([x, y].into()),
        Ok(&[x, y, z]) => Ok([x, y, z].into()),
        _ => bail!("expected one to three whole numbers, as in `128,2,1`"),
    }
}

impl Launch {
    fn kernel_and_grid(&self) -> Option<(&str, Grid)> {
        let grid = Grid::new(self.grid?, self.block?).shared_bytes(self.shared.unwrap_or(0));
        let grid = if self.cooperative { grid.cooperative() } else { grid };
        Some((self.kernel.as_deref()?, self.cluster.into_iter().fold(grid, Grid::cluster)))
    }
}

impl Args {
    /// The files that it writes.
    fn outputs(&self) -> impl Iterator<Item = &Path> {
        self.saves.iter().map(|save| save.path.as_path())
    }

    /// An array may be saved over an argument's file. Nothing else may replace an input, or another output.
    fn check_outputs(&self, others: &[&Path]) -> Result<()> {
        let written: Vec<&Path> = others.iter().copied().chain(self.outputs()).collect();
        for (index, &path) in written.iter().enumerate() {
            let arguments = self.args.iter().map(Path::new).filter(|_| index < others.len());
            if arguments.chain([self.file.as_path()]).any(|input| files::is_same_file(path, input)) {
                return Err(bad_usage(&format!("{} is an input, and would be overwritten", path.display())));
            }
            if written[index + 1..].iter().any(|other| files::collide(path, other)) {
                return Err(bad_usage(&format!("two outputs would go to {}", path.display())));
            }
            files::check_writable(path)?;
        }
        // A name with no extension may be a pipe or a device.
        match self.outputs().find(|path| path.extension().is_some_and(|it| !it.eq_ignore_ascii_case("npy"))) {
            Some(path) => {
                Err(bad_usage(&format!("`--save` writes NumPy's format, so {} must end in .npy", path.display())))
            }
            None => Ok(()),
        }
    }
}

pub fn main(args: &Args) -> Result<()> {
    Job::new(args, &[])?.run(false)
}

/// A run whose input has been read, and whose device is open.
pub struct Job<'a> {
    args: &'a Args,
    arch: Option<Arch>,
    input: Input,
    pub device: Device,
    /// Whether a file goes to standard output, so that all else goes to standard error.
    pub is_output_taken: bool,
}

impl<'a> Job<'a> {
    /// `outputs` are the files that the caller writes.
    pub fn new(args: &'a Args, outputs: &[&Path]) -> Result<Self> {
        let choice = args.device.map_or_else(DeviceChoice::from_env, Ok).map_err(|error| bad_usage(error.message()))?;
        let choice = if args.flags.through_ptx && choice == DeviceChoice::Auto { DeviceChoice::Sim } else { choice };
        let (arch, input) = (args.flags.one_arch()?, files::read_input(&args.file)?);
        args.check_outputs(outputs)?;
        let is_output_taken = outputs.iter().copied().chain(args.outputs()).any(files::is_standard_output);
        Ok(Self { args, arch, input, device: args.simulation.open(choice)?, is_output_taken })
    }

    /// `regions` compiles them in whatever the flags say.
    pub fn run(&self, regions: bool) -> Result<()> {
        let Self { args, device, .. } = self;
        let diversion = self.is_output_taken.then(files::Diversion::start).transpose()?;
        let (program, stream) = (self.load(regions)?, device.stream()?);
        let outcome = match args.launch.kernel_and_grid() {
            Some((name, grid)) => launch(args, &find_kernel(&program, name)?, grid, &stream),
            None => call(args, &find_entry(&program, &args.entry)?, &stream),
        };
        drop(diversion);
        match outcome.and_then(|ran| self.finish(ran)).inspect(|()| args.simulation.report(device)) {
            Err(error) if files::is_closed_pipe(&error) && !args.outputs().all(files::is_standard) => {
                bail!("standard output was closed, so the run was cut short and not all was saved")
            }
            outcome => outcome,
        }
    }

    /// Writes the files that were asked for, and prints the results that went to none.
    fn finish(&self, (arguments, results): Ran<'_>) -> Result<()> {
        let (saves, results) =
            (&self.args.saves, results.into_iter().map(Array::try_from).collect::<Result<Vec<_>>>()?);
        for Save { what, path } in saves {
            let bytes = match *what {
                Saved::Argument(index) => npy::encode(&arguments.read_back(index)?)?,
                Saved::Result(index) => npy::encode(&results[index])?,
            };
            // Only the reader of standard output may leave early without that being a failure.
            let is_shown = files::is_standard_output(path);
            files::write(path, &bytes).map_err(|error| if is_shown { error } else { anyhow!("{error:#}") })?;
        }
        let _diversion = self.is_output_taken.then(files::Diversion::start).transpose()?;
        let is_saved = |index| saves.iter().any(|save| save.what == Saved::Result(index));
        (0..results.len()).filter(|&index| !is_saved(index)).try_for_each(|i| files::print_line(&results[i]))
    }

    fn load(&self, regions: bool) -> Result<Program> {
        let (flags, device, mut target) = (&self.args.flags, &self.device, self.device.target());
        match &self.input {
            Input::Source(source) => {
                target.arch = self.arch.unwrap_or(target.arch);
                let options = if regions { flags.options(target).regions(true) } else { flags.options(target) };
                Ok(device.load(flags.compile_cached(source, &options)?)?)
            }
            Input::Artifact(_) if flags.shape_the_code() => {
                bail!("an artifact is compiled already, so it takes no flags of the compiler")
            }
            Input::Artifact(bundle) if target.simulated && bundle.best_for(target).is_none() => {
                bail!("the artifact has no code for the simulator\n  help: compile it with `--simulator`")
            }
            Input::Artifact(bundle) => Ok(device.load_bundle(bundle)?),
        }
    }
}

/// A kernel of C++ may go by its plain name, if only one has that.
fn find_kernel(program: &Program, name: &str) -> Result<Kernel> {
    let mangled = format!("{}{name}", name.len());
    let mut alike =
        program.all_kernels().filter(|it| it.info().name.starts_with("_Z") && it.info().name.contains(&mangled));
    Ok(program.kernel(name).or_else(|error| alike.next().filter(|_| alike.next().is_none()).ok_or(error))?)
}

fn find_entry(program: &Program, name: &str) -> Result<Entry> {
    program.entry(name).map_err(|error| match program.artifact().kernels().next() {
        Some((_, kernel)) if program.artifact().entries().is_empty() => {
            let flags = format!("--kernel {} --grid X,Y,Z --block X,Y,Z", kernel.name);
            anyhow!("{}\n  help: launch a kernel with `{flags}`", error.message())
        }
        _ => anyhow!("{}\n  help: choose one with `--entry`; {}", error.message(), error.remedy().unwrap_or_default()),
    })
}

/// The arguments as a run has left them, and its results.
type Ran<'a> = (Arguments<'a>, Vec<Value>);

fn launch<'a>(args: &Args, kernel: &Kernel, grid: Grid, stream: &'a Stream) -> Result<Ran<'a>> {
    let info = kernel.info();
    let arguments = Arguments::new(stream, Place::Device, &info.name, &info.params, &args.args)?;
    check_saves(&args.saves, &arguments, &[])?;
    // SAFETY: whoever runs a program vouches for it.
    unsafe { kernel.launch(stream, grid, &arguments.args()?)? };
    stream.synchronize()?;
    Ok((arguments, Vec::new()))
}

fn call<'a>(args: &Args, entry: &Entry, stream: &'a Stream) -> Result<Ran<'a>> {
    let info = entry.info();
    let arguments = Arguments::new(stream, Place::Pinned, &info.name, &info.params, &args.args)?;
    check_saves(&args.saves, &arguments, &info.results)?;
    // SAFETY: whoever runs a program vouches for it, and its host code can reach the tensors.
    let results = unsafe { entry.call(stream, &arguments.args()?)? };
    stream.synchronize()?;
    Ok((arguments, results))
}

fn check_saves(saves: &[Save], arguments: &Arguments<'_>, results: &[ParamType]) -> Result<()> {
    saves.iter().try_for_each(|save| match save.what {
        Saved::Argument(index) => arguments.tensor(index).map(drop),
        Saved::Result(index) if index < results.len() => Ok(()),
        Saved::Result(index) => bail!("cannot save result {index}: there are {}, counted from 0", results.len()),
    })
}
