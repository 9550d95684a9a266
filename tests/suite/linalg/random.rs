//! Graphs at odd and dynamic sizes agree with the host.

use super::graphs::{Graph, Tensor};
use crate::hardening::random::{Random, rounds};
use crate::random::check_seeds;
use crate::support;

fn size(random: &mut Random) -> usize {
    *random.pick(&[1, 2, 5, 7, 16, 19, 33, 70])
}

fn step(graph: &mut Graph, random: &mut Random, earlier: &[Tensor]) -> Tensor {
    let x = &earlier[earlier.len() - 1];
    let (rank, axis) = (x.shape.len(), random.below(x.shape.len()));
    match random.below(12) {
        0 if rank > 1 => graph.transpose(x, axis, (axis + 1) % rank),
        1 if rank > 1 => graph.reduce(x, axis, random.below(2) == 0),
        2 => {
            let total = graph.reduce(x, axis, random.below(2) == 0);
            let totals = graph.broadcast(&total, axis, x.shape[axis]);
            graph.binary(1, x, &totals)
        }
        3 => graph.softmax(x, axis),
        4 if x.shape[axis] > 1 => graph.slice(x, axis, 2),
        5 if !(3..=4).contains(&x.shape[axis]) => graph.pad(x, axis, random.below(2) as f64),
        6 if rank > 1 && x.shape[0].max(x.shape[1]) > 4 => graph.collapse(x),
        10 if x.shape[axis] > 4 => {
            let other = graph.input(random, &x.shape);
            let product = graph.binary(2, x, &other);
            graph.concat(&product, x, axis)
        }
        11 if rank == 3 => graph.banded(x, [-(random.below(9) as i64), random.below(3) as i64], 0.5),
        7 | 8 if rank > 1 => {
            let shape = [&x.shape[..rank - 2], &[x.shape[rank - 1], size(random)]].concat();
            let weights = graph.input(random, &shape);
            graph.matmul(x, &weights, [earlier.len() == 1, random.below(2) == 0])
        }
        _ => {
            let twin = earlier[..earlier.len() - 1].iter().find(|it| it.shape == x.shape).cloned();
            let other = twin.unwrap_or_else(|| graph.input(random, &x.shape));
            graph.binary(random.below(4), x, &other)
        }
    }
}

#[test]
fn random_graphs_agree_with_the_host() {
    check_seeds(rounds(16), |stream, seed, random| {
        let mut graph = Graph::new(seed % 2 == 1);
        let shape = [2 + random.below(2), size(random), size(random)];
        let first = random.below(2);
        let mut tensors = vec![graph.input(random, &shape[first..])];
        for _ in 0..2 + random.below(4) {
            tensors.push(step(&mut graph, random, &tensors));
        }
        let results = [tensors[tensors.len() - 1].clone(), random.pick(&tensors).clone()];
        graph.check(stream, &results[..1 + random.below(2)]).map(drop)
    });
}

#[test]
fn attention_and_padded_convolutions_are_one_kernel_and_long_sums_two() {
    let (stream, random) = (support::stream(), &mut Random::new(0));
    for is_dynamic in [false, true] {
        let mut graph = Graph::new(is_dynamic);
        let [q, k, v] = [[2, 19, 4], [2, 4, 70], [2, 70, 3]].map(|shape| graph.input(random, &shape));
        let scores = graph.matmul(&q, &k, [true; 2]);
        let weights = graph.softmax(&scores, 2);
        let out = graph.matmul(&weights, &v, [false; 2]);
        assert_eq!(graph.check(&stream, &[out]).unwrap().artifact().kernels().count(), 1);

        let [image, filter, tall] = [&[2, 9, 16][..], &[3, 16, 7], &[1100, 3]].map(|shape| graph.input(random, shape));
        let padded = graph.pad(&image, 1, 0.0);
        let features = graph.convolve(&padded, &filter, false);
        assert_eq!(graph.check(&stream, &[features]).unwrap().artifact().kernels().count(), 1);
        let sums = graph.reduce(&tall, 0, true);
        assert_eq!(graph.check(&stream, &[sums]).unwrap().artifact().kernels().count(), 2);
    }
}
