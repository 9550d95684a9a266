//! Random programs give the same answers through the builder as in an interpreter on the host.

use mosaic::dsl::flow::{self, Label};
use mosaic::dsl::{Steps, Val, Var, val};

const VARIABLES: usize = 4;

/// SplitMix64.
struct Random(u64);

impl Random {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        (mixed ^ mixed >> 31) as usize % bound
    }
}

type Operator = (fn(i32, i32) -> i32, fn(Val<i32>, Val<i32>) -> Val<i32>);

const OPERATORS: &[Operator] = &[
    (i32::wrapping_add, |a, b| a + b),
    (i32::wrapping_sub, |a, b| a - b),
    (i32::wrapping_mul, |a, b| a * b),
    (|a, b| a ^ !b, |a, b| a ^ !b),
    (|a, b| a / (b << 2 | 2), |a, b| a / (b << 2 | 2)),
    (|a, b| a % (b << 2 | 2), |a, b| a % (b << 2 | 2)),
    (|a, b| (a as u32 / (b as u32 | 1)) as i32, |a, b| (a.cast::<u32>() / (b.cast::<u32>() | 1)).cast()),
    (|a, b| a.wrapping_shr(b as u32), |a, b| a >> b.cast::<u64>()),
    (|a, b| (a as u8).wrapping_shl(b as u32).into(), |a, b| (a.cast::<u8>() << b).cast()),
    (|a, b| (a as i16).max(b as i16).into(), |a, b| a.cast::<i16>().max(b.cast::<i16>()).cast()),
    (|a, b| ((a as i64 * b as i64) >> 20) as i32, |a, b| ((a.cast::<i64>() * b.cast::<i64>()) >> 20).cast()),
    (|a, b| (a as f32 / b as f32 * 3.5) as i32, |a, b| (a.cast::<f32>() / b.cast::<f32>() * 3.5).cast()),
    (|a, b| (a < b).into(), |a, b| a.lt(b).cast()),
    (i32::saturating_sub, |a, b| a.saturating_sub(b)),
];

#[derive(Debug)]
enum Expr {
    Constant(i32),
    Variable(usize),
    Binary(usize, Box<[Expr; 2]>),
    /// The second if the first is odd, and else the third.
    Choice(Box<[Expr; 3]>),
}

#[derive(Debug)]
enum Statement {
    Assign(usize, Expr),
    If(Expr, [Vec<Statement>; 2]),
    /// Runs from the first bound's low bits to the second's, and adds the counter to a variable.
    For {
        bounds: [Expr; 2],
        step: usize,
        reversed: bool,
        variable: usize,
        body: Vec<Statement>,
    },
    /// Runs while the condition's low bits exceed the number of rounds so far.
    While(Expr, Vec<Statement>),
    Block(Vec<Statement>),
    /// Leaves this block, counted from the outermost.
    Exit(usize),
}

fn expr(random: &mut Random, depth: usize) -> Expr {
    match random.below(if depth == 0 { 4 } else { 10 }) {
        0 => Expr::Constant([0, 1, -1, 3, 77, i32::MIN, i32::MAX][random.below(7)]),
        1..4 => Expr::Variable(random.below(VARIABLES)),
        4 => Expr::Choice(Box::new([(); 3].map(|()| expr(random, depth - 1)))),
        _ => Expr::Binary(random.below(OPERATORS.len()), Box::new([(); 2].map(|()| expr(random, depth - 1)))),
    }
}

fn statements(random: &mut Random, depth: usize, labels: usize) -> Vec<Statement> {
    let count = 2 + random.below(2);
    let statement = |_| match random.below(if depth == 0 { 5 } else { 11 }) {
        0..4 => Statement::Assign(random.below(VARIABLES), expr(random, 2)),
        4 => {
            let mut arms = [vec![Statement::Exit(random.below(labels))], Vec::new()];
            arms[0].push(Statement::Assign(0, Expr::Constant(-99)));
            arms.rotate_left(random.below(2));
            Statement::If(expr(random, 1), arms)
        }
        5 | 6 => Statement::If(expr(random, 1), [(); 2].map(|()| statements(random, depth - 1, labels))),
        7 => Statement::For {
            bounds: [(); 2].map(|()| expr(random, 1)),
            step: 1 + random.below(2),
            reversed: random.below(3) == 0,
            variable: random.below(VARIABLES),
            body: statements(random, depth - 1, labels),
        },
        8 => Statement::While(expr(random, 1), statements(random, depth - 1, labels)),
        _ => Statement::Block(statements(random, depth - 1, labels + 1)),
    };
    (0..count).map(statement).collect()
}

