use melior::dialect::llvm;
use melior::ir::r#type::{DimSize, FunctionType, IntegerType, MemRefType, RankedTensorType, ShapedTypeLike};
use melior::ir::{self, TypeLike};

use super::{Attr, Cx, Type};

/// MLIR's marker for a size, a stride or an offset that is not known until run time.
const DYNAMIC: i64 = i64::MIN;

fn all(types: &[Type]) -> Vec<ir::Type<'static>> {
    types.iter().map(|ty| ty.get()).collect()
}

impl Type {
    /// The test comes first, since a conversion that fails prints the type for its error.
    fn kind<T: TryFrom<ir::Type<'static>>>(self, test: fn(&ir::Type<'static>) -> bool) -> Option<T> {
        T::try_from(Some(self.get()).filter(test)?).ok()
    }

    fn memref(self) -> Option<MemRefType<'static>> {
        self.kind(ir::Type::is_mem_ref)
    }
    pub fn is_index(self) -> bool {
        self.get().is_index()
    }

    pub fn int_width(self) -> Option<u32> {
        Some(self.kind::<IntegerType<'_>>(ir::Type::is_integer)?.width())
    }

    pub fn float_width(self) -> Option<u32> {
        self.get().is_float().then(|| self.get().float_width())
    }

    /// The width of an integer, a float or an index.
    pub fn width(self) -> Option<u32> {
        self.int_width().or_else(|| self.float_width()).or(self.is_index().then_some(64))
    }

    pub fn is_vector(self) -> bool {
        self.get().is_vector()
    }

    pub fn is_tensor(self) -> bool {
        self.get().is_tensor()
    }

    pub fn encoding(self) -> Option<Attr> {
        self.kind::<RankedTensorType<'_>>(ir::Type::is_ranked_tensor)?.encoding().map(Attr::new)
    }

    pub fn is_scalable_vector(self) -> bool {
        self.is_vector() && self.get().is_scalable_vector()
    }

    /// Whether it is a ranked memref.
    pub fn is_memref(self) -> bool {
        self.get().is_mem_ref()
    }

    pub fn is_unranked_memref(self) -> bool {
        self.get().is_unranked_mem_ref()
    }

    /// The element type of a vector, a memref or a tensor, and any other type itself.
    pub fn element(self) -> Self {
        self.shaped().map_or(self, |ty| Self::new(ty.element()))
    }

    /// The sizes of a ranked vector, memref or tensor, and none for any other type.
    pub fn shape(self) -> Vec<Option<i64>> {
        let Some(ty) = self.shaped().filter(|ty| ty.has_rank()) else { return Vec::new() };
        let size = |axis| if let Ok(DimSize::Static(size)) = ty.dim_size(axis) { Some(size as i64) } else { None };
        (0..ty.rank()).map(size).collect()
    }

    /// The number of elements of a vector, and 1 for a scalar.
    pub fn lanes(self) -> i64 {
        self.shape().into_iter().flatten().product()
    }

    /// The strides and the offset of a ranked memref, if its layout has them.
    pub fn strides_and_offset(self) -> Option<(Vec<Option<i64>>, Option<i64>)> {
        let known = |value| (value != DYNAMIC).then_some(value);
        self.raw_strides_and_offset().map(|(strides, offset)| (strides.into_iter().map(known).collect(), known(offset)))
    }

    /// Whether it is a ranked memref with the row-major layout that needs no spelling.
    pub fn has_identity_layout(self) -> bool {
        self.memref().is_some_and(|ty| ty.affine_map().is_identity())
    }

    /// The NVPTX address space of a memref or an LLVM pointer.
    pub fn address_space(self) -> Option<i64> {
        let space = match self.memref() {
            Some(ranked) => ranked.memory_space().map(Attr::new),
            None if self.is_unranked_memref() => self.unranked_memory_space(),
            None => return self.pointer_space().map(i64::from),
        };
        let Some(space) = space else { return Some(0) };
        space.int().or_else(|| match space.case().as_str() {
            "private" | "generic" => Some(0),
            "global" => Some(1),
            "workgroup" | "shared" => Some(3),
            "constant" => Some(4),
            "local" => Some(5),
            "tensor" => Some(6),
            "shared_cluster" => Some(7),
            _ => None,
        })
    }

    pub fn is_pointer(self) -> bool {
        self.get().is_llvm_pointer_type()
    }

    /// The inputs and the results of a builtin function type.
    pub fn signature(self) -> Option<(Vec<Self>, Vec<Self>)> {
        let ty: FunctionType<'_> = self.kind(ir::Type::is_function)?;
        let inputs = (0..ty.input_count()).flat_map(|at| ty.input(at)).map(Self::new);
        Some((inputs.collect(), (0..ty.result_count()).flat_map(|at| ty.result(at)).map(Self::new).collect()))
    }
}

impl Cx {
    pub fn function_type(&self, inputs: &[Type], results: &[Type]) -> Type {
        Type::new(FunctionType::new(self.melior(), &all(inputs), &all(results)).into())
    }

    pub fn vector_type(&self, element: Type, count: usize) -> Type {
        Type::new(ir::Type::vector(&[count as u64], element.get()))
    }

    /// An LLVM struct of `count` equal fields.
    pub fn struct_type(&self, field: Type, count: usize) -> Type {
        self.load_dialect("llvm");
        Type::new(llvm::r#type::r#struct(self.melior(), &vec![field.get(); count], false))
    }

    pub fn llvm_function_type(&self, inputs: &[Type], result: Option<Type>) -> Type {
        let result = result.unwrap_or_else(|| self.ty("!llvm.void"));
        Type::new(llvm::r#type::function(result.get(), &all(inputs), false))
    }

    /// A memref with the elements and the memory space of `ty`, and with this shape and layout.
    pub fn strided_like(&self, ty: Type, shape: &[Option<i64>], strides: &[Option<i64>], offset: Option<i64>) -> Type {
        let spelled = |number: &Option<i64>| number.map_or("?".into(), |number| number.to_string());
        let strides = strides.iter().map(spelled).collect::<Vec<_>>().join(", ");
        let layout = self.attr(&format!("strided<[{strides}], offset: {}>", spelled(&offset)));
        let shape: Vec<i64> = shape.iter().map(|size| size.unwrap_or(DYNAMIC)).collect();
        let space = ty.memref().and_then(|ty| ty.memory_space());
        Type::new(MemRefType::new(ty.element().get(), &shape, Some(layout.get()), space).into())
    }

    /// The memref `ty`, ranked or not, with its memory space given as a number.
    pub fn in_address_space(&self, ty: Type, space: i64) -> Type {
        let space = self.int_attr(self.ty("i64"), space);
        let Some(ranked) = ty.memref() else { return Type::unranked_memref(ty.element(), space) };
        let shape: Vec<i64> = ty.shape().into_iter().map(|size| size.unwrap_or(DYNAMIC)).collect();
        Type::new(MemRefType::new(ranked.element(), &shape, Some(ranked.layout()), Some(space.get())).into())
    }
}
