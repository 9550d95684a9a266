//! Entries as C functions: an object that holds the artifact and a thunk for each, and its header.

mod header;
mod object;

use std::collections::HashMap;

use anyhow::{Result, bail, ensure};
use mosaic::Bundle;
use mosaic::artifact::{EntryInfo, ParamType};

pub use self::header::header;
pub use self::object::{object, shared_library};

/// An entry, and its name in C.
pub struct Function<'a> {
    symbol: String,
    entry: &'a EntryInfo,
}

/// One for each entry, in the artifact's order.
pub fn functions<'a>(bundle: &'a Bundle, prefix: &str) -> Result<Vec<Function<'a>>> {
    let entries = bundle.artifacts().first().map_or(&[][..], |artifact| artifact.entries());
    ensure!(!entries.is_empty(), "it has no public host function\n  help: C launches kernels from `--emit artifact`");
    let mut taken = HashMap::new();
    let function = |entry: &'a EntryInfo| {
        let (name, symbol) = (&entry.name, identifier(&format!("{prefix}{}", entry.name)));
        ensure!(symbol != "main", "`main` is the C program's own name; give a `--prefix`");
        if let Some(other) = taken.insert(symbol.clone(), name) {
            bail!("`{other}` and `{name}` would both be `{symbol}`; rename one");
        }
        for ty in entry.params.iter().map(|param| &param.ty).chain(&entry.results) {
            let is_known = matches!(ty, ParamType::Scalar(_) | ParamType::Tensor(_) | ParamType::Pointer);
            ensure!(is_known, "C cannot pass {ty} to or from `{name}`; make that function private");
        }
        Ok(Function { symbol, entry })
    };
    entries.iter().map(function).collect()
}

fn identifier(name: &str) -> String {
    let start = if name.starts_with(|first: char| first.is_ascii_digit()) { "_" } else { "" };
    start.to_owned() + &name.replace(|letter: char| !letter.is_ascii_alphanumeric(), "_")
}
