//! A decoder layer for a few tokens, in five launches.
//!
//! Each lasts only microseconds, so memory would idle at every boundary. A kernel therefore starts beside the one ahead of
//! it, fills its registers with what no running kernel writes, and only then waits.

mod attention;
mod linear;
mod pieces;
mod tuning;

use std::sync::LazyLock;

use mosaic::operator::Operator;

pub(crate) static OPERATORS: &[&LazyLock<Operator>] =
    &[&linear::DECODE_LINEAR, &linear::DECODE_GLU, &attention::DECODE_ROPE_ATTENTION];
