//! Structs as parameters, and as the elements of tensors.

use mosaic::prelude::*;

use super::load;

#[device(host = HostSpan)]
#[derive(Clone, Copy)]
struct Span(i16, f64);

#[device(host = HostParticle)]
#[derive(Clone, Copy)]
struct Particle {
    is_alive: bool,
    position: [f32; 3],
    mass: bf16,
    spans: [Span; 2],
    tag: i8,
}

#[device]
impl Particle {
    fn advance(&mut self, by: [f32; 3]) {
        if self.is_alive {
            for axis in 0..3 {
                self.position[axis] += by[axis];
            }
        }
    }
}

fn particle(seed: usize) -> HostParticle {
    let (number, spans) = (seed as f32, [1, 2].map(|step| HostSpan(-300 * step - seed as i16, 0.1 * seed as f64)));
    let (position, mass) = ([number, -2.0 * number, 0.5], bf16::from_f32(number + 1.0));
    HostParticle { is_alive: seed % 3 != 1, position, mass, spans, tag: 5 - seed as i8 }
}

#[test]
fn a_struct_is_a_parameter_and_an_element() {
    #[kernel]
    fn step(last: Particle, from: &StructTensor<Particle, 2>, to: &mut StructTensor<Particle>) {
        let i = thread::index();
        if i < from.len() {
            let mut own = from[(i / from.dim(1), i % from.dim(1))];
            own.advance(last.position);
            to[i] = own;
            if i % 2 == 0 {
                to[i].spans[1].0 += last.tag as i16;
                (&mut to[i]).advance([1.0; 3]);
            }
        } else {
            to[i] = last;
        }
    }
    let (stream, kernel) = load(step);
    let (mut all, last) = (Vec::from_iter((0..15).map(particle)), particle(20));
    let from = StructBuffer::upload(&stream, &all, [3, 5]).unwrap();
    let mut to = StructBuffer::zeros(&stream, [16]).unwrap();
    kernel.launch(&stream, Grid::new(1, 16), (last, &from, &mut to)).unwrap();
    assert_eq!((from.shape(), from.download(&stream).unwrap()), ([3, 5], all.clone()));
    for (i, own) in all.iter_mut().enumerate() {
        let is_even = i % 2 == 0;
        own.spans[1].0 += i16::from(is_even) * i16::from(last.tag);
        for axis in (0..3).filter(|_| own.is_alive) {
            own.position[axis] += last.position[axis] + f32::from(is_even);
        }
    }
    all.push(last);
    assert_eq!(to.download(&stream).unwrap(), all);
    assert!(step().mlir().unwrap().contains(r#"mosaic.name = "last.spans[1].0""#));

    kernel.launch(&stream, Grid::new(1, 17), (last, &from, &mut to)).unwrap();
    let error = to.download(&stream).unwrap_err().to_string();
    assert!(error.contains("index 16 is out of bounds for length 16") && error.contains("dsl/structs.rs"), "{error}");
    let error = StructBuffer::<Particle>::upload(&stream, &all, [3]).map(drop).unwrap_err();
    assert!(error.to_string().contains("16 host elements do not match the shape [3]"), "{error}");
}

#[test]
fn threads_can_work_on_different_fields_of_one_element() {
    #[kernel]
    fn halves(spans: &mut StructTensor<Span>) {
        if thread::index() == 0 {
            spans[1].0 = 7;
        } else {
            spans[1].1 *= 2.0;
        }
    }
    let (stream, kernel) = load(halves);
    let mut spans = StructBuffer::upload(&stream, &[HostSpan(1, 2.0), HostSpan(3, 4.0)], [2]).unwrap();
    kernel.launch(&stream, Grid::new(1, 2), (&mut spans,)).unwrap();
    assert_eq!(spans.download(&stream).unwrap(), [HostSpan(1, 2.0), HostSpan(7, 8.0)]);
}
