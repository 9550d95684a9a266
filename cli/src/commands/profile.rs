//! `mosaic-cli profile`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use mosaic::profile::{Cupti, Profile, ProfileOptions, Profiler};

use super::run;
use crate::files::{self, is_standard_output};

#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    #[command(flatten)]
    run: run::Args,
    #[command(flatten)]
    choices: Choices,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Profiling")]
struct Choices {
    /// Write the timeline in Chrome's trace format, which Perfetto opens
    #[arg(long, value_name = "OUT.json")]
    trace: Option<PathBuf>,
    /// Write one page with a zoomable timeline and the tables
    #[arg(long, value_name = "OUT.html")]
    html: Option<PathBuf>,
    /// CUPTI's library, its folder, or a CUDA toolkit [default: $MOSAIC_CUPTI, else search]
    #[arg(long, value_name = "PATH")]
    cupti: Option<PathBuf>,
    /// Compile kernels without their regions, as `run` does
    #[arg(long, conflicts_with_all = ["regions", "region_blocks", "region_capacity"])]
    no_regions: bool,
    /// How many of a launch's blocks record their regions [default: 8]
    #[arg(long, value_name = "N")]
    region_blocks: Option<usize>,
    /// How many passes through regions each warp has room for [default: 8192]
    #[arg(long, value_name = "N")]
    region_capacity: Option<usize>,
}

impl Choices {
    fn options(&self) -> ProfileOptions {
        let options = self.region_blocks.into_iter().fold(ProfileOptions::default(), ProfileOptions::region_blocks);
        self.region_capacity.into_iter().fold(options, ProfileOptions::region_capacity)
    }

    fn outputs(&self) -> impl Iterator<Item = &Path> {
        [&self.trace, &self.html].into_iter().flatten().map(PathBuf::as_path)
    }

    fn write(&self, profile: &Profile, job: &run::Job<'_>) -> Result<()> {
        let mut forms = [(&self.trace, Profile::chrome_trace as fn(&Profile) -> String), (&self.html, Profile::html)];
        // Files come first, so that a closed pipe costs none of them.
        forms.sort_by_key(|(path, _)| path.as_deref().is_some_and(is_standard_output));
        for (path, form) in forms {
            path.iter().try_for_each(|path| files::write(path, form(profile).as_bytes()))?;
        }
        if job.is_output_taken {
            files::say(profile);
            return Ok(());
        }
        files::print(format!("{profile}\n"))
    }
}

pub fn main(Args { run, choices }: &Args) -> Result<()> {
    let job = run::Job::new(run, &choices.outputs().collect::<Vec<_>>())?;
    if let Some(path) = choices.cupti.as_ref().filter(|_| !job.device.is_simulator()) {
        Cupti::load_from(path)?;
    }
    let profiler = Profiler::with_options(&job.device, choices.options())?;
    let outcome = job.run(!choices.no_regions);
    match (outcome, profiler.finish()) {
        (Ok(()), profile) => choices.write(&profile?, &job),
        (Err(error), _) if files::is_closed_pipe(&error) && choices.outputs().next().is_some() => {
            anyhow::bail!("standard output was closed, so the run was cut short and no profile was written")
        }
        // What led up to a failure is worth seeing too.
        (Err(error), Ok(profile)) if !profile.kernels().is_empty() => {
            choices.write(&profile, &job).unwrap_or_else(|second| files::say(format_args!("error: {second:#}")));
            Err(error)
        }
        (Err(error), _) => Err(error),
    }
}
