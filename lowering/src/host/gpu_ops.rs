//! The host's `gpu` and `nvgpu` ops, as calls into the runtime.

use std::collections::HashMap;

use mosaic_abi::DType;
use mosaic_abi::artifact::ParamType;
use mosaic_abi::rt::{self, Function};

use super::emitter::Emitter;
use super::prepare::MAP_TYPE;
use super::{OWNERS, TEMPORARY};
use crate::Result;
use crate::ir::{Attr, Builder, Op, Type, Value};
use crate::unit::Unit;

/// By the names of a module and a kernel: the kernel's number, and its parameters.
pub(super) type Kernels = HashMap<(String, String), (i64, Vec<ParamType>)>;

pub(super) fn number_kernels(unit: &Unit<'_>) -> Kernels {
    let kernels = unit.modules.iter().flat_map(|module| module.kernels.iter().map(move |kernel| (module, kernel)));
    let entry =
        |((module, kernel), number): ((&mosaic_abi::artifact::GpuModule, &mosaic_abi::artifact::KernelInfo), i64)| {
            (
                (module.name.clone(), kernel.name.clone()),
                (number, kernel.params.iter().map(|param| param.ty.clone()).collect()),
            )
        };
    kernels.zip(0..).map(entry).collect()
}

pub(super) fn lower(emitter: &mut Emitter<'_, '_>, op: Op, kernels: &Kernels) -> Result<()> {
    let b = emitter.cx.before(op);
    // Tokens come first among the operands, and last among the results.
    let (operands, mut results) = (op.operands(), Vec::new());
    let from_end = |count: usize| operands[operands.len() - count];
    match op.name() {
        "gpu.launch_func" => launch(emitter, op, kernels)?,
        "gpu.wait" => {}
        "gpu.alloc" => results.push(alloc(emitter, op)?),
        "gpu.dealloc" => {
            let allocated = b.descriptor_fields(converted(b, from_end(1)), 0)[0];
            let address = b.value("llvm.inttoptr", &[b.to_word(allocated)], b.cx.ty("!llvm.ptr"));
            match op.attr(OWNERS).and_then(Attr::int) {
                Some(change) => emitter.call(op, Function::ChangeOwners, &[address, b.int("i64", change)]),
                None => emitter.call(op, Function::Free, &[address]),
            }
        }
        "gpu.memcpy" => {
            let ([rank, size, to], [.., from]) =
                (describe(emitter, op, from_end(2))?, describe(emitter, op, from_end(1))?);
            emitter.call(op, Function::Memcpy, &[rank, size, to, from]);
        }
        "gpu.memset" => {
            let ([rank, size, to], value) = (describe(emitter, op, from_end(2))?, converted(b, from_end(1)));
            if value.ty().width().is_none_or(|width| width > 64) {
                return Err(op.unsupported(format!("`gpu.memset` cannot store elements of type {}", value.ty())));
            }
            emitter.call(op, Function::Memset, &[rank, size, to, b.to_word(value)]);
        }
        "gpu.host_register" | "gpu.host_unregister" => {
            let function =
                if op.name() == "gpu.host_register" { Function::HostRegister } else { Function::HostUnregister };
            let memref = describe(emitter, op, from_end(1))?;
            emitter.call(op, function, &memref);
        }
        "gpu.set_default_device" => emitter.call(op, Function::SetDevice, &operands),
        "nvgpu.tma.create.descriptor" => results.push(encode_tensor_map(emitter, op)?),
        // Left for the check that names what was not lowered.
        _ => return Ok(()),
    }

    let is_async = op.results().len() > results.len();
    let waits = match op.name() {
        "gpu.wait" | "gpu.memcpy" | "gpu.memset" => !is_async,
        "gpu.launch_func" => !is_async && op.operand_groups().last().is_some_and(Vec::is_empty),
        _ => false,
    };
    if waits {
        emitter.call(op, Function::Synchronize, &[]);
    }
    results.extend(is_async.then(|| b.int("i1", 0)));
    op.replace_with(&results);
    Ok(())
}

/// `value` as the `llvm` dialect has it.
fn converted(b: Builder<'_>, value: Value) -> Value {
    let ty = value.ty();
    if ty.is_memref() || ty.is_unranked_memref() {
        return b.reinterpret(value, b.cx.descriptor_type(ty));
    }
    if ty.is_index() {
        return b.reinterpret(value, b.cx.ty("i64"));
    }
    let cast =
        value.definer().filter(|op| op.name() == "builtin.unrealized_conversion_cast" && op.operands().len() == 1);
    cast.map_or(value, |cast| cast.operand(0))
}

fn element_size(op: Op, memref: Type) -> Result<i64> {
    let element = memref.element();
    element
        .stored_bytes()
        .ok_or_else(|| op.unsupported(format!("`{}` cannot handle elements of type {element}", op.name())))
}

/// A memref as the runtime takes it: its rank, the size of its elements, and the address of its descriptor.
fn describe(emitter: &Emitter<'_, '_>, op: Op, memref: Value) -> Result<[Value; 3]> {
    let (b, ty) = (emitter.cx.before(op), memref.ty());
    let (descriptor, size) = (converted(b, memref), b.int("i64", element_size(op, ty)?));
    Ok(match b.descriptor_fields(descriptor, 0)[..] {
        [rank, address] => [rank, size, address],
        _ => [b.int("i64", ty.shape().len() as i64), size, emitter.spill(b, descriptor)],
    })
}

