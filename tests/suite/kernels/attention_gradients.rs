//! Attention with its options, forward and backward. The Python tests have more of their combinations. These also run for each
//! architecture, and fail on a spill.

use mosaic::prelude::*;
use mosaic_kernels::{Args, Real, Term};

use super::{Rig, Tolerance};

#[derive(Clone, Copy, Debug)]
struct Case {
    heads: [usize; 2],
    /// Where each packed sequence's queries start, and its keys. With one sequence, the batch is not ragged.
    starts: [&'static [i32]; 2],
    head_dims: [usize; 2],
    is_causal: bool,
    window: Option<usize>,
    softcap: Option<f64>,
    has_closures: bool,
}

const PLAIN: Case = Case {
    heads: [2, 1],
    starts: [&[0, 150], &[0, 270]],
    head_dims: [64, 64],
    is_causal: false,
    window: None,
    softcap: None,
    has_closures: false,
};
const PACKED: [&[i32]; 2] = [&[0, 70, 70, 200, 203], &[0, 140, 145, 275, 276]];

impl Case {
    fn options<'a>(self, starts: &'a [Buffer<i32, 1>; 2]) -> Args<'a> {
        let args = Args::new().set("causal", self.is_causal).set("window", self.window).set("softcap", self.softcap);
        let [queries, keys] = starts.each_ref().map(|starts| (starts.len() > 2).then(|| starts.view()));
        let score_mod =
            Term::score_mod(|score, [_, head, query, key]| &score * score.sin() + (key - query) / (head + 90));
        let mask_mod = Term::mask_mod(|[_, _, query, key]| key.div_floor(128).ne(1) & (query + key % 3).gt(0));
        let [score_mod, mask_mod] = [score_mod, mask_mod].map(|text| self.has_closures.then_some(text));
        args.set("query_starts", queries).set("key_starts", keys).set("score_mod", score_mod).set("mask_mod", mask_mod)
    }

    /// The score of a scaled product and its derivative, if it counts. `lead` is how many more keys there are than queries.
    fn score(self, product: f64, [head, query, key, lead]: [i64; 4]) -> Option<(f64, f64)> {
        let behind = query + lead - key;
        let is_near = self.window.is_none_or(|window| behind.unsigned_abs() < window as u64);
        let is_shown = !self.has_closures || key / 128 != 1 && query + key % 3 > 0;
        let (score, slope) =
            self.softcap.map_or((product, 1.0), |cap| (cap * (product / cap).tanh(), (product / cap).cosh().powi(-2)));
        let changed = score * score.sin() + (key - query) as f64 / (head + 90) as f64;
        let both =
            if self.has_closures { (changed, slope * (score.sin() + score * score.cos())) } else { (score, slope) };
        (is_near && is_shown && (behind >= 0 || !self.is_causal)).then_some(both)
    }

    /// The result, and the gradients of the queries, the keys and the values.
    fn reference(self, [q, k, v, d_out]: [&[f64]; 4]) -> [Vec<f64>; 4] {
        let ([d, e], [queries, keys]) = (self.head_dims, self.starts.map(|starts| starts[starts.len() - 1] as usize));
        let [mut out, mut d_q, mut d_k, mut d_v] = [d_out, q, k, v].map(|like| vec![0.0; like.len()]);
        let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
        let add = |to: &mut [f64], factor: f64, from: &[f64]| {
            to.iter_mut().zip(from).for_each(|(to, from)| *to += factor * from)
        };
        let scale = (d as f64).sqrt().recip();
        for (head, (own, theirs)) in (0..self.heads[0]).flat_map(|head| {
            self.starts[0].windows(2).zip(self.starts[1].windows(2)).map(move |sequence| (head, sequence))
        }) {
            let lead = i64::from(theirs[1] - theirs[0] - (own[1] - own[0]));
            for query in own[0]..own[1] {
                let row = head * queries + query as usize;
                let (asking, d_result) = (&q[row * d..][..d], &d_out[row * e..][..e]);
                let seen = Vec::from_iter((theirs[0]..theirs[1]).filter_map(|key| {
                    let at = head / (self.heads[0] / self.heads[1]) * keys + key as usize;
                    let place = [head as i64, (query - own[0]).into(), (key - theirs[0]).into(), lead];
                    self.score(scale * dot(asking, &k[at * d..][..d]), place)
                        .map(|(score, slope)| (at, score.exp(), slope))
                }));
                let total: f64 = seen.iter().map(|it| it.1).sum();
                seen.iter()
                    .for_each(|&(at, weight, _)| add(&mut out[row * e..][..e], weight / total, &v[at * e..][..e]));
                let delta = dot(&out[row * e..][..e], d_result);
                for (at, weight, slope) in seen {
                    let d_product = weight / total * (dot(d_result, &v[at * e..][..e]) - delta) * slope * scale;
                    add(&mut d_q[row * d..][..d], d_product, &k[at * d..][..d]);
                    add(&mut d_k[at * d..][..d], d_product, asking);
                    add(&mut d_v[at * e..][..e], weight / total, d_result);
                }
            }
        }
        [out, d_q, d_k, d_v]
    }

    fn check<T: Real>(self, rig: &Rig) {
        let ([d, e], [heads, key_heads]) = (self.head_dims, self.heads);
        let [queries, keys] = self.starts.map(|starts| starts[starts.len() - 1] as usize);
        let shapes = [[1, heads, queries, d], [1, key_heads, keys, d], [1, key_heads, keys, e], [1, heads, queries, e]];
        let [q, k, v, d_out] = [0, 1, 2, 3].map(|which| rig.normal::<T, 4>(shapes[which], which as u64 + 1));
        let [mut d_q, mut d_k, mut d_v, mut out] = shapes.map(|shape| rig.poisoned::<T, 4>(shape));
        let mut normalizers = rig.poisoned::<f32, 4>([1, heads, 2, queries]);
        let (starts, library) =
            (self.starts.map(|starts| rig.stream.upload(starts).unwrap()), rig.library.limited_to(3));
        let inputs = || self.options(&starts).input("q", &q.0).input("k", &k.0).input("v", &v.0);
        library
            .call(&rig.stream, "attention", inputs().output("output", &mut out).output("normalizers", &mut normalizers))
            .unwrap();
        let saved = inputs().input("output", &out).input("normalizers", &normalizers).input("d_output", &d_out.0);
        let gradients = saved.output("d_q", &mut d_q).output("d_k", &mut d_k).output("d_v", &mut d_v);
        library.call(&rig.stream, "attention_backward", gradients).unwrap();

        let expected = self.reference([&q.1, &k.1, &v.1, &d_out.1]);
        for ((name, got), expected) in [("output", out), ("d_q", d_q), ("d_k", d_k), ("d_v", d_v)].iter().zip(expected)
        {
            let largest = expected.iter().fold(0.0, |largest, value| value.abs().max(largest));
            let tolerance = Tolerance::rounding_to::<T>(4.0 * largest * Tolerance::rounding_to::<T>(0.0).relative);
            tolerance.check(format_args!("{name} of {self:?}"), &rig.download(got), &expected);
        }
    }
}

