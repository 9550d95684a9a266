//! Repacks the 4-bit weights of GPTQ's and AWQ's checkpoints. Both store a layer as inputs × outputs.

use std::sync::LazyLock;

use mosaic::operator::{Operator, Plan, Result, Schema, absent};
use mosaic::prelude::*;
use mosaic::runtime::View;

use super::{BUNDLE, PER_WORD, pack_word};
use crate::counting_sort::sort;

const THREADS: usize = 128;
const OF_GPTQ: &str = "`(packed, scales, zeros)` for `linear_int4`, from a 4-bit layer of a GPTQ checkpoint.

With `g_idx`, which act-order (`desc_act`) needs, `order` follows them. The options are those of the checkpoint's configuration.";
const OF_AWQ: &str =
    "`(packed, scales, zeros)` for `linear_int4`, from a 4-bit layer of an AWQ checkpoint of the version `gemm`.";

pub(super) static FROM_GPTQ: LazyLock<Operator> = LazyLock::new(|| {
    let schema = inputs("int4_from_gptq", OF_GPTQ, "i32|u32[words, n]").types("I", "i32|i64");
    let schema = schema.input("g_idx", "I[8*words]").optional().keywords().int("group_size", 128);
    let schema = results(schema.choice("checkpoint_format", &["gptq", "gptq_v2"], "gptq"), "i32|u32[n, words]");
    Operator::new(schema.result("order", "i32[8*words]").when("g_idx"), |plan| {
        let is_lowered = plan.get::<String>("checkpoint_format")? == "gptq";
        if !plan.has("g_idx")? {
            return convert(plan, Format::Gptq { is_lowered }, absent()?, absent()?);
        }
        let sorted = sort(plan, "g_idx", plan.size("groups")?)?;
        plan.copy(&mut plan.output("order")?, &sorted.order)?;
        convert(plan, Format::Gptq { is_lowered }, sorted.order, sorted.sizes)
    })
});

pub(super) static FROM_AWQ: LazyLock<Operator> = LazyLock::new(|| {
    let schema = inputs("int4_from_awq", OF_AWQ, "i32|u32[k, n/8]").keywords().int("group_size", 128);
    Operator::new(results(schema, "i32|u32[n, k//8]"), |plan| convert(plan, Format::Awq, absent()?, absent()?))
});

fn inputs(name: &str, doc: &str, levels: &str) -> Schema {
    let schema = Schema::new(name, doc).types("T", "bf16|f16").input("qweight", levels);
    schema.input("qzeros", "i32|u32[groups, n/8]").input("scales", "T[groups, n]")
}

fn results(schema: Schema, packed: &str) -> Schema {
    schema.result("packed", packed).result("transposed_scales", "T[n, groups]").result("zeros", "u8[n, groups]")
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Format {
    /// A word has eight inputs' levels, or eight outputs' zero points, lowest first. The first version stores each zero point
    /// less one.
    Gptq { is_lowered: bool },
    /// A word has eight outputs' levels or zero points: the even ones, and then the odd ones.
    Awq,
}

#[device]
impl Format {
    /// This output's four bits, from a row of words that each serve eight outputs.
    fn of_output(self, word: u32, output: usize) -> u32 {
        let nibble = if comptime!(self == Self::Awq) { output % 2 * 4 + output % 8 / 2 } else { output % 8 };
        word >> (4 * nibble as u32) & 15
    }
}

/// A thread for each word of `packed`. With act-order, `order` has the inputs sorted by group, and `sizes` each group's count.
#[kernel(threads = THREADS)]
fn repack_int4(
    #[comptime] format: Format,
    [qweight, qzeros]: [&Tensor<u32, 2>; 2],
    [order, sizes]: [&Tensor<i32, 1>; 2],
    (packed, zeros): (&mut Tensor<u32, 2>, &mut Tensor<u8, 2>),
) {
    let index = thread::global_index();
    if index >= packed.len() {
        return;
    }
    let (word, row) = (index / packed.dim(0), index % packed.dim(0));
    if word < sizes.len() {
        let (size, each) = (sizes[word], PER_WORD * packed.dim(1) / sizes.len());
        assert!(
            size as usize == each,
            "`g_idx` puts {} inputs in group {}, and each group must have {}",
            size,
            word,
            each
        );
    }
    packed[(row, word)] = pack_word(word, |column| {
        let input = if order.len() > 0 { order[column] as usize } else { column };
        if comptime!(format == Format::Awq) {
            format.of_output(qweight[(input, row / 8)], row)
        } else {
            qweight[(input / 8, row)] >> (4 * (input % 8) as u32) & 15
        }
    });
    if word < zeros.dim(1) {
        // Whole words were lowered, so a zero point of 0 has borrowed from its neighbour.
        let raise = comptime!(if format == (Format::Gptq { is_lowered: true }) { 0x1111_1111u32 } else { 0 });
        zeros[(row, word)] = format.of_output(qzeros[(word, row / 8)].wrapping_add(raise), row) as u8;
    }
}

fn convert(plan: &Plan<'_>, format: Format, order: View<'_, i32>, sizes: View<'_, i32>) -> Result<()> {
    let (packed, zeros) = (plan.output::<u32, 2>("packed")?, plan.output::<u8, 2>("zeros")?);
    let sources = [plan.input::<u32, 2>("qweight")?, plan.input("qzeros")?];
    let inputs = sources[0].shape()[0] * if format == Format::Awq { 1 } else { PER_WORD };
    let (given, groups) = (plan.get::<i64>("group_size")?, plan.size("groups")?);
    let size = if given == -1 { inputs } else { usize::try_from(given).unwrap_or(1) };
    if size == 0 || !size.is_multiple_of(BUNDLE) || size.checked_mul(groups) != Some(inputs) {
        let problem = format_args!(
            "is {given}, and must be a multiple of {BUNDLE} that makes {groups} groups of {inputs} inputs"
        );
        return Err(plan.check().bad_value("group_size", problem));
    }
    if let (Some(to), Some(from)) = (plan.tensor("transposed_scales")?, plan.tensor("scales")?) {
        plan.copy_operand(&to, &from.permute(&[1, 0])?)?;
    }
    plan.launch(repack_int4, format, Grid::covering(packed.len(), THREADS), (sources, [order, sizes], (packed, zeros)))
}
