//! The steps of generating one token, whose time is that of reading the weights and the cache.

mod attention;

pub use attention::DecodeOptions;
