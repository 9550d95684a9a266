//! Builds a function on tensors, and computes each op on the host as it goes.

use std::cell::RefCell;
use std::collections::HashMap;

use anyhow::{Context, ensure};
use mosaic::compiler::Source;
use mosaic::runtime::{Arg, Program, RawView, Stream, Value};

use crate::hardening::random::Random;
use crate::support;

#[derive(Clone)]
pub struct Tensor {
    name: String,
    pub shape: Vec<usize>,
    data: Vec<f64>,
}

impl Tensor {
    fn at(&self, indices: &[usize]) -> f64 {
        self.data[indices.iter().zip(&self.shape).fold(0, |offset, (index, size)| offset * size + index)]
    }
}

fn points(shape: &[usize]) -> Vec<Vec<usize>> {
    let longer = |all: Vec<Vec<usize>>, &size: &usize| {
        all.iter().flat_map(|it| (0..size).map(move |at| [it, &[at][..]].concat())).collect()
    };
    shape.iter().fold(vec![Vec::new()], longer)
}

fn list<T: ToString>(all: impl IntoIterator<Item = T>) -> String {
    all.into_iter().map(|it| it.to_string()).collect::<Vec<_>>().join(", ")
}

pub struct Graph {
    /// Whether sizes above 4 are dynamic.
    is_dynamic: bool,
    inputs: Vec<Tensor>,
    text: String,
}

impl Graph {
    pub fn new(is_dynamic: bool) -> Self {
        Self { is_dynamic, inputs: Vec::new(), text: String::new() }
    }

    fn ty(&self, shape: &[usize]) -> String {
        let size = |&size: &usize| if self.is_dynamic && size > 4 { "?x".into() } else { format!("{size}x") };
        format!("tensor<{}f32>", shape.iter().map(size).collect::<String>())
    }

    fn push(&mut self, op: String) -> String {
        let name = format!("%v{}", self.text.len());
        self.text += &format!("{name} = {op}\n");
        name
    }

    fn op(&mut self, op: String, shape: &[usize], element: impl Fn(&[usize]) -> f64) -> Tensor {
        Tensor {
            name: self.push(op),
            shape: shape.to_vec(),
            data: points(shape).iter().map(|at| element(at)).collect(),
        }
    }

    /// A size as the compiler may see it.
    fn size(&mut self, size: usize) -> String {
        if !self.is_dynamic || size <= 4 {
            return size.to_string();
        }
        let constant = self.push(format!("arith.constant {size} : index"));
        self.push(format!("arith.addi %zero, {constant} : index"))
    }

    /// `name : type` of a tensor that repeats a constant.
    fn filled(&mut self, shape: &[usize], value: &str) -> String {
        let sizes: Vec<String> = shape.iter().map(|&size| self.size(size)).filter(|it| it.starts_with('%')).collect();
        let (ty, value) = (self.ty(shape), self.push(format!("arith.constant {value} : f32")));
        let empty = self.push(format!("tensor.empty({}) : {ty}", list(sizes)));
        self.push(format!("linalg.fill ins({value} : f32) outs({empty} : {ty}) -> {ty}")) + " : " + &ty
    }

    /// Its elements are quarters, which `bf16` holds.
    pub fn input(&mut self, random: &mut Random, shape: &[usize]) -> Tensor {
        let data = points(shape).iter().map(|_| random.below(9) as f64 / 4.0 - 1.0).collect();
        self.inputs.push(Tensor { name: format!("%in{}", self.inputs.len()), shape: shape.to_vec(), data });
        self.inputs[self.inputs.len() - 1].clone()
    }

    pub fn binary(&mut self, which: usize, x: &Tensor, y: &Tensor) -> Tensor {
        let name = ["addf", "subf", "mulf", "maximumf"][which];
        let op = format!("arith.{name} {}, {} : {}", x.name, y.name, self.ty(&x.shape));
        self.op(op, &x.shape, |at| {
            [x.at(at) + y.at(at), x.at(at) - y.at(at), x.at(at) * y.at(at), x.at(at).max(y.at(at))][which]
        })
    }

