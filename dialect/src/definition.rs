//! What an entry of the op table can say.

use std::ops::Range;

use crate::{Feature, Instance, Kind, Scope};

/// The name of an operand. It means the same in every op that has it, so a pass can ask any op for its `Memref`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// The register tile that the op works on.
    Tile,
    /// A number for every element.
    Value,
    /// A number for the elements outside a memref.
    Fill,
    /// A strided memref.
    Memref,
    /// An index for each axis of that.
    Origin,
    /// A tile of integers for each axis of that.
    Positions,
    /// A column of signed integers, which pick rows of that.
    Rows,
    /// A tile of `i1`, which says what elements take part.
    Predicate,
    /// A tile of signed integers, which pick elements of another along an axis.
    Indices,
    /// Any number of register tiles of one type.
    Tiles,
    /// The shared tile, or the stages, that the op works on.
    Shared,
    /// An array of mbarriers.
    Barriers,
    /// Which stage, or which barrier.
    Index,
    /// Which part of a shared tile, down.
    Row,
    /// The same, across.
    Column,
    /// A block of the cluster.
    Rank,
    /// That of a barrier's phase.
    Parity,
    /// A product's first operand.
    A,
    /// Its second.
    B,
    /// The same two, as register tiles.
    Left,
    /// The second of those.
    Right,
    /// What it adds to.
    Accumulator,
    /// A shared tile with the block scales of its first operand.
    RowScales,
    /// The same for its second.
    ColumnScales,
    /// What must hold.
    Condition,
    /// The bits of some numbers.
    Values,
    /// Any value, for an op that only the compiler makes.
    Any,
    /// Any number of those, of one type.
    Anything,
}

impl Role {
    /// What such an operand may be.
    pub const fn kind(self) -> Kind {
        match self {
            Self::Tile | Self::Left | Self::Right | Self::Positions | Self::Accumulator => Kind::Tile,
            Self::Rows | Self::Predicate | Self::Indices | Self::Tiles => Kind::Tile,
            Self::Value | Self::Fill => Kind::Scalar,
            Self::Memref => Kind::Memref,
            Self::Origin | Self::Index | Self::Row | Self::Column | Self::Rank => Kind::Index,
            Self::Shared | Self::B | Self::RowScales | Self::ColumnScales => Kind::Shared,
            Self::A => Kind::TileOrShared,
            Self::Barriers => Kind::Barriers,
            Self::Parity | Self::Condition => Kind::Bool,
            Self::Values => Kind::Word,
            Self::Any | Self::Anything => Kind::Any,
        }
    }

    /// Whether it stands for any number of operands. Such a role comes last.
    pub const fn is_variadic(self) -> bool {
        matches!(self, Self::Origin | Self::Positions | Self::Tiles | Self::Values | Self::Anything)
    }
}

/// The way in which an access reaches memory. Accesses in different proxies need a fence between them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Proxy {
    /// A thread's own, which has ended when the op has.
    Generic,
    /// That of TMA and wgmma, which runs on in the background. On a target without them it is the generic one.
    Async,
}

/// An access to the memory of an operand.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub struct Effect {
    pub operand: Role,
    pub writes: bool,
    pub proxy: Proxy,
}

/// The threads that must reach an op together, with the same scalar operands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Together {
    /// The scope of its first register tile. If it has none, any thread may run it alone.
    Tile,
    /// The same, but at least this scope.
    AtLeast(Scope),
    /// The scope that its attribute `scope` names.
    Named,
}

/// How the layouts of an op's register tiles depend on each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layouts {
    /// All have one layout.
    Alike,
    /// The result has that of this operand.
    Like(Role),
    /// The result's follows from the operand's, by a rule of the op's own.
    Derived,
    /// The op prescribes each.
    Fixed,
}

/// What an op does with the masks of ragged tiles.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Masks {
    /// Its result has none, and no known position.
    Drops,
    /// Its result has none, and no position at all.
    Neutral,
    /// It makes one, from the edges of its memref.
    Loads,
    /// Its result's comes from its operands'.
    Passes,
    /// The same, and it does nothing for an absent element.
    Obeys,
    /// Its result's elements come from other positions, and each brings its own part of the mask.
    Moves,
}

/// The part of the reference in which an op stands.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Group {
    Registers,
    Shared,
    Tma,
    Products,
    Synchronisation,
    /// These two need no tiles, and work in host code too.
    Checks,
    Regions,
    /// Only the compiler's own passes make these. Each has a PTX expansion and a model in the simulator.
    Private,
}

