//! The extension module `mosaic._native`. `mosaic/_native.pyi` documents what Python sees.

mod arguments;
mod composite;
mod dlpack;
mod error;
mod function;
mod grid;
mod interrupt;
mod kernel;
mod operators;
mod ordering;
mod placement;
mod profile;
mod program;
mod torch;
mod xla;

#[pyo3::pymodule]
mod _native {
    #[pymodule_export]
    use crate::{
        function::Function,
        grid::Grid,
        kernel::Program,
        kernel::{Kernel, Parameter},
        operators::{Operator, Trial, library_operators, load_operators, set_warming_up, xla_operator_handler},
        profile::{
            Profile, Profiler, load_cupti, measure, pop_range, push_range, set_context_name, set_device_name,
            set_stream_name,
        },
        program::{compile, load, program_count, synchronize},
        xla::{XlaPromise, xla_artifact, xla_call, xla_counts, xla_handler, xla_launch, xla_platform},
    };

    /// The command `mosaic-worker`, which calls this first of all.
    #[pyo3::pyfunction]
    fn act_as_worker(build: Option<&str>) -> pyo3::PyResult<String> {
        // SAFETY: that command has started no thread.
        unsafe { mosaic::compiler::act_as_worker(build) }
            .map_err(|error| pyo3::exceptions::PySystemExit::new_err(error.to_string()))
    }

    #[pymodule_init]
    fn init(module: &pyo3::Bound<'_, pyo3::types::PyModule>) -> pyo3::PyResult<()> {
        crate::interrupt::install(module.py())
    }

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
