//! Matrix products. Planning for few multiprocessors gives a small matrix the configuration of a large one.

use mosaic::dsl::DynType;
use mosaic::dsl::mma::Multiplies;
use mosaic::operator::{Operand, Operator, Wanted};
use mosaic::prelude::*;
use mosaic::profile::{Activity, Profiler, Work};
use mosaic::runtime::Arg;
use mosaic::runtime::{AsView, AsViewMut, View};
use mosaic::{Cache, DType};
use mosaic_kernels::{Args, GemmElement, Library, Real};

use super::{Rig, Tolerance, normal, rounded};

/// `[batch, M, N, K]`.
type Sizes = [usize; 4];

/// Row-major matrices. A lone one is repeated.
fn product([batch, m, n, k]: Sizes, a: &[f64], b: &[f64]) -> Vec<f64> {
    let mut c = vec![0.0; batch * m * n];
    for (row, sums) in c.chunks_mut(n.max(1)).enumerate() {
        for at in 0..k {
            let (left, right) = (a[(row * k + at) % a.len()], &b[(row / m * k + at) * n % b.len()..]);
            sums.iter_mut().zip(right).for_each(|(sum, right)| *sum += left * right);
        }
    }
    c
}

/// For standard normal operands, whose sums in `f32` drift with the length of K.
fn tolerance<O: Real>(k: usize) -> Tolerance {
    Tolerance::rounding_to::<O>(2e-6 * k as f64)
}

/// How a matrix lies in its buffer.
#[derive(Clone, Copy, Debug)]
enum Form {
    Rows,
    Columns,
    /// Its lines start one element after a multiple of 16 bytes.
    ShiftedRows,
    ShiftedColumns,
    /// Its rows run backwards, and skip every other element.
    Scattered,
}

/// Matrices in a buffer that has NaNs all round them.
struct Padded<T: Storable> {
    buffer: Buffer<T, 3>,
    shape: [usize; 3],
    form: Form,
}

impl<T: Storable> Padded<T> {
    fn new(rig: &Rig, shape: [usize; 3], form: Form, nan: T, values: Option<&[T]>) -> Self {
        let [batch, lines, length] = match form {
            Form::Columns | Form::ShiftedColumns => [shape[0], shape[2], shape[1]],
            Form::Scattered => [shape[0], shape[1], 2 * shape[2]],
            _ => shape,
        };
        let whole = [batch, lines + 1, (length + 1).next_multiple_of(16)];
        let buffer = rig.stream.upload(&vec![nan; whole.iter().product()]).unwrap().reshape(whole).unwrap();
        let mut this = Self { buffer, shape, form };
        if let Some(values) = values {
            let dense = rig.stream.upload(values).unwrap().reshape(shape).unwrap();
            rig.stream.copy(&mut cut(this.buffer.as_view_mut(), shape, form), &dense).unwrap();
        }
        this
    }

    fn view(&self) -> View<'_, T, 3> {
        cut(self.buffer.as_view(), self.shape, self.form)
    }
}

