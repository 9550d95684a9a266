//! Rotary position embeddings.

mod kernels;
mod launches;

use std::sync::LazyLock;

use mosaic::operator::{Operator, Schema};

use self::launches::{Form, launches};

const HEADS: &str = "T[batch, heads, tokens, head_dim]";
const KV_HEADS: &str = "T[batch, kv_heads, tokens, head_dim]";

const DOC: &str = "Rotates pairs of each head's elements by their token's angles.

`x` is [batch, heads, tokens, head_dim]. `cos` and `sin` are [rows, pairs], or have a batch before that. A token takes the
row that `positions` gives it, or else that of its own index. Pair `i` is the elements `i` and `i + pairs`, or with
`interleaved` `2i` and `2i + 1`. Elements after the last pair are copied. `inverse` rotates the other way.";

const APPEND_DOC: &str = "Returns `rope(q)`, and writes `rope(k)` and `v` to a KV cache at `positions`.

A cache is [batch, kv_heads, positions, head_dim], or with `page_table` [pages, kv_heads, page_size, head_dim]. A token
whose position is negative is padding, and is not written.";

pub(crate) static OPERATORS: &[&LazyLock<Operator>] =
    &[&ROPE, &ROPE_BACKWARD, &ROPE_APPEND, &SPLIT_ROPE, &SPLIT_ROPE_BACKWARD];

static ROPE: LazyLock<Operator> = LazyLock::new(|| {
    let schema = rotation("rope", DOC, ["x", "y"]).backward("rope_backward");
    Operator::new(schema, |plan| launches(plan, Form::Rotate(["x", "y"]), plan.get("inverse")?))
});

static ROPE_BACKWARD: LazyLock<Operator> = LazyLock::new(|| {
    let schema = rotation("rope_backward", "The gradient of `rope`.", ["d_y", "d_x"]);
    Operator::new(schema, |plan| launches(plan, Form::Rotate(["d_y", "d_x"]), !plan.get::<bool>("inverse")?))
});

static ROPE_APPEND: LazyLock<Operator> = LazyLock::new(|| {
    let cache = |schema: Schema, name: &str, size: &str| {
        let schema = schema.updated(name, &format!("T[pages, kv_heads, slots, {size}]")).when("page_table");
        schema.or(&format!("T[batch, kv_heads, slots, {size}]"))
    };
    let append = typed("rope_append", APPEND_DOC)
        .input("q", HEADS)
        .input("k", KV_HEADS)
        .input("v", "T[batch, kv_heads, tokens, value_dim]");
    let append = cache(cache(with_angles(append), "k_cache", "head_dim"), "v_cache", "value_dim")
        .input("page_table", "i32[batch, _]")
        .optional()
        .keywords()
        .flag("interleaved", false)
        .result("y", HEADS)
        .like("q")
        .parallel("heads kv_heads");
    Operator::new(append, |plan| launches(plan, Form::Append, false))
});

static SPLIT_ROPE: LazyLock<Operator> = LazyLock::new(|| {
    let doc = "`rope(q)`, `rope(k)` and `v`, which lie side by side along the heads of `qkv`, as a fused projection gives them.";
    let schema = typed("split_rope", doc).input("qkv", "T[batch, all_heads, tokens, head_dim]");
    let schema = with_angles(schema).optional().keywords().int("kv_heads", None).flag("interleaved", false);
    let schema = schema.result("q", "T[batch, all_heads - 2 * kv_heads, tokens, head_dim]").like("qkv");
    let schema = schema.result("k", KV_HEADS).like("qkv").result("v", KV_HEADS).like("qkv").parallel("batch");
    Operator::new(schema.backward("split_rope_backward"), |plan| launches(plan, Form::Split, false))
});

static SPLIT_ROPE_BACKWARD: LazyLock<Operator> = LazyLock::new(|| {
    let schema = typed("split_rope_backward", "The gradient of `split_rope`.").input("d_q", HEADS);
    let schema = with_angles(schema.input("d_k", KV_HEADS).input("d_v", KV_HEADS)).optional().keywords();
    let schema = schema.flag("interleaved", false).result("d_qkv", "T[batch, heads + 2 * kv_heads, tokens, head_dim]");
    Operator::new(schema.like("d_q").parallel("batch"), |plan| launches(plan, Form::Join, true))
});

fn typed(name: &str, doc: &str) -> Schema {
    Schema::new(name, doc).types("T", "bf16|f16|f32").types("C", "bf16|f16|f32").types("I", "i64|i32")
}

fn with_angles(schema: Schema) -> Schema {
    let table = "C[#batch, rows, pairs]";
    schema.input("cos", table).input("sin", table).input("positions", "I[#batch, tokens]")
}

fn rotation(name: &str, doc: &str, [input, result]: [&str; 2]) -> Schema {
    let schema = with_angles(typed(name, doc).input(input, HEADS)).optional().keywords();
    let schema = schema.flag("interleaved", false).flag("inverse", false).result(result, HEADS).like(input);
    schema.parallel("batch").parallel("heads")
}
