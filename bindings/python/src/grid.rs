use mosaic::runtime::{self, Dim3};
use pyo3::prelude::*;

use crate::error::{Failure, Result};

#[pyclass(frozen, eq, hash, module = "mosaic")]
#[derive(PartialEq, Hash)]
pub struct Grid(pub runtime::Grid);

type Sizes = (usize, usize, usize);

fn sizes(what: &str, value: &Bound<'_, PyAny>) -> Result<Dim3> {
    if let Ok(x) = value.extract::<usize>() {
        return Ok(x.into());
    }
    match value.extract::<Vec<usize>>().as_deref() {
        Ok(&[x]) => Ok(x.into()),
        Ok(&[x, y]) => Ok([x, y].into()),
        Ok(&[x, y, z]) => Ok([x, y, z].into()),
        _ => Err(Failure::invalid(format!("`{what}` must be one to three whole numbers from 0 up, and is {value:?}"))),
    }
}

#[pymethods]
impl Grid {
    #[new]
    #[pyo3(signature = (blocks, threads, cluster=None, shared_bytes=0, cooperative=false, programmatic=false))]
    fn new(
        blocks: &Bound<'_, PyAny>,
        threads: &Bound<'_, PyAny>,
        cluster: Option<&Bound<'_, PyAny>>,
        shared_bytes: usize,
        cooperative: bool,
        programmatic: bool,
    ) -> Result<Self> {
        let mut grid = runtime::Grid::new(sizes("blocks", blocks)?, sizes("threads", threads)?);
        grid.cluster = cluster.map(|cluster| sizes("cluster", cluster)).transpose()?;
        (grid.shared_bytes, grid.cooperative, grid.programmatic) = (shared_bytes, cooperative, programmatic);
        Ok(Self(grid))
    }

    #[staticmethod]
    fn covering(items: &Bound<'_, PyAny>, threads: &Bound<'_, PyAny>) -> Result<Self> {
        Ok(Self(runtime::Grid::covering(sizes("items", items)?, sizes("threads", threads)?)))
    }

    #[getter]
    fn blocks(&self) -> Sizes {
        self.0.blocks.0.into()
    }

    #[getter]
    fn threads(&self) -> Sizes {
        self.0.threads.0.into()
    }

    fn __repr__(&self) -> String {
        format!("<{}>", self.0)
    }
}