fn cut<T: Storable, A>(whole: View<'_, T, 3, A>, [_, rows, columns]: [usize; 3], form: Form) -> View<'_, T, 3, A> {
    let whole = match form {
        Form::Rows => Ok(whole),
        Form::Columns => whole.permute([0, 2, 1]),
        Form::ShiftedRows => whole.slice(2, 1..),
        Form::ShiftedColumns => whole.slice(2, 1..).unwrap().permute([0, 2, 1]),
        Form::Scattered => whole.reverse(1).unwrap().step_by(2, 2),
    };
    whole.unwrap().slice(1, ..rows).unwrap().slice(2, ..columns).unwrap()
}

fn halves<T: Real>(rig: &Rig, shape: [usize; 3], form: Form, seed: u64) -> (Padded<T>, Vec<f64>) {
    let values = rounded::<T>(&normal(shape.iter().product(), seed));
    let narrow = |value: f64| mosaic::__private::Cast::<T>::cast(value);
    let elements: Vec<T> = values.iter().copied().map(narrow).collect();
    (Padded::new(rig, shape, form, narrow(f64::NAN), Some(&elements)), values)
}

fn check<T: Real, O: Real>(rig: &Rig, multiprocessors: usize, sizes: Sizes, forms: [Form; 3]) {
    let ([batch, m, n, k], what) = (sizes, format!("{sizes:?} as {forms:?} on {multiprocessors}"));
    let ((a, left), (b, right)) =
        (halves::<T>(rig, [batch, m, k], forms[0], 1), halves::<T>(rig, [batch, k, n], forms[1], 2));
    let mut c = Padded::<O>::new(rig, [batch, m, n], forms[2], mosaic::__private::Cast::cast(f64::NAN), None);
    let mut out = cut(c.buffer.as_view_mut(), c.shape, c.form);
    rig.library.limited_to(multiprocessors).gemm(&rig.stream, &a.view(), &b.view(), &mut out).expect(&what);
    tolerance::<O>(k).check(&what, &rig.download(&c.view()), &product(sizes, &left, &right));
    let written = rig.download(&c.buffer).into_iter().filter(|value| !value.is_nan()).count();
    assert_eq!(written, batch * m * n, "{what} wrote outside its result");
}

const ROWS: [Form; 3] = [Form::Rows; 3];

#[test]
fn each_tile_and_schedule_is_right() {
    let rig = Rig::new();
    for (multiprocessors, sizes) in [
        (2, [1, 250, 504, 1544]), // 128x256, overlapped, in a cluster
        (1, [1, 120, 504, 72]),   // 128x256, too short to overlap
        (2, [1, 120, 760, 1544]), // 128x192, overlapped
        (2, [1, 64, 248, 3000]),  // 64x128, sharing A
        (4, [1, 250, 248, 136]),  // 128x128, one round
        (3, [3, 60, 248, 200]),   // 64x128, batched
        (3, [1, 384, 56, 72]),    // 128x64
        (132, [1, 70, 72, 40]),   // swapped, 64x16
        (12, [2, 30, 72, 3000]),  // split K
        (2, [1, 280, 248, 1544]), // swapped, 128x144, overlapped
        (2, [1, 200, 256, 72]),   // swapped, 128x200
    ] {
        check::<bf16, bf16>(&rig, multiprocessors, sizes, ROWS);
    }
    check::<f16, f32>(&rig, 1, [1, 130, 252, 200], ROWS);
    check::<f16, f32>(&rig, 1, [1, 128, 252, 512], ROWS);
    check::<f16, f16>(&rig, 1, [1, 128, 253, 512], ROWS);
}

/// That of a linear layer, whose weights are outputs by inputs.
const LINEAR: [Form; 3] = [Form::Rows, Form::Columns, Form::Rows];

#[test]
fn a_linear_layers_kernels_are_right_at_each_of_their_widths() {
    let rig = Rig::new();
    for (multiprocessors, sizes) in [
        (8, [1, 1, 64, 4104]),
        (6, [1, 30, 120, 2500]),
        (1, [1, 41, 56, 72]),
        (2, [2, 60, 64, 200]),
        (5, [1, 70, 64, 2500]),
        (2, [1, 90, 128, 136]),
        (3, [1, 100, 128, 2500]),
        (1, [1, 120, 120, 136]),
        (1, [1, 20, 376, 328]),
        (1, [2, 45, 256, 328]),
        (2, [1, 280, 248, 1544]),
        (2, [1, 340, 256, 1544]),
        (2, [1, 410, 256, 1544]),
        (2, [1, 470, 256, 1544]),
        (1, [1, 128, 376, 328]),
        (1, [1, 128, 504, 328]),
    ] {
        check::<bf16, bf16>(&rig, multiprocessors, sizes, LINEAR);
    }
    check::<f16, f32>(&rig, 1, [2, 75, 256, 72], LINEAR);
    check::<f16, f32>(&rig, 4, [1, 20, 61, 3000], LINEAR);
}

/// The rig also fails if one of them spills.
#[test]
fn one_call_warms_up_the_eight_kernels_that_serve_a_models_layers() {
    let (rig, cache) = (Rig::new(), std::sync::Arc::new(Cache::new(1 << 30, None)));
    let library = Library::new(&rig.library.engine().clone().cache(cache.clone()));
    let linear = Operator::find(mosaic_kernels::operators(), "linear").unwrap();
    let plan = |library: &Library, m: usize, [n, k]: [usize; 2]| {
        let matrix = |rows: usize| Operand::described(DType::BF16, &[rows, k], &[k as isize, 1], 0);
        let mut values = Vec::from_iter(linear.schema().parameters().iter().map(|parameter| parameter.default()));
        (values[0], values[1]) = (matrix(m).into(), matrix(n).into());
        library.runner().prepare(linear, &values, Wanted::Returned(0)).unwrap();
    };
    plan(&library.warming_up(), 1, [4096, 4096]);
    assert_eq!(cache.stats().compiles, 8);
    for [width, hidden, heads] in [[896, 4864, 1152], [4096, 14336, 6144], [8192, 28672, 10240]] {
        for layer in [[heads, width], [width, width], [hidden, width], [width, hidden], [128_256, width]] {
            (1..300).step_by(3).chain((300..20_000).step_by(211)).for_each(|m| plan(&library, m, layer));
        }
    }
    assert_eq!(cache.stats().compiles, 8);
}

#[test]
fn f32_products_keep_all_bits() {
    let rig = Rig::new();
    check::<f32, f32>(&rig, 1, [1, 130, 120, 70], ROWS);
    check::<f32, f32>(&rig, 132, [2, 9, 33, 700], [Form::Columns, Form::Columns, Form::ShiftedRows]);
}

#[test]
fn tf32_products_keep_ten_bits_of_each_operand() {
    for (rig, multiprocessors, sizes @ [_, m, n, k]) in
        [(Rig::new(), 1, [1, 128, 248, 200]), (Rig::new(), 4, [1, 20, 64, 1500]), (Rig::portable(), 1, [1, 70, 60, 50])]
    {
        let ((a, left), (b, right)) = (rig.normal::<f32, 2>([m, k], 1), rig.normal::<f32, 2>([k, n], 2));
        let mut c = rig.poisoned::<f32, 2>([m, n]);
        let args = Args::new().input("a", &a).input("b", &b).set("tf32", true).output("c", &mut c);
        rig.library.limited_to(multiprocessors).call(&rig.stream, "gemm", args).unwrap();
        let (got, exact) = (rig.download(&c), product(sizes, &left, &right));
        Tolerance::rounding_to::<f32>(5e-3 * (k as f64).sqrt()).check(format!("{sizes:?}"), &got, &exact);
        assert!(got.iter().zip(exact).any(|(got, exact)| (got - exact).abs() > 2e-3), "{sizes:?} was not rounded");
    }
}

#[test]
fn i8_products_are_exact_beyond_what_f32_holds() {
    for (rig, multiprocessors, sizes @ [_, m, n, k]) in [
        (Rig::new(), 1, [1, 128, 184, 300]),
        (Rig::new(), 8, [1, 20, 64, 2100]),
        (Rig::portable(), 1, [1, 9, 61, 2100]),
        (Rig::precompiled(), 132, [1, 9, 61, 100]),
    ] {
        // Most products are near 127², and the first row's are negative.
        let near = |count: usize, seed| normal(count, seed).into_iter().map(|it| 127.0 - (4.0 * it).abs().floor());
        let left = Vec::from_iter(near(m * k, 1).enumerate().map(|(at, it)| if at < k { -it - 1.0 } else { it }));
        let right = Vec::from_iter(near(k * n, 2));
        let (a, b) = (rig.upload::<i8, 2>([m, k], &left), rig.upload::<i8, 2>([k, n], &right));
        let (library, exact) = (rig.library.limited_to(multiprocessors), product(sizes, &left, &right));
        let mut c = rig.stream.zeros::<i32, 2>([m, n]).unwrap();
        library.gemm_i8(&rig.stream, &a, &b, &mut c).unwrap();
        assert!(rig.download(&c) == exact, "{sizes:?}");
        let (scale, mut c) = (rig.upload::<f32, 1>([1], &[1.0 / 64.0]), rig.poisoned::<bf16, 2>([m, n]));
        library.gemm_scaled(&rig.stream, (&a, &scale), (&b, &scale), &mut c).unwrap();
        let scaled = Vec::from_iter(exact.iter().map(|sum| sum / 4096.0));
        Tolerance::rounding_to::<bf16>(0.0).check(format!("{sizes:?}"), &rig.download(&c), &scaled);
    }
}

#[test]
fn each_operand_may_have_any_strides() {
    use Form::*;
    let rig = Rig::new();
    for forms in [
        [Rows, Columns, Rows],
        [Columns, Rows, Columns],
        [Columns, Columns, ShiftedRows],
        [ShiftedRows, ShiftedColumns, Scattered],
        [Scattered, ShiftedRows, Rows],
    ] {
        check::<f16, f16>(&rig, 2, [2, 101, 115, 77], forms);
    }
    check::<bf16, bf16>(&rig, 8, [1, 33, 35, 2100], [ShiftedColumns, Scattered, ShiftedColumns]);
}

#[test]
fn sizes_of_zero_and_one_work() {
    let rig = Rig::new();
    for sizes in [[0, 8, 8, 8], [1, 0, 8, 8], [1, 8, 0, 8], [2, 9, 8, 0], [1, 1, 1, 1], [1, 1, 72, 9], [1, 9, 1, 72]] {
        check::<bf16, bf16>(&rig, 132, sizes, ROWS);
    }
}

#[test]
fn the_kernels_for_older_gpus_are_right() {
    let rig = Rig::portable();
    check::<bf16, bf16>(&rig, 1, [1, 130, 120, 72], ROWS);
    check::<f16, f32>(&rig, 8, [1, 33, 35, 1100], [Form::Columns, Form::ShiftedRows, Form::Rows]);
}

#[test]
fn the_kernels_for_blackwell_are_right() {
    for (multiprocessors, sizes) in
        [(2, [1, 500, 504, 520]), (3, [3, 60, 248, 200]), (12, [2, 30, 72, 3000]), (1, [1, 120, 256, 72])]
    {
        Rig::for_blackwell(|rig| check::<bf16, bf16>(rig, multiprocessors, sizes, ROWS));
    }
    let forms = [Form::Columns, Form::Columns, Form::ShiftedRows];
    Rig::for_blackwell(|rig| check::<f16, f32>(rig, 1, [1, 250, 252, 200], forms));
    let forms = [Form::Rows, Form::Columns];
    Rig::for_blackwell(|rig| check_scaled(rig, 1, [1, 250, 200, 700], forms, f8e5m2::from_f32, f8e5m2::to_f32));
}

#[test]
fn one_operand_serves_a_batch_and_infinities_spread_only_along_their_line() {
    let (rig, sizes) = (Rig::new(), [3, 20, 24, 40]);
    let (mut left, (b, right)) = (rounded::<bf16>(&normal(3 * 20 * 40, 1)), rig.normal::<bf16, 2>([40, 24], 2));
    (left[45], left[900], left[901], left[1700]) = (f64::INFINITY, f64::INFINITY, f64::NEG_INFINITY, f64::NAN);
    let (a, mut c) = (rig.upload::<bf16, 3>([3, 20, 40], &left), rig.poisoned::<bf16, 3>([3, 20, 24]));
    rig.library.gemm(&rig.stream, &a, &b, &mut c).unwrap();
    tolerance::<bf16>(40).check("a lone matrix", &rig.download(&c), &product(sizes, &left, &right));
    let (repeated, mut c) =
        (b.as_view().with_rank::<3>().unwrap().broadcast(0, 3).unwrap(), rig.poisoned::<bf16, 3>([3, 20, 24]));
    rig.library.gemm(&rig.stream, &a, &repeated, &mut c).unwrap();
    tolerance::<bf16>(40).check("a stride of zero", &rig.download(&c), &product(sizes, &left, &right));
}

fn check_scaled<A: GemmElement + Multiplies<f8e4m3, Sum = f32>>(
    rig: &Rig,
    multiprocessors: usize,
    sizes: Sizes,
    forms: [Form; 2],
    narrow: fn(f32) -> A,
    widen: fn(A) -> f32,
) where
    f8e4m3: Multiplies<A, Sum = f32>,
{
    let [_, m, n, k] = sizes;
    let left: Vec<A> = normal(m * k, 1).into_iter().map(|value| narrow(value as f32)).collect();
    let right: Vec<f8e4m3> = normal(k * n, 2).into_iter().map(|value| f8e4m3::from_f32(value as f32)).collect();
    let a = Padded::new(rig, [1, m, k], forms[0], narrow(f32::NAN), Some(&left));
    let b = Padded::new(rig, [1, k, n], forms[1], f8e4m3::from_f32(f32::NAN), Some(&right));
    let ((a_scales, by_row), b_scale) = (rig.normal::<f32, 1>([m], 3), rig.upload::<f32, 1>([1], &[0.25]));
    let (library, mut c) = (rig.library.limited_to(multiprocessors), rig.poisoned::<bf16, 2>([m, n]));
    library.gemm_scaled(&rig.stream, (&a.view(), &a_scales), (&b.view(), &b_scale), &mut c).unwrap();
    let left: Vec<f64> = left.into_iter().map(|value| widen(value).into()).collect();
    let right: Vec<f64> = right.into_iter().map(|value| value.to_f32().into()).collect();
    let sums = product(sizes, &left, &right).into_iter().enumerate();
    let expected: Vec<f64> = sums.map(|(at, sum)| sum * by_row[at / n] * 0.25).collect();
    // The tensor cores keep about 14 bits of a sum, and take 512 products at a time.
    Tolerance::rounding_to::<bf16>(2e-3 * (k as f64).sqrt()).check(format!("{sizes:?}"), &rig.download(&c), &expected);
}

#[test]
fn scaled_8_bit_products_are_right() {
    let rig = Rig::new();
    check_scaled(&rig, 1, [1, 130, 120, 400], [Form::Rows, Form::Columns], f8e4m3::from_f32, f8e4m3::to_f32);
    check_scaled(&rig, 1, [1, 128, 184, 1024], [Form::Rows, Form::Columns], f8e4m3::from_f32, f8e4m3::to_f32);
    check_scaled(&rig, 132, [1, 50, 61, 99], [Form::Columns, Form::Rows], f8e5m2::from_f32, f8e5m2::to_f32);
}

#[test]
fn an_epilogue_adds_a_bias_an_activation_and_a_residual() {
    let rig = Rig::new();
    for (multiprocessors, sizes @ [_, m, n, k]) in
        [(1, [1, 130, 248, 328]), (5, [1, 256, 381, 512]), (132, [1, 33, 45, 16]), (8, [1, 9, 40, 2048])]
    {
        let layer = rig.library.limited_to(multiprocessors).fuse::<(&Tensor<bf16, 1>, &Tensor<bf16, 2>, f32)>(
            |sums, at, (bias, residual, alpha)| {
                let activated = (sums * *alpha + at.per_column(sums, bias)).max(0.0);
                activated + residual.load_tile(sums.shape(), (at.row, at.column)).cast::<f32>()
            },
        );
        let ((a, left), (b, right)) = (rig.normal::<bf16, 2>([m, k], 1), rig.normal::<bf16, 2>([k, n], 2));
        let ((bias, biases), (residual, residuals)) = (rig.normal::<bf16, 1>([n], 3), rig.normal::<bf16, 2>([m, n], 4));
        let mut c = rig.poisoned::<bf16, 2>([m, n]);
        layer.gemm(&rig.stream, &a, &b, &mut c, (&bias, &residual, 0.5f32)).unwrap();
        let sums = product(sizes, &left, &right).into_iter().enumerate();
        let expected: Vec<f64> = sums.map(|(at, sum)| (0.5 * sum + biases[at % n]).max(0.0) + residuals[at]).collect();
        tolerance::<bf16>(k).check(format!("{sizes:?}"), &rig.download(&c), &expected);
    }
}

#[test]
fn an_epilogue_takes_operands_whose_types_are_values() {
    let rig = Rig::new();
    for (multiprocessors, sizes @ [batch, m, n, k]) in
        [(1, [2, 130, 72, 72]), (132, [3, 9, 145, 16]), (8, [2, 9, 40, 2048])]
    {
        let ((a, left), (b, right)) =
            (rig.normal::<bf16, 3>([batch, m, k], 1), rig.normal::<bf16, 3>([batch, k, n], 2));
        let ((one, ones), (row, rows)) = (rig.normal::<f32, 0>([], 3), rig.normal::<f16, 1>([n], 4));
        let ((matrix, matrices), (all, alls)) =
            (rig.normal::<bf16, 2>([m, n], 5), rig.normal::<f32, 3>([batch, m, n], 6));
        let views = (one.view(), row.view(), matrix.view(), all.view());
        let terms = [views.0.raw(), views.1.raw(), views.2.raw(), views.3.raw()];
        let mut types = vec![DynType::Scalar(DType::I32)];
        types.extend(terms.iter().map(|view| DynType::Tensor(view.dtype(), view.shape().len())));
        let layer = rig.library.limited_to(multiprocessors).fuse_dyn(&types, |sums, at, params| {
            let scaled = sums * params.scalar(0).cast(DType::F32).to_val::<f32>();
            (1..5).fold(scaled, |total, term| total + at.load(sums, params.tensor(term)))
        });
        let args = Vec::from_iter([Arg::scalar(-2i32)].into_iter().chain(terms.map(Arg::from)));
        let mut c = rig.poisoned::<bf16, 3>([batch, m, n]);
        let error =
            layer.gemm(&rig.stream, &a, &b, &mut c, &[args[0], args[1], args[3], args[2], args[4]][..]).unwrap_err();
        assert!(error.to_string().contains("(`extras[2]`): expected f16[?], and got bf16"), "{error}");
        layer.gemm(&rig.stream, &a, &b, &mut c, &args[..]).unwrap();
        let added = |at: usize| ones[0] + rows[at % n] + matrices[at % (m * n)] + alls[at];
        let sums = product(sizes, &left, &right).into_iter().enumerate();
        let expected: Vec<f64> = sums.map(|(at, sum)| added(at) - 2.0 * sum).collect();
        tolerance::<bf16>(4 * k).check(format!("{sizes:?}"), &rig.download(&c), &expected);
    }
}

#[test]
fn an_epilogue_gets_the_shared_memory_that_it_needs() {
    let (rig, sizes @ [_, m, n, k]) = (Rig::new(), [1, 128, 256, 512]);
    let halved = rig.library.limited_to(1).fuse::<()>(|sums, _, ()| sums.with_layout("rows") * 0.5);
    let ((a, left), (b, right)) = (rig.normal::<f16, 2>([m, k], 1), rig.normal::<f16, 2>([k, n], 2));
    let mut c = rig.poisoned::<f16, 2>([m, n]);
    halved.gemm(&rig.stream, &a, &b, &mut c, ()).unwrap();
    let expected: Vec<f64> = product(sizes, &left, &right).into_iter().map(|sum| sum / 2.0).collect();
    tolerance::<f16>(k).check("halved", &rig.download(&c), &expected);
}

/// Each product is compiled and recorded, but not run. The rig fails on a compiler's warning.
#[test]
fn the_largest_configurations_do_not_spill() {
    let rig = Rig::new();
    let stream = &rig.stream;
    let layer = rig.library.fuse::<(&Tensor<bf16, 1>, &Tensor<bf16, 2>)>(|sums, at, (bias, residual)| {
        let x = sums + at.per_column(sums, bias);
        x * (x.exp2_approx() + 1.0).recip_approx() + residual.load_tile(sums.shape(), (at.row, at.column)).cast::<f32>()
    });
    for m in [4096, 3072] {
        let zeros = |shape: [usize; 2]| stream.zeros::<bf16, 2>(shape).unwrap();
        let (a, b, residual, mut c) = (zeros([m, 4096]), zeros([4096, 4096]), zeros([m, 4096]), zeros([m, 4096]));
        let (bias, scale) = (stream.zeros([4096]).unwrap(), stream.zeros([1]).unwrap());
        stream.try_capture(|| rig.library.gemm(stream, &a, &b, &mut c)).unwrap();
        stream.try_capture(|| layer.gemm(stream, &a, &b, &mut c, (&bias, &residual))).unwrap();
        let [a, b] = [m, 4096].map(|rows| stream.zeros::<f8e4m3, 2>([rows, 4096]).unwrap());
        stream
            .try_capture(|| rig.library.gemm_scaled(stream, (&a, &scale), (&b.as_view().transpose(), &scale), &mut c))
            .unwrap();
    }
    // All of a linear layer's kernels.
    let zeros = |shape: [usize; 2]| stream.zeros::<bf16, 2>(shape).unwrap();
    let (x, weight, residual, mut y) =
        (zeros([128, 14336]), zeros([4096, 14336]), zeros([128, 4096]), zeros([128, 4096]));
    let bias = stream.zeros::<bf16, 1>([4096]).unwrap();
    let args = Args::new().input("x", &x).input("weight", &weight).input("bias", &bias).input("residual", &residual);
    stream.try_capture(|| rig.library.warming_up().call(stream, "linear", args.output("y", &mut y))).unwrap();
    // One round of wide tiles, which TMA cannot store.
    for [m, n, k] in [[887, 4522, 4096], [2152, 1692, 1024], [1524, 1995, 4096], [1313, 2497, 4096]] {
        let [a, b, residual, mut c] = [[m, k], [n, k], [m, n], [m, n]].map(|it| stream.zeros::<bf16, 2>(it).unwrap());
        let (b, bias) = (b.as_view().transpose(), stream.zeros([n]).unwrap());
        stream.try_capture(|| layer.gemm(stream, &a, &b, &mut c, (&bias, &residual))).unwrap();
    }
}

#[test]
fn a_limited_library_starts_no_kernel_early() {
    let rig = Rig::new();
    // Only the simulator's profile has a launch's attributes.
    if !rig.stream.device().is_simulator() {
        return crate::support::note_skipped("all: it needs the simulator");
    }
    let [a, b, mut c] = [(); 3].map(|()| rig.stream.zeros::<f16, 2>([8, 8]).unwrap());
    for (multiprocessors, is_early) in [(100, false), (usize::MAX, true)] {
        let profiler = Profiler::start(rig.stream.device()).unwrap();
        rig.library.limited_to(multiprocessors).gemm(&rig.stream, &a, &b, &mut c).unwrap();
        let profile = profiler.finish().unwrap();
        let [Activity { work: Work::Kernel(run), .. }] = profile.activities() else { panic!("{profile}") };
        assert_eq!(run.grid.programmatic, is_early, "on {multiprocessors}");
    }
}

#[test]
fn a_wrong_shape_names_its_argument() {
    let rig = Rig::new();
    for (shapes, argument, words) in [
        ([[1, 4, 8], [1, 9, 5], [1, 4, 5]], "b", "k is 8 as in `a`"),
        ([[1, 4, 8], [1, 8, 5], [1, 5, 4]], "c", "must have [1, 4, 5]"),
        ([[2, 4, 8], [3, 8, 5], [3, 4, 5]], "b", "is [2] as in `a`"),
    ] {
        let [a, b, mut c] = shapes.map(|shape| rig.poisoned::<f16, 3>(shape));
        let error = rig.library.gemm(&rig.stream, &a, &b, &mut c).unwrap_err();
        assert!(error.argument() == Some(argument) && error.to_string().contains(words), "{error}");
    }
    let ([a, b, mut c], scales) = ([(); 3].map(|()| rig.poisoned::<f16, 2>([8, 8])), rig.poisoned::<f32, 1>([3]));
    let error = rig.library.gemm_scaled(&rig.stream, (&a, &scales), (&b, &scales), &mut c).unwrap_err();
    assert_eq!(error.argument(), Some("a_scales"));
}

#[test]
#[ignore = "needs a GPU"]
fn full_size_products_are_right() {
    // Their number is prime, so no two rows are alike.
    let (rig, pool) = (Rig::new(), Vec::from_iter(normal(100_003, 1).into_iter().map(bf16::from_f64)));
    let check = |[m, n, k]: [usize; 3]| {
        let upload = |shape: [usize; 2], skipped: usize| {
            let mut all = pool.repeat((shape[0] * shape[1] + skipped).div_ceil(pool.len()));
            all.truncate(shape[0] * shape[1] + skipped);
            rig.stream.upload(&all[skipped..]).unwrap().reshape(shape).unwrap()
        };
        let mut c = rig.poisoned::<bf16, 2>([m, n]);
        rig.library.gemm(&rig.stream, &upload([m, k], 0), &upload([k, n], 777), &mut c).unwrap();
        let got = rig.stream.download(&c).unwrap();
        assert!(got.iter().all(|value| value.is_finite()), "{m}x{n}x{k} has a gap");
        // Every tile has one of these.
        let spread = |size: usize| (0..size).rev().step_by(if m * n > 4 << 20 { 127 } else { 61 });
        for (row, column) in spread(m).flat_map(|row| spread(n).map(move |column| (row, column))) {
            let element = |at: usize| pool[at % pool.len()].to_f64();
            let sum = (0..k).map(|at| element(row * k + at) * element(777 + at * n + column)).sum();
            tolerance::<bf16>(k).check(
                format!("({row}, {column}) of {m}x{n}x{k}"),
                &[got[row * n + column].to_f64()],
                &[sum],
            );
        }
    };
    for sizes in [
        [4096, 4096, 4096],
        [4000, 5000, 3000],
        [128, 8192, 8192],
        [2047, 2049, 1023],
        [64, 64, 100_000],
        [3840, 2048, 600],
    ] {
        check(sizes);
    }
}

#[test]
#[ignore = "needs a GPU"]
fn a_product_reaches_past_two_to_the_31_elements() {
    let (rig, [m, n, k], tail) = (Rig::new(), [(1 << 23) + 300, 256, 256], 400);
    let ((end, left), (b, right)) = (rig.normal::<bf16, 2>([tail, k], 1), rig.normal::<bf16, 2>([k, n], 2));
    let (mut a, mut c) = (rig.stream.zeros::<bf16, 2>([m, k]).unwrap(), rig.poisoned::<bf16, 2>([m, n]));
    rig.stream.copy(&mut a.as_view_mut().slice(0, m - tail..).unwrap(), &end).unwrap();
    rig.library.gemm(&rig.stream, &a, &b, &mut c).unwrap();
    let got = rig.download(&c.as_view().slice(0, m - tail..).unwrap());
    tolerance::<bf16>(k).check("the last rows", &got, &product([1, tail, n, k], &left, &right));
    assert!(rig.download(&c.as_view().slice(0, ..tail).unwrap()).iter().all(|&value| value == 0.0));
}
