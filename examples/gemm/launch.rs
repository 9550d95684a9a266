//! The host's side of the GEMM. Its parent module also has `kernels`.

use anyhow::ensure;
use mosaic::Kernel;
use mosaic::prelude::*;
use mosaic::runtime::{View, ViewMut};

use super::kernels::{Config, Matrix, THREADS, gemm};

/// A GEMM that is ready to launch.
pub struct Gemm {
    config: Config,
    kernel: Kernel<(&'static Matrix, &'static Matrix, &'static mut Matrix)>,
}

impl Gemm {
    /// Compiles it for the engine's device.
    pub fn load(engine: &Engine, config: Config) -> mosaic::Result<Self> {
        Ok(Self { config, kernel: engine.load(gemm(config))? })
    }

    /// Submits `c = a * b`, with at most one block for each multiprocessor. Rows start at multiples of 8 elements.
    pub fn launch(
        &self,
        stream: &Stream,
        a: View<'_, bf16, 2>,
        b: View<'_, bf16, 2>,
        c: ViewMut<'_, bf16, 2>,
    ) -> anyhow::Result<()> {
        let (Config { tile: [rows, columns], cluster, .. }, [m, n], [_, k]) = (self.config, c.shape(), a.shape());
        ensure!(
            [a.shape(), b.shape()] == [[m, k], [k, n]],
            "{:?} times {:?} is not {:?}",
            a.shape(),
            b.shape(),
            [m, n]
        );
        let resident = (stream.device().info().multiprocessors / cluster).max(1);
        let clusters = resident.min(m.div_ceil(rows * cluster) * n.div_ceil(columns));
        Ok(self.kernel.launch(stream, Grid::new(clusters * cluster, THREADS), (a, b, c))?)
    }
}
