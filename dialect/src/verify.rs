//! Checks one op against its entry in the table.

use crate::{Attribute, AttributeKind, AttributeValue, Instance, Opcode};

/// Checks the op's operands, its attributes, and how their shapes fit. The error is a whole sentence.
pub fn verify(code: Opcode, op: &Instance) -> Result<(), String> {
    let definition = code.definition();
    let operands = op
        .operands
        .iter()
        .enumerate()
        .filter_map(|(at, ty)| Some((format!("operand {at}"), ty, definition.role(at)?.kind())));
    let results =
        op.results.iter().zip(definition.result.iter().cycle()).map(|(ty, &kind)| ("the result".to_owned(), ty, kind));
    for (what, (ty, spelling), kind) in operands.chain(results) {
        if let (false, wanted) = kind.admits(ty) {
            return Err(format!("{what} of `{code}` must be {wanted}, and is {spelling}"));
        }
    }
    let names: Vec<&str> = definition.attributes.iter().map(|attribute| attribute.name).collect();
    if let Some((name, ..)) =
        op.attributes.iter().find(|(name, ..)| !names.contains(&name.as_str()) && !name.contains('.'))
    {
        let known = if names.is_empty() { "none".to_owned() } else { names.join(", ") };
        return Err(format!("`{code}` has no attribute `{name}`; it takes {known}"));
    }
    definition.attributes.iter().try_for_each(|attribute| check_attribute(code, op, attribute))?;
    let takes_stages = [Opcode::SharedAlloc, Opcode::SharedStage, Opcode::SharedRemote].contains(&code);
    if let Some(staged) = op.tiles().into_iter().find(|tile| tile.stages.is_some() && !takes_stages) {
        return Err(format!(
            "`{code}` takes one stage, and {staged} is several; pick one with `{}`",
            Opcode::SharedStage
        ));
    }
    (definition.rule)(op).map_err(|complaint| format!("`{code}` {complaint}"))
}

fn check_attribute(code: Opcode, op: &Instance, attribute: &Attribute) -> Result<(), String> {
    let found = op.attributes.iter().find(|(name, ..)| name == attribute.name);
    let fits = match (attribute.kind, found.map(|(_, value, _)| value)) {
        (_, None) => attribute.is_optional,
        (AttributeKind::Int(least, most), Some(AttributeValue::Int(value))) => (least..=most).contains(value),
        (AttributeKind::Text(cases), Some(AttributeValue::Text(case))) => {
            cases.is_empty() || cases.contains(&case.as_str())
        }
        (AttributeKind::Pair, Some(AttributeValue::Ints(pair))) => matches!(pair[..], [(0..), (0..)]),
        (kind, value) => matches!((kind, value), (AttributeKind::Unit, Some(AttributeValue::Unit))),
    };
    if fits {
        return Ok(());
    }
    let wanted = match attribute.kind {
        AttributeKind::Int(least, most) => format!("an integer from {least} to {most}"),
        AttributeKind::Text([]) => "a string".into(),
        AttributeKind::Text(cases) => format!("one of {cases:?}"),
        AttributeKind::Pair => "two numbers that are not negative".into(),
        AttributeKind::Unit => "a name with no value".into(),
    };
    let found = found.map_or("missing", |(.., spelling)| spelling);
    Err(format!("`{}` of `{code}` must be {wanted}, and is {found}", attribute.name))
}
