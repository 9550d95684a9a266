use std::fmt;

use super::strings::{bytes, collect};
use super::{Attr, Cx};

handle!(
    /// A type.
    Type(MlirType)
);

/// MLIR's marker for a size, a stride or an offset that is not known until run time.
fn known(value: i64) -> Option<i64> {
    (value != i64::MIN).then_some(value)
}

impl Type {
    pub fn raw(self) -> mlir_sys::MlirType {
        self.0
    }

    /// The name of the dialect that defines it.
    pub fn dialect(self) -> &'static str {
        let dialect = ffi!(mlirTypeGetDialect(self.0));
        std::str::from_utf8(bytes(ffi!(mlirDialectGetNamespace(dialect)))).unwrap_or_default()
    }

    pub fn is_index(self) -> bool {
        ffi!(mlirTypeIsAIndex(self.0))
    }

    pub fn int_width(self) -> Option<u32> {
        ffi!(mlirTypeIsAInteger(self.0)).then(|| ffi!(mlirIntegerTypeGetWidth(self.0)))
    }

    pub fn float_width(self) -> Option<u32> {
        ffi!(mlirTypeIsAFloat(self.0)).then(|| ffi!(mlirFloatTypeGetWidth(self.0)))
    }

    /// The width of an integer, a float or an index.
    pub fn width(self) -> Option<u32> {
        self.int_width().or_else(|| self.float_width()).or(self.is_index().then_some(64))
    }

    /// The type of a complex number's two parts.
    pub fn complex_part(self) -> Option<Self> {
        ffi!(mlirTypeIsAComplex(self.0)).then(|| Self(ffi!(mlirComplexTypeGetElementType(self.0))))
    }

    pub fn is_vector(self) -> bool {
        ffi!(mlirTypeIsAVector(self.0))
    }

    pub fn is_tensor(self) -> bool {
        ffi!(mlirTypeIsATensor(self.0))
    }

    pub fn encoding(self) -> Option<Attr> {
        ffi!(mlirTypeIsARankedTensor(self.0)).then(|| Attr::non_null(ffi!(mlirRankedTensorTypeGetEncoding(self.0))))?
    }

    pub fn is_scalable_vector(self) -> bool {
        self.is_vector() && ffi!(mlirVectorTypeIsScalable(self.0))
    }

    /// Whether it is a ranked memref.
    pub fn is_memref(self) -> bool {
        ffi!(mlirTypeIsAMemRef(self.0))
    }

    pub fn is_unranked_memref(self) -> bool {
        ffi!(mlirTypeIsAUnrankedMemRef(self.0))
    }

    /// The element type of a vector, a memref or a tensor, and any other type itself.
    pub fn element(self) -> Self {
        if ffi!(mlirTypeIsAShaped(self.0)) { Self(ffi!(mlirShapedTypeGetElementType(self.0))) } else { self }
    }

    /// The sizes of a ranked vector, memref or tensor, and none for any other type.
    pub fn shape(self) -> Vec<Option<i64>> {
        if !ffi!(mlirTypeIsAShaped(self.0)) || !ffi!(mlirShapedTypeHasRank(self.0)) {
            return Vec::new();
        }
        let rank = ffi!(mlirShapedTypeGetRank(self.0)) as isize;
        (0..rank).map(|axis| known(ffi!(mlirShapedTypeGetDimSize(self.0, axis)))).collect()
    }

    /// The number of elements of a vector, and 1 for a scalar.
    pub fn lanes(self) -> i64 {
        self.shape().into_iter().flatten().product()
    }

    /// The strides and the offset of a ranked memref, if its layout has them.
    pub fn strides_and_offset(self) -> Option<(Vec<Option<i64>>, Option<i64>)> {
        let (mut strides, mut offset) = (vec![0; self.shape().len()], 0);
        (self.is_memref()
            && ffi!(mlirMemRefTypeGetStridesAndOffset(self.0, strides.as_mut_ptr(), &mut offset)).value != 0)
            .then(|| (strides.into_iter().map(known).collect(), known(offset)))
    }

    /// Whether it is a ranked memref with the row-major layout that needs no spelling.
    pub fn has_identity_layout(self) -> bool {
        self.is_memref() && ffi!(mlirAffineMapIsIdentity(mlir_sys::mlirMemRefTypeGetAffineMap(self.0)))
    }

    /// The NVPTX address space of a memref or an LLVM pointer.
    pub fn address_space(self) -> Option<i64> {
        if ffi!(mlirTypeIsALLVMPointerType(self.0)) {
            return Some(ffi!(mlirLLVMPointerTypeGetAddressSpace(self.0)).into());
        }
        let space = match self {
            _ if self.is_memref() => ffi!(mlirMemRefTypeGetMemorySpace(self.0)),
            _ if self.is_unranked_memref() => ffi!(mlirUnrankedMemrefGetMemorySpace(self.0)),
            _ => return None,
        };
        let Some(space) = Attr::non_null(space) else { return Some(0) };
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
        ffi!(mlirTypeIsALLVMPointerType(self.0))
    }

    /// The fields of an LLVM struct.
    pub fn fields(self) -> Option<Vec<Self>> {
        ffi!(mlirTypeIsALLVMStructType(self.0)).then(|| {
            let count = ffi!(mlirLLVMStructTypeGetNumElementTypes(self.0));
            (0..count).map(|at| Self(ffi!(mlirLLVMStructTypeGetElementType(self.0, at)))).collect()
        })
    }

    /// The length and the element type of an LLVM array. The C API has no test for one, and no way to its length.
    pub fn array(self) -> Option<(u64, Self)> {
        let spelling =
            (self.dialect() == "llvm" && !self.is_pointer() && self.fields().is_none()).then(|| self.to_string())?;
        let len = spelling.strip_prefix("!llvm.array<")?.split(' ').next()?.parse().ok()?;
        Some((len, Self(ffi!(mlirLLVMArrayTypeGetElementType(self.0)))))
    }

    pub fn is_packed_struct(self) -> bool {
        self.fields().is_some() && ffi!(mlirLLVMStructTypeIsPacked(self.0))
    }

    /// The inputs and the results of a builtin function type.
    pub fn signature(self) -> Option<(Vec<Self>, Vec<Self>)> {
        ffi!(mlirTypeIsAFunction(self.0)).then(|| {
            let inputs =
                (0..ffi!(mlirFunctionTypeGetNumInputs(self.0))).map(|at| ffi!(mlirFunctionTypeGetInput(self.0, at)));
            let results =
                (0..ffi!(mlirFunctionTypeGetNumResults(self.0))).map(|at| ffi!(mlirFunctionTypeGetResult(self.0, at)));
            (inputs.map(Self).collect(), results.map(Self).collect())
        })
    }

    /// The result of an LLVM function type, which `self` must be, or `None` for void.
    pub(super) fn llvm_result(self) -> Option<Self> {
        Some(Self(ffi!(mlirLLVMFunctionTypeGetReturnType(self.0)))).filter(|result| result.to_string() != "!llvm.void")
    }
}

