//! What the compiler hands to the simulator: kernels as host code, and a table that says what their calls stand for.
//!
//! The compiler knows nothing about what an instruction does. It records each one's name and attributes as a [`Site`],
//! and calls a hook with the site's number. The meaning is all on the simulator's side.

use crate::artifact::Location;

/// The version of the hooks and of [`Code`]'s encoding.
pub const VERSION: u32 = 1;

/// `void (i32 site, u64 *words)`: executes an instruction. The operands come first in `words`, and the hook writes the
/// results after them. Each field of an aggregate takes a word, and so does each element of a vector that is wider than
/// one. Integers are extended with zeros; the bits above a lone float are unspecified.
pub const EXECUTE: &str = "mosaic_sim_execute";

/// `void *(i32 site, u64 address, u64 base, u64 bytes)`: checks an access, and gives the host address at which to make
/// it. `base` is the pointer from which `address` was computed. With no bytes, it gives 16 bytes of scratch memory.
pub const ACCESS: &str = "mosaic_sim_access";
/// The name of a site that does nothing. Every loop executes it, so that no kernel is out of the simulator's reach.
pub const LOOP: &str = "sim.loop";

/// A generic pointer to shared memory is this plus the 32-bit shared address. No host address has these bits.
pub const SHARED_WINDOW: u64 = 0x5a5a << 48;
/// A shared address holds the rank of its block from this bit up.
pub const RANK_SHIFT: u32 = 24;
/// In PTX, a generic pointer to local memory is this plus the 32-bit local address.
pub const LOCAL_WINDOW: u64 = 0x5b5b << 48;
/// The attribute of a request for local memory that wants such a 32-bit address.
pub const WINDOWED: &str = "windowed";

/// The name of a site whose PTX instruction only computes. Its sources are a word each, and so are its results.
pub const PTX_SCALAR: &str = "sim.scalar";
/// The attribute that holds the opcode of a site's PTX instruction, with all its modifiers.
pub const PTX_OPCODE: &str = "ptx.opcode";
/// The attribute that says where the instruction is in the PTX, if the site's location is in the PTX's own source.
pub const PTX_LINE: &str = "ptx.line";
/// The attribute that says where the outermost call is through which that source line was inlined.
pub const PTX_CALLER: &str = "ptx.caller";
/// The symbol of a variable of PTX is this, a number, a dot and its name.
pub const PTX_VARIABLE: &str = "ptx.";

/// Runs one thread of a kernel, given a pointer to each parameter.
pub type Entry = unsafe extern "C" fn(params: *const *const u8);

/// The symbol of the [`Entry`] of a module's `index`th kernel.
pub fn entry_symbol(index: usize) -> String {
    format!("mosaic_sim_kernel_{index}")
}

trait Wire: Sized {
    fn put(&self, bytes: &mut Vec<u8>);
    fn take(bytes: &mut &[u8]) -> Option<Self>;
}

macro_rules! wire_numbers {
    ($($ty:ty),*) => {$(
        impl Wire for $ty {
            fn put(&self, bytes: &mut Vec<u8>) {
                bytes.extend(self.to_le_bytes());
            }

            fn take(bytes: &mut &[u8]) -> Option<Self> {
                Some(Self::from_le_bytes(bytes.split_off(..size_of::<Self>())?.try_into().ok()?))
            }
        }
    )*};
}

wire_numbers!(u8, u32, usize);

impl<T: Wire> Wire for Vec<T> {
    fn put(&self, bytes: &mut Vec<u8>) {
        self.len().put(bytes);
        self.iter().for_each(|item| item.put(bytes));
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        (0..usize::take(bytes)?).map(|_| T::take(bytes)).collect()
    }
}

impl Wire for String {
    fn put(&self, bytes: &mut Vec<u8>) {
        self.as_bytes().to_vec().put(bytes);
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        Self::from_utf8(Vec::take(bytes)?).ok()
    }
}

impl Wire for Option<Location> {
    fn put(&self, bytes: &mut Vec<u8>) {
        let Location { file, line, column } = self.clone().unwrap_or_default();
        file.put(bytes);
        vec![line, column].put(bytes);
    }

    fn take(bytes: &mut &[u8]) -> Option<Self> {
        let (file, [line, column]) = (String::take(bytes)?, Vec::take(bytes)?.try_into().ok()?);
        Some((line != 0).then_some(Location { file, line, column }))
    }
}

