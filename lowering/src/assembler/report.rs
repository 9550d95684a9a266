//! Reads an assembler's log.

use std::collections::HashMap;

use mosaic_abi::ErrorKind;
use mosaic_abi::artifact::{GpuModule, Location, Resources};

use crate::{Diagnostic, Error, Severity, Stage};

/// The number that stands in front of `label`, as in `40 registers`.
fn number_before(line: &str, label: &str) -> Option<usize> {
    line.split_once(label)?.0.split_whitespace().next_back()?.parse().ok()
}

/// A log line without its `ptxas info    :`.
fn text(line: &str) -> &str {
    line.split_once(" : ").map_or(line, |(_, text)| text).trim()
}

/// Sets each kernel's resources from the module's log, and gives what the user should be warned of.
pub(super) fn read(module: &mut GpuModule, location: Option<Location>) -> Vec<Diagnostic> {
    let (mut found, mut current, mut warnings) = (HashMap::<&str, Resources>::new(), "", Vec::new());
    for line in module.log.lines() {
        if let Some((_, name)) = line.split_once("Function properties for ") {
            current = name.trim();
        } else if line.contains("Potential Performance Loss") || line.contains("warning : ") {
            warnings.push(format!("the assembler says: {}", text(line)));
        } else if !current.is_empty() {
            let Resources { registers, shared_bytes, stack_bytes, spill_store_bytes, spill_load_bytes, .. } =
                found.entry(current).or_default();
            for (field, label) in [
                (registers, " registers"),
                (shared_bytes, " bytes smem"),
                (stack_bytes, " bytes stack frame"),
                (spill_store_bytes, " bytes spill stores"),
                (spill_load_bytes, " bytes spill loads"),
            ] {
                *field = number_before(line, label).unwrap_or(*field);
            }
        }
    }
    for kernel in &mut module.kernels {
        kernel.resources = found.get(kernel.symbol.as_str()).copied();
        if let Some(Resources { registers, spill_store_bytes: spilled @ 1.., .. }) = kernel.resources {
            warnings.push(format!(
                "the kernel `{}` does not fit in {registers} registers, and spills {spilled} bytes",
                kernel.name
            ));
        }
    }
    warnings.into_iter().map(|warning| Diagnostic::new(Severity::Warning, location.clone(), warning)).collect()
}

/// The error for PTX that the assembler refused. It quotes the first line of PTX that the log points at.
pub(super) fn refusal(module: &GpuModule, log: &str, location: Option<Location>) -> Error {
    let first = log.lines().find(|line| line.contains("error") || line.contains("fatal")).unwrap_or_default();
    let kind = match first {
        _ if first.contains("too much") || first.contains("too many") => ErrorKind::Limit,
        _ if first.contains("not supported on") || first.contains("requires .target") => ErrorKind::Unsupported,
        _ => ErrorKind::InvalidInput,
    };
    let error = Error::new(
        Stage::Assemble,
        kind,
        location,
        format!("the assembler refused `{}`: {}", module.name, text(first)),
    );
    let number = first.split_once(", line ").and_then(|(_, rest)| rest.split(';').next()?.parse::<usize>().ok());
    match number.and_then(|number| module.ptx.lines().nth(number.checked_sub(1)?)) {
        Some(line) => error
            .with_note(None, format!("the PTX there is `{}`", line.split_whitespace().collect::<Vec<_>>().join(" "))),
        None => error,
    }
    .with_log(log)
}
