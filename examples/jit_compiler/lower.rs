//! From a graph to a module in memory, with a `linalg.generic` for each step. Mosaic fuses them, and chooses the kernels.

use anyhow::{Context as _, Result};
use mosaic::DType;
use mosaic::compiler::mlir22::melior::Context;
use mosaic::compiler::mlir22::melior::dialect::func;
use mosaic::compiler::mlir22::melior::ir::attribute::{
    ArrayAttribute, DenseElementsAttribute, DenseI32ArrayAttribute, FloatAttribute, StringAttribute, TypeAttribute,
};
use mosaic::compiler::mlir22::melior::ir::operation::OperationBuilder;
use mosaic::compiler::mlir22::melior::ir::r#type::{FunctionType, RankedTensorType};
use mosaic::compiler::mlir22::melior::ir::{
    Attribute, Block, BlockLike, Identifier, Location, Module, Region, RegionLike, ShapedTypeLike, Type, Value,
    ValueLike,
};

use crate::array::{Binary, Op, Unary};
use crate::graph::{Graph, Source, Step};

/// The loop that indexes each axis of an operand, or `None` where the index is 0.
type Indexing = Vec<Option<usize>>;

#[derive(Clone, Copy)]
struct Builder<'c> {
    context: &'c Context,
    at: Location<'c>,
}