    pub fn transpose(&mut self, x: &Tensor, first: usize, second: usize) -> Tensor {
        let swapped = |all: &[usize]| {
            let mut all = all.to_vec();
            all.swap(first, second);
            all
        };
        let (shape, order) = (swapped(&x.shape), swapped(&(0..x.shape.len()).collect::<Vec<_>>()));
        let outs = self.filled(&shape, "0.0");
        let op =
            format!("linalg.transpose ins({} : {}) outs({outs}) permutation = {order:?}", x.name, self.ty(&x.shape));
        self.op(op, &shape, |at| x.at(&swapped(at)))
    }

    pub fn broadcast(&mut self, x: &Tensor, axis: usize, size: usize) -> Tensor {
        let shape = [&x.shape[..axis], &[size], &x.shape[axis..]].concat();
        let outs = self.filled(&shape, "0.0");
        let op = format!("linalg.broadcast ins({} : {}) outs({outs}) dimensions = [{axis}]", x.name, self.ty(&x.shape));
        self.op(op, &shape, |at| x.at(&[&at[..axis], &at[axis + 1..]].concat()))
    }

    pub fn reduce(&mut self, x: &Tensor, axis: usize, is_sum: bool) -> Tensor {
        let shape = [&x.shape[..axis], &x.shape[axis + 1..]].concat();
        let (name, outs) = (if is_sum { "addf" } else { "maximumf" }, self.filled(&shape, "-0.5"));
        let op = format!(
            "linalg.reduce {{arith.{name}}} ins({} : {}) outs({outs}) dimensions = [{axis}]",
            x.name,
            self.ty(&x.shape)
        );
        self.op(op, &shape, |at| {
            let line = (0..x.shape[axis]).map(|own| x.at(&[&at[..axis], &[own], &at[axis..]].concat()));
            line.fold(-0.5, |all, next| if is_sum { all + next } else { all.max(next) })
        })
    }

    pub fn softmax(&mut self, x: &Tensor, axis: usize) -> Tensor {
        let (name, ty, totals) = (&x.name, self.ty(&x.shape), RefCell::new(HashMap::new()));
        self.op(
            format!("linalg.softmax dimension({axis}) ins({name} : {ty}) outs({name} : {ty}) -> {ty}"),
            &x.shape,
            |at| {
                let key = [&at[..axis], &at[axis + 1..]].concat();
                let line = || (0..x.shape[axis]).map(|own| x.at(&[&at[..axis], &[own], &at[axis + 1..]].concat()));
                let [most, total] = *totals.borrow_mut().entry(key).or_insert_with(|| {
                    let most = line().fold(f64::MIN, f64::max);
                    [most, line().map(|it| (it - most).exp()).sum()]
                });
                (x.at(at) - most).exp() / total
            },
        )
    }

    /// Every `step`th element along the axis, from `step - 1` on.
    pub fn slice(&mut self, x: &Tensor, axis: usize, step: usize) -> Tensor {
        let mut shape = x.shape.clone();
        shape[axis] /= step;
        let steps: Vec<usize> = (0..shape.len()).map(|own| if own == axis { step } else { 1 }).collect();
        let (offsets, sizes) =
            (list(steps.iter().map(|step| step - 1)), list(shape.iter().map(|&size| self.size(size))));
        let op = format!(
            "tensor.extract_slice {}[{offsets}][{sizes}]{steps:?} : {} to {}",
            x.name,
            self.ty(&x.shape),
            self.ty(&shape)
        );
        self.op(op, &shape, |at| {
            x.at(&at.iter().zip(&steps).map(|(at, step)| at * step + step - 1).collect::<Vec<_>>())
        })
    }