impl Cx {
    pub fn function_type(&self, inputs: &[Type], results: &[Type]) -> Type {
        let (input_count, result_count) = (inputs.len() as isize, results.len() as isize);
        Type(ffi!(mlirFunctionTypeGet(
            self.raw(),
            input_count,
            inputs.as_ptr().cast(),
            result_count,
            results.as_ptr().cast()
        )))
    }

    pub fn vector_type(&self, element: Type, count: usize) -> Type {
        Type(ffi!(mlirVectorTypeGet(1, &(count as i64), element.0)))
    }

    /// An LLVM struct of `count` equal fields.
    pub fn struct_type(&self, field: Type, count: usize) -> Type {
        self.load_dialect("llvm");
        Type(ffi!(mlirLLVMStructTypeLiteralGet(self.raw(), count as isize, vec![field.0; count].as_ptr(), false)))
    }

    pub fn llvm_function_type(&self, inputs: &[Type], result: Option<Type>) -> Type {
        let result = result.unwrap_or_else(|| self.ty("!llvm.void"));
        Type(ffi!(mlirLLVMFunctionTypeGet(result.0, inputs.len() as isize, inputs.as_ptr().cast(), false)))
    }

    /// The memref `ty`, ranked or not, with its memory space given as a number.
    pub fn in_address_space(&self, ty: Type, space: i64) -> Type {
        let space = self.int_attr(self.ty("i64"), space).0;
        if ty.is_unranked_memref() {
            return Type(ffi!(mlirUnrankedMemRefTypeGet(ty.element().0, space)));
        }
        let shape: Vec<i64> = ty.shape().into_iter().map(|size| size.unwrap_or(i64::MIN)).collect();
        let layout = ffi!(mlirMemRefTypeGetLayout(ty.0));
        Type(ffi!(mlirMemRefTypeGet(ty.element().0, shape.len() as isize, shape.as_ptr(), layout, space)))
    }
}

impl fmt::Display for Type {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&collect(|callback, data| ffi!(mlirTypePrint(self.0, callback, data))))
    }
}
