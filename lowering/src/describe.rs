//! Records the signatures of kernels and host functions, while their memref types are still there to read.

use std::collections::HashSet;

use mosaic_abi::DType;
use mosaic_abi::artifact::{Access, EntryInfo, GpuModule, KernelInfo, Param, ParamType, TensorType};

use crate::Result;
use crate::host::accesses::accessed_memrefs;
use crate::ir::{Attr, Block, Op, Type, Value};
use crate::unit::{Unit, stable_hash};

pub(crate) fn is_function(op: Op) -> bool {
    matches!(op.name(), "func.func" | "gpu.func" | "llvm.func")
}

pub(crate) fn is_kernel(op: Op) -> bool {
    is_function(op) && op.body().is_some() && (op.has_attr("gpu.kernel") || op.has_attr("nvvm.kernel"))
}

/// Whether callers outside the program may call this host function.
pub(crate) fn is_entry(op: Op) -> bool {
    let is_private = op.attr("sym_visibility").and_then(Attr::string).is_some_and(|visibility| visibility != "public");
    is_function(op) && op.body().is_some() && (!is_private || op.symbol() == "main")
}

pub(crate) fn is_tensor_map(ty: Type) -> bool {
    ty.dialect() == "nvgpu" && ty.to_string().starts_with("!nvgpu.tensormap.descriptor")
}

/// The types of a function's parameters, without the buffers that a `gpu.func` declares after them.
pub(crate) fn param_types(function: Op) -> Vec<Type> {
    match function.function_type().and_then(Type::signature) {
        Some((inputs, _)) => inputs,
        None => function.body().map_or_else(Vec::new, |body| body.arguments().iter().map(|value| value.ty()).collect()),
    }
}

pub(crate) fn run(unit: &mut Unit<'_>, root: Op) -> Result<()> {
    unit.modules =
        root.children_named("gpu.module").into_iter().map(|module| gpu_module(unit, module)).collect::<Result<_>>()?;
    let (entries, accessed) = (root.children().into_iter().filter(|&op| is_entry(op)), accessed_memrefs(root));
    unit.entries = entries.map(|function| entry(function, &accessed)).collect::<Result<_>>()?;
    Ok(())
}

fn gpu_module(unit: &Unit<'_>, op: Op) -> Result<GpuModule> {
    let mut module = GpuModule::default();
    module.name = op.symbol();
    let mut taken: HashSet<String> = op.children().into_iter().map(Op::symbol).collect();
    for function in op.children().into_iter().filter(|&op| is_kernel(op)) {
        let mut kernel = KernelInfo::default();
        kernel.name = function.symbol();
        kernel.symbol = ptx_name(&kernel.name, &mut taken);
        kernel.key =
            stable_hash(&[&unit.source_hash.to_le_bytes(), module.name.as_bytes(), b"::", kernel.name.as_bytes()])
                .max(1);
        kernel.params = params(function)?;
        let sizes = |names: &[&str]| {
            let sizes = names.iter().find_map(|name| function.attr(name)?.ints())?;
            Some(std::array::from_fn(|axis| sizes.get(axis).map_or(1, |&size| size as usize)))
        };
        kernel.threads = sizes(&["known_block_size", "gpu.known_block_size", "nvvm.reqntid"]);
        kernel.blocks = sizes(&["known_grid_size", "gpu.known_grid_size"]);
        kernel.cooperative = function.has_attr("mosaic.cooperative");
        kernel.cluster = sizes(&["known_cluster_size", "gpu.known_cluster_size", "nvvm.cluster_dim"]);
        module.kernels.push(kernel);
    }
    Ok(module)
}

/// `name` if PTX allows it, and else a name that it allows and that is not `taken`.
fn ptx_name(name: &str, taken: &mut HashSet<String>) -> String {
    let mut symbol = name.replace(|c: char| !c.is_ascii_alphanumeric(), "_");
    if symbol.len() < 2 && !symbol.starts_with(char::is_alphabetic) || symbol.starts_with(char::is_numeric) {
        symbol.insert_str(0, "kernel_");
    }
    while symbol != name && !taken.insert(symbol.clone()) {
        symbol.push('_');
    }
    symbol
}

fn entry(function: Op, accessed: &HashSet<Value>) -> Result<EntryInfo> {
    let mut entry = EntryInfo::default();
    entry.name = function.symbol();
    entry.params = params(function)?;
    for (param, value) in entry.params.iter_mut().zip(function.body().into_iter().flat_map(Block::arguments)) {
        param.is_used_on_host = accessed.contains(&value);
    }
    let results = match function.function_type().and_then(Type::signature) {
        Some((_, results)) => results,
        None => function.llvm_result().into_iter().collect(),
    };
    entry.results = results.into_iter().map(param_type).collect();
    Ok(entry)
}

fn params(function: Op) -> Result<Vec<Param>> {
    let describe = |(index, ty): (usize, Type)| {
        let attr = |name: &str| function.param_attr(index, name);
        let mut param = Param::default();
        param.name = attr("mosaic.name").and_then(Attr::string);
        param.ty = match attr("llvm.byval").and_then(Attr::ty).map(|pointee| pointee.to_string()) {
            Some(pointee) if pointee == "!llvm.array<128 x i8>" => ParamType::TensorMap,
            Some(pointee) => ParamType::Opaque(pointee),
            None => param_type(ty),
        };
        if let ParamType::Tensor(tensor) = &mut param.ty {
            let refusal = |name: &str, allowed: &str| {
                function.invalid(format!("`{name}` of parameter {index} must be {allowed}"))
            };
            if let Some(align) = attr("mosaic.align") {
                let bytes =
                    align.int().and_then(|bytes| usize::try_from(bytes).ok()).filter(|bytes| bytes.is_power_of_two());
                tensor.align = tensor.align.max(bytes.ok_or_else(|| refusal("mosaic.align", "a power of two"))?);
            }
            tensor.access = match attr("mosaic.access").map(|access| access.string().unwrap_or_default()).as_deref() {
                None => Access::Unknown,
                Some("read") => Access::Read,
                Some("write") => Access::Write,
                Some(_) => return Err(refusal("mosaic.access", "\"read\" or \"write\"")),
            };
        }
        Ok(param)
    };
    param_types(function).into_iter().enumerate().map(describe).collect()
}

fn param_type(ty: Type) -> ParamType {
    match (DType::from_mlir_name(&ty.element().to_string()), ty.strides_and_offset()) {
        (Some(dtype), Some((strides, offset))) => {
            let mut tensor =
                TensorType::new(dtype, ty.shape().into_iter().map(|size| size.map(|size| size as usize)).collect());
            tensor.strides = strides.into_iter().map(|stride| stride.map(|stride| stride as isize)).collect();
            tensor.offset = offset.map(|offset| offset as isize);
            tensor.contiguous = ty.has_identity_layout();
            ParamType::Tensor(tensor)
        }
        (Some(dtype), None) if ty.element() == ty => ParamType::Scalar(dtype),
        _ if ty.is_pointer() => ParamType::Pointer,
        _ if is_tensor_map(ty) => ParamType::TensorMap,
        _ => ParamType::Opaque(ty.to_string()),
    }
}
