//! A compile's result as bytes, from a child to its parent. Both are one program, so the form needs no version.

use std::time::Duration;

use mosaic_abi::artifact::Location;
use mosaic_abi::{Artifact, ErrorKind};

use crate::{Compiled, Diagnostic, Error, Listing, Result, Severity, Stage};

// The public types have no serde traits, which would have to be kept for good. Their variants travel as positions.
const STAGES: [Stage; 4] = [Stage::Parse, Stage::Lower, Stage::Llvm, Stage::Assemble];
const SEVERITIES: [Severity; 4] = [Severity::Error, Severity::Warning, Severity::Note, Severity::Help];
const LISTINGS: [Listing; 4] = [Listing::Mlir, Listing::HostMlir, Listing::Llvm, Listing::HostLlvm];
const KINDS: [ErrorKind; 6] = {
    use ErrorKind::*;
    [Internal, InvalidInput, Limit, Unsupported, Fault, Environment]
};

type Said = (usize, Option<Location>, String, Option<String>);
type Success = (Artifact, Vec<(String, Duration)>, Vec<(usize, usize, String)>);
type Failure = (usize, usize, Option<String>);
type Answer = (Vec<Said>, Result<Success, Failure>);

fn position<T: PartialEq>(all: &[T], one: T) -> usize {
    all.iter().position(|known| *known == one).unwrap_or(0)
}

pub(super) fn encode(result: Result<Compiled>) -> Vec<u8> {
    let (diagnostics, rest) = match result {
        Ok(Compiled { artifact, diagnostics, times, listings }) => {
            let listings = listings.into_iter().map(|(kind, module, text)| (position(&LISTINGS, kind), module, text));
            (diagnostics, Ok((artifact, times, listings.collect())))
        }
        Err(error) => {
            let rest = (position(&STAGES, error.stage()), position(&KINDS, error.kind()), error.log().map(Into::into));
            (error.diagnostics, Err(rest))
        }
    };
    let said = |Diagnostic { severity, location, message, source_line }| {
        (position(&SEVERITIES, severity), location, message, source_line)
    };
    let (answer, mut bytes): (Answer, _) = ((diagnostics.into_iter().map(said).collect(), rest), Vec::new());
    // Neither a vector nor these types can fail. If they did, the parent would find no answer.
    let _ = ciborium::into_writer(&answer, &mut bytes);
    bytes
}

pub(super) fn decode(bytes: &[u8]) -> Option<Result<Compiled>> {
    let (said, rest): Answer = ciborium::from_reader(bytes).ok()?;
    let diagnostic = |(severity, location, message, source_line): Said| {
        Some(Diagnostic { severity: *SEVERITIES.get(severity)?, location, message, source_line })
    };
    let diagnostics = said.into_iter().map(diagnostic).collect::<Option<_>>()?;
    Some(match rest {
        Ok((artifact, times, listings)) => {
            let listings = listings.into_iter().map(|(kind, module, text)| Some((*LISTINGS.get(kind)?, module, text)));
            Ok(Compiled { artifact, diagnostics, times, listings: listings.collect::<Option<_>>()? })
        }
        Err((stage, kind, log)) => {
            let error = Error::reported(*STAGES.get(stage)?, *KINDS.get(kind)?, diagnostics, "the compile failed");
            Err(log.into_iter().fold(error, Error::with_log))
        }
    })
}
