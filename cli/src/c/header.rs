use mosaic::DType;
use mosaic::artifact::ParamType;

use super::{Function, identifier};

const OPENING: &str = r#"/* Written by mosaic-cli. Each function gives 0, or a status that mosaic_last_error() explains.
 * "Compiled entries" in mosaic.h says how to call them. */
#pragma once

#include "mosaic.h"

#ifdef __cplusplus
extern "C" {
#endif

"#;
const CLOSING: &str = "\n#ifdef __cplusplus\n}\n#endif\n";

/// The prototypes, for C and C++.
pub fn header(functions: &[Function<'_>]) -> String {
    format!("{OPENING}{}{CLOSING}", functions.iter().map(prototype).collect::<String>())
}

fn prototype(Function { symbol, entry }: &Function<'_>) -> String {
    let mut params = vec!["mosaic_stream *stream".to_owned()];
    for (index, param) in entry.params.iter().enumerate() {
        // The number keeps it apart from keywords, and from the others.
        let name = format!("{}_{index}", identifier(param.name.as_deref().unwrap_or("arg")));
        params.push(match &param.ty {
            ParamType::Scalar(dtype) => format!("{} {name}{}", scalar(*dtype), note(&param.ty)),
            ParamType::Tensor(_) => format!("const mosaic_value *{name}{}", note(&param.ty)),
            _ => format!("void *{name}"),
        });
    }
    for (index, ty) in entry.results.iter().enumerate() {
        params.push(match ty {
            ParamType::Scalar(dtype) => format!("{} *result{index}{}", scalar(*dtype), note(ty)),
            ParamType::Tensor(_) => format!("mosaic_value *result{index}{}", note(ty)),
            _ => format!("void **result{index}"),
        });
    }
    format!("mosaic_status {symbol}({});\n", params.join(", "))
}

/// What the C type leaves unsaid.
fn note(ty: &ParamType) -> String {
    match ty {
        ParamType::Tensor(_) => format!(" /* {ty} */"),
        ParamType::Scalar(dtype) if dtype.is_float() && dtype.size() < 4 => format!(" /* the bits of {ty} */"),
        _ => String::new(),
    }
}

fn scalar(dtype: DType) -> String {
    match dtype {
        DType::Bool => "bool".into(),
        DType::F32 => "float".into(),
        DType::F64 => "double".into(),
        DType::I8 | DType::I16 | DType::I32 | DType::I64 => format!("int{}_t", 8 * dtype.size()),
        _ => format!("uint{}_t", 8 * dtype.size()),
    }
}
