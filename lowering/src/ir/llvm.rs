//! Shorthands for the `llvm` dialect.

use super::{Attr, Block, Builder, Cx, Op, Type, Value};

/// The comparisons of integers in the order of their numbers, which `llvm`, `arith` and `index` share.
pub(crate) const PREDICATES: [&str; 10] = ["eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge"];

impl Op {
    /// Whether this access to memory has an ordering.
    pub fn is_atomic(self) -> bool {
        self.name() == "llvm.cmpxchg" || self.attr("ordering").and_then(Attr::int).is_some_and(|ordering| ordering != 0)
    }

    /// Whether it is atomic or volatile. PTX gives a volatile access the meaning of a relaxed one.
    pub fn acts_as_atomic(self) -> bool {
        self.is_atomic() || self.has_attr("volatile_")
    }
}

impl Builder<'_> {
    /// An integer constant of the type with this spelling.
    pub fn int(self, ty: &str, value: i64) -> Value {
        self.int_like(self.cx.ty(ty), value)
    }

    pub fn int_like(self, ty: Type, value: i64) -> Value {
        self.op("llvm.mlir.constant").attr("value", self.cx.int_attr(ty, value)).value(ty)
    }

    pub fn zero(self, ty: Type) -> Value {
        self.value("llvm.mlir.zero", &[], ty)
    }

    /// Compares integers. `predicate` is one of LLVM's, such as `ult`.
    pub fn compare(self, predicate: &str, left: Value, right: Value) -> Value {
        let code = PREDICATES.iter().position(|&known| known == predicate).expect("a predicate of llvm.icmp");
        let ty = match left.ty() {
            ty if ty.is_vector() => self.cx.ty(&format!("vector<{}xi1>", ty.lanes())),
            _ => self.cx.ty("i1"),
        };
        let predicate = self.cx.int_attr(self.cx.ty("i64"), code as i64);
        self.op("llvm.icmp").operands(&[left, right]).attr("predicate", predicate).value(ty)
    }

    pub fn select(self, condition: Value, yes: Value, no: Value) -> Value {
        self.value("llvm.select", &[condition, yes, no], yes.ty())
    }

    /// Widens an integer with `extension`, which is `llvm.sext` or `llvm.zext`, or narrows it.
    pub fn resize(self, value: Value, ty: Type, extension: &'static str) -> Value {
        match value.ty().width().cmp(&ty.width()) {
            std::cmp::Ordering::Less => self.value(extension, &[value], ty),
            std::cmp::Ordering::Equal => value,
            std::cmp::Ordering::Greater => self.value("llvm.trunc", &[value], ty),
        }
    }

    /// The bits of a scalar or a pointer, extended with zeros to an `i64`.
    pub fn to_word(self, value: Value) -> Value {
        let word = self.cx.ty("i64");
        match value.ty().float_width() {
            Some(width) => self.to_word(self.value("llvm.bitcast", &[value], self.cx.ty(&format!("i{width}")))),
            None if value.ty().is_pointer() => self.value("llvm.ptrtoint", &[value], word),
            None => self.resize(value, word, "llvm.zext"),
        }
    }

    /// An integer plus a constant. It and the next three emit nothing where the constant changes nothing.
    pub fn add(self, value: Value, constant: usize) -> Value {
        if constant == 0 { value } else { self.binary("llvm.add", value, self.int_like(value.ty(), constant as i64)) }
    }

    pub fn mul(self, value: Value, constant: usize) -> Value {
        if constant == 1 { value } else { self.binary("llvm.mul", value, self.int_like(value.ty(), constant as i64)) }
    }

    /// Without sign, as is `rem`.
    pub fn div(self, value: Value, constant: usize) -> Value {
        if constant == 1 { value } else { self.binary("llvm.udiv", value, self.int_like(value.ty(), constant as i64)) }
    }

    pub fn rem(self, value: Value, constant: usize) -> Value {
        self.binary("llvm.urem", value, self.int_like(value.ty(), constant as i64))
    }

    /// An `index` as the integer type with this spelling.
    pub fn index_to(self, ty: &str, index: Value) -> Value {
        self.value("arith.index_cast", &[index], self.cx.ty(ty))
    }

    /// The address a run-time number of bytes after `address`. It need not be inside anything.
    pub fn advance(self, address: Value, bytes: Value) -> Value {
        self.op("llvm.getelementptr")
            .operands(&[address, bytes])
            .attr("rawConstantIndices", self.cx.i32_array_attr(&[i32::MIN]))
            .attr("elem_type", self.cx.type_attr(self.cx.ty("i8")))
            .value(address.ty())
    }

    pub fn load_aligned(self, address: Value, ty: Type, align: usize) -> Value {
        self.op("llvm.load")
            .operands(&[address])
            .attr("alignment", self.cx.int_attr(self.cx.ty("i64"), align as i64))
            .value(ty)
    }

    pub fn store_aligned(self, value: Value, address: Value, align: usize) {
        self.store(value, address).set_attr("alignment", self.cx.int_attr(self.cx.ty("i64"), align as i64));
    }

    /// The fields of a struct.
    pub fn fields(self, aggregate: Value) -> Vec<Value> {
        aggregate
            .ty()
            .fields()
            .unwrap_or_default()
            .into_iter()
            .zip(0..)
            .map(|(ty, at)| self.extract(aggregate, &[at], ty))
            .collect()
    }

    pub fn bitcast(self, value: Value, ty: Type) -> Value {
        if value.ty() == ty { value } else { self.value("llvm.bitcast", &[value], ty) }
    }

    pub fn lane(self, vector: Value, lane: i64) -> Value {
        self.value("llvm.extractelement", &[vector, self.int("i32", lane)], vector.ty().element())
    }

    pub fn with_lane(self, vector: Value, lane: i64, value: Value) -> Value {
        self.value("llvm.insertelement", &[vector, value, self.int("i32", lane)], vector.ty())
    }

    /// The struct of type `ty` that has these fields.
    pub fn aggregate(self, fields: &[Value], ty: Type) -> Value {
        fields.iter().zip(0..).fold(self.value("llvm.mlir.poison", &[], ty), |whole, (&field, at)| {
            self.op("llvm.insertvalue")
                .operands(&[whole, field])
                .attr("position", self.cx.i64_array_attr(&[at]))
                .value(ty)
        })
    }

    /// Calls an LLVM intrinsic that has no op.
    pub fn intrinsic(self, name: &str, operands: &[Value], ty: Type) -> Value {
        let call =
            self.op("llvm.call_intrinsic").operand_groups(&[operands, &[]]).attr("intrin", self.cx.string_attr(name));
        call.attr_text("op_bundle_sizes", "array<i32>").value(ty)
    }

    pub fn alloca(self, ty: Type) -> Value {
        let one = self.int("i32", 1);
        self.op("llvm.alloca").operands(&[one]).attr("elem_type", self.cx.type_attr(ty)).value(self.cx.ty("!llvm.ptr"))
    }

    pub fn load(self, address: Value, ty: Type) -> Value {
        self.value("llvm.load", &[address], ty)
    }

    pub fn store(self, value: Value, address: Value) -> Op {
        self.op("llvm.store").operands(&[value, address]).build()
    }

    /// The address `bytes` bytes after `address`.
    pub fn offset(self, address: Value, bytes: usize) -> Value {
        if bytes == 0 {
            return address;
        }
        self.op("llvm.getelementptr")
            .operands(&[address])
            .attr("rawConstantIndices", self.cx.i32_array_attr(&[bytes as i32]))
            .attr("elem_type", self.cx.type_attr(self.cx.ty("i8")))
            .value(address.ty())
    }

    /// The address of a field of the struct at `address`.
    pub fn field_address(self, address: Value, whole: Type, field: i32) -> Value {
        self.op("llvm.getelementptr")
            .operands(&[address])
            .attr("rawConstantIndices", self.cx.i32_array_attr(&[0, field]))
            .attr("elem_type", self.cx.type_attr(whole))
            .value(address.ty())
    }

    /// Stores each value in a 64-bit word, from `address` on.
    pub fn store_words(self, values: &[Value], address: Value) {
        for (index, &value) in values.iter().enumerate() {
            self.store(self.to_word(value), self.offset(address, 8 * index));
        }
    }

    pub fn extract(self, aggregate: Value, position: &[i64], ty: Type) -> Value {
        self.op("llvm.extractvalue").operands(&[aggregate]).attr("position", self.cx.i64_array_attr(position)).value(ty)
    }

    pub fn address_of(self, symbol: &str, ty: Type) -> Value {
        self.op("llvm.mlir.addressof").attr("global_name", self.cx.symbol_attr(symbol)).value(ty)
    }

    /// Calls the function `callee`, or else the pointer that is the first operand.
    pub fn call(self, callee: Option<&str>, operands: &[Value], result: Option<Type>) -> Op {
        let call = self.op("llvm.call").operand_groups(&[operands, &[]]).attr_text("op_bundle_sizes", "array<i32>");
        let call = call.results(result.as_slice());
        match callee {
            Some(name) => call.attr("callee", self.cx.symbol_attr(name)).build(),
            None => call.build(),
        }
    }

    /// An `llvm.func` with no body.
    pub fn declare(self, name: &str, params: &[Type], result: Option<Type>) -> Op {
        let ty = self.cx.type_attr(self.cx.llvm_function_type(params, result));
        self.op("llvm.func").attr("sym_name", self.cx.string_attr(name)).attr("function_type", ty).regions(1).build()
    }

    /// An `llvm.func`, and its empty entry block.
    pub fn define(self, name: &str, params: &[Type], result: Option<Type>) -> (Op, Block) {
        let function = self.declare(name, params, result);
        (function, function.regions()[0].append_block(params, self.loc))
    }

    pub fn jump(self, to: Block, arguments: &[Value]) {
        self.op("llvm.br").operands(arguments).successors(&[to]).build();
    }

    /// Branches to `likely` if `condition` holds, which it nearly always does, and else to `unlikely`.
    pub fn branch(self, condition: Value, likely: (Block, &[Value]), unlikely: (Block, &[Value])) {
        self.op("llvm.cond_br")
            .operand_groups(&[&[condition], likely.1, unlikely.1])
            .successors(&[likely.0, unlikely.0])
            .attr_text("branch_weights", "array<i32: 2000, 1>")
            .build();
    }

    pub fn ret(self, values: &[Value]) {
        self.op("llvm.return").operands(values).build();
    }
}

