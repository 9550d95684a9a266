//! The model of each instruction, written from the PTX ISA.
//!
//! Each family has a function that looks at a site's name and attributes once, when the module is loaded, and gives the
//! closure that executes it. To add an instruction, add an arm to its family's `match`, and a case to the conformance
//! suite. A model never blocks: it returns a [`Step`], and the last thread to reach a collective instruction does the
//! work of all.

mod barrier;
mod convert;
mod copy;
mod fence;
mod float;
mod in_flight;
mod math;
mod matrix;
mod mbarrier;
mod mma;
mod operand;
mod printf;
mod registers;
mod scalar;
mod system;
mod tcgen05;
mod tensor_map;
mod tma;
mod transfer;
mod update;
mod warp;
mod wgmma;
mod wmma;

use mosaic_abi::sim::{PTX_OPCODE, Site};
use mosaic_abi::{Error, Result, Status};
use mosaic_dialect::Opcode;

pub(crate) use self::barrier::{ClusterBarrier, NamedBarrier, Registers};
pub(crate) use self::in_flight::InFlight;
pub(crate) use self::mbarrier::{Mbarrier, land_awaited};
pub(crate) use self::tcgen05::{COLUMNS, TensorMemory};
pub use self::tensor_map::encode as encode_tensor_map;
pub(crate) use self::warp::{Gathering, converge};
use super::cluster::{Call, Cluster, Step, Wait};
use super::report;
use crate::place::Space;

type Run = Box<dyn Fn(&mut Cluster<'_>, Call) -> Result<Step> + Send + Sync>;

type Read = Box<dyn Fn(&Cluster<'_>, usize) -> usize + Send + Sync>;

/// The first three kinds are what nearly every thread executes, and spare it most of a call's cost.
pub(crate) enum Action {
    /// It has no operands, and gives one word about the thread. It must not panic.
    Read(Read),
    /// It only lets the worker see the time pass, in a loop that may have no other call.
    Loop,
    /// It runs only if its first operand is false.
    Check(Run),
    Run(Run),
}

pub(crate) struct Model {
    pub action: Action,
    pub inputs: usize,
    pub outputs: usize,
}

const FAMILIES: [fn(Op<'_>) -> Option<Run>; 18] = [
    scalar::model,
    update::model,
    tensor_map::model,
    tcgen05::model,
    system::model,
    fence::model,
    barrier::model,
    warp::model,
    mbarrier::model,
    copy::model,
    tma::model,
    matrix::model,
    mma::model,
    wmma::model,
    wgmma::model,
    convert::model,
    math::model,
    printf::model,
];

/// The model of a site. That of an unknown instruction fails when it is executed.
pub(crate) fn model(site: &Site) -> Model {
    let (inputs, outputs) = (site.groups.iter().sum(), site.results);
    if site.name == mosaic_abi::sim::LOOP {
        return Model { action: Action::Loop, inputs, outputs };
    }
    if let Some(read) = registers::model(Op(site)).filter(|_| (inputs, outputs) == (0, 1)) {
        return Model { action: Action::Read(read), inputs, outputs };
    }
    let run = FAMILIES.iter().find_map(|family| family(Op(site))).unwrap_or_else(|| {
        let attrs: Vec<String> = site.attrs.iter().map(|attr| format!("{} = {}", attr.name, attr.value)).collect();
        let form = if attrs.is_empty() { String::new() } else { format!(" with {}", attrs.join(", ")) };
        let in_ptx = site.attr("symbol").or(site.attr(PTX_OPCODE));
        let error = no_model(&in_ptx.map_or_else(|| format!("`{}`{form}", site.name), |name| format!("`{name}`")));
        Box::new(move |_, _| Err(error.clone()))
    });
    let action = if site.name == Opcode::Assert.name() && inputs > 0 { Action::Check(run) } else { Action::Run(run) };
    Model { action, inputs, outputs }
}

fn no_model(what: &str) -> Error {
    Error::new(Status::NOT_SUPPORTED, format!("the simulator has no model of {what}"))
}

/// Whether the order in which blocks execute this instruction shows in the result.
pub(crate) fn depends_on_order(site: &Site) -> bool {
    matches!(site.name.as_str(), "vprintf" | "malloc" | "free" | "sim.cancel") || site.attr("redKind").is_some()
}

/// A model that may make its thread wait.
fn waiting(run: impl Fn(&mut Cluster<'_>, Call) -> Result<Step> + Send + Sync + 'static) -> Option<Run> {
    Some(Box::new(run))
}

/// A model that never does.
fn immediate(run: impl Fn(&mut Cluster<'_>, Call) -> Result<()> + Send + Sync + 'static) -> Option<Run> {
    waiting(move |cluster, call| run(cluster, call).map(|()| Step::Done))
}

/// A model whose one result depends only on its operands.
fn pure<T: Into<u64>>(run: impl Fn(Call) -> T + Send + Sync + 'static) -> Option<Run> {
    waiting(move |_, call| {
        call.set(0, run(call));
        Ok(Step::Done)
    })
}

/// The model of a hint, or of an ordering that the simulator always has.
fn nothing() -> Option<Run> {
    waiting(|_, _| Ok(Step::Done))
}

/// Skips `run` where the operand at this word, if there is one, is false.
fn predicated(predicate: Option<usize>, run: Option<Run>) -> Option<Run> {
    let (Some(predicate), true) = (predicate, run.is_some()) else { return run };
    let run = run?;
    waiting(move |cluster, call| if call.get(predicate) == 0 { Ok(Step::Done) } else { run(cluster, call) })
}

/// A site, as a family reads it.
#[derive(Clone, Copy)]
struct Op<'a>(&'a Site);

impl<'a> Op<'a> {
    fn name(self) -> &'a str {
        &self.0.name
    }

    /// The case of an enum attribute, such as `bfly` in `#nvvm<shfl_kind bfly>`, or nothing if it is absent.
    fn case(self, name: &str) -> &'a str {
        self.0.attr(name).and_then(|value| value.trim_end_matches('>').rsplit(['<', ' ']).next()).unwrap_or_default()
    }

    /// The words of its opcode, if it comes from PTX.
    fn ptx_words(self) -> impl Iterator<Item = &'a str> {
        self.0.attr(PTX_OPCODE).into_iter().flat_map(|opcode| opcode.split('.'))
    }

    fn has_ptx(self, modifier: &str) -> bool {
        self.ptx_words().any(|word| word == modifier)
    }

    fn int(self, name: &str) -> Option<usize> {
        self.0.attr(name)?.parse().ok()
    }

    /// Whether a unit attribute is present, or a boolean one is true.
    fn flag(self, name: &str) -> bool {
        self.0.attr(name).is_some_and(|value| value != "0")
    }

    /// The numbers in the attribute `shape`.
    fn shape<const N: usize>(self) -> Option<[usize; N]> {
        let numbers = self.0.attr("shape")?.split(|c: char| !c.is_ascii_digit()).filter_map(|text| text.parse().ok());
        numbers.collect::<Vec<usize>>().try_into().ok()
    }

    /// The first word of a group of operands, unless the group is absent.
    fn group(self, index: usize) -> Option<usize> {
        (*self.0.groups.get(index)? > 0).then(|| self.0.groups[..index].iter().sum())
    }

    fn group_words(self, index: usize) -> usize {
        self.0.groups.get(index).copied().unwrap_or(0)
    }

    fn operand_type(self, index: usize) -> &'a str {
        self.0.types.get(index).map_or("", String::as_str)
    }

    /// The address space of an operand that is a pointer.
    fn space(self, index: usize) -> Space {
        let number = self.operand_type(index).strip_prefix("!llvm.ptr<").and_then(|rest| rest.strip_suffix('>'));
        Space::numbered(number.unwrap_or("0"))
    }
}