#[test]
fn the_fused_gradient_is_right() {
    let rig = Rig::new();
    PLAIN.check::<f16>(&rig);
    Case { head_dims: [128, 128], is_causal: true, ..PLAIN }.check::<bf16>(&rig);
}

#[test]
fn windows_caps_and_packed_sequences_are_right() {
    let rig = Rig::new();
    Case { window: Some(40), softcap: Some(2.0), head_dims: [80, 20], ..PLAIN }.check::<f16>(&rig);
    // At this width, any option costs the gradient a register or two outside its main loop.
    rig.forgive_spills();
    Case { starts: PACKED, is_causal: true, ..PLAIN }.check::<f16>(&rig);
}

#[test]
fn closures_change_and_mask_scores() {
    let rig = Rig::new();
    Case { has_closures: true, softcap: Some(3.0), ..PLAIN }.check::<f16>(&rig);
    rig.forgive_spills();
}

#[test]
fn wide_heads_and_f32_are_right() {
    let (rig, case) = (Rig::new(), Case { heads: [1, 1], starts: [&[0, 70], &[0, 90]], is_causal: true, ..PLAIN });
    Case { head_dims: [256, 192], ..case }.check::<f16>(&rig);
    Case { head_dims: [24, 40], ..case }.check::<f32>(&rig);
}

#[test]
fn the_kernels_for_other_gpus_are_right() {
    let case = Case { starts: PACKED, heads: [1, 1], window: Some(100), is_causal: true, ..PLAIN };
    case.check::<f16>(&Rig::portable());
    Rig::for_blackwell(|rig| case.check::<f16>(rig));
}

#[test]
#[ignore = "needs a GPU"]
fn long_sequences_have_right_gradients() {
    let case = Case { heads: [4, 2], starts: [&[0, 700, 1500], &[0, 900, 1700]], is_causal: true, ..PLAIN };
    case.check::<bf16>(&Rig::new());
    Case { starts: [&[0, 600], &[0, 1100]], head_dims: [128, 128], is_causal: false, ..case }.check::<f16>(&Rig::new());
}