fn evaluate(expr: &Expr, state: &[i32]) -> i32 {
    match expr {
        Expr::Constant(value) => *value,
        Expr::Variable(index) => state[*index],
        Expr::Binary(operator, parts) => OPERATORS[*operator].0(evaluate(&parts[0], state), evaluate(&parts[1], state)),
        Expr::Choice(parts) => evaluate(&parts[2 - (evaluate(&parts[0], state) & 1) as usize], state),
    }
}

/// An error is the block that is being left.
fn interpret(program: &[Statement], state: &mut [i32], labels: usize) -> Result<(), usize> {
    for statement in program {
        match statement {
            Statement::Assign(index, value) => state[*index] = evaluate(value, state),
            Statement::If(test, arms) => interpret(&arms[1 - (evaluate(test, state) & 1) as usize], state, labels)?,
            Statement::For { bounds, step, reversed, variable, body } => {
                let range = (evaluate(&bounds[0], state) & 3) - 2..evaluate(&bounds[1], state) & 3;
                let mut counters: Vec<i32> = range.step_by(*step).collect();
                if *reversed {
                    counters.reverse();
                }
                for counter in counters {
                    state[*variable] = state[*variable].wrapping_add(counter);
                    interpret(body, state, labels)?;
                }
            }
            Statement::While(test, body) => {
                let mut rounds = 0;
                while evaluate(test, state) & 3 > rounds {
                    rounds += 1;
                    interpret(body, state, labels)?;
                }
            }
            Statement::Block(body) => match interpret(body, state, labels + 1) {
                Err(label) if label < labels => return Err(label),
                _ => {}
            },
            Statement::Exit(label) => return Err(*label),
        }
    }
    Ok(())
}

fn build(expr: &Expr, state: &[Var<Val<i32>>]) -> Val<i32> {
    match expr {
        Expr::Constant(value) => val(*value),
        Expr::Variable(index) => state[*index].get(),
        Expr::Binary(operator, parts) => OPERATORS[*operator].1(build(&parts[0], state), build(&parts[1], state)),
        Expr::Choice(parts) => {
            flow::branch((build(&parts[0], state) & 1).eq(1), || build(&parts[1], state), || build(&parts[2], state))
        }
    }
}

fn trace(program: &[Statement], state: &[Var<Val<i32>>], labels: &[&Label]) {
    for statement in program {
        match statement {
            Statement::Assign(index, value) => state[*index].set(build(value, state)),
            Statement::If(test, [then, otherwise]) => {
                let is_odd = (build(test, state) & 1).eq(1);
                flow::branch(is_odd, || trace(then, state, labels), || trace(otherwise, state, labels));
            }
            Statement::For { bounds, step, reversed, variable, body } => {
                let steps = Steps::new((build(&bounds[0], state) & 3) - 2, build(&bounds[1], state) & 3);
                let steps = if *step > 1 { steps.step_by(*step) } else { steps };
                flow::for_each(if *reversed { steps.rev() } else { steps }, |counter| {
                    state[*variable].set(state[*variable].get() + counter);
                    trace(body, state, labels);
                });
            }
            Statement::While(test, body) => {
                let rounds = Var::new(0);
                let round = || {
                    rounds.set(rounds.get() + 1);
                    trace(body, state, labels);
                };
                flow::repeat_while(|| (build(test, state) & 3).gt(rounds.get()), round);
            }
            Statement::Block(body) => flow::block(|label| trace(body, state, &[labels, &[label]].concat())),
            Statement::Exit(label) => labels[*label].exit(),
        }
    }
}

#[test]
fn random_programs_agree_with_the_host() {
    for seed in 0..24 {
        let random = &mut Random(seed);
        let program: Vec<Statement> = (0..4).map(|_| Statement::Block(statements(random, 3, 1))).collect();
        println!("seed {seed}");
        let host = |a: i32, b: i32| {
            let mut state = [a, b, a ^ 5, 1];
            interpret(&program, &mut state, 0).unwrap();
            state.into_iter().fold(0i64, |hash, value| hash.wrapping_mul(1_000_003) ^ i64::from(value))
        };
        super::compare((super::edges(), super::edges()), host, |a, b| {
            let state = [a, b, a ^ 5, val(1)].map(Var::new);
            trace(&program, &state, &[]);
            state.iter().fold(val(0i64), |hash, value| (hash * 1_000_003) ^ value.get().cast::<i64>())
        });
    }
}
