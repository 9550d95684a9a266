//! Continuous batching: a prompt starts as soon as the batch has a free slot, and the cache has pages for all its tokens.

use anyhow::{Result, ensure};
use fastrand::Rng;
use mosaic::bf16;

use crate::model::PAGE;
use crate::steps::{Pending, Row, Steps};

/// A new token of the answer to the prompt with this index.
pub struct Token {
    pub prompt: usize,
    pub id: u32,
    pub is_last: bool,
    /// Those that it was drawn from, if they are wanted.
    pub logits: Vec<bf16>,
}

pub struct Scheduler {
    pub steps: Steps,
    pub pages: usize,
    pub max_tokens: usize,
    pub stop_tokens: Vec<u32>,
    pub wants_logits: bool,
    pub random: Rng,
}

struct Sequence {
    prompt: usize,
    pages: Vec<i32>,
    random: Rng,
    /// Its tokens that the device has been asked for, those that have come, and the most. All count the prompt's.
    submitted: usize,
    received: usize,
    limit: usize,
}

impl Sequence {
    /// Its row in a pass that draws one more token, unless it has all.
    fn advance(&mut self) -> Option<Row<'_>> {
        (self.submitted < self.limit).then(|| {
            self.submitted += 1;
            Row { pages: &self.pages, position: self.submitted - 2, uniform: self.random.f32() }
        })
    }
}

struct Batch {
    slots: Vec<Option<Sequence>>,
    free_pages: Vec<i32>,
}

impl Scheduler {
    pub fn check(&self, prompt: &[u32]) -> Result<()> {
        let (context, vocabulary) = (self.steps.model.context(), self.steps.model.config.vocab_size);
        ensure!(!prompt.is_empty(), "a prompt has no tokens");
        ensure!(
            prompt.len() < context,
            "a prompt has {} tokens, and the model or `--cache` leaves room for {context} with the answer",
            prompt.len()
        );
        let greatest = prompt.iter().copied().max().unwrap_or(0);
        ensure!((greatest as usize) < vocabulary, "a prompt has the token {greatest}, and the model has {vocabulary}");
        Ok(())
    }

    /// Answers all the prompts, which have been checked, and hands each token to `emit` as it comes.
    pub fn run(&mut self, prompts: &[Vec<u32>], emit: &mut dyn FnMut(Token) -> Result<()>) -> Result<()> {
        let slots = (0..self.steps.batch()).map(|_| None).collect();
        let mut batch = Batch { slots, free_pages: (0..self.pages as i32).rev().collect() };
        let (mut waiting, mut ahead) = (prompts.iter().enumerate().peekable(), None::<Pending>);
        let (max_tokens, context) = (self.max_tokens, self.steps.model.context());
        let limit_of = |prompt: &[u32]| prompt.len().saturating_add(max_tokens).min(context);
        loop {
            let slot = batch.slots.iter().position(Option::is_none);
            let fits = |(_, prompt): &(usize, &Vec<u32>)| limit_of(prompt).div_ceil(PAGE) <= batch.free_pages.len();
            if let Some((slot, (index, prompt))) = slot.and_then(|slot| Some((slot, waiting.next_if(fits)?))) {
                if let Some(pending) = ahead.take() {
                    self.receive(&mut batch, &pending, emit)?;
                }
                let (limit, random) = (limit_of(prompt), self.random.fork());
                let pages = batch.free_pages.split_off(batch.free_pages.len() - limit.div_ceil(PAGE));
                let sequence =
                    Sequence { prompt: index, pages, random, submitted: prompt.len(), received: prompt.len(), limit };
                if let Some(row) = batch.slots[slot].insert(sequence).advance() {
                    let pending = self.steps.prefill(slot, prompt, row)?;
                    self.receive(&mut batch, &pending, emit)?;
                }
                continue;
            }
            // The next step is submitted before this one's tokens are known. So a sequence that stops wastes one row.
            let rows = Vec::from_iter(batch.slots.iter_mut().map(|slot| slot.as_mut()?.advance()));
            let next = rows.iter().any(Option::is_some).then(|| self.steps.step(&rows)).transpose()?;
            match std::mem::replace(&mut ahead, next) {
                Some(pending) => self.receive(&mut batch, &pending, emit)?,
                None if ahead.is_none() => return Ok(()),
                None => {}
            }
        }
    }

    /// Takes the oldest token that each sequence still has to get.
    fn receive(&self, batch: &mut Batch, pending: &Pending, emit: &mut dyn FnMut(Token) -> Result<()>) -> Result<()> {
        for (at, (slot, id)) in batch.slots.iter_mut().zip(self.steps.tokens(pending)?).enumerate() {
            let Some(sequence) = slot.as_mut().filter(|it| it.received < it.submitted) else { continue };
            sequence.received += 1;
            let is_last = sequence.received == sequence.limit || self.stop_tokens.contains(&(id as u32));
            let logits = if self.wants_logits { self.steps.logits(pending, at)? } else { Vec::new() };
            emit(Token { prompt: sequence.prompt, id: id as u32, is_last, logits })?;
            batch.free_pages.extend(slot.take_if(|_| is_last).into_iter().flat_map(|ended| ended.pages));
        }
        Ok(())
    }
}
