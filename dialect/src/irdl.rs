//! The dialect in IRDL, from which MLIR learns it.

use std::fmt::Write;

use crate::{AttributeKind, Kind, Opcode};

const TYPES: &str = "
    irdl.attribute @warp {}
    irdl.attribute @warpgroup {}
    irdl.type @barriers {}
    irdl.type @shared {
      %tile = irdl.any
      irdl.parameters(tile: %tile)
    }";

/// The dialect's definition. For a tile op it checks only the numbers of operands and results, since [`verify`](crate::verify)
/// has better words for the rest.
pub fn irdl() -> String {
    let mut text = format!("module {{ irdl.dialect @mosaic {{ {TYPES}\n");
    for code in Opcode::ALL {
        let definition = code.definition();
        let _ = writeln!(text, "irdl.operation @{} {{", code.name().trim_start_matches("mosaic."));
        let operands = definition
            .operands
            .iter()
            .enumerate()
            .map(|(at, role)| (format!("{role:?}{at}").to_lowercase(), role.kind(), role.is_variadic()));
        let results =
            definition.result.map(|kind| ("result".to_owned(), kind, kind == Kind::Any || definition.has_function));
        let results =
            results.into_iter().chain(definition.gives_indices.then(|| ("order".to_owned(), Kind::Tile, false)));
        for (list, entries) in [("operands", operands.collect::<Vec<_>>()), ("results", results.collect())] {
            let mut names = Vec::new();
            for (index, (name, kind, is_variadic)) in entries.iter().enumerate() {
                let constraint = match kind {
                    Kind::Bool if !definition.is_for_tiles() => "irdl.is i1",
                    Kind::Word => "irdl.is i64",
                    _ => "irdl.any",
                };
                let is_optional = definition.ends_optionally && index + 1 == entries.len();
                let count = [(*is_variadic, "variadic"), (is_optional, "optional")]
                    .into_iter()
                    .find(|it| it.0)
                    .map_or("", |it| it.1);
                let _ = writeln!(text, "%{name} = {constraint}");
                names.push(format!("{name}: {count} %{name}"));
            }
            let _ = writeln!(text, "irdl.{list}({})", names.join(", "));
        }
        let strings =
            definition.attributes.iter().filter(|it| matches!(it.kind, AttributeKind::Text(_)) && !it.is_optional);
        for attribute in strings.filter(|_| !definition.is_for_tiles()) {
            let _ = writeln!(
                text,
                "%string = irdl.base \"#builtin.string\"\nirdl.attributes {{\"{}\" = %string}}",
                attribute.name
            );
        }
        if definition.has_function {
            text += "%function = irdl.region\nirdl.regions(function: %function)\n";
        }
        text += "}\n";
    }
    text + "} }"
}
