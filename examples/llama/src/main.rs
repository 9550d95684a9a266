//! Llama and its relatives, from a checkpoint to streamed tokens, on Mosaic's kernels alone. `docs/llama.md` describes it.

mod answers;
mod checkpoint;
mod codec;
mod config;
#[cfg(feature = "hub")]
mod hub;
mod model;
mod rehearsal;
mod scheduler;
mod steps;
#[cfg(feature = "text")]
mod text;
mod weights;

use std::io::{Write, stderr, stdin, stdout};
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Instant;

use anyhow::{Context, Result, anyhow};
use clap::Parser;
use clap::builder::RangedU64ValueParser;
use indicatif::{ProgressBar, ProgressFinish};
use mosaic::prelude::*;
use mosaic_kernels::Library;

use crate::answers::Answers;
use crate::checkpoint::Checkpoint;
use crate::codec::{Codec, Numbers};
use crate::config::Config;
use crate::model::{Model, PAGE};
use crate::scheduler::Scheduler;
use crate::steps::{CHUNK, Sampling, Steps};
use crate::weights::{Reader, Weights};

/// Answers prompts with a Llama, Mistral or Qwen2 model.
#[derive(Parser)]
#[command(version)]
struct Options {
    /// A folder with config.json and safetensors weights, or a name on the Hugging Face Hub
    model: PathBuf,
    /// They are answered side by side. With none, each line of standard input is answered in turn
    prompts: Vec<String>,
    /// Continue each prompt, and do not make it a message of a chat
    #[arg(long)]
    raw: bool,
    /// Prompts and answers are the tokens' numbers
    #[arg(long)]
    ids: bool,
    /// The most tokens of an answer
    #[arg(long, short = 'n', default_value_t = 256, value_parser = count(1 << 30))]
    max_tokens: usize,
    /// Go on after a token that ends the text
    #[arg(long)]
    ignore_eos: bool,
    #[command(flatten)]
    sampling: Sampling,
    /// Decides the random numbers
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Round the layers' matrices to 4 bits, with a scale for each GROUP weights: a multiple of 32
    #[arg(long, value_name = "GROUP", value_parser = group_size)]
    int4: Option<usize>,
    /// The most sequences in a step
    #[arg(long, default_value_t = 32, value_parser = count(CHUNK as u64))]
    batch: usize,
    /// The tokens that the KV cache holds, for all sequences together
    #[arg(long, default_value_t = 8192, value_parser = count(1 << 24))]
    cache: usize,
    /// Print each batch of answers as a line of JSON, with tokens and times
    #[arg(long)]
    json: bool,
    /// Save the logits of each answer's tokens, as safetensors
    #[arg(long, value_name = "FILE")]
    logits: Option<PathBuf>,
}

fn count(most: u64) -> RangedU64ValueParser<usize> {
    (1..=most).into()
}

fn group_size(text: &str) -> Result<usize, &'static str> {
    text.parse().ok().filter(|size: &usize| *size > 0 && size.is_multiple_of(32)).ok_or("it must be a multiple of 32")
}

fn find(model: &Path) -> Result<PathBuf> {
    match model.to_str() {
        _ if model.is_dir() => Ok(model.into()),
        #[cfg(feature = "hub")]
        Some(name) if !name.starts_with(['.', '/']) => {
            hub::fetch(name).with_context(|| format!("`{name}` is no folder, and the hub did not give it"))
        }
        _ if cfg!(feature = "hub") => Err(anyhow!("`{}` is no folder", model.display())),
        _ => Err(anyhow!("`{}` is no folder; a name on the hub needs `--features hub`", model.display())),
    }
}

fn codec(options: &Options, _folder: &Path) -> Result<Box<dyn Codec>> {
    match options.ids {
        true => Ok(Box::new(Numbers)),
        #[cfg(feature = "text")]
        false => Ok(Box::new(text::Text::read(_folder, !options.raw)?)),
        #[cfg(not(feature = "text"))]
        false => Err(anyhow!("text needs `--features text`; this build takes only `--ids`")),
    }
}

struct Session<'a> {
    options: &'a Options,
    start: Instant,
    checkpoint: Checkpoint,
    codec: Box<dyn Codec>,
    scheduler: Scheduler,
    /// The seconds that reading the weights took.
    reading: f64,
}

