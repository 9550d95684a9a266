//! The kernel library. `mosaic/kernels.py` makes the outputs, and documents each operation.

mod call;
mod gemm;

use mosaic::{bf16, f16};
use mosaic_kernels::{AttentionOptions, DecodeOptions};
use pyo3::prelude::*;

use self::call::{Call, Operand, optional_view, with_type};
use self::gemm::{Activation, Product, Side, along, check_batch};
use crate::error::Result;

/// A tensor or a stream, or `None` where that is allowed.
type Object<'py> = Bound<'py, PyAny>;

#[pyclass(frozen, module = "mosaic")]
pub struct Kernels;

/// The input and the output of an operation along the last axis, as matrices.
fn rows<'py>(call: &mut Call<'py>, x: &Object<'py>, out: &Object<'py>) -> Result<(Operand, Operand)> {
    let x = call.read("x", x)?;
    let out = call.result("out", out)?.having(&x.shape)?;
    Ok((x.flattened(1)?, out.flattened(1)?))
}

#[pymethods]
impl Kernels {
    #[staticmethod]
    #[allow(clippy::too_many_arguments)]
    fn gemm<'py>(
        a: &Object<'py>,
        b: &Object<'py>,
        a_scale: &Object<'py>,
        b_scale: &Object<'py>,
        bias: &Object<'py>,
        activation: Option<&str>,
        residual: &Object<'py>,
        out: &Object<'py>,
        stream: &Object<'py>,
    ) -> Result<()> {
        let mut call = Call::new("gemm", stream)?.with_scratch();
        let (a, b, out) = (call.read("a", a)?, call.read("b", b)?, call.result("out", out)?);
        let mut vector = |name, object, side| call.read_optional(name, object)?.map(|it| along(it, side)).transpose();
        let scales = [vector("a_scale", a_scale, Side::Rows)?, vector("b_scale", b_scale, Side::Columns)?];
        [&a, &b].into_iter().try_for_each(|operand| check_batch(operand, &out))?;
        let row = &out.shape[out.shape.len().saturating_sub(1)..];
        let bias = call.read_optional("bias", bias)?.map(|bias| bias.having(row)).transpose()?;
        let residual = call.read_optional("residual", residual)?;
        let residual = residual.map(|residual| residual.having(&out.shape)?.flattened(2)).transpose()?;
        let (a, b, out) = (a.flattened(2)?, b.flattened(2)?, out.flattened(2)?);
        let product =
            Product { a, b, out, scales, bias, activation: activation.map(Activation::named).transpose()?, residual };
        call.run(|library, stream| product.submit(library, stream))
    }

    #[staticmethod]
    #[allow(clippy::too_many_arguments)]
    fn attention<'py>(
        q: &Object<'py>,
        k: &Object<'py>,
        v: &Object<'py>,
        causal: bool,
        scale: Option<f32>,
        out: &Object<'py>,
        log_sum_exp: &Object<'py>,
        stream: &Object<'py>,
    ) -> Result<()> {
        let mut call = Call::new("attention", stream)?;
        let (q, k, v) = (call.read("q", q)?, call.read("k", k)?, call.read("v", v)?);
        let out = call.result("out", out)?;
        let log_sum_exp = (!log_sum_exp.is_none()).then(|| call.result("log_sum_exp", log_sum_exp)).transpose()?;
        call.run(|library, stream| {
            let mut log_sum_exp = log_sum_exp.as_ref().map(Operand::view_mut).transpose()?;
            let options = scale.into_iter().fold(AttentionOptions::new().causal(causal), AttentionOptions::scale);
            let options = log_sum_exp.iter_mut().fold(options, AttentionOptions::log_sum_exp);
            with_type!(q, T in [bf16, f16] => {
                library.attention::<T>(stream, &q.view()?, &k.view()?, &v.view()?, options, &mut out.view_mut()?)
            })
        })
    }

    #[staticmethod]
    fn softmax<'py>(x: &Object<'py>, out: &Object<'py>, stream: &Object<'py>) -> Result<()> {
        let mut call = Call::new("softmax", stream)?;
        let (x, out) = rows(&mut call, x, out)?;
        call.run(|library, stream| {
            with_type!(x, T in [bf16, f16, f32] => library.softmax::<T>(stream, &x.view()?, &mut out.view_mut()?))
        })
    }

    #[staticmethod]
    fn rms_norm<'py>(
        x: &Object<'py>,
        weight: &Object<'py>,
        epsilon: f32,
        out: &Object<'py>,
        stream: &Object<'py>,
    ) -> Result<()> {
        let mut call = Call::new("rms_norm", stream)?;
        let ((x, out), weight) = (rows(&mut call, x, out)?, call.read_optional("weight", weight)?);
        call.run(|library, stream| {
            with_type!(x, T in [bf16, f16, f32] => {
                library.rms_norm::<T>(stream, &x.view()?, optional_view(&weight)?, epsilon, &mut out.view_mut()?)
            })
        })
    }

    #[staticmethod]
    fn layer_norm<'py>(
        x: &Object<'py>,
        weight: &Object<'py>,
        bias: &Object<'py>,
        epsilon: f32,
        out: &Object<'py>,
        stream: &Object<'py>,
    ) -> Result<()> {
        let mut call = Call::new("layer_norm", stream)?;
        let (x, out) = rows(&mut call, x, out)?;
        let (weight, bias) = (call.read_optional("weight", weight)?, call.read_optional("bias", bias)?);
        call.run(|library, stream| {
            with_type!(x, T in [bf16, f16, f32] => {
                let (weight, bias) = (optional_view(&weight)?, optional_view(&bias)?);
                library.layer_norm::<T>(stream, &x.view()?, weight, bias, epsilon, &mut out.view_mut()?)
            })
        })
    }

    #[staticmethod]
    fn cross_entropy<'py>(
        logits: &Object<'py>,
        labels: &Object<'py>,
        out: &Object<'py>,
        stream: &Object<'py>,
    ) -> Result<()> {
        let mut call = Call::new("cross_entropy", stream)?;
        let logits = call.read("logits", logits)?;
        let leading = &logits.shape[..logits.shape.len().saturating_sub(1)];
        let labels = call.read("labels", labels)?.having(leading)?.flattened(0)?;
        let (out, logits) = (call.result("out", out)?.having(leading)?.flattened(0)?, logits.flattened(1)?);
        call.run(|library, stream| {
            with_type!(logits, T in [bf16, f16, f32] => with_type!(labels, I in [i32, i64] => {
                library.cross_entropy::<T, I>(stream, &logits.view()?, &labels.view()?, &mut out.view_mut()?)
            }))
        })
    }

    #[staticmethod]
    fn gemv<'py>(weights: &Object<'py>, x: &Object<'py>, out: &Object<'py>, stream: &Object<'py>) -> Result<()> {
        let mut call = Call::new("gemv", stream)?;
        let (weights, x, out) = (call.read("weights", weights)?, call.read("x", x)?, call.result("out", out)?);
        call.run(|library, stream| {
            with_type!(weights, T in [bf16, f16, f32] => {
                library.gemv::<T>(stream, &weights.view()?, &x.view()?, &mut out.view_mut()?)
            })
        })
    }

    #[staticmethod]
    fn gemv_int4<'py>(
        packed: &Object<'py>,
        scales: &Object<'py>,
        x: &Object<'py>,
        out: &Object<'py>,
        stream: &Object<'py>,
    ) -> Result<()> {
        let mut call = Call::new("gemv_int4", stream)?;
        let (packed, scales) = (call.read("packed", packed)?, call.read("scales", scales)?);
        let (x, out) = (call.read("x", x)?, call.result("out", out)?);
        call.run(|library, stream| {
            with_type!(x, T in [bf16, f16] => {
                library.gemv_int4::<T>(stream, &packed.view()?, &scales.view()?, &x.view()?, &mut out.view_mut()?)
            })
        })
    }

    #[staticmethod]
    fn quantize_int4<'py>(
        weights: &Object<'py>,
        packed: &Object<'py>,
        scales: &Object<'py>,
        stream: &Object<'py>,
    ) -> Result<()> {
        let mut call = Call::new("quantize_int4", stream)?;
        let weights = call.read("weights", weights)?;
        let (packed, scales) = (call.result("packed", packed)?, call.result("scales", scales)?);
        call.run(|library, stream| {
            with_type!(weights, T in [bf16, f16] => {
                library.quantize_int4::<T>(stream, &weights.view()?, &mut packed.view_mut()?, &mut scales.view_mut()?)
            })
        })
    }

    #[staticmethod]
    fn decode_attention<'py>(
        q: &Object<'py>,
        k: &Object<'py>,
        v: &Object<'py>,
        lengths: &Object<'py>,
        scale: Option<f32>,
        out: &Object<'py>,
        stream: &Object<'py>,
    ) -> Result<()> {
        let mut call = Call::new("decode_attention", stream)?.with_scratch();
        let (q, k, v) = (call.read("q", q)?, call.read("k", k)?, call.read("v", v)?);
        let (lengths, out) = (call.read_optional("lengths", lengths)?, call.result("out", out)?);
        call.run(|library, stream| {
            let options = optional_view(&lengths)?.into_iter().fold(DecodeOptions::default(), DecodeOptions::lengths);
            let options = scale.into_iter().fold(options, DecodeOptions::scale);
            with_type!(q, T in [bf16, f16] => {
                library.decode_attention::<T>(stream, &q.view()?, &k.view()?, &v.view()?, options, &mut out.view_mut()?)
            })
        })
    }
}
