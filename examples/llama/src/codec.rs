//! Between prompts or answers and their tokens.

use anyhow::{Context, Result};

/// Takes one answer's tokens in order, and gives the text that each completes.
pub type Decoder<'a> = Box<dyn FnMut(u32) -> Result<String> + 'a>;

pub trait Codec: Send {
    fn encode(&self, prompt: &str) -> Result<Vec<u32>>;
    fn decoder(&self) -> Decoder<'_>;
}

/// The tokens' numbers, with spaces between them.
pub struct Numbers;

impl Codec for Numbers {
    fn encode(&self, prompt: &str) -> Result<Vec<u32>> {
        prompt
            .split_whitespace()
            .map(|word| word.parse().with_context(|| format!("`{word}` is not a token's number")))
            .collect()
    }

    fn decoder(&self) -> Decoder<'_> {
        let mut space = "";
        Box::new(move |token| Ok(format!("{}{token}", std::mem::replace(&mut space, " "))))
    }
}
