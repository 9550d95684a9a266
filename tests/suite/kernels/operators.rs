//! The registry, and what all operators share: schemas, plans and gradients.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use mosaic::DType;
use mosaic::operator::{Args, Meta, Operand, Operator, Schema, Source, Value};
use mosaic::runtime::ViewMut;
use mosaic_kernels::operators;

use super::{Rig, Tolerance};

#[test]
fn every_schema_is_sound() {
    for operator in operators() {
        operator.schema().check().unwrap();
        operator.gradient(operators()).unwrap();
        assert_eq!(operators().iter().filter(|other| other.name() == operator.name()).count(), 1);
    }
}

#[test]
fn a_gradient_that_is_called_by_name_matches_differences() {
    let rig = Rig::new();
    let gradient = Operator::find(operators(), "softmax").unwrap().gradient(operators()).unwrap().unwrap();
    assert_eq!(gradient.arguments[..2], [Source::Forward(2), Source::Cotangent(2)]);
    let (shape, n) = ([2, 2, 150], 150);
    let ((x, at), (d_y, weights)) = (rig.normal::<f32, 3>(shape, 1), rig.normal::<f32, 3>(shape, 2));
    let (mut y, mut d_x) = (rig.poisoned::<f32, 3>(shape), rig.poisoned::<f32, 3>(shape));
    rig.library.call(&rig.stream, "softmax", Args::new().input("x", &x).output("y", &mut y)).unwrap();
    let args = Args::new().input("y", &y).input("d_y", &d_y).output("d_x", &mut d_x);
    rig.library.call(&rig.stream, gradient.backward.name(), args).unwrap();

    let loss = |index: usize, step: f64| {
        let terms =
            (index / n * n..).take(n).map(|i| ((at[i] + if i == index { step } else { 0.0 }).exp(), weights[i]));
        terms.clone().map(|(term, weight)| term * weight).sum::<f64>() / terms.map(|(term, _)| term).sum::<f64>()
    };
    let expected: Vec<_> = (0..at.len()).map(|index| (loss(index, 1e-5) - loss(index, -1e-5)) / 2e-5).collect();
    Tolerance::rounding_to::<f32>(1e-7).check("d_x", &rig.download(&d_x), &expected);
}

/// `y = x`, by way of aligned copies. It counts its plans.
fn identity(count: Arc<AtomicUsize>) -> Operator {
    let schema = Schema::new("identity", "").input("x", "f32[..., n]").result("y", "f32[..., n]");
    Operator::new(schema, move |plan| {
        count.fetch_add(1, Relaxed);
        let x = plan.aligned(plan.input::<f32, 2>("x")?)?;
        plan.copy(&mut plan.aligned_mut(plan.output::<f32, 2>("y")?, false)?, &x)
    })
}

#[test]
fn a_plan_serves_other_addresses_and_copies_odd_views() {
    let (rig, count) = (Rig::new(), Arc::<AtomicUsize>::default());
    let inner = identity(count.clone());
    let outer = Operator::new(inner.schema().clone(), move |plan| {
        let mut between = plan.scratch::<f32, 3>([3, 2, 5])?;
        plan.fill(&mut between, 9.0)?;
        plan.run(&inner, Args::new().set("x", plan.value("x")?).output("y", &mut between))?;
        plan.run(&inner, Args::new().input("x", &between).set("y", plan.value("y")?))
    });
    for seed in 0..3 {
        let ((x, values), mut y) = (rig.normal::<f32, 3>([2, 3, 5], seed), rig.poisoned::<f32, 3>([2, 3, 5]));
        let (from, to) = (x.view().permute([1, 0, 2]).unwrap(), y.view_mut().permute([1, 0, 2]).unwrap());
        rig.library.runner().call(&rig.stream, &outer, Args::new().set("x", from).set("y", to)).unwrap();
        assert_eq!((rig.download(&y), count.load(Relaxed)), (values, 2));
    }
}

