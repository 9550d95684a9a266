//! The dialects that MLIR itself does not have, and the commands that convert them.

/// The names of some dialects, what they are known as, and what to do.
const FOREIGN: &[(&[&str], &str, &str)] = &[
    (
        &["stablehlo"],
        "StableHLO",
        "convert it with `stablehlo-opt --stablehlo-legalize-to-linalg`; in JAX, `mosaic.jax.jit` does that",
    ),
    (
        &["chlo"],
        "CHLO, a part of StableHLO",
        "convert it with `stablehlo-opt --chlo-legalize-to-stablehlo --stablehlo-legalize-to-linalg`",
    ),
    (
        &["vhlo"],
        "VHLO, the stored form of StableHLO",
        "convert it with `stablehlo-translate --deserialize | stablehlo-opt --stablehlo-legalize-to-linalg`",
    ),
    (
        &["mhlo"],
        "MHLO",
        "convert it with `mlir-hlo-opt --hlo-legalize-to-stablehlo | stablehlo-opt --stablehlo-legalize-to-linalg`",
    ),
    (
        &["torch", "torch_c"],
        "torch-mlir's Torch dialect",
        "convert it with `torch-mlir-opt --torch-backend-to-linalg-on-tensors-backend-pipeline`, \
         or export it with `output_type=\"linalg-on-tensors\"`",
    ),
    (
        &["onnx"],
        "ONNX-MLIR's ONNX dialect",
        "convert it with `onnx-mlir-opt --convert-onnx-to-tosa`, or `--convert-onnx-to-krnl --convert-krnl-to-affine`",
    ),
    (
        &["krnl"],
        "ONNX-MLIR's Krnl dialect",
        "convert loops with `onnx-mlir-opt --convert-krnl-to-affine`, and write a `krnl.global` as a `memref.global`",
    ),
    (
        &["tf", "tfl", "tf_executor"],
        "TensorFlow",
        "export the model as TOSA, or as StableHLO and convert that to linalg",
    ),
    (&["tt", "ttg"], "Triton", "have Triton compile it, or write it in the `mosaic` dialect, as docs/triton.md shows"),
];

/// The message and the remedy, if `text` has an op, a type or an attribute of such a dialect, or is MLIR's word on one.
pub(super) fn named_in(text: &str) -> Option<(String, &'static str)> {
    let code = text.split("//").next().unwrap_or_default();
    code.split(|c: char| !c.is_alphanumeric() && !"._%@'".contains(c)).find_map(|word| {
        // MLIR quotes a dialect's name alone.
        let name = word.trim_matches('\'');
        let dialect = name.split_once('.').map(|(dialect, _)| dialect).or((name != word).then_some(name))?;
        let (_, known_as, remedy) = FOREIGN.iter().find(|(names, ..)| names.contains(&dialect))?;
        Some((format!("`{name}` belongs to {known_as}, which Mosaic does not read"), *remedy))
    })
}
