//! Control flow, variables and helper functions mean what they mean in Rust.

use mosaic::prelude::*;

use super::{compare, edges, same_as_rust};

fn small() -> (Vec<i32>, Vec<i32>) {
    ((-3..14).collect(), (-2..9).collect())
}

const LUCKY: i32 = 7;

same_as_rust! {
    small();

    fn chains_of_if(a: i32, b: i32) -> i32 { if a < b { 1 } else if a == b { a * 2 } else { let c = a - b; c * c } }
    fn and_and_or_short_circuit(a: i32, b: i32) -> i32 { (b != 0 && a / b > 1) as i32 + 2 * (a == 0 || b / a == 0) as i32 }
    fn a_comptime_operand_guards_tracing(a: i32, b: i32) -> i32 {
        let (items, mut sum) = ([a, b], 0);
        for i in 0..4 { if i < items.len() && a > 0 { sum += items[i]; } }
        sum
    }
    fn variable_from_a_constant_expression(a: i32, b: i32) -> i32 {
        let mut n = 2 * LUCKY + 1;
        if a > b { n += a; }
        let before = n;
        n *= 2;
        n + before
    }
    fn shadowing(a: i32, b: i32) -> i32 {
        let mut x = a;
        { let x = x + 1; if x > b { return x; } }
        x -= 5;
        let x = x * 2;
        x
    }
    fn counted_loops(a: i32, b: i32) -> i32 {
        let mut sum = 0;
        for i in b..a { for j in 0..=i { sum += i * j + 1; } }
        sum
    }
    fn steps_and_reversal(a: i32, b: i32) -> i32 {
        let mut trail = 0i32;
        for i in (b..a).step_by(3).rev() { trail = trail.wrapping_mul(31) ^ i; }
        for i in (b..=a).rev().step_by(b.max(1) as usize) { trail = trail.wrapping_mul(31) ^ i; }
        trail
    }
    fn break_and_continue(a: i32, b: i32) -> i32 {
        let mut sum = 0;
        for i in 0..a {
            if i % 3 == 0 { continue; }
            if i > b { break; }
            sum += i;
        }
        sum
    }
    fn labels(a: i32, b: i32) -> i32 {
        let mut count = 0;
        'rows: for i in 0..a {
            let mut j = 0;
            while j < b {
                j += 1;
                if j > i { continue 'rows; }
                if i * j == 12 { break 'rows; }
                count += j;
            }
            count += 100;
        }
        count + 'block: { if a == b { break 'block 1000; } 2000 }
    }
    fn jumps_in_unrolled_loops(a: i32, b: i32) -> i32 {
        let mut sum = 0;
        for i in 0..300 {
            if i == 2 { continue; }
            if i == b { continue; }
            if i > a { break; }
            if i == 11 { return -sum; }
            sum += i;
        }
        for (i, weight) in [3, 5, 9].into_iter().enumerate() { if i == 2 { break; } sum *= weight; }
        sum
    }
    fn loop_with_a_value(a: i32, b: i32) -> i32 {
        let (mut n, mut steps) = (a.abs() + 1, 0);
        let found = loop {
            if n == 1 { break (steps, true); }
            if steps > b * 2 { break (n, false); }
            n = if n % 2 == 0 { n / 2 } else { 3 * n + 1 };
            steps += 1;
        };
        if found.1 { found.0 } else { -found.0 }
    }
    fn returns_from_deep_inside(a: i32, b: i32) -> i32 {
        let mut i = 0;
        loop {
            for j in 0..b { if i * j > a { return i * 100 + j; } }
            i += 1;
            let next = if i < 5 { i } else { return -1 };
            if next == a { return 0 } else if next == b { return 1 }
        }
    }
    fn condition_with_an_effect(a: i32, b: i32) -> i32 {
        let mut n = 0;
        while { n += 1; n < a } { if n == b { break; } }
        n
    }
    fn matches_numbers(a: i32, b: i32) -> i32 {
        match a {
            0 | -1 => 10,
            LUCKY => return b,
            n @ 1..=4 if n > b => n * 3,
            ..0 => 11,
            other => other + match (b > 2, b % 2) { (true, 0) => 100, (true, _) => 200, (false, odd) => odd },
        }
    }
    fn matches_comptime_values(a: i32, b: i32) -> i32 {
        let mut sum = a;
        for item in [Some(2), None, Some(5)] {
            match item { Some(n) => sum += n * b, None => { if b > 3 { break; } } }
            sum += match item { None => 1, Some(n) => n * a };
            let Some(n) = item else { continue };
            if let 5 = n { sum *= 2; }
        }
        sum
    }
    fn mutable_bindings_in_patterns(a: i32, b: i32) -> i32 {
        let mut rows = [[a, b], [b, 3]];
        if a > 4 { rows[0].swap(0, 1); }
        rows[(b > 2) as usize].reverse();
        if let Some(mut n) = Some(rows[0][0].abs()) { if b > 1 { n = rows[1][0]; } n } else { 0 }
    }
    fn tuples_and_arrays(a: i32, b: i32) -> i32 {
        let (mut x, mut y) = (a, b);
        let mut table = [[1, 2, 3], [4, 5, 6]];
        let mut pair = (0, [a, b]);
        for i in 0..a {
            (x, y) = (y, x + 1);
            table[i as usize % 2][i as usize % 3] += x;
            table[1][0] = y;
            if i > b { pair.0 += 1; pair.1[1] = i; }
        }
        for item in table[0].iter() { x += *item; }
        x + 3 * y + table[b.abs() as usize % 2][2] * 5 + pair.0 * 7 + pair.1[1] + [7, 8][(a > b) as usize]
    }
    fn assignments_take_their_value_apart(a: i32, b: i32) -> i32 {
        let (mut x, mut y, mut z) = (a, b, [1, 2]);
        [x, y] = [y, x + 1];
        if a > b { ((x, [_, z[0]])) = (y * 2, [0, x]); }
        (y, ..) = (y - x, 5, 6);
        [.., (z[1])] = [a, b, x];
        x + 10 * y + 100 * z[0] + 1000 * z[1]
    }
    fn indices_are_computed_from_left_to_right(a: i32, b: i32) -> i32 {
        let (mut table, mut n) = ([[0; 3]; 3], (a > b) as usize);
        table[{ n += 1; n }][{ n -= 1; n }] = a;
        table[table[0][0] as usize][{ n += 1; n }] += b;
        table[1][0] + 10 * table[2][1] + 100 * table[0][1] + 1000 * table[0][2]
    }
    fn a_borrow_may_outlast_a_jump_that_leaves_its_variable(a: i32, b: i32) -> i32 {
        let mut sum = 0;
        for i in 0..a {
            let mut term = i;
            { let total = &mut sum; *total += 1; }
            let place = &mut term;
            *place += b;
            if *place > 7 { break; }
            sum += *place;
        }
        sum
    }
    fn statements_that_are_configured_out(a: i32, b: i32) -> i32 {
        let mut n = a;
        if a > b {
            #[cfg(any())] return 0;
            #[cfg(any())] panic!();
            n += 1;
        }
        n
    }
    fn comptime_jumps_out_of_inner_loops(a: i32, b: i32) -> i32 {
        let (items, mut sum) = ([a, b], 0);
        'items: for i in 0..4 {
            for j in 0..3 { if i + j > 3 { continue 'items; } }
            for j in 0..3 { if a == j { break; } if i == 1 { continue 'items; } }
            sum += items[i];
        }
        for i in 0..9 { if i == 1 { return sum; } }
        items[items.len()]
    }
    fn closures(a: i32, b: i32) -> i32 {
        let mut total = 0;
        let mut add = |n: i32| { if n < 0 { return; } total += n; };
        for i in b..a { add(i); }
        std::mem::swap(&mut total, &mut { b });
        total + [a, b].map(|n| if n > 2 { n } else { -n })[0]
    }
}

same_as_rust! {
    (edges(), edges());

    fn ranges_stop_at_the_types_bounds(a: u8, b: u8) -> u32 {
        let mut sum = 0;
        for i in a..=b { sum += i as u32; }
        for i in (a..b).step_by(100) { sum += 1000 * i as u32; }
        for i in a as i8..b as i8 { sum ^= i as u32; }
        sum
    }
}

#[device]
#[derive(Clone, Copy)]
struct Extremes<T: Number> {
    least: T,
    most: T,
    count: u32,
}

#[device]
impl<T: Number> Extremes<T> {
    fn of(value: T) -> Self {
        Self { least: value, most: value, count: 1 }
    }

    fn add(&mut self, value: T) -> u32 {
        self.least = self.least.min(value);
        self.most = if value > self.most { value } else { self.most };
        self.count += 1;
        self.count
    }
}

#[device]
struct Ring {
    #[comptime]
    stages: u32,
    stage: Var<u32>,
}

#[device]
impl Ring {
    fn advance(&mut self) {
        self.stage += 1;
        if self.stage.get() == self.stages {
            self.stage = 0;
        }
    }
}

#[device]
fn bump_if_odd(counter: &mut i32, (n, amount): (i32, i32)) {
    if n % 2 == 0 {
        return;
    }
    *counter += amount;
}

#[device]
fn power(base: i32, #[comptime] exponent: u32) -> i32 {
    if exponent == 0 {
        return 1;
    }
    base * power(base, exponent - 1)
}

#[test]
fn structs_helpers_and_comptime_values() {
    #[device]
    fn traced(a: i32, b: i32) -> i32 {
        let (mut seen, mut odd) = (Extremes::of(b), 0);
        #[comptime]
        let mut ring = Ring { stages: 3, stage: Var::new(0) };
        for i in 0..a {
            seen.add(i);
            bump_if_odd(&mut odd, (i, 10));
            ring.advance();
        }
        #[comptime]
        let mut exponent = 0;
        while exponent < 3 {
            exponent += 1;
        }
        let counts = seen.add(b) + seen.count + 1000 * ring.stage.get();
        seen.most - seen.least + odd + counts as i32 + power(b, exponent)
    }
    let host = |a: i32, b: i32| {
        let (all, rounds) = (|| (0..a).chain([b]), a.max(0));
        let counts = 2 * (rounds + 2) + 1000 * (rounds % 3);
        all().max().unwrap() - all().min().unwrap() + rounds / 2 * 10 + counts + b.pow(3)
    };
    compare(small(), host, traced);
}

#[test]
fn comptime_state_follows_comptime_jumps() {
    #[device]
    fn traced(a: i32, b: i32) -> i32 {
        #[comptime]
        let (mut primes, mut count) = (Vec::new(), 0);
        'numbers: for n in 2..10 {
            #[comptime]
            let mut divisor = 2;
            while divisor < n {
                if n % divisor == 0 {
                    continue 'numbers;
                }
                divisor += 1;
            }
            primes.push(n);
            count += 1;
        }
        a * primes.iter().product::<i32>() + b * count
    }
    compare(small(), |a, b| a * 2 * 3 * 5 * 7 + b * 4, traced);
}

#[test]
fn structs_and_the_places_of_a_macro_are_assigned() {
    #[device]
    #[derive(Clone, Copy)]
    struct Pair(i32, i32);

    macro_rules! assigning {
        ($x:ident, $y:ident, $first:expr, $both:expr) => {
            #[device]
            fn traced(a: i32, b: i32) -> i32 {
                let (mut $x, mut $y) = (val(0), val(0));
                Extremes { most: $x, .. } = Extremes::of(a);
                Pair(_, $y) = Pair(a, b);
                $first += 1;
                $both = ($y, $x);
                $x * 100 + $y
            }
        };
    }
    assigning!(x, y, x, (x, y));
    compare(small(), |a, b| b * 100 + a + 1, traced);
}

#[test]
fn a_match_may_look_at_comptime_values_with_names_in_capitals() {
    struct Opaque(i32);

    #[device]
    fn traced(a: i32, b: i32) -> i32 {
        let width = match (mosaic::DType::BF16, a > b, &Opaque(5)) {
            (mosaic::DType::F16 | mosaic::DType::BF16, true, _) => 2,
            (mosaic::DType::F32, _, _) => 4,
            (_, _, other) => other.0,
        };
        a * width
    }
    compare(small(), |a, b| if a > b { a * 2 } else { a * 5 }, traced);
}

#[test]
fn tiles_change_through_a_reference() {
    #[device]
    #[derive(Clone, Copy)]
    struct Sums(Tile<i32>, Tile<i32>);

    #[device]
    impl Sums {
        fn add_rows(&mut self, x: &Tensor<i32, 2>) {
            for row in 0..x.dim(0) {
                self.0 += x.load_tile(self.0.shape(), (row, 0));
                if row % 2 == 0 {
                    std::mem::swap(&mut self.0, &mut self.1);
                }
            }
        }
    }

    #[kernel(threads = 32)]
    fn sums(x: &Tensor<i32, 2>, out: &mut Tensor<i32, 2>) {
        let zeros = Tile::zeros(warp::tile([1, 2]));
        let mut sums = Sums(zeros, zeros);
        sums.add_rows(x);
        out.store_tile((0, 0), sums.0);
        out.store_tile((1, 0), sums.1);
    }
    let (stream, kernel) = super::load(sums);
    let x = stream.upload(&[1, 2, 10, 20, 100, 200]).unwrap().reshape([3, 2]).unwrap();
    let mut out = stream.zeros([2, 2]).unwrap();
    kernel.launch(&stream, Grid::new(1, 32), (&x, &mut out)).unwrap();
    assert_eq!(stream.download(&out).unwrap(), [1, 2, 110, 220]);
}
