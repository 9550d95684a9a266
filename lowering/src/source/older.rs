//! The spellings of earlier MLIR releases, and what stands in their place.

/// Words of earlier MLIR releases, and what stands in their place.
const RENAMED: &[(&str, &str)] = &[
    ("func", "func.func"),
    ("builtin.func", "func.func"),
    ("alloc", "memref.alloc"),
    ("dealloc", "memref.dealloc"),
    ("load", "memref.load"),
    ("store", "memref.store"),
    ("dim", "memref.dim"),
    ("memref_cast", "memref.cast"),
    ("constant", "arith.constant"),
    ("addi", "arith.addi"),
    ("addf", "arith.addf"),
    ("subi", "arith.subi"),
    ("subf", "arith.subf"),
    ("muli", "arith.muli"),
    ("mulf", "arith.mulf"),
    ("cmpi", "arith.cmpi"),
    ("cmpf", "arith.cmpf"),
    ("select", "arith.select"),
    ("index_cast", "arith.index_cast"),
    ("br", "cf.br"),
    ("cond_br", "cf.cond_br"),
    ("arith.maxf", "arith.maximumf"),
    ("arith.minf", "arith.minimumf"),
    ("math.abs", "math.absf"),
    ("vector.splat", "vector.broadcast"),
    ("vector.extractelement", "vector.extract"),
    ("vector.insertelement", "vector.insert"),
    ("nvvm.mbarrier.init.shared", "nvvm.mbarrier.init"),
    ("nvvm.mbarrier.inval.shared", "nvvm.mbarrier.inval"),
    ("nvvm.mbarrier.arrive.shared", "nvvm.mbarrier.arrive"),
    ("nvvm.mbarrier.arrive.expect_tx.shared", "nvvm.mbarrier.arrive.expect_tx"),
    ("nvvm.mbarrier.try_wait.parity.shared", "nvvm.mbarrier.try_wait.parity"),
    ("linalg.init_tensor", "tensor.empty"),
    ("linalg.tensor_expand_shape", "tensor.expand_shape"),
    ("linalg.tensor_collapse_shape", "tensor.collapse_shape"),
    ("linalg.pad_tensor", "tensor.pad"),
    ("linalg.elemwise_unary", "linalg.elementwise kind=#linalg.elementwise_kind<..>"),
    ("linalg.elemwise_binary", "linalg.elementwise kind=#linalg.elementwise_kind<..>"),
    ("linalg.matmul_unsigned", "linalg.matmul {cast = #linalg.type_fn<cast_unsigned>}"),
    ("linalg.matmul_transpose_a", "linalg.matmul indexing_maps = [..]"),
    ("linalg.matmul_transpose_b", "linalg.matmul indexing_maps = [..]"),
    ("linalg.batch_matmul_transpose_a", "linalg.batch_matmul indexing_maps = [..]"),
    ("linalg.batch_matmul_transpose_b", "linalg.batch_matmul indexing_maps = [..]"),
    ("tensor.pack", "linalg.pack"),
    ("tensor.unpack", "linalg.unpack"),
    ("bufferization.to_memref", "bufferization.to_buffer"),
    ("memref.tensor_load", "bufferization.to_tensor"),
    ("memref.buffer_cast", "bufferization.to_buffer"),
    ("memref.tensor_store", "bufferization.materialize_in_destination"),
    ("scf.foreach_thread", "scf.forall"),
    ("scf.foreach_thread.perform_concurrently", "scf.forall.in_parallel"),
    ("vector.matrix_multiply", "llvm.intr.matrix.multiply"),
    ("vector.flat_transpose", "llvm.intr.matrix.transpose"),
    ("vector.reshape", "vector.shape_cast"),
    ("vector.warp_execute_on_lane_0", "gpu.warp_execute_on_lane_0"),
    ("llvm.intr.experimental.stepvector", "llvm.intr.stepvector"),
    ("llvm.mlir.null", "llvm.mlir.zero"),
    ("tosa.div", "tosa.intdiv"),
    ("tosa.int_div", "tosa.intdiv"),
    ("tosa.fully_connected", "tosa.conv2d"),
    ("tosa.variable.read", "tosa.variable_read"),
    ("tosa.variable.write", "tosa.variable_write"),
    ("operand_segment_sizes", "operandSegmentSizes"),
];