    /// One element at both ends of the axis, which is of 1, 2 or more than 4.
    pub fn pad(&mut self, x: &Tensor, axis: usize, value: f64) -> Tensor {
        let widths: Vec<usize> = (0..x.shape.len()).map(|own| (own == axis).into()).collect();
        let shape: Vec<usize> = x.shape.iter().zip(&widths).map(|(size, width)| size + 2 * width).collect();
        let (fill, indices) = (
            self.push(format!("arith.constant {value:?} : f32")),
            list((0..shape.len()).map(|at| format!("%i{at}: index"))),
        );
        let (from, to) = (self.ty(&x.shape), self.ty(&shape));
        let op = format!(
            "tensor.pad {} low{widths:?} high{widths:?} {{ ^b({indices}): tensor.yield {fill} : f32 }} : {from} to {to}",
            x.name
        );
        let is_inside = |at: &[usize]| (1..=x.shape[axis]).contains(&at[axis]);
        self.op(op, &shape, |at| {
            if is_inside(at) {
                x.at(&at.iter().zip(&widths).map(|(at, by)| at - by).collect::<Vec<_>>())
            } else {
                value
            }
        })
    }

    /// Joins the first two axes, one of which is of more than 4.
    pub fn collapse(&mut self, x: &Tensor) -> Tensor {
        let shape = [&[x.shape[0] * x.shape[1]], &x.shape[2..]].concat();
        let rest: String = (2..x.shape.len()).map(|axis| format!(", [{axis}]")).collect();
        let op =
            format!("tensor.collapse_shape {} [[0, 1]{rest}] : {} into {}", x.name, self.ty(&x.shape), self.ty(&shape));
        self.op(op, &shape, |at| x.at(&[&[at[0] / x.shape[1], at[0] % x.shape[1]], &at[1..]].concat()))
    }

    pub fn concat(&mut self, x: &Tensor, y: &Tensor, axis: usize) -> Tensor {
        let mut shape = x.shape.clone();
        shape[axis] += y.shape[axis];
        let types = [&x.shape, &y.shape, &shape].map(|it| self.ty(it));
        let op =
            format!("tensor.concat dim({axis}) {}, {} : ({}, {}) -> {}", x.name, y.name, types[0], types[1], types[2]);
        self.op(op, &shape, |at| match at[axis].checked_sub(x.shape[axis]) {
            Some(later) => y.at(&[&at[..axis], &[later], &at[axis + 1..]].concat()),
            None => x.at(at),
        })
    }