#[test]
fn foreign_views_may_interleave_but_not_overlap() {
    let (rig, operator) = (Rig::new(), identity(Arc::default()));
    let (buffer, values) = rig.normal::<f32, 2>([2, 8], 0);
    let call = |column: u64| {
        // SAFETY: both lie in the buffer, which outlives the work.
        let [x, y] =
            [0, column].map(|at| unsafe { ViewMut::<f32, 2>::from_raw_mut(buffer.address() + 4 * at, [2, 4], [8, 1]) });
        rig.library.runner().call(&rig.stream, &operator, Args::new().set("x", x.unwrap()).set("y", y.unwrap()))
    };
    assert!(call(3).unwrap_err().to_string().starts_with("identity: `y` is written, and overlaps `x`"));
    call(4).unwrap();
    assert_eq!(rig.download(&buffer), [&values[..4], &values[..4], &values[8..12], &values[8..12]].concat());
}

#[test]
fn a_schema_gives_shapes_and_names_what_does_not_fit() {
    let schema = Schema::new("f", "")
        .types("T", "bf16|f32")
        .input("a", "T[#..., m, k]")
        .input("b", "T[#..., k, #n]")
        .int("group", 2)
        .result("c", "T[..., m, k/group + n]")
        .like("a")
        .saved("sum", "f32[]")
        .when("group");
    let call = |a: &[i64], strides: &[i64], (dtype, b): (DType, &[i64]), group| {
        let a = Meta { dtype: DType::BF16, shape: a.to_vec(), strides: strides.to_vec() };
        let b = Meta { dtype, shape: b.to_vec(), strides: Vec::new() };
        schema.results(&[Value::Tensor(a), Value::Tensor(b), Value::Int(group), Value::None, Value::None])
    };
    let results = call(&[5, 1, 3, 8], &[8, 40, 40, 1], (DType::BF16, &[7, 8, 2]), 4).unwrap();
    let (c, sum) = (results[3].as_ref().unwrap(), results[4].as_ref().unwrap());
    assert_eq!((c.dtype, &c.shape[..], &c.strides[..]), (DType::BF16, &[5, 7, 3, 4][..], &[4, 20, 140, 1][..]));
    assert!(c.is_returned && !sum.is_returned && sum.shape.is_empty());
    let refusal = |b, group| call(&[2, 3, 8], &[], b, group).unwrap_err().to_string();
    assert_eq!(refusal((DType::F32, &[8, 2]), 2), "f: `b` holds f32, and must hold bf16 like `a`");
    assert!(refusal((DType::BF16, &[9, 2]), 2).ends_with("where k is 8 as in `a`"));
    assert!(refusal((DType::BF16, &[3, 8, 2]), 2).starts_with("f: `b` has the shape [3, 8, 2]"));
    assert!(refusal((DType::BF16, &[8, 2]), 3).starts_with("f: `group` must make (k / group) a whole number"));
    let mistake = Schema::new("g", "").input("x", "U[n]").check().unwrap_err();
    assert!(mistake.to_string().starts_with("the schema of `g` has a mistake: `U` is no type variable"));
}

#[test]
fn a_plan_cannot_launch_on_memory_that_is_not_the_calls() {
    let rig = Rig::new();
    let (x, mut y) = (rig.poisoned::<f32, 1>([4]), rig.poisoned::<f32, 1>([4]));
    let outside = Arc::new(rig.poisoned::<f32, 1>([4]));
    for is_real in [true, false] {
        let outside = outside.clone();
        let operator = Operator::new(identity(Arc::default()).schema().clone(), move |plan| {
            let described = Operand::described(DType::F32, &[4], &[1], 0).view()?;
            plan.copy(&mut plan.output::<f32, 1>("y")?, &if is_real { outside.view() } else { described })
        });
        let called = rig.library.runner().call(&rig.stream, &operator, Args::new().input("x", &x).output("y", &mut y));
        assert!(called.unwrap_err().to_string().contains("only numbers, its own tensors and its scratch memory"));
    }
}
