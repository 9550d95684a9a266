//! Upstream's verifier asks for the width of a tensor map's elements, and crashes if they have none. It runs as part of
//! the parse, so this reads the text first. A spelling that it cannot follow is left to the guard around the parse.

use std::collections::HashMap;
use std::iter::successors;

use mosaic_abi::ErrorKind;

use super::Source;
use crate::{Error, Result, Stage};

const START: &str = "!nvgpu.tensormap.descriptor<";
/// How the names of integers and floats start, before their widths.
const NUMBERS: [&str; 6] = ["i", "si", "ui", "f", "bf", "tf"];
const MOST_ALIASES: usize = 16;

impl Source {
    pub(crate) fn check_tensor_maps(&self) -> Result<()> {
        let Some(text) = self.text().filter(|text| text.contains(START)) else { return Ok(()) };
        let definitions = text.lines().filter_map(|line| line.trim_start().strip_prefix('!')?.split_once('='));
        let aliases: HashMap<&str, &str> = definitions.map(|(name, ty)| (name.trim_end(), ty.trim_start())).collect();
        let mut line_start = 0;
        for line in text.split_inclusive('\n') {
            let code = line.split("//").next().unwrap_or_default();
            let is_bad = |options: &str| lacks_width(options, &aliases);
            if let Some(first) = code.find(START).filter(|_| code.split(START).skip(1).any(is_bad)) {
                let message = "the elements of a tensor map must be integers or floats";
                let location = self.location_after(&self.bytes[..line_start + first]);
                return Err(Error::new(Stage::Parse, ErrorKind::InvalidInput, Some(location), message));
            }
            line_start += line.len();
        }
        Ok(())
    }
}

/// The text of the type that `text` starts with, through its aliases.
fn resolved<'a>(text: &'a str, aliases: &HashMap<&str, &'a str>) -> &'a str {
    let target = |text: &&'a str| {
        let name = text.strip_prefix('!')?.split(|c: char| !c.is_ascii_alphanumeric() && !"_$.-".contains(c)).next()?;
        aliases.get(name).copied()
    };
    successors(Some(text.trim_start()), target).take(MOST_ALIASES).last().unwrap_or(text)
}

fn lacks_width<'a>(options: &'a str, aliases: &HashMap<&str, &'a str>) -> bool {
    let tensor = options.split_once("tensor").and_then(|(_, rest)| rest.trim_start().strip_prefix('='));
    let Some(shape) = tensor.and_then(|tensor| resolved(tensor, aliases).strip_prefix("memref<")) else { return false };
    let element = shape.trim_start_matches(|c: char| c.is_ascii_digit() || "x? ".contains(c));
    let element = resolved(element, aliases);
    // One on a later line cannot be seen.
    !element.is_empty() && !element.split(|c: char| c.is_ascii_digit()).next().is_some_and(|it| NUMBERS.contains(&it))
}