impl<'a> Session<'a> {
    /// The tokenizer is read while the GPU opens, and the kernels are prepared while the weights are read.
    fn open(options: &'a Options, start: Instant) -> Result<Self> {
        let folder = find(&options.model)?;
        let (config, checkpoint) = (Config::read(&folder)?, Checkpoint::open(&folder)?);
        let (codec, device) = std::thread::scope(|scope| {
            let (codec, device) = (scope.spawn(|| codec(options, &folder)), Device::from_env());
            (codec.join().unwrap_or_else(|_| Err(anyhow!("the tokenizer is damaged"))), device)
        });
        let (codec, device) = (codec?, device?);
        let (stream, library) = (device.stream()?, Library::new(&Engine::new(&device)));

        let weights = Weights::allocate(&stream, &config, &checkpoint, options.int4)?;
        let stop_tokens = if options.ignore_eos { Vec::new() } else { config.stop_tokens() };
        let (pages, batch) = (options.cache.div_ceil(PAGE), options.batch.min(options.prompts.len().max(1)));
        let model = Model::new(&stream, config, weights, [pages, CHUNK])
            .context("no room for the KV cache; try a smaller `--cache`")?;
        let mut steps = Steps::new(model, &library, &stream, batch, options.sampling)?;

        let prompts = options.prompts.iter().map(|prompt| codec.encode(prompt)).collect::<Result<Vec<_>>>()?;
        // Prompts that are still to come are most likely short.
        let lengths = prompts.iter().map(Vec::len).chain(prompts.is_empty().then_some(64));
        let rehearsal = steps.rehearse(lengths.clone(), lengths.max().unwrap_or(0) + options.max_tokens)?;
        let reading = std::thread::scope(|scope| {
            scope.spawn(|| rehearsal.prepare(&library));
            let (progress, begun) = (ProgressBar::no_length().with_finish(ProgressFinish::AndClear), Instant::now());
            let reader = Reader { stream: &stream, library: &library, checkpoint: &checkpoint };
            steps.model.weights.read(&reader, &progress).map(|()| begun.elapsed().as_secs_f64())
        })?;

        let (max_tokens, wants_logits, random) =
            (options.max_tokens, options.logits.is_some(), fastrand::Rng::with_seed(options.seed));
        let scheduler = Scheduler { steps, pages, max_tokens, stop_tokens, wants_logits, random };
        Ok(Self { options, start, checkpoint, codec, scheduler, reading })
    }

    fn encode(&self, prompt: &str) -> Result<Vec<u32>> {
        let tokens = self.codec.encode(prompt)?;
        self.scheduler.check(&tokens).map(|()| tokens)
    }

    fn answer(&mut self, prompts: &[Vec<u32>]) -> Result<()> {
        let mut answers = Answers::new(prompts, &*self.codec, self.start);
        let ran = self.scheduler.run(prompts, &mut |token| {
            answers.add(token)?;
            if self.options.json { Ok(()) } else { answers.print(&mut stdout()) }
        });
        // Logits that are not finite fail the sampler's check.
        ran.map_err(|error| {
            match error.to_string().contains("greatest logit").then(|| self.checkpoint.find_not_finite()) {
                Some(Some(name)) => error.context(format!("`{name}` holds a weight that is not finite")),
                _ => error,
            }
        })?;
        self.options.logits.iter().try_for_each(|path| answers.save_logits(path))?;

        if self.options.json {
            let bytes = self.scheduler.steps.model.weights.bytes_of_step();
            let report =
                serde_json::json!({"answers": answers.all, "reading_seconds": self.reading, "bytes_of_step": bytes});
            return Ok(writeln!(stdout(), "{report}")?);
        }
        let times = || answers.all.iter().flat_map(|answer| answer.seconds.iter().copied());
        let (first, last, count) =
            (times().fold(f64::INFINITY, f64::min), times().fold(0.0, f64::max), times().count());
        let rate = if count > 1 {
            format!(", then {:.1} tokens/s", (count - 1) as f64 / (last - first))
        } else {
            String::new()
        };
        Ok(writeln!(stderr(), "[weights read in {:.2} s, first token at {first:.2} s{rate}]", self.reading)?)
    }
}

fn report(error: &anyhow::Error) -> ExitCode {
    _ = writeln!(stderr(), "error: {}", format!("{error:#}").trim_start_matches("error: "));
    ExitCode::FAILURE
}

fn run(start: Instant) -> Result<ExitCode> {
    let options = Options::parse();
    let mut session = Session::open(&options, start)?;
    if !options.prompts.is_empty() {
        let prompts = options.prompts.iter().map(|prompt| session.encode(prompt)).collect::<Result<Vec<_>>>()?;
        return session.answer(&prompts).map(|()| ExitCode::SUCCESS);
    }
    let mut status = ExitCode::SUCCESS;
    for line in stdin().lines() {
        match Some(line?).filter(|line| !line.trim().is_empty()).map(|line| session.encode(&line)) {
            Some(Ok(prompt)) => session.answer(&[prompt])?,
            Some(Err(error)) => status = report(&error),
            None => {}
        }
    }
    Ok(status)
}

fn main() -> ExitCode {
    run(Instant::now()).unwrap_or_else(|error| report(&error))
}