/// Gives an `llvm.func` that has a body more parameters, after its own, and a new result type.
pub(crate) fn append_params(cx: &Cx, function: Op, extra: &[Type], result: Option<Type>) -> Vec<Value> {
    let entry = function.body().expect("the function has a body");
    let added = extra.iter().map(|&ty| entry.add_argument(ty, function.loc())).collect();
    let params: Vec<Type> = entry.arguments().into_iter().map(Value::ty).collect();
    function.set_attr("function_type", cx.type_attr(cx.llvm_function_type(&params, result)));
    if let Some(mut attrs) = function.attr("arg_attrs").and_then(Attr::elements) {
        attrs.resize(params.len(), cx.attr("{}"));
        function.set_attr("arg_attrs", cx.array_attr(&attrs));
    }
    added
}

/// A new call, in front of `call`, that matches what [`append_params`] did to its callee.
pub(crate) fn rebuild_call(cx: &Cx, call: Op, extra: &[Value], result: Option<Type>) -> Op {
    let new = cx.before(call).call(call.callee().as_deref(), &[call.operands().as_slice(), extra].concat(), result);
    if let Some(mut attrs) = call.attr("arg_attrs").and_then(Attr::elements) {
        attrs.extend(extra.iter().map(|_| cx.attr("{}")));
        new.set_attr("arg_attrs", cx.array_attr(&attrs));
    }
    new
}
