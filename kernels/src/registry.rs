//! The list of operators, from which come Python's functions, those of PyTorch and JAX, and the C entry.

use std::sync::LazyLock;

use mosaic::operator::Operator;

/// One line for each folder.
static FOLDERS: &[&[&LazyLock<Operator>]] = &[
    // In the order of the alphabet.
    crate::attention::OPERATORS,
    crate::cross_entropy::OPERATORS,
    crate::elementwise::OPERATORS,
    crate::embedding::OPERATORS,
    crate::fp8::OPERATORS,
    crate::fused_decode::OPERATORS,
    crate::gated_mlp::OPERATORS,
    crate::gemm::OPERATORS,
    crate::gemv::OPERATORS,
    crate::grouped::OPERATORS,
    crate::int4::OPERATORS,
    crate::linear::OPERATORS,
    crate::moe::OPERATORS,
    crate::norms::OPERATORS,
    crate::rope::OPERATORS,
    crate::sampling::OPERATORS,
    crate::softmax::OPERATORS,
];

/// All the library's operators, with those that give their gradients.
pub fn operators() -> &'static [Operator] {
    static ALL: LazyLock<Vec<Operator>> =
        LazyLock::new(|| FOLDERS.iter().copied().flatten().map(|&operator| Operator::clone(operator)).collect());
    &ALL
}
