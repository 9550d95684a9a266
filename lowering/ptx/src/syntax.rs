//! A module of PTX, with its names resolved.

use std::collections::HashMap;

use crate::Position;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Class {
    Bits,
    Unsigned,
    Signed,
    /// `f32` and `f64`.
    Float,
    /// The floats that the host has no arithmetic for.
    Half,
    Predicate,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Type {
    pub class: Class,
    pub bits: u32,
}

impl Type {
    pub const PREDICATE: Self = Self { class: Class::Predicate, bits: 1 };
    pub const B32: Self = Self::of_bits(32);
    pub const B64: Self = Self::of_bits(64);

    pub const fn of_bits(bits: u32) -> Self {
        Self { class: Class::Bits, bits }
    }

    /// A type that a variable can have. `name` has no dot.
    pub fn named(name: &str) -> Option<Self> {
        let (class, bits) = match name.split_at_checked(1)? {
            ("p", "red") => return Some(Self::PREDICATE),
            ("f", "16") | ("b", "f16") => (Class::Half, "16"),
            ("f", "16x2") | ("b", "f16x2") => (Class::Half, "32"),
            ("f", bits @ ("32" | "64")) => (Class::Float, bits),
            ("b", bits @ ("8" | "16" | "32" | "64" | "128")) => (Class::Bits, bits),
            ("u", bits @ ("8" | "16" | "32" | "64")) => (Class::Unsigned, bits),
            ("s", bits @ ("8" | "16" | "32" | "64")) => (Class::Signed, bits),
            _ => return None,
        };
        Some(Self { class, bits: bits.parse().ok()? })
    }

    pub fn bytes(self) -> usize {
        self.bits.div_ceil(8) as usize
    }

    pub fn is_integer(self) -> bool {
        matches!(self.class, Class::Bits | Class::Unsigned | Class::Signed)
    }

    pub fn is_signed(self) -> bool {
        self.class == Class::Signed
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Space {
    Generic,
    Global,
    Constant,
    Local,
    Param,
    Shared,
    /// The shared memory of any block in the cluster.
    Cluster,
}

impl Space {
    pub fn named(name: &str) -> Option<Self> {
        Some(match name {
            "global" => Self::Global,
            "const" => Self::Constant,
            "local" => Self::Local,
            "param" | "param::entry" | "param::func" => Self::Param,
            "shared" | "shared::cta" => Self::Shared,
            "shared::cluster" => Self::Cluster,
            _ => return None,
        })
    }
}

/// A variable in memory, whichever scope declares it.
#[derive(Clone, Debug)]
pub(crate) struct Variable<'t> {
    pub name: &'t str,
    pub at: Position,
    pub space: Space,
    pub ty: Type,
    pub is_array: bool,
    /// Zero for an array of no declared size.
    pub bytes: usize,
    pub align: usize,
    /// Its first bytes. The rest are zero.
    pub data: Vec<u8>,
    /// The addresses among them, in order.
    pub pointers: Vec<Pointer<'t>>,
}

/// An address in a variable's initial value.
#[derive(Clone, Debug)]
pub(crate) struct Pointer<'t> {
    pub offset: usize,
    pub bytes: usize,
    pub target: Operand<'t>,
    pub is_generic: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Operand<'t> {
    Register(usize),
    /// A predicate, negated.
    Not(usize),
    /// A part of a register, as the video instructions take it: `%r1.b0`.
    Part(usize, &'t str),
    /// `_`
    Sink,
    Integer(i64),
    /// The bits of an `f32`.
    Single(u32),
    Double(f64),
    /// The address of one of the module's variables, plus some bytes.
    Variable(usize, i64),
    Function(usize),
    /// The index of the instruction that follows it.
    Label(usize),
    /// A special register, without its `%`.
    Special(&'t str),
    /// `{a, b}`
    Vector(Vec<Self>),
    /// `a|b`
    Pair(Vec<Self>),
    /// `(a, b)`, in a call.
    List(Vec<Self>),
    /// `[base + offset, coordinates..]`, with the base first.
    Address(Vec<Self>, i64),
    /// What can only be a label, until its function has been read.
    Unresolved(&'t str),
}

impl Operand<'_> {
    /// Its elements, or else itself.
    pub fn parts(&self) -> &[Self] {
        match self {
            Self::Vector(parts) | Self::Pair(parts) | Self::List(parts) => parts,
            _ => std::slice::from_ref(self),
        }
    }

    pub fn add_registers(&self, found: &mut Vec<usize>) {
        match self {
            Self::Register(register) | Self::Not(register) | Self::Part(register, _) => found.push(*register),
            Self::Vector(parts) | Self::Pair(parts) | Self::List(parts) | Self::Address(parts, _) => {
                parts.iter().for_each(|part| part.add_registers(found));
            }
            _ => {}
        }
    }
}

/// What a `.loc` says: the number of a file, a line and a column.
pub(crate) type SourceLine = [u32; 3];

#[derive(Clone, Debug)]
pub(crate) struct Instruction<'t> {
    pub at: Position,
    pub source: Option<SourceLine>,
    /// The outermost call through which that line was inlined.
    pub caller: Option<SourceLine>,
    pub guard: Option<Operand<'t>>,
    /// The words between the dots of its opcode. There is at least one.
    pub words: Vec<&'t str>,
    pub operands: Vec<Operand<'t>>,
}

impl<'t> Instruction<'t> {
    pub fn name(&self) -> &'t str {
        self.words[0]
    }

    pub fn opcode(&self) -> String {
        self.words.join(".")
    }

    pub fn has(&self, modifier: &str) -> bool {
        self.words[1..].contains(&modifier)
    }

    /// The first of its modifiers that is one of these.
    pub fn one_of(&self, choices: &[&str]) -> Option<&'t str> {
        self.words[1..].iter().copied().find(|word| choices.contains(word))
    }

    pub fn types(&self) -> impl DoubleEndedIterator<Item = Type> {
        self.words[1..].iter().filter_map(|word| Type::named(word))
    }

    pub fn spaces(&self) -> impl Iterator<Item = Space> {
        self.words[1..].iter().filter_map(|word| Space::named(word))
    }

    pub fn space(&self) -> Space {
        self.spaces().next().unwrap_or(Space::Generic)
    }

    /// Whether it is a load or a store that counts as atomic.
    pub fn is_ordered(&self) -> bool {
        self.one_of(&["volatile", "relaxed", "acquire", "release"]).is_some()
    }

    /// Whether its first operand is where its results go.
    pub fn has_results(&self) -> bool {
        match (self.name(), self.operands.first()) {
            (_, None | Some(Operand::Address(..) | Operand::Integer(_))) => false,
            ("bar" | "barrier", _) => self.has("red"),
            ("call", first) => matches!(first, Some(Operand::List(_))),
            ("tcgen05", _) => self.has("ld"),
            (name, _) => !["bra", "brx", "nanosleep", "stackrestore"].contains(&name),
        }
    }

    /// The registers that it writes.
    pub fn written(&self) -> Vec<usize> {
        let mut found = Vec::new();
        self.operands[..self.has_results().into()].iter().for_each(|operand| operand.add_registers(&mut found));
        found
    }

    /// The registers of its other operands.
    pub fn read(&self) -> Vec<usize> {
        let mut found = Vec::new();
        self.operands[self.has_results().into()..].iter().for_each(|operand| operand.add_registers(&mut found));
        found
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Function<'t> {
    pub name: &'t str,
    pub at: Position,
    pub is_kernel: bool,
    /// Each is a register or a variable.
    pub results: Vec<Operand<'t>>,
    pub params: Vec<Operand<'t>>,
    /// Such as `reqntid`, with its numbers.
    pub directives: HashMap<&'t str, Vec<usize>>,
    /// The type of each register that it uses.
    pub registers: Vec<Type>,
    pub body: Option<Vec<Instruction<'t>>>,
    /// The function that it is another name of.
    pub alias: Option<usize>,
}

/// A file of PTX.
#[derive(Clone, Debug, Default)]
pub struct Module<'t> {
    /// The architecture that it is for, such as `sm_90a`.
    pub target: &'t str,
    /// Where it says so.
    pub target_at: Position,
    pub(crate) files: HashMap<u32, &'t str>,
    pub(crate) variables: Vec<Variable<'t>>,
    pub(crate) functions: Vec<Function<'t>>,
}