macro_rules! records {
    ($($(#[$doc:meta])* $name:ident { $($(#[$field_doc:meta])* $field:ident: $ty:ty,)* })*) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
        pub struct $name {
            $($(#[$field_doc])* pub $field: $ty,)*
        }

        impl Wire for $name {
            fn put(&self, bytes: &mut Vec<u8>) {
                $(self.$field.put(bytes);)*
            }

            fn take(bytes: &mut &[u8]) -> Option<Self> {
                Some(Self { $($field: Wire::take(bytes)?,)* })
            }
        }
    )*};
}

records! {
    /// One GPU module, compiled for the simulator.
    Code {
        /// A position-independent x86-64 ELF object file.
        object: Vec<u8>,
        /// What each call of a hook stands for.
        sites: Vec<Site>,
        /// The module's variables in shared memory.
        shared: Vec<Variable>,
        /// Its other variables, which are symbols of the object file.
        globals: Vec<Variable>,
        /// Its kernels.
        kernels: Vec<Kernel>,
        /// A bound on the stack frame of any one function, in bytes.
        frame_bytes: usize,
    }

    /// An instruction or a memory access.
    Site {
        /// The name of the op, or of the function or intrinsic that it calls. Names that start with `sim.` are the
        /// compiler's own requests, such as for a variable's address.
        name: String,
        /// Where it is in the source.
        location: Option<Location>,
        /// Its attributes.
        attrs: Vec<Attribute>,
        /// The type of each operand, as MLIR spells it.
        types: Vec<String>,
        /// How many words each operand takes; or each group of operands, where the op has optional or variadic ones.
        groups: Vec<usize>,
        /// How many words the results take.
        results: usize,
    }

    /// An attribute of a [`Site`].
    Attribute {
        /// Its name.
        name: String,
        /// A number in decimal, a string as it is, and anything else as MLIR spells it.
        value: String,
    }

    /// A variable of a module.
    Variable {
        /// Its symbol.
        name: String,
        /// Its size. In shared memory, zero stands for the launch's dynamic shared memory.
        bytes: usize,
        /// Its alignment.
        align: usize,
    }

    /// A kernel.
    Kernel {
        /// Its name in the source.
        name: String,
        /// For each parameter, the size of the memory that it passes by value, or zero for a plain value.
        params: Vec<usize>,
        /// The most threads that it declares a block to have, or zero.
        max_threads: usize,
        /// The sites that it can reach.
        sites: Vec<u32>,
        /// How much of a launch's dynamic shared memory holds, on a GPU, variables that are too large to be static.
        moved_shared_bytes: usize,
    }
}

impl Code {
    /// What [`GpuModule::simulated`](crate::artifact::GpuModule::simulated) holds.
    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::new();
        VERSION.put(&mut bytes);
        self.put(&mut bytes);
        bytes
    }

    /// The inverse of [`encode`](Self::encode), or `None` if the bytes are damaged or of a later version.
    pub fn decode(mut bytes: &[u8]) -> Option<Self> {
        (u32::take(&mut bytes)? == VERSION).then(|| Self::take(&mut bytes))?
    }
}

impl Site {
    /// The value of an attribute.
    pub fn attr(&self, name: &str) -> Option<&str> {
        self.attrs.iter().find(|attr| attr.name == name).map(|attr| attr.value.as_str())
    }

    /// Adds an attribute.
    pub fn with(mut self, name: &str, value: impl ToString) -> Self {
        self.attrs.push(Attribute { name: name.to_owned(), value: value.to_string() });
        self
    }
}

#[test]
fn code_survives_encoding_and_damage_is_noticed() {
    let location = Some(Location { file: "a.rs".into(), line: 3, column: 9 });
    let site = Site { name: "nvvm.prmt".into(), location, groups: vec![1, 0], ..Site::default() }.with("mode", 4);
    let code = Code { object: vec![1, 2, 3], sites: vec![site, Site::default()], frame_bytes: 7, ..Code::default() };
    let bytes = code.encode();
    assert_eq!(Code::decode(&bytes), Some(code));
    assert!((0..bytes.len()).all(|end| Code::decode(&bytes[..end]).is_none()));
}
