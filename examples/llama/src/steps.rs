//! The device's side of generation: prefill, and steps that each give every sequence one more token.
//!
//! A step is one command buffer, and takes its tokens from where the last one left them. There are two sets of inputs and
//! results, which steps use in turn. So the host fills and reads one set, on a stream of its own, while the device runs
//! with the other, and the device never waits.

use anyhow::Result;
use mosaic::prelude::*;
use mosaic::runtime::{AsView, AsViewMut, CommandBuffer, Event, View, ViewMut};
use mosaic_kernels::{Args, Library};

use crate::model::{Batch, Model, PAGE, Pass, Submit};
use crate::rehearsal::Rehearsal;

/// The most tokens of a prompt that one pass takes. Fewer are padded to a power of two, so that few kernels serve all.
pub const CHUNK: usize = 512;
const LEAST_CHUNK: usize = 16;
/// From this position on, a sequence makes its step a [`Pass::LongStep`].
const LONG: usize = 1024;

/// How a token is drawn from its logits.
#[derive(Clone, Copy, Debug, clap::Args)]
pub struct Sampling {
    /// With 0, the most likely token wins
    #[arg(long, default_value_t = 0.0, value_parser = up_to(f32::MAX))]
    temperature: f32,
    /// Draw only from so many of the most likely tokens
    #[arg(long, value_parser = crate::count(1 << 30))]
    top_k: Option<usize>,
    /// Draw only from the fewest tokens that have this share of the probability
    #[arg(long, default_value_t = 1.0, value_parser = up_to(1.0))]
    top_p: f32,
}

fn up_to(most: f32) -> impl Fn(&str) -> Result<f32, String> + Clone {
    move |text| text.parse().ok().filter(|it| (0.0..=most).contains(it)).ok_or(format!("it must be from 0 to {most:?}"))
}

impl Sampling {
    fn draw(
        self,
        submit: &mut Submit<'_>,
        logits: View<'_, bf16, 2>,
        uniform: View<'_, f32>,
        tokens: ViewMut<'_, i32>,
    ) -> Result<()> {
        let args = Args::new().set("logits", logits).set("uniform", uniform).set("temperature", self.temperature);
        submit("sample", args.set("top_k", self.top_k).set("top_p", self.top_p).set("y", tokens))
    }
}

/// What the host says about one sequence in a pass.
#[derive(Clone, Copy)]
pub struct Row<'a> {
    pub pages: &'a [i32],
    /// That of its last token.
    pub position: usize,
    /// It decides the next.
    pub uniform: f32,
}

/// The rows of a pass, on the device. Each has its position, its length, its random number, and then its pages.
struct Rows(Buffer<i32, 2>);

impl Rows {
    const HEADER: usize = 3;

    fn write(&mut self, stream: &Stream, rows: &[Option<Row<'_>>]) -> Result<()> {
        let mut all = vec![-1; self.0.len()];
        for (words, row) in all.chunks_mut(self.0.shape()[1]).zip(rows) {
            // Padding has no position and no keys.
            let Row { pages, position, uniform } =
                row.unwrap_or(Row { pages: &[], position: usize::MAX, uniform: 0.0 });
            words[..Self::HEADER].copy_from_slice(&[position as i32, position as i32 + 1, uniform.to_bits() as i32]);
            words[Self::HEADER..][..pages.len()].copy_from_slice(pages);
        }
        Ok(stream.write(&mut self.0, &all)?)
    }

    fn column(&self, at: usize) -> Result<View<'_, i32>> {
        Ok(self.0.view().transpose().slice(0, at..=at)?.with_rank()?)
    }

    fn uniform(&self) -> Result<View<'_, f32>> {
        Ok(self.column(2)?.reinterpret()?)
    }

    fn page_table(&self) -> Result<View<'_, i32, 2>> {
        Ok(self.0.view().slice(1, Self::HEADER..)?)
    }
}

/// A step's inputs and results, and its commands for short and for long caches, once they are recorded.
struct Set {
    rows: Rows,
    logits: Buffer<bf16, 2>,
    tokens: Buffer<i32>,
    commands: [Option<CommandBuffer>; 2],
}

/// Tokens that the device may still be drawing. They stay until the second step after this one is submitted.
pub struct Pending {
    set: usize,
    done: Event,
}

pub struct Steps {
    pub model: Model,
    library: Library,
    stream: Stream,
    transfers: Stream,
    sampling: Sampling,
    /// The row of a prompt, and the tokens and the positions of a chunk of it.
    prompt: (Rows, Buffer<i32, 2>),
    sets: [Set; 2],
    /// The set that has each sequence's last token.
    latest: usize,
}

fn submitting<'a>(library: &'a Library, stream: &'a Stream) -> impl FnMut(&str, Args<'_>) -> Result<()> + 'a {
    |name, args| Ok(library.call(stream, name, args)?)
}

fn padded(tokens: usize) -> usize {
    tokens.next_power_of_two().max(LEAST_CHUNK)
}

impl Steps {
    pub fn new(model: Model, library: &Library, stream: &Stream, batch: usize, sampling: Sampling) -> Result<Self> {
        let rows = |count: usize| stream.zeros([count, Rows::HEADER + model.context().div_ceil(PAGE)]).map(Rows);
        let set = || -> Result<Set> {
            let logits = stream.zeros([batch, model.config.vocab_size])?;
            Ok(Set { rows: rows(batch)?, logits, tokens: stream.zeros([batch])?, commands: [None, None] })
        };
        let (prompt, sets) = ((rows(1)?, stream.zeros([2, CHUNK])?), [set()?, set()?]);
        stream.synchronize()?;
        let (library, transfers) = (library.clone(), stream.device().stream()?);
        Ok(Self { model, library, stream: stream.clone(), transfers, sampling, prompt, sets, latest: 0 })
    }