/// Ends a thread, and lets go what was waiting only for it.
#[inline]
pub(crate) fn exit(cluster: &mut Cluster<'_>, thread: usize) -> Result<()> {
    let rank = cluster.rank(thread);
    cluster.threads[thread].exited = true;
    cluster.blocks[rank].live -= 1;
    cluster.live -= 1;
    cluster.progress += 1;
    warp::on_exit(cluster, thread);
    barrier::on_exit(cluster, thread);
    if cluster.blocks[rank].live > 0 {
        return Ok(());
    }
    for (&visitor, &(time, site)) in &cluster.blocks[rank].visitors {
        if cluster.threads_of(rank).all(|own| cluster.threads[own].clock.get(visitor) < time) {
            return Err(report::outlived(cluster, visitor, site, rank));
        }
    }
    tcgen05::check_freed(cluster, rank).and(in_flight::check_landed(cluster, rank))
}

/// What a thread of the block with this rank waits for, and how far that has come.
pub(crate) fn describe_wait(cluster: &Cluster<'_>, rank: usize, wait: Wait) -> String {
    let block = &cluster.blocks[rank];
    match wait {
        Wait::Lanes(mask) => format!("the rest of the lanes {mask:#010x} of the same warp"),
        Wait::Warpgroup => "the rest of the warpgroup".into(),
        Wait::Barrier(id) => format!("barrier {id}, {}", block.barriers[&id]),
        Wait::Mbarrier(address) => {
            let state = block.mbarriers.get(&address).map_or("which was invalidated".into(), ToString::to_string);
            format!("the mbarrier at {}, {state}", report::shared_place(cluster, address))
        }
        Wait::Cluster => {
            format!("the cluster's barrier, which {} threads have not reached", cluster.barrier.missing(cluster))
        }
        Wait::Registers => "registers that no other warp gives up".into(),
        Wait::Change => "a value to change".into(),
    }
}
