//! Collects the tokens of several prompts, which come side by side, and prints the answers in the prompts' order.

use std::io::Write;
use std::path::Path;
use std::time::Instant;

use anyhow::{Context, Result};
use mosaic::bf16;
use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde::Serialize;

use crate::codec::{Codec, Decoder};
use crate::scheduler::Token;

#[derive(Default, Serialize)]
pub struct Answer {
    prompt_tokens: Vec<u32>,
    pub tokens: Vec<u32>,
    text: String,
    /// When each token reached the host, from the start of the program.
    pub seconds: Vec<f64>,
    #[serde(skip)]
    logits: Vec<bf16>,
    #[serde(skip)]
    is_whole: bool,
}

pub struct Answers<'a> {
    pub all: Vec<Answer>,
    decoders: Vec<Decoder<'a>>,
    start: Instant,
    /// The answer that is being printed, and its bytes that have been.
    printed: (usize, usize),
}

impl<'a> Answers<'a> {
    pub fn new(prompts: &[Vec<u32>], codec: &'a dyn Codec, start: Instant) -> Self {
        let all = prompts.iter().map(|prompt| Answer { prompt_tokens: prompt.clone(), ..Answer::default() }).collect();
        Self { all, decoders: prompts.iter().map(|_| codec.decoder()).collect(), start, printed: (0, 0) }
    }

    pub fn add(&mut self, token: Token) -> Result<()> {
        let answer = &mut self.all[token.prompt];
        answer.seconds.push(self.start.elapsed().as_secs_f64());
        answer.tokens.push(token.id);
        answer.logits.extend(token.logits);
        answer.text += &self.decoders[token.prompt](token.id)?;
        answer.is_whole = token.is_last;
        Ok(())
    }

    /// Prints what is new, as far as the answers before it are whole.
    pub fn print(&mut self, to: &mut impl Write) -> Result<()> {
        while let Some(Answer { text, is_whole, .. }) = self.all.get(self.printed.0) {
            write!(to, "{}", &text[std::mem::replace(&mut self.printed.1, text.len())..])?;
            if !is_whole {
                break;
            }
            writeln!(to)?;
            self.printed = (self.printed.0 + 1, 0);
        }
        Ok(to.flush()?)
    }

    /// Writes a tensor for each answer, which is named by its index and has a row for each token.
    pub fn save_logits(&self, path: &Path) -> Result<()> {
        let mut tensors = Vec::new();
        for (index, Answer { tokens, logits, .. }) in self.all.iter().enumerate() {
            let shape = vec![tokens.len(), logits.len() / tokens.len().max(1)];
            tensors.push((index.to_string(), TensorView::new(Dtype::BF16, shape, bytemuck::cast_slice(logits))?));
        }
        std::fs::write(path, safetensors::serialize(tensors, None)?)
            .with_context(|| format!("cannot write {}", path.display()))
    }
}