    /// Keeps the elements of a batch of matrices whose column less their row lies in `seen`, and makes the others `fill`.
    pub fn banded(&mut self, x: &Tensor, seen: [i64; 2], fill: f32) -> Tensor {
        let (name, ty, [least, most]) = (&x.name, self.ty(&x.shape), seen);
        let op = format!(
            "linalg.generic {{indexing_maps = [affine_map<(b, i, j) -> (b, i, j)>], iterator_types = [\"parallel\", \"parallel\", \"parallel\"]}}
               outs({name} : {ty}) {{ ^b(%own: f32):
               %i = linalg.index 1 : index
               %j = linalg.index 2 : index
               %row = arith.index_cast %i : index to i64
               %key = arith.index_cast %j : index to i64
               %least = arith.constant {least} : i64
               %most = arith.constant {most} : i64
               %last = arith.addi %row, %most : i64
               %distance = arith.subi %key, %row : i64
               %late = arith.cmpi sgt, %key, %last : i64
               %early = arith.cmpi slt, %distance, %least : i64
               %hidden = arith.ori %late, %early : i1
               %fill = arith.constant {:#x} : f32
               %kept = arith.select %hidden, %fill, %own : f32
               linalg.yield %kept : f32 }} -> {ty}",
            fill.to_bits()
        );
        self.op(op, &x.shape, |at| {
            if (least..=most).contains(&(at[2] as i64 - at[1] as i64)) { x.at(at) } else { fill.into() }
        })
    }

    fn product(&mut self, name: &str, operands: [&Tensor; 2], shape: &[usize], is_narrow: [bool; 2]) -> String {
        let (mut names, mut types) = (operands.map(|it| it.name.clone()), operands.map(|it| self.ty(&it.shape)));
        for ((name, ty), _) in names.iter_mut().zip(&mut types).zip(is_narrow).filter(|it| it.1) {
            let wide = std::mem::replace(ty, ty.replace("f32", "bf16"));
            *name = self.push(format!("arith.truncf {name} : {wide} to {ty}"));
        }
        let outs = self.filled(shape, "0.0");
        format!("linalg.{name} ins({} : {}) outs({outs}) -> {}", list(names), list(types), self.ty(shape))
    }

    /// Of matrices, or batches of them. An operand that `is_narrow` is exact in `bf16`.
    pub fn matmul(&mut self, x: &Tensor, y: &Tensor, is_narrow: [bool; 2]) -> Tensor {
        let last = x.shape.len() - 1;
        let shape = [&x.shape[..last], &y.shape[last..]].concat();
        let op = self.product(if last == 1 { "matmul" } else { "batch_matmul" }, [x, y], &shape, is_narrow);
        self.op(op, &shape, |at| {
            (0..x.shape[last])
                .map(|k| x.at(&[&at[..last], &[k]].concat()) * y.at(&[&at[..last - 1], &[k, at[last]]].concat()))
                .sum()
        })
    }

    pub fn convolve(&mut self, x: &Tensor, filter: &Tensor, is_narrow: bool) -> Tensor {
        let shape = [x.shape[0], x.shape[1] + 1 - filter.shape[0], filter.shape[2]];
        let op = self.product("conv_1d_nwc_wcf", [x, filter], &shape, [is_narrow; 2]);
        let taps = points(&filter.shape[..2]);
        self.op(op, &shape, |at| {
            taps.iter().map(|k| x.at(&[at[0], at[1] + k[0], k[1]]) * filter.at(&[k[0], k[1], at[2]])).sum()
        })
    }

    /// Runs the function that returns these, compares them, and gives its program.
    pub fn check(&self, stream: &Stream, results: &[Tensor]) -> anyhow::Result<Program> {
        let params = list(self.inputs.iter().map(|it| format!("{}: {}", it.name, self.ty(&it.shape))));
        let (names, types) =
            (list(results.iter().map(|it| &it.name)), list(results.iter().map(|it| self.ty(&it.shape))));
        let text =
            format!("func.func @f({params}, %zero: index) -> ({types}) {{\n{}return {names} : {types}\n}}", self.text);
        let run = || {
            let program = support::load(stream, &Source::new("graph.mlir", text.clone()))?;
            let upload = |it: &Tensor| stream.upload(&it.data.iter().map(|&it| it as f32).collect::<Vec<_>>());
            let buffers = self.inputs.iter().map(upload).collect::<Result<Vec<_>, _>>()?;
            let strides = |it: &Tensor| {
                (0..it.shape.len()).map(|axis| it.shape[axis + 1..].iter().product::<usize>() as isize).collect()
            };
            let (strides, mut args): (Vec<Vec<isize>>, Vec<Arg<'_>>) =
                (self.inputs.iter().map(strides).collect(), Vec::new());
            for ((input, buffer), strides) in self.inputs.iter().zip(&buffers).zip(&strides) {
                // SAFETY: the buffer holds these elements, and outlives the call.
                args.push(
                    unsafe { RawView::new(buffer.address(), mosaic::DType::F32, &input.shape, strides, false)? }.into(),
                );
            }
            args.push(Arg::scalar(0i64));
            // SAFETY: the function checks its sizes.
            for (got, wanted) in unsafe { program.entry("f")?.call(stream, &args)? }.iter().zip(results) {
                let Value::Tensor(got) = got else { anyhow::bail!("a result is no tensor") };
                let slack = 1e-4 * wanted.data.iter().fold(1.0, |most: f64, it| most.max(it.abs()));
                let elements = got.to_vec::<f32>().context("a result is not of f32")?;
                let wrong = elements
                    .iter()
                    .zip(&wanted.data)
                    .position(|(&a, b)| a.is_nan() || (f64::from(a) - b).abs() > slack);
                ensure!(got.shape == wanted.shape && wrong.is_none(), "{} differs at {wrong:?}", wanted.name);
            }
            Ok(program)
        };
        run().with_context(|| text.clone())
    }
}
