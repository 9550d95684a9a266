//! Well-known Triton kernels in the plain style. Each folder has one, and checks it against the host.
//!
//! With `--emit DIR`, this writes the MLIR of each configuration instead, for `bench/peers.py --group ports`.

mod attention;
mod attention_backward;
mod cross_entropy;
mod dropout;
mod experts;
mod layer_norm;
mod linear_attention;
mod matmul;
mod paged_attention;
mod persistent_matmul;
mod radix_sort;
mod support;
mod top_k_sampling;

use std::path::Path;

use mosaic::prelude::*;

/// The MLIR of some kernels, each with a label such as `forward,rows=128,stages=3`.
type Variants = Vec<(String, String)>;

pub(crate) struct Port {
    pub name: &'static str,
    pub check: fn(&Engine, &Stream) -> anyhow::Result<()>,
    pub variants: fn() -> anyhow::Result<Variants>,
}

macro_rules! ports {
    ($($name:ident,)*) => {
        &[$(Port { name: stringify!($name), check: $name::check, variants: $name::variants }),*]
    };
}

pub(crate) const PORTS: &[Port] = ports! {
    matmul,
    persistent_matmul,
    attention,
    attention_backward,
    layer_norm,
    dropout,
    cross_entropy,
    experts,
    paged_attention,
    linear_attention,
    top_k_sampling,
    radix_sort,
};

fn emit(port: &Port, folder: &Path) -> anyhow::Result<()> {
    std::fs::create_dir_all(folder)?;
    (port.variants)()?.into_iter().try_for_each(|(label, text)| Ok(std::fs::write(folder.join(label + ".mlir"), text)?))
}

fn main() -> anyhow::Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    if let [option, folder] = &arguments[..]
        && option == "--emit"
    {
        return PORTS.iter().try_for_each(|port| emit(port, &Path::new(folder).join(port.name)));
    }
    let device = Device::from_env()?;
    for port in PORTS.iter().filter(|port| arguments.is_empty() || arguments.iter().any(|name| name == port.name)) {
        (port.check)(&Engine::new(&device), &device.stream()?)?;
        println!("{} is right on {}", port.name, device.info().name);
    }
    Ok(())
}
