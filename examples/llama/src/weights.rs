//! The weights on the device. They are allocated first and read later, so that kernels can be prepared meanwhile.

use std::collections::BTreeSet;
use std::ops::Range;

use anyhow::{Context, Result, ensure};
use indicatif::ProgressBar;
use mosaic::prelude::*;
use mosaic_kernels::Library;

use crate::checkpoint::{Checkpoint, HEAD};
use crate::config::Config;

const EMBEDDING: &str = "model.embed_tokens.weight";

pub struct Weights {
    pub embedding: Dense<2>,
    pub layers: Vec<Layer>,
    pub norm: Dense<1>,
    /// Unless it is the embedding.
    head: Option<Dense<2>>,
}

pub struct Layer {
    pub attention_norm: Dense<1>,
    pub qkv: Matrix,
    pub qkv_bias: Option<Dense<1>>,
    pub out: Matrix,
    pub mlp_norm: Dense<1>,
    pub gate_up: Matrix,
    pub down: Matrix,
}

/// The checkpoint's tensors that lie one after another in a weight, each with its rows there.
type Sources = Vec<(String, Range<usize>)>;

pub struct Dense<const N: usize> {
    pub values: Buffer<bf16, N>,
    sources: Sources,
}

pub enum Matrix {
    Dense(Dense<2>),
    Int4 { packed: Buffer<u32, 2>, scales: Buffer<bf16, 2>, sources: Sources },
}

/// Checks each tensor against the configuration before it allocates for it.
struct Allocator<'a> {
    stream: &'a Stream,
    checkpoint: &'a Checkpoint,
    group_size: Option<usize>,
    used: BTreeSet<String>,
}

impl Allocator<'_> {
    /// The tensors of these names and numbers of rows, and the rows of all.
    fn stack(&mut self, parts: &[(String, usize)], row: &[usize]) -> Result<(Sources, usize)> {
        let (mut sources, mut end) = (Sources::new(), 0);
        for (name, rows) in parts {
            self.checkpoint.check(name, &[&[*rows], row].concat())?;
            self.used.insert(name.clone());
            sources.push((name.clone(), end..end + rows));
            end += rows;
        }
        Ok((sources, end))
    }

    fn vector(&mut self, parts: &[(String, usize)]) -> Result<Dense<1>> {
        let (sources, length) = self.stack(parts, &[])?;
        Ok(Dense { values: self.stream.zeros([length])?, sources })
    }

    fn dense(&mut self, parts: &[(String, usize)], columns: usize) -> Result<Dense<2>> {
        let (sources, rows) = self.stack(parts, &[columns])?;
        Ok(Dense {
            values: self.stream.zeros([rows, columns]).with_context(|| format!("no room for `{}`", parts[0].0))?,
            sources,
        })
    }

    fn matrix(&mut self, parts: &[(String, usize)], columns: usize) -> Result<Matrix> {
        let Some(group) = self.group_size else { return self.dense(parts, columns).map(Matrix::Dense) };
        let (sources, rows) = self.stack(parts, &[columns])?;
        ensure!(
            columns.is_multiple_of(group),
            "`{}` has {columns} columns, which are not groups of {group}",
            parts[0].0
        );
        let (packed, scales) = (self.stream.zeros([rows, columns / 8])?, self.stream.zeros([rows, columns / group])?);
        Ok(Matrix::Int4 { packed, scales, sources })
    }

    fn layer(&mut self, config: &Config, index: usize) -> Result<Layer> {
        let part = |name: &str, rows: usize| (format!("model.layers.{index}.{name}"), rows);
        let (hidden, inner) = (config.hidden_size, config.intermediate_size);
        let [queries, keys] = [config.num_attention_heads, config.kv_heads()].map(|heads| heads * config.head_dim());
        let qkv = |kind: &str| {
            [("q", queries), ("k", keys), ("v", keys)]
                .map(|(of, rows)| part(&format!("self_attn.{of}_proj.{kind}"), rows))
        };
        Ok(Layer {
            attention_norm: self.vector(&[part("input_layernorm.weight", hidden)])?,
            qkv: self.matrix(&qkv("weight"), hidden)?,
            qkv_bias: self.checkpoint.has(&qkv("bias")[0].0).then(|| self.vector(&qkv("bias"))).transpose()?,
            out: self.matrix(&[part("self_attn.o_proj.weight", hidden)], queries)?,
            mlp_norm: self.vector(&[part("post_attention_layernorm.weight", hidden)])?,
            gate_up: self.matrix(&[part("mlp.gate_proj.weight", inner), part("mlp.up_proj.weight", inner)], hidden)?,
            down: self.matrix(&[part("mlp.down_proj.weight", hidden)], inner)?,
        })
    }
}

