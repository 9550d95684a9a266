//! The operators `attention`, `attention_backward` and `attention_fp8`.

use std::sync::LazyLock;

use mosaic::DType;
use mosaic::operator::{Autocast, Operator, Schema, for_type};
use mosaic::prelude::*;

use super::backward::{backward, fused};
use super::formula::TABLES;
use super::forward::{forward, persistent};
use super::fp8;

const FLOATS: &str = "bf16|f16|f32";
const QUERIES: &str = "T[batch, heads, queries, head_dim]";
const RESULT: &str = "T[batch, heads, queries, value_dim]";
const NUMBERS: &str = "f32[batch, heads, queries]";
const NORMALIZERS: &str = "f32[batch, heads, 2, queries]";
/// Where these are given, the first axis of the keys is not that of the queries.
const RAGGED: [&str; 3] = ["query_starts", "key_starts", "page_table"];
const KEYS: [(&str, &str); 2] = [("k", "head_dim"), ("v", "value_dim")];
const BIAS: &str = "B[#batch, #heads, #queries, #scored]";

fn keys(first: &str, last: &str) -> String {
    format!("T[{first}, kv_heads, keys, {last}]")
}

pub(super) static ATTENTION: LazyLock<Operator> = LazyLock::new(|| {
    let doc = "`softmax(q @ k.T * scale) @ v`. Each is [batch, heads, positions, head_dim], and `k` and `v` may have fewer \
               heads. With `causal`, the last query is at the position of the last key, unless `alignment` is \"top_left\".";
    let schema = results(options(inputs(Schema::new("attention", doc), FLOATS), ""), RESULT)
        .saved("normalizers", NORMALIZERS)
        .autocast(Autocast::Lower)
        .backward("attention_backward");
    Operator::new(schema, |plan| match plan.dtype("T")? {
        DType::BF16 => forward::<bf16>(plan, Some(persistent)),
        DType::F16 => forward::<f16>(plan, Some(persistent)),
        _ => forward::<f32>(plan, None),
    })
});

pub(super) static ATTENTION_FP8: LazyLock<Operator> = LazyLock::new(|| {
    let doc = "`attention(q * q_scale, k * k_scale, v * v_scale)`, with both products in fp8. Each scale broadcasts to \
               [sequences, its own heads].";
    let schema = inputs(Schema::new("attention_fp8", doc), "f8e4m3").types("O", "bf16|f16");
    let schema =
        ["q", "k", "v"].into_iter().fold(options(schema, "& !q_scale & !k_scale & !v_scale"), |schema, name| {
            schema.input(&format!("{name}_scale"), &format!("f32[*{name}_scales]")).optional()
        });
    let schema = results(schema.dtype("out_dtype", "O"), &RESULT.replace('T', "O"));
    Operator::new(schema, |plan| for_type!(plan.dtype("O")?, O in [bf16, f16] => fp8::forward::<O>(plan)))
});

pub(super) static ATTENTION_BACKWARD: LazyLock<Operator> = LazyLock::new(|| {
    let schema = inputs(Schema::new("attention_backward", "The gradients of `attention`."), FLOATS)
        .input("output", RESULT)
        .input("normalizers", NORMALIZERS)
        .input("d_output", RESULT)
        .input("d_log_sum_exp", NUMBERS)
        .optional();
    let schema = options(schema, "& !bias")
        .input("seed", "i64[1]")
        .when("dropout")
        .input("bias", "B[*bias_shape]")
        .when("needs_bias")
        .or(BIAS)
        .optional()
        .gradient_of("q", QUERIES)
        .like("q");
    let schema = KEYS.into_iter().fold(schema, |schema, (name, last)| {
        let ragged = RAGGED.map(|option| format!("needs_{name} & {option}")).join(" | ");
        let schema = schema.gradient_of(name, &keys("kv_batch", last)).when(&ragged);
        schema.or(&keys("batch", last)).when(&format!("needs_{name}")).like(name)
    });
    let schema = schema
        .gradient_of("bias", "B[*bias_shape]")
        .when("needs_bias & bias")
        .gradient_of("sinks", "S[heads]")
        .when("needs_sinks & sinks");
    Operator::new(schema, |plan| match plan.dtype("T")? {
        DType::BF16 => backward::<bf16>(plan, Some(fused)),
        DType::F16 => backward::<f16>(plan, Some(fused)),
        _ => backward::<f32>(plan, None),
    })
});

/// The last arguments of a forward pass, and what it gives.
fn results(schema: Schema, output: &str) -> Schema {
    (schema.seed("seed").when("dropout"))
        .input("bias", BIAS)
        .optional()
        .flag("return_log_sum_exp", false)
        .result("output", output)
        .like("q")
        .saved("log_sum_exp", NUMBERS)
        .returned_if("return_log_sum_exp")
}

fn inputs(schema: Schema, types: &str) -> Schema {
    let schema = schema.types("T", types).types("B", FLOATS).types("S", FLOATS);
    KEYS.into_iter().fold(schema.input("q", QUERIES), |schema, (name, last)| {
        schema.input(name, &keys("kv_batch", last)).when(&RAGGED.join(" | ")).or(&keys("batch", last))
    })
}

/// `unless` is one more condition for splitting a call.
fn options(schema: Schema, unless: &str) -> Schema {
    let optional = |schema: Schema, (name, form): (&str, &str)| schema.input(name, form).optional();
    let schema = (schema.keywords().flag("causal", false))
        .choice("alignment", &["bottom_right", "top_left"], "bottom_right")
        .float("scale", None)
        .optional()
        .int("window", None)
        .optional()
        .int("lookahead", None)
        .optional()
        .float("softcap", None)
        .optional()
        .float("dropout", 0.0);
    let tensors = [
        ("mask", "bool[#batch, #heads, #queries, #scored]"),
        ("sinks", "S[heads]"),
        ("query_starts", "i32|i64[_]"),
        ("key_starts", "i32|i64[_]"),
        ("key_lengths", "i32|i64[_]"),
        ("page_table", "i32|i64[_, most_pages]"),
    ];
    let schema = tensors.into_iter().fold(schema, optional).text("score_mod").text("mask_mod");
    let table =
        |number| (format!("table{number}"), format!("bool|u8|i8|i16|i32|i64|f16|bf16|f32|f64[*table{number}_shape]"));
    // Random numbers and formulas depend on the index of the sequence and of the head.
    let is_alike = format!("!dropout & !score_mod & !mask_mod {unless}");
    ((0..TABLES).map(table).fold(schema, |schema, (name, form)| optional(schema, (&name, &form))))
        .parallel_if("batch", &format!("{is_alike} & !key_lengths & !{}", RAGGED.join(" & !")))
        .parallel_if("heads kv_heads", &is_alike)
}
