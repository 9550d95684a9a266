//! Tiles, from Rust source to answers.

mod examples;
