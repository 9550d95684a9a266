//! Evaluates arrays. They stay on the device, and only `download` waits for it.

use std::collections::HashMap;
use std::rc::Rc;

use anyhow::{Result, bail, ensure};
use mosaic::DType;
use mosaic::compiler::mlir22::{self, melior::Context};
use mosaic::prelude::*;
use mosaic::runtime::{Arg, Entry, Program, RawView};

use crate::array::{Array, State};
use crate::graph::Graph;
use crate::lower::lower;

pub struct Jit {
    engine: Engine,
    stream: Stream,
    context: Context,
    /// A hit here builds no module. The engine's own caches know a module again, in a later process too.
    pub programs: HashMap<Graph, (Program, Entry)>,
}

impl Jit {
    pub fn new(device: &Device) -> Result<Self> {
        let (engine, programs) = (Engine::new(device), HashMap::new());
        Ok(Self { engine, stream: device.stream()?, context: mlir22::context()?, programs })
    }

    pub fn upload(&self, shape: &[usize], elements: &[f32]) -> Result<Array> {
        ensure!(elements.len() == shape.iter().product::<usize>(), "{} elements do not fill {shape:?}", elements.len());
        Ok(Array::new(shape.to_vec(), DType::F32, State::Data(self.stream.upload(elements)?.into())))
    }

    pub fn download(&mut self, array: &Array) -> Result<Vec<f32>> {
        let is_ready = array.0.dtype == DType::F32 && !matches!(*array.0.state.borrow(), State::Number(_));
        let array = if is_ready { array.clone() } else { array.cast(DType::F32) };
        self.evaluate(&[&array])?;
        let State::Data(buffer) = array.0.state.borrow().clone() else { bail!("the array has no data") };
        Ok(self.stream.download(&*buffer)?)
    }

    /// Computes the arrays in one call. Each then holds its data in place of its graph.
    pub fn evaluate(&mut self, arrays: &[&Array]) -> Result<()> {
        let is_pending = |array: &Array| matches!(*array.0.state.borrow(), State::Lazy(..) | State::Invalid(_));
        let pending = Vec::from_iter(arrays.iter().map(|&array| array.clone()).filter(is_pending));
        if pending.is_empty() {
            return Ok(());
        }
        let (graph, leaves) = Graph::of(&pending)?;
        if !self.programs.contains_key(&graph) {
            let program = self.engine.load_source(&mlir22::source("graph", &lower(&self.context, &graph)?)?)?;
            self.programs.insert(graph.clone(), (program.clone(), program.entry("main")?));
        }

        let words = |array: &Array| (array.shape().iter().product::<usize>() * array.0.dtype.size()).div_ceil(4);
        let buffers: Vec<Buffer<f32>> =
            pending.iter().map(|it| self.stream.zeros([words(it)])).collect::<Result<_, _>>()?;
        let [leaf_strides, result_strides] = [&leaves, &pending].map(|all| Vec::from_iter(all.iter().map(strides)));
        let (mut args, mut results) = (Vec::new(), Vec::new());
        for (leaf, strides) in leaves.iter().zip(&leaf_strides) {
            args.push(match &*leaf.0.state.borrow() {
                State::Data(buffer) => view(leaf, buffer, strides, false)?.into(),
                &State::Number(number) => Arg::scalar(number),
                _ => bail!("a leaf has no value"),
            });
        }
        for ((array, buffer), strides) in pending.iter().zip(&buffers).zip(&result_strides) {
            results.push(view(array, buffer, strides, true)?);
        }
        // SAFETY: the function has only affine accesses, which the compiler has checked against the shapes.
        unsafe { self.programs[&graph].1.call_into(&self.stream, &args, &results)? };
        for (array, buffer) in pending.iter().zip(buffers) {
            array.0.state.replace(State::Data(Rc::new(buffer)));
        }
        Ok(())
    }
}

fn strides(array: &Array) -> Vec<isize> {
    (1..=array.shape().len()).map(|next| array.shape()[next..].iter().product::<usize>() as isize).collect()
}

fn view<'a>(array: &'a Array, buffer: &Buffer<f32>, strides: &'a [isize], writable: bool) -> Result<RawView<'a>> {
    // SAFETY: the buffer has room for the array, and is freed only after the work that uses it.
    Ok(unsafe { RawView::new(buffer.address(), array.0.dtype, array.shape(), strides, writable)? })
}