/// A module with the function `main`, which takes the graph's leaves in order.
pub fn lower<'c>(context: &'c Context, graph: &Graph) -> Result<Module<'c>> {
    let b = Builder { context, at: Location::unknown(context) };
    let body = Block::new(&[]);
    let (mut inputs, mut values) = (Vec::new(), Vec::<Value<'c, '_>>::new());
    for (position, step) in graph.steps.iter().enumerate() {
        // Messages and profiles then name a step by its number.
        let b = Builder { at: Location::new(context, "step", position + 1, 1), ..b };
        values.push(match &step.source {
            Source::Computed(op, operands) => {
                let shapes = Vec::from_iter(operands.iter().map(|&at| graph.steps[at].shape.as_slice()));
                b.generic(&body, *op, step, &Vec::from_iter(operands.iter().map(|&at| values[at])), &shapes)?
            }
            leaf => {
                inputs.push(if *leaf == Source::Number { b.element(step.dtype) } else { b.tensor(step) });
                body.add_argument(inputs[inputs.len() - 1], b.at)
            }
        });
    }
    let results = Vec::from_iter(graph.results.iter().map(|&at| values[at]));
    let signature = FunctionType::new(context, &inputs, &Vec::from_iter(results.iter().map(Value::r#type)));
    body.append_operation(func::r#return(&results, b.at));
    let (name, module) = (StringAttribute::new(context, "main"), Module::new(b.at));
    let main = func::func(context, name, TypeAttribute::new(signature.into()), region(body), &[], b.at);
    module.body().append_operation(main);
    Ok(module)
}

fn region(block: Block<'_>) -> Region<'_> {
    let region = Region::new();
    region.append_block(block);
    region
}

/// The number of loops, and how they index each operand and then the result.
fn indexing(op: Op, operands: &[&[usize]], rank: usize) -> (usize, Vec<Indexing>) {
    let all = || Indexing::from_iter((0..rank).map(Some));
    let broadcast = |shape: &&[usize]| {
        shape.iter().zip(rank - shape.len()..).map(|(&size, own)| (size != 1).then_some(own)).collect()
    };
    match op {
        Op::Matmul => (3, [[0, 2], [2, 1], [0, 1]].map(|loops| loops.map(Some).to_vec()).to_vec()),
        Op::Transpose => (rank, vec![all().into_iter().rev().collect(), all()]),
        Op::Sum | Op::Max => (rank + 1, vec![(0..rank - 1).chain([rank]).map(Some).collect(), all()]),
        _ => (rank, operands.iter().map(broadcast).chain([all()]).collect()),
    }
}

impl<'c> Builder<'c> {
    fn element(self, dtype: DType) -> Type<'c> {
        match dtype {
            DType::F16 => Type::float16(self.context),
            DType::BF16 => Type::bfloat16(self.context),
            _ => Type::float32(self.context),
        }
    }

    fn tensor(self, step: &Step) -> Type<'c> {
        let shape = Vec::from_iter(step.shape.iter().map(|&size| size as u64));
        RankedTensorType::new(&shape, self.element(step.dtype), None).into()
    }

    fn attribute(self, text: &str) -> Result<Attribute<'c>> {
        Attribute::parse(self.context, text).with_context(|| format!("`{text}` is no attribute"))
    }

    fn append<'a>(self, block: &'a Block<'c>, op: OperationBuilder<'c>, result: Type<'c>) -> Result<Value<'c, 'a>> {
        Ok(block.append_operation(op.add_results(&[result]).build()?).result(0)?.into())
    }

    fn op(self, name: &str, operands: &[Value<'c, '_>]) -> OperationBuilder<'c> {
        OperationBuilder::new(name, self.at).add_operands(operands)
    }

    fn generic<'a>(
        self,
        block: &'a Block<'c>,
        op: Op,
        step: &Step,
        operands: &[Value<'c, '_>],
        shapes: &[&[usize]],
    ) -> Result<Value<'c, 'a>> {
        let (context, ty, named) = (self.context, self.tensor(step), |name| Identifier::new(self.context, name));
        let start = if op == Op::Max { f64::NEG_INFINITY } else { 0.0 };
        let start =
            DenseElementsAttribute::new(ty, &[FloatAttribute::new(context, self.element(step.dtype), start).into()])?;
        let start =
            self.append(block, self.op("arith.constant", &[]).add_attributes(&[(named("value"), start.into())]), ty)?;

        let (loops, indexings) = indexing(op, shapes, step.shape.len());
        let spell = |indexing: &Indexing| {
            Vec::from_iter(indexing.iter().map(|own| own.map_or("0".to_owned(), |own| format!("d{own}")))).join(", ")
        };
        let domain = spell(&(0..loops).map(Some).collect());
        let maps = indexings.iter().map(|it| self.attribute(&format!("affine_map<({domain}) -> ({})>", spell(it))));
        let kinds = (0..loops).map(|own| if own < step.shape.len() { "parallel" } else { "reduction" });
        let kinds = kinds.map(|kind| self.attribute(&format!("#linalg.iterator_type<{kind}>")));
        let attributes = [
            (named("indexing_maps"), ArrayAttribute::new(context, &maps.collect::<Result<Vec<_>>>()?).into()),
            (named("iterator_types"), ArrayAttribute::new(context, &kinds.collect::<Result<Vec<_>>>()?).into()),
            (named("operandSegmentSizes"), DenseI32ArrayAttribute::new(context, &[operands.len() as i32, 1]).into()),
        ];
        let element = |value: &Value<'c, '_>| {
            RankedTensorType::try_from(value.r#type()).map_or(value.r#type(), |it| it.element())
        };
        let body = self.body(op, &Vec::from_iter(operands.iter().chain([&start]).map(element)))?;
        let generic = self.op("linalg.generic", operands).add_operands(&[start]).add_attributes(&attributes);
        self.append(block, generic.add_regions([region(body)]), ty)
    }

    /// What happens to one element of each operand, and of the result, whose type is the last.
    fn body(self, op: Op, types: &[Type<'c>]) -> Result<Block<'c>> {
        let (block, wide, own) = (Block::new(&[]), self.element(DType::F32), types[types.len() - 1]);
        let apply = |name: &str, operands: &[Value<'c, '_>]| self.append(&block, self.op(name, operands), wide);
        let widen = |&ty: &Type<'c>| {
            let argument = block.add_argument(ty, self.at);
            if ty == wide { Ok(argument) } else { apply("arith.extf", &[argument]) }
        };
        let all = types.iter().map(widen).collect::<Result<Vec<_>>>()?;
        let result = match op {
            Op::Cast | Op::Transpose => all[0],
            Op::Unary(Unary::Exp) => apply("math.exp", &all[..1])?,
            Op::Unary(Unary::Tanh) => apply("math.tanh", &all[..1])?,
            Op::Unary(Unary::Rsqrt) => apply("math.rsqrt", &all[..1])?,
            Op::Binary(Binary::Add) | Op::Sum => apply("arith.addf", &all[..2])?,
            Op::Binary(Binary::Sub) => apply("arith.subf", &all[..2])?,
            Op::Binary(Binary::Mul) => apply("arith.mulf", &all[..2])?,
            Op::Binary(Binary::Div) => apply("arith.divf", &all[..2])?,
            Op::Binary(Binary::Max) | Op::Max => apply("arith.maximumf", &all[..2])?,
            Op::Matmul => apply("arith.addf", &[all[2], apply("arith.mulf", &all[..2])?])?,
        };
        let result = if own == wide { result } else { self.append(&block, self.op("arith.truncf", &[result]), own)? };
        block.append_operation(self.op("linalg.yield", &[result]).build()?);
        Ok(block)
    }
}
