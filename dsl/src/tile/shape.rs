use mosaic_dialect::Opcode;

use crate::ir::{self, Op, Type, Value};

/// The threads that hold a tile, or that make a copy together. All of them must reach each such call, with the same
/// run-time arguments.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Scope {
    /// Each warp by itself.
    Warp,
    /// Each group of four warps by itself.
    Warpgroup,
    /// The whole block.
    Block,
}

impl Scope {
    /// The shape of a tile that these threads hold.
    pub const fn tile(self, [rows, columns]: [usize; 2]) -> Shape {
        Shape { scope: self, rows, columns }
    }

    /// Waits for these threads, and makes their earlier writes visible to each other.
    #[track_caller]
    pub fn sync(self) {
        self.op(Opcode::Sync).record();
    }

    /// How many warps it has.
    #[track_caller]
    pub fn warps(self) -> usize {
        match self {
            Self::Warp => 1,
            Self::Warpgroup => 4,
            Self::Block => block_threads() / crate::warp::SIZE,
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Warp => "warp",
            Self::Warpgroup => "warpgroup",
            Self::Block => "block",
        }
    }

    /// Starts an op that these threads run together.
    pub(super) fn op(self, code: Opcode) -> Op {
        Op::trusted(code).attribute("scope", ir::string(self.name()))
    }
}

#[track_caller]
fn block_threads() -> usize {
    let Some(sizes) = crate::require::declared("known_block_size") else {
        ir::error("a kernel that uses tiles must fix its block size, as in `#[kernel(threads = 128)]`");
        return crate::warp::SIZE;
    };
    sizes.into_iter().product()
}

/// The sizes of a [`Tile`](super::Tile), and who holds it. `block::tile([64, 128])` makes one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Shape {
    /// The threads that hold it.
    pub scope: Scope,
    /// Its size along axis 0.
    pub rows: usize,
    /// Its size along axis 1.
    pub columns: usize,
}

impl Shape {
    /// Its rows and its columns.
    pub const fn sizes(self) -> [usize; 2] {
        [self.rows, self.columns]
    }

    /// Its size along `axis`. The op that takes the axis refuses one past the second.
    /// The threads that hold it.
    pub const fn scope(self) -> Scope {
        self.scope
    }

    pub(super) fn size(self, axis: usize) -> usize {
        self.sizes()[axis.min(1)]
    }

    /// The same with another size along `axis`.
    pub(super) fn with_size(self, axis: usize, size: usize) -> Self {
        if axis == 0 { Self { rows: size, ..self } } else { Self { columns: size, ..self } }
    }

    /// The type of a tile of this shape.
    #[track_caller]
    pub(crate) fn ty(self, element: &str) -> Type {
        let Self { scope, rows, columns } = self;
        block_threads();
        refuse_empty(&self.sizes());
        let holder = if scope == Scope::Block { String::new() } else { format!(", #mosaic.{}", scope.name()) };
        Type::new(format!("tensor<{rows}x{columns}x{element}{holder}>"))
    }

    /// The shape of a value that is a tile, and the type of its elements.
    #[track_caller]
    pub(crate) fn of(value: Value) -> Option<(Self, String)> {
        Self::of_type(&value.ty())
    }

    pub(super) fn of_type(ty: &Type) -> Option<(Self, String)> {
        let inside = ty.as_str().strip_prefix("tensor<")?.strip_suffix('>')?;
        let (inside, holder) = inside.split_once(", #mosaic.").unwrap_or((inside, "block"));
        let scope = [Scope::Warp, Scope::Warpgroup, Scope::Block].into_iter().find(|scope| scope.name() == holder)?;
        let mut parts = inside.splitn(3, 'x');
        let sizes = [parts.next()?.parse().ok()?, parts.next()?.parse().ok()?];
        Some((scope.tile(sizes), parts.next()?.to_owned()))
    }

    /// The shape that both stretch to, along their axes of size 1.
    #[track_caller]
    pub(super) fn joined(self, other: Self) -> Self {
        let (ours, theirs) = (self.sizes(), other.sizes());
        if self.scope != other.scope {
            let (ours, theirs) = (self.scope.name(), other.scope.name());
            ir::error(format!("one tile is held by a {ours} and the other by a {theirs}; give both one scope"));
        } else if ours.into_iter().zip(theirs).any(|(a, b)| a != b && a.min(b) != 1) {
            ir::error(format!("tiles of {ours:?} and {theirs:?} do not match; each axis must be equal, or 1 in one"));
        }
        self.scope.tile([self.rows.max(other.rows), self.columns.max(other.columns)])
    }
}

#[track_caller]
pub(super) fn refuse_empty(sizes: &[usize]) {
    if sizes.contains(&0) {
        ir::error(format!("a tile cannot be empty, and this one is {sizes:?}"));
    }
}

/// Sizes alone are those of a block's tile.
impl From<[usize; 2]> for Shape {
    #[track_caller]
    fn from(sizes: [usize; 2]) -> Self {
        Scope::Block.tile(sizes)
    }
}
