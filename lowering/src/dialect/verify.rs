//! Checks each tile op by itself, against its entry in the table.

use mosaic_abi::DType;
use mosaic_dialect::{self as table, AttributeValue, Instance};

use super::TileType;
use crate::Result;
use crate::ir::{Attr, Cx, Op, Type, Value};

/// Whether this is a public op about tiles, or any op that takes or gives one.
pub(crate) fn is_tile_op(op: Op) -> bool {
    let is_tile = |value: Value| value.ty().is_tensor() || value.ty().dialect() == "mosaic";
    op.definition().is_some_and(|it| it.is_for_tiles()) || op.operands().into_iter().chain(op.results()).any(is_tile)
}

pub(crate) fn verify(cx: &Cx, op: Op) -> Result<()> {
    if let Some(ty) =
        op.defined_values().into_iter().map(Value::ty).find(|&ty| ty.is_tensor() && TileType::of(ty).is_none())
    {
        let help = "a tile has two static sizes, a float or a signless integer type, and no encoding but `#mosaic.warp` or `#mosaic.warpgroup`";
        return Err(op.invalid(format!("{ty} is not a register tile")).with_help(help));
    }
    let Some(code) = op.opcode().filter(|code| code.definition().is_for_tiles()) else { return Ok(()) };
    let types = |values: Vec<Value>| values.iter().map(|it| (type_of(cx, it.ty()), it.ty().to_string())).collect();
    let attributes = op.attrs().into_iter().map(|(name, attr)| (name.to_string(), value_of(attr), attr.to_string()));
    let instance =
        Instance { operands: types(op.operands()), results: types(op.results()), attributes: attributes.collect() };
    table::verify(code, &instance).map_err(|message| op.invalid(message))?;
    if code.definition().has_function { verify_function(op) } else { Ok(()) }
}

/// The region takes an element of each tile twice over, and gives one of each.
fn verify_function(op: Op) -> Result<()> {
    let types = |values: Vec<Value>| values.into_iter().map(Value::ty).collect::<Vec<_>>();
    let elements: Vec<Type> = op.result_types().into_iter().map(Type::element).collect();
    if let Some(inner) = op.walk().into_iter().find(|&inner| is_tile_op(inner)) {
        return Err(
            inner.invalid("the function of a reduction or a scan works on single elements, and cannot use a tile")
        );
    }
    if elements.iter().any(|element| element.float_width() == Some(8)) {
        return Err(op
            .unsupported(format!("`{}` does not work on fp8", op.name()))
            .with_help("cast the tile to f16 or f32 first"));
    }
    let fits = matches!(op.regions()[0].blocks()[..], [block] if types(block.arguments()) == elements.repeat(2)
        && block.terminator().is_some_and(|end| end.name() == "gpu.yield" && types(end.operands()) == elements));
    if fits {
        return Ok(());
    }
    let list = elements.iter().map(Type::to_string).collect::<Vec<_>>().join(", ");
    Err(op.invalid(format!(
        "the region of `{}` must be one block that takes ({list}, {list}), and gives ({list}) to `gpu.yield`",
        op.name()
    )))
}

fn type_of(cx: &Cx, ty: Type) -> table::Type {
    let plain = |TileType { shape, element, scope, stages }| {
        Some(table::TileType { shape, element: DType::from_mlir_name(&element.to_string())?, scope, stages })
    };
    if let Some(tile) = TileType::of(ty).and_then(plain) {
        table::Type::Tile(tile)
    } else if let Some(tile) = TileType::of_shared(cx, ty).and_then(plain) {
        table::Type::Shared(tile)
    } else if let Some((strides, _)) = ty.strides_and_offset() {
        table::Type::Memref { element: ty.element().to_string(), rank: strides.len() }
    } else if ty == cx.ty("!mosaic.barriers") {
        table::Type::Barriers
    } else if ty.width().is_some() || ty.is_index() {
        table::Type::Scalar(ty.to_string())
    } else {
        table::Type::Other
    }
}

fn value_of(attr: Attr) -> AttributeValue {
    let unit = || (attr.to_string() == "unit").then_some(AttributeValue::Unit);
    (attr.int().map(AttributeValue::Int))
        .or_else(|| attr.string().map(AttributeValue::Text))
        .or_else(|| attr.ints().map(AttributeValue::Ints))
        .or_else(unit)
        .unwrap_or(AttributeValue::Other)
}