pub struct Reader<'a> {
    pub stream: &'a Stream,
    pub library: &'a Library,
    pub checkpoint: &'a Checkpoint,
}

impl Reader<'_> {
    fn dense<const N: usize>(&self, Dense { values, sources }: &mut Dense<N>) -> Result<()> {
        sources.iter().try_for_each(|(name, rows)| {
            self.checkpoint.write(self.stream, name, values.view_mut().slice(0, rows.clone())?)
        })
    }

    fn matrix(&self, matrix: &mut Matrix) -> Result<()> {
        let (packed, scales, sources) = match matrix {
            Matrix::Dense(dense) => return self.dense(dense),
            Matrix::Int4 { packed, scales, sources } => (packed, scales, sources.clone()),
        };
        let mut exact = Dense { values: self.stream.zeros([packed.shape()[0], 8 * packed.shape()[1]])?, sources };
        self.dense(&mut exact)?;
        Ok(self.library.quantize_int4(self.stream, &exact.values, packed, scales)?)
    }
}

impl Weights {
    /// With a `group_size`, the layers' matrices get 4 bits for each weight.
    pub fn allocate(
        stream: &Stream,
        config: &Config,
        checkpoint: &Checkpoint,
        group_size: Option<usize>,
    ) -> Result<Self> {
        let (mut new, hidden) =
            (Allocator { stream, checkpoint, group_size, used: BTreeSet::new() }, config.hidden_size);
        // As in `transformers`, either table stands in for a tied one that is not stored, and two that differ stay apart.
        let is_tied = config.tie_word_embeddings && !checkpoint.differ(EMBEDDING, HEAD);
        let first = if is_tied && !checkpoint.has(EMBEDDING) && checkpoint.has(HEAD) { HEAD } else { EMBEDDING };
        let mut table = |name: &str| new.dense(&[(name.into(), config.vocab_size)], hidden);
        let weights = Self {
            embedding: table(first)?,
            head: (!is_tied).then(|| table(HEAD)).transpose()?,
            layers: (0..config.num_hidden_layers).map(|index| new.layer(config, index)).collect::<Result<_>>()?,
            norm: new.vector(&[("model.norm.weight".into(), hidden)])?,
        };
        checkpoint.check_all_used(&new.used)?;
        Ok(weights)
    }

    pub fn read(&mut self, reader: &Reader<'_>, progress: &ProgressBar) -> Result<()> {
        progress.set_length(self.layers.len() as u64 + 1);
        self.head.iter_mut().chain([&mut self.embedding]).try_for_each(|table| reader.dense(table))?;
        reader.dense(&mut self.norm)?;
        progress.inc(1);
        for Layer { attention_norm, qkv, qkv_bias, out, mlp_norm, gate_up, down } in &mut self.layers {
            qkv_bias.iter_mut().chain([attention_norm, mlp_norm]).try_for_each(|vector| reader.dense(vector))?;
            [qkv, out, gate_up, down].into_iter().try_for_each(|matrix| reader.matrix(matrix))?;
            progress.inc(1);
        }
        Ok(reader.stream.synchronize()?)
    }

    pub fn head(&self) -> &Buffer<bf16, 2> {
        &self.head.as_ref().unwrap_or(&self.embedding).values
    }

    /// The bytes of the matrices that each step reads.
    pub fn bytes_of_step(&self) -> usize {
        let bytes = |matrix: &Matrix| match matrix {
            Matrix::Dense(dense) => 2 * dense.values.len(),
            Matrix::Int4 { packed, scales, .. } => 4 * packed.len() + 2 * scales.len(),
        };
        let matrices = self.layers.iter().flat_map(|layer| [&layer.qkv, &layer.out, &layer.gate_up, &layer.down]);
        2 * self.head().len() + matrices.map(bytes).sum::<usize>()
    }
}