    /// How many sequences a step takes.
    pub fn batch(&self) -> usize {
        self.sets[0].tokens.len()
    }

    /// The calls of prompts of these lengths, and then those of the steps of sequences up to the `longest`.
    pub fn rehearse(&mut self, lengths: impl Iterator<Item = usize>, longest: usize) -> Result<Rehearsal> {
        let mut rehearsal = Rehearsal::default();
        let mut note = |name: &str, args: Args<'_>| rehearsal.note(name, args);
        let chunks = lengths.flat_map(|length| [length.min(CHUNK), length.saturating_sub(1) % CHUNK + 1].map(padded));
        for tokens in std::collections::BTreeSet::from_iter(chunks) {
            self.submit_chunk(&mut note, tokens, Some(0))?;
        }
        self.submit_step(&mut note, Pass::Step)?;
        if self.model.context() > LONG && longest > LONG {
            self.submit_step(&mut note, Pass::LongStep)?;
        }
        Ok(rehearsal)
    }

    /// After the last chunk, the sequence in `slot` gets its first token.
    fn submit_chunk(&mut self, submit: &mut Submit<'_>, length: usize, slot: Option<usize>) -> Result<()> {
        let ((row, chunk), set) = (&self.prompt, &mut self.sets[self.latest]);
        let (tokens, positions) = chunk.view().slice(1, ..length)?.split_at(0, 1)?;
        let (tokens, positions) = (tokens.with_rank()?, positions.with_rank()?);
        let batch =
            Batch { tokens, positions, page_table: row.page_table()?, lengths: row.column(1)?, kind: Pass::Prefill };
        let Some(slot) = slot else { return self.model.forward(submit, batch, None) };
        let mut logits = set.logits.view_mut().slice(0, slot..=slot)?;
        self.model.forward(submit, batch, Some(logits.as_view_mut()))?;
        self.sampling.draw(submit, logits.as_view(), row.uniform()?, set.tokens.view_mut().slice(0, slot..=slot)?)
    }

    fn submit_step(&mut self, submit: &mut Submit<'_>, kind: Pass) -> Result<()> {
        let [last, Set { rows, logits, tokens, .. }] = self.sets.get_disjoint_mut([self.latest, 1 - self.latest])?;
        let (positions, page_table) = (rows.column(0)?, rows.page_table()?);
        let batch = Batch { tokens: last.tokens.view(), positions, page_table, lengths: rows.column(1)?, kind };
        self.model.forward(submit, batch, Some(logits.view_mut()))?;
        self.sampling.draw(submit, logits.view(), rows.uniform()?, tokens.view_mut())
    }

    /// Puts a prompt into the cache, and draws the next token for `slot`. No step may be pending.
    pub fn prefill(&mut self, slot: usize, prompt: &[u32], row: Row<'_>) -> Result<Pending> {
        let (library, stream) = (self.library.clone(), self.stream.clone());
        for (start, chunk) in (0..).step_by(CHUNK).zip(prompt.chunks(CHUNK)) {
            // Causal attention aligns the last query with the last key, so the padding comes first.
            let (length, end) = (padded(chunk.len()), start + chunk.len());
            let padding = |value: i32| std::iter::repeat_n(value, length - chunk.len());
            let tokens = padding(0).chain(chunk.iter().map(|&token| token as i32));
            let words = Vec::from_iter(tokens.chain(padding(-1)).chain(start as i32..end as i32));
            stream.write(&mut self.prompt.1.view_mut().slice(1, ..length)?, &words)?;
            self.prompt.0.write(&stream, &[Some(Row { position: end - 1, ..row })])?;
            self.submit_chunk(&mut submitting(&library, &stream), length, (end == prompt.len()).then_some(slot))?;
        }
        Ok(Pending { set: self.latest, done: stream.record()? })
    }

    /// Submits a step, with a row for each slot that has a sequence. Only the step before it may be pending.
    pub fn step(&mut self, rows: &[Option<Row<'_>>]) -> Result<Pending> {
        let next = 1 - self.latest;
        self.sets[next].rows.write(&self.transfers, rows)?;
        let is_long = rows.iter().flatten().any(|row| row.position >= LONG);
        let commands = match self.sets[next].commands[usize::from(is_long)].take() {
            Some(commands) => commands,
            None => {
                let (library, stream) = (self.library.clone(), self.stream.clone());
                let kind = if is_long { Pass::LongStep } else { Pass::Step };
                stream.try_capture(|| self.submit_step(&mut submitting(&library, &stream), kind))?
            }
        };
        self.sets[next].commands[usize::from(is_long)].insert(commands).replay(&self.stream)?;
        self.latest = next;
        Ok(Pending { set: next, done: self.stream.record()? })
    }

    /// Waits for the token of each slot.
    pub fn tokens(&self, pending: &Pending) -> Result<Vec<i32>> {
        self.transfers.wait(&pending.done)?;
        Ok(self.transfers.download(&self.sets[pending.set].tokens)?)
    }

    /// After that, the logits from which a slot's token was drawn.
    pub fn logits(&self, pending: &Pending, slot: usize) -> Result<Vec<bf16>> {
        Ok(self.transfers.download(&self.sets[pending.set].logits.view().slice(0, slot..=slot)?)?)
    }
}