/// What an attribute may be.
#[derive(Clone, Copy, Debug)]
pub enum AttributeKind {
    /// An integer in this inclusive range.
    Int(i64, i64),
    /// One of these strings, or any if there are none.
    Text(&'static [&'static str]),
    /// Two numbers that are not negative.
    Pair,
    /// A name with no value.
    Unit,
}

/// An attribute that an op takes.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs)]
pub struct Attribute {
    pub name: &'static str,
    pub kind: AttributeKind,
    pub is_optional: bool,
}

/// Checks how an op's types and attributes fit together, once each is known to be of its kind. The complaint continues a
/// sentence that starts with the op's name.
pub(crate) type Rule = fn(&Instance) -> Result<(), String>;

/// All that a pass may need to know about an op.
#[derive(Clone, Copy, Debug)]
pub struct Definition {
    /// Where it stands in the reference, which also says whether it is public.
    pub group: Group,
    /// Its operands, in order.
    pub operands: &'static [Role],
    /// Whether the last of those may be left out, and with it the result.
    pub ends_optionally: bool,
    /// What it gives.
    pub result: Option<Kind>,
    /// Whether a tile of indices follows that.
    pub gives_indices: bool,
    /// Whether it has a result for each operand, and a region that joins two lists of their elements into one.
    pub has_function: bool,
    /// Its attributes.
    pub attributes: &'static [Attribute],
    /// The memory that it reads and writes.
    pub effects: &'static [Effect],
    /// Whether it waits for other threads or for work in the background, or lets them go on.
    pub synchronises: bool,
    /// Its convergence.
    pub together: Together,
    /// What the target must have for any form of it.
    pub needs: Option<Feature>,
    /// For layout inference.
    pub layouts: Layouts,
    /// For the analysis of masks.
    pub masks: Masks,
    /// Whether each user can compute the result afresh in its own layout, if it can do so for the operands.
    pub is_cheap: bool,
    pub(crate) rule: Rule,
}

/// The start of an entry: an op with these operands, and no result, attribute or effect.
pub(crate) const fn op(group: Group, operands: &'static [Role]) -> Definition {
    Definition {
        group,
        operands,
        ends_optionally: false,
        result: None,
        gives_indices: false,
        has_function: false,
        attributes: &[],
        effects: &[],
        synchronises: false,
        together: Together::Tile,
        needs: None,
        layouts: Layouts::Alike,
        masks: Masks::Drops,
        is_cheap: false,
        rule: |_| Ok(()),
    }
}

/// Each sets one field.
macro_rules! setters {
    ($($name:ident($($argument:ident: $Type:ty)?) $field:ident = $value:expr;)*) => {$(
        pub(crate) const fn $name(self $(, $argument: $Type)?) -> Self {
            Self { $field: $value, ..self }
        }
    )*};
}

impl Definition {
    setters! {
        last_optional() ends_optionally = true;
        gives(kind: Kind) result = Some(kind);
        and_indices() gives_indices = true;
        with_function() has_function = true;
        with(attributes: &'static [Attribute]) attributes = attributes;
        does(effects: &'static [Effect]) effects = effects;
        synchronising() synchronises = true;
        run_by(together: Together) together = together;
        needing(feature: Feature) needs = Some(feature);
        laid_out(layouts: Layouts) layouts = layouts;
        masking(masks: Masks) masks = masks;
        cheap() is_cheap = true;
        checked_by(rule: Rule) rule = rule;
    }

    /// The positions of the operands that have this role, in an op with `count` of them.
    pub fn positions(&self, role: Role, count: usize) -> Range<usize> {
        match self.operands.iter().position(|&own| own == role) {
            Some(at) if role.is_variadic() => at..count,
            Some(at) => at..count.min(at + 1),
            None => 0..0,
        }
    }

    /// The role of the operand at this position.
    pub fn role(&self, at: usize) -> Option<Role> {
        self.operands.get(at).or(self.operands.last().filter(|last| last.is_variadic())).copied()
    }

    /// Whether it belongs to a kernel with tiles.
    pub fn is_for_tiles(&self) -> bool {
        !matches!(self.group, Group::Checks | Group::Regions | Group::Private)
    }

    /// Whether it can go when nothing uses its result.
    pub fn is_removable(&self) -> bool {
        let lingers = |effect: &Effect| effect.writes || effect.proxy == Proxy::Async;
        self.result.is_some() && !self.synchronises && !self.effects.iter().any(lingers)
    }
}