/// Text in a line of an earlier release, text that the line has in this one, and how it is written now.
const RESHAPED: &[(&str, &str, &str)] = &[
    ("!llvm.ptr<f", "\n", "pointers have no element type: `!llvm.ptr`"),
    ("!llvm.ptr<i", "\n", "pointers have no element type: `!llvm.ptr`"),
    ("dimension = \"", "\n", "the dimension follows the op: `gpu.thread_id x`"),
    ("vector.extract ", " from ", "the result type comes first: `vector.extract %v[0] : f32 from vector<4xf32>`"),
    ("memref.expand_shape ", "output_shape", "`memref.expand_shape` takes `output_shape [...]` before its types"),
    ("tensor.expand_shape ", "output_shape", "`tensor.expand_shape` takes `output_shape [...]` before its types"),
    (
        "gpu.printf \"",
        "\", %",
        "a comma follows the format: `gpu.printf \"%d\", %x : i32`. \
         To convert a file, run `sed -i -E 's/(gpu\\.printf \".*\") +%/\\1, %/' FILE`",
    ),
    ("bufferization.to_tensor ", " to tensor<", "both types are written: `: memref<4xf32> to tensor<4xf32>`"),
    ("bufferization.to_buffer ", " to memref<", "both types are written: `: tensor<4xf32> to memref<4xf32>`"),
    ("scf.reduce(", " : ", "`scf.reduce(%x : f32) {..}` ends the loop's body, with a region for each operand"),
    ("scf.reduce(", ") {", "`scf.reduce(%x : f32) {..}` ends the loop's body, with a region for each operand"),
    ("linalg.fill(", "\n", "it is `linalg.fill ins(%value : f32) outs(%to : ..)`"),
    ("linalg.copy(", "\n", "it is `linalg.copy ins(%from : ..) outs(%to : ..)`"),
    (", offset: ", "strided<", "a layout is written `strided<[4, 1], offset: 0>`"),
    ("vector.reduction \"", "\n", "the kind is written `vector.reduction <add>, %v`"),
    ("<maxf>", "\n", "the kind `maxf` is `maximumf` or `maxnumf`"),
    ("<minf>", "\n", "the kind `minf` is `minimumf` or `minnumf`"),
    ("atomic_rmw maxf", "\n", "the kind `maxf` is `maximumf` or `maxnumf`"),
    ("atomic_rmw minf", "\n", "the kind `minf` is `minimumf` or `minnumf`"),
    ("\"gpu.all_reduce\"", "#gpu<", "the kind follows the op: `gpu.all_reduce add %x {}`"),
    ("gpu.all_reduce max ", "\n", "the kind `max` is `maxsi`, `maxui`, `maxnumf` or `maximumf`"),
    ("gpu.all_reduce min ", "\n", "the kind `min` is `minsi`, `minui`, `minnumf` or `minimumf`"),
    ("nvvm.ldmatrix ", "shape", "it takes `shape = #nvvm.ld_st_matrix_shape<m = 8, n = 8>` and an `eltType`"),
    ("tosa.const\"", "values", "the attribute `value` of `tosa.const` is `values`"),
    ("new_shape = array", "\n", "`tosa.reshape` takes its shape from a `tosa.const_shape`, as an operand"),
    ("multiples = array", "\n", "`tosa.tile` takes its multiples from a `tosa.const_shape`, as an operand"),
    ("start = array", "\n", "`tosa.slice` takes its start and its size from `tosa.const_shape`s, as operands"),
    ("{shift = ", "\n", "the shift of `tosa.mul` is an operand, of the type `tensor<1xi8>`"),
    ("multiplier = array", "\n", "`tosa.rescale` takes its multiplier, its shift and its zero points as operands"),
    ("min_fp = ", "\n", "the bounds of `tosa.clamp` are `min_val` and `max_val`, of the element's type"),
    ("tosa.transpose ", "perms", "`tosa.transpose` takes the attribute `perms = array<i32: ..>`"),
    ("tosa.conv2d ", "acc_type", "a convolution of TOSA takes two zero points as operands, and an `acc_type`"),
    (
        "tosa.depthwise_conv2d ",
        "acc_type",
        "a convolution of TOSA takes two zero points as operands, and an `acc_type`",
    ),
    ("rounding_mode = \"", "\n", "TOSA's modes have no quotes: `rounding_mode = SINGLE_ROUND`"),
    ("nan_mode = \"", "\n", "TOSA's modes have no quotes: `nan_mode = PROPAGATE`"),
];

/// What to write, if the line has such a spelling.
pub(super) fn remedy(line: &str) -> Option<String> {
    let code = line.split("//").next().unwrap_or_default();
    let mut words = code.split(|c: char| !c.is_alphanumeric() && !"._%@^#!".contains(c));
    let renamed = words.find_map(|word| {
        let (_, new) = RENAMED.iter().find(|(old, _)| *old == word.strip_prefix("std.").unwrap_or(word))?;
        let is_mere_name = word.contains('.') && !new.contains(' ') && !word.starts_with("vector.");
        let command = format!(". To convert a file, run `sed -i 's/{}\\b/{new}/g' FILE`", word.replace('.', "\\."));
        Some(format!("`{word}` is `{new}`{}", if is_mere_name && !word.starts_with("tosa.f") { &command } else { "" }))
    });
    let reshaped = RESHAPED.iter().find(|(old, new, _)| code.contains(old) && !code.contains(new));
    renamed.or_else(|| reshaped.map(|(.., remedy)| (*remedy).to_owned()))
}