fn launch(emitter: &mut Emitter<'_, '_>, op: Op, kernels: &Kernels) -> Result<()> {
    let (b, groups) = (emitter.cx.before(op), op.operand_groups());
    let name = op.attr("kernel").and_then(Attr::symbol).unwrap_or_default();
    let (number, params) = kernels
        .get(&name)
        .ok_or_else(|| op.invalid(format!("`@{}::@{}` is not a kernel with a body", name.0, name.1)))?;
    let (sizes, args) = (&groups[1..11], &groups[11]);

    let word = |group: &Vec<Value>| match group.first() {
        Some(&size) => b.resize(converted(b, size), b.cx.ty("i64"), "llvm.sext"),
        None => b.int("i64", 0),
    };
    let mut shape: Vec<Value> = sizes.iter().map(word).collect();
    shape.insert(9, b.int("i64", sizes[6].len() as i64));

    let mut pointers = Vec::new();
    for (index, &arg) in args.iter().enumerate() {
        // An `llvm.func` has a parameter for each field of a memref.
        let param = params.get(if params.len() == args.len() { index } else { pointers.len() });
        let value = converted(b, arg);
        if arg.ty().is_memref() || arg.ty().is_unranked_memref() {
            let fields = b.descriptor_fields(value, arg.ty().shape().len());
            pointers.extend(fields.into_iter().map(|field| emitter.spill(b, field)));
        } else if value.ty().is_pointer() && matches!(param, Some(ParamType::TensorMap | ParamType::Opaque(_))) {
            // The kernel takes by value what this points to.
            pointers.push(value);
        } else {
            let is_bit = value.ty().int_width() == Some(1);
            pointers.push(emitter.spill(b, if is_bit { b.to_word(value) } else { value }));
        }
    }
    let count = b.int("i64", pointers.len() as i64);
    pointers.push(b.int("i64", 0));
    let args = [b.int("i32", *number), emitter.spill_words(b, &shape), emitter.spill_words(b, &pointers), count];
    emitter.call(op, Function::LaunchKernel, &args);
    Ok(())
}

fn alloc(emitter: &mut Emitter<'_, '_>, op: Op) -> Result<Value> {
    let (b, ty) = (emitter.cx.before(op), op.result(0).ty());
    if !ty.has_identity_layout() {
        return Err(op.unsupported("`gpu.alloc` needs a memref with the default layout; take a view of one"));
    }
    let mut dynamic = op.operand_groups()[1].clone().into_iter().map(|size| converted(b, size));
    let sizes: Vec<Value> = ty
        .shape()
        .into_iter()
        .filter_map(|size| size.map(|size| b.int("i64", size)).or_else(|| dynamic.next()))
        .collect();
    let mut strides = vec![b.int("i64", 1); sizes.len()];
    for axis in (1..sizes.len()).rev() {
        strides[axis - 1] = b.binary("llvm.mul", strides[axis], sizes[axis]);
    }
    let descriptor = emitter.spill_words(b, &[vec![b.int("i64", 0); 3], sizes.clone(), strides].concat());
    let (rank, size) = (b.int("i64", sizes.len() as i64), b.int("i64", element_size(op, ty)?));
    let (function, choice) = match op.attr(TEMPORARY) {
        Some(result) => (Function::AllocTemporary, result.int().unwrap_or(-1)),
        None => (Function::Alloc, op.has_attr("hostShared").into()),
    };
    emitter.call(op, function, &[rank, size, descriptor, b.int("i32", choice)]);
    Ok(b.reinterpret(b.load(descriptor, b.cx.descriptor_type(ty)), ty))
}

fn encode_tensor_map(emitter: &mut Emitter<'_, '_>, op: Op) -> Result<Value> {
    let (b, tensor, tile) = (emitter.cx.before(op), op.operand(0), &op.operands()[1..]);
    let element = tensor.ty().element();
    let dtype = DType::from_mlir_name(&element.to_string());
    let dtype = dtype.ok_or_else(|| op.unsupported(format!("TMA cannot move elements of type {element}")))?;
    if tile.len() > 5 {
        return Err(op.invalid(format!("the box has {} axes, and TMA allows at most 5", tile.len())));
    }
    // The C API has no accessors for this type. Each option is spelt with its size in bytes: `swizzle = swizzle_64b`.
    let spelling = op.attr(MAP_TYPE).map(|ty| ty.to_string().replace(' ', "")).unwrap_or_default();
    let bytes =
        |option: &str| [16, 32, 64, 128, 256].into_iter().find(|size| spelling.contains(&format!("={option}_{size}b")));
    let options = ["swizzle", "interleave", "l2promo"].map(|option| bytes(option).unwrap_or(0));
    let head =
        [&[rt::dtype_code(dtype)], &options[..], &[spelling.contains("oob=nan").into(), tile.len() as i64]].concat();

    let mut request: Vec<Value> = head.into_iter().map(|value| b.int("i64", value)).collect();
    request.extend((0..5).map(|axis| tile.get(axis).map_or_else(|| b.int("i64", 0), |&size| converted(b, size))));
    let ([rank, _, descriptor], out) = (describe(emitter, op, tensor)?, emitter.slot(b.cx.ty("!llvm.ptr")));
    let request = emitter.spill_words(b, &request);
    emitter.call(op, Function::EncodeTensorMap, &[rank, descriptor, request, out]);
    Ok(b.load(out, b.cx.ty("!llvm.ptr")))
}
