//! Keeps the tables of `docs/dialect.md` the same as the table of ops. `MOSAIC_BLESS=1` rewrites them.

use crate::{Group, Opcode};

const GROUPS: [Group; 7] = [
    Group::Registers,
    Group::Shared,
    Group::Tma,
    Group::Products,
    Group::Synchronisation,
    Group::Checks,
    Group::Regions,
];
const HEAD: &str = "| op | operands | attributes | meaning |\n|---|---|---|---|\n";

fn row(code: Opcode) -> String {
    let definition = code.definition();
    let operands: Vec<String> = definition.operands.iter().map(|role| format!("{role:?}")).collect();
    let operands: Vec<String> = operands
        .into_iter()
        .map(|name| if name.len() > 1 { name.replace("Scales", " scales").to_lowercase() } else { name })
        .collect();
    let mark = |is_optional: bool| if is_optional { "?" } else { "" };
    let attributes: Vec<String> =
        definition.attributes.iter().map(|it| format!("`{}`{}", it.name, mark(it.is_optional))).collect();
    let cells =
        [operands.join(", ") + mark(definition.ends_optionally), attributes.join(", "), code.summary().trim().into()];
    format!("| `{code}` | {} |\n", cells.join(" | ")).replace("|  |", "| |").replace("|  |", "| |")
}

#[test]
fn the_manual_lists_every_public_op() {
    let path = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/dialect.md");
    let old = std::fs::read_to_string(path).unwrap();
    let (start, tables) = old.split_once(HEAD).unwrap();
    let tables: Vec<&str> = tables.split(HEAD).collect();
    assert_eq!(tables.len(), GROUPS.len());
    let mut new = start.to_owned();
    for (group, table) in GROUPS.into_iter().zip(tables) {
        new += HEAD;
        new.extend(Opcode::ALL.iter().filter(|code| code.definition().group == group).map(|&code| row(code)));
        new.extend(table.split_inclusive('\n').skip_while(|line| line.starts_with('|')));
    }
    if std::env::var_os("MOSAIC_BLESS").is_some() {
        return std::fs::write(path, new).unwrap();
    }
    assert!(new == old, "docs/dialect.md is out of date; run this test with MOSAIC_BLESS=1");
}
